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
mod prune;
pub(crate) mod records;
mod render_input;
mod rendering;
mod secrets;
mod stamp;
pub mod upgrade_check;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::Strings;
use clm_core::cluster::Cluster;
use clm_core::drift::DriftedObject;
use clm_core::roll::health::Baseline;
use clm_core::roll::hosts;
use clm_core::selector::Selector;
use clm_core::settings::{DrainSettings, RollSettings};
use clm_core::state::Applied;
use clm_core::state::Stamp;
use clm_render::{Channel, Rendering};
use jiff::Timestamp;

pub(crate) use context::UpdateContext;
pub use drift::DriftCheck;
pub use health::Health;
pub use infrastructure::adoption::self_managed_groups;
pub use plan::Preview;
pub use render_input::RenderInput;
pub use secrets::Secrets;
pub use stamp::Owner;

use crate::ports::{Connector, Provider, Tools};
use crate::{Sources, Task, TaskError};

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
pub struct Request {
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
    pub owner: Option<Owner>,
}

#[derive(Debug, Default)]
pub struct Report {
    /// Pools that the registry no longer lists, and that were not removed yet.
    pub kept_pools: Vec<String>,
    /// Config items that describe a managed control plane, and that the registry lacks.
    pub items: Strings,
    pub applied: Option<Applied>,
    /// The objects that have left the channel, and stay in the cluster.
    pub left_behind: Vec<DriftedObject>,
}

impl Provisioner {
    pub fn secrets<'a>(&'a self, task: &'a Task) -> Secrets<'a> {
        Secrets { task, tools: self.tools.as_ref(), is_masked: false }
    }

    pub(crate) async fn load(&self, task: &Task, request: &Request) -> Result<Channel, TaskError> {
        let channel = task.read("load the channel", || self.sources.load(&request.revision)).await?;
        self.secrets(task).decrypt_templates(channel).await
    }

    /// Learns all that the templates need, and renders all that can be rendered. It changes nothing.
    pub(crate) async fn prepare<'a>(
        &'a self,
        task: &'a Task,
        request: &'a Request,
    ) -> Result<(UpdateContext<'a>, Rendering), TaskError> {
        let mut update = UpdateContext::new(self, task, request, self.load(task, request).await?).await?;
        update.gather_facts().await?;
        let rendering = update.render(true).await?;
        Ok((update, rendering))
    }

    /// All that the cloud tells the templates, for `--facts`.
    pub async fn facts(&self, task: &Task, request: &Request) -> Result<clm_render::Facts, TaskError> {
        let (update, _) = self.prepare(task, request).await.map_err(|error| task.masked(error))?;
        Ok(update.input.facts)
    }

    pub async fn decrypt(&self, task: &Task, request: &Request, input: &mut RenderInput) -> Result<(), TaskError> {
        let mut update = UpdateContext::new(self, task, request, Channel::default()).await?;
        update.input = input.clone();
        update.decrypt_items().await.map(|()| *input = update.input)
    }

    /// What an update would report for the health check.
    pub async fn applied(&self, task: &Task, request: &Request) -> Result<Applied, TaskError> {
        let work = async {
            let (update, rendering) = self.prepare(task, request).await?;
            Ok(update.applied(&update.contents(&rendering, Some(update.api().await?.as_ref())).await?).await)
        };
        work.await.map_err(|error| task.masked(error))
    }

    /// It reads nothing of the channel. `context` is the item `kubeconfig_context`, which may be one of its defaults.
    async fn without_channel<'a>(
        &'a self,
        task: &'a Task,
        request: &'a Request,
        context: Option<&str>,
    ) -> Result<UpdateContext<'a>, TaskError> {
        let mut update = UpdateContext::new(self, task, request, Channel::default()).await?;
        if let Some(context) = context {
            update.input.cluster.config_items.entry("kubeconfig_context".to_owned()).or_insert(context.to_owned());
        }
        Ok(update)
    }

    pub async fn health(&self, task: &Task, request: &Request, applied: &Applied) -> Result<Health, TaskError> {
        self.without_channel(task, request, applied.context.as_deref()).await?.health(applied).await
    }

    /// The Ready hosts that are not at the version of their pool, and the instances of adopted groups that those
    /// would no longer launch.
    pub async fn outdated_machines(
        &self,
        task: &Task,
        request: &Request,
        last: &Applied,
    ) -> Result<Vec<String>, TaskError> {
        let update = self.without_channel(task, request, last.context.as_deref()).await?;
        let mut names = Vec::new();
        if let Some(account) = update.account().filter(|_| !last.adopted_pools.is_empty()) {
            let mut groups = account.adopted_groups().await?;
            groups.retain(|pool, _| last.adopted_pools.contains(pool));
            let groups = account.read_groups(&Vec::from_iter(groups.into_values().flatten())).await?;
            names.extend(groups.into_iter().flat_map(|group| group.instances).filter(|it| !it.current).map(|it| it.id));
        }
        let nodes = if last.hosts.is_empty() { Vec::new() } else { update.nodes().await? };
        for pool in &last.hosts {
            let selector: Selector = pool.selector.parse()?;
            let members = nodes.iter().filter(|node| node.is_ready() && selector.matches(&node.labels));
            names.extend(members.filter(|it| hosts::version_of(it) != Some(&pool.version)).map(|it| it.name.clone()));
        }
        Ok(names)
    }

    /// Leaves the owner's stamp in a cluster that needs no update.
    pub async fn stamp(&self, task: &Task, request: &Request) -> Result<(), TaskError> {
        let (update, Some(owner)) = (self.without_rendering(task, request).await?, &request.owner) else {
            return Ok(());
        };
        update.check_stamp(owner).await?;
        update.renew_stamp(owner).await
    }

    /// The stamp of the controller that manages the cluster, unless its control plane is down.
    pub async fn read_stamp(&self, task: &Task, request: &Request) -> Result<Option<Stamp>, TaskError> {
        self.without_rendering(task, request).await?.stamp_if_up().await
    }

    /// With the channel's defaults, as far as they can be had.
    pub(crate) async fn without_rendering<'a>(
        &'a self,
        task: &'a Task,
        request: &'a Request,
    ) -> Result<UpdateContext<'a>, TaskError> {
        let channel = task.abortable(self.sources.load(&request.revision)).await?.unwrap_or_default();
        let decrypted = self.secrets(task).decrypt_templates(channel.clone()).await;
        let mut update = UpdateContext::new(self, task, request, decrypted.unwrap_or(channel)).await?;
        update.input.settle_items();
        if let Err(TaskError::Failed(error)) = update.secrets().decrypt_items(&mut update.input.cluster).await {
            task.warn(error);
        }
        Ok(update)
    }
}
