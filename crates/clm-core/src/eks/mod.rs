//! What EKS says of a cluster, and what `clm` asks it to change. `docs/eks.md` has the rules.

pub mod addons;
pub mod node_groups;

use std::fmt;

use crate::Strings;
use crate::kube_version::KubeVersion;

/// An Auto Scaling group belongs to the pool that this tag names.
pub const POOL_TAG: &str = "clm/pool";
/// EKS puts this tag on the Auto Scaling group of a managed node group.
pub const NODE_GROUP_TAG: &str = "eks:nodegroup-name";
/// And this label on its Nodes.
pub const NODE_GROUP_LABEL: &str = "eks.amazonaws.com/nodegroup";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum EksState {
    #[default]
    Active,
    /// It is being created or updated.
    Busy,
    UpdateFailed,
    /// It is degraded, has failed, or is being deleted.
    Unwell,
}

/// Of a cluster, an add-on or a node group.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EksHealth {
    pub state: EksState,
    /// EKS's word for it, with any issues that it lists.
    pub description: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct EksCluster {
    pub version: KubeVersion,
    pub health: EksHealth,
    pub tags: Strings,
}

/// One of EKS's own checks before an upgrade, that has not passed.
#[derive(Debug, Clone, PartialEq)]
pub struct Insight {
    pub name: String,
    pub target: Option<KubeVersion>,
    pub reason: String,
}

/// What one request asks of EKS.
#[derive(Debug, Clone, PartialEq)]
pub enum EksChange {
    ControlPlane { from: KubeVersion, to: KubeVersion },
    Addon { addon: addons::EksAddon, to: String },
    NodeGroup { name: String, to: node_groups::Configuration },
}

impl EksChange {
    pub fn subject(&self) -> String {
        match self {
            Self::ControlPlane { .. } => "the control plane".to_owned(),
            Self::Addon { addon, .. } => format!("the EKS add-on {}", addon.name),
            Self::NodeGroup { name, .. } => format!("the node group {name}"),
        }
    }
}

impl fmt::Display for EksChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.subject())?;
        match self {
            Self::ControlPlane { from, to } => write!(f, " from {from} to {to}"),
            Self::Addon { addon, to } => write!(f, " from {} to {to}", addon.version),
            Self::NodeGroup { to, .. } => write!(f, " to {to}"),
        }
    }
}

/// How far EKS has come with a [`EksChange`].
#[derive(Debug, Clone, PartialEq)]
pub enum EksProgress {
    Running,
    Succeeded,
    /// With EKS's reasons.
    Failed(String),
}

/// A config item without the space around it. An empty one counts as not set.
fn item<'a>(items: &'a Strings, key: &str) -> Option<&'a str> {
    items.get(key).map(|text| text.trim()).filter(|text| !text.is_empty())
}
