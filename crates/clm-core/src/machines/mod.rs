//! The planner for a pool whose machines a plugin runs.
//!
//! It keeps no ledger. What is to be done follows from the plugin's list, the pool's size and the Nodes' marks.

mod in_place;
mod surge;
mod turn;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::drain::Report;
use crate::node::{Node, NodePatch};
use crate::pool::{NodeView, Outcome};
use crate::settings::RollSettings;
use crate::waiting::Wait;
use turn::Turn;

/// A machine that is replaced in place puts this on its Node, as the last step of its boot.
pub const VERSION_LABEL: &str = "clm/node-version";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Replacement {
    InPlace,
    Surge,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The last part of its Node's provider id, or the name of a Node that has none.
    pub id: String,
    pub pool: String,
    #[serde(default)]
    pub zone: String,
    /// What the plugin last made or installed it with.
    pub version: Option<String>,
    /// Where that is unknown, it runs.
    pub running: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    pub replacement: Replacement,
    pub machines: Vec<Machine>,
}

/// One call of the plugin, with the id of its machine. Each can be repeated.
#[derive(Debug, Clone, PartialEq)]
pub enum Act {
    Install(String),
    Create(String),
    Delete(String),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Aim<'a> {
    Version(&'a str),
    Removal,
    /// Undo all that can be undone without an eviction.
    Release,
}

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub pool: &'a str,
    /// What the names of new machines begin with.
    pub prefix: &'a str,
    pub aim: Aim<'a>,
    /// It counts for a pool that surges. The others have the machines that they have.
    pub size: u32,
    pub settings: &'a RollSettings,
    /// Of the whole cluster.
    pub inventory: &'a Inventory,
    pub nodes: &'a [Node],
    /// A machine that has no Node here has none anywhere: these are the cluster's Nodes, or it is being created.
    pub nodes_match: bool,
    pub drains: &'a [Report],
    pub own_node: Option<&'a str>,
    /// Why no drain and no surge may begin.
    pub hold: Option<&'a Wait>,
}

#[derive(Debug)]
pub struct Plan {
    /// All of these are made before any act.
    pub patches: Vec<NodePatch>,
    pub acts: Vec<Act>,
    /// The cordoned nodes whose pods are to be evicted.
    pub draining: Vec<Node>,
    pub begun: u32,
    /// The names of the nodes that have yet to go, or to return.
    pub doomed: Vec<String>,
    pub nodes: Vec<NodeView>,
    /// A failure holds once the patches and the acts are made.
    pub outcome: Outcome,
    pub wake_at: Option<Timestamp>,
}

/// Losing it makes a wait start again, or a drained machine be installed twice.
#[derive(Debug, Clone, Default)]
pub struct Memory {
    /// When each machine was sent to be installed.
    sent: BTreeMap<String, Timestamp>,
    /// When each machine was first waited for.
    awaited: BTreeMap<String, Timestamp>,
    /// When each machine gave up its turn.
    parked: BTreeMap<String, Timestamp>,
    given_up: BTreeMap<String, String>,
    silences: crate::drain::Silences,
}

impl Memory {
    /// The plugin has done it.
    pub fn record(&mut self, act: &Act, now: Timestamp) {
        if let Act::Install(id) = act {
            self.sent.insert(id.clone(), now);
        }
    }
}

/// What the ids of a pool's new machines begin with.
pub fn prefix(cluster: &str, pool: &str) -> String {
    format!("{cluster}-{pool}").to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

fn machine_id(node: &Node) -> &str {
    if node.provider_id.is_empty() { &node.name } else { node.machine_id() }
}

/// Whether the Node's machine has an id that `clm` gave it for this cluster: a prefix, a version and a number.
pub fn was_made_for(cluster: &str, node: &Node) -> bool {
    let mut parts = machine_id(node).strip_prefix(&prefix(cluster, "")).unwrap_or_default().rsplitn(3, '-');
    let is_version = |part: &str| part.len() == 12 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    parts.next().is_some_and(|number| number.parse::<u32>().is_ok())
        && parts.next().is_some_and(is_version)
        && parts.next().is_some()
}

impl Machine {
    /// Of two, the one that is Ready.
    pub fn node<'a>(&self, nodes: &'a [Node]) -> Option<&'a Node> {
        nodes.iter().filter(|node| machine_id(node) == self.id).max_by_key(|node| node.is_ready())
    }
}

impl Inventory {
    /// In place, only the Node can tell that an installation has come to its end.
    pub fn version_of<'a>(&self, machine: &'a Machine, node: Option<&'a Node>) -> Option<&'a str> {
        match self.replacement {
            Replacement::InPlace => node?.labels.get(VERSION_LABEL).map(String::as_str),
            Replacement::Surge => machine.version.as_deref(),
        }
    }

    /// Whether it still has anything to lose. A machine of a rack stays listed once it is off.
    pub fn is_alive(&self, machine: &Machine) -> bool {
        machine.running || self.replacement == Replacement::Surge
    }

    /// What a plugin must not get wrong, since a machine could be lost by it.
    pub fn check(&self) -> Result<(), String> {
        let mut seen = std::collections::BTreeSet::new();
        for Machine { id, pool, version, .. } in &self.machines {
            match () {
                () if id.is_empty() || pool.is_empty() => return Err("a machine has no id, or no pool".to_owned()),
                () if !seen.insert(id) => return Err(format!("machine {id:?} is listed twice")),
                () if self.replacement == Replacement::Surge && version.is_none() => {
                    return Err(format!("machine {id:?} has no version, which replacement by surge needs"));
                }
                () => {}
            }
        }
        Ok(())
    }
}

pub fn plan(view: &View, memory: &mut Memory, now: Timestamp) -> Plan {
    let mut turn = Turn::new(view, memory, now);
    match (view.inventory.replacement, view.aim) {
        (Replacement::InPlace, Aim::Version(version)) => turn.reinstall(version),
        (Replacement::InPlace, Aim::Release) => turn.release_in_place(),
        (Replacement::Surge, Aim::Version(version)) => turn.surge(version),
        (Replacement::Surge, Aim::Release) => turn.release_surge(),
        (_, Aim::Removal) => turn.remove(),
    }
    turn.finish()
}
