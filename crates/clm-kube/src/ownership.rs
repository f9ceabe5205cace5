//! Who manages an object's fields.
//!
//! Server-side apply removes a field only if no other manager has it. So what `kubectl apply` set has to become ours,
//! or it would stay when the manifest drops it.

use serde_json::{Value, json};

pub const MANAGER: &str = "clm";

fn managers(object: &Value) -> &[Value] {
    object["metadata"]["managedFields"].as_array().map_or(&[], Vec::as_slice)
}

fn is_ours(entry: &Value) -> bool {
    entry["manager"] == MANAGER && entry["operation"] == "Apply"
}

fn is_kubectl(entry: &Value) -> bool {
    let last_applied = "/fieldsV1/f:metadata/f:annotations/f:kubectl.kubernetes.io~1last-applied-configuration";
    let applied = entry["manager"] == "kubectl-client-side-apply" || entry.pointer(last_applied).is_some();
    applied && entry["operation"] == "Update" && entry["subresource"].is_null()
}

pub fn is_foreign(object: &Value) -> bool {
    managers(object).iter().any(is_kubectl)
}

fn unite(into: &mut Value, fields: &Value) {
    for (key, below) in fields.as_object().into_iter().flatten() {
        match into.get_mut(key) {
            Some(existing) => unite(existing, below),
            None => into[key] = below.clone(),
        }
    }
}

/// The object's `managedFields`, with kubectl's entries merged into ours.
pub fn taken_over(object: &Value) -> Vec<Value> {
    let (theirs, mut kept): (Vec<Value>, Vec<Value>) = managers(object).iter().cloned().partition(is_kubectl);
    for mut entry in theirs {
        // Once ours, it would go back to 1 if the manifest leaves it to an autoscaler.
        if let Some(spec) = entry.pointer_mut("/fieldsV1/f:spec").and_then(Value::as_object_mut) {
            spec.remove("f:replicas");
        }
        match kept.iter_mut().find(|entry| is_ours(entry)) {
            Some(ours) if ours["apiVersion"] == entry["apiVersion"] => unite(&mut ours["fieldsV1"], &entry["fieldsV1"]),
            Some(_) => {}
            None => {
                (entry["manager"], entry["operation"]) = (json!(MANAGER), json!("Apply"));
                kept.push(entry);
            }
        }
    }
    kept
}

/// The object without what changes by itself, or with every write.
pub fn essence(mut object: Value) -> Value {
    let owners: Vec<Value> =
        managers(&object).iter().filter(|entry| is_ours(entry)).map(|entry| entry["fieldsV1"].clone()).collect();
    if object["metadata"].is_object() {
        (object["status"], object["metadata"]["resourceVersion"], object["metadata"]["managedFields"]) =
            (Value::Null, Value::Null, json!(owners));
    }
    object
}
