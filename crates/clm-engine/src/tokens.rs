//! Bearer tokens from a flag or from a file.

use std::path::PathBuf;

use async_trait::async_trait;
use clm_core::secret::Secret;
use clm_core::yaml;

use crate::ports::{Error, Result, Tokens};

pub struct FixedToken(pub Secret);

#[async_trait]
impl Tokens for FixedToken {
    async fn token(&self, _refused: bool) -> Result<Secret> {
        Ok(self.0.clone())
    }
}

/// It is read at every use, since another process rotates it.
pub struct TokenFile(pub PathBuf);

#[async_trait]
impl Tokens for TokenFile {
    async fn token(&self, _refused: bool) -> Result<Secret> {
        let path = self.0.display();
        let unreadable = |why: String| Error::permanent(format!("cannot read the token in {path}: {why}"));
        let bytes = std::fs::read(&self.0).map_err(|error| unreadable(error.to_string()))?;
        let text = yaml::decode(&bytes).map_err(|error| unreadable(error.message))?;
        match text.trim() {
            "" => Err(Error::transient(format!("the token file {path} is empty"))),
            token if token.contains(char::is_control) => Err(unreadable("it must be on one line".to_owned())),
            token => Ok(token.to_owned().into()),
        }
    }
}
