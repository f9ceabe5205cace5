//! Auto Scaling groups.

use std::collections::BTreeMap;

use async_trait::async_trait;
use aws_sdk_autoscaling::types::{Activity, AutoScalingGroup, Filter, LifecycleState, ScalingActivityStatusCode, Tag};
use aws_sdk_ec2::types::AvailabilityZoneState;
use clm_core::Strings;
use clm_core::roll::groups::{Group, GroupChange, Instance, Process};
use clm_engine::ports::{Error, Groups, Kind, Result};
use jiff::Timestamp;

use crate::account::Account;
use crate::errors::Fault;
use crate::launch::{Resolved, configuration, market};
use crate::text;

const LEDGER_TAG: &str = "clm/ledger";
const AUTOSCALER_TAG: &str = "k8s.io/cluster-autoscaler/enabled";
const TERMINATING: &str = "Terminating EC2 instance: ";
const NAMES_AT_ONCE: usize = 50;

/// The autoscaler, an operator or Spot can change a group between our reading and our write. Reading again sorts it out.
fn outcome<T, E: Fault>(result: std::result::Result<T, E>) -> Result<()> {
    result.map(drop).map_err(|error| {
        if error.is("ValidationError") {
            Error { kind: Kind::Conflict, ..error.into_error() }
        } else {
            error.into_error()
        }
    })
}

/// The cause is prose. Words that are not known here count as no loss, which at worst keeps a machine too many.
fn is_loss(activities: &[Activity], instance: &str) -> bool {
    let is_its = |it: &&Activity| it.description().and_then(|what| what.strip_prefix(TERMINATING)) == Some(instance);
    let says = |words: &str| activities.iter().filter(is_its).filter_map(Activity::cause).any(|it| it.contains(words));
    says("was taken out of service in response to") && !says("capacity from")
}

impl Account {
    async fn group(&self, group: &AutoScalingGroup, resolved: &mut Resolved) -> Result<Group> {
        let name = group.auto_scaling_group_name().unwrap_or_default();
        let state = |instance: &aws_sdk_autoscaling::types::Instance| {
            instance.lifecycle_state().map_or("", LifecycleState::as_str).to_owned()
        };
        if let Some(aside) = group.instances().iter().find(|instance| state(instance).contains("Standby")) {
            let id = aside.instance_id().unwrap_or_default();
            return Err(Error::permanent(format!(
                "instance {id} of group {name} is on standby; return it to service, or detach it"
            )));
        }
        let members: Vec<_> = group
            .instances()
            .iter()
            .filter(|it| !["Terminat", "Detach", "Warmed"].iter().any(|word| state(it).starts_with(word)))
            .collect();
        let births =
            self.births(&members.iter().filter_map(|instance| instance.instance_id()).collect::<Vec<_>>()).await?;
        let standings = self.standings(name, group.load_balancer_names(), group.target_group_arns()).await?;
        let mut instances = Vec::new();
        for member in members {
            let id = member.instance_id().unwrap_or_default();
            instances.push(Instance {
                id: id.to_owned(),
                zone: member.availability_zone().unwrap_or_default().to_owned(),
                configuration: configuration(member),
                current: self.is_current(group, member, births.get(id), resolved).await?,
                // One that is too new to be listed is not counted on for the on-demand base.
                is_spot: births.get(id).is_none_or(|birth| birth.spot),
                in_service: state(member) == "InService"
                    && member.health_status().is_some_and(|health| health.eq_ignore_ascii_case("healthy")),
                balancing: standings.of(id),
                launched: births.get(id).map_or_else(Timestamp::now, |birth| birth.at),
            });
        }
        instances.sort_by(|a, b| a.id.cmp(&b.id));

        let size = |size: Option<i32>| {
            size.and_then(|size| u32::try_from(size).ok())
                .ok_or_else(|| Error::transient(format!("the answer lacks the size of group {name}")))
        };
        let tag = |key: &str| {
            group.tags().iter().find(|tag| tag.key() == Some(key)).map(|tag| tag.value().unwrap_or_default())
        };
        let ledger = tag(LEDGER_TAG)
            .map(str::parse)
            .transpose()
            .map_err(|fault| Error::permanent(format!("tag {LEDGER_TAG} of group {name}: {fault}")))?;
        let is_suspended = |process: &Process| {
            group.suspended_processes().iter().any(|it| it.process_name() == Some(process.as_str()))
        };
        let desired = size(group.desired_capacity())?;
        if group.instances().iter().any(|instance| instance.weighted_capacity().is_some_and(|weight| weight != "1")) {
            return Err(Error::permanent(format!(
                "group {name} has instance weights, and clm counts machines; remove the weights"
            )));
        }
        Ok(Group {
            name: name.to_owned(),
            logical_id: String::new(),
            min: size(group.min_size())?,
            max: size(group.max_size())?,
            desired,
            zones: group.availability_zones().to_vec(),
            market: market(group).unwrap_or_default(),
            suspended: Process::ALL.into_iter().filter(is_suspended).collect(),
            autoscaled: tag(AUTOSCALER_TAG).is_some(),
            ledger: ledger.unwrap_or_default(),
            launch_failure: if (instances.len() as u32) < desired { self.launch_failure(name).await? } else { None },
            instances,
        })
    }

    /// The newest first.
    async fn activities(&self, group: &str, most: i32) -> Result<Vec<Activity>> {
        let request = self.clients.groups.describe_scaling_activities().auto_scaling_group_name(group);
        Ok(request.max_records(most).send().await.map_err(Fault::into_error)?.activities.unwrap_or_default())
    }

    async fn launch_failure(&self, group: &str) -> Result<Option<String>> {
        let found = self.activities(group, 10).await?;
        let last =
            found.iter().find(|activity| activity.description().is_some_and(|what| what.starts_with("Launching")));
        let failed = last.filter(|last| {
            matches!(last.status_code(), Some(ScalingActivityStatusCode::Failed | ScalingActivityStatusCode::Cancelled))
        });
        Ok(failed.map(|failed| failed.status_message().unwrap_or("no reason is given").to_owned()))
    }

    async fn set_tag(&self, group: &str, key: &str, value: Option<String>) -> Result<()> {
        let tag = Tag::builder().resource_type("auto-scaling-group").resource_id(group).key(key);
        match value {
            Some(value) => outcome(
                self.clients
                    .group_writer
                    .create_or_update_tags()
                    .tags(tag.value(value).propagate_at_launch(false).build())
                    .send()
                    .await,
            ),
            None => outcome(self.clients.group_writer.delete_tags().tags(tag.build()).send().await),
        }
    }
}

#[async_trait]
impl Groups for Account {
    async fn groups(&self, names: &[String]) -> Result<Vec<Group>> {
        let mut groups = Vec::new();
        let mut resolved = Resolved::new();
        // No names at all would ask for every group there is.
        for chunk in names.chunks(NAMES_AT_ONCE) {
            let pages = self
                .clients
                .groups
                .describe_auto_scaling_groups()
                .set_auto_scaling_group_names(Some(chunk.to_vec()))
                .into_paginator()
                .items()
                .send();
            for group in pages.try_collect().await.map_err(Fault::into_error)? {
                groups.push(self.group(&group, &mut resolved).await?);
            }
        }
        Ok(groups)
    }

    async fn groups_with_tag(&self, key: &str) -> Result<BTreeMap<String, Strings>> {
        let request = self
            .clients
            .groups
            .describe_auto_scaling_groups()
            .filters(Filter::builder().name("tag-key").values(key).build());
        let found = request.into_paginator().items().send().try_collect().await.map_err(Fault::into_error)?;
        let tags =
            |group: &AutoScalingGroup| group.tags().iter().map(|tag| (text(tag.key()), text(tag.value()))).collect();
        // Only a group that is being deleted has a status.
        let lasting = found.iter().filter(|group| group.status().is_none());
        let named = lasting.map(|group| (text(group.auto_scaling_group_name()), tags(group)));
        Ok(named.filter(|(_, tags): &(_, Strings)| tags.contains_key(key)).collect())
    }

    async fn change(&self, group: &str, change: &GroupChange) -> Result<()> {
        let client = &self.clients.group_writer;
        let number = |size: u32| i32::try_from(size).unwrap_or(i32::MAX);
        match change {
            GroupChange::Record(ledger) => {
                self.set_tag(group, LEDGER_TAG, (!ledger.is_empty()).then(|| ledger.to_string())).await
            }
            GroupChange::SetAutoscaled(on) => self.set_tag(group, AUTOSCALER_TAG, on.then(|| "true".to_owned())).await,
            GroupChange::SetBounds { min, max } => outcome(
                client
                    .update_auto_scaling_group()
                    .auto_scaling_group_name(group)
                    .set_min_size(min.map(number))
                    .set_max_size(max.map(number))
                    .send()
                    .await,
            ),
            GroupChange::SetDesired(size) => outcome(
                client
                    .set_desired_capacity()
                    .auto_scaling_group_name(group)
                    .desired_capacity(number(*size))
                    .send()
                    .await,
            ),
            GroupChange::Suspend(process) => outcome(
                client
                    .suspend_processes()
                    .auto_scaling_group_name(group)
                    .scaling_processes(process.as_str())
                    .send()
                    .await,
            ),
            GroupChange::Resume(process) => outcome(
                client
                    .resume_processes()
                    .auto_scaling_group_name(group)
                    .scaling_processes(process.as_str())
                    .send()
                    .await,
            ),
            GroupChange::Deregister { instance } => self.set_registered(group, instance, false).await,
            GroupChange::Register { instance } => self.set_registered(group, instance, true).await,
            GroupChange::Terminate { instance, decrement } => outcome(
                client
                    .terminate_instance_in_auto_scaling_group()
                    .instance_id(instance)
                    .should_decrement_desired_capacity(*decrement)
                    .send()
                    .await,
            ),
        }
    }

    async fn was_lost(&self, group: &str, instance: &str) -> Result<bool> {
        Ok(is_loss(&self.activities(group, 100).await?, instance))
    }

    /// A zone that only has a notice, or takes no new customers, works.
    async fn sick_zones(&self) -> Result<BTreeMap<String, String>> {
        let found = self.clients.ec2.describe_availability_zones().send().await.map_err(Fault::into_error)?;
        let sick = found.availability_zones().iter().filter_map(|zone| match zone.state()? {
            state @ (AvailabilityZoneState::Impaired | AvailabilityZoneState::Unavailable) => {
                Some((zone.zone_name()?.to_owned(), state.as_str().to_owned()))
            }
            _ => None,
        });
        Ok(sick.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_is_lost_only_if_its_group_kept_its_size() {
        let taken = |id: &str, by: &str| {
            let cause = format!("At 2027-03-01T00:00:00Z an instance was taken out of service in response to {by}.");
            Activity::builder().description(format!("Terminating EC2 instance: {id}")).cause(cause).build()
        };
        let spot = |id| taken(id, "an EC2 Spot Instance interruption notice");
        let shrink = |id| taken(id, "a user request, shrinking the capacity from 4 to 3");
        assert!(is_loss(&[shrink("i-12"), spot("i-1")], "i-1"));
        assert!(is_loss(&[taken("i-1", "a user request")], "i-1"));
        assert!(!is_loss(&[shrink("i-1"), spot("i-1")], "i-1"));
        assert!(!is_loss(&[spot("i-12")], "i-1"));
    }
}
