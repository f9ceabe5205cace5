//! The real binary, in the lab.
#![allow(clippy::unwrap_used)]

mod contract;
mod credentials;
mod drain;
mod fleet;
mod leadership;
mod manifests;
mod offline;
mod rollouts;
mod stacks;
mod takeover;

const CLM: &str = env!("CARGO_BIN_EXE_clm");
