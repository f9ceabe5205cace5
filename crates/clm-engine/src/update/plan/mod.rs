//! What an update would change, found out without changing anything.

mod objects;
mod pools;
mod report;
mod stacks;

use clm_core::Strings;
use clm_core::eks::EksChange;
use clm_core::manifest::Manifest;
use clm_render::Rendering;

pub use report::{Blockage, DataLoss, ObjectPlan, Plan, PlanAction, PoolPlan, Preview, StackPlan};
pub(crate) use stacks::StackPreview;

use super::UpdateContext;
use super::contents::Contents;
use crate::TaskError;

/// How far a plan may go to find things out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// It only reads, and leaves the details out.
    Reading,
    /// It makes change sets, and deletes them again.
    ChangeSets,
    /// It also puts a template that is too large for a request in the bucket, where that stays.
    Uploads,
}

/// A plan that is being made. Each backend adds its pools.
pub(crate) struct PlanBuilder<'a> {
    update: &'a UpdateContext<'a>,
    rendering: &'a Rendering,
    contents: &'a Contents,
    pool_objects: Vec<Manifest>,
    depth: Depth,
    plan: Plan,
    /// The machines whose nodes would be drained, each with the name of its pool.
    to_remove: Strings,
    pools_that_keep_disks: Vec<String>,
}

impl<'a> PlanBuilder<'a> {
    /// Plans what comes before the pools. `pool_objects` are those that the pools' backends apply.
    pub async fn begin(
        update: &'a UpdateContext<'a>,
        rendering: &'a Rendering,
        contents: &'a Contents,
        pool_objects: Vec<Manifest>,
        depth: Depth,
    ) -> Result<Self, TaskError> {
        let task = update.task;
        update.check_api_versions(contents).await?;
        let mut builder = Self {
            update,
            rendering,
            contents,
            pool_objects,
            depth,
            plan: Plan::default(),
            to_remove: Strings::new(),
            pools_that_keep_disks: Vec::new(),
        };
        if let Some(infrastructure) = update.infrastructure() {
            builder.main_stacks(infrastructure).await?;
            // With a registry file, a cluster can be `requested` there long after it was created.
            let is_created = |it: &StackPlan| it.name == update.cluster().local_id && it.action == PlanAction::Create;
            if update.is_new() || builder.plan.stacks.iter().any(is_created) {
                builder.plan.has_no_api = match update.api().await {
                    Ok(api) => task.abortable(api.ping()).await?.is_err(),
                    Err(_) => true,
                };
            }
        }
        if builder.has_api() {
            let api = update.api().await?;
            task.read("reach the API server", || api.ping()).await?;
            builder.objects().await?;
            builder.pruning().await?;
        } else {
            builder.objects_of_new_cluster();
        }
        Ok(builder)
    }

    /// Once the pools have been added.
    pub async fn finish(mut self) -> Result<Plan, TaskError> {
        if let Some(infrastructure) = self.update.infrastructure() {
            self.stack_deletions(infrastructure).await?;
        }
        self.blockers().await?;
        self.plan.notes.extend(self.update.task.progress.get().warnings);
        Ok(self.plan)
    }

    pub fn has_api(&self) -> bool {
        !self.plan.has_no_api
    }

    /// The update would fail for this.
    pub fn refuse(&mut self, why: String) {
        self.plan.refusals.push(why);
    }

    pub fn upgrades(&mut self, changes: &[EksChange]) {
        self.plan.upgrades.extend(changes.iter().map(EksChange::to_string));
    }

    /// Those of the objects that would change.
    pub fn changes_to(&self, objects: &[Manifest]) -> impl Iterator<Item = &ObjectPlan> {
        self.plan.objects.iter().filter(|it| objects.iter().any(|own| own.kind() == it.kind && own.name() == it.name))
    }
}
