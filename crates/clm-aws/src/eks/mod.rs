//! EKS clusters, their add-ons and their managed node groups.

mod access;

use async_trait::async_trait;
use aws_sdk_eks::types as sdk;
use clm_core::eks::addons::{EksAddon, Offer};
use clm_core::eks::node_groups::{Image, LaunchTemplate, NodeGroup};
use clm_core::eks::{EksChange, EksCluster, EksHealth, EksProgress, EksState, Insight};
use clm_core::kube_version::KubeVersion;
use clm_core::list_briefly;
use clm_engine::ports::{Eks, Error, Result};

pub use access::describe;

use crate::account::Account;
use crate::errors::Fault;
use crate::text;

/// `None` if EKS has no such thing.
fn found<T, E: Fault>(answer: std::result::Result<T, E>) -> Result<Option<T>> {
    match answer {
        Err(error) if error.is("ResourceNotFoundException") => Ok(None),
        answer => answer.map(Some).map_err(Fault::into_error),
    }
}

/// Clusters, add-ons and node groups have the same words for their status.
fn health<'a>(status: Option<&str>, issues: impl Iterator<Item = Option<&'a str>>) -> EksHealth {
    let status = status.unwrap_or("of unknown status");
    let state = match status {
        "ACTIVE" => EksState::Active,
        "CREATING" | "UPDATING" | "PENDING" => EksState::Busy,
        "UPDATE_FAILED" => EksState::UpdateFailed,
        _ => EksState::Unwell,
    };
    let issues = list_briefly(issues.flatten());
    EksHealth { state, description: if issues.is_empty() { status.to_owned() } else { format!("{status}: {issues}") } }
}

fn version(text: Option<&str>) -> Result<KubeVersion> {
    text.unwrap_or_default().parse().map_err(Error::permanent)
}

fn addon(addon: sdk::Addon) -> EksAddon {
    let issues = addon.health().map(sdk::AddonHealth::issues).unwrap_or_default();
    EksAddon {
        name: text(addon.addon_name()),
        version: text(addon.addon_version()),
        health: health(addon.status().map(sdk::AddonStatus::as_str), issues.iter().map(sdk::AddonIssue::message)),
        role: addon.service_account_role_arn,
        configuration: addon.configuration_values,
    }
}

fn node_group(group: &sdk::Nodegroup) -> Result<NodeGroup> {
    let issues = group.health().map(sdk::NodegroupHealth::issues).unwrap_or_default();
    let template =
        |it: &sdk::LaunchTemplateSpecification| LaunchTemplate { id: text(it.id()), version: text(it.version()) };
    Ok(NodeGroup {
        name: text(group.nodegroup_name()),
        health: health(group.status().map(sdk::NodegroupStatus::as_str), issues.iter().map(sdk::Issue::message)),
        image: match group.ami_type().map_or("CUSTOM", sdk::AmiTypes::as_str) {
            "CUSTOM" => Image::Custom,
            kind if kind.starts_with("BOTTLEROCKET") => Image::Bottlerocket,
            _ => Image::Amazon,
        },
        version: version(group.version())?,
        release: text(group.release_version()),
        template: group.launch_template().map(template),
        desired: group.scaling_config().and_then(|sizes| sizes.desired_size()).unwrap_or_default().unsigned_abs(),
    })
}

fn describe_error(error: &sdk::ErrorDetail) -> String {
    let code = error.error_code().map_or("Unknown", sdk::ErrorCode::as_str);
    let concerned = if error.resource_ids().is_empty() {
        String::new()
    } else {
        format!(" ({})", list_briefly(error.resource_ids()))
    };
    format!("{code}: {}{concerned}", error.error_message().unwrap_or_default())
}

#[async_trait]
impl Eks for Account {
    async fn cluster_names(&self) -> Result<Vec<String>> {
        self.clients.eks.list_clusters().into_paginator().items().send().try_collect().await.map_err(Fault::into_error)
    }

    async fn eks_cluster(&self, name: &str) -> Result<Option<EksCluster>> {
        let answer = found(self.clients.eks.describe_cluster().name(name).send().await)?;
        let Some(cluster) = answer.and_then(|answer| answer.cluster) else { return Ok(None) };
        Ok(Some(EksCluster {
            version: version(cluster.version())?,
            health: health(cluster.status().map(sdk::ClusterStatus::as_str), std::iter::empty()),
            tags: cluster.tags.unwrap_or_default().into_iter().collect(),
        }))
    }

    async fn eks_addons(&self, cluster: &str) -> Result<Vec<EksAddon>> {
        let names = self.clients.eks.list_addons().cluster_name(cluster).into_paginator().items().send();
        let mut addons = Vec::new();
        for name in names.try_collect().await.map_err(Fault::into_error)? {
            let answer = found(self.clients.eks.describe_addon().cluster_name(cluster).addon_name(name).send().await)?;
            addons.extend(answer.and_then(|answer| answer.addon).map(addon));
        }
        Ok(addons)
    }

    async fn addon_offers(&self, addon: &str, kubernetes: KubeVersion) -> Result<Vec<Offer>> {
        let kubernetes = kubernetes.to_string();
        let request = self.clients.eks.describe_addon_versions().addon_name(addon).kubernetes_version(&kubernetes);
        let addons = request.into_paginator().items().send().try_collect().await.map_err(Fault::into_error)?;
        let offer = |it: &sdk::AddonVersionInfo| {
            let fit = it.compatibilities().iter().find(|fit| fit.cluster_version() == Some(&kubernetes))?;
            Some(Offer { version: text(it.addon_version()), is_default: fit.default_version() })
        };
        Ok(addons.iter().flat_map(sdk::AddonInfo::addon_versions).filter_map(offer).collect())
    }

    async fn node_group_names(&self, cluster: &str) -> Result<Vec<String>> {
        let names = self.clients.eks.list_nodegroups().cluster_name(cluster).into_paginator().items().send();
        names.try_collect().await.map_err(Fault::into_error)
    }

    async fn node_group(&self, cluster: &str, name: &str) -> Result<Option<NodeGroup>> {
        let answer =
            found(self.clients.eks.describe_nodegroup().cluster_name(cluster).nodegroup_name(name).send().await)?;
        answer.and_then(|answer| answer.nodegroup).as_ref().map(node_group).transpose()
    }

    async fn insights(&self, cluster: &str) -> Result<Vec<Insight>> {
        let filter = sdk::InsightsFilter::builder().categories(sdk::Category::UpgradeReadiness).build();
        let pages =
            self.clients.eks.list_insights().cluster_name(cluster).filter(filter).into_paginator().items().send();
        let insight = |it: &sdk::InsightSummary| {
            let status = it.insight_status().filter(|it| it.status() != Some(&sdk::InsightStatusValue::Passing))?;
            Some(Insight {
                name: text(it.name()),
                target: version(it.kubernetes_version()).ok(),
                reason: text(status.reason()),
            })
        };
        Ok(pages.try_collect().await.map_err(Fault::into_error)?.iter().filter_map(insight).collect())
    }

    async fn start_update(&self, cluster: &str, change: &EksChange, token: &str) -> Result<String> {
        let client = aws_sdk_eks::Client::new(&self.writing);
        let update = match change {
            EksChange::ControlPlane { to, .. } => {
                let request = client.update_cluster_version().name(cluster).version(to.to_string());
                request.client_request_token(token).send().await.map_err(Fault::into_error)?.update
            }
            EksChange::Addon { addon, to } => {
                let request = client
                    .update_addon()
                    .cluster_name(cluster)
                    .addon_name(&addon.name)
                    .addon_version(to)
                    .resolve_conflicts(sdk::ResolveConflicts::Preserve)
                    .set_service_account_role_arn(addon.role.clone())
                    .set_configuration_values(addon.configuration.clone());
                request.client_request_token(token).send().await.map_err(Fault::into_error)?.update
            }
            EksChange::NodeGroup { name, to } => {
                let template = |it: &LaunchTemplate| {
                    sdk::LaunchTemplateSpecification::builder().id(&it.id).version(&it.version).build()
                };
                let request = client
                    .update_nodegroup_version()
                    .cluster_name(cluster)
                    .nodegroup_name(name)
                    .set_version(to.version.as_ref().map(KubeVersion::to_string))
                    .set_release_version(to.release.clone())
                    .set_launch_template(to.template.as_ref().map(template));
                request.client_request_token(token).send().await.map_err(Fault::into_error)?.update
            }
        };
        update.and_then(|update| update.id).ok_or(Error::transient("the answer lacks the update's id"))
    }

    async fn update_progress(&self, cluster: &str, change: &EksChange, id: &str) -> Result<EksProgress> {
        let request = self.clients.eks.describe_update().name(cluster).update_id(id);
        let request = match change {
            EksChange::ControlPlane { .. } => request,
            EksChange::Addon { addon, .. } => request.addon_name(&addon.name),
            EksChange::NodeGroup { name, .. } => request.nodegroup_name(name),
        };
        let update = found(request.send().await)?.and_then(|answer| answer.update);
        let update = update.ok_or(Error::transient(format!("EKS does not show the update {id}")))?;
        Ok(match update.status() {
            Some(sdk::UpdateStatus::Successful) => EksProgress::Succeeded,
            Some(sdk::UpdateStatus::Cancelled) => EksProgress::Failed("it was cancelled".to_owned()),
            Some(sdk::UpdateStatus::Failed) => {
                EksProgress::Failed(list_briefly(update.errors().iter().map(describe_error)))
            }
            _ => EksProgress::Running,
        })
    }
}
