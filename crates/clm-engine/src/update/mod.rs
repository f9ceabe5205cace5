//! The steps that bring one cluster to one revision, apart from those of its pools. `pipeline` puts them all in order.
//!
//! Every step can be repeated, and changes nothing if it has been done.

pub mod addons;
pub(crate) mod contents;
pub(crate) mod context;
pub mod doctor;
mod drift;
pub mod eks;
mod health;
pub(crate) mod infrastructure;
mod inventory;
pub(crate) mod manifests;
pub mod plan;
mod provisioner;
mod prune;
pub(crate) mod records;
mod render_input;
mod rendering;
mod secrets;
mod stamp;
pub(crate) mod upgrade_check;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::Strings;
use clm_core::cluster::Cluster;
use clm_core::drift::DriftedObject;
use clm_core::roll::health::Baseline;
use clm_core::settings::{DrainSettings, RollSettings};
use clm_core::state::Applied;
use jiff::Timestamp;

pub(crate) use context::UpdateContext;
pub use drift::DriftCheck;
pub use infrastructure::adoption::self_managed_groups;
pub use plan::Preview;
pub use render_input::RenderInput;
pub use secrets::Secrets;
pub use stamp::StateOwner;

use crate::Sources;
use crate::ports::{Connector, Provider, Tools};

/// It outlasts an attempt, so that a retry does not take damage for normal.
pub type HealthMemory = Mutex<Baseline>;

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub drain: DrainSettings,
    pub roll: RollSettings,
    /// Leave old nodes as they are.
    pub apply_only: bool,
    pub manage_etcd: bool,
    pub remove_volumes: bool,
    /// For one attempt. `None` is two hours.
    pub decommission_timeout: Option<Duration>,
    pub bucket: Option<String>,
    /// The name of the node that this process runs on.
    pub own_node: Option<String>,
}

#[derive(Clone)]
pub struct Provisioner {
    pub sources: Sources,
    pub provider: Arc<dyn Provider>,
    pub connector: Arc<dyn Connector>,
    pub tools: Arc<dyn Tools>,
    pub options: Options,
}

#[derive(Clone)]
pub struct UpdateRequest {
    pub cluster: Arc<Cluster>,
    /// The listed clusters of its account, itself included.
    pub account: Arc<[Arc<Cluster>]>,
    pub revision: String,
    /// The cluster's record has the registry edits up to then.
    pub edited: Option<Timestamp>,
    /// Its list of pools has been the same for long enough to believe that a missing one is meant to go.
    pub may_remove_pools: bool,
    /// Pools that are left as they are if the record lacks them, since a later release has them.
    pub later_pools: Vec<String>,
    /// It has had other pools, on whose nodes an unfinished update may have left marks.
    pub had_pools: bool,
    /// Its stage has been rolled back to the revision.
    pub is_rollback: bool,
    pub health: Arc<HealthMemory>,
    /// `None` for a command that acts without a controller.
    pub owner: Option<StateOwner>,
}

impl UpdateRequest {
    /// A cluster that never had a pool needs no right to any Node or group.
    pub(crate) fn may_have_pools(&self) -> bool {
        !self.cluster.node_pools.is_empty() || self.had_pools
    }
}

#[derive(Debug, Default)]
pub struct UpdateReport {
    /// Pools that the registry no longer lists, and that were not removed yet.
    pub kept_pools: Vec<String>,
    /// Config items that describe a managed control plane, and that the registry lacks.
    pub items: Strings,
    pub applied: Option<Applied>,
    /// The objects that have left the channel, and stay in the cluster.
    pub left_behind: Vec<DriftedObject>,
}
