//! What only AWS can tell before an upgrade.

use std::collections::BTreeSet;

use super::PodSpec;
use crate::eks::Insight;
use crate::eks::addons::Offer;
use crate::eks::node_groups::{Image, NodeGroup, TEMPLATE_ITEM};
use crate::finding::{Check, Finding};
use crate::kube_version::KubeVersion;
use crate::node::Node;
use crate::settings::Amount;

/// EKS adds two nodes in each zone of a managed node group.
const LEAST_SURGE: u32 = 2;

/// A subnet that has nodes of the cluster.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SubnetUse {
    pub id: String,
    pub free_addresses: u32,
    pub instances: BTreeSet<String>,
}

/// With `pods_take_addresses`, a new node needs one for each pod too, as it does with the VPC's network plugin.
pub fn addresses(
    subnet: &SubnetUse,
    nodes: &[Node],
    pods: &[PodSpec],
    max_surge: Amount,
    pods_take_addresses: bool,
) -> Option<Finding> {
    let pods_on = |node: &Node| {
        let own = pods.iter().filter(|PodSpec { pod, .. }| pod.node == node.name && pod.is_alive());
        own.filter(|spec| pods_take_addresses && !spec.pod.host_network).count() as u32
    };
    let members = nodes.iter().filter(|node| subnet.instances.contains(node.machine_id()));
    let per_node = 1 + members.map(pods_on).max()?;
    let surge = max_surge.rounded_up(subnet.instances.len() as u32).max(LEAST_SURGE);
    let needed = surge.saturating_mul(per_node);
    let free = subnet.free_addresses;
    let detail = format!("has {free} free addresses, and {surge} more nodes with their pods need about {needed}");
    (free < needed)
        .then(|| Check::ADDRESSES.finds("Subnet", &subnet.id, detail, "free some addresses, or add a subnet"))
}

pub fn insights(insights: &[Insight], target: KubeVersion) -> Vec<Finding> {
    let finding = |insight: &Insight| {
        let remedy = "read EKS's advice with `aws eks list-insights` and `aws eks describe-insight`";
        // A waiver is one word.
        let name = Vec::from_iter(insight.name.split([' ', ','])).join("-");
        Check::EKS_INSIGHT.finds("Insight", name, format!("has not passed: {}", insight.reason), remedy)
    };
    insights.iter().filter(|it| it.target.is_none_or(|version| version.minor <= target.minor)).map(finding).collect()
}

/// For a version that a stack asks for. `offers` are those for `target`.
pub fn unfit_addon(name: &str, version: &str, offers: &[Offer], target: KubeVersion) -> Option<Finding> {
    let detail = format!("is to have the version {version}, which EKS does not offer for Kubernetes {target}");
    let remedy = match offers.iter().find(|offer| offer.is_default).or(offers.first()) {
        Some(offer) => format!("have the cluster's stack ask for one that it does, such as {}", offer.version),
        None => "take the add-on out of the cluster's stack".to_owned(),
    };
    offers
        .iter()
        .all(|offer| offer.version != version)
        .then(|| Check::EKS_ADDON.finds("EKS add-on", name, detail, remedy))
}

/// EKS moves a control plane on only once all its managed node groups are at its present version. `clm` brings those
/// there first that are pools, and whose image is EKS's.
pub fn lagging_node_group(group: &NodeGroup, server: KubeVersion, is_pool: bool) -> Option<Finding> {
    let remedy = match group.image {
        _ if group.version.minor >= server.minor => return None,
        Image::Custom => format!("first give it an image of {server}, with the pool item {TEMPLATE_ITEM}"),
        _ if is_pool => return None,
        _ => format!("update it to {server}, or list it as a pool"),
    };
    let detail = format!("is at {}, and EKS upgrades the control plane only once it is at {server}", group.version);
    Some(Check::EKS_NODE_GROUP.finds("Node group", &group.name, detail, remedy))
}
