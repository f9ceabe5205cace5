//! What only the check before an upgrade reads of a cluster.

use async_trait::async_trait;
use clm_core::upgrade_check::PodSpec;
use clm_core::upgrade_check::restart::Admission;
use clm_core::upgrade_check::versions::DeprecatedCall;
use clm_core::upgrade_check::workloads::Volume;
use clm_core::workload::Pod;

use super::Result;

#[async_trait]
pub trait Inspection: Send + Sync {
    /// Of all namespaces.
    async fn pod_specs(&self) -> Result<Vec<PodSpec>>;
    /// Without the ephemeral ones.
    async fn volumes_of(&self, pod: &Pod) -> Result<Vec<Volume>>;
    async fn admission(&self) -> Result<Admission>;
    /// As far as the one API server that answers has seen them.
    async fn deprecated_calls(&self) -> Result<Vec<DeprecatedCall>>;
}
