//! Upgrades the control plane and the add-ons of an existing EKS cluster.

use std::time::Duration;

use clm_core::cluster::{Cluster, Platform};
use clm_core::eks::addons::{self, EksAddon, Offer};
use clm_core::eks::node_groups::NodeGroup;
use clm_core::eks::{EksChange, EksCluster, EksProgress, EksState};
use clm_core::finding::Finding;
use clm_core::kube_version::KubeVersion;
use clm_core::waiting::Reason;
use clm_core::{Strings, list_briefly, yaml};

use super::UpdateContext;
use crate::ports::Cloud;
use crate::status::Phase;
use crate::{Task, TaskError};

/// For one update of a control plane or an add-on.
const UPDATE_TIMEOUT: Duration = Duration::from_secs(3 * 60 * 60);

/// An add-on, with the version to update it to, or why it has none that fits.
type AddonChoice = (EksAddon, Result<Option<String>, Box<Finding>>);

pub fn absent_cluster(cluster: &Cluster) -> String {
    let advice = if cluster.has_stacks() {
        "; cluster/cluster.yaml must create it under that name".to_owned()
    } else {
        format!(" in {} of account {}; give its name as the alias", cluster.region, cluster.account_id())
    };
    format!("there is no EKS cluster {}{advice}", cluster.name())
}

/// An update's access to its cluster in EKS.
#[derive(Clone, Copy)]
pub(crate) struct EksAccess<'a> {
    update: &'a UpdateContext<'a>,
    task: &'a Task,
    pub cloud: &'a dyn Cloud,
    pub name: &'a str,
}

impl UpdateContext<'_> {
    pub(crate) fn eks(&self) -> Option<EksAccess<'_>> {
        let cloud = self.account()?.cloud;
        if !self.cluster().is_on_eks() {
            return None;
        }
        Some(EksAccess { update: self, task: self.task, cloud, name: self.cluster().name() })
    }

    /// Any other cluster's stack decides its versions.
    pub(crate) fn existing_eks(&self) -> Option<EksAccess<'_>> {
        if self.cluster().platform() == Some(Platform::ExistingEks) { self.eks() } else { None }
    }

    /// What the update would ask of EKS for the control plane and the add-ons.
    pub(crate) async fn eks_changes(&self) -> Result<Vec<EksChange>, TaskError> {
        match self.existing_eks() {
            Some(eks) => eks.changes().await,
            None => Ok(Vec::new()),
        }
    }
}

impl EksAccess<'_> {
    fn items(&self) -> &Strings {
        &self.update.cluster().config_items
    }

    pub async fn cluster(&self) -> Result<EksCluster, TaskError> {
        let found = self.task.read("read the EKS cluster", || self.cloud.eks_cluster(self.name)).await?;
        Ok(found.ok_or_else(|| absent_cluster(self.update.cluster()))?)
    }

    pub async fn node_group_names(&self) -> Result<Vec<String>, TaskError> {
        self.task.read("list the node groups", || self.cloud.node_group_names(self.name)).await
    }

    pub async fn node_group(&self, name: &str) -> Result<NodeGroup, TaskError> {
        match self.task.read(format!("read node group {name}"), || self.cloud.node_group(self.name, name)).await? {
            Some(group) => Ok(group),
            None => {
                let hint = yaml::suggestion(name, self.node_group_names().await?.iter().map(String::as_str));
                Err(format!("the EKS cluster {} has no node group {name:?}{hint}", self.name).into())
            }
        }
    }

    async fn addons(&self) -> Result<Vec<EksAddon>, TaskError> {
        self.task.read("list the EKS add-ons", || self.cloud.eks_addons(self.name)).await
    }

    fn manages_addons(&self) -> bool {
        KubeVersion::wanted_by(self.items()).is_ok_and(|wanted| wanted.is_some())
            || !addons::pins(self.items()).is_empty()
    }

    pub async fn addon_offers(&self, name: &str, kubernetes: KubeVersion) -> Result<Vec<Offer>, TaskError> {
        let what = format!("list the versions of the EKS add-on {name}");
        self.task.read(what, || self.cloud.addon_offers(name, KubeVersion::of_minor(kubernetes.minor))).await
    }

    /// For every add-on, with `items` as the cluster's.
    pub async fn choose_addons(&self, items: &Strings, kubernetes: KubeVersion) -> Result<Vec<AddonChoice>, TaskError> {
        let kubernetes = KubeVersion::of_minor(kubernetes.minor);
        let mut choices = Vec::new();
        for addon in self.addons().await? {
            let offers = self.addon_offers(&addon.name, kubernetes).await?;
            let choice = addon.next_version(&offers, items, kubernetes);
            choices.push((addon, choice));
        }
        Ok(choices)
    }

    /// The version of the control plane, and the one that it is to have. It never goes back.
    pub async fn versions(&self) -> Result<(KubeVersion, KubeVersion), TaskError> {
        let now = self.cluster().await?.version;
        let wanted = KubeVersion::wanted_by(self.items())?;
        Ok((now, KubeVersion::of_minor(wanted.map_or(now.minor, |wanted| wanted.minor.max(now.minor)))))
    }

    /// What is to be asked of EKS, in order. It fails for an add-on whose item names a version that cannot be had.
    async fn changes(&self) -> Result<Vec<EksChange>, TaskError> {
        let (from, to) = self.versions().await?;
        let mut changes = Vec::new();
        if from != to {
            changes.push(EksChange::ControlPlane { from, to });
        }
        if !self.manages_addons() {
            return Ok(changes);
        }
        let mut unused = addons::pins(self.items());
        for (addon, choice) in self.choose_addons(self.items(), to).await? {
            unused.remove(&addons::item_of(&addon.name));
            match choice {
                Ok(Some(to)) if addon.is_managed(self.items()) => changes.push(EksChange::Addon { addon, to }),
                Err(finding) if addon.pinned_version(self.items()).is_some() => {
                    return Err(format!("{finding}; {}", finding.remedy).into());
                }
                _ => {}
            }
        }
        for item in unused.keys() {
            self.task
                .warn(format_args!("config item {item}: the cluster has no such EKS add-on, and clm installs none"));
        }
        Ok(changes)
    }

    /// Gives the update's id.
    pub async fn start(&self, change: &EksChange) -> Result<String, TaskError> {
        let token = format!("clm-{:032x}", fastrand::u128(..));
        let request = || self.cloud.start_update(self.name, change, &token);
        let id = self.task.write(format!("update {}", change.subject()), request).await?;
        self.task.did(format_args!("EKS is updating {change}"));
        Ok(id)
    }

    pub async fn progress(&self, change: &EksChange, id: &str) -> Result<EksProgress, TaskError> {
        self.task.read("read an update in EKS", || self.cloud.update_progress(self.name, change, id)).await
    }

    async fn carry_out(&self, change: &EksChange) -> Result<(), TaskError> {
        self.task.checkpoint().await?;
        let id = self.start(change).await?;
        let look = || async {
            match self.progress(change, &id).await? {
                EksProgress::Running => Ok(Err(format!("EKS is updating {change}"))),
                EksProgress::Succeeded => Ok(Ok(())),
                EksProgress::Failed(why) => Err(format!("EKS could not update {change}: {why}").into()),
            }
        };
        self.task.until(Reason::Eks, UPDATE_TIMEOUT, look).await?;
        self.task.did(format_args!("updated {change}"));
        Ok(())
    }

    /// An earlier attempt, or someone else, may have begun an update.
    async fn await_updates(&self) -> Result<(), TaskError> {
        let look = || async {
            if self.cluster().await?.health.state == EksState::Busy {
                return Ok(Err("EKS is updating the cluster".to_owned()));
            }
            let busy = self.addons().await?.into_iter().find(|addon| addon.health.state == EksState::Busy);
            Ok(busy.map_or(Ok(()), |addon| Err(format!("EKS is updating the add-on {}", addon.name))))
        };
        self.task.until(Reason::Eks, UPDATE_TIMEOUT, look).await
    }

    /// For the add-ons that `clm` manages, or only for the one of them with this name.
    pub async fn await_healthy_addons(&self, only: Option<&str>) -> Result<(), TaskError> {
        let look = || async {
            let mut addons = if self.manages_addons() { self.addons().await? } else { Vec::new() };
            addons.retain(|addon| addon.is_managed(self.items()) && only.is_none_or(|name| name == addon.name));
            let unwell = addons.iter().find(|addon| addon.health.state != EksState::Active);
            Ok(unwell.map_or(Ok(()), |it| Err(format!("the EKS add-on {} is {}", it.name, it.health.description))))
        };
        self.task.until(Reason::Addon, self.update.input.settings(None)?.roll.health_timeout, look).await
    }

    /// The control plane, and then one add-on after another.
    pub async fn upgrade(&self) -> Result<(), TaskError> {
        if !self.manages_addons() {
            return Ok(());
        }
        self.task.enter(Phase::ControlPlane);
        self.await_updates().await?;
        for change in self.changes().await? {
            self.carry_out(&change).await?;
            match &change {
                EksChange::Addon { addon, .. } => self.await_healthy_addons(Some(&addon.name)).await?,
                _ => drop(self.update.ready_api().await?),
            }
        }
        Ok(())
    }

    /// Comes last. The nodes of custom images, of self-managed groups and of no pool are not for `clm` to choose.
    pub async fn conclude(&self) -> Result<(), TaskError> {
        self.await_healthy_addons(None).await?;
        let Some(wanted) = KubeVersion::wanted_by(self.items())? else { return Ok(()) };
        let mut nodes = self.update.nodes().await?;
        nodes.retain(|node| node.kubelet_version.parse::<KubeVersion>().is_ok_and(|it| it.minor < wanted.minor));
        if !nodes.is_empty() {
            let names = list_briefly(nodes.iter().map(|node| &node.name));
            self.task.warn(format_args!("these nodes need an image with the kubelet of 1.{}: {names}", wanted.minor));
        }
        Ok(())
    }
}
