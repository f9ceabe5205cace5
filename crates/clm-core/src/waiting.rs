//! Why something is not happening yet. The status, the logs and the metrics all show the same reasons.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The cluster has `cluster_update_block`.
    Blocked,
    /// Its registry record or its channel cannot be used.
    Invalid,
    /// The registry does not answer, or has just stopped listing the cluster.
    Registry,
    /// Earlier clusters have not proved the revision.
    Stage,
    /// The revision before this one is being seen through.
    Candidate,
    /// The maintenance window is closed.
    Window,
    Freeze,
    /// A person has to approve the revision.
    Approval,
    /// The revision is halted, the stage is rolled back, or too many of its clusters are failing.
    Halt,
    Soak,
    Gate,
    /// It would go back across a milestone, or has none to stop at.
    Milestone,
    /// No stage matches the cluster.
    Unmatched,
    /// The stored state is missing or cannot be saved, or that of another controller cannot be read.
    State,
    /// Its stage has `max_concurrent` updates running.
    Concurrency,
    Backoff,
    /// Every worker is busy.
    Worker,
    Stack,
    /// EKS is updating the control plane, an add-on or a node group.
    Eks,
    ApiServer,
    /// A custom resource definition is not served yet.
    Definition,
    /// An add-on has yet to become healthy, or one of its hooks to finish.
    Addon,
    /// A remote call failed and is being tried again.
    Retry,
    /// A new node has yet to become ready.
    Replacement,
    /// A new node has yet to show that it runs pods.
    Proof,
    Drain,
    LoadBalancer,
    Health,
    /// Another controller replaces the nodes.
    Delegated,
    /// A pool has left the registry, and is kept in case that was a slip.
    PoolRemoval,
    /// Something of a cluster that is being decommissioned is still there.
    Deletion,
    DryRun,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub reason: Reason,
    pub detail: String,
    /// When the wait is over or is given up. A wait for a person or for other clusters has no time of its own.
    pub until: Option<Timestamp>,
}

impl Wait {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into(), until: None }
    }

    /// Of several, the one to show: one that has a deadline, and of those a drain's.
    pub fn most_telling(waits: impl IntoIterator<Item = Self>) -> Option<Self> {
        waits.into_iter().min_by_key(|wait| (wait.until.is_none(), wait.reason != Reason::Drain))
    }

    pub fn until(self, moment: Timestamp) -> Self {
        Self { until: Some(moment), ..self }
    }
}
