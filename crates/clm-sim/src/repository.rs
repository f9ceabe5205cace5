//! A git repository in memory.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use clm_core::version::Revision;
use clm_engine::lock;
use clm_engine::ports::{ConfigSource, Error, Result};
use clm_render::Tree;

use crate::sample::{self, Files};

#[derive(Default)]
pub struct Repository {
    commits: Mutex<BTreeMap<String, Files>>,
    branches: Mutex<BTreeMap<String, String>>,
    /// The branches as of the last refresh.
    fetched: Mutex<BTreeMap<String, String>>,
    pub down: AtomicBool,
}

fn digest(content: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

impl Repository {
    /// A new branch starts from the sample channel. Gives the commit's id.
    pub fn commit(&self, branch: &str, edit: impl FnOnce(&mut Files)) -> String {
        let (mut commits, mut branches) = (lock(&self.commits), lock(&self.branches));
        let mut files =
            branches.get(branch).and_then(|head| commits.get(head)).cloned().unwrap_or_else(sample::channel);
        edit(&mut files);
        let id = digest(commits.len())[..10].to_owned();
        commits.insert(id.clone(), files);
        branches.insert(branch.to_owned(), id.clone());
        id
    }

    /// Commits new values for some defaults to `main`.
    pub fn set(&self, defaults: &[(&str, &str)]) -> String {
        self.commit("main", |files| defaults.iter().for_each(|(key, value)| sample::set_default(files, key, value)))
    }

    pub fn files(&self, commit: &str) -> Files {
        lock(&self.commits).get(commit).cloned().unwrap_or_default()
    }
}

#[async_trait]
impl ConfigSource for Repository {
    async fn refresh(&self) -> Result<()> {
        if self.down.load(Ordering::Relaxed) {
            return Err(Error::transient("git fetch failed: the host is down"));
        }
        lock(&self.fetched).clone_from(&lock(&self.branches));
        Ok(())
    }

    async fn resolve(&self, channel: &str) -> Result<Revision> {
        let commit = lock(&self.commits).contains_key(channel).then(|| channel.to_owned());
        let id = lock(&self.fetched)
            .get(channel)
            .cloned()
            .or(commit)
            .ok_or(Error::permanent(format!("there is no branch {channel:?}")))?;
        Ok(Revision { tree: digest(self.files(&id)), id })
    }

    async fn load(&self, revision: &str) -> Result<Arc<Tree>> {
        let files = lock(&self.commits)
            .get(revision)
            .cloned()
            .ok_or(Error::permanent(format!("there is no commit {revision}")))?;
        Ok(Arc::new(Tree::of(files.iter().map(|(path, text)| (path.as_str(), text.as_str())))))
    }
}
