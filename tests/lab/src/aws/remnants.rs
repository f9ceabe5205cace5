//! The requests of EC2 and of load balancing that a decommissioning makes.

use clm_core::Strings;
use clm_core::remnants::RemnantKind;
use clm_sim::aws::{Account, Refusal, Sort};
use serde_json::{Value, json};

use super::query::Query;

pub fn tag_set(tags: &Strings) -> Vec<Value> {
    tags.iter().map(|(key, value)| json!({"key": key, "value": value})).collect()
}

pub fn ec2(account: &mut Account, query: &Query) -> Result<Value, Refusal> {
    let paged = |key: &str, (items, next): (Vec<Value>, Option<String>)| Ok(json!({key: items, "nextToken": next}));
    let done = |()| json!({"return": true});
    match query.get("Action") {
        "DescribeSecurityGroups" => {
            let all = account.things_of(Sort::Listed(RemnantKind::SecurityGroup));
            paged(
                "securityGroupInfo",
                query.page(all.map(|(id, it)| json!({"groupId": id, "tagSet": tag_set(&it.tags)}))),
            )
        }
        "DescribeSecurityGroupRules" => {
            let all = account.rules.iter().map(|it| {
                json!({
                    "securityGroupRuleId": it.id, "groupId": it.group, "isEgress": it.is_egress,
                    "referencedGroupInfo": {"groupId": it.refers_to},
                })
            });
            paged("securityGroupRuleSet", query.page(all))
        }
        "DescribeNetworkInterfaces" => {
            let found = account.things_of(Sort::Interface).filter(|(_, it)| query.selects(&it.tags));
            let status = |is_held| if is_held { "in-use" } else { "available" };
            let found = found.map(
                |(id, it)| json!({"networkInterfaceId": id, "status": status(it.is_held), "tagSet": tag_set(&it.tags)}),
            );
            paged("networkInterfaceSet", query.page(found))
        }
        "DescribeVolumes" => {
            let found = account.volumes.iter().filter(|(_, tags)| query.selects(tags));
            let found = found.map(|(id, tags)| json!({"volumeId": id, "status": "available", "tagSet": tag_set(tags)}));
            paged("volumeSet", query.page(found))
        }
        "DeleteVolume" => account
            .volumes
            .remove(query.get("VolumeId"))
            .map(|_| done(()))
            .ok_or(Refusal { code: "InvalidVolume.NotFound", message: String::new() }),
        "DeleteNetworkInterface" => account.delete_thing(query.get("NetworkInterfaceId")).map(done),
        "DeleteSecurityGroup" => account.delete_thing(query.get("GroupId")).map(done),
        action @ ("RevokeSecurityGroupIngress" | "RevokeSecurityGroupEgress") => {
            let meant = (query.get("SecurityGroupRuleId.1"), query.get("GroupId"), action.ends_with("Egress"));
            let found =
                account.rules.extract_if(.., |it| (it.id.as_str(), it.group.as_str(), it.is_egress) == meant).last();
            found
                .map(|_| done(()))
                .ok_or(Refusal { code: "InvalidSecurityGroupRuleId.NotFound", message: String::new() })
        }
        // A group that no stack has stands in for Karpenter, whose controller does not run.
        "TerminateInstances" => account.terminate(query.get("InstanceId.1"), true, "clm").map(done),
        action => super::not_modelled(action),
    }
}

pub fn balancing(account: &mut Account, query: &Query) -> Result<Value, Refusal> {
    let is_classic = query.get("Version") == "2012-06-01";
    let list = |kind, list: &str, key: &str| {
        let (items, next) = query.page(account.things_of(Sort::Listed(kind)).map(|(id, _)| json!({key: id})));
        Ok(json!({list: items, "NextMarker": next}))
    };
    let id = ["LoadBalancerName", "LoadBalancerArn", "TargetGroupArn"].map(|key| query.get(key)).concat();
    match query.get("Action") {
        "DescribeLoadBalancers" if is_classic => {
            list(RemnantKind::ClassicBalancer, "LoadBalancerDescriptions", "LoadBalancerName")
        }
        "DescribeLoadBalancers" => list(RemnantKind::Balancer, "LoadBalancers", "LoadBalancerArn"),
        "DescribeTargetGroups" => list(RemnantKind::TargetGroup, "TargetGroups", "TargetGroupArn"),
        "DescribeTags" => {
            let key = if is_classic { "LoadBalancerName" } else { "ResourceArn" };
            let describe = |id: &str| {
                let thing =
                    account.things.get(id).ok_or(Refusal { code: "LoadBalancerNotFound", message: String::new() })?;
                let tags: Vec<_> = thing.tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect();
                Ok(json!({key: id, "Tags": tags}))
            };
            let all: Result<Vec<Value>, Refusal> =
                query.each(&format!("{key}s.member.#")).into_iter().map(describe).collect();
            Ok(json!({"TagDescriptions": all?}))
        }
        "DeleteLoadBalancer" | "DeleteTargetGroup" => account.delete_thing(&id).map(|()| json!({})),
        "ModifyLoadBalancerAttributes" if query.get("Attributes.member.1.Key") == "deletion_protection.enabled" => {
            account
                .things
                .get_mut(&id)
                .into_iter()
                .for_each(|it| it.is_held = query.get("Attributes.member.1.Value") == "true");
            Ok(json!({}))
        }
        action => super::not_modelled(action),
    }
}
