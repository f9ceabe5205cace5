//! Finds the paths outside `cluster/` that add-ons use, so that a source reads those and no others.
//!
//! A source is read once for all clusters, before any template is rendered. So the paths are taken from the text of
//! the templates, and one that a template completes stands for all that begin the same way.

use std::collections::BTreeSet;

use clm_core::yaml;

use super::{DIRECTORY, chart, kustomize};
use crate::channel::{Tree, join};

/// The keys of an add-on whose values are paths.
const PATH_KEYS: [&str; 3] = ["path", "chart", "values_files"];

/// It need not exist.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsedPath {
    pub path: String,
    /// It ends within a name.
    pub is_prefix: bool,
}

impl UsedPath {
    pub fn whole(path: String) -> Self {
        Self { path, is_prefix: false }
    }

    pub fn covers(&self, path: &str) -> bool {
        let is_whole = |rest: &str| self.path.is_empty() || rest.is_empty() || rest.starts_with('/');
        path.strip_prefix(&self.path).is_some_and(|rest| self.is_prefix || is_whole(rest))
    }
}

/// A path from a directory, as one from the top. `None` if it leads outside.
pub(super) fn normalise(directory: &str, path: &str) -> Option<String> {
    if path.starts_with('/') {
        return None;
    }
    Tree::default().resolve(&join(directory, path)).ok()
}

/// What follows one of the [`PATH_KEYS`] in a line.
fn values_in(line: &str) -> impl Iterator<Item = &str> {
    let after_keys = PATH_KEYS.iter().flat_map(move |key| line.match_indices(key));
    let after_keys = after_keys.filter(move |(at, _)| !line[..*at].ends_with(char::is_alphanumeric));
    after_keys
        .filter_map(move |(at, key)| line[at + key.len()..].trim_start_matches(['"', '\'', ' ']).strip_prefix(':'))
}

/// The stretches of plain text in a value, such as `overlays/` in `"overlays/{{ .Cluster.Environment }}"`.
fn paths_in(value: &str) -> Vec<UsedPath> {
    let value = value.split(" #").next().unwrap_or_default();
    let mut paths = Vec::new();
    for piece in value.split_inclusive(['{', '}', '[', ']', '"', '\'', '`', ',', '%']) {
        let text = piece.trim_end_matches(['{', '}', '[', ']', '"', '\'', '`', ',', '%']).trim();
        let is_open = piece.ends_with(['{', '%']);
        if text.is_empty() {
            continue;
        }
        let Some(path) = normalise("", text) else { continue };
        // In a template action, a dot is not the top of the source.
        if !path.is_empty() || !is_open && !value.contains("{{") {
            paths.push(UsedPath { path, is_prefix: is_open && !text.ends_with('/') });
        }
    }
    paths
}

/// The paths in the file of one add-on.
pub(super) fn mentioned_in(tree: &Tree, file: &str) -> Vec<UsedPath> {
    let text = yaml::decode(tree.read(file).ok().flatten().unwrap_or_default()).unwrap_or_default();
    let mut paths = Vec::new();
    let mut is_continued = false;
    for line in text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let values: Vec<&str> = values_in(line).collect();
        paths.extend(values.iter().flat_map(|value| paths_in(value)));
        // A list or a long value goes on in the next lines, up to the next key.
        let has_key = line.contains(": ") || line.ends_with(':');
        if is_continued && !has_key {
            paths.extend(paths_in(line.strip_prefix("- ").unwrap_or(line)));
        } else {
            is_continued = !values.is_empty();
        }
    }
    paths
}

/// Reading these may bring kustomizations and charts that name more. It is empty for a channel with no add-on.
pub fn used_paths(tree: &Tree) -> BTreeSet<UsedPath> {
    let files = tree.list(DIRECTORY, false).unwrap_or_default();
    let files = files.into_iter().filter(|name| name.ends_with(".yaml") || name.ends_with(".yml"));
    let mut paths: BTreeSet<_> = files.flat_map(|name| mentioned_in(tree, &join(DIRECTORY, name))).collect();
    if paths.is_empty() {
        return paths;
    }
    for path in tree.0.keys() {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        let named = match name {
            chart::METADATA => chart::local_dependencies(tree, directory),
            _ if kustomize::FILE_NAMES.contains(&name) => kustomize::references(tree, path).unwrap_or_default(),
            _ => continue,
        };
        paths.extend(named.iter().filter_map(|it| normalise(directory, it)).map(UsedPath::whole));
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_covers_what_it_can_name_and_no_more() {
        let all = ["charts/dns/a", "charts/dns2/a", "overlays/test/a", "env-a/a", "my files/a", "v/a.yaml", "state/a"];
        for (template, covered) in [
            ("helm: {chart: ./charts/dns/, namespace: state}", "charts/dns/a"),
            (
                "helm:\n  chart: charts/dns # state\n  values_files:\n    - v/a.yaml\n  values:\n    x: state",
                "charts/dns/a v/a.yaml",
            ),
            (r#"kustomize: {path: "overlays/{{ .Cluster.Environment }}"}"#, "overlays/test/a"),
            ("kustomize:\n  path: env-{{ with .X }}{{ . }}{{ end }}", "env-a/a"),
            (r#"files: {path: {{ printf "overlays/%s" .X }} }"#, "overlays/test/a"),
            ("files:\r\n  path:\r\n    'my files'\r\n", "my files/a"),
            ("helm:\r  chart: charts/dns\r  namespace: state\r", "charts/dns/a"),
            ("files: {path: ../state}\n# path: state", ""),
        ] {
            let paths = used_paths(&Tree::of([("cluster/addons/a.yaml", template)]));
            let found = all.into_iter().filter(|file| paths.iter().any(|path| path.covers(file)));
            assert_eq!(Vec::from_iter(found).join(" "), covered, "{template}");
        }
    }
}
