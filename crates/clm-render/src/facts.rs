//! What templates learn from the cloud.

use std::collections::BTreeMap;
use std::fmt;

use clm_core::Strings;
use clm_core::secret::Redactor;
use serde::{Deserialize, Serialize};

/// A question that a template has asked.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lookup {
    Image { owner: String, name: String },
    InstanceType(String),
}

impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Image { owner, name } => write!(f, "the image {name:?} of owner {owner:?}"),
            Self::InstanceType(name) => write!(f, "the instance type {name:?}"),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InstanceType {
    pub vcpu: i64,
    /// In bytes, as is the size of a storage device.
    pub memory: i64,
    pub storage_devices: i64,
    pub storage_device_size: i64,
    pub architecture: String,
    pub gpus: i64,
}

/// An entry of `.Values`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Fact {
    Text(String),
    List(Vec<String>),
    Map(Strings),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterFacts {
    pub values: BTreeMap<String, Fact>,
    /// Added to the cluster's items, and not to its pools'.
    pub discovered_config_items: Strings,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_kms_key_arn: Option<String>,
    pub cluster_stack_outputs: Strings,
}

/// The format of `--facts`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FactsFile {
    pub clusters: BTreeMap<String, ClusterFacts>,
    /// By owner, then by name.
    pub images: BTreeMap<String, Strings>,
    pub instance_types: BTreeMap<String, InstanceType>,
}

/// All that is known for one cluster.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub cluster: ClusterFacts,
    pub images: BTreeMap<String, Strings>,
    pub instance_types: BTreeMap<String, InstanceType>,
    /// Questions that have no answer, with the reason.
    pub unanswerable: BTreeMap<Lookup, String>,
    /// Why a key of `.Values` or a discovered item is absent. It is an error only for a template that uses the key.
    pub missing: Strings,
    /// What has been decrypted so far.
    pub secrets: Redactor,
}

impl FactsFile {
    pub fn for_cluster(&self, id: &str) -> Facts {
        let cluster = self.clusters.get(id).cloned().unwrap_or_default();
        Facts { cluster, images: self.images.clone(), instance_types: self.instance_types.clone(), ..Facts::default() }
    }

    pub fn add(&mut self, id: &str, facts: Facts) {
        self.clusters.insert(id.to_owned(), facts.cluster);
        self.instance_types.extend(facts.instance_types);
        for (owner, images) in facts.images {
            self.images.entry(owner).or_default().extend(images);
        }
    }
}
