//! What a drain would do to each workload: budgets that hold it for ever, interruptions, and data that stays behind.

use std::collections::BTreeMap;

use super::PodSpec;
use super::placement::Affinity;
use crate::finding::{Check, Finding};
use crate::list_briefly;
use crate::node::Node;
use crate::time::Alarm;
use crate::workload::Budget;

/// A PersistentVolume of a pod.
#[derive(Debug, Clone, PartialEq)]
pub struct Volume {
    pub name: String,
    /// Its data is on its node's own disk.
    pub is_local: bool,
    pub affinity: Affinity,
}

pub fn budgets(pods: &[PodSpec], budgets: &[Budget]) -> Vec<Finding> {
    let mut by_namespace = BTreeMap::<&str, Vec<&Budget>>::new();
    budgets.iter().for_each(|budget| by_namespace.entry(&budget.namespace).or_default().push(budget));
    let mut findings = Vec::new();
    for spec in pods.iter().filter(|spec| spec.would_move()) {
        let nearby = by_namespace.get(spec.pod.namespace.as_str()).into_iter().flatten();
        let covering: Vec<&&Budget> = nearby.filter(|budget| budget.covers(&spec.pod)).collect();
        if covering.len() > 1 {
            let names = list_briefly(covering.iter().map(|budget| budget.path()));
            let detail = format!("has pods under several budgets, and Kubernetes evicts no such pod: {names}");
            findings.push(spec.finding(Check::BUDGET, detail, "delete all but one, or narrow their selectors"));
        }
        for budget in covering.iter().filter(|budget| budget.never_allows()) {
            let (detail, remedy) = if budget.lacks_scale {
                ("cannot count its pods, so it allows no eviction".to_owned(), "give minAvailable as a number")
            } else {
                let detail = format!("needs {} of {} pods, so it allows no eviction", budget.required, budget.expected);
                (detail, "set maxUnavailable to 1 or more, or add a replica")
            };
            findings.push(Check::BUDGET.finds("PodDisruptionBudget", budget.path(), detail, remedy));
        }
    }
    findings
}

/// The pods that would move, by their workload.
pub fn by_workload(pods: &[PodSpec]) -> Vec<Vec<&PodSpec>> {
    let mut groups = BTreeMap::<_, Vec<&PodSpec>>::new();
    pods.iter().filter(|spec| spec.would_move()).for_each(|spec| groups.entry(spec.subject()).or_default().push(spec));
    groups.into_values().collect()
}

/// `surges` says that a Deployment's new pod is started before the old one goes.
pub fn interruptions(nodes: &[Node], pods: &[PodSpec], surges: bool) -> Vec<Finding> {
    let interruption = |group: Vec<&PodSpec>| {
        let spec = group[0];
        let (kind, _) = spec.subject();
        let is_surged = kind == "Deployment" && (surges || spec.pod.wants_surge) && spec.pod.claims.is_empty();
        let can_move = nodes.iter().any(|node| node.name != spec.pod.node && spec.placement.can_go_to(node));
        let (detail, remedy) = match kind {
            "Pod" => ("has no controller, so nothing would start it again", "run it from a Deployment"),
            "Job" => ("is running, and would start over after drain_job_grace", "let it finish first"),
            _ if !can_move => ("has no other node to run on, so it is down while its own is", "give it a second node"),
            _ if group.len() > 1 || is_surged => return None,
            _ => {
                ("has one running pod, so a drain interrupts it", "add a replica, or for a Deployment set drain_surge")
            }
        };
        Some(spec.finding(Check::INTERRUPTION, detail, remedy))
    };
    by_workload(pods).into_iter().filter_map(interruption).collect()
}

/// For a pod that would move.
pub fn local_data(spec: &PodSpec, volumes: &[Volume], nodes: &[Node]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut find = |detail: String, remedy: &str| findings.push(spec.finding(Check::LOCAL_DATA, detail, remedy));
    if spec.pod.has_local_data {
        find("has an emptyDir, whose data an eviction loses".to_owned(), "keep what matters in a PersistentVolume");
    }
    if spec.writes_to_host {
        find("can write to a hostPath, which stays on its node".to_owned(), "keep what matters in a PersistentVolume");
    }
    for Volume { name, is_local, affinity } in volumes {
        let can_follow =
            |node: &Node| node.name != spec.pod.node && affinity.allows(node) && spec.placement.can_go_to(node);
        if *is_local {
            let detail = format!("has the volume {name} on the disk of node {}", spec.pod.node);
            find(detail, "expect it to wait for that node, and move the data before the machine is replaced");
        } else if !affinity.0.is_empty() && !nodes.iter().any(can_follow) {
            find(format!("has the volume {name}, in a zone with no other node"), "add a node in that zone");
        }
    }
    findings
}

/// It only warns, since such a pod is often one that ends by itself.
pub fn protected(pods: &[PodSpec], now: jiff::Timestamp) -> Vec<Finding> {
    let detail = "has the annotation karpenter.sh/do-not-disrupt, which holds a roll up";
    let remedy = "let it finish, or remove the annotation";
    let held = pods.iter().filter(|spec| spec.would_move() && spec.pod.is_protected(&mut Alarm::at(now)));
    held.map(|spec| spec.finding(Check::DO_NOT_DISRUPT, detail, remedy)).collect()
}
