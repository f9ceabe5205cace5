//! What the controller and `clm-agent` tell each other, in two annotations on a Node.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Blocker, Cause, DrainOrder, DrainReport, DrainScope, DrainStage};
use crate::node::{Node, NodePatch};
use crate::settings::DrainSettings;
use crate::time::{self, Alarm};
use crate::{Strings, marks};

/// An agent that knows only format 1 would ignore `scope` and local volumes. It ignores this format as a whole.
const FORMAT: u32 = 2;
/// All of a Node's annotations together may have 256 KiB.
const MOST_BLOCKERS: usize = 20;
/// An agent whose own node has just been drained has to be scheduled and started first.
const SILENCE: Duration = Duration::from_secs(10 * 60);

/// The controller's request to drain one Node, in the annotation `clm/grant`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DrainRequest {
    format: u32,
    /// A copy on another Node, or on a later one of the same name, grants nothing.
    uid: String,
    /// The drain's settings, as config items.
    items: Strings,
    #[serde(default)]
    scope: DrainScope,
    /// The controller decides whether a workload that has stalled is passed by, and has not said yes.
    #[serde(default)]
    awaits_workloads: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminate: Option<Termination>,
}

/// Permission for one call. The agent takes it off the Node first, since a second would shrink the group twice.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Termination {
    pub decrement: bool,
    /// Soon afterwards the controller takes it not to have happened.
    pub until: Timestamp,
}

impl DrainRequest {
    pub fn new(order: &DrainOrder) -> Self {
        Self {
            format: FORMAT,
            uid: order.node.uid.clone(),
            items: order.settings.clone().into_items(),
            scope: order.scope.clone(),
            awaits_workloads: order.awaits_workloads,
            terminate: None,
        }
    }

    /// It holds only while the controller keeps the Node cordoned.
    pub fn on(node: &Node) -> Option<Self> {
        let request: Self = serde_json::from_str(node.annotations.get(marks::GRANT)?).ok()?;
        ((1..=FORMAT).contains(&request.format) && request.uid == node.uid && marks::is_draining(node))
            .then_some(request)
    }

    pub fn order(&self, node: &Node) -> Option<DrainOrder> {
        let order = DrainOrder::of_roll(node.clone(), DrainSettings::default().with_items(&self.items).ok()?);
        Some(DrainOrder { scope: self.scope.clone(), awaits_workloads: self.awaits_workloads, ..order })
    }

    pub fn with(&self, terminate: Option<Termination>) -> Self {
        Self { terminate, ..self.clone() }
    }

    pub fn put_on(&self, node: &Node) -> Option<NodePatch> {
        marks::annotate(node, marks::GRANT, &serde_json::to_string(self).ok()?)
    }
}

/// The agent's account of a drain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentReport {
    report: DrainReport,
    stalled_since: Option<Timestamp>,
    /// Why its last termination failed.
    pub refusal: Option<String>,
}

impl AgentReport {
    pub fn new(mut report: DrainReport, refusal: Option<String>) -> Self {
        report.blockers.sort_by_key(|blocker| blocker.cause.is_lasting());
        report.blockers.truncate(MOST_BLOCKERS);
        let stalled_since = report.stalled_since.take();
        Self { report, stalled_since, refusal }
    }

    pub fn on(node: &Node) -> Option<Self> {
        let account: Self = serde_json::from_str(node.annotations.get(marks::AGENT_REPORT)?).ok()?;
        (account.report.node == node.name).then_some(account)
    }

    pub fn report(self) -> DrainReport {
        DrainReport { stalled_since: self.stalled_since, ..self.report }
    }

    pub fn put_on(&self, node: &Node) -> Option<NodePatch> {
        marks::annotate(node, marks::AGENT_REPORT, &serde_json::to_string(self).ok()?)
    }
}

/// The controller's side of the drains that `clm-agent` carries out.
#[derive(Debug, Default)]
pub struct AgentDrains {
    /// When each Node was first seen with a request, by UID.
    asked: BTreeMap<String, Timestamp>,
    wake_at: Option<Timestamp>,
}

impl AgentDrains {
    /// Adds the patches that put the orders on their Nodes. A request goes again with the cordon.
    pub fn request(orders: impl Iterator<Item = DrainOrder>, patches: &mut Vec<NodePatch>) {
        for order in orders {
            let earlier = DrainRequest::on(&order.node);
            let is_needed = earlier.is_some() || order.scope != DrainScope::Nothing;
            if is_needed && patches.iter().all(|patch| patch.name != order.node.name) {
                let termination = earlier.and_then(|request| request.terminate);
                patches.extend(DrainRequest::new(&order).with(termination).put_on(&order.node));
            }
        }
    }

    /// The agent's report on each Node that has a request, or one in its place while it gives none in time.
    pub fn reports(&mut self, nodes: &[Node], now: Timestamp) -> Vec<DrainReport> {
        let orders: Vec<DrainOrder> = nodes.iter().filter_map(|node| DrainRequest::on(node)?.order(node)).collect();
        self.asked.retain(|uid, _| orders.iter().any(|order| order.node.uid == *uid));
        let mut alarm = Alarm::at(now);
        let report = |order: &DrainOrder| {
            let asked = *self.asked.entry(order.node.uid.clone()).or_insert(now);
            report_on(order, asked, &mut alarm)
        };
        let reports = orders.iter().map(report).collect();
        self.wake_at = alarm.next;
        reports
    }

    pub fn wake_at(&self) -> Option<Timestamp> {
        self.wake_at
    }
}

fn report_on(DrainOrder { node, settings, .. }: &DrainOrder, asked: Timestamp, alarm: &mut Alarm) -> DrainReport {
    let started = marks::time(node, marks::DRAIN_START).unwrap_or(asked);
    let deadline = time::after(asked, SILENCE).min(time::after(started, settings.timeout));
    let mut report =
        AgentReport::on(node).map_or_else(|| DrainReport::new(&node.name, started, deadline), AgentReport::report);
    // An agent that lives says so itself at the deadline.
    let end =
        if report.stage == DrainStage::Starting { report.deadline } else { time::after(report.deadline, SILENCE) };
    if !report.stage.is_over() && alarm.reached(end) {
        let message = "clm-agent does not report on the node; it must run, and be as new as the controller";
        let cause = Cause::Refused { message: message.to_owned() };
        report.stage = DrainStage::TimedOut;
        report.blockers = vec![Blocker::new("any pod".to_owned(), cause, asked)];
    }
    report
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requested(text: &str) -> Node {
        let annotations = [(marks::OWNED, "cordon,draining"), (marks::GRANT, text)];
        let annotations = annotations.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        Node { uid: "1".to_owned(), unschedulable: true, annotations, ..Node::default() }
    }

    #[test]
    fn format_1_is_read_and_holds_only_on_its_own_cordoned_node() {
        let text = r#"{"format":1,"uid":"1","items":{"drain_force":"true"},
            "terminate":{"decrement":true,"until":"2027-03-01T00:00:00Z"}}"#;
        let node = requested(text);
        let request = DrainRequest::on(&requested(text)).unwrap();
        assert!(request.order(&node).unwrap().settings.force && request.terminate.unwrap().decrement);
        assert_eq!(DrainRequest::on(&Node { uid: "2".to_owned(), ..node.clone() }), None);
        assert_eq!(DrainRequest::on(&Node { unschedulable: false, ..node }), None);
        assert_eq!(DrainRequest::on(&requested(&text.replace(":1,", ":3,"))), None);
    }

    #[test]
    fn the_settings_arrive_whole() {
        let items = [("drain_timeout", "1h30m"), ("drain_job_grace", "0s"), ("drain_surge_single_replicas", "yes")];
        let items = items.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        let order = DrainOrder::of_roll(requested(""), DrainSettings::default().with_items(&items).unwrap());
        let order = DrainOrder { scope: DrainScope::OnePod("7".to_owned()), ..order };
        assert_eq!(DrainRequest::new(&order).order(&order.node), Some(order));
    }
}
