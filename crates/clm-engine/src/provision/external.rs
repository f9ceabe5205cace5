//! The provider `external`: a cluster that exists, and whose machines a plugin runs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::NodePool;
use clm_core::machines::{Act, Aim, Inventory, Replacement, was_made_for};
use clm_core::node::{Node, NodePatch, Readiness};
use clm_core::waiting::Reason;
use clm_core::{list_briefly, marks};
use clm_render::{BootSpec, Rendering};

use super::{Report, Site};
use crate::Halt;
use crate::board::Phase;
use crate::ports::Plugin;
use crate::roll::machines::{self, Work};

const DELETION_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// A Node passes for Ready for up to a minute after its machine has ended.
const FALLING_SILENT: Duration = Duration::from_secs(90);

impl Site<'_> {
    fn plugin(&self) -> Result<Arc<dyn Plugin>, Halt> {
        let name = self.cluster().item("plugin").filter(|name| !name.is_empty());
        Ok(self.provider.plugin(name.ok_or("provider external needs the config item plugin".to_owned())?)?)
    }

    pub(super) async fn list_machines(&self) -> Result<Inventory, Halt> {
        machines::list(self.task, self.plugin()?.as_ref(), self.cluster()).await
    }

    fn listed_pool(&self, name: &str) -> Option<&NodePool> {
        self.cluster().node_pools.iter().find(|pool| pool.name == name)
    }

    pub(super) fn unlisted_machine_pools(&self, inventory: &Inventory) -> BTreeSet<String> {
        let alive = inventory.machines.iter().filter(|machine| inventory.is_alive(machine));
        alive.map(|machine| machine.pool.clone()).filter(|pool| self.listed_pool(pool).is_none()).collect()
    }

    async fn steer(
        &self,
        pool: &str,
        aim: Aim<'_>,
        boot: Option<&BootSpec>,
        inventory: Inventory,
    ) -> Result<Inventory, Halt> {
        self.task.checkpoint()?;
        let (plugin, listed) = (self.plugin()?, self.listed_pool(pool));
        let work = Work {
            task: self.task,
            plugin: plugin.as_ref(),
            api: self.ready_api().await?,
            cluster: self.cluster(),
            health: &self.request.health,
            own_node: self.options.own_node.as_deref(),
            is_new: self.is_new(),
            pool,
            aim,
            size: listed.map_or(u32::MAX, |pool| pool.min_size.try_into().unwrap_or(u32::MAX)),
            boot,
            settings: match self.blueprint.settings(listed) {
                Err(_) if aim == Aim::Release => Default::default(),
                settings => settings?,
            },
        };
        work.run(inventory).await
    }

    /// One after another, since each may have only one machine to spare.
    async fn roll_machines(&self, boots: &[BootSpec], mut inventory: Inventory) -> Result<Inventory, Halt> {
        self.task.enter(Phase::Workers);
        for boot in boots.iter().filter(|_| !self.options.apply_only) {
            inventory = self.steer(&boot.pool.name, Aim::Version(&boot.version()), Some(boot), inventory).await?;
        }
        Ok(inventory)
    }

    /// A list that has lost machines must not pass for a pool that is up to date.
    pub(super) fn check_sizes(&self, inventory: &Inventory) -> Result<(), Halt> {
        for NodePool { name, min_size, max_size, .. } in &self.cluster().node_pools {
            let size = inventory.machines.iter().filter(|machine| machine.pool == *name).count() as i64;
            if inventory.replacement == Replacement::Surge && min_size != max_size {
                return Err(format!(
                    "node pool {name} is replaced by surge, so its min_size and max_size must be the same"
                )
                .into());
            }
            if inventory.replacement == Replacement::InPlace && !(*min_size..=*max_size).contains(&size) {
                let bounds = format!("min_size {min_size} and max_size {max_size}");
                return Err(format!("node pool {name} has {size} machines, which is not between {bounds}").into());
            }
        }
        Ok(())
    }

    pub(super) async fn provision_external(&self, rendering: &Rendering) -> Result<Report, Halt> {
        let mut inventory = self.list_machines().await?;
        self.check_sizes(&inventory)?;
        // New nodes become Ready only once the network add-on is in.
        if self.is_new() {
            self.apply_manifests(rendering).await?;
        }
        inventory = self.roll_machines(&rendering.boots, inventory).await?;
        if !self.is_new() {
            self.apply_manifests(rendering).await?;
        }
        self.task.enter(Phase::Removal);
        let unlisted = self.unlisted_machine_pools(&inventory);
        if !self.request.may_remove_pools && !unlisted.is_empty() {
            return Ok(Report { kept_pools: unlisted.into_iter().collect(), ..Report::default() });
        }
        for pool in &unlisted {
            inventory = self.steer(pool, Aim::Removal, None, inventory).await?;
        }
        if inventory.replacement == Replacement::Surge && !self.options.apply_only {
            self.sweep_orphans(&inventory).await?;
        }
        self.sweep_strays(&inventory).await.map(|()| Report::default())
    }

    /// The Nodes whose machines are in no pool.
    async fn strays(&self, inventory: &Inventory) -> Result<Vec<Node>, Halt> {
        let api = self.api().await?;
        let nodes = self.task.read("list the nodes", || api.nodes("")).await?;
        let kept =
            inventory.machines.iter().filter(|it| inventory.is_alive(it) || self.listed_pool(&it.pool).is_some());
        let kept: BTreeSet<&str> = kept.filter_map(|machine| Some(machine.node(&nodes)?.name.as_str())).collect();
        Ok(nodes.iter().filter(|node| !kept.contains(node.name.as_str())).cloned().collect())
    }

    /// A machine may have joined just as it was given up, and then its Node has no marks. That it is gone is believed
    /// only after a finished roll, of a Node that is silent, and from a fresh list in which every pool is whole.
    async fn sweep_orphans(&self, inventory: &Inventory) -> Result<(), Halt> {
        let (task, deadline) = (self.task, self.task.clock.after(FALLING_SILENT));
        let orphans = async |inventory: &Inventory| {
            let mut strays = self.strays(inventory).await?;
            strays.retain(|node| was_made_for(self.cluster().id.as_str(), node));
            Ok::<_, Halt>(strays)
        };
        let look = || async {
            let found = orphans(inventory).await?;
            Ok(match found.iter().find(|node| node.is_ready() && task.clock.now() < deadline) {
                Some(node) => Err(format!("node {} still reports, although its machine is not listed", node.name)),
                None => Ok(found),
            })
        };
        if task.until(Reason::Deletion, FALLING_SILENT * 2, look).await?.is_empty() {
            return Ok(());
        }
        let fresh = self.list_machines().await?;
        let is_whole = |pool: &NodePool| {
            fresh.machines.iter().filter(|machine| machine.pool == pool.name).count() as i64 >= pool.min_size
        };
        if !fresh.machines.is_empty() && self.cluster().node_pools.iter().all(is_whole) {
            for node in orphans(&fresh).await?.iter().filter(|node| node.readiness == Readiness::Unreachable) {
                machines::forget(task, self.api().await?.as_ref(), node).await?;
            }
        }
        Ok(())
    }

    /// A stray that was drained and has gone silent was deleted.
    async fn sweep_strays(&self, inventory: &Inventory) -> Result<(), Halt> {
        let (task, api) = (self.task, self.api().await?.as_ref());
        for node in &self.strays(inventory).await? {
            match marks::assign(node, marks::Role::Free, task.clock.now()) {
                _ if marks::is_draining(node) && !node.is_ready() => machines::forget(task, api, node).await?,
                Some(patch) => {
                    let patch = NodePatch { resource_version: String::new(), ..patch };
                    task.write(format!("release node {}", node.name), || api.patch_node(&patch)).await?;
                }
                None => {}
            }
        }
        Ok(())
    }

    pub(super) async fn release_machines(&self) -> Result<(), Halt> {
        let mut inventory = self.list_machines().await?;
        let pools: BTreeSet<String> = inventory.machines.iter().map(|machine| machine.pool.clone()).collect();
        for pool in &pools {
            inventory = self.steer(pool, Aim::Release, None, inventory).await?;
        }
        self.sweep_strays(&inventory).await
    }

    /// The cluster's, and the others. One that the plugin has neither made nor installed is not known to be its.
    pub(super) async fn living_machines(&self) -> Result<(Vec<String>, Vec<String>), Halt> {
        let inventory = self.list_machines().await?;
        let ids = |is_ours| {
            let found =
                inventory.machines.iter().filter(|it| inventory.is_alive(it) && it.version.is_some() == is_ours);
            found.map(|machine| machine.id.clone()).collect()
        };
        Ok((ids(true), ids(false)))
    }

    pub(super) async fn delete_machines(&self) -> Result<(), Halt> {
        let (task, plugin) = (self.task, self.plugin()?);
        let look = || async {
            let (living, others) = self.living_machines().await?;
            if living.is_empty() && !others.is_empty() {
                let (what, advice) = (list_briefly(&others), "power them off, or take them off its list");
                return Err(format!(
                    "these machines are left, since the plugin never installed them: {what}; {advice}"
                )
                .into());
            }
            for id in &living {
                let act = Act::Delete(id.clone());
                task.write(format!("delete machine {id}"), || plugin.act(self.cluster(), &act, None)).await?;
            }
            Ok(if living.is_empty() {
                Ok(())
            } else {
                Err(format!("these machines are left: {}", list_briefly(&living)))
            })
        };
        task.until(Reason::Deletion, self.options.decommission_timeout.unwrap_or(DELETION_TIMEOUT), look).await
    }
}
