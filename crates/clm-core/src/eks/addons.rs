//! Chooses the version of each EKS add-on.

use std::fmt;

use super::{EksHealth, EksState, item};
use crate::finding::{Check, Finding};
use crate::kube_version::{self, KubeVersion};
use crate::{Strings, list_briefly};

/// The add-on's name follows, with `_` for each `-`.
pub const ITEM_PREFIX: &str = "eks_addon_";
/// The value that leaves an add-on to others.
const KEEP: &str = "keep";

#[derive(Clone, Default, PartialEq)]
pub struct EksAddon {
    pub name: String,
    pub version: String,
    pub health: EksHealth,
    /// An update must repeat these two, or may lose them.
    pub role: Option<String>,
    pub configuration: Option<String>,
}

/// Its configuration can hold secrets.
impl fmt::Debug for EksAddon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Addon({} {})", self.name, self.version)
    }
}

/// A version of an add-on that EKS has for some version of Kubernetes.
#[derive(Debug, Clone, PartialEq)]
pub struct Offer {
    pub version: String,
    pub is_default: bool,
}

pub fn item_of(addon: &str) -> String {
    format!("{ITEM_PREFIX}{}", addon.replace('-', "_"))
}

/// The items that are set, each under its usual spelling.
pub fn pins(items: &Strings) -> Strings {
    let keys = items.keys().filter(|key| key.starts_with(ITEM_PREFIX));
    keys.filter_map(|key| Some((key.replace('-', "_"), item(items, key)?.to_owned()))).collect()
}

impl EksAddon {
    /// The version that its item asks for.
    pub fn pinned_version(&self, items: &Strings) -> Option<String> {
        pins(items).remove(&item_of(&self.name)).filter(|version| version != KEEP)
    }

    fn is_kept(&self, items: &Strings) -> bool {
        pins(items).get(&item_of(&self.name)).is_some_and(|version| version == KEEP)
    }

    /// Whether `clm` answers for its version and its health.
    pub fn is_managed(&self, items: &Strings) -> bool {
        self.pinned_version(items).is_some() || item(items, kube_version::ITEM).is_some() && !self.is_kept(items)
    }

    /// The version to update it to, if any. `offers` are those for `kubernetes`.
    pub fn next_version(
        &self,
        offers: &[Offer],
        items: &Strings,
        kubernetes: KubeVersion,
    ) -> Result<Option<String>, Box<Finding>> {
        let name = &self.name;
        let key = item_of(&self.name);
        let refuse = |detail: String| {
            let remedy = match offers {
                [] => "remove the add-on, or wait until EKS has a version".to_owned(),
                _ => format!("set {key} to one of {}", list_briefly(offers.iter().map(|offer| &offer.version))),
            };
            Err(Box::new(Check::EKS_ADDON.finds("EKS add-on", name, detail, remedy)))
        };
        let is_offered = |version: &str| offers.iter().any(|offer| offer.version == version);
        let wanted = match (self.pinned_version(items), offers.iter().find(|offer| offer.is_default)) {
            (Some(pinned), _) if is_offered(&pinned) => pinned,
            (Some(pinned), _) => return refuse(format!("has no version {pinned} for Kubernetes {kubernetes}")),
            (None, Some(default))
                if !self.is_kept(items) && (!is_offered(&self.version) || self.lags_behind(&default.version)) =>
            {
                default.version.clone()
            }
            (None, _) if is_offered(&self.version) => self.version.clone(),
            (None, _) if offers.is_empty() => return refuse(format!("has no version for Kubernetes {kubernetes}")),
            (None, _) => return refuse(format!("is at {}, which is not for Kubernetes {kubernetes}", self.version)),
        };
        let must_repeat = self.health.state == EksState::UpdateFailed && !self.is_kept(items);
        Ok((wanted != self.version || must_repeat).then_some(wanted))
    }

    /// kube-proxy is a part of Kubernetes, and follows its minor version.
    fn lags_behind(&self, version: &str) -> bool {
        let minor = |text: &str| text.parse::<KubeVersion>().ok().map(|version| version.minor);
        self.name == "kube-proxy" && minor(&self.version) < minor(version)
    }
}
