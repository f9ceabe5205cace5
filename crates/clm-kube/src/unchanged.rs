//! Tells from an object alone that an apply would leave it as it is, which spares the API server a dry run.
//!
//! That is so if our last apply set exactly the fields that the body has, and each still has the body's value. In any
//! doubt, such as `1000m` for a quantity that the server has stored as `1`, the answer is no, and a dry run decides.

use serde_json::Value;

use crate::fields::{self, members};
use crate::ownership;

/// `ours` and `theirs` are the sets of fields that we and the other managers have at this place.
fn agrees(body: &Value, live: &Value, ours: &Value, theirs: &Value) -> bool {
    if fields::is_leaf(ours) {
        return body == live && fields::is_leaf(theirs);
    }
    let part_agrees = |(key, our_part): (&String, &Value)| match (fields::get(body, key), fields::get(live, key)) {
        (Some(wanted), Some(found)) => agrees(wanted, found, our_part, &theirs[key]),
        _ => false,
    };
    // The order of a list matters, as that of a container's variables does.
    let is_in_place = |(key, _): (&String, &Value)| fields::position(body, key) == fields::position(live, key);
    let has_same_parts = match body {
        Value::Object(map) => map.len() == members(ours).count(),
        Value::Array(items) => items.len() == members(ours).count() && members(ours).all(is_in_place),
        _ => false,
    };
    has_same_parts && members(ours).all(part_agrees)
}

/// No manager has the fields that name an object.
fn without_identity(body: &Value) -> Value {
    let mut body = body.clone();
    ["f:name", "f:namespace"].into_iter().for_each(|key| fields::remove(&mut body["metadata"], key));
    if fields::is_leaf(&body["metadata"]) {
        fields::remove(&mut body, "f:metadata");
    }
    ["f:apiVersion", "f:kind"].into_iter().for_each(|key| fields::remove(&mut body, key));
    body
}

pub fn is_certain(body: &Value, live: &Value) -> bool {
    ownership::our_api_version(live) == Some(&body["apiVersion"])
        && agrees(&without_identity(body), live, &ownership::our_fields(live), &ownership::others_fields(live))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn body() -> Value {
        json!({
            "apiVersion": "example.org/v1", "kind": "App", "metadata": {"name": "a", "namespace": "b"},
            "spec": {"args": ["x"], "limits": {}, "ports": [{"port": 80}, {"port": 81}]},
        })
    }

    /// The body as it was applied, with the server's defaults and a label of someone else's.
    fn live() -> Value {
        let port = json!({".": {}, "f:port": {}});
        let ours = json!({"f:spec": {"f:args": {}, "f:limits": {}, "f:ports": {
            r#"k:{"port":80,"protocol":"TCP"}"#: port, r#"k:{"port":81,"protocol":"TCP"}"#: port,
        }}});
        let managers = json!([
            {"manager": "clm", "operation": "Apply", "apiVersion": "example.org/v1", "fieldsV1": ours},
            {"manager": "other", "operation": "Update", "fieldsV1": {"f:metadata": {"f:labels": {"f:team": {}}}}},
        ]);
        json!({
            "apiVersion": "example.org/v1", "kind": "App",
            "metadata": {"name": "a", "namespace": "b", "labels": {"team": "c"}, "managedFields": managers},
            "spec": {
                "args": ["x"], "limits": {}, "paused": false,
                "ports": [{"port": 80, "protocol": "TCP"}, {"port": 81, "protocol": "TCP"}],
            },
        })
    }

    #[test]
    fn defaults_and_other_managers_fields_leave_an_object_unchanged() {
        assert!(is_certain(&body(), &live()));
    }

    #[test]
    fn any_difference_in_values_fields_order_or_version_is_left_to_a_dry_run() {
        type Edit = fn(&mut Value, &mut Value);
        let edits: [(&str, Edit); 10] = [
            ("a new value", |body, _| body["spec"]["args"] = json!(["y"])),
            ("drift", |_, live| live["spec"]["args"] = json!(["x", "y"])),
            ("a dropped field", |body, _| fields::remove(&mut body["spec"], "f:args")),
            ("a default that is now set", |body, _| body["spec"]["paused"] = json!(false)),
            ("another's label that is now set", |body, _| body["metadata"]["labels"] = json!({"team": "c"})),
            ("a dropped item", |body, _| body["spec"]["ports"] = json!([{"port": 80}])),
            ("another order", |body, _| body["spec"]["ports"] = json!([{"port": 81}, {"port": 80}])),
            ("another version", |body, _| body["apiVersion"] = json!("example.org/v2")),
            ("no apply of ours", |_, live| live["metadata"]["managedFields"][0]["operation"] = json!("Update")),
            ("another's entry in our empty map that is now set", |body, live| {
                body["spec"]["limits"] = json!({"cpu": "1"});
                live["spec"]["limits"] = json!({"cpu": "1"});
                live["metadata"]["managedFields"][1]["fieldsV1"] = json!({"f:spec": {"f:limits": {"f:cpu": {}}}});
            }),
        ];
        for (case, edit) in edits {
            let mut body = body();
            let mut live = live();
            edit(&mut body, &mut live);
            assert!(!is_certain(&body, &live), "{case}");
        }
    }
}
