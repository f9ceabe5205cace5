//! Registries, config channels, the policy and the state file, gates and notices.

mod directory;
mod directory_tree;
mod documents;
mod file_registry;
mod gates;
mod git;
mod git_files;
mod notifier;
mod policy_file;
mod rest_registry;
mod state_file;
mod whole_file;

use std::io::Write;
use std::path::Path;
use std::time::Duration;

pub use directory::Directory;
pub use file_registry::FileRegistry;
pub use gates::Checker;
pub use git::{Git, GitOptions};
pub use git_files::{GitFile, GitRegistry};
pub use notifier::Webhook;
pub use policy_file::WatchedPolicy;
pub use rest_registry::RestRegistry;
pub use state_file::{ReadOnly, StateFile};

use clm_engine::ports::{Error, Kind, Result};

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::permanent)?
}

/// An address can hold a password, so it is left out.
fn http_failure(kind: Kind, error: reqwest::Error, timeout: Duration) -> Error {
    if error.is_timeout() {
        Error::new(kind, format!("there is no whole answer within {} s", timeout.as_secs()))
    } else {
        Error::chain(kind, &error.without_url())
    }
}

/// A reader finds the old content or the new, whenever the process or the machine stops.
fn replace_file(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    std::fs::File::open(folder)?.sync_all()
}

/// Only its owner may enter it, since channels and statuses can hold secrets.
fn private_folder(path: &Path) -> Result<()> {
    let made = std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700).create(path);
    made.map_err(|error| Error::permanent(format!("cannot create {}: {error}", path.display())))
}
