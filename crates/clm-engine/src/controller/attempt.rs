//! One attempt at an update: records its start, runs it, and records how it ended.

use std::sync::{Arc, Mutex};

use clm_core::cluster::Lifecycle;
use clm_core::drift::DriftReport;
use clm_core::fleet::Action;
use clm_core::history::{Ending, UpdateRecord};
use clm_core::state::{ClusterState, Record, Transition};
use clm_core::time;
use clm_core::version::{Revision, Version};
use clm_core::waiting::Reason;

use super::Parts;
use crate::ports::Code;
use crate::update::{UpdateReport, UpdateRequest};
use crate::{Task, TaskError, lock};

pub struct Attempt {
    pub request: UpdateRequest,
    pub release: Revision,
    pub version: Version,
    pub action: Action,
    /// What the status shows of the cluster's drift.
    pub drift: Arc<Mutex<DriftReport>>,
}

/// `result` has the pools whose removal was put off.
pub fn ending(task: &Task, result: Result<&[String], &TaskError>) -> Ending {
    match result {
        Ok([]) => Ending::Succeeded,
        Ok(_) => Ending::Deferred,
        Err(TaskError::Failed(_)) => Ending::Failed,
        Err(TaskError::Cancelled) if task.progress.with(|progress| progress.is_preempted) => Ending::Preempted,
        Err(TaskError::Cancelled) if task.wind_down.is_cancelled() => Ending::Paused,
        Err(TaskError::Cancelled) => Ending::Stopped,
    }
}

impl Attempt {
    /// Gives the pools whose removal was put off.
    pub async fn run(&self, parts: &Parts, task: &Task) -> Result<Vec<String>, TaskError> {
        let Self { request, version, action, .. } = self;
        let id = &request.cluster.id;
        let provisioner = &parts.provisioner;
        let records = &parts.records;
        if parts.config.dry_run {
            match action {
                Action::Decommission => {
                    tracing::info!("dry run: would delete {}", provisioner.inventory(task, request).await?.join(", "));
                }
                _ => tracing::info!("dry run: {version} {}", provisioner.preview(task, request).await?),
            }
            return Ok(Vec::new());
        }
        let mut record = Record { status: request.cluster.status.clone(), lifecycle: None };
        let result = if *action == Action::Decommission {
            tracing::info!("decommissioning");
            provisioner.decommission(task, request).await.map(|()| UpdateReport::default())
        } else {
            tracing::info!("updating to {version}");
            record.status.begin(version);
            task.write("record the start of the update", || records.write(id, &record, |_| {})).await?;
            provisioner.provision(task, request).await
        };
        let entry = self.history_entry(task, &result);
        if matches!(result, Err(TaskError::Cancelled)) {
            // It is to end at once, so there is no second try.
            if task.fence.is_open() {
                let noted = records.state_cell.change_cluster(id, |it| entry.clone().add_to(&mut it.history)).await;
                noted.unwrap_or_else(|error| tracing::warn!("the update is missing from the history: {error}"));
            }
            return Err(TaskError::Cancelled);
        }
        self.conclude(&mut record, &result);
        let note = |stored: &mut ClusterState| self.note_end(stored, &entry, &result);
        let recorded = task.write("record the end of the update", || records.write(id, &record, note)).await;
        let report = result?;
        *lock(&self.drift) = DriftReport::new(report.left_behind, task.clock.now());
        recorded?;
        // These change the cluster's version. Written any earlier, they would preempt the update that found them.
        if let Some(writer) = records.registry.writer() {
            for (key, value) in &report.items {
                task.write(format!("write the config item {key}"), || writer.write_item(id, key, value)).await?;
            }
        }
        Ok(report.kept_pools)
    }

    fn conclude(&self, record: &mut Record, result: &Result<UpdateReport, TaskError>) {
        let transition =
            |from: Lifecycle, to: Lifecycle| Transition { from: from.as_str().to_owned(), to: to.as_str().to_owned() };
        match result {
            Ok(_) if self.action == Action::Decommission => {
                record.status.decommission();
                record.lifecycle = Some(transition(Lifecycle::DecommissionRequested, Lifecycle::Decommissioned));
            }
            Ok(report) if report.kept_pools.is_empty() => {
                record.status.succeed();
                record.lifecycle =
                    (self.action == Action::Create).then(|| transition(Lifecycle::Requested, Lifecycle::Ready));
            }
            Ok(_) => record.status.problems.clear(),
            // It has changed nothing.
            Err(TaskError::Failed(why)) if why.code == Code::LostState => {
                record.status = self.request.cluster.status.clone()
            }
            Err(why) => record.status.fail(&why.to_string()),
        }
    }

    fn note_end(&self, stored: &mut ClusterState, entry: &UpdateRecord, result: &Result<UpdateReport, TaskError>) {
        match result {
            Err(TaskError::Failed(why)) if why.code == Code::LostState => return,
            Ok(report) if entry.outcome == Ending::Succeeded => {
                stored.applied = report.applied.clone();
                stored.stall = None;
                stored.registry.iter_mut().for_each(|log| log.applied = self.release.edited);
            }
            _ => {}
        }
        entry.clone().add_to(&mut stored.history);
    }

    fn history_entry(&self, task: &Task, result: &Result<UpdateReport, TaskError>) -> UpdateRecord {
        let progress = task.progress.get();
        let now = task.clock.now();
        let (detail, error) = match result {
            Ok(_) => (None, None),
            Err(TaskError::Failed(why)) => (Some(why.to_string()), Some(why.to_string())),
            Err(TaskError::Cancelled) => {
                let why = progress.stopped_for.map(|why| match &progress.waiting {
                    Some(wait) => format!("{why}; it was waiting: {}", wait.detail),
                    None => why,
                });
                let failing = progress.waiting.filter(|wait| matches!(wait.reason, Reason::Retry | Reason::ApiServer));
                (why, progress.failure.or(failing.map(|wait| wait.detail)))
            }
        };
        UpdateRecord {
            at: now,
            outcome: ending(task, result.as_ref().map(|report| &report.kept_pools[..])),
            action: self.action,
            revision: self.release.id.clone(),
            release: self.release.release_id().to_owned(),
            seconds: time::between(progress.started, now).as_secs(),
            detail,
            error,
            attempts: 1,
        }
    }
}
