//! A registry and a policy that live in the channel's git repository.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use clm_core::cluster::ClusterId;
use clm_core::policy::Policy;
use clm_core::registry::{Listing, Places, parse_file};
use clm_engine::lock;
use clm_engine::ports::{Error, PolicySource, Registry, Result};

use crate::Git;

/// A file at the head of a branch.
#[derive(Clone)]
pub struct GitFile {
    pub git: Arc<Git>,
    pub branch: String,
    pub path: String,
}

impl GitFile {
    fn name(&self) -> String {
        format!("{}:{}", self.branch, self.path)
    }

    pub async fn read(&self) -> Result<Arc<[u8]>> {
        self.git.file(&self.branch, &self.path).await
    }
}

#[async_trait]
impl PolicySource for GitFile {
    async fn policy(&self) -> Result<Policy> {
        Policy::parse(&self.name(), &self.read().await?).map_err(Error::permanent)
    }

    fn is_in_channel(&self) -> bool {
        true
    }
}

pub struct GitRegistry {
    file: GitFile,
    last: Mutex<Option<ParsedFile>>,
}

struct ParsedFile {
    bytes: Arc<[u8]>,
    listing: Listing,
}

impl GitRegistry {
    pub fn new(file: GitFile) -> Self {
        Self { file, last: Mutex::default() }
    }
}

#[async_trait]
impl Registry for GitRegistry {
    async fn list(&self) -> Result<Listing> {
        let name = self.file.name();
        let bytes = self.file.read().await?;
        if let Some(last) = lock(&self.last).as_ref()
            && last.bytes == bytes
        {
            return Ok(last.listing.clone());
        }
        let text = bytes.clone();
        let parsed = crate::blocking(move || parse_file(&name, &text).map_err(Error::permanent)).await?;
        // A commit is never half written.
        let listing = Listing { may_be_cut: false, ..parsed };
        *lock(&self.last) = Some(ParsedFile { bytes, listing: listing.clone() });
        Ok(listing)
    }

    fn location(&self, cluster: &ClusterId, pool: Option<&str>) -> Option<String> {
        let line = Places::read(&lock(&self.last).as_ref()?.bytes).ok()?.line(cluster.as_str(), pool)?;
        Some(format!("{}:{line}", self.file.name()))
    }

    fn is_in_channel(&self) -> bool {
        true
    }
}
