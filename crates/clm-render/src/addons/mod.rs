//! Add-ons: Helm charts, Kustomize overlays and folders of plain files. `docs/addons.md` describes them.
//!
//! This module gathers what `helm` and `kustomize` are given, and reads what they print. The engine runs them.

mod chart;
pub mod generated;
pub mod hooks;
mod kustomize;
mod paths;

use std::time::Duration;

use clm_core::nullable::or_default;
use clm_core::{time, yaml};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use sha2::{Digest, Sha256};

pub use chart::{Chart, Download};
pub use kustomize::Overlay;
pub use paths::{UsedPath, used_paths};

use crate::channel::{FileSet, Tree, join};

pub const DIRECTORY: &str = "cluster/addons";
/// Helm's limit for the name of a release.
const LONGEST_NAME: usize = 53;

/// What a file of [`DIRECTORY`] has rendered to, with the files that it names.
#[derive(Clone)]
pub struct AddonSpec {
    pub name: String,
    /// For messages.
    pub file: String,
    pub source: Source,
    /// It has to become healthy.
    pub waits: bool,
    pub timeout: Option<Duration>,
    pub after: Vec<String>,
    pub before_nodes: bool,
}

#[derive(Clone)]
pub enum Source {
    Helm(HelmRelease),
    Kustomize(Overlay),
    Files(FileSet),
}

#[derive(Clone)]
pub struct HelmRelease {
    pub chart: Chart,
    pub namespace: String,
    /// Each has one file. A later one wins, and `values` wins over them all.
    pub values_files: Vec<FileSet>,
    pub values: Value,
    pub skip_hooks: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AddonFile {
    helm: Option<HelmKeys>,
    kustomize: Option<PathKeys>,
    files: Option<PathKeys>,
    wait: Option<bool>,
    timeout: Option<String>,
    #[serde(deserialize_with = "or_default")]
    after: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    before_nodes: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HelmKeys {
    chart: String,
    repo: Option<String>,
    version: Option<String>,
    namespace: Option<String>,
    /// They are read from the YAML tree, by the rules that Helm has.
    #[serde(default, rename = "values")]
    _values: IgnoredAny,
    #[serde(default, deserialize_with = "or_default")]
    values_files: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    skip_hooks: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PathKeys {
    path: String,
}

/// The source that an add-on's file is in.
struct Repository<'a> {
    tree: &'a Tree,
    /// Only these are sure to have been read whole.
    mentioned: Vec<UsedPath>,
}

impl Repository<'_> {
    /// The path with its links followed. It has to exist.
    fn locate(&self, path: &str) -> Result<String, String> {
        let plain = match paths::normalise("", path) {
            Some(plain) if !path.trim().is_empty() => plain,
            _ => return Err(format!("{path:?} is no path inside the source; paths start at the source's top")),
        };
        if !plain.starts_with("cluster/") && !self.mentioned.iter().any(|it| it.covers(&plain)) {
            return Err(format!(
                "{path}: clm reads only the paths whose start it can see in this file, before that is rendered or \
                 decrypted; write it out, as in overlays/{{{{ .Cluster.Environment }}}}"
            ));
        }
        existing(self.tree, &plain)
    }

    /// One file, or all below a directory, by their paths from the top.
    fn files(&self, path: &str) -> Result<FileSet, String> {
        let real = self.locate(path)?;
        match self.tree.read(&real)? {
            Some(bytes) => Ok(FileSet::from([(real, bytes.into())])),
            None => Ok(self.tree.files_below(&real)?.into_iter().map(|(name, it)| (join(&real, &name), it)).collect()),
        }
    }
}

/// The path with its links followed, if it is a file or has any.
fn existing(tree: &Tree, path: &str) -> Result<String, String> {
    let real = tree.resolve(path).map_err(|fault| format!("{path}: {fault}"))?;
    let has_entries = |directories| tree.list(&real, directories).is_ok_and(|names| !names.is_empty());
    if tree.0.contains_key(&real) || has_entries(false) || has_entries(true) {
        Ok(real)
    } else {
        Err(format!("the source has no {path}"))
    }
}

fn is_dns_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(is_allowed) && text.trim_matches('-') == text
}

impl HelmRelease {
    fn read(name: &str, keys: HelmKeys, values: Value, repository: &Repository) -> Result<Self, String> {
        if name.len() > LONGEST_NAME || !name.split('.').all(is_dns_label) {
            return Err(format!(
                "the file's name is the release's, which has up to {LONGEST_NAME} small letters, digits and hyphens"
            ));
        }
        let namespace = keys.namespace.unwrap_or("default".to_owned());
        if !is_dns_label(&namespace) {
            return Err(format!("{namespace:?} cannot be the name of a namespace"));
        }
        if !values.is_object() && !values.is_null() {
            return Err("values must be a map".to_owned());
        }
        if let Some(event) = keys.skip_hooks.iter().find(|event| !hooks::EVENTS.contains(&event.as_str())) {
            return Err(format!("skip_hooks: Helm has no event {event:?}{}", yaml::suggestion(event, hooks::EVENTS)));
        }
        let chart = match (keys.repo, keys.chart.split_once("://")) {
            (Some(repo), _) => Chart::remote(Download::new(&repo, &keys.chart, keys.version.as_deref())?),
            (None, Some(("oci", _))) => {
                let (repo, chart) = keys.chart.rsplit_once('/').unwrap_or_default();
                Chart::remote(Download::new(repo, chart, keys.version.as_deref())?)
            }
            (None, Some(_)) => return Err("give the repository's address as repo, and the name as chart".to_owned()),
            (None, None) => Chart::local(repository.tree, &repository.locate(&keys.chart)?, keys.version.as_deref())?,
        };
        let values_file = |path: &String| {
            let real = repository.locate(path)?;
            let bytes = repository.tree.read(&real)?.ok_or(format!("values_files: {path} is a directory"))?;
            Ok::<_, String>(FileSet::from([(real, bytes.into())]))
        };
        let values_files = keys.values_files.iter().map(values_file).collect::<Result<_, _>>()?;
        Ok(Self { chart, namespace, values_files, values, skip_hooks: keys.skip_hooks })
    }
}

impl AddonSpec {
    /// `text` is what the template at `path` has rendered to. If that is nothing, the cluster has no such add-on.
    pub(crate) fn read(
        name: &str,
        file: &str,
        text: &str,
        tree: &Tree,
        path: &str,
    ) -> Result<Option<Self>, yaml::Error> {
        let Some(root) = yaml::documents(text)?.into_iter().next() else { return Ok(None) };
        if root.get("apiVersion").is_some() {
            let advice = "put it in a component, or in a folder that an add-on names with files";
            return Err(yaml::Error::at(root.line, format!("this is a Kubernetes object, and no add-on; {advice}")));
        }
        if let Some(values) = root.get("values")
            && root.get("helm").is_some()
        {
            return Err(yaml::Error::at(values.line, "values belongs under helm; indent it"));
        }
        let keys: AddonFile = yaml::single(text)?;
        let at = |key: &'static str| {
            let line = root.get(key).unwrap_or(&root).line;
            move |message: String| yaml::Error::at(line, format!("{key}: {message}"))
        };
        let repository = Repository { tree, mentioned: paths::mentioned_in(tree, path) };
        let source = match (keys.helm, keys.kustomize, keys.files) {
            (Some(helm), None, None) => {
                let values = root.at(&["helm", "values"]).map(yaml::Node::to_json).unwrap_or_default();
                Source::Helm(HelmRelease::read(name, helm, values, &repository).map_err(at("helm"))?)
            }
            (None, Some(PathKeys { path }), None) => {
                let overlay = repository.locate(&path).and_then(|directory| Overlay::gather(tree, directory));
                Source::Kustomize(overlay.map_err(at("kustomize"))?)
            }
            (None, None, Some(PathKeys { path })) => Source::Files(repository.files(&path).map_err(at("files"))?),
            _ => return Err(yaml::Error::at(root.line, "an add-on has exactly one of helm, kustomize and files")),
        };
        Ok(Some(Self {
            name: name.to_owned(),
            file: file.to_owned(),
            source,
            waits: keys.wait.unwrap_or(true),
            timeout: keys.timeout.as_deref().map(time::positive_duration).transpose().map_err(at("timeout"))?,
            after: keys.after,
            before_nodes: keys.before_nodes,
        }))
    }
}

/// A hash of several things. No two lists of parts give the same input.
pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_be_bytes());
        hash.update(part);
    }
    hex::encode(hash.finalize())
}

pub fn digest_of_files(files: &FileSet) -> String {
    digest(files.iter().flat_map(|(path, bytes)| [path.as_bytes(), bytes]))
}

/// As Helm does it: maps are merged, and anything else is replaced.
pub fn merge_values(into: &mut Value, later: Value) {
    match (into, later) {
        (Value::Object(into), Value::Object(later)) => {
            later.into_iter().for_each(|(key, value)| merge_values(into.entry(key).or_insert(Value::Null), value));
        }
        (into, later) => *into = later,
    }
}
