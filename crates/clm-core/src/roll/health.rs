//! Whether a cluster got worse during a roll.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::{HeldBack, NodeIndex, PoolDecision, PoolRoll, Recovery};
use crate::node::Node;
use crate::waiting::{Reason, Wait};
use crate::workload::Budget;
use crate::{list_briefly, marks, time};

/// How long a finding holds.
const FRESH: Duration = Duration::from_secs(2);
/// Zones are also looked at between waves, since one drain can take days.
const ZONE_POLL: Duration = Duration::from_secs(60);

/// One roll's looks at the cloud's zones.
#[derive(Debug, Default)]
pub struct ZoneCheck {
    last: Option<Timestamp>,
}

impl ZoneCheck {
    /// If a look is due, the position of a pool whose backend knows the zones.
    pub fn pool_to_ask(&self, decisions: &[PoolDecision], now: Timestamp) -> Option<usize> {
        let is_about_to_begin = decisions.iter().any(|decision| decision.held_back != HeldBack::Nothing);
        let pause = if is_about_to_begin { FRESH } else { ZONE_POLL };
        if self.last.is_some_and(|last| time::between(last, now) < pause) {
            return None;
        }
        decisions.iter().position(|decision| !decision.zones.is_empty())
    }

    /// `sick` has the state of each zone that is not available. One that the pools use fails the roll.
    pub fn judge(
        &mut self,
        mut sick: BTreeMap<String, String>,
        decisions: &[PoolDecision],
        now: Timestamp,
    ) -> Result<(), String> {
        sick.retain(|zone, _| decisions.iter().any(|decision| decision.zones.contains(zone)));
        if !sick.is_empty() {
            let states = list_briefly(sick.iter().map(|(zone, state)| format!("{zone} is {state}")));
            return Err(format!("the roll has stopped, because zone {states}"));
        }
        self.last = Some(now);
        Ok(())
    }
}

/// What a roll is about to do.
pub struct Wave<'a> {
    begins: bool,
    has_work: bool,
    patience: Duration,
    /// The Nodes that the roll does not remove.
    pub staying: Vec<&'a Node>,
}

impl<'a> Wave<'a> {
    pub fn new(pools: &[PoolRoll], decisions: &[PoolDecision], nodes: &NodeIndex<'a>) -> Self {
        let leaving: BTreeSet<&str> = decisions.iter().flat_map(|it| &it.to_remove).map(String::as_str).collect();
        let stays = |node: &&Node| {
            let ids = [node.machine_id(), &NodeIndex::id_by_name(node)];
            !ids.iter().any(|id| leaving.contains(id)) && !marks::is_draining(node)
        };
        Self {
            begins: decisions.iter().any(|decision| decision.held_back == HeldBack::Drain),
            has_work: !leaving.is_empty(),
            patience: pools.iter().map(|pool| pool.settings.health_timeout).max().unwrap_or_default(),
            staying: nodes.all.iter().filter(stays).collect(),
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
    pub recovery: Recovery,
}

impl Baseline {
    /// Gives whether a machine has been matched to a Node, now or earlier in the update.
    pub fn nodes_match(&mut self, now: bool) -> bool {
        self.nodes_match |= now;
        self.nodes_match
    }

    /// Says what got worse. `nodes` leaves out those that the roll is about to remove.
    pub fn regression(&mut self, nodes: &[&Node], budgets: &[Budget]) -> Option<String> {
        self.were_ready.extend(nodes.iter().filter(|node| node.is_ready()).map(|node| node.uid.clone()));
        let lost = nodes.iter().filter(|node| !node.is_ready() && self.were_ready.contains(&node.uid));
        let unmet = budgets.iter().filter(|budget| !budget.is_met());
        let unmet_before = self.unmet_budgets.get_or_insert_with(|| unmet.clone().map(Budget::path).collect());
        let unmet = unmet.filter(|budget| !unmet_before.contains(&budget.path()));
        let findings = [
            ("nodes are no longer Ready", list_briefly(lost.map(|node| &node.name))),
            ("budgets have too few healthy pods", list_briefly(unmet.map(Budget::path))),
        ];
        let found =
            findings.iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what}: {names}"));
        Some(found.collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
    }
}
