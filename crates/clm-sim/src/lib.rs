//! A simulated fleet behind the engine's ports, for tests on virtual time and for the demo.

pub mod aws;
mod chaos;
mod cloud_port;
mod cluster_port;
mod compute_port;
pub mod demo;
mod eks_port;
mod fleet;
pub mod hosts;
mod judge;
pub mod kube;
pub mod metal;
mod no_tools;
mod object_port;
mod repository;
pub mod sample;
mod world;

pub use chaos::Chaos;
pub use fleet::{Daemon, Fleet};
pub use judge::Gamble;
pub use repository::Repository;
pub use world::{SPOT, State, World, node_name};
