//! Replacement where machines can be had: make a new one, wait for its node, drain an old one, delete it.

use super::PluginCall;
use super::pass::{MachinePass, has_booted, is_new_and_ready};
use crate::roll::queue::{self, Margins, QueueEntry, QueueMemory};
use crate::roll::{HeldBack, PoolContext};
use crate::time::Alarm;

const NOT_JOINED: &str = "has not joined as a Ready node";

/// Besides the old machines, those beyond the pool's size have to go, and so does one that fails where others boot.
pub fn pick_unwanted(
    entries: &mut [QueueEntry],
    size: u32,
    context: &PoolContext,
    memory: &mut QueueMemory,
    alarm: &mut Alarm,
) {
    let boots = entries.iter().any(is_new_and_ready);
    let mut current: Vec<&mut QueueEntry> = entries.iter_mut().filter(|entry| !entry.to_remove).collect();
    current.sort_by_key(|entry| (entry.is_draining(), !entry.is_ready, entry.id));
    for (position, entry) in current.into_iter().enumerate() {
        let has_failed = boots && memory.note_readiness(entry.id, has_booted(entry), context.settings, alarm);
        entry.to_remove = has_failed || position >= size as usize;
    }
}

/// The rest of the surge is of the version that has failed, so it goes with the bad nodes.
pub fn give_back_surge(entries: &mut [QueueEntry], size: u32) {
    let extra = entries.iter().filter(|entry| !entry.to_remove).count().saturating_sub(size as usize);
    let mut new: Vec<&mut QueueEntry> =
        entries.iter_mut().filter(|entry| entry.is_current && !entry.to_remove).collect();
    new.sort_by_key(|entry| (!entry.is_draining(), entry.is_ready));
    new.into_iter().take(extra).for_each(|entry| entry.to_remove = true);
}

impl MachinePass<'_> {
    /// Takes the machines that are being drained, or that have no Node, to their end.
    fn retire(&mut self, may_go: impl Fn(&QueueEntry) -> bool) {
        for (machine, entry) in self.members().into_iter().filter(|(_, entry)| entry.to_remove && may_go(entry)) {
            let is_empty = match entry.node {
                Some(node) => self.queue.follow_drain(entry.id, node),
                None if self.nodes_match && machine.version.is_some() => true,
                None => {
                    let why = format!("machine {} is no node of this cluster, so it is left alone", entry.id);
                    self.queue.give_up(entry.id, why);
                    false
                }
            };
            if is_empty {
                self.calls.push(PluginCall::Delete(entry.id.to_owned()));
            }
        }
    }

    /// The names follow from what exists, so a repeated request makes no second machine.
    fn create(&mut self, count: u32) {
        let names = (1..).map(|number| format!("{}-{}-{number}", self.wanted.prefix, self.wanted.version));
        let is_free = |name: &String| {
            let has_failed = self.queue.memory.failed_machines.contains(name);
            !has_failed && self.inventory.machines.iter().all(|machine| machine.id != *name)
        };
        self.calls.extend(names.filter(is_free).take(count as usize).map(PluginCall::Create));
    }

    /// Deletes up to `count` of the machines that pass `test`, if they are known to have no Node.
    fn delete_unjoined(&mut self, count: u32, test: impl Fn(&QueueEntry) -> bool) {
        if self.nodes_match {
            let unjoined = self.queue.entries.iter().filter(|entry| entry.node.is_none() && test(entry));
            self.calls.extend(unjoined.take(count as usize).map(|entry| PluginCall::Delete(entry.id.to_owned())));
        }
    }

    pub fn surge(&mut self) {
        for (_, entry) in self.members().into_iter().filter(|(_, entry)| !entry.to_remove && !has_booted(entry)) {
            if !self.require_join(entry.id, None, NOT_JOINED) {
                // The next attempt then makes a new one.
                self.delete_unjoined(1, |other| other.id == entry.id);
            }
        }
        if self.has_failed() {
            return;
        }
        let size = self.wanted.size;
        let margins = Margins::new(self.context.settings, size);
        let ready = self.queue.count(is_new_and_ready);
        let kept = self.queue.count(|entry| !entry.to_remove);
        let total = self.queue.entries.len() as u32;
        let width = if size == 0 {
            u32::MAX
        } else if ready > 0 {
            margins.widened(ready)
        } else {
            // With no surge, one old machine is risked.
            u32::from(margins.surge == 0 && kept == 0 && total >= size)
        };
        if width == 0 {
            self.delete_unjoined(u32::MAX, |entry| entry.to_remove);
        }
        // A drain that was begun for another version has nothing to show for this one.
        let context = self.context;
        self.retire(|entry| width > 0 || context.is_bad(entry.node));
        self.offer_spare_nodes(width, size.saturating_sub(margins.unavailable));

        let wanted = if total > kept { size.min(queue::widest(self.proved())) } else { size };
        // The surge of an abandoned version may have joined, and cannot go before this one has a canary.
        let canary = u32::from(margins.surge > 0 && kept == 0 && self.calls.is_empty());
        let room = (size + margins.surge).saturating_sub(total).max(canary);
        let count = wanted.saturating_sub(kept).min(room);
        // A pool that is short of machines gets them, whatever holds the roll back.
        if count > 0 && (total < size || !self.queue.holds_back(HeldBack::Surge)) {
            self.create(count);
        }
    }

    /// A bad node that the pool cannot spare stays, cordoned, so that the next attempt risks no other.
    pub fn revert_surge(&mut self) {
        self.retire(|_| true);
        self.calls.truncate(self.queue.entries.len().saturating_sub(self.wanted.size as usize));
        self.offer_spare_nodes(u32::MAX, 0);
    }

    pub fn remove(&mut self) {
        self.retire(|_| true);
        self.offer_spare_nodes(Margins::new(self.context.settings, self.queue.entries.len() as u32).total(), 0);
    }

    /// Ends surge machines that never joined, since they hold no pods.
    pub fn clean_up_surge(&mut self) {
        let excess = (self.queue.entries.len() as u32).saturating_sub(self.wanted.size);
        self.delete_unjoined(excess, |_| true);
    }
}
