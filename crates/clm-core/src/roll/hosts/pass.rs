//! One run of the planner for hosts: drain, run the Pod, wait for the host to return, uncordon, and record the version.

use std::collections::BTreeSet;

use super::run::{Run, RunProgress};
use super::{HostAction, HostMemory, HostPool, HostReading, UNPROVED_VERSION, Upgrade, VERSION_LABEL, version_of};
use crate::node::{Node, NodePatch};
use crate::roll::queue::{DrainQueue, Margins, QueueEntry, QueueMemory};
use crate::roll::{Goal, NodeState, Outcome, PoolContext, PoolDecision};
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};
use crate::{list_briefly, marks};

/// How often the Pod runs on one host in one attempt, if a reboot cuts it short each time.
const MOST_RUNS: u32 = 4;

pub struct HostPass<'a> {
    context: &'a PoolContext<'a>,
    pool: &'a HostPool,
    reading: &'a HostReading,
    memory: &'a mut HostMemory,
    queue: DrainQueue<'a>,
    actions: Vec<HostAction>,
    /// How many hosts have a run under way once this pass is done, or have just ended one.
    running: usize,
}

fn is_new_and_ready(entry: &QueueEntry) -> bool {
    entry.is_ready && !entry.to_remove
}

impl<'a> HostPass<'a> {
    /// Each host comes with its id.
    pub fn new(
        context: &'a PoolContext<'a>,
        pool: &'a HostPool,
        reading: &'a HostReading,
        hosts: impl Iterator<Item = (&'a str, &'a Node)>,
        memory: &'a mut HostMemory,
        queue: &'a mut QueueMemory,
    ) -> Self {
        let entry = |(id, node): (&'a str, &'a Node)| {
            let is_current = !pool.is_old(node);
            let to_remove = match context.goal {
                Goal::Replace | Goal::Boot => !is_current || context.is_bad(Some(node)),
                Goal::Revert => context.is_bad(Some(node)),
                _ => false,
            };
            let is_ready = context.runs_pods(Some(node));
            QueueEntry { id, zone: node.zone(), node: Some(node), is_current, to_remove, is_ready }
        };
        let queue = DrainQueue::new(context, queue, Alarm::at(context.cluster.now), hosts.map(entry).collect());
        Self { context, pool, reading, memory, queue, actions: Vec::new(), running: 0 }
    }

    fn hosts(&self) -> Vec<(QueueEntry<'a>, &'a Node)> {
        self.queue.entries.iter().filter_map(|entry| Some((*entry, entry.node?))).collect()
    }

    fn patch(&mut self, node: &Node, edit: impl FnOnce(&mut Node)) {
        let mut after = node.clone();
        edit(&mut after);
        self.queue.patches.extend(NodePatch::between(node, &after));
    }

    /// The host is at no version from now on, so a rollback upgrades it too.
    fn store(&mut self, node: &Node, upgrade: &Upgrade) {
        self.patch(node, |node| {
            node.labels.remove(VERSION_LABEL);
            node.annotations.retain(|key, _| key != UNPROVED_VERSION && key != marks::QUARANTINED);
            node.annotations.insert(marks::UPGRADE.to_owned(), serde_json::to_string(upgrade).unwrap_or_default());
        });
    }

    /// An attempt has failed on it, and none has succeeded since.
    fn is_broken(&self, node: &Node) -> bool {
        Upgrade::on(node).is_some_and(|upgrade| upgrade.has_failed || upgrade.is_retry)
            || self.context.is_bad(Some(node))
    }

    /// The Pod follows in a later pass, when the record is on the Node and its drain has been called off.
    fn begin_run(&mut self, node: &Node, run: u32) {
        let upgrade = Upgrade {
            pool: self.pool.name.clone(),
            version: self.pool.version.clone(),
            run,
            started: self.queue.alarm.now,
            boot_id: node.boot_id.clone(),
            has_failed: false,
            is_retry: self.is_broken(node),
        };
        self.store(node, &upgrade);
    }

    /// The host stays cordoned. With `why`, the roll fails.
    fn abandon(&mut self, node: &Node, upgrade: &Upgrade, why: Option<String>) {
        self.store(node, &Upgrade { has_failed: true, ..upgrade.clone() });
        if let Some(why) = why
            && self.context.goal.replaces()
        {
            self.memory.failures.insert(node.name.clone(), format!("host {} {why}", node.name));
        }
    }

    fn wrong_kubelet(&self, node: &Node) -> Option<String> {
        let wanted = self.pool.kubelet?;
        let is_met = node.kubelet_version.parse().is_ok_and(|actual| wanted.is_met_by(actual));
        (!is_met).then(|| format!("has the kubelet {}, and not {wanted}, after its upgrade", node.kubelet_version))
    }

    fn follow_run(&mut self, node: &Node, upgrade: &Upgrade) {
        let pod = self.reading.pods.get(&node.name);
        let run =
            Run { upgrade, node, pod, signs: self.reading.signs.get(&node.name), settings: self.context.settings };
        let progress = run.progress(self.memory.runs.entry(node.name.clone()).or_default(), &mut self.queue.alarm);
        // Of another version, or in a clean-up, a Pod that runs is seen to its end, and none is started.
        let is_wanted = self.context.goal.replaces() && upgrade.version == self.pool.version;
        match progress {
            RunProgress::Waiting(wait) => self.queue.waits.push(wait),
            RunProgress::NeedsPod | RunProgress::HasEarlierPod | RunProgress::Rebooted if !is_wanted => {
                self.abandon(node, upgrade, None);
            }
            RunProgress::NeedsPod => {
                self.actions.push(HostAction::CreatePod { node: node.name.clone(), upgrade: upgrade.clone() });
            }
            RunProgress::HasEarlierPod => self.actions.extend(pod.cloned().map(HostAction::DeletePod)),
            RunProgress::Rebooted if upgrade.run < MOST_RUNS => self.begin_run(node, upgrade.run + 1),
            RunProgress::Rebooted => {
                let why =
                    format!("has rebooted in each of {MOST_RUNS} runs of its Pod, which must exit with 0 at last");
                self.abandon(node, upgrade, Some(why));
            }
            RunProgress::Failed(why) => self.abandon(node, upgrade, is_wanted.then_some(why)),
            RunProgress::Succeeded if is_wanted && let Some(why) = self.wrong_kubelet(node) => {
                self.abandon(node, upgrade, Some(why));
            }
            RunProgress::Succeeded => self.patch(node, |node| {
                node.annotations.remove(marks::UPGRADE);
                node.annotations.insert(UNPROVED_VERSION.to_owned(), upgrade.version.clone());
            }),
        }
    }

    /// For a host that has no run under way.
    fn advance(&mut self, entry: &QueueEntry<'a>, node: &Node) {
        let has_failed = !self.memory.failures.is_empty();
        if entry.to_remove && !has_failed {
            let is_another_at_risk = self.queue.risks_node() && self.running > 0;
            if self.queue.follow_drain(entry.id, node) && !is_another_at_risk {
                self.running += 1;
                self.begin_run(node, 1);
            }
        } else if !entry.to_remove && !entry.is_ready && entry.is_draining() && !has_failed {
            // It takes no pods before its DaemonSet pods are Ready.
            self.queue.cordoned.insert(entry.id);
        } else if is_new_and_ready(entry) && !entry.is_draining() && self.context.is_proved() {
            self.patch(node, |node| {
                let version = node.annotations.remove(UNPROVED_VERSION);
                node.labels.extend(version.map(|version| (VERSION_LABEL.to_owned(), version)));
            });
        }
    }

    /// A host that has failed its proof is emptied, and stays cordoned.
    fn revert(&mut self, entry: &QueueEntry<'a>, node: &Node) {
        self.queue.follow_drain(entry.id, node);
        if marks::is_quarantined(node) {
            self.patch(node, |node| {
                let version = node.labels.remove(VERSION_LABEL);
                node.annotations.extend(version.map(|version| (UNPROVED_VERSION.to_owned(), version)));
            });
        }
    }

    fn begin_drains(&mut self) {
        let size = self.queue.entries.len() as u32;
        let margins = Margins::without_surge(self.context.settings, size);
        // A host that an earlier attempt has failed on goes first, and alone.
        let has_broken_host = self.hosts().iter().any(|(_, node)| self.is_broken(node));
        let width = if has_broken_host { 0 } else { margins.widened(self.queue.count(is_new_and_ready)) };
        let down: BTreeSet<&str> = self.queue.entries.iter().filter(|it| !it.is_ready).map(|it| it.id).collect();
        // No Pod could run on a host that is down.
        let has_room = |entry: &QueueEntry, cordoned: &BTreeSet<&'a str>| {
            entry.is_ready && (down.union(cordoned).count() as u32) < margins.unavailable
        };
        self.queue.begin_drains(width, has_room);
    }

    /// A Pod stays for as long as its host has a record, so that a person can read the log of one that has failed.
    fn delete_ended_pods(&mut self) {
        let nodes = self.context.cluster.nodes;
        for pod in self.reading.pods.values().filter(|pod| pod.has_ended() && !pod.is_terminating) {
            let is_done = |node: &Node| self.pool.has(node) && !node.annotations.contains_key(marks::UPGRADE);
            if nodes.named(&pod.node).is_none_or(is_done) {
                self.actions.push(HostAction::DeletePod(pod.clone()));
            }
        }
    }

    fn note_vanished_hosts(&mut self) {
        let nodes = self.context.cluster.nodes;
        let is_running = |node: &Node| Upgrade::on(node).is_some_and(|upgrade| !upgrade.has_failed);
        for (name, _) in self.memory.runs.extract_if(.., |name, _| !nodes.named(name).is_some_and(is_running)) {
            if nodes.named(&name).is_none() && self.context.goal.replaces() {
                self.memory.failures.insert(name.clone(), format!("host {name} has left the cluster in its upgrade"));
            }
        }
    }

    fn outcome(&mut self) -> Outcome {
        let stuck_since = self.memory.stuck_since.take();
        if !self.memory.failures.is_empty() && self.running == 0 {
            return Outcome::Failed(Vec::from_iter(self.memory.failures.values().cloned()).join("; "));
        }
        if let Some(wait) = self.queue.main_wait() {
            return Outcome::Waiting(wait);
        }
        let is_changing = !self.actions.is_empty() || !self.queue.patches.is_empty();
        if !self.context.goal.replaces() || is_changing || self.queue.count(|entry| entry.to_remove) == 0 {
            return Outcome::Done;
        }
        let down = list_briefly(self.hosts().iter().filter(|(_, node)| !node.is_ready()).map(|(_, node)| &node.name));
        let given_up = self.queue.reasons_for_giving_up();
        if !given_up.is_empty() {
            return Outcome::Failed(given_up.join("; "));
        }
        let why = match down.as_str() {
            "" => "no further host can be spared".to_owned(),
            _ => format!("these hosts are not Ready, and count towards max_unavailable: {down}"),
        };
        let since = *self.memory.stuck_since.insert(stuck_since.unwrap_or(self.queue.alarm.now));
        let deadline = time::after(since, self.context.settings.join_timeout);
        if self.queue.alarm.reached(deadline) {
            return Outcome::Failed(format!("{why}; repair them, or delete their Nodes"));
        }
        Outcome::Waiting(Wait::new(Reason::Health, why).until(deadline))
    }

    pub fn decide(mut self) -> (PoolDecision, Vec<HostAction>) {
        let goal = self.context.goal;
        self.note_vanished_hosts();
        let mut idle = Vec::new();
        for (entry, node) in self.hosts() {
            let upgrade = Upgrade::on(node);
            // Empty and half upgraded, it must not return to service.
            if upgrade.is_some() {
                self.queue.cordoned.insert(entry.id);
            }
            match upgrade.filter(|upgrade| !upgrade.has_failed) {
                Some(upgrade) => {
                    self.running += 1;
                    self.follow_run(node, &upgrade);
                }
                None => idle.push((entry, node)),
            }
        }
        for (entry, node) in idle {
            if goal.replaces() {
                self.advance(&entry, node);
            } else if entry.to_remove {
                self.revert(&entry, node);
            }
        }
        if goal.replaces() && self.memory.failures.is_empty() {
            self.begin_drains();
        }
        self.delete_ended_pods();
        let outcome = self.outcome();
        let hosts = self.hosts();
        let mut decision = self.queue.finish(outcome, !self.actions.is_empty());
        for (view, (entry, node)) in decision.nodes.iter_mut().zip(hosts) {
            let is_returning = entry.is_draining() && !entry.to_remove && version_of(node).is_some();
            if is_returning || Upgrade::on(node).is_some_and(|upgrade| !upgrade.has_failed) {
                view.state = NodeState::Booting;
            }
        }
        (decision, self.actions)
    }
}
