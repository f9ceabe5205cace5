//! Moves a pod once more, if it has not become Ready on an old node.
//!
//! That node may be of an image that an earlier update was still trying out. Left there, the pod would hold up the very
//! roll that replaces the node. Moving it costs nothing, since it does not serve.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::PoolRoll;
use super::monitor::PoolNodes;
use super::observation::Observation;
use super::recovery::{Recovery, Shortfall};
use crate::marks;

/// A workload that fails on more old nodes than this fails for reasons of its own.
const MOST_NODES: usize = 3;

#[derive(Debug, Default)]
pub struct Rescues {
    began: Option<Timestamp>,
    /// By node. It stays cordoned until the workload has recovered, so that the pod does not come back.
    by_node: BTreeMap<String, Rescue>,
}

#[derive(Debug)]
struct Rescue {
    /// Both are UIDs.
    controller: String,
    pod: String,
}

impl Rescues {
    /// Gives the old nodes to cordon, each with the UID of the pod to move.
    pub fn assess(
        &mut self,
        pool: &PoolRoll,
        nodes: &PoolNodes,
        recovery: &Recovery,
        seen: &mut Observation,
    ) -> BTreeMap<String, String> {
        let began = *self.began.get_or_insert(seen.alarm.now);
        let short = || recovery.moved_by("").filter(|workload| workload.shortfall.is_some());
        self.by_node.retain(|name, rescue| {
            nodes.old.iter().any(|node| node.name == *name)
                && short().any(|workload| workload.before.owner.uid == rescue.controller)
        });
        for workload in short() {
            let Some(Shortfall::Starting(pod)) = &workload.shortfall else { continue };
            let is_on_old_node = nodes.old.iter().any(|node| node.name == pod.node && !marks::is_draining(node));
            let has_room = self.by_node.len() < MOST_NODES;
            let is_stuck = |seen: &mut Observation| {
                pod.failing || pod.created < began || seen.alarm.elapsed(pod.created, pool.drain.ready_timeout)
            };
            if is_on_old_node && has_room && !self.by_node.contains_key(&pod.node) && is_stuck(seen) {
                let rescue = Rescue { controller: workload.before.owner.uid.clone(), pod: pod.uid.clone() };
                self.by_node.insert(pod.node.clone(), rescue);
            }
        }
        self.by_node.iter().map(|(node, rescue)| (node.clone(), rescue.pod.clone())).collect()
    }
}
