//! An account and region of a cloud.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use clm_core::Strings;
use clm_core::cluster::Cluster;
use clm_core::remnants::{self, DnsRecord, Remnant, Rule, Tagged};
use clm_core::roll::groups::{Group, GroupChange};
use clm_core::secret::Secret;
use clm_core::stack::{Change, Stack};
use clm_core::upgrade_check::aws::SubnetUse;
use clm_render::{Certificate, InstanceType, Network};

use super::{Access, Eks, Error, Plugin, Result};

#[async_trait]
pub trait Provider: Send + Sync {
    /// Fails unless the credentials lead to the cluster's account.
    async fn open(&self, cluster: &Cluster) -> Result<Arc<dyn Cloud>>;

    /// By the name in a cluster's config item `plugin`. It runs nothing.
    fn plugin(&self, name: &str) -> Result<Arc<dyn Plugin>> {
        Err(Error::permanent(format!("there is no plugin {name:?}")))
    }
}

pub trait Cloud: Stacks + Groups + Compute + Remnants + Discovery + Storage + Eks {}
impl<T: Stacks + Groups + Compute + Remnants + Discovery + Storage + Eks> Cloud for T {}

#[derive(Clone, Copy)]
pub enum Template<'a> {
    Inline(&'a str),
    Stored { bucket: &'a str, key: &'a str },
}

#[derive(Clone, Copy)]
pub struct Submission<'a> {
    pub stack: &'a str,
    pub template: Template<'a>,
    pub tags: &'a Strings,
    /// Sending the same token twice makes one stack, or one change set.
    pub token: &'a str,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Proposal {
    Pending,
    Empty,
    Ready(Vec<Change>),
    /// It is being executed, or has been.
    Taken,
    Failed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StackStep<'a> {
    Protect(bool),
    Execute { change_set: &'a str },
    Discard { change_set: &'a str },
    ContinueRollback,
    Rollback,
    Delete,
}

#[async_trait]
pub trait Stacks: Send + Sync {
    /// By name or id.
    async fn stack(&self, name: &str) -> Result<Option<Stack>>;
    async fn all_stacks(&self) -> Result<Vec<Stack>>;
    async fn template(&self, stack: &str) -> Result<String>;
    /// The names of its Auto Scaling groups, by logical id.
    async fn stack_groups(&self, stack: &str) -> Result<Strings>;
    /// The first resource that failed in its last operation, and why.
    async fn first_failure(&self, stack: &str) -> Result<Option<String>>;
    /// Gives the stack's id.
    async fn create(&self, submission: Submission<'_>) -> Result<String>;
    /// Gives the change set's id.
    async fn propose(&self, submission: Submission<'_>) -> Result<String>;
    async fn proposal(&self, change_set: &str) -> Result<Proposal>;
    async fn step(&self, stack: &str, step: StackStep<'_>, token: &str) -> Result<()>;
}

#[async_trait]
pub trait Groups: Send + Sync {
    /// A name that no group has is left out.
    async fn groups(&self, names: &[String]) -> Result<Vec<Group>>;
    /// The tags of each group that has a tag with this key, by the group's name.
    async fn groups_with_tag(&self, key: &str) -> Result<BTreeMap<String, Strings>>;
    async fn change(&self, group: &str, change: &GroupChange) -> Result<()>;
    /// The zones that are not simply available, each with its state.
    async fn sick_zones(&self) -> Result<BTreeMap<String, String>>;
    /// Whether the instance is known to have ended without making its group smaller, as when Spot takes it.
    async fn was_lost(&self, group: &str, instance: &str) -> Result<bool>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct Machine {
    pub id: String,
    pub zone: String,
    pub image: String,
    pub launched: jiff::Timestamp,
    pub tags: Strings,
}

/// What a cluster makes outside any stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loose {
    Volume,
    Interface,
}

#[async_trait]
pub trait Compute: Send + Sync {
    /// The instances that have all these tags, and are not ending.
    async fn machines(&self, tags: &Strings) -> Result<Vec<Machine>>;
    /// The subnets that these instances are in.
    async fn subnets_of(&self, instances: &[String]) -> Result<Vec<SubnetUse>>;
    async fn user_data(&self, instance: &str) -> Result<Vec<u8>>;
    async fn terminate(&self, instance: &str) -> Result<()>;
    /// Those that have all these tags, each with whether it is attached to nothing.
    async fn loose_things(&self, kind: Loose, tags: &Strings) -> Result<Vec<(Tagged, bool)>>;
    async fn discard(&self, kind: Loose, id: &str) -> Result<()>;
}

/// The lists have everyone's things. Whose they are is not for an adapter to say.
#[async_trait]
pub trait Remnants: Send + Sync {
    async fn tagged(&self, kind: remnants::RemnantKind) -> Result<Vec<Tagged>>;
    async fn rules(&self) -> Result<Vec<Rule>>;
    /// Of all the account's hosted zones.
    async fn records(&self) -> Result<Vec<DnsRecord>>;
    /// It fails with a conflict while something still uses the thing. One that is gone already is no error.
    async fn remove(&self, remnant: &Remnant) -> Result<()>;
}

pub struct ManagedControlPlane {
    pub access: Access,
    /// The config items that describe it.
    pub items: Strings,
}

/// A permanent error means that the account has no such thing, or does not show it.
#[async_trait]
pub trait Discovery: Send + Sync {
    async fn network(&self, items: &Strings) -> Result<Network>;
    async fn certificates(&self) -> Result<Vec<Certificate>>;
    async fn image(&self, owner: &str, name: &str) -> Result<String>;
    async fn instance_type(&self, name: &str) -> Result<InstanceType>;
    async fn key_arn(&self, alias: &str) -> Result<String>;
    async fn control_plane(&self, name: &str) -> Result<Option<ManagedControlPlane>>;
}

#[async_trait]
pub trait Storage: Send + Sync {
    async fn ensure_bucket(&self, bucket: &str) -> Result<()>;
    async fn has_object(&self, bucket: &str, key: &str) -> Result<bool>;
    async fn put_object(&self, bucket: &str, key: &str, bytes: &[u8]) -> Result<()>;
    async fn encrypt(&self, key: &str, bytes: &[u8]) -> Result<Vec<u8>>;
    /// With the process's own credentials, and not those for the cluster's account.
    async fn decrypt(&self, ciphertext: &[u8]) -> Result<Secret>;
}
