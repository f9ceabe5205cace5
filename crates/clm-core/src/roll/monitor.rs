//! Watches what a roll does to a cluster's pods, and tells the planners what may go on.
//!
//! It has each new node prove itself (`daemon_sets`, `proof`), and follows the workloads that were moved (`recovery`).
//! When either fails, it names the nodes that are to blame, and the roll turns back.

use std::collections::{BTreeMap, BTreeSet};

use super::assessment::PoolMonitor;
use super::observation::Observation;
use super::pool_nodes::PoolNodes;
use super::proof::{Proof, ProofFailure};
use super::recovery::{NodeBaseline, Recovery};
use super::{Goal, NodeState, Outcome, PoolDecision, PoolRoll};
use crate::drain::{DrainOrder, DrainReport, DrainScope};
use crate::node::{Node, NodePatch};
use crate::waiting::{Reason, Wait};
use crate::{marks, time};

/// What the monitor says of the roll as a whole.
#[derive(Debug, Default)]
pub struct RollFindings {
    /// Why no further drain may begin.
    pub hold: Option<Wait>,
    /// Why the roll is not over, even if every pool is done.
    pub unfinished: Option<Wait>,
}

#[derive(Debug, Default)]
pub struct Monitor {
    pools: BTreeMap<String, PoolMonitor>,
    /// A machine is on its way that brings room for pods.
    is_room_coming: bool,
    /// Once it is set, the roll only turns back, and then fails with it.
    pub failure: Option<String>,
}

impl Monitor {
    /// Gives each pool its assessment, unless something has yet to be read: see [`Observation::is_complete`].
    pub fn assess<'a>(
        &mut self,
        pools: &mut [PoolRoll],
        nodes: &[PoolNodes<'a>],
        drains: &[DrainReport],
        recovery: &mut Recovery,
        seen: &mut Observation,
    ) -> RollFindings {
        if self.failure.is_some() {
            return RollFindings::default();
        }
        let names = |nodes: &[&'a Node]| nodes.iter().map(|node| node.name.as_str()).collect::<Vec<_>>();
        let old_nodes: BTreeSet<&str> = nodes.iter().flat_map(|pool| names(&pool.old)).collect();
        let mut new_nodes = BTreeSet::new();
        let mut draining = Vec::new();
        for (pool, nodes) in pools.iter().zip(nodes).filter(|(pool, _)| pool.goal.evicts()) {
            let monitor = self.pools.entry(pool.name.clone()).or_default();
            for (node, baseline) in nodes.draining.iter().filter_map(|node| Some((node, NodeBaseline::on(node)?))) {
                monitor.daemon_sets.expected.extend(baseline.daemon_sets.iter().cloned());
                recovery.follow(&pool.name, node, baseline);
            }
            if let Some(baseline) = &nodes.baseline
                && !monitor.follows_planners_baseline
            {
                monitor.follows_planners_baseline = true;
                monitor.daemon_sets.expected.extend(baseline.daemon_sets.iter().cloned());
                recovery.follow_workloads(&pool.name, baseline.workloads.clone());
            }
            monitor.has_had_old_nodes |= pool.goal.replaces() && !nodes.old.is_empty();
            draining.extend(&nodes.draining);
            if pool.goal.replaces() {
                new_nodes.extend(names(&nodes.new));
            }
        }
        recovery.observe(seen, &draining, &new_nodes, self.is_room_coming);
        if !seen.is_complete() {
            return RollFindings::default();
        }

        let mut findings = RollFindings::default();
        let mut failures = Vec::new();
        for (at, (pool, nodes)) in pools.iter_mut().zip(nodes).enumerate() {
            let Some(monitor) = self.pools.get_mut(&pool.name) else { continue };
            let assessment = match monitor.stalled_workload(pool, nodes, &new_nodes, recovery, seen) {
                Some(failure) => Some(Err(failure)),
                None => monitor.assess(pool, nodes, &old_nodes, drains, recovery, seen),
            };
            match assessment {
                Some(Ok(assessment)) => pool.assessment = assessment,
                Some(Err(failure)) => failures.push((at, failure)),
                None => {}
            }
            for (controller, since) in monitor.rescues.under_way() {
                // The pod moves only once its node has left the load balancers.
                recovery.excuse(controller, time::after(since, pool.settings.deregistration_timeout));
            }
            // A shrink may be what frees a stuck pod, and the roll that follows it waits for the workloads.
            let is_shrink = pool.goal == Goal::Shrink;
            for workload in recovery.moved_by(&pool.name) {
                let has_stalled = workload.is_failing() || workload.has_waited(pool.drain.ready_timeout, seen);
                if has_stalled && !pool.assessment.has_only_unproved_nodes {
                    findings.hold = findings.hold.or(workload.wait(pool));
                }
                if !is_shrink {
                    findings.unfinished = findings.unfinished.or(workload.wait(pool));
                }
            }
            if let Proof::Pending(wait) = &pool.assessment.proof {
                findings.unfinished.get_or_insert(wait.clone());
            }
        }
        if !seen.is_complete() {
            return RollFindings::default();
        }
        if !failures.is_empty() {
            self.turn_back(pools, nodes, failures);
            return RollFindings::default();
        }
        let is_unproved = |name: &str| {
            let has_old_nodes = pools
                .iter()
                .zip(nodes)
                .any(|(pool, nodes)| pool.name == name && pool.goal.replaces() && !nodes.old.is_empty());
            self.pools.get(name).is_some_and(|monitor| !monitor.prover.has_run_pod && has_old_nodes)
        };
        recovery.forget_recovered(is_unproved);
        findings
    }

    fn turn_back(&mut self, pools: &mut [PoolRoll], nodes: &[PoolNodes], failures: Vec<(usize, ProofFailure)>) {
        let blamed: BTreeSet<&String> = failures.iter().flat_map(|(_, failure)| &failure.bad_nodes).collect();
        for (pool, nodes) in pools.iter_mut().zip(nodes) {
            // A pod of one pool may have gone to a node of another.
            let bad_nodes = blamed.iter().copied().filter(|name| nodes.has(name));
            let bad_nodes: BTreeSet<String> = bad_nodes.cloned().collect();
            // Its new nodes may have the same fault, and would attract the pods of the bad ones.
            let is_unproved =
                self.pools.get(&pool.name).is_some_and(|it| it.has_had_old_nodes && !it.prover.has_run_pod);
            let reverts = !bad_nodes.is_empty() || is_unproved && !blamed.is_empty();
            pool.turn_back(if reverts { Goal::Revert } else { Goal::CleanUp }, bad_nodes);
        }
        let reason = |(at, failure): (usize, ProofFailure)| match pools[at].name.as_str() {
            "" => failure.why,
            name => format!("node pool {name}: {}", failure.why),
        };
        self.failure = Some(failures.into_iter().map(reason).collect::<Vec<_>>().join("; "));
    }

    /// Turns a decision's drains into orders, and adds the patches that must be made before a pod moves.
    pub fn orders(
        &mut self,
        pools: &[PoolRoll],
        decisions: &mut [PoolDecision],
        recovery: &Recovery,
    ) -> Vec<Vec<DrainOrder>> {
        self.is_room_coming = decisions.iter().any(|decision| {
            let reason = if let Outcome::Waiting(wait) = &decision.outcome { Some(wait.reason) } else { None };
            matches!(reason, Some(Reason::Replacement | Reason::LoadBalancer))
                || decision.nodes.iter().any(|node| node.state == NodeState::Booting)
        });
        let of_pool = |(pool, decision): (&PoolRoll, &mut PoolDecision)| {
            let assessment = &pool.assessment;
            for patch in decision.patches.iter_mut().filter(|patch| assessment.bad_nodes.contains(&patch.name)) {
                self.add_baseline(pool, patch, recovery);
            }
            let mut orders = Vec::new();
            for node in &decision.evicting {
                let baseline = assessment.baselines.get(&node.name);
                if decision.patches.iter().all(|patch| patch.name != node.name) {
                    decision.patches.extend(baseline.cloned());
                }
                let scope = match &assessment.proof {
                    _ if marks::is_quarantined(node) => DrainScope::All,
                    _ if baseline.is_some() => DrainScope::Nothing,
                    _ if let Some(pod) = assessment.rescues.get(&node.name) => DrainScope::OnePod(pod.clone()),
                    Proof::Probing { node: probed, pod, .. } if *probed == node.name => DrainScope::OnePod(pod.clone()),
                    Proof::Given => DrainScope::All,
                    Proof::NoNewNode if decision.risks_node => DrainScope::All,
                    _ => DrainScope::Nothing,
                };
                let awaits_workloads = !assessment.overdue.contains(&node.name);
                orders.push(DrainOrder {
                    scope,
                    awaits_workloads,
                    ..DrainOrder::of_roll(node.clone(), pool.drain.clone())
                });
            }
            orders
        };
        pools.iter().zip(decisions).map(of_pool).collect()
    }

    /// A quarantined node may be all that is left of the roll, so it carries what the next attempt must live up to.
    fn add_baseline(&self, pool: &PoolRoll, patch: &mut NodePatch, recovery: &Recovery) {
        let baseline = NodeBaseline {
            daemon_sets: self.pools.get(&pool.name).map(|it| it.daemon_sets.expected.clone()).unwrap_or_default(),
            workloads: recovery.moved_by(&pool.name).map(|workload| workload.before.clone()).collect(),
        };
        if patch.annotations.get(marks::QUARANTINED).is_some_and(Option::is_some) {
            patch.annotations.insert(marks::BASELINE.to_owned(), serde_json::to_string(&baseline).ok());
        }
    }
}
