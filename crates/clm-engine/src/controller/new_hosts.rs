//! Looks at each poll for hosts that have joined a pool since its last update, and has those clusters updated again.

use std::sync::Arc;

use clm_core::list_briefly;
use clm_core::state::Record;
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
    async fn look_for_new_hosts(&self) -> Result<(), TaskError> {
        let (task, cluster, Some(last)) = (&self.task, &self.request.cluster, &self.last) else { return Ok(()) };
        let old = self.in_time(self.parts.provisioner.outdated_hosts(task, &self.request, last)).await?;
        if old.is_empty() {
            return Ok(());
        }
        task.span.in_scope(|| tracing::info!("an update is due for the hosts {}", list_briefly(old)));
        let mut record = Record { status: cluster.status.clone(), lifecycle: None };
        record.status.begin(&Version::parse(&cluster.status.current_version));
        task.write("record that an update is due", || self.parts.records.write(&cluster.id, &record, |_| {})).await
    }
}

impl Controller {
    /// Gives the time of the next look.
    pub(super) fn watch_hosts(&mut self, shutdown: &CancellationToken) -> Option<Timestamp> {
        let (clock, state) = (self.parts.clock, self.parts.records.state_cell.state());
        if self.parts.config.dry_run || self.next_look_at_hosts > Some(clock.now()) {
            return self.next_look_at_hosts;
        }
        self.next_look_at_hosts = Some(clock.after(self.parts.config.interval));
        for known in self.fleet.clusters.values() {
            let has_hosts = known.stored.applied.as_ref().is_some_and(|applied| !applied.hosts.is_empty());
            if !has_hosts || self.unsettled(known).is_some() || known.cluster.is_blocked() || shows_loss(known, &state)
            {
                continue;
            }
            let Some(guard) = known.drift.try_exclude() else { continue };
            let (visit, permits) = (self.visit(known, shutdown), Arc::clone(&self.drift.permits));
            self.drift.running.spawn(async move {
                let Ok(_permit) = visit.task.abortable(permits.acquire()).await else { return };
                if let Err(TaskError::Failed(error)) = Box::pin(visit.look_for_new_hosts()).await {
                    visit.task.span.in_scope(|| tracing::warn!("cannot look for new hosts: {error}"));
                }
                drop(guard);
            });
        }
        self.next_look_at_hosts
    }
}
