//! Turns a config channel and a cluster's record into stacks, node files and Kubernetes objects.
//!
//! Nothing here does I/O. A template that needs a fact from the cloud reports a [`Lookup`], and is rendered again
//! once the caller has added the answer to the [`Facts`].

pub mod addons;
mod boot;
mod channel;
mod facts;
mod files;
mod functions;
mod host_upgrade;
mod items;
mod layout;
mod network;
mod node_files;
mod objects;
mod records;
mod rules;
pub mod sops;
mod taint;
mod user_data;

pub use boot::BootSpec;
pub use channel::{Channel, FileSet, MAX_FILE_BYTES, MAX_TREE_BYTES, Tree, TreeEntry};
pub use facts::{ClusterFacts, Fact, Facts, FactsFile, InstanceType, Lookup};
pub use files::{Fault, FaultCode, Findings};
pub use functions::{Library, Quantity};
pub use host_upgrade::HostUpgrade;
pub use items::{KMS_PREFIX, defaults, share_with_pools};
pub use layout::{
    Component, EtcdSpec, Input, MachineSpec, PoolSpec, Rendering, StackDeletion, pool_stack_name, render,
};
pub use network::{Certificate, Network, Subnet, Vpc, best_certificate, choose_vpc};
pub use node_files::{NodeFile, NodeFiles};
pub use objects::read_objects;
pub use records::{cluster_value, pool_value};
pub use rules::{DriftPolicy, Rules};
pub use user_data::UserData;
