//! What `clm` needs to know of a Kubernetes Node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Strings;

const CONTROL_PLANE_LABELS: [&str; 3] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master", "node-role.kubernetes.io/etcd"];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    #[default]
    NotReady,
    /// The kubelet has stopped reporting.
    Unreachable,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resources {
    pub millicores: i64,
    pub memory_bytes: i64,
    pub pods: i64,
}

impl Resources {
    pub fn combine(self, other: Self, how: fn(i64, i64) -> i64) -> Self {
        Self {
            millicores: how(self.millicores, other.millicores),
            memory_bytes: how(self.memory_bytes, other.memory_bytes),
            pods: how(self.pods, other.pods),
        }
    }

    /// A node that is overbooked in one resource still takes pods that ask for none of it.
    pub fn fits_into(self, free: Self) -> bool {
        let fits = |wanted: i64, free: i64| wanted == 0 || wanted <= free;
        fits(self.millicores, free.millicores) && fits(self.memory_bytes, free.memory_bytes) && self.pods <= free.pods
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    /// The only link to a machine. Names are reused with IP addresses.
    pub provider_id: String,
    pub created: jiff::Timestamp,
    /// It has not been Ready since it registered.
    pub booting: bool,
    pub readiness: Readiness,
    pub unschedulable: bool,
    pub has_volumes: bool,
    /// It changes when the machine reboots.
    pub boot_id: String,
    /// Of its hardware, as its firmware tells it.
    pub system_uuid: String,
    pub kubelet_version: String,
    pub allocatable: Resources,
    pub labels: Strings,
    pub annotations: Strings,
    pub taints: Vec<Taint>,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    pub fn is_control_plane(&self) -> bool {
        CONTROL_PLANE_LABELS.iter().any(|label| self.labels.contains_key(*label))
    }

    pub fn zone(&self) -> &str {
        self.labels.get("topology.kubernetes.io/zone").map_or("", String::as_str)
    }

    /// The last part of the provider id: `i-0abc` of `aws:///eu-west-1a/i-0abc`. Without one, its name.
    pub fn machine_id(&self) -> &str {
        if self.provider_id.is_empty() {
            return &self.name;
        }
        self.provider_id.rsplit('/').next().unwrap_or_default()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

/// One write to a Node. It fails with a conflict if the Node has changed since `resource_version`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodePatch {
    pub name: String,
    pub resource_version: String,
    /// `None` removes the key.
    pub labels: BTreeMap<String, Option<String>>,
    pub annotations: BTreeMap<String, Option<String>>,
    pub taints: Option<Vec<Taint>>,
    pub unschedulable: Option<bool>,
}

impl NodePatch {
    /// `None` if the two do not differ.
    pub fn between(before: &Node, after: &Node) -> Option<Self> {
        let changed = |before: &Strings, after: &Strings| {
            let differing = before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key));
            differing.map(|key| (key.clone(), after.get(key).cloned())).collect()
        };
        (before != after).then(|| Self {
            name: before.name.clone(),
            resource_version: before.resource_version.clone(),
            labels: changed(&before.labels, &after.labels),
            annotations: changed(&before.annotations, &after.annotations),
            taints: (before.taints != after.taints).then(|| after.taints.clone()),
            unschedulable: (before.unschedulable != after.unschedulable).then_some(after.unschedulable),
        })
    }
}
