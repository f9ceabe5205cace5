//! The built-in health check of one cluster, and the failure of a rollout that makes no progress.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::health::Rollouts;
use clm_core::state::ClusterState;
use clm_core::version::Revision;
use clm_core::{list_briefly, time};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::Parts;
use crate::task::pauses;
use crate::update::UpdateRequest;
use crate::{Task, TaskError, lock};

/// A cluster that takes longer to answer is not well.
const TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub struct HealthCheck {
    pub request: UpdateRequest,
    pub rollouts: Arc<Mutex<Rollouts>>,
    pub release: Revision,
    /// A stall from before then has been forgiven.
    pub resumed: Option<Timestamp>,
}

struct Illness {
    fault: String,
    is_final: bool,
}

impl HealthCheck {
    /// Gives the faults, and those of them that are failed rollouts.
    async fn read(&self, parts: &Parts, task: &Task) -> Result<(Vec<String>, Vec<String>), TaskError> {
        let id = &self.request.cluster.id;
        let state_cell = &parts.records.state_cell;
        let applied = match state_cell.cluster(id).applied.clone() {
            Some(applied) => applied,
            // No update of this controller has been to the cluster.
            None => {
                let applied = parts.provisioner.applied(task, &self.request).await?;
                task.check()?;
                state_cell.change_cluster(id, |it| _ = it.applied.get_or_insert(applied.clone())).await?;
                applied
            }
        };
        let health = parts.provisioner.health(task, &self.request, &applied).await?;
        let timeout = Duration::from_secs(applied.health_timeout_seconds);
        Ok((health.faults().collect(), lock(&self.rollouts).overdue(&health, timeout, parts.clock.now())))
    }

    async fn look(&self, parts: &Parts) -> Result<(), Illness> {
        let mut task = Task::new(parts.clock, CancellationToken::new(), Arc::new(()));
        task.is_quiet = true;
        task.fence = parts.fence.clone();
        let began = parts.clock.now();
        let work = async {
            let (faults, overdue) = self.read(parts, &task).await?;
            let error = (!overdue.is_empty()).then(|| list_briefly(overdue));
            let note = |stored: &mut ClusterState| {
                stored.note_stall(&self.release, error.as_deref(), began..parts.clock.now(), self.resumed)
            };
            task.check()?;
            parts.records.state_cell.change_cluster(&self.request.cluster.id, note).await?;
            Ok::<_, TaskError>((faults, error))
        };
        match tokio::time::timeout(TIMEOUT, work).await.unwrap_or(Err("it does not answer".to_owned().into())) {
            Ok((_, Some(fault))) => Err(Illness { fault, is_final: true }),
            Ok((faults, None)) if faults.is_empty() => Ok(()),
            Ok((faults, None)) => Err(Illness { fault: list_briefly(faults), is_final: false }),
            Err(error) => Err(Illness { fault: error.to_string(), is_final: false }),
        }
    }

    /// An autoscaler makes pods and nodes come and go, so a fault counts only if it is still there after `patience`.
    /// Just after an update it looks more often, so that the next stage need not wait that long for a rollout.
    pub async fn run(&self, parts: &Parts, patience: Duration) -> Result<(), String> {
        let deadline = parts.clock.after(patience);
        let mut pauses = pauses(LONGEST_PAUSE);
        loop {
            let Err(Illness { fault, is_final }) = self.look(parts).await else { return Ok(()) };
            let left = time::between(parts.clock.now(), deadline);
            if is_final || left.is_zero() {
                return Err(format!("cluster {}: {fault}", self.request.cluster.id));
            }
            let is_rolling_out = !lock(&self.rollouts).has_been_healthy;
            let pause = pauses.next().unwrap_or(left);
            tokio::time::sleep(if is_rolling_out { pause.min(left) } else { left }).await;
        }
    }
}
