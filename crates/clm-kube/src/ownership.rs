//! Who manages an object's fields.
//!
//! Server-side apply removes a field only if no other manager has it. So what another tool has written has to become
//! ours alone, or it would stay when the manifest drops it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::fields::{self, members};

pub const MANAGER: &str = "clm";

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

pub fn is_from_kubectl_apply(object: &Value) -> bool {
    entries(object).iter().any(is_kubectl_apply)
}

fn fields_of(object: &Value, test: impl Fn(&Value) -> bool) -> Value {
    let mut all = json!({});
    entries(object).iter().filter(|entry| test(entry)).for_each(|entry| fields::unite(&mut all, &entry["fieldsV1"]));
    all
}

pub fn our_fields(object: &Value) -> Value {
    fields_of(object, is_ours)
}

/// What programs other than kubectl have written.
pub fn controllers_fields(object: &Value) -> Value {
    fields_of(object, |entry| entry["manager"] != MANAGER && !is_kubectl(entry))
}

/// Something has set its replicas through the `scale` subresource.
pub fn is_scaled_by_controller(object: &Value) -> bool {
    entries(object).iter().any(|entry| entry["subresource"] == "scale" && !is_kubectl(entry))
}

/// Merges the entries of `kubectl apply` into ours.
fn adopt(entries: &[Value]) -> Vec<Value> {
    let (theirs, mut kept): (Vec<Value>, Vec<Value>) = entries.iter().cloned().partition(is_kubectl_apply);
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

/// The object with the fields of `kubectl apply` as ours.
pub fn adopted(live: &Value) -> Value {
    let mut object = live.clone();
    if is_from_kubectl_apply(live) {
        object["metadata"]["managedFields"] = adopt(entries(live)).into();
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
    let mut others = fields_of(managed, |entry| !is_ours(entry));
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
