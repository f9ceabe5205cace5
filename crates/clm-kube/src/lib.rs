//! The Kubernetes adapter.

mod apply;
mod attachments;
mod body;
mod bounds;
mod config;
mod connector;
mod controllers;
mod convert;
mod discovery;
mod drift;
mod exec;
mod fields;
mod health;
mod helm;
mod hosts;
mod inspection;
mod kubeconfig;
mod lease;
mod nodes;
mod objects;
mod ownership;
mod pod_spec;
mod records;
mod rejection;
mod session;
mod state;
mod transport;
mod unchanged;
mod volumes;
mod workloads;

pub use connector::KubeConnector;
pub use kubeconfig::{KubeconfigFile, contexts};
pub use lease::Lease;
pub use session::Session;
pub use state::ConfigMapStore;
