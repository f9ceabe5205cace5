//! Shows the controller's latest plan.

use std::sync::Arc;

use clm_core::cluster::Lifecycle;
use clm_core::fleet::{Action, Decision, StageReport, StageStates, Step};
use clm_core::waiting::Reason;
use jiff::Timestamp;

use super::Controller;
use super::fleet::Known;
use super::job::Job;
use crate::status::{ClusterView, Snapshot, Standing};

impl Controller {
    /// The decisions are about the fleet as it is now.
    pub(super) fn publish(&mut self, decisions: &[Decision], stages: Vec<StageReport>) {
        let fetched: Vec<bool> = self.fleet.clusters.values().map(|known| self.fleet.is_fetched(known)).collect();
        let (mut members, now) = (self.fleet.clusters.values_mut().collect::<Vec<_>>(), self.parts.clock.now());
        let (mut clusters, state) = (Vec::with_capacity(decisions.len()), self.parts.records.state_cell.state());
        for decision in decisions {
            let known = &mut *members[decision.member];
            let job = self.jobs.get(&known.cluster.id);
            clusters.extend(view(known, job, decision, &state.lanes, fetched[decision.member], now));
        }
        self.is_ready |=
            !fetched.contains(&false) && ["registry", "channel"].iter().all(|part| self.last_polls.contains_key(part));
        let (mut last_polls, problems, orders) = (self.last_polls.clone(), self.problems.clone(), self.orders().0);
        // They report only changes.
        last_polls.remove("peers");
        let snapshot = Snapshot {
            ready: self.is_ready,
            standby: false,
            leader: None,
            planning: self.turn_began.elapsed(),
            workers: self.parts.config.workers,
            stages,
            orders,
            last_polls,
            problems,
            clusters,
        };
        self.control.status.send_replace(Arc::new(snapshot));
    }
}

fn view(
    known: &mut Known,
    job: Option<&Job>,
    decision: &Decision,
    lanes: &StageStates,
    is_fetched: bool,
    now: Timestamp,
) -> Option<ClusterView> {
    let cluster = Some(&known.cluster).filter(|cluster| cluster.lifecycle() != Some(Lifecycle::Decommissioned))?;
    let waiting = match &decision.step {
        Step::Stop(wait) | Step::Wait(wait) => Some(wait.clone()),
        _ => None,
    };
    // Of a failure that an earlier process saw, only the stored lane knows.
    let lane = || lanes.get(&known.track)?.get(&decision.stage);
    let has_failed = || lane().is_some_and(|lane| lane.trial.failed.contains(&cluster.id));
    let mut status = cluster.status.clone();
    let state = match (job.and_then(|job| job.update.as_ref()), waiting.as_ref().map(|wait| wait.reason)) {
        (Some(update), _) => {
            status.begin(&update.version);
            Standing::Updating
        }
        (None, Some(Reason::Halt)) if known.failure.is_some() || has_failed() => Standing::Failed,
        (None, Some(Reason::Invalid)) if !is_fetched => Standing::Waiting,
        (None, Some(Reason::Backoff | Reason::Invalid)) => Standing::Failed,
        (None, _) if decision.action == Action::None => Standing::UpToDate,
        (None, _) => Standing::Waiting,
    };
    known.outdated_since = (state != Standing::UpToDate).then(|| known.outdated_since.unwrap_or(now));
    Some(ClusterView {
        id: cluster.id.clone(),
        alias: cluster.alias.clone(),
        environment: cluster.environment.clone(),
        channel: cluster.channel.clone(),
        lifecycle_status: cluster.lifecycle_status.clone(),
        stage: decision.stage.clone(),
        state,
        action: decision.action,
        desired_version: decision.desired.clone(),
        outdated_since: known.outdated_since,
        waiting,
        status,
        update: job.map(|job| job.task.progress.clone()),
        track: known.track.clone(),
        last_update: known.last_update.clone(),
        history: known.history.clone(),
    })
}
