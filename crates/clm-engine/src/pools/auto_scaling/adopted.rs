//! Pools of Auto Scaling groups that others have made for an existing EKS cluster. `clm` only replaces their instances.

use std::collections::BTreeSet;

use async_trait::async_trait;
use clm_core::cluster::{Platform, SELF_MANAGED};
use clm_core::eks::POOL_TAG;
use clm_core::roll::{Goal, PoolRoll};
use clm_core::state::Applied;
use clm_render::PoolSpec;

use super::Limits;
use super::groups::GroupMachines;
use crate::pools::{Backend, PoolKind, listed, needs_existing_eks};
use crate::roll::{Batch, OpenPool};
use crate::update::UpdateContext;
use crate::update::infrastructure::Infrastructure;
use crate::update::plan::{PlanAction, PlanBuilder, PoolPlan};
use crate::update::upgrade_check::VersionChange;
use crate::{TaskError, roll};

struct Adopted<'a> {
    account: Infrastructure<'a>,
}

pub const KIND: PoolKind = PoolKind { name: SELF_MANAGED, misfit: needs_existing_eks, backend };

fn backend<'a>(update: &'a UpdateContext<'a>) -> Option<Box<dyn Backend<'a> + 'a>> {
    if update.cluster().platform() != Some(Platform::ExistingEks) || !update.request.may_have_pools() {
        return None;
    }
    Some(Box::new(Adopted { account: update.account()? }))
}

impl<'a> Adopted<'a> {
    async fn group_names(&self, pool: &str) -> Result<Vec<String>, TaskError> {
        let cluster = self.account.update.cluster().name();
        let tags = format!("kubernetes.io/cluster/{cluster} and {POOL_TAG}={pool}");
        let lack = format!("node pool {pool}: no self-managed Auto Scaling group has the tags {tags}");
        Ok(self.account.adopted_groups().await?.remove(pool).ok_or(lack)?)
    }

    fn open_groups(&self, pool: &str, names: Vec<String>, goal: Goal) -> Result<OpenPool<'a>, TaskError> {
        let update = self.account.update;
        let settings = update.settings(listed(update.cluster(), SELF_MANAGED, pool), goal)?;
        let names = names.into_iter().map(|name| (name.clone(), name)).collect();
        Ok(OpenPool {
            machines: Box::new(GroupMachines::new(self.account, pool, goal, names, Limits::new(), false)),
            batch: Batch::Together,
            state: PoolRoll::new(pool, goal, settings),
        })
    }
}

#[async_trait]
impl<'a> Backend<'a> for Adopted<'a> {
    /// A pool that leaves the registry keeps its machines.
    async fn deployed(&self) -> Result<BTreeSet<String>, TaskError> {
        let cluster = self.account.update.cluster();
        let own = cluster.node_pools.iter().filter(|pool| cluster.backend_of(pool) == SELF_MANAGED);
        Ok(own.map(|pool| pool.name.clone()).collect())
    }

    async fn check(&self, specs: &[&PoolSpec]) -> Result<Option<VersionChange>, TaskError> {
        for spec in specs {
            self.group_names(&spec.pool.name).await?;
        }
        Ok(None)
    }

    async fn preview(&self, specs: &[&PoolSpec], plan: &mut PlanBuilder) -> Result<(), TaskError> {
        for spec in specs {
            let groups = self.account.read_groups(&self.group_names(&spec.pool.name).await?).await?;
            let instances = groups.iter().flat_map(|group| &group.instances);
            let old: Vec<String> = instances.clone().filter(|it| !it.current).map(|it| it.id.clone()).collect();
            let roll = PoolPlan::new(&spec.pool.name, PlanAction::Roll, old.len(), instances.count());
            plan.roll(roll.because(["their group would no longer launch them this way".to_owned()]), old);
        }
        Ok(())
    }

    async fn apply(&self, _specs: &[&PoolSpec]) -> Result<(), TaskError> {
        Ok(())
    }

    async fn open(&self, name: &str, spec: Option<&PoolSpec>, goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError> {
        match spec {
            Some(_) => self.open_groups(name, self.group_names(name).await?, goal).map(Some),
            None => {
                let names = self.account.adopted_groups().await?.remove(name);
                names.map(|names| self.open_groups(name, names, Goal::CleanUp)).transpose()
            }
        }
    }

    /// A pool may have left the registry in the middle of its roll.
    async fn finish(&self, _has_rolled: bool) -> Result<(), TaskError> {
        let listed = self.deployed().await?;
        for (pool, names) in self.account.adopted_groups().await?.into_iter().filter(|(pool, _)| !listed.contains(pool))
        {
            if self.account.read_groups(&names).await?.iter().any(|group| !group.ledger.is_empty()) {
                roll::run(self.account.update, vec![self.open_groups(&pool, names, Goal::CleanUp)?]).await?;
            }
        }
        Ok(())
    }

    fn watch(&self, spec: &PoolSpec, applied: &mut Applied) {
        applied.adopted_pools.push(spec.pool.name.clone());
    }

    /// Someone may have changed a launch template.
    async fn outdated(&self, applied: &Applied) -> Result<Vec<String>, TaskError> {
        if applied.adopted_pools.is_empty() {
            return Ok(Vec::new());
        }
        let mut names = self.account.adopted_groups().await?;
        names.retain(|pool, _| applied.adopted_pools.contains(pool));
        let groups = self.account.read_groups(&Vec::from_iter(names.into_values().flatten())).await?;
        let instances = groups.into_iter().flat_map(|group| group.instances);
        Ok(instances.filter(|instance| !instance.current).map(|instance| instance.id).collect())
    }
}
