//! A plan, as it is shown. No secret is in it.

use std::fmt;

use clm_core::difference::Field;
use clm_core::drain::Cause;
use clm_core::stack::Change;
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PlanAction {
    Create,
    Update,
    /// The fields of `kubectl apply` or Helm become `clm`'s.
    TakeOver,
    Delete,
    /// A chart's hook.
    Run,
    Roll,
    Shrink,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Plan {
    pub stacks: Vec<StackPlan>,
    /// What EKS would be asked to update, besides node groups.
    pub upgrades: Vec<String>,
    pub objects: Vec<ObjectPlan>,
    pub pools: Vec<PoolPlan>,
    pub blockers: Vec<Blockage>,
    pub losses: Vec<DataLoss>,
    /// What a decommissioning would delete.
    pub deletions: Vec<String>,
    /// The objects that have left the channel, and would stay in the cluster.
    pub left_behind: Vec<String>,
    /// Why the update would fail.
    pub refusals: Vec<String>,
    pub notes: Vec<String>,
    /// The cluster's API does not exist yet.
    #[serde(skip)]
    pub has_no_api: bool,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct StackPlan {
    pub name: String,
    pub action: PlanAction,
    pub changes: Vec<Change>,
    /// Otherwise the changes come from the templates' text, and one that modifies a resource may replace it.
    pub from_change_set: bool,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct ObjectPlan {
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    pub action: PlanAction,
    pub fields: Vec<Field>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct PoolPlan {
    pub name: String,
    pub action: PlanAction,
    /// How many would be made, replaced or removed.
    pub nodes: usize,
    /// It may be fewer.
    pub at_most: bool,
    /// How many it has now.
    pub size: usize,
    pub reasons: Vec<String>,
}

/// What would hold up the drains, if they began now.
#[derive(Debug, PartialEq, Serialize)]
pub struct Blockage {
    #[serde(flatten)]
    pub cause: Cause,
    /// It takes a person to end it.
    pub lasting: bool,
    pub pods: Vec<String>,
}

/// What the drains would lose for good.
#[derive(Debug, PartialEq, Serialize)]
pub struct DataLoss {
    pub what: String,
    pub pods: Vec<String>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty()
            && self.upgrades.is_empty()
            && self.objects.is_empty()
            && self.pools.is_empty()
            && self.deletions.is_empty()
    }
}

impl fmt::Display for ObjectPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        write!(f, "{} {namespace}{}", self.kind, self.name)
    }
}

/// A plan on one line.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Preview {
    pub changes: Vec<String>,
}

impl From<Plan> for Preview {
    fn from(plan: Plan) -> Self {
        let stacks = plan.stacks.iter().map(|it| format!("{} stack {}", crate::status::label(it.action), it.name));
        let pools = plan.pools.iter().filter_map(|PoolPlan { name, action, nodes, at_most, .. }| match action {
            PlanAction::Roll => {
                Some(format!("replace {}{nodes} nodes of pool {name}", if *at_most { "up to " } else { "" }))
            }
            PlanAction::Shrink => Some(format!("remove {nodes} nodes of pool {name}")),
            PlanAction::Delete => Some(format!("remove node pool {name}")),
            _ => (*nodes > 0 && plan.stacks.is_empty()).then(|| format!("add {nodes} nodes to pool {name}")),
        });
        let objects = plan.objects.iter().map(|object| match object.action {
            PlanAction::Create => format!("create {object}"),
            PlanAction::Delete => format!("delete {} {}", object.kind, object.name),
            PlanAction::Run => format!("run {object}"),
            PlanAction::TakeOver => format!("take over {object}"),
            _ => format!("apply {object}"),
        });
        let upgrades = plan.upgrades.iter().map(|upgrade| format!("upgrade {upgrade}"));
        let mut changes: Vec<String> = stacks.chain(upgrades).chain(pools).collect();
        if plan.has_no_api {
            changes.push(format!("apply {} objects", plan.objects.len()));
        } else {
            changes.extend(objects);
        }
        Self { changes }
    }
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.changes.is_empty() {
            f.write_str("would change nothing")
        } else {
            write!(f, "would {}", self.changes.join(", "))
        }
    }
}
