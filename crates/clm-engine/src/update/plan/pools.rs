//! Adds pools to a plan, and finds what would block their drains.

use clm_core::drain::{Cause, forecast};
use clm_core::roll::{Goal, NodeIndex};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Blockage, Depth, PlanBuilder, PoolPlan, Verb};
use crate::TaskError;
use crate::pools::Pools;
use crate::ports::Pods;
use crate::task::Retry;

const READS_AT_ONCE: usize = 8;

impl PoolPlan {
    pub(crate) fn new(name: &str, action: Verb, nodes: usize, size: usize) -> Self {
        Self { name: name.to_owned(), action, nodes, at_most: false, size, reasons: Vec::new() }
    }

    pub(crate) fn because(self, reasons: impl IntoIterator<Item = String>) -> Self {
        Self { reasons: reasons.into_iter().collect(), ..self }
    }
}

impl PlanBuilder<'_> {
    /// `ids` are those of the machines that may be drained for it.
    pub fn pool(&mut self, plan: PoolPlan, ids: Vec<String>) {
        self.plan.pools.push(plan);
        self.to_remove.extend(ids);
    }

    /// The same, for what only a roll would do.
    pub fn roll(&mut self, plan: PoolPlan, ids: Vec<String>) {
        if plan.nodes > 0 && !self.update.options.apply_only {
            self.pool(plan, ids);
        }
    }

    pub(super) async fn removals(&mut self, pools: &Pools<'_>) -> Result<(), TaskError> {
        for name in pools.unlisted().await? {
            let mut ids = Vec::new();
            if let Some(mut pool) = pools.backend.open(&name, None, Goal::Remove).await? {
                let mut retry = Retry::default();
                while let Err(TaskError::Failed(error)) = pool.machines.observe().await {
                    retry.pause_after(self.update.task, error).await?;
                }
                ids.extend(pool.machines.planner().members(&NodeIndex::new(&[])).into_iter().map(|member| member.id));
            }
            let plan = PoolPlan::new(&name, Verb::Delete, ids.len(), ids.len());
            self.pool(plan.because(["the registry no longer lists it".to_owned()]), ids);
        }
        Ok(())
    }

    pub(super) async fn blockers(&mut self) -> Result<(), TaskError> {
        if self.to_remove.is_empty() || self.depth == Depth::Reading || !self.has_api() {
            return Ok(());
        }
        let task = self.update.task;
        let api = self.update.api().await?;
        let mut nodes = self.update.nodes().await?;
        nodes.retain(|node| self.to_remove.iter().any(|id| id == node.machine_id()));
        let budgets = task.read("list the disruption budgets", || api.budgets(None)).await?;
        let lists: Vec<_> =
            nodes.iter().map(|node| task.read("list pods", || api.pods(Pods::OnNode(&node.name)))).collect();
        let pods: Vec<_> = stream::iter(lists).buffered(READS_AT_ONCE).try_concat().await?;
        let (_, settings) = self.update.input.settings(None)?;
        for pod in &pods {
            // A Job holds a drain only for its grace.
            let cause = forecast(pod, &budgets, &settings, task.clock.now()).blocked_by;
            let Some(cause) = cause.filter(|cause| !matches!(cause, Cause::Job { .. })) else { continue };
            match self.plan.blockers.iter_mut().find(|blockage| blockage.cause == cause) {
                Some(blockage) => blockage.pods.push(pod.path()),
                None => {
                    self.plan.blockers.push(Blockage { lasting: cause.is_lasting(), cause, pods: vec![pod.path()] })
                }
            }
        }
        Ok(())
    }
}
