//! Pools that are managed node groups of an existing EKS cluster. EKS replaces their nodes, one group at a time.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::cluster::MANAGED;
use clm_core::drain::{Cause, must_leave};
use clm_core::eks::node_groups::{self, Configuration, NodeGroup};
use clm_core::eks::{EksChange, EksProgress, EksState};
use clm_core::kube_version::{self, KubeVersion};
use clm_core::node::Node;
use clm_core::roll::node_group::{BeforeUpdate, NodeGroupPlanner, NodeGroupStep, nodes_of, obstacle};
use clm_core::roll::{Goal, NodeIndex, PoolPlanner, PoolRoll};
use clm_core::settings::DrainSettings;
use clm_core::workload::Pod;
use clm_core::{Strings, list_briefly};
use clm_render::PoolSpec;
use clm_render::addons::digest;
use jiff::Timestamp;

use super::{Backend, PoolKind, needs_existing_eks};
use crate::ports::{Code, Error};
use crate::roll::{Batch, Machines, OpenPool};
use crate::update::UpdateContext;
use crate::update::eks::EksAccess;
use crate::update::plan::{PlanAction, PlanBuilder, PoolPlan};
use crate::update::records::{InClusterRecords, encode};
use crate::update::upgrade_check::VersionChange;
use crate::{TaskError, lock};

/// While EKS is at work, all pods are listed this often, to name those that hold it up.
const POD_POLL: Duration = Duration::from_secs(60);

struct NodeGroups<'a> {
    update: &'a UpdateContext<'a>,
    eks: EksAccess<'a>,
    /// The names of the groups that this update has opened.
    opened: Mutex<BTreeSet<String>>,
}

pub const KIND: PoolKind = PoolKind { name: MANAGED, misfit: needs_existing_eks, backend };

fn backend<'a>(update: &'a UpdateContext<'a>) -> Option<Box<dyn Backend<'a> + 'a>> {
    Some(Box::new(NodeGroups { update, eks: update.existing_eks()?, opened: Mutex::default() }))
}

/// Of the record that holds a group's [`BeforeUpdate`].
fn record_name(group: &str) -> String {
    format!("node-group-{:.16}", digest([group]))
}

async fn records<'a>(update: &'a UpdateContext<'a>) -> Result<InClusterRecords<'a>, TaskError> {
    Ok(InClusterRecords { task: update.task, api: update.api().await?.as_ref(), cluster: &update.cluster().id })
}

impl<'a> NodeGroups<'a> {
    /// The pool's group, and what it is to run instead, if anything.
    async fn read(&self, spec: &PoolSpec) -> Result<(NodeGroup, Option<Configuration>), TaskError> {
        let group = self.eks.node_group(node_groups::name_of(&spec.pool)).await?;
        let next = group.next_configuration(&spec.pool.config_items);
        Ok((group, next.map_err(|fault| format!("node pool {}: {fault}", spec.pool.name))?))
    }

    /// The items that would bring a group to the control plane's present version, if that is about to move on.
    async fn items_to_catch_up(&self) -> Result<Option<Strings>, TaskError> {
        let (now, wanted) = self.eks.versions().await?;
        Ok((now != wanted).then(|| Strings::from([(kube_version::ITEM.to_owned(), now.to_string())])))
    }

    /// `None` if the group runs what `items` ask for, and that has been proved.
    async fn open_group(
        &self,
        spec: &PoolSpec,
        group: NodeGroup,
        items: Strings,
        goal: Goal,
    ) -> Result<Option<OpenPool<'a>>, TaskError> {
        let before = records(self.update).await?.read(&record_name(&group.name)).await?;
        match (group.next_configuration(&items)?, &before) {
            (None, None) => return Ok(None),
            (Some(_), _) => self.eks.await_healthy_addons(None).await?,
            // An earlier update has not been proved, and the manifests may hold the fix.
            (None, Some(_)) => drop(self.update.apply_manifests_ahead().await?),
        }
        lock(&self.opened).insert(group.name.clone());
        let settings = self.update.settings(Some(&spec.pool), goal)?;
        let machines = NodeGroupMachines {
            update: self.update,
            eks: self.eks,
            items,
            drain: settings.drain.clone(),
            planner: NodeGroupPlanner::new(group, before),
            request: None,
            next_look_at_pods: Timestamp::MIN,
        };
        let state = PoolRoll::new(&spec.pool.name, goal, settings);
        Ok(Some(OpenPool { state, batch: Batch::Alone, machines: Box::new(machines) }))
    }
}

#[async_trait]
impl<'a> Backend<'a> for NodeGroups<'a> {
    /// A group that leaves the registry is left as it is.
    async fn deployed(&self) -> Result<BTreeSet<String>, TaskError> {
        Ok(BTreeSet::new())
    }

    async fn check(&self, specs: &[&PoolSpec]) -> Result<Option<VersionChange>, TaskError> {
        let mut change = None;
        let mut is_under_way = false;
        for spec in specs {
            let (group, next) = self.read(spec).await?;
            is_under_way |= group.health.state == EksState::Busy;
            let Some(target) = next.and_then(|next| next.version).filter(|it| *it != group.version) else { continue };
            let (_, control_plane) = self.eks.versions().await?;
            if target.minor > control_plane.minor {
                let name = &spec.pool.name;
                return Err(format!(
                    "node pool {name}: {target} would be ahead of the control plane's {control_plane}"
                )
                .into());
            }
            change = Some(VersionChange { target: KubeVersion::of_minor(target.minor), is_downgrade: false });
        }
        // EKS goes on whatever a check finds, so a refusal would only hide what it is doing.
        Ok(if is_under_way { None } else { change })
    }

    async fn preview(&self, specs: &[&PoolSpec], plan: &mut PlanBuilder) -> Result<(), TaskError> {
        for spec in specs {
            let (group, next) = self.read(spec).await?;
            let catches_up = self.items_to_catch_up().await?;
            let first = catches_up.map(|items| group.next_configuration(&items)).transpose()?.flatten();
            let steps = first.into_iter().chain(next);
            let reasons: Vec<_> =
                steps.map(|next| format!("EKS updates node group {} to {next}", group.name)).collect();
            if !reasons.is_empty() {
                let ids: Vec<_> = nodes_of(&group, &self.update.nodes().await?).map(NodeIndex::id_by_name).collect();
                let roll = PoolPlan::new(&spec.pool.name, PlanAction::Roll, ids.len(), ids.len()).because(reasons);
                // A group with no nodes is updated too.
                if !self.update.options.apply_only {
                    plan.pool(roll, ids);
                }
            }
        }
        Ok(())
    }

    async fn apply(&self, _specs: &[&PoolSpec]) -> Result<(), TaskError> {
        Ok(())
    }

    /// EKS moves the control plane on only once the groups have caught up with it.
    async fn open_early(&self, spec: &PoolSpec, goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError> {
        let (group, _) = self.read(spec).await?;
        match self.items_to_catch_up().await? {
            Some(items) => self.open_group(spec, group, items, goal).await,
            None => Ok(None),
        }
    }

    async fn open(&self, _name: &str, spec: Option<&PoolSpec>, goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError> {
        let Some(spec) = spec else { return Ok(None) };
        let (group, _) = self.read(spec).await?;
        self.open_group(spec, group, spec.pool.config_items.clone(), goal).await
    }

    /// An update gets this far only if every group that it has opened is proved.
    async fn finish(&self, _has_rolled: bool) -> Result<(), TaskError> {
        let proved = std::mem::take(&mut *lock(&self.opened));
        for name in proved {
            records(self.update).await?.delete(&record_name(&name)).await?;
        }
        Ok(())
    }
}

/// One node group during its update.
struct NodeGroupMachines<'a> {
    update: &'a UpdateContext<'a>,
    eks: EksAccess<'a>,
    /// They say what it is to run.
    items: Strings,
    drain: DrainSettings,
    planner: NodeGroupPlanner,
    /// What this process has asked of EKS, and the update's id.
    request: Option<(EksChange, String)>,
    next_look_at_pods: Timestamp,
}

impl NodeGroupMachines<'_> {
    async fn pods(&self) -> Result<Vec<Pod>, TaskError> {
        let api = self.update.api().await?;
        Ok(self.update.task.read("list the pods", || api.pod_specs()).await?.into_iter().map(|it| it.pod).collect())
    }

    /// The pods of the group that are not to be evicted now, with the causes.
    async fn blockers(&self, is_concerned: impl Fn(&Node) -> bool + Send) -> Result<Option<String>, TaskError> {
        let task = self.update.task;
        let api = self.update.api().await?;
        let nodes = self.update.nodes().await?;
        let concerned = nodes_of(&self.planner.group, &nodes).filter(|node| is_concerned(node));
        let names: BTreeSet<String> = concerned.map(|node| node.name.clone()).collect();
        let budgets = task.read("list the disruption budgets", || api.budgets(None)).await?;
        let mut blockers = Vec::new();
        for pod in self.pods().await?.iter().filter(|pod| names.contains(&pod.node) && must_leave(pod)) {
            let mut cause = obstacle(pod, &budgets, &self.drain, task.clock.now());
            if !pod.claims.is_empty() && !self.drain.allow_local_volume_loss {
                let what = format!("read the volumes of pod {}", pod.path());
                let volumes = task.read(what, || api.local_volumes(pod)).await?;
                cause = cause.or((!volumes.is_empty()).then_some(Cause::LocalVolumes { volumes }));
            }
            blockers.extend(cause.map(|cause| format!("pod {} on node {} ({cause})", pod.path(), pod.node)));
        }
        Ok((!blockers.is_empty()).then(|| list_briefly(blockers)))
    }

    async fn running(&mut self) -> Result<NodeGroupStep, TaskError> {
        let clock = self.update.task.clock;
        if clock.now() < self.next_look_at_pods {
            return Ok(self.planner.step.clone());
        }
        self.next_look_at_pods = clock.after(POD_POLL);
        Ok(NodeGroupStep::Running(self.blockers(|node| node.unschedulable).await?))
    }

    /// EKS names only the node, and the next attempt would move every pod again.
    async fn failure(&self, change: &EksChange, why: &str) -> Result<Error, TaskError> {
        let is_old = |node: &Node| self.planner.before.as_ref().is_some_and(|before| before.nodes.contains(&node.uid));
        let pods = self.blockers(is_old).await?.map(|pods| format!("; it cannot evict {pods}")).unwrap_or_default();
        Ok(Error { code: Code::FailedProof, ..Error::permanent(format!("EKS could not update {change}: {why}{pods}")) })
    }

    async fn step(&mut self) -> Result<NodeGroupStep, TaskError> {
        if let Some((change, id)) = &self.request {
            match self.eks.progress(change, id).await? {
                EksProgress::Running => return self.running().await,
                EksProgress::Failed(why) => return Err(self.failure(change, &why).await?.into()),
                EksProgress::Succeeded => {}
            }
        }
        self.planner.group = self.eks.node_group(&self.planner.group.name).await?;
        let group = &self.planner.group;
        match (group.next_configuration(&self.items)?, &self.request) {
            _ if group.health.state == EksState::Busy => self.running().await,
            (None, _) => Ok(NodeGroupStep::Finished),
            (Some(_), Some(_)) => {
                Err(Error::transient(format!("node group {} does not show its update", group.name)).into())
            }
            (Some(_), None) => {
                let blockers = self.blockers(|_| true).await?;
                // The manifests may hold the fix.
                if blockers.is_some() {
                    self.update.apply_manifests_ahead().await?;
                }
                Ok(NodeGroupStep::Due(blockers))
            }
        }
    }
}

#[async_trait]
impl Machines for NodeGroupMachines<'_> {
    fn planner(&mut self) -> &mut dyn PoolPlanner {
        &mut self.planner
    }

    async fn observe(&mut self) -> Result<bool, TaskError> {
        let step = self.step().await?;
        Ok(std::mem::replace(&mut self.planner.step, step) != self.planner.step)
    }

    /// The record comes first, so that any later process proves the update.
    async fn before_patches(&mut self, nodes: &NodeIndex) -> Result<(), TaskError> {
        let group = &self.planner.group;
        let Some(to) = group.next_configuration(&self.items)? else { return Ok(()) };
        let before = BeforeUpdate::new(group, nodes.all, &self.pods().await?, self.planner.before.clone());
        records(self.update).await?.write(&record_name(&group.name), &encode(&before)?.bytes).await?;
        let change = EksChange::NodeGroup { name: group.name.clone(), to };
        self.planner.before = Some(before);
        self.request = Some((change.clone(), self.eks.start(&change).await?));
        self.next_look_at_pods = Timestamp::MIN;
        Ok(())
    }
}
