//! Pools of hosts that `clm` did not create. Each is upgraded in place, by a Pod that runs on it.

use std::collections::BTreeSet;

use async_trait::async_trait;
use clm_core::cluster::{Cluster, HOSTS, NodePool, Platform};
use clm_core::kube_version::{self, KubeVersion};
use clm_core::manifest::Deletion;
use clm_core::node::{Node, NodePatch};
use clm_core::roll::hosts::{
    self, HostAction, HostPlanner, HostPool, HostReading, Part, PodState, SignsOfLife, Upgrade, UpgradePod,
};
use clm_core::roll::{Goal, NodeIndex, PoolPlanner, PoolRoll};
use clm_core::state::{Applied, WatchedPool};
use clm_core::workload::UPGRADE_NAMESPACE;
use clm_core::{list_briefly, marks};
use clm_render::{HostUpgrade, MachineSpec, PoolSpec};

use super::{Backend, PoolKind, listed};
use crate::ports::{self, ClusterApi, Code, Kind, Object, Pods};
use crate::roll::{Batch, Machines, OpenPool};
use crate::update::UpdateContext;
use crate::update::plan::{PlanAction, PlanBuilder, PoolPlan};
use crate::update::upgrade_check::VersionChange;
use crate::{Task, TaskError};

/// How much of a Pod's log goes into an error.
const LONGEST_LOG: usize = 1500;

struct HostBackend<'a> {
    update: &'a UpdateContext<'a>,
}

pub const KIND: PoolKind = PoolKind { name: HOSTS, misfit, backend };

fn misfit(cluster: &Cluster, _pool: &NodePool) -> Option<&'static str> {
    (cluster.platform() != Some(Platform::Kubernetes)).then_some("needs the provider kubernetes")
}

fn backend<'a>(update: &'a UpdateContext<'a>) -> Option<Box<dyn Backend<'a> + 'a>> {
    if update.cluster().platform() != Some(Platform::Kubernetes) || !update.request.may_have_pools() {
        return None;
    }
    Some(Box::new(HostBackend { update }))
}

fn upgrade_of(spec: &PoolSpec) -> Result<&HostUpgrade, String> {
    match &spec.machines {
        MachineSpec::Hosts(upgrade) => Ok(upgrade),
        _ => Err(format!("node pool {} has no upgrade.yaml", spec.pool.name)),
    }
}

fn kubelet_of(node: &Node) -> Option<KubeVersion> {
    node.kubelet_version.parse().ok()
}

impl<'a> HostBackend<'a> {
    /// The pool's own item, or else the cluster's.
    fn wanted_version(&self, spec: &PoolSpec) -> Result<Option<KubeVersion>, String> {
        Ok(KubeVersion::wanted_by(&spec.pool.config_items)?
            .or(KubeVersion::wanted_by(&self.update.cluster().config_items)?))
    }

    fn pool(&self, spec: &PoolSpec, part: Part) -> Result<HostPool, String> {
        let upgrade = upgrade_of(spec)?;
        Ok(HostPool {
            name: spec.pool.name.clone(),
            selector: Some(hosts::selector_of(&spec.pool)?),
            part,
            version: upgrade.version(),
            // A Pod that does not name the version is not meant to install it.
            kubelet: self.wanted_version(spec)?.filter(|wanted| upgrade.mentions(&wanted.to_string())),
        })
    }

    fn open_pool(&self, pool: HostPool, spec: Option<&PoolSpec>, goal: Goal) -> Result<OpenPool<'a>, TaskError> {
        let mut settings = self.update.settings(listed(self.update.cluster(), HOSTS, &pool.name), goal)?;
        if pool.part == Part::ControlPlane {
            settings.roll = settings.roll.for_control_plane();
        }
        // A host keeps its disks.
        settings.drain.allow_local_volume_loss = true;
        let state = PoolRoll::new(&pool.name, goal, settings);
        let upgrade = spec.map(upgrade_of).transpose()?.cloned();
        let machines = HostMachines { update: self.update, upgrade, planner: HostPlanner::new(pool) };
        Ok(OpenPool { state, batch: Batch::Alone, machines: Box::new(machines) })
    }

    fn refuse_overlaps(&self, specs: &[&PoolSpec], nodes: &[Node]) -> Result<(), String> {
        let selectors = specs.iter().map(|spec| Ok((&spec.pool.name, hosts::selector_of(&spec.pool)?)));
        let selectors: Vec<_> = selectors.collect::<Result<_, String>>()?;
        for node in nodes {
            let pools: Vec<_> = selectors.iter().filter(|(_, selector)| selector.matches(&node.labels)).collect();
            if pools.len() > 1 {
                let names = list_briefly(pools.iter().map(|(name, _)| name));
                return Err(format!(
                    "the selectors of the node pools {names} overlap: each matches node {}",
                    node.name
                ));
            }
        }
        Ok(())
    }

    /// A kubelet must never be ahead of the API server.
    async fn refuse_skew(&self, pool: &HostPool) -> Result<(), TaskError> {
        let Some(wanted) = pool.kubelet else { return Ok(()) };
        let server = self.update.server_version().await?;
        let has_old_hosts = self.update.nodes().await?.iter().any(|node| pool.has(node) && pool.is_old(node));
        if has_old_hosts && server.minor < wanted.minor {
            let name = &pool.name;
            return Err(format!(
                "node pool {name}: its kubelets would be at {wanted}, and the API server is at {server}; upgrade the \
                 control plane first"
            )
            .into());
        }
        Ok(())
    }
}

#[async_trait]
impl<'a> Backend<'a> for HostBackend<'a> {
    async fn deployed(&self) -> Result<BTreeSet<String>, TaskError> {
        let listed = self.update.cluster().node_pools.iter().map(|pool| pool.name.clone());
        let nodes = self.update.nodes().await?;
        let under_way = nodes.iter().filter_map(Upgrade::on).filter(|upgrade| !upgrade.has_failed);
        Ok(listed.chain(under_way.map(|upgrade| upgrade.pool)).collect())
    }

    async fn check(&self, specs: &[&PoolSpec]) -> Result<Option<VersionChange>, TaskError> {
        let task = self.update.task;
        let api = self.update.ready_api().await?;
        let nodes = self.update.nodes().await?;
        self.refuse_overlaps(specs, &nodes)?;
        let mut changes = Vec::new();
        for spec in specs {
            let pool = self.pool(spec, Part::All)?;
            let name = &pool.name;
            let hosts: Vec<&Node> = nodes.iter().filter(|node| pool.has(node)).collect();
            if hosts.is_empty() {
                let selector = spec.pool.item(hosts::SELECTOR_ITEM).unwrap_or_default();
                task.warn(format_args!("node pool {name}: its selector {selector:?} matches no node"));
            }
            let Some(old) = hosts.iter().find(|node| pool.is_old(node)) else { continue };
            let mut pod = upgrade_of(spec)?.pod_for(&old.name, "");
            pod["metadata"]["name"] = "clm-upgrade-trial".into();
            let outcome = task.ask(format!("try out the Pod of node pool {name}"), || api.try_pod(&pod)).await?;
            // A webhook may be down because a host is, which only this Pod can mend.
            if let Err(mut error) = outcome
                && hosts.iter().all(|node| Upgrade::on(node).is_none())
            {
                // With the right to create it, it is forbidden for what it holds, as by Pod Security.
                if error.code == Code::Forbidden
                    && task.read("ask for the rights", || api.allows("create", "pods")).await?
                {
                    error.code = Code::Invalid;
                }
                return Err(error.during(format_args!("node pool {name}: the Pod of upgrade.yaml is refused")).into());
            }
            let Some(wanted) = self.wanted_version(spec)? else { continue };
            let kubelets = hosts.iter().filter(|node| pool.is_old(node)).filter_map(|node| kubelet_of(node));
            let differing: Vec<KubeVersion> = kubelets.filter(|actual| !wanted.is_met_by(*actual)).collect();
            if !differing.is_empty() && pool.kubelet.is_none() {
                let item = kube_version::ITEM;
                task.warn(format_args!("node pool {name}: its Pod does not name {wanted}, which {item} asks for"));
            }
            changes.extend(
                differing
                    .iter()
                    .map(|actual| VersionChange { target: wanted, is_downgrade: actual.minor > wanted.minor }),
            );
        }
        Ok(changes.into_iter().max_by_key(|change| (change.is_downgrade, change.target.minor)))
    }

    async fn preview(&self, specs: &[&PoolSpec], plan: &mut PlanBuilder) -> Result<(), TaskError> {
        let nodes = self.update.nodes().await?;
        for spec in specs {
            let pool = self.pool(spec, Part::All)?;
            let hosts = nodes.iter().filter(|node| pool.has(node));
            let old = hosts.clone().filter(|node| pool.is_old(node) || marks::is_quarantined(node));
            let old: Vec<String> = old.map(NodeIndex::id_by_name).collect();
            plan.keeps_disks_of(&pool.name);
            let reason = format!("its upgrade.yaml is now at version {}, and runs on each host in place", pool.version);
            plan.roll(PoolPlan::new(&pool.name, PlanAction::Roll, old.len(), hosts.count()).because([reason]), old);
        }
        Ok(())
    }

    async fn apply(&self, _specs: &[&PoolSpec]) -> Result<(), TaskError> {
        Ok(())
    }

    async fn open_early(&self, spec: &PoolSpec, goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError> {
        let pool = self.pool(spec, Part::ControlPlane)?;
        let has_hosts = self.update.nodes().await?.iter().any(|node| pool.has(node));
        has_hosts.then(|| self.open_pool(pool, Some(spec), goal)).transpose()
    }

    async fn open(&self, name: &str, spec: Option<&PoolSpec>, goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError> {
        let Some(spec) = spec else {
            let selector = listed(self.update.cluster(), HOSTS, name).and_then(|pool| hosts::selector_of(pool).ok());
            let pool =
                HostPool { name: name.to_owned(), selector, part: Part::All, version: String::new(), kubelet: None };
            // The hosts of a pool that leaves the registry stay in service.
            return self.open_pool(pool, None, Goal::CleanUp).map(Some);
        };
        let pool = self.pool(spec, if spec.pool.is_master() { Part::All } else { Part::Workers })?;
        if pool.part == Part::Workers {
            self.refuse_skew(&pool).await?;
        }
        self.open_pool(pool, Some(spec), goal).map(Some)
    }

    /// A host may have left its pool in the middle of its drain.
    async fn finish(&self, _has_rolled: bool) -> Result<(), TaskError> {
        let task = self.update.task;
        let api = self.update.api().await?;
        for node in self.update.nodes().await?.iter().filter(|node| marks::is_draining(node)) {
            if Upgrade::on(node).is_some() || marks::is_quarantined(node) {
                task.warn(format_args!("host {} stays cordoned, since its upgrade has not succeeded", node.name));
            } else if let Some(patch) = marks::assign(node, marks::Role::Free, task.clock.now()) {
                let patch = NodePatch { resource_version: String::new(), ..patch };
                task.write(format!("release node {}", node.name), || api.patch_node(&patch)).await?;
            }
        }
        Ok(())
    }

    fn watch(&self, spec: &PoolSpec, applied: &mut Applied) {
        if let (Some(selector), Ok(upgrade)) = (spec.pool.item(hosts::SELECTOR_ITEM), upgrade_of(spec)) {
            applied.hosts.push(WatchedPool { selector: selector.to_owned(), version: upgrade.version() });
        }
    }

    /// A host may have joined a pool.
    async fn outdated(&self, applied: &Applied) -> Result<Vec<String>, TaskError> {
        if applied.hosts.is_empty() {
            return Ok(Vec::new());
        }
        let nodes = self.update.nodes().await?;
        let mut names = Vec::new();
        for WatchedPool { selector, version } in &applied.hosts {
            names.extend(hosts::outdated(&selector.parse()?, version, &nodes).map(|node| node.name.clone()));
        }
        Ok(names)
    }
}

/// One pool's hosts during its roll.
struct HostMachines<'a> {
    update: &'a UpdateContext<'a>,
    /// `None` in a clean-up.
    upgrade: Option<HostUpgrade>,
    planner: HostPlanner,
}

async fn signs_of_life(api: &dyn ClusterApi, node: &str) -> ports::Result<SignsOfLife> {
    let pods = api.pods(Pods::OnNode(node)).await?;
    let unready = pods.iter().filter(|pod| pod.mirror && pod.is_alive() && !pod.ready);
    Ok(SignsOfLife {
        heartbeat: api.heartbeat(node).await?,
        unready_static_pods: unready.map(|it| it.path()).collect(),
    })
}

async fn describe_log(task: &Task, api: &dyn ClusterApi, pod: &UpgradePod) -> String {
    let name = format!("pod {}/{}", UPGRADE_NAMESPACE, pod.name);
    match task.abortable(api.end_of_log(pod)).await {
        Ok(Ok(log)) if !log.trim().is_empty() => {
            // It is masked before it is cut, so that no part of a secret is left.
            let log = task.mask(log.trim_end());
            format!(
                "the log of {name} ends with:\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(LONGEST_LOG))..]
            )
        }
        Ok(Err(error)) => format!("the log of {name} cannot be read: {error}"),
        _ => format!("{name} has logged nothing"),
    }
}

impl HostMachines<'_> {
    async fn create_pod(&self, api: &dyn ClusterApi, node: &str, upgrade: &Upgrade) -> ports::Result<()> {
        let Some(template) = &self.upgrade else { return Ok(()) };
        // The watch may be behind, and the run over. An empty patch gives the Node as it is now.
        let fresh = api.patch_node(&NodePatch { name: node.to_owned(), ..NodePatch::default() }).await?;
        if fresh.as_ref().and_then(Upgrade::on).as_ref() != Some(upgrade) {
            return Err(ports::Error::new(Kind::Conflict, format!("node {node} has changed")));
        }
        let created = api.create_pod(&template.pod_for(node, &upgrade.run_id())).await;
        created.map_err(|error| error.during(format_args!("cannot start the upgrade of host {node}")))?;
        let again = if upgrade.run > 1 { ", again after a reboot" } else { "" };
        self.update.task.did(format_args!("host {node} of node pool {} is being upgraded{again}", upgrade.pool));
        Ok(())
    }
}

#[async_trait]
impl Machines for HostMachines<'_> {
    fn planner(&mut self) -> &mut dyn PoolPlanner {
        &mut self.planner
    }

    async fn observe(&mut self) -> Result<bool, TaskError> {
        let api = self.update.api().await?.as_ref();
        let mut reading = HostReading::default();
        for pod in api.upgrade_pods().await.map_err(|error| error.during("cannot list the upgrades' Pods"))? {
            if pod.has_ended() {
                let signs = signs_of_life(api, &pod.node).await;
                let signs = signs.map_err(|error| error.during(format_args!("cannot look at host {}", pod.node)))?;
                reading.signs.insert(pod.node.clone(), signs);
            }
            reading.pods.insert(pod.node.clone(), pod);
        }
        Ok(std::mem::replace(&mut self.planner.reading, reading) != self.planner.reading)
    }

    async fn after_patches(&mut self, _nodes: &NodeIndex) -> Result<(), TaskError> {
        let task = self.update.task;
        let api = self.update.api().await?.as_ref();
        for action in &self.planner.actions {
            task.check()?;
            match action {
                HostAction::CreatePod { node, upgrade } => self.create_pod(api, node, upgrade).await?,
                HostAction::DeletePod(pod) => {
                    let object = Object {
                        api_version: "v1".to_owned(),
                        kind: "Pod".to_owned(),
                        namespace: Some(UPGRADE_NAMESPACE.to_owned()),
                        name: pod.name.clone(),
                        uid: pod.uid.clone(),
                    };
                    let how = Deletion::default();
                    task.write(format!("delete pod {}", pod.name), || api.delete(&object, &how)).await?;
                    if pod.state == PodState::Succeeded {
                        task.did(format_args!("host {} is upgraded", pod.node));
                    }
                }
            }
        }
        Ok(())
    }

    async fn evidence(&self) -> Vec<String> {
        let (Ok(api), mut logs) = (self.update.api().await, Vec::new()) else { return Vec::new() };
        for pod in self.planner.failed_pods().filter(|pod| !matches!(pod.state, PodState::Pending(_))) {
            logs.push(describe_log(self.update.task, api.as_ref(), pod).await);
        }
        logs
    }
}
