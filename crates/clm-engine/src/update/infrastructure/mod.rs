//! What a cluster has in its cloud account besides its machines: stacks, and what they leave behind.

pub mod adoption;
mod decommission;
mod discovery;
mod stack_update;
mod stacks;

use clm_core::Strings;
use clm_core::cluster::Cluster;
use clm_core::stack::Purpose;
use clm_render::Rendering;

pub use stack_update::Prepared;
pub use stacks::{POOL_TAG, check_owner};

use super::UpdateContext;
use crate::ports::{Cloud, Machine};
use crate::status::Phase;
use crate::{Task, TaskError};

/// An update's access to its cluster's cloud account.
#[derive(Clone, Copy)]
pub struct Infrastructure<'a> {
    pub update: &'a UpdateContext<'a>,
    pub task: &'a Task,
    pub cloud: &'a dyn Cloud,
}

impl<'a> Infrastructure<'a> {
    fn cluster(&self) -> &'a Cluster {
        self.update.cluster()
    }

    pub fn owner_tag(&self) -> Strings {
        Strings::from([(format!("kubernetes.io/cluster/{}", self.cluster().name()), "owned".to_owned())])
    }

    pub async fn own_machines(&self) -> Result<Vec<Machine>, TaskError> {
        let tag = self.owner_tag();
        self.task.read("list the instances", || self.cloud.machines(&tag)).await
    }
}

impl UpdateContext<'_> {
    /// Applies the stacks that are no pool's. Gives the rendering that has the cluster stack's outputs.
    pub(crate) async fn apply_infrastructure(&mut self, mut rendering: Rendering) -> Result<Rendering, TaskError> {
        let Some(infrastructure) = self.infrastructure() else { return Ok(rendering) };
        self.task.checkpoint().await?;
        self.task.enter(Phase::Stacks);
        if let Some(etcd) = &rendering.etcd {
            infrastructure.upload(etcd.files.as_ref()).await?;
            infrastructure.apply_stack(&etcd.stack, Purpose::Etcd).await?;
        }
        if let Some(spec) = &rendering.cluster_stack {
            let outputs = infrastructure.apply_stack(spec, Purpose::General).await?.outputs;
            let items = infrastructure.control_plane().await?.map(|plane| plane.items).unwrap_or_default();
            let is_news =
                outputs != self.input.facts.cluster.cluster_stack_outputs || items != self.input.control_plane_items;
            self.input.facts.cluster.cluster_stack_outputs = outputs;
            self.input.control_plane_items = items;
            if is_news || rendering.has_placeholders {
                rendering = self.render(false).await?;
            }
        }
        if let Some(infrastructure) = self.infrastructure() {
            for spec in &rendering.extra_stacks {
                infrastructure.apply_stack(spec, Purpose::General).await?;
            }
        }
        Ok(rendering)
    }
}
