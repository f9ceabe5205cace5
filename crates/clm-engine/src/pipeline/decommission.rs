//! Deletes a cluster: the machines that its backends hold, and then its infrastructure.

use clm_render::Channel;

use crate::pools::BackendPools;
use crate::status::Phase;
use crate::update::{Provisioner, UpdateContext, UpdateRequest};
use crate::{Task, TaskError};

impl Provisioner {
    /// On AWS no default applies, so that no channel is needed. A plugin is called with the items that it always gets.
    async fn leaving<'a>(&'a self, task: &'a Task, request: &'a UpdateRequest) -> Result<UpdateContext<'a>, TaskError> {
        let mut update = UpdateContext::new(self, task, request, Channel::default()).await?;
        if request.cluster.needs_channel_to_leave() {
            update.input.channel = self.load(task, request).await?;
            update.input.settle_items();
            update.secrets().decrypt_items(&mut update.input.cluster).await?;
        }
        Ok(update)
    }

    /// What [`Self::decommission`] would delete.
    pub async fn inventory(&self, task: &Task, request: &UpdateRequest) -> Result<Vec<String>, TaskError> {
        inventory(&self.leaving(task, request).await?).await
    }

    pub async fn decommission(&self, task: &Task, request: &UpdateRequest) -> Result<(), TaskError> {
        task.enter(Phase::Removal);
        let update = self.leaving(task, request).await?;
        // Before anything is touched: all that has to be listed can be, and it is this cluster's.
        inventory(&update).await?;
        task.take_place().await?;
        for pools in BackendPools::all(&update) {
            pools.backend.decommission().await?;
        }
        match update.infrastructure() {
            Some(infrastructure) => infrastructure.decommission().await,
            None => Ok(()),
        }
    }
}

async fn inventory(update: &UpdateContext<'_>) -> Result<Vec<String>, TaskError> {
    let mut found = Vec::new();
    for pools in BackendPools::all(update) {
        found.extend(pools.backend.inventory().await?);
    }
    if let Some(infrastructure) = update.infrastructure() {
        found.extend(infrastructure.inventory().await?);
    }
    Ok(found)
}
