//! What a cluster's controllers have made outside its stacks, and the proof that it is that cluster's.

mod dns;
mod go_clm;

use std::fmt;

pub use dns::{Claimed, DnsRecord};

use crate::Strings;
use crate::cluster::Cluster;

const CLUSTER_TAG: &str = "kubernetes.io/cluster/";
/// The AWS Load Balancer Controller's and the VPC CNI's. Their value is the cluster's name.
pub const NAME_TAGS: [&str; 2] = ["elbv2.k8s.aws/cluster", "cluster.k8s.amazonaws.com/name"];
/// AWS sets these on what it deletes by itself, together with a stack or a group.
const KEEPER_TAGS: [&str; 2] = ["aws:cloudformation:stack-id", "aws:autoscaling:groupName"];
const EKS_TAG: &str = "aws:eks:cluster-name";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RemnantKind {
    ClassicBalancer,
    Balancer,
    TargetGroup,
    SecurityGroup,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tagged {
    pub id: String,
    pub tags: Strings,
}

/// A security group's rule that names another group.
#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    pub id: String,
    pub group: String,
    pub refers_to: String,
    pub is_egress: bool,
}

/// One thing to delete.
#[derive(Debug, Clone, PartialEq)]
pub enum Remnant {
    Resource(RemnantKind, String),
    Rule(Rule),
    Records(Claimed),
}

impl fmt::Display for Remnant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resource(RemnantKind::ClassicBalancer | RemnantKind::Balancer, id) => write!(f, "load balancer {id}"),
            Self::Resource(RemnantKind::TargetGroup, id) => write!(f, "target group {id}"),
            Self::Resource(RemnantKind::SecurityGroup, id) => write!(f, "security group {id}"),
            Self::Rule(Rule { id, group, refers_to, .. }) => write!(f, "rule {id} of {group} that names {refers_to}"),
            Self::Records(claimed) => claimed.fmt(f),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// It is another cluster's, or nobody can tell.
    Foreign,
    /// It is the cluster's, and goes with a stack, a group or the control plane.
    Kept,
    /// It is the cluster's, and stays unless someone deletes it.
    Loose,
}

/// The names under which a cluster owns things. Each is compared whole.
#[derive(Debug, Clone, PartialEq)]
pub struct OwnerNames {
    name: String,
    id: String,
    dns_owner: String,
    dns_prefix: String,
    /// EKS deletes its own security group, or leaves it behind if something refers to it at that moment.
    pub has_control_plane: bool,
}

impl OwnerNames {
    pub fn of(cluster: &Cluster) -> Self {
        let (owner, prefix) = go_clm::dns_ownership(cluster).unwrap_or((cluster.id.to_string(), ""));
        Self {
            name: cluster.name().to_owned(),
            id: cluster.id.to_string(),
            dns_owner: cluster.item("dns_owner_id").filter(|id| !id.is_empty()).map_or(owner, str::to_owned),
            dns_prefix: cluster.item("dns_txt_prefix").unwrap_or(prefix).to_lowercase(),
            has_control_plane: true,
        }
    }

    /// What makes the things of two clusters of one account impossible to tell apart.
    pub fn clash(cluster: &Cluster, other: &Cluster) -> Option<String> {
        let ours = Self::of(cluster);
        let theirs = Self::of(other);
        let shared = [&ours.name, &ours.id].into_iter().find(|name| [&theirs.name, &theirs.id].contains(name));
        if let Some(name) = shared
            && cluster.region == other.region
        {
            return Some(format!("the name {name:?}"));
        }
        (ours.dns_owner == theirs.dns_owner).then(|| format!("the DNS owner id {:?}", ours.dns_owner))
    }

    pub fn claim(&self, tags: &Strings) -> Claim {
        let owners = tags.iter().filter_map(|(key, value)| match key.strip_prefix(CLUSTER_TAG) {
            Some(name) => (value == "owned").then_some(name),
            None => NAME_TAGS.contains(&key.as_str()).then_some(value.as_str()),
        });
        let (ours, theirs): (Vec<&str>, Vec<&str>) = owners.partition(|name| *name == self.name || *name == self.id);
        let is_kept = KEEPER_TAGS.iter().any(|key| tags.contains_key(*key))
            || self.has_control_plane && tags.contains_key(EKS_TAG);
        match () {
            () if ours.is_empty() || !theirs.is_empty() => Claim::Foreign,
            () if is_kept => Claim::Kept,
            () => Claim::Loose,
        }
    }

    /// The rules that would keep one of the cluster's groups from being deleted, and that no stack of its removes.
    pub fn rules(&self, groups: &[Tagged], rules: Vec<Rule>) -> Vec<Rule> {
        let claim = |id: &str| {
            groups.iter().find(|group| group.id == id).map_or(Claim::Foreign, |group| self.claim(&group.tags))
        };
        let is_in_the_way = |rule: &Rule| match claim(&rule.refers_to) {
            Claim::Foreign => false,
            Claim::Kept => claim(&rule.group) != Claim::Kept,
            Claim::Loose => rule.group != rule.refers_to,
        };
        rules.into_iter().filter(is_in_the_way).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_name_with_no_rival_is_proof() {
        let owner = OwnerNames::of(&Cluster { id: "shop".into(), ..Cluster::default() });
        let ours = ("kubernetes.io/cluster/shop", "owned");
        for (tags, claim) in [
            (vec![ours], Claim::Loose),
            (vec![(NAME_TAGS[0], "shop")], Claim::Loose),
            (vec![ours, ("kubernetes.io/cluster/shop-2", "shared")], Claim::Loose),
            (vec![ours, (KEEPER_TAGS[0], "stack")], Claim::Kept),
            (vec![ours, (EKS_TAG, "shop")], Claim::Kept),
            (vec![], Claim::Foreign),
            (vec![("kubernetes.io/cluster/shop", "shared")], Claim::Foreign),
            (vec![("kubernetes.io/cluster/shop-2", "owned")], Claim::Foreign),
            (vec![ours, ("kubernetes.io/cluster/shop-2", "owned")], Claim::Foreign),
            (vec![ours, (NAME_TAGS[0], "shop-2")], Claim::Foreign),
        ] {
            let tags = tags.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            assert_eq!(owner.claim(&tags), claim, "{tags:?}");
        }
    }
}
