//! Makes a plan, to which each backend adds its pools.

use clm_core::roll::{Goal, NodeIndex};
use clm_render::Rendering;

use crate::TaskError;
use crate::pools::BackendPools;
use crate::task::Retry;
use crate::update::UpdateContext;
use crate::update::contents::Contents;
use crate::update::plan::{Depth, Plan, PlanAction, PlanBuilder, PoolPlan};

pub async fn make(
    update: &UpdateContext<'_>,
    rendering: &Rendering,
    contents: &Contents,
    depth: Depth,
) -> Result<Plan, TaskError> {
    let backends = BackendPools::all(update);
    let mut pool_objects = Vec::new();
    for pools in &backends {
        let components = pools.specs(&rendering.pools).into_iter().filter_map(|spec| pools.backend.objects(spec));
        pool_objects.extend(components.flat_map(|component| component.objects));
    }
    let mut builder = PlanBuilder::begin(update, rendering, contents, pool_objects, depth).await?;
    let check = async {
        builder.upgrades(&update.eks_changes().await?);
        super::check_pools(update, rendering, contents).await
    };
    match check.await {
        Err(TaskError::Failed(error)) => builder.refuse(update.task.mask(&error.message)),
        outcome => outcome?,
    }
    for pools in &backends {
        pools.backend.preview(&pools.specs(&rendering.pools), &mut builder).await?;
        if builder.has_api() {
            add_removals(update, pools, &mut builder).await?;
        }
    }
    builder.finish().await
}

async fn add_removals(
    update: &UpdateContext<'_>,
    pools: &BackendPools<'_>,
    builder: &mut PlanBuilder<'_>,
) -> Result<(), TaskError> {
    let cluster = update.cluster();
    for name in pools.unlisted().await? {
        let mut ids = Vec::new();
        if let Some(mut pool) = pools.backend.open(&name, None, Goal::Remove).await? {
            let mut retry = Retry::default();
            while let Err(TaskError::Failed(error)) = pool.machines.observe().await {
                retry.pause_after(update.task, error).await?;
            }
            ids.extend(pool.machines.planner().members(&NodeIndex::new(&[])).into_iter().map(|member| member.id));
        }
        let plan = PoolPlan::new(&name, PlanAction::Delete, ids.len(), ids.len());
        let reason = match cluster.pool(&name) {
            Some(pool) => format!("its backend changes from {} to {}", pools.name, cluster.backend_of(pool)),
            None => "the registry no longer lists it".to_owned(),
        };
        builder.pool(plan.because([reason]), ids);
    }
    Ok(())
}
