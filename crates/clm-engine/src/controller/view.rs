//! Shows the controller's latest plan.

use std::sync::Arc;

use clm_core::cluster::Lifecycle;
use clm_core::fleet::{Action, Decision, Place, StageReport, StageStates, Step};
use clm_core::version::{Revision, Version};
use clm_core::waiting::{Reason, Wait};

use super::job::Job;
use super::known::Known;
use super::{Controller, PEERS, Parts};
use crate::status::{ClusterView, Ending, History, SharedDrift, Snapshot, Standing};

impl Controller {
    /// The decisions are about the fleet as it is now.
    pub(super) fn publish(&mut self, decisions: &[Decision], stages: Vec<StageReport>) {
        let fetched: Vec<bool> = self.fleet.clusters.values().map(|known| self.fleet.is_fetched(known)).collect();
        let mut members: Vec<_> = self.fleet.clusters.values_mut().collect();
        let mut clusters = Vec::with_capacity(decisions.len());
        let state = self.parts.records.state_cell.state();
        for decision in decisions {
            let known = &mut *members[decision.member];
            let job = self.jobs.get(&known.cluster.id);
            clusters.extend(view(known, job, decision, &state.stage_states, fetched[decision.member], &self.parts));
        }
        self.is_ready |=
            !fetched.contains(&false) && ["registry", "channel"].iter().all(|part| self.last_polls.contains_key(part));
        let mut last_polls = self.last_polls.clone();
        let problems = self.problems.clone();
        let orders = self.orders().0;
        // They report only changes.
        last_polls.remove(PEERS);
        let snapshot = Snapshot {
            ready: self.is_ready,
            standby: false,
            leader: None,
            planning: self.turn_began.elapsed(),
            workers: self.parts.config.workers,
            busy_workers: self
                .jobs
                .values()
                .filter(|job| job.update.is_some() && job.task.place() == Place::Held)
                .count(),
            releases: self.parts.records.state_cell.releases(),
            stages,
            orders,
            last_polls,
            problems,
            clusters,
        };
        self.control.status.send_replace(Arc::new(snapshot));
    }
}

/// The id of the release that the cluster runs. Its stage's target counts if that would give it nothing else.
fn release_of(known: &Known, target: Option<&Revision>) -> String {
    let current = &known.cluster.status.current_version;
    let is_same = |target: &&Revision| {
        let hash = known.hashes.at(target.edited);
        target.id == Version::revision_of(current)
            && (hash == known.hashes.at(known.applied()) || current.ends_with(hash))
    };
    let last_success = known.stored.history.iter().rfind(|update| update.outcome == Ending::Succeeded);
    let recorded = last_success.filter(|update| update.revision == Version::revision_of(current));
    let id = target.filter(is_same).map(Revision::release_id).or(recorded.map(|update| update.release.as_str()));
    id.unwrap_or(Version::revision_of(current)).to_owned()
}

fn view(
    known: &mut Known,
    job: Option<&Job>,
    decision: &Decision,
    stage_states: &StageStates,
    is_fetched: bool,
    parts: &Parts,
) -> Option<ClusterView> {
    let cluster = Some(&known.cluster).filter(|cluster| cluster.lifecycle() != Some(Lifecycle::Decommissioned))?;
    let stall = if job.is_none() { known.stored.stall.as_ref() } else { None };
    let waiting = match &decision.step {
        Step::Stop(wait) | Step::Wait(wait) => Some(wait.clone()),
        Step::Idle if stall.is_some() => Some(Wait::new(Reason::Gate, "its workloads have not rolled out")),
        Step::Idle if !known.kept_pools.is_empty() => Some(known.pool_removal(parts, &known.kept_pools)),
        _ => None,
    };
    // Of a failure that an earlier process saw, only the stored stage knows.
    let stage_state = || stage_states.get(&known.track)?.get(&decision.stage);
    let has_failed = || stage_state().is_some_and(|stage_state| stage_state.verification.failed.contains(&cluster.id));
    let mut status = cluster.status.clone();
    stall.into_iter().for_each(|stall| status.fail(&stall.error));
    let state = match (job.and_then(|job| job.update.as_ref()), waiting.as_ref().map(|wait| wait.reason)) {
        (Some(update), _) => {
            status.begin(&update.version);
            Standing::Updating
        }
        (None, _) if stall.is_some() => Standing::Failed,
        (None, Some(Reason::PoolRemoval)) => Standing::Waiting,
        (None, Some(Reason::Halt)) if known.failure.is_some() || has_failed() => Standing::Failed,
        (None, Some(Reason::Invalid)) if !is_fetched => Standing::Waiting,
        (None, Some(Reason::Backoff | Reason::Invalid)) => Standing::Failed,
        (None, _) if decision.action == Action::None => Standing::UpToDate,
        (None, _) => Standing::Waiting,
    };
    known.outdated_since = (state != Standing::UpToDate).then(|| known.outdated_since.unwrap_or(parts.clock.now()));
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
        drift: SharedDrift(known.drift.report.clone()),
        history: History(known.stored.clone()),
        release: release_of(known, stage_state().and_then(|stage_state| stage_state.target.as_ref())),
        desired_release: decision.revision.as_ref().map(|release| release.release_id().to_owned()),
    })
}
