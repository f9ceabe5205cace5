//! The backends that run a pool's machines. To add a kind of pool, implement [`Backend`] in a file beside this one,
//! and give it a line in [`BACKENDS`].

mod auto_scaling;
mod hosts;
mod karpenter;
mod node_group;
mod plugin;

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use clm_core::cluster::{self, Cluster, NodePool, Platform};
use clm_core::roll::{Goal, NodeIndex, PoolPlanner, PoolRoll};
use clm_core::state::Applied;
use clm_render::{Component, Fault, PoolSpec};

use crate::update::UpdateContext;
use crate::update::plan::PlanBuilder;
use crate::update::upgrade_check::VersionChange;
use crate::{TaskError, ports};

/// `None` if the cluster can have no pool of this kind.
type Constructor = for<'a> fn(&'a UpdateContext<'a>) -> Option<Box<dyn Backend<'a> + 'a>>;

/// By the name that [`Cluster::backend_of`] gives for a pool.
const BACKENDS: &[(&str, Constructor)] = &[
    (cluster::AUTO_SCALING, auto_scaling::backend),
    (cluster::HOSTS, hosts::backend),
    (cluster::KARPENTER, karpenter::backend),
    (cluster::PLUGIN, plugin::backend),
    (cluster::MANAGED, node_group::backend),
    (cluster::SELF_MANAGED, auto_scaling::adopted::backend),
];

/// One kind of pool, in one update of one cluster.
#[async_trait]
pub trait Backend<'a>: Send + Sync {
    /// Its pools can be applied only once the channel's manifests are in.
    fn follows_manifests(&self) -> bool {
        false
    }

    /// The Kubernetes objects that [`Self::apply`] writes for a pool. A plan shows them with the manifests.
    fn objects(&self, _spec: &PoolSpec) -> Option<Component> {
        None
    }

    /// For a pool that can become outdated with no new release, notes what the controller needs in order to see that.
    fn watch(&self, _spec: &PoolSpec, _applied: &mut Applied) {}

    /// Refuses what cannot work, before anything is changed. Says if the roll would change the nodes' Kubernetes.
    async fn check(&self, _specs: &[&PoolSpec]) -> Result<Option<VersionChange>, TaskError> {
        Ok(None)
    }

    /// What a pool of workers must do before the other workers and a managed control plane, such as upgrade the
    /// control-plane nodes among its hosts.
    async fn open_early(&self, _spec: &PoolSpec, _goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError> {
        Ok(None)
    }

    /// The names of the pools that exist, whether or not the registry lists them.
    async fn deployed(&self) -> Result<BTreeSet<String>, TaskError>;
    /// Adds to a plan what [`Self::apply`] and a roll would do. It changes nothing.
    async fn preview(&self, specs: &[&PoolSpec], plan: &mut PlanBuilder) -> Result<(), TaskError>;
    /// Makes the pools, or has them launch their new configuration from now on.
    async fn apply(&self, specs: &[&PoolSpec]) -> Result<(), TaskError>;
    /// For a pool that has been applied, or without `spec` for a deployed one. `None` if it has nothing to roll.
    async fn open(&self, name: &str, spec: Option<&PoolSpec>, goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError>;

    /// Comes before the roll that empties deployed pools.
    async fn prepare_removal(&self, _names: &BTreeSet<String>) -> Result<(), TaskError> {
        Ok(())
    }

    /// Comes after that roll.
    async fn delete(&self, _names: &BTreeSet<String>) -> Result<(), TaskError> {
        Ok(())
    }

    /// Sees to the Nodes that no roll has, such as those of machines that have ended.
    async fn finish(&self, _has_rolled: bool) -> Result<(), TaskError> {
        Ok(())
    }

    /// What [`Self::decommission`] would delete.
    async fn inventory(&self) -> Result<Vec<String>, TaskError> {
        Ok(Vec::new())
    }

    /// Ends, with no drain, the machines that do not go with the cluster's infrastructure.
    async fn decommission(&self) -> Result<(), TaskError> {
        Ok(())
    }
}

/// Which pools a pool may roll beside. The batches go in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Batch {
    Together,
    /// Those that `clm-agent` drains.
    ByAgent,
    /// It may have only one machine to spare.
    Alone,
}

/// A pool that is ready to be rolled.
pub struct OpenPool<'a> {
    pub state: PoolRoll,
    pub batch: Batch,
    pub machines: Box<dyn Machines + 'a>,
}

/// The I/O of one pool's roll. After an error that is not permanent, the roll observes and plans again.
#[async_trait]
pub trait Machines: Send + Sync {
    fn planner(&mut self) -> &mut dyn PoolPlanner;
    /// Gives the planner a new reading. True if it differs from the last.
    async fn observe(&mut self) -> Result<bool, TaskError>;

    /// Makes the planner's changes that come before the patches to the Nodes.
    async fn before_patches(&mut self, _nodes: &NodeIndex) -> Result<(), TaskError> {
        Ok(())
    }

    /// Makes those that come after them.
    async fn after_patches(&mut self, _nodes: &NodeIndex) -> Result<(), TaskError> {
        Ok(())
    }

    /// What a person needs in order to understand why the roll has failed, such as a log.
    async fn evidence(&self) -> Vec<String> {
        Vec::new()
    }

    /// The zones that are not simply available, each with its state.
    async fn sick_zones(&self) -> ports::Result<BTreeMap<String, String>> {
        Ok(BTreeMap::new())
    }
}

/// A backend, with what the registry says of its pools.
pub struct BackendPools<'a> {
    name: &'static str,
    cluster: &'a Cluster,
    pub backend: Box<dyn Backend<'a> + 'a>,
}

impl<'a> BackendPools<'a> {
    /// One for each backend that can have pools in the cluster.
    pub fn all(update: &'a UpdateContext<'a>) -> Vec<Self> {
        let cluster = update.cluster();
        BACKENDS.iter().filter_map(|(name, new)| Some(Self { name, cluster, backend: new(update)? })).collect()
    }

    pub fn specs<'s>(&self, all: &'s [PoolSpec]) -> Vec<&'s PoolSpec> {
        all.iter().filter(|spec| self.cluster.backend_of(&spec.pool) == self.name).collect()
    }

    /// The deployed pools that the registry no longer lists with this backend.
    pub async fn unlisted(&self) -> Result<BTreeSet<String>, TaskError> {
        let mut names = self.backend.deployed().await?;
        names.retain(|name| listed(self.cluster, self.name, name).is_none());
        Ok(names)
    }
}

fn listed<'a>(cluster: &'a Cluster, backend: &str, name: &str) -> Option<&'a NodePool> {
    cluster.node_pools.iter().find(|pool| pool.name == name && cluster.backend_of(pool) == backend)
}

/// The choices of a backend that cannot work. The cluster must have the channel's defaults.
pub fn backend_faults(cluster: &Cluster) -> Vec<Fault> {
    let fault = |pool: &NodePool| {
        let message = check_backend(cluster, pool).err()?;
        Some(Fault::new(&format!("node pool {}", pool.name), None, message))
    };
    cluster.node_pools.iter().filter_map(fault).collect()
}

fn check_backend(cluster: &Cluster, pool: &NodePool) -> Result<(), String> {
    let name = cluster.backend_of(pool);
    let names: Vec<&str> = BACKENDS.iter().map(|(name, _)| *name).collect();
    let fault = if !names.contains(&name) {
        format!("is not a backend; use one of {}", names.join(", "))
    } else if (name == cluster::HOSTS) != (cluster.platform() == Some(Platform::Kubernetes)) {
        "does not fit the provider; the provider kubernetes, and no other, has pools of hosts".to_owned()
    } else if [cluster::MANAGED, cluster::SELF_MANAGED].contains(&name)
        && cluster.platform() != Some(Platform::ExistingEks)
    {
        "needs the provider existing-eks".to_owned()
    } else if name != cluster::AUTO_SCALING && name != cluster::KARPENTER {
        return Ok(());
    } else if !cluster.is_on_aws() {
        format!("needs AWS, and the provider is {}", cluster.provider)
    } else if pool.is_karpenter() != (name == cluster::KARPENTER) {
        "does not fit the profile; Karpenter's pools, and no others, have the profile worker-karpenter".to_owned()
    } else {
        return Ok(());
    };
    Err(format!("config item {}: {name:?} {fault}", cluster::BACKEND_ITEM))
}
