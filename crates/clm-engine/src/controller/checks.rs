//! Runs the stages' checks.

use std::time::Duration;

use clm_core::cluster::ClusterId;
use clm_core::fleet::{GateResult, GateRun};
use clm_core::policy::{GateCheck, Stage};
use clm_core::version::{Revision, Version};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::task::JoinSet;

use super::health::HealthCheck;
use super::known::Known;
use super::{Controller, Parts};
use crate::lock;

const CLUSTERS_AT_ONCE: usize = 8;

/// Every cluster is looked at, since each stalled rollout counts against the failure budget. Once one is ill, the rest
/// get no second look.
async fn check_health(parts: &Parts, stage: &Stage, checks: &[HealthCheck]) -> Result<(), String> {
    let first_fault = std::sync::OnceLock::new();
    let run = async |at: usize| {
        let patience = if first_fault.get().is_some() { Duration::ZERO } else { stage.gate_interval };
        if let Err(fault) = checks[at].run(parts, patience).await {
            first_fault.get_or_init(|| fault);
        }
    };
    let runs: Vec<_> = (0..checks.len()).map(&run).collect();
    stream::iter(runs).buffer_unordered(CLUSTERS_AT_ONCE).collect::<()>().await;
    first_fault.get().cloned().map_or(Ok(()), Err)
}

async fn examine(parts: &Parts, stage: &Stage, run: &GateRun, checks: &[HealthCheck]) -> Result<(), String> {
    if stage.checks_health {
        check_health(parts, stage, checks).await?;
    }
    let clusters: Vec<_> = checks.iter().map(|check| check.request.cluster.clone()).collect();
    for gate in stage.gates.iter().filter(|gate| run.last || !matches!(gate, GateCheck::Command { .. })) {
        parts.gates.check(gate, &clusters, &run.revision.id).await.map_err(|error| error.message)?;
    }
    Ok(())
}

/// Health checks in the stages that are still being updated.
#[derive(Default)]
pub struct EarlyChecks {
    pub running: JoinSet<Vec<ClusterId>>,
    due: Option<Timestamp>,
}

impl Controller {
    fn health_check(&self, known: &Known, release: &Revision, resumed: Option<Timestamp>) -> HealthCheck {
        let request = self.fleet.request(&self.parts, known, &release.id, release.edited);
        HealthCheck { request, rollouts: known.rollouts.clone(), release: release.clone(), resumed }
    }

    /// A stage's gates run only once all its clusters have the target, which can take days. A rollout that stalls on
    /// the first ones must spend the budget before that. Gives the time of the next look.
    pub(super) fn start_early_checks(&mut self) -> Option<Timestamp> {
        let state = self.parts.records.state_cell.state();
        let orders = self.orders();
        let is_unseen = |known: &&Known| {
            known.stored.stall.is_none() && !lock(&known.rollouts).has_been_healthy && !known.cluster.is_blocked()
        };
        let with_target = |known| {
            let Known { cluster, track, hashes, .. }: &Known = known;
            let stage = Some(&self.policy.stages[self.policy.stage_of(cluster)?]).filter(|it| it.checks_health)?;
            let target = state
                .stage_states
                .get(track)?
                .get(&stage.name)
                .filter(|stage_state| !stage_state.is_proved())?
                .target
                .as_ref()?;
            let version = Version { revision: target.id.clone(), cluster_hash: hashes.at(target.edited).to_owned() };
            let is_gated = self.running_gates.iter().any(|(run, _)| run.track == *track && run.stage == stage.name);
            let is_due = cluster.status.is_at(&version) && !self.jobs.contains_key(&cluster.id) && !is_gated;
            is_due.then_some((known, target, stage.gate_interval))
        };
        // An idle fleet is not gone through.
        let is_unproved = |stage: &Stage| {
            state.stage_states.values().filter_map(|of_track| of_track.get(&stage.name)).any(|it| !it.is_proved())
        };
        let mut unseen = Vec::new();
        if self.policy.stages.iter().any(|stage| stage.checks_health && is_unproved(stage)) {
            unseen.extend(self.fleet.clusters.values().filter(is_unseen).filter_map(with_target));
        }
        let interval =
            if self.parts.config.dry_run { None } else { unseen.iter().map(|(.., interval)| *interval).min() };
        let due = interval.map(|interval| self.early_checks.due.unwrap_or(self.parts.clock.after(interval)));
        if due.is_none_or(|due| self.parts.clock.now() < due) || !self.early_checks.running.is_empty() {
            self.early_checks.due = if self.early_checks.running.is_empty() { due } else { None };
            return self.early_checks.due;
        }
        let check = |(known, target, _)| self.health_check(known, target, orders.resumed(target));
        let checks = Vec::from_iter(unseen.into_iter().map(check));
        let parts = self.parts.clone();
        self.early_checks.due = None;
        self.early_checks.running.spawn(async move {
            // What counts is stored with the cluster.
            let looks: Vec<_> = checks.iter().map(|check| check.run(&parts, Duration::ZERO)).collect();
            stream::iter(looks).buffer_unordered(CLUSTERS_AT_ONCE).count().await;
            checks.iter().map(|check| check.request.cluster.id.clone()).collect()
        });
        None
    }

    /// Starts the checks that are due, and ends those whose revision or clusters are no longer the stage's.
    pub(super) fn start_checks(&mut self, gate_runs: Vec<GateRun>) {
        self.running_gates.retain(|(running, handle)| {
            gate_runs.iter().any(|run| GateRun { last: running.last, ..run.clone() } == *running) || {
                handle.abort();
                false
            }
        });
        if self.parts.config.dry_run {
            return;
        }
        for run in gate_runs {
            let is_running = self
                .running_gates
                .iter()
                .any(|(running, _)| (&running.track, &running.stage) == (&run.track, &run.stage));
            let Some(stage) = self.policy.stages.iter().find(|stage| stage.name == run.stage && !is_running).cloned()
            else {
                continue;
            };
            let clusters = run.clusters.iter().filter_map(|id| self.fleet.clusters.get(id));
            let resumed = self.orders().resumed(&run.revision);
            let checks: Vec<_> = clusters.map(|known| self.health_check(known, &run.revision, resumed)).collect();
            let parts = self.parts.clone();
            let asked = run.clone();
            let handle = self.checks.spawn(async move {
                let started = parts.clock.now();
                let fault = examine(&parts, &stage, &run, &checks).await.err();
                GateResult { run, started, finished: parts.clock.now(), fault }
            });
            self.running_gates.push((asked, handle));
        }
    }

    pub(super) fn accept(&mut self, result: GateResult) {
        let is_same_stage = |run: &GateRun| (&run.track, &run.stage) == (&result.run.track, &result.run.stage);
        self.running_gates.retain(|(run, _)| !is_same_stage(run));
        let before = self.gate_results.extract_if(.., |earlier| is_same_stage(&earlier.run)).last();
        if let Some(fault) = &result.fault
            && before.is_none_or(|before| before.fault != result.fault)
        {
            tracing::warn!(
                stage = result.run.stage,
                "a check of {} fails, so its soak starts afresh: {fault}",
                result.run.revision
            );
        }
        self.fleet.reread(&self.parts, &result.run.clusters);
        self.gate_results.push(result);
    }
}
