//! The Kubernetes adapter.

mod bounds;
mod connector;
mod controllers;
mod convert;
mod discovery;
mod exec;
mod lease;
mod nodes;
mod objects;
mod ownership;
mod session;
mod state;
mod volumes;
mod workloads;

pub use connector::KubeConnector;
pub use lease::Lease;
pub use session::Session;
pub use state::ConfigMapStore;
