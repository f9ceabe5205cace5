//! What the engine needs from the world.
//!
//! A method makes at most one remote change and never waits for its effect, so that any step can be made to fail.

mod agent;
mod cloud;
mod cluster;
mod eks;
mod hosts;
mod inspection;
mod plugin;
mod tools;

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use clm_core::cluster::{Cluster, ClusterId};
use clm_core::fleet::Notice;
use clm_core::history::Commit;
use clm_core::policy::{GateCheck, Policy};
use clm_core::registry::Listing;
use clm_core::state::Record;
use clm_core::version::Revision;
use clm_render::Tree;

pub use agent::*;
pub use cloud::*;
pub use cluster::*;
pub use eks::*;
pub use hosts::*;
pub use inspection::*;
pub use plugin::*;
pub use tools::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Nothing happened, and it may work later.
    Transient,
    /// Nothing happened, because someone else got there first.
    Conflict,
    Permanent,
    /// It may or may not have happened.
    Unknown,
}

/// What a decision may need to know of an error besides its kind. Only an adapter reads another system's message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Unspecified,
    /// The credentials lack a right.
    Forbidden,
    /// The object does not fit its schema.
    Invalid,
    /// The object changes what cannot be changed.
    Immutable,
    /// A ResourceQuota has no room for it.
    OverQuota,
    /// A read has failed, or a wait or a call has been given up. Nothing is known of what it was to find out.
    NoAnswer,
    /// An admission webhook does not answer.
    WebhookDown,
    /// The pods that a roll moved did not run. Each further attempt takes a pod down again.
    FailedProof,
    /// The cluster's stamp names a state that this controller does not have.
    LostState,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        Self { kind, code: Code::Unspecified, message: message.to_string() }
    }

    pub fn transient(message: impl ToString) -> Self {
        Self::new(Kind::Transient, message)
    }

    pub fn permanent(message: impl ToString) -> Self {
        Self::new(Kind::Permanent, message)
    }

    /// Puts what was being done before the message.
    pub fn during(self, what: impl std::fmt::Display) -> Self {
        Self { message: format!("{what}: {}", self.message), ..self }
    }

    /// Gives it this code, unless it has one.
    pub fn or_code(self, code: Code) -> Self {
        if self.code == Code::Unspecified { Self { code, ..self } } else { self }
    }

    /// The error and its causes, on one line.
    pub fn chain(kind: Kind, error: &dyn std::error::Error) -> Self {
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::new(kind, message)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

#[async_trait]
pub trait Registry: Send + Sync {
    async fn list(&self) -> Result<Listing>;

    /// Where the last listing names the pool's profile, or without a pool the cluster's channel: `clusters.yaml:12`.
    fn location(&self, _cluster: &ClusterId, _pool: Option<&str>) -> Option<String> {
        None
    }

    /// It is a file in a config source, and is read as of that source's last refresh.
    fn is_in_channel(&self) -> bool {
        false
    }

    /// `None` for a registry that is only read. The state store then holds the statuses.
    fn writer(&self) -> Option<&dyn RegistryWriter> {
        None
    }
}

#[async_trait]
pub trait RegistryWriter: Send + Sync {
    /// The lifecycle status changes only if it still is what the transition starts from.
    async fn write_status(&self, id: &ClusterId, record: &Record) -> Result<()>;
    async fn write_item(&self, id: &ClusterId, key: &str, value: &str) -> Result<()>;
}

#[async_trait]
pub trait ConfigSource: Send + Sync {
    async fn refresh(&self) -> Result<()>;
    /// As of the last refresh. A permanent error means that there is no such channel.
    async fn resolve(&self, channel: &str) -> Result<Revision>;
    /// Any revision that was ever resolved can be loaded, also after its branch has been rewritten.
    async fn load(&self, revision: &str) -> Result<Arc<Tree>>;
    /// The commits up to this one that each set a milestone not seen before, oldest first.
    async fn milestones(&self, revision: &str) -> Result<Vec<Revision>>;
    /// Whether `revision` is `ancestor`, or has it in its history.
    async fn descends_from(&self, revision: &str, ancestor: &str) -> Result<bool>;
    /// The revision just before this one, if there is any.
    async fn parent(&self, revision: &str) -> Result<Option<String>>;
    /// Up to `most` commits that lead to this revision and not to `since`, newest first.
    async fn log(&self, revision: &str, since: Option<&str>, most: usize) -> Result<Vec<Commit>>;

    /// Deletes the copies that it keeps of other revisions than these.
    async fn keep_only(&self, _needed: &BTreeSet<String>) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
pub trait StateStore: Send + Sync {
    /// Where it is, for messages.
    fn location(&self) -> String;
    async fn load(&self) -> Result<Option<Vec<u8>>>;
    /// Atomic. It fails with a conflict if someone else has saved since this process last loaded or saved.
    async fn save(&self, bytes: &[u8]) -> Result<()>;
    /// All that is kept beside the state: each cluster's own, and the history.
    async fn load_documents(&self) -> Result<Vec<Document>>;
    /// Each is atomic. The cost does not depend on how many others there are.
    async fn save_documents(&self, documents: Vec<Document>) -> Result<()>;

    /// Whether a save has found its part deleted since this was last asked. Other parts may be gone too.
    fn has_met_deletion(&self) -> bool {
        false
    }

    /// The states of the fleet's other controllers.
    async fn peers(&self) -> Result<Vec<PeerState>> {
        Ok(Vec::new())
    }
}

#[derive(Clone, PartialEq)]
pub struct Document {
    pub name: String,
    pub bytes: Vec<u8>,
}

#[derive(Clone, PartialEq)]
pub struct PeerState {
    pub name: String,
    /// Its name sorts before ours.
    pub leads: bool,
    pub bytes: Vec<u8>,
}

#[async_trait]
pub trait PolicySource: Send + Sync {
    async fn policy(&self) -> Result<Policy>;

    /// As [`Registry::is_in_channel`].
    fn is_in_channel(&self) -> bool {
        false
    }
}

#[async_trait]
pub trait Gates: Send + Sync {
    /// Any error means that the gate has not passed.
    async fn check(&self, gate: &GateCheck, clusters: &[Arc<Cluster>], revision: &str) -> Result<()>;
}

#[async_trait]
pub trait Notifier: Send + Sync {
    async fn notify(&self, notice: &Notice) -> Result<()>;
}
