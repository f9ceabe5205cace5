//! The Pods that upgrade hosts in place.

use async_trait::async_trait;
use clm_core::roll::hosts::UpgradePod;
use jiff::Timestamp;
use serde_json::Value;

use super::Result;

#[async_trait]
pub trait Hosts: Send + Sync {
    async fn upgrade_pods(&self) -> Result<Vec<UpgradePod>>;
    /// It fails with a conflict if the name is taken.
    async fn create_pod(&self, pod: &Value) -> Result<()>;
    /// Has the API server try that, and changes nothing.
    async fn try_pod(&self, pod: &Value) -> Result<()>;
    /// The last lines of the log of its container.
    async fn end_of_log(&self, pod: &UpgradePod) -> Result<String>;
    /// When the node's kubelet last renewed its Lease. `None` if it has none.
    async fn heartbeat(&self, node: &str) -> Result<Option<Timestamp>>;
}
