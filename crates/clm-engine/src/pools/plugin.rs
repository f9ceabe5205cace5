//! Pools whose machines a plugin program runs.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use clm_core::cluster::{Cluster, NodePool, PLUGIN, Platform};
use clm_core::manifest::Deletion;
use clm_core::node::{Node, NodePatch, Readiness};
use clm_core::roll::machines::{self, MachineList, MachinePlanner, PluginCall, Replacement, WantedPool};
use clm_core::roll::{Goal, NodeIndex, PoolPlanner, PoolRoll};
use clm_core::waiting::Reason;
use clm_core::{list_briefly, marks, time};
use clm_render::{BootSpec, MachineSpec, PoolSpec};
use jiff::Timestamp;

use super::{Backend, PoolKind, listed};
use crate::ports::{self, Object};
use crate::roll::{Batch, Machines, OpenPool};
use crate::status::MetricEvent;
use crate::update::UpdateContext;
use crate::update::plan::{PlanAction, PlanBuilder, PoolPlan};
use crate::{TaskError, lock};

const DELETION_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// A Node passes for Ready for up to a minute after its machine has ended.
const FALLING_SILENT: Duration = Duration::from_secs(90);
/// How long a list is good for, where machines can come and go.
const FRESH: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Plugin<'a> {
    update: &'a UpdateContext<'a>,
    /// The last list, and when it was made. Asking every controller of a rack for its power takes long.
    last: Arc<Mutex<Option<(MachineList, Timestamp)>>>,
}

pub const KIND: PoolKind = PoolKind { name: PLUGIN, misfit, backend };

/// A plugin takes a Node that it does not list for one whose machine is gone.
fn has_foreign_nodes(cluster: &Cluster) -> bool {
    matches!(cluster.platform(), Some(Platform::Kubernetes | Platform::ExistingEks))
}

fn misfit(cluster: &Cluster, _pool: &NodePool) -> Option<&'static str> {
    if has_foreign_nodes(cluster) {
        return Some("needs the provider external, aws or eks");
    }
    cluster.item("plugin").is_none_or(str::is_empty).then_some("needs the config item plugin, which names the plugin")
}

fn backend<'a>(update: &'a UpdateContext<'a>) -> Option<Box<dyn Backend<'a> + 'a>> {
    if has_foreign_nodes(update.cluster()) {
        return None;
    }
    let plugin = Plugin { update, last: Arc::default() };
    // A cluster whose last such pool has left the registry still names its plugin.
    if update.cluster().needs_plugin() || plugin.program().is_ok() { Some(Box::new(plugin)) } else { None }
}

fn boot_of(spec: &PoolSpec) -> Option<&BootSpec> {
    if let MachineSpec::Boot(boot) = &spec.machines { Some(boot) } else { None }
}

#[async_trait]
impl<'a> Backend<'a> for Plugin<'a> {
    async fn deployed(&self) -> Result<BTreeSet<String>, TaskError> {
        let inventory = self.last_list().await?;
        Ok(inventory.machines.iter().filter(|it| inventory.is_alive(it)).map(|it| it.pool.clone()).collect())
    }

    async fn preview(&self, specs: &[&PoolSpec], plan: &mut PlanBuilder) -> Result<(), TaskError> {
        let inventory = self.last_list().await?;
        let nodes = if plan.has_api() { self.update.nodes().await? } else { Vec::new() };
        let nodes = NodeIndex::new(&nodes);
        let surges = inventory.replacement == Replacement::Surge;
        for spec in specs {
            let name = &spec.pool.name;
            if let Err(why) = inventory.check_size(&spec.pool) {
                plan.refuse(why);
            }
            let planner = MachinePlanner::new(self.wanted(name, Some(spec)), inventory.clone());
            planner.objections(&nodes, Goal::Replace).into_iter().for_each(|why| plan.refuse(why));
            let mut members = planner.members(&nodes);
            let wanted = if surges { spec.pool.min_size as usize } else { members.len() };
            members.retain(|member| surges || nodes.of(&member.id).is_some());
            let size = members.len();
            let all = members.iter().map(|member| member.id.clone()).collect();
            let old: Vec<String> = members.into_iter().filter(|member| member.is_old).map(|member| member.id).collect();
            plan.roll(PoolPlan::new(name, PlanAction::Create, wanted.saturating_sub(size), size), Vec::new());
            let shrink = PoolPlan::new(name, PlanAction::Shrink, size.saturating_sub(wanted), size);
            plan.roll(shrink.because(["min_size is lowered".to_owned()]), all);
            let reason = format!("its boot files are now at version {}", planner.wanted.version);
            plan.roll(PoolPlan::new(name, PlanAction::Roll, old.len().min(wanted), size).because([reason]), old);
        }
        Ok(())
    }

    /// The boot files go to the plugin with each call, so there is only something to check.
    async fn apply(&self, specs: &[&PoolSpec]) -> Result<(), TaskError> {
        let inventory = self.last_list().await?;
        Ok(specs.iter().try_for_each(|spec| inventory.check_size(&spec.pool))?)
    }

    async fn open(&self, name: &str, spec: Option<&PoolSpec>, goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError> {
        let settings = self.update.settings(self.listed(name), goal)?;
        let machines = PluginMachines {
            plugin: self.clone(),
            boot: spec.and_then(boot_of).cloned(),
            planner: MachinePlanner::new(self.wanted(name, spec), self.last_list().await?),
            last_calls: Vec::new(),
        };
        let state = PoolRoll::new(name, goal, settings);
        Ok(Some(OpenPool { state, batch: Batch::Alone, machines: Box::new(machines) }))
    }

    async fn finish(&self, has_rolled: bool) -> Result<(), TaskError> {
        let UpdateContext { task, .. } = self.update;
        let inventory = self.last_list().await?;
        if has_rolled && inventory.replacement == Replacement::Surge {
            self.remove_orphans(&inventory).await?;
        }
        let api = self.update.api().await?;
        for node in self.strays(&inventory).await?.iter().filter(|node| marks::is_draining(node)) {
            // One that was drained and has gone silent was deleted.
            if !node.is_ready() {
                self.delete_node(node).await?;
            } else if let Some(patch) = marks::assign(node, marks::Role::Free, task.clock.now()) {
                let patch = NodePatch { resource_version: String::new(), ..patch };
                task.write(format!("release node {}", node.name), || api.patch_node(&patch)).await?;
            }
        }
        Ok(())
    }

    async fn inventory(&self) -> Result<Vec<String>, TaskError> {
        Ok(self.list().await?.living(true).iter().map(|id| format!("machine {id}")).collect())
    }

    async fn decommission(&self) -> Result<(), TaskError> {
        let UpdateContext { task, options, .. } = self.update;
        let program = self.program()?;
        let look = || async {
            let inventory = self.list().await?;
            let ours = inventory.living(true);
            let others = inventory.living(false);
            if ours.is_empty() && !others.is_empty() {
                let advice = "power them off, or take them off its list";
                let left = list_briefly(&others);
                return Err(format!(
                    "these machines are left, since the plugin never installed them: {left}; {advice}"
                )
                .into());
            }
            for id in &ours {
                let call = PluginCall::Delete(id.clone());
                task.write(format!("delete machine {id}"), || program.act(self.update.cluster(), &call, None)).await?;
            }
            Ok(if ours.is_empty() { Ok(()) } else { Err(format!("these machines are left: {}", list_briefly(&ours))) })
        };
        task.until(Reason::Deletion, options.decommission_timeout.unwrap_or(DELETION_TIMEOUT), look).await
    }
}

impl Plugin<'_> {
    fn program(&self) -> Result<Arc<dyn ports::Plugin>, TaskError> {
        let name = self.update.cluster().item("plugin").filter(|name| !name.is_empty());
        let name = name.ok_or("provider external, or a plugin's pool, needs the config item plugin".to_owned())?;
        Ok(self.update.provider.plugin(name)?)
    }

    async fn list(&self) -> Result<MachineList, TaskError> {
        let UpdateContext { task, .. } = self.update;
        let program = self.program()?;
        let inventory = task.read("list the machines", || program.list(self.update.cluster())).await?;
        *lock(&self.last) = Some((inventory.clone(), task.clock.now()));
        Ok(inventory)
    }

    async fn last_list(&self) -> Result<MachineList, TaskError> {
        let last = lock(&self.last).clone();
        match last {
            Some((inventory, _)) => Ok(inventory),
            None => self.list().await,
        }
    }

    fn is_stale(&self) -> bool {
        lock(&self.last).as_ref().is_none_or(|(_, at)| time::between(*at, self.update.task.clock.now()) >= FRESH)
    }

    fn listed(&self, name: &str) -> Option<&NodePool> {
        listed(self.update.cluster(), PLUGIN, name)
    }

    fn wanted(&self, name: &str, spec: Option<&PoolSpec>) -> WantedPool {
        WantedPool {
            name: name.to_owned(),
            prefix: machines::prefix(self.update.cluster().id.as_str(), name),
            version: spec.and_then(boot_of).map(BootSpec::version).unwrap_or_default(),
            size: self.listed(name).and_then(|pool| pool.min_size.try_into().ok()).unwrap_or(u32::MAX),
            is_cluster_new: self.update.is_new(),
            consent: self.update.cluster().item(machines::CONSENT_ITEM).unwrap_or_default().to_owned(),
        }
    }

    /// No cloud controller removes the Node of a plugin's machine, and a dead one would fail every health check.
    async fn delete_node(&self, Node { name, uid, .. }: &Node) -> Result<(), TaskError> {
        let api = self.update.api().await?;
        let name = name.clone();
        let uid = uid.clone();
        let object = Object { api_version: "v1".to_owned(), kind: "Node".to_owned(), namespace: None, name, uid };
        let how = Deletion::default();
        self.update.task.write(format!("delete node {}", object.name), || api.delete(&object, &how)).await
    }

    async fn strays(&self, inventory: &MachineList) -> Result<Vec<Node>, TaskError> {
        Ok(inventory.strays(self.update.cluster(), &self.update.nodes().await?))
    }

    async fn orphans(&self, inventory: &MachineList) -> Result<Vec<Node>, TaskError> {
        let mut strays = self.strays(inventory).await?;
        strays.retain(|node| machines::was_made_for(self.update.cluster().id.as_str(), node));
        Ok(strays)
    }

    /// A machine may have joined just as it was given up, and then its Node has no marks. That it is gone is believed
    /// only after a finished roll, of a Node that is silent, and from a fresh list in which every pool is whole.
    async fn remove_orphans(&self, inventory: &MachineList) -> Result<(), TaskError> {
        let task = self.update.task;
        let deadline = task.clock.after(FALLING_SILENT);
        let look = || async {
            let found = self.orphans(inventory).await?;
            Ok(match found.iter().find(|node| node.is_ready() && task.clock.now() < deadline) {
                Some(node) => Err(format!("node {} still reports, although its machine is not listed", node.name)),
                None => Ok(found),
            })
        };
        if task.until(Reason::Deletion, FALLING_SILENT * 2, look).await?.is_empty() {
            return Ok(());
        }
        let fresh = self.list().await?;
        if fresh.is_whole(self.update.cluster()) {
            for node in self.orphans(&fresh).await?.iter().filter(|node| node.readiness == Readiness::Unreachable) {
                self.delete_node(node).await?;
            }
        }
        Ok(())
    }
}

/// One pool's machines during its roll.
struct PluginMachines<'a> {
    plugin: Plugin<'a>,
    boot: Option<BootSpec>,
    planner: MachinePlanner,
    last_calls: Vec<PluginCall>,
}

#[async_trait]
impl Machines for PluginMachines<'_> {
    fn planner(&mut self) -> &mut dyn PoolPlanner {
        &mut self.planner
    }

    /// A machine of a pool that surges may have been lost meanwhile.
    async fn observe(&mut self) -> Result<bool, TaskError> {
        if self.planner.inventory.replacement == Replacement::Surge && self.plugin.is_stale() {
            self.plugin.list().await?;
        }
        let inventory = self.plugin.last_list().await?;
        Ok(std::mem::replace(&mut self.planner.inventory, inventory) != self.planner.inventory)
    }

    async fn after_patches(&mut self, nodes: &NodeIndex) -> Result<(), TaskError> {
        let mut calls = self.planner.calls.clone();
        // Of a machine that has no Node, only the list says what it is. It is not wiped on old news.
        let is_blind = |call: &PluginCall| matches!(call, PluginCall::Install(id) if nodes.of(id).is_none());
        if calls.iter().any(is_blind) && self.plugin.is_stale() {
            calls.retain(|call| !is_blind(call));
            self.plugin.list().await?;
        } else if calls == self.last_calls {
            self.plugin.list().await?;
            return Err(ports::Error::transient(format!("the plugin's list does not show {calls:?}")).into());
        }
        for call in &calls {
            self.call(call, nodes).await?;
        }
        // An installation changes nothing in the list that a roll goes by.
        if calls.iter().any(|call| !matches!(call, PluginCall::Install(_))) {
            self.plugin.list().await?;
        }
        self.last_calls = calls;
        Ok(())
    }
}

impl PluginMachines<'_> {
    async fn call(&mut self, call: &PluginCall, nodes: &NodeIndex<'_>) -> Result<(), TaskError> {
        let update = self.plugin.update;
        let (verb, done, id) = match call {
            PluginCall::Install(id) => ("install", "is being installed", id),
            PluginCall::Create(id) => ("create", "is being made", id),
            PluginCall::Delete(id) => ("delete", "is deleted", id),
        };
        let program = self.plugin.program()?;
        let api = update.api().await?;
        // One that is taken to be empty for want of a Node may join while the call is tried again.
        let must_have_no_node = nodes.of(id).is_none() && !matches!(call, PluginCall::Create(_));
        let attempt = || async {
            if must_have_no_node && NodeIndex::new(&api.nodes("").await?).of(id).is_some() {
                return Ok(false);
            }
            program.act(update.cluster(), call, self.boot.as_ref()).await.map(|()| true)
        };
        if !update.task.write(format!("{verb} machine {id}"), attempt).await? {
            return Ok(());
        }
        self.planner.record(call, update.task.clock.now());
        update.task.did(format_args!("machine {id} of node pool {} {done}", self.planner.wanted.name));
        if let (PluginCall::Delete(_), Some(node)) = (call, nodes.of(id)) {
            update.task.observer.note(MetricEvent::Terminated);
            self.plugin.delete_node(node).await?;
        }
        Ok(())
    }
}
