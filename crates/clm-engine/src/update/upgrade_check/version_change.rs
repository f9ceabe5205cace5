//! Keeps an update that changes the version of Kubernetes from starting, if the check finds something that blocks.

use clm_core::cluster::Platform;
use clm_core::finding::Check;
use clm_core::kube_version::KubeVersion;
use clm_core::stack::StackSpec;
use clm_core::upgrade_check::{WAIVERS_ITEM, versions};
use clm_core::{list_briefly, marks};

use super::Checker;
use crate::TaskError;
use crate::update::UpdateContext;
use crate::update::contents::Contents;

/// An update is about to change the version of Kubernetes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct VersionChange {
    pub target: KubeVersion,
    /// The control plane or some node is at a later minor version.
    pub is_downgrade: bool,
}

impl UpdateContext<'_> {
    /// While EKS upgrades a control plane, its servers answer with either version.
    pub(crate) async fn server_version(&self) -> Result<KubeVersion, TaskError> {
        if let Some(eks) = self.eks() {
            return Ok(eks.cluster().await?.version);
        }
        let api = self.api().await?;
        Ok(self.task.read("ask for the version of Kubernetes", || api.kubernetes_version()).await?.parse()?)
    }

    /// The item decides the version of a control plane on EKS, directly or through the channel's stack.
    pub(crate) async fn control_plane_upgrade(&self) -> Result<Option<VersionChange>, TaskError> {
        let wanted = KubeVersion::wanted_by(&self.cluster().config_items).ok().flatten();
        let has_stack = self.cluster().platform() == Some(Platform::Eks) && !self.is_new();
        let Some(target) = wanted else { return Ok(None) };
        if !has_stack && self.existing_eks().is_none() {
            return Ok(None);
        }
        if has_stack && self.api_if_up().await?.is_none() {
            return Ok(None);
        }
        let server = self.server_version().await?;
        Ok((target.minor != server.minor)
            .then_some(VersionChange { target, is_downgrade: target.minor < server.minor }))
    }

    /// Fails for what blocks the change, and warns of the rest.
    pub(crate) async fn check_version_change(
        &self,
        change: VersionChange,
        cluster_stack: Option<&StackSpec>,
        contents: &Contents,
    ) -> Result<(), TaskError> {
        let server = self.server_version().await?;
        let nodes = self.nodes().await?;
        let mut checker = Checker::new(self, self.api().await?.as_ref());
        if checker.keeps_versions(change.is_downgrade) {
            checker.findings.extend(versions::step(server, change.target));
        } else {
            // Nodes that only catch up with the server lessen the skew.
            if change.is_downgrade || change.target.minor > server.minor {
                checker.versions(server, change.target, &nodes).await?;
                checker.channel(Ok(contents), change.target).await?;
                checker.eks(server, change.target).await?;
                if let Some(stack) = cluster_stack {
                    checker.stack_addons(&stack.outline.eks_addons, change.target).await?;
                }
            }
            // With a node out of service, a finding may be one that only this update can mend.
            if !nodes.iter().any(marks::is_draining) {
                checker.workloads(&nodes).await?;
            }
        }
        let mut findings = checker.finish();
        findings.retain(|finding| !finding.waived);
        // A wrong version is the cause of most other findings.
        findings.sort_by_key(|finding| finding.check != Check::VERSION.name);
        let (blocking, others): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.stops_update);
        if !others.is_empty() {
            self.task.warn(format_args!("`clm check` has these warnings: {}", list_briefly(others)));
        }
        let Some(first) = blocking.first() else { return Ok(()) };
        let reasons = list_briefly(blocking.iter().map(|finding| format!("{finding} ({})", finding.remedy)));
        let advice =
            format!(". To accept a finding, add it to the config item {WAIVERS_ITEM}, as in {}", first.waiver());
        let advice = if first.can_be_waived { advice.as_str() } else { "" };
        Err(format!("the change to Kubernetes {} is refused: {reasons}{advice}", change.target).into())
    }
}
