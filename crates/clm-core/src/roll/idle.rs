//! Finds the nodes that serve nothing, which an earlier image may have broken.
//!
//! Where a pool has to give up a node before anything is proved, or has to shrink, those go first.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::Assessment;
use super::observation::Observation;
use super::pool_nodes::PoolNodes;
use super::proof::SAMPLED_NODES;
use crate::drain::must_leave;
use crate::node::Node;
use crate::workload::Pod;
use crate::{marks, time};

/// A pod that has been unready for less, and is not failing, says nothing against its node.
const STARTING: Duration = Duration::from_secs(5 * 60);

/// What a node's pods say of it.
struct Look<'a> {
    name: &'a String,
    /// It has a Ready pod to move, so its image works.
    works: bool,
    /// It has no pod to move, other than stuck ones.
    is_idle: bool,
    /// It is idle, and has a pod that does not become Ready. So it is the likeliest to be broken.
    is_ailing: bool,
    /// A reinstalled machine keeps its Node, and restarts its DaemonSets.
    came_up: Timestamp,
}

/// Looks at some of the nodes, and at none if one is out of service already. `None` until their pods are listed.
fn look_at<'a>(
    among: &[&'a Node],
    pool: &PoolNodes,
    rescues: &BTreeMap<String, String>,
    seen: &mut Observation,
) -> Option<Vec<Look<'a>>> {
    if pool.old.iter().any(|node| !node.is_ready() || marks::is_being_rebuilt(node)) {
        return Some(Vec::new());
    }
    let mut nodes: Vec<&Node> = among.iter().copied().rev().collect();
    nodes.sort_by_key(|node| (!rescues.contains_key(&node.name), !marks::is_draining(node)));
    let lists: Vec<_> = nodes.iter().take(SAMPLED_NODES).map(|node| seen.pods_on(&node.name)).collect();
    let now = seen.alarm.now;
    let is_stuck = |pod: &Pod| {
        let has_had_time =
            pod.failing || rescues.contains_key(&pod.node) || time::between(pod.ready_changed, now) > STARTING;
        pod.is_alive() && !pod.ready && has_had_time
    };
    let look = |(node, pods): (&'a Node, Option<&[Pod]>)| {
        let pods = pods?;
        let serves = pods.iter().any(|pod| must_leave(pod) && pod.is_alive() && !is_stuck(pod));
        let is_idle = !serves && pool.spared != Some(&node.name);
        let daemons = pods.iter().filter(|pod| !must_leave(pod));
        Some(Look {
            name: &node.name,
            works: pods.iter().any(|pod| must_leave(pod) && pod.is_serving()),
            is_idle,
            is_ailing: is_idle && pods.iter().any(is_stuck),
            came_up: daemons.map(|pod| pod.ready_changed).min().unwrap_or(node.created),
        })
    };
    nodes.into_iter().zip(lists).map(look).collect()
}

/// The ailing nodes, or else the idle ones that pass `test`. If all are idle, that tells none from the others.
fn suspects(looks: &[Look], test: impl Fn(&Look) -> bool) -> BTreeSet<String> {
    let has_ailing = looks.iter().any(|look| look.is_ailing);
    let some_serve = looks.iter().any(|look| !look.is_idle);
    let is_suspect = |look: &&Look| if has_ailing { look.is_ailing } else { look.is_idle && some_serve && test(look) };
    looks.iter().filter(is_suspect).map(|look| look.name.clone()).collect()
}

/// The nodes that keep their place for as long as they drain, whatever their pods do meanwhile.
#[derive(Debug, Default)]
pub struct IdleNodes {
    names: BTreeSet<String>,
}

impl IdleNodes {
    fn keep_draining(&mut self, pool: &PoolNodes) {
        self.names.retain(|name| pool.draining.iter().any(|node| node.name == *name));
    }

    /// Names the nodes that a shrink takes first. `None` until the pods are listed.
    pub fn for_shrink(&mut self, pool: &PoolNodes, assessment: &mut Assessment, seen: &mut Observation) -> Option<()> {
        let looks = look_at(&pool.all(), pool, &assessment.rescues, seen)?;
        self.keep_draining(pool);
        self.names.extend(suspects(&looks, |_| true));
        assessment.idle_nodes.clone_from(&self.names);
        Some(())
    }

    /// Names the nodes that a pool with no spare machine had best risk. `None` until the pods are listed.
    pub fn for_risk(&mut self, pool: &PoolNodes, assessment: &mut Assessment, seen: &mut Observation) -> Option<()> {
        let looks = look_at(&pool.old, pool, &assessment.rescues, seen)?;
        // Of those that are not known to work, the last to come up may be of an image that was still being tried.
        let last = looks.iter().filter(|look| !look.works).map(|look| look.came_up).max();
        assessment.idle_nodes = suspects(&looks, |look| Some(look.came_up) == last);
        self.keep_draining(pool);
        if self.names.is_empty() {
            self.names
                .extend(assessment.idle_nodes.iter().find(|name| assessment.rescues.contains_key(*name)).cloned());
        }
        // Its stuck pod leaves with the drain, and needs no rescue.
        if let Some(name) = self.names.first() {
            assessment.rescues.remove(name);
            assessment.idle_nodes.clone_from(&self.names);
            assessment.idle_node_has_stuck_pod = true;
        }
        Some(())
    }
}
