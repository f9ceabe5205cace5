//! Deletes a cluster: only what is provably its own, and in an order that can be taken up again at any point.

mod quiesce;
mod sweep;

use std::time::Duration;

use clm_core::cluster::Lifecycle;
use clm_core::remnants::{Claim, OwnerNames};
use clm_core::stack::{MAIN_STACK_TAG, Stack};
use clm_core::{Strings, time};
use futures::future::join_all;

use super::Infrastructure;
use super::stacks::check_owner;
use crate::TaskError;
use crate::task::gather;
use sweep::Category;

const DEADLINE: Duration = Duration::from_secs(2 * 60 * 60);
/// How long naming what is left may take, once the work has failed.
const LAST_LOOK: Duration = Duration::from_secs(2 * 60);
/// What serves or makes traffic, and what keeps a stack's security groups from being deleted.
const FIRST: [Category; 5] =
    [Category::Instances, Category::Balancers, Category::TargetGroups, Category::Records, Category::Rules];
/// What nodes use to their end, and what keeps the network from being deleted.
const LATER: [Category; 2] = [Category::Interfaces, Category::SecurityGroups];

impl Infrastructure<'_> {
    /// Whoever made them.
    async fn side_stacks(&self) -> Result<Vec<Stack>, TaskError> {
        let tag = self.owner_tag();
        let owner = OwnerNames::of(self.cluster());
        let mut all = self.all_stacks().await?;
        all.retain(|stack| {
            !stack.tags.contains_key(MAIN_STACK_TAG)
                && check_owner(stack, &tag).is_ok()
                && owner.claim(&stack.tags) != Claim::Foreign
        });
        Ok(all)
    }

    async fn main_stack(&self) -> Result<Option<Stack>, TaskError> {
        let stack = self.find_stack(&self.cluster().local_id).await?;
        let tag = Strings::from([(format!("kubernetes.io/cluster/{}", self.cluster().id), "owned".to_owned())]);
        Ok(stack.map(|stack| check_owner(&stack, &tag).map(|()| stack)).transpose()?)
    }

    fn check_names(&self) -> Result<(), TaskError> {
        let cluster = self.cluster();
        let stays =
            |lifecycle| !matches!(lifecycle, Some(Lifecycle::Decommissioned | Lifecycle::DecommissionRequested));
        let others = self
            .update
            .request
            .account
            .iter()
            .filter(|other| other.id != cluster.id && other.is_on_aws() && stays(other.lifecycle()));
        match others.filter_map(|other| Some((other, OwnerNames::clash(cluster, other)?))).next() {
            Some((other, shared)) => {
                Err(format!("nothing is deleted, since cluster {} has {shared} too", other.id).into())
            }
            None => Ok(()),
        }
    }

    /// What a decommissioning would delete. Listing it proves that the record fits the account.
    pub async fn inventory(&self) -> Result<Vec<String>, TaskError> {
        self.check_names()?;
        let main = self.main_stack().await?;
        let mut found = Vec::new();
        for category in FIRST.into_iter().chain(LATER).chain([Category::Volumes]) {
            found.extend(self.find(category).await?.iter().map(ToString::to_string));
        }
        found.extend(self.side_stacks().await?.iter().chain(&main).map(|stack| format!("stack {}", stack.name)));
        Ok(found)
    }

    /// The inventory, and any instance that someone else runs for the cluster.
    async fn left(&self) -> Result<Vec<String>, TaskError> {
        let mut left = self.inventory().await?;
        if left.is_empty() {
            left.extend(self.own_machines().await?.iter().map(|machine| format!("instance {}", machine.id)));
        }
        Ok(left)
    }

    /// Side by side. It fails only if none could be deleted, since one may use another's exports.
    async fn destroy_stacks(&self, stacks: &[Stack]) -> Result<(), TaskError> {
        let each = stacks.iter().map(|stack| async {
            match self.settled(&stack.id).await? {
                Some(stack) => self.destroy_stack(&stack).await,
                None => Ok(()),
            }
        });
        let results = join_all(each).await;
        if results.iter().any(Result::is_ok) { self.task.check() } else { gather(results).map(drop) }
    }

    async fn delete_everything(&self) -> Result<(), TaskError> {
        self.quiesce().await?;
        // Each round begins afresh: the control plane can make a load balancer for as long as it exists.
        loop {
            for category in FIRST {
                self.clear(category).await?;
            }
            let mut stacks = self.side_stacks().await?;
            if stacks.is_empty() {
                let Some(main) = self.main_stack().await? else { break };
                for category in LATER {
                    // The cluster stack itself may be what still uses them.
                    if let Err(TaskError::Failed(why)) = self.clear(category).await {
                        self.task.warn(why);
                    }
                }
                stacks.push(main);
            }
            if let Err(failure) = self.destroy_stacks(&stacks).await
                && !self.clear_obstacles().await?
            {
                return Err(failure);
            }
        }
        for category in LATER.into_iter().chain([Category::Volumes]) {
            self.clear(category).await?;
        }
        Ok(())
    }

    /// True if it deleted something that may have kept a stack from going.
    async fn clear_obstacles(&self) -> Result<bool, TaskError> {
        let mut deleted = 0;
        for category in FIRST.into_iter().chain(LATER) {
            let (count, _) = self.delete_some(&self.find(category).await?).await?;
            deleted += count;
        }
        Ok(deleted > 0)
    }

    pub async fn decommission(&self) -> Result<(), TaskError> {
        let limit = self.update.options.decommission_timeout.unwrap_or(DEADLINE);
        self.task.set_deadline(self.task.clock.after(limit));
        let late = |_| TaskError::from(format!("gave up after {}", time::show(limit)));
        let failure = match tokio::time::timeout(limit, self.delete_everything()).await.map_err(late).flatten() {
            Err(TaskError::Cancelled) => return Err(TaskError::Cancelled),
            result => result.err(),
        };
        let left = match tokio::time::timeout(LAST_LOOK, self.left()).await {
            Ok(left) => left,
            Err(_) => Err("the account does not say what is left".to_owned().into()),
        };
        let names = |left: Vec<String>| format!("what is left ({}): {}", left.len(), left.join(", "));
        match (failure, left) {
            (None, Ok(left)) if left.is_empty() => Ok(()),
            (None, Ok(left)) => Err(names(left).into()),
            (Some(why), Ok(left)) if !left.is_empty() => Err(format!("{why}; {}", names(left)).into()),
            (Some(why), _) | (None, Err(why)) => Err(why),
        }
    }
}
