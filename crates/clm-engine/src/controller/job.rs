//! One cluster's work in hand: an update, or the clean-up after one.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use clm_core::cluster::{ClusterId, Lifecycle};
use clm_core::fleet::{Decision, Failure, Place, Running, backoff};
use clm_core::time;
use clm_core::version::{Revision, Version};
use futures::FutureExt;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::attempt::{Attempt, ending};
use super::ownership::shows_loss;
use super::{Controller, Parts};
use crate::ports::Code;
use crate::status::{Ending, MetricEvent};
use crate::update::UpdateRequest;
use crate::{Task, TaskError};

const CLEAN_UP_RETRY: std::time::Duration = std::time::Duration::from_secs(60);

pub struct Job {
    pub task: Arc<Task>,
    /// `None` for a clean-up, which takes no worker.
    pub update: Option<Running>,
    pub release: Revision,
    pub stage: String,
    pub has_told_of_block: bool,
}

pub struct Done {
    id: ClusterId,
    /// With the pools whose removal was put off.
    result: Result<Vec<String>, TaskError>,
}

impl Job {
    pub fn refresh(&mut self) {
        if let Some(update) = &mut self.update {
            update.last_step = self.task.progress.with(|progress| progress.last_step);
            update.place = self.task.place();
            update.is_halfway = self.task.is_halfway();
        }
    }

    pub fn stop(&mut self, why: &str) {
        if !self.task.cancel.is_cancelled() {
            self.task.progress.with(|progress| progress.stopped_for = Some(why.to_owned()));
            self.task.cancel.cancel();
            self.task.span.in_scope(|| tracing::info!("stopping: {why}"));
        }
    }

    pub fn wind_down(&mut self) {
        if let Some(update) = self.update.as_mut().filter(|update| update.wound_down.is_none()) {
            update.wound_down = Some(self.task.clock.now());
            self.task.wind_down.cancel();
        }
    }

    pub fn preempt(&mut self, decision: &Decision) {
        self.task.progress.with(|progress| progress.is_preempted |= !self.task.cancel.is_cancelled());
        self.stop(&format!("preempted by {}", decision.desired.as_ref().map(Version::to_string).unwrap_or_default()));
    }
}

impl Controller {
    fn spawn<F>(
        &mut self,
        id: &ClusterId,
        update: Option<(Running, &Decision)>,
        shutdown: &CancellationToken,
        work: impl FnOnce(Arc<Parts>, Arc<Task>) -> F,
    ) where
        F: Future<Output = Result<Vec<String>, TaskError>> + Send + 'static,
    {
        let mut task = Task::new(self.parts.clock, shutdown.child_token(), self.parts.observer.clone());
        task.span = tracing::info_span!("update", cluster = %id);
        task.fence = self.parts.fence.clone();
        task.place_signals.controller = update.is_some().then(|| self.wake_up.clone());
        let task = Arc::new(task);
        let work =
            AssertUnwindSafe(work(self.parts.clone(), task.clone())).catch_unwind().instrument(task.span.clone());
        let id = id.clone();
        let crashed = TaskError::from("clm has a bug that ended this update; the log has the place".to_owned());
        let (update, decision) = update.unzip();
        let release = decision.and_then(|decision| decision.revision.clone()).unwrap_or_default();
        let stage = decision.map(|decision| decision.stage.clone()).unwrap_or_default();
        self.jobs.insert(id.clone(), Job { task, update, release, stage, has_told_of_block: false });
        self.running.spawn(async move { Done { id, result: work.await.unwrap_or(Err(crashed)) } });
    }

    /// Attempts at one version share what is known of the cluster's health before the first.
    fn request(&mut self, id: &ClusterId, version: &Version, edited: Option<jiff::Timestamp>) -> Option<UpdateRequest> {
        let request = self.fleet.request(&self.parts, self.fleet.clusters.get(id)?, &version.revision, edited);
        let known = self.fleet.clusters.get_mut(id)?;
        known.health.take_if(|(earlier, _)| earlier != version);
        let (_, health) = known.health.get_or_insert_with(|| (version.clone(), Arc::default()));
        Some(UpdateRequest { health: health.clone(), ..request })
    }

    pub(super) fn start_update(&mut self, id: &ClusterId, decision: &Decision, shutdown: &CancellationToken) {
        let (Some(version), Some(release)) = (decision.desired.clone(), decision.revision.clone()) else { return };
        let Some(mut request) = self.request(id, &version, release.edited) else { return };
        // Only a rollback removes a pool that the registry lists.
        if self.orders().pin(&self.fleet.clusters[id].track, &decision.stage).is_some() {
            request.later_pools.clear();
            request.is_rollback = true;
        }
        request.owner = Some(self.owner(&version.to_string()));
        self.fleet.revisions.insert(version.revision.clone(), Some(release.clone()));
        let last_step = self.parts.clock.now();
        let running =
            Running { version: version.clone(), last_step, wound_down: None, place: Place::Held, is_halfway: false };
        let drift = &self.fleet.clusters[id].drift;
        let attempt = Attempt { request, release, version, action: decision.action, drift: drift.report.clone() };
        let turn = drift.exclude();
        self.spawn(id, Some((running, decision)), shutdown, async move |parts, task| {
            let _turn = task.abortable(turn).await?;
            attempt.run(&parts, &task).await
        });
    }

    /// Once for each update that is left unfinished, also by an earlier process.
    pub(super) fn start_clean_up(&mut self, id: &ClusterId, shutdown: &CancellationToken) {
        let Some(known) = self.fleet.clusters.get(id) else { return };
        let is_due = !known.is_cleaned_up
            && known.cluster.status.is_unfinished()
            && known.fault.is_none()
            && !shows_loss(known, &self.parts.records.state_cell.state());
        if !is_due
            || self.fleet.is_inherited(known, self.parts.clock.now())
            || known.clean_up_at > Some(self.parts.clock.now())
            || self.parts.config.dry_run
            || !self.fleet.is_fetched(known)
        {
            return;
        }
        let version = Version::parse(&known.cluster.status.next_version);
        let edited = known.hashes.edits_of(&version.cluster_hash).unwrap_or(known.applied());
        let Some(request) = self.request(id, &version, edited) else { return };
        self.spawn(id, None, shutdown, async move |parts, task| {
            parts.provisioner.clean_up(&task, &request).await.map(|()| Vec::new())
        });
    }

    /// Gives the job's stage if it has given back a worker, and its end can have changed no other cluster's next step.
    pub(super) fn finish(&mut self, Done { id, result }: Done) -> Option<String> {
        let job = self.jobs.remove(&id)?;
        let parts = self.parts.clone();
        let head = self.fleet.head(self.fleet.clusters.get(&id)?).ok().map(|head| head.revision.clone());
        let known = self.fleet.clusters.get_mut(&id)?;
        let _span = job.task.span.enter();
        let now = parts.clock.now();
        let lifecycle = known.cluster.lifecycle();
        known.reread(&parts);
        let Some(Running { version, .. }) = job.update else {
            known.is_cleaned_up = result.is_ok();
            known.clean_up_at = matches!(result, Err(TaskError::Failed(_))).then(|| time::after(now, CLEAN_UP_RETRY));
            match result {
                Ok(_) => tracing::info!("cleaned up after the unfinished update"),
                Err(TaskError::Failed(why)) => {
                    tracing::error!("cannot clean up after the unfinished update: {why}")
                }
                Err(TaskError::Cancelled) => {}
            }
            return None;
        };
        let took = time::between(job.task.progress.with(|progress| progress.started), now);
        let earlier = known.failure.take().filter(|failure| failure.version == version);
        let attempts = earlier.as_ref().map_or(1, |failure| failure.attempts + 1);
        let has_changed = earlier.is_some_and(|it| it.has_changed) || job.task.progress.with(|it| it.has_changed);
        known.is_cleaned_up = result.is_ok();
        known.deferred = None;
        known.was_updated = true;
        let ending = ending(&job.task, result.as_deref());
        match result {
            Ok(_) if parts.config.dry_run => {
                let revision = head.map_or(version.revision, |head| head.id);
                known.previewed = Some(Version { revision, cluster_hash: known.hash.clone() });
                return None;
            }
            Ok(kept) if kept.is_empty() => {
                let done = if known.cluster.lifecycle() == Some(Lifecycle::Decommissioned) {
                    "decommissioned".to_owned()
                } else {
                    format!("updated to {version}")
                };
                tracing::info!("{done} in {}", time::show(took));
                known.health = None;
                known.rollouts = Arc::default();
            }
            Ok(kept) => {
                tracing::warn!("the registry no longer lists node pool {}; it is kept for now", kept.join(", "));
                known.deferred = Some((kept, head, known.hash.clone()));
            }
            Err(TaskError::Failed(why)) if why.code == Code::LostState => {
                tracing::error!("the cluster is left as it is: {why}");
                known.has_foreign_stamp = true;
                return None;
            }
            Err(TaskError::Failed(why)) => {
                let pause = match why.code {
                    Code::FailedProof => parts.config.longest_retry,
                    _ => backoff(parts.config.first_retry, parts.config.longest_retry, attempts, fastrand::f64()),
                };
                tracing::error!("the update failed, and is tried again in {}: {why}", time::show(pause));
                known.failure =
                    Some(Failure { version, at: now, attempts, retry_at: time::after(now, pause), has_changed });
            }
            Err(TaskError::Cancelled) if ending == Ending::Paused => {
                tracing::info!("the update is paused until the next window");
            }
            Err(TaskError::Cancelled) => {}
        }
        job.task.progress.with(|progress| progress.waiting = None);
        known.last_update = Some(job.task.progress.clone());
        if known.cluster.lifecycle() != lifecycle {
            self.fleet.forget_accounts();
        }
        job.task.end_phase(ending);
        parts.observer.note(MetricEvent::Update { ending, took });
        // With a policy, a failure may spend the budget.
        let is_expected = ending == Ending::Succeeded || ending == Ending::Failed && self.policy.implicit;
        (is_expected && job.task.place() == Place::Held).then(|| job.stage.clone())
    }
}
