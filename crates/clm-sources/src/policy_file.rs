//! The rollout policy in a file.

use std::path::PathBuf;
use std::sync::Mutex;

use async_trait::async_trait;
use clm_core::policy::Policy;
use clm_core::registry::FileEnding;
use clm_engine::lock;
use clm_engine::ports::{Error, PolicySource, Result};

use crate::whole_file::{check_ending, confirm, read_stable};

/// For a file that is read again and again. One that is cut off may still be a policy, without its freezes.
pub struct WatchedPolicy {
    path: PathBuf,
    last: Mutex<Option<(Vec<u8>, FileEnding)>>,
}

impl WatchedPolicy {
    pub fn new(path: PathBuf) -> Self {
        Self { path, last: Mutex::default() }
    }
}

#[async_trait]
impl PolicySource for WatchedPolicy {
    async fn policy(&self) -> Result<Policy> {
        let name = self.path.display().to_string();
        let bytes = read_stable(&self.path).await?;
        let before = lock(&self.last).as_ref().filter(|(last, _)| *last != bytes).map(|(_, ending)| *ending);
        if before.is_some() {
            confirm(&self.path, &bytes).await?;
        }
        let policy = Policy::parse(&name, &bytes).map_err(Error::permanent)?;
        let is_bracketed = bytes.trim_ascii_end().ends_with(b"}") || bytes.trim_ascii_end().ends_with(b"]");
        let ending = check_ending(&name, &bytes, before, !is_bracketed)?;
        *lock(&self.last) = Some((bytes, ending));
        Ok(policy)
    }
}
