//! Sets of fields, in the form that `managedFields` has them.
//!
//! A set is a tree. Its keys are `f:NAME` for a field, `k:{…}` for the item of a list that has those keys, `v:…` for an
//! item that has that value, and `.` for the node itself.

use serde_json::Value;

/// The keys below a node, each with its own set.
pub fn members(set: &Value) -> impl Iterator<Item = (&String, &Value)> {
    set.as_object().into_iter().flatten().filter(|(key, _)| *key != ".")
}

pub fn is_leaf(set: &Value) -> bool {
    members(set).next().is_none()
}

pub fn overlap(one: &Value, other: &Value) -> bool {
    let shares = |(key, below): (&String, &Value)| other.get(key).is_some_and(|theirs| overlap(below, theirs));
    is_leaf(one) && is_leaf(other) || members(one).any(shares)
}

pub fn unite(into: &mut Value, set: &Value) {
    for (key, below) in set.as_object().into_iter().flatten() {
        match into.get_mut(key) {
            Some(existing) => unite(existing, below),
            None => into[key] = below.clone(),
        }
    }
}

/// Where in a list the item is that a key names.
pub fn position(list: &Value, key: &str) -> Option<usize> {
    let (form, text) = key.split_once(':')?;
    let wanted: Value = serde_json::from_str(text).ok()?;
    // A manifest may leave a key to its default, which is known only for a port's protocol.
    let has = |item: &Value, name: &str, value: &Value| match item.get(name) {
        Some(found) => found == value,
        None => name != "protocol" || value == "TCP",
    };
    list.as_array()?.iter().position(|item| match wanted.as_object() {
        Some(keys) if form == "k" => keys.iter().all(|(name, value)| has(item, name, value)),
        _ => *item == wanted,
    })
}

/// The part of an object that a key of a set names.
pub fn get<'a>(value: &'a Value, key: &str) -> Option<&'a Value> {
    match key.strip_prefix("f:") {
        Some(name) => value.get(name),
        None => value.get(position(value, key)?),
    }
}

pub fn get_mut<'a>(value: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    match key.strip_prefix("f:") {
        Some(name) => value.get_mut(name),
        None => position(value, key).and_then(|at| value.get_mut(at)),
    }
}

pub fn remove(value: &mut Value, key: &str) {
    match (key.strip_prefix("f:"), position(value, key), value) {
        (Some(name), _, Value::Object(map)) => drop(map.remove(name)),
        (None, Some(at), Value::Array(list)) => drop(list.remove(at)),
        _ => {}
    }
}
