//! How a cluster's objects differ from the release that it has, and when that may be repaired.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::calendar::{self, Opening};
use crate::cluster::Cluster;
use crate::policy::Policy;
use crate::waiting::{Reason, Wait};

/// With the value `ignore`, this annotation takes an object out of the check.
pub const DRIFT: &str = "clm/drift";
/// A report names so many objects, and counts them all.
const MOST_NAMED: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DriftState {
    Missing,
    Changed,
    /// Only fields that another controller has taken differ.
    ManagedElsewhere,
    /// It has left the channel, and is still in the cluster.
    LeftBehind,
}

impl DriftState {
    /// The other states are only reported.
    pub fn is_drift(self) -> bool {
        matches!(self, Self::Missing | Self::Changed)
    }
}

/// It has no value of any field, since that could be a secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DriftedObject {
    pub object: String,
    pub state: DriftState,
    /// The rest of a sentence that begins with the object.
    pub detail: String,
}

impl fmt::Display for DriftedObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.object, self.detail)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DriftReport {
    pub checked_at: Option<Timestamp>,
    /// The worst come first.
    pub objects: Vec<DriftedObject>,
    pub counts: BTreeMap<DriftState, usize>,
    /// What was repaired just before.
    pub repaired: Vec<String>,
    /// Why nothing may be repaired now.
    pub held: Option<String>,
    /// Why the last check or repair has failed. The objects may then be those of an earlier check.
    pub error: Option<String>,
}

impl DriftReport {
    pub fn new(mut objects: Vec<DriftedObject>, now: Timestamp) -> Self {
        let mut counts = BTreeMap::new();
        objects.iter().for_each(|object| *counts.entry(object.state).or_default() += 1);
        objects.sort_by_key(|object| object.state);
        objects.truncate(MOST_NAMED);
        Self { checked_at: Some(now), objects, counts, ..Self::default() }
    }

    /// How many objects are missing or changed.
    pub fn drifted(&self) -> usize {
        self.counts.iter().filter(|(state, _)| state.is_drift()).map(|(_, count)| count).sum()
    }

    /// One line, or nothing if there is nothing to tell.
    pub fn summary(&self) -> Option<String> {
        let first = self.objects.first().map(|object| match self.counts.values().sum::<usize>() - 1 {
            0 => object.to_string(),
            more => format!("{object}; and {more} more"),
        });
        let held = match &self.held {
            Some(why) if self.drifted() > 0 => Some(format!("no repair while {why}")),
            _ => None,
        };
        let parts: Vec<String> = first.into_iter().chain(held).chain(self.error.clone()).collect();
        (!parts.is_empty()).then(|| parts.join("; "))
    }
}

/// Why a cluster may not be repaired now. `is_urgent` goes past windows and freezes, and not past a block.
pub fn repair_hold(policy: &Policy, cluster: &Cluster, is_urgent: bool, now: Timestamp) -> Option<Wait> {
    if cluster.is_blocked() {
        return Some(Wait::new(Reason::Blocked, "the config item cluster_update_block is set"));
    }
    let Some(stage) = policy.stage_of(cluster).map(|at| &policy.stages[at]) else {
        return Some(Wait::new(Reason::Unmatched, "no stage of the rollout policy matches it"));
    };
    let own_windows = match cluster.item("maintenance_window").map(calendar::windows).transpose() {
        Ok(windows) => windows,
        Err(fault) => return Some(Wait::new(Reason::Invalid, fault)),
    };
    let freezes = policy.freezes.iter().filter(|it| it.stages.is_empty() || it.stages.contains(&stage.name));
    match calendar::consult(own_windows.as_ref().unwrap_or(&stage.windows), &Vec::from_iter(freezes), now) {
        Opening::Shut(wait) if !is_urgent => Some(wait),
        _ => None,
    }
}
