//! What `clm` needs to know of pods and of their disruption budgets.

use jiff::Timestamp;

use crate::Strings;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    Pending,
    #[default]
    Running,
    /// Succeeded or failed.
    Finished,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Owner {
    pub kind: String,
    pub name: String,
    pub uid: String,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Empty until it is scheduled.
    pub node: String,
    pub labels: Strings,
    /// Its controller.
    pub owner: Option<Owner>,
    pub phase: Phase,
    pub ready: bool,
    /// It fits on no node, or a container keeps crashing or cannot be started.
    pub failing: bool,
    pub created: Timestamp,
    /// For a terminating pod, when its grace period ends.
    pub deadline: Option<Timestamp>,
    pub mirror: bool,
    /// It has one of the system priority classes.
    pub critical: bool,
    pub do_not_disrupt: bool,
    /// It asks for its replacement to be ready before it goes.
    pub wants_surge: bool,
    pub has_local_data: bool,
    /// Names of its persistent volume claims.
    pub claims: Vec<String>,
}

impl Pod {
    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.kind == kind)
    }

    /// It belongs to its node, so a drain leaves it running.
    pub fn stays(&self) -> bool {
        self.mirror || self.is_owned_by("DaemonSet")
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Requirement {
    In(String, Vec<String>),
    NotIn(String, Vec<String>),
    Exists(String),
    Absent(String),
}

/// A label selector. An empty one selects everything.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Selector(pub Vec<Requirement>);

impl Selector {
    pub fn matches(&self, labels: &Strings) -> bool {
        self.0.iter().all(|requirement| match requirement {
            Requirement::In(key, values) => labels.get(key).is_some_and(|value| values.contains(value)),
            Requirement::NotIn(key, values) => !labels.get(key).is_some_and(|value| values.contains(value)),
            Requirement::Exists(key) => labels.contains_key(key),
            Requirement::Absent(key) => !labels.contains_key(key),
        })
    }
}

impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let terms = self.0.iter().map(|requirement| match requirement {
            Requirement::In(key, values) => format!("{key} in ({})", values.join(",")),
            Requirement::NotIn(key, values) => format!("{key} notin ({})", values.join(",")),
            Requirement::Exists(key) => key.clone(),
            Requirement::Absent(key) => format!("!{key}"),
        });
        f.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

/// A PodDisruptionBudget, with the numbers of its status.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Budget {
    pub namespace: String,
    pub name: String,
    pub resource_version: String,
    /// `None` selects nothing.
    pub selector: Option<Selector>,
    /// The status has caught up with the spec.
    pub observed: bool,
    pub allowed: i32,
    pub healthy: i32,
    pub required: i32,
    pub expected: i32,
    /// `unhealthyPodEvictionPolicy: AlwaysAllow`.
    pub frees_unready: bool,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace == pod.namespace && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }

    /// It asks for every pod to be up, so waiting does not help.
    pub fn never_allows(&self) -> bool {
        self.observed && self.allowed <= 0 && self.expected > 0 && self.required >= self.expected
    }

    pub fn is_met(&self) -> bool {
        self.healthy >= self.required
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}
