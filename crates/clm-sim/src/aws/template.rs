//! Reads the part of CloudFormation's language that is modelled: `Ref` and `Fn::GetAtt`.

use std::collections::BTreeMap;

use clm_core::yaml::{self, Kind, Node};
use serde_json::{Value, json};

use super::{Refusal, invalid};

pub const GROUP: &str = "AWS::AutoScaling::AutoScalingGroup";
pub const LAUNCH_TEMPLATE: &str = "AWS::EC2::LaunchTemplate";
/// These only have to exist.
const INERT: [&str; 7] = [
    "AWS::ElasticLoadBalancingV2::TargetGroup",
    "AWS::ElasticLoadBalancing::LoadBalancer",
    "AWS::EC2::SecurityGroup",
    "AWS::EKS::Cluster",
    "AWS::IAM::Role",
    "AWS::KMS::Key",
    "AWS::S3::Bucket",
];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Resource {
    pub kind: String,
    pub physical_id: String,
    /// As written, with every scalar as text.
    pub properties: Value,
    pub rolls_itself: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Template {
    pub resources: BTreeMap<String, Resource>,
    pub outputs: BTreeMap<String, Value>,
}

fn plain(node: &Node) -> Result<Value, Refusal> {
    let value = match &node.kind {
        Kind::Map(..) => Value::Object(
            node.entries()
                .iter()
                .map(|(key, value)| Ok((key.text().unwrap_or_default().to_owned(), plain(value)?)))
                .collect::<Result<_, _>>()?,
        ),
        _ if node.text().is_none() => {
            Value::Array(node.items().iter().map(|item| plain(item)).collect::<Result<_, _>>()?)
        }
        _ => json!(node.text()),
    };
    let function =
        value.as_object().and_then(|map| map.keys().find(|key| key.starts_with("Fn::") && *key != "Fn::GetAtt"));
    match (node.tag.as_deref(), function) {
        (None, None) => Ok(value),
        (Some("!Ref"), _) => Ok(json!({"Ref": value})),
        (Some("!GetAtt"), _) => Ok(json!({
            "Fn::GetAtt": value.as_str().map_or(value.clone(), |path| json!(Vec::from_iter(path.splitn(2, '.')))),
        })),
        (tag, function) => {
            invalid(format!("{} is not modelled", tag.or(function.map(String::as_str)).unwrap_or_default()))
        }
    }
}

/// The logical ids that a value refers to.
pub fn references(value: &Value) -> Vec<&str> {
    match value {
        Value::Object(map) => match map.get("Ref").or(map.get("Fn::GetAtt").map(|path| &path[0])) {
            Some(id) => Vec::from_iter(id.as_str()),
            None => map.values().flat_map(references).collect(),
        },
        Value::Array(items) => items.iter().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

/// `look_up` gets a logical id, and an attribute's name or none.
pub fn resolve(value: &Value, look_up: &impl Fn(&str, Option<&str>) -> String) -> Value {
    match value {
        Value::Object(_)
            if references(value).len() == 1 && (value["Ref"].is_string() || value["Fn::GetAtt"].is_array()) =>
        {
            json!(look_up(references(value)[0], value["Fn::GetAtt"][1].as_str()))
        }
        Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), resolve(value, look_up))).collect(),
        Value::Array(items) => items.iter().map(|item| resolve(item, look_up)).collect(),
        other => other.clone(),
    }
}

impl Template {
    pub fn read(body: &str) -> Result<Self, Refusal> {
        let documents = yaml::documents(body).or_else(|error| invalid(format!("Template format error: {error}")))?;
        let root = documents.first().map(|root| plain(root)).transpose()?.unwrap_or_default();
        let entries = |key: &str| root[key].as_object().cloned().unwrap_or_default();
        let mut template = Self {
            outputs: entries("Outputs").into_iter().map(|(name, output)| (name, output["Value"].clone())).collect(),
            ..Self::default()
        };
        for (id, resource) in entries("Resources") {
            let kind = resource["Type"].as_str().unwrap_or_default();
            if kind != GROUP && kind != LAUNCH_TEMPLATE && !INERT.contains(&kind) || !resource["Condition"].is_null() {
                return invalid(format!("resource {id} ({kind}) is not modelled"));
            }
            let (properties, rolls_itself) =
                (resource["Properties"].clone(), resource["UpdatePolicy"]["AutoScalingRollingUpdate"].is_object());
            template
                .resources
                .insert(id, Resource { kind: kind.to_owned(), physical_id: String::new(), properties, rolls_itself });
        }
        let values = template.resources.values().map(|resource| &resource.properties).chain(template.outputs.values());
        match values.flat_map(references).find(|id| !template.resources.contains_key(*id)) {
            Some(id) => invalid(format!(
                "Template format error: Unresolved resource dependencies [{id}] in the Resources block of the template"
            )),
            None => Ok(template.clone()),
        }
    }
}
