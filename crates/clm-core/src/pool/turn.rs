//! One run of the pool planner, and what it concludes.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::books::Books;
use super::census::{Census, Machine, base};
use super::{Balancing, Clock, Counts, Goal, GroupChange, Intent, Memory, Outcome, Plan, View};
use crate::list_briefly;
use crate::marks::{self, Role};
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};

/// A request whose answer was lost is taken not to have happened once the group has shown no sign of it for this long.
const LANDING_TIME: Duration = Duration::from_secs(20);
/// More instances than this that never get ready are not bad luck.
const MOST_DUDS: usize = 3;
const MOST_ABANDONED: u32 = 10;
/// Each new node that is ready lets this many more be replaced at once: one canary, then 4, then 16.
const WIDENING: u32 = 4;

pub struct Turn<'a> {
    pub view: &'a View<'a>,
    pub memory: &'a mut Memory,
    pub alarm: Alarm,
    pub census: Census<'a>,
    pub books: Vec<Books>,
    /// The instances that are draining after this turn.
    pub draining: BTreeSet<&'a str>,
    pub begun: u32,
    pub wants_allowance: bool,
    /// Waits that have a deadline of their own.
    pub waits: Vec<Wait>,
}

impl<'a> Turn<'a> {
    pub fn new(view: &'a View<'a>, memory: &'a mut Memory, now: Timestamp) -> Self {
        let census = Census::take(view, |id| memory.duds.contains(id));
        let books = view.groups.iter().map(Books::open).collect();
        let (draining, waits) = Default::default();
        Self { view, memory, alarm: Alarm::at(now), census, books, draining, begun: 0, wants_allowance: false, waits }
    }

    pub fn play(mut self) -> Plan {
        let settled = self.settle();
        self.find_duds();
        match self.view.goal {
            // What a shrink has left in the ledgers is undone once the other controller has finished.
            Goal::Delegate if settled && self.census.count(|machine| machine.doomed) == 0 => self.release(),
            Goal::Delegate => {}
            Goal::Release if settled => self.release(),
            Goal::Release => {}
            _ if settled => {
                self.protect();
                self.retire();
                self.begin_drains();
                self.resize();
            }
            _ => self.draining.extend(
                self.census.machines.iter().filter(|m| m.doomed && m.is_draining()).map(|m| m.instance.id.as_str()),
            ),
        }
        let outcome = self.outcome(settled);
        self.finish(outcome)
    }

    pub fn replaces(&self) -> bool {
        matches!(self.view.goal, Goal::Roll | Goal::Boot)
    }

    /// `max_surge` and `max_unavailable` as numbers of machines.
    pub fn margins(&self) -> (u32, u32) {
        let (settings, size) = (self.view.settings, self.view.groups.iter().map(base).sum::<u32>().max(1));
        let surge = settings.max_surge.rounded_up(size);
        (surge, settings.max_unavailable.rounded_down(size).max(u32::from(surge == 0)))
    }

    /// How many machines may be in replacement at once.
    pub fn width(&self) -> u32 {
        let (surge, unavailable) = self.margins();
        let widest = surge.saturating_add(unavailable).min(self.view.settings.max_parallel_drains);
        if self.replaces() { (self.census.proof() * WIDENING).min(widest).max(1) } else { widest }
    }

    /// Whether every group's ledger tells the truth, so that the census can be acted on.
    fn settle(&mut self) -> bool {
        for books in &mut self.books {
            let name = books.group.name.clone();
            if books.group.ledger.intent.is_none() {
                self.memory.forget(Clock::Intent, &name);
                continue;
            }
            let since = self.memory.since(Clock::Intent, &name, self.alarm.now);
            let patience_over = self.alarm.elapsed(since, LANDING_TIME);
            if let Some(Intent::Repay { instance }) = books.group.ledger.intent.as_ref().filter(|_| patience_over) {
                *self.memory.abandoned.entry(instance.clone()).or_default() += 1;
            }
            books.settle(patience_over);
            let detail = format!("finding out whether the last change to group {name} was made");
            self.waits.push(Wait::new(Reason::Retry, detail).until(time::after(since, LANDING_TIME)));
        }
        self.waits.is_empty()
    }

    /// Where the configuration is proved, an instance that does not come up is replaced, and not waited for in vain.
    fn find_duds(&mut self) {
        if !self.replaces() || self.census.proof() == 0 || self.census.count(|machine| machine.doomed) == 0 {
            return;
        }
        for machine in self.census.machines.iter_mut().filter(|machine| !machine.doomed) {
            let id = &machine.instance.id;
            if machine.is_ready() {
                self.memory.forget(Clock::Unready, id);
                continue;
            }
            let since = self.memory.since(Clock::Unready, id, self.alarm.now);
            if self.memory.duds.len() < MOST_DUDS && self.alarm.elapsed(since, self.view.settings.join_timeout) {
                machine.doomed = self.memory.duds.insert(id.clone());
                self.memory.progress = None;
            }
        }
    }

    /// Whether a pool with nothing left to replace has all that it must have.
    pub fn is_whole(&self) -> bool {
        let groups = self.view.groups;
        let ready = |at| self.census.count(|machine| machine.group == at && machine.is_available());
        let full = groups.iter().enumerate().all(|(at, group)| ready(at) >= base(group));
        let expects_nodes =
            self.memory.rolling || groups.iter().any(|group| group.min > 0 || !group.instances.is_empty());
        match self.view.goal {
            Goal::Boot => full,
            Goal::Roll if self.memory.rolling && self.margins().1 > 0 => full,
            Goal::Roll => full || self.census.proof() > 0 || !expects_nodes,
            _ => true,
        }
    }

    fn outcome(&mut self, settled: bool) -> Outcome {
        let doomed = self.census.count(|machine| machine.doomed);
        let acting = self.books.iter().any(|books| !books.steps.is_empty());
        let owes = self.replaces() && self.view.groups.iter().any(|group| group.ledger.surge > 0);
        if settled && self.waits.is_empty() && !acting && !owes && doomed == 0 && self.is_whole() {
            return Outcome::Done;
        }
        if doomed > 0 && doomed == self.census.count(|machine| machine.doomed && self.is_given_up(machine)) {
            return Outcome::Failed(self.memory.given_up.values().cloned().collect::<Vec<_>>().join("; "));
        }

        if let Some((id, _)) = self.memory.abandoned.iter().find(|(_, count)| **count >= MOST_ABANDONED) {
            return Outcome::Failed(format!("instance {id} is drained, and AWS keeps refusing to terminate it"));
        }

        let (proof, now) = (self.census.proof(), self.alarm.now);
        let (fewest, most, since) = self.memory.progress.get_or_insert((doomed, proof, now));
        if doomed < *fewest || proof > *most || !self.waits.is_empty() {
            (*fewest, *most, *since) = (doomed.min(*fewest), proof.max(*most), now);
        }
        if let Some(wait) = self.waits.first() {
            return Outcome::Waiting(wait.clone());
        }
        let join_timeout = self.view.settings.join_timeout;
        let since = *since;
        let (reason, patience, detail) = match self.view.goal {
            Goal::Delegate => {
                (Reason::Delegated, self.view.drain_timeout, format!("{doomed} old nodes are marked for replacement"))
            }
            // Long enough for a dud to be found out.
            _ if proof > 0 => (Reason::Replacement, join_timeout.saturating_mul(2), self.shortage()),
            _ => (Reason::Replacement, join_timeout, self.shortage()),
        };
        let deadline = time::after(since, patience);
        if self.alarm.reached(deadline) {
            return Outcome::Failed(format!("no progress in {}: {detail}", time::show(patience)));
        }
        Outcome::Waiting(Wait::new(reason, detail).until(deadline))
    }

    fn shortage(&self) -> String {
        let unready = self
            .census
            .machines
            .iter()
            .filter(|machine| !machine.is_ready() && (machine.instance.current || machine.node.is_none()));
        let unfilled = self.books.iter().filter(|books| books.unfilled() > 0).map(|Books { group, .. }| {
            match &group.launch_failure {
                Some(failure) => format!("group {} cannot launch an instance: {failure}", group.name),
                None if group.suspended.contains(&super::Process::Launch) => {
                    format!("group {} has launches suspended", group.name)
                }
                None => format!("group {} has yet to launch an instance", group.name),
            }
        });
        let lacks = list_briefly(unfilled.chain(unready.map(Machine::lack)));
        if lacks.is_empty() { "the groups are being adjusted".to_owned() } else { lacks }
    }

    pub fn is_given_up(&self, machine: &Machine) -> bool {
        self.memory.given_up.contains_key(&machine.instance.id)
    }

    fn role(&self, machine: &Machine, busy: bool) -> Role {
        // Until a new node is ready, the old ones are all that pods have.
        let repel = self.view.settings.repel_pods && (!self.replaces() || self.census.proof() > 0);
        match self.view.goal {
            _ if self.draining.contains(machine.instance.id.as_str()) => Role::Draining { repel },
            _ if machine.doomed => Role::Waiting { repel },
            Goal::Roll | Goal::Boot if busy => Role::Replacement,
            _ => Role::Free,
        }
    }

    fn finish(mut self, outcome: Outcome) -> Plan {
        let machines = &self.census.machines;
        let doomed: Vec<String> =
            machines.iter().filter(|machine| machine.doomed).map(|machine| machine.instance.id.clone()).collect();
        self.memory.rolling |= !doomed.is_empty();
        let (mut patches, mut draining) = (Vec::new(), Vec::new());
        for (machine, node) in machines.iter().filter_map(|machine| Some((machine, machine.node?))) {
            if self.view.goal == Goal::Fit && !machine.doomed {
                // Whatever marks it has belong to the roll that follows.
                continue;
            }
            let role = self.role(machine, !doomed.is_empty());
            match (machine.is_draining(), role, machine.instance.balancing) {
                (true, Role::Draining { .. }, _) => draining.push(node.clone()),
                (true, _, Balancing::Leaving | Balancing::Out | Balancing::Unhealthy) => {
                    self.books[machine.group]
                        .steps
                        .push(GroupChange::Register { instance: machine.instance.id.clone() });
                }
                _ => {}
            }
            let has_failed = matches!(outcome, Outcome::Failed(_)) && self.is_given_up(machine);
            patches.extend(marks::assign_after(node, role, has_failed, self.alarm.now));
        }
        let outcome = match outcome {
            Outcome::Done if !patches.is_empty() => {
                Outcome::Waiting(Wait::new(Reason::Replacement, "marks are being removed"))
            }
            other => other,
        };
        let nodes: Vec<_> = machines.iter().map(Machine::view).collect();
        let changes =
            self.books.into_iter().filter(|books| !books.steps.is_empty()).map(|books| (books.group.name, books.steps));
        let Self { begun, wants_allowance, .. } = self;
        Plan {
            changes: changes.collect(),
            patches,
            draining,
            begun,
            wants_allowance,
            doomed,
            counts: Counts::of(&nodes),
            nodes,
            outcome,
            wake_at: self.alarm.next,
        }
    }
}
