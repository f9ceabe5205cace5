//! Grows a pool for its roll, and puts its groups back as they were.

use std::time::Duration;

use super::books::Books;
use super::census::{Machine, short_zones};
use super::turn::Turn;
use super::{Clock, Goal, Process};
use crate::time;
use crate::waiting::{Reason, Wait};

/// A launch that was under way when launches were suspended has shown itself by then.
const LAUNCH_TIME: Duration = Duration::from_secs(60);

impl Turn<'_> {
    /// Whether a group's size can be lowered to what it has. An instance that landed afterwards would make it too
    /// large, and AWS would terminate an old node. Until then, this suspends launches and waits.
    fn is_still(&mut self, at: usize) -> bool {
        let (books, group) = (&mut self.books[at], &self.view.groups[at]);
        if !group.suspended.contains(&Process::Launch) {
            books.suspend(Process::Launch);
            self.memory.forget(Clock::Suspended, &group.name);
            return false;
        }
        let since = self.memory.since(Clock::Suspended, &group.name, self.alarm.now);
        let is_still =
            books.unfilled() == 0 || group.launch_failure.is_some() || self.alarm.elapsed(since, LAUNCH_TIME);
        if !is_still {
            let detail = format!("a launch in group {} may be under way", group.name);
            self.waits.push(Wait::new(Reason::Replacement, detail).until(time::after(since, LAUNCH_TIME)));
        }
        is_still
    }

    fn withdraw(&mut self, at: usize, by: u32) {
        if self.is_still(at) {
            self.books[at].withdraw(by);
        }
    }

    /// Keeps Auto Scaling from working against the roll.
    pub fn protect(&mut self) {
        for (at, books) in self.books.iter_mut().enumerate() {
            let limit = self.view.limit(&books.group);
            let too_large =
                limit.is_some_and(|limit| books.group.desired.max(books.group.instances.len() as u32) > limit);
            // A stack update follows a fit, and may change the zones.
            if self.census.doomed(at) > 0 || self.view.goal == Goal::Fit {
                books.suspend(Process::Rebalance);
            }
            match (self.view.goal, limit) {
                (Goal::Remove, _) => {
                    books.stop_autoscaling();
                    books.suspend(Process::Launch);
                }
                (Goal::Fit, Some(limit)) if too_large => {
                    books.suspend(Process::Launch);
                    books.lower_min(limit);
                }
                // Afterwards, a minimum that is still raised could not be told from the one that the stack has set.
                (Goal::Fit, _) if books.group.ledger.min.is_some_and(|moved| moved.to > moved.from) => {
                    books.restore_min()
                }
                (Goal::Roll | Goal::Boot, _) => {
                    books.restore_min();
                    books.forgive();
                    if self.census.doomed(at) == 0 {
                        books.claim_excess(limit);
                    }
                }
                _ => {}
            }
        }
    }

    pub fn resize(&mut self) {
        match self.view.goal {
            Goal::Roll | Goal::Boot => self.surge(),
            Goal::Fit => self.cap(),
            _ => {}
        }
    }

    fn surge(&mut self) {
        let is_over = self.census.count(|machine| machine.doomed) == 0 && self.is_whole();
        // What each group could use more surge for.
        let mut uncovered = Vec::new();
        for at in 0..self.books.len() {
            let books = &mut self.books[at];
            let is_left = |id: &str| books.group.instances.iter().any(|instance| instance.id == id);
            let doomed =
                self.census.count(|machine| machine.group == at && machine.doomed && is_left(&machine.instance.id));
            let surge = books.group.ledger.surge;
            if let Some((_, was_made)) = self.memory.spreads.get_mut(&at) {
                *was_made |= self.view.groups[at].ledger.surge > 0;
            }
            uncovered.push(doomed.saturating_sub(surge));
            // Surge is withdrawn only once nothing is left to go: a launch may be about to even out the zones.
            let hopeless = doomed == 0
                && (books.group.launch_failure.is_some() || books.group.suspended.contains(&Process::Launch));
            let needless = surge.min(books.unfilled());
            if needless > 0 && books.steps.is_empty() && (hopeless || doomed == 0 && !self.memory.rolling) {
                self.withdraw(at, needless);
                continue;
            }
            books.reopen();
            if is_over && surge == 0 {
                // A new instance goes to the emptiest zone, and the fullest then repays it with a drain. That is
                // repeated for as long as it helps.
                let zones = self.census.by_zone(at, &self.view.groups[at], |_| true);
                let spread = zones.iter().map(|(_, count)| count * count).sum();
                let is_uneven =
                    books.group.ledger.suspended.contains(&Process::Rebalance) && !short_zones(&zones).is_empty();
                if is_uneven
                    && self.memory.spreads.get(&at).is_none_or(|&(before, was_made)| spread < before || !was_made)
                {
                    self.memory.spreads.insert(at, (spread, false));
                    self.memory.rolling = true;
                    books.grow(1);
                    continue;
                }
                books.restore_max(self.view.limit(&books.group));
                books.restore_min();
                books.resume(Process::Rebalance);
            }
        }
        if self.view.hold.is_some() {
            return;
        }

        // A group that cannot launch keeps its request, and does not use up the others' share.
        let is_starved = |books: &Books| books.unfilled() > 0 && books.group.launch_failure.is_some();
        let in_use: u32 =
            self.books.iter().filter(|books| !is_starved(books)).map(|books| books.group.ledger.surge).sum();
        let mut added = vec![0; self.books.len()];
        let allowed =
            (self.width().min(self.margins().0) + self.stranded()).max(in_use + u32::from(self.lacks_canary()));
        for _ in in_use..allowed {
            let open = (0..added.len()).filter(|&at| {
                uncovered[at] > added[at] && (!is_starved(&self.books[at]) || self.books[at].group.ledger.surge == 0)
            });
            let Some(at) = open
                .min_by_key(|&at| (self.books[at].group.ledger.surge + added[at], std::cmp::Reverse(uncovered[at])))
            else {
                break;
            };
            added[at] += 1;
        }
        for (books, by) in self.books.iter_mut().zip(added).filter(|(_, by)| *by > 0) {
            books.grow(by);
        }
    }

    /// The surge of an abandoned configuration may hold pods, so none of it can make room for a trial of the present
    /// one: it has joined, or no machine has and this may be the wrong cluster.
    fn lacks_canary(&self) -> bool {
        let is_at_rest = self.books.iter().all(|books| books.unfilled() == 0 && books.steps.is_empty());
        let is_empty = |machine: &Machine| machine.node.is_none() && self.view.nodes_match;
        is_at_rest
            && self.margins().0 > 0
            && self.census.count(|machine| machine.instance.current || is_empty(machine)) == 0
    }

    /// Surge in groups whose remaining nodes are all blocked. It cannot move to another zone, so it is not counted.
    fn stranded(&self) -> u32 {
        let is_blocked = |id: &str, node: &str| {
            self.memory.given_up.contains_key(id)
                || self.view.own_node == Some(node)
                || self.view.drains.iter().any(|report| report.node == node && report.is_stuck())
                || self.memory.since.contains_key(&(super::Clock::Parked, id.to_owned()))
        };
        let can_go = |at: usize| {
            let blocked =
                |machine: &Machine| machine.node.is_some_and(|node| is_blocked(&machine.instance.id, &node.name));
            self.census.count(|machine| machine.group == at && machine.doomed && !blocked(machine))
        };
        let groups = self.books.iter().enumerate();
        groups
            .filter(|(at, _)| self.census.doomed(*at) > 0 && can_go(*at) == 0)
            .map(|(_, books)| books.group.ledger.surge)
            .sum()
    }

    /// Once a group fits, its maximum is lowered at once, so that it cannot grow again before the stack does that.
    fn cap(&mut self) {
        for at in 0..self.books.len() {
            let Books { group, steps } = &self.books[at];
            let Some(limit) = self.view.limit(group).filter(|_| self.census.doomed(at) == 0 && steps.is_empty()) else {
                continue;
            };
            let excess = group.desired.saturating_sub(limit).min(group.ledger.surge);
            if excess > 0 {
                self.withdraw(at, excess);
            } else if group.max <= limit || self.is_still(at) {
                let books = &mut self.books[at];
                books.lower_min(limit);
                books.lower_max(limit);
                books.resume(Process::Launch);
            }
        }
    }

    /// Surge that has joined holds pods by now. It stays in the ledger, for the next roll to repay.
    pub fn release(&mut self) {
        // A minimum that a crash left raised would keep the group from shrinking.
        self.books.iter_mut().for_each(Books::restore_min);
        self.discard_unjoined();
        for at in 0..self.books.len() {
            let books = &mut self.books[at];
            if !books.steps.is_empty() {
                continue;
            }
            books.forgive();
            let unfilled = books.group.ledger.surge.min(books.unfilled());
            if unfilled > 0 {
                self.withdraw(at, unfilled);
                continue;
            }
            books.reopen();
            books.restore_max(self.view.limit(&books.group));
            // With uneven zones, AZRebalance would terminate an undrained node at once. The next roll evens them out.
            let zones = self.census.by_zone(at, &self.view.groups[at], |_| true);
            if short_zones(&zones).is_empty() {
                books.resume(Process::Rebalance);
            }
        }
    }
}
