//! The backends that run a pool's machines. To add a kind of pool, implement [`Backend`] in a file beside this one,
//! and give it a line in [`POOL_KINDS`].

mod auto_scaling;
mod hosts;
mod karpenter;
mod node_group;
mod plugin;

use std::collections::BTreeSet;

use async_trait::async_trait;
use clm_core::cluster::{BACKEND_ITEM, Cluster, NodePool, Platform};
use clm_core::roll::Goal;
use clm_core::state::Applied;
use clm_render::{Component, Fault, PoolSpec};

use crate::TaskError;
use crate::roll::OpenPool;
use crate::update::UpdateContext;
use crate::update::plan::PlanBuilder;
use crate::update::upgrade_check::VersionChange;

const POOL_KINDS: &[PoolKind] =
    &[auto_scaling::KIND, hosts::KIND, karpenter::KIND, plugin::KIND, node_group::KIND, auto_scaling::adopted::KIND];

/// How a backend is registered.
struct PoolKind {
    /// What [`Cluster::backend_of`] gives for its pools.
    name: &'static str,
    /// Why a pool cannot have this backend, as the rest of a sentence that begins with its name. It needs no cluster.
    misfit: fn(&Cluster, &NodePool) -> Option<&'static str>,
    /// `None` if the cluster neither has nor had a pool of this kind.
    backend: for<'a> fn(&'a UpdateContext<'a>) -> Option<Box<dyn Backend<'a> + 'a>>,
}

/// The pools of one kind, in one update of one cluster.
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

    /// The machines that have become outdated since [`Self::watch`] made those notes.
    async fn outdated(&self, _applied: &Applied) -> Result<Vec<String>, TaskError> {
        Ok(Vec::new())
    }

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

/// A backend, with what the registry says of its pools.
pub struct BackendPools<'a> {
    pub name: &'static str,
    cluster: &'a Cluster,
    pub backend: Box<dyn Backend<'a> + 'a>,
}

impl<'a> BackendPools<'a> {
    /// One for each backend that can have pools in the cluster.
    pub fn all(update: &'a UpdateContext<'a>) -> Vec<Self> {
        let cluster = update.cluster();
        let of_kind = |kind: &PoolKind| Some(Self { name: kind.name, cluster, backend: (kind.backend)(update)? });
        POOL_KINDS.iter().filter_map(of_kind).collect()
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
    cluster.pool(name).filter(|pool| cluster.backend_of(pool) == backend)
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
    let Some(kind) = POOL_KINDS.iter().find(|kind| kind.name == name) else {
        let names = Vec::from_iter(POOL_KINDS.iter().map(|kind| kind.name)).join(", ");
        return Err(format!("config item {BACKEND_ITEM}: {name:?} is not a backend; use one of {names}"));
    };
    match (kind.misfit)(cluster, pool) {
        Some(why) => Err(format!("its backend {name:?} {why}")),
        None => Ok(()),
    }
}

/// For a backend whose pools are the groups of an existing EKS cluster.
fn needs_existing_eks(cluster: &Cluster, pool: &NodePool) -> Option<&'static str> {
    if cluster.platform() != Some(Platform::ExistingEks) {
        return Some("needs the provider existing-eks");
    }
    (cluster.backend_of(pool) != pool.profile).then_some("does not fit the profile, which must have the same name")
}
