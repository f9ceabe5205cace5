//! Auto Scaling groups, their instances, and those instances in load balancers.

use std::collections::BTreeSet;

use clm_core::Strings;
use clm_core::time::{self, Alarm};
use jiff::Timestamp;
use serde_json::Value;

use super::{Account, Refusal, ZONES, invalid};

#[derive(Debug, Clone, Default)]
pub struct Group {
    pub name: String,
    pub min: u32,
    pub max: u32,
    pub desired: u32,
    pub zones: Vec<String>,
    pub template: (String, usize),
    /// With a mixed instances policy: the types, and the share that is on demand.
    pub mixed: Option<(Vec<String>, u32)>,
    pub on_demand_base: u32,
    pub classic_balancers: Vec<String>,
    pub target_groups: Vec<String>,
    pub tags: Strings,
    pub suspended: BTreeSet<String>,
    pub instances: Vec<Instance>,
    pub launch_failure: Option<String>,
    /// When each launch that is under way lands.
    pub launching: Vec<Timestamp>,
}

#[derive(Debug, Clone, Default)]
pub struct Instance {
    pub id: String,
    pub zone: String,
    pub template: (String, usize),
    pub image: String,
    pub kind: String,
    pub spot: bool,
    pub launched: Timestamp,
    pub in_service: bool,
    /// Its kubelet works. An image with `broken` in its name has none.
    pub joins: bool,
    pub target: Target,
    target_due: Timestamp,
}

/// An instance's state in the load balancers of its group.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    Unregistered,
    Initial,
    Healthy,
    Draining,
}

#[derive(Debug, Clone)]
pub struct Ended {
    pub instance: Instance,
    pub cause: &'static str,
}

/// A termination, as a group's scaling activities tell of it.
#[derive(Debug, Clone)]
pub struct Departure {
    pub group: String,
    pub instance: String,
    /// The desired capacity afterwards, if it was lowered.
    pub shrank_to: Option<u32>,
}

const MOST_DEPARTURES: usize = 100;

fn number(value: &Value) -> Option<u32> {
    value.as_str()?.parse().ok()
}

fn texts(value: &Value) -> Vec<String> {
    value
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|item| item.as_str().or(item["InstanceType"].as_str()).map(str::to_owned))
        .collect()
}

fn specification(properties: &Value) -> &Value {
    properties
        .pointer("/MixedInstancesPolicy/LaunchTemplate/LaunchTemplateSpecification")
        .unwrap_or(&properties["LaunchTemplate"])
}

impl Group {
    pub(super) fn complaint(properties: &Value) -> Option<String> {
        match (number(&properties["MinSize"]), number(&properties["MaxSize"])) {
            _ if specification(properties)["Version"].as_str().is_some_and(|version| version.starts_with('$')) => {
                Some("CloudFormation does not support using $Latest or $Default for LaunchTemplate version".to_owned())
            }
            (Some(min), Some(max)) if min <= max => None,
            _ => Some("Max bound must be greater than or equal to min bound".to_owned()),
        }
    }

    pub fn is_balanced(&self) -> bool {
        !self.classic_balancers.is_empty() || !self.target_groups.is_empty()
    }

    fn on_demand(&self) -> u32 {
        self.instances.iter().filter(|instance| !instance.spot).count() as u32
    }

    fn in_zone(&self, zone: &str) -> usize {
        self.instances.iter().filter(|instance| instance.zone == zone).count()
    }

    /// Desired capacity follows the bounds.
    pub fn set_bounds(&mut self, min: Option<u32>, max: Option<u32>) -> Result<(), Refusal> {
        let min = min.unwrap_or(self.min);
        let max = max.unwrap_or(self.max);
        if min > max {
            return invalid(format!("Max bound, {max}, must be greater than or equal to min bound, {min}"));
        }
        (self.min, self.max, self.desired) = (min, max, self.desired.clamp(min, max));
        Ok(())
    }

    pub fn set_desired(&mut self, desired: u32) -> Result<(), Refusal> {
        if !(self.min..=self.max).contains(&desired) {
            return invalid(format!(
                "New SetDesiredCapacity value {desired} is outside the bounds {} and {} of the AutoScalingGroup.",
                self.min, self.max
            ));
        }
        self.desired = desired;
        Ok(())
    }
}

impl Account {
    pub fn group(&mut self, name: &str) -> Result<&mut Group, Refusal> {
        self.groups.get_mut(name).map_or_else(|| invalid(format!("AutoScalingGroup name not found - {name}")), Ok)
    }

    pub(super) fn set_group(&mut self, name: &str, properties: &Value, stack_tags: &Strings, rolls_itself: bool) {
        let group = self.groups.entry(name.to_owned()).or_default();
        let wanted = specification(properties);
        let mixed = &properties["MixedInstancesPolicy"];
        let template = (
            wanted["LaunchTemplateId"].as_str().unwrap_or_default().to_owned(),
            number(&wanted["Version"]).unwrap_or(1) as usize,
        );
        let rolls = rolls_itself && std::mem::replace(&mut group.template, template.clone()) != template;
        let on_demand = number(&mixed["InstancesDistribution"]["OnDemandPercentageAboveBaseCapacity"]).unwrap_or(100);
        group.name = name.to_owned();
        group.template = template;
        group.on_demand_base = number(&mixed["InstancesDistribution"]["OnDemandBaseCapacity"]).unwrap_or(0);
        group.mixed = mixed.is_object().then(|| (texts(&mixed["LaunchTemplate"]["Overrides"]), on_demand));
        group.zones = Some(texts(&properties["AvailabilityZones"]))
            .filter(|zones| !zones.is_empty())
            .unwrap_or(vec![ZONES[0].to_owned()]);
        let was_balanced = group.is_balanced();
        group.classic_balancers = texts(&properties["LoadBalancerNames"]);
        group.target_groups = texts(&properties["TargetGroupARNs"]);
        if was_balanced != group.is_balanced() {
            let target = if was_balanced { Target::Unregistered } else { Target::Initial };
            group.instances.iter_mut().filter(|it| it.in_service).for_each(|instance| instance.target = target);
        }
        group.min = number(&properties["MinSize"]).unwrap_or_default();
        group.max = number(&properties["MaxSize"]).unwrap_or_default();
        group.desired = number(&properties["DesiredCapacity"]).unwrap_or(group.desired).clamp(group.min, group.max);
        let own_tags = properties["Tags"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|tag| Some((tag["Key"].as_str()?.to_owned(), tag["Value"].as_str()?.to_owned())));
        group.tags.extend(stack_tags.clone().into_iter().chain(own_tags));
        if rolls {
            self.ended.extend(group.instances.drain(..).map(|instance| Ended { instance, cause: "an UpdatePolicy" }));
        }
    }

    pub(super) fn remove_group(&mut self, name: &str) {
        let instances = self.groups.remove(name).into_iter().flat_map(|group| group.instances);
        self.ended.extend(instances.map(|instance| Ended { instance, cause: "the deletion of its group" }));
    }

    pub fn terminate(&mut self, id: &str, decrement: bool, cause: &'static str) -> Result<(), Refusal> {
        let found = self
            .groups
            .values_mut()
            .find_map(|group| Some((group.instances.iter().position(|instance| instance.id == id)?, group)));
        let Some((at, group)) = found else {
            return invalid(format!("Instance Id not found - No managed instance found for instance ID: {id}"));
        };
        if decrement && group.desired == group.min {
            return invalid(
                "Currently, desiredSize equals minSize. Terminating instance without replacement will violate group's min size constraint.",
            );
        }
        group.desired -= u32::from(decrement);
        let shrank_to = decrement.then_some(group.desired);
        self.departures.push(Departure { group: group.name.clone(), instance: id.to_owned(), shrank_to });
        self.departures.drain(..self.departures.len().saturating_sub(MOST_DEPARTURES));
        self.ended.push(Ended { instance: group.instances.remove(at), cause });
        Ok(())
    }

    /// The newest first.
    pub fn departures(&self, group: &str) -> impl Iterator<Item = &Departure> {
        self.departures.iter().rev().filter(move |departure| departure.group == group)
    }

    pub fn set_registered(&mut self, id: &str, registered: bool) {
        for instance in
            self.groups.values_mut().flat_map(|group| &mut group.instances).filter(|instance| instance.id == id)
        {
            (instance.target, instance.target_due) = match (instance.target, registered) {
                (Target::Unregistered | Target::Draining, true) => {
                    (Target::Initial, time::after(self.now, self.delays.health_check))
                }
                (Target::Initial | Target::Healthy, false) => {
                    (Target::Draining, time::after(self.now, self.delays.deregistration))
                }
                _ => continue,
            };
        }
    }

    fn launch(&mut self, group: &mut Group) -> bool {
        let open = group.zones.iter().filter(|zone| !self.faults.zones_without_capacity.contains(*zone));
        let Some(zone) = open.min_by_key(|zone| group.in_zone(zone)).cloned() else {
            group.launch_failure = Some(
                "There is no Spot capacity available that matches your request. Launching EC2 instance failed."
                    .to_owned(),
            );
            return false;
        };
        let data = self.launch_data(&group.template.0, group.template.1).cloned().unwrap_or_default();
        let image = data["ImageId"].as_str().unwrap_or_default().to_owned();
        let fails_to_boot = self.faults.failed_boots > 0;
        self.faults.failed_boots -= u32::from(fails_to_boot);
        let (types, on_demand) = group.mixed.clone().unwrap_or((Vec::new(), 100));
        let kind = types
            .get(self.serial as usize % types.len().max(1))
            .map(String::as_str)
            .or(data["InstanceType"].as_str())
            .unwrap_or_default()
            .to_owned();
        let spot = (self.serial * 50 % 100) as u32 >= on_demand && group.on_demand() >= group.on_demand_base
            || data["InstanceMarketOptions"]["MarketType"] == "spot";
        let template = group.template.clone();
        let joins = !image.contains("broken") && !fails_to_boot;
        group.instances.push(Instance {
            id: self.next_id("i"),
            zone,
            template,
            image,
            kind,
            spot,
            launched: self.now,
            joins,
            ..Instance::default()
        });
        group.launch_failure = None;
        true
    }

    /// Like AWS, it pays no heed to what runs on the instance that it picks.
    fn scale_in(&mut self, group: &mut Group, cause: &'static str) {
        let fullest = (0..group.instances.len()).rev().max_by_key(|&at| group.in_zone(&group.instances[at].zone));
        self.ended.extend(fullest.map(|at| Ended { instance: group.instances.remove(at), cause }));
    }

    pub(super) fn advance_groups(&mut self, alarm: &mut Alarm) {
        let mut groups = std::mem::take(&mut self.groups);
        for group in groups.values_mut() {
            let launches = !group.suspended.contains("Launch");
            while launches && ((group.instances.len() + group.launching.len()) as u32) < group.desired {
                group.launching.push(time::after(self.now, self.faults.launch_delay));
            }
            for _ in 0..group.launching.extract_if(.., |due| alarm.reached(*due)).count() {
                self.launch(group);
            }
            while group.instances.len() as u32 > group.desired {
                self.scale_in(group, "a scale-in");
            }
            let sizes = |group: &Group| {
                group
                    .zones
                    .iter()
                    .filter(|zone| !self.faults.zones_without_capacity.contains(*zone))
                    .map(|zone| group.in_zone(zone))
                    .collect::<Vec<_>>()
            };
            let is_uneven = sizes(group)
                .iter()
                .max()
                .zip(sizes(group).iter().min())
                .is_some_and(|(most, fewest)| most - fewest > 1);
            if is_uneven && launches && !group.suspended.contains("AZRebalance") && self.launch(group) {
                self.scale_in(group, "AZRebalance");
            }
            let lacks_base = launches && group.launching.is_empty() && group.on_demand() < group.on_demand_base;
            if let Some(at) = group.instances.iter().position(|instance| instance.spot && lacks_base)
                && self.launch(group)
            {
                self.ended.push(Ended { instance: group.instances.remove(at), cause: "the on-demand base" });
            }
            let is_balanced = group.is_balanced();
            for instance in &mut group.instances {
                if !instance.in_service && alarm.elapsed(instance.launched, self.delays.boot) {
                    instance.in_service = true;
                    if is_balanced {
                        instance.target = Target::Initial;
                        instance.target_due = time::after(self.now, self.delays.health_check);
                    }
                }
                instance.target = match instance.target {
                    Target::Initial if instance.joins && alarm.reached(instance.target_due) => Target::Healthy,
                    Target::Draining if alarm.reached(instance.target_due) => Target::Unregistered,
                    same => same,
                };
            }
        }
        self.groups = groups;
    }
}
