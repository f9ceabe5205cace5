//! What `clm-agent` needs of the cloud.

use async_trait::async_trait;

use super::Result;

#[async_trait]
pub trait Terminator: Send + Sync {
    /// It is sent once, and never repeated.
    async fn terminate(&self, instance: &str, decrement: bool) -> Result<()>;
}

/// Why a machine is about to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TerminationNotice {
    Spot,
    /// Its group waits at the termination hook.
    Hook,
    SpotAtHook,
}

/// The machine that this process runs on.
#[async_trait]
pub trait Host: Send + Sync {
    async fn id(&self) -> Result<String>;
    async fn termination_notice(&self) -> Result<Option<TerminationNotice>>;
    /// Has the hook wait anew.
    async fn hold(&self) -> Result<()>;
    /// Completes the hook. That none is waiting is no error.
    async fn let_go(&self) -> Result<()>;
}
