//! The rollout policy in a file.

use std::path::PathBuf;

use async_trait::async_trait;
use clm_core::policy::Policy;
use clm_engine::ports::{Error, PolicySource, Result};

use crate::file_registry::read_stable;

pub struct PolicyFile(pub PathBuf);

#[async_trait]
impl PolicySource for PolicyFile {
    async fn policy(&self) -> Result<Policy> {
        Policy::parse(&self.0.display().to_string(), &read_stable(&self.0).await?).map_err(Error::permanent)
    }
}
