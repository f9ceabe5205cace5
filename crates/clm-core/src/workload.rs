//! What `clm` needs to know of pods, of their controllers and of their disruption budgets.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use crate::selector::{Requirement, Selector};
use crate::time::Alarm;
use crate::{Strings, time};

/// A Deployment's ReplicaSet selects its pods by this label.
pub const HASH_LABEL: &str = "pod-template-hash";
/// It holds the value of [`HASH_LABEL`] while a drain has the pod detached from its ReplicaSet.
pub const DETACHED_LABEL: &str = "clm/detached";
/// The name of that ReplicaSet.
pub const DETACHED_FROM: &str = "clm/detached-from";
/// The Pod that upgrades a host has this label, and is in this namespace.
pub const UPGRADE_LABEL: &str = "clm/upgrade";
pub const UPGRADE_NAMESPACE: &str = "kube-system";
/// A pod that has restarted may be Ready only between two crashes. After this long it is believed.
const STEADY_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PodPhase {
    Pending,
    #[default]
    Running,
    /// Succeeded or failed.
    Finished,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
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
    pub phase: PodPhase,
    pub ready: bool,
    /// It fits on no node, or a container keeps crashing or cannot be started.
    pub failing: bool,
    /// When it last turned Ready or unready, or came to its node, or else when it was made.
    pub ready_changed: Timestamp,
    pub restarts: u32,
    /// What its status says keeps it from running, such as `ImagePullBackOff`.
    pub reason: Option<String>,
    /// The node that a DaemonSet has made it for.
    pub meant_for: Option<String>,
    pub host_network: bool,
    /// It can be scheduled on a node that is cordoned.
    pub tolerates_cordon: bool,
    pub finalizers: Vec<String>,
    /// The name of the ReplicaSet that a drain has detached it from.
    pub detached_from: Option<String>,
    pub created: Timestamp,
    /// For a terminating pod, when its grace period ends.
    pub deadline: Option<Timestamp>,
    pub mirror: bool,
    /// It has one of the system priority classes.
    pub critical: bool,
    /// Until when its annotation `karpenter.sh/do-not-disrupt` protects it. `true` does so for ever.
    pub protected_until: Option<Timestamp>,
    /// It asks for its replacement to be ready before it goes.
    pub wants_surge: bool,
    pub has_local_data: bool,
    /// Names of its persistent volume claims.
    pub claims: Vec<String>,
}

impl Pod {
    pub fn is_protected(&self, alarm: &mut Alarm) -> bool {
        self.protected_until.is_some_and(|until| until == Timestamp::MAX || !alarm.reached(until))
    }

    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.kind == kind)
    }

    /// It belongs to its node, so a drain leaves it running.
    pub fn stays(&self) -> bool {
        let upgrades_host = self.namespace == UPGRADE_NAMESPACE && self.labels.contains_key(UPGRADE_LABEL);
        self.mirror || self.is_owned_by("DaemonSet") || upgrades_host
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// It has neither finished nor been deleted.
    pub fn is_alive(&self) -> bool {
        self.deadline.is_none() && self.phase != PodPhase::Finished
    }

    pub fn is_serving(&self) -> bool {
        self.ready && self.is_alive()
    }

    /// When it counts as running for good. `None` while it does not serve.
    pub fn steady_at(&self) -> Option<Timestamp> {
        let moment = if self.restarts == 0 { Timestamp::MIN } else { time::after(self.ready_changed, STEADY_AFTER) };
        self.is_serving().then_some(moment)
    }

    pub fn is_unschedulable(&self) -> bool {
        self.node.is_empty() && self.failing
    }

    /// Why it does not count as running, as the end of a sentence that begins with its name.
    pub fn trouble(&self) -> String {
        let state = match &self.reason {
            _ if self.deadline.is_some() => "does not end".to_owned(),
            Some(reason) if self.node.is_empty() => return format!("fits on no node: {reason}"),
            Some(reason) => format!("is in {reason}"),
            None if self.node.is_empty() => return "has not been scheduled".to_owned(),
            None if self.phase == PodPhase::Pending => "has not started".to_owned(),
            None if self.restarts > 0 => format!("has restarted {} times", self.restarts),
            None => "runs, and is not Ready".to_owned(),
        };
        format!("on node {} {state}", self.node)
    }

    /// Its controller. For a pod of a Deployment's ReplicaSet, the Deployment.
    pub fn workload(&self) -> Option<WorkloadName<'_>> {
        let (kind, name) = match &self.detached_from {
            Some(set) => ("ReplicaSet", set),
            None => self.owner.as_ref().map(|owner| (owner.kind.as_str(), &owner.name))?,
        };
        // A Deployment names each ReplicaSet after itself and the hash.
        let hash = self.labels.get(HASH_LABEL).or(self.labels.get(DETACHED_LABEL));
        let namespace = &self.namespace;
        Some(match hash.and_then(|hash| name.strip_suffix(hash.as_str())?.strip_suffix('-')) {
            Some(name) if kind == "ReplicaSet" => WorkloadName { namespace, kind: "Deployment", name },
            _ => WorkloadName { namespace, kind, name },
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadName<'a> {
    pub namespace: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
}

impl<'a> WorkloadName<'a> {
    pub fn of(namespace: &'a str, owner: &'a Owner) -> Self {
        Self { namespace, kind: &owner.kind, name: &owner.name }
    }

    /// It is of a kind whose [`Workload`] can be read.
    pub fn has_replicas(&self) -> bool {
        ["Deployment", "ReplicaSet", "StatefulSet"].contains(&self.kind)
    }
}

impl fmt::Display for WorkloadName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

/// The spec of a Deployment, StatefulSet or ReplicaSet, with its strategy in numbers of pods.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Workload {
    pub replicas: u32,
    /// 0 where its strategy has none.
    pub max_unavailable: u32,
    pub max_surge: u32,
    pub recreates: bool,
    pub paused: bool,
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
    /// It needs the scale of its pods' controllers, and Kubernetes finds none.
    pub lacks_scale: bool,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace == pod.namespace && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }

    /// It asks for every pod to be up, or cannot count them, so waiting does not help.
    pub fn never_allows(&self) -> bool {
        self.lacks_scale || self.observed && self.allowed <= 0 && self.expected > 0 && self.required >= self.expected
    }

    pub fn is_met(&self) -> bool {
        self.healthy >= self.required
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}
