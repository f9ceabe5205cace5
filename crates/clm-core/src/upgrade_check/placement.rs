//! Where a pod may run, and whether the other nodes have room for it.

use std::collections::BTreeMap;

use super::PodSpec;
use crate::finding::{Check, Finding};
use crate::list_briefly;
use crate::node::{Node, Resources, Taint};
use crate::selector::Selector;

/// Taints that start with these come and go by themselves.
const PASSING_TAINTS: [&str; 4] =
    ["node.kubernetes.io/", crate::marks::TAINT, "karpenter.sh/disrupt", "ToBeDeletedByClusterAutoscaler"];

/// An empty field matches anything.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Toleration {
    pub key: String,
    /// `None` for the operator `Exists`.
    pub value: Option<String>,
    pub effect: String,
}

impl Toleration {
    fn covers(&self, taint: &Taint) -> bool {
        (self.key.is_empty() || self.key == taint.key)
            && (self.effect.is_empty() || self.effect == taint.effect)
            && self.value.as_ref().is_none_or(|value| *value == taint.value)
    }
}

/// A node must match one of these, unless there are none.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Affinity(pub Vec<Selector>);

impl Affinity {
    pub fn allows(&self, node: &Node) -> bool {
        self.0.is_empty() || self.0.iter().any(|term| term.matches(&node.labels))
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Placement {
    pub node_selector: Selector,
    pub affinity: Affinity,
    pub tolerations: Vec<Toleration>,
}

impl Placement {
    pub fn allows(&self, node: &Node) -> bool {
        let is_harmless = |taint: &Taint| {
            taint.effect == "PreferNoSchedule"
                || PASSING_TAINTS.iter().any(|start| taint.key.starts_with(start))
                || self.tolerations.iter().any(|toleration| toleration.covers(taint))
        };
        self.node_selector.matches(&node.labels) && self.affinity.allows(node) && node.taints.iter().all(is_harmless)
    }

    /// It could move there now.
    pub fn can_go_to(&self, node: &Node) -> bool {
        node.is_ready() && !node.unschedulable && self.allows(node)
    }
}

/// Those that fit on no other node, if the largest go first.
fn stranded<'a>(mut leaving: Vec<&'a PodSpec>, mut others: Vec<(&Node, Resources)>) -> Vec<&'a PodSpec> {
    leaving.sort_by_key(|spec| std::cmp::Reverse(spec.requests));
    leaving.retain(|spec| {
        let mut places = others.iter_mut();
        let place = places.find(|(node, free)| spec.placement.can_go_to(node) && spec.requests.fits_into(*free));
        place.map(|(_, free)| *free = free.combine(spec.requests, i64::saturating_sub)).is_none()
    });
    leaving
}

/// For the node whose pods ask for the most CPU, the one for memory, and the one that has the most pods.
pub fn room(nodes: &[Node], pods: &[PodSpec]) -> Vec<Finding> {
    let mut used = BTreeMap::<&str, Resources>::new();
    let mut moving = BTreeMap::<&str, Resources>::new();
    for spec in pods.iter().filter(|spec| spec.pod.is_alive() && !spec.pod.node.is_empty()) {
        for sums in [Some(&mut used), spec.would_move().then_some(&mut moving)].into_iter().flatten() {
            let sum = sums.entry(&spec.pod.node).or_default();
            *sum = sum.combine(spec.requests, i64::saturating_add);
        }
    }
    let sizes: [fn(&Resources) -> i64; 3] = [|it| it.millicores, |it| it.memory_bytes, |it| it.pods];
    let largest = sizes.into_iter().filter_map(|size| moving.iter().max_by_key(|(_, sum)| size(sum)));
    let finding = |(name, _): (&&str, _)| {
        let free = |node: &Node| {
            node.allocatable.combine(used.get(node.name.as_str()).copied().unwrap_or_default(), i64::saturating_sub)
        };
        let others = nodes.iter().filter(|node| node.name != *name).map(|node| (node, free(node))).collect();
        let leaving = pods.iter().filter(|spec| spec.pod.node == *name && spec.would_move()).collect();
        let names = list_briefly(stranded(leaving, others).iter().map(|spec| spec.pod.path()));
        let detail = format!("has pods for which the other nodes have no room: {names}");
        let remedy = "add a node, unless its pool starts a new one first or the pods may wait for this one";
        (!names.is_empty()).then(|| Check::ROOM.finds("Node", name, detail, remedy))
    };
    largest.filter_map(finding).collect()
}
