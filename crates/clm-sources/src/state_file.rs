//! The controller's state in a directory.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use clm_engine::lock;
use clm_engine::ports::{Document, Error, PeerState, Result, StateStore};

use crate::{blocking, documents, private_folder, replace_file};

const DATABASE: &str = "clusters.sqlite";

pub struct StateFile {
    path: PathBuf,
    /// Held for as long as this process may write, so nobody else can have. The system releases it on a crash.
    lock: Option<File>,
    /// What was last read here, and the writes since then that may have landed.
    known: Arc<Mutex<Vec<u64>>>,
    /// The files that this process has read or written.
    seen: Mutex<BTreeSet<PathBuf>>,
    has_met_deletion: AtomicBool,
}

fn digest(bytes: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes)
}

fn unusable(folder: &Path, error: std::io::Error) -> Error {
    Error::permanent(format!("cannot use the state directory {}: {error}", folder.display()))
}

/// `rival` is who must have the lock, if it is taken.
fn locked(folder: &Path, attempt: std::result::Result<(), TryLockError>, rival: &str) -> Result<()> {
    attempt.map_err(|error| match error {
        TryLockError::WouldBlock => {
            Error::permanent(format!("{rival} is using the state directory {}", folder.display()))
        }
        TryLockError::Error(error) => unusable(folder, error),
    })
}

impl StateFile {
    pub fn for_writing(folder: &Path) -> Result<Self> {
        private_folder(folder)?;
        let lock = File::create(folder.join("lock")).map_err(|error| unusable(folder, error))?;
        locked(folder, lock.try_lock(), "another clm")?;
        Ok(Self { lock: Some(lock), ..Self::for_reading(folder) })
    }

    /// For a command that changes clusters. Until the file is dropped, no controller can use the folder.
    pub fn keep_controllers_out(folder: &Path) -> Result<Option<File>> {
        let lock = match File::open(folder.join("lock")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(|error| unusable(folder, error))?,
        };
        locked(folder, lock.try_lock_shared(), "a controller").map(|()| Some(lock))
    }

    /// Copies a state and its directory revisions to a folder that has no state yet. The old file is then renamed,
    /// so that it is never taken up a second time.
    pub fn move_folder(from: &Path, to: &Path) -> Result<()> {
        let old = Self::for_writing(from)?;
        let new = Self::for_writing(to)?;
        private_folder(&to.join("revisions"))?;
        let copy = |from: &Path, to: &Path| replace_file(to, &std::fs::read(from)?);
        let copy_all = || {
            if from.join("revisions").exists() {
                for entry in from.join("revisions").read_dir()? {
                    let entry = entry?;
                    copy(&entry.path(), &to.join("revisions").join(entry.file_name()))?;
                }
            }
            if from.join(DATABASE).exists() {
                copy(&from.join(DATABASE), &to.join(DATABASE))?;
            }
            copy(&old.path, &new.path)?;
            std::fs::rename(&old.path, from.join("state.json.moved"))
        };
        copy_all().map_err(|error| Error::permanent(format!("cannot move the state from {}: {error}", from.display())))
    }

    fn check_writable(&self) -> Result<()> {
        self.lock.as_ref().map(drop).ok_or(Error::permanent("it is open for reading only"))
    }

    pub fn for_reading(folder: &Path) -> Self {
        Self {
            path: folder.join("state.json"),
            lock: None,
            known: Arc::default(),
            seen: Mutex::default(),
            has_met_deletion: AtomicBool::new(false),
        }
    }

    /// Notes which of its files there are. A save would make one again unnoticed, so this comes first.
    fn look_for_files(&self) {
        for path in [self.path.clone(), self.path.with_file_name(DATABASE)] {
            match path.try_exists() {
                Ok(true) => drop(lock(&self.seen).insert(path)),
                Ok(false) if lock(&self.seen).remove(&path) => self.has_met_deletion.store(true, Ordering::Relaxed),
                _ => {}
            }
        }
    }
}

#[async_trait]
impl StateStore for StateFile {
    fn location(&self) -> String {
        self.path.display().to_string()
    }

    fn has_met_deletion(&self) -> bool {
        self.look_for_files();
        self.has_met_deletion.swap(false, Ordering::Relaxed)
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        self.look_for_files();
        match tokio::fs::read(&self.path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::permanent(error)),
            Ok(bytes) => {
                *lock(&self.known) = vec![digest(&bytes)];
                Ok(Some(bytes))
            }
        }
    }

    async fn save(&self, bytes: &[u8]) -> Result<()> {
        self.check_writable()?;
        self.look_for_files();
        let path = self.path.clone();
        let bytes = bytes.to_vec();
        let known = self.known.clone();
        blocking(move || {
            // The lock does not keep out a person who restores a backup.
            let mut known = lock(&known);
            let found = match std::fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                read => Some(digest(&read.map_err(Error::transient)?)),
            };
            if found.is_some_and(|found| !known.contains(&found)) {
                return Err(Error::permanent("someone else has changed it; restart clm to go on from what it holds"));
            }
            *known = found.into_iter().chain([digest(&bytes)]).collect();
            replace_file(&path, &bytes).map_err(Error::transient)
        })
        .await
    }

    async fn load_documents(&self) -> Result<Vec<Document>> {
        let path = self.path.with_file_name(DATABASE);
        if !path.try_exists().map_err(Error::permanent)? {
            return Ok(Vec::new());
        }
        blocking(move || documents::load(&path).map_err(|error| Error::permanent(format!("{DATABASE}: {error}")))).await
    }

    async fn save_documents(&self, documents: Vec<Document>) -> Result<()> {
        self.check_writable()?;
        self.look_for_files();
        let path = self.path.with_file_name(DATABASE);
        blocking(move || {
            // It holds the registry's records. SQLite would let everyone read it.
            File::options().append(true).create(true).mode(0o600).open(&path).map_err(Error::transient)?;
            documents::save(&path, &documents).map_err(|error| Error::transient(format!("{DATABASE}: {error}")))
        })
        .await
    }
}

/// For a dry run, which starts from the stored state and keeps its changes to itself.
pub struct ReadOnly(pub Arc<dyn StateStore>);

#[async_trait]
impl StateStore for ReadOnly {
    fn location(&self) -> String {
        self.0.location()
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        self.0.load().await
    }

    async fn save(&self, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    async fn load_documents(&self) -> Result<Vec<Document>> {
        self.0.load_documents().await
    }

    async fn save_documents(&self, _documents: Vec<Document>) -> Result<()> {
        Ok(())
    }

    async fn peers(&self) -> Result<Vec<PeerState>> {
        self.0.peers().await
    }
}

#[cfg(test)]
mod tests {
    use clm_engine::StateCell;

    use super::*;

    #[tokio::test]
    async fn a_save_that_could_not_read_the_file_spoils_no_later_one() {
        let folder = tempfile::tempdir().unwrap();
        let store = StateFile::for_writing(folder.path()).unwrap();
        store.save(b"1").await.unwrap();
        let aside = folder.path().join("aside");
        std::fs::rename(&store.path, &aside).unwrap();
        std::fs::create_dir(&store.path).unwrap();
        store.save(b"2").await.unwrap_err();
        std::fs::remove_dir(&store.path).unwrap();
        std::fs::rename(&aside, &store.path).unwrap();
        store.save(b"3").await.unwrap();
    }

    #[tokio::test]
    async fn a_deleted_file_is_written_again_whole_at_the_next_save() {
        for file in ["state.json", DATABASE] {
            let folder = tempfile::tempdir().unwrap();
            let cell = StateCell::open(Arc::new(StateFile::for_writing(folder.path()).unwrap())).await.unwrap();
            cell.change(|state| state.id = "ours".into()).await.unwrap();
            cell.change_cluster(&"idle".into(), |it| it.record = Some(Default::default())).await.unwrap();
            std::fs::remove_file(folder.path().join(file)).unwrap();
            cell.change_cluster(&"busy".into(), |it| it.record = Some(Default::default())).await.unwrap();
            let read = StateCell::open(Arc::new(StateFile::for_reading(folder.path()))).await.unwrap();
            assert!(read.state().id == "ours" && read.cluster(&"idle".into()).record.is_some(), "{file}");
        }
    }

    #[tokio::test]
    async fn what_someone_else_has_written_is_not_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let store = StateFile::for_writing(folder.path()).unwrap();
        store.save(b"1").await.unwrap();
        store.save(b"2").await.unwrap();
        std::fs::write(store.location(), "theirs").unwrap();
        assert!(store.save(b"3").await.unwrap_err().message.contains("someone else"));
        assert_eq!(store.load().await.unwrap().unwrap(), b"theirs");
        store.save(b"3").await.unwrap();
    }
}
