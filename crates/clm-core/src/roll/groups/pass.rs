//! One run of the planner for groups, and what it concludes.

use std::time::Duration;

use super::editor::GroupEditor;
use super::pool_machines::{GroupMember, PoolMachines, base};
use super::{Balancing, GroupChange, GroupMemory, Intent, Pool, Process, Progress, Timer};
use crate::list_briefly;
use crate::roll::queue::{DrainQueue, Margins, QueueMemory};
use crate::roll::{Goal, Outcome, PoolDecision};
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};

/// A request whose answer was lost is taken not to have happened once the group has shown no sign of it for this long.
const LANDING_TIME: Duration = Duration::from_secs(20);
const MOST_ABANDONED: u32 = 10;

pub struct GroupPass<'a> {
    pub pool: Pool<'a>,
    pub goal: Goal,
    pub margins: Margins,
    pub memory: &'a mut GroupMemory,
    pub machines: PoolMachines<'a>,
    /// One for each group.
    pub editors: Vec<GroupEditor>,
    pub queue: DrainQueue<'a>,
}

impl<'a> GroupPass<'a> {
    pub fn new(pool: Pool<'a>, memory: &'a mut GroupMemory, queue: &'a mut QueueMemory) -> Self {
        let context = pool.context;
        let mut alarm = Alarm::at(context.cluster.now);
        memory.zones.observe(pool);
        let mut machines = PoolMachines::new(pool, &queue.failed_machines, &memory.zones);
        // Where the configuration boots, an instance that does not come up is replaced, and not waited for in vain.
        if context.goal.replaces() && machines.ready_and_current() > 0 && machines.count(|it| it.to_remove) > 0 {
            for machine in machines.all.iter_mut().filter(|machine| !machine.to_remove) {
                if queue.note_readiness(&machine.instance.id, machine.is_ready(), context.settings, &mut alarm) {
                    machine.to_remove = true;
                    memory.progress = None;
                }
            }
        }
        Self {
            pool,
            goal: context.goal,
            margins: Margins::new(context.settings, pool.groups.iter().map(base).sum()),
            memory,
            editors: pool.groups.iter().map(GroupEditor::new).collect(),
            queue: DrainQueue::new(context, queue, alarm, machines.entries(pool.groups)),
            machines,
        }
    }

    /// Also gives the steps for each group.
    pub fn run(mut self) -> (PoolDecision, Vec<(String, Vec<GroupChange>)>) {
        let settled = self.settle();
        let left = self.machines.count(|machine| machine.to_remove);
        match self.goal {
            // What a shrink has left in the ledgers is undone once the other controller has finished.
            Goal::Delegate | Goal::CleanUp if settled && left == 0 => self.clean_up(),
            Goal::Delegate | Goal::CleanUp => {}
            _ if settled => {
                self.protect();
                self.retire();
                self.offer_spare_nodes();
                self.resize();
            }
            _ => {
                for machine in self.machines.all.iter().filter(|machine| machine.to_remove && machine.is_draining()) {
                    if let Some(node) = machine.node {
                        self.queue.keep_draining(&machine.instance.id, node);
                    }
                }
            }
        }
        let outcome = self.outcome();
        self.register_again();
        self.memory.rolling |= left > 0;

        let edited = self.editors.into_iter().filter(|editor| !editor.steps.is_empty());
        let changes: Vec<_> = edited.map(|editor| (editor.group.name, editor.steps)).collect();
        let mut decision = self.queue.finish(outcome, !changes.is_empty());
        if left > 0 && !matches!(self.goal, Goal::Delegate | Goal::Revert) {
            decision.zones = self.pool.groups.iter().flat_map(|group| group.zones.clone()).collect();
        }
        (decision, changes)
    }

    /// How many machines may be in replacement at once.
    pub fn width(&self) -> u32 {
        let ready = if self.pool.context.is_proved() { self.machines.ready_and_current() } else { 0 };
        let width = if self.goal.replaces() { self.margins.widened(ready) } else { self.margins.total() };
        width.min(self.pool.context.settings.max_parallel_drains)
    }

    /// Whether every group's ledger tells the truth, so that its instances can be acted on.
    fn settle(&mut self) -> bool {
        let waits_before = self.queue.waits.len();
        for editor in &mut self.editors {
            let name = editor.group.name.clone();
            if editor.group.ledger.intent.is_none() {
                self.memory.forget(Timer::Intent, &name);
                continue;
            }
            let since = self.memory.since(Timer::Intent, &name, self.queue.alarm.now);
            let patience_over = self.queue.alarm.elapsed(since, LANDING_TIME);
            if patience_over && let Some(Intent::Repay { instance }) = &editor.group.ledger.intent {
                *self.memory.abandoned.entry(instance.clone()).or_default() += 1;
            }
            editor.settle(patience_over);
            let detail = format!("finding out whether the last change to group {name} was made");
            self.queue.waits.push(Wait::new(Reason::Retry, detail).until(time::after(since, LANDING_TIME)));
        }
        self.queue.waits.len() == waits_before
    }

    /// Whether a pool with nothing left to replace has all that it must have.
    pub fn is_whole(&self) -> bool {
        let groups = self.pool.groups;
        let available = |at| self.machines.count(|machine| machine.group == at && machine.is_available());
        let is_full = groups.iter().enumerate().all(|(at, group)| available(at) >= base(group));
        let expects_nodes =
            self.memory.rolling || groups.iter().any(|group| group.min > 0 || !group.instances.is_empty());
        match self.goal {
            Goal::Boot => is_full,
            Goal::Replace if self.memory.rolling && self.margins.unavailable > 0 => is_full,
            Goal::Replace => is_full || self.machines.ready_and_current() > 0 || !expects_nodes,
            _ => true,
        }
    }

    fn outcome(&mut self) -> Outcome {
        if self.goal == Goal::Revert {
            return self.queue.outcome_of_revert();
        }
        let left = self.machines.count(|machine| machine.to_remove);
        let owes_surge = self.goal.replaces() && self.pool.groups.iter().any(|group| group.ledger.surge > 0);
        let wait = self.queue.main_wait();
        if wait.is_none() && !owes_surge && left == 0 && self.is_whole() {
            return Outcome::Done;
        }
        if let Some(why) = self.queue.failure() {
            return Outcome::Failed(why);
        }
        if let Some((id, _)) = self.memory.abandoned.iter().find(|(_, count)| **count >= MOST_ABANDONED) {
            return Outcome::Failed(format!("instance {id} is drained, and AWS keeps refusing to terminate it"));
        }

        let ready = self.machines.ready_and_current();
        let now = self.queue.alarm.now;
        let best = self.memory.progress.get_or_insert(Progress { fewest_old: left, most_ready: ready, since: now });
        if left < best.fewest_old || ready > best.most_ready || wait.is_some() {
            *best =
                Progress { fewest_old: left.min(best.fewest_old), most_ready: ready.max(best.most_ready), since: now };
        }
        if let Some(wait) = wait {
            return Outcome::Waiting(wait);
        }
        if self.goal == Goal::Delegate {
            return self.memory.delegation.await_replacement(left, self.pool.context, &mut self.queue.alarm);
        }
        // With a ready machine, it is long enough for one that has failed to be found out and replaced.
        let patience = self.pool.context.settings.join_timeout.saturating_mul(if ready > 0 { 2 } else { 1 });
        let deadline = time::after(best.since, patience);
        if self.queue.alarm.reached(deadline) {
            return Outcome::Failed(format!("no progress in {}: {}", time::show(patience), self.shortage()));
        }
        Outcome::Waiting(Wait::new(Reason::Replacement, self.shortage()).until(deadline))
    }

    fn shortage(&self) -> String {
        let is_awaited =
            |machine: &&GroupMember| !machine.is_ready() && (machine.instance.current || machine.node.is_none());
        let unready = self.machines.all.iter().filter(is_awaited);
        let unfilled =
            self.editors.iter().filter(|editor| editor.unfilled() > 0).map(|GroupEditor { group, .. }| {
                match &group.launch_failure {
                    Some(failure) => format!("group {} cannot launch an instance: {failure}", group.name),
                    None if group.suspended.contains(&Process::Launch) => {
                        format!("group {} has launches suspended", group.name)
                    }
                    None => format!("group {} has yet to launch an instance", group.name),
                }
            });
        let lacks = list_briefly(unfilled.chain(unready.map(GroupMember::lack)));
        if lacks.is_empty() { "the groups are being adjusted".to_owned() } else { lacks }
    }

    /// A node that returns to service may have left its load balancers already.
    fn register_again(&mut self) {
        for machine in &self.machines.all {
            let id = &machine.instance.id;
            let returns = machine.is_draining() && !machine.is_bad && !self.queue.cordoned.contains(id.as_str());
            let is_serving = matches!(machine.instance.balancing, Balancing::Unused | Balancing::Healthy);
            let is_spared_by_shrink =
                self.goal == Goal::Shrink && !machine.to_remove && !self.pool.context.assessment.reorders_shrink();
            if returns && !is_serving && !is_spared_by_shrink {
                self.editors[machine.group].steps.push(GroupChange::Register { instance: id.clone() });
            }
        }
    }
}
