//! The Karpenter pools of the Go CLM's channels. They keep its rule for which machines are old.

use std::collections::BTreeSet;

use clm_core::cluster::Cluster;
use clm_core::manifest::Manifest;
use clm_render::PoolSpec;
use serde_json::Value;

use crate::ports::{self, Cloud, Machine};

/// Those channels have their classes put this tag on each instance. Karpenter itself does not.
pub const POOL_TAG: &str = "node.kubernetes.io/node-pool";
/// The item for a pool whose image Karpenter picks.
const FAMILY_ITEM: &str = "karpenter_ami_family_alias";

fn image_terms(class: &Value) -> impl Iterator<Item = &Value> {
    class["spec"]["amiSelectorTerms"].as_array().into_iter().flatten()
}

fn names_family(cluster: &Cluster, spec: &PoolSpec) -> bool {
    let family = spec.pool.item(FAMILY_ITEM).or(cluster.item(FAMILY_ITEM)).unwrap_or_default();
    family.starts_with("bottlerocket") || family.starts_with("al2023")
}

/// Whether the pool comes from such a channel.
pub fn has_made(cluster: &Cluster, spec: &PoolSpec) -> bool {
    let has_tag = |it: &&Manifest| it.kind() == "EC2NodeClass" && it.object()["spec"]["tags"][POOL_TAG].is_string();
    let has_alias = |class: &Manifest| image_terms(class.object()).any(|term| term["alias"].is_string());
    spec.objects().iter().filter(has_tag).any(|class| names_family(cluster, spec) || !has_alias(class))
}

/// Whether the pool's machines are compared with their EC2NodeClass, and their NodeClaims do not count.
pub fn judges_by_class(cluster: &Cluster, spec: &PoolSpec) -> bool {
    has_made(cluster, spec) && !names_family(cluster, spec)
}

/// The ids of the machines whose tags, image or user data are not those of the class.
pub async fn unlike_class(cloud: &dyn Cloud, class: &Value, machines: &[Machine]) -> ports::Result<BTreeSet<String>> {
    let spec = &class["spec"];
    let tags = spec["tags"].as_object().cloned().unwrap_or_default();
    let images: Vec<&str> =
        image_terms(class).map(|term| term["id"].as_str()).collect::<Option<_>>().unwrap_or_default();
    // With any other family, Karpenter wraps the user data in its own.
    let is_custom = spec["amiFamily"].as_str().is_none_or(|family| family == "Custom");
    let user_data = if is_custom { spec["userData"].as_str() } else { None };
    let mut old = BTreeSet::new();
    for machine in machines {
        let has_tags = tags.iter().all(|(key, value)| machine.tags.get(key).map(String::as_str) == value.as_str());
        let mut is_alike = has_tags && (images.is_empty() || images.contains(&machine.image.as_str()));
        if is_alike && let Some(wanted) = user_data {
            is_alike = cloud.user_data(&machine.id).await? == wanted.as_bytes();
        }
        if !is_alike {
            old.insert(machine.id.clone());
        }
    }
    Ok(old)
}
