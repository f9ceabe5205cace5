//! What each type of resource in a stack comes to in the account.

use std::collections::BTreeMap;

use clm_core::Strings;
use clm_core::kube_version::KubeVersion;
use clm_core::remnants::{RemnantKind, Rule};
use serde_json::{Value, json};

use super::eks::Addon;
use super::intrinsics::references;
use super::template::{GROUP, LAUNCH_TEMPLATE, Resource};
use super::{Account, Refusal, Sort, Stack, StackEvent, Thing};

/// A resource is made after all that it refers to, which are less deep.
pub fn depth(id: &str, resources: &BTreeMap<String, Resource>) -> usize {
    let below = resources.get(id).into_iter().flat_map(|resource| references(&resource.properties));
    below.map(|id| depth(id, resources) + 1).max().unwrap_or_default()
}

impl Account {
    /// The zone and the network of each. A list of ids may be one text, with commas.
    fn places(&self, subnets: &Value) -> (Vec<String>, Vec<String>) {
        let ids = subnets.as_array().into_iter().flatten().filter_map(Value::as_str).flat_map(|ids| ids.split(','));
        ids.filter_map(|id| self.subnets.get(id).cloned()).unzip()
    }

    /// Makes or changes it. `properties` have no function left in them.
    pub(super) fn make(
        &mut self,
        resource: &Resource,
        properties: &Value,
        stack: &str,
        tags: &Strings,
        only_tags: bool,
    ) {
        let id = resource.physical_id.clone();
        let text = |key: &str| properties[key].as_str().unwrap_or_default().to_owned();
        let sort = match resource.kind.as_str() {
            LAUNCH_TEMPLATE if only_tags => return,
            LAUNCH_TEMPLATE => {
                return self.launch_templates.entry(id).or_default().push(properties["LaunchTemplateData"].clone());
            }
            GROUP => {
                let (mut properties, (zones, _)) = (properties.clone(), self.places(&properties["VPCZoneIdentifier"]));
                if !zones.is_empty() {
                    properties["AvailabilityZones"] = json!(zones);
                }
                let tags = tags.clone().into_iter().chain([("aws:autoscaling:groupName".to_owned(), id.clone())]);
                return self.set_group(&id, &properties, &tags.collect(), resource.rolls_itself);
            }
            "AWS::EC2::Subnet" => return drop(self.subnets.insert(id, (text("AvailabilityZone"), text("VpcId")))),
            "AWS::EKS::Cluster" => {
                let (_, vpcs) = self.places(&properties["ResourcesVpcConfig"]["SubnetIds"]);
                let cluster = self.eks_clusters.entry(text("Name")).or_default();
                cluster.resource = id.clone();
                cluster.tags = tags.clone();
                cluster.minor = text("Version").parse::<KubeVersion>().map_or(34, |version| version.minor);
                return self.make_plane(&id, &text("Name"), vpcs);
            }
            "AWS::EKS::Addon" => {
                let addon = Addon { version: text("AddonVersion"), ..Addon::default() };
                let cluster = self.eks_clusters.values_mut().find(|it| it.resource == text("ClusterName"));
                return drop(cluster.map(|cluster| cluster.addons.insert(text("AddonName"), addon)));
            }
            "AWS::EC2::SecurityGroupIngress" => {
                self.rules.retain(|rule| rule.id != id);
                let rule =
                    Rule { id, group: text("GroupId"), refers_to: text("SourceSecurityGroupId"), is_egress: false };
                return self.rules.extend(Some(rule).filter(|rule| !rule.refers_to.is_empty()));
            }
            "AWS::EC2::VPC" => Sort::Vpc,
            "AWS::EC2::SecurityGroup" => Sort::Listed(RemnantKind::SecurityGroup),
            "AWS::ElasticLoadBalancing::LoadBalancer" => Sort::Listed(RemnantKind::ClassicBalancer),
            "AWS::ElasticLoadBalancingV2::TargetGroup" => Sort::Listed(RemnantKind::TargetGroup),
            _ => return,
        };
        let mut thing = Thing::new(sort, &[("aws:cloudformation:stack-id", stack)], &[&text("VpcId")]);
        thing.tags.extend(tags.clone());
        self.things.insert(id, thing);
    }

    pub(super) fn destroy(&mut self, Resource { physical_id: id, .. }: &Resource) -> Result<(), Refusal> {
        self.delete_thing(id)?;
        // EKS says nothing if it cannot delete its security group.
        self.delete_thing(&format!("sg-{id}")).ok();
        self.launch_templates.remove(id);
        self.subnets.remove(id);
        self.eks_clusters.retain(|_, cluster| cluster.resource != *id);
        self.rules.retain(|rule| rule.id != *id);
        self.remove_group(id);
        Ok(())
    }

    /// False if some resource is still in use. Those stay in the stack.
    pub(super) fn dismantle(&mut self, stack: &mut Stack) -> bool {
        let mut ids: Vec<String> = stack.resources.keys().cloned().collect();
        ids.sort_by_cached_key(|id| std::cmp::Reverse(depth(id, &stack.resources)));
        for id in ids {
            match self.destroy(&stack.resources[&id]) {
                Ok(()) => drop(stack.resources.remove(&id)),
                Err(refusal) => {
                    let resource = Some((id.clone(), stack.resources[&id].kind.clone()));
                    stack.events.push(StackEvent {
                        resource,
                        status: "DELETE_FAILED".to_owned(),
                        reason: refusal.message,
                    });
                }
            }
        }
        stack.resources.is_empty()
    }

    pub(super) fn attribute(&self, stack: &Stack, id: &str, attribute: Option<&str>) -> String {
        let physical_id = stack.resources.get(id).map(|resource| resource.physical_id.clone()).unwrap_or_default();
        match (id, attribute) {
            ("AWS::Region", _) => "eu-central-1".to_owned(),
            ("AWS::AccountId", _) => self.id.clone(),
            ("AWS::Partition", _) => "aws".to_owned(),
            ("AWS::StackName", _) => stack.name.clone(),
            ("AWS::URLSuffix", _) => "amazonaws.com".to_owned(),
            (_, Some("LatestVersionNumber")) => self.launch_templates.get(&physical_id).map_or(0, Vec::len).to_string(),
            (_, Some("ClusterSecurityGroupId")) => format!("sg-{physical_id}"),
            _ => physical_id,
        }
    }
}
