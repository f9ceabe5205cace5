//! Whether a cluster got worse during a roll.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::{HeldBack, NodeIndex, PoolDecision, PoolMember, PoolRoll};
use crate::drain::Report;
use crate::node::Node;
use crate::waiting::{Reason, Wait};
use crate::workload::{Budget, Pod};
use crate::{list_briefly, marks, time};

/// How long a finding holds.
pub const FRESH: Duration = Duration::from_secs(2);
/// Pods are listed on the canary of each pool, and on this many of its newest nodes, where evicted pods tend to land.
const SAMPLED_NODES: usize = 3;

/// What a roll is about to do.
pub struct Wave<'a> {
    begins: bool,
    has_work: bool,
    patience: Duration,
    /// The Nodes that the roll does not remove.
    pub staying: Vec<&'a Node>,
    /// The nodes whose pods are looked at. An empty name stands for the pods that have none.
    pub sampled: Vec<&'a str>,
}

impl<'a> Wave<'a> {
    pub fn new(
        pools: &[PoolRoll],
        members: &[Vec<PoolMember>],
        decisions: &[PoolDecision],
        nodes: &NodeIndex<'a>,
    ) -> Self {
        let leaving: BTreeSet<&str> = decisions.iter().flat_map(|it| &it.to_remove).map(String::as_str).collect();
        let mut sampled = vec![""];
        for pool in members {
            let mut new =
                pool.iter().filter(|it| !it.is_old).filter_map(|it| nodes.of(&it.id)).map(|node| node.name.as_str());
            sampled.extend(new.next().into_iter().chain(new.rev().take(SAMPLED_NODES)));
        }
        let stays = |node: &&Node| !leaving.contains(node.machine_id()) && !marks::is_draining(node);
        Self {
            begins: decisions.iter().any(|decision| decision.held_back == HeldBack::Drain),
            has_work: !leaving.is_empty(),
            patience: pools.iter().map(|pool| pool.settings.health_timeout).max().unwrap_or_default(),
            staying: nodes.all.iter().filter(stays).collect(),
            sampled,
        }
    }
}

/// One roll's looks at the cluster.
#[derive(Debug, Default)]
pub struct Checkup {
    /// When the cluster was last looked at, and what was wrong then.
    last: Option<(Timestamp, Option<String>)>,
    ill_since: Option<Timestamp>,
}

impl Checkup {
    pub fn next_look(&self) -> Option<Timestamp> {
        self.ill_since.and(self.last.as_ref()).map(|(at, _)| time::after(*at, FRESH))
    }

    pub fn is_due(&self, wave: &Wave, baseline: &Baseline, now: Timestamp) -> bool {
        if wave.begins {
            self.last.as_ref().is_none_or(|(at, _)| time::between(*at, now) >= FRESH)
        } else {
            wave.has_work && baseline.unmet_budgets.is_none()
        }
    }

    pub fn record(&mut self, illness: Option<String>, now: Timestamp) {
        self.last = Some((now, illness));
    }

    /// Why no drain may begin now. Ill health that lasts fails the roll.
    pub fn hold(&mut self, wave: &Wave, now: Timestamp) -> Result<Option<Wait>, String> {
        let (true, Some((_, Some(illness)))) = (wave.begins, &self.last) else {
            self.ill_since = None;
            return Ok(None);
        };
        let deadline = time::after(*self.ill_since.get_or_insert(now), wave.patience);
        if now >= deadline {
            let patience = time::show(wave.patience);
            return Err(format!("the roll has stopped, because the cluster has been worse for {patience}: {illness}"));
        }
        Ok(Some(Wait::new(Reason::Health, illness).until(deadline)))
    }
}

/// What was wrong before the update, and so does not count against it.
#[derive(Debug, Clone, Default)]
pub struct Baseline {
    /// A machine has been matched to a Node.
    nodes_match: bool,
    /// Nodes that have been seen ready. One that is still booting is not a regression.
    were_ready: BTreeSet<String>,
    /// `None` until the first look.
    unmet_budgets: Option<BTreeSet<String>>,
    /// Controllers whose ready pods the roll has evicted.
    disturbed: BTreeSet<String>,
}

impl Baseline {
    /// Gives whether a machine has been matched to a Node, now or earlier in the update.
    pub fn observe(&mut self, nodes_match: bool, drains: &[Report]) -> bool {
        self.disturbed.extend(drains.iter().flat_map(|drain| drain.disturbed.iter().cloned()));
        self.nodes_match |= nodes_match;
        self.nodes_match
    }

    /// Says what got worse. `nodes` leaves out those that the roll is about to remove. `pods` are the ones without a
    /// node, and the ones on new nodes.
    pub fn regression(&mut self, nodes: &[&Node], budgets: &[Budget], pods: &[Pod]) -> Option<String> {
        self.were_ready.extend(nodes.iter().filter(|node| node.is_ready()).map(|node| node.uid.clone()));
        let lost = nodes.iter().filter(|node| !node.is_ready() && self.were_ready.contains(&node.uid));
        let unmet = budgets.iter().filter(|budget| !budget.is_met());
        let unmet_before = self.unmet_budgets.get_or_insert_with(|| unmet.clone().map(Budget::path).collect());
        let unmet = unmet.filter(|budget| !unmet_before.contains(&budget.path()));
        let moved = || pods.iter().filter(|pod| pod.owner.as_ref().is_some_and(|o| self.disturbed.contains(&o.uid)));
        let findings = [
            ("nodes are no longer Ready", list_briefly(lost.map(|node| &node.name))),
            ("budgets have too few healthy pods", list_briefly(unmet.map(Budget::path))),
            (
                "evicted pods fit on no node",
                list_briefly(moved().filter(|pod| pod.node.is_empty() && pod.failing).map(Pod::path)),
            ),
            (
                "evicted pods fail on new nodes",
                list_briefly(moved().filter(|pod| !pod.node.is_empty() && pod.failing).map(Pod::path)),
            ),
        ];
        let found =
            findings.iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what}: {names}"));
        Some(found.collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
    }
}
