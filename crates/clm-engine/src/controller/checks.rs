//! Runs the lanes' checks, and sends notices.

use std::sync::Arc;
use std::time::Duration;

use clm_core::fleet::{GateResult, GateRun, Notice, Order, Verb};
use clm_core::policy::{Check, Stage};
use clm_core::version::Version;
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::{Controller, Parts};
use crate::Task;
use crate::update::Request;

const CLUSTERS_AT_ONCE: usize = 8;
/// For one cluster's own health. One that takes longer to answer is not well.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(120);

async fn health(parts: &Parts, request: &Request) -> Result<(), String> {
    let mut task = Task::new(parts.clock, CancellationToken::new(), Arc::new(()));
    task.is_quiet = true;
    let result = tokio::time::timeout(HEALTH_TIMEOUT, parts.provisioner.check_health(&task, request)).await;
    result
        .unwrap_or(Err("it does not answer".to_owned().into()))
        .map_err(|why| format!("cluster {}: {why}", request.cluster.id))
}

/// An autoscaler makes pods and nodes come and go, so only a fault that a second look finds too is one.
async fn lasting_health(parts: &Parts, stage: &Stage, request: &Request) -> Result<(), String> {
    if health(parts, request).await.is_ok() {
        return Ok(());
    }
    tokio::time::sleep(stage.gate_interval).await;
    health(parts, request).await
}

async fn examine(parts: &Parts, stage: &Stage, run: &GateRun, requests: &[Request]) -> Result<(), String> {
    let checks: Vec<_> =
        requests.iter().filter(|_| stage.checks_health).map(|request| lasting_health(parts, stage, request)).collect();
    stream::iter(checks).buffered(CLUSTERS_AT_ONCE).try_collect::<()>().await?;
    let clusters: Vec<_> = requests.iter().map(|request| request.cluster.clone()).collect();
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
            let version = Version { revision: run.revision.id.clone(), ..Version::default() };
            let requests: Vec<Request> =
                run.clusters.iter().filter_map(|id| self.fleet.request(&self.parts, id, &version)).collect();
            let (parts, asked) = (self.parts.clone(), run.clone());
            let handle = self.checks.spawn(async move {
                let (started, fault) = (parts.clock.now(), examine(&parts, &stage, &run, &requests).await.err());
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
        self.gate_results.push(result);
    }

    /// Gives it back as it was told.
    pub(super) fn tell_of(&mut self, order: Order) -> Order {
        let order = Order { held_by: self.holds_of(&order), ..order };
        let event = match order.verb {
            Verb::Halt => "halt",
            Verb::Rollback { .. } => "rollback",
            Verb::Override { .. } => "override",
            Verb::Approve | Verb::Resume | Verb::Fix { .. } => {
                tracing::info!("{order}");
                return order;
            }
        };
        self.tell(Notice {
            event,
            revision: order.revision.id.clone(),
            stage: order.stage.clone(),
            text: order.to_string(),
        });
        order
    }

    pub(super) fn tell(&mut self, notice: Notice) {
        tracing::info!("{}", notice.text);
        while self.notices.try_join_next().is_some() {}
        let Some(notifier) = self.parts.notifier.clone().filter(|_| !self.parts.config.dry_run) else { return };
        let task = Task::new(self.parts.clock, CancellationToken::new(), Arc::new(()));
        self.notices.spawn(async move {
            if let Err(error) = task.write("send a notice", || notifier.notify(&notice)).await {
                tracing::error!("{error}");
            }
        });
    }
}
