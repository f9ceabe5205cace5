//! CloudFormation.

use async_trait::async_trait;
use aws_sdk_cloudformation::Client;
use aws_sdk_cloudformation::types as sdk;
use clm_core::stack::{Change, Effect, GROUP_TYPE, Stack};
use clm_core::{Strings, list_briefly};
use clm_engine::ports::{Error, Proposal, Result, StackStep, Stacks, Submission, Template};

use crate::account::{Account, partition};
use crate::errors::{Fault, done_if};
use crate::text;

fn stack(stack: &sdk::Stack) -> Stack {
    Stack {
        id: text(stack.stack_id()),
        name: text(stack.stack_name()),
        status: text(stack.stack_status().map(sdk::StackStatus::as_str)),
        reason: text(stack.stack_status_reason()),
        protected: stack.enable_termination_protection().unwrap_or_default(),
        tags: stack.tags().iter().map(|tag| (text(tag.key()), text(tag.value()))).collect(),
        outputs: stack
            .outputs()
            .iter()
            .map(|output| (text(output.output_key()), text(output.output_value())))
            .collect(),
    }
}

/// Whether it may be recreated only for a name or an id of another resource that is changed in place, and so keeps
/// them. CloudFormation cannot tell that beforehand.
fn is_false_alarm(detail: &sdk::ResourceChangeDetail, all: &[sdk::ResourceChange]) -> bool {
    let Some(cause) = detail.causing_entity() else { return false };
    let (resource, attribute) = cause.split_once('.').unwrap_or((cause, "Id"));
    let stays = |other: &sdk::ResourceChange| {
        other.logical_resource_id() == Some(resource)
            && other.action() == Some(&sdk::ChangeAction::Modify)
            && other.replacement() == Some(&sdk::Replacement::False)
    };
    detail.evaluation() == Some(&sdk::EvaluationType::Dynamic)
        && (attribute.ends_with("Arn") || attribute.ends_with("Id"))
        && !attribute.contains('.')
        && all.iter().any(stays)
}

fn change(change: &sdk::ResourceChange, all: &[sdk::ResourceChange]) -> Change {
    let targets = || change.details().iter().filter_map(|detail| detail.target());
    let recreation = |detail: &sdk::ResourceChangeDetail| detail.target()?.requires_recreation().cloned();
    let real = || change.details().iter().filter(|detail| !is_false_alarm(detail, all)).map(recreation);
    let may_recreate = if change.resource_type() == Some(GROUP_TYPE) {
        real().any(|how| how == Some(sdk::RequiresRecreation::Always))
    } else {
        change.details().is_empty() || real().any(|how| how != Some(sdk::RequiresRecreation::Never))
    };
    let effect = match (change.action(), change.replacement()) {
        (Some(sdk::ChangeAction::Add | sdk::ChangeAction::Import), _) => Effect::Add,
        (Some(sdk::ChangeAction::Remove), _) => Effect::Remove,
        (Some(sdk::ChangeAction::Modify), None | Some(sdk::Replacement::False)) => Effect::Modify,
        (Some(sdk::ChangeAction::Modify), Some(sdk::Replacement::Conditional)) if !may_recreate => Effect::Modify,
        _ => Effect::Replace,
    };
    let name = |target: &sdk::ResourceTargetDefinition| {
        text(target.name().or(target.attribute().map(sdk::ResourceAttribute::as_str)))
    };
    Change {
        logical_id: text(change.logical_resource_id()),
        physical_id: text(change.physical_resource_id()),
        resource_type: text(change.resource_type()),
        effect,
        properties: targets().map(name).collect(),
        values: Vec::new(),
    }
}

fn tags(tags: &Strings) -> Option<Vec<sdk::Tag>> {
    Some(tags.iter().map(|(key, value)| sdk::Tag::builder().key(key).value(value).build()).collect())
}

fn capabilities() -> Option<Vec<sdk::Capability>> {
    Some(vec![sdk::Capability::CapabilityNamedIam, sdk::Capability::CapabilityAutoExpand])
}

/// The same token again means that the first request arrived.
const REPEATED: &[&str] = &["TokenAlreadyExistsException"];

impl Account {
    fn stack_writer(&self) -> Client {
        Client::new(&self.writing)
    }

    /// The change set's own reason names no resource.
    async fn validation_failures(&self, change_set: &str, reason: &str) -> String {
        let pages = self.clients.stacks.describe_events().change_set_name(change_set).into_paginator().items().send();
        let failure = |event: &sdk::OperationEvent| {
            let id = event.logical_resource_id()?;
            let kind = event.resource_type().unwrap_or_default();
            let path = event.validation_path().map(|path| format!(" at {path}")).unwrap_or_default();
            let is_warning = event.validation_failure_mode() == Some(&sdk::HookFailureMode::Warn);
            if is_warning {
                return None;
            }
            Some(format!("{id} ({kind}){path}: {}", event.validation_status_reason()?))
        };
        match pages.try_collect().await.map(|events| list_briefly(events.iter().filter_map(failure))) {
            Ok(failures) if failures.is_empty() => reason.to_owned(),
            Ok(failures) => failures,
            Err(error) => format!("{reason} Its details cannot be read: {}", error.into_error()),
        }
    }

    /// The body, or else the URL.
    fn source(&self, template: Template) -> (Option<String>, Option<String>) {
        match (template, self.reading.endpoint_url()) {
            (Template::Inline(body), _) => (Some(body.to_owned()), None),
            (Template::Stored { bucket, key }, Some(endpoint)) => {
                (None, Some(format!("{}/{bucket}/{key}", endpoint.trim_end_matches('/'))))
            }
            (Template::Stored { bucket, key }, None) => {
                (None, Some(format!("https://s3.{}.{}/{bucket}/{key}", self.region, partition(&self.region).domain)))
            }
        }
    }
}

#[async_trait]
impl Stacks for Account {
    async fn stack(&self, name: &str) -> Result<Option<Stack>> {
        match self.clients.stacks.describe_stacks().stack_name(name).send().await {
            Ok(found) => {
                found.stacks().first().map(stack).map(Some).ok_or(Error::transient("the answer names no stack"))
            }
            Err(error) if error.says("does not exist") => Ok(None),
            Err(error) => Err(error.into_error()),
        }
    }

    async fn all_stacks(&self) -> Result<Vec<Stack>> {
        let all = self
            .clients
            .stacks
            .describe_stacks()
            .into_paginator()
            .items()
            .send()
            .try_collect()
            .await
            .map_err(Fault::into_error)?;
        // A nested stack has its parent's tags, and goes with it.
        Ok(all.iter().filter(|stack| stack.parent_id().is_none()).map(stack).collect())
    }

    async fn template(&self, stack: &str) -> Result<String> {
        let found = self
            .clients
            .stacks
            .get_template()
            .stack_name(stack)
            .template_stage(sdk::TemplateStage::Original)
            .send()
            .await;
        Ok(text(found.map_err(Fault::into_error)?.template_body()))
    }

    async fn stack_groups(&self, stack: &str) -> Result<Strings> {
        let pages = self.clients.stacks.list_stack_resources().stack_name(stack).into_paginator().items().send();
        let all = pages.try_collect().await.map_err(Fault::into_error)?;
        let groups = all.iter().filter(|resource| {
            resource.resource_type() == Some(GROUP_TYPE)
                && resource.resource_status() != Some(&sdk::ResourceStatus::DeleteComplete)
        });
        Ok(groups
            .filter_map(|group| {
                Some((
                    text(group.logical_resource_id()),
                    group.physical_resource_id().filter(|id| !id.is_empty())?.to_owned(),
                ))
            })
            .collect())
    }

    /// Events come newest first, so the last failure before the operation's own start is the first.
    async fn first_failure(&self, stack: &str) -> Result<Option<String>> {
        let mut events = self.clients.stacks.describe_stack_events().stack_name(stack).into_paginator().items().send();
        let mut first = None;
        while let Some(event) = events.try_next().await.map_err(Fault::into_error)? {
            let status = event.resource_status().map_or("", sdk::ResourceStatus::as_str);
            let reason = event.resource_status_reason().unwrap_or_default();
            if event.physical_resource_id() == event.stack_id() {
                if ["CREATE_IN_PROGRESS", "UPDATE_IN_PROGRESS", "DELETE_IN_PROGRESS"].contains(&status) {
                    break;
                }
            } else if status.ends_with("_FAILED") && (first.is_none() || !reason.contains("cancelled")) {
                first =
                    Some(format!("{} ({}): {reason}", text(event.logical_resource_id()), text(event.resource_type())));
            }
        }
        Ok(first)
    }

    async fn create(&self, submission: Submission<'_>) -> Result<String> {
        let (body, url) = self.source(submission.template);
        let request = self
            .stack_writer()
            .create_stack()
            .stack_name(submission.stack)
            .set_template_body(body)
            .set_template_url(url);
        let request = request
            .set_tags(tags(submission.tags))
            .set_capabilities(capabilities())
            .enable_termination_protection(true);
        match request.client_request_token(submission.token).send().await {
            Ok(created) => Ok(text(created.stack_id())),
            Err(error) if error.is("AlreadyExistsException") || error.is("TokenAlreadyExistsException") => {
                let ours = self.stack(submission.stack).await?.filter(|stack| stack.tags == *submission.tags);
                ours.map(|stack| stack.id).ok_or_else(|| error.into_error())
            }
            Err(error) => Err(error.into_error()),
        }
    }

    async fn propose(&self, submission: Submission<'_>) -> Result<String> {
        let (body, url) = self.source(submission.template);
        let Submission { stack, token, .. } = submission;
        let request =
            self.stack_writer().create_change_set().stack_name(stack).set_template_body(body).set_template_url(url);
        let request = request
            .set_tags(tags(submission.tags))
            .set_capabilities(capabilities())
            .change_set_type(sdk::ChangeSetType::Update);
        match request.change_set_name(token).client_token(token).send().await {
            Ok(created) => Ok(text(created.id())),
            Err(error) if error.is("AlreadyExistsException") => {
                let found =
                    self.clients.stacks.describe_change_set().stack_name(stack).change_set_name(token).send().await;
                Ok(text(found.map_err(Fault::into_error)?.change_set_id()))
            }
            Err(error) => Err(error.into_error()),
        }
    }

    async fn proposal(&self, change_set: &str) -> Result<Proposal> {
        use sdk::{ChangeSetStatus as Status, ExecutionStatus as Execution};
        let mut changes = Vec::new();
        let mut next = None;
        loop {
            let page = match self
                .clients
                .stacks
                .describe_change_set()
                .change_set_name(change_set)
                .set_next_token(next)
                .send()
                .await
            {
                Err(error) if error.is("ChangeSetNotFound") => return Ok(Proposal::Taken),
                page => page.map_err(Fault::into_error)?,
            };
            let reason = page.status_reason().unwrap_or_default();
            match (page.status(), page.execution_status()) {
                (_, Some(Execution::ExecuteInProgress | Execution::ExecuteComplete | Execution::ExecuteFailed)) => {
                    return Ok(Proposal::Taken);
                }
                (Some(Status::Failed), _)
                    if reason.contains("didn't contain changes")
                        || reason.contains("No updates are to be performed") =>
                {
                    return Ok(Proposal::Empty);
                }
                (Some(Status::Failed), _) if reason.contains("EarlyValidation") => {
                    return Ok(Proposal::Failed(self.validation_failures(change_set, reason).await));
                }
                (Some(Status::Failed), _) => return Ok(Proposal::Failed(reason.to_owned())),
                (_, Some(Execution::Obsolete)) => {
                    return Ok(Proposal::Failed("someone else has updated it meanwhile".to_owned()));
                }
                (Some(Status::CreateComplete), Some(Execution::Available)) => {}
                _ => return Ok(Proposal::Pending),
            }
            changes.extend(page.changes().iter().filter_map(sdk::Change::resource_change).cloned());
            next = page.next_token;
            if next.is_none() {
                return Ok(Proposal::Ready(changes.iter().map(|it| change(it, &changes)).collect()));
            }
        }
    }

    async fn step(&self, stack: &str, step: StackStep<'_>, token: &str) -> Result<()> {
        let client = self.stack_writer();
        match step {
            StackStep::Protect(on) => done_if(
                REPEATED,
                client.update_termination_protection().stack_name(stack).enable_termination_protection(on).send().await,
            ),
            StackStep::Execute { change_set } => {
                match client.execute_change_set().change_set_name(change_set).client_request_token(token).send().await {
                    Err(error)
                        if error.is("InvalidChangeSetStatus")
                            && self.proposal(change_set).await? == Proposal::Taken =>
                    {
                        Ok(())
                    }
                    result => done_if(REPEATED, result),
                }
            }
            StackStep::Discard { change_set } => {
                done_if(REPEATED, client.delete_change_set().change_set_name(change_set).send().await)
            }
            StackStep::ContinueRollback => done_if(
                REPEATED,
                client.continue_update_rollback().stack_name(stack).client_request_token(token).send().await,
            ),
            StackStep::Rollback => {
                done_if(REPEATED, client.rollback_stack().stack_name(stack).client_request_token(token).send().await)
            }
            StackStep::Delete => {
                done_if(REPEATED, client.delete_stack().stack_name(stack).client_request_token(token).send().await)
            }
        }
    }
}
