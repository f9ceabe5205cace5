//! A cluster's own health, as a gate.

use std::time::Duration;

use clm_core::{list_briefly, time};
use clm_render::Rendering;
use futures::{StreamExt, TryStreamExt, stream};

use super::{UpdateContext, manifests};
use crate::TaskError;

/// An autoscaler adds nodes all the time, and one that is booting is not ill.
const BOOT_TIME: Duration = Duration::from_secs(10 * 60);
const READS_AT_ONCE: usize = 8;

impl UpdateContext<'_> {
    pub(super) async fn check_health(&self, rendering: &Rendering) -> Result<(), TaskError> {
        let (task, api) = (self.task, self.api().await?);
        let nodes = task.abortable(api.nodes("")).await?.map_err(|error| error.during("cannot list the nodes"))?;
        let is_booting =
            |node: &clm_core::node::Node| node.booting && time::between(node.created, task.clock.now()) < BOOT_TIME;
        let mut faults: Vec<String> = nodes
            .iter()
            .filter(|node| !node.is_ready() && !is_booting(node))
            .map(|node| format!("node {} is not Ready", node.name))
            .collect();

        let mut workloads = manifests::in_order(task, &rendering.components);
        workloads.retain(|object| object.api_version() == "apps/v1");
        let looks: Vec<_> = workloads.iter().map(|object| api.lack(object)).collect();
        let lacks: Vec<Option<String>> =
            task.abortable(stream::iter(looks).buffered(READS_AT_ONCE).try_collect()).await??;
        faults.extend(workloads.iter().zip(lacks).filter_map(|(object, lack)| Some(format!("{object} {}", lack?))));
        if faults.is_empty() { Ok(()) } else { Err(list_briefly(faults).into()) }
    }
}
