//! The programs that render add-ons and decrypt files. Each call gives the same result for the same input, but for
//! a chart that generates values or looks into its cluster.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use clm_core::secret::Secret;
use clm_render::addons::{Chart, Overlay};
use clm_render::sops::Encrypted;

use super::{ClusterApi, Result};

pub const HELM: &str = "helm";
pub const KUSTOMIZE: &str = "kustomize";
pub const SOPS: &str = "sops";

pub struct ChartInput<'a> {
    pub release: &'a str,
    pub namespace: &'a str,
    pub chart: &'a Chart,
    pub values: &'a serde_json::Value,
    pub is_upgrade: bool,
    pub kubernetes_version: &'a str,
    /// What the channel defines, as `group/version` and `group/version/Kind`. The cluster's own are added.
    pub api_versions: &'a BTreeSet<String>,
    /// `None` offline. `lookup` then finds nothing.
    pub cluster: Option<&'a dyn ClusterApi>,
    /// The chart's files may hold decrypted text, which must stay off the disk.
    pub has_secrets: bool,
}

/// What Helm prints for one input.
#[derive(Clone)]
pub struct ChartOutput {
    pub first: Arc<str>,
    /// Another rendering, if that differs.
    pub second: Option<Arc<str>>,
}

#[async_trait]
pub trait Tools: Send + Sync {
    /// It fails if the program of that name is missing.
    async fn version(&self, program: &str) -> Result<String>;
    async fn decrypt(&self, file: &Encrypted) -> Result<Secret>;
    async fn render_chart(&self, input: &ChartInput<'_>) -> Result<ChartOutput>;
    async fn build_overlay(&self, overlay: &Overlay, has_secrets: bool) -> Result<Arc<str>>;
}
