//! Plans the stacks.

use std::collections::BTreeMap;

use clm_core::stack::{Change, Condition, Contrast, INLINE_LIMIT, Purpose, Stack, StackSpec};
use clm_render::PoolSpec;

use super::{Depth, PlanAction, PlanBuilder, StackPlan};
use crate::TaskError;
use crate::ports::Code;
use crate::update::infrastructure::{Infrastructure, check_owner};

/// What an update would do to a stack that exists.
pub struct StackPreview {
    pub stack: Stack,
    pub contrast: Contrast,
    /// The lower `MaxSize` of each group that gets one, by logical id.
    pub limits: BTreeMap<String, u32>,
}

/// What CloudFormation says of a new template.
enum Answer {
    NotAsked,
    NoChanges,
    Changes(Vec<Change>),
}

impl PlanBuilder<'_> {
    pub(super) async fn main_stacks(&mut self, infrastructure: Infrastructure<'_>) -> Result<(), TaskError> {
        let rendering = self.rendering;
        if let Some(etcd) = &rendering.etcd {
            self.stack(infrastructure, &etcd.stack, Purpose::Etcd, None).await?;
        }
        for spec in rendering.cluster_stack.iter().chain(&rendering.extra_stacks) {
            self.stack(infrastructure, spec, Purpose::General, None).await?;
        }
        if self
            .plan
            .stacks
            .iter()
            .any(|it| it.name == self.update.cluster().local_id && it.action == PlanAction::Update)
        {
            let note =
                "the pools and objects are planned with the cluster stack's outputs as they are before its update";
            self.plan.notes.push(note.to_owned());
        }
        Ok(())
    }

    pub(super) async fn stack_deletions(&mut self, infrastructure: Infrastructure<'_>) -> Result<(), TaskError> {
        let deletions = &self.rendering.stack_deletions;
        for deletion in deletions.pre_apply.iter().chain(&deletions.post_apply) {
            if let Some(stack) = infrastructure.find_stack(&deletion.stack_name).await? {
                self.add(&stack.name, PlanAction::Delete, Vec::new(), false);
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &str, action: PlanAction, changes: Vec<Change>, from_change_set: bool) {
        self.plan.stacks.push(StackPlan { name: name.to_owned(), action, changes, from_change_set });
    }

    async fn ask(
        &mut self,
        infrastructure: Infrastructure<'_>,
        stack: &Stack,
        spec: &StackSpec,
        body: &str,
    ) -> Result<Answer, TaskError> {
        let obstacle = if self.depth == Depth::Reading {
            return Ok(Answer::NotAsked);
        } else if stack.condition() != Condition::Working {
            format!("it is in {}", stack.status)
        } else if self.rendering.has_placeholders && Some(spec) != self.rendering.cluster_stack.as_ref() {
            "the cluster stack has yet to give its outputs".to_owned()
        } else if body.len() > INLINE_LIMIT && self.depth < Depth::Uploads {
            "its template would have to go to the bucket, which --upload-templates allows".to_owned()
        } else {
            match infrastructure.propose(spec, body).await {
                Ok(change_set) => {
                    let changes = infrastructure.proposed(spec, &change_set).await;
                    infrastructure.discard(stack, &change_set).await;
                    return Ok(changes?.map_or(Answer::NoChanges, Answer::Changes));
                }
                Err(TaskError::Failed(error)) if error.code == Code::Forbidden => self.update.task.mask(&error.message),
                Err(error) => return Err(error),
            }
        };
        let note = format!("stack {} has no change set, so its replacements are unknown: {obstacle}", stack.name);
        self.plan.notes.push(note);
        Ok(Answer::NotAsked)
    }

    /// `None` for a stack that would be created.
    pub async fn stack(
        &mut self,
        infrastructure: Infrastructure<'_>,
        spec: &StackSpec,
        purpose: Purpose,
        pool: Option<&PoolSpec>,
    ) -> Result<Option<StackPreview>, TaskError> {
        let contrast =
            |deployed: &str, body: &str| Contrast::between(deployed, body, |text| infrastructure.task.mask(text));
        let found = infrastructure.find_stack(&spec.name).await?;
        self.plan.refusals.extend(found.as_ref().and_then(|stack| check_owner(stack, &spec.tags).err()));
        let Some(stack) = found.filter(|stack| stack.condition() != Condition::NeverCreated) else {
            self.add(&spec.name, PlanAction::Create, contrast("", &spec.body).changes, false);
            return Ok(None);
        };
        if stack.condition() == Condition::Broken {
            self.refuse(format!("stack {} is in {}; repair it in CloudFormation", stack.name, stack.status));
        }
        let mut preview = StackPreview { stack, contrast: Contrast::default(), limits: BTreeMap::new() };
        let Some((deployed, body)) = infrastructure.new_template(&preview.stack, spec, pool).await? else {
            return Ok(Some(preview));
        };
        preview.contrast = contrast(&deployed, &body);
        let (changes, from_change_set) = match self.ask(infrastructure, &preview.stack, spec, &body).await? {
            Answer::NoChanges => return Ok(Some(preview)),
            Answer::NotAsked => (preview.contrast.changes.clone(), false),
            Answer::Changes(changes) => (preview.contrast.with_values(changes), true),
        };
        let risks = infrastructure.weigh(&preview.stack, spec, purpose, pool, &changes).await?;
        match infrastructure.check_hazards(&preview.stack, &risks) {
            Ok(warning) => self.plan.notes.extend(warning),
            Err(refusal) => self.refuse(refusal.to_string()),
        }
        if preview.contrast.relaunches.is_empty() && changes.iter().any(Change::relaunches) {
            preview.contrast.displaces.push("a value that the launch template refers to may have changed".to_owned());
        }
        self.add(&spec.name, PlanAction::Update, changes, from_change_set);
        Ok(Some(StackPreview { limits: risks.limits, ..preview }))
    }
}
