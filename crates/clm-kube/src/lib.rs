//! The Kubernetes adapter.

mod apply;
mod body;
mod bounds;
mod connector;
mod controllers;
mod convert;
mod discovery;
mod exec;
mod fields;
mod kubeconfig;
mod lease;
mod nodes;
mod objects;
mod ownership;
mod rejection;
mod rollout;
mod session;
mod stamp;
mod state;
mod volumes;
mod workloads;

pub use connector::KubeConnector;
pub use kubeconfig::KubeconfigFile;
pub use lease::Lease;
pub use session::Session;
pub use state::ConfigMapStore;
