//! Says what a managed node group is to run.

use std::fmt;

use super::{EksHealth, item};
use crate::cluster::NodePool;
use crate::kube_version::KubeVersion;
use crate::{Strings, kube_version};

/// The name of the pool's node group, if that is not the pool's own.
pub const NAME_ITEM: &str = "node_group";
pub const RELEASE_ITEM: &str = "ami_release_version";
pub const TEMPLATE_ITEM: &str = "launch_template_version";

/// Where a node group's image comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Image {
    /// Amazon Linux or Windows. The name of a release begins with its version of Kubernetes.
    Amazon,
    Bottlerocket,
    /// The launch template names it.
    Custom,
}

#[derive(Debug, Clone, PartialEq)]
pub struct LaunchTemplate {
    pub id: String,
    pub version: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct NodeGroup {
    pub name: String,
    pub health: EksHealth,
    pub image: Image,
    pub version: KubeVersion,
    pub release: String,
    pub template: Option<LaunchTemplate>,
    pub desired: u32,
}

/// What an update of a node group asks for. With a custom image, that can only be a launch template.
#[derive(Debug, Clone, PartialEq)]
pub struct Configuration {
    pub version: Option<KubeVersion>,
    /// With a version and without this, EKS takes its latest release.
    pub release: Option<String>,
    pub template: Option<LaunchTemplate>,
}

impl fmt::Display for Configuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.version.map(|version| format!("Kubernetes {version}")),
            self.release.as_ref().map(|release| format!("release {release}")),
            self.template.as_ref().map(|template| format!("launch template version {}", template.version)),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}

pub fn name_of(pool: &NodePool) -> &str {
    item(&pool.config_items, NAME_ITEM).unwrap_or(&pool.name)
}

/// It ends in a date, which for Windows has dots.
fn is_release_of(release: &str, minor: u32) -> bool {
    let date = release.rsplit('-').next().unwrap_or_default().replace('.', "");
    release.parse::<KubeVersion>().is_ok_and(|version| version.minor == minor)
        && date.len() == 8
        && date.bytes().all(|byte| byte.is_ascii_digit())
}

impl NodeGroup {
    pub fn configuration(&self) -> Configuration {
        let is_from_eks = self.image != Image::Custom;
        Configuration {
            version: is_from_eks.then_some(self.version),
            release: is_from_eks.then(|| self.release.clone()),
            template: self.template.clone(),
        }
    }

    /// `None` if it runs what these items of its pool ask for. What they leave open stays as it is.
    pub fn next_configuration(&self, items: &Strings) -> Result<Option<Configuration>, String> {
        let mut next = self.configuration();
        if let Some(number) = item(items, TEMPLATE_ITEM) {
            let number: u64 =
                number.parse().map_err(|_| format!("config item {TEMPLATE_ITEM}: {number:?} is not a number"))?;
            let lacks_template =
                format!("config item {TEMPLATE_ITEM}: node group {} has no launch template", self.name);
            next.template.as_mut().ok_or(lacks_template)?.version = number.to_string();
        }
        if self.image != Image::Custom {
            let minor = KubeVersion::wanted_by(items)?.map_or(self.version.minor, |wanted| wanted.minor);
            // EKS cannot take a group back. The check of the control plane's version has refused that, or was waived.
            if minor < self.version.minor {
                return Ok(None);
            }
            next.version = Some(KubeVersion::of_minor(minor));
            let pinned = item(items, RELEASE_ITEM);
            if let Some(release) = pinned
                && self.image == Image::Amazon
                && !is_release_of(release, minor)
            {
                return Err(format!(
                    "config item {RELEASE_ITEM}: {release:?} is no release for Kubernetes 1.{minor}, which would be like \
                     1.{minor}.0-20260714; change it together with {}",
                    kube_version::ITEM
                ));
            }
            if let Some(release) = pinned {
                next.release = Some(release.to_owned());
            } else if minor != self.version.minor {
                next.release = None;
            }
        }
        Ok((next != self.configuration()).then_some(next))
    }
}
