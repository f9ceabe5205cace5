//! Takes the machines that are to go through their drain, out of their load balancers, and to their end.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::pass::GroupPass;
use super::pool_machines::{GroupMember, base, short_zones};
use super::{Balancing, GroupChange, Process, Timer};
use crate::roll::Goal;
use crate::time;
use crate::waiting::{Reason, Wait};

impl GroupPass<'_> {
    pub fn retire(&mut self) {
        for machine in self.machines.all.clone().iter().filter(|machine| machine.to_remove) {
            match machine.node {
                None => self.end_unjoined(machine),
                // The machine that is on its way can give the proof, and pods may need this node meanwhile.
                Some(_) if self.queue.risks_node() && !self.may_risk_one() && !machine.is_bad => {
                    self.memory.forget(Timer::Deregistration, &machine.instance.id)
                }
                Some(node) if self.queue.follow_drain(&machine.instance.id, node) => self.end_drained(machine),
                Some(_) if !machine.is_draining() => self.memory.forget(Timer::Deregistration, &machine.instance.id),
                Some(_) => {}
            }
        }
    }

    /// An old machine goes only while a new one shows that the configuration boots. With no surge, one is risked.
    fn may_remove(&self) -> bool {
        !self.goal.replaces() || self.machines.ready_and_current() > 0 || self.may_risk_one()
    }

    fn end_unjoined(&mut self, machine: &GroupMember) {
        let group = &self.pool.groups[machine.group];
        let context = self.pool.context;
        let has_failed = self.queue.memory.failed_machines.contains(&machine.instance.id);
        let is_spare = group.ledger.surge > 0 && machine.instance.current && !has_failed;
        let has_waited = self.queue.alarm.elapsed(machine.instance.launched, context.settings.join_timeout);
        // If no machine at all has a Node, this may be the wrong cluster, and the machine may be full of pods.
        let is_known_empty = if self.goal.replaces() {
            self.machines.ready_and_current() > 0
                || self.may_risk_one() && self.queue.cordoned.is_empty()
                || context.cluster.nodes_match && self.machines.never_joined(machine)
        } else {
            context.cluster.nodes_match
        };
        if is_spare || self.machines.is_failed_canary(machine, group) || has_waited && is_known_empty {
            self.terminate(machine);
        }
    }

    fn end_drained(&mut self, machine: &GroupMember) {
        // With no surge to repay, the group would only launch another bad one, which would attract pods.
        let group = &self.editors[machine.group].group;
        let is_spare = group.ledger.surge > 0 && !group.needs_for_base(machine.instance);
        if self.goal == Goal::Revert && !is_spare || !self.may_remove() && !machine.is_bad {
            return;
        }
        let id = &machine.instance.id;
        let timeout = self.pool.context.settings.deregistration_timeout;
        // One that is not in service yet is about to be registered, or has been since it was read.
        let balancing = machine.instance.balancing;
        if balancing == Balancing::Unused || balancing == Balancing::Out && machine.instance.in_service {
            return self.terminate(machine);
        }
        let now = self.queue.alarm.now;
        let since = self.memory.since(Timer::Deregistration, id, now);
        let has_timed_out = self.queue.alarm.elapsed(since, timeout);
        let is_registered = !matches!(balancing, Balancing::Leaving | Balancing::Out);
        if is_registered && (since == now || !has_timed_out) {
            self.editors[machine.group].steps.push(GroupChange::Deregister { instance: id.clone() });
        } else if has_timed_out {
            return self.terminate(machine);
        }
        let detail = format!("instance {id} is leaving its load balancers");
        self.queue.waits.push(Wait::new(Reason::LoadBalancer, detail).until(time::after(since, timeout)));
    }

    fn terminate(&mut self, machine: &GroupMember) {
        let at = machine.group;
        let edited = &self.editors[at].group;
        let ended = (self.pool.groups[at].instances.len() - edited.instances.len()) as u32;
        // Each abandoned configuration may have added a canary.
        let is_excess = edited.ledger.surge > self.margins.surge.max(1);
        let is_among_last = self.machines.to_remove_in(at) - ended <= edited.ledger.surge || is_excess;
        // Shrinking here would leave the zones uneven, a zone empty or the base short. So it is replaced, and another
        // machine repays the surge afterwards.
        let kept = self.machines.by_zone(at, &self.pool.groups[at], |other| !other.to_remove);
        let zone = machine.instance.zone.as_str();
        let empties_zone = edited.instances.iter().filter(|other| other.zone == zone).count() == 1
            && self.memory.zones.need(edited, zone).is_some();
        let is_needed = !machine.instance.current && (short_zones(&kept).contains(&zone) || empties_zone)
            || edited.needs_for_base(machine.instance);
        let makes_room = (machine.node.is_none() || machine.is_bad)
            && self.machines.ready_and_current() == 0
            && self.machines.to_remove_in(at) > 1;
        let shrink = !self.goal.replaces() || is_among_last && !is_needed && !makes_room;
        self.editors[at].terminate(&machine.instance.id, shrink);
    }

    /// Without surge and without a ready new node, one machine may go, and only while no earlier one is still missing.
    fn may_risk_one(&self) -> bool {
        self.margins.surge == 0
            && self.machines.count(|machine| machine.instance.current) == 0
            && self.editors.iter().all(|editor| editor.unfilled() == 0)
    }

    pub fn offer_spare_nodes(&mut self) {
        let width = self.width();
        let may_risk_one = self.may_risk_one();
        let Self { machines, pool, goal, margins, queue, .. } = self;
        let has_room = |machine: &GroupMember, cordoned: &BTreeSet<&str>| {
            if !goal.replaces() {
                return true;
            }
            if machines.ready_and_current() == 0 {
                // A machine that an earlier commit broke has used up the risk.
                let all_work = machines.all.iter().all(GroupMember::runs_pods);
                return may_risk_one && cordoned.is_empty() && (all_work || !machine.runs_pods());
            }
            let serving = |at: usize| machines.serving(at, cordoned);
            let groups = pool.groups.iter().enumerate();
            let missing: u32 = groups.map(|(at, group)| base(group).saturating_sub(serving(at))).sum();
            let serves = if machine.instance.current { machine.is_ready() } else { machine.runs_pods() };
            !serves || serving(machine.group) > base(&pool.groups[machine.group]) || missing < margins.unavailable
        };
        let find = |id: &str| machines.all.iter().find(|machine| machine.instance.id == id);
        queue.begin_drains(width, |entry, cordoned| find(entry.id).is_some_and(|it| has_room(it, cordoned)));
    }

    /// Ends surge instances that never joined, since they hold no pods. One that takes requests is about to join.
    pub fn discard_unjoined(&mut self) {
        let is_unused =
            |machine: &&GroupMember| machine.node.is_none() && machine.instance.balancing != Balancing::Healthy;
        let mut unjoined: Vec<&GroupMember> = self.machines.all.iter().filter(is_unused).collect();
        unjoined.sort_by_key(|machine| Reverse(machine.instance.launched));
        for machine in unjoined {
            let is_surge =
                machine.instance.current || self.machines.is_failed_canary(machine, &self.pool.groups[machine.group]);
            let group = &self.editors[machine.group].group;
            if is_surge && group.ledger.surge > 0 && !group.needs_for_base(machine.instance) {
                // It may have evened out the zones since a Spot loss. The next pass resumes this if they are even.
                self.editors[machine.group].suspend(Process::Rebalance);
                self.editors[machine.group].terminate(&machine.instance.id, true);
            }
        }
    }
}
