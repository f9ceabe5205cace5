//! Updates a working stack through a change set, and never lets it terminate what should have been drained.

use std::collections::BTreeMap;
use std::time::Duration;

use clm_core::list_briefly;
use clm_core::stack::{Change, GROUP_TYPE, Purpose, Stack, StackSpec, without_desired_capacity};
use clm_core::waiting::Reason;
use clm_render::{MachineSpec, PoolSpec};

use super::Infrastructure;
use super::stacks::new_token;
use crate::TaskError;
use crate::ports::{Proposal, StackStep};

const CHANGE_SET_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// With one of these, the same text can mean something else than last time.
const LATE_BOUND: [&str; 4] = ["{{resolve:", "AWS::SSM::Parameter::", "AWS::Include", "AWS::CloudFormation::Stack"];

pub enum Prepared {
    /// The stack is as it should be.
    Done(Stack),
    Pending(ChangeSet),
}

/// It is to be executed or discarded.
pub struct ChangeSet {
    pub stack: Stack,
    pub id: String,
    pub risks: Risks,
    changes: Vec<Change>,
}

/// What a stack's changes would do to machines.
pub struct Risks {
    /// Each with the logical id of its resource.
    pub hazards: Vec<(String, String)>,
    /// The lower `MaxSize` of each group that gets one, by logical id.
    pub limits: BTreeMap<String, u32>,
    /// A group has to be readied: it gets other zones, or is halfway through a change of its size.
    pub unready: bool,
}

impl Infrastructure<'_> {
    /// The template that the stack has, and the one to update it with. `None` if it needs no update.
    pub async fn new_template(
        &self,
        stack: &Stack,
        spec: &StackSpec,
        pool: Option<&PoolSpec>,
    ) -> Result<Option<(String, String)>, TaskError> {
        let deployed = self.template(stack).await?;
        let mut body = without_desired_capacity(&spec.body);
        if let Some(MachineSpec::Stack { user_data: Some(user_data), .. }) = pool.map(|pool| &pool.machines)
            && let Some(same) = user_data.as_deployed_in(&deployed)
        {
            body = body.replace(&user_data.encoded, same);
        }
        let is_same = without_desired_capacity(&deployed).trim() == body.trim() && stack.tags == spec.tags;
        Ok((!is_same || LATE_BOUND.iter().any(|word| body.contains(word))).then_some((deployed, body)))
    }

    /// Gives the change set's id.
    pub async fn propose(&self, spec: &StackSpec, body: &str) -> Result<String, TaskError> {
        let cloud = self.cloud;
        let token = new_token();
        let key = self.store(body).await?;
        let submission = self.submission(spec, body, key.as_deref(), &token);
        self.task.write(format!("update stack {} from {}", spec.name, spec.origin), || cloud.propose(submission)).await
    }

    async fn proposal(&self, spec: &StackSpec, change_set: &str) -> Result<Proposal, TaskError> {
        let cloud = self.cloud;
        self.task.read(format!("read the changes to stack {}", spec.name), || cloud.proposal(change_set)).await
    }

    /// `None` if it would change nothing.
    pub async fn proposed(&self, spec: &StackSpec, change_set: &str) -> Result<Option<Vec<Change>>, TaskError> {
        let look = || async {
            let found = Some(self.proposal(spec, change_set).await?).filter(|found| *found != Proposal::Pending);
            Ok(found.ok_or(format!("the changes to stack {} are being worked out", spec.name)))
        };
        match self.task.until(Reason::Stack, CHANGE_SET_TIMEOUT, look).await? {
            Proposal::Ready(changes) => Ok(Some(changes)),
            Proposal::Failed(reason) => {
                Err(format!("cannot update stack {} from {}: {reason}", spec.name, spec.origin).into())
            }
            Proposal::Empty => Ok(None),
            _ => Err(format!("someone else executed or deleted the change set of stack {}", spec.name).into()),
        }
    }

    /// Also after a cancellation. One that stays behind does no harm, and the next update clears it.
    pub async fn discard(&self, stack: &Stack, change_set: &str) {
        if self.task.fence.is_open()
            && let Err(error) = self.cloud.step(&stack.id, StackStep::Discard { change_set }, &new_token()).await
        {
            tracing::debug!("cannot delete change set {change_set}: {error}");
        }
    }

    pub(super) async fn prepare_update(
        &self,
        stack: Stack,
        spec: &StackSpec,
        purpose: Purpose,
        pool: Option<&PoolSpec>,
    ) -> Result<Prepared, TaskError> {
        let Some((_, body)) = self.new_template(&stack, spec, pool).await? else { return Ok(Prepared::Done(stack)) };
        let id = self.propose(spec, &body).await?;
        let vet = async {
            let Some(changes) = self.proposed(spec, &id).await? else { return Ok(None) };
            let risks = self.weigh(&stack, spec, purpose, pool, &changes).await?;
            if let Some(warning) = self.check_hazards(&stack, &risks)? {
                self.task.warn(warning);
            }
            self.task.checkpoint().await.map(|()| Some((changes, risks)))
        };
        match vet.await {
            Ok(Some((changes, risks))) => Ok(Prepared::Pending(ChangeSet { stack, id, changes, risks })),
            unused => {
                self.discard(&stack, &id).await;
                unused.map(|_| Prepared::Done(stack))
            }
        }
    }

    pub async fn execute(
        &self,
        spec: &StackSpec,
        ChangeSet { stack, id, changes, .. }: ChangeSet,
    ) -> Result<Stack, TaskError> {
        let task = self.task;
        let change_set = &id;
        self.stack_step(&stack, "update", StackStep::Execute { change_set }).await?;
        task.did(format_args!(
            "updating stack {}: {}",
            spec.name,
            list_briefly(changes.iter().map(|change| &change.logical_id))
        ));
        // Until the change set is under way, the stack still shows the status of its last operation.
        let begun = || async {
            match self.proposal(spec, change_set).await? {
                Proposal::Taken => Ok(Ok(())),
                Proposal::Failed(reason) => Err(format!("cannot update stack {}: {reason}", spec.name).into()),
                _ => Ok(Err(format!("the update of stack {} has yet to begin", spec.name))),
            }
        };
        task.until(Reason::Stack, CHANGE_SET_TIMEOUT, begun).await?;
        match self.settled(&stack.id).await? {
            Some(stack) if stack.status == "UPDATE_COMPLETE" => Ok(stack),
            Some(stack) => Err(self.failure(&stack).await?.into()),
            None => Err(format!("stack {} was deleted during its update", spec.name).into()),
        }
    }

    pub async fn weigh(
        &self,
        stack: &Stack,
        spec: &StackSpec,
        purpose: Purpose,
        pool: Option<&PoolSpec>,
        changes: &[Change],
    ) -> Result<Risks, TaskError> {
        let touches_groups = changes.iter().any(|change| change.resource_type == GROUP_TYPE);
        let groups = if touches_groups { self.groups_of(stack).await? } else { Vec::new() };
        let mut hazards = Vec::new();
        let mut limits = BTreeMap::new();
        let mut unready = false;
        for change in changes {
            let group = groups.iter().find(|group| group.logical_id == change.logical_id);
            // A group that the answer left out is not known to be empty.
            let populated = group.is_none_or(|group| group.desired > 0 || !group.instances.is_empty());
            let mut note = |hazard: String| hazards.push((change.logical_id.clone(), hazard));
            change.hazard(&spec.outline, purpose, populated).into_iter().for_each(&mut note);
            let Some((group, outline)) = group.zip(spec.outline.groups.get(&change.logical_id)) else { continue };
            let had = group.market;
            let gets = outline.market.unwrap_or(group.market);
            if had.on_demand_among(group.desired) != gets.on_demand_among(group.desired) {
                note(format!(
                    "AWS would replace instances of {} without draining them, to change how many are on demand; \
                    add a pool with the new settings, and remove this one",
                    group.logical_id
                ));
            }
            unready |= populated
                && change.properties.iter().any(|name| name == "VPCZoneIdentifier" || name == "AvailabilityZones");
            // Afterwards, a minimum that is still raised could not be told from the one that the stack has set.
            unready |= group.ledger.min.is_some() && change.properties.iter().any(|name| name == "MinSize");
            let resizes = change.properties.iter().any(|name| name == "MaxSize");
            let original_max = if resizes { None } else { group.ledger.max.map(|moved| moved.from) };
            match outline.max_size.or(original_max) {
                Some(limit) if limit < group.coming_max() && pool.is_some() => {
                    limits.extend([(group.logical_id.clone(), limit)])
                }
                Some(limit) if limit < group.desired => {
                    note(format!("it would shrink {} without draining it", group.logical_id))
                }
                None if resizes && populated => {
                    note(format!("the new MaxSize of {} is computed, and may be below its size", group.logical_id))
                }
                _ => {}
            }
        }
        Ok(Risks { hazards, limits, unready })
    }

    /// Refuses changes that would lose machines. Where the operator has allowed them, it gives a warning.
    pub fn check_hazards(&self, stack: &Stack, risks: &Risks) -> Result<Option<String>, TaskError> {
        let what = format!("the update of stack {}", stack.name);
        let resource = |id: &String| format!("{}/{id}", stack.name);
        let refused: Vec<_> =
            risks.hazards.iter().filter(|(id, _)| !self.update.allows_hazard(&resource(id))).collect();
        if !refused.is_empty() {
            // Those that are allowed already have to stay so.
            let mut resources: Vec<String> = risks.hazards.iter().map(|(id, _)| resource(id)).collect();
            resources.dedup();
            return Err(self.update.refusal(&what, &list_briefly(refused.iter().map(|(_, why)| why)), &resources));
        }
        let hazards = list_briefly(risks.hazards.iter().map(|(_, why)| why));
        Ok((!hazards.is_empty()).then(|| format!("allow_destructive_changes lets {what} go on, although {hazards}")))
    }
}
