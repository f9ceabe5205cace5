//! The snapshot of the controller and its clusters that the status, the page and the gauges show.

mod metrics;
mod progress;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::cluster::ClusterId;
use clm_core::drift::DriftReport;
use clm_core::fleet::{Action, Order, StageReport};
pub use clm_core::history::Ending;
use clm_core::history::{Releases, UpdateRecord};
use clm_core::state::ClusterState;
use clm_core::status::Status;
use clm_core::version::Version;
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;
use serde::{Serialize, Serializer};

pub use metrics::{EvictionOutcome, MetricEvent, Observer};
pub use progress::{Live, Phase, Progress};

use crate::lock;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    UpToDate,
    Updating,
    Waiting,
    Failed,
}

#[derive(Debug, Clone, Serialize)]
pub struct ClusterView {
    pub id: ClusterId,
    pub alias: String,
    pub environment: String,
    pub channel: String,
    pub lifecycle_status: String,
    pub stage: String,
    pub state: Standing,
    pub action: Action,
    pub desired_version: Option<Version>,
    pub outdated_since: Option<Timestamp>,
    pub waiting: Option<Wait>,
    pub status: Status,
    pub update: Option<Live>,
    pub track: String,
    /// How far the last update that ended had come.
    pub last_update: Option<Live>,
    pub history: History,
    pub drift: SharedDrift,
    /// The ids of the release that it runs, and of the one that it goes to.
    pub release: String,
    pub desired_release: Option<String>,
}

/// A [`DriftReport`] that the checks keep current.
#[derive(Debug, Clone, Default)]
pub struct SharedDrift(pub Arc<Mutex<DriftReport>>);

impl SharedDrift {
    pub fn with<T>(&self, look: impl FnOnce(&DriftReport) -> T) -> T {
        look(&lock(&self.0))
    }
}

impl Serialize for SharedDrift {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.with(|report| report.serialize(out))
    }
}

/// A cluster's updates, oldest first.
#[derive(Clone)]
pub struct History(pub Arc<ClusterState>);

impl std::ops::Deref for History {
    type Target = [UpdateRecord];

    fn deref(&self) -> &Self::Target {
        &self.0.history
    }
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.history.fmt(f)
    }
}

impl Serialize for History {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.history.serialize(out)
    }
}

impl ClusterView {
    /// What the cluster waits for, in the queue or within its update.
    pub fn wait(&self) -> Option<Wait> {
        self.update
            .as_ref()
            .and_then(|live| live.with(|progress| progress.waiting.clone()))
            .or_else(|| self.waiting.clone())
    }

    /// Why its last update failed, if that is what it is held for.
    pub fn failure(&self) -> Option<&str> {
        let is_held = self
            .waiting
            .as_ref()
            .is_some_and(|wait| matches!(wait.reason, Reason::Backoff | Reason::Halt | Reason::Gate));
        if !is_held || self.state != Standing::Failed {
            return None;
        }
        self.status.problems.last().map(|problem| problem.title.as_str())
    }
}

/// One line: the cluster, its revision, and what it is doing.
impl fmt::Display for ClusterView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let revision = &self.release;
        let has_drifted = self.state == Standing::UpToDate && self.drift.with(DriftReport::drifted) > 0;
        let state = if has_drifted { "drifted".to_owned() } else { label(self.state).replace('_', " ") };
        write!(f, "{:<14} {:<10} {revision:<12.12} {state:<10}", self.id, self.stage)?;
        if let Some(progress) = self.update.as_ref().map(Live::get) {
            write!(f, " {}", label(progress.phase).replace('_', " "))?;
            let (old, new) = progress.old_and_new();
            if old > 0 {
                write!(f, ", {old} old and {new} new nodes")?;
            }
        }
        match (self.wait(), self.failure()) {
            (Some(wait), Some(failure)) => write!(f, " ({}: {failure})", wait.detail)?,
            (Some(wait), _) => write!(f, " ({})", wait.detail)?,
            (None, _) => {}
        }
        if let Some(summary) = self.drift.with(DriftReport::summary)
            && self.update.is_none()
        {
            write!(f, " ({summary})")?;
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Snapshot {
    /// The registry and the config sources have each answered once.
    pub ready: bool,
    /// Another process has the Lease. This one waits for it, and shows no clusters.
    pub standby: bool,
    /// Where a standby can reach that process, if it has said.
    #[serde(skip)]
    pub leader: Option<String>,
    pub workers: usize,
    pub busy_workers: usize,
    /// What it took to make this snapshot, from the first decision on.
    #[serde(skip)]
    pub planning: Duration,
    pub stages: Vec<StageReport>,
    /// Oldest first.
    pub orders: Vec<Order>,
    /// When each of them last answered.
    pub last_polls: BTreeMap<&'static str, Timestamp>,
    /// What is wrong with the controller itself, by part.
    pub problems: BTreeMap<&'static str, String>,
    #[serde(skip)]
    pub releases: Arc<Releases>,
    /// In the order in which they are served.
    #[serde(skip)]
    pub clusters: Vec<ClusterView>,
}

pub type StatusWatch = tokio::sync::watch::Receiver<Arc<Snapshot>>;

/// The name that a unit variant has in JSON, for use as a label.
pub fn label(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}
