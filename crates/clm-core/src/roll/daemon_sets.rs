//! The first half of a new node's proof: its DaemonSet pods that are Ready on the old nodes must be Ready on it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::observation::Observation;
use super::proof::{ProofFailure, SETTLING};
use super::recovery::comes_back;
use crate::node::Node;
use crate::time;
use crate::waiting::{Reason, Wait};
use crate::workload::Pod;

/// How many new nodes have their pods watched at once.
const CHECKED_AT_ONCE: usize = 20;
/// A DaemonSet that has made no pod for a Ready node in this time does not select it.
const ABSENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct DaemonSets {
    /// By UID, those that were seen Ready on an old node.
    pub expected: BTreeSet<String>,
    /// Those of them that an earlier new node did not get.
    elsewhere: BTreeSet<String>,
    /// The UIDs of the Nodes that have passed.
    passed: BTreeSet<String>,
    checks: BTreeMap<String, Check>,
}

#[derive(Debug)]
struct Check {
    since: Timestamp,
    /// Since when every pod that is on the node has been Ready.
    ready_since: Option<Timestamp>,
}

fn daemon_set(pod: &Pod) -> Option<&String> {
    pod.owner.as_ref().filter(|owner| owner.kind == "DaemonSet" && pod.is_alive()).map(|owner| &owner.uid)
}

impl DaemonSets {
    pub fn learn(&mut self, pods_of_old_nodes: &[&Pod], seen: &mut Observation) {
        let ready = pods_of_old_nodes.iter().copied().filter(|pod| seen.is_steady(pod));
        self.expected.extend(ready.filter_map(daemon_set).cloned());
    }

    /// Gives, by name, the new Ready nodes that have yet to pass.
    pub fn check(
        &mut self,
        nodes: &[&Node],
        timeout: Duration,
        seen: &mut Observation,
    ) -> Result<BTreeMap<String, Wait>, ProofFailure> {
        let now = seen.alarm.now;
        self.checks.retain(|uid, _| nodes.iter().any(|node| node.uid == *uid));
        let mut waits = BTreeMap::new();
        let mut late = None;
        let mut idle = BTreeSet::new();
        for node in nodes {
            if self.expected.is_empty() || self.passed.contains(&node.uid) {
                continue;
            }
            let pods = if waits.len() < CHECKED_AT_ONCE { seen.pods_on(&node.name) } else { None };
            let Some(pods) = pods else {
                waits.insert(
                    node.name.clone(),
                    Wait::new(Reason::Proof, format!("node {} has yet to be checked", node.name)),
                );
                continue;
            };
            let since = self.checks.entry(node.uid.clone()).or_insert(Check { since: now, ready_since: None }).since;
            let deadline = time::after(since, timeout);
            let problem = self.problem(node, pods, seen);
            if problem.is_none() && self.has_settled(node, pods, timeout, seen) {
                self.passed.insert(node.uid.clone());
                continue;
            }
            if problem.is_some() && !pods.iter().any(|pod| comes_back(pod) && pod.ready) {
                idle.insert(node.name.clone());
            }
            if let Some(problem) = &problem
                && seen.alarm.reached(deadline)
            {
                late.get_or_insert((node, problem.clone()));
            }
            let detail =
                problem.unwrap_or_else(|| format!("the DaemonSet pods of node {} are being watched", node.name));
            waits.insert(node.name.clone(), Wait::new(Reason::Proof, detail).until(deadline.max(now)));
        }
        let Some((node, problem)) = late else { return Ok(waits) };
        // If no node has passed, it is the configuration. Those that serve nothing can all go then.
        let mut bad_nodes = if self.passed.is_empty() { idle } else { BTreeSet::new() };
        bad_nodes.insert(node.name.clone());
        Err(ProofFailure { why: format!("after {}, {problem}", time::show(timeout)), bad_nodes })
    }

    fn is_expected(&self, pod: &Pod) -> bool {
        daemon_set(pod).is_some_and(|uid| self.expected.contains(uid))
    }

    fn absent(&self, pods: &[Pod]) -> Vec<String> {
        let present: BTreeSet<&String> = pods.iter().filter_map(daemon_set).collect();
        self.expected.iter().filter(|uid| !present.contains(uid)).cloned().collect()
    }

    fn problem(&mut self, node: &Node, pods: &[Pod], seen: &mut Observation) -> Option<String> {
        let unscheduled = if self.absent(pods).is_empty() { None } else { seen.pods_on("") };
        let unscheduled = unscheduled.into_iter().flatten().filter(|pod| pod.meant_for.as_ref() == Some(&node.name));
        let unready = pods.iter().chain(unscheduled).find(|pod| self.is_expected(pod) && !seen.is_steady(pod))?;
        self.checks.get_mut(&node.uid)?.ready_since = None;
        Some(format!("pod {} {}", unready.path(), unready.trouble()))
    }

    /// Whether the node's pods have been Ready for long enough, and no other is to come.
    fn has_settled(&mut self, node: &Node, pods: &[Pod], timeout: Duration, seen: &mut Observation) -> bool {
        let absent = self.absent(pods);
        let patience = if absent.iter().any(|uid| !self.elsewhere.contains(uid)) {
            ABSENCE.min(timeout)
        } else if self.passed.is_empty() || !absent.is_empty() {
            SETTLING
        } else {
            Duration::ZERO
        };
        if !seen.is_complete() {
            return false;
        }
        let Some(check) = self.checks.get_mut(&node.uid) else { return false };
        let has_settled = seen.alarm.elapsed(*check.ready_since.get_or_insert(seen.alarm.now), patience);
        if has_settled {
            self.elsewhere.extend(absent);
        }
        has_settled
    }
}
