//! The planner for a pool whose machines a plugin runs.
//!
//! It keeps no ledger. What is to be done follows from the plugin's list, the pool's size and the Nodes' marks.

mod identity;
mod in_place;
mod pass;
mod surge;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::queue::QueueMemory;
use super::{Goal, NodeIndex, PoolContext, PoolDecision, PoolMember, PoolPlanner, Spares};
use crate::cluster::{Cluster, NodePool, PLUGIN};
use crate::node::Node;
use crate::settings::RollSettings;
pub use identity::CONSENT_ITEM;
use pass::MachinePass;

/// A machine that is replaced in place puts this on its Node, as the last step of its boot.
pub const VERSION_LABEL: &str = "clm/node-version";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Replacement {
    InPlace,
    Surge,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PluginMachine {
    /// The last part of its Node's provider id, or the name of a Node that has none.
    pub id: String,
    pub pool: String,
    #[serde(default)]
    pub zone: String,
    /// What the plugin last made or installed it with.
    pub version: Option<String>,
    /// Where that is unknown, it runs.
    pub running: bool,
    /// In place, the system UUID of the hardware that a call would reach. It is empty if that has not told it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MachineList {
    pub replacement: Replacement,
    pub machines: Vec<PluginMachine>,
}

/// One call of the plugin, with the id of its machine. Each can be repeated.
#[derive(Debug, Clone, PartialEq)]
pub enum PluginCall {
    Install(String),
    Create(String),
    Delete(String),
}

/// What a pool is to be.
#[derive(Debug, Clone, Default)]
pub struct WantedPool {
    pub name: String,
    /// What the ids of its new machines begin with.
    pub prefix: String,
    pub version: String,
    /// It counts for a pool that surges. The others have the machines that they have.
    pub size: u32,
    pub is_cluster_new: bool,
    /// The config item [`CONSENT_ITEM`].
    pub consent: String,
}

#[derive(Debug)]
pub struct MachinePlanner {
    pub wanted: WantedPool,
    /// Of the whole cluster.
    pub inventory: MachineList,
    /// Those of the last decision. They are made after all its patches.
    pub calls: Vec<PluginCall>,
    memory: MachineMemory,
    queue: QueueMemory,
}

/// Losing it makes a wait start again, or a drained machine be installed twice.
#[derive(Debug, Default)]
struct MachineMemory {
    /// When each machine was sent to be installed.
    sent: BTreeMap<String, Timestamp>,
    /// When each machine was first waited for.
    awaited: BTreeMap<String, Timestamp>,
    /// Why the roll has failed. It stays so once the machine that it names has been deleted.
    failures: Vec<String>,
}

impl MachinePlanner {
    pub fn new(wanted: WantedPool, inventory: MachineList) -> Self {
        Self { wanted, inventory, calls: Vec::new(), memory: MachineMemory::default(), queue: QueueMemory::default() }
    }

    /// The plugin has done it.
    pub fn record(&mut self, call: &PluginCall, now: Timestamp) {
        if let PluginCall::Install(id) = call {
            self.memory.sent.insert(id.clone(), now);
        }
    }
}

impl PoolPlanner for MachinePlanner {
    fn members(&self, nodes: &NodeIndex) -> Vec<PoolMember> {
        let member = |machine: &PluginMachine| PoolMember {
            id: machine.id.clone(),
            zone: machine.zone.clone(),
            is_old: self.inventory.version_of(machine, nodes.of(&machine.id)) != Some(&self.wanted.version),
        };
        self.inventory.machines_of(&self.wanted.name).map(member).collect()
    }

    fn spares(&self, settings: &RollSettings) -> Spares {
        let surges = self.inventory.replacement == Replacement::Surge && !settings.max_surge.is_zero();
        if surges { Spares::InAdvance } else { Spares::None }
    }

    fn recognizes(&self, nodes: &NodeIndex) -> bool {
        self.inventory.machines.iter().any(|machine| nodes.of(&machine.id).is_some())
    }

    fn plan(&mut self, context: &PoolContext) -> PoolDecision {
        if self.memory.failures.is_empty() && (context.goal.replaces() || context.goal == Goal::Remove) {
            self.memory.failures = self.objections(context.cluster.nodes, context.goal);
        }
        let mut pass = MachinePass::new(context, &self.wanted, &self.inventory, &mut self.memory, &mut self.queue);
        match (context.goal, self.inventory.replacement) {
            // Its nodes keep the marks that they must keep.
            _ if pass.has_failed() => pass.keep_installations_cordoned(),
            (Goal::Revert, Replacement::InPlace) => pass.revert_in_place(),
            (Goal::Revert, Replacement::Surge) => pass.revert_surge(),
            (Goal::Remove, _) => pass.remove(),
            (Goal::Replace | Goal::Boot, Replacement::InPlace) => pass.reinstall(),
            (Goal::Replace | Goal::Boot, Replacement::Surge) => pass.surge(),
            (_, Replacement::InPlace) => pass.clean_up_in_place(),
            (_, Replacement::Surge) => pass.clean_up_surge(),
        }
        let (decision, calls) = pass.finish();
        self.calls = calls;
        decision
    }
}

/// What the ids of a pool's new machines begin with.
pub fn prefix(cluster: &str, pool: &str) -> String {
    format!("{cluster}-{pool}").to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

/// Whether the Node's machine has an id that `clm` gave it for this cluster: a prefix, a version and a number.
pub fn was_made_for(cluster: &str, node: &Node) -> bool {
    let mut parts = node.machine_id().strip_prefix(&prefix(cluster, "")).unwrap_or_default().rsplitn(3, '-');
    let is_version = |part: &str| part.len() == 12 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    parts.next().is_some_and(|number| number.parse::<u32>().is_ok())
        && parts.next().is_some_and(is_version)
        && parts.next().is_some()
}

fn plugin_pools(cluster: &Cluster) -> impl Iterator<Item = &NodePool> {
    cluster.node_pools.iter().filter(|pool| cluster.backend_of(pool) == PLUGIN)
}

impl MachineList {
    pub fn machines_of<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = &'a PluginMachine> {
        self.machines.iter().filter(move |machine| machine.pool == pool)
    }

    /// A list that has lost machines must not pass for a pool that is up to date.
    pub fn check_size(&self, NodePool { name, min_size, max_size, .. }: &NodePool) -> Result<(), String> {
        let size = self.machines_of(name).count() as i64;
        match self.replacement {
            Replacement::Surge if min_size != max_size => {
                Err(format!("node pool {name} is replaced by surge, so its min_size and max_size must be the same"))
            }
            Replacement::InPlace if !(*min_size..=*max_size).contains(&size) => Err(format!(
                "node pool {name} has {size} machines, which is not between min_size {min_size} and max_size {max_size}"
            )),
            _ => Ok(()),
        }
    }

    /// In place, only the Node can tell that an installation has come to its end.
    pub fn version_of<'a>(&self, machine: &'a PluginMachine, node: Option<&'a Node>) -> Option<&'a str> {
        match self.replacement {
            Replacement::InPlace => node?.labels.get(VERSION_LABEL).map(String::as_str),
            Replacement::Surge => machine.version.as_deref(),
        }
    }

    /// Whether it still has anything to lose. A machine of a rack stays listed once it is off.
    pub fn is_alive(&self, machine: &PluginMachine) -> bool {
        machine.running || self.replacement == Replacement::Surge
    }

    /// The ids of the living machines that the plugin has made or installed, or else of the others. Those are not
    /// known to be the cluster's.
    pub fn living(&self, has_version: bool) -> Vec<String> {
        let found = self.machines.iter().filter(|it| self.is_alive(it) && it.version.is_some() == has_version);
        found.map(|machine| machine.id.clone()).collect()
    }

    /// The Nodes whose machines are in no pool. Those of the cluster's own cloud are left to its cloud controller.
    pub fn strays(&self, cluster: &Cluster, nodes: &[Node]) -> Vec<Node> {
        let index = NodeIndex::new(nodes);
        let is_in_pool = |machine: &PluginMachine| plugin_pools(cluster).any(|pool| pool.name == machine.pool);
        let kept = self.machines.iter().filter(|machine| self.is_alive(machine) || is_in_pool(machine));
        let kept: BTreeSet<&String> = kept.filter_map(|machine| Some(&index.of(&machine.id)?.name)).collect();
        let is_in_cloud = |node: &Node| cluster.is_on_aws() && node.provider_id.starts_with("aws:");
        nodes.iter().filter(|node| !kept.contains(&node.name) && !is_in_cloud(node)).cloned().collect()
    }

    /// Only from a list in which no pool lacks a machine is it believed that some other machine is gone.
    pub fn is_whole(&self, cluster: &Cluster) -> bool {
        let has_its_size = |pool: &NodePool| self.machines_of(&pool.name).count() as i64 >= pool.min_size;
        !self.machines.is_empty() && plugin_pools(cluster).all(has_its_size)
    }

    /// What a plugin must not get wrong, since a machine could be lost by it.
    pub fn check(&self) -> Result<(), String> {
        let mut seen = BTreeSet::new();
        for PluginMachine { id, pool, version, .. } in &self.machines {
            if id.is_empty() || pool.is_empty() {
                return Err("a machine has no id, or no pool".to_owned());
            }
            if !seen.insert(id) {
                return Err(format!("machine {id:?} is listed twice"));
            }
            if self.replacement == Replacement::Surge && version.is_none() {
                return Err(format!("machine {id:?} has no version, which replacement by surge needs"));
            }
        }
        Ok(())
    }
}
