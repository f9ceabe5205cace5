//! The clusters of EKS in an account and region, with their add-ons and managed node groups.

use async_trait::async_trait;
use clm_core::eks::addons::{EksAddon, Offer};
use clm_core::eks::node_groups::NodeGroup;
use clm_core::eks::{EksChange, EksCluster, EksProgress, Insight};
use clm_core::kube_version::KubeVersion;

use super::Result;

#[async_trait]
pub trait Eks: Send + Sync {
    async fn cluster_names(&self) -> Result<Vec<String>>;
    async fn eks_cluster(&self, name: &str) -> Result<Option<EksCluster>>;
    async fn eks_addons(&self, cluster: &str) -> Result<Vec<EksAddon>>;
    async fn addon_offers(&self, addon: &str, kubernetes: KubeVersion) -> Result<Vec<Offer>>;
    async fn node_group_names(&self, cluster: &str) -> Result<Vec<String>>;
    async fn node_group(&self, cluster: &str, name: &str) -> Result<Option<NodeGroup>>;
    /// Those about an upgrade that have not passed.
    async fn insights(&self, cluster: &str) -> Result<Vec<Insight>>;
    /// Gives the update's id. It never forces, and sending the same token twice makes one update.
    async fn start_update(&self, cluster: &str, change: &EksChange, token: &str) -> Result<String>;
    async fn update_progress(&self, cluster: &str, change: &EksChange, id: &str) -> Result<EksProgress>;
}
