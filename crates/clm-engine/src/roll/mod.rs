//! The roll loop. It observes some pools and their Nodes, asks the planners, and carries out what they decide.

mod health;
pub mod nodes;
mod pods;
mod pool;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::drain::request::AgentDrains;
use clm_core::drain::{DrainOrder, DrainReport};
use clm_core::node::Node;
use clm_core::roll::on_demand::OnDemandPlanner;
use clm_core::roll::{
    self, ClusterSnapshot, Goal, HeldBack, Monitor, Next, NodeIndex, Outcome, PoolDecision, PoolNodes, PoolPlanner,
    PoolRoll,
};
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;
use tokio::sync::watch;

pub use pool::{Batch, Machines, OpenPool};

use crate::ports::{ClusterApi, Code, Error};
use crate::task::Retry;
use crate::update::UpdateContext;
use crate::watch_cache::WatchCache;
use crate::{Task, TaskError, evictor, lock};

/// Machines cannot be watched. They are read often just after a change, and then less and less.
const SHORTEST_POLL: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_secs(15);

/// Pods can change many times a second. Their events are gathered for this long before the next pass.
const GATHERING: Duration = Duration::from_millis(50);

struct Poll {
    due: Timestamp,
    pause: Duration,
    /// The pool was read again after it had been found done. A machine may have been launched in between.
    is_confirmed: bool,
}

impl Poll {
    const AT_ONCE: Self = Self { due: Timestamp::MIN, pause: SHORTEST_POLL, is_confirmed: false };
}

struct Roll<'a> {
    update: &'a UpdateContext<'a>,
    task: &'a Task,
    api: &'a Arc<dyn ClusterApi>,
    /// These three have an entry for each pool.
    pools: Vec<PoolRoll>,
    machines: Vec<Box<dyn Machines + 'a>>,
    polls: Vec<Poll>,
    nodes: WatchCache<Node>,
    pods: pods::PodWatches,
    monitor: Monitor,
    checks: health::Checks,
    orders: watch::Sender<Vec<DrainOrder>>,
    reports: watch::Receiver<Vec<DrainReport>>,
    /// As of the last decision.
    drains: Vec<DrainReport>,
    /// With this, the orders go to `clm-agent` and not to the evictor.
    agent: Option<AgentDrains>,
}

/// Takes the pools to their goals, one [`Batch`] after another.
pub async fn run<'a>(update: &'a UpdateContext<'a>, mut pools: Vec<OpenPool<'a>>) -> Result<(), TaskError> {
    pools.sort_by_key(|pool| pool.batch);
    while let Some(batch) = pools.first().map(|pool| pool.batch) {
        let size = if batch == Batch::Alone { 1 } else { pools.partition_point(|pool| pool.batch == batch) };
        let (states, machines) = pools.drain(..size).map(|pool| (pool.state, pool.machines)).unzip();
        update.task.checkpoint().await?;
        let api = update.ready_api().await?;
        lock(&update.request.health).recovery.start_again();
        let (orders, ordered) = watch::channel(Vec::new());
        let (reporter, reports) = watch::channel(Vec::new());
        let roll = Roll {
            update,
            task: update.task,
            api,
            pools: states,
            machines,
            polls: (0..size).map(|_| Poll::AT_ONCE).collect(),
            nodes: nodes::watch_all(api),
            pods: pods::PodWatches::default(),
            monitor: Monitor::default(),
            checks: health::Checks::default(),
            orders,
            reports,
            drains: Vec::new(),
            agent: (batch == Batch::ByAgent).then(AgentDrains::default),
        };
        let (result, ()) = tokio::join!(roll.steer(), evictor::run(api, update.task, ordered, reporter));
        result?;
    }
    Ok(())
}

/// A watch that nobody reads falls behind, and catches up only a little at each pass.
async fn keeping_current<T>(
    nodes: &mut WatchCache<Node>,
    pods: &mut pods::PodWatches,
    work: impl Future<Output = T>,
) -> T {
    tokio::pin!(work);
    loop {
        tokio::select! {
            biased;
            result = &mut work => return result,
            () = nodes.changed() => {}
            () = pods.changed() => {}
        }
    }
}

/// Stands for no pool in particular.
#[derive(Default)]
struct NoMachines {
    planner: OnDemandPlanner,
}

#[async_trait]
impl Machines for NoMachines {
    fn planner(&mut self) -> &mut dyn PoolPlanner {
        &mut self.planner
    }

    async fn observe(&mut self) -> Result<bool, TaskError> {
        Ok(false)
    }
}

/// An earlier attempt may have moved pods from a pool that is gone by now. The update is not over until they run.
pub async fn await_moved_workloads<'a>(update: &'a UpdateContext<'a>) -> Result<(), TaskError> {
    if lock(&update.request.health).recovery.is_empty() {
        return Ok(());
    }
    let settings = update.settings(None, Goal::Remove)?;
    let state = PoolRoll::new("", Goal::Remove, settings);
    run(update, vec![OpenPool { state, batch: Batch::Alone, machines: Box::new(NoMachines::default()) }]).await
}

impl Roll<'_> {
    /// A failed proof is what the roll fails with, however its turning back ends.
    async fn steer(mut self) -> Result<(), TaskError> {
        let error = match (self.repeat().await, self.monitor.failure) {
            (Ok(()), Some(why)) => Error::permanent(why),
            (Err(TaskError::Failed(error)), Some(why)) => error.during(format_args!("{why}; then")),
            (result, _) => return result,
        };
        Err(Error { code: Code::FailedProof, ..error }.into())
    }

    async fn repeat(&mut self) -> Result<(), TaskError> {
        let mut retry = Retry::default();
        loop {
            self.task.check()?;
            match self.pass().await {
                Ok(true) => return Ok(()),
                Ok(false) => retry.end(),
                Err(TaskError::Failed(error)) => {
                    keeping_current(&mut self.nodes, &mut self.pods, retry.pause_after(self.task, error)).await?
                }
                Err(TaskError::Cancelled) => return Err(TaskError::Cancelled),
            }
        }
    }

    /// Observes, plans, and then acts or waits. True once all pools are done.
    async fn pass(&mut self) -> Result<bool, TaskError> {
        self.observe().await?;
        let (mut decisions, unfinished) = self.decide().await?;
        self.give_orders(&mut decisions);
        self.task.progress.with(|progress| {
            for (pool, decision) in self.pools.iter().zip(&decisions) {
                progress.show_pool(&pool.name, &decision.nodes);
            }
        });
        match roll::next_step(&self.pools, &decisions, unfinished.clone(), self.is_winding_down()) {
            // Turning back only undoes, and so waits for nobody.
            Next::Act if self.monitor.failure.is_none() && !self.task.claim_place() => {
                keeping_current(&mut self.nodes, &mut self.pods, self.task.take_place()).await?;
                self.polls.fill_with(|| Poll::AT_ONCE);
            }
            Next::Act => self.act(decisions).await?,
            Next::Wait(wait) => {
                let look_again = self.mind_block(&wait, &decisions, unfinished.as_ref()).await?;
                self.wait(wait, &decisions, look_again).await;
            }
            Next::Done if self.polls.iter().all(|poll| poll.is_confirmed) => return Ok(true),
            Next::Done => self.polls.fill_with(|| Poll { is_confirmed: true, ..Poll::AT_ONCE }),
            Next::Pause => return Err(TaskError::Cancelled),
            Next::Fail(why) => {
                let mut parts = vec![why];
                for machines in &self.machines {
                    parts.extend(machines.evidence().await);
                }
                return Err(parts.join("; ").into());
            }
        }
        Ok(false)
    }

    /// A blocked roll lets the manifests go ahead, since they may hold the fix, and then other clusters. Gives the time
    /// at which to look again.
    async fn mind_block(
        &mut self,
        wait: &Wait,
        decisions: &[PoolDecision],
        unfinished: Option<&Wait>,
    ) -> Result<Option<Timestamp>, TaskError> {
        let task = self.task;
        let now = self.task.clock.now();
        let Some(due) = roll::blocked_at(decisions, &self.drains, unfinished) else { return Ok(None) };
        if self.monitor.failure.is_some() {
            return Ok(None);
        }
        let (was_blocked, place_since) = task.progress.with(|it| (it.blocked_since.is_some(), it.place_since));
        let due = roll::gives_way_at(due, was_blocked, place_since, now);
        if now < due {
            return Ok(Some(due));
        }
        if keeping_current(&mut self.nodes, &mut self.pods, self.update.apply_manifests_ahead()).await? {
            task.progress.with(|progress| progress.place_since = task.clock.now());
            return Ok(Some(now));
        }
        if task.progress.with(|progress| *progress.blocked_since.get_or_insert(now)) == now {
            tracing::info!("the roll is blocked, and lets other clusters go ahead: {}", task.mask(&wait.detail));
        }
        task.leave_place(&wait.detail);
        Ok(None)
    }

    async fn observe(&mut self) -> Result<(), TaskError> {
        for (machines, poll) in self.machines.iter_mut().zip(&mut self.polls) {
            if poll.due <= self.task.clock.now() {
                let has_changed = self.task.abortable(machines.observe()).await??;
                poll.pause = if has_changed { SHORTEST_POLL } else { (poll.pause * 3 / 2).min(LONGEST_POLL) };
                poll.due = self.task.clock.after(poll.pause);
            }
        }
        nodes::observe(self.task, &mut self.nodes).await
    }

    /// A roll that is turning back finishes that, whatever the time.
    fn is_winding_down(&self) -> bool {
        self.task.wind_down.is_cancelled() && self.monitor.failure.is_none()
    }

    /// Also gives what the monitor still waits for.
    async fn decide(&mut self) -> Result<(Vec<PoolDecision>, Option<Wait>), TaskError> {
        let task = self.task;
        let memory = &self.update.request.health;
        let own_node = self.update.options.own_node.as_deref();
        let nodes = NodeIndex::new(self.nodes.items().unwrap_or_default());
        let mut planners: Vec<_> = self.machines.iter_mut().map(|machines| machines.planner()).collect();
        let drains = match &mut self.agent {
            Some(agent) => agent.reports(nodes.all, task.clock.now()),
            None => self.reports.borrow_and_update().clone(),
        };
        if self.agent.is_some() {
            task.show_drains(&drains);
        }
        self.drains.clone_from(&drains);
        let had_failed = self.monitor.failure.is_some();
        let mut pool_nodes = Vec::new();
        for (pool, planner) in self.pools.iter().zip(&planners) {
            pool_nodes.push(PoolNodes::new(pool, &**planner, &nodes, own_node));
        }
        let findings = self.pods.show(task, self.api, |seen| {
            self.monitor.assess(&mut self.pools, &pool_nodes, &drains, &mut lock(memory).recovery, seen)
        });
        let findings = findings.await?;
        if !had_failed && let Some(why) = &self.monitor.failure {
            task.warn(format_args!("the roll is turning back: {why}"));
            let failure = task.mask(why);
            task.progress.with(|progress| progress.failure = Some(failure));
        }

        let nodes_match = lock(memory).nodes_match(planners.iter().any(|planner| planner.recognizes(&nodes)));
        let cluster = ClusterSnapshot {
            now: task.clock.now(),
            nodes: &nodes,
            nodes_match,
            drains: &drains,
            own_node,
            hold: None,
        };
        if self.monitor.failure.is_some() {
            self.checks.rest();
            return Ok((roll::plan_pools(&mut self.pools, &mut planners, &cluster), None));
        }
        // It plans first as if nothing might begin. Only if something wants to is the cluster checked, which takes requests.
        let hold = roll::provisional_hold(task.wind_down.is_cancelled());
        let mut decisions =
            roll::plan_pools(&mut self.pools, &mut planners, &ClusterSnapshot { hold: Some(&hold), ..cluster });
        if hold.reason == Reason::Window {
            self.checks.rest();
            return Ok((decisions, findings.unfinished));
        }
        self.checks.zones(task, &self.machines, &decisions).await?;
        let wave = roll::health::Wave::new(&self.pools, &decisions, &nodes);
        let illness = self.checks.health(task, self.api.as_ref(), memory, &wave).await?;
        if decisions.iter().any(|decision| decision.held_back != HeldBack::Nothing) {
            let hold = roll::final_hold(&decisions, findings.hold, illness);
            let mut planners: Vec<_> = self.machines.iter_mut().map(|machines| machines.planner()).collect();
            decisions =
                roll::plan_pools(&mut self.pools, &mut planners, &ClusterSnapshot { hold: hold.as_ref(), ..cluster });
        }
        Ok((decisions, findings.unfinished))
    }

    fn give_orders(&mut self, decisions: &mut [PoolDecision]) {
        let orders = self.monitor.orders(&self.pools, decisions, &lock(&self.update.request.health).recovery);
        if self.agent.is_none() {
            return nodes::give(&self.orders, orders.concat());
        }
        for (orders, decision) in orders.into_iter().zip(decisions) {
            AgentDrains::request(orders.into_iter(), &mut decision.patches);
        }
    }

    async fn act(&mut self, decisions: Vec<PoolDecision>) -> Result<(), TaskError> {
        let changing: Vec<usize> = (0..decisions.len()).filter(|at| decisions[*at].has_changes).collect();
        for &at in &changing {
            self.polls[at] = Poll::AT_ONCE;
            self.machines[at].before_patches(&NodeIndex::new(self.nodes.items().unwrap_or_default())).await?;
        }
        let patches = decisions.into_iter().flat_map(|decision| decision.patches).collect();
        nodes::patch(self.task, self.api.as_ref(), &mut self.nodes, patches).await?;
        for &at in &changing {
            self.machines[at].after_patches(&NodeIndex::new(self.nodes.items().unwrap_or_default())).await?;
        }
        Ok(())
    }

    /// Until there is something new to plan with.
    async fn wait(&mut self, mut wait: Wait, decisions: &[PoolDecision], look_again: Option<Timestamp>) {
        let task = self.task;
        if self.monitor.failure.is_some() {
            wait.detail.insert_str(0, "the roll is turning back: ");
        }
        task.waiting(wait);
        let mut alarms = vec![
            look_again,
            self.checks.next_look(),
            self.pods.wake_at,
            self.agent.as_ref().and_then(AgentDrains::wake_at),
        ];
        for (poll, decision) in self.polls.iter_mut().zip(decisions) {
            poll.is_confirmed = false;
            alarms.extend([decision.wake_at, Some(poll.due)]);
        }
        let ready =
            |nodes: &WatchCache<Node>| nodes.items().unwrap_or_default().iter().filter(|it| it.is_ready()).count();
        let ready_before = ready(&self.nodes);
        let is_winding_down = task.wind_down.is_cancelled();
        let has_place = task.place() == clm_core::fleet::Place::Held;
        tokio::select! {
            biased;
            () = task.place_is_held(), if !has_place => {}
            () = task.cancel.cancelled() => {}
            () = task.wind_down.cancelled(), if !is_winding_down => {}
            _ = self.reports.changed() => {}
            () = self.nodes.changed() => {}
            () = self.pods.changed() => keeping_current(&mut self.nodes, &mut self.pods, tokio::time::sleep(GATHERING)).await,
            () = task.clock.sleep_until(alarms.into_iter().flatten().min()) => {}
        }
        // The machine of a new Node is about to be in service.
        if ready(&self.nodes) > ready_before {
            for (poll, _) in self.polls.iter_mut().zip(decisions).filter(|(_, it)| it.outcome != Outcome::Done) {
                *poll = Poll::AT_ONCE;
            }
        }
    }
}
