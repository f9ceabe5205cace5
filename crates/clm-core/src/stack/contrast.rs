//! What the text of two templates says of the change from one to the other.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Change, Effect, GROUP_TYPE};
use crate::difference::{self, Field};
use crate::yaml;

const LAUNCHERS: [&str; 2] = ["AWS::EC2::LaunchTemplate", "AWS::AutoScaling::LaunchConfiguration"];
/// The properties of a group that say where and how it launches.
const PLACING: [&str; 4] = ["LaunchTemplate", "MixedInstancesPolicy", "VPCZoneIdentifier", "AvailabilityZones"];
/// The ends of the names of properties that have no room for a secret.
const PLAIN: [&str; 13] = [
    "Version",
    "Size",
    "Capacity",
    "Days",
    "ImageId",
    "InstanceType",
    "VolumeType",
    "AllocationStrategy",
    "AvailabilityZones",
    "VPCZoneIdentifier",
    "SubnetIds",
    "SecurityGroupIds",
    "PolicyArns",
];
const LONGEST_VALUE: usize = 60;

#[derive(Debug, Default, PartialEq)]
pub struct Contrast {
    /// Only a change set can tell which of them replace their resource.
    pub changes: Vec<Change>,
    /// What makes every machine old.
    pub relaunches: Vec<String>,
    /// What makes the machines of some types, zones or prices old.
    pub displaces: Vec<String>,
}

fn resources(template: &str) -> Value {
    let documents = yaml::documents(template).unwrap_or_default();
    documents.first().and_then(|root| root.get("Resources")).map(yaml::Node::to_json).unwrap_or_default()
}

fn tell(field: &Field) -> String {
    let Field { path, before, after } = &fit_to_show(field);
    let name = path.trim_start_matches("LaunchTemplateData.");
    let short = |value: &Option<String>| {
        let text = value.as_deref().unwrap_or("nothing").trim().replace('\n', ",");
        (text.len() <= LONGEST_VALUE && !name.contains("UserData")).then_some(text)
    };
    match short(before).zip(short(after)) {
        Some((before, after)) => format!("{name} changes from {before} to {after}"),
        None => format!("{name} changes"),
    }
}

/// Nothing tells whether an earlier value was a secret, so it is shown only where it cannot have been one.
fn fit_to_show(field: &Field) -> Field {
    let mut field = field.clone();
    let is_trivial = |text: &String| text.len() < 4 || text.parse::<bool>().is_ok();
    if !PLAIN.iter().any(|end| field.path.ends_with(end)) && !field.before.iter().all(is_trivial) {
        field.hide_earlier_value();
    }
    field
}

impl Change {
    /// The machines that are launched after it differ from those before.
    pub fn relaunches(&self) -> bool {
        let is_data = |name: &String| name == "LaunchTemplateData" || self.resource_type != LAUNCHERS[0];
        LAUNCHERS.contains(&self.resource_type.as_str()) && self.properties.iter().any(is_data)
    }
}

impl Contrast {
    /// A change set names only the properties.
    pub fn with_values(&self, mut changes: Vec<Change>) -> Vec<Change> {
        for change in &mut changes {
            let own = self.changes.iter().find(|own| own.logical_id == change.logical_id);
            change.values = own.map(|own| own.values.clone()).unwrap_or_default();
        }
        changes
    }

    pub fn between(deployed: &str, wanted: &str, mask: impl Fn(&str) -> String) -> Self {
        let before = resources(deployed);
        let after = resources(wanted);
        let mut contrast = Self::default();
        let ids: BTreeSet<&String> =
            [&before, &after].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys()).collect();
        for (id, before, after) in
            ids.into_iter().map(|id| (id, &before[id], &after[id])).filter(|(_, before, after)| before != after)
        {
            let fields = difference::between(&before["Properties"], &after["Properties"], &mask);
            let property = |field: &Field| field.path.split(['.', '[']).next().unwrap_or_default().to_owned();
            let (effect, properties) = match (before, after) {
                (Value::Null, _) => (Effect::Add, BTreeSet::new()),
                (_, Value::Null) => (Effect::Remove, BTreeSet::new()),
                _ => (Effect::Modify, fields.iter().map(property).collect()),
            };
            let resource_type = after["Type"].as_str().or(before["Type"].as_str()).unwrap_or_default().to_owned();
            let change = Change {
                logical_id: id.clone(),
                physical_id: String::new(),
                resource_type,
                effect,
                properties: Vec::from_iter(properties),
                values: Vec::new(),
            };
            if change.relaunches() {
                contrast
                    .relaunches
                    .extend(fields.iter().filter(|field| property(field) != "TagSpecifications").map(tell));
            } else if change.resource_type == GROUP_TYPE && effect == Effect::Modify {
                let placing =
                    fields.iter().filter(|field| PLACING.contains(&property(field).as_str()) && !field.only_adds());
                contrast.displaces.extend(placing.map(tell));
            }
            let values = fields.iter().filter(|field| effect == Effect::Modify && !field.path.contains("UserData"));
            let values = values.map(fit_to_show).collect();
            contrast.changes.push(Change { values, ..change });
        }
        contrast
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contrast(data: &str, group: &str) -> (Vec<String>, Vec<String>) {
        let template = |data: &str, group: &str| {
            let launcher =
                format!("T: {{Type: AWS::EC2::LaunchTemplate, Properties: {{LaunchTemplateData: {{{data}}}}}}}");
            format!("Resources: {{{launcher}, G: {{Type: {GROUP_TYPE}, Properties: {{{group}}}}}}}")
        };
        let deployed = template("ImageId: a, UserData: x", "MaxSize: 3, AvailabilityZones: [a, b]");
        let Contrast { relaunches, displaces, .. } =
            Contrast::between(&deployed, &template(data, group), str::to_owned);
        (relaunches, displaces)
    }

    #[test]
    fn a_change_has_its_values_but_for_an_earlier_one_that_may_be_a_secret() {
        let template = |version: &str, password: &str| {
            let cluster = format!("C: {{Type: AWS::EKS::Cluster, Properties: {{Version: '{version}'}}}}");
            format!(
                "Resources: {{{cluster}, D: {{Type: AWS::EC2::SecurityGroup, Properties: {{GroupName: {password}}}}}}}"
            )
        };
        let contrast = Contrast::between(&template("1.35", "hunter2"), &template("1.38", "none"), str::to_owned);
        let told: Vec<String> = contrast.changes.iter().flat_map(|change| &change.values).map(tell).collect();
        assert_eq!(told, ["Version changes from 1.35 to 1.38", "GroupName changes from <secret> to none"]);
    }

    #[test]
    fn only_what_makes_a_machine_old_is_a_reason() {
        assert_eq!(contrast("ImageId: a, UserData: x", "MaxSize: 9, AvailabilityZones: [a, b, c]"), (vec![], vec![]));
        let (relaunches, displaces) = contrast("ImageId: b, UserData: z", "MaxSize: 3, AvailabilityZones: [a]");
        assert_eq!(relaunches, ["ImageId changes from a to b", "UserData changes"]);
        assert_eq!(displaces, ["AvailabilityZones changes from a,b to a"]);
    }
}
