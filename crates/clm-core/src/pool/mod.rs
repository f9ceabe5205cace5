//! The pool planner: what to do next to a node pool's groups and Nodes.
//!
//! Everything that must be undone is read from the groups' ledgers and the Nodes' marks, so any process can carry on
//! from any other.

mod books;
mod census;
mod group;
mod retire;
mod size;
mod turn;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

pub use group::{Balancing, Group, GroupChange, Instance, Intent, Ledger, Moved, Process};

use crate::drain::Report;
use crate::node::{Node, NodePatch};
use crate::settings::RollSettings;
use crate::waiting::Wait;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Replace the instances that the groups would no longer launch.
    Roll,
    /// The same, and then wait until every instance is ready.
    Boot,
    /// Drain down to the limits, before a stack update sets them.
    Fit,
    /// Drain and terminate everything.
    Remove,
    /// Mark the old nodes, for another controller to replace.
    Delegate,
    /// Undo all that can be undone without an eviction.
    Release,
}

#[derive(Clone)]
pub struct View<'a> {
    pub goal: Goal,
    pub settings: &'a RollSettings,
    /// How long delegated replacement may go without progress.
    pub drain_timeout: std::time::Duration,
    pub groups: &'a [Group],
    /// The template's `MaxSize`, by logical id.
    pub limits: &'a BTreeMap<String, u32>,
    /// All the cluster's Nodes, by machine id.
    pub nodes: &'a BTreeMap<&'a str, &'a Node>,
    /// Some machine of the cluster has been found among them, so they are this cluster's.
    pub nodes_match: bool,
    pub drains: &'a [Report],
    /// The node that this process runs on.
    pub own_node: Option<&'a str>,
    /// Other pools have nodes left to replace.
    pub others_busy: bool,
    /// How many more drains the cluster-wide limit allows.
    pub allowance: u32,
    /// Another pool is waiting for that allowance.
    pub contended: bool,
    /// Why no drain and no surge may begin.
    pub hold: Option<&'a Wait>,
}

impl View<'_> {
    fn limit(&self, group: &Group) -> Option<u32> {
        self.limits.get(&group.logical_id).copied()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Done,
    Waiting(Wait),
    Failed(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Counts {
    pub old: u32,
    pub draining: u32,
    pub booting: u32,
    pub new: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Old,
    Draining,
    Booting,
    New,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct NodeView {
    /// Its machine's id, until it has joined.
    pub name: String,
    pub zone: String,
    pub state: NodeState,
}

impl Counts {
    pub fn of(nodes: &[NodeView]) -> Self {
        let count = |state| nodes.iter().filter(|node| node.state == state).count() as u32;
        let [old, draining, booting, new] =
            [NodeState::Old, NodeState::Draining, NodeState::Booting, NodeState::New].map(count);
        Self { old, draining, booting, new }
    }
}

#[derive(Debug)]
pub struct Plan {
    /// For each group by name, steps to take in order, and before the patches.
    pub changes: Vec<(String, Vec<GroupChange>)>,
    pub patches: Vec<NodePatch>,
    /// The cordoned nodes whose pods are to be evicted.
    pub draining: Vec<Node>,
    /// How many drains the patches begin.
    pub begun: u32,
    /// A drain would begin, if the cluster-wide limit allowed it.
    pub wants_allowance: bool,
    /// Machines that have yet to go.
    pub doomed: Vec<String>,
    pub counts: Counts,
    pub nodes: Vec<NodeView>,
    pub outcome: Outcome,
    pub wake_at: Option<Timestamp>,
}

/// Only clocks. Losing them makes a wait start again, and nothing worse.
#[derive(Debug, Clone, Default)]
pub struct Memory {
    silences: crate::drain::Silences,
    /// The fewest doomed and the most ready machines so far, and when either last improved.
    progress: Option<(u32, u32, Timestamp)>,
    /// When each wait was first seen, by what it is for.
    since: BTreeMap<(Clock, String), Timestamp>,
    /// Current instances that did not become ready although others did.
    duds: BTreeSet<String>,
    /// Nodes whose drain timed out, with the reason.
    given_up: BTreeMap<String, String>,
    /// How uneven each group's zones were at the last attempt to even them out, and whether its surge has shown.
    spreads: BTreeMap<usize, (u32, bool)>,
    /// Terminations that were asked for, and never happened.
    abandoned: BTreeMap<String, u32>,
    rolling: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Clock {
    Unready,
    Parked,
    Deregistered,
    Intent,
    Suspended,
}

impl Memory {
    fn since(&mut self, clock: Clock, subject: &str, now: Timestamp) -> Timestamp {
        *self.since.entry((clock, subject.to_owned())).or_insert(now)
    }

    fn forget(&mut self, clock: Clock, subject: &str) {
        self.since.remove(&(clock, subject.to_owned()));
    }
}

pub fn plan(view: &View, memory: &mut Memory, now: Timestamp) -> Plan {
    turn::Turn::new(view, memory, now).play()
}
