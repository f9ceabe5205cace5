//! Auto Scaling.

use clm_sim::aws::{Account, Departure, Group, Instance, Refusal, invalid};
use serde_json::{Value, json};

use super::query::Query;

fn template((id, version): &(String, usize)) -> Value {
    json!({"LaunchTemplateId": id, "Version": version})
}

fn instance(it: &Instance) -> Value {
    let state = if it.in_service { "InService" } else { "Pending" };
    json!({
        "InstanceId": it.id, "InstanceType": it.kind, "AvailabilityZone": it.zone, "LifecycleState": state,
        "HealthStatus": "Healthy", "LaunchTemplate": template(&it.template),
    })
}

fn group(group: &Group) -> Value {
    let mixed = group.mixed.as_ref().map(|(types, on_demand)| {
        let overrides: Vec<Value> = types.iter().map(|kind| json!({"InstanceType": kind})).collect();
        json!({
            "LaunchTemplate": {"LaunchTemplateSpecification": template(&group.template), "Overrides": overrides},
            "InstancesDistribution": {"OnDemandBaseCapacity": group.on_demand_base, "OnDemandPercentageAboveBaseCapacity": on_demand},
        })
    });
    json!({
        "AutoScalingGroupName": group.name, "MinSize": group.min, "MaxSize": group.max,
        "DesiredCapacity": group.desired,
        "LaunchTemplate": mixed.is_none().then(|| template(&group.template)), "MixedInstancesPolicy": mixed,
        "AvailabilityZones": group.zones, "LoadBalancerNames": group.classic_balancers,
        "TargetGroupARNs": group.target_groups,
        "Instances": group.instances.iter().map(instance).collect::<Vec<_>>(),
        "SuspendedProcesses": group.suspended.iter().map(|name| json!({"ProcessName": name})).collect::<Vec<_>>(),
        "Tags": group.tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect::<Vec<_>>(),
    })
}

fn departure(Departure { instance, shrank_to, .. }: &Departure) -> Value {
    let shrinking = shrank_to.map(|to| format!(", shrinking the capacity from {} to {to}", to + 1)).unwrap_or_default();
    json!({
        "Description": format!("Terminating EC2 instance: {instance}"), "StatusCode": "Successful",
        "Cause": format!("instance {instance} was taken out of service in response to a user request{shrinking}."),
    })
}

pub fn answer(account: &mut Account, query: &Query) -> Result<Value, Refusal> {
    let (name, processes) = (query.get("AutoScalingGroupName"), query.each("ScalingProcesses.member.#"));
    let (tagged, key, value) =
        (query.get("Tags.member.1.ResourceId"), query.get("Tags.member.1.Key"), query.get("Tags.member.1.Value"));
    match query.get("Action") {
        "DescribeAutoScalingGroups" => {
            let names = query.each("AutoScalingGroupNames.member.#");
            let named = account.groups.values().filter(|it| names.is_empty() || names.contains(&it.name.as_str()));
            let has_tag = |it: &&Group| match query.get("Filters.member.1.Name") {
                "tag-key" => it.tags.contains_key(query.get("Filters.member.1.Values.member.1")),
                other => other.is_empty(),
            };
            let (groups, next) = query.page(named.filter(has_tag).map(group));
            return Ok(json!({"AutoScalingGroups": groups, "NextToken": next}));
        }
        "DescribeScalingActivities" => {
            let failed = account.group(name)?.launch_failure.iter().map(|why| {
                json!({
                    "Description": "Launching a new EC2 instance.", "StatusCode": "Failed", "StatusMessage": why,
                })
            });
            let mut activities: Vec<_> = failed.collect();
            activities.extend(account.departures(name).map(departure));
            return Ok(json!({"Activities": activities}));
        }
        "UpdateAutoScalingGroup" if query.number("DesiredCapacity").is_none() => {
            account.group(name)?.set_bounds(query.number("MinSize"), query.number("MaxSize"))?
        }
        "SetDesiredCapacity" => {
            account.group(name)?.set_desired(query.number("DesiredCapacity").unwrap_or_default())?
        }
        "SuspendProcesses" if !processes.is_empty() => {
            account.group(name)?.suspended.extend(processes.into_iter().map(str::to_owned))
        }
        "ResumeProcesses" if !processes.is_empty() => {
            account.group(name)?.suspended.retain(|process| !processes.contains(&process.as_str()))
        }
        "CreateOrUpdateTags" if value.len() > 256 => return invalid("A tag value has at most 256 characters"),
        "CreateOrUpdateTags" => drop(account.group(tagged)?.tags.insert(key.to_owned(), value.to_owned())),
        "DeleteTags" => drop(account.group(tagged)?.tags.remove(key)),
        "TerminateInstanceInAutoScalingGroup" => {
            account.terminate(query.get("InstanceId"), query.get("ShouldDecrementDesiredCapacity") == "true", "clm")?
        }
        "DescribeAutoScalingInstances" => {
            let found =
                account.instances().filter(|(_, it)| it.id == query.get("InstanceIds.member.1")).map(|(group, it)| {
                    let state = if account.hooked.contains_key(&it.id) { "Terminating:Wait" } else { "InService" };
                    json!({"InstanceId": it.id, "AutoScalingGroupName": group.name, "LifecycleState": state})
                });
            return Ok(json!({"AutoScalingInstances": found.collect::<Vec<_>>()}));
        }
        action @ ("RecordLifecycleActionHeartbeat" | "CompleteLifecycleAction") => {
            let (id, hook) = (query.get("InstanceId"), query.get("LifecycleHookName"));
            let is_member = account.group(name)?.instances.iter().any(|instance| instance.id == id);
            if !is_member || account.hooked.get(id).is_none_or(|waiting| waiting != hook) {
                return invalid(format!("No active Lifecycle Action found with instance ID {id}"));
            }
            if action == "CompleteLifecycleAction" {
                account.hooked.remove(id);
                account.terminate(id, false, "the end of its hook")?;
            }
        }
        action => return super::not_modelled(action),
    }
    Ok(json!({}))
}
