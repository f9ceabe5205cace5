//! Karpenter pools. Karpenter launches their machines, so `clm` only applies their objects and retires old nodes.

mod go_clm;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use clm_core::cluster::{Cluster, KARPENTER, NodePool};
use clm_core::karpenter::{self, has_drifted};
use clm_core::manifest::{Deletion, Manifest, Propagation};
use clm_core::marks::KARPENTER_LABEL;
use clm_core::roll::on_demand::{LaunchedMachine, OnDemandPlanner};
use clm_core::roll::{Goal, NodeIndex, PoolPlanner, PoolRoll};
use clm_core::waiting::Reason;
use clm_render::{Component, MachineSpec, PoolSpec};
use jiff::Timestamp;
use serde_json::Value;

use super::{Backend, PoolKind};
use crate::TaskError;
use crate::ports::{self, ClusterApi, Error, Machine};
use crate::roll::{Batch, Machines, OpenPool};
use crate::status::MetricEvent;
use crate::update::infrastructure::Infrastructure;
use crate::update::plan::{PlanAction, PlanBuilder, PoolPlan};
use crate::update::{UpdateContext, manifests};

/// On the objects that `clm` has applied for a pool. It deletes no others.
const OURS: &str = "clm/node-pool";
const POOLS: &str = "NodePool.karpenter.sh";
const CLASSES: &str = "EC2NodeClass.karpenter.k8s.aws";
const CLAIMS: &str = "NodeClaim.karpenter.sh";
/// A machine launched this long after the objects were applied is what Karpenter makes of them, whatever it looks
/// like. Replacing it would never end.
const CATCHING_UP: Duration = Duration::from_secs(60);
const READY_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// Some drift, such as that of a subnet, shows only as a condition that Karpenter writes after a class's own.
const DRIFT_DELAY: Duration = Duration::from_secs(10);

/// How a pool's old machines are told.
#[derive(Clone, Copy, PartialEq)]
enum OldBy {
    /// Their NodeClaims have drifted.
    Claims,
    /// They differ from their EC2NodeClass, which is how the Go CLM judges its pools.
    Class,
    /// The registry does not list the pool, so nothing is compared.
    Nothing,
}

struct Karpenter<'a> {
    account: Infrastructure<'a>,
}

pub const KIND: PoolKind = PoolKind { name: KARPENTER, misfit, backend };

fn misfit(cluster: &Cluster, pool: &NodePool) -> Option<&'static str> {
    if !cluster.has_stacks() {
        return Some("needs the provider aws or eks");
    }
    (!pool.is_karpenter()).then_some("does not fit the profile; Karpenter's pools have the profile worker-karpenter")
}

fn backend<'a>(update: &'a UpdateContext<'a>) -> Option<Box<dyn Backend<'a> + 'a>> {
    Some(Box::new(Karpenter { account: update.infrastructure()? }))
}

#[async_trait]
impl<'a> Backend<'a> for Karpenter<'a> {
    /// The manifests bring the kinds of its objects.
    fn follows_manifests(&self) -> bool {
        true
    }

    fn objects(&self, spec: &PoolSpec) -> Option<Component> {
        self.component(spec)
    }

    async fn deployed(&self) -> Result<BTreeSet<String>, TaskError> {
        let api = self.account.update.api().await?;
        let mut names = BTreeSet::new();
        for kind in [POOLS, CLASSES] {
            let ours =
                self.account.task.read("list the Karpenter pools", || api.list(kind, OURS)).await?.unwrap_or_default();
            let present = ours.iter().map(|it| &it["metadata"]).filter(|it| it["deletionTimestamp"].is_null());
            names.extend(present.filter_map(|metadata| metadata["labels"][OURS].as_str().map(str::to_owned)));
        }
        Ok(names)
    }

    async fn preview(&self, specs: &[&PoolSpec], plan: &mut PlanBuilder) -> Result<(), TaskError> {
        for spec in specs {
            let Some(Component { name, objects }) = self.component(spec) else { continue };
            if !plan.has_api() {
                continue;
            }
            let reasons: Vec<String> = plan.changes_to(&objects).map(|object| format!("{object} changes")).collect();
            let at_most = !reasons.is_empty();
            let unchanged_spec = if at_most || objects.is_empty() { None } else { Some(*spec) };
            let instances = self.instances(&name, unchanged_spec).await?;
            let machines = self.account.task.read(format!("read node pool {name}"), || instances.read()).await?;
            let old: Vec<String> = machines.iter().filter(|it| at_most || it.is_old).map(|it| it.id.clone()).collect();
            let reasons = if at_most { reasons } else { vec!["they have drifted".to_owned()] };
            let roll = PoolPlan::new(&name, PlanAction::Roll, old.len(), machines.len()).because(reasons);
            plan.roll(PoolPlan { at_most, ..roll }, old);
        }
        Ok(())
    }

    async fn apply(&self, specs: &[&PoolSpec]) -> Result<(), TaskError> {
        for spec in specs {
            self.account.upload(spec.files.as_ref()).await?;
        }
        let components: Vec<Component> = specs.iter().filter_map(|spec| self.component(spec)).collect();
        let api = self.account.update.api().await?.as_ref();
        for object in components.iter().flat_map(|component| &component.objects) {
            if let Some(definition) = &self.account.update.definition_of(object) {
                manifests::await_definition(self.account.task, api, definition, object).await?;
            }
        }
        let objects =
            manifests::in_order(self.account.task, components.iter().flat_map(|component| &component.objects));
        let has_changed = manifests::apply(self.account.task, api, &objects, &[]).await?;
        let rolls = !self.account.update.options.apply_only && !self.account.update.is_new();
        if has_changed && rolls {
            self.await_judgement_of_claims(specs).await?;
        }
        Ok(())
    }

    async fn open(
        &self,
        name: &str,
        spec: Option<&PoolSpec>,
        mut goal: Goal,
    ) -> Result<Option<OpenPool<'a>>, TaskError> {
        // Karpenter launches nothing until pods need it. A pool that renders to no object is left alone.
        if goal == Goal::Boot
            || spec.and_then(|spec| self.component(spec)).is_some_and(|component| component.objects.is_empty())
        {
            return Ok(None);
        }
        let pool = spec.map(|spec| &spec.pool);
        let settings = self.account.update.settings(pool, goal)?;
        if goal == Goal::Replace {
            goal = self.account.update.replacer(&settings.roll).await?.adjust_goal(goal);
        }
        let machines = Box::new(self.instances(name, spec).await?);
        if spec.is_some() && matches!(goal, Goal::Replace | Goal::Delegate) {
            self.await_ready(&machines).await?;
        }
        Ok(Some(OpenPool { state: PoolRoll::new(name, goal, settings), batch: Batch::Together, machines }))
    }

    /// The NodePool goes first and leaves its nodes behind, so that none is added.
    async fn prepare_removal(&self, names: &BTreeSet<String>) -> Result<(), TaskError> {
        self.delete_objects(POOLS, names).await
    }

    /// The class goes last, and so tells a later attempt what is left to do.
    async fn delete(&self, names: &BTreeSet<String>) -> Result<(), TaskError> {
        self.delete_objects(CLASSES, names).await
    }
}

impl<'a> Karpenter<'a> {
    fn old_by(&self, spec: &PoolSpec) -> OldBy {
        if go_clm::judges_by_class(self.account.update.cluster(), spec) { OldBy::Class } else { OldBy::Claims }
    }

    /// Drift is held back only where `clm` takes it over. Any other NodePool, and the Go CLM's, are left to Karpenter.
    fn component(&self, spec: &PoolSpec) -> Option<Component> {
        let MachineSpec::Karpenter(rendered) = &spec.machines else { return None };
        let mut objects: Vec<Manifest> = rendered.iter().map(|it| it.with_label(OURS, &spec.pool.name)).collect();
        if !go_clm::has_made(self.account.update.cluster(), spec) {
            objects.iter_mut().filter(|it| it.name() == spec.pool.name).for_each(karpenter::hold_back_drift);
        }
        Some(Component { name: spec.pool.name.clone(), objects })
    }

    /// From a class that is not Ready, nothing launches and nothing drifts, so the pool would pass for up to date.
    async fn await_ready(&self, instances: &Instances<'_>) -> Result<(), TaskError> {
        let task = self.account.task;
        let what = format!("read node pool {}", instances.pool);
        let look = || async { Ok(task.read(&what, || instances.lack()).await?.map_or(Ok(()), Err)) };
        task.until(Reason::Replacement, READY_TIMEOUT, look).await
    }

    /// After a change. The delay counts from when the last of the pools is Ready.
    async fn await_judgement_of_claims(&self, specs: &[&PoolSpec]) -> Result<(), TaskError> {
        let mut specs = specs.to_vec();
        specs.retain(|spec| !spec.objects().is_empty() && self.old_by(spec) == OldBy::Claims);
        for spec in &specs {
            self.await_ready(&self.instances(&spec.pool.name, Some(spec)).await?).await?;
        }
        if specs.is_empty() { Ok(()) } else { self.account.task.sleep(DRIFT_DELAY).await }
    }

    async fn instances(&self, name: &str, spec: Option<&PoolSpec>) -> Result<Instances<'a>, TaskError> {
        let old_by = spec.map_or(OldBy::Nothing, |spec| self.old_by(spec));
        Ok(Instances {
            infrastructure: self.account,
            api: self.account.update.api().await?.as_ref(),
            pool: name.to_owned(),
            old_by,
            launched_before: self.account.task.clock.after(CATCHING_UP),
            terminated: BTreeSet::new(),
            planner: OnDemandPlanner::default(),
        })
    }

    async fn delete_objects(&self, kind: &str, pools: &BTreeSet<String>) -> Result<(), TaskError> {
        let deletion = |name: &String| Deletion {
            origin: format!("the removal of node pool {name}"),
            kind: kind.to_owned(),
            labels: [(OURS.to_owned(), name.clone())].into(),
            propagation_policy: Some(Propagation::Orphan),
            ..Deletion::default()
        };
        let deletions: Vec<Deletion> = pools.iter().map(deletion).collect();
        manifests::delete(self.account.task, self.account.update.api().await?.as_ref(), &deletions).await.map(drop)
    }
}

/// The EC2 instances of one pool.
struct Instances<'a> {
    infrastructure: Infrastructure<'a>,
    api: &'a dyn ClusterApi,
    pool: String,
    old_by: OldBy,
    launched_before: Timestamp,
    /// A read may go on listing these for a while.
    terminated: BTreeSet<String>,
    planner: OnDemandPlanner,
}

#[async_trait]
impl Machines for Instances<'_> {
    fn planner(&mut self) -> &mut dyn PoolPlanner {
        &mut self.planner
    }

    async fn observe(&mut self) -> Result<bool, TaskError> {
        let read =
            self.read().await.map_err(|error| error.during(format_args!("cannot read node pool {}", self.pool)))?;
        Ok(std::mem::replace(&mut self.planner.machines, read) != self.planner.machines)
    }

    async fn before_patches(&mut self, _nodes: &NodeIndex) -> Result<(), TaskError> {
        let Infrastructure { task, cloud, .. } = self.infrastructure;
        for id in &self.planner.to_terminate {
            task.check()?;
            cloud.terminate(id).await.map_err(|error| error.during(format_args!("cannot terminate instance {id}")))?;
            self.terminated.insert(id.clone());
            task.observer.note(MetricEvent::Terminated);
            task.did(format_args!("terminated instance {id} of node pool {}", self.pool));
        }
        Ok(())
    }

    async fn sick_zones(&self) -> ports::Result<BTreeMap<String, String>> {
        self.infrastructure.cloud.sick_zones().await
    }
}

impl Instances<'_> {
    async fn read(&self) -> ports::Result<Vec<LaunchedMachine>> {
        let mut tags = self.infrastructure.owner_tag();
        let pool_tag = if self.old_by == OldBy::Class { go_clm::POOL_TAG } else { KARPENTER_LABEL };
        tags.insert(pool_tag.to_owned(), self.pool.clone());
        let mut all = self.infrastructure.cloud.machines(&tags).await?;
        all.retain(|machine| machine.tags.contains_key(KARPENTER_LABEL) && !self.terminated.contains(&machine.id));
        all.sort_by_key(|machine| (machine.launched, machine.id.clone()));
        let old = match self.old_by {
            OldBy::Claims => self.drifted().await?,
            OldBy::Class => go_clm::unlike_class(self.infrastructure.cloud, &self.own(CLASSES).await?, &all).await?,
            OldBy::Nothing => BTreeSet::new(),
        };
        let launched = all.into_iter().map(|Machine { id, zone, launched, .. }| LaunchedMachine {
            is_old: old.contains(&id) && launched < self.launched_before,
            id,
            zone,
            launched,
        });
        Ok(launched.collect())
    }

    /// The pool's object of a kind.
    async fn own(&self, kind: &str) -> ports::Result<Value> {
        let name = &self.pool;
        let found = self.api.list(kind, "").await?.into_iter().flatten().find(|it| it["metadata"]["name"] == *name);
        found.ok_or_else(|| {
            Error::permanent(format!("there is no {kind} named {name}; provisioners.yaml must name it after its pool"))
        })
    }

    /// What keeps Karpenter from launching the pool's machines, or from judging them.
    async fn lack(&self) -> ports::Result<Option<String>> {
        if self.old_by == OldBy::Class {
            let class = self.own(CLASSES).await?;
            let has_conditions = class["status"]["conditions"].is_array();
            return Ok(if has_conditions { karpenter::lack("EC2NodeClass", &class) } else { None });
        }
        let pool = self.own(POOLS).await?;
        let used = &pool["spec"]["template"]["spec"]["nodeClassRef"]["name"];
        let classes = self.api.list(CLASSES, "").await?.unwrap_or_default();
        let is_its = |it: &&Value| it["metadata"]["name"] == *used || it["metadata"]["labels"][OURS] == *self.pool;
        let of_class = classes.iter().filter(is_its).find_map(|class| karpenter::lack("EC2NodeClass", class));
        Ok(of_class.or_else(|| karpenter::lack("NodePool", &pool)))
    }

    async fn drifted(&self) -> ports::Result<BTreeSet<String>> {
        let name = &self.pool;
        let pool = self.own(POOLS).await?;
        let classes = self.api.list(CLASSES, "").await?.unwrap_or_default();
        let claims = self.api.list(CLAIMS, &format!("{KARPENTER_LABEL}={name}")).await?.unwrap_or_default();
        let drifted = claims.iter().filter(|claim| has_drifted(claim, &pool, &classes));
        let ids = drifted.filter_map(|claim| claim["status"]["providerID"].as_str()?.rsplit('/').next());
        Ok(ids.map(str::to_owned).collect())
    }
}
