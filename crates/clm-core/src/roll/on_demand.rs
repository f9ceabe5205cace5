//! The planner for a pool whose machines another controller launches when pods need them, as Karpenter does.
//!
//! No machine can be had beforehand. So old ones go within `max_unavailable`, and each once its pods have a place.

use jiff::Timestamp;

use super::go_clm::Delegation;
use super::queue::{DrainQueue, Margins, QueueEntry, QueueMemory};
use super::{Goal, NodeIndex, Outcome, PoolContext, PoolDecision, PoolMember, PoolPlanner, Spares};
use crate::settings::RollSettings;
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct LaunchedMachine {
    pub id: String,
    pub zone: String,
    pub launched: Timestamp,
    pub is_old: bool,
}

#[derive(Debug, Default)]
pub struct OnDemandPlanner {
    /// The oldest first.
    pub machines: Vec<LaunchedMachine>,
    /// The ids of the machines that the last decision ends.
    pub to_terminate: Vec<String>,
    queue: QueueMemory,
    delegation: Delegation,
}

/// A machine with no Node may be about to join, and then gets pods.
fn is_known_empty(machine: &LaunchedMachine, context: &PoolContext, queue: &mut DrainQueue) -> bool {
    let deadline = time::after(machine.launched, context.settings.join_timeout);
    let detail = format!("instance {} has not joined the cluster", machine.id);
    if !queue.alarm.reached(deadline) {
        queue.waits.push(Wait::new(Reason::Replacement, detail).until(deadline));
        return false;
    }
    // If no machine at all has a Node, this may be the wrong cluster, and the machine may be full of pods.
    if !context.cluster.nodes_match {
        queue.give_up(&machine.id, detail);
    }
    context.cluster.nodes_match
}

impl PoolPlanner for OnDemandPlanner {
    fn members(&self, _nodes: &NodeIndex) -> Vec<PoolMember> {
        self.machines
            .iter()
            .map(|machine| PoolMember { id: machine.id.clone(), zone: machine.zone.clone(), is_old: machine.is_old })
            .collect()
    }

    fn spares(&self, _settings: &RollSettings) -> Spares {
        Spares::OnDemand
    }

    fn plan(&mut self, context: &PoolContext) -> PoolDecision {
        let entries = self.machines.iter().map(|machine| {
            let node = context.node(&machine.id);
            let to_remove = match context.goal {
                Goal::Remove => true,
                Goal::Shrink | Goal::CleanUp => false,
                Goal::Revert => context.is_bad(node),
                Goal::Delegate => machine.is_old,
                Goal::Replace | Goal::Boot => machine.is_old || context.is_bad(node),
            };
            QueueEntry {
                id: &machine.id,
                zone: &machine.zone,
                node,
                is_current: !machine.is_old,
                to_remove,
                is_ready: context.runs_pods(node),
            }
        });
        let mut queue = DrainQueue::new(context, &mut self.queue, Alarm::at(context.cluster.now), entries.collect());
        let old = queue.count(|entry| entry.to_remove);
        self.to_terminate.clear();
        if context.goal == Goal::Delegate && old > 0 {
            let outcome = self.delegation.await_replacement(old, context, &mut queue.alarm);
            return queue.finish(outcome, false);
        }

        let leaving = self.machines.iter().zip(queue.entries.clone()).filter(|(_, entry)| entry.to_remove);
        let zones = leaving.clone().map(|(machine, _)| machine.zone.clone()).collect();
        for (machine, entry) in leaving {
            let is_empty = match entry.node {
                Some(node) => queue.follow_drain(entry.id, node),
                None => is_known_empty(machine, context, &mut queue),
            };
            if is_empty {
                self.to_terminate.push(machine.id.clone());
            }
        }
        queue.begin_drains(Margins::without_surge(context.settings, old).total(), |_, _| true);
        let outcome = match (queue.failure(), queue.main_wait()) {
            _ if context.goal == Goal::Revert => queue.outcome_of_revert(),
            (Some(why), _) => Outcome::Failed(why),
            (None, Some(wait)) => Outcome::Waiting(wait),
            (None, None) if old == 0 => Outcome::Done,
            (None, None) => Outcome::Waiting(Wait::new(Reason::Replacement, "drained machines are being terminated")),
        };
        PoolDecision { zones, ..queue.finish(outcome, !self.to_terminate.is_empty()) }
    }
}
