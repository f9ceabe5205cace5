//! The planners of a roll, which replaces or removes the nodes of some pools.
//!
//! What every kind of pool shares is in `queue`, `schedule`, `monitor` and `health`. Each kind has a [`PoolPlanner`] for what
//! differs: how it gets a new machine, and how it ends an old one.

mod assessment;
mod daemon_sets;
mod go_clm;
pub mod groups;
pub mod health;
pub mod hosts;
mod idle;
pub mod machines;
mod monitor;
pub mod node_group;
mod observation;
pub mod on_demand;
mod pool_nodes;
mod proof;
mod queue;
mod recovery;
mod rescue;
mod schedule;
mod silence;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

pub use assessment::Assessment;
pub use monitor::{Monitor, RollFindings};
pub use observation::{Observation, Scale, Wanted};
pub use pool_nodes::PoolNodes;
pub use proof::Proof;
pub use recovery::{NodeBaseline, Recovery};
pub use schedule::{
    ClusterSnapshot, Next, PoolRoll, blocked_at, final_hold, gives_way_at, next_step, plan_pools, provisional_hold,
};

use crate::drain::DrainReport;
use crate::marks;
use crate::node::{Node, NodePatch};
use crate::settings::{DrainSettings, RollSettings};
use crate::waiting::Wait;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Replace the machines that the pool would no longer launch.
    Replace,
    /// The same for a new cluster, and then wait until every machine is ready.
    Boot,
    /// Drain down to a lower maximum, before a stack update sets it.
    Shrink,
    /// Drain and terminate everything.
    Remove,
    /// Mark the old nodes, for another controller to replace.
    Delegate,
    /// Empty the new nodes that have failed their proof, and end as many as the pool has to spare.
    Revert,
    /// Undo all that can be undone without an eviction.
    CleanUp,
}

impl Goal {
    pub fn replaces(self) -> bool {
        matches!(self, Self::Replace | Self::Boot)
    }

    fn evicts(self) -> bool {
        !matches!(self, Self::Delegate | Self::CleanUp)
    }
}

/// How a pool gets a new machine while its old ones still run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spares {
    /// The roll adds it.
    InAdvance,
    /// Another controller adds it for pods that fit nowhere.
    OnDemand,
    /// An old one has to go first.
    None,
}

/// A cluster's Nodes, by the id of their machine.
pub struct NodeIndex<'a> {
    pub all: &'a [Node],
    by_machine: BTreeMap<&'a str, &'a Node>,
    by_name: BTreeMap<&'a str, &'a Node>,
}

impl<'a> NodeIndex<'a> {
    /// Of two Nodes with one provider id, the one that is Ready is the machine's.
    pub fn new(all: &'a [Node]) -> Self {
        let (ready, others): (Vec<&Node>, Vec<&Node>) = all.iter().partition(|node| node.is_ready());
        let by_machine = others.into_iter().chain(ready).map(|node| (node.machine_id(), node)).collect();
        Self { all, by_machine, by_name: all.iter().map(|node| (node.name.as_str(), node)).collect() }
    }

    /// The id of a machine that is known only as a Node. The last parts of two provider ids can be the same.
    pub fn id_by_name(node: &Node) -> String {
        format!("node/{}", node.name)
    }

    pub fn of(&self, machine: &str) -> Option<&'a Node> {
        match machine.strip_prefix("node/") {
            Some(name) => self.named(name),
            None => self.by_machine.get(machine).copied(),
        }
    }

    pub fn named(&self, name: &str) -> Option<&'a Node> {
        self.by_name.get(name).copied()
    }
}

/// A machine of a pool.
#[derive(Debug, Clone, PartialEq)]
pub struct PoolMember {
    pub id: String,
    pub zone: String,
    /// The pool would not launch it this way today.
    pub is_old: bool,
}

/// Decides for one kind of pool. It holds the last reading of the pool, and the changes that it wants made to it.
pub trait PoolPlanner: Send {
    /// The oldest first, where that is known.
    fn members(&self, nodes: &NodeIndex) -> Vec<PoolMember>;

    fn spares(&self, settings: &RollSettings) -> Spares;

    /// Whether these Nodes are known to be those of the pool's cluster.
    fn recognizes(&self, nodes: &NodeIndex) -> bool {
        self.members(nodes).iter().any(|member| nodes.of(&member.id).is_some())
    }

    /// For a pool whose nodes another has drained: what ran well before, and must again.
    fn baseline(&self) -> Option<NodeBaseline> {
        None
    }

    /// It replaces the changes of the call before.
    fn plan(&mut self, context: &PoolContext) -> PoolDecision;
}

/// What a planner is told besides its own reading of the pool.
pub struct PoolContext<'a> {
    pub goal: Goal,
    pub settings: &'a RollSettings,
    pub drain: &'a DrainSettings,
    pub cluster: &'a ClusterSnapshot<'a>,
    pub assessment: &'a Assessment,
    pub spares: Spares,
    /// Other pools have nodes left to replace.
    pub others_busy: bool,
    /// Other pools are turning back, and emptying new nodes.
    pub others_emptying: bool,
    /// How many more drains the cluster-wide limit allows.
    pub allowance: u32,
    /// Another pool is waiting for that allowance.
    pub contended: bool,
}

impl<'a> PoolContext<'a> {
    fn node(&self, machine: &str) -> Option<&'a Node> {
        self.cluster.nodes.of(machine)
    }

    fn report(&self, node: &Node) -> Option<&'a DrainReport> {
        self.cluster.drains.iter().find(|report| report.node == node.name)
    }

    /// It has failed to run pods, in this roll or an earlier one.
    fn is_bad(&self, node: Option<&Node>) -> bool {
        node.is_some_and(|node| marks::is_quarantined(node) || self.assessment.bad_nodes.contains(&node.name))
    }

    /// It is Ready, and a new one has its DaemonSet pods Ready too.
    fn runs_pods(&self, node: Option<&Node>) -> bool {
        node.is_some_and(|node| node.is_ready() && !self.assessment.starting.contains_key(&node.name))
            && !self.is_bad(node)
    }

    fn is_proved(&self) -> bool {
        self.assessment.proof == Proof::Given
    }

    fn is_own(&self, node: Option<&Node>) -> bool {
        node.is_some_and(|node| Some(node.name.as_str()) == self.cluster.own_node)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Done,
    Waiting(Wait),
    Failed(String),
}

/// What would have begun, if [`ClusterSnapshot::hold`] had let it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum HeldBack {
    #[default]
    Nothing,
    Surge,
    Drain,
}

#[derive(Debug)]
pub struct PoolDecision {
    /// The planner holds changes to the pool's machines.
    pub has_changes: bool,
    pub patches: Vec<NodePatch>,
    /// The cordoned nodes whose pods are to be evicted.
    pub evicting: Vec<Node>,
    /// With no new node to prove anything, the pool gives up one old node.
    pub risks_node: bool,
    /// How many nodes are cordoned once the patches are made, and how many of those drains the patches begin.
    pub cordoned: u32,
    pub begun: u32,
    pub held_back: HeldBack,
    /// A drain would begin, if the cluster-wide limit allowed it.
    pub wants_allowance: bool,
    /// The pool is turning back, and emptying new nodes.
    pub is_emptying: bool,
    /// The ids of the machines that have yet to go.
    pub to_remove: Vec<String>,
    /// The cloud zones that must be healthy for the roll to go on.
    pub zones: BTreeSet<String>,
    pub nodes: Vec<NodeView>,
    pub outcome: Outcome,
    pub wake_at: Option<Timestamp>,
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Counts {
    pub old: u32,
    pub draining: u32,
    pub booting: u32,
    pub new: u32,
}

impl Counts {
    pub fn of(nodes: &[NodeView]) -> Self {
        let count = |state| nodes.iter().filter(|node| node.state == state).count() as u32;
        Self {
            old: count(NodeState::Old),
            draining: count(NodeState::Draining),
            booting: count(NodeState::Booting),
            new: count(NodeState::New),
        }
    }
}
