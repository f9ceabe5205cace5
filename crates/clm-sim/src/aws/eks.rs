//! EKS clusters and their add-ons, and the updates of both.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use clm_core::Strings;
use clm_core::time::Alarm;
use jiff::Timestamp;

use super::node_groups::{NodeGroup, NodeGroupRequest, Replacement};
use super::{Account, Refusal};

#[derive(Debug, Clone, Default)]
pub struct EksCluster {
    /// Its id in the stack that has made it, if one has.
    pub(super) resource: String,
    pub minor: u32,
    pub tags: Strings,
    pub addons: BTreeMap<String, Addon>,
    pub node_groups: BTreeMap<String, NodeGroup>,
    /// The name and the reason of each insight about the next version that has not passed.
    pub insights: Strings,
}

/// A version with `degraded` in its name leaves it so, and the update to one with `failing` fails.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Addon {
    pub version: String,
    pub role: Option<String>,
    pub configuration: Option<String>,
    pub has_failed_update: bool,
}

/// A version of an add-on, and the minor versions of Kubernetes that it fits. The last one that fits is the default.
pub type AddonVersion = (&'static str, &'static str, RangeInclusive<u32>);

#[derive(Debug, Clone, PartialEq)]
pub enum Request {
    ControlPlane(u32),
    Addon(String, Addon),
    NodeGroup(String, NodeGroupRequest),
}

#[derive(Debug, Clone, PartialEq)]
pub struct UpdateError {
    pub code: &'static str,
    pub message: String,
    pub resources: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Update {
    pub id: String,
    token: String,
    pub cluster: String,
    pub request: Request,
    started: Timestamp,
    /// `None` while it runs.
    pub outcome: Option<Result<(), UpdateError>>,
    pub(super) replacement: Option<Replacement>,
}

impl Request {
    /// The name of its add-on or node group.
    pub fn subject(&self) -> &str {
        match self {
            Self::ControlPlane(_) => "",
            Self::Addon(name, _) | Self::NodeGroup(name, _) => name,
        }
    }
}

pub(super) fn refuse<T>(code: &'static str, message: impl ToString) -> Result<T, Refusal> {
    Err(Refusal { code, message: message.to_string() })
}

pub fn not_found(what: &str) -> Refusal {
    Refusal { code: "ResourceNotFoundException", message: format!("No {what} found") }
}

impl Account {
    pub fn eks_cluster(&self, name: &str) -> Result<&EksCluster, Refusal> {
        self.eks_clusters.get(name).ok_or_else(|| not_found("cluster"))
    }

    /// Of a cluster, or with a `subject` of its add-on or node group of that name.
    pub fn eks_status(&self, cluster: &str, subject: &str) -> &'static str {
        let mut running = self.eks_updates.iter().filter(|it| it.cluster == cluster && it.outcome.is_none());
        match self.eks_clusters.get(cluster).and_then(|cluster| cluster.addons.get(subject)) {
            _ if running.any(|update| update.request.subject() == subject) => "UPDATING",
            Some(addon) if addon.has_failed_update => "UPDATE_FAILED",
            Some(addon) if addon.version.contains("degraded") => "DEGRADED",
            _ => "ACTIVE",
        }
    }

    /// Each with whether it is the default.
    pub fn addon_versions_for(&self, addon: &str, minor: u32) -> Vec<(&'static str, bool)> {
        let fitting =
            self.addon_versions.iter().rev().filter(|(name, _, fits)| *name == addon && fits.contains(&minor));
        fitting.enumerate().map(|(at, (_, version, _))| (*version, at == 0)).collect()
    }

    fn admit(&self, name: &str, request: &Request) -> Result<(), Refusal> {
        let cluster = self.eks_cluster(name)?;
        if [request.subject(), ""].iter().any(|subject| self.eks_status(name, subject) == "UPDATING") {
            return refuse("ResourceInUseException", "It cannot be updated while another update is in progress");
        }
        match request {
            Request::ControlPlane(minor) if *minor != cluster.minor + 1 => {
                refuse("InvalidParameterException", "Unsupported Kubernetes minor version update")
            }
            Request::ControlPlane(_) if cluster.node_groups.values().any(|group| group.minor != cluster.minor) => {
                refuse("InvalidParameterException", "Node groups must be updated to match the cluster's version first")
            }
            Request::ControlPlane(_) => Ok(()),
            Request::Addon(name, _) if !cluster.addons.contains_key(name) => Err(not_found("addon")),
            Request::Addon(name, wanted) => {
                match self.addon_versions_for(name, cluster.minor).iter().any(|(version, _)| *version == wanted.version)
                {
                    true => Ok(()),
                    false => refuse("InvalidParameterException", "Addon version specified is not supported"),
                }
            }
            Request::NodeGroup(name, wanted) => {
                cluster.node_groups.get(name).ok_or_else(|| not_found("node group"))?.admit(wanted, cluster.minor)
            }
        }
    }

    /// Gives the update's id.
    pub fn start_eks_update(&mut self, cluster: &str, request: Request, token: &str) -> Result<String, Refusal> {
        if let Some(update) = self.eks_updates.iter().find(|update| update.token == token) {
            return Ok(update.id.clone());
        }
        self.admit(cluster, &request)?;
        let id = self.next_id("update");
        let token = token.to_owned();
        let cluster = cluster.to_owned();
        let started = self.now;
        self.eks_updates.push(Update {
            id: id.clone(),
            token,
            cluster,
            request,
            started,
            outcome: None,
            replacement: None,
        });
        Ok(id)
    }

    /// An add-on's or a node group's is found only with that one's name.
    pub fn eks_update(&self, id: &str, subject: &str) -> Result<&Update, Refusal> {
        self.eks_updates
            .iter()
            .find(|it| it.id == id && it.request.subject() == subject)
            .ok_or_else(|| not_found("update"))
    }

    pub(super) fn advance_eks(&mut self, alarm: &mut Alarm) {
        let mut updates = std::mem::take(&mut self.eks_updates);
        for update in updates.iter_mut().filter(|update| update.outcome.is_none()) {
            let Some(cluster) = self.eks_clusters.get_mut(&update.cluster) else { continue };
            update.outcome = match update.request.clone() {
                _ if !alarm.elapsed(update.started, self.delays.stack) => None,
                Request::ControlPlane(minor) => {
                    cluster.minor = minor;
                    Some(Ok(()))
                }
                Request::Addon(name, wanted) if wanted.version.contains("failing") => {
                    cluster.addons.entry(name).or_default().has_failed_update = true;
                    let message = "Conflicts found when trying to apply".to_owned();
                    Some(Err(UpdateError { code: "ConfigurationConflict", message, resources: Vec::new() }))
                }
                Request::Addon(name, wanted) => {
                    cluster.addons.insert(name, wanted);
                    Some(Ok(()))
                }
                Request::NodeGroup(name, wanted) => self.advance_node_group(update, &name, &wanted, alarm),
            };
        }
        self.eks_updates = updates;
    }
}
