//! Reads a CloudFormation template, and refuses what is not modelled.

use std::collections::BTreeMap;

use clm_core::yaml::{self, Kind, Node};
use serde_json::{Value, json};

use super::intrinsics::{self, references};
use super::{Refusal, invalid};

pub const GROUP: &str = "AWS::AutoScaling::AutoScalingGroup";
pub const LAUNCH_TEMPLATE: &str = "AWS::EC2::LaunchTemplate";
/// Services whose resources only have to exist, unless `stacks.rs` says more of them.
const INERT: [&str; 10] = [
    "AWS::AutoScaling::LifecycleHook",
    "AWS::EC2::",
    "AWS::EKS::",
    "AWS::ElasticLoadBalancing::LoadBalancer",
    "AWS::ElasticLoadBalancingV2::TargetGroup",
    "AWS::IAM::",
    "AWS::KMS::Key",
    "AWS::Logs::LogGroup",
    "AWS::S3::Bucket",
    "AWS::SQS::Queue",
];
/// These would run machines.
const UNKNOWN: [&str; 2] = ["AWS::EC2::Instance", "AWS::EKS::Nodegroup"];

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
    let function = match node.tag.as_deref() {
        None | Some("!!str") => value,
        Some("!Ref") => json!({"Ref": value}),
        Some(tag) => json!({tag.replacen('!', "Fn::", 1): value}),
    };
    intrinsics::checked(function)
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
            let is_inert = INERT.iter().any(|start| kind.starts_with(start)) && !UNKNOWN.contains(&kind);
            if kind != GROUP && !is_inert || !resource["Condition"].is_null() {
                return invalid(format!("resource {id} ({kind}) is not modelled"));
            }
            let properties = resource["Properties"].clone();
            let rolls_itself = resource["UpdatePolicy"]["AutoScalingRollingUpdate"].is_object();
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
