//! Replacement where there is no spare machine: drain, install again, wait for the node to return, uncordon.

use std::time::Duration;

use jiff::Timestamp;

use super::pass::{MachinePass, has_booted, is_new_and_ready};
use super::{PluginCall, PluginMachine, VERSION_LABEL};
use crate::node::{Node, NodePatch};
use crate::roll::HeldBack;
use crate::roll::queue::Margins;
use crate::waiting::{Reason, Wait};
use crate::{marks, time};

/// A Node stays Ready for a while after its machine has lost power. One that is Ready for longer never went down.
const LANDING_TIME: Duration = Duration::from_secs(2 * 60);
const NOT_BACK: &str = "has not joined as a Ready node at the new version";

/// The version that the machine was sent to be installed with, and when.
fn installation(node: &Node) -> Option<(&str, Timestamp)> {
    let (version, at) = node.annotations.get(marks::REINSTALL)?.split_once(' ')?;
    Some((version, at.parse().ok()?))
}

impl<'a> MachinePass<'a> {
    /// Waits for an installation that an earlier attempt began. False once nothing more is to be expected of it.
    fn await_earlier(&mut self, id: &'a str, node: &Node, since: Timestamp) -> bool {
        let limit = self.context.settings.join_timeout;
        let deadline = time::after(since, if node.is_ready() { limit.min(LANDING_TIME) } else { limit });
        if self.queue.alarm.reached(deadline) {
            return false;
        }
        self.queue.cordoned.insert(id);
        self.queue.waits.push(Wait::new(Reason::Replacement, format!("machine {id} {NOT_BACK}")).until(deadline));
        true
    }

    /// The label comes off first, so that only the new installation can put it back.
    fn install(&mut self, id: &str, node: &Node) {
        let mut after = node.clone();
        after.labels.remove(VERSION_LABEL);
        after.annotations.remove(marks::QUARANTINED);
        let record = format!("{} {:.0}", self.wanted.version, self.queue.alarm.now);
        after.annotations.insert(marks::REINSTALL.to_owned(), record);
        self.queue.patches.extend(NodePatch::between(node, &after));
        self.calls.push(PluginCall::Install(id.to_owned()));
    }

    /// A running machine that has no Node may be anything. It is wiped only if the plugin has installed it before.
    fn install_spare(&mut self, machine: &PluginMachine) {
        let id = &machine.id;
        if machine.running {
            let is_ours = machine.version.is_some() && self.nodes_match;
            let may_join = is_ours || machine.version.as_ref() == Some(&self.wanted.version);
            if may_join && self.await_join(id, None, NOT_BACK) {
                return;
            }
            if !is_ours {
                let why =
                    format!("machine {id} runs, and is no node of this cluster; power it off to have it installed");
                return self.queue.give_up(id, why);
            }
            // It may still do work that nobody sees, so it is risked no sooner than a node would be.
            let is_one_at_risk = !self.calls.is_empty() || !self.memory.sent.is_empty();
            if is_one_at_risk && self.queue.count(is_new_and_ready) == 0 || self.queue.holds_back(HeldBack::Surge) {
                return;
            }
        }
        self.calls.push(PluginCall::Install(id.clone()));
    }

    /// Carries on a node's drain, and has its machine installed once it is empty.
    fn empty_and_install(&mut self, id: &'a str, node: &Node) {
        let earlier =
            installation(node).filter(|(version, _)| *version == self.wanted.version && !marks::is_quarantined(node));
        let is_under_way = earlier.is_some_and(|(_, since)| self.await_earlier(id, node, since));
        if !is_under_way && self.queue.follow_drain(id, node) {
            self.install(id, node);
        }
        // Empty and half installed, it must not return to service.
        if installation(node).is_some() {
            self.queue.cordoned.insert(id);
        }
    }

    pub fn reinstall(&mut self) {
        for (machine, entry) in self.members().into_iter().filter(|(_, entry)| !is_new_and_ready(entry)) {
            let is_back = has_booted(&entry) && !entry.to_remove;
            let sent = self.memory.sent.get(entry.id).copied();
            if is_back || sent.is_some() {
                // It takes no pods before its DaemonSet pods are Ready.
                if entry.is_draining() {
                    self.queue.cordoned.insert(entry.id);
                }
                if !is_back {
                    self.require_join(entry.id, sent, NOT_BACK);
                }
                continue;
            }
            match entry.node {
                None => self.install_spare(machine),
                Some(node) if entry.is_draining() => self.empty_and_install(entry.id, node),
                Some(_) if entry.to_remove => {}
                Some(_) => {
                    self.require_join(entry.id, None, "is not Ready");
                }
            }
        }
        if self.has_failed() {
            self.queue.patches.clear();
            return self.calls.clear();
        }
        let size = self.queue.count(|entry| entry.node.is_some());
        let spares = self.queue.count(|entry| entry.node.is_none() && !self.queue.is_given_up(entry.id));
        // Until one machine has come back, only one is at risk, and none if a spare can show that the version boots.
        let width = match self.queue.count(is_new_and_ready) {
            0 => u32::from(spares == 0),
            ready => Margins::without_surge(self.context.settings, size).widened(ready),
        };
        self.offer_spare_nodes(width, size.saturating_sub(width));
    }

    /// A bad node is emptied, and stays cordoned until its machine is installed again.
    pub fn revert_in_place(&mut self) {
        self.clean_up_in_place();
        for (_, entry) in self.members().into_iter().filter(|(_, entry)| entry.to_remove) {
            if let Some(node) = entry.node {
                self.queue.follow_drain(entry.id, node);
            }
        }
    }

    pub fn keep_installations_cordoned(&mut self) {
        for (_, entry) in self.members() {
            if entry.is_draining() && entry.node.and_then(installation).is_some() {
                self.queue.cordoned.insert(entry.id);
            }
        }
    }

    /// A node that is being installed is waited for. One that does not return stays cordoned.
    pub fn clean_up_in_place(&mut self) {
        for (_, entry) in self.members() {
            let Some(node) = entry.node else { continue };
            let Some((version, since)) = installation(node) else { continue };
            let is_back = node.is_ready() && node.labels.get(VERSION_LABEL).is_some_and(|has| has == version);
            if !is_back && !self.await_earlier(entry.id, node, since) && !node.is_ready() {
                self.queue.cordoned.insert(entry.id);
            }
        }
    }
}
