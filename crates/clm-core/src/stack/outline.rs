//! The little that `clm` reads from a template. The text itself goes to CloudFormation, tags and all.

use std::collections::BTreeMap;

use super::GROUP_TYPE;
use crate::Strings;
use crate::roll::groups::Market;
use crate::yaml::{self, Error, Node};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outline {
    /// `Metadata.StackName`.
    pub name: Option<String>,
    /// `Metadata.Tags`.
    pub tags: Strings,
    pub outputs: Vec<String>,
    /// By logical id.
    pub groups: BTreeMap<String, GroupOutline>,
    /// The version of each EKS add-on, where the template has both as plain text.
    pub eks_addons: Strings,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct GroupOutline {
    /// `None` when CloudFormation computes it.
    pub max_size: Option<u32>,
    /// Likewise.
    pub market: Option<Market>,
    /// It sets `DesiredCapacity` although its size may vary.
    pub fixes_capacity: bool,
    /// Its `UpdatePolicy` has CloudFormation replace the instances.
    pub rolls_itself: bool,
}

impl Outline {
    /// `None` if the text has no YAML content.
    pub fn read(template: &str) -> Result<Option<Self>, Error> {
        let mut reader = yaml::Reader::default();
        let root = match &reader.documents(template)?[..] {
            [] => return Ok(None),
            [root] => root.clone(),
            [_, second, ..] => return Err(Error::at(second.line, "a CloudFormation template is one document")),
        };
        if let Some(line) = reader.first_reuse() {
            return Err(Error::at(line, "CloudFormation takes no aliases and no merge keys; write the values out"));
        }
        if entries(&root, &["Resources"]).next().is_none() {
            return Err(Error::at(root.line, "a CloudFormation template needs Resources"));
        }
        let tags = entries(&root, &["Metadata", "Tags"]).map(|(key, value)| match value.text() {
            Some(text) if value.tag.as_ref().is_none_or(|tag| tag == "!!str") => Ok((key.to_owned(), text.to_owned())),
            _ => Err(Error::at(value.line, format!("the tag {key} in Metadata.Tags is not plain text"))),
        });
        Ok(Some(Self {
            name: root.at(&["Metadata", "StackName"]).and_then(Node::text).map(str::to_owned),
            tags: tags.collect::<Result<_, _>>()?,
            outputs: entries(&root, &["Outputs"]).map(|(name, _)| name.to_owned()).collect(),
            groups: groups(&root).map(|(id, group)| (id.to_owned(), GroupOutline::of(group))).collect(),
            eks_addons: of_type(&root, "AWS::EKS::Addon").filter_map(|(_, addon)| addon_version(addon)).collect(),
        }))
    }
}

impl GroupOutline {
    fn of(group: &Node) -> Self {
        let size = |name| plain(group.at(&["Properties", name])?)?.parse::<u32>().ok();
        let policy = |path: &[&str]| group.get("UpdatePolicy").and_then(|policy| policy.at(path));
        let replaces =
            policy(&["AutoScalingReplacingUpdate", "WillReplace"]).is_some_and(|will| will.text() != Some("false"));
        let is_fixed = size("MaxSize").is_some() && size("MinSize") == size("MaxSize");
        let share = |name, usual| match group.at(&["Properties", "MixedInstancesPolicy", "InstancesDistribution", name])
        {
            Some(node) => plain(node)?.parse().ok(),
            None => Some(usual),
        };
        let shares = share("OnDemandBaseCapacity", 0).zip(share("OnDemandPercentageAboveBaseCapacity", 100));
        let is_function = |node: &Node| node.tag.is_some() || node.get("Fn::If").is_some() || node.get("Ref").is_some();
        let mixed = group.at(&["Properties", "MixedInstancesPolicy"]);
        let is_computed =
            mixed.into_iter().chain(mixed.and_then(|it| it.get("InstancesDistribution"))).any(is_function);
        let market = shares.map(|(on_demand_base, on_demand_percent)| Market { on_demand_base, on_demand_percent });
        Self {
            max_size: size("MaxSize"),
            market: if is_computed { None } else { market },
            fixes_capacity: group.at(&["Properties", "DesiredCapacity"]).is_some() && !is_fixed,
            rolls_itself: replaces
                || ["AutoScalingRollingUpdate", "AutoScalingInstanceRefresh"]
                    .iter()
                    .any(|name| policy(&[name]).is_some()),
        }
    }
}

fn entries<'a>(root: &'a Node, path: &[&str]) -> impl Iterator<Item = (&'a str, &'a Node)> + use<'a> {
    root.at(path).into_iter().flat_map(Node::entries).map(|(key, value)| (key.text().unwrap_or_default(), &**value))
}

/// Its text, unless a function computes it.
fn plain(node: &Node) -> Option<&str> {
    node.text().filter(|text| node.tag.is_none() && !text.contains("{{resolve:"))
}

fn addon_version(addon: &Node) -> Option<(String, String)> {
    let property = |name| plain(addon.at(&["Properties", name])?).map(str::to_owned);
    property("AddonName").zip(property("AddonVersion"))
}

fn of_type<'a>(root: &'a Node, kind: &'a str) -> impl Iterator<Item = (&'a str, &'a Node)> {
    entries(root, &["Resources"]).filter(move |(_, resource)| resource.get("Type").and_then(Node::text) == Some(kind))
}

fn groups(root: &Node) -> impl Iterator<Item = (&str, &Node)> {
    of_type(root, GROUP_TYPE)
}

/// The template with `DesiredCapacity` cut out of its groups. An update that leaves it out keeps the current size;
/// one that has it would reset the size, and terminate what the autoscaler added.
pub fn without_desired_capacity(template: &str) -> String {
    let mut cuts = Vec::new();
    for root in yaml::documents(template).unwrap_or_default() {
        for (_, group) in groups(&root) {
            let properties = group.get("Properties").map_or(&[][..], Node::entries);
            let Some(at) = properties.iter().position(|(key, _)| key.text() == Some("DesiredCapacity")) else {
                continue;
            };
            let (key, value) = &properties[at];
            // Cutting up to a neighbour takes the separator along, be it a comma or a line break.
            match (properties.get(at + 1), at.checked_sub(1).map(|before| &properties[before])) {
                (Some((next, _)), _) => cuts.push(key.span.start..next.span.start),
                (None, Some((_, before))) => cuts.push(end_of(before, template)..end_of(value, template)),
                (None, None) => {}
            }
        }
    }
    cuts.retain(|cut| cut.start < cut.end);
    cuts.sort_by_key(|cut| std::cmp::Reverse(cut.start));
    cuts.dedup();
    cuts.into_iter().fold(template.to_owned(), |mut text, cut| {
        text.replace_range(cut, "");
        text
    })
}

/// Where a node's own text ends. The span of a block runs on to whatever follows it.
fn end_of(node: &Node, text: &str) -> usize {
    let last = node.items().last().or(node.entries().last().map(|(_, value)| value));
    match last {
        Some(last) if !text[node.span.start..].starts_with(['[', '{']) => end_of(last, text),
        _ => text[..node.span.end].trim_end().len(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(properties: &str) -> String {
        format!("Resources:\n  G:\n    Type: {GROUP_TYPE}\n    Properties:{properties}\n  Other: {{Type: é}}\n")
    }

    #[test]
    fn desired_capacity_is_cut_wherever_it_stands() {
        for (with, without) in [
            ("\n      DesiredCapacity: !Ref N\n      MaxSize: 9", "\n      MaxSize: 9"),
            ("\n      MaxSize: '9'\n      DesiredCapacity: 2", "\n      MaxSize: '9'"),
            ("\n      Tags:\n      - Key: a\n      DesiredCapacity:\n        Ref: N", "\n      Tags:\n      - Key: a"),
            (r#" {"Zones": ["a"], "DesiredCapacity": {"Ref": "N"}}"#, r#" {"Zones": ["a"]}"#),
            (" {DesiredCapacity: 2, MaxSize: 9}", " {MaxSize: 9}"),
        ] {
            assert_eq!(without_desired_capacity(&template(with)), template(without));
        }
    }

    #[test]
    fn a_computed_market_is_unknown() {
        for policy in ["!If [a, b, c]", "{InstancesDistribution: {'Fn::If': [a, b, c]} }"] {
            let outline = Outline::read(&template(&format!(" {{MixedInstancesPolicy: {policy} }}"))).unwrap().unwrap();
            assert_eq!(outline.groups["G"].market, None);
        }
    }

    #[test]
    fn a_computed_maximum_is_unknown() {
        let max = |properties| Outline::read(&template(properties)).unwrap().unwrap().groups["G"].max_size;
        assert_eq!(
            [max(" {MaxSize: '9'}"), max(" {MaxSize: !Ref 9}"), max(" {MaxSize: {Ref: N}}")],
            [Some(9), None, None]
        );
    }
}
