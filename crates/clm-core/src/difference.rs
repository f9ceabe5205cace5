//! The fields in which two objects differ, fit to be shown.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

use crate::manifest::Manifest;
use crate::secret::MASK;

/// The entries of a list that all have one of these are told apart by it, and not by their position.
const KEYS: [&str; 3] = ["name", "Key", "InstanceType"];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Field {
    /// Such as `spec.containers[web].image`.
    pub path: String,
    /// A list of plain values has a line for each.
    pub before: Option<String>,
    pub after: Option<String>,
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn flatten(path: String, value: &Value, leaves: &mut BTreeMap<String, String>) {
    match value {
        Value::Null => {}
        Value::Object(map) if !map.is_empty() => {
            let below = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
            map.iter().for_each(|(key, value)| flatten(below(key), value, leaves));
        }
        Value::Array(items) if items.iter().any(|item| item.is_object() || item.is_array()) => {
            let names = |key: &&str| items.iter().filter_map(|item| item[*key].as_str()).collect::<BTreeSet<_>>().len();
            let key = KEYS.iter().find(|key| names(key) == items.len());
            for (at, item) in items.iter().enumerate() {
                flatten(format!("{path}[{}]", key.map_or(at.to_string(), |key| text(&item[*key]))), item, leaves);
            }
        }
        Value::Array(items) => drop(leaves.insert(path, items.iter().map(|item| text(item) + "\n").collect())),
        plain => drop(leaves.insert(path, text(plain))),
    }
}

/// `mask` hides the secrets that are known. Their earlier values are not, so in an object that holds one, nothing
/// that it used to hold is shown.
pub fn between(before: &Value, after: &Value, mask: impl Fn(&str) -> String) -> Vec<Field> {
    let is_secret = [before, after].iter().any(|object| object["kind"] == "Secret");
    let [mut before, mut after] = [before, after].map(|value| {
        let mut leaves = BTreeMap::new();
        flatten(String::new(), value, &mut leaves);
        leaves
    });
    let holds_secret = after.values().any(|value| mask(value) != *value);
    let paths: BTreeSet<String> =
        before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path)).cloned().collect();
    let field = |path: String| {
        // kubectl keeps a copy of the whole object in an annotation.
        let is_hidden = is_secret && !path.starts_with("metadata.labels.") && path != "type"
            || path.ends_with("/last-applied-configuration");
        let show = |value: String, is_hidden| if is_hidden { MASK.to_owned() } else { mask(&value) };
        let before = before.remove(&path).map(|value| show(value, is_hidden || holds_secret));
        Field { before, after: after.remove(&path).map(|value| show(value, is_hidden)), path: mask(&path) }
    };
    paths.into_iter().map(field).collect()
}

/// The content of an object that is to be made, without what names it. A definition's schemas would bury the rest.
pub fn of_new(manifest: &Manifest, mask: impl Fn(&str) -> String) -> Vec<Field> {
    let mut object = manifest.object().clone();
    let versions = object.pointer_mut("/spec/versions").and_then(Value::as_array_mut);
    if let Some(versions) = versions
        && manifest.is_definition()
    {
        for version in versions {
            version.as_object_mut().map(|version| version.remove("schema"));
        }
    }
    let mut fields = between(&Value::Null, &object, mask);
    fields.retain(|it| !["apiVersion", "kind", "metadata.name", "metadata.namespace"].contains(&it.path.as_str()));
    fields
}

impl Field {
    pub fn hide_earlier_value(&mut self) {
        self.before = self.before.take().map(|_| MASK.to_owned());
    }

    /// All that it had, it still has.
    pub fn only_adds(&self) -> bool {
        let after = self.after.as_deref().unwrap_or_default();
        self.before.iter().flat_map(|before| before.lines()).all(|line| after.lines().any(|kept| kept == line))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn shown(before: Value, after: Value) -> Vec<String> {
        let fields = between(&before, &after, |text| text.replace("hunter2", MASK));
        fields
            .into_iter()
            .map(|it| format!("{} {:?} {:?}", it.path, it.before.unwrap_or_default(), it.after.unwrap_or_default()))
            .collect()
    }

    #[test]
    fn an_entry_that_moves_in_its_list_has_not_changed() {
        let a = json!({"name": "a", "args": ["-v"]});
        let b = json!({"name": "b"});
        let found = shown(json!({"c": [a]}), json!({"c": [b, {"name": "a", "args": ["-v", "-x"]}]}));
        assert_eq!(found, [r#"c[a].args "-v\n" "-v\n-x\n""#, r#"c[b].name "" "b""#]);
    }

    #[test]
    fn neither_a_secret_nor_its_earlier_value_is_shown() {
        let secret = |value| json!({"kind": "Secret", "data": {"key": value}});
        assert_eq!(shown(secret("b2xk"), secret("bmV3")), [r#"data.key "<secret>" "<secret>""#]);
        let found = shown(json!({"old": "pw=earlier"}), json!({"new": "pw=hunter2"}));
        assert_eq!(found, [r#"new "" "pw=<secret>""#, r#"old "<secret>" """#]);
    }
}
