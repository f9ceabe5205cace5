//! How far a node's drain has come, and what holds it.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::list_briefly;
use crate::workload::Budget;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DrainReport {
    pub node: String,
    pub stage: DrainStage,
    pub started: Timestamp,
    pub deadline: Timestamp,
    pub pods_left: usize,
    pub pods_gone: usize,
    pub blockers: Vec<Blocker>,
    /// Every pod that is left is blocked, and neither the node nor its budgets have moved since then.
    #[serde(skip)]
    pub stalled_since: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrainStage {
    /// Its pods are not known yet.
    Starting,
    Evicting,
    /// The pods are gone, and their volumes are not.
    Detaching,
    Drained,
    TimedOut,
    /// The credentials lack a right that no drain can do without.
    Forbidden,
}

impl DrainStage {
    pub fn has_failed(self) -> bool {
        matches!(self, Self::TimedOut | Self::Forbidden)
    }

    pub fn is_over(self) -> bool {
        self == Self::Drained || self.has_failed()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Blocker {
    pub pod: String,
    #[serde(flatten)]
    pub cause: Cause,
    pub since: Timestamp,
    /// For a wait on the pod's workload, when that has gone on for too long.
    #[serde(default, rename = "waits_until", skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// With forcing on, the earliest that it may take the pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forced_at: Option<Timestamp>,
}

impl Blocker {
    pub fn new(pod: String, cause: Cause, since: Timestamp) -> Self {
        Self { pod, cause, since, until: None, forced_at: None }
    }

    /// The cause, and when forcing will end it.
    pub fn explanation(&self) -> String {
        match self.forced_at {
            Some(moment) => format!("{}; forcing takes it at {moment:.0} at the earliest", self.cause),
            None => self.cause.to_string(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "cause", rename_all = "snake_case")]
pub enum Cause {
    Budget {
        budget: String,
        healthy: i32,
        required: i32,
        never_allows: bool,
    },
    /// The Eviction API refuses a pod that is under several budgets.
    SeveralBudgets {
        budgets: Vec<String>,
    },
    DoNotDisrupt,
    Job {
        until: Timestamp,
    },
    /// Its Deployment is starting the pod that replaces it.
    Replacement,
    /// It has no budget, and its workload has as many pods down as its strategy allows.
    Workload {
        workload: String,
        ready: u32,
        required: u32,
    },
    /// The data of these would be lost with its machine.
    LocalVolumes {
        volumes: Vec<String>,
    },
    /// `clm drain` evicts it only with this flag.
    NeedsFlag {
        flag: String,
    },
    /// It was deleted, and is still there.
    Terminating {
        finalizers: Vec<String>,
    },
    /// The API server refused, and no known budget explains it.
    Refused {
        message: String,
    },
}

impl Cause {
    pub fn of(budget: &Budget) -> Self {
        let Budget { healthy, required, .. } = *budget;
        let required = if budget.lacks_scale { 0 } else { required };
        Self::Budget { budget: budget.path(), healthy, required, never_allows: budget.never_allows() }
    }

    /// Waiting does not help. Someone has to change something.
    pub fn is_lasting(&self) -> bool {
        matches!(
            self,
            Self::Budget { never_allows: true, .. }
                | Self::SeveralBudgets { .. }
                | Self::DoNotDisrupt
                | Self::LocalVolumes { .. }
                | Self::NeedsFlag { .. }
        )
    }

    /// Forcing may delete the pod in the end.
    pub fn yields_to_force(&self) -> bool {
        self.budget().is_some() || *self == Self::DoNotDisrupt
    }

    pub fn budget(&self) -> Option<&str> {
        match self {
            Self::Budget { budget, .. } => Some(budget),
            Self::SeveralBudgets { budgets } => budgets.first().map(String::as_str),
            _ => None,
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Budget { budget, required: 0, never_allows: true, .. } => write!(
                f,
                "budget {budget} can never allow an eviction, since its pods have no controller with a scale; give it a number for minAvailable"
            ),
            Self::Budget { budget, required, never_allows: true, .. } => {
                write!(
                    f,
                    "budget {budget} can never allow an eviction, since it requires every pod ({required}) to be up"
                )
            }
            Self::Budget { budget, healthy: 0, .. } => write!(f, "budget {budget} has no healthy pods"),
            Self::Budget { budget, healthy, required, .. } => {
                write!(f, "budget {budget} has {healthy} healthy and requires {required}")
            }
            Self::SeveralBudgets { budgets } => {
                write!(f, "it is under several budgets ({}), which Kubernetes refuses; keep one", budgets.join(", "))
            }
            Self::DoNotDisrupt => f.write_str("it has the annotation karpenter.sh/do-not-disrupt, or its node does"),
            Self::Job { until } => write!(f, "its Job may run until {until:.0}"),
            Self::Replacement => f.write_str("its replacement is not ready yet"),
            Self::Workload { workload, ready, required } => {
                write!(f, "{workload} has {ready} Ready pods, and with no budget its strategy requires {required}")
            }
            Self::LocalVolumes { volumes } => write!(
                f,
                "the data of its local volume {} would be lost with the machine; the item allow_local_volume_loss allows that",
                volumes.join(", ")
            ),
            Self::NeedsFlag { flag } => write!(f, "it is evicted only with {flag}"),
            Self::Terminating { finalizers } if finalizers.is_empty() => f.write_str("it has yet to end"),
            Self::Terminating { finalizers } => write!(f, "the finalizer {} holds it", finalizers.join(", ")),
            Self::Refused { message } => write!(f, "the eviction was refused: {message}"),
        }
    }
}

impl DrainReport {
    /// Of a drain whose pods are not known yet.
    pub fn new(node: &str, started: Timestamp, deadline: Timestamp) -> Self {
        Self {
            node: node.to_owned(),
            stage: DrainStage::Starting,
            started,
            deadline,
            pods_left: 0,
            pods_gone: 0,
            blockers: Vec::new(),
            stalled_since: None,
        }
    }

    /// Only a person can unblock it.
    pub fn is_stuck(&self) -> bool {
        self.stalled_since.is_some() && self.blockers.iter().all(|blocker| blocker.cause.is_lasting())
    }
}

impl fmt::Display for DrainReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, pods_left, .. } = self;
        let pods = if *pods_left == 1 { "pod" } else { "pods" };
        match self.stage {
            DrainStage::Starting => write!(f, "node {node} is having its pods listed")?,
            DrainStage::Evicting => write!(f, "node {node} has {pods_left} {pods} left")?,
            DrainStage::Detaching => write!(f, "node {node} still has volumes attached")?,
            DrainStage::Drained => write!(f, "node {node} is drained")?,
            DrainStage::TimedOut => write!(f, "node {node} was not drained in time, and has {pods_left} {pods} left")?,
            DrainStage::Forbidden => write!(f, "node {node} cannot be drained with these rights")?,
        }
        if !self.blockers.is_empty() {
            let blockers = self.blockers.iter().map(|blocker| format!("{} ({})", blocker.pod, blocker.explanation()));
            write!(f, ": {}", list_briefly(blockers))?;
        }
        Ok(())
    }
}
