//! EC2, and both kinds of load balancing.

use clm_sim::aws::{Account, Refusal, Target, ZONES, invalid};
use serde_json::{Value, json};

use super::query::Query;

const LOCAL_ZONE: &str = "eu-central-1-ham-1a";

pub fn ec2(account: &mut Account, query: &Query) -> Result<Value, Refusal> {
    let paged = |key: &str, (items, next): (Vec<Value>, Option<String>)| json!({key: items, "nextToken": next});
    let zones = || [LOCAL_ZONE].into_iter().chain(ZONES.into_iter().rev());
    Ok(match query.get("Action") {
        "DescribeInstances" if query.filter("instance-id").len() > 200 => {
            return invalid("The maximum number of filter values is 200");
        }
        "DescribeInstances" => {
            let ids = query.filter("instance-id");
            let found = account
                .instances()
                .filter(|(group, it)| query.selects(&group.tags) && (ids.is_empty() || ids.contains(&it.id.as_str())));
            let found = found.map(|(group, it)| {
                json!({"instancesSet": [{
                    "instanceId": it.id, "launchTime": it.launched, "instanceLifecycle": it.spot.then_some("spot"),
                    "subnetId": format!("subnet-{}", it.zone), "tagSet": super::remnants::tag_set(&group.tags),
                }]})
            });
            paged("reservationSet", query.page(found))
        }
        "DescribeLaunchTemplateVersions" => {
            let data = account.launch_data(
                query.get("LaunchTemplateId"),
                query.number("LaunchTemplateVersion.1").unwrap_or(1) as usize,
            );
            let data = data.ok_or(Refusal {
                code: "InvalidLaunchTemplateId.VersionNotFound",
                message: "Could not find the version".to_owned(),
            })?;
            let market = data.get("InstanceMarketOptions").map(|options| json!({"marketType": options["MarketType"]}));
            let data = json!({
                "imageId": data["ImageId"], "instanceType": data["InstanceType"], "userData": data["UserData"],
                "securityGroupIdSet": data["SecurityGroupIds"], "instanceMarketOptions": market,
            });
            json!({"launchTemplateVersionSet": [{"launchTemplateData": data}]})
        }
        "DescribeAvailabilityZones" => {
            let zone = |name: &str| {
                let state = if account.faults.impaired_zones.contains(name) { "impaired" } else { "available" };
                json!({
                    "zoneName": name, "zoneState": state,
                    "zoneType": if name == LOCAL_ZONE { "local-zone" } else { "availability-zone" },
                })
            };
            json!({"availabilityZoneInfo": zones().map(zone).collect::<Vec<_>>()})
        }
        "DescribeVpcs" => json!({"vpcSet": [{"vpcId": "vpc-1", "isDefault": true, "cidrBlock": "10.0.0.0/16"}]}),
        "DescribeSubnets" => {
            let (ids, free) = (query.filter("subnet-id"), account.free_addresses());
            let all = zones().map(|zone| (format!("subnet-{zone}"), zone));
            let found = all.filter(|(id, _)| ids.is_empty() || ids.contains(&id.as_str()));
            let subnet =
                |(id, zone)| json!({"subnetId": id, "availabilityZone": zone, "availableIpAddressCount": free});
            paged("subnetSet", query.page(found.map(subnet)))
        }
        "DescribeImages" => {
            json!({
                "imagesSet": query.filter("name").iter().map(|name| json!({"imageId": format!("ami-{name}")})).collect::<Vec<_>>(),
            })
        }
        "DescribeInstanceTypes" => {
            let (cpus, memory, storage) = match query.get("InstanceType.1") {
                "m7i.large" => (2, 8192, Value::Null),
                "i3.metal" => (72, 524_288, json!({"disks": [{"count": 8, "sizeInGB": 1900}]})),
                name => {
                    return Err(Refusal {
                        code: "InvalidInstanceType",
                        message: format!("The following supplied instance types do not exist: [{name}]"),
                    });
                }
            };
            let processor = json!({"supportedArchitectures": ["x86_64"]});
            json!({
                "instanceTypeSet": [{"vCpuInfo": {"defaultVCpus": cpus}, "memoryInfo": {"sizeInMiB": memory}, "processorInfo": processor, "instanceStorageInfo": storage}],
            })
        }
        _ => return super::remnants::ec2(account, query),
    })
}

pub fn balancing(account: &mut Account, query: &Query) -> Result<Value, Refusal> {
    let name = [query.get("LoadBalancerName"), query.get("TargetGroupArn")].concat();
    let id = [query.get("Instances.member.1.InstanceId"), query.get("Targets.member.1.Id")].concat();
    let attached = account
        .instances()
        .filter(|(group, _)| group.classic_balancers.contains(&name) || group.target_groups.contains(&name));
    let listed = attached.filter_map(|(_, instance)| match instance.target {
        Target::Unregistered => None,
        Target::Initial => {
            Some((instance.id.clone(), "initial", "OutOfService", "Instance registration is still in progress."))
        }
        Target::Healthy => Some((instance.id.clone(), "healthy", "InService", "N/A")),
        Target::Draining => {
            Some((instance.id.clone(), "draining", "InService", "Instance deregistration currently in progress."))
        }
    });
    let listed = listed.collect::<Vec<_>>().into_iter();
    match query.get("Action") {
        "DescribeInstanceHealth" => {
            return Ok(json!({
                "InstanceStates": listed.map(|(id, _, state, why)| json!({"InstanceId": id, "State": state, "Description": why})).collect::<Vec<_>>(),
            }));
        }
        "DescribeTargetHealth" => {
            return Ok(json!({
                "TargetHealthDescriptions": listed.map(|(id, state, ..)| json!({"Target": {"Id": id}, "TargetHealth": {"State": state}})).collect::<Vec<_>>(),
            }));
        }
        "RegisterTargets" | "RegisterInstancesWithLoadBalancer" => account.set_registered(&id, true),
        "DeregisterTargets" | "DeregisterInstancesFromLoadBalancer" => account.set_registered(&id, false),
        _ => return super::remnants::balancing(account, query),
    }
    Ok(json!({}))
}
