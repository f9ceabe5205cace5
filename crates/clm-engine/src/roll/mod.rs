//! The roll loop. It observes some pools and their Nodes, asks the planners, and carries out what they decide.

mod health;
pub mod nodes;

use std::sync::Arc;
use std::time::Duration;

use clm_core::drain::request::AgentDrains;
use clm_core::drain::{DrainOrder, Report};
use clm_core::node::Node;
use clm_core::roll::{self, ClusterState, Next, NodeIndex, Outcome, PoolDecision, PoolRoll};
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;
use tokio::sync::watch;

pub use health::HealthMemory;

use crate::pools::{Batch, Machines, OpenPool};
use crate::ports::ClusterApi;
use crate::task::Retry;
use crate::update::UpdateContext;
use crate::watch_cache::WatchCache;
use crate::{Task, TaskError, evictor, lock};

/// Machines cannot be watched. They are read often just after a change, and then less and less.
const SHORTEST_POLL: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_secs(15);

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
    checks: health::Checks,
    orders: watch::Sender<Vec<DrainOrder>>,
    reports: watch::Receiver<Vec<Report>>,
    /// With this, the orders go to `clm-agent` and not to the evictor.
    agent: Option<AgentDrains>,
}

/// Takes the pools to their goals, one [`Batch`] after another.
pub async fn run<'a>(update: &'a UpdateContext<'a>, mut pools: Vec<OpenPool<'a>>) -> Result<(), TaskError> {
    pools.sort_by_key(|pool| pool.batch);
    while let Some(batch) = pools.first().map(|pool| pool.batch) {
        let size = if batch == Batch::Alone { 1 } else { pools.partition_point(|pool| pool.batch == batch) };
        let (states, machines) = pools.drain(..size).map(|pool| (pool.state, pool.machines)).unzip();
        update.task.checkpoint()?;
        let api = update.ready_api().await?;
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
            checks: health::Checks::default(),
            orders,
            reports,
            agent: (batch == Batch::ByAgent).then(AgentDrains::default),
        };
        let (result, ()) = tokio::join!(roll.steer(), evictor::run(api, update.task, ordered, reporter));
        result?;
    }
    Ok(())
}

impl Roll<'_> {
    async fn steer(mut self) -> Result<(), TaskError> {
        let mut retry = Retry::default();
        loop {
            self.task.check()?;
            match self.pass().await {
                Ok(true) => return Ok(()),
                Ok(false) => retry.end(),
                Err(TaskError::Failed(error)) => retry.pause_after(self.task, error).await?,
                Err(TaskError::Cancelled) => return Err(TaskError::Cancelled),
            }
        }
    }

    /// Observes, plans, and then acts or waits. True once all pools are done.
    async fn pass(&mut self) -> Result<bool, TaskError> {
        self.observe().await?;
        let mut decisions = self.decide().await?;
        self.give_orders(&mut decisions);
        self.task.progress.with(|progress| {
            for (pool, decision) in self.pools.iter().zip(&decisions) {
                progress.show_pool(&pool.name, &decision.nodes);
            }
        });
        match roll::next_step(&self.pools, &decisions, self.task.wind_down.is_cancelled()) {
            Next::Act => self.act(decisions).await?,
            Next::Wait(wait) => self.wait(wait, &decisions).await,
            Next::Done if self.polls.iter().all(|poll| poll.is_confirmed) => return Ok(true),
            Next::Done => self.polls.fill_with(|| Poll { is_confirmed: true, ..Poll::AT_ONCE }),
            Next::Pause => return Err(TaskError::Cancelled),
            Next::Fail(why) => return Err(why.into()),
        }
        Ok(false)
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

    /// Plans first as if nothing might begin. Only if something wants to is the cluster checked, which takes requests.
    async fn decide(&mut self) -> Result<Vec<PoolDecision>, TaskError> {
        let nodes = NodeIndex::new(self.nodes.items().unwrap_or_default());
        let now = self.task.clock.now();
        let mut planners: Vec<_> = self.machines.iter_mut().map(|machines| machines.planner()).collect();
        let drains = match &mut self.agent {
            Some(agent) => agent.reports(nodes.all, now),
            None => self.reports.borrow_and_update().clone(),
        };
        if self.agent.is_some() {
            self.task.show_drains(&drains);
        }
        let memory = &self.update.request.health;
        let nodes_match = lock(memory).observe(planners.iter().any(|planner| planner.recognizes(&nodes)), &drains);
        let hold = if self.task.wind_down.is_cancelled() {
            Wait::new(Reason::Window, "the window has closed, and drains are finishing")
        } else {
            Wait::new(Reason::Health, "the cluster is being checked")
        };
        let own_node = self.update.options.own_node.as_deref();
        let cluster = ClusterState { now, nodes: &nodes, nodes_match, drains: &drains, own_node, hold: Some(&hold) };
        let decisions = roll::plan_pools(&mut self.pools, &mut planners, &cluster);
        if hold.reason == Reason::Window {
            return Ok(decisions);
        }

        let members: Vec<_> = planners.iter().map(|planner| planner.members(&nodes)).collect();
        self.checks.zones(self.task, &self.machines, &decisions).await?;
        let wave = roll::health::Wave::new(&self.pools, &members, &decisions, &nodes);
        let hold = self.checks.health(self.task, self.api.as_ref(), memory, &wave).await?;
        if decisions.iter().all(|decision| decision.held_back == roll::HeldBack::Nothing) {
            return Ok(decisions);
        }
        let mut planners: Vec<_> = self.machines.iter_mut().map(|machines| machines.planner()).collect();
        Ok(roll::plan_pools(&mut self.pools, &mut planners, &ClusterState { hold: hold.as_ref(), ..cluster }))
    }

    fn give_orders(&mut self, decisions: &mut [PoolDecision]) {
        let mut all = Vec::new();
        for (pool, decision) in self.pools.iter().zip(decisions) {
            let orders =
                decision.evicting.iter().map(|node| DrainOrder { node: node.clone(), settings: pool.drain.clone() });
            match &self.agent {
                Some(_) => AgentDrains::request(orders, &mut decision.patches),
                None => all.extend(orders),
            }
        }
        nodes::give(&self.orders, all);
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
    async fn wait(&mut self, wait: Wait, decisions: &[PoolDecision]) {
        let task = self.task;
        task.waiting(wait);
        let mut alarms = vec![self.checks.next_look(), self.agent.as_ref().and_then(AgentDrains::wake_at)];
        for (poll, decision) in self.polls.iter_mut().zip(decisions) {
            poll.is_confirmed = false;
            alarms.extend([decision.wake_at, Some(poll.due)]);
        }
        let ready =
            |nodes: &WatchCache<Node>| nodes.items().unwrap_or_default().iter().filter(|it| it.is_ready()).count();
        let ready_before = ready(&self.nodes);
        let is_winding_down = task.wind_down.is_cancelled();
        tokio::select! {
            biased;
            () = task.cancel.cancelled() => {}
            () = task.wind_down.cancelled(), if !is_winding_down => {}
            _ = self.reports.changed() => {}
            () = self.nodes.changed() => {}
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
