//! A git repository in memory.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use clm_core::history::Commit;
use clm_core::version::Revision;
use clm_engine::lock;
use clm_engine::ports::{ConfigSource, Error, Result};
use clm_render::{Rules, Tree};

use crate::sample::{self, Files};

#[derive(Default)]
pub struct Repository {
    commits: Mutex<BTreeMap<String, Files>>,
    branches: Mutex<BTreeMap<String, String>>,
    /// The branches as of the last refresh.
    fetched: Mutex<BTreeMap<String, String>>,
    parents: Mutex<BTreeMap<String, String>>,
    /// On the way to each commit.
    milestones: Mutex<BTreeMap<String, Vec<Revision>>>,
    subjects: Mutex<BTreeMap<String, String>>,
    /// How often a revision's files have been read.
    pub loads: AtomicUsize,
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
        let parent = lock(&self.branches).get(branch).cloned();
        let mut files = parent.as_ref().map_or_else(sample::channel, |parent| self.files(parent));
        edit(&mut files);
        let id = digest(lock(&self.commits).len())[..10].to_owned();
        lock(&self.commits).insert(id.clone(), files);
        lock(&self.branches).insert(branch.to_owned(), id.clone());
        lock(&self.parents).extend(parent.clone().map(|parent| (id.clone(), parent)));

        let revision = self.revision(&id);
        let mut milestones = lock(&self.milestones);
        let mut stops = parent.and_then(|parent| milestones.get(&parent).cloned()).unwrap_or_default();
        if !revision.milestone.is_empty() && stops.iter().all(|stop| stop.milestone != revision.milestone) {
            stops.push(revision);
        }
        milestones.insert(id.clone(), stops);
        id
    }

    fn revision(&self, id: &str) -> Revision {
        let files = self.files(id);
        Revision {
            id: id.to_owned(),
            milestone: files.get(Rules::PATH).map(|text| Rules::milestone(text.as_bytes())).unwrap_or_default(),
            tree: digest(files),
            ..Revision::default()
        }
    }

    /// Commits new values for some defaults to `main`.
    pub fn set(&self, defaults: &[(&str, &str)]) -> String {
        let id = self
            .commit("main", |files| defaults.iter().for_each(|(key, value)| sample::set_default(files, key, value)));
        let changes: Vec<String> = defaults.iter().map(|(key, value)| format!("{key} to {value}")).collect();
        lock(&self.subjects).extend((!changes.is_empty()).then(|| (id.clone(), format!("Set {}", changes.join(", ")))));
        id
    }

    /// As a forced push does.
    pub fn reset(&self, branch: &str, commit: &str) {
        lock(&self.branches).insert(branch.to_owned(), commit.to_owned());
    }

    /// The commit and its ancestors, newest first.
    pub fn history(&self, commit: &str) -> Vec<String> {
        self.ancestry(commit).collect()
    }

    fn ancestry(&self, commit: &str) -> impl Iterator<Item = String> {
        std::iter::successors(Some(commit.to_owned()), |id| lock(&self.parents).get(id).cloned())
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
        Ok(self.revision(&id))
    }

    async fn milestones(&self, revision: &str) -> Result<Vec<Revision>> {
        Ok(lock(&self.milestones).get(revision).cloned().unwrap_or_default())
    }

    async fn descends_from(&self, revision: &str, ancestor: &str) -> Result<bool> {
        Ok(self.ancestry(revision).any(|id| id == ancestor))
    }

    async fn parent(&self, revision: &str) -> Result<Option<String>> {
        Ok(lock(&self.parents).get(revision).cloned())
    }

    async fn log(&self, revision: &str, since: Option<&str>, most: usize) -> Result<Vec<Commit>> {
        let subject = |id: &str| lock(&self.subjects).get(id).cloned().unwrap_or("Change the channel".to_owned());
        let ids = self.ancestry(revision).take_while(|id| Some(id.as_str()) != since).take(most);
        Ok(ids.map(|id| Commit::new(&id, "simulation", &subject(&id))).collect())
    }

    async fn load(&self, revision: &str) -> Result<Arc<Tree>> {
        self.loads.fetch_add(1, Ordering::Relaxed);
        let files = lock(&self.commits)
            .get(revision)
            .cloned()
            .ok_or(Error::permanent(format!("there is no commit {revision}")))?;
        Ok(Arc::new(Tree::of(files.iter().map(|(path, text)| (path.as_str(), text.as_str())))))
    }
}
