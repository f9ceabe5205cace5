//! Whatever runs the machines of a cluster of the provider `external`.

use async_trait::async_trait;
use clm_core::cluster::Cluster;
use clm_core::roll::machines::{MachineList, PluginCall};
use clm_render::BootSpec;

use super::Result;

#[async_trait]
pub trait Plugin: Send + Sync {
    /// Of all the cluster's pools, listed in the registry or not.
    async fn list(&self, cluster: &Cluster) -> Result<MachineList>;
    /// A deletion needs no `boot`.
    async fn act(&self, cluster: &Cluster, act: &PluginCall, boot: Option<&BootSpec>) -> Result<()>;
}
