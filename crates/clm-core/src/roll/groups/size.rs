//! Grows a pool for its roll, and puts its groups back as they were.

use std::time::Duration;

use super::editor::GroupEditor;
use super::pass::GroupPass;
use super::pool_machines::{GroupMember, short_zones};
use super::{EveningOut, Process, Timer};
use crate::roll::{Goal, HeldBack};
use crate::time;
use crate::waiting::{Reason, Wait};

/// A launch that was under way when launches were suspended has shown itself by then.
const LAUNCH_TIME: Duration = Duration::from_secs(60);

impl GroupPass<'_> {
    /// Whether a group's size can be lowered to what it has. An instance that landed afterwards would make it too
    /// large, and AWS would terminate an old node. Until then, this suspends launches and waits.
    fn is_still(&mut self, at: usize) -> bool {
        let editor = &mut self.editors[at];
        let group = &self.pool.groups[at];
        if !group.suspended.contains(&Process::Launch) {
            editor.suspend(Process::Launch);
            self.memory.forget(Timer::Suspension, &group.name);
            return false;
        }
        let since = self.memory.since(Timer::Suspension, &group.name, self.queue.alarm.now);
        let is_still =
            editor.unfilled() == 0 || group.launch_failure.is_some() || self.queue.alarm.elapsed(since, LAUNCH_TIME);
        if !is_still {
            let detail = format!("a launch in group {} may be under way", group.name);
            self.queue.waits.push(Wait::new(Reason::Replacement, detail).until(time::after(since, LAUNCH_TIME)));
        }
        is_still
    }

    fn withdraw(&mut self, at: usize, by: u32) {
        if self.is_still(at) {
            self.editors[at].withdraw(by);
        }
    }

    /// Keeps Auto Scaling from working against the roll.
    pub fn protect(&mut self) {
        for (at, editor) in self.editors.iter_mut().enumerate() {
            let limit = self.pool.limit(&editor.group);
            let too_large =
                limit.is_some_and(|limit| editor.group.desired.max(editor.group.instances.len() as u32) > limit);
            // A stack update follows a shrink, and may change the zones.
            if self.machines.to_remove_in(at) > 0 || self.goal == Goal::Shrink {
                editor.suspend(Process::Rebalance);
            }
            match (self.goal, limit) {
                (Goal::Remove, _) => {
                    editor.stop_autoscaling();
                    editor.suspend(Process::Launch);
                }
                (Goal::Shrink, Some(limit)) if too_large => {
                    editor.suspend(Process::Launch);
                    editor.lower_min(limit);
                }
                // Afterwards, a minimum that is still raised could not be told from the one that the stack has set.
                (Goal::Shrink, _) if editor.group.ledger.min.is_some_and(|moved| moved.to > moved.from) => {
                    editor.restore_min()
                }
                (Goal::Revert, _) => editor.restore_min(),
                (Goal::Replace | Goal::Boot, _) => {
                    editor.restore_min();
                    editor.forgive();
                    if self.machines.to_remove_in(at) == 0 {
                        editor.claim_excess(limit);
                    }
                }
                _ => {}
            }
        }
    }

    pub fn resize(&mut self) {
        match self.goal {
            Goal::Replace | Goal::Boot => self.surge(),
            Goal::Shrink => self.cap(),
            _ => {}
        }
    }

    fn surge(&mut self) {
        let is_over = self.machines.count(|machine| machine.to_remove) == 0 && self.is_whole();
        // How much more surge each group could use.
        let mut uncovered = Vec::new();
        for at in 0..self.editors.len() {
            let editor = &mut self.editors[at];
            let is_left = |id: &str| editor.group.instances.iter().any(|instance| instance.id == id);
            let left = self
                .machines
                .count(|machine| machine.group == at && machine.to_remove && is_left(&machine.instance.id));
            let surge = editor.group.ledger.surge;
            if let Some(attempt) = self.memory.evening_out.get_mut(&at) {
                attempt.has_surged |= self.pool.groups[at].ledger.surge > 0;
            }
            uncovered.push(left.saturating_sub(surge));
            // Surge is withdrawn only once nothing is left to go: a launch may be about to even out the zones.
            let cannot_launch =
                editor.group.launch_failure.is_some() || editor.group.suspended.contains(&Process::Launch);
            let needless = surge.min(editor.unfilled());
            if needless > 0 && editor.steps.is_empty() && left == 0 && (cannot_launch || !self.memory.rolling) {
                self.withdraw(at, needless);
                continue;
            }
            editor.reopen();
            let is_at_rest = left == 0 && editor.unfilled() == 0 && editor.steps.is_empty();
            if is_at_rest && self.memory.zones.is_returning(&editor.group) && !self.queue.holds_back(HeldBack::Surge) {
                self.memory.zones.note_attempt(&editor.group);
                editor.grow(1);
            }
            if is_over && surge == 0 && !self.even_out_zones(at) {
                let editor = &mut self.editors[at];
                editor.restore_max(self.pool.limit(&editor.group));
                editor.restore_min();
                editor.resume(Process::Rebalance);
            }
        }
        self.add_surge(&uncovered);
    }

    /// A new instance goes to the emptiest zone, and the fullest then repays it with a drain. That is repeated for as
    /// long as it helps. True if the group grows for it.
    fn even_out_zones(&mut self, at: usize) -> bool {
        let editor = &mut self.editors[at];
        let zones = self.machines.by_zone(at, &self.pool.groups[at], |_| true);
        let unevenness = zones.iter().map(|(_, count)| count * count).sum();
        let is_uneven = editor.group.ledger.suspended.contains(&Process::Rebalance) && !short_zones(&zones).is_empty();
        let last_attempt = self.memory.evening_out.get(&at);
        let may_help = last_attempt.is_none_or(|last| unevenness < last.unevenness || !last.has_surged);
        if is_uneven && may_help {
            self.memory.evening_out.insert(at, EveningOut { unevenness, has_surged: false });
            self.memory.rolling = true;
            editor.grow(1);
        }
        is_uneven && may_help
    }

    /// Shares out the surge that the roll may have by now. `uncovered` says how much each group could use.
    fn add_surge(&mut self, uncovered: &[u32]) {
        // A group that cannot launch keeps its request, and does not use up the others' share.
        let is_starved = |editor: &GroupEditor| editor.unfilled() > 0 && editor.group.launch_failure.is_some();
        let in_use: u32 =
            self.editors.iter().filter(|editor| !is_starved(editor)).map(|editor| editor.group.ledger.surge).sum();
        let mut added = vec![0; self.editors.len()];
        let allowed =
            (self.width().min(self.margins.surge) + self.stranded()).max(in_use + u32::from(self.lacks_canary()));
        for _ in in_use..allowed {
            let open = (0..added.len()).filter(|&at| {
                uncovered[at] > added[at]
                    && (!is_starved(&self.editors[at]) || self.editors[at].group.ledger.surge == 0)
            });
            let Some(at) = open
                .min_by_key(|&at| (self.editors[at].group.ledger.surge + added[at], std::cmp::Reverse(uncovered[at])))
            else {
                break;
            };
            added[at] += 1;
        }
        if added.iter().all(|by| *by == 0) || self.queue.holds_back(HeldBack::Surge) {
            return;
        }
        for (editor, by) in self.editors.iter_mut().zip(added).filter(|(_, by)| *by > 0) {
            editor.grow(by);
        }
    }

    /// The surge of an abandoned configuration may hold pods, so none of it can make room for a trial of the present
    /// one: it has joined, or no machine has and this may be the wrong cluster.
    fn lacks_canary(&self) -> bool {
        let is_at_rest = self.editors.iter().all(|editor| editor.unfilled() == 0 && editor.steps.is_empty());
        let is_empty = |machine: &GroupMember| machine.node.is_none() && self.pool.context.cluster.nodes_match;
        is_at_rest
            && self.margins.surge > 0
            && self.machines.count(|machine| machine.instance.current || is_empty(machine)) == 0
    }

    /// Surge in groups whose remaining nodes are all blocked. It cannot move to another zone, so it is not counted.
    fn stranded(&self) -> u32 {
        let can_go = |at: usize| {
            let blocked = |machine: &GroupMember| {
                machine.node.is_some_and(|node| self.queue.is_blocked(&machine.instance.id, node))
            };
            self.machines.count(|machine| machine.group == at && machine.to_remove && !blocked(machine))
        };
        let groups = self.editors.iter().enumerate();
        groups
            .filter(|(at, _)| self.machines.to_remove_in(*at) > 0 && can_go(*at) == 0)
            .map(|(_, editor)| editor.group.ledger.surge)
            .sum()
    }

    /// Once a group fits, its maximum is lowered at once, so that it cannot grow again before the stack does that.
    fn cap(&mut self) {
        for at in 0..self.editors.len() {
            let GroupEditor { group, steps } = &self.editors[at];
            let Some(limit) = self.pool.limit(group) else { continue };
            if self.machines.to_remove_in(at) != 0 || !steps.is_empty() {
                continue;
            }
            let excess = group.desired.saturating_sub(limit).min(group.ledger.surge);
            if excess > 0 {
                self.withdraw(at, excess);
            } else if group.max <= limit || self.is_still(at) {
                let editor = &mut self.editors[at];
                editor.lower_min(limit);
                editor.lower_max(limit);
                editor.resume(Process::Launch);
            }
        }
    }

    /// Surge that has joined holds pods by now. It stays in the ledger, for the next roll to repay.
    pub fn clean_up(&mut self) {
        // A minimum that a crash left raised would keep the group from shrinking.
        self.editors.iter_mut().for_each(GroupEditor::restore_min);
        self.discard_unjoined();
        for at in 0..self.editors.len() {
            let editor = &mut self.editors[at];
            if !editor.steps.is_empty() {
                continue;
            }
            editor.forgive();
            let unfilled = editor.group.ledger.surge.min(editor.unfilled());
            if unfilled > 0 {
                self.withdraw(at, unfilled);
                continue;
            }
            editor.reopen();
            editor.restore_max(self.pool.limit(&editor.group));
            // With uneven zones, AZRebalance would terminate an undrained node at once. The next roll evens them out.
            let zones = self.machines.by_zone(at, &self.pool.groups[at], |_| true);
            if short_zones(&zones).is_empty() {
                editor.resume(Process::Rebalance);
            }
        }
    }
}
