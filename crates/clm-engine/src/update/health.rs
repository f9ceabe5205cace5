//! A cluster's own health, as a gate.

use std::time::Duration;

use clm_core::health::{Health, Lack};
use clm_core::node::Node;
use clm_core::state::{Applied, WorkloadRef};
use clm_core::time;
use futures::{StreamExt, TryStreamExt, stream};

use super::UpdateContext;
use super::contents::Contents;
use crate::TaskError;

/// An autoscaler adds nodes all the time, and one that is booting is not ill.
const BOOT_TIME: Duration = Duration::from_secs(10 * 60);
const READS_AT_ONCE: usize = 8;

impl UpdateContext<'_> {
    /// All that the checks of health and drift need to know of the channel.
    pub(crate) async fn applied(&self, contents: &Contents) -> Applied {
        let of_addons = contents.addons.iter().filter(|addon| addon.waits).flat_map(|addon| &addon.objects);
        Applied {
            workloads: contents.components.iter().chain(of_addons).filter_map(WorkloadRef::of).collect(),
            context: self.cluster().item("kubeconfig_context").map(str::to_owned),
            health_timeout_seconds: self.input.settings(None).unwrap_or_default().roll.health_timeout.as_secs(),
            inventory: self.inventory_digest().await,
            hosts: Vec::new(),
            adopted_pools: Vec::new(),
        }
    }

    pub(super) async fn health(&self, applied: &Applied) -> Result<Health, TaskError> {
        let task = self.task;
        let api = self.api().await?;
        let nodes = task.abortable(api.nodes("")).await?.map_err(|error| error.during("cannot list the nodes"))?;
        let is_booting = |node: &Node| node.booting && time::between(node.created, task.clock.now()) < BOOT_TIME;
        let unready = nodes.into_iter().filter(|node| !node.is_ready() && !is_booting(node));

        let workloads = applied.workloads.iter().map(WorkloadRef::manifest).collect::<Result<Vec<_>, _>>()?;
        let looks: Vec<_> = workloads.iter().map(|object| api.lack(object)).collect();
        let lacks: Vec<Option<Lack>> =
            task.abortable(stream::iter(looks).buffered(READS_AT_ONCE).try_collect()).await??;
        let named = workloads
            .iter()
            .zip(lacks)
            .filter_map(|(object, lack)| lack.map(|lack| Lack { detail: format!("{object} {}", lack.detail), ..lack }));
        Ok(Health { unready_nodes: unready.map(|node| node.name).collect(), rollouts: named.collect() })
    }
}
