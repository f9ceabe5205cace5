//! One run of the planner for a plugin's machines: what both ways of replacing one share.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{MachineList, MachineMemory, PluginCall, PluginMachine, Replacement, WantedPool};
use crate::node::Node;
use crate::roll::queue::{DrainQueue, QueueEntry, QueueMemory};
use crate::roll::{Goal, NodeState, Outcome, PoolContext, PoolDecision};
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};
use crate::{list_briefly, marks};

pub struct MachinePass<'a> {
    pub context: &'a PoolContext<'a>,
    pub wanted: &'a WantedPool,
    pub inventory: &'a MachineList,
    pub memory: &'a mut MachineMemory,
    /// A machine that has no Node here has none anywhere: these are the cluster's Nodes, or it is being created.
    pub nodes_match: bool,
    /// In the order of the queue's entries.
    machines: Vec<&'a PluginMachine>,
    pub queue: DrainQueue<'a>,
    pub calls: Vec<PluginCall>,
}

/// Its node is Ready. Whether that runs pods is for the monitor to say, in its own time.
pub fn has_booted(entry: &QueueEntry) -> bool {
    entry.node.is_some_and(Node::is_ready)
}

/// It shows that the version boots.
pub fn is_new_and_ready(entry: &QueueEntry) -> bool {
    entry.is_ready && !entry.to_remove
}

impl<'a> MachinePass<'a> {
    pub fn new(
        context: &'a PoolContext<'a>,
        wanted: &'a WantedPool,
        inventory: &'a MachineList,
        memory: &'a mut MachineMemory,
        queue: &'a mut QueueMemory,
    ) -> Self {
        let version_of = |machine: &'a PluginMachine| inventory.version_of(machine, context.node(&machine.id));
        let mut machines: Vec<&PluginMachine> = inventory.machines_of(&wanted.name).collect();
        if context.goal == Goal::Remove {
            machines.retain(|machine| inventory.is_alive(machine));
        }
        // The rarest version goes first, since that is an abandoned one if any is.
        let mut by_version = BTreeMap::new();
        machines.iter().for_each(|machine| *by_version.entry(version_of(machine)).or_insert(0) += 1);
        machines.sort_by_key(|machine| (by_version[&version_of(machine)], &machine.id));

        let entry = |machine: &&'a PluginMachine| {
            let node = context.node(&machine.id);
            let is_current = version_of(machine) == Some(&wanted.version);
            let to_remove = match context.goal {
                Goal::Replace | Goal::Boot => {
                    !is_current || queue.failed_machines.contains(&machine.id) || context.is_bad(node)
                }
                Goal::Revert => context.is_bad(node),
                goal => goal == Goal::Remove,
            };
            QueueEntry {
                id: &machine.id,
                zone: &machine.zone,
                node,
                is_current,
                to_remove,
                is_ready: context.runs_pods(node),
            }
        };
        let mut entries: Vec<QueueEntry> = machines.iter().map(entry).collect();
        let mut alarm = Alarm::at(context.cluster.now);
        if context.goal.replaces() && inventory.replacement == Replacement::Surge {
            super::surge::pick_unwanted(&mut entries, wanted.size, context, queue, &mut alarm);
        }
        if context.goal == Goal::Revert && inventory.replacement == Replacement::Surge {
            super::surge::give_back_surge(&mut entries, wanted.size);
        }
        // In a new cluster no machine may have joined yet. One that has other workers may be the wrong one.
        let has_no_workers = context.cluster.nodes.all.iter().all(Node::is_control_plane);
        Self {
            context,
            wanted,
            inventory,
            memory,
            nodes_match: context.cluster.nodes_match || wanted.is_cluster_new && has_no_workers,
            machines,
            queue: DrainQueue::new(context, queue, alarm, entries),
            calls: Vec::new(),
        }
    }

    pub fn members(&self) -> Vec<(&'a PluginMachine, QueueEntry<'a>)> {
        self.machines.iter().copied().zip(self.queue.entries.iter().copied()).collect()
    }

    /// The ready new machines, as far as they may widen the roll.
    pub fn proved(&self) -> u32 {
        if self.context.is_proved() { self.queue.count(is_new_and_ready) } else { 0 }
    }

    pub fn has_failed(&self) -> bool {
        !self.memory.failures.is_empty()
    }

    /// Waits for a machine to join, from `since` or else from now. False once its time is up.
    pub fn await_join(&mut self, id: &str, since: Option<Timestamp>, lack: &str) -> bool {
        let since = since.unwrap_or_else(|| *self.memory.awaited.entry(id.to_owned()).or_insert(self.queue.alarm.now));
        let deadline = time::after(since, self.context.settings.join_timeout);
        if self.queue.alarm.reached(deadline) {
            return false;
        }
        self.queue.waits.push(Wait::new(Reason::Replacement, format!("machine {id} {lack}")).until(deadline));
        true
    }

    /// The same, and the roll fails with it.
    pub fn require_join(&mut self, id: &str, since: Option<Timestamp>, lack: &str) -> bool {
        let is_early = self.await_join(id, since, lack);
        if !is_early {
            let timeout = time::show(self.context.settings.join_timeout);
            self.memory.failures.push(format!("after {timeout}, machine {id} {lack}"));
        }
        is_early
    }

    /// Cordons machines while fewer than `width` are, as long as `least` others stay available.
    pub fn offer_spare_nodes(&mut self, width: u32, least: u32) {
        let ready: BTreeSet<&str> = self.queue.entries.iter().filter(|it| it.is_ready).map(|it| it.id).collect();
        let has_room = |entry: &QueueEntry, cordoned: &BTreeSet<&'a str>| {
            !entry.is_ready || ready.difference(cordoned).count() as u32 > least
        };
        self.queue.begin_drains(width, has_room);
    }

    fn outcome(&self) -> Outcome {
        if self.has_failed() {
            return Outcome::Failed(self.memory.failures.join("; "));
        }
        if self.context.goal == Goal::Revert {
            return self.queue.outcome_of_revert();
        }
        if let Some(wait) = self.queue.main_wait() {
            return Outcome::Waiting(wait);
        }
        if let Some(why) = self.queue.failure() {
            return Outcome::Failed(why);
        }
        let left = self.queue.entries.iter().filter(|entry| entry.to_remove && !self.queue.is_given_up(entry.id));
        match list_briefly(left.map(|entry| entry.id)) {
            left if left.is_empty() || !self.calls.is_empty() => Outcome::Done,
            left => {
                let shortage = format!("too few machines are available to replace {left}");
                Outcome::Failed([self.queue.reasons_for_giving_up(), vec![shortage]].concat().join("; "))
            }
        }
    }

    pub fn finish(self) -> (PoolDecision, Vec<PluginCall>) {
        let outcome = self.outcome();
        let entries = self.queue.entries.clone();
        let mut decision = self.queue.finish(outcome, !self.calls.is_empty());
        for (view, entry) in decision.nodes.iter_mut().zip(entries) {
            let is_away = entry.node.is_none_or(|node| node.annotations.contains_key(marks::REINSTALL));
            if is_away && !is_new_and_ready(&entry) {
                view.state = NodeState::Booting;
            }
        }
        (decision, self.calls)
    }
}
