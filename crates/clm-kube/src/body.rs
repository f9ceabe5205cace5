//! What is sent for a manifest: the object as its author meant it, without what belongs to others.

use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::manifest::Manifest;
use serde_json::{Value, json};

use crate::discovery::Resource;
use crate::fields::{self, members};
use crate::ownership;

/// A manifest that was exported from a cluster has these.
const SERVER_METADATA: [&str; 6] =
    ["resourceVersion", "uid", "generation", "creationTimestamp", "managedFields", "selfLink"];
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Calls `visit` on every map in the value, with its path as the server writes it in an error.
pub fn visit_maps(value: &mut Value, path: &str, visit: &mut impl FnMut(&str, &mut serde_json::Map<String, Value>)) {
    match value {
        Value::Object(map) => {
            visit(path, map);
            map.iter_mut().for_each(|(key, below)| visit_maps(below, &path_of(path, key), visit));
        }
        Value::Array(items) => {
            items.iter_mut().enumerate().for_each(|(at, item)| visit_maps(item, &format!("{path}[{at}]"), visit))
        }
        _ => {}
    }
}

pub fn path_of(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") }
}

/// The server folds `stringData` into `data` after it has worked out who owns what, and so would never remove a key.
fn fold_string_data(secret: &mut Value) {
    let is_plain = secret["stringData"].as_object().is_some_and(|plain| plain.values().all(Value::is_string));
    if is_plain && (secret["data"].is_object() || secret["data"].is_null()) {
        let plain = secret.as_object_mut().and_then(|object| object.remove("stringData")).unwrap_or_default();
        for (key, text) in plain.as_object().into_iter().flatten() {
            secret["data"][key] = json!(BASE64_STANDARD.encode(text.as_str().unwrap_or_default()));
        }
    }
}

/// An apply takes a variable only once. A container gets the last value, unless another refers to an earlier one.
fn drop_repeated_variables(variables: &mut Vec<Value>) {
    let all = variables.clone();
    let mut later = (1..).map(|at| &all[at..]);
    variables.retain(|variable| {
        let name = variable["name"].as_str().unwrap_or_default();
        let later = later.next().unwrap_or_default();
        let Some(next) = later.iter().position(|other| other["name"] == name) else { return true };
        let reference = format!("$({name})");
        later[..=next].iter().any(|other| other["value"].as_str().is_some_and(|value| value.contains(&reference)))
    });
}

/// Such as `Cg==`, which stands in until an injector brings the authority.
fn is_placeholder_bundle(bundle: &Value) -> bool {
    let decoded = bundle.as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
    decoded.is_some_and(|bytes| !String::from_utf8_lossy(&bytes).contains("-----BEGIN"))
}

pub fn of(manifest: &Manifest, resource: &Resource) -> Value {
    let mut object = manifest.object().clone();
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|key, _| !SERVER_METADATA.contains(&key.as_str()));
        metadata.get_mut("annotations").and_then(Value::as_object_mut).map(|all| all.remove(LAST_APPLIED));
        if !resource.namespaced || manifest.namespace().is_none() {
            metadata.remove("namespace");
        }
    }
    if manifest.is_secret() {
        fold_string_data(&mut object);
    }
    let has_bundles = manifest.is_webhook() || manifest.is_definition() || manifest.kind() == "APIService";
    visit_maps(&mut object, "", &mut |path, map| {
        if has_bundles && map.get("caBundle").is_some_and(is_placeholder_bundle) {
            map.remove("caBundle");
        }
        let is_container = path.rsplit_once('[').is_some_and(|(list, _)| list.to_lowercase().ends_with("containers"));
        if is_container && let Some(Value::Array(variables)) = map.get_mut("env") {
            drop_repeated_variables(variables);
        }
    });
    object
}

pub fn is_blank(value: &Value) -> bool {
    value.is_null() || *value == json!("") || *value == json!([]) || *value == json!({})
}

fn drop_filled_blanks(body: &mut Value, live: &Value, theirs: &Value, ours: &Value) {
    for (key, their_part) in members(theirs) {
        let (Some(part), Some(live_part)) = (fields::get_mut(body, key), fields::get(live, key)) else { continue };
        if is_blank(part) && !is_blank(live_part) && ours.get(key).is_none() {
            fields::remove(body, key);
        } else {
            drop_filled_blanks(part, live_part, their_part, &ours[key]);
        }
    }
}

/// Leaves out the empty values that a controller has filled in, such as the rules of an aggregated ClusterRole.
pub fn spare_filled_blanks(body: &mut Value, live: &Value) {
    drop_filled_blanks(body, live, &ownership::controllers_fields(live), &ownership::our_fields(live));
}

/// Replicas that are ours would go back to 1 when the manifest leaves them to an autoscaler. So they are sent as they
/// are, until the autoscaler takes them.
pub fn keep_replicas(body: &mut Value, live: &Value) {
    let are_ours = ownership::our_fields(live).pointer("/f:spec/f:replicas").is_some();
    let is_scalable = live["status"]["replicas"].is_number() || live["apiVersion"] == "apps/v1";
    if are_ours && is_scalable && body["spec"].is_object() && body["spec"]["replicas"].is_null() {
        body["spec"]["replicas"] = live["spec"]["replicas"].clone();
    }
}

/// The server reads an apply as YAML, in which these characters are line breaks or not allowed.
pub fn encode(body: &Value) -> Vec<u8> {
    let mut text = String::new();
    for character in body.to_string().chars() {
        match u32::from(character) {
            code @ (0x7f..=0x9f | 0x2028 | 0x2029 | 0xfeff | 0xfffe | 0xffff) => text += &format!("\\u{code:04x}"),
            _ => text.push(character),
        }
    }
    text.into_bytes()
}
