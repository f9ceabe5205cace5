//! Runs the pool planner over some pools of one cluster until they have reached their goal.

mod courier;
mod gate;
mod health;
pub mod machines;
mod nodes;
mod pool;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use clm_core::drain::{Order, Report};
use clm_core::node::{Node, NodePatch};
use clm_core::pool::{Goal, GroupChange, Outcome, Plan};
use clm_core::waiting::{Reason, Wait};
use tokio::sync::watch;

pub use health::Memory as HealthMemory;
pub use nodes::give;
pub use pool::PoolOrder;

use crate::mirror::Mirror;
use crate::ports::{self, ClusterApi, Groups};
use crate::task::Trouble;
use crate::{Halt, Task, evictor};
use gate::Gate;
use pool::{Pool, Surroundings};

/// A change that is asked for again has not shown its effect yet.
const REPEAT_PAUSE: Duration = Duration::from_secs(2);

/// The cluster that is being worked on.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub task: &'a Task,
    pub cloud: &'a dyn Groups,
    pub api: &'a Arc<dyn ClusterApi>,
    pub health: &'a HealthMemory,
    /// The node that this process runs on, if it is in this cluster.
    pub own_node: Option<&'a str>,
}

struct Roll<'a> {
    scene: Scene<'a>,
    pools: Vec<Pool>,
    nodes: Mirror<Node>,
    gate: Gate,
    orders: watch::Sender<Vec<Order>>,
    reports: watch::Receiver<Vec<Report>>,
    /// What the last turn did to groups.
    last_changes: Vec<(String, Vec<GroupChange>)>,
}

/// The pools that `clm-agent` drains go after the others.
pub async fn run(scene: Scene<'_>, pools: Vec<PoolOrder>) -> Result<(), Halt> {
    let (granted, own): (Vec<_>, Vec<_>) = pools.into_iter().partition(|pool| pool.by_agent);
    run_with(scene, own, |orders, reports| evictor::run(scene.api, scene.task, orders, reports)).await?;
    let courier = courier::Courier::new(scene);
    run_with(Scene { cloud: &courier, ..scene }, granted, |orders, reports| courier.relay(orders, reports)).await
}

async fn run_with<F: Future<Output = ()>>(
    scene: Scene<'_>,
    pools: Vec<PoolOrder>,
    drainer: impl FnOnce(watch::Receiver<Vec<Order>>, watch::Sender<Vec<Report>>) -> F,
) -> Result<(), Halt> {
    if pools.is_empty() {
        return Ok(());
    }
    let (orders, ordered) = watch::channel(Vec::new());
    let (reporter, reports) = watch::channel(Vec::new());
    let api = scene.api.clone();
    let nodes = Mirror::new(move || api.watch_nodes(None));
    let roll = Roll {
        scene,
        pools: pools.into_iter().map(Pool::new).collect(),
        nodes,
        gate: Gate::default(),
        orders,
        reports,
        last_changes: Vec::new(),
    };
    tokio::join!(roll.steer(), drainer(ordered, reporter)).0
}

impl Roll<'_> {
    async fn steer(mut self) -> Result<(), Halt> {
        let task = self.scene.task;
        let mut trouble = Trouble::default();
        loop {
            task.check()?;
            match self.turn().await? {
                Ok(true) => return Ok(()),
                Ok(false) => trouble.end(),
                Err(error) => trouble.endure(task, error).await?,
            }
        }
    }

    /// Observes, plans, and then acts or waits. True once all pools are done.
    async fn turn(&mut self) -> Result<ports::Result<bool>, Halt> {
        let task = self.scene.task;
        if let Err(error) = self.observe().await? {
            return Ok(Err(error));
        }
        let plans = self.decide().await?;
        let orders = self.pools.iter().zip(&plans).flat_map(|(pool, plan)| {
            plan.draining.iter().map(|node| Order { node: node.clone(), settings: pool.order.drain.clone() })
        });
        nodes::give(&self.orders, orders.collect());
        task.progress.with(|progress| {
            self.pools.iter().zip(&plans).for_each(|(pool, plan)| progress.show_pool(&pool.order.name, &plan.nodes))
        });

        let changes: Vec<_> = plans.iter().flat_map(|plan| plan.changes.clone()).collect();
        let repeats =
            std::mem::replace(&mut self.last_changes, changes) == self.last_changes && !self.last_changes.is_empty();
        if !self.last_changes.is_empty() || plans.iter().any(|plan| !plan.patches.is_empty()) {
            let result = self.act(plans).await;
            if repeats && result.is_ok() {
                task.sleep(REPEAT_PAUSE).await?;
            }
            return Ok(result.map(|()| false));
        }
        let failures = self.pools.iter().zip(&plans).filter_map(|(pool, plan)| match &plan.outcome {
            Outcome::Failed(why) => Some((plan.counts.new, format!("node pool {}: {why}", pool.order.name))),
            _ => None,
        });
        let (proofs, failures): (Vec<u32>, Vec<String>) = failures.unzip();
        let waits = self.pools.iter().zip(&plans).filter_map(|(pool, plan)| match &plan.outcome {
            Outcome::Waiting(wait) => {
                Some(Wait { detail: format!("node pool {}: {}", pool.order.name, wait.detail), ..wait.clone() })
            }
            _ => None,
        });
        // A blocked pool lets the others finish. A configuration that does not boot stops them all.
        let wait = waits.min_by_key(|wait| (wait.until.is_none(), wait.reason != Reason::Drain));
        match wait {
            _ if !failures.is_empty() && (wait.is_none() || proofs.contains(&0)) => Err(failures.join("; ").into()),
            // An instance may have been launched since the groups were read.
            None => Ok(Ok(self.pools.iter_mut().map(Pool::confirm).filter(|confirmed| !confirmed).count() == 0)),
            Some(_) if task.wind_down.is_cancelled() && plans.iter().all(|plan| plan.counts.draining == 0) => {
                Err(Halt::Cancelled)
            }
            Some(wait) => {
                task.waiting(wait);
                self.idle(&plans).await.map(|()| Ok(false))
            }
        }
    }

    async fn observe(&mut self) -> Result<ports::Result<()>, Halt> {
        let Scene { task, cloud, .. } = self.scene;
        for pool in &mut self.pools {
            if let Err(error) = task.abortable(pool.refresh(cloud, task.clock.now())).await? {
                return Ok(Err(error));
            }
        }
        nodes::observe(task, &mut self.nodes).await
    }

    /// Plans each pool. A plan that would begin a drain or a surge counts only if the cluster is fit for that.
    async fn decide(&mut self) -> Result<Vec<Plan>, Halt> {
        let Scene { task, own_node, .. } = self.scene;
        let all = self.nodes.items().unwrap_or_default();
        // Of two Nodes with one provider id, the one that is Ready is the machine's.
        let mut sorted: Vec<&Node> = all.iter().filter(|node| !node.provider_id.is_empty()).collect();
        sorted.sort_by_key(|node| node.is_ready());
        let nodes: BTreeMap<&str, &Node> = sorted.into_iter().map(|node| (node.machine_id(), node)).collect();
        let drains = self.reports.borrow_and_update().clone();
        self.scene.health.note(&drains);

        let mut machines = self.pools.iter().flat_map(|pool| &pool.groups).flat_map(|group| &group.instances);
        let nodes_match =
            self.scene.health.nodes_match(machines.any(|machine| nodes.contains_key(machine.id.as_str())));
        let closing = nodes::closing(task);
        let mut around = Surroundings {
            nodes: &nodes,
            nodes_match,
            drains: &drains,
            own_node,
            hold: closing.as_ref(),
            now: task.clock.now(),
        };
        let mut trial = self.pools.clone();
        let plans = pool::plan_all(&mut trial, &around);
        let hold = self.gate.judge(self.scene, &self.pools, &plans, all).await?;
        if hold.is_none() {
            self.pools = trial;
            return Ok(plans);
        }
        around.hold = hold.as_ref();
        Ok(pool::plan_all(&mut self.pools, &around))
    }

    async fn act(&mut self, plans: Vec<Plan>) -> ports::Result<()> {
        let Scene { task, cloud, api, .. } = self.scene;
        let mut patches: Vec<NodePatch> = Vec::new();
        for (pool, plan) in self.pools.iter_mut().zip(plans) {
            pool.carry_out(cloud, task, &plan.changes).await?;
            patches.extend(plan.patches);
        }
        nodes::patch(task, api.as_ref(), &mut self.nodes, patches).await
    }

    async fn idle(&mut self, plans: &[Plan]) -> Result<(), Halt> {
        let task = self.scene.task;
        let polls = self.pools.iter().map(|pool| Some(pool.next_read));
        let wake_at =
            plans.iter().map(|plan| plan.wake_at).chain(polls).chain([self.gate.checkup.next_look()]).flatten().min();
        let ready =
            |nodes: &Mirror<Node>| nodes.items().unwrap_or_default().iter().filter(|node| node.is_ready()).count();
        let before = ready(&self.nodes);
        nodes::rest(task, &mut self.nodes, &mut self.reports, wake_at).await;
        if ready(&self.nodes) > before {
            let booting = self
                .pools
                .iter_mut()
                .zip(plans)
                .filter(|(pool, plan)| plan.outcome != Outcome::Done && pool.order.goal != Goal::Remove);
            booting.for_each(|(pool, _)| pool.look_soon(task.clock.now()));
        }
        task.check()
    }
}
