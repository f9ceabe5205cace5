//! Runs the lanes' checks.

use std::time::Duration;

use clm_core::fleet::{GateResult, GateRun};
use clm_core::policy::{Check, Stage};
use futures::{StreamExt, stream};

use super::health::HealthCheck;
use super::{Controller, Parts};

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
    for gate in stage.gates.iter().filter(|gate| run.last || !matches!(gate, Check::Command { .. })) {
        parts.gates.check(gate, &clusters, &run.revision.id).await.map_err(|error| error.message)?;
    }
    Ok(())
}

impl Controller {
    /// Starts the checks that are due, and ends those whose revision or clusters are no longer the lane's.
    pub(super) fn start_checks(&mut self, gate_runs: Vec<GateRun>) {
        self.running_gates.retain(|(running, handle)| {
            gate_runs.iter().any(|run| GateRun { last: running.last, ..run.clone() } == *running) || {
                handle.abort();
                false
            }
        });
        for run in gate_runs.into_iter().filter(|_| !self.parts.config.dry_run).collect::<Vec<_>>() {
            let is_running = self
                .running_gates
                .iter()
                .any(|(running, _)| (&running.track, &running.stage) == (&run.track, &run.stage));
            let Some(stage) = self.policy.stages.iter().find(|stage| stage.name == run.stage && !is_running).cloned()
            else {
                continue;
            };
            let (release, resumed) = (&run.revision, self.orders().resumed(&run.revision));
            let check = |known: &super::known::Known| HealthCheck {
                request: self.fleet.request(&self.parts, known, &release.id, release.edited),
                rollouts: known.rollouts.clone(),
                release: release.clone(),
                resumed,
            };
            let checks: Vec<_> = run.clusters.iter().filter_map(|id| self.fleet.clusters.get(id)).map(check).collect();
            let (parts, asked) = (self.parts.clone(), run.clone());
            let handle = self.checks.spawn(async move {
                let (started, fault) = (parts.clock.now(), examine(&parts, &stage, &run, &checks).await.err());
                GateResult { run, started, finished: parts.clock.now(), fault }
            });
            self.running_gates.push((asked, handle));
        }
    }

    pub(super) fn accept(&mut self, result: GateResult) {
        let is_same_lane = |run: &GateRun| (&run.track, &run.stage) == (&result.run.track, &result.run.stage);
        self.running_gates.retain(|(run, _)| !is_same_lane(run));
        let before = self.gate_results.extract_if(.., |earlier| is_same_lane(&earlier.run)).last();
        if let Some(fault) = result.fault.as_ref().filter(|_| before.is_none_or(|before| before.fault != result.fault))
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
