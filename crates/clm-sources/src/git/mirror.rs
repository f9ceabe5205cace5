//! The bare mirror of one repository: running git in it, fetching into it, and making it again once it is damaged.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clm_engine::Finished;
use clm_engine::ports::{Error, Result};
use sha2::{Digest, Sha256};
use tokio::process::Command;
use tokio::sync::{Mutex, OnceCell, RwLock};

use super::GitOptions;
use super::complaint::complaint;
use crate::private_folder;

const FETCH: [&str; 6] = ["fetch", "--quiet", "--force", "--update-shallow", "--no-tags", "origin"];
const BRANCHES_AND_TAGS: [&str; 3] = ["--prune", "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"];
/// It reads the object that each branch and tag points to.
const CHECK_TIPS: [&str; 2] = ["for-each-ref", "--format=%(objecttype)"];
/// It reads every object. Unlike `git fsck`, it has no objection to an old commit that is oddly written.
const CHECK_ALL: [&str; 5] = ["rev-list", "--all", "--objects", "--verify-objects", "--quiet"];
/// How git says that one side has SHA-1, and the other SHA-256.
const OTHER_HASH: &str = "mismatched algorithms";

pub struct Mirror {
    url: String,
    options: GitOptions,
    /// Its folder, and the lock that makes it this process's alone.
    folder: OnceCell<(PathBuf, std::fs::File)>,
    /// Held by whatever writes to it.
    fetches: Mutex<Fetches>,
    /// Readers keep a new mirror from being put in its place.
    swap: RwLock<()>,
}

#[derive(Default)]
struct Fetches {
    /// The mirror is checked whenever a fetch fails in a new way.
    last_failure: Option<Error>,
    /// The commits that the repository has been asked for in vain.
    absent: BTreeSet<String>,
}

/// Removes what a git that failed or was killed has left: its locks, and packs that may fill the disk.
fn sweep(folder: &Path) -> Result<()> {
    for entry in walkdir::WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file()) {
        let path = entry.path();
        let name = entry.file_name().to_string_lossy();
        let is_partial = name.trim_start_matches('.').starts_with("tmp") || name.ends_with(".keep");
        if name.ends_with(".lock") || is_partial && path.starts_with(folder.join("objects")) {
            std::fs::remove_file(path).map_err(|error| Error::transient(format!("{}: {error}", path.display())))?;
        }
    }
    Ok(())
}

fn remove(folder: &Path) -> Result<()> {
    let removed = match folder.symlink_metadata() {
        Ok(found) if found.is_dir() => std::fs::remove_dir_all(folder),
        Ok(_) => std::fs::remove_file(folder),
        Err(_) => Ok(()),
    };
    removed.map_err(|error| Error::transient(format!("cannot remove {}: {error}", folder.display())))
}

fn is_clean(finished: &Finished) -> bool {
    let is_fault = |line: &str| line.starts_with("error:") || line.starts_with("warning: ignoring broken");
    finished.status.success() && !finished.stderr.lines().any(is_fault)
}

impl Mirror {
    pub fn new(url: &str, options: GitOptions) -> Self {
        // Git runs in the mirror, where a relative path would mean something else.
        let url = Path::new(url).canonicalize().map_or(url.to_owned(), |path| path.to_string_lossy().into_owned());
        Self { url, options, folder: OnceCell::new(), fetches: Mutex::default(), swap: RwLock::default() }
    }

    /// A second process, such as `clm schedule` beside the controller, gets a mirror of its own.
    async fn folder(&self) -> Result<&Path> {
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
        self.folder.get_or_try_init(open).await.map(|(path, _)| path.as_path())
    }

    async fn run(&self, folder: &Path, arguments: &[&str], input: &[u8]) -> Result<Finished> {
        let mut command = Command::new("git");
        // Old commits must stay: production may be on its way to one whose branch has been rewritten.
        command
            .args(["-c", "gc.pruneExpire=never", "-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false"])
            .args(arguments);
        command.env("GIT_DIR", folder).env_remove("GIT_WORK_TREE").env("GIT_TERMINAL_PROMPT", "0").env("LC_ALL", "C");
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
        if let Some(authorities) = std::env::var_os("SSL_CERT_FILE")
            && std::env::var_os("GIT_SSL_CAINFO").is_none()
        {
            command.env("GIT_SSL_CAINFO", authorities);
        }
        self.options.processes.run(&mut command, input).await
    }

    async fn output(&self, folder: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
        let finished = self.run(folder, arguments, b"").await?;
        if finished.status.success() {
            return Ok(finished.stdout);
        }
        // The configuration's `insteadOf` can put a secret into the address.
        let used = self.run(folder, &["ls-remote", "--get-url", "origin"], b"").await?.stdout;
        let urls = [self.url.clone(), String::from_utf8_lossy(&used).trim().to_owned()];
        Err(Error::transient(format!("git {} failed: {}", arguments[0], complaint(&finished.stderr, &urls))))
    }

    /// A command that only reads. If it meets with damage, the mirror is made again, and it is run once more.
    pub async fn read(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let folder = self.folder().await?;
        let attempt = || async {
            let _reading = self.swap.read().await;
            self.run(folder, arguments, input).await
        };
        let mut finished = attempt().await?;
        if !is_clean(&finished) {
            self.repair().await?;
            finished = attempt().await?;
        }
        if finished.status.success() {
            return Ok(finished.stdout);
        }
        Err(Error::transient(format!("git {} failed: {}", arguments[0], complaint(&finished.stderr, &[]))))
    }

    /// Whether every branch and tag leads to something. If not, it is repaired.
    pub async fn check_tips(&self) -> Result<()> {
        self.read(&CHECK_TIPS, b"").await.map(drop)
    }

    async fn is_damaged(&self, folder: &Path) -> Result<bool> {
        Ok(!is_clean(&self.run(folder, &CHECK_TIPS, b"").await?)
            || !is_clean(&self.run(folder, &CHECK_ALL, b"").await?))
    }

    /// Makes it again, if it is damaged.
    pub async fn repair(&self) -> Result<()> {
        let _writing = self.fetches.lock().await;
        let folder = self.folder().await?;
        if self.is_damaged(folder).await? { self.replace_damaged(folder).await } else { Ok(()) }
    }

    async fn replace_damaged(&self, folder: &Path) -> Result<()> {
        self.create(folder).await.map_err(|error| error.during("the mirror is damaged, and cannot be made again"))?;
        tracing::warn!("the git mirror {} was damaged, and has been fetched again", folder.display());
        Ok(())
    }

    async fn fetch_into(&self, folder: &Path, what: &[&str]) -> Result<()> {
        sweep(folder)?;
        let fetched = self.output(folder, &[&FETCH[..], what].concat()).await;
        if fetched.is_err() {
            sweep(folder)?;
        }
        fetched.map(drop)
    }

    /// Whatever is in the folder stays until the new mirror is whole.
    async fn create(&self, folder: &Path) -> Result<()> {
        let draft = folder.with_extension("new");
        let attempt = async |hash: &str| {
            remove(&draft)?;
            self.output(&draft, &["init", "--bare", "--quiet", "--template=", hash]).await?;
            self.fetch_into(&draft, &BRANCHES_AND_TAGS).await
        };
        let made = match attempt("--object-format=sha1").await {
            Err(error) if error.message.contains(OTHER_HASH) => attempt("--object-format=sha256").await,
            made => made,
        };
        if made.is_err() {
            return remove(&draft).and(made);
        }
        let _swapping = self.swap.write().await;
        remove(folder)?;
        std::fs::rename(&draft, folder).map_err(|error| Error::transient(format!("{}: {error}", folder.display())))
    }

    pub async fn fetch(&self) -> Result<()> {
        let mut fetches = self.fetches.lock().await;
        let folder = self.folder().await?;
        if !folder.exists() {
            return self.create(folder).await;
        }
        let failure = self.fetch_into(folder, &BRANCHES_AND_TAGS).await.err();
        let is_new = fetches.last_failure.take() != failure;
        match failure {
            None => Ok(()),
            Some(error) if error.message.contains(OTHER_HASH) => self.create(folder).await,
            Some(_) if is_new && self.is_damaged(folder).await? => self.replace_damaged(folder).await,
            Some(error) => Err(fetches.last_failure.insert(error).clone()),
        }
    }

    /// Asks for a commit that no branch or tag leads to any more, as after a forced push. Hosts keep those for a while.
    pub async fn fetch_commit(&self, id: &str) -> Result<()> {
        let mut fetches = self.fetches.lock().await;
        let folder = self.folder().await?;
        if fetches.absent.contains(id) {
            return Ok(());
        }
        // The mirror may have had the commit, and lost it.
        if self.is_damaged(folder).await? {
            self.replace_damaged(folder).await?;
        }
        if self.fetch_into(folder, &[&format!("{id}:refs/kept/{id}")]).await.is_ok() {
            return Ok(());
        }
        // Only a repository that answers is believed to lack it.
        self.output(folder, &["ls-remote", "origin", "HEAD"]).await?;
        fetches.absent.insert(id.to_owned());
        Ok(())
    }
}
