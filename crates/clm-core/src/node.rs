//! What `clm` needs to know of a Kubernetes Node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Strings;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    #[default]
    NotReady,
    /// The kubelet has stopped reporting.
    Unreachable,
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
    pub labels: Strings,
    pub annotations: Strings,
    pub taints: Vec<Taint>,
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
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
