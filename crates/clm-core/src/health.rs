//! A cluster's own health, and when a rollout counts as stalled.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::time;

/// What keeps an object from being healthy.
#[derive(Debug, Clone, PartialEq)]
pub struct Lack {
    pub detail: String,
    pub deadline: Deadline,
}

/// An object's own deadline. A Deployment has one, and whatever reports that it has failed is past it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Deadline {
    None,
    Ahead,
    Passed,
}

#[derive(Debug, Default)]
pub struct Health {
    pub unready_nodes: Vec<String>,
    /// What each workload lacks that has not rolled out, with its name.
    pub rollouts: Vec<Lack>,
}

impl Health {
    pub fn faults(&self) -> impl Iterator<Item = String> {
        let nodes = self.unready_nodes.iter().map(|name| format!("node {name} is not Ready"));
        nodes.chain(self.rollouts.iter().map(|lack| lack.detail.clone()))
    }

    pub fn rollouts_with(&self, deadline: Deadline) -> Vec<String> {
        self.rollouts.iter().filter(|lack| lack.deadline == deadline).map(|lack| lack.detail.clone()).collect()
    }
}

/// What the checks have seen since the cluster's last update.
#[derive(Default)]
pub struct Rollouts {
    pub has_been_healthy: bool,
    /// What the workloads that have no deadline of their own lack, and since when that has been the same.
    unchanged: Option<(Vec<String>, Timestamp)>,
}

impl Rollouts {
    /// The rollouts that have failed. A node that is not Ready may be why a DaemonSet does not finish.
    pub fn overdue(&mut self, health: &Health, timeout: Duration, now: Timestamp) -> Vec<String> {
        self.has_been_healthy |= health.faults().next().is_none();
        let mut overdue = health.rollouts_with(Deadline::Passed);
        let timeless = health.rollouts_with(Deadline::None);
        self.unchanged.take_if(|(before, _)| *before != timeless || !health.unready_nodes.is_empty());
        let (timeless, since) = self.unchanged.get_or_insert((timeless, now));
        if !self.has_been_healthy && time::between(*since, now) >= timeout {
            overdue.extend(
                timeless.iter().map(|lack| format!("{lack}, and has made no progress for {}", time::show(timeout))),
            );
        }
        overdue
    }
}

/// A workload is past its progress deadline, after an update that went through. It counts as a failed update.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub release: String,
    pub at: Timestamp,
    pub error: String,
}
