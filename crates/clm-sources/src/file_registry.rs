//! A registry in a file, which is only ever read.

use std::path::PathBuf;
use std::sync::Mutex;

use async_trait::async_trait;
use clm_core::cluster::ClusterId;
use clm_core::registry::{FileEnding, Listing, Places, parse_file};
use clm_engine::lock;
use clm_engine::ports::{Error, Registry, Result};

use crate::whole_file::{check_ending, confirm, read_stable};

pub struct FileRegistry {
    path: PathBuf,
    last: Mutex<Option<Accepted>>,
}

struct Accepted {
    bytes: Vec<u8>,
    ending: FileEnding,
    listing: Listing,
    /// Read only when a fault needs it.
    places: Option<Places>,
}

fn accept(name: &str, bytes: Vec<u8>, before: Option<FileEnding>) -> Result<Accepted> {
    let listing = parse_file(name, &bytes).map_err(Error::permanent)?;
    let ending = check_ending(name, &bytes, before, listing.may_be_cut)?;
    Ok(Accepted { bytes, ending, listing, places: None })
}

impl FileRegistry {
    pub fn new(path: PathBuf) -> Self {
        Self { path, last: Mutex::default() }
    }
}

#[async_trait]
impl Registry for FileRegistry {
    async fn list(&self) -> Result<Listing> {
        let bytes = read_stable(&self.path).await?;
        let before = match lock(&self.last).as_ref() {
            Some(last) if last.bytes == bytes => return Ok(last.listing.clone()),
            last => last.map(|last| last.ending),
        };
        let name = self.path.display().to_string();
        if before.is_some() {
            confirm(&self.path, &bytes).await?;
        }
        let accepted = crate::blocking(move || accept(&name, bytes, before)).await?;
        Ok(lock(&self.last).insert(accepted).listing.clone())
    }

    fn location(&self, cluster: &ClusterId, pool: Option<&str>) -> Option<String> {
        let mut last = lock(&self.last);
        let Accepted { bytes, places, .. } = last.as_mut()?;
        let places = places.get_or_insert_with(|| Places::read(bytes).unwrap_or_default());
        Some(format!("{}:{}", self.path.display(), places.line(cluster.as_str(), pool)?))
    }
}
