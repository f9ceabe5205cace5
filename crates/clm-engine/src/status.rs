//! What the engine shows of itself: a snapshot for the status, and a stream of things to count.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::cluster::ClusterId;
use clm_core::drain::Report;
use clm_core::drift::DriftReport;
use clm_core::fleet::{Action, Order, Place, StageReport};
pub use clm_core::history::Ending;
use clm_core::history::{Releases, UpdateRecord};
use clm_core::roll::{Counts, NodeView};
use clm_core::state::ClusterState;
use clm_core::status::Status;
use clm_core::version::Version;
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::lock;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Render,
    Stacks,
    ControlPlane,
    Workers,
    Manifests,
    Removal,
    Release,
}

/// How far one update has come.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Progress {
    pub phase: Phase,
    pub started: Timestamp,
    pub last_step: Timestamp,
    pub waiting: Option<Wait>,
    pub pools: BTreeMap<String, Counts>,
    /// By pool.
    pub nodes: BTreeMap<String, Vec<NodeView>>,
    pub drains: Vec<Report>,
    pub warnings: Vec<String>,
    pub place: Place,
    /// It has made a change to the cluster.
    #[serde(skip)]
    pub has_changed: bool,
    /// When it last got its place.
    #[serde(skip)]
    pub place_since: Timestamp,
    /// Since when it has waited only for drains that someone else holds up.
    #[serde(skip)]
    pub blocked_since: Option<Timestamp>,
    /// What it is going to fail with, once it has turned back.
    #[serde(skip)]
    pub failure: Option<String>,
    /// Why the controller has cancelled it.
    #[serde(skip)]
    pub stopped_for: Option<String>,
    #[serde(skip)]
    pub is_preempted: bool,
}

impl Progress {
    pub fn show_pool(&mut self, name: &str, nodes: &[NodeView]) {
        self.pools.insert(name.to_owned(), Counts::of(nodes));
        self.nodes.insert(name.to_owned(), nodes.to_vec());
    }

    /// The nodes that have yet to go, and those that are new and ready.
    pub fn old_and_new(&self) -> (u32, u32) {
        self.pools.values().fold((0, 0), |(old, new), pool| (old + pool.old + pool.draining, new + pool.new))
    }
}

/// A [`Progress`] that its update keeps current.
#[derive(Debug, Clone, Default)]
pub struct Live(Arc<Mutex<Progress>>);

impl Live {
    pub fn get(&self) -> Progress {
        lock(&self.0).clone()
    }

    pub fn with<T>(&self, edit: impl FnOnce(&mut Progress) -> T) -> T {
        edit(&mut lock(&self.0))
    }
}

impl Serialize for Live {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.get().serialize(out)
    }
}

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
        let problem = self.status.problems.last().filter(|_| is_held && self.state == Standing::Failed);
        problem.map(|problem| problem.title.as_str())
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
        let drift = self.drift.with(DriftReport::summary).filter(|_| self.update.is_none());
        drift.map_or(Ok(()), |summary| write!(f, " ({summary})"))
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Attempt {
    Accepted,
    Gone,
    Refused,
    Failed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MetricEvent {
    Update {
        ending: Ending,
        took: Duration,
    },
    Phase {
        phase: Phase,
        took: Duration,
    },
    Eviction(Attempt),
    /// From the start of its node's drain until its eviction was accepted.
    Evicted {
        took: Duration,
    },
    Forced,
    Terminated,
}

pub trait Observer: Send + Sync {
    fn note(&self, event: MetricEvent);

    fn phase_ended(&self, _phase: Phase, _ending: Ending) {}
}

impl Observer for () {
    fn note(&self, _: MetricEvent) {}
}

/// The name that a unit variant has in JSON, for use as a label.
pub fn label(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}
