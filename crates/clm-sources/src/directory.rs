//! A config channel in a directory. Its revision is a hash of its content.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use clm_core::history::Commit;
use clm_core::version::Revision;
use clm_engine::lock;
use clm_engine::ports::{ConfigSource, Error, Result};
use clm_render::{Tree, TreeEntry};
use sha2::{Digest, Sha256};

use crate::directory_tree::read_tree;
use crate::{blocking, private_folder, replace_file};

/// A change is believed once two readings this far apart agree, so that a copy in progress is not taken for a revision.
const SETTLING: Duration = Duration::from_millis(200);
/// In the archive. It has the ids of the revisions, one on each line, in the order in which they were first seen.
const SEQUENCE: &str = "sequence";
/// The newest revisions are always kept, since the controller may not have heard of them yet.
const NEWEST_KEPT: usize = 10;

pub struct Directory {
    root: PathBuf,
    /// Production may still need a revision that the directory has moved on from, also after a restart.
    archive: Option<PathBuf>,
    /// Otherwise the archive is a controller's, and is only read.
    adds_to_archive: bool,
    current: Mutex<Option<(String, Arc<Tree>)>>,
}

impl Directory {
    pub fn new(root: PathBuf, archive: Option<PathBuf>) -> Self {
        Self { root, archive, adds_to_archive: true, current: Mutex::default() }
    }

    pub fn reading_only(self) -> Self {
        Self { adds_to_archive: false, ..self }
    }

    async fn sequence(&self) -> Result<Vec<String>> {
        let Some(path) = self.archive.as_ref().map(|archive| archive.join(SEQUENCE)) else { return Ok(Vec::new()) };
        match tokio::fs::read_to_string(&path).await {
            Ok(text) => Ok(text.lines().map(str::to_owned).collect()),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(Error::transient(format!("cannot read {}: {error}", path.display()))),
        }
    }

    async fn keep(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        if !self.adds_to_archive {
            return Ok(());
        }
        let Some(archive) = &self.archive else { return Ok(()) };
        private_folder(archive)?;
        let path = archive.join(name);
        blocking(move || {
            replace_file(&path, &bytes)
                .map_err(|error| Error::transient(format!("cannot write {}: {error}", path.display())))
        })
        .await
    }

    async fn read(&self) -> Result<(String, Vec<u8>, Tree)> {
        let root = self.root.clone();
        blocking(move || {
            let tree = read_tree(&root).map_err(|error| Error::permanent(format!("{}: {error}", root.display())))?;
            let packed = pack(&tree);
            Ok((hex::encode(&Sha256::digest(&packed)[..20]), packed, tree))
        })
        .await
    }
}

/// For each entry: a letter for its kind, then its path and its content, each after its length in 8 bytes, big-endian.
fn pack(tree: &Tree) -> Vec<u8> {
    let mut packed = Vec::new();
    for (path, entry) in &tree.0 {
        let (kind, content) = match entry {
            TreeEntry::File(bytes) => (b'f', &bytes[..]),
            TreeEntry::Link(target) => (b'l', target.as_bytes()),
            TreeEntry::Refused(reason) => (b'r', reason.as_bytes()),
        };
        packed.push(kind);
        for field in [path.as_bytes(), content] {
            packed.extend((field.len() as u64).to_be_bytes());
            packed.extend(field);
        }
    }
    packed
}

fn unpack(mut packed: &[u8]) -> Option<Tree> {
    let mut tree = Tree::default();
    while let Some(&kind) = packed.split_off_first() {
        let mut field = || {
            let length = u64::from_be_bytes(packed.split_off(..8)?.try_into().ok()?);
            packed.split_off(..usize::try_from(length).ok()?)
        };
        let path = String::from_utf8(field()?.to_vec()).ok()?;
        let content = field()?;
        let text = || String::from_utf8_lossy(content).into_owned();
        tree.0.insert(
            path,
            match kind {
                b'f' => TreeEntry::File(content.into()),
                b'l' => TreeEntry::Link(text()),
                _ => TreeEntry::Refused(text()),
            },
        );
    }
    Some(tree)
}

#[async_trait]
impl ConfigSource for Directory {
    async fn refresh(&self) -> Result<()> {
        let (id, packed, tree) = self.read().await?;
        let before = lock(&self.current).as_ref().map(|(id, _)| id.clone());
        if before.is_some_and(|before| before != id) {
            tokio::time::sleep(SETTLING).await;
            let (second_id, ..) = self.read().await?;
            if second_id != id {
                return Err(Error::transient(format!("{} is being written to", self.root.display())));
            }
        }
        let sequence = self.sequence().await?;
        if !sequence.contains(&id) {
            self.keep(SEQUENCE, format!("{}\n", [sequence, vec![id.clone()]].concat().join("\n")).into_bytes()).await?;
        }
        if self.archive.as_ref().is_some_and(|archive| !archive.join(&id).exists()) {
            self.keep(&id, packed).await?;
        }
        *lock(&self.current) = Some((id, Arc::new(tree)));
        Ok(())
    }

    /// Any name that is not that of a kept revision means the present one.
    async fn resolve(&self, channel: &str) -> Result<Revision> {
        let current = lock(&self.current)
            .as_ref()
            .map(|(id, _)| id.clone())
            .ok_or(Error::transient("the directory has not been read"))?;
        let id = if self.load(channel).await.is_ok() { channel.to_owned() } else { current };
        Ok(Revision { tree: id.clone(), id, ..Revision::default() })
    }

    /// A directory has no history to stop in.
    async fn milestones(&self, _revision: &str) -> Result<Vec<Revision>> {
        Ok(Vec::new())
    }

    /// One that the sequence lacks counts as the oldest, and the present one then as the newest.
    async fn descends_from(&self, revision: &str, ancestor: &str) -> Result<bool> {
        let sequence = self.sequence().await?;
        let current = lock(&self.current).as_ref().map(|(id, _)| id.clone());
        let position = |id: &str| sequence.iter().chain(&current).position(|other| other == id);
        Ok(revision == ancestor || position(ancestor) < position(revision))
    }

    async fn parent(&self, revision: &str) -> Result<Option<String>> {
        Ok(self.sequence().await?.windows(2).find(|pair| pair[1] == revision).map(|pair| pair[0].clone()))
    }

    /// A revision has no author, and its subject names the files that it changed.
    async fn log(&self, revision: &str, since: Option<&str>, _most: usize) -> Result<Vec<Commit>> {
        if since == Some(revision) {
            return Ok(Vec::new());
        }
        let before = match since.map(str::to_owned).or(self.parent(revision).await?) {
            Some(id) => self.load(&id).await.ok(),
            None => None,
        };
        let subject = match (before, self.load(revision).await) {
            (Some(before), Ok(after)) => {
                let paths: BTreeSet<&String> = before.0.keys().chain(after.0.keys()).collect();
                let changed = paths.into_iter().filter(|path| before.0.get(*path) != after.0.get(*path));
                format!("Changed {}", clm_core::list_briefly(changed))
            }
            _ => format!("The directory {}", self.root.display()),
        };
        Ok(vec![Commit::new(revision, "", &subject)])
    }

    /// The one before a needed revision stays too: a halt is measured against it.
    async fn keep_only(&self, needed: &BTreeSet<String>) -> Result<()> {
        let Some(archive) = self.archive.clone().filter(|archive| self.adds_to_archive && archive.exists()) else {
            return Ok(());
        };
        let sequence = self.sequence().await?;
        let mut kept = needed.clone();
        kept.extend(sequence.windows(2).filter(|pair| needed.contains(&pair[1])).map(|pair| pair[0].clone()));
        kept.extend(sequence.into_iter().rev().take(NEWEST_KEPT));
        kept.extend(lock(&self.current).as_ref().map(|(id, _)| id.clone()));
        let is_unneeded = move |name: &str| {
            name.len() == 40 && name.bytes().all(|byte| byte.is_ascii_hexdigit()) && !kept.contains(name)
        };
        let delete = move || {
            for entry in archive.read_dir()? {
                let entry = entry?;
                if is_unneeded(&entry.file_name().to_string_lossy()) {
                    std::fs::remove_file(entry.path())?;
                }
            }
            std::io::Result::Ok(())
        };
        blocking(move || delete().map_err(Error::transient)).await
    }

    async fn load(&self, revision: &str) -> Result<Arc<Tree>> {
        if let Some((_, tree)) = lock(&self.current).as_ref().filter(|(id, _)| id == revision) {
            return Ok(tree.clone());
        }
        let is_hex = revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        let packed = match &self.archive {
            Some(archive) if is_hex => std::fs::read(archive.join(revision)).ok(),
            _ => None,
        };
        let tree = packed
            .filter(|packed| hex::encode(&Sha256::digest(packed)[..20]) == revision)
            .and_then(|packed| unpack(&packed));
        tree.map(Arc::new).ok_or_else(|| {
            Error::permanent(format!("the directory is no longer at {revision}, and no copy of that is kept"))
        })
    }
}
