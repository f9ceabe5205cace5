//! Pools that are the Auto Scaling groups of a CloudFormation stack.

pub mod adopted;
mod groups;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use async_trait::async_trait;
use clm_core::cluster::{AUTO_SCALING, Cluster, NodePool};
use clm_core::roll::groups::{Group, GroupChange, Instance};
use clm_core::roll::{Goal, PoolRoll};
use clm_core::stack::{Contrast, Outline, Purpose, Stack, StackSpec};
use clm_render::{MachineSpec, PoolSpec};
use futures::future::join_all;

use super::{Backend, PoolKind};
use crate::roll::{Batch, OpenPool};
use crate::task::gather;
use crate::update::UpdateContext;
use crate::update::context::Replacer;
use crate::update::infrastructure::{Infrastructure, POOL_TAG, Prepared};
use crate::update::plan::{PlanAction, PlanBuilder, PoolPlan, StackPreview};
use crate::{TaskError, lock, roll};
use groups::GroupMachines;

struct AutoScaling<'a> {
    update: &'a UpdateContext<'a>,
    infrastructure: Infrastructure<'a>,
    /// The stacks that have been applied or listed, by pool.
    stacks: Mutex<BTreeMap<String, Stack>>,
    /// Stacks are applied side by side, but only one roll at a time can keep to the cluster's limits.
    rolling: tokio::sync::Mutex<()>,
}

pub const KIND: PoolKind = PoolKind { name: AUTO_SCALING, misfit, backend };

fn misfit(cluster: &Cluster, pool: &NodePool) -> Option<&'static str> {
    if !cluster.has_stacks() {
        return Some("needs the provider aws or eks");
    }
    pool.is_karpenter().then_some("does not fit the profile worker-karpenter, which is for Karpenter's pools")
}

fn backend<'a>(update: &'a UpdateContext<'a>) -> Option<Box<dyn Backend<'a> + 'a>> {
    let infrastructure = update.infrastructure()?;
    Some(Box::new(AutoScaling { update, infrastructure, stacks: Mutex::default(), rolling: Default::default() }))
}

/// `MaxSize`, by logical id.
type Limits = BTreeMap<String, u32>;

fn limits(outline: &Outline) -> Limits {
    outline.groups.iter().filter_map(|(id, group)| Some((id.clone(), group.max_size?))).collect()
}

fn is_master(stack: &Stack) -> bool {
    stack.tags.get("kubernetes.io/node-pool/profile").is_some_and(|profile| profile.contains("master"))
}

fn stack_of(spec: &PoolSpec) -> Result<&StackSpec, String> {
    match &spec.machines {
        MachineSpec::Stack { stack, .. } => Ok(stack),
        _ => Err(format!("node pool {} has no stack", spec.pool.name)),
    }
}

#[async_trait]
impl<'a> Backend<'a> for AutoScaling<'a> {
    async fn deployed(&self) -> Result<BTreeSet<String>, TaskError> {
        let mut wanted = self.infrastructure.owner_tag();
        wanted.insert("kubernetes.io/role/node-pool".to_owned(), "true".to_owned());
        let mut found = self.infrastructure.all_stacks().await?;
        found.retain(|stack| wanted.iter().all(|(key, value)| stack.tags.get(key) == Some(value)));
        let named = found.into_iter().filter_map(|stack| Some((stack.tags.get(POOL_TAG)?.clone(), stack)));
        let named: BTreeMap<String, Stack> = named.collect();
        let names = named.keys().cloned().collect();
        lock(&self.stacks).extend(named);
        Ok(names)
    }

    async fn preview(&self, specs: &[&PoolSpec], plan: &mut PlanBuilder) -> Result<(), TaskError> {
        for spec in specs {
            let NodePool { name, min_size, .. } = &spec.pool;
            match plan.stack(self.infrastructure, stack_of(spec)?, Purpose::General, Some(spec)).await? {
                Some(preview) => {
                    preview_roll(name, &self.infrastructure.groups_of(&preview.stack).await?, preview, plan)
                }
                None => plan.pool(PoolPlan::new(name, PlanAction::Create, *min_size as usize, 0), Vec::new()),
            }
        }
        Ok(())
    }

    async fn apply(&self, specs: &[&PoolSpec]) -> Result<(), TaskError> {
        let applications: Vec<_> = specs.iter().map(|spec| self.apply_one(spec)).collect();
        let stacks = gather(join_all(applications).await)?;
        if stacks.iter().any(is_master) {
            self.discard_masters_that_never_started(&stacks).await?;
        }
        lock(&self.stacks).extend(specs.iter().map(|spec| spec.pool.name.clone()).zip(stacks));
        Ok(())
    }

    async fn open(&self, name: &str, spec: Option<&PoolSpec>, goal: Goal) -> Result<Option<OpenPool<'a>>, TaskError> {
        let Some(stack) = lock(&self.stacks).get(name).cloned() else {
            return if spec.is_some() {
                Err(format!("node pool {name} has not been applied").into())
            } else {
                Ok(None)
            };
        };
        // An update that is under way sets the groups' bounds, so they are left until it has ended.
        if goal == Goal::CleanUp && self.infrastructure.settled(&stack.id).await?.is_none() {
            return Ok(None);
        }
        let limits = match spec {
            Some(spec) => limits(&stack_of(spec)?.outline),
            None => {
                limits(&Outline::read(&self.infrastructure.template(&stack).await?).ok().flatten().unwrap_or_default())
            }
        };
        self.open_stack(&stack, spec, goal, limits).await
    }

    async fn prepare_removal(&self, names: &BTreeSet<String>) -> Result<(), TaskError> {
        let keeps_masters = self.update.cluster().node_pools.iter().any(NodePool::is_master);
        for name in names {
            let Some(listed) = lock(&self.stacks).remove(name) else { continue };
            let Some(stack) = self.infrastructure.settled(&listed.id).await? else { continue };
            if is_master(&stack) && !keeps_masters && !self.update.allows_hazard(&stack.name) {
                let hazard = "it would leave the cluster with no control plane";
                return Err(self.update.refusal(&format!("removing stack {}", stack.name), hazard, &[stack.name]));
            }
            lock(&self.stacks).insert(name.clone(), stack);
        }
        Ok(())
    }

    async fn delete(&self, names: &BTreeSet<String>) -> Result<(), TaskError> {
        let stacks: Vec<Stack> = names.iter().filter_map(|name| lock(&self.stacks).remove(name)).collect();
        let deletions: Vec<_> = stacks.iter().map(|stack| self.infrastructure.delete_stack(stack)).collect();
        gather(join_all(deletions).await).map(drop)
    }
}

impl<'a> AutoScaling<'a> {
    async fn open_stack(
        &self,
        stack: &Stack,
        spec: Option<&PoolSpec>,
        goal: Goal,
        limits: Limits,
    ) -> Result<Option<OpenPool<'a>>, TaskError> {
        let name = stack.tags.get(POOL_TAG).cloned().unwrap_or_default();
        let mut settings = self.update.settings(spec.map(|spec| &spec.pool), goal)?;
        if is_master(stack) {
            settings.roll = settings.roll.for_control_plane();
        }
        let names = self.infrastructure.group_names(stack).await?;
        if names.is_empty() {
            if spec.is_some() {
                let warning = format!("stack {} has no Auto Scaling group, so no node of it is replaced", stack.name);
                self.update.task.warn(warning);
            }
            return Ok(None);
        }
        let replacer = if goal == Goal::Replace { self.update.replacer(&settings.roll).await? } else { Replacer::Clm };
        let goal = replacer.adjust_goal(goal);
        let by_agent = replacer == Replacer::Agent;
        Ok(Some(OpenPool {
            machines: Box::new(GroupMachines::new(self.infrastructure, &name, goal, names, limits, by_agent)),
            batch: if by_agent { Batch::ByAgent } else { Batch::Together },
            state: PoolRoll::new(&name, goal, settings),
        }))
    }

    /// Before the stack changes, its groups are drained down to their new maximum, and AZRebalance is kept from acting
    /// on new zones.
    async fn apply_one(&self, spec: &PoolSpec) -> Result<Stack, TaskError> {
        let infrastructure = self.infrastructure;
        let wanted = stack_of(spec)?;
        infrastructure.upload(spec.files.as_ref()).await?;
        let change_set = match infrastructure.prepare_stack(wanted, Purpose::General, Some(spec)).await? {
            Prepared::Done(stack) => return Ok(stack),
            Prepared::Pending(change_set) => change_set,
        };
        let must_shrink = change_set.risks.unready || !change_set.risks.limits.is_empty();
        if must_shrink
            && let Err(error) =
                self.roll_alone(&change_set.stack, spec, Goal::Shrink, change_set.risks.limits.clone()).await
        {
            infrastructure.discard(&change_set.stack, &change_set.id).await;
            return Err(error);
        }
        let stack = infrastructure.execute(wanted, change_set).await?;
        // No roll follows that would put the groups' settings back.
        if must_shrink && self.update.options.apply_only {
            self.roll_alone(&stack, spec, Goal::CleanUp, limits(&wanted.outline)).await?;
        }
        Ok(stack)
    }

    async fn roll_alone(&self, stack: &Stack, spec: &PoolSpec, goal: Goal, limits: Limits) -> Result<(), TaskError> {
        let pool = self.open_stack(stack, Some(spec), goal, limits).await?;
        let _turn = self.rolling.lock().await;
        roll::run(self.update, Vec::from_iter(pool)).await
    }

    /// A control plane that never came up has no API through which its machines could be drained. Worker pools are
    /// made only once the API answers, so a cluster that has any other machine or pool is not such a one.
    async fn discard_masters_that_never_started(&self, masters: &[Stack]) -> Result<(), TaskError> {
        let Infrastructure { update, task, cloud } = self.infrastructure;
        if !update.is_new() || !update.request.cluster.status.current_version.is_empty() {
            return Ok(());
        }
        let mut groups = Vec::new();
        for stack in masters {
            groups.extend(self.infrastructure.groups_of(stack).await?);
        }
        let instances: Vec<&Instance> = groups.iter().flat_map(|group| &group.instances).collect();
        if instances.iter().all(|instance| instance.current) {
            return Ok(());
        }
        self.deployed().await?;
        let has_workers = lock(&self.stacks).values().any(|stack| !is_master(stack));
        let machines = self.infrastructure.own_machines().await?;
        let has_others = machines.iter().any(|machine| instances.iter().all(|instance| instance.id != machine.id));
        if has_workers || has_others || task.abortable(update.api().await?.ping()).await?.is_ok() {
            return Ok(());
        }
        for group in &groups {
            for Instance { id, .. } in group.instances.iter().filter(|instance| !instance.current) {
                task.check()?;
                let change = GroupChange::Terminate { instance: id.clone(), decrement: false };
                let result = cloud.change(&group.name, &change).await;
                result.map_err(|error| error.during(format_args!("cannot terminate {id}")))?;
                task.did(format_args!("terminated instance {id}, of a control plane that never came up"));
            }
        }
        Ok(())
    }
}

fn preview_roll(name: &str, groups: &[Group], preview: StackPreview, plan: &mut PlanBuilder) {
    let instances: Vec<&Instance> = groups.iter().flat_map(|group| &group.instances).collect();
    let ids =
        |only_old: bool| instances.iter().filter(|it| !(only_old && it.current)).map(|it| it.id.clone()).collect();
    let size = instances.len();
    let old = instances.iter().filter(|instance| !instance.current).count();
    let excess_of =
        |group: &Group| Some(group.instances.len().saturating_sub(*preview.limits.get(&group.logical_id)? as usize));
    let excess: usize = groups.iter().filter_map(excess_of).sum();
    if excess > 0 {
        plan.pool(
            PoolPlan::new(name, PlanAction::Shrink, excess, size).because(["max_size is lowered".to_owned()]),
            ids(false),
        );
    }
    let Contrast { relaunches, displaces, .. } = preview.contrast;
    // A machine that is old now may be just what the new template launches.
    let at_most = if relaunches.is_empty() { !displaces.is_empty() } else { old > 0 };
    let is_whole = !relaunches.is_empty() || !displaces.is_empty();
    let nodes = if is_whole { size } else { old }.min(size - excess);
    let earlier = (old > 0).then(|| format!("an earlier configuration launched {old} of them"));
    let roll = PoolPlan::new(name, PlanAction::Roll, nodes, size)
        .because(relaunches.into_iter().chain(displaces).chain(earlier));
    plan.roll(PoolPlan { at_most, ..roll }, ids(!is_whole));
}
