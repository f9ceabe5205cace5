//! The simulated account behind the engine's cloud ports.

use std::collections::BTreeMap;

use async_trait::async_trait;
use clm_core::Strings;
use clm_core::roll::groups::{Balancing, Group, GroupChange, Instance, Process};
use clm_core::secret::Secret;
use clm_core::stack::{Change, Effect, GROUP_TYPE, INLINE_LIMIT, Stack};
use clm_engine::ports::*;
use clm_render::{Certificate, InstanceType, Network, Subnet, Vpc};

use crate::World;
use crate::aws::{self, Account, Refusal, Target, ZONES};

const LEDGER_TAG: &str = "clm/ledger";
const AUTOSCALER_TAG: &str = "k8s.io/cluster-autoscaler/enabled";

pub fn refused(refusal: Refusal) -> Error {
    Error::new(
        if refusal.message.contains("_IN_PROGRESS state") || refusal.message.contains("is in use") {
            Kind::Conflict
        } else {
            Kind::Permanent
        },
        refusal.message,
    )
}

fn stack(stack: &aws::Stack) -> Stack {
    let aws::Stack { id, name, status, protected, tags, outputs, .. } = stack.clone();
    Stack { id, name, status, reason: String::new(), protected, tags, outputs }
}

fn body(account: &Account, template: Template) -> Result<String> {
    match template {
        Template::Inline(body) if body.len() <= INLINE_LIMIT => Ok(body.to_owned()),
        Template::Inline(_) => Err(Error::permanent("the template is too long for a request")),
        Template::Stored { bucket, key } => {
            let stored = account
                .buckets
                .get(bucket)
                .and_then(|objects| objects.get(key))
                .ok_or(Error::permanent("the template is not in S3"))?;
            Ok(String::from_utf8_lossy(stored).into_owned())
        }
    }
}

fn group(account: &Account, group: &aws::Group) -> Result<Group> {
    let data = |(template, version): &(String, usize)| account.launch_data(template, *version);
    let instance = |instance: &aws::Instance| Instance {
        id: instance.id.clone(),
        zone: instance.zone.clone(),
        configuration: format!("{:?}", instance.template),
        current: data(&instance.template) == data(&group.template) && group.zones.contains(&instance.zone),
        is_spot: instance.spot,
        in_service: instance.in_service,
        balancing: match instance.target {
            _ if !group.is_balanced() => Balancing::Unused,
            Target::Unregistered => Balancing::Out,
            Target::Initial => Balancing::Unhealthy,
            Target::Healthy => Balancing::Healthy,
            Target::Draining => Balancing::Leaving,
        },
        launched: instance.launched,
    };
    Ok(Group {
        name: group.name.clone(),
        logical_id: String::new(),
        min: group.min,
        max: group.max,
        desired: group.desired,
        zones: group.zones.clone(),
        market: clm_core::roll::groups::Market {
            on_demand_base: group.on_demand_base,
            on_demand_percent: group.mixed.as_ref().map_or(100, |(_, percent)| *percent),
        },
        instances: group.instances.iter().map(instance).collect(),
        suspended: Process::ALL.into_iter().filter(|process| group.suspended.contains(process.as_str())).collect(),
        autoscaled: group.tags.contains_key(AUTOSCALER_TAG),
        ledger: group
            .tags
            .get(LEDGER_TAG)
            .map(|tag| tag.parse())
            .transpose()
            .map_err(Error::permanent)?
            .unwrap_or_default(),
        launch_failure: group.launch_failure.clone().filter(|_| (group.instances.len() as u32) < group.desired),
    })
}

#[async_trait]
impl Stacks for World {
    async fn stack(&self, name: &str) -> Result<Option<Stack>> {
        self.read(|state| Ok(state.aws.stack(name).ok().map(stack))).await
    }

    async fn all_stacks(&self) -> Result<Vec<Stack>> {
        self.read(|state| {
            Ok(state.aws.stacks.iter().filter(|stack| stack.status != "DELETE_COMPLETE").map(stack).collect())
        })
        .await
    }

    async fn template(&self, stack: &str) -> Result<String> {
        self.read(|state| Ok(state.aws.stack(stack).map_err(refused)?.body.clone())).await
    }

    async fn stack_groups(&self, stack: &str) -> Result<Strings> {
        self.read(|state| {
            let groups = state
                .aws
                .stack(stack)
                .map_err(refused)?
                .resources
                .iter()
                .filter(|(_, resource)| resource.kind == GROUP_TYPE);
            Ok(groups.map(|(id, resource)| (id.clone(), resource.physical_id.clone())).collect())
        })
        .await
    }

    async fn first_failure(&self, stack: &str) -> Result<Option<String>> {
        self.read(|state| {
            let mut events = state
                .aws
                .stack(stack)
                .map_err(refused)?
                .events
                .iter()
                .rev()
                .filter(|event| !event.reason.contains("cancelled"));
            Ok(events
                .find_map(|event| event.resource.as_ref().map(|(id, kind)| format!("{id} ({kind}): {}", event.reason))))
        })
        .await
    }

    async fn create(&self, Submission { stack, template, tags, token }: Submission<'_>) -> Result<String> {
        self.write(format!("create {stack}"), |state| {
            match state.aws.create_stack(stack, &body(&state.aws, template)?, tags.clone(), true, token) {
                Err(refusal) if refusal.code.contains("AlreadyExists") => {
                    Ok(state.aws.stack(stack).map_err(refused)?.id.clone())
                }
                created => created.map_err(refused),
            }
        })
        .await
    }

    async fn propose(&self, Submission { stack, template, tags, token }: Submission<'_>) -> Result<String> {
        self.write(format!("propose {stack}"), |state| {
            state.aws.create_change_set(stack, token, &body(&state.aws, template)?, tags.clone()).map_err(refused)
        })
        .await
    }

    async fn proposal(&self, change_set: &str) -> Result<Proposal> {
        let change = |difference: &aws::Difference| Change {
            logical_id: difference.logical_id.clone(),
            physical_id: difference.before.as_ref().map(|before| before.physical_id.clone()).unwrap_or_default(),
            resource_type: difference.kind().to_owned(),
            effect: match (&difference.before, &difference.after) {
                (None, _) => Effect::Add,
                (_, None) => Effect::Remove,
                _ if difference.replaces() => Effect::Replace,
                _ => Effect::Modify,
            },
            properties: difference.properties.clone(),
            values: Vec::new(),
        };
        self.read(|state| {
            Ok(match state.aws.change_set(change_set) {
                Ok(found) if found.differences.is_empty() => Proposal::Empty,
                Ok(found) if !found.executed => Proposal::Ready(found.differences.iter().map(change).collect()),
                _ => Proposal::Taken,
            })
        })
        .await
    }

    async fn step(&self, stack: &str, step: StackStep<'_>, token: &str) -> Result<()> {
        self.write(format!("{step:?} {stack}"), |state| {
            let result = match step {
                StackStep::Protect(on) => state.aws.protect_stack(stack, on),
                StackStep::Execute { change_set } => state.aws.execute_change_set(change_set, token),
                StackStep::Discard { change_set } => {
                    state.aws.change_sets.remove(change_set).map_or(Ok(()), |_| Ok(()))
                }
                StackStep::ContinueRollback => state.aws.continue_rollback(stack, token),
                StackStep::Rollback => state.aws.roll_back(stack, token),
                StackStep::Delete => state.aws.delete_stack(stack, token),
            };
            result.or_else(
                |refusal| if refusal.code == "TokenAlreadyExistsException" { Ok(()) } else { Err(refused(refusal)) },
            )
        })
        .await
    }
}

#[async_trait]
impl Groups for World {
    async fn groups(&self, names: &[String]) -> Result<Vec<Group>> {
        let stale = self.stale_groups();
        self.read(|state| {
            let all = stale.as_ref().unwrap_or(&state.aws.groups);
            names.iter().filter_map(|name| all.get(name)).map(|found| group(&state.aws, found)).collect()
        })
        .await
    }

    async fn groups_with_tag(&self, key: &str) -> Result<BTreeMap<String, Strings>> {
        self.read(|state| {
            let tagged = state.aws.groups.values().filter(|group| group.tags.contains_key(key));
            Ok(tagged.map(|group| (group.name.clone(), group.tags.clone())).collect())
        })
        .await
    }

    async fn change(&self, group: &str, change: &GroupChange) -> Result<()> {
        let apply = |aws: &mut Account| {
            let found = aws.group(group)?;
            match change {
                GroupChange::Record(ledger) if ledger.is_empty() => drop(found.tags.remove(LEDGER_TAG)),
                GroupChange::Record(ledger) => drop(found.tags.insert(LEDGER_TAG.to_owned(), ledger.to_string())),
                GroupChange::SetAutoscaled(true) => {
                    drop(found.tags.insert(AUTOSCALER_TAG.to_owned(), "true".to_owned()))
                }
                GroupChange::SetAutoscaled(false) => drop(found.tags.remove(AUTOSCALER_TAG)),
                GroupChange::SetBounds { min, max } => found.set_bounds(*min, *max)?,
                GroupChange::SetDesired(size) => found.set_desired(*size)?,
                GroupChange::Suspend(process) => found.suspended.extend([process.as_str().to_owned()]),
                GroupChange::Resume(process) => found.suspended.retain(|name| name != process.as_str()),
                GroupChange::Deregister { instance } => aws.set_registered(instance, false),
                GroupChange::Register { instance } => aws.set_registered(instance, true),
                GroupChange::Terminate { instance, decrement } => aws.terminate(instance, *decrement, "clm")?,
            }
            Ok(())
        };
        self.write(format!("{change:?} {group}"), |state| {
            apply(&mut state.aws).map_err(|refusal: Refusal| Error::new(Kind::Conflict, refusal.message))
        })
        .await
    }

    async fn was_lost(&self, group: &str, instance: &str) -> Result<bool> {
        self.read(|state| Ok(state.aws.departures(group).any(|it| it.instance == instance && it.shrank_to.is_none())))
            .await
    }

    async fn sick_zones(&self) -> Result<BTreeMap<String, String>> {
        self.read(|state| {
            Ok(state.aws.faults.impaired_zones.iter().map(|zone| (zone.clone(), "impaired".to_owned())).collect())
        })
        .await
    }
}

#[async_trait]
impl Discovery for World {
    async fn network(&self, _items: &Strings) -> Result<Network> {
        let subnets = ZONES
            .map(|zone| Subnet { id: format!("subnet-{zone}"), zone: zone.to_owned(), ..Subnet::default() })
            .into();
        let vpc = Vpc { id: "vpc-1".to_owned(), ipv4_cidr: "10.0.0.0/16".to_owned(), ..Vpc::default() };
        self.read(|_| Ok(Network { vpc, subnets, zones: ZONES.map(str::to_owned).into() })).await
    }

    async fn certificates(&self) -> Result<Vec<Certificate>> {
        self.read(|_| Ok(Vec::new())).await
    }

    async fn image(&self, _owner: &str, name: &str) -> Result<String> {
        self.read(|_| Ok(format!("ami-{name}"))).await
    }

    async fn instance_type(&self, _name: &str) -> Result<InstanceType> {
        Err(Error::permanent("instance types are not modelled"))
    }

    async fn key_arn(&self, alias: &str) -> Result<String> {
        self.read(|_| Ok(format!("arn:aws:kms:::{alias}"))).await
    }

    async fn control_plane(&self, name: &str) -> Result<Option<ManagedControlPlane>> {
        self.read(|state| Ok(crate::eks_port::control_plane(&state.aws, name))).await
    }
}

/// A ciphertext is its plaintext backwards.
#[async_trait]
impl Storage for World {
    async fn ensure_bucket(&self, bucket: &str) -> Result<()> {
        self.write(format!("bucket {bucket}"), |state| {
            state.aws.buckets.entry(bucket.to_owned()).or_default();
            Ok(())
        })
        .await
    }

    async fn has_object(&self, bucket: &str, key: &str) -> Result<bool> {
        self.read(|state| Ok(state.aws.buckets.get(bucket).is_some_and(|objects| objects.contains_key(key)))).await
    }

    async fn put_object(&self, bucket: &str, key: &str, bytes: &[u8]) -> Result<()> {
        self.write(format!("put {key}"), |state| {
            state
                .aws
                .buckets
                .get_mut(bucket)
                .ok_or(Error::permanent("NoSuchBucket"))?
                .insert(key.to_owned(), bytes.to_vec());
            Ok(())
        })
        .await
    }

    async fn encrypt(&self, _key: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        self.read(|_| Ok(bytes.iter().rev().copied().collect())).await
    }

    async fn decrypt(&self, ciphertext: &[u8]) -> Result<Secret> {
        self.read(|_| Ok(ciphertext.iter().rev().map(|byte| char::from(*byte)).collect::<String>().into())).await
    }
}
