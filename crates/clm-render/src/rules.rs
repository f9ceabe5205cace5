//! What a channel declares about itself, in `cluster/channel.yaml`. Unlike the rest, that file is no template.

use clm_core::cluster::Cluster;
use clm_core::nullable::{or_default, strings};
use clm_core::{Strings, yaml};
use serde::Deserialize;

use crate::channel::{Channel, Tree};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// No cluster skips the commit that changes this, or goes back across it.
    #[serde(deserialize_with = "or_default")]
    pub milestone: String,
    /// Each with what to do instead.
    #[serde(deserialize_with = "strings")]
    pub deprecated_items: Strings,
    #[serde(deserialize_with = "strings")]
    pub removed_items: Strings,
    /// What leaves the channel is deleted from the clusters.
    pub prune: Option<bool>,
    pub drift: Option<DriftPolicy>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DriftPolicy {
    Report,
    Repair,
}

impl Rules {
    pub const PATH: &str = "cluster/channel.yaml";

    pub fn read(tree: &Tree) -> Result<Self, yaml::Error> {
        let bytes = tree.read(Self::PATH).map_err(|fault| yaml::Error::at(1, fault))?;
        yaml::single(&yaml::decode(bytes.unwrap_or_default())?)
    }

    /// A setting, from the last source that has it.
    pub fn setting<T>(channel: &Channel, pick: impl Fn(Self) -> Option<T>) -> Option<T> {
        channel.0.iter().rev().find_map(|(_, tree)| pick(Self::read(tree).ok()?))
    }

    /// Only the milestone, which must not depend on whether the rest of the file is in order.
    pub fn milestone(bytes: &[u8]) -> String {
        let documents = yaml::decode(bytes).and_then(|text| yaml::documents(&text)).unwrap_or_default();
        let named = documents.first().and_then(|root| root.get("milestone")).filter(|node| !node.to_json().is_null());
        named.and_then(yaml::Node::text).unwrap_or_default().to_owned()
    }

    /// Describes each of `items` that the registry sets for this cluster or for one of its pools.
    pub fn uses(cluster: &Cluster, items: &Strings, state: &str) -> Vec<String> {
        let is_set =
            |key: &str| cluster.item(key).is_some() || cluster.node_pools.iter().any(|pool| pool.item(key).is_some());
        let used = items.iter().filter(|(key, _)| is_set(key));
        used.map(|(key, advice)| format!("the registry sets the config item {key}, which is {state}: {advice}"))
            .collect()
    }
}
