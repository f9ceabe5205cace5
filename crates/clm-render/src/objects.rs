//! Finds the Kubernetes objects in YAML.

use clm_core::manifest::Manifest;
use clm_core::yaml;
use serde_json::Value;

use crate::Fault;

/// The objects that a document stands for, each with its line. The items of a list such as `RoleList` need no kind.
pub fn expand(node: &yaml::Node, found: &mut Vec<(usize, Value)>) {
    let text = |key: &str| node.get(key).and_then(yaml::Node::text).unwrap_or_default();
    // A custom kind may end in the same word.
    let is_list =
        |kind: &&str| node.get("items").is_some() && (kind.is_empty() || node.at(&["metadata", "name"]).is_none());
    let Some(kind) = text("kind").strip_suffix("List").filter(is_list) else {
        return found.push((node.line, node.to_json()));
    };
    let first = found.len();
    node.get("items").into_iter().flat_map(yaml::Node::items).for_each(|item| expand(item, found));
    if kind.is_empty() {
        return;
    }
    for item in found[first..].iter_mut().filter_map(|(_, item)| item.as_object_mut()) {
        item.entry("kind").or_insert(kind.into());
        item.entry("apiVersion").or_insert(text("apiVersion").into());
    }
}

/// The objects of a text that is no template. `place` gives the file, and the line in it, of a line of the text.
pub fn read_objects(
    reader: &mut yaml::Reader,
    text: &str,
    place: impl Fn(usize) -> (String, Option<usize>),
) -> Result<Vec<Manifest>, Fault> {
    let fault = |line, message: String| {
        let (file, line) = place(line);
        Fault::new(&file, line, message)
    };
    let mut found = Vec::new();
    for document in reader.documents(text).map_err(|error| fault(error.line, error.message))? {
        expand(&document, &mut found);
    }
    let read = |(line, object)| {
        let origin = match place(line) {
            (file, Some(line)) => format!("{file}:{line}"),
            (file, None) => file,
        };
        Manifest::new(origin, object).map_err(|message| fault(line, message))
    };
    found.into_iter().map(read).collect()
}
