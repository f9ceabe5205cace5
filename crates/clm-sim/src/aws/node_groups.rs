//! Managed node groups, and how EKS replaces their nodes: it adds new ones, cordons the old ones, and drains them one by
//! one. Whoever runs the nodes does the cordoning and the evicting for it.
//!
//! EKS adds more nodes than it needs, and drains those again at the end. That is left out.

use std::time::Duration;

use clm_core::eks::NODE_GROUP_TAG;
use clm_core::time::Alarm;
use jiff::Timestamp;
use serde_json::json;

use super::eks::{Update, UpdateError, refuse};
use super::{Account, Group, Instance, Refusal, ZONES};
use crate::node_name;

/// For a new node to join, and for an old one's pods to leave.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
/// Two for each zone.
const SURGE: u32 = 2;

#[derive(Debug, Clone, Default)]
pub struct NodeGroup {
    /// The name of its Auto Scaling group.
    pub group: String,
    /// Its launch template names the image.
    pub is_custom: bool,
    pub minor: u32,
    pub release: String,
    pub template: Option<(String, usize)>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeGroupRequest {
    pub minor: Option<u32>,
    pub release: Option<String>,
    pub template: Option<(String, usize)>,
}

#[derive(Debug, Clone)]
pub struct Replacement {
    group: String,
    earlier_template: (String, usize),
    earlier_max: u32,
    surge: u32,
    /// When it last made progress.
    since: Timestamp,
    has_cordoned: bool,
    draining: Option<String>,
}

/// The instances whose Nodes EKS wants cordoned, and those of them whose pods it is evicting.
#[derive(Debug, Default)]
pub struct EksDrains {
    pub cordoned: Vec<String>,
    pub draining: Vec<String>,
}

pub fn latest_release(minor: u32) -> String {
    format!("1.{minor}.0-20270101")
}

fn old_instances(group: &Group) -> impl Iterator<Item = &Instance> {
    group.instances.iter().filter(|instance| instance.template != group.template)
}

impl NodeGroup {
    pub(super) fn admit(&self, wanted: &NodeGroupRequest, control_plane: u32) -> Result<(), Refusal> {
        let id = |template: &Option<(String, usize)>| template.clone().map(|(id, _)| id);
        let minor = wanted.minor.unwrap_or(control_plane);
        let date = |release: &str| release.rsplit('-').next().unwrap_or_default().to_owned();
        let complaint = match &wanted.release {
            _ if wanted.template.is_some() && id(&wanted.template) != id(&self.template) => {
                "The launch template must be the one that the node group was created with"
            }
            _ if self.is_custom && (wanted.minor.is_some() || wanted.release.is_some()) => {
                "A node group with a custom AMI takes neither a version nor a release version"
            }
            _ if minor > control_plane || minor < self.minor => "The node group cannot be updated to that version",
            Some(release) if !release.starts_with(&format!("1.{minor}.")) => "The release is not for that version",
            Some(release) if minor == self.minor && date(release) < date(&self.release) => {
                "A node group cannot be rolled back to an earlier AMI version"
            }
            _ => return Ok(()),
        };
        refuse("InvalidParameterException", complaint)
    }
}

impl Account {
    /// Gives a launch template a new version with this image, and gives both.
    pub fn add_template_version(&mut self, id: &str, image: &str) -> (String, usize) {
        let versions = self.launch_templates.entry(id.to_owned()).or_default();
        versions.push(json!({"ImageId": image, "InstanceType": "m7i.large"}));
        (id.to_owned(), versions.len())
    }

    /// An Auto Scaling group of the cluster that no stack has made.
    pub fn add_group(&mut self, cluster: &str, name: &str, tag: (&str, &str), image: &str, size: u32) {
        let tags = [(format!("kubernetes.io/cluster/{cluster}"), "owned"), (tag.0.to_owned(), tag.1)];
        let group = Group {
            name: name.to_owned(),
            min: size,
            max: size,
            desired: size,
            zones: vec![ZONES[0].to_owned()],
            template: self.add_template_version(&format!("lt-{name}"), image),
            tags: tags.map(|(key, value)| (key, value.to_owned())).into(),
            ..Group::default()
        };
        self.groups.insert(name.to_owned(), group);
    }

    /// With a `custom_image`, it has the launch template `lt-of-NAME`.
    pub fn add_node_group(&mut self, cluster: &str, name: &str, minor: u32, size: u32, custom_image: Option<&str>) {
        let group = format!("eks-{name}");
        let release = custom_image.map_or(latest_release(minor), str::to_owned);
        let image = custom_image.map_or(format!("ami-{release}"), str::to_owned);
        self.add_group(cluster, &group, (NODE_GROUP_TAG, name), &image, size);
        let template = custom_image.map(|image| self.add_template_version(&format!("lt-of-{name}"), image));
        let node_group = NodeGroup { group, is_custom: template.is_some(), minor, release, template };
        self.eks_clusters.entry(cluster.to_owned()).or_default().node_groups.insert(name.to_owned(), node_group);
    }

    pub fn eks_drains(&self) -> EksDrains {
        let mut drains = EksDrains::default();
        let running = self.eks_updates.iter().filter(|update| update.outcome.is_none());
        for replacement in running.filter_map(|update| update.replacement.as_ref()).filter(|it| it.has_cordoned) {
            drains.cordoned.extend(old_instances(&self.groups[&replacement.group]).map(|it| it.id.clone()));
            drains.draining.extend(replacement.draining.clone());
        }
        drains
    }

    /// The node of an instance that EKS is draining has no pod left.
    pub fn finish_eks_drain(&mut self, instance: &str) {
        let mut all = self.eks_updates.iter_mut().filter_map(|update| update.replacement.as_mut());
        let Some(replacement) = all.find(|it| it.draining.as_deref() == Some(instance)) else { return };
        replacement.draining = None;
        replacement.since = self.now;
        let is_among_last = old_instances(&self.groups[&replacement.group]).count() as u32 <= replacement.surge;
        self.terminate(instance, is_among_last, "EKS").ok();
    }

    /// The node group as it will be, and its image.
    fn updated(&self, cluster: &str, name: &str, wanted: &NodeGroupRequest) -> Option<(NodeGroup, String)> {
        let cluster = self.eks_clusters.get(cluster)?;
        let mut next = cluster.node_groups.get(name)?.clone();
        let minor = wanted.minor.unwrap_or(cluster.minor);
        (next.minor, next.template) = (minor, wanted.template.clone().or(next.template));
        next.release = match next.template.as_ref().filter(|_| next.is_custom) {
            Some((id, version)) => self.launch_data(id, *version)?["ImageId"].as_str()?.to_owned(),
            None => wanted.release.clone().unwrap_or(latest_release(minor)),
        };
        let image = if next.is_custom { next.release.clone() } else { format!("ami-{}", next.release) };
        Some((next, image))
    }

    fn begin_replacement(&mut self, group_name: &str, image: &str) -> Option<Replacement> {
        let template = self.add_template_version(&format!("lt-{group_name}"), image);
        let group = self.groups.get_mut(group_name)?;
        let earlier_max = group.max;
        let surge = SURGE.min(group.desired);
        group.max += surge;
        group.desired += surge;
        Some(Replacement {
            group: group_name.to_owned(),
            earlier_template: std::mem::replace(&mut group.template, template),
            earlier_max,
            surge,
            since: self.now,
            has_cordoned: false,
            draining: None,
        })
    }

    /// Gives the outcome, once there is one. After a failure, the new nodes that have joined stay.
    pub(super) fn advance_node_group(
        &mut self,
        update: &mut Update,
        name: &str,
        wanted: &NodeGroupRequest,
        alarm: &mut Alarm,
    ) -> Option<Result<(), UpdateError>> {
        let (next, image) = self.updated(&update.cluster, name, wanted)?;
        if update.replacement.is_none() {
            update.replacement = self.begin_replacement(&next.group, &image);
        }
        let replacement = update.replacement.as_mut()?;
        let group = self.groups.get_mut(&next.group)?;
        let is_full = group.instances.iter().filter(|it| it.in_service && it.joins).count() as u32 >= group.desired;
        if is_full && replacement.draining.is_none() {
            let Some(old) = old_instances(group).next() else {
                group.max = replacement.earlier_max.max(group.desired);
                self.eks_clusters.get_mut(&update.cluster)?.node_groups.insert(name.to_owned(), next);
                return Some(Ok(()));
            };
            replacement.draining = Some(old.id.clone());
            replacement.has_cordoned = true;
            replacement.since = self.now;
        }
        if !alarm.elapsed(replacement.since, PATIENCE) {
            return None;
        }
        group.template = replacement.earlier_template.clone();
        let unjoined: Vec<String> = group.instances.iter().filter(|it| !it.joins).map(|it| it.id.clone()).collect();
        unjoined.iter().for_each(|id| drop(self.terminate(id, true, "EKS")));
        let (code, message, resources) = match replacement.draining.take() {
            Some(id) => ("PodEvictionFailure", "Reached max retries while trying to evict pods", vec![node_name(&id)]),
            None => ("NodeCreationFailure", "Instances failed to join the kubernetes cluster", unjoined),
        };
        Some(Err(UpdateError { code, message: message.to_owned(), resources }))
    }
}
