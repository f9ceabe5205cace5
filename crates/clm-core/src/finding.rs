//! What the check before an upgrade looks for, and what it finds.

use std::fmt;

use serde::Serialize;

/// From the least serious to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Warns,
    /// The check could not look.
    Unknown,
    Blocks,
}

/// What is looked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Check {
    pub name: &'static str,
    pub blocks: bool,
}

impl Check {
    pub const ACCESS: Self = Self::blocking("access");
    pub const VERSION: Self = Self::blocking("version");
    pub const POOL: Self = Self::blocking("pool");
    pub const KUBELET_SKEW: Self = Self::blocking("kubelet-skew");
    pub const KUBE_PROXY_SKEW: Self = Self::blocking("kube-proxy-skew");
    pub const REMOVED_API: Self = Self::blocking("removed-api");
    pub const BUDGET: Self = Self::blocking("budget");
    pub const RESTART: Self = Self::blocking("restart");
    pub const EKS_ADDON: Self = Self::blocking("eks-addon");
    pub const EKS_NODE_GROUP: Self = Self::blocking("eks-node-group");
    pub const REMOVED_API_CALL: Self = Self::warning("removed-api-call");
    pub const EKS_INSIGHT: Self = Self::warning("eks-insight");
    pub const INTERRUPTION: Self = Self::warning("interruption");
    pub const DO_NOT_DISRUPT: Self = Self::warning("do-not-disrupt");
    pub const LOCAL_DATA: Self = Self::warning("local-data");
    pub const ROOM: Self = Self::warning("room");
    pub const ADDRESSES: Self = Self::warning("addresses");

    pub(crate) const ALL: [Self; 17] = [
        Self::ACCESS,
        Self::VERSION,
        Self::POOL,
        Self::KUBELET_SKEW,
        Self::KUBE_PROXY_SKEW,
        Self::REMOVED_API,
        Self::BUDGET,
        Self::RESTART,
        Self::EKS_ADDON,
        Self::EKS_NODE_GROUP,
        Self::REMOVED_API_CALL,
        Self::EKS_INSIGHT,
        Self::INTERRUPTION,
        Self::DO_NOT_DISRUPT,
        Self::LOCAL_DATA,
        Self::ROOM,
        Self::ADDRESSES,
    ];

    const fn blocking(name: &'static str) -> Self {
        Self { name, blocks: true }
    }

    const fn warning(name: &'static str) -> Self {
        Self { name, blocks: false }
    }

    /// `object` is a name, or `namespace/name`. `detail` is the rest of a sentence that begins with it.
    pub fn finds(self, kind: &str, object: impl ToString, detail: impl ToString, remedy: impl ToString) -> Finding {
        Finding {
            level: if self.blocks { Level::Blocks } else { Level::Warns },
            check: self.name,
            kind: kind.to_owned(),
            object: object.to_string(),
            detail: detail.to_string(),
            remedy: remedy.to_string(),
            waived: false,
            stops_update: self.blocks,
            can_be_waived: true,
        }
    }

    /// `what` could not be read.
    pub fn could_not_look(self, what: impl ToString, why: impl fmt::Display, remedy: &str) -> Finding {
        Finding { level: Level::Unknown, ..self.finds("", what, format!("could not be checked: {why}"), remedy) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub level: Level,
    pub check: &'static str,
    pub kind: String,
    pub object: String,
    pub detail: String,
    pub remedy: String,
    pub waived: bool,
    /// It blocks, or might have if the check could have looked.
    #[serde(skip)]
    pub stops_update: bool,
    /// False if the update would fail all the same.
    #[serde(skip)]
    pub can_be_waived: bool,
}

impl Finding {
    /// The entry of [`WAIVERS_ITEM`] for just this finding.
    pub fn waiver(&self) -> String {
        if self.level == Level::Unknown { self.check.to_owned() } else { format!("{}:{}", self.check, self.object) }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{} {} {}", self.kind, self.object, self.detail).trim_start())
    }
}
