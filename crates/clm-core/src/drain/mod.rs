//! The drain planner: which pod to evict now, over all the nodes that are being drained.
//!
//! It is told of every change to the pods and the budgets, so it evicts the moment a budget allows it. Timers are only
//! a fallback for a watch that is behind.

mod node;
mod pace;
mod report;
pub mod request;
mod verdict;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

pub use report::{Blocker, Cause, Report, Stage};
pub use verdict::{Forecast, forecast, losses, must_leave};

use crate::node::Node;
use crate::settings::DrainSettings;
use crate::time::Alarm;
use crate::workload::{Budget, Pod, Selector};

/// A cordoned node that is to be emptied.
#[derive(Debug, Clone, PartialEq)]
pub struct DrainOrder {
    pub node: Node,
    pub settings: DrainSettings,
}

pub struct DrainInput<'a> {
    /// A budget goes to the first node that needs it, so that one node empties first.
    pub orders: &'a [DrainOrder],
    /// By node. A node whose pods have not been listed yet is absent.
    pub pods: BTreeMap<&'a str, &'a [Pod]>,
    /// By namespace, likewise.
    pub budgets: BTreeMap<&'a str, &'a [Budget]>,
}

/// Each is answered with [`DrainPlanner::record`].
#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Evict(Pod),
    /// Have its Deployment start a replacement first.
    Replace(Pod),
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

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    /// The pod is on its way out, or its replacement on its way in.
    Accepted,
    /// No pod has that UID any more.
    Gone,
    /// The pod has no Deployment that could replace it first.
    NotApplicable,
    Refused {
        message: String,
        retry_after: Option<Duration>,
    },
    Failed(String),
    Siblings(Vec<Pod>),
    Volumes(Vec<String>),
}

#[derive(Debug, Default)]
pub struct DrainDecision {
    pub actions: Vec<Action>,
    /// One for each order.
    pub reports: Vec<Report>,
    /// Each is given once.
    pub warnings: Vec<String>,
    pub wake_at: Option<Timestamp>,
}

/// Remembers what has been asked. Losing it loses nothing: the clocks that matter are annotations on the nodes.
#[derive(Debug, Default)]
pub struct DrainPlanner {
    nodes: BTreeMap<String, node::Drain>,
    pace: pace::Pace,
}

impl DrainPlanner {
    pub fn plan(&mut self, view: &DrainInput, now: Timestamp) -> DrainDecision {
        self.nodes.retain(|name, drain| {
            view.orders.iter().any(|order| order.node.name == *name && order.node.uid == drain.uid)
        });
        if view.orders.is_empty() {
            self.pace.forget();
        }
        let mut plan = DrainDecision::default();
        let mut alarm = Alarm::at(now);
        for order in view.orders {
            let drain = self.nodes.entry(order.node.name.clone()).or_insert_with(|| node::Drain::new(&order.node, now));
            let report = drain.advance(node::DrainPass {
                order,
                view,
                pace: &mut self.pace,
                plan: &mut plan,
                alarm: &mut alarm,
            });
            plan.reports.push(report);
        }
        DrainDecision { wake_at: alarm.next, ..plan }
    }

    pub fn record(&mut self, action: &Action, answer: Answer, now: Timestamp) {
        let node = match action {
            Action::Evict(pod)
            | Action::Replace(pod)
            | Action::ListSiblings { pod, .. }
            | Action::Force { pod, .. } => {
                self.pace.answered(&pod.uid, &answer, now);
                &pod.node
            }
            Action::ListVolumes { node, .. } => node,
        };
        if let Some(drain) = self.nodes.get_mut(node) {
            drain.record(action, answer, now);
        }
    }
}
