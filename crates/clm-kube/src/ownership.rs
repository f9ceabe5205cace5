//! Who manages an object's fields.
//!
//! Server-side apply removes a field only if no other manager has it. So what another tool has written has to become
//! ours alone, or it would stay when the manifest drops it.

use std::collections::BTreeSet;

use clm_core::manifest::{HELM_RELEASE, Manifest};
use serde_json::{Value, json};

use crate::fields::{self, members};

pub const MANAGER: &str = "clm";

/// Besides kubectl's, the managers under which people change objects: by command, dashboard or script.
const HAND_TOOLS: [&str; 12] = [
    "curl",
    "dashboard",
    "go-http-client",
    "headlamp",
    "helm",
    "k9s",
    "mozilla",
    "node-fetch",
    "openapi-generator",
    "python-requests",
    "python-urllib",
    "unknown",
];

/// Several managers can each have keys of their own in these, so none of them goes as a whole.
const SHARED_MAPS: [&str; 6] = ["f:metadata", "f:labels", "f:annotations", "f:data", "f:binaryData", "f:spec"];

fn entries(object: &Value) -> &[Value] {
    object["metadata"]["managedFields"].as_array().map_or(&[], Vec::as_slice)
}

fn is_ours(entry: &Value) -> bool {
    entry["manager"] == MANAGER && entry["operation"] == "Apply"
}

/// Its fields are those of an earlier manifest of the whole object.
fn is_kubectl_apply(entry: &Value) -> bool {
    let last_applied = "/fieldsV1/f:metadata/f:annotations/f:kubectl.kubernetes.io~1last-applied-configuration";
    let is_client_side = entry["manager"] == "kubectl-client-side-apply" || entry.pointer(last_applied).is_some();
    let is_apply = if entry["operation"] == "Apply" { entry["manager"] == "kubectl" } else { is_client_side };
    is_apply && entry["subresource"].is_null()
}

/// A person's command, such as `kubectl edit` or `kubectl scale`.
fn is_kubectl(entry: &Value) -> bool {
    entry["manager"].as_str().is_some_and(|name| name.starts_with("kubectl"))
}

/// Its fields become ours: those of `kubectl apply`, and for an object of a chart those of Helm.
fn is_predecessor(entry: &Value, manifest: &Manifest) -> bool {
    let is_helm = entry["manager"] == "helm" && entry["subresource"].is_null();
    is_kubectl_apply(entry) || is_helm && manifest.annotation(HELM_RELEASE).is_some()
}

pub fn has_predecessor(object: &Value, manifest: &Manifest) -> bool {
    entries(object).iter().any(|entry| is_predecessor(entry, manifest))
}

pub fn has_our_mark(object: &Value) -> bool {
    entries(object).iter().any(is_ours)
}

/// A manager that keeps applying some of the fields that are ours.
pub fn rival_applier(object: &Value) -> Option<String> {
    let ours = our_fields(object);
    let appliers = entries(object).iter().filter(|entry| entry["operation"] == "Apply" && is_controller(entry));
    let mut rivals = appliers.filter(|entry| !fields::is_leaf(&ours) && fields::overlap(&entry["fieldsV1"], &ours));
    rivals.find_map(|entry| Some(entry["manager"].as_str()?.to_owned()))
}

/// Another applier, or a person's tool. A controller that only fills fields in is neither.
pub fn other_author(object: &Value) -> Option<String> {
    let others = entries(object).iter().filter(|entry| entry["manager"] != MANAGER && entry["subresource"].is_null());
    let mut authors = others.filter(|entry| entry["operation"] == "Apply" || !is_controller(entry));
    authors.find_map(|entry| Some(entry["manager"].as_str()?.to_owned()))
}

/// A program that would write its fields again, unlike a person's tool.
fn is_controller(entry: &Value) -> bool {
    let name = entry["manager"].as_str().unwrap_or_default().to_lowercase();
    name != MANAGER && !is_kubectl(entry) && !HAND_TOOLS.contains(&name.as_str())
}

fn remove_taken(body: &mut Value, theirs: &Value, ours: &Value) -> bool {
    let mut has_removed = false;
    for (key, their_part) in members(theirs) {
        let Some(part) = fields::get_mut(body, key) else { continue };
        if ours.get(key).is_none() && (fields::is_leaf(their_part) || key.starts_with("k:")) {
            fields::remove(body, key);
            has_removed = true;
        } else {
            has_removed |= remove_taken(part, their_part, &ours[key]);
        }
    }
    has_removed
}

/// Leaves out of a body the fields that controllers have taken from us. Gives their names.
pub fn yield_to_controllers(body: &mut Value, live: &Value) -> Vec<String> {
    let ours = our_fields(live);
    let controllers = entries(live).iter().filter(|entry| is_controller(entry) && entry["subresource"] != "status");
    let takers = controllers.filter(|entry| remove_taken(body, &entry["fieldsV1"], &ours));
    takers.filter_map(|entry| Some(entry["manager"].as_str()?.to_owned())).collect()
}

fn fields_of(object: &Value, test: impl Fn(&Value) -> bool) -> Value {
    let mut all = json!({});
    entries(object).iter().filter(|entry| test(entry)).for_each(|entry| fields::unite(&mut all, &entry["fieldsV1"]));
    all
}

pub fn our_fields(object: &Value) -> Value {
    fields_of(object, is_ours)
}

pub fn others_fields(object: &Value) -> Value {
    fields_of(object, |entry| !is_ours(entry))
}

/// The API version of our last apply.
pub fn our_api_version(object: &Value) -> Option<&Value> {
    entries(object).iter().find(|entry| is_ours(entry))?.get("apiVersion")
}

/// What programs other than kubectl have written.
pub fn controllers_fields(object: &Value) -> Value {
    fields_of(object, |entry| entry["manager"] != MANAGER && !is_kubectl(entry))
}

/// Something has set its replicas through the `scale` subresource.
pub fn is_scaled_by_controller(object: &Value) -> bool {
    entries(object).iter().any(|entry| entry["subresource"] == "scale" && !is_kubectl(entry))
}

/// Merges the predecessors' entries into ours.
fn adopt(entries: &[Value], manifest: &Manifest) -> Vec<Value> {
    let (theirs, mut kept): (Vec<Value>, Vec<Value>) =
        entries.iter().cloned().partition(|entry| is_predecessor(entry, manifest));
    for mut entry in theirs {
        match kept.iter_mut().find(|entry| is_ours(entry)) {
            Some(ours) if ours["apiVersion"] == entry["apiVersion"] => {
                fields::unite(&mut ours["fieldsV1"], &entry["fieldsV1"])
            }
            Some(_) => {}
            None => {
                entry["manager"] = json!(MANAGER);
                entry["operation"] = json!("Apply");
                kept.push(entry);
            }
        }
    }
    kept
}

/// Takes out of `theirs` what is in `ours` and no longer in the manifest. True if nothing is left of it.
fn release(theirs: &mut Value, ours: &Value, manifest: Option<&Value>) -> bool {
    let mut has_lost = false;
    for (key, our_part) in members(ours) {
        let Some(their_part) = theirs.get_mut(key) else { continue };
        let wanted = manifest.and_then(|manifest| fields::get(manifest, key));
        // Whoever created it also has the defaults in it, which cannot stand alone.
        let is_part_of_ours = !key.starts_with("f:") || fields::overlap(their_part, our_part);
        let goes_whole = wanted.is_none() && is_part_of_ours && !SHARED_MAPS.contains(&key.as_str());
        if goes_whole || release(their_part, our_part, wanted) {
            theirs.as_object_mut().map(|set| set.remove(key));
            has_lost = true;
        }
    }
    has_lost && fields::is_leaf(theirs) && (manifest.is_none() || theirs.get(".").is_none())
}

/// The object with its predecessors' fields as ours.
pub fn adopted(live: &Value, manifest: &Manifest) -> Value {
    let mut object = live.clone();
    if has_predecessor(live, manifest) {
        object["metadata"]["managedFields"] = adopt(entries(live), manifest).into();
    }
    object
}

/// Has the managers that wrote the whole object, such as `kubectl create`, let go of what the manifest drops. One that
/// applies has asked for its fields, and keeps them.
pub fn release_dropped(object: &mut Value, manifest: &Value) {
    let ours = our_fields(object);
    let Some(entries) = object.pointer_mut("/metadata/managedFields").and_then(Value::as_array_mut) else { return };
    entries.retain_mut(|entry| {
        let is_writer = entry["operation"] == "Update" && entry["subresource"].is_null();
        !(is_writer && release(&mut entry["fieldsV1"], &ours, Some(manifest)))
    });
}

/// The server converts the object to each entry's API version, and fails if one has been retired.
pub fn move_to_version(object: &mut Value, api_version: &str) {
    let Some(entries) = object.pointer_mut("/metadata/managedFields").and_then(Value::as_array_mut) else { return };
    entries.iter_mut().for_each(|entry| entry["apiVersion"] = api_version.into());
}

fn prune(object: &mut Value, ours: &Value, others: &Value, manifest: Option<&Value>) {
    for (key, our_part) in members(ours) {
        let wanted = manifest.and_then(|manifest| fields::get(manifest, key));
        if wanted.is_none() && others.get(key).is_none() {
            fields::remove(object, key);
        } else if let Some(part) = fields::get_mut(object, key) {
            prune(part, our_part, &others[key], wanted);
        }
    }
}

/// Removes from `object` what an apply would, if the managers were those of `managed`.
pub fn remove_dropped(object: &mut Value, managed: &Value, manifest: &Value) {
    let mut others = others_fields(managed);
    // The server's own fields in it have no manager.
    fields::unite(&mut others, &json!({"f:metadata": {}}));
    prune(object, &our_fields(managed), &others, Some(manifest));
}

/// The other managers of the fields that an apply leaves ours.
pub fn rivals(before: &Value, after: &Value) -> BTreeSet<String> {
    let ours = our_fields(after);
    let is_rival = |entry: &&Value| {
        entry["manager"] != MANAGER && !fields::is_leaf(&ours) && fields::overlap(&entry["fieldsV1"], &ours)
    };
    entries(before).iter().filter(is_rival).filter_map(|entry| Some(entry["manager"].as_str()?.to_owned())).collect()
}

/// The object without what changes by itself, or with every write.
pub fn essence(mut object: Value) -> Value {
    let ours = our_fields(&object);
    if object["metadata"].is_object() {
        object["status"] = Value::Null;
        object["metadata"]["resourceVersion"] = Value::Null;
        object["metadata"]["managedFields"] = ours;
    }
    object
}
