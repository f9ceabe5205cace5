//! Runs the planner for a plugin's machines over one pool, until that has reached its aim.

use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::Cluster;
use clm_core::drain::{Order, Report};
use clm_core::machines::{self, Act, Aim, Inventory, Memory, Plan, Replacement, View};
use clm_core::manifest::Deletion;
use clm_core::node::Node;
use clm_core::pool::{NodeState, Outcome};
use clm_core::settings::{DrainSettings, RollSettings};
use clm_core::waiting::{Reason, Wait};
use clm_core::{marks, time};
use clm_render::BootSpec;
use jiff::Timestamp;
use tokio::sync::watch;

use super::health::{Checkup, Wave};
use super::{HealthMemory, REPEAT_PAUSE, nodes};
use crate::board::Happening;
use crate::mirror::Mirror;
use crate::ports::{self, ClusterApi, Object, Plugin};
use crate::task::{PATIENCE, Trouble};
use crate::{Halt, Task, evictor};

/// How often a pool that surges is listed while nothing happens. A machine may have been lost.
const POLL: Duration = Duration::from_secs(60);

const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";

pub struct Work<'a> {
    pub task: &'a Task,
    pub plugin: &'a dyn Plugin,
    pub api: &'a Arc<dyn ClusterApi>,
    pub cluster: &'a Cluster,
    pub health: &'a HealthMemory,
    pub own_node: Option<&'a str>,
    pub is_new: bool,
    pub pool: &'a str,
    pub aim: Aim<'a>,
    pub size: u32,
    pub boot: Option<&'a BootSpec>,
    pub settings: (RollSettings, DrainSettings),
}

struct Roll<'a> {
    work: &'a Work<'a>,
    inventory: Inventory,
    listed: Timestamp,
    /// The first list is handed over, and may be hours old.
    has_listed: bool,
    memory: Memory,
    nodes: Mirror<Node>,
    checkup: Checkup,
    orders: watch::Sender<Vec<Order>>,
    reports: watch::Receiver<Vec<Report>>,
    /// The last acts, and since when the planner has asked for just these.
    last_acts: (Vec<Act>, Timestamp),
}

pub async fn list(task: &Task, plugin: &dyn Plugin, cluster: &Cluster) -> Result<Inventory, Halt> {
    task.read("list the machines", || plugin.list(cluster)).await
}

/// No cloud controller removes the Node of a plugin's machine, and a dead one would fail every health check.
pub async fn forget(task: &Task, api: &dyn ClusterApi, node: &Node) -> Result<(), Halt> {
    let (name, uid, how) = (node.name.clone(), node.uid.clone(), Deletion::default());
    let object = Object { api_version: "v1".to_owned(), kind: "Node".to_owned(), namespace: None, name, uid };
    task.write(format!("delete node {}", node.name), || api.delete(&object, &how)).await
}

impl Work<'_> {
    /// Takes the machines as they were last listed, and gives them likewise.
    pub async fn run(&self, inventory: Inventory) -> Result<Inventory, Halt> {
        let ((orders, ordered), (reporter, reports)) = (watch::channel(Vec::new()), watch::channel(Vec::new()));
        let (api, listed) = (self.api.clone(), self.task.clock.now());
        let (nodes, (memory, checkup, last_acts)) = (Mirror::new(move || api.watch_nodes(None)), Default::default());
        let roll = Roll {
            work: self,
            inventory,
            listed,
            has_listed: false,
            memory,
            nodes,
            checkup,
            orders,
            reports,
            last_acts,
        };
        let result = tokio::join!(roll.steer(), evictor::run(self.api, self.task, ordered, reporter)).0;
        result.map_err(|halt| match halt {
            Halt::Failed(why) => Halt::Failed(format!("node pool {}: {why}", self.pool)),
            Halt::Cancelled => Halt::Cancelled,
        })
    }
}

impl Roll<'_> {
    async fn steer(mut self) -> Result<Inventory, Halt> {
        let (task, mut trouble) = (self.work.task, Trouble::default());
        loop {
            task.check()?;
            match self.turn().await? {
                Ok(true) => return Ok(self.inventory),
                Ok(false) => trouble.end(),
                Err(error) => trouble.endure(task, error).await?,
            }
        }
    }

    /// Observes, plans, and then acts or waits. True once the pool is done.
    async fn turn(&mut self) -> Result<ports::Result<bool>, Halt> {
        let Work { task, api, pool, settings: (_, drain), .. } = self.work;
        let poll = (self.inventory.replacement == Replacement::Surge).then(|| time::after(self.listed, POLL));
        if poll.is_some_and(|due| due <= task.clock.now()) {
            return self.relist().await.map(|()| Ok(false));
        }
        if let Err(error) = nodes::observe(task, &mut self.nodes).await? {
            return Ok(Err(error));
        }
        let plan = self.decide().await?;
        if self.wipes_on_old_news(&plan.acts) {
            return self.relist().await.map(|()| Ok(false));
        }
        nodes::give(
            &self.orders,
            plan.draining.iter().map(|node| Order { node: node.clone(), settings: drain.clone() }).collect(),
        );
        task.progress.with(|progress| progress.show_pool(pool, &plan.nodes));
        let acts = !plan.patches.is_empty() || !plan.acts.is_empty();
        if let Err(error) = nodes::patch(task, api.as_ref(), &mut self.nodes, plan.patches).await {
            return Ok(Err(error));
        }
        self.act(plan.acts).await?;
        let is_away = self.nodes.items().unwrap_or_default().iter().any(marks::is_draining);
        let wait = match plan.outcome {
            Outcome::Failed(why) => return Err(why.into()),
            _ if acts => return Ok(Ok(false)),
            Outcome::Done => return Ok(Ok(true)),
            Outcome::Waiting(_) if task.wind_down.is_cancelled() && !is_away => return Err(Halt::Cancelled),
            Outcome::Waiting(wait) => wait,
        };
        task.waiting(Wait { detail: format!("node pool {pool}: {}", wait.detail), ..wait });
        let wake_at = [plan.wake_at, poll, self.checkup.next_look()].into_iter().flatten().min();
        nodes::rest(task, &mut self.nodes, &mut self.reports, wake_at).await;
        Ok(Ok(false))
    }

    /// Of a machine that has no Node, only the list says what it is.
    fn wipes_on_old_news(&self, acts: &[Act]) -> bool {
        let nodes = self.nodes.items().unwrap_or_default();
        let mut unseen = self.inventory.machines.iter().filter(|it| acts.contains(&Act::Install(it.id.clone())));
        (!self.has_listed || time::after(self.listed, POLL) <= self.work.task.clock.now())
            && unseen.any(|machine| machine.node(nodes).is_none())
    }

    async fn relist(&mut self) -> Result<(), Halt> {
        let Work { task, plugin, cluster, .. } = *self.work;
        (self.inventory, self.listed, self.has_listed) = (list(task, plugin, cluster).await?, task.clock.now(), true);
        Ok(())
    }

    /// A plan that would begin a drain counts only if the cluster is fit for that.
    async fn decide(&mut self) -> Result<Plan, Halt> {
        let Work { task, api, cluster, health, own_node, pool, aim, size, settings: (ref settings, _), .. } =
            *self.work;
        let (nodes, drains) = (self.nodes.items().unwrap_or_default(), &self.reports.borrow_and_update().clone());
        health.note(drains);
        let inventory = &self.inventory;
        // In a new cluster no machine may have joined yet. One that has other workers may be the wrong one.
        let is_unpeopled = self.work.is_new && nodes.iter().all(|node| node.labels.contains_key(CONTROL_PLANE_LABEL));
        let nodes_match =
            health.nodes_match(inventory.machines.iter().any(|it| it.node(nodes).is_some())) || is_unpeopled;
        let (closing, now, mut trial) = (nodes::closing(task), task.clock.now(), self.memory.clone());
        let prefix = machines::prefix(cluster.id.as_str(), pool);
        let view = View {
            pool,
            prefix: &prefix,
            aim,
            size,
            settings,
            inventory,
            nodes,
            nodes_match,
            drains,
            own_node,
            hold: closing.as_ref(),
        };
        let plan = machines::plan(&view, &mut trial, now);
        let wave = Wave {
            task,
            api: api.as_ref(),
            memory: health,
            begins: plan.begun > 0,
            has_work: !plan.doomed.is_empty(),
            patience: settings.health_timeout,
            staying: nodes.iter().filter(|node| !plan.doomed.contains(&node.name)).collect(),
            new: vec![plan.nodes.iter().filter(|it| it.state == NodeState::New).map(|it| it.name.as_str()).collect()],
        };
        match self.checkup.judge(wave).await? {
            Some(hold) => Ok(machines::plan(&View { hold: Some(&hold), ..view }, &mut self.memory, now)),
            None => {
                self.memory = trial;
                Ok(plan)
            }
        }
    }

    async fn act(&mut self, acts: Vec<Act>) -> Result<(), Halt> {
        let Work { task, plugin, api, cluster, pool, boot, .. } = *self.work;
        if acts.is_empty() {
            return Ok(());
        }
        if acts != self.last_acts.0 {
            self.last_acts = (acts.clone(), task.clock.now());
        } else {
            let (deadline, detail) =
                (time::after(self.last_acts.1, PATIENCE), format!("the plugin's list does not show {acts:?}"));
            if task.clock.now() >= deadline {
                return Err(format!("gave up after {}: {detail}", time::show(PATIENCE)).into());
            }
            task.waiting(Wait::new(Reason::Retry, detail).until(deadline));
            task.sleep(REPEAT_PAUSE).await?;
            return self.relist().await;
        }
        for act in &acts {
            let (verb, done, id) = match act {
                Act::Install(id) => ("install", "is being installed", id),
                Act::Create(id) => ("create", "is being made", id),
                Act::Delete(id) => ("delete", "is deleted", id),
            };
            let machine = self.inventory.machines.iter().find(|machine| machine.id == *id);
            let node = machine.and_then(|machine| machine.node(self.nodes.items()?));
            // One that is taken to be empty for want of a Node may join while the call is tried again.
            let attempt = || async {
                match machine.filter(|_| node.is_none()) {
                    Some(unseen) if unseen.node(&api.nodes("").await?).is_some() => Ok(false),
                    _ => plugin.act(cluster, act, boot).await.map(|()| true),
                }
            };
            if !task.write(format!("{verb} machine {id}"), attempt).await? {
                continue;
            }
            self.memory.record(act, task.clock.now());
            task.did(format_args!("machine {id} of node pool {pool} {done}"));
            if let Some(node) = node.filter(|_| matches!(act, Act::Delete(_))) {
                task.observer.note(Happening::Terminated);
                forget(task, api.as_ref(), node).await?;
            }
        }
        // Asking every controller of a rack for its power takes long, and an installation changes nothing else.
        if acts.iter().all(|act| matches!(act, Act::Install(_))) { Ok(()) } else { self.relist().await }
    }
}
