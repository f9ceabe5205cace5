//! A config channel in git. Files are read from a bare mirror, so nothing is ever checked out.

mod complaint;
mod mirror;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use clm_core::history::Commit;
use clm_core::version::Revision;
use clm_core::yaml;
use clm_engine::Processes;
use clm_engine::ports::{ConfigSource, Error, Kind, Result};
use clm_render::addons::{UsedPath, used_paths};
use clm_render::{MAX_FILE_BYTES, MAX_TREE_BYTES, Rules, Tree, TreeEntry};
use tokio::sync::Mutex;

use mirror::Mirror;

#[derive(Debug, Clone)]
pub struct GitOptions {
    pub workdir: PathBuf,
    pub ssh_key: Option<PathBuf>,
    pub processes: Processes,
}

pub struct Git {
    mirror: Mirror,
    loaded: Mutex<Loaded>,
    /// Of each commit that changes the file which names them.
    milestones: Mutex<BTreeMap<String, String>>,
    is_fetched: AtomicBool,
}

struct CommitIds {
    id: String,
    tree: String,
}

enum Lookup {
    Found(CommitIds),
    NoTree,
    Unknown,
}

#[derive(Default)]
struct Loaded {
    /// By revision. Clusters that are updated at the same time share one copy.
    in_use: BTreeMap<String, Weak<Tree>>,
    /// It is kept for the next cluster in the queue.
    last: Option<Arc<Tree>>,
}

impl Git {
    pub fn new(url: &str, options: GitOptions) -> Self {
        Self {
            mirror: Mirror::new(url, options),
            loaded: Mutex::default(),
            milestones: Mutex::default(),
            is_fetched: AtomicBool::new(false),
        }
    }

    /// The ids of a commit and of its tree. The name goes to git as input, so it can never be taken for an option.
    /// A branch counts before a tag of the same name, which git itself would prefer.
    async fn look_up(&self, name: &str) -> Result<Lookup> {
        let is_branch_first = !is_id(name.split(['~', '^']).next().unwrap_or_default());
        let names = [is_branch_first.then(|| format!("refs/heads/{name}")), Some(name.to_owned())];
        let question: String = names.iter().flatten().map(|it| format!("{it}\n{it}^{{commit}}^{{tree}}\n")).collect();
        let output = self.mirror.read(&["cat-file", "--batch-check=%(objectname)"], question.as_bytes()).await?;
        let answer = String::from_utf8_lossy(&output);
        let lines: Vec<&str> = answer.lines().collect();
        Ok(match lines.chunks(2).find(|pair| !pair[0].contains(' ')) {
            Some([id, tree]) if !tree.contains(' ') => {
                Lookup::Found(CommitIds { id: (*id).to_owned(), tree: (*tree).to_owned() })
            }
            Some(_) => Lookup::NoTree,
            None => Lookup::Unknown,
        })
    }

    /// A name is taken to be unknown only by a mirror that is not damaged.
    async fn commit(&self, channel: &str) -> Result<CommitIds> {
        let unknown = || Error::permanent(format!("the repository has no branch, tag or commit {channel:?}"));
        if !is_name(channel) {
            return Err(unknown());
        }
        match self.look_up(channel).await? {
            Lookup::Found(commit) => return Ok(commit),
            Lookup::NoTree => self.mirror.repair().await?,
            Lookup::Unknown => self.mirror.check_tips().await?,
        }
        if let Lookup::Found(commit) = self.look_up(channel).await? { Ok(commit) } else { Err(unknown()) }
    }

    /// The id of a revision that was resolved earlier, perhaps by another process. No channel's name is asked for in
    /// this way, since a host also hands out the commits of forks and pull requests.
    async fn earlier(&self, revision: &str) -> Result<String> {
        match self.commit(revision).await {
            Err(error) if error.kind == Kind::Permanent && is_id(revision) => {
                self.mirror.fetch_commit(revision).await?;
                Ok(self.commit(revision).await?.id)
            }
            found => Ok(found?.id),
        }
    }

    /// One file, as of the last refresh. A mirror from an earlier run is not believed.
    pub(crate) async fn file(&self, branch: &str, path: &str) -> Result<Arc<[u8]>> {
        if !self.is_fetched.load(Ordering::Relaxed) {
            self.refresh().await?;
        }
        match self.find_file(&self.commit(branch).await?.id, path.trim_start_matches("./")).await? {
            Some((id, size)) if size <= yaml::MAX_BYTES => Ok(self.blobs(&[&id]).await?.remove(0)),
            Some(_) => Err(Error::permanent(format!("{branch}:{path} is larger than {} MiB", yaml::MAX_BYTES >> 20))),
            None => Err(Error::permanent(format!("the branch {branch} has no file {path}"))),
        }
    }

    /// The content of each blob, in order.
    async fn blobs(&self, ids: &[&str]) -> Result<Vec<Arc<[u8]>>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let request: String = ids.iter().map(|id| format!("{id}\n")).collect();
        let output = self.mirror.read(&["cat-file", "--batch"], request.as_bytes()).await?;
        let mut rest = output.as_slice();
        let mut next = || {
            let header = rest.split_off(..rest.iter().position(|byte| *byte == b'\n')? + 1)?;
            let size: usize = std::str::from_utf8(header).ok()?.trim_end().rsplit(' ').next()?.parse().ok()?;
            Some(Arc::from(&rest.split_off(..size + 1)?[..size]))
        };
        ids.iter().map(|id| next().ok_or_else(|| Error::transient(format!("the mirror lacks the file {id}")))).collect()
    }

    /// The id and the size of a commit's file, through any links. Git answers for a file that the mirror has lost as
    /// for one that never was, so the listing, which reads every file's size, has to vouch for that.
    async fn find_file(&self, commit: &str, path: &str) -> Result<Option<(String, usize)>> {
        let question = format!("{commit}:{path}\n");
        let look = async || {
            let output =
                self.mirror.read(&["cat-file", "--batch-check", "--follow-symlinks"], question.as_bytes()).await?;
            Ok::<_, Error>(match String::from_utf8_lossy(&output).split_whitespace().collect::<Vec<_>>()[..] {
                [id, "blob", size] => size.parse().ok().map(|size| (id.to_owned(), size)),
                _ => None,
            })
        };
        match look().await? {
            None if !self.listing(commit, &[path]).await?.is_empty() => look().await,
            found => Ok(found),
        }
    }

    /// The files below `paths`, or all of them, each with its size.
    async fn listing(&self, commit: &str, paths: &[&str]) -> Result<String> {
        let arguments = [&["ls-tree", "-r", "-z", "-l", commit, "--"], paths].concat();
        let list = async || {
            let output = self.mirror.read(&arguments, b"").await?;
            let listing = String::from_utf8_lossy(&output).into_owned();
            Ok::<_, Error>((!listing.contains(" BAD\t")).then_some(listing))
        };
        if let Some(listing) = list().await? {
            return Ok(listing);
        }
        self.mirror.repair().await?;
        list().await?.ok_or_else(|| Error::transient(format!("the mirror lacks a file of {commit}")))
    }

    async fn milestone(&self, commit: &str) -> Result<String> {
        let Some((id, _)) = self.find_file(commit, Rules::PATH).await? else { return Ok(String::new()) };
        Ok(Rules::milestone(&self.blobs(&[&id]).await?[0]))
    }

    /// Reads `cluster/`, the paths that its add-ons use, and what the links in those lead to.
    async fn read_tree(&self, revision: &str) -> Result<Tree> {
        let listing = self.listing(&self.earlier(revision).await?, &[]).await?;
        let mut tree = Tree::default();
        let mut links = Vec::new();
        let mut files = Vec::new();
        for (facts, path) in listing.split('\0').filter_map(|line| line.split_once('\t')) {
            let [mode, kind, id, size] = facts.split_whitespace().collect::<Vec<_>>()[..] else { continue };
            match size.parse::<u64>() {
                _ if kind != "blob" => {
                    drop(tree.0.insert(path.to_owned(), TreeEntry::Refused("it is a git submodule".to_owned())))
                }
                Ok(size) if mode == "120000" && size <= 4096 => links.push((path, id)),
                Ok(size) if size <= MAX_FILE_BYTES => files.push((path, id, size)),
                _ => drop(tree.0.insert(path.to_owned(), TreeEntry::too_large())),
            }
        }
        let targets = self.blobs(&links.iter().map(|(_, id)| *id).collect::<Vec<_>>()).await?;
        tree.0.extend(
            links.iter().zip(targets).map(|((path, _), target)| {
                ((*path).to_owned(), TreeEntry::Link(String::from_utf8_lossy(&target).into()))
            }),
        );

        let mut roots = BTreeSet::from([UsedPath::whole("cluster".to_owned())]);
        let mut bytes = 0;
        let mut known = 0;
        while roots.len() > known {
            known = roots.len();
            let is_used = |path: &str| roots.iter().any(|root| root.covers(path));
            let new: Vec<_> = files.extract_if(.., |(path, ..)| is_used(path)).collect();
            bytes += new.iter().map(|(.., size)| size).sum::<u64>();
            if bytes > MAX_TREE_BYTES {
                return Err(Error::permanent(format!("the channel is larger than {} MiB", MAX_TREE_BYTES >> 20)));
            }
            let contents = self.blobs(&new.iter().map(|(_, id, _)| *id).collect::<Vec<_>>()).await?;
            tree.0.extend(
                new.iter().zip(contents).map(|((path, ..), bytes)| ((*path).to_owned(), TreeEntry::File(bytes))),
            );

            let linked = links.iter().map(|(path, _)| *path).filter(|path| is_used(path));
            let mut targets: Vec<_> = linked.filter_map(|path| tree.resolve(path).ok()).map(UsedPath::whole).collect();
            for used in used_paths(&tree) {
                targets.extend(tree.resolve(&used.path).map(|path| UsedPath { path, ..used }));
                targets.push(used);
            }
            roots.extend(targets);
        }
        Ok(tree)
    }
}

/// A whole one, of SHA-1 or SHA-256.
fn is_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A name, with any steps to an ancestor such as `~2`. Git reads anything else as an expression, and on some of those
/// it exits. `FETCH_HEAD` is the mirror's own, and says nothing of the repository.
fn is_name(channel: &str) -> bool {
    let (name, steps) = channel.split_at(channel.find(['~', '^']).unwrap_or(channel.len()));
    !matches!(name, "" | "@" | "HEAD" | "FETCH_HEAD")
        && !name.contains(|c: char| c.is_whitespace() || c.is_control() || ":?*[\\".contains(c))
        && !name.contains("@{")
        && !name.contains("..")
        && steps.chars().all(|c| c.is_ascii_digit() || "~^".contains(c))
}

#[async_trait]
impl ConfigSource for Git {
    async fn refresh(&self) -> Result<()> {
        self.mirror.fetch().await.map(|()| self.is_fetched.store(true, Ordering::Relaxed))
    }

    async fn resolve(&self, channel: &str) -> Result<Revision> {
        let CommitIds { id, tree } = self.commit(channel).await?;
        Ok(Revision { milestone: self.milestone(&id).await?, id, tree, ..Revision::default() })
    }

    async fn milestones(&self, revision: &str) -> Result<Vec<Revision>> {
        let revision = &self.earlier(revision).await?;
        let log = self
            .mirror
            .read(
                &[
                    "log",
                    "--first-parent",
                    "--reverse",
                    "--no-show-signature",
                    "--format=%H %T",
                    "--end-of-options",
                    revision,
                    "--",
                    Rules::PATH,
                ],
                b"",
            )
            .await?;
        let mut stops = Vec::<Revision>::new();
        let mut known = self.milestones.lock().await;
        for (id, tree) in String::from_utf8_lossy(&log).lines().filter_map(|line| line.split_once(' ')) {
            if !known.contains_key(id) {
                known.insert(id.to_owned(), self.milestone(id).await?);
            }
            if !known[id].is_empty() && stops.iter().all(|stop| stop.milestone != known[id]) {
                stops.push(Revision {
                    id: id.to_owned(),
                    tree: tree.to_owned(),
                    milestone: known[id].clone(),
                    ..Revision::default()
                });
            }
        }
        Ok(stops)
    }

    async fn descends_from(&self, revision: &str, ancestor: &str) -> Result<bool> {
        let revision = self.earlier(revision).await?;
        // The mirror has as much of each commit's history as the repository does.
        let ancestor = match self.commit(ancestor).await {
            Err(error) if error.kind == Kind::Permanent => return Ok(false),
            found => found?.id,
        };
        Ok(self.mirror.read(&["rev-list", "--max-count=1", &ancestor, "--not", &revision, "--"], b"").await?.is_empty())
    }

    async fn parent(&self, revision: &str) -> Result<Option<String>> {
        match self.commit(&format!("{revision}^")).await {
            Err(error) if error.kind == Kind::Permanent => Ok(None),
            found => Ok(Some(found?.id)),
        }
    }

    async fn log(&self, revision: &str, since: Option<&str>, most: usize) -> Result<Vec<Commit>> {
        let mut range = self.earlier(revision).await?;
        if let Some(since) = since {
            range = format!("{}..{range}", self.commit(since).await?.id);
        }
        let (format, most) = ("--format=%H%n%an%n%s", format!("--max-count={most}"));
        let arguments = ["log", "-z", "--topo-order", "--no-show-signature", format, &most, &range, "--"];
        let log = self.mirror.read(&arguments, b"").await?;
        let commit = |entry: &str| match entry.splitn(3, '\n').collect::<Vec<_>>()[..] {
            [id, author, subject] => Some(Commit::new(id, author, subject)),
            _ => None,
        };
        Ok(String::from_utf8_lossy(&log).split('\0').filter_map(commit).collect())
    }

    async fn load(&self, revision: &str) -> Result<Arc<Tree>> {
        let mut loaded = self.loaded.lock().await;
        let tree = match loaded.in_use.get(revision).and_then(Weak::upgrade) {
            Some(tree) => tree,
            None => Arc::new(self.read_tree(revision).await?),
        };
        loaded.last = Some(tree.clone());
        loaded.in_use.retain(|_, tree| tree.strong_count() > 0);
        loaded.in_use.insert(revision.to_owned(), Arc::downgrade(&tree));
        Ok(tree)
    }
}
