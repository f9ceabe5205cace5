//! Takes a stack from whatever state it is in to a working one, or away.

use std::time::Duration;

use clm_core::Strings;
use clm_core::pool::Group;
use clm_core::stack::{Condition, INLINE_LIMIT, Purpose, Stack, StackSpec};
use clm_core::waiting::Reason;
use clm_render::{NodeFiles, PoolSpec, StackDeletion};
use sha2::{Digest, Sha256};

use super::Site;
use crate::Halt;
use crate::ports::{StackStep, Submission, Template};

/// An EKS upgrade alone can take most of an hour.
pub const STACK_TIMEOUT: Duration = Duration::from_secs(90 * 60);
pub const POOL_TAG: &str = "kubernetes.io/node-pool";
pub const MAIN_TAG: &str = "cluster-lifecycle-controller.zalando.org/main-stack";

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

impl Site<'_> {
    /// Waits until no operation is under way. `None` if there is no such stack.
    pub(super) async fn settled(&self, name: &str) -> Result<Option<Stack>, Halt> {
        let (task, cloud) = (self.task, self.cloud()?);
        let look = || async {
            Ok(match task.read(format!("read stack {name}"), || cloud.stack(name)).await? {
                Some(stack) if stack.condition() == Condition::Busy => {
                    Err(format!("stack {} is in {}", stack.name, stack.status))
                }
                stack => Ok(stack.filter(|stack| stack.condition() != Condition::Deleted)),
            })
        };
        task.until(Reason::Stack, STACK_TIMEOUT, look).await
    }

    pub(super) async fn stack_step(&self, stack: &Stack, what: &str, step: StackStep<'_>) -> Result<(), Halt> {
        let (cloud, token) = (self.cloud()?, new_token());
        self.task.write(format!("{what} stack {}", stack.name), || cloud.step(&stack.id, step, &token)).await
    }

    pub(super) async fn failure(&self, stack: &Stack) -> Result<String, Halt> {
        let cloud = self.cloud()?;
        let first = self.task.ask("read the stack's events", || cloud.first_failure(&stack.id)).await?;
        let reason = first.ok().flatten().unwrap_or_else(|| stack.reason.clone());
        Ok(format!("stack {} is in {}: {reason}", stack.name, stack.status))
    }

    pub(super) async fn apply_stack(
        &self,
        spec: &StackSpec,
        purpose: Purpose,
        pool: Option<&PoolSpec>,
    ) -> Result<Stack, Halt> {
        self.task.checkpoint()?;
        let Some(mut stack) = self.settled(&spec.name).await? else { return self.create(spec).await };
        check_owner(&stack, &spec.tags)?;
        let recovery = match stack.condition() {
            Condition::Stillborn => {
                self.task.warn(format_args!("{}; it is deleted and made again", self.failure(&stack).await?));
                self.delete_stack(&stack).await?;
                return self.create(spec).await;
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
        self.update(stack, spec, purpose, pool).await
    }

    async fn create(&self, spec: &StackSpec) -> Result<Stack, Halt> {
        let (cloud, token, key) = (self.cloud()?, new_token(), self.store(&spec.body).await?);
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
    pub(super) async fn store(&self, body: &str) -> Result<Option<String>, Halt> {
        if body.len() <= INLINE_LIMIT {
            return Ok(None);
        }
        let key = format!("{}/templates/{}.template", self.cluster().local_id, hex::encode(Sha256::digest(body)));
        if self.lacks_object(&key).await? {
            self.put(&key, body.as_bytes()).await?;
        }
        Ok(Some(key))
    }

    pub(super) fn submission<'a>(
        &'a self,
        spec: &'a StackSpec,
        body: &'a str,
        key: Option<&'a str>,
        token: &'a str,
    ) -> Submission<'a> {
        let template =
            key.map_or(Template::Inline(body), |key| Template::Stored { bucket: &self.blueprint.bucket, key });
        Submission { stack: &spec.name, template, tags: &spec.tags, token }
    }

    async fn lacks_object(&self, key: &str) -> Result<bool, Halt> {
        let (cloud, bucket) = (self.cloud()?, &self.blueprint.bucket);
        Ok(!self.task.read(format!("look into bucket {bucket}"), || cloud.has_object(bucket, key)).await?)
    }

    async fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Halt> {
        let (cloud, bucket) = (self.cloud()?, &self.blueprint.bucket);
        self.task.write(format!("create bucket {bucket}"), || cloud.ensure_bucket(bucket)).await?;
        self.task.write(format!("write to bucket {bucket}"), || cloud.put_object(bucket, key, bytes)).await
    }

    pub(super) async fn upload(&self, files: Option<&NodeFiles>) -> Result<(), Halt> {
        let Some(NodeFiles { key, files, kms_key }) = files else { return Ok(()) };
        if !self.lacks_object(key).await? {
            return Ok(());
        }
        let (cloud, mut files) = (self.cloud()?, files.clone());
        for file in files.iter_mut().filter(|file| file.encrypted) {
            let kms_key = kms_key.as_deref().ok_or(format!("there is no key to encrypt {} with", file.path))?;
            file.data = self.task.read(format!("encrypt {}", file.path), || cloud.encrypt(kms_key, &file.data)).await?;
        }
        self.put(key, &NodeFiles::pack(&files).map_err(|error| format!("cannot pack the node files: {error}"))?).await
    }

    pub(super) async fn group_names(&self, stack: &Stack) -> Result<Strings, Halt> {
        let cloud = self.cloud()?;
        self.task.read(format!("list the groups of stack {}", stack.name), || cloud.stack_groups(&stack.id)).await
    }

    pub(super) async fn groups_of(&self, stack: &Stack) -> Result<Vec<Group>, Halt> {
        let (cloud, names) = (self.cloud()?, self.group_names(stack).await?);
        let physical: Vec<String> = names.values().cloned().collect();
        let groups =
            self.task.read(format!("read the groups of stack {}", stack.name), || cloud.groups(&physical)).await?;
        let logical = |group: &Group| {
            names.iter().find(|(_, name)| **name == group.name).map(|(id, _)| id.clone()).unwrap_or_default()
        };
        Ok(groups.into_iter().map(|group| Group { logical_id: logical(&group), ..group }).collect())
    }

    /// The operator has put this revision's id, or with one source the start of it, in the config item.
    pub(super) fn allows_hazards(&self) -> bool {
        const SHORTEST_ID: usize = 7;
        let revision = &self.request.revision;
        let names =
            |id: &str| id == revision || id.len() >= SHORTEST_ID && revision.starts_with(id) && !revision.contains(';');
        self.request.cluster.item("allow_destructive_changes").is_some_and(|id| names(id.trim()))
    }

    pub(super) fn refusal(&self, what: &str, hazards: &str) -> Halt {
        format!(
            "{what} is refused: {hazards}. To allow that, set the config item allow_destructive_changes to {}",
            self.request.revision
        )
        .into()
    }

    pub(super) async fn delete_stack(&self, stack: &Stack) -> Result<(), Halt> {
        let groups = self.groups_of(stack).await?;
        if let Some(group) = groups.iter().find(|group| !group.instances.is_empty()).filter(|_| !self.allows_hazards())
        {
            return Err(self.refusal(
                &format!("deleting stack {}", stack.name),
                &format!("its group {} has instances", group.name),
            ));
        }
        self.destroy_stack(stack).await
    }

    /// With whatever runs in it.
    pub(super) async fn destroy_stack(&self, stack: &Stack) -> Result<(), Halt> {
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

    pub(super) fn owner_tag(&self) -> Strings {
        Strings::from([(format!("kubernetes.io/cluster/{}", self.cluster().name()), "owned".to_owned())])
    }

    pub(super) async fn delete_listed_stacks(&self, deletions: &[StackDeletion]) -> Result<(), Halt> {
        for StackDeletion { stack_name } in deletions.iter().filter(|_| self.cloud.is_some()) {
            let Some(stack) = self.settled(stack_name).await? else { continue };
            check_owner(&stack, &self.owner_tag())?;
            if stack.tags.contains_key(MAIN_TAG) || stack.tags.contains_key(POOL_TAG) {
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
