//! A pool's Nodes, sorted for the monitor.

use std::collections::{BTreeMap, BTreeSet};

use super::{NodeBaseline, NodeIndex, PoolPlanner, PoolRoll, Spares};
use crate::marks;
use crate::node::Node;
use crate::workload::Pod;

/// A pool's Nodes, without those that are quarantined.
pub struct PoolNodes<'a> {
    pub old: Vec<&'a Node>,
    /// Those that are Ready, the oldest first.
    pub new: Vec<&'a Node>,
    pub spares: Spares,
    /// With the quarantined ones.
    pub draining: Vec<&'a Node>,
    pub baseline: Option<NodeBaseline>,
    zones: BTreeMap<&'a str, String>,
    /// The controller's node, while it is not the last.
    pub spared: Option<&'a str>,
}

impl<'a> PoolNodes<'a> {
    pub fn new(pool: &PoolRoll, planner: &dyn PoolPlanner, index: &NodeIndex<'a>, own_node: Option<&'a str>) -> Self {
        let spares = planner.spares(&pool.settings);
        let mut nodes = Self {
            old: Vec::new(),
            new: Vec::new(),
            spares,
            draining: Vec::new(),
            baseline: planner.baseline(),
            zones: BTreeMap::new(),
            spared: None,
        };
        for member in planner.members(index) {
            let Some(node) = index.of(&member.id) else { continue };
            nodes.zones.insert(&node.name, member.zone);
            if marks::is_draining(node) {
                nodes.draining.push(node);
            }
            if marks::is_quarantined(node) {
                continue;
            }
            if member.is_old {
                nodes.old.push(node);
            } else if node.is_ready() {
                nodes.new.push(node);
            }
        }
        if nodes.old.len() > 1 {
            nodes.spared = own_node;
        }
        nodes
    }

    /// A pod with a volume can follow it only within its zone.
    pub(super) fn may_probe_with(&self, pod: &Pod, started: &[&Node]) -> bool {
        let zone = self.zones.get(pod.node.as_str());
        let has_node_in_zone = started.iter().any(|node| self.zones.get(node.name.as_str()) == zone);
        let can_follow = pod.claims.is_empty() || has_node_in_zone || self.spares == Spares::OnDemand;
        can_follow && self.spared != Some(&pod.node)
    }

    /// Lower for an old node that the pool can do without sooner, since its zone has a new one.
    pub(super) fn place_in_line(&self, node: &str) -> u8 {
        u8::from(self.new.iter().all(|new| self.zones.get(new.name.as_str()) != self.zones.get(node)))
    }

    pub(super) fn all(&self) -> Vec<&'a Node> {
        [&self.old[..], &self.new].concat()
    }

    /// Also if it is quarantined.
    pub(super) fn has(&self, node: &str) -> bool {
        self.zones.contains_key(node)
    }

    pub(super) fn newest(&self) -> BTreeSet<String> {
        self.new.last().map(|node| node.name.clone()).into_iter().collect()
    }
}
