//! Takes a stack from whatever state it is in to a working one, or away.

use std::time::Duration;

use clm_core::Strings;
use clm_core::roll::groups::Group;
use clm_core::stack::{Condition, INLINE_LIMIT, MAIN_STACK_TAG, Purpose, Stack, StackSpec};
use clm_core::waiting::Reason;
use clm_render::{NodeFiles, PoolSpec, StackDeletion};
use sha2::{Digest, Sha256};

use super::{Infrastructure, Prepared};
use crate::TaskError;
use crate::ports::{StackStep, Submission, Template};

/// An EKS upgrade alone can take most of an hour.
pub const STACK_TIMEOUT: Duration = Duration::from_secs(90 * 60);
pub const POOL_TAG: &str = "kubernetes.io/node-pool";

/// Makes the repetition of one request harmless.
pub fn new_token() -> String {
    format!("clm-{:032x}", fastrand::u128(..))
}

/// A stack that has the right name may still be someone else's.
pub fn check_owner(stack: &Stack, wanted: &Strings) -> Result<(), String> {
    let proofs = || wanted.iter().filter(|(key, _)| key.starts_with("kubernetes.io/cluster/"));
    match proofs().next() {
        Some((key, value)) if proofs().all(|(key, value)| stack.tags.get(key) != Some(value)) => Err(format!(
            "stack {} exists without the tag {key}={value}, so it is left alone; tag it if it is this cluster's",
            stack.name
        )),
        _ => Ok(()),
    }
}

impl Infrastructure<'_> {
    /// `None` if there is no such stack.
    pub async fn find_stack(&self, name: &str) -> Result<Option<Stack>, TaskError> {
        let stack = self.task.read(format!("read stack {name}"), || self.cloud.stack(name)).await?;
        Ok(stack.filter(|stack| stack.condition() != Condition::Deleted))
    }

    /// Of the whole account.
    pub async fn all_stacks(&self) -> Result<Vec<Stack>, TaskError> {
        let mut all = self.task.read("list the stacks", || self.cloud.all_stacks()).await?;
        all.retain(|stack| stack.condition() != Condition::Deleted);
        Ok(all)
    }

    pub async fn template(&self, stack: &Stack) -> Result<String, TaskError> {
        self.task.read(format!("read the template of stack {}", stack.name), || self.cloud.template(&stack.id)).await
    }

    /// Waits until no operation is under way. `None` if there is no such stack.
    pub async fn settled(&self, name: &str) -> Result<Option<Stack>, TaskError> {
        let look = || async {
            Ok(match self.find_stack(name).await? {
                Some(stack) if stack.condition() == Condition::Busy => {
                    Err(format!("stack {} is in {}", stack.name, stack.status))
                }
                stack => Ok(stack),
            })
        };
        self.task.until(Reason::Stack, STACK_TIMEOUT, look).await
    }

    pub async fn stack_step(&self, stack: &Stack, what: &str, step: StackStep<'_>) -> Result<(), TaskError> {
        let cloud = self.cloud;
        let token = new_token();
        self.task.write(format!("{what} stack {}", stack.name), || cloud.step(&stack.id, step, &token)).await
    }

    pub async fn failure(&self, stack: &Stack) -> Result<String, TaskError> {
        let cloud = self.cloud;
        let first = self.task.ask("read the stack's events", || cloud.first_failure(&stack.id)).await?;
        let reason = first.ok().flatten().unwrap_or_else(|| stack.reason.clone());
        Ok(format!("stack {} is in {}: {reason}", stack.name, stack.status))
    }

    pub async fn apply_stack(&self, spec: &StackSpec, purpose: Purpose) -> Result<Stack, TaskError> {
        match self.prepare_stack(spec, purpose, None).await? {
            Prepared::Done(stack) => Ok(stack),
            Prepared::Pending(change_set) => self.execute(spec, change_set).await,
        }
    }

    /// Creates or repairs the stack, and goes as far as a change set that is safe to execute.
    pub async fn prepare_stack(
        &self,
        spec: &StackSpec,
        purpose: Purpose,
        pool: Option<&PoolSpec>,
    ) -> Result<Prepared, TaskError> {
        self.task.checkpoint().await?;
        let Some(mut stack) = self.settled(&spec.name).await? else {
            return self.create(spec).await.map(Prepared::Done);
        };
        check_owner(&stack, &spec.tags)?;
        let recovery = match stack.condition() {
            Condition::NeverCreated => {
                self.task.warn(format_args!("{}; it is deleted and made again", self.failure(&stack).await?));
                self.delete_stack(&stack).await?;
                return self.create(spec).await.map(Prepared::Done);
            }
            Condition::RollbackStuck => Some(StackStep::ContinueRollback),
            Condition::HalfUpdated => Some(StackStep::Rollback),
            _ => None,
        };
        if let Some(step) = recovery {
            self.task.warn(format_args!("{}; it is rolled back", self.failure(&stack).await?));
            self.stack_step(&stack, "roll back", step).await?;
            stack =
                self.settled(&stack.id).await?.ok_or(format!("stack {} was deleted during its rollback", spec.name))?;
        }
        if stack.condition() != Condition::Working {
            return Err(format!("{}; repair it in CloudFormation", self.failure(&stack).await?).into());
        }
        if !stack.protected {
            self.stack_step(&stack, "protect", StackStep::Protect(true)).await?;
        }
        self.prepare_update(stack, spec, purpose, pool).await
    }

    async fn create(&self, spec: &StackSpec) -> Result<Stack, TaskError> {
        let cloud = self.cloud;
        let token = new_token();
        let key = self.store(&spec.body).await?;
        let submission = self.submission(spec, &spec.body, key.as_deref(), &token);
        let id = self
            .task
            .write(format!("create stack {} from {}", spec.name, spec.origin), || cloud.create(submission))
            .await?;
        self.task.did(format_args!("creating stack {}", spec.name));
        match self.settled(&id).await? {
            Some(stack) if stack.condition() == Condition::Working => Ok(stack),
            Some(stack) => Err(self.failure(&stack).await?.into()),
            None => Err(format!("stack {} was deleted while it was being created", spec.name).into()),
        }
    }

    /// Puts a template that is too large for a request in the bucket, and gives its key.
    pub async fn store(&self, body: &str) -> Result<Option<String>, TaskError> {
        if body.len() <= INLINE_LIMIT {
            return Ok(None);
        }
        let key = format!("{}/templates/{}.template", self.cluster().local_id, hex::encode(Sha256::digest(body)));
        if self.lacks_object(&key).await? {
            self.put(&key, body.as_bytes()).await?;
        }
        Ok(Some(key))
    }

    pub fn submission<'a>(
        &'a self,
        spec: &'a StackSpec,
        body: &'a str,
        key: Option<&'a str>,
        token: &'a str,
    ) -> Submission<'a> {
        let template =
            key.map_or(Template::Inline(body), |key| Template::Stored { bucket: &self.update.input.bucket, key });
        Submission { stack: &spec.name, template, tags: &spec.tags, token }
    }

    async fn lacks_object(&self, key: &str) -> Result<bool, TaskError> {
        let cloud = self.cloud;
        let bucket = &self.update.input.bucket;
        Ok(!self.task.read(format!("look into bucket {bucket}"), || cloud.has_object(bucket, key)).await?)
    }

    async fn put(&self, key: &str, bytes: &[u8]) -> Result<(), TaskError> {
        let cloud = self.cloud;
        let bucket = &self.update.input.bucket;
        self.task.write(format!("create bucket {bucket}"), || cloud.ensure_bucket(bucket)).await?;
        self.task.write(format!("write to bucket {bucket}"), || cloud.put_object(bucket, key, bytes)).await
    }

    pub async fn upload(&self, files: Option<&NodeFiles>) -> Result<(), TaskError> {
        let Some(NodeFiles { key, files, kms_key }) = files else { return Ok(()) };
        if !self.lacks_object(key).await? {
            return Ok(());
        }
        let cloud = self.cloud;
        let mut files = files.clone();
        for file in files.iter_mut().filter(|file| file.encrypted) {
            let kms_key = kms_key.as_deref().ok_or(format!("there is no key to encrypt {} with", file.path))?;
            file.data = self.task.read(format!("encrypt {}", file.path), || cloud.encrypt(kms_key, &file.data)).await?;
        }
        self.put(key, &NodeFiles::pack(&files).map_err(|error| format!("cannot pack the node files: {error}"))?).await
    }

    pub async fn group_names(&self, stack: &Stack) -> Result<Strings, TaskError> {
        let cloud = self.cloud;
        self.task.read(format!("list the groups of stack {}", stack.name), || cloud.stack_groups(&stack.id)).await
    }

    pub async fn groups_of(&self, stack: &Stack) -> Result<Vec<Group>, TaskError> {
        let cloud = self.cloud;
        let names = self.group_names(stack).await?;
        let physical: Vec<String> = names.values().cloned().collect();
        let groups =
            self.task.read(format!("read the groups of stack {}", stack.name), || cloud.groups(&physical)).await?;
        let logical = |group: &Group| {
            names.iter().find(|(_, name)| **name == group.name).map(|(id, _)| id.clone()).unwrap_or_default()
        };
        Ok(groups.into_iter().map(|group| Group { logical_id: logical(&group), ..group }).collect())
    }

    pub async fn delete_stack(&self, stack: &Stack) -> Result<(), TaskError> {
        let groups = self.groups_of(stack).await?;
        if let Some(group) = groups.iter().find(|group| !group.instances.is_empty())
            && !self.update.allows_hazard(&stack.name)
        {
            return Err(self.update.refusal(
                &format!("deleting stack {}", stack.name),
                &format!("its group {} has instances", group.name),
                std::slice::from_ref(&stack.name),
            ));
        }
        self.destroy_stack(stack).await
    }

    /// With whatever runs in it.
    pub async fn destroy_stack(&self, stack: &Stack) -> Result<(), TaskError> {
        if stack.protected {
            self.stack_step(stack, "unprotect", StackStep::Protect(false)).await?;
        }
        self.stack_step(stack, "delete", StackStep::Delete).await?;
        self.task.did(format_args!("deleting stack {}", stack.name));
        match self.settled(&stack.id).await? {
            Some(left) => Err(format!("cannot delete it: {}", self.failure(&left).await?).into()),
            None => Ok(()),
        }
    }

    pub async fn delete_listed_stacks(&self, deletions: &[StackDeletion]) -> Result<(), TaskError> {
        for StackDeletion { stack_name } in deletions {
            let Some(stack) = self.settled(stack_name).await? else { continue };
            check_owner(&stack, &self.owner_tag())?;
            if stack.tags.contains_key(MAIN_STACK_TAG) || stack.tags.contains_key(POOL_TAG) {
                return Err(format!(
                    "cf-deletions.yaml names {stack_name}, which is the stack of the cluster or of a node pool"
                )
                .into());
            }
            self.delete_stack(&stack).await?;
        }
        Ok(())
    }
}
