//! The simulated EKS behind the engine's port, and what it does to the simulated cluster.

use std::sync::Arc;

use async_trait::async_trait;
use clm_core::drain::{Answer, must_leave};
use clm_core::eks::addons::{EksAddon, Offer};
use clm_core::eks::node_groups::{Image, LaunchTemplate, NodeGroup};
use clm_core::eks::{EksChange, EksCluster, EksHealth, EksProgress, EksState as Condition, Insight};
use clm_core::kube_version::KubeVersion;
use clm_core::secret::Secret;
use clm_engine::ports::*;

use crate::aws::eks::{self, Request};
use crate::aws::node_groups::NodeGroupRequest;
use crate::aws::{Account, Refusal};
use crate::cloud_port::refused;
use crate::{State, World, node_name};

impl State {
    /// Cordons and drains the nodes that EKS is replacing. True if it has changed something.
    pub(crate) fn drain_for_eks(&mut self) -> bool {
        let drains = self.aws.eks_drains();
        let before = std::mem::replace(&mut self.cordoned_by_eks, drains.cordoned);
        let mut has_changed = before != self.cordoned_by_eks;
        for id in before.iter().chain(&self.cordoned_by_eks).filter(|_| has_changed) {
            self.kube.edit_node(&node_name(id), |node| node.unschedulable = self.cordoned_by_eks.contains(id));
        }
        for id in &drains.draining {
            let mut pods = self.kube.pods.clone();
            pods.retain(|pod| pod.node == node_name(id) && must_leave(pod));
            for pod in pods.iter().filter(|pod| pod.deadline.is_none()) {
                has_changed |= self.kube.evict(pod) == Answer::Accepted;
            }
            if pods.is_empty() {
                self.aws.finish_eks_drain(id);
                has_changed = true;
            }
        }
        has_changed
    }
}

struct NoToken;

#[async_trait]
impl Tokens for NoToken {
    async fn token(&self, _refused: bool) -> Result<Secret> {
        Err(Error::permanent("a simulated cluster takes no token"))
    }
}

pub fn control_plane(account: &Account, name: &str) -> Option<ManagedControlPlane> {
    let access = Access { server: format!("https://{name}.invalid"), authority: Vec::new(), tokens: Arc::new(NoToken) };
    account.eks_clusters.contains_key(name).then(|| ManagedControlPlane { access, items: Default::default() })
}

fn health(account: &Account, cluster: &str, subject: &str) -> EksHealth {
    let status = account.eks_status(cluster, subject);
    let state = match status {
        "ACTIVE" => Condition::Active,
        "UPDATING" => Condition::Busy,
        "UPDATE_FAILED" => Condition::UpdateFailed,
        _ => Condition::Unwell,
    };
    EksHealth { state, description: status.to_owned() }
}

fn request(change: &EksChange) -> Request {
    match change.clone() {
        EksChange::ControlPlane { to, .. } => Request::ControlPlane(to.minor),
        EksChange::Addon { addon: EksAddon { name, role, configuration, .. }, to } => {
            Request::Addon(name, eks::Addon { version: to, role, configuration, has_failed_update: false })
        }
        EksChange::NodeGroup { name, to } => {
            let template = to.template.map(|it| (it.id, it.version.parse().unwrap_or_default()));
            Request::NodeGroup(
                name,
                NodeGroupRequest { minor: to.version.map(|it| it.minor), release: to.release, template },
            )
        }
    }
}

impl World {
    async fn read_cluster<T>(&self, name: &str, look: impl FnOnce(&Account, &eks::EksCluster) -> T) -> Result<T> {
        self.read(|state| Ok(look(&state.aws, state.aws.eks_cluster(name).map_err(refused)?))).await
    }
}

#[async_trait]
impl Eks for World {
    async fn cluster_names(&self) -> Result<Vec<String>> {
        self.read(|state| Ok(state.aws.eks_clusters.keys().cloned().collect())).await
    }

    async fn eks_cluster(&self, name: &str) -> Result<Option<EksCluster>> {
        self.read(|State { aws, .. }| {
            Ok(aws.eks_clusters.get(name).map(|cluster| EksCluster {
                version: KubeVersion::of_minor(cluster.minor),
                health: health(aws, name, ""),
                tags: cluster.tags.clone(),
            }))
        })
        .await
    }

    async fn eks_addons(&self, cluster: &str) -> Result<Vec<EksAddon>> {
        self.read_cluster(cluster, |account, found| {
            let addon = |(name, eks::Addon { version, role, configuration, .. }): (String, eks::Addon)| EksAddon {
                health: health(account, cluster, &name),
                name,
                version,
                role,
                configuration,
            };
            found.addons.clone().into_iter().map(addon).collect()
        })
        .await
    }

    async fn addon_offers(&self, addon: &str, kubernetes: KubeVersion) -> Result<Vec<Offer>> {
        let offer = |(version, is_default): (&str, bool)| Offer { version: version.to_owned(), is_default };
        self.read(|state| Ok(state.aws.addon_versions_for(addon, kubernetes.minor).into_iter().map(offer).collect()))
            .await
    }

    async fn node_group_names(&self, cluster: &str) -> Result<Vec<String>> {
        self.read_cluster(cluster, |_, found| found.node_groups.keys().cloned().collect()).await
    }

    async fn node_group(&self, cluster: &str, name: &str) -> Result<Option<NodeGroup>> {
        self.read_cluster(cluster, |account, found| {
            found.node_groups.get(name).map(|group| NodeGroup {
                name: name.to_owned(),
                health: health(account, cluster, name),
                image: if group.is_custom { Image::Custom } else { Image::Amazon },
                version: KubeVersion::of_minor(group.minor),
                release: group.release.clone(),
                template: group
                    .template
                    .clone()
                    .map(|(id, version)| LaunchTemplate { id, version: version.to_string() }),
                desired: account.groups[&group.group].desired,
            })
        })
        .await
    }

    async fn insights(&self, cluster: &str) -> Result<Vec<Insight>> {
        self.read_cluster(cluster, |_, found| {
            let target = Some(KubeVersion::of_minor(found.minor + 1));
            found.insights.clone().into_iter().map(|(name, reason)| Insight { name, target, reason }).collect()
        })
        .await
    }

    async fn start_update(&self, cluster: &str, change: &EksChange, token: &str) -> Result<String> {
        let error = |refusal: Refusal| match refusal.code {
            "ResourceInUseException" => Error::new(Kind::Conflict, refusal.message),
            _ => refused(refusal),
        };
        self.write(format!("update {change}"), |state| {
            state.aws.start_eks_update(cluster, request(change), token).map_err(error)
        })
        .await
    }

    async fn update_progress(&self, _cluster: &str, change: &EksChange, id: &str) -> Result<EksProgress> {
        self.read(|state| {
            Ok(match &state.aws.eks_update(id, request(change).subject()).map_err(refused)?.outcome {
                None => EksProgress::Running,
                Some(Ok(())) => EksProgress::Succeeded,
                Some(Err(error)) => EksProgress::Failed(format!("{}: {}", error.code, error.message)),
            })
        })
        .await
    }
}
