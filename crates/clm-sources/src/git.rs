//! A config channel in git. Files are read from a bare mirror, so nothing is ever checked out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use clm_core::history::Commit;
use clm_core::version::Revision;
use clm_core::yaml;
use clm_engine::Processes;
use clm_engine::ports::{ConfigSource, Error, Kind, Result};
use clm_render::addons::{UsedPath, used_paths};
use clm_render::{Entry, MAX_FILE_BYTES, MAX_TREE_BYTES, Rules, Tree};
use sha2::{Digest, Sha256};
use tokio::process::Command;
use tokio::sync::{Mutex, OnceCell};

use crate::private_folder;

#[derive(Debug, Clone)]
pub struct GitOptions {
    pub workdir: PathBuf,
    pub ssh_key: Option<PathBuf>,
    pub processes: Processes,
}

pub struct Git {
    url: String,
    options: GitOptions,
    /// The mirror, and the lock that makes it this process's alone.
    mirror: OnceCell<(PathBuf, std::fs::File)>,
    loaded: Mutex<Loaded>,
    /// Of each commit that changes the file which names them.
    milestones: Mutex<BTreeMap<String, String>>,
    is_fetched: AtomicBool,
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
        // Git runs in the mirror, where a relative path would mean something else.
        let url = Path::new(url).canonicalize().map_or(url.to_owned(), |path| path.to_string_lossy().into_owned());
        let (mirror, loaded, milestones, is_fetched) = Default::default();
        Self { url, options, mirror, loaded, milestones, is_fetched }
    }

    /// The ids of a commit and of its tree. The name goes to git as input, so it can never be taken for an option.
    async fn commit(&self, channel: &str) -> Result<(String, String)> {
        let unknown = || Error::permanent(format!("the repository has no branch, tag or commit {channel:?}"));
        if !is_name(channel) {
            return Err(unknown());
        }
        let question = format!("{channel}\n{channel}^{{commit}}^{{tree}}\n");
        let output = self.git(&["cat-file", "--batch-check=%(objectname)"], question.as_bytes()).await?;
        match String::from_utf8_lossy(&output).lines().collect::<Vec<_>>()[..] {
            [id, tree] if !id.contains(' ') && !tree.contains(' ') => Ok((id.to_owned(), tree.to_owned())),
            _ => Err(unknown()),
        }
    }

    /// One file, as of the last refresh. A mirror from an earlier run is not believed.
    pub(crate) async fn file(&self, branch: &str, path: &str) -> Result<Arc<[u8]>> {
        if !self.is_fetched.load(Ordering::Relaxed) {
            self.refresh().await?;
        }
        let question = format!("{}:{}\n", self.commit(branch).await?.0, path.trim_start_matches("./"));
        let output = self.git(&["cat-file", "--batch-check", "--follow-symlinks"], question.as_bytes()).await?;
        match String::from_utf8_lossy(&output).split_whitespace().collect::<Vec<_>>()[..] {
            [id, "blob", size] if size.parse().is_ok_and(|size: usize| size <= yaml::MAX_BYTES) => {
                Ok(self.blobs(&[id]).await?.remove(0))
            }
            [_, "blob", _] => {
                Err(Error::permanent(format!("{branch}:{path} is larger than {} MiB", yaml::MAX_BYTES >> 20)))
            }
            _ => Err(Error::permanent(format!("the branch {branch} has no file {path}"))),
        }
    }

    /// A second process, such as `clm schedule` beside the controller, gets a mirror of its own.
    async fn mirror(&self) -> Result<&Path> {
        let open = async || {
            private_folder(&self.options.workdir)?;
            let unusable = |error| Error::permanent(format!("cannot use {}: {error}", self.options.workdir.display()));
            for number in 0.. {
                let name = format!("git-{}-{number}", hex::encode(&Sha256::digest(&self.url)[..8]));
                let lock =
                    std::fs::File::create(self.options.workdir.join(format!("{name}.lock"))).map_err(unusable)?;
                match lock.try_lock() {
                    Ok(()) => {
                        return Ok((std::path::absolute(self.options.workdir.join(name)).map_err(unusable)?, lock));
                    }
                    Err(std::fs::TryLockError::Error(error)) => return Err(unusable(error)),
                    Err(std::fs::TryLockError::WouldBlock) => {}
                }
            }
            Err(Error::permanent("every mirror is in use"))
        };
        self.mirror.get_or_try_init(open).await.map(|(path, _)| path.as_path())
    }

    async fn git(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut command = Command::new("git");
        // Old commits must stay: production may be on its way to one whose branch has been rewritten.
        command
            .args(["-c", "gc.pruneExpire=never", "-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false"])
            .args(arguments);
        command
            .env("GIT_DIR", self.mirror().await?)
            .env_remove("GIT_WORK_TREE")
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("LC_ALL", "C");
        // The address may hold a password, and a command line is public.
        let given = std::env::var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0_u32);
        command.env("GIT_CONFIG_COUNT", (given + 1).to_string());
        command
            .env(format!("GIT_CONFIG_KEY_{given}"), "remote.origin.url")
            .env(format!("GIT_CONFIG_VALUE_{given}"), &self.url);
        if let Some(key) = &self.options.ssh_key {
            let ssh = std::env::var("GIT_SSH_COMMAND").unwrap_or("ssh".to_owned());
            let options = "-o IdentitiesOnly=yes -o BatchMode=yes -o StrictHostKeyChecking=yes";
            command.env("CLM_SSH_KEY", key).env("GIT_SSH_COMMAND", format!("{ssh} -i \"$CLM_SSH_KEY\" {options}"));
        }
        if let Some(authorities) =
            std::env::var_os("SSL_CERT_FILE").filter(|_| std::env::var_os("GIT_SSL_CAINFO").is_none())
        {
            command.env("GIT_SSL_CAINFO", authorities);
        }
        let finished = self.options.processes.run(&mut command, input).await?;
        if finished.status.success() {
            return Ok(finished.stdout);
        }
        let mut complaint =
            finished.stderr.lines().filter(|line| !line.is_empty()).take(3).collect::<Vec<_>>().join(" ");
        if let Some((login, _)) = self
            .url
            .split_once("://")
            .and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'))
            .filter(|_| self.url.starts_with("http"))
        {
            complaint = complaint.replace(login, clm_core::secret::MASK);
        }
        Err(Error::transient(format!("git {} failed: {complaint}", arguments[0])))
    }

    /// The content of each blob, in order.
    async fn blobs(&self, ids: &[&str]) -> Result<Vec<Arc<[u8]>>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let request: String = ids.iter().map(|id| format!("{id}\n")).collect();
        let output = self.git(&["cat-file", "--batch"], request.as_bytes()).await?;
        let mut rest = output.as_slice();
        let mut next = || {
            let header = rest.split_off(..rest.iter().position(|byte| *byte == b'\n')? + 1)?;
            let size: usize = std::str::from_utf8(header).ok()?.trim_end().rsplit(' ').next()?.parse().ok()?;
            Some(Arc::from(&rest.split_off(..size + 1)?[..size]))
        };
        ids.iter().map(|id| next().ok_or_else(|| Error::transient(format!("the mirror lacks the file {id}")))).collect()
    }

    async fn milestone(&self, commit: &str) -> Result<String> {
        let output = self
            .git(&["cat-file", "--batch", "--follow-symlinks"], format!("{commit}:{}\n", Rules::PATH).as_bytes())
            .await?;
        Ok(output.splitn(2, |byte| *byte == b'\n').nth(1).map(Rules::milestone).unwrap_or_default())
    }

    /// Reads `cluster/`, the paths that its add-ons use, and what the links in those lead to.
    async fn read_tree(&self, revision: &str) -> Result<Tree> {
        let listing = self.git(&["ls-tree", "-r", "-z", "-l", "--end-of-options", revision], b"").await;
        let listing = listing.map_err(|error| Error { kind: Kind::Permanent, ..error })?;
        let listing = String::from_utf8_lossy(&listing);
        let (mut tree, mut links, mut files) = (Tree::default(), Vec::new(), Vec::new());
        for (facts, path) in listing.split('\0').filter_map(|line| line.split_once('\t')) {
            let [mode, kind, id, size] = facts.split_whitespace().collect::<Vec<_>>()[..] else { continue };
            match size.parse::<u64>() {
                _ if kind != "blob" => {
                    drop(tree.0.insert(path.to_owned(), Entry::Refused("it is a git submodule".to_owned())))
                }
                Ok(size) if mode == "120000" && size <= 4096 => links.push((path, id)),
                Ok(size) if size <= MAX_FILE_BYTES => files.push((path, id, size)),
                _ => drop(tree.0.insert(path.to_owned(), Entry::too_large())),
            }
        }
        let targets = self.blobs(&links.iter().map(|(_, id)| *id).collect::<Vec<_>>()).await?;
        tree.0.extend(
            links
                .iter()
                .zip(targets)
                .map(|((path, _), target)| ((*path).to_owned(), Entry::Link(String::from_utf8_lossy(&target).into()))),
        );

        let (mut roots, mut bytes) = (BTreeSet::from([UsedPath::whole("cluster".to_owned())]), 0);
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
            tree.0.extend(new.iter().zip(contents).map(|((path, ..), bytes)| ((*path).to_owned(), Entry::File(bytes))));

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
        let mirror = self.mirror().await?;
        // The mirror is ours alone, so a lock file in it was left by a git that was killed.
        let files =
            walkdir::WalkDir::new(mirror).into_iter().filter_entry(|entry| entry.file_name() != "objects").flatten();
        for stale in files.filter(|entry| entry.path().extension().is_some_and(|extension| extension == "lock")) {
            std::fs::remove_file(stale.path())
                .map_err(|error| Error::transient(format!("{}: {error}", stale.path().display())))?;
        }
        if !["HEAD", "config", "objects", "refs"].iter().all(|part| mirror.join(part).exists()) {
            self.git(&["init", "--bare", "--quiet", "--template="], b"").await?;
        }
        self.git(
            &[
                "fetch",
                "--quiet",
                "--prune",
                "--force",
                "origin",
                "+refs/heads/*:refs/heads/*",
                "+refs/tags/*:refs/tags/*",
            ],
            b"",
        )
        .await
        .map(|_| self.is_fetched.store(true, Ordering::Relaxed))
    }

    async fn resolve(&self, channel: &str) -> Result<Revision> {
        let (id, tree) = self.commit(channel).await?;
        Ok(Revision { milestone: self.milestone(&id).await?, id, tree, ..Revision::default() })
    }

    async fn milestones(&self, revision: &str) -> Result<Vec<Revision>> {
        let log = self
            .git(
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
        let (mut stops, mut known) = (Vec::<Revision>::new(), self.milestones.lock().await);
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
        let revision = self.commit(revision).await?.0;
        // The mirror has the whole history of each commit that it has.
        let ancestor = match self.commit(ancestor).await {
            Err(error) if error.kind == Kind::Permanent => return Ok(false),
            found => found?.0,
        };
        Ok(self.git(&["rev-list", "--max-count=1", &ancestor, "--not", &revision, "--"], b"").await?.is_empty())
    }

    async fn parent(&self, revision: &str) -> Result<Option<String>> {
        match self.commit(&format!("{revision}^")).await {
            Err(error) if error.kind == Kind::Permanent => Ok(None),
            found => Ok(Some(found?.0)),
        }
    }

    async fn log(&self, revision: &str, since: Option<&str>, most: usize) -> Result<Vec<Commit>> {
        let mut range = self.commit(revision).await?.0;
        if let Some(since) = since {
            range = format!("{}..{range}", self.commit(since).await?.0);
        }
        let (format, most) = ("--format=%H%n%an%n%s", format!("--max-count={most}"));
        let arguments = ["log", "-z", "--topo-order", "--no-show-signature", format, &most, &range, "--"];
        let log = self.git(&arguments, b"").await?;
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
