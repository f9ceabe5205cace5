//! Moves a pod ahead of its turn, if it has not become Ready on an old node.
//!
//! That node may be of an image that an earlier update was still trying out. Left there, the pod would hold up the very
//! roll that replaces the node. Moving it costs nothing, since it does not serve.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::PoolRoll;
use super::observation::Observation;
use super::recovery::{MovedWorkload, Recovery};
use crate::drain::DrainReport;
use crate::marks;
use crate::node::Node;

/// A workload that fails on more old nodes than this fails for reasons of its own.
const MOST_NODES: usize = 3;

#[derive(Debug, Default)]
pub struct Rescues {
    began: Option<Timestamp>,
    /// By node. It stays cordoned for a while, so that the pod does not come back.
    by_node: BTreeMap<String, Rescue>,
    /// The UIDs of the pods.
    tried: BTreeSet<String>,
}

#[derive(Debug)]
struct Rescue {
    /// Both are UIDs.
    controller: String,
    pod: String,
    since: Timestamp,
}

/// It lacks a pod that the roll has moved, or its budget may be what stalls a drain.
fn holds_roll_up(workload: &MovedWorkload, drains: &[DrainReport]) -> bool {
    let is_stalled_by_budget = |report: &DrainReport| {
        let is_for_namespace = |budget: &str| budget.split('/').next() == Some(&workload.before.namespace);
        report.stalled_since.is_some()
            && report.blockers.iter().filter_map(|it| it.cause.budget()).any(is_for_namespace)
    };
    let has_pod_on = |report: &DrainReport| workload.running.values().any(|node| *node == report.node);
    workload.shortfall.is_some() || drains.iter().any(|report| is_stalled_by_budget(report) && has_pod_on(report))
}

impl Rescues {
    /// For each, the UID of the pod's controller, and when it began.
    pub fn under_way(&self) -> impl Iterator<Item = (&str, Timestamp)> {
        self.by_node.values().map(|rescue| (rescue.controller.as_str(), rescue.since))
    }

    /// Gives the old nodes to cordon, each with the UID of the pod to move.
    pub fn assess(
        &mut self,
        pool: &PoolRoll,
        old_nodes: &[&Node],
        drains: &[DrainReport],
        recovery: &Recovery,
        seen: &mut Observation,
    ) -> BTreeMap<String, String> {
        let now = seen.alarm.now;
        let began = *self.began.get_or_insert(now);
        // Long enough for the pod to be moved on from each of the other nodes too.
        let longest = (pool.settings.deregistration_timeout + pool.settings.health_timeout) * MOST_NODES as u32;
        self.by_node.retain(|name, rescue| {
            let workload = recovery.moved_by("").find(|it| it.before.owner.uid == rescue.controller);
            let is_under_way = workload.is_some_and(|it| {
                it.shortfall.is_some()
                    || !it.unready.is_empty() && !seen.alarm.elapsed(rescue.since, pool.drain.ready_timeout)
            });
            is_under_way
                && !seen.alarm.elapsed(rescue.since, longest)
                && old_nodes.iter().any(|node| node.name == *name)
        });
        for workload in recovery.moved_by("").filter(|workload| holds_roll_up(workload, drains)) {
            for pod in workload.unready.iter().filter(|pod| pod.is_alive()) {
                let is_on_old_node = old_nodes.iter().any(|node| node.name == pod.node && !marks::is_draining(node));
                let has_room = self.by_node.len() < MOST_NODES && !self.by_node.contains_key(&pod.node);
                // A pod may have waited long for its node, which is not the node's fault.
                let since = pod.ready_changed;
                let mut is_stuck =
                    || pod.failing || since < began || seen.alarm.elapsed(since, pool.drain.ready_timeout);
                if is_on_old_node && has_room && is_stuck() && self.tried.insert(pod.uid.clone()) {
                    let rescue =
                        Rescue { controller: workload.before.owner.uid.clone(), pod: pod.uid.clone(), since: now };
                    self.by_node.insert(pod.node.clone(), rescue);
                }
            }
        }
        self.by_node.iter().map(|(node, rescue)| (node.clone(), rescue.pod.clone())).collect()
    }
}
