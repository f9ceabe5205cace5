//! A registry in a file, which is only ever read.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::registry::{Listing, parse_file};
use clm_core::yaml::MAX_BYTES;
use clm_engine::lock;
use clm_engine::ports::{Error, Registry, Result};

/// A file that was written this recently may be half written.
const QUIET: Duration = Duration::from_millis(100);
const MOST_READS: usize = 20;

pub struct FileRegistry {
    path: PathBuf,
    last: Mutex<Option<(Vec<u8>, Listing)>>,
}

impl FileRegistry {
    pub fn new(path: PathBuf) -> Self {
        Self { path, last: Mutex::default() }
    }
}

/// The content of a file that is not being written.
pub async fn read_stable(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let (file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
        if (&file).take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
            return Err(std::io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
        }
        let metadata = file.metadata()?;
        Ok((bytes, metadata.is_file() && metadata.modified()?.elapsed().is_ok_and(|age| age < QUIET)))
    };
    for _ in 0..MOST_READS {
        match read().map_err(|error| Error::permanent(format!("{}: {error}", path.display())))? {
            (bytes, false) => return Ok(bytes),
            _ => tokio::time::sleep(QUIET).await,
        }
    }
    Err(Error::transient(format!("{} keeps changing", path.display())))
}

#[async_trait]
impl Registry for FileRegistry {
    async fn list(&self) -> Result<Listing> {
        let bytes = read_stable(&self.path).await?;
        if let Some((_, listing)) = lock(&self.last).as_ref().filter(|(before, _)| *before == bytes) {
            return Ok(listing.clone());
        }
        let name = self.path.display().to_string();
        let parsed = crate::blocking(move || {
            parse_file(&name, &bytes).map(|listing| (bytes, listing)).map_err(Error::permanent)
        })
        .await?;
        Ok(lock(&self.last).insert(parsed).1.clone())
    }
}
