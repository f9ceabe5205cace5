//! The planner for a managed node group of EKS.
//!
//! EKS replaces and drains the nodes itself, and cannot be paused. So this decides when that may begin, and has the
//! monitor prove the result.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{Discriminant, discriminant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::recovery::{NodeBaseline, ReadyBefore, comes_back};
use super::{
    Goal, HeldBack, NodeIndex, NodeState, NodeView, Outcome, PoolContext, PoolDecision, PoolMember, PoolPlanner, Spares,
};
use crate::drain::{Cause, Protections, forecast};
use crate::eks::node_groups::NodeGroup;
use crate::eks::{EksState, NODE_GROUP_LABEL};
use crate::node::Node;
use crate::settings::{DrainSettings, RollSettings};
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};
use crate::workload::{Budget, Pod};

/// How things stood before an update. It is kept in the cluster until the update is proved, since the Nodes go.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BeforeUpdate {
    pub configuration: String,
    /// By UID.
    pub nodes: BTreeSet<String>,
    pub baseline: NodeBaseline,
}

impl BeforeUpdate {
    /// `pods` are those of the whole cluster. An `earlier` update that was never proved may have done damage already.
    pub fn new(group: &NodeGroup, nodes: &[Node], pods: &[Pod], earlier: Option<Self>) -> Self {
        let mut baseline = earlier.map(|earlier| earlier.baseline).unwrap_or_default();
        let names: BTreeSet<&str> = nodes_of(group, nodes).map(|node| node.name.as_str()).collect();
        let serving = || pods.iter().filter(|pod| pod.is_serving()).filter_map(|pod| Some((pod, pod.owner.as_ref()?)));
        let mut ready = BTreeMap::<&str, u32>::new();
        serving().for_each(|(_, owner)| *ready.entry(&owner.uid).or_default() += 1);
        let mut known: BTreeSet<String> = baseline.workloads.iter().map(|it| it.owner.uid.clone()).collect();
        for (pod, owner) in serving().filter(|(pod, _)| names.contains(pod.node.as_str())) {
            if pod.is_owned_by("DaemonSet") {
                baseline.daemon_sets.insert(owner.uid.clone());
            } else if comes_back(pod) && known.insert(owner.uid.clone()) {
                let namespace = pod.namespace.clone();
                let ready = ready[owner.uid.as_str()];
                baseline.workloads.push(ReadyBefore { namespace, owner: owner.clone(), ready });
            }
        }
        let nodes = nodes_of(group, nodes).map(|node| node.uid.clone()).collect();
        Self { configuration: group.configuration().to_string(), nodes, baseline }
    }
}

pub fn nodes_of<'a>(group: &'a NodeGroup, nodes: &'a [Node]) -> impl Iterator<Item = &'a Node> {
    nodes.iter().filter(|node| node.labels.get(NODE_GROUP_LABEL) == Some(&group.name))
}

/// Why this pod must not, or cannot, be evicted now. EKS does not wait for Jobs.
pub fn obstacle(pod: &Pod, budgets: &[Budget], settings: &DrainSettings, now: Timestamp) -> Option<Cause> {
    let settings = DrainSettings { job_grace: Default::default(), ..settings.clone() };
    forecast(pod, budgets, &settings, Protections::default(), now).blocked_by
}

#[derive(Debug, Clone, PartialEq)]
pub enum NodeGroupStep {
    /// The update has yet to be asked for. It holds the pods that would block it, with their causes.
    Due(Option<String>),
    /// The same, for the pods that do.
    Running(Option<String>),
    Finished,
}

#[derive(Debug)]
pub struct NodeGroupPlanner {
    pub group: NodeGroup,
    pub step: NodeGroupStep,
    pub before: Option<BeforeUpdate>,
    /// The last decision asks EKS for the update.
    pub starts_update: bool,
    /// When the present step was first seen.
    since: Option<(Discriminant<NodeGroupStep>, Timestamp)>,
}

impl NodeGroupPlanner {
    pub fn new(group: NodeGroup, before: Option<BeforeUpdate>) -> Self {
        Self { group, step: NodeGroupStep::Due(None), before, starts_update: false, since: None }
    }

    fn is_old(&self, node: &Node) -> bool {
        match (&self.step, &self.before) {
            (NodeGroupStep::Due(_), _) | (NodeGroupStep::Running(_), None) => true,
            (NodeGroupStep::Running(_), Some(before)) => before.nodes.contains(&node.uid),
            (NodeGroupStep::Finished, Some(before)) => {
                before.nodes.contains(&node.uid) && before.configuration != self.group.configuration().to_string()
            }
            (NodeGroupStep::Finished, None) => false,
        }
    }

    /// What a group that EKS has finished with still lacks.
    fn shortfall(&self, nodes: &[&Node]) -> Option<String> {
        let NodeGroup { name, health, desired, .. } = &self.group;
        let ready = nodes.iter().filter(|node| node.is_ready()).count() as u32;
        if health.state != EksState::Active {
            Some(format!("node group {name} is {}", health.description))
        } else if let Some(node) = nodes.iter().find(|node| self.is_old(node)) {
            Some(format!("node {} has not been replaced", node.name))
        } else if ready < *desired {
            Some(format!("{ready} of the {desired} nodes of node group {name} are Ready"))
        } else {
            nodes.iter().find(|node| !node.is_ready()).map(|node| format!("node {} is not Ready", node.name))
        }
    }

    fn view(&self, node: &Node, context: &PoolContext) -> NodeView {
        let state = if self.is_old(node) {
            NodeState::Old
        } else if context.runs_pods(Some(node)) {
            NodeState::New
        } else {
            NodeState::Booting
        };
        NodeView { name: node.name.clone(), zone: node.zone().to_owned(), state }
    }
}

impl PoolPlanner for NodeGroupPlanner {
    /// Until EKS has finished, the monitor has nothing to do with the nodes.
    fn members(&self, nodes: &NodeIndex) -> Vec<PoolMember> {
        let new =
            nodes_of(&self.group, nodes.all).filter(|node| self.step == NodeGroupStep::Finished && !self.is_old(node));
        new.map(|it| PoolMember { id: NodeIndex::id_by_name(it), zone: it.zone().to_owned(), is_old: false }).collect()
    }

    fn spares(&self, _settings: &RollSettings) -> Spares {
        Spares::InAdvance
    }

    fn baseline(&self) -> Option<NodeBaseline> {
        if self.step != NodeGroupStep::Finished {
            return None;
        }
        self.before.as_ref().map(|before| before.baseline.clone())
    }

    fn plan(&mut self, context: &PoolContext) -> PoolDecision {
        let mut alarm = Alarm::at(context.cluster.now);
        self.since.take_if(|(step, _)| *step != discriminant(&self.step));
        let (_, since) = *self.since.get_or_insert((discriminant(&self.step), alarm.now));
        let mut wait = |reason, limit, lack: String| match time::after(since, limit) {
            deadline if alarm.reached(deadline) => Outcome::Failed(format!("after {}, {lack}", time::show(limit))),
            deadline => Outcome::Waiting(Wait::new(reason, lack).until(deadline)),
        };
        let nodes: Vec<&Node> = nodes_of(&self.group, context.cluster.nodes.all).collect();
        let name = &self.group.name;
        let settings = context.settings;
        let mut held_back = HeldBack::Nothing;
        self.starts_update = false;
        let outcome = match (&self.step, context.cluster.hold) {
            _ if !matches!(context.goal, Goal::Replace | Goal::Boot) => {
                Outcome::Failed(format!("EKS cannot take node group {name} back, so it needs a later configuration"))
            }
            // Its budgets would have been checked in the wrong cluster.
            (NodeGroupStep::Due(_), _) if nodes.is_empty() && self.group.desired > 0 && self.before.is_none() => wait(
                Reason::Replacement,
                settings.stall_timeout,
                format!("node group {name} has no Node in this cluster"),
            ),
            (NodeGroupStep::Due(Some(pods)), _) => {
                wait(Reason::Drain, settings.stall_timeout, format!("EKS is not asked to update, because of {pods}"))
            }
            (NodeGroupStep::Due(None), Some(hold)) => {
                held_back = HeldBack::Drain;
                Outcome::Waiting(hold.clone())
            }
            (NodeGroupStep::Due(None), None) => {
                self.starts_update = true;
                Outcome::Waiting(Wait::new(Reason::Eks, "EKS is being asked for the update"))
            }
            (NodeGroupStep::Running(pods), _) => {
                let held = pods.as_ref().map(|pods| format!(", and has yet to evict {pods}")).unwrap_or_default();
                wait(Reason::Eks, context.drain.timeout, format!("EKS is updating node group {name}{held}"))
            }
            (NodeGroupStep::Finished, _) => match self.shortfall(&nodes) {
                Some(lack) => wait(Reason::Replacement, settings.join_timeout, lack),
                None => Wait::most_telling(context.assessment.starting.values().cloned())
                    .map_or(Outcome::Done, Outcome::Waiting),
            },
        };
        PoolDecision {
            has_changes: self.starts_update,
            patches: Vec::new(),
            evicting: Vec::new(),
            risks_node: false,
            // An update that has begun is seen to its end, also when the window closes.
            cordoned: u32::from(!matches!(self.step, NodeGroupStep::Due(_))),
            begun: 0,
            held_back,
            wants_allowance: false,
            is_emptying: false,
            to_remove: nodes.iter().filter(|node| self.is_old(node)).map(|node| NodeIndex::id_by_name(node)).collect(),
            zones: BTreeSet::new(),
            nodes: nodes.iter().map(|node| self.view(node, context)).collect(),
            outcome,
            wake_at: alarm.next,
        }
    }
}
