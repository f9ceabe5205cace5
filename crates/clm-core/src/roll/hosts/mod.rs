//! The planner for hosts that `clm` did not create. It upgrades each in place, by running a Pod on it.
//!
//! All that has to outlast the process is on the Node: an [`Upgrade`] while one is under way, and then the version.

mod pass;
mod run;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::queue::QueueMemory;
use super::{NodeIndex, PoolContext, PoolDecision, PoolMember, PoolPlanner, Spares};
use crate::cluster::NodePool;
use crate::kube_version::KubeVersion;
use crate::marks;
use crate::node::Node;
use crate::selector::Selector;
use crate::settings::RollSettings;
use pass::HostPass;

pub const SELECTOR_ITEM: &str = "node_selector";
/// The Node's label with the version that it has been upgraded to, and proved at.
pub const VERSION_LABEL: &str = "clm/host-version";
/// An annotation that has that version from the end of the upgrade until the proof.
pub const UNPROVED_VERSION: &str = "clm/unproved-version";
/// The annotation of an upgrade's Pod that has the [`Upgrade::run_id`].
pub const RUN_ANNOTATION: &str = "clm/upgrade-run";

pub fn selector_of(pool: &NodePool) -> Result<Selector, String> {
    let Some(text) = pool.item(SELECTOR_ITEM) else {
        return Err(format!("a pool of existing hosts needs the config item {SELECTOR_ITEM}, such as pool=workers"));
    };
    text.parse().map_err(|fault| format!("config item {SELECTOR_ITEM}: {fault}"))
}

/// `None` from the start of an upgrade until its end, since the host is then at no version.
pub fn version_of(node: &Node) -> Option<&str> {
    node.labels.get(VERSION_LABEL).or(node.annotations.get(UNPROVED_VERSION)).map(String::as_str)
}

/// The hosts that are a reason to update a cluster which has its release already. One that is down is none.
pub fn outdated<'a>(selector: &Selector, version: &str, nodes: &'a [Node]) -> impl Iterator<Item = &'a Node> {
    nodes
        .iter()
        .filter(move |node| node.is_ready() && selector.matches(&node.labels) && version_of(node) != Some(version))
}

/// A host's upgrade that is under way, or has failed. It is the annotation [`marks::UPGRADE`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Upgrade {
    pub pool: String,
    pub version: String,
    /// From 1. A reboot that cuts the Pod short leads to the next.
    pub run: u32,
    pub started: Timestamp,
    pub boot_id: String,
    /// The Pod is not to run again until the host has been drained once more.
    pub has_failed: bool,
    /// An earlier attempt has failed on this host. No other host is taken until this one has succeeded.
    #[serde(default)]
    pub is_retry: bool,
}

impl Upgrade {
    /// A person who uncordons a host after a failure has taken it back.
    pub fn on(node: &Node) -> Option<Self> {
        let upgrade: Self = serde_json::from_str(node.annotations.get(marks::UPGRADE)?).ok()?;
        (!upgrade.has_failed || marks::is_draining(node)).then_some(upgrade)
    }

    /// It tells this run's Pod from that of an earlier one.
    pub fn run_id(&self) -> String {
        format!("{} {} {}", self.version, self.run, self.started)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum PodState {
    /// With what keeps it from starting.
    Pending(String),
    Running,
    Succeeded,
    /// With the rest of a sentence that begins with the Pod.
    Failed(String),
}

/// A host has one at most, since the Pod's name follows from the host's.
#[derive(Debug, Clone, PartialEq)]
pub struct UpgradePod {
    pub name: String,
    pub uid: String,
    pub node: String,
    pub run_id: String,
    pub state: PodState,
    pub is_terminating: bool,
    /// The one that has failed, or else the one that runs.
    pub container: String,
}

impl UpgradePod {
    pub fn has_ended(&self) -> bool {
        matches!(self.state, PodState::Succeeded | PodState::Failed(_))
    }
}

/// What shows whether a host is back. It is read once the host's Pod has ended.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SignsOfLife {
    /// When its kubelet last renewed its Lease, by the host's clock. `None` if it has none.
    pub heartbeat: Option<Timestamp>,
    /// Such as etcd and the API server.
    pub unready_static_pods: Vec<String>,
}

/// Both maps are by the host's name.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct HostReading {
    pub pods: BTreeMap<String, UpgradePod>,
    pub signs: BTreeMap<String, SignsOfLife>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum HostAction {
    CreatePod { node: String, upgrade: Upgrade },
    DeletePod(UpgradePod),
}

/// The hosts of a pool that one roll takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    ControlPlane,
    Workers,
    All,
}

#[derive(Debug, Clone)]
pub struct HostPool {
    pub name: String,
    /// `None` for a pool that has left the registry.
    pub selector: Option<Selector>,
    pub part: Part,
    pub version: String,
    /// If the Pod upgrades Kubernetes, the version that the kubelet must then have.
    pub kubelet: Option<KubeVersion>,
}

impl HostPool {
    /// A host whose upgrade is under way stays in its pool, whatever becomes of its labels.
    pub fn has(&self, node: &Node) -> bool {
        let is_selected = match Upgrade::on(node).filter(|upgrade| !upgrade.has_failed) {
            Some(upgrade) => upgrade.pool == self.name,
            None => self.selector.as_ref().is_some_and(|selector| selector.matches(&node.labels)),
        };
        is_selected && (self.part == Part::All || node.is_control_plane() == (self.part == Part::ControlPlane))
    }

    pub fn is_old(&self, node: &Node) -> bool {
        version_of(node) != Some(&self.version)
    }

    /// A host that a person has cordoned could prove nothing, so it is left out until the others are done.
    fn hosts<'a>(&self, nodes: &NodeIndex<'a>) -> Vec<&'a Node> {
        let is_set_aside = |node: &Node| node.unschedulable && !marks::is_draining(node) && self.is_old(node);
        let mut hosts: Vec<&Node> = nodes.all.iter().filter(|node| self.has(node)).collect();
        if hosts.iter().any(|node| self.is_old(node) && !is_set_aside(node) && node.is_ready()) {
            hosts.retain(|node| !is_set_aside(node));
        }
        hosts.sort_by_key(|node| &node.name);
        hosts
    }
}

#[derive(Debug)]
pub struct HostPlanner {
    pub pool: HostPool,
    pub reading: HostReading,
    /// Those of the last decision. They are carried out after all its patches.
    pub actions: Vec<HostAction>,
    memory: HostMemory,
    queue: QueueMemory,
}

/// Losing it makes a wait start again.
#[derive(Debug, Default)]
struct HostMemory {
    /// By the host's name.
    runs: BTreeMap<String, run::RunMemory>,
    /// Why each host has failed in this roll, by its name.
    failures: BTreeMap<String, String>,
    /// Since when hosts that are not Ready have kept the roll from going on.
    stuck_since: Option<Timestamp>,
}

impl HostPlanner {
    pub fn new(pool: HostPool) -> Self {
        Self {
            pool,
            reading: HostReading::default(),
            actions: Vec::new(),
            memory: HostMemory::default(),
            queue: QueueMemory::default(),
        }
    }

    /// The Pods of the hosts that have failed in this roll.
    pub fn failed_pods(&self) -> impl Iterator<Item = &UpgradePod> {
        self.memory.failures.keys().filter_map(|host| self.reading.pods.get(host))
    }
}

impl PoolPlanner for HostPlanner {
    fn members(&self, nodes: &NodeIndex) -> Vec<PoolMember> {
        // Each host counts as a zone, since a pod's volume may be on its disk. Such a pod is then not used as a probe.
        let member = |node: &Node| PoolMember {
            id: NodeIndex::id_by_name(node),
            zone: node.name.clone(),
            is_old: self.pool.is_old(node),
        };
        self.pool.hosts(nodes).into_iter().map(member).collect()
    }

    fn spares(&self, _settings: &RollSettings) -> Spares {
        Spares::None
    }

    fn plan(&mut self, context: &PoolContext) -> PoolDecision {
        let hosts = self.pool.hosts(context.cluster.nodes);
        let ids: Vec<String> = hosts.iter().map(|node| NodeIndex::id_by_name(node)).collect();
        let hosts = ids.iter().map(String::as_str).zip(hosts);
        let pass = HostPass::new(context, &self.pool, &self.reading, hosts, &mut self.memory, &mut self.queue);
        let (decision, actions) = pass.decide();
        self.actions = actions;
        decision
    }
}
