//! Adds pools to a plan, and finds what their drains would lose, and what would block them.

use clm_core::drain::{Cause, Protections, forecast, must_leave};
use clm_core::roll::NodeIndex;
use clm_core::workload::Pod;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Blockage, DataLoss, Depth, Plan, PlanAction, PlanBuilder, PoolPlan};
use crate::TaskError;
use crate::ports::Pods;

const READS_AT_ONCE: usize = 8;

impl PoolPlan {
    pub(crate) fn new(name: &str, action: PlanAction, nodes: usize, size: usize) -> Self {
        Self { name: name.to_owned(), action, nodes, at_most: false, size, reasons: Vec::new() }
    }

    pub(crate) fn because(self, reasons: impl IntoIterator<Item = String>) -> Self {
        Self { reasons: reasons.into_iter().collect(), ..self }
    }
}

impl PlanBuilder<'_> {
    /// `ids` are those of the machines that may be drained for it.
    pub fn pool(&mut self, plan: PoolPlan, ids: Vec<String>) {
        self.to_remove.extend(ids.into_iter().map(|id| (id, plan.name.clone())));
        self.plan.pools.push(plan);
    }

    /// The same, for what only a roll would do.
    pub fn roll(&mut self, plan: PoolPlan, ids: Vec<String>) {
        if plan.nodes > 0 && !self.update.options.apply_only {
            self.pool(plan, ids);
        }
    }

    /// A drain of that pool loses no local volume.
    pub fn keeps_disks_of(&mut self, pool: &str) {
        self.pools_that_keep_disks.push(pool.to_owned());
    }

    pub(super) async fn blockers(&mut self) -> Result<(), TaskError> {
        if self.to_remove.is_empty() || self.depth == Depth::Reading || !self.has_api() {
            return Ok(());
        }
        let task = self.update.task;
        let api = self.update.api().await?;
        let all = self.update.nodes().await?;
        let index = NodeIndex::new(&all);
        let nodes: Vec<_> = self.to_remove.iter().filter_map(|(id, pool)| Some((index.of(id)?, pool))).collect();
        let budgets = task.read("list the disruption budgets", || api.budgets(None)).await?;
        let lists: Vec<_> =
            nodes.iter().map(|(node, _)| task.read("list pods", || api.pods(Pods::OnNode(&node.name)))).collect();
        let lists: Vec<Vec<Pod>> = stream::iter(lists).buffered(READS_AT_ONCE).try_collect().await?;
        for ((_, name), pods) in nodes.into_iter().zip(lists) {
            let settings = self.update.input.settings(self.update.cluster().pool(name))?.drain;
            for pod in pods.iter().filter(|pod| must_leave(pod)) {
                let outlook = forecast(pod, &budgets, &settings, Protections::default(), task.clock.now());
                let mut losses: Vec<String> = outlook.losses.iter().map(ToString::to_string).collect();
                // A Job holds a drain only for its grace.
                let mut cause = outlook.blocked_by.filter(|cause| !matches!(cause, Cause::Job { .. }));
                if !pod.claims.is_empty() && !self.pools_that_keep_disks.contains(name) {
                    let volumes =
                        task.read(format!("read the volumes of pod {}", pod.path()), || api.local_volumes(pod)).await?;
                    if settings.allow_local_volume_loss {
                        losses.extend(
                            volumes.iter().map(|volume| format!("the data of its local volume {volume} is lost")),
                        );
                    } else if !volumes.is_empty() {
                        cause = Some(Cause::LocalVolumes { volumes });
                    }
                }
                self.plan.add_outlook(pod.path(), cause, losses);
            }
        }
        Ok(())
    }
}

impl Plan {
    fn add_outlook(&mut self, pod: String, cause: Option<Cause>, losses: Vec<String>) {
        for what in losses {
            match self.losses.iter_mut().find(|loss| loss.what == what) {
                Some(loss) => loss.pods.push(pod.clone()),
                None => self.losses.push(DataLoss { what, pods: vec![pod.clone()] }),
            }
        }
        let Some(cause) = cause else { return };
        match self.blockers.iter_mut().find(|blockage| blockage.cause == cause) {
            Some(blockage) => blockage.pods.push(pod),
            None => self.blockers.push(Blockage { lasting: cause.is_lasting(), cause, pods: vec![pod] }),
        }
    }
}
