//! Assesses one pool for the `monitor`: whether its new nodes run pods, and which of its old ones must stay.

use std::collections::{BTreeMap, BTreeSet};

use super::daemon_sets::DaemonSets;
use super::idle::IdleNodes;
use super::observation::Observation;
use super::pool_nodes::PoolNodes;
use super::proof::{Proof, ProofFailure, ProofInput, Prover};
use super::recovery::{MovedWorkload, NodeBaseline, Recovery, Shortfall, comes_back};
use super::rescue::Rescues;
use super::{Goal, PoolRoll, Spares};
use crate::drain::DrainReport;
use crate::node::{Node, NodePatch};
use crate::waiting::{Reason, Wait};
use crate::{marks, time};

/// A roll that has more new nodes than this has got past its proof.
const MOST_UNPROVED: usize = 20;

/// What the monitor says of one pool. The default holds nothing back.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Assessment {
    pub proof: Proof,
    /// By name, the new Ready nodes whose DaemonSet pods are not Ready yet.
    pub starting: BTreeMap<String, Wait>,
    /// By name, the draining nodes whose machines must not end yet.
    pub kept: BTreeMap<String, Wait>,
    /// For a shrink: the pool has old nodes, and none of its new ones runs a workload. So the new ones go first.
    pub has_only_unproved_nodes: bool,
    /// Where a node has to be risked, or a pool shrinks, those that serve nothing. An earlier image may have broken them.
    pub idle_nodes: BTreeSet<String>,
    /// One of them has a pod that the roll waits for. It is then the only one listed.
    pub idle_node_has_stuck_pod: bool,
    /// By name, the old nodes that are cordoned only to move a stuck pod, with its UID.
    pub rescues: BTreeMap<String, String>,
    /// The new nodes that have failed their proof in this roll.
    pub bad_nodes: BTreeSet<String>,
    /// For each draining node that has no baseline yet, by name.
    pub(super) baselines: BTreeMap<String, NodePatch>,
    /// The draining nodes whose drains may pass by a workload that has stalled.
    pub(super) overdue: BTreeSet<String>,
}

impl Assessment {
    /// The shrink takes other nodes than an earlier attempt may have cordoned, and their pods may need those back.
    pub(super) fn reorders_shrink(&self) -> bool {
        self.has_only_unproved_nodes || !self.idle_nodes.is_empty()
    }
}

/// What the monitor remembers of one pool.
#[derive(Debug, Default)]
pub(super) struct PoolMonitor {
    pub(super) daemon_sets: DaemonSets,
    pub(super) prover: Prover,
    pub(super) rescues: Rescues,
    idle_nodes: IdleNodes,
    pub(super) has_had_old_nodes: bool,
    pub(super) follows_planners_baseline: bool,
}

impl PoolMonitor {
    /// `None` while something has yet to be read.
    pub(super) fn assess(
        &mut self,
        pool: &PoolRoll,
        nodes: &PoolNodes,
        all_old_nodes: &BTreeSet<&str>,
        drains: &[DrainReport],
        recovery: &Recovery,
        seen: &mut Observation,
    ) -> Option<Result<Assessment, ProofFailure>> {
        let mut assessment = if pool.goal == Goal::Shrink {
            self.assess_shrink(pool, nodes, drains, recovery, seen)?
        } else if pool.goal.replaces() {
            match self.assess_replacement(pool, nodes, all_old_nodes, drains, recovery, seen)? {
                Ok(assessment) => assessment,
                Err(failure) => return Some(Err(failure)),
            }
        } else {
            Assessment::default()
        };
        for node in nodes.draining.iter().filter(|node| !marks::is_quarantined(node)) {
            if let Some(patch) = self.missing_baseline(node, seen) {
                assessment.baselines.insert(node.name.clone(), patch);
            }
            if let Some(wait) = reason_to_keep(pool, node, recovery, seen) {
                assessment.kept.insert(node.name.clone(), wait);
            }
            if is_overdue(pool, nodes, node, drains, recovery, seen) {
                assessment.overdue.insert(node.name.clone());
            }
        }
        Some(Ok(assessment))
    }

    /// Finds the nodes that a shrink takes first.
    fn assess_shrink(
        &mut self,
        pool: &PoolRoll,
        nodes: &PoolNodes,
        drains: &[DrainReport],
        recovery: &Recovery,
        seen: &mut Observation,
    ) -> Option<Assessment> {
        // The stack update that follows may make any of them old.
        let rescues = self.rescues.assess(pool, &nodes.all(), drains, recovery, seen);
        let mut assessment = Assessment { rescues, ..Assessment::default() };
        if nodes.old.is_empty() {
            return Some(assessment);
        }
        self.idle_nodes.for_shrink(nodes, &mut assessment, seen)?;
        if (1..=MOST_UNPROVED).contains(&nodes.new.len()) {
            let lists: Vec<_> = nodes.new.iter().map(|node| seen.pods_on(&node.name)).collect();
            let mut pods = lists.into_iter().collect::<Option<Vec<_>>>()?.into_iter().flatten();
            self.prover.has_run_pod |= pods.any(|pod| comes_back(pod) && pod.ready);
            assessment.has_only_unproved_nodes = !self.prover.has_run_pod;
        }
        Some(assessment)
    }

    /// Checks the DaemonSet pods of the new nodes, and then their proof.
    fn assess_replacement(
        &mut self,
        pool: &PoolRoll,
        nodes: &PoolNodes,
        all_old_nodes: &BTreeSet<&str>,
        drains: &[DrainReport],
        recovery: &Recovery,
        seen: &mut Observation,
    ) -> Option<Result<Assessment, ProofFailure>> {
        let rescues = self.rescues.assess(pool, &nodes.old, drains, recovery, seen);
        let mut assessment = Assessment { rescues, ..Assessment::default() };
        let sample = if self.prover.has_run_pod { Vec::new() } else { self.prover.sample(nodes, seen)? };
        if nodes.spares == Spares::None && nodes.new.is_empty() {
            self.idle_nodes.for_risk(nodes, &mut assessment, seen)?;
        }
        self.daemon_sets.learn(&sample, seen);
        assessment.starting = match self.daemon_sets.check(&nodes.new, pool.settings.health_timeout, seen) {
            Ok(starting) => starting,
            Err(failure) => return Some(Err(failure)),
        };
        if !seen.is_complete() {
            return None;
        }
        let started = nodes.new.iter().copied().filter(|node| !assessment.starting.contains_key(&node.name)).collect();
        let starting = Wait::most_telling(assessment.starting.values().cloned());
        let input = ProofInput { pool, nodes, started, starting, sample, all_old_nodes, recovery, drains };
        assessment.proof = match self.prover.assess(&input, seen)? {
            Ok(proof) => proof,
            Err(failure) => return Some(Err(failure)),
        };
        Some(Ok(assessment))
    }

    /// The patch that gives a draining node its baseline, if it has none yet.
    fn missing_baseline(&self, node: &Node, seen: &mut Observation) -> Option<NodePatch> {
        if NodeBaseline::on(node).is_some() {
            return None;
        }
        let workloads = Recovery::count_before(node, seen)?;
        NodeBaseline { daemon_sets: self.daemon_sets.expected.clone(), workloads }.put_on(node)
    }

    pub(super) fn stalled_workload(
        &self,
        pool: &PoolRoll,
        nodes: &PoolNodes,
        all_new_nodes: &BTreeSet<&str>,
        recovery: &Recovery,
        seen: &mut Observation,
    ) -> Option<ProofFailure> {
        let moved = recovery.moved_by(&pool.name);
        let stalled =
            moved.clone().find(|it| it.deadline(pool).is_some_and(|deadline| seen.alarm.reached(deadline)))?;
        let why = format!("{} after it was moved, {}", time::show(pool.settings.health_timeout), stalled.problem()?);
        // A workload that has run on a new node shows that the configuration is not what stops it. No more new nodes
        // are taken out than old ones come back.
        let suspects = moved.filter(|workload| !workload.runs_on_new_nodes).filter_map(MovedWorkload::stuck_on);
        let stuck: BTreeSet<&str> = suspects.filter(|name| all_new_nodes.contains(name)).collect();
        let mut bad_nodes: BTreeSet<String> =
            stuck.into_iter().take(nodes.draining.len().max(1)).map(str::to_owned).collect();
        if bad_nodes.is_empty() && self.prover.is_probing() && stalled.lacks_room() {
            bad_nodes = nodes.newest();
        }
        Some(ProofFailure { why, bad_nodes })
    }
}

/// An old machine is the way back for its pods. So it stays until each of their workloads has recovered, or has at
/// least run on a new node.
fn reason_to_keep(pool: &PoolRoll, node: &Node, recovery: &Recovery, seen: &mut Observation) -> Option<Wait> {
    let needs_machine = |workload: &&MovedWorkload| match &workload.shortfall {
        Some(Shortfall::Starting(pod)) => pod.failing || !workload.runs_on_new_nodes,
        Some(Shortfall::Missing) => true,
        _ => false,
    };
    let behind = || Wait::new(Reason::Health, format!("the pods of node {} are being followed", node.name));
    let wait = recovery.moved_from(node).find(needs_machine).and_then(|workload| workload.wait(pool));
    wait.or(recovery.is_behind(node, seen).then(behind))
}

/// Whether the node's drain may pass by a workload that has stalled.
fn is_overdue(
    pool: &PoolRoll,
    nodes: &PoolNodes,
    node: &Node,
    drains: &[DrainReport],
    recovery: &Recovery,
    seen: &mut Observation,
) -> bool {
    // With no spare machine, a pod that lacks room gets it only once this one has been replaced.
    let room_follows = nodes.spares == Spares::None && pool.goal.replaces();
    let is_well = recovery.moved_from(node).all(|it| it.shortfall.is_none() || room_follows && it.lacks_room());
    let blockers = drains.iter().filter(|report| report.node == node.name).flat_map(|report| &report.blockers);
    blockers.filter_map(|blocker| blocker.until).any(|until| seen.alarm.reached(until)) && is_well
}
