//! The cordons, taints, labels and annotations that `clm` puts on Nodes.
//!
//! Each is listed in one annotation, in the same patch that sets it. A mark that was there already is not listed,
//! and so is never removed.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::node::{Node, NodePatch, Taint};

/// Lists the marks of a roll.
pub const OWNED: &str = "clm/marks";
/// Lists the marks of `clm drain`, which a controller must leave alone.
pub const OWNED_BY_HAND: &str = "clm/drain-marks";
pub const DRAIN_START: &str = "cluster-lifecycle-manager.zalando.org/drain-start";
pub const LAST_FORCED: &str = "cluster-lifecycle-manager.zalando.org/last-forced-drain";
pub const STATUS_LABEL: &str = "lifecycle-status";
pub const TAINT: &str = "decommission-pending";
pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// Karpenter puts it on its Nodes, and as a tag on their machines.
pub const KARPENTER_LABEL: &str = "karpenter.sh/nodepool";
/// An annotation of a pod or a Node.
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const NO_SCALE_DOWN: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

/// These five belong to one drain, and go when the Node returns to service.
pub const GRANT: &str = "clm/grant";
pub const AGENT_REPORT: &str = "clm/agent-report";
pub const REINSTALL: &str = "clm/reinstall";
pub const UPGRADE: &str = "clm/upgrade";
pub const BASELINE: &str = "clm/baseline";
/// On a new node that has failed to run pods. It stays cordoned until it is replaced, or a person uncordons it.
pub const QUARANTINED: &str = "clm/quarantined";

/// A Node's part in a roll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Free,
    /// New, and still too empty for the autoscaler's taste.
    Replacement,
    /// Old, and waiting its turn. It takes traffic, and with `repel` no new pods.
    Waiting {
        repel: bool,
    },
    Draining {
        repel: bool,
    },
    /// New, and cordoned since it has failed to run pods.
    Quarantined {
        /// Its pods are being evicted.
        draining: bool,
    },
}

/// The patch that gives a Node its role, if it needs one.
pub fn assign(node: &Node, role: Role, now: Timestamp) -> Option<NodePatch> {
    assign_after(node, role, false, now)
}

/// With `has_failed`, the roll fails on this Node's drain. The next one gets the whole timeout, even if it starts
/// before the marks have been released.
pub(crate) fn assign_after(node: &Node, role: Role, has_failed: bool, now: Timestamp) -> Option<NodePatch> {
    let mut marker = Marker::new(node, OWNED);
    let draining = matches!(role, Role::Draining { .. } | Role::Quarantined { .. });
    let (repel, status) = match role {
        Role::Free | Role::Replacement => (None, None),
        Role::Waiting { repel } => (Some(repel), Some("decommission-pending")),
        Role::Draining { repel } => (Some(repel), Some("draining")),
        Role::Quarantined { .. } => (Some(false), Some("draining")),
    };
    marker.taint(repel);
    marker.status(status);
    marker.cordon(draining);
    marker.claim("draining", draining, false);
    if let Some(set) = marker.claim("exclude", draining, node.labels.contains_key(EXCLUDE_LABEL)) {
        put(&mut marker.node.labels, EXCLUDE_LABEL, set.then_some("true"));
    }
    if let Some(set) =
        marker.claim("no-scale-down", role == Role::Replacement, node.annotations.contains_key(NO_SCALE_DOWN))
    {
        put(&mut marker.node.annotations, NO_SCALE_DOWN, set.then_some("true"));
    }
    if !draining {
        marker
            .node
            .annotations
            .retain(|key, _| ![GRANT, AGENT_REPORT, REINSTALL, UPGRADE, BASELINE].contains(&key.as_str()));
    }
    put(&mut marker.node.annotations, QUARANTINED, matches!(role, Role::Quarantined { .. }).then_some("true"));
    let is_resting = role == Role::Quarantined { draining: false };
    if is_resting {
        marker.node.annotations.retain(|key, _| key != GRANT && key != AGENT_REPORT);
    }
    // A node that gives up its turn keeps its clock, so that the drain timeout still comes.
    if has_failed || !matches!(role, Role::Waiting { .. }) {
        marker.clock((draining && !is_resting).then_some(now));
    }
    marker.finish(node)
}

/// The steps of `clm drain`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Manual {
    Begin,
    /// The cordon stays, and becomes the operator's.
    Finish,
    Abandon,
}

pub fn assign_by_hand(node: &Node, step: Manual, now: Timestamp) -> Option<NodePatch> {
    let mut marker = Marker::new(node, OWNED_BY_HAND);
    marker.cordon(step == Manual::Begin);
    marker.node.unschedulable |= step == Manual::Finish;
    if !node.annotations.contains_key(OWNED) {
        marker.clock((step == Manual::Begin).then_some(now));
    }
    marker.finish(node)
}

pub fn note_forced(node: &Node, now: Timestamp) -> Option<NodePatch> {
    annotate(node, LAST_FORCED, &format!("{now:.0}"))
}

pub fn annotate(node: &Node, key: &str, value: &str) -> Option<NodePatch> {
    let mut after = node.clone();
    put(&mut after.annotations, key, Some(value));
    NodePatch::between(node, &after)
}

/// A roll has picked this Node, and it is cordoned.
pub fn is_draining(node: &Node) -> bool {
    node.unschedulable
        && node.annotations.get(OWNED).is_some_and(|owned| owned.split(',').any(|mark| mark == "draining"))
}

pub fn is_quarantined(node: &Node) -> bool {
    is_draining(node) && node.annotations.contains_key(QUARANTINED)
}

/// Its machine is being installed or upgraded in place, or that has failed.
pub fn is_being_rebuilt(node: &Node) -> bool {
    node.annotations.contains_key(REINSTALL) || node.annotations.contains_key(UPGRADE)
}

/// A roll or `clm drain` may be evicting its pods.
pub fn is_being_emptied(node: &Node) -> bool {
    is_draining(node) && !is_quarantined(node) || node.unschedulable && node.annotations.contains_key(OWNED_BY_HAND)
}

pub fn time(node: &Node, annotation: &str) -> Option<Timestamp> {
    node.annotations.get(annotation)?.parse().ok()
}

fn put(map: &mut crate::Strings, key: &str, value: Option<&str>) {
    match value {
        Some(value) => map.insert(key.to_owned(), value.to_owned()),
        None => map.remove(key),
    };
}

struct Marker<'a> {
    node: Node,
    list: &'static str,
    owned: BTreeSet<&'a str>,
}

impl<'a> Marker<'a> {
    fn new(node: &'a Node, list: &'static str) -> Self {
        let owned = node.annotations.get(list).into_iter().flat_map(|marks| marks.split(',')).collect();
        Self { node: node.clone(), list, owned }
    }

    /// Whether to set the mark or to clear it. `None` means that it is not ours to touch.
    fn claim(&mut self, mark: &'a str, wanted: bool, present: bool) -> Option<bool> {
        if wanted && !present {
            self.owned.insert(mark);
        }
        if wanted { self.owned.contains(mark).then_some(true) } else { self.owned.remove(mark).then_some(false) }
    }

    fn cordon(&mut self, wanted: bool) {
        if let Some(set) = self.claim("cordon", wanted, self.node.unschedulable) {
            self.node.unschedulable = set;
        }
    }

    fn taint(&mut self, repel: Option<bool>) {
        let present = self.node.taints.iter().position(|taint| taint.key == TAINT);
        let Some(set) = self.claim("taint", repel.is_some(), present.is_some()) else { return };
        let effect = if repel == Some(true) { "NoSchedule" } else { "PreferNoSchedule" };
        let taint =
            Taint { key: TAINT.into(), value: "rolling-upgrade".into(), effect: effect.into(), time_added: None };
        match present {
            Some(at) if set => self.node.taints[at] = taint,
            None if set => self.node.taints.push(taint),
            _ => self.node.taints.retain(|taint| taint.key != TAINT),
        }
    }

    /// The label is taken over only from `ready` or from nothing, and goes back to that.
    fn status(&mut self, wanted: Option<&str>) {
        // The cluster-lifecycle-controller moves it on when it takes a node that we have marked.
        let is_theirs = !self.owned.contains("draining")
            && self.node.labels.get(STATUS_LABEL).is_some_and(|status| status == "draining");
        for (mark, original) in [("status", None), ("status-ready", Some("ready"))] {
            let taken = self.node.labels.get(STATUS_LABEL).map(String::as_str) != original;
            if let Some(set) = self.claim(mark, wanted.is_some(), taken)
                && !is_theirs
            {
                put(&mut self.node.labels, STATUS_LABEL, if set { wanted } else { original });
            }
        }
    }

    /// A start time that is there already goes on counting.
    fn clock(&mut self, start: Option<Timestamp>) {
        match (self.claim("clock", start.is_some(), false), start) {
            (Some(true), Some(now)) if time(&self.node, DRAIN_START).is_none() => {
                self.node.annotations.insert(DRAIN_START.to_owned(), format!("{now:.0}"));
            }
            (Some(false), _) => self.node.annotations.retain(|key, _| key != DRAIN_START && key != LAST_FORCED),
            _ => {}
        }
    }

    fn finish(mut self, before: &Node) -> Option<NodePatch> {
        let list = Vec::from_iter(self.owned).join(",");
        put(&mut self.node.annotations, self.list, Some(list.as_str()).filter(|list| !list.is_empty()));
        NodePatch::between(before, &self.node)
    }
}

/// Its owner wants no roll to take it. That does not keep pods on a node that has failed.
pub fn is_protected(node: &Node) -> bool {
    node.annotations.get(DO_NOT_DISRUPT).is_some_and(|value| value == "true") && !is_quarantined(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_that_the_lifecycle_controller_has_moved_on_is_left_to_it() {
        let waiting = Role::Waiting { repel: false };
        let now = Timestamp::UNIX_EPOCH;
        let patch = assign(&Node::default(), waiting, now).unwrap();
        let annotations = patch.annotations.into_iter().map(|(key, value)| (key, value.unwrap())).collect();
        let labels = [(STATUS_LABEL.to_owned(), "draining".to_owned())].into();
        let node = Node { labels, annotations, taints: patch.taints.unwrap(), ..Node::default() };
        assert_eq!(assign(&node, waiting, now), None);
        assert!(assign(&node, Role::Free, now).unwrap().labels.is_empty());
    }
}
