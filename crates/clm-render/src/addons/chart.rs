//! Gathers a chart with its dependencies, so that `helm` can render it from a copy that has nothing else.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use clm_core::yaml;

use super::paths::normalise;
use super::{digest, digest_of_files, existing};
use crate::channel::{FileSet, Tree, join};

pub(super) const METADATA: &str = "Chart.yaml";
/// Charts that depend on each other would never end.
const MOST_DEPTH: usize = 8;

/// The paths are those of the copy.
#[derive(Clone, Default)]
pub struct Chart {
    /// A directory, or an archive.
    pub path: String,
    pub files: FileSet,
    /// Archives that are yet to be fetched.
    pub downloads: BTreeMap<String, Download>,
}

/// One version of a chart, in a chart repository or an OCI registry.
#[derive(Debug, Clone, PartialEq)]
pub struct Download {
    pub repository: String,
    /// In a registry, it may end in `@sha256:` and a digest.
    pub name: String,
    pub version: Option<String>,
}

struct Dependency {
    name: String,
    repository: String,
    version: String,
}

fn is_exact(version: &str) -> bool {
    let (numbers, rest) = version.split_once(['-', '+']).unwrap_or((version, ""));
    let numbers: Vec<&str> = numbers.strip_prefix('v').unwrap_or(numbers).split('.').collect();
    numbers.len() == 3
        && numbers.iter().all(|number| number.parse::<u64>().is_ok())
        && rest.chars().all(|c| c.is_ascii_alphanumeric() || ".-+".contains(c))
}

impl Download {
    pub(super) fn new(repository: &str, name: &str, version: Option<&str>) -> Result<Self, String> {
        let Some(("http" | "https" | "oci", rest)) = repository.split_once("://") else {
            return Err(format!("the repository of {name} must be an address that starts with https:// or oci://"));
        };
        if rest.split('/').next().is_some_and(|host| host.contains('@')) {
            return Err(format!("the address of {name} has a login; give that to Helm's own configuration instead"));
        }
        let is_oci = repository.starts_with("oci");
        let has_digest = is_oci && name.contains("@sha256:");
        let (name, version) = match name.split_once(':') {
            Some((name, tag)) if is_oci && !has_digest && version.is_none() => (name, Some(tag)),
            _ => (name, version),
        };
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@:".contains(c));
        if !is_name {
            return Err(format!("{name:?} cannot be the name of a chart"));
        }
        if !version.map_or(has_digest, is_exact) {
            let given = version.map(|version| format!(", and not {version}")).unwrap_or_default();
            return Err(format!(
                "{name} needs a pinned version, such as 1.2.3{given}, so that production gets what was tested"
            ));
        }
        let repository = repository.trim_end_matches('/').to_owned();
        Ok(Self { repository, name: name.to_owned(), version: version.map(str::to_owned) })
    }
}

impl fmt::Display for Download {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = self.version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        write!(f, "{}{version} from {}", self.name, self.repository)
    }
}

fn document(tree: &Tree, path: &str) -> Option<std::rc::Rc<yaml::Node>> {
    yaml::documents(&yaml::decode(tree.read(path).ok()??).ok()?).ok()?.into_iter().next()
}

fn field(node: &yaml::Node, key: &str) -> String {
    node.get(key).and_then(yaml::Node::text).unwrap_or_default().to_owned()
}

/// Helm reports a file that cannot be read.
fn dependencies(tree: &Tree, directory: &str, files: [&str; 2]) -> Vec<Dependency> {
    let documents: Vec<_> = files.iter().filter_map(|file| document(tree, &join(directory, file))).collect();
    let entries = documents.iter().filter_map(|root| root.get("dependencies")).flat_map(yaml::Node::items);
    let read = |it: &yaml::Node| Dependency {
        name: field(it, "name"),
        repository: field(it, "repository"),
        version: field(it, "version"),
    };
    entries.map(|entry| read(entry)).collect()
}

fn declared(tree: &Tree, directory: &str) -> Vec<Dependency> {
    dependencies(tree, directory, [METADATA, "requirements.yaml"])
}

/// The paths of those with a `file://` address, from the chart's directory.
pub(super) fn local_dependencies(tree: &Tree, directory: &str) -> Vec<String> {
    let all = declared(tree, directory);
    all.iter().filter_map(|it| it.repository.strip_prefix("file://")).map(str::to_owned).collect()
}

/// Without what changes no object, and so must run no hook: a README that no template reads, and CRLF in YAML.
fn essentials(mut files: FileSet) -> impl Iterator<Item = (String, Arc<[u8]>)> {
    let is_template = |name: &str| name.contains("templates/");
    let reads_files =
        files.iter().any(|(name, it)| is_template(name) && String::from_utf8_lossy(it).contains(".Files"));
    files.retain(|name, _| reads_files || !name.to_uppercase().starts_with("README"));
    files.into_iter().map(move |(name, bytes)| match std::str::from_utf8(&bytes) {
        Ok(text) if text.contains("\r\n") && (is_template(&name) || name.ends_with(".yaml")) => {
            let text = text.replace("\r\n", "\n");
            (name, text.as_bytes().into())
        }
        _ => (name, bytes),
    })
}

impl Chart {
    pub(super) fn remote(download: Download) -> Self {
        let path = "chart.tgz".to_owned();
        Self { downloads: BTreeMap::from([(path.clone(), download)]), path, files: FileSet::new() }
    }

    pub(super) fn local(tree: &Tree, path: &str, version: Option<&str>) -> Result<Self, String> {
        if let Some(archive) = tree.read(path)? {
            let path = "chart.tgz".to_owned();
            return Ok(Self { files: FileSet::from([(path.clone(), archive.into())]), path, ..Self::default() });
        }
        let own_version = document(tree, &join(path, METADATA)).map(|root| field(&root, "version"));
        if let Some((wanted, own)) = version.zip(own_version).filter(|(wanted, own)| wanted != own) {
            return Err(format!("the chart in {path} has the version {own}, and not {wanted}"));
        }
        let mut chart = Self { path: "chart".to_owned(), ..Self::default() };
        chart.add(tree, path, "chart", 0).map(|()| chart)
    }

    /// Copies a chart's directory to `place`, and adds the dependencies that its `charts/` lacks.
    fn add(&mut self, tree: &Tree, directory: &str, place: &str, depth: usize) -> Result<(), String> {
        let files = tree.files_below(directory)?;
        if !files.contains_key(METADATA) {
            return Err(format!("{directory} has no {METADATA}"));
        }
        if depth > MOST_DEPTH {
            return Err(format!("{directory}: its dependencies go more than {MOST_DEPTH} deep"));
        }
        let vendored = tree.list(&join(directory, "charts"), true)?;
        let vendored =
            vendored.iter().filter_map(|name| document(tree, &join(directory, &format!("charts/{name}/{METADATA}"))));
        let vendored: Vec<String> = vendored.map(|root| field(&root, "name")).collect();
        let locked = dependencies(tree, directory, ["Chart.lock", "requirements.lock"]);
        for Dependency { name, repository, version } in declared(tree, directory) {
            let blame = |fault: String| format!("{}: dependency: {fault}", join(directory, METADATA));
            let is_archive = |path: &String| {
                let version = path.strip_prefix(&format!("charts/{name}-")).and_then(|it| it.strip_suffix(".tgz"));
                version.is_some_and(is_exact)
            };
            if vendored.contains(&name) || files.keys().any(is_archive) {
                continue;
            }
            if name.contains('/') || name.starts_with('.') || repository.is_empty() {
                return Err(blame(format!("{name:?} is not in charts/, and cannot be fetched")));
            }
            if let Some(written) = repository.strip_prefix("file://") {
                let path =
                    normalise(directory, written).ok_or_else(|| blame(format!("{written} is outside the source")))?;
                self.add(tree, &existing(tree, &path).map_err(blame)?, &format!("{place}/charts/{name}"), depth + 1)?;
                continue;
            }
            let version = match locked.iter().find(|it| it.name == name) {
                Some(lock) if !is_exact(&version) => &lock.version,
                _ => &version,
            };
            let download = Download::new(&repository, &name, Some(version));
            let download = download.map_err(|fault| blame(format!("{fault}; pin it, or commit Chart.lock")))?;
            self.downloads.insert(format!("{place}/charts/{name}-{version}.tgz"), download);
        }
        self.files.extend(essentials(files).map(|(name, bytes)| (join(place, &name), bytes)));
        Ok(())
    }

    pub fn digest(&self) -> String {
        let downloads = self.downloads.iter().map(|(path, download)| format!("{path} {download}"));
        digest(downloads.chain([digest_of_files(&self.files)]))
    }
}
