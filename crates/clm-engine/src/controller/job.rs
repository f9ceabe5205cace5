//! One cluster's work in hand: an update, or the release of what one left behind.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use clm_core::cluster::{ClusterId, Lifecycle, Platform};
use clm_core::fleet::{Action, Decision, Failure, Running, backoff};
use clm_core::state::{Record, Transition};
use clm_core::time;
use clm_core::version::Version;
use futures::FutureExt;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Controller, Parts};
use crate::ports::Code;
use crate::status::{Ending, MetricEvent, UpdateRecord};
use crate::update::{Report, Request};
use crate::{Task, TaskError};

const RELEASE_RETRY: std::time::Duration = std::time::Duration::from_secs(60);

/// How many of its updates a cluster's history shows.
const UPDATES_SHOWN: usize = 20;

pub struct Job {
    pub task: Arc<Task>,
    /// `None` for a release, which takes no worker.
    pub update: Option<Running>,
    action: Action,
    preempted: bool,
    stopped_for: Option<String>,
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
        }
    }

    pub fn stop(&mut self, why: &str) {
        if !self.task.cancel.is_cancelled() {
            self.task.cancel.cancel();
            self.stopped_for = Some(why.to_owned());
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
        self.preempted |= !self.task.cancel.is_cancelled();
        self.stop(&format!("preempted by {}", decision.desired.as_ref().map(Version::to_string).unwrap_or_default()));
    }
}

impl Controller {
    fn spawn<F>(
        &mut self,
        id: &ClusterId,
        update: Option<Running>,
        action: Action,
        shutdown: &CancellationToken,
        work: impl FnOnce(Arc<Parts>, Arc<Task>) -> F,
    ) where
        F: Future<Output = Result<Vec<String>, TaskError>> + Send + 'static,
    {
        let mut task = Task::new(self.parts.clock, shutdown.child_token(), self.parts.observer.clone());
        (task.span, task.fence) = (tracing::info_span!("update", cluster = %id), self.parts.fence.clone());
        let task = Arc::new(task);
        let work =
            AssertUnwindSafe(work(self.parts.clone(), task.clone())).catch_unwind().instrument(task.span.clone());
        let (id, crashed) =
            (id.clone(), TaskError::from("clm has a bug that ended this update; the log has the place".to_owned()));
        self.jobs.insert(id.clone(), Job { task, update, action, preempted: false, stopped_for: None });
        self.running.spawn(async move { Done { id, result: work.await.unwrap_or(Err(crashed)) } });
    }

    /// Attempts at one version share what is known of the cluster's health before the first.
    fn request(&mut self, id: &ClusterId, version: &Version) -> Option<Request> {
        let request = self.fleet.request(&self.parts, id, version)?;
        let known = self.fleet.clusters.get_mut(id)?;
        known.health.take_if(|(earlier, _)| earlier != version);
        Some(Request {
            health: known.health.get_or_insert_with(|| (version.clone(), Arc::default())).1.clone(),
            ..request
        })
    }

    pub(super) fn start_update(&mut self, id: &ClusterId, decision: &Decision, shutdown: &CancellationToken) {
        let Some((version, request)) =
            decision.desired.as_ref().and_then(|version| Some((version.clone(), self.request(id, version)?)))
        else {
            return;
        };
        self.fleet.revisions.insert(version.revision.clone(), decision.revision.clone());
        let (running, action) = (
            Running { version: version.clone(), last_step: self.parts.clock.now(), wound_down: None },
            decision.action,
        );
        self.spawn(id, Some(running), action, shutdown, async move |parts, task| {
            update(&parts, &task, &request, &version, action).await
        });
    }

    /// Once for each update that is left unfinished, also by an earlier process.
    pub(super) fn start_release(&mut self, id: &ClusterId, shutdown: &CancellationToken) {
        let Some(known) = self.fleet.clusters.get(id) else { return };
        let is_due = !known.released
            && known.cluster.status.is_unfinished()
            && known.fault.is_none()
            && known.cluster.platform() != Some(Platform::Kubernetes);
        if !is_due
            || self.fleet.is_inherited(known, self.parts.clock.now())
            || known.release_at > Some(self.parts.clock.now())
            || self.parts.config.dry_run
            || !self.fleet.is_fetched(known)
        {
            return;
        }
        let Some(request) = self.request(id, &Version::parse(&known.cluster.status.next_version)) else { return };
        self.spawn(id, None, Action::None, shutdown, async move |parts, task| {
            parts.provisioner.clean_up(&task, &request).await.map(|()| Vec::new())
        });
    }

    pub(super) fn finish(&mut self, Done { id, result }: Done) {
        let (Some(job), parts) = (self.jobs.remove(&id), self.parts.clone()) else { return };
        let head = self
            .fleet
            .clusters
            .get(&id)
            .and_then(|known| self.fleet.head(known).ok().map(|head| head.revision.clone()));
        let Some(known) = self.fleet.clusters.get_mut(&id) else { return };
        let (_span, now) = (job.task.span.enter(), parts.clock.now());
        known.reread(&parts);
        let Some(Running { version, .. }) = job.update else {
            (known.released, known.release_at) =
                (result.is_ok(), matches!(result, Err(TaskError::Failed(_))).then(|| time::after(now, RELEASE_RETRY)));
            match result {
                Ok(_) => tracing::info!("released the marks of the unfinished update"),
                Err(TaskError::Failed(why)) => {
                    tracing::error!("cannot release the marks of the unfinished update: {why}")
                }
                Err(TaskError::Cancelled) => {}
            }
            return;
        };
        let took = time::between(job.task.progress.with(|progress| progress.started), now);
        let attempts =
            known.failure.take().filter(|failure| failure.version == version).map_or(1, |failure| failure.attempts + 1);
        (known.released, known.deferred) = (result.is_ok(), None);
        let detail = if let Err(TaskError::Failed(why)) = &result { Some(why.to_string()) } else { job.stopped_for };
        let revision = version.revision.clone();
        let ending = match result {
            Ok(_) if parts.config.dry_run => {
                known.previewed = Some(Version { revision: head.map_or(version.revision, |head| head.id), ..version });
                return;
            }
            Ok(kept) if kept.is_empty() => {
                let done = if known.cluster.lifecycle() == Some(Lifecycle::Decommissioned) {
                    "decommissioned".to_owned()
                } else {
                    format!("updated to {version}")
                };
                tracing::info!("{done} in {}", time::show(took));
                known.health = None;
                Ending::Succeeded
            }
            Ok(kept) => {
                tracing::warn!("the registry no longer lists node pool {}; it is kept for now", kept.join(", "));
                known.deferred = Some((kept, head, version.cluster_hash));
                Ending::Deferred
            }
            Err(TaskError::Failed(why)) => {
                let pause = match why.code {
                    Code::FailedProof => parts.config.longest_retry,
                    _ => backoff(parts.config.first_retry, parts.config.longest_retry, attempts, fastrand::f64()),
                };
                tracing::error!("the update failed, and is tried again in {}: {why}", time::show(pause));
                known.failure = Some(Failure { version, at: now, attempts, retry_at: time::after(now, pause) });
                Ending::Failed
            }
            Err(TaskError::Cancelled) if job.preempted => Ending::Preempted,
            Err(TaskError::Cancelled) if job.task.wind_down.is_cancelled() => {
                tracing::info!("the update is paused until the next window");
                Ending::Paused
            }
            Err(TaskError::Cancelled) => Ending::Stopped,
        };
        let record =
            UpdateRecord { at: now, outcome: ending, action: job.action, revision, seconds: took.as_secs(), detail };
        let kept = &known.history[known.history.len().saturating_sub(UPDATES_SHOWN - 1)..];
        known.history = kept.iter().cloned().chain([record]).collect();
        job.task.progress.with(|progress| progress.waiting = None);
        known.last_update = Some(job.task.progress.clone());
        job.task.end_phase(ending);
        parts.observer.note(MetricEvent::Update { ending, took });
    }
}

async fn update(
    parts: &Parts,
    task: &Task,
    request: &Request,
    version: &Version,
    action: Action,
) -> Result<Vec<String>, TaskError> {
    let (id, mut record) = (&request.cluster.id, Record { status: request.cluster.status.clone(), lifecycle: None });
    let (provisioner, is_leaving) = (&parts.provisioner, action == Action::Decommission);
    if parts.config.dry_run {
        match is_leaving {
            true => tracing::info!("dry run: would delete {}", provisioner.inventory(task, request).await?.join(", ")),
            false => tracing::info!("dry run: {version} {}", provisioner.preview(task, request).await?),
        }
        return Ok(Vec::new());
    }
    let result = if is_leaving {
        tracing::info!("decommissioning");
        provisioner.decommission(task, request).await.map(|()| Report::default())
    } else {
        tracing::info!("updating to {version}");
        record.status.begin(version);
        task.write("record the start of the update", || parts.records.write(id, &record)).await?;
        provisioner.provision(task, request).await
    };
    let transition =
        |from: Lifecycle, to: Lifecycle| Transition { from: from.as_str().to_owned(), to: to.as_str().to_owned() };
    match &result {
        Ok(_) if is_leaving => {
            record.status.decommission();
            record.lifecycle = Some(transition(Lifecycle::DecommissionRequested, Lifecycle::Decommissioned));
        }
        Ok(report) if report.kept_pools.is_empty() => {
            record.status.succeed();
            record.lifecycle = (action == Action::Create).then(|| transition(Lifecycle::Requested, Lifecycle::Ready));
        }
        Ok(_) => record.status.problems.clear(),
        Err(TaskError::Failed(why)) => record.status.fail(&why.message),
        Err(TaskError::Cancelled) => return Err(TaskError::Cancelled),
    }
    let recorded = task.write("record the end of the update", || parts.records.write(id, &record)).await;
    let report = result?;
    recorded?;
    // These change the cluster's version. Written any earlier, they would preempt the update that found them.
    if let Some(writer) = parts.records.registry.writer() {
        for (key, value) in &report.items {
            task.write(format!("write the config item {key}"), || writer.write_item(id, key, value)).await?;
        }
    }
    Ok(report.kept_pools)
}
