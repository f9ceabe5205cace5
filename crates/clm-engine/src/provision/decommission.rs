//! Deletes a cluster: only what carries its tag, and in an order that can be taken up again at any point.

use std::time::Duration;

use clm_core::Strings;
use clm_core::cluster::Platform;
use clm_core::list_briefly;
use clm_core::manifest::Deletion;
use clm_core::stack::{Condition, Stack};
use clm_core::waiting::Reason;
use futures::future::join_all;
use serde_json::json;

use super::Site;
use super::karpenter::KARPENTER_LABEL;
use super::stacks::{MAIN_TAG, check_owner};
use crate::Halt;
use crate::ports::{Loose, Machine};

const API_PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(15 * 60);

impl Site<'_> {
    async fn karpenter_machines(&self) -> Result<Vec<Machine>, Halt> {
        let (cloud, tag) = (self.cloud()?, self.owner_tag());
        let all = self.task.read("list the instances", || cloud.machines(&tag)).await?;
        Ok(all.into_iter().filter(|machine| machine.tags.contains_key(KARPENTER_LABEL)).collect())
    }

    pub(super) async fn living_karpenter_machines(&self) -> Result<Vec<String>, Halt> {
        Ok(self.karpenter_machines().await?.into_iter().map(|machine| machine.id).collect())
    }

    /// Whoever made them.
    async fn side_stacks(&self) -> Result<Vec<Stack>, Halt> {
        let (cloud, tag) = (self.cloud()?, self.owner_tag());
        let all = self.task.read("list the stacks", || cloud.all_stacks()).await?;
        Ok(all
            .into_iter()
            .filter(|stack| {
                stack.condition() != Condition::Deleted
                    && !stack.tags.contains_key(MAIN_TAG)
                    && check_owner(stack, &tag).is_ok()
            })
            .collect())
    }

    async fn main_stack(&self) -> Result<Option<Stack>, Halt> {
        let stack = self.settled(&self.cluster().local_id).await?;
        let tag = Strings::from([(format!("kubernetes.io/cluster/{}", self.cluster().id), "owned".to_owned())]);
        Ok(stack.map(|stack| check_owner(&stack, &tag).map(|()| stack)).transpose()?)
    }

    fn loose_kinds(&self) -> Vec<(Loose, Strings)> {
        let interfaces =
            Strings::from([("cluster.k8s.amazonaws.com/name".to_owned(), self.cluster().name().to_owned())]);
        let interfaces = (self.cluster().platform() == Some(Platform::Eks)).then_some((Loose::Interface, interfaces));
        interfaces.into_iter().chain(self.options.remove_volumes.then(|| (Loose::Volume, self.owner_tag()))).collect()
    }

    /// What a decommissioning would delete.
    pub(super) async fn inventory(&self) -> Result<Vec<String>, Halt> {
        let Some(cloud) = self.cloud.as_deref() else { return Ok(Vec::new()) };
        let mut found: Vec<String> =
            self.karpenter_machines().await?.iter().map(|machine| format!("instance {}", machine.id)).collect();
        found.extend(
            self.side_stacks()
                .await?
                .iter()
                .chain(&self.main_stack().await?)
                .map(|stack| format!("stack {}", stack.name)),
        );
        for (kind, tags) in self.loose_kinds() {
            found.extend(
                self.task.read("list what is loose", || cloud.loose(kind, &tags)).await?.into_iter().map(|(id, _)| id),
            );
        }
        Ok(found)
    }

    /// Controllers in the cluster would make again what is being deleted.
    async fn stop_controllers(&self) -> Result<(), Halt> {
        let (api, stopped) = (self.api().await?, json!({"spec": {"replicas": 0}}));
        let all = Deletion {
            kind: "deployments.apps".to_owned(),
            namespace: "kube-system".to_owned(),
            ..Deletion::default()
        };
        let (found, stopped) = (self.task.abortable(api.find(&all)).await??.unwrap_or_default(), &stopped);
        let each =
            found.iter().map(|it| self.task.write(format!("scale down {}", it.name), move || api.patch(it, stopped)));
        super::pools::gather(join_all(each).await).map(drop)
    }

    async fn discard_loose(&self, wanted: Loose) -> Result<(), Halt> {
        let (task, cloud) = (self.task, self.cloud()?);
        let Some((kind, tags)) = self.loose_kinds().into_iter().find(|(kind, _)| *kind == wanted) else {
            return Ok(());
        };
        let look = || async {
            let found = task.read("list what is loose", || cloud.loose(kind, &tags)).await?;
            for (id, _) in found.iter().filter(|(_, is_free)| *is_free) {
                task.write(format!("delete {id}"), || cloud.discard(kind, id)).await?;
                task.did(format_args!("deleted {id}"));
            }
            Ok(if found.is_empty() {
                Ok(())
            } else {
                Err(format!("these are still there: {}", list_briefly(found.iter().map(|(id, _)| id))))
            })
        };
        task.until(Reason::Deletion, PATIENCE, look).await
    }

    pub(super) async fn decommission(&self) -> Result<(), Halt> {
        let (task, Some(cloud)) = (self.task, self.cloud.as_deref()) else { return Ok(()) };
        // Before anything is touched: a cluster stack of someone else's means that the record is wrong.
        self.main_stack().await?;
        let stopped = tokio::time::timeout(API_PATIENCE, self.stop_controllers()).await;
        if let Err(why) = stopped.unwrap_or(Err(Halt::Failed("the API server does not answer".to_owned()))) {
            task.warn(format_args!("the cluster's controllers could not all be stopped: {why}"));
        }
        let look = || async {
            let machines = self.karpenter_machines().await?;
            for Machine { id, .. } in &machines {
                task.write(format!("terminate {id}"), || cloud.terminate(id)).await?;
            }
            Ok(if machines.is_empty() {
                Ok(())
            } else {
                Err(format!(
                    "Karpenter's instances are still there: {}",
                    list_briefly(machines.iter().map(|it| &it.id))
                ))
            })
        };
        task.until(Reason::Deletion, PATIENCE, look).await?;

        // One may use another's exports, so this goes round for as long as any deletion succeeds.
        loop {
            let stacks = self.side_stacks().await?;
            let each = stacks.iter().map(|stack| async {
                match self.settled(&stack.id).await? {
                    Some(stack) => self.destroy_stack(&stack).await,
                    None => Ok(()),
                }
            });
            let results = join_all(each).await;
            if results.iter().all(Result::is_err) {
                super::pools::gather(results)?;
                break;
            }
        }
        self.discard_loose(Loose::Interface).await?;
        if let Some(stack) = self.main_stack().await? {
            self.destroy_stack(&stack).await?;
        }
        self.discard_loose(Loose::Volume).await
    }
}
