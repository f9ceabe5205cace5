//! Drains the node that this process runs on, when its machine is about to end.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use clm_core::drain::DrainStage;
use clm_core::settings::DrainSettings;
use clm_core::time;

use crate::manual_drain::ManualDrain;
use crate::ports::{ClusterApi, Host, TerminationNotice};
use crate::{Task, TaskError, manual_drain};

/// Well within any hook's timeout that leaves time for a drain.
const HEARTBEAT: Duration = Duration::from_secs(25);
/// A drain that times out puts its node back in service, and no hook waits this long.
const FOREVER: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// Of Spot's two minutes, the first is for sparing workloads, and the second for the other pods to end.
const SPOT_PATIENCE: Duration = Duration::from_secs(60);

pub struct Guard {
    pub node: String,
    /// Its timeout is how long the hook is held. After that it lapses, and the drain goes on to the machine's end.
    pub drain: DrainSettings,
    pub poll_interval: Duration,
}

/// Runs until the task is cancelled.
pub async fn guard(api: &Arc<dyn ClusterApi>, host: &dyn Host, task: &Task, guard: &Guard) {
    let mut handled = None;
    loop {
        match task.abortable(host.termination_notice()).await {
            Err(_) => return,
            Ok(Err(error)) => task.warn(format_args!("cannot tell whether the machine is about to end: {error}")),
            Ok(Ok(Some(notice))) if handled != Some(notice) => match guard.evacuate(api, host, task, notice).await {
                Ok(()) => handled = Some(notice),
                Err(halt) => tracing::error!("cannot see the node off: {halt}"),
            },
            Ok(Ok(_)) => {}
        }
        task.sleep(guard.poll_interval).await.ok();
    }
}

impl Guard {
    /// A hook can also begin to wait during the drain for a Spot interruption.
    async fn hold(&self, host: &dyn Host, task: &Task) -> Infallible {
        let end = task.clock.after(self.drain.timeout);
        while task.clock.now() < end {
            if let Err(error) = host.hold().await {
                task.warn(format_args!("cannot hold the termination hook: {error}"));
            }
            tokio::time::sleep(HEARTBEAT).await;
        }
        tracing::warn!(
            "the node is not drained after {}, and the hook is left to lapse",
            time::show(self.drain.timeout)
        );
        std::future::pending().await
    }

    async fn evacuate(
        &self,
        api: &Arc<dyn ClusterApi>,
        host: &dyn Host,
        task: &Task,
        notice: TerminationNotice,
    ) -> Result<(), TaskError> {
        let mut how =
            ManualDrain { settings: DrainSettings { timeout: FOREVER, ..self.drain.clone() }, ..Default::default() };
        if notice != TerminationNotice::Hook {
            how.settings.job_grace = Duration::ZERO;
            how.hurry_at = Some(task.clock.after(SPOT_PATIENCE));
        }
        let id = task.read("read the instance's id", || host.id()).await?;
        let mut nodes = api.watch_nodes(Some(&self.node));
        if let Some(Ok(crate::ports::Event::Reset(found))) =
            task.abortable(futures::StreamExt::next(&mut nodes)).await?
            && let Some(node) = found.iter().find(|node| !node.provider_id.is_empty() && node.machine_id() != id)
        {
            return Err(format!(
                "node {} is instance {}, and this is {id}; check --node-name",
                node.name,
                node.machine_id()
            )
            .into());
        }
        drop(nodes);
        tracing::info!(
            "draining node {}, since {}",
            self.node,
            if notice == TerminationNotice::Hook { "its group ends it" } else { "Spot takes it back" }
        );
        let reports = tokio::select! {
            biased;
            reports = manual_drain::drain(api, task, std::slice::from_ref(&self.node), &how) => reports?,
            never = self.hold(host, task) => match never {},
        };
        task.check()?;
        if let Some(report) = reports.iter().find(|report| report.stage != DrainStage::Drained) {
            return Err(report.to_string().into());
        }
        task.did(format_args!("node {} is drained", self.node));
        // After a Spot notice, the hook may begin to wait only later, and is then a notice of its own.
        task.write("complete the termination hook", || host.let_go()).await
    }
}
