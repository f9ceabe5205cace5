//! CloudFormation: stacks, change sets, and going back after a failure.

use std::collections::{BTreeMap, BTreeSet};

use clm_core::Strings;
use clm_core::time::{self, Alarm};
use jiff::Timestamp;
use serde_json::Value;

use super::intrinsics::{references, resolve};
use super::resources::depth;
use super::template::{GROUP, Resource, Template};
use super::{Account, Refusal, invalid};

/// A change to one of these makes a new resource.
const NAMING: [&str; 6] = ["AutoScalingGroupName", "Name", "BucketName", "RoleName", "GroupName", "GroupDescription"];

#[derive(Debug, Clone, Default)]
pub struct Stack {
    pub id: String,
    pub name: String,
    pub status: String,
    pub protected: bool,
    pub body: String,
    pub tags: Strings,
    pub outputs: Strings,
    pub resources: BTreeMap<String, Resource>,
    /// Oldest first.
    pub events: Vec<StackEvent>,
    /// When the operation under way ends.
    due: Timestamp,
    wanted: (String, Strings, Template),
}

#[derive(Debug, Clone)]
pub struct StackEvent {
    /// `None` for the stack itself, else the logical id and the type.
    pub resource: Option<(String, String)>,
    pub status: String,
    pub reason: String,
}

#[derive(Debug, Clone)]
pub struct Difference {
    pub logical_id: String,
    pub before: Option<Resource>,
    pub after: Option<Resource>,
    pub properties: Vec<String>,
}

impl Difference {
    pub fn kind(&self) -> &str {
        self.after.as_ref().or(self.before.as_ref()).map_or("", |resource| &resource.kind)
    }

    pub fn recreates(property: &str) -> bool {
        NAMING.contains(&property)
    }

    /// For a property whose own text is the same, the first resource that it refers to.
    pub fn cause(&self, property: &str) -> Option<&str> {
        let before = &self.before.as_ref()?.properties[property];
        let after = &self.after.as_ref()?.properties[property];
        references(after).into_iter().next().filter(|_| before == after)
    }

    pub fn replaces(&self) -> bool {
        self.before.is_some() && self.properties.iter().any(|property| Self::recreates(property))
    }
}

#[derive(Debug, Clone)]
pub struct ChangeSet {
    pub stack: String,
    pub differences: Vec<Difference>,
    pub executed: bool,
    wanted: (String, Strings, Template),
}

impl Stack {
    fn enter(&mut self, status: &str, due: Timestamp) {
        self.status = status.to_owned();
        self.due = due;
        self.events.push(StackEvent { resource: None, status: status.to_owned(), reason: String::new() });
    }

    fn differences(&self, tags: &Strings, template: &Template) -> Vec<Difference> {
        let written = |id: &str| self.resources.get(id).map(|resource| &resource.properties);
        let is_new = |id: &&str| written(id) != template.resources.get(*id).map(|resource| &resource.properties);
        let ids: BTreeSet<&String> = self.resources.keys().chain(template.resources.keys()).collect();
        let difference = |id: &String| {
            let before = self.resources.get(id).cloned();
            let after = template.resources.get(id).cloned();
            let of = |resource: &Option<Resource>| {
                resource.as_ref().and_then(|resource| resource.properties.as_object().cloned()).unwrap_or_default()
            };
            let old = of(&before);
            let new = of(&after);
            let keys: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
            let differs = |key: &&String| {
                old.get(*key) != new.get(*key)
                    || new.get(*key).is_some_and(|value| references(value).iter().any(is_new))
            };
            let properties: Vec<String> = keys
                .into_iter()
                .filter(differs)
                .cloned()
                .chain((self.tags != *tags).then(|| "Tags".to_owned()))
                .collect();
            (before.is_none() || after.is_none() || !properties.is_empty()).then(|| Difference {
                logical_id: id.clone(),
                before,
                after,
                properties,
            })
        };
        ids.into_iter().filter_map(difference).collect()
    }
}

impl Account {
    fn position(&self, name: &str) -> Result<usize, Refusal> {
        let found = self
            .stacks
            .iter()
            .position(|stack| stack.id == name || stack.name == name && stack.status != "DELETE_COMPLETE");
        found.map_or_else(|| invalid(format!("Stack with id {name} does not exist")), Ok)
    }

    pub fn stack(&self, name: &str) -> Result<&Stack, Refusal> {
        self.position(name).map(|at| &self.stacks[at])
    }

    fn spend(&mut self, token: &str) -> Result<(), Refusal> {
        match self.tokens.contains(token) {
            true => Err(Refusal {
                code: "TokenAlreadyExistsException",
                message: "A client request token already exists.".to_owned(),
            }),
            false => Ok(()),
        }
    }

    /// Starts an operation on a stack that is in one of the given states.
    fn begin(&mut self, name: &str, token: &str, from: &[&str], status: &str) -> Result<&mut Stack, Refusal> {
        self.spend(token)?;
        let at = self.position(name)?;
        let due = time::after(self.now, self.delays.stack);
        let stack = &mut self.stacks[at];
        if !from.contains(&stack.status.as_str()) {
            return invalid(format!("Stack:{} is in {} state and can not be updated.", stack.id, stack.status));
        }
        self.tokens.extend(Some(token.to_owned()).filter(|token| !token.is_empty()));
        stack.enter(status, due);
        Ok(stack)
    }

    pub fn create_stack(
        &mut self,
        name: &str,
        body: &str,
        tags: Strings,
        protected: bool,
        token: &str,
    ) -> Result<String, Refusal> {
        self.spend(token)?;
        if self.stack(name).is_ok() {
            return Err(Refusal { code: "AlreadyExistsException", message: format!("Stack [{name}] already exists") });
        }
        let wanted = (body.to_owned(), tags.clone(), Template::read(body)?);
        let id =
            format!("arn:aws:cloudformation:eu-central-1:{}:stack/{name}/{}", self.id.clone(), self.next_id("stack"));
        self.stacks.push(Stack {
            id: id.clone(),
            name: name.to_owned(),
            protected,
            body: body.to_owned(),
            tags,
            wanted,
            ..Stack::default()
        });
        self.begin(&id, token, &[""], "CREATE_IN_PROGRESS").map(|_| id)
    }

    pub fn create_change_set(&mut self, stack: &str, name: &str, body: &str, tags: Strings) -> Result<String, Refusal> {
        let stack = self.stack(stack)?;
        let template = Template::read(body)?;
        if !UPDATABLE.contains(&stack.status.as_str()) {
            return invalid(format!("Stack:{} is in {} state and can not be updated.", stack.id, stack.status));
        }
        let mut differences = stack.differences(&tags, &template);
        if differences.is_empty() && template.outputs != stack.wanted.2.outputs {
            differences.push(Difference {
                logical_id: String::new(),
                before: None,
                after: None,
                properties: Vec::new(),
            });
        }
        let id = format!("arn:aws:cloudformation:eu-central-1:{}:changeSet/{name}", self.id);
        let change_set = ChangeSet {
            stack: stack.id.clone(),
            differences,
            executed: false,
            wanted: (body.to_owned(), tags, template),
        };
        self.change_sets.entry(id.clone()).or_insert(change_set);
        Ok(id)
    }

    pub fn change_set(&self, id: &str) -> Result<&ChangeSet, Refusal> {
        self.change_sets
            .get(id)
            .ok_or(Refusal { code: "ChangeSetNotFound", message: format!("ChangeSet [{id}] does not exist") })
    }

    pub fn execute_change_set(&mut self, id: &str, token: &str) -> Result<(), Refusal> {
        self.spend(token)?;
        let change_set = self.change_set(id)?.clone();
        if change_set.executed || change_set.differences.is_empty() {
            return Err(Refusal {
                code: "InvalidChangeSetStatus",
                message: format!("ChangeSet [{id}] cannot be executed in its current status"),
            });
        }
        self.begin(&change_set.stack, token, &UPDATABLE, "UPDATE_IN_PROGRESS")?.wanted = change_set.wanted.clone();
        self.change_sets.retain(|_, other| other.stack != change_set.stack);
        self.change_sets.insert(id.to_owned(), ChangeSet { executed: true, ..change_set });
        Ok(())
    }

    pub fn protect_stack(&mut self, name: &str, protected: bool) -> Result<(), Refusal> {
        self.position(name).map(|at| self.stacks[at].protected = protected)
    }

    pub fn continue_rollback(&mut self, name: &str, token: &str) -> Result<(), Refusal> {
        self.begin(name, token, &["UPDATE_ROLLBACK_FAILED"], "UPDATE_ROLLBACK_IN_PROGRESS").map(drop)
    }

    pub fn roll_back(&mut self, name: &str, token: &str) -> Result<(), Refusal> {
        self.begin(name, token, &["UPDATE_FAILED"], "UPDATE_ROLLBACK_IN_PROGRESS").map(drop)
    }

    /// Puts a stack in a state that only someone else's doing leads to.
    pub fn force_status(&mut self, name: &str, status: &str) -> Result<(), Refusal> {
        let due = time::after(self.now, self.delays.stack);
        self.position(name).map(|at| self.stacks[at].enter(status, due))
    }

    pub fn delete_stack(&mut self, name: &str, token: &str) -> Result<(), Refusal> {
        match self.stack(name) {
            Ok(stack) if stack.protected => {
                invalid(format!("Stack [{}] cannot be deleted while TerminationProtection is enabled", stack.name))
            }
            Ok(stack) if !["DELETE_IN_PROGRESS", "DELETE_COMPLETE"].contains(&stack.status.as_str()) => {
                let from = [
                    &UPDATABLE[..],
                    &["ROLLBACK_COMPLETE", "ROLLBACK_FAILED", "CREATE_FAILED", "DELETE_FAILED", "REVIEW_IN_PROGRESS"],
                ]
                .concat();
                self.begin(name, token, &from, "DELETE_IN_PROGRESS").map(drop)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn advance_stacks(&mut self, alarm: &mut Alarm) {
        for at in 0..self.stacks.len() {
            let is_busy =
                |stack: &Stack| stack.status.ends_with("_IN_PROGRESS") && stack.status != "REVIEW_IN_PROGRESS";
            if !is_busy(&self.stacks[at]) || !alarm.reached(self.stacks[at].due) {
                continue;
            }
            let mut stack = self.stacks[at].clone();
            let next = match stack.status.clone().as_str() {
                "CREATE_IN_PROGRESS" if self.realise(&mut stack, "CREATE_FAILED") => "CREATE_COMPLETE",
                "CREATE_IN_PROGRESS" => "ROLLBACK_IN_PROGRESS",
                "ROLLBACK_IN_PROGRESS" => "ROLLBACK_COMPLETE",
                "UPDATE_IN_PROGRESS" if self.realise(&mut stack, "UPDATE_FAILED") => "UPDATE_COMPLETE",
                "UPDATE_IN_PROGRESS" => "UPDATE_ROLLBACK_IN_PROGRESS",
                "UPDATE_ROLLBACK_IN_PROGRESS" if self.faults.rollbacks_fail => "UPDATE_ROLLBACK_FAILED",
                "UPDATE_ROLLBACK_IN_PROGRESS" => "UPDATE_ROLLBACK_COMPLETE",
                "DELETE_IN_PROGRESS" if self.dismantle(&mut stack) => "DELETE_COMPLETE",
                "DELETE_IN_PROGRESS" => "DELETE_FAILED",
                _ => "UPDATE_COMPLETE",
            };
            stack.enter(next, time::after(self.now, self.delays.stack));
            if is_busy(&stack) {
                alarm.reached(stack.due);
            }
            self.stacks[at] = stack;
        }
    }

    /// Makes the wanted resources, or none of them.
    fn realise(&mut self, stack: &mut Stack, failed: &str) -> bool {
        let (body, tags, template) = stack.wanted.clone();
        let mut differences = stack.differences(&tags, &template);
        differences.sort_by_cached_key(|difference| depth(&difference.logical_id, &template.resources));
        let complaint = |difference: &Difference| match &difference.after {
            _ if self.faults.failing_resource.as_ref() == Some(&difference.logical_id) => {
                Some("The resource is set up to fail".to_owned())
            }
            Some(after) if after.kind == GROUP => super::Group::complaint(&after.properties),
            _ => None,
        };
        if let Some((culprit, reason)) =
            differences.iter().find_map(|difference| Some((difference, complaint(difference)?)))
        {
            let event = |of: &Difference, reason: &str| StackEvent {
                resource: Some((of.logical_id.clone(), of.kind().to_owned())),
                status: failed.to_owned(),
                reason: reason.to_owned(),
            };
            stack.events.push(event(culprit, &reason));
            stack.events.extend(
                differences
                    .iter()
                    .filter(|other| other.logical_id != culprit.logical_id)
                    .map(|other| event(other, "Resource update cancelled")),
            );
            return false;
        }
        for difference in differences {
            let replaces = difference.replaces();
            let Difference { logical_id, mut before, after, properties } = difference;
            if let Some(old) = before.take_if(|_| replaces || after.is_none()) {
                // What cannot be cleaned up after an update is left behind.
                self.destroy(&old).ok();
                stack.resources.remove(&logical_id);
            }
            let Some(mut resource) = after else { continue };
            resource.physical_id = before
                .as_ref()
                .map_or_else(|| self.next_id(&format!("{}-{logical_id}", stack.name)), |old| old.physical_id.clone());
            let resolved = resolve(&resource.properties, &|id, attribute| self.attribute(stack, id, attribute));
            self.make(&resource, &resolved, &stack.id, &tags, properties == ["Tags"]);
            stack.resources.insert(logical_id, resource);
        }
        let output = |value: &Value| {
            resolve(value, &|id, attribute| self.attribute(stack, id, attribute))
                .as_str()
                .unwrap_or_default()
                .to_owned()
        };
        stack.outputs = template.outputs.iter().map(|(name, value)| (name.clone(), output(value))).collect();
        stack.body = body;
        stack.tags = tags;
        true
    }
}

const UPDATABLE: [&str; 3] = ["CREATE_COMPLETE", "UPDATE_COMPLETE", "UPDATE_ROLLBACK_COMPLETE"];
