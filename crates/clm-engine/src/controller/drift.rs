//! Checks the idle clusters for drift at intervals, and has it repaired when that is allowed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::cluster::{ClusterId, Lifecycle};
use clm_core::drift::{DriftReport, repair_hold};
use clm_core::state::Applied;
use clm_core::version::Version;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedMutexGuard, Semaphore};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::control_channel::{Refusal, Reply};
use super::known::Known;
use super::ownership::shows_loss;
use super::{Controller, Parts, STATE_STORE};
use crate::update::{DriftCheck, UpdateRequest};
use crate::{Task, TaskError, lock};

const CLUSTERS_AT_ONCE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SyncOptions {
    /// Only check.
    pub dry_run: bool,
    /// Ignore windows and freezes.
    pub now: bool,
}

/// One cluster's last report, and the lock that keeps a check or a repair from overlapping with an update.
#[derive(Default)]
pub struct DriftWatch {
    pub report: Arc<Mutex<DriftReport>>,
    busy: Arc<tokio::sync::Mutex<()>>,
    cancel: Mutex<CancellationToken>,
}

impl DriftWatch {
    /// Ends a check or a repair that is under way. None begins while the guard is held.
    pub fn exclude(&self) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        lock(&self.cancel).cancel();
        self.busy.clone().lock_owned()
    }

    /// `None` while something else is under way.
    pub fn try_exclude(&self) -> Option<OwnedMutexGuard<()>> {
        self.busy.clone().try_lock_owned().ok()
    }
}

pub struct DriftChecks {
    pub(super) running: JoinSet<()>,
    pub(super) permits: Arc<Semaphore>,
    next_round: Option<Timestamp>,
    /// The checks put the clusters here that need a repair, or a first inventory.
    needy: Arc<Mutex<BTreeSet<ClusterId>>>,
    /// The repairs that may still be under way, each with whether it ignores the calendar.
    repairs: BTreeMap<ClusterId, (Arc<Task>, bool)>,
}

impl Default for DriftChecks {
    fn default() -> Self {
        Self {
            running: JoinSet::new(),
            permits: Arc::new(Semaphore::new(CLUSTERS_AT_ONCE)),
            next_round: None,
            needy: Arc::default(),
            repairs: BTreeMap::new(),
        }
    }
}

/// One check or repair of one cluster.
pub(super) struct Visit {
    pub(super) parts: Arc<Parts>,
    pub(super) task: Arc<Task>,
    pub(super) request: UpdateRequest,
    pub(super) last: Option<Applied>,
    watch: Arc<DriftWatch>,
}

impl Visit {
    /// Shows the outcome, unless an update has come in between.
    fn publish(&self, result: Result<DriftReport, TaskError>) -> Result<DriftReport, TaskError> {
        self.task.check()?;
        let mut shown = lock(&self.watch.report);
        let before = shown.summary();
        match result {
            Ok(report) => *shown = report,
            Err(error) => shown.error = Some(format!("cannot check for drift: {}", self.task.mask(&error.to_string()))),
        }
        if let Some(summary) = shown.summary().filter(|summary| Some(summary) != before.as_ref()) {
            self.task.span.in_scope(|| tracing::warn!("{summary}"));
        }
        Ok(shown.clone())
    }

    pub(super) async fn in_time<T>(&self, work: impl Future<Output = Result<T, TaskError>>) -> Result<T, TaskError> {
        let late = || Err("it takes too long to answer".to_owned().into());
        tokio::time::timeout(TIMEOUT, work.instrument(self.task.span.clone())).await.unwrap_or_else(|_| late())
    }

    async fn check(&self) -> Result<DriftCheck, TaskError> {
        self.in_time(self.parts.provisioner.check_drift(&self.task, &self.request, self.last.as_ref())).await
    }

    async fn sync(&self, is_ordered: bool) -> Result<DriftReport, TaskError> {
        self.in_time(self.parts.provisioner.sync(&self.task, &self.request, self.last.as_ref(), is_ordered)).await
    }
}

impl Controller {
    /// Why the cluster has no release to be compared with just now.
    pub(super) fn unsettled(&self, known: &Known) -> Option<&'static str> {
        let status = &known.cluster.status;
        if self.jobs.contains_key(&known.cluster.id) || status.is_unfinished() {
            Some("its update has not finished")
        } else if known.cluster.lifecycle() != Some(Lifecycle::Ready) || status.current_version.is_empty() {
            Some("it has no release")
        } else {
            known.fault.as_ref().map(|_| "its record in the registry has a fault")
        }
    }

    fn repair_hold(&self, known: &Known, is_urgent: bool) -> Option<String> {
        let state = self.parts.records.state_cell.state();
        let now = self.parts.clock.now();
        let current = self.fleet.revisions.get(Version::revision_of(&known.cluster.status.current_version));
        let current = current.into_iter().flatten().next().map(|revision| revision.with_edits(known.applied()));
        let reason = if self.parts.config.dry_run {
            "the controller is on a dry run"
        } else if self.fleet.is_stale || known.absent.is_some() {
            "the registry does not list the cluster"
        } else if self.problems.contains_key(STATE_STORE) || shows_loss(known, &state) {
            "the controller's state is in doubt"
        } else if current.is_some_and(|release| self.orders().halt(&release).is_some()) {
            // An operator may be holding it together by hand.
            "the release that it has is halted"
        } else {
            return repair_hold(&self.policy, &known.cluster, is_urgent, now).map(|wait| wait.detail);
        };
        Some(reason.to_owned())
    }

    pub(super) fn visit(&self, known: &Known, shutdown: &CancellationToken) -> Visit {
        let mut task = Task::new(self.parts.clock, shutdown.child_token(), Arc::new(()));
        task.is_quiet = true;
        task.fence = self.parts.fence.clone();
        task.span = tracing::info_span!("drift", cluster = %known.cluster.id);
        *lock(&known.drift.cancel) = task.cancel.clone();
        let revision = Version::revision_of(&known.cluster.status.current_version);
        Visit {
            parts: self.parts.clone(),
            task: Arc::new(task),
            request: self.fleet.request(&self.parts, known, revision, known.applied()),
            last: known.stored.applied.clone(),
            watch: known.drift.clone(),
        }
    }

    fn start_round(&mut self, shutdown: &CancellationToken) {
        for known in self.fleet.clusters.values() {
            let Some(guard) = known.drift.try_exclude() else { continue };
            if self.unsettled(known).is_some() {
                continue;
            }
            let visit = self.visit(known, shutdown);
            let permits = self.drift.permits.clone();
            let needy = self.drift.needy.clone();
            let controller = self.wake_up.clone();
            self.drift.running.spawn(async move {
                let Ok(_permit) = visit.task.abortable(permits.acquire()).await else { return };
                let result = Box::pin(visit.check()).await;
                let needs_sync = result.as_ref().is_ok_and(|check| check.needs_sync);
                // The reason stays until the controller has had its say.
                let held = if needs_sync { lock(&visit.watch.report).held.clone() } else { None };
                let report =
                    result.map(|check| DriftReport { held: check.report.held.clone().or(held), ..check.report });
                if visit.publish(report).is_ok() && needs_sync {
                    drop(guard);
                    lock(&needy).insert(visit.request.cluster.id.clone());
                    controller.notify_one();
                }
            });
        }
    }

    fn start_repairs(&mut self, shutdown: &CancellationToken) {
        let needy = std::mem::take(&mut *lock(&self.drift.needy));
        for known in needy.iter().filter_map(|id| self.fleet.clusters.get(id)) {
            let hold = self.repair_hold(known, false);
            lock(&known.drift.report).held.clone_from(&hold);
            let Some(guard) = known.drift.try_exclude() else { continue };
            if hold.is_some() || self.unsettled(known).is_some() {
                continue;
            }
            let visit = self.visit(known, shutdown);
            let permits = self.drift.permits.clone();
            self.drift.repairs.insert(known.cluster.id.clone(), (visit.task.clone(), false));
            self.drift.running.spawn(async move {
                let Ok(_permit) = visit.task.abortable(permits.acquire()).await else { return };
                _ = visit.publish(Box::pin(visit.sync(false)).await);
                drop(guard);
            });
        }
    }

    /// Gives the time of the next round.
    pub(super) fn watch_drift(&mut self, shutdown: &CancellationToken) -> Option<Timestamp> {
        while self.drift.running.try_join_next().is_some() {}
        self.drift.repairs.retain(|_, (task, _)| Arc::strong_count(task) > 1);
        for (id, (task, is_urgent)) in &self.drift.repairs {
            if self.fleet.clusters.get(id).is_none_or(|known| self.repair_hold(known, *is_urgent).is_some()) {
                task.cancel.cancel();
            }
        }
        self.start_repairs(shutdown);
        let interval = self.parts.config.drift_interval?;
        let clock = self.parts.clock;
        if clock.now() >= *self.drift.next_round.get_or_insert(clock.after(interval)) {
            self.drift.next_round = Some(clock.after(interval));
            self.start_round(shutdown);
        }
        self.drift.next_round
    }

    /// For `clm sync`. A cluster that may not be repaired now is only checked.
    pub(super) fn sync(
        &mut self,
        name: &str,
        options: SyncOptions,
        reply: Reply<DriftReport>,
        shutdown: &CancellationToken,
    ) {
        let by_alias = || self.fleet.clusters.values().find(|known| known.cluster.alias == name);
        let known = match self.fleet.clusters.get(&name.into()).or_else(by_alias) {
            Some(known) => self.unsettled(known).map_or(Ok(known), |why| Err(format!("cluster {name}: {why}"))),
            None => Err(format!("there is no cluster {name:?}")),
        };
        let known = match known {
            Ok(known) => known,
            Err(why) => return drop(reply.send(Err(Refusal::Invalid(why)))),
        };
        let turn = known.drift.exclude();
        let hold = self.repair_hold(known, options.now);
        let visit = self.visit(known, shutdown);
        let repairs = hold.is_none() && !options.dry_run;
        if repairs {
            visit.task.span.in_scope(|| tracing::info!("an operator has ordered a sync"));
            self.drift.repairs.insert(known.cluster.id.clone(), (visit.task.clone(), options.now));
        }
        self.drift.running.spawn(async move {
            let _guard = turn.await;
            let result = if repairs {
                Box::pin(visit.sync(true)).await
            } else {
                Box::pin(visit.check())
                    .await
                    .map(|it| DriftReport { held: it.report.held.clone().or(hold), ..it.report })
            };
            let interrupted =
                |_| Refusal::Unavailable("an update, a block or another sync has come in between".to_owned());
            // The asker may have given up.
            _ = reply.send(visit.publish(result).map_err(interrupted));
        });
    }
}
