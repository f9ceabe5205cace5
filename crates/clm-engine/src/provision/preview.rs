//! What an update would change, as far as that can be found out by reading.

use std::fmt;

use clm_core::stack::{Condition, StackSpec};
use clm_render::{Machines, PoolSpec, Rendering};
use serde::Serialize;

use super::stacks::POOL_TAG;
use super::{Site, manifests};
use crate::Halt;
use crate::ports::Difference;

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Preview {
    pub changes: Vec<String>,
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.changes.is_empty() {
            f.write_str("would change nothing")
        } else {
            write!(f, "would {}", self.changes.join(", "))
        }
    }
}

impl Site<'_> {
    pub(super) async fn preview(&self, rendering: &Rendering) -> Result<Preview, Halt> {
        let (task, mut changes) = (self.task, Vec::new());
        self.check_api_versions(rendering).await?;
        let main = rendering
            .etcd
            .iter()
            .map(|etcd| &etcd.stack)
            .chain(&rendering.cluster_stack)
            .chain(&rendering.extra_stacks);
        for spec in main {
            changes.extend(self.preview_stack(spec, None).await?);
        }
        for pool in &rendering.pools {
            if let Machines::Stack { stack, .. } = &pool.machines {
                changes.extend(self.preview_stack(stack, Some(pool)).await?);
            }
        }
        let components: Vec<_> = rendering
            .components
            .iter()
            .cloned()
            .chain(rendering.pools.iter().filter_map(super::karpenter::component))
            .collect();
        let objects = manifests::in_order(task, &components);
        // With a registry file, a cluster can be `requested` there long after it was created.
        let is_reachable = async || Ok::<_, Halt>(task.abortable(self.api().await?.ping()).await?.is_ok());
        if self.is_new() && self.cloud.is_some() && is_reachable().await != Ok(true) {
            changes.push(format!("apply {} objects", objects.len()));
            return Ok(Preview { changes });
        }
        let api = self.api().await?.as_ref();
        task.read("reach the API server", || api.ping()).await?;
        for deletion in rendering.deletions.pre_apply.iter().chain(&rendering.deletions.post_apply) {
            let found = task.read(format!("find what {} deletes", deletion.origin), || api.find(deletion)).await?;
            changes.extend(found.into_iter().flatten().map(|object| format!("delete {} {}", object.kind, object.name)));
        }
        for (object, difference) in objects.iter().zip(manifests::differences(task, api, &objects).await?) {
            changes.extend(match difference {
                Some(Difference::None) => None,
                Some(Difference::Absent) => Some(format!("create {object}")),
                Some(Difference::Foreign) => Some(format!("take over {object}")),
                Some(Difference::Changed) | None => Some(format!("apply {object}")),
            });
        }
        if self.cloud.is_some() {
            let cloud = self.cloud()?;
            for deletion in rendering.stack_deletions.pre_apply.iter().chain(&rendering.stack_deletions.post_apply) {
                let found = task.read("read a stack", || cloud.stack(&deletion.stack_name)).await?;
                changes.extend(found.map(|stack| format!("delete stack {}", stack.name)));
            }
            changes
                .extend(self.unlisted_karpenter_pools().await?.iter().map(|name| format!("remove node pool {name}")));
            let unlisted = self.unlisted_pools().await?;
            changes.extend(
                unlisted.iter().filter_map(|stack| Some(format!("remove node pool {}", stack.tags.get(POOL_TAG)?))),
            );
        }
        Ok(Preview { changes })
    }

    async fn preview_stack(&self, spec: &StackSpec, pool: Option<&PoolSpec>) -> Result<Vec<String>, Halt> {
        let cloud = self.cloud()?;
        let stack = self.task.read(format!("read stack {}", spec.name), || cloud.stack(&spec.name)).await?;
        let Some(stack) = stack.filter(|stack| !matches!(stack.condition(), Condition::Stillborn | Condition::Deleted))
        else {
            return Ok(vec![format!("create stack {}", spec.name)]);
        };
        let updates = self.new_template(&stack, spec, pool).await?.is_some();
        let mut changes = Vec::from_iter(updates.then(|| format!("update stack {}", spec.name)));
        if let Some(PoolSpec { pool, .. }) = pool.filter(|_| !self.options.apply_only) {
            let instances: Vec<_> =
                self.groups_of(&stack).await?.into_iter().flat_map(|group| group.instances).collect();
            match instances.iter().filter(|instance| !instance.current).count() {
                _ if updates && !instances.is_empty() => {
                    changes.push(format!("replace up to {} nodes of pool {}", instances.len(), pool.name))
                }
                0 => {}
                old => changes.push(format!("replace {old} nodes of pool {}", pool.name)),
            }
        }
        Ok(changes)
    }
}
