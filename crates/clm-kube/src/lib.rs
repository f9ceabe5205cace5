//! The Kubernetes adapter.

mod connector;
mod convert;
mod discovery;
mod exec;
mod nodes;
mod objects;
mod ownership;
mod session;
mod workloads;

pub use connector::KubeConnector;
pub use session::Session;
