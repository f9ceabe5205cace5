//! A kubeconfig with a context for each cluster of a fleet. It is parsed only when it has changed.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use clm_core::yaml::suggestion;
use clm_engine::lock;
use clm_engine::ports::{Error, Result};
use kube::config::{Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext};

use crate::config::unusable;

/// A file system's clock may be too coarse to tell two writes apart that are closer than this.
const CLOCK_STEP: Duration = Duration::from_millis(50);

pub struct KubeconfigFile {
    path: PathBuf,
    parsed: Mutex<Option<Parsed>>,
}

struct Parsed {
    /// `None` if the file was too new to be told from its next version.
    version: Option<(u64, u64, i64, i64)>,
    contexts: HashMap<String, NamedContext>,
    clusters: HashMap<String, NamedCluster>,
    users: HashMap<String, NamedAuthInfo>,
}

/// Of two entries with one name, the first counts.
fn by_name<T>(entries: Vec<T>, name: impl Fn(&T) -> &String) -> HashMap<String, T> {
    entries.into_iter().rev().map(|entry| (name(&entry).clone(), entry)).collect()
}

pub struct Context {
    pub name: String,
    pub server: Option<String>,
}

pub(crate) fn absent() -> Error {
    Error::permanent("there is no kubeconfig; give --kubeconfig, or set KUBECONFIG")
}

/// A file, or else those that kubectl would read. `None` if none is named, and the home directory has none.
pub(crate) fn read(path: Option<&Path>) -> Result<Option<Kubeconfig>> {
    let mut paths: Vec<PathBuf> = match (path, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(path), _) => return Kubeconfig::read_from(path).map(Some).map_err(unusable),
        (None, Some(list)) => std::env::split_paths(&list).collect(),
        (None, None) => match std::env::home_dir().map(|home| home.join(".kube/config")) {
            Some(path) if path.symlink_metadata().is_ok() => return read(Some(&path)),
            _ => return Ok(None),
        },
    };
    paths.retain(|path| path.try_exists().unwrap_or(true));
    if paths.is_empty() {
        return Err(Error::permanent("none of the files in KUBECONFIG exists"));
    }
    let merged = paths.iter().try_fold(Kubeconfig::default(), |all, path| all.merge(Kubeconfig::read_from(path)?));
    merged.map(Some).map_err(unusable)
}

/// Those of a file, or else of the files that kubectl would read.
pub fn contexts(path: Option<&Path>) -> Result<Vec<Context>> {
    let all = read(path)?.ok_or_else(absent)?;
    let clusters = by_name(all.clusters, |it| &it.name);
    let context = |named: NamedContext| Context {
        server: named.context.and_then(|context| clusters.get(&context.cluster)?.cluster.as_ref()?.server.clone()),
        name: named.name,
    };
    Ok(all.contexts.into_iter().map(context).collect())
}

impl KubeconfigFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, parsed: Mutex::default() }
    }

    fn version(&self) -> Option<(u64, u64, i64, i64)> {
        let file = self.path.metadata().ok()?;
        let is_new = SystemTime::now().duration_since(file.modified().ok()?).is_ok_and(|age| age < CLOCK_STEP);
        (!is_new).then(|| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    }

    /// A kubeconfig with only this context.
    pub(crate) fn only(&self, name: &str) -> Result<Kubeconfig> {
        let version = self.version();
        let mut cached = lock(&self.parsed);
        let parsed = match cached.take().filter(|parsed| version.is_some() && parsed.version == version) {
            Some(parsed) => parsed,
            None => {
                let all = Kubeconfig::read_from(&self.path).map_err(unusable)?;
                Parsed {
                    version,
                    contexts: by_name(all.contexts, |it| &it.name),
                    clusters: by_name(all.clusters, |it| &it.name),
                    users: by_name(all.auth_infos, |it| &it.name),
                }
            }
        };
        let Parsed { contexts, clusters, users, .. } = cached.insert(parsed);
        let Some(named) = contexts.get(name) else {
            let mut names: Vec<&str> = contexts.keys().map(String::as_str).collect();
            names.sort_unstable();
            return Err(Error::permanent(format!("the kubeconfig has no context {name:?}{}", suggestion(name, names))));
        };
        let context = named.context.as_ref();
        Ok(Kubeconfig {
            contexts: vec![named.clone()],
            clusters: Vec::from_iter(context.and_then(|it| clusters.get(&it.cluster)).cloned()),
            auth_infos: Vec::from_iter(context.and_then(|it| users.get(it.user.as_ref()?)).cloned()),
            ..Kubeconfig::default()
        })
    }
}
