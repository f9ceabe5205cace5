//! The steps of an update in their order: infrastructure, pools, manifests, removal.

use std::sync::Arc;
use std::time::Duration;

use clm_core::marks::{self, Role};
use clm_core::node::Node;
use clm_core::roll::Goal;
use clm_render::{PoolSpec, Rendering};

use crate::pools::BackendPools;
use crate::ports::Pods;
use crate::roll::OpenPool;
use crate::status::Phase;
use crate::update::contents::Contents;
use crate::update::{UpdateContext, UpdateReport};
use crate::{TaskError, evictor, lock, roll};

/// If the workers took longer, or changed, the manifests are compared again.
const CHECK_VALIDITY: Duration = Duration::from_secs(60);

/// The pools that are applied, and then rolled, at one point of an update.
#[derive(Clone, Copy, PartialEq)]
enum PoolTier {
    ControlPlane,
    /// They come before the manifests, since webhooks need nodes to run on.
    Workers,
    AfterManifests,
}

struct Pipeline<'a> {
    update: &'a UpdateContext<'a>,
    specs: &'a [PoolSpec],
    backends: Vec<BackendPools<'a>>,
}

/// The objects of a rendering, and whether they may be applied. Until the API server answers, charts can only be tried.
async fn first_contents(update: &UpdateContext<'_>, rendering: &Rendering) -> Result<(Contents, bool), TaskError> {
    if rendering.addons.is_empty() || rendering.has_placeholders {
        return Ok((update.contents_with(rendering, Vec::new()), rendering.addons.is_empty()));
    }
    Ok(match update.api_if_up().await? {
        Some(api) => (update.contents(rendering, Some(api.as_ref())).await?, true),
        None if update.is_new() => (update.contents(rendering, None).await?, false),
        // This update may be what repairs the control plane, and a chart may not render without that.
        None => (update.contents_with(rendering, Vec::new()), false),
    })
}

pub async fn run(mut update: UpdateContext<'_>, rendering: Rendering) -> Result<UpdateReport, TaskError> {
    let (mut contents, mut is_final) = first_contents(&update, &rendering).await?;
    update.check_api_versions(&contents).await?;
    // It fails for a version of an EKS add-on that cannot be had.
    update.eks_changes().await?;
    super::check_pools(&update, &rendering, &contents).await?;
    let rendering = update.apply_infrastructure(rendering).await?;
    if update.infrastructure().is_some() {
        (contents, is_final) = first_contents(&update, &rendering).await?;
    }
    update.expect(&contents);
    let mut contents = Arc::new(contents);
    *lock(&update.manifests_ahead) = is_final.then(|| contents.clone());
    let pipeline = Pipeline::new(&update, &rendering.pools);
    pipeline.apply(PoolTier::ControlPlane).await?;
    let api = update.ready_api().await?.clone();
    if !is_final {
        contents = Arc::new(update.contents(&rendering, Some(api.as_ref())).await?);
        update.expect(&contents);
        *lock(&update.manifests_ahead) = Some(contents.clone());
    }
    finish(&pipeline, &contents).await
}

/// From the point at which the API server answers.
async fn finish(pipeline: &Pipeline<'_>, contents: &Contents) -> Result<UpdateReport, TaskError> {
    let update = pipeline.update;
    let replaces = !update.options.apply_only;
    let is_rollback = update.request.is_rollback;
    let rolls_at_once = replaces && !update.is_new();
    let replace = async |tier| if rolls_at_once { pipeline.roll(tier, Goal::Replace).await } else { Ok(()) };
    // A new cluster's nodes become Ready only once the network add-on is in.
    let boot = async || {
        pipeline.roll(PoolTier::ControlPlane, Goal::Boot).await?;
        pipeline.roll(PoolTier::Workers, Goal::Boot).await
    };

    if is_rollback {
        update.begin_undoing(contents).await?;
    }
    if !update.is_new() {
        update.apply_before_nodes(contents, pipeline.is_empty(PoolTier::ControlPlane) && !is_rollback).await?;
    }
    replace(PoolTier::ControlPlane).await?;
    if let Some(eks) = update.existing_eks() {
        eks.upgrade().await?;
    }
    // Only the new control plane can judge the manifests. A rollback restores the nodes whatever it says of them.
    let mut checked = None;
    if !is_rollback && !pipeline.is_empty(PoolTier::Workers) {
        checked = Some((update.check_manifests(contents).await?, update.task.clock.after(CHECK_VALIDITY)));
    }
    pipeline.apply(PoolTier::Workers).await?;
    replace(PoolTier::Workers).await?;
    lock(&update.manifests_ahead).take();
    let has_changed = update.task.progress.with(|progress| progress.has_changed);
    let checked = checked.filter(|(_, until)| !has_changed && update.task.clock.now() < *until);
    let compared = update.apply_components(contents, checked.map(|(compared, _)| compared)).await?;
    let boots = replaces && update.is_new();
    // Add-ons need nodes to become healthy, and the nodes may need one of the add-ons.
    let boots_with_addons = boots && !contents.addons.is_empty();
    let early_boot = async { if boots_with_addons { boot().await } else { Ok(()) } };
    let (left_behind, ()) = tokio::try_join!(Box::pin(update.apply_addons(contents, &compared)), Box::pin(early_boot))?;
    pipeline.apply(PoolTier::AfterManifests).await?;
    replace(PoolTier::AfterManifests).await?;
    if boots && !boots_with_addons {
        update.task.enter(Phase::Workers);
        boot().await?;
    }
    let kept_pools = pipeline.remove_unlisted().await?;
    if replaces {
        roll::await_moved_workloads(update).await?;
        pipeline.sweep(kept_pools.is_empty()).await?;
    }
    if let Some(eks) = update.existing_eks() {
        eks.conclude().await?;
    }
    let mut items = update.input.control_plane_items.clone();
    items.retain(|key, value| key.starts_with("eks_") && update.request.cluster.item(key) != Some(value));
    if let Some(owner) = &update.request.owner {
        update.renew_stamp(owner).await?;
    }
    let mut applied = update.applied(contents).await;
    if replaces {
        for pools in &pipeline.backends {
            pools.specs(pipeline.specs).into_iter().for_each(|spec| pools.backend.watch(spec, &mut applied));
        }
    }
    Ok(UpdateReport { kept_pools, items, applied: Some(applied), left_behind })
}

/// Undoes what an unfinished update has left, as far as that takes no eviction.
pub async fn clean_up(update: &UpdateContext<'_>) -> Result<(), TaskError> {
    // A cluster that has no machine yet may have no API either.
    if let Some(infrastructure) = update.infrastructure()
        && update.is_new()
        && infrastructure.own_machines().await?.is_empty()
    {
        return Ok(());
    }
    let pipeline = Pipeline::new(update, &[]);
    for BackendPools { backend, .. } in &pipeline.backends {
        let mut open = Vec::new();
        for name in backend.deployed().await? {
            open.extend(backend.open(&name, None, Goal::CleanUp).await?);
        }
        roll::run(update, open).await?;
    }
    pipeline.sweep(false).await
}

impl<'a> Pipeline<'a> {
    fn new(update: &'a UpdateContext<'a>, specs: &'a [PoolSpec]) -> Self {
        Self { update, specs, backends: BackendPools::all(update) }
    }

    fn specs_in(&self, tier: PoolTier, pools: &BackendPools) -> Vec<&'a PoolSpec> {
        let mut specs = pools.specs(self.specs);
        specs.retain(|spec| match tier {
            PoolTier::AfterManifests => pools.backend.follows_manifests(),
            _ => !pools.backend.follows_manifests() && spec.pool.is_master() == (tier == PoolTier::ControlPlane),
        });
        specs
    }

    fn is_empty(&self, tier: PoolTier) -> bool {
        self.backends.iter().all(|pools| self.specs_in(tier, pools).is_empty())
    }

    async fn apply(&self, tier: PoolTier) -> Result<(), TaskError> {
        for pools in &self.backends {
            let specs = self.specs_in(tier, pools);
            if !specs.is_empty() {
                self.update.task.take_place().await?;
                self.update.task.enter(if tier == PoolTier::ControlPlane {
                    Phase::ControlPlane
                } else {
                    Phase::Workers
                });
                pools.backend.apply(&specs).await?;
            }
        }
        Ok(())
    }

    /// Control-plane pools go one after another.
    async fn roll(&self, tier: PoolTier, goal: Goal) -> Result<(), TaskError> {
        let mut open: Vec<OpenPool> = Vec::new();
        for pools in &self.backends {
            for spec in self.specs_in(tier, pools) {
                open.extend(pools.backend.open(&spec.pool.name, Some(spec), goal).await?);
                if tier == PoolTier::ControlPlane {
                    roll::run(self.update, std::mem::take(&mut open)).await?;
                }
            }
            if tier == PoolTier::ControlPlane {
                for spec in self.specs_in(PoolTier::Workers, pools) {
                    roll::run(self.update, Vec::from_iter(pools.backend.open_early(spec, goal).await?)).await?;
                }
            }
        }
        roll::run(self.update, open).await
    }

    /// Gives the names of the pools that have to wait.
    async fn remove_unlisted(&self) -> Result<Vec<String>, TaskError> {
        let mut kept = Vec::new();
        for pools in &self.backends {
            self.update.task.enter(Phase::Removal);
            let mut names = pools.unlisted().await?;
            // A pool that the record has with another backend loses its old machines.
            let is_in_record = |name: &String| self.update.cluster().pool(name).is_some();
            names.retain(|name| is_in_record(name) || !self.update.request.later_pools.contains(name));
            if !self.update.request.may_remove_pools {
                kept.extend(names);
                continue;
            }
            if !names.is_empty() {
                self.update.task.take_place().await?;
            }
            pools.backend.prepare_removal(&names).await?;
            let mut open = Vec::new();
            for name in &names {
                open.extend(pools.backend.open(name, None, Goal::Remove).await?);
            }
            roll::run(self.update, open).await?;
            pools.backend.delete(&names).await?;
        }
        Ok(kept)
    }

    /// Takes the marks off the Nodes that no roll has seen to. One that is being drained stays cordoned, since its
    /// machine is about to end.
    async fn sweep(&self, has_rolled: bool) -> Result<(), TaskError> {
        if self.backends.is_empty() {
            return Ok(());
        }
        for pools in &self.backends {
            pools.backend.finish(has_rolled).await?;
        }
        let task = self.update.task;
        let api = self.update.api().await?;
        let free = || async {
            let patch = |node: &Node| marks::assign(node, Role::Free, task.clock.now());
            let nodes = api.nodes("").await?;
            for patch in nodes.iter().filter(|node| !marks::is_draining(node)).filter_map(patch).collect::<Vec<_>>() {
                api.patch_node(&patch).await?;
            }
            Ok(())
        };
        task.write("release the nodes", free).await?;
        evictor::reattach_abandoned(api.as_ref(), task, Pods::Detached).await
    }
}
