//! A cluster as the registry describes it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Strings;
use crate::nullable::{or_default, strings};
use crate::status::Status;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ClusterId(String);

impl ClusterId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for ClusterId {
    fn from(id: &str) -> Self {
        Self(id.to_owned())
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Fields keep the registry's spelling, because the version hash is taken over it.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Cluster {
    #[serde(deserialize_with = "or_default")]
    pub id: ClusterId,
    #[serde(deserialize_with = "or_default")]
    pub alias: String,
    #[serde(deserialize_with = "or_default")]
    pub local_id: String,
    #[serde(deserialize_with = "or_default")]
    pub api_server_url: String,
    #[serde(deserialize_with = "or_default")]
    pub channel: String,
    #[serde(deserialize_with = "or_default")]
    pub environment: String,
    #[serde(deserialize_with = "or_default")]
    pub infrastructure_account: String,
    #[serde(deserialize_with = "or_default")]
    pub lifecycle_status: String,
    #[serde(deserialize_with = "or_default")]
    pub provider: String,
    #[serde(deserialize_with = "or_default")]
    pub region: String,
    #[serde(deserialize_with = "or_default")]
    pub owner: String,
    #[serde(deserialize_with = "or_default")]
    pub account_name: String,
    #[serde(deserialize_with = "or_default")]
    pub criticality_level: i32,
    #[serde(deserialize_with = "or_default")]
    pub created_at: String,
    #[serde(deserialize_with = "strings")]
    pub config_items: Strings,
    #[serde(deserialize_with = "or_default")]
    pub node_pools: Vec<NodePool>,
    #[serde(deserialize_with = "or_default")]
    pub status: Status,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodePool {
    #[serde(deserialize_with = "or_default")]
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    pub profile: String,
    #[serde(deserialize_with = "or_default")]
    pub discount_strategy: String,
    #[serde(deserialize_with = "or_default")]
    pub instance_types: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub min_size: i64,
    #[serde(deserialize_with = "or_default")]
    pub max_size: i64,
    #[serde(deserialize_with = "strings")]
    pub config_items: Strings,
}

/// Config items can hold secrets, so `Debug` shows only the name.
impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cluster({})", self.id)
    }
}

impl fmt::Debug for NodePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NodePool({})", self.name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lifecycle {
    Requested,
    Ready,
    DecommissionRequested,
    Decommissioned,
}

impl Lifecycle {
    pub const ALL: [Self; 4] = [Self::Requested, Self::Ready, Self::DecommissionRequested, Self::Decommissioned];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Requested => "requested",
            Self::Ready => "ready",
            Self::DecommissionRequested => "decommission-requested",
            Self::Decommissioned => "decommissioned",
        }
    }
}

/// What runs a cluster's machines.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    /// CloudFormation and Auto Scaling groups, with the cluster's own control-plane pools.
    Aws,
    /// The same, with EKS as the control plane.
    Eks,
    /// An EKS cluster that others have made. It has no stack of ours.
    ExistingEks,
    /// An existing cluster, whose hosts are upgraded in place.
    Kubernetes,
    /// Machines that a plugin program manages.
    External,
}

pub const BACKEND_ITEM: &str = "pool_backend";
pub const AUTO_SCALING: &str = "auto-scaling";
pub const HOSTS: &str = "hosts";
pub const KARPENTER: &str = "karpenter";
pub const PLUGIN: &str = "plugin";
/// With the provider `existing-eks`, a pool's profile is one of these two.
pub const MANAGED: &str = "managed";
pub const SELF_MANAGED: &str = "self-managed";

/// The values of `provider` in the registry.
pub const PROVIDERS: [(&str, Platform); 7] = [
    ("aws", Platform::Aws),
    ("eks", Platform::Eks),
    ("zalando-aws", Platform::Aws),
    ("zalando-eks", Platform::Eks),
    ("existing-eks", Platform::ExistingEks),
    ("kubernetes", Platform::Kubernetes),
    ("external", Platform::External),
];

impl Cluster {
    /// What the cluster's cloud resources are tagged with, and what orders the fleet.
    pub fn name(&self) -> &str {
        match self.platform() {
            Some(Platform::Eks) => &self.alias,
            Some(Platform::ExistingEks) if !self.alias.is_empty() => &self.alias,
            _ => self.id.as_str(),
        }
    }

    pub fn item(&self, key: &str) -> Option<&str> {
        self.config_items.get(key).map(String::as_str)
    }

    pub fn pool(&self, name: &str) -> Option<&NodePool> {
        self.node_pools.iter().find(|pool| pool.name == name)
    }

    pub fn lifecycle(&self) -> Option<Lifecycle> {
        Lifecycle::ALL.into_iter().find(|lifecycle| lifecycle.as_str() == self.lifecycle_status)
    }

    pub fn platform(&self) -> Option<Platform> {
        PROVIDERS.iter().find(|(name, _)| *name == self.provider).map(|(_, platform)| *platform)
    }

    /// `clm` makes and deletes it, with CloudFormation.
    pub fn has_stacks(&self) -> bool {
        matches!(self.platform(), Some(Platform::Aws | Platform::Eks))
    }

    pub fn is_on_eks(&self) -> bool {
        matches!(self.platform(), Some(Platform::Eks | Platform::ExistingEks))
    }

    pub fn is_on_aws(&self) -> bool {
        self.has_stacks() || self.is_on_eks()
    }

    /// The name of the backend that runs a pool's machines. The item `pool_backend` overrides the default.
    pub fn backend_of<'a>(&'a self, pool: &'a NodePool) -> &'a str {
        let chosen = pool.item(BACKEND_ITEM).or(self.item(BACKEND_ITEM)).map(str::trim);
        match chosen.filter(|name| !name.is_empty()) {
            Some(name) => name,
            None if self.platform() == Some(Platform::ExistingEks) => &pool.profile,
            None if self.platform() == Some(Platform::External) => PLUGIN,
            None if self.platform() == Some(Platform::Kubernetes) => HOSTS,
            None if pool.is_karpenter() => KARPENTER,
            None => AUTO_SCALING,
        }
    }

    pub fn needs_plugin(&self) -> bool {
        // With no pool left, the plugin may still have machines to remove.
        self.platform() == Some(Platform::External) && self.node_pools.is_empty()
            || self.node_pools.iter().any(|pool| self.backend_of(pool) == PLUGIN)
    }

    /// A plugin, or a backend like it, gets the channel's defaults, also when the cluster is decommissioned.
    pub fn needs_channel_to_leave(&self) -> bool {
        self.needs_plugin()
            || self
                .node_pools
                .iter()
                .any(|pool| ![AUTO_SCALING, HOSTS, KARPENTER, MANAGED, SELF_MANAGED].contains(&self.backend_of(pool)))
    }

    pub fn account_id(&self) -> &str {
        self.infrastructure_account.strip_prefix("aws:").unwrap_or(&self.infrastructure_account)
    }

    pub fn is_blocked(&self) -> bool {
        self.config_items.contains_key("cluster_update_block")
    }

    pub fn is_production(&self) -> bool {
        crate::environment::is_production(&self.environment)
    }

    /// The host of `api_server_url`, with any port.
    pub fn api_host(&self) -> &str {
        let address = self.api_server_url.split_once("://").map_or("", |(_, rest)| rest);
        address.split('/').next().unwrap_or_default()
    }

    pub fn hosted_zone(&self) -> Option<&str> {
        self.api_host().split_once('.').map(|(_, zone)| zone)
    }
}

impl NodePool {
    pub fn item(&self, key: &str) -> Option<&str> {
        self.config_items.get(key).map(String::as_str)
    }

    pub fn is_master(&self) -> bool {
        self.profile.contains("master")
    }

    pub fn is_karpenter(&self) -> bool {
        self.profile == "worker-karpenter"
    }

    pub fn is_spot(&self) -> bool {
        matches!(self.discount_strategy.as_str(), "spot" | "spot_max_price")
    }
}
