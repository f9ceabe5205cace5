//! Looks at each poll for machines that have become outdated with no new release, and has those clusters updated
//! again: a host has joined a pool, or someone has changed the launch template of an adopted group.

use std::sync::Arc;

use clm_core::list_briefly;
use clm_core::state::{Applied, Record};
use clm_core::version::Version;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::Controller;
use super::drift::Visit;
use super::ownership::shows_loss;
use crate::TaskError;

impl Visit {
    /// It records that the update to the cluster's own version is unfinished. The fleet planner then starts that as
    /// it does any other, in its turn and its window.
    async fn look_for_outdated_machines(&self) -> Result<(), TaskError> {
        let (task, cluster, Some(last)) = (&self.task, &self.request.cluster, &self.last) else { return Ok(()) };
        let old = self.in_time(self.parts.provisioner.outdated_machines(task, &self.request, last)).await?;
        if old.is_empty() {
            return Ok(());
        }
        task.span.in_scope(|| tracing::info!("an update is due for {}", list_briefly(old)));
        let mut record = Record { status: cluster.status.clone(), lifecycle: None };
        record.status.begin(&Version::parse(&cluster.status.current_version));
        task.write("record that an update is due", || self.parts.records.write(&cluster.id, &record, |_| {})).await
    }
}

impl Controller {
    /// Gives the time of the next look.
    pub(super) fn watch_pools(&mut self, shutdown: &CancellationToken) -> Option<Timestamp> {
        let clock = self.parts.clock;
        let state = self.parts.records.state_cell.state();
        if self.parts.config.dry_run || self.next_look_at_pools > Some(clock.now()) {
            return self.next_look_at_pools;
        }
        self.next_look_at_pools = Some(clock.after(self.parts.config.interval));
        for known in self.fleet.clusters.values() {
            let is_watched = known.stored.applied.as_ref().is_some_and(Applied::has_watched_pools);
            if !is_watched || self.unsettled(known).is_some() || known.cluster.is_blocked() || shows_loss(known, &state)
            {
                continue;
            }
            let Some(guard) = known.drift.try_exclude() else { continue };
            let visit = self.visit(known, shutdown);
            let permits = Arc::clone(&self.drift.permits);
            self.drift.running.spawn(async move {
                let Ok(_permit) = visit.task.abortable(permits.acquire()).await else { return };
                if let Err(TaskError::Failed(error)) = Box::pin(visit.look_for_outdated_machines()).await {
                    visit.task.span.in_scope(|| tracing::warn!("cannot look for outdated machines: {error}"));
                }
                drop(guard);
            });
        }
        self.next_look_at_pools
    }
}
