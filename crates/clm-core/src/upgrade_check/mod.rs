//! Finds what would stop or harm an upgrade of a cluster. `docs/check.md` lists the findings.

pub mod aws;
pub mod placement;
pub mod restart;
pub mod versions;
pub mod workloads;

use crate::finding::{Check, Finding};
use crate::list_entries;
use crate::node::Resources;
use crate::workload::{Pod, PodPhase};
use placement::Placement;

/// The config item that lists the findings which a cluster's owner accepts.
pub const WAIVERS_ITEM: &str = "check_waivers";

/// A warning for each entry that names no check.
pub fn unknown_waivers(waivers: &str) -> impl Iterator<Item = String> {
    let known = Check::ALL.map(|check| check.name);
    let names =
        list_entries(waivers).filter_map(|entry| entry.split(':').next()).filter(move |name| !known.contains(name));
    names.map(move |name| {
        format!("{WAIVERS_ITEM} has {name:?}, which is no check{}", crate::yaml::suggestion(name, known))
    })
}

/// Marks those that the item names, and puts the most serious first. An entry is `CHECK` or `CHECK:OBJECT`.
pub fn settle(mut findings: Vec<Finding>, waivers: &str) -> Vec<Finding> {
    let waivers: Vec<&str> = list_entries(waivers).collect();
    for finding in &mut findings {
        let is_named = waivers.contains(&finding.check) || waivers.contains(&finding.waiver().as_str());
        finding.waived = is_named && finding.can_be_waived;
    }
    findings.sort_by(|a, b| (a.waived, b.level, a).cmp(&(b.waived, a.level, b)));
    findings.dedup();
    findings
}

/// An object that a pod cannot start without.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    /// ConfigMap, Secret or PersistentVolumeClaim.
    pub kind: &'static str,
    pub name: String,
    pub key: Option<String>,
}

/// A pod, with the parts of its spec that only the check needs.
#[derive(Debug, Clone, Default)]
pub struct PodSpec {
    pub pod: Pod,
    pub requests: Resources,
    pub placement: Placement,
    pub needs: Vec<Need>,
    /// It mounts a directory of its node, and may write there.
    pub writes_to_host: bool,
    pub cannot_pull: bool,
}

impl PodSpec {
    /// A drain would evict it.
    pub fn would_move(&self) -> bool {
        !self.pod.stays() && self.pod.phase == PodPhase::Running && self.pod.is_alive()
    }

    /// The kind and the `namespace/name` of its workload, or else of itself.
    pub fn subject(&self) -> (&str, String) {
        match self.pod.workload() {
            Some(workload) => (workload.kind, format!("{}/{}", workload.namespace, workload.name)),
            None => ("Pod", self.pod.path()),
        }
    }

    /// A finding about its workload.
    pub fn finding(&self, check: Check, detail: impl ToString, remedy: impl ToString) -> Finding {
        let (kind, object) = self.subject();
        check.finds(kind, object, detail, remedy)
    }
}
