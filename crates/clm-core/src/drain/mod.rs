//! The drain planner: which pod to evict now, over all the nodes that are being drained.
//!
//! It is told of every change to the pods and the budgets, so it evicts the moment a budget allows it. Timers are only
//! a fallback for a watch that is behind.

mod force;
mod node;
mod pace;
mod report;
pub mod request;
mod verdict;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use report::{Blocker, Cause, DrainReport, DrainStage};
pub use verdict::{Forecast, forecast, losses, must_leave};

use crate::node::Node;
use crate::settings::DrainSettings;
use crate::time::Alarm;
use crate::workload::{Budget, Pod, Selector, Workload};

/// A cordoned node that is to be emptied.
#[derive(Debug, Clone, PartialEq)]
pub struct DrainOrder {
    pub node: Node,
    pub settings: DrainSettings,
    pub protections: Protections,
    pub scope: DrainScope,
    /// A workload whose replacements have stalled is waited for beyond `ready_timeout`. A roll's health check decides.
    pub awaits_workloads: bool,
    /// From then on no workload is waited for, since the machine is about to end anyway.
    pub hurry_at: Option<Timestamp>,
}

impl DrainOrder {
    pub fn new(node: Node, settings: DrainSettings) -> Self {
        let protections = Protections::default();
        Self { node, settings, protections, scope: DrainScope::All, awaits_workloads: false, hurry_at: None }
    }

    /// The machine ends after the drain.
    pub fn of_roll(node: Node, settings: DrainSettings) -> Self {
        let protections = Protections {
            local_volumes: !settings.allow_local_volume_loss,
            annotated_nodes: true,
            ..Protections::default()
        };
        Self { protections, awaits_workloads: true, ..Self::new(node, settings) }
    }
}

/// What a drain must not lose.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Protections {
    pub ownerless_pods: bool,
    pub empty_dirs: bool,
    pub local_volumes: bool,
    /// A Node with the annotation `karpenter.sh/do-not-disrupt`.
    pub annotated_nodes: bool,
}

impl Protections {
    /// The flags of `clm drain` without which the pod is not evicted.
    pub fn missing_flags(self, pod: &Pod) -> Option<String> {
        if !must_leave(pod) || pod.deadline.is_some() || pod.detached_from.is_some() {
            return None;
        }
        let needs = [
            (self.ownerless_pods && pod.owner.is_none(), "--force"),
            (self.empty_dirs && pod.has_local_data, "--delete-emptydir-data"),
        ];
        let flags: Vec<&str> = needs.into_iter().filter_map(|(is_needed, flag)| is_needed.then_some(flag)).collect();
        (!flags.is_empty()).then(|| flags.join(" and "))
    }
}

/// Which of the node's pods may go now.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrainScope {
    #[default]
    All,
    /// By UID.
    OnePod(String),
    Nothing,
}

#[derive(Default)]
pub struct DrainInput<'a> {
    /// A budget goes to the first node that needs it, so that one node empties first.
    pub orders: &'a [DrainOrder],
    /// By node. A node whose pods have not been listed yet is absent.
    pub pods: BTreeMap<&'a str, &'a [Pod]>,
    /// By namespace, likewise.
    pub budgets: BTreeMap<&'a str, &'a [Budget]>,
    /// All the pods of the namespaces that [`DrainDecision::namespaces`] has named, likewise.
    pub namespaces: BTreeMap<&'a str, &'a [Pod]>,
    /// The API server's words, if it forbids watching pods.
    pub denial: Option<&'a str>,
}

/// Each is answered with [`DrainPlanner::record`].
#[derive(Debug, Clone, PartialEq)]
pub enum DrainAction {
    Evict(Pod),
    /// Read the spec of its workload.
    ReadWorkload(Pod),
    /// Find what speaks against running its replacement beside it.
    CheckSurge(Pod),
    /// Take it from its ReplicaSet, which then starts a replacement. It stays in its Service and its budget.
    Detach(Pod),
    /// Give it back.
    Reattach(Pod),
    ListLocalVolumes(Pod),
    /// Delete a pod that is not Ready from a quarantined node. Its budget refuses an eviction, and loses nothing.
    Discard(Pod),
    ListSiblings {
        pod: Pod,
        selectors: Vec<Selector>,
    },
    Force {
        pod: Pod,
        cause: Cause,
    },
    /// `except` has the namespace and name of the claims of pods that stay. Their volumes are not waited for.
    ListVolumes {
        node: String,
        except: Vec<(String, String)>,
    },
}

impl DrainAction {
    /// The pod that it takes down or replaces, if any.
    pub fn victim(&self) -> Option<&Pod> {
        match self {
            Self::Evict(pod) | Self::Detach(pod) | Self::Force { pod, .. } => Some(pod),
            _ => None,
        }
    }

    fn pod(&self) -> Option<&Pod> {
        match self {
            Self::Evict(pod)
            | Self::ReadWorkload(pod)
            | Self::CheckSurge(pod)
            | Self::Detach(pod)
            | Self::Reattach(pod)
            | Self::ListLocalVolumes(pod)
            | Self::Discard(pod)
            | Self::ListSiblings { pod, .. }
            | Self::Force { pod, .. } => Some(pod),
            Self::ListVolumes { .. } => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    /// It was done, or nothing speaks against it.
    Accepted,
    /// No such pod, or no such workload, exists any more.
    Gone,
    /// It cannot be done for this reason, and asking again would not help.
    Impossible(String),
    /// The credentials lack the right.
    Forbidden(String),
    Refused {
        message: String,
        retry_after: Option<Duration>,
    },
    /// It may or may not have been done.
    Failed(String),
    Workload(Workload),
    Siblings(Vec<Pod>),
    Volumes(Vec<String>),
}

#[derive(Debug, Default)]
pub struct DrainDecision {
    pub actions: Vec<DrainAction>,
    /// One for each order.
    pub reports: Vec<DrainReport>,
    /// The namespaces whose pods have to be watched, to count those of a workload.
    pub namespaces: BTreeSet<String>,
    /// Each is given once.
    pub warnings: Vec<String>,
    /// Likewise, each with the pod that it is about. It holds only while that pod blocks.
    pub blocker_warnings: Vec<(String, String)>,
    pub wake_at: Option<Timestamp>,
}

/// Remembers what has been asked. Losing it loses nothing: what matters is marked on the nodes and the pods.
#[derive(Debug, Default)]
pub struct DrainPlanner {
    nodes: BTreeMap<String, node::Drain>,
    pace: pace::Pace,
    workloads: workloads::Workloads,
}

/// One node's part in one run of the planner.
struct DrainPass<'a> {
    order: &'a DrainOrder,
    input: &'a DrainInput<'a>,
    pace: &'a mut pace::Pace,
    decision: &'a mut DrainDecision,
    alarm: &'a mut Alarm,
}

impl<'a> DrainPass<'a> {
    fn budgets(&self, pod: &Pod) -> Option<&'a [Budget]> {
        self.input.budgets.get(pod.namespace.as_str()).copied()
    }

    fn warn(&mut self, subject: &str, message: impl FnOnce() -> String) {
        if self.pace.is_news(subject) {
            self.decision.warnings.push(message());
        }
    }

    /// Sends a request about the pod, unless too many are under way. True if it does.
    fn ask(&mut self, pod: &Pod, action: impl FnOnce(Pod) -> DrainAction) -> bool {
        let is_sent = self.pace.ask(&pod.uid);
        if is_sent {
            self.decision.actions.push(action(pod.clone()));
        }
        is_sent
    }
}

impl DrainPlanner {
    pub fn plan(&mut self, input: &DrainInput, now: Timestamp) -> DrainDecision {
        self.nodes.retain(|name, drain| {
            input.orders.iter().any(|order| order.node.name == *name && order.node.uid == drain.uid)
        });
        if input.orders.is_empty() {
            self.pace.forget();
            self.workloads.forget(now);
        }
        let mut decision = DrainDecision::default();
        let mut alarm = Alarm::at(now);
        let mut workloads = self.workloads.observe(input);
        for order in input.orders {
            let drain = self.nodes.entry(order.node.name.clone()).or_insert_with(|| node::Drain::new(&order.node, now));
            let mut pass = DrainPass { order, input, pace: &mut self.pace, decision: &mut decision, alarm: &mut alarm };
            let report = drain.advance(&mut pass, &mut workloads);
            decision.reports.push(report);
        }
        for pod in self.workloads.left_behind(input.orders, &mut alarm) {
            if !self.pace.is_asking(&pod.uid) && self.pace.ask(&pod.uid) {
                decision.actions.push(DrainAction::Reattach(pod));
            }
        }
        DrainDecision { wake_at: alarm.next, ..decision }
    }

    pub fn record(&mut self, action: &DrainAction, answer: Answer, now: Timestamp) {
        if let Some(pod) = action.pod() {
            self.pace.answered(&pod.uid, &answer, now);
            self.workloads.record(action, pod, &answer, now);
        }
        let node = match action {
            DrainAction::ListVolumes { node, .. } => Some(node),
            _ => action.pod().map(|pod| &pod.node),
        };
        if let Some(drain) = node.and_then(|node| self.nodes.get_mut(node)) {
            drain.record(action, answer, now);
        }
    }
}
