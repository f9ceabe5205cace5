//! Chooses which of a pool's nodes drain now, and follows each drain to its end. Every kind of pool goes through it.
//!
//! A node whose drain stalls is *parked*: it returns to service, so that others get their turn. One whose drain times
//! out is *given up*: the roll finishes the others, and then fails.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::silence::Silences;
use super::{Goal, HeldBack, NodeState, NodeView, Outcome, PoolContext, PoolDecision, Proof, Spares};
use crate::drain::{DrainReport, DrainStage};
use crate::marks::{self, Role};
use crate::node::{Node, NodePatch};
use crate::settings::RollSettings;
use crate::time::Alarm;
use crate::waiting::{Reason, Wait};

/// Each new node that is ready lets this many more be replaced at once: one canary, then 4, then 16.
const WIDENING: u32 = 4;
/// More machines than this that never get ready are not bad luck.
const MOST_FAILED_MACHINES: usize = 3;

/// `max_surge` and `max_unavailable`, as numbers of machines.
#[derive(Debug, Clone, Copy)]
pub struct Margins {
    pub surge: u32,
    pub unavailable: u32,
}

impl Margins {
    pub fn new(settings: &RollSettings, size: u32) -> Self {
        match settings.max_surge.rounded_up(size.max(1)) {
            0 => Self::without_surge(settings, size),
            surge => Self { surge, unavailable: settings.max_unavailable.rounded_down(size.max(1)) },
        }
    }

    pub fn without_surge(settings: &RollSettings, size: u32) -> Self {
        Self { surge: 0, unavailable: settings.max_unavailable.rounded_down(size).max(1) }
    }

    pub fn total(self) -> u32 {
        self.surge.saturating_add(self.unavailable)
    }

    pub fn widened(self, ready: u32) -> u32 {
        widest(ready).min(self.total())
    }
}

/// How many machines may be in replacement at once, when so many new ones are ready.
pub fn widest(ready: u32) -> u32 {
    (ready * WIDENING).max(1)
}

/// A machine, as the queue sees it.
#[derive(Debug, Clone, Copy)]
pub struct QueueEntry<'a> {
    pub id: &'a str,
    pub zone: &'a str,
    pub node: Option<&'a Node>,
    /// The pool would launch it this way today.
    pub is_current: bool,
    /// It is to be drained and ended.
    pub to_remove: bool,
    /// It counts towards the pool's capacity, unless it is cordoned.
    pub is_ready: bool,
}

impl QueueEntry<'_> {
    pub fn is_draining(&self) -> bool {
        self.node.is_some_and(marks::is_draining)
    }

    pub fn view(&self) -> NodeView {
        let state = if self.is_draining() {
            NodeState::Draining
        } else if self.to_remove || !self.is_current {
            NodeState::Old
        } else if self.is_ready {
            NodeState::New
        } else {
            NodeState::Booting
        };
        let name = self.node.map_or(self.id, |node| &node.name);
        NodeView { name: name.to_owned(), zone: self.zone.to_owned(), state }
    }
}

/// What the queue keeps between passes, by machine id. Losing it makes a wait start again, and nothing worse.
#[derive(Debug, Default)]
pub struct QueueMemory {
    parked: BTreeMap<String, Timestamp>,
    /// With the reason.
    given_up: BTreeMap<String, String>,
    silences: Silences,
    /// Cordoned to move one pod. That is not their turn yet: they still have to be chosen, once the proof is given.
    probed: BTreeSet<String>,
    /// By name, the node that is risked where there is no spare machine.
    idle_node: Option<String>,
    unready_since: BTreeMap<String, Timestamp>,
    /// New machines that did not become ready although others did. They are replaced like old ones.
    pub failed_machines: BTreeSet<String>,
}

impl QueueMemory {
    /// For a new machine of a configuration that is known to boot. True if it has failed just now.
    pub fn note_readiness(&mut self, id: &str, is_ready: bool, settings: &RollSettings, alarm: &mut Alarm) -> bool {
        if is_ready {
            self.unready_since.remove(id);
            return false;
        }
        let since = *self.unready_since.entry(id.to_owned()).or_insert(alarm.now);
        self.failed_machines.len() < MOST_FAILED_MACHINES
            && alarm.elapsed(since, settings.join_timeout)
            && self.failed_machines.insert(id.to_owned())
    }
}

/// One pass over a pool's drains.
pub struct DrainQueue<'a> {
    context: &'a PoolContext<'a>,
    pub memory: &'a mut QueueMemory,
    pub alarm: Alarm,
    /// In the order in which the pool would rather lose them.
    pub entries: Vec<QueueEntry<'a>>,
    /// The machines whose nodes are cordoned after this pass.
    pub cordoned: BTreeSet<&'a str>,
    /// Waits that have a deadline of their own.
    pub waits: Vec<Wait>,
    /// The planner's own. A node that has one gets no other in this pass.
    pub patches: Vec<NodePatch>,
    evicting: Vec<Node>,
    /// By name, the first drain that this pass has carried on with no new node. An earlier roll may have begun several.
    risked: Option<String>,
    /// How many more stalled drains can give their turn to a node that waits.
    takers: usize,
    begun: u32,
    held_back: HeldBack,
    wants_allowance: bool,
}

impl<'a> DrainQueue<'a> {
    pub fn new(
        context: &'a PoolContext,
        memory: &'a mut QueueMemory,
        alarm: Alarm,
        entries: Vec<QueueEntry<'a>>,
    ) -> Self {
        let mut queue = Self {
            context,
            memory,
            alarm,
            entries,
            cordoned: BTreeSet::new(),
            waits: Vec::new(),
            patches: Vec::new(),
            evicting: Vec::new(),
            risked: None,
            takers: 0,
            begun: 0,
            held_back: HeldBack::Nothing,
            wants_allowance: false,
        };
        queue.memory.probed.retain(|id| context.node(id).is_some_and(marks::is_draining));
        queue.waits.extend(context.assessment.starting.values().cloned());
        for entry in queue.entries.clone() {
            if let Some(node) = entry.node.filter(|node| context.assessment.rescues.contains_key(&node.name)) {
                queue.rescue(entry.id, node);
            }
        }
        queue.choose_idle_node();
        queue.takers = queue.candidates().len();
        queue
    }

    pub fn count(&self, test: impl Fn(&QueueEntry<'a>) -> bool) -> u32 {
        self.entries.iter().filter(|entry| test(entry)).count() as u32
    }

    /// The roll goes on without the machine, and fails in the end.
    pub fn give_up(&mut self, id: &str, why: String) {
        self.memory.given_up.insert(id.to_owned(), why);
    }

    pub fn is_given_up(&self, id: &str) -> bool {
        self.memory.given_up.contains_key(id)
    }

    fn is_parked(&self, id: &str) -> bool {
        self.memory.parked.contains_key(id)
    }

    /// Its drain is not about to finish, so it is no use to keep a spare machine for it.
    pub fn is_blocked(&self, id: &str, node: &Node) -> bool {
        self.is_given_up(id)
            || self.is_parked(id)
            || self.context.is_own(Some(node))
            || self.context.report(node).is_some_and(DrainReport::is_stuck)
    }

    /// Why the roll has failed, once only machines that were given up are left.
    pub fn failure(&self) -> Option<String> {
        let mut left = self.entries.iter().filter(|entry| entry.to_remove).peekable();
        let has_failed = left.peek().is_some() && left.all(|entry| self.is_given_up(entry.id))
            || self.probed().is_some_and(|entry| self.is_given_up(entry.id));
        has_failed.then(|| self.reasons_for_giving_up().join("; "))
    }

    pub fn reasons_for_giving_up(&self) -> Vec<String> {
        self.memory.given_up.values().cloned().collect()
    }

    /// The machine whose pod is to give the proof.
    fn probed(&self) -> Option<QueueEntry<'a>> {
        let Proof::Probing { node: name, .. } = &self.context.assessment.proof else { return None };
        self.entries.iter().copied().find(|entry| entry.node.is_some_and(|node| node.name == *name))
    }

    /// With no spare machine, the first node has to go before anything can be proved.
    pub fn risks_node(&self) -> bool {
        self.context.assessment.proof == Proof::NoNewNode && self.context.spares == Spares::None
    }

    /// Then this node must stay in service.
    fn another_is_risked(&self, node: &Node) -> bool {
        if !self.risks_node() {
            return false;
        }
        let nodes = || self.entries.iter().filter_map(|entry| entry.node);
        let bad = nodes().find(|node| self.context.is_bad(Some(node)));
        let lost = bad.or_else(|| nodes().find(|node| marks::is_being_rebuilt(node)));
        let at_risk = lost.map(|node| &node.name).or(self.memory.idle_node.as_ref()).or(self.risked.as_ref());
        at_risk.is_some_and(|name| *name != node.name)
    }

    /// The choice holds from one pass to the next, since a cordon changes the order of the entries.
    fn choose_idle_node(&mut self) {
        let can_go = self.entries.iter().filter(|entry| !self.is_parked(entry.id) && !self.is_given_up(entry.id));
        let nodes: Vec<&Node> = can_go.filter_map(|entry| entry.node).collect();
        let is_idle = |node: &&&Node| self.context.assessment.idle_nodes.contains(&node.name);
        let chosen = nodes.iter().find(|node| self.memory.idle_node.as_ref() == Some(&node.name));
        let kept = chosen.filter(|node| is_idle(node) || marks::is_draining(node));
        self.memory.idle_node = kept.or(nodes.iter().find(is_idle)).map(|node| node.name.clone());
    }

    /// Lets a drain go on, without judging it.
    pub fn keep_draining(&mut self, id: &'a str, node: &Node) {
        self.cordoned.insert(id);
        self.evicting.push(node.clone());
    }

    /// Carries on the node's drain, if it has begun. True once its machine may end.
    pub fn follow_drain(&mut self, id: &'a str, node: &Node) -> bool {
        let context = self.context;
        let is_bad = context.is_bad(Some(node));
        if is_bad && !marks::is_quarantined(node) {
            self.cordoned.insert(id);
            return false;
        }
        let gives_way = context.assessment.rescues.contains_key(&node.name) || !is_bad && self.another_is_risked(node);
        if !marks::is_draining(node) || self.is_given_up(id) || gives_way {
            return false;
        }
        // Why its machine must not end, even if it is empty.
        let reason_to_keep = match &context.assessment.proof {
            _ if is_bad => None,
            Proof::Probing { node: probed, wait, .. } if *probed == node.name => {
                self.memory.probed.insert(id.to_owned());
                let moving = || Wait::new(Reason::Proof, format!("one pod of node {} is being moved", node.name));
                Some(wait.clone().unwrap_or_else(moving))
            }
            Proof::Pending(wait) => Some(wait.clone()),
            _ if self.memory.probed.contains(id) || !context.is_proved() && !self.risks_node() => return false,
            _ => context.assessment.kept.get(&node.name).cloned(),
        };
        self.risked = self.risks_node().then(|| node.name.clone());
        let Some(report) = context.report(node) else {
            if !context.is_proved() {
                self.waits.extend(reason_to_keep);
            }
            self.waits.push(Wait::new(Reason::Drain, format!("node {} is about to be drained", node.name)));
            self.keep_draining(id, node);
            return false;
        };
        if self.memory.silences.believe(node, &mut self.alarm) && report.stage == DrainStage::Drained {
            self.keep_draining(id, node);
            self.waits.extend(reason_to_keep.clone());
            return reason_to_keep.is_none();
        }
        if report.stage.has_failed() {
            self.give_up(id, report.to_string());
            self.risked = None;
            return false;
        }
        // During a proof, the drain itself has nothing to do once its one pod has gone.
        let proof_wait = reason_to_keep.filter(|wait| wait.reason == Reason::Proof && wait.until.is_some());
        self.waits.push(proof_wait.unwrap_or_else(|| {
            Wait::new(Reason::Drain, report.to_string()).until(report.deadline.max(self.alarm.now))
        }));
        // If it serves nothing, an earlier image may have broken it, and a working node must not be risked in its place.
        let is_suspect = self.memory.idle_node.as_ref() == Some(&node.name) && !context.contended;
        let may_park = !is_bad && (context.is_proved() || self.risks_node() && !is_suspect);
        if may_park && (self.takers > 0 || context.contended) && self.has_stalled(report) {
            self.memory.parked.insert(id.to_owned(), self.alarm.now);
            self.takers = self.takers.saturating_sub(1);
            self.risked = None;
        } else {
            self.keep_draining(id, node);
        }
        false
    }

    /// It takes no pod that serves, so only a closed window holds it back.
    fn rescue(&mut self, id: &'a str, node: &Node) {
        if marks::is_draining(node) {
            self.memory.probed.insert(id.to_owned());
            self.keep_draining(id, node);
        } else if self.is_window_closed() {
            return;
        }
        self.cordoned.insert(id);
        self.waits.push(Wait::new(Reason::Health, format!("a pod that is stuck on node {} is being moved", node.name)));
    }

    fn is_window_closed(&self) -> bool {
        self.context.cluster.hold.is_some_and(|hold| hold.reason == Reason::Window)
    }

    fn has_stalled(&mut self, report: &DrainReport) -> bool {
        // With forcing on, a lasting blocker does yield in the end, but it can wait for that out of turn.
        let limit = self.context.settings.stall_timeout;
        report.is_stuck() || report.stalled_since.is_some_and(|since| self.alarm.elapsed(since, limit))
    }

    fn pending(&self) -> Vec<QueueEntry<'a>> {
        self.entries.iter().copied().filter(|entry| entry.to_remove && !self.is_given_up(entry.id)).collect()
    }

    /// The machines that could begin to drain, best first. A parked one rests for as long as it may then block.
    fn candidates(&mut self) -> Vec<QueueEntry<'a>> {
        let context = self.context;
        let mut found = self.pending();
        if context.others_busy || found.iter().any(|entry| !context.is_own(entry.node)) {
            found.retain(|entry| !context.is_own(entry.node));
        }
        let was_probed = |entry: &QueueEntry| self.memory.probed.contains(entry.id);
        found.retain(|entry| {
            let is_free = entry.node.is_some_and(|node| !context.assessment.rescues.contains_key(&node.name));
            is_free && !context.is_bad(entry.node) && (!entry.is_draining() || was_probed(entry))
        });
        let others_can_go = context.contended
            || found.iter().any(|entry| !self.is_parked(entry.id))
            || self.count(QueueEntry::is_draining) > 0;
        let parked_at = |entry: &QueueEntry| self.memory.parked.get(entry.id).copied();
        if others_can_go {
            let rest = context.settings.stall_timeout;
            found.retain(|entry| parked_at(entry).is_none_or(|since| self.alarm.elapsed(since, rest)));
        }
        found.sort_by_key(|entry| {
            let was_tried = entry.node.is_some_and(|node| node.annotations.contains_key(marks::DRAIN_START));
            (
                entry.node.is_some_and(marks::is_protected),
                !was_probed(entry),
                parked_at(entry),
                was_tried,
                entry.is_ready,
            )
        });
        found
    }

    /// Whether something must not begin now. If so, that is noted.
    pub fn holds_back(&mut self, what: HeldBack) -> bool {
        let Some(hold) = self.context.cluster.hold else { return false };
        self.held_back = self.held_back.max(what);
        self.waits.push(hold.clone());
        true
    }

    /// Cordons nodes until `width` are. `has_room` says whether the pool can do without one, beside those that are.
    pub fn begin_drains(&mut self, width: u32, has_room: impl Fn(&QueueEntry<'a>, &BTreeSet<&'a str>) -> bool) {
        let context = self.context;
        let width = width.min(context.settings.max_parallel_drains) as usize;
        let probed = self.probed();
        let candidates = match &context.assessment.proof {
            Proof::Pending(wait) => return self.waits.push(wait.clone()),
            Proof::NoNewNode if !self.risks_node() => Vec::new(),
            // One pod needs no spare machine, and must not wait for a node that rests.
            Proof::Probing { .. } => Vec::from_iter(probed.filter(|entry| {
                let goes_last = context.others_busy && context.is_own(entry.node);
                !self.cordoned.contains(entry.id) && !self.is_given_up(entry.id) && !goes_last
            })),
            _ => self.candidates(),
        };
        for entry in candidates {
            if entry.node.is_some_and(|node| self.another_is_risked(node)) {
                continue;
            }
            if probed.is_none() && (self.cordoned.len() >= width || !has_room(&entry, &self.cordoned)) {
                continue;
            }
            let frees_pod = context.assessment.idle_node_has_stuck_pod && self.risks_node() && !self.is_window_closed();
            if !frees_pod && self.holds_back(HeldBack::Drain) {
                return;
            }
            if self.begun >= context.allowance + u32::from(entry.is_draining()) {
                self.wants_allowance = !self.is_parked(entry.id);
                return self.waits.push(Wait::new(Reason::Drain, "other pools use up max_parallel_drains"));
            }
            self.cordoned.insert(entry.id);
            self.memory.probed.remove(entry.id);
            self.begun += 1;
            if let Some(node) = entry.node.filter(|node| marks::is_draining(node)) {
                self.evicting.push(node.clone());
            }
        }
        let left = self.pending();
        let detail = if self.begun > 0 {
            "nodes are being cordoned"
        } else if context.others_busy && left.len() == 1 && context.is_own(left[0].node) {
            "the controller's own node goes last"
        } else if context.contended && !left.is_empty() && left.iter().all(|entry| self.is_parked(entry.id)) {
            "its blocked nodes have given their turn to other pools"
        } else {
            return;
        };
        self.waits.push(Wait::new(Reason::Drain, detail));
    }

    /// For a roll that turns back. A bad node that cannot be emptied or removed stays cordoned, and holds nothing up.
    pub fn outcome_of_revert(&self) -> Outcome {
        self.main_wait().map_or(Outcome::Done, Outcome::Waiting)
    }

    /// The wait that says most: one with a deadline, and of those a drain's.
    pub fn main_wait(&self) -> Option<Wait> {
        Wait::most_telling(self.waits.iter().cloned())
    }

    /// Gives every node its marks.
    pub fn finish(mut self, outcome: Outcome, has_changes: bool) -> PoolDecision {
        let PoolContext { goal, settings, .. } = *self.context;
        let to_remove: Vec<String> =
            self.entries.iter().filter(|entry| entry.to_remove).map(|entry| entry.id.to_owned()).collect();
        // Until a new node is ready, the old ones are all that pods have.
        let has_new_node = self.count(|entry| entry.is_ready && !entry.to_remove) > 0;
        // A machine that is launched on demand comes only for a probe that no old node takes.
        let needs_demand = self.context.spares == Spares::OnDemand && !self.context.is_proved();
        let repel =
            needs_demand || settings.repel_pods && (has_new_node && self.context.is_proved() || !goal.replaces());
        let is_emptying =
            goal == Goal::Revert && (outcome != Outcome::Done || self.evicting.is_empty() && !self.cordoned.is_empty());
        let mut patches = std::mem::take(&mut self.patches);
        let already_patched: BTreeSet<String> = patches.iter().map(|patch| patch.name.clone()).collect();
        for entry in &self.entries {
            let Some(node) = entry.node.filter(|node| !already_patched.contains(&node.name)) else { continue };
            let role = if self.context.is_bad(entry.node) {
                Role::Quarantined { draining: self.cordoned.contains(entry.id) }
            } else if self.cordoned.contains(entry.id) {
                Role::Draining { repel }
            } else if entry.is_current && (is_emptying || goal == Goal::Revert && self.context.others_emptying) {
                // The pods of the bad nodes are to go back to the old ones.
                Role::Waiting { repel: true }
            } else if entry.to_remove {
                Role::Waiting { repel }
            } else if goal == Goal::Shrink && self.context.assessment.reorders_shrink() && entry.is_draining() {
                Role::Waiting { repel: false }
            } else if goal == Goal::Shrink {
                // Whatever marks it has belong to the roll that follows.
                continue;
            } else if goal.replaces() && !to_remove.is_empty() {
                Role::Replacement
            } else {
                Role::Free
            };
            let has_failed = matches!(outcome, Outcome::Failed(_)) && self.is_given_up(entry.id);
            patches.extend(marks::assign_after(node, role, has_failed, self.alarm.now));
        }
        let outcome = match outcome {
            Outcome::Done if has_changes || !patches.is_empty() => {
                Outcome::Waiting(Wait::new(Reason::Replacement, "its machines and nodes are being changed"))
            }
            other => other,
        };
        PoolDecision {
            has_changes,
            patches,
            risks_node: self.risks_node(),
            evicting: self.evicting,
            cordoned: self.cordoned.len() as u32,
            begun: self.begun,
            held_back: self.held_back,
            wants_allowance: self.wants_allowance,
            is_emptying,
            to_remove,
            zones: BTreeSet::new(),
            nodes: self.entries.iter().map(QueueEntry::view).collect(),
            outcome,
            wake_at: self.alarm.next,
        }
    }
}
