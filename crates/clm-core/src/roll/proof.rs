//! The second half of a new node's proof: one pod is moved, and its replacement must become Ready on a new node.
//!
//! That pod is the *probe*. If its replacement lands elsewhere, nothing is known, and another is moved.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::observation::Observation;
use super::pool_nodes::PoolNodes;
use super::recovery::{Recovery, comes_back};
use super::{PoolRoll, Spares};
use crate::drain::{DrainReport, Protections, forecast};
use crate::node::Node;
use crate::waiting::{Reason, Wait};
use crate::workload::{Budget, Pod};
use crate::{marks, time};

/// A container with no readiness probe is Ready as it starts. The kubelet reports one that ends at once within this.
pub const SETTLING: Duration = Duration::from_secs(3);
/// How many old nodes have their pods watched.
pub const SAMPLED_NODES: usize = 10;
/// How many controllers are read, in search of one that has more than one replica.
const MOST_READS: usize = 30;
/// The scheduler prefers a new node. If so many probes land on old ones all the same, the new ones take no pods.
const MOST_MISSES: usize = 5;

/// How far a pool's new configuration has shown that it runs pods.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Proof {
    /// It has, or there is no pod to show it with.
    #[default]
    Given,
    NoNewNode,
    /// Something is under way that has to be seen to its end. No pod moves meanwhile.
    Pending(Wait),
    /// Only this pod may move. Once it has, `wait` says what its replacement is doing.
    Probing {
        node: String,
        pod: String,
        wait: Option<Wait>,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct ProofFailure {
    pub why: String,
    /// The new nodes that are to be emptied, and removed where that can be done.
    pub bad_nodes: BTreeSet<String>,
}

#[derive(Debug)]
struct Probe {
    pod: Pod,
    chosen: Timestamp,
}

#[derive(Debug, Default)]
pub struct Prover {
    /// A pod has run on a new node.
    pub has_run_pod: bool,
    probe: Option<Probe>,
    /// The UID of a moved workload's pod that is Ready on a new node, and since when that is known.
    witness: Option<(String, Timestamp)>,
    /// The old nodes that had no pod to move when they were last watched.
    empty_nodes: BTreeSet<String>,
    /// By the UID of its controller, each probe whose replacement landed on an old node.
    misses: BTreeMap<String, String>,
    /// When each pod last failed to move.
    blocked: BTreeMap<String, Timestamp>,
    /// The controllers that have had a stuck pod moved.
    freed: BTreeSet<String>,
    cordoned_since: Option<Timestamp>,
}

/// What one look at a pool goes by.
pub struct ProofInput<'a> {
    pub pool: &'a PoolRoll,
    pub nodes: &'a PoolNodes<'a>,
    /// The new nodes whose DaemonSet pods are Ready.
    pub started: Vec<&'a Node>,
    /// What the other new nodes wait for.
    pub starting: Option<Wait>,
    /// The pods of some old nodes.
    pub sample: Vec<&'a Pod>,
    /// Those of all the pools that are being rolled.
    pub all_old_nodes: &'a BTreeSet<&'a str>,
    pub recovery: &'a Recovery,
    pub drains: &'a [DrainReport],
}

fn owner_uid(pod: &Pod) -> &str {
    pod.owner.as_ref().map_or("", |owner| &owner.uid)
}

/// A pod that tolerates the cordon cannot be steered to a new node.
fn is_movable(pod: &Pod) -> bool {
    comes_back(pod) && pod.is_alive() && !pod.tolerates_cordon
}

impl Prover {
    pub fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    /// The pods of some old nodes, those that have pods to move first. `None` until they are listed.
    pub fn sample<'a>(&mut self, nodes: &PoolNodes, seen: &mut Observation<'a>) -> Option<Vec<&'a Pod>> {
        let mut old: Vec<&Node> =
            nodes.old.iter().copied().filter(|node| node.is_ready() && !marks::is_protected(node)).collect();
        loop {
            old.sort_by_key(|node| (self.empty_nodes.contains(&node.name), !marks::is_draining(node)));
            let lists: Vec<_> = old.iter().take(SAMPLED_NODES).map(|node| seen.pods_on(&node.name)).collect();
            let lists: Vec<&[Pod]> = lists.into_iter().collect::<Option<_>>()?;
            let has_pods = |pods: &[Pod]| pods.iter().any(|pod| is_movable(pod) && pod.ready);
            for (node, pods) in old.iter().zip(&lists) {
                if has_pods(pods) {
                    self.empty_nodes.remove(&node.name);
                } else {
                    self.empty_nodes.insert(node.name.clone());
                }
            }
            if lists.iter().any(|pods| has_pods(pods)) || old.iter().all(|node| self.empty_nodes.contains(&node.name)) {
                return Some(lists.into_iter().flatten().collect());
            }
        }
    }

    /// `None` while something that it needs has yet to be read.
    pub fn assess(&mut self, input: &ProofInput, seen: &mut Observation) -> Option<Result<Proof, ProofFailure>> {
        let ProofInput { pool, nodes, started, .. } = input;
        let settling = self.await_witness(input, seen);
        if self.has_run_pod || nodes.old.is_empty() {
            return Some(Ok(settling.map_or(Proof::Given, Proof::Pending)));
        }
        if started.is_empty() && nodes.spares != Spares::OnDemand {
            return Some(Ok(input.starting.clone().map_or(Proof::NoNewNode, Proof::Pending)));
        }
        // With no probe under way, these are from a drain before this one. Their pods may yet give the proof.
        let unrecovered = input.recovery.moved_by(&pool.name).find_map(|workload| workload.wait(pool));
        let starting = if started.is_empty() { input.starting.clone() } else { None };
        let wait = settling.or(unrecovered).or(starting);
        let wait = wait.map(|wait| Wait { reason: Reason::Proof, ..wait });
        self.follow_probe(input, wait.is_some(), seen)?;
        if self.probe.is_none() {
            if let Some(wait) = wait {
                return Some(Ok(Proof::Pending(wait)));
            }
            let mut candidates = input.sample.clone();
            candidates.retain(|pod| is_movable(pod) && seen.is_steady(pod) && nodes.may_probe_with(pod, started));
            if candidates.is_empty() {
                return Some(Ok(Proof::Given));
            }
            if let Some(outcome) = self.await_schedulable_node(input, seen) {
                return Some(outcome);
            }
            candidates.retain(|pod| !self.misses.contains_key(owner_uid(pod)));
            if candidates.is_empty() || self.misses.len() >= MOST_MISSES {
                let why = format!("no new node takes pods: {}", crate::list_briefly(self.misses.values()));
                return Some(Err(ProofFailure { why, bad_nodes: nodes.newest() }));
            }
            let pod = self.choose(&candidates, input, seen)?.clone();
            self.probe = Some(Probe { pod, chosen: seen.alarm.now });
        }
        let Probe { pod, .. } = self.probe.as_ref()?;
        Some(Ok(Proof::Probing { node: pod.node.clone(), pod: pod.uid.clone(), wait }))
    }

    /// Looks for a pod of a moved workload on a new node. Gives a wait while one has only just become Ready.
    fn await_witness(&mut self, input: &ProofInput, seen: &mut Observation) -> Option<Wait> {
        let running = input.recovery.moved_by(&input.pool.name).flat_map(|workload| &workload.running);
        let found: Vec<_> = running.filter(|(_, node)| input.started.iter().any(|new| new.name == **node)).collect();
        self.witness.take_if(|(witness, _)| found.iter().all(|(uid, _)| *uid != witness));
        if self.has_run_pod {
            return None;
        }
        let (uid, node) = found.first()?;
        let (_, since) = self.witness.get_or_insert(((*uid).clone(), seen.alarm.now));
        let until = time::after(*since, SETTLING);
        self.has_run_pod = seen.alarm.reached(until);
        if self.has_run_pod {
            self.probe = None;
            return None;
        }
        Some(Wait::new(Reason::Proof, format!("a moved pod has just become Ready on node {node}")).until(until))
    }

    /// Ends the probe once it has shown nothing, or if its pod cannot be moved for now.
    fn follow_probe(&mut self, input: &ProofInput, is_awaited: bool, seen: &mut Observation) -> Option<()> {
        let Some(Probe { pod, chosen }) = &self.probe else { return Some(()) };
        let is_there = seen.pods_in(&pod.namespace)?.iter().any(|other| other.uid == pod.uid && other.is_alive());
        let has_node = input.nodes.old.iter().any(|node| node.name == pod.node && node.is_ready());
        if is_there && has_node {
            let blockers = input.drains.iter().flat_map(|report| &report.blockers);
            let is_blocked = blockers.filter(|it| it.until.is_none()).any(|blocker| blocker.pod == pod.path());
            if is_blocked && seen.alarm.elapsed(*chosen, input.pool.settings.stall_timeout) {
                self.blocked.insert(pod.uid.clone(), seen.alarm.now);
                self.probe = None;
            }
        } else if !is_awaited || !has_node {
            let own = seen.pods_in(&pod.namespace)?.iter().filter(|other| other.owner == pod.owner && other.is_alive());
            let replacement = own.max_by_key(|other| other.created).filter(|other| other.created > pod.created);
            if let Some(other) =
                replacement.filter(|other| pod.ready && input.all_old_nodes.contains(other.node.as_str()))
            {
                let miss = format!("the replacement of pod {} went to the old node {}", pod.path(), other.node);
                self.misses.insert(owner_uid(pod).to_owned(), miss);
            }
            self.probe = None;
        }
        Some(())
    }

    /// No pod is moved while every new node is cordoned.
    fn await_schedulable_node(
        &mut self,
        input: &ProofInput,
        seen: &mut Observation,
    ) -> Option<Result<Proof, ProofFailure>> {
        let all_cordoned =
            input.nodes.spares != Spares::OnDemand && input.started.iter().all(|node| node.unschedulable);
        if !all_cordoned {
            self.cordoned_since = None;
            return None;
        }
        let since = *self.cordoned_since.get_or_insert(seen.alarm.now);
        let deadline = time::after(since, input.pool.settings.health_timeout);
        let why = format!("the new node {} is cordoned, so no pod can prove it", input.started.first()?.name);
        Some(if seen.alarm.reached(deadline) {
            Err(ProofFailure { why, bad_nodes: BTreeSet::new() })
        } else {
            Ok(Proof::Pending(Wait::new(Reason::Proof, why).until(deadline)))
        })
    }

    /// The pod whose loss hurts least.
    fn choose<'a>(
        &mut self,
        candidates: &[&'a Pod],
        input: &ProofInput<'a>,
        seen: &mut Observation,
    ) -> Option<&'a Pod> {
        let budgets = seen.all_budgets()?;
        let siblings = |pod: &'a Pod| {
            input.sample.iter().copied().filter(move |other| other.owner == pod.owner && is_movable(other))
        };
        let mut copies: BTreeMap<&str, u32> = BTreeMap::new();
        for pod in candidates {
            let healthy = budgets.iter().filter(|budget| budget.covers(pod)).map(|budget: &Budget| budget.healthy);
            let in_sample = siblings(pod).filter(|other| other.ready).count() as u32;
            copies.insert(owner_uid(pod), in_sample.max(healthy.max().unwrap_or_default().unsigned_abs()));
        }
        // The other replicas may be on nodes that are not watched.
        if copies.values().all(|count| *count == 1) {
            for pod in candidates.iter().filter(|pod| siblings(pod).count() == 1).take(MOST_READS) {
                if let Some(Some(replicas)) = seen.replicas(&pod.namespace, pod.owner.as_ref()?) {
                    copies.insert(owner_uid(pod), replicas);
                }
            }
        }
        if !seen.is_complete() {
            return None;
        }
        let best = candidates.iter().copied().min_by_key(|pod| {
            let outlook = forecast(pod, budgets, &input.pool.drain, Protections::default(), seen.alarm.now);
            let copies = copies[owner_uid(pod)];
            let is_on_cordoned_node =
                input.nodes.old.iter().any(|node| node.name == pod.node && marks::is_draining(node));
            (
                self.blocked.get(&pod.uid).copied(),
                outlook.blocked_by.is_some(),
                copies <= 1,
                pod.has_local_data || !pod.claims.is_empty(),
                // It would not show that the pod network works.
                pod.host_network,
                pod.critical,
                !is_on_cordoned_node,
                Reverse(copies),
                input.nodes.place_in_line(&pod.node),
            )
        })?;
        // A pod of the same workload may be stuck on a node of an abandoned image. Moving that one first costs nothing.
        let stuck = siblings(best).find(|other| !other.ready && input.nodes.may_probe_with(other, &input.started));
        Some(stuck.filter(|other| self.freed.insert(owner_uid(other).to_owned())).unwrap_or(best))
    }
}
