//! One run of the planner: what both ways of replacing a machine share.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{Act, Aim, Machine, Memory, Plan, View};
use crate::drain::Stage;
use crate::marks::{self, Role};
use crate::node::{Node, NodePatch};
use crate::pool::{NodeState, NodeView, Outcome};
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub machine: &'a Machine,
    pub node: Option<&'a Node>,
    pub doomed: bool,
}

impl<'a> Member<'a> {
    pub fn id(&self) -> &'a str {
        &self.machine.id
    }

    pub fn is_ready(&self) -> bool {
        self.node.is_some_and(Node::is_ready)
    }

    pub fn is_draining(&self) -> bool {
        self.node.is_some_and(marks::is_draining)
    }

    /// It shows that the version boots.
    pub fn is_proof(&self) -> bool {
        !self.doomed && self.is_ready()
    }
}

pub struct Turn<'a> {
    pub view: &'a View<'a>,
    pub memory: &'a mut Memory,
    pub alarm: Alarm,
    pub members: Vec<Member<'a>>,
    /// The machines whose Nodes are cordoned after this turn.
    pub cordoned: BTreeSet<&'a str>,
    pub patches: Vec<NodePatch>,
    pub acts: Vec<Act>,
    pub waits: Vec<Wait>,
    /// These end the roll at once.
    pub failures: Vec<String>,
    draining: Vec<Node>,
    begun: u32,
}

impl<'a> Turn<'a> {
    pub fn new(view: &'a View<'a>, memory: &'a mut Memory, now: Timestamp) -> Self {
        let member = |machine: &'a Machine| {
            let node = machine.node(view.nodes);
            let doomed = match view.aim {
                Aim::Version(version) => view.inventory.version_of(machine, node) != Some(version),
                Aim::Removal => true,
                Aim::Release => false,
            };
            Member { machine, node, doomed }
        };
        let machines = view.inventory.machines.iter().filter(|machine| machine.pool == view.pool);
        let members =
            machines.filter(|it| view.aim != Aim::Removal || view.inventory.is_alive(it)).map(member).collect();
        let (cordoned, patches, acts, waits, failures, draining) = Default::default();
        Self {
            view,
            memory,
            alarm: Alarm::at(now),
            members,
            cordoned,
            patches,
            acts,
            waits,
            failures,
            draining,
            begun: 0,
        }
    }

    pub fn count(&self, test: impl Fn(&Member<'a>) -> bool) -> u32 {
        self.members.iter().filter(|member| test(member)).count() as u32
    }

    /// The machines that run pods, and are not about to lose them.
    pub fn available(&self) -> u32 {
        self.count(|member| member.is_ready() && !self.cordoned.contains(member.id()))
    }

    /// Waits for a machine to join, from `since` or else from now. False once its time is up.
    pub fn await_join(&mut self, id: &str, since: Option<Timestamp>, lack: &str) -> bool {
        let since = since.unwrap_or_else(|| *self.memory.awaited.entry(id.to_owned()).or_insert(self.alarm.now));
        let deadline = time::after(since, self.view.settings.join_timeout);
        let is_early = !self.alarm.reached(deadline);
        self.waits
            .extend(is_early.then(|| Wait::new(Reason::Replacement, format!("machine {id} {lack}")).until(deadline)));
        is_early
    }

    /// The same, and the roll fails with it.
    pub fn require_join(&mut self, id: &str, since: Option<Timestamp>, lack: &str) -> bool {
        let (is_early, timeout) = (self.await_join(id, since, lack), time::show(self.view.settings.join_timeout));
        self.failures.extend((!is_early).then(|| format!("after {timeout}, machine {id} {lack}")));
        is_early
    }

    /// The roll goes on without it, and fails in the end.
    pub fn give_up(&mut self, id: &str, why: String) {
        self.memory.given_up.insert(id.to_owned(), why);
    }

    pub fn is_given_up(&self, member: &Member) -> bool {
        self.memory.given_up.contains_key(member.id())
    }

    /// Carries a drain on. True once the node is empty.
    pub fn drain(&mut self, member: &Member<'a>, node: &Node) -> bool {
        let report = self.view.drains.iter().find(|report| report.node == node.name);
        let rest = self.view.settings.stall_timeout;
        let has_taker = self
            .candidates()
            .iter()
            .any(|other| !self.memory.parked.contains_key(other.id()) || self.has_rested(other));
        match report {
            _ if self.is_given_up(member) => return false,
            Some(report) if report.stage == Stage::TimedOut => {
                self.give_up(member.id(), report.to_string());
                return false;
            }
            // It goes back into service, so that the pool's other nodes get their turn.
            Some(report)
                if has_taker
                    && (report.is_stuck()
                        || report.stalled_since.is_some_and(|since| self.alarm.elapsed(since, rest))) =>
            {
                self.memory.parked.insert(member.id().to_owned(), self.alarm.now);
            }
            _ => {
                self.cordoned.insert(member.id());
                self.draining.push(node.clone());
            }
        }
        let starting = || Wait::new(Reason::Drain, format!("node {} is about to be drained", node.name));
        self.waits.push(
            report.map_or_else(starting, |report| Wait::new(Reason::Drain, report.to_string()).until(report.deadline)),
        );
        self.memory.silences.believe(node, &mut self.alarm)
            && report.is_some_and(|report| report.stage == Stage::Drained)
    }

    fn has_rested(&self, member: &Member) -> bool {
        let rest = self.view.settings.stall_timeout;
        self.memory.parked.get(member.id()).is_some_and(|since| time::after(*since, rest) <= self.alarm.now)
    }

    /// The machines that could begin to drain, best first.
    fn candidates(&self) -> Vec<Member<'a>> {
        let is_own = |member: &Member| member.node.is_some_and(|node| Some(node.name.as_str()) == self.view.own_node);
        let is_pending = |member: &Member| member.doomed && !self.is_given_up(member);
        let others_left = self.count(|member| is_pending(member) && !is_own(member)) > 0;
        let mut found = self.members.clone();
        found.retain(|it| is_pending(it) && it.node.is_some() && !it.is_draining() && !(is_own(it) && others_left));
        found.sort_by_key(|member| (self.memory.parked.get(member.id()).copied(), member.is_ready(), member.id()));
        found
    }

    /// Cordons machines while fewer than `width` are, as long as `least` others stay available.
    pub fn begin_drains(&mut self, width: u32, least: u32) {
        for member in self.candidates() {
            let is_needed = member.is_ready() && self.available() <= least;
            let is_resting =
                self.memory.parked.contains_key(member.id()) && !self.has_rested(&member) && !self.cordoned.is_empty();
            if self.cordoned.len() as u32 >= width.min(self.view.settings.max_parallel_drains)
                || is_needed
                || is_resting
            {
                continue;
            }
            if let Some(hold) = self.view.hold {
                return self.waits.push(hold.clone());
            }
            self.cordoned.insert(member.id());
            self.begun += 1;
        }
    }

    fn role(&self, member: &Member) -> Role {
        let repel = self.view.settings.repel_pods && self.count(Member::is_proof) > 0;
        match member.doomed {
            _ if self.cordoned.contains(member.id()) => Role::Draining { repel },
            true => Role::Waiting { repel },
            false => Role::Free,
        }
    }

    fn show(&self, member: &Member) -> NodeView {
        let is_away = member.node.is_none_or(|node| node.annotations.contains_key(marks::REINSTALL));
        let state = match member.doomed {
            _ if member.is_proof() => NodeState::New,
            true if !is_away && member.is_draining() => NodeState::Draining,
            true if !is_away => NodeState::Old,
            _ => NodeState::Booting,
        };
        let name = member.node.map_or(member.id(), |node| &node.name).to_owned();
        NodeView { name, zone: member.machine.zone.clone(), state }
    }

    pub fn finish(self) -> Plan {
        let (nodes, mut patches) =
            (self.members.iter().map(|member| self.show(member)).collect(), self.patches.clone());
        for (member, node) in self.members.iter().filter_map(|member| Some((member, member.node?))) {
            let is_patched = self.patches.iter().any(|patch| patch.name == node.name);
            let has_failed = self.waits.is_empty() && self.is_given_up(member);
            let patch = marks::assign_after(node, self.role(member), has_failed, self.alarm.now);
            patches.extend(patch.filter(|_| !is_patched));
        }
        let doomed = self.members.iter().filter(|member| member.doomed);
        let stuck = doomed.clone().filter(|member| !self.is_given_up(member)).map(Member::id);
        let mut reasons: Vec<String> = self.memory.given_up.values().cloned().collect();
        let outcome = match self.waits.iter().min_by_key(|wait| (wait.until.is_none(), wait.reason != Reason::Drain)) {
            _ if !self.failures.is_empty() => Outcome::Failed(self.failures.join("; ")),
            Some(wait) => Outcome::Waiting(wait.clone()),
            None if !patches.is_empty() || !self.acts.is_empty() => {
                Outcome::Waiting(Wait::new(Reason::Replacement, "its machines and nodes are being changed"))
            }
            None if doomed.clone().count() == 0 => Outcome::Done,
            None => {
                let stuck = crate::list_briefly(stuck);
                reasons
                    .extend((!stuck.is_empty()).then(|| format!("too few machines are available to replace {stuck}")));
                Outcome::Failed(reasons.join("; "))
            }
        };
        let doomed = doomed.filter_map(|member| Some(member.node?.name.clone())).collect();
        let Self { acts, draining, begun, alarm, .. } = self;
        Plan { patches, acts, draining, begun, doomed, nodes, outcome, wake_at: alarm.next }
    }
}
