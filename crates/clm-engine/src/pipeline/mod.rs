//! What can be done to one cluster: an update, its plan, a check, a clean-up and a decommissioning.
//!
//! This is the top layer. It uses `pools`, which uses `roll`, and all three use the steps in `update`.

mod check;
mod decommission;
mod plan;
mod provision;

use std::time::Duration;

use clm_core::list_briefly;
use clm_core::state::Applied;
use clm_render::{Fault, Rendering};
use futures::FutureExt;

pub use check::CheckReport;

use crate::pools::BackendPools;
use crate::status::Phase;
use crate::update::contents::Contents;
use crate::update::plan::{Depth, Plan, Preview};
use crate::update::{Provisioner, UpdateContext, UpdateReport, UpdateRequest};
use crate::{Task, TaskError, pools};

/// An update that has waited longer for its place reads the cloud again.
const FACTS_VALIDITY: Duration = Duration::from_secs(60);

/// What the backends refuse beforehand, and the check of a change of the Kubernetes version.
async fn check_pools(update: &UpdateContext<'_>, rendering: &Rendering, contents: &Contents) -> Result<(), TaskError> {
    let mut change = update.control_plane_upgrade().await?;
    if !update.options.apply_only {
        for pools in BackendPools::all(update) {
            change = change.or(pools.backend.check(&pools.specs(&rendering.pools)).await?);
        }
    }
    match change {
        Some(change) => update.check_version_change(change, rendering.cluster_stack.as_ref(), contents).await,
        None => Ok(()),
    }
}

impl Provisioner {
    async fn prepare_with_pools<'a>(
        &'a self,
        task: &'a Task,
        request: &'a UpdateRequest,
    ) -> Result<(UpdateContext<'a>, Rendering), TaskError> {
        let mut update = self.before_rendering(task, request).await?;
        // The backend decides which of the channel's files a pool needs.
        let faults = pools::backend_faults(update.cluster());
        if !faults.is_empty() {
            return Err(list_briefly(faults).into());
        }
        let rendering = update.render(true).await?;
        Ok((update, rendering))
    }

    /// The pools whose backend does not exist or does not fit. The channel's defaults count.
    pub async fn backend_faults(&self, task: &Task, request: &UpdateRequest) -> Result<Vec<Fault>, TaskError> {
        Ok(pools::backend_faults(self.without_rendering(task, request).await?.cluster()))
    }

    pub async fn plan(&self, task: &Task, request: &UpdateRequest, depth: Depth) -> Result<Plan, TaskError> {
        let work = async {
            let (update, rendering) = self.prepare_with_pools(task, request).await?;
            let api = if rendering.addons.is_empty() { None } else { update.api_if_up().await?.cloned() };
            let contents = update.contents(&rendering, api.as_deref()).await?;
            update.expect(&contents);
            plan::make(&update, &rendering, &contents, depth).await
        };
        work.await.map_err(|error| task.masked(error))
    }

    pub async fn preview(&self, task: &Task, request: &UpdateRequest) -> Result<Preview, TaskError> {
        self.plan(task, request, Depth::Reading).await.map(Preview::from)
    }

    pub async fn provision(&self, task: &Task, request: &UpdateRequest) -> Result<UpdateReport, TaskError> {
        let work = async {
            let (mut update, mut rendering) = self.prepare_with_pools(task, request).await?;
            if let Some(owner) = &request.owner {
                update.check_stamp(owner).await?;
            }
            let prepared_at = task.clock.now();
            task.checkpoint().await?;
            if clm_core::time::between(prepared_at, task.clock.now()) > FACTS_VALIDITY {
                (update, rendering) = self.prepare_with_pools(task, request).await?;
            }
            provision::run(update, rendering).boxed().await
        };
        work.await.map_err(|error| task.masked(error))
    }

    /// The machines that have become outdated since the `last` update, with no new release.
    pub async fn outdated_machines(
        &self,
        task: &Task,
        request: &UpdateRequest,
        last: &Applied,
    ) -> Result<Vec<String>, TaskError> {
        let update = self.without_channel(task, request, last.context.as_deref()).await?;
        let mut names = Vec::new();
        for pools in BackendPools::all(&update) {
            names.extend(pools.backend.outdated(last).await?);
        }
        Ok(names)
    }

    /// Undoes what an unfinished update has left, as far as that takes no eviction. It needs no channel that renders.
    pub async fn clean_up(&self, task: &Task, request: &UpdateRequest) -> Result<(), TaskError> {
        task.enter(Phase::CleanUp);
        let update = self.without_rendering(task, request).await?;
        provision::clean_up(&update).await.map_err(|error| task.masked(error))
    }
}
