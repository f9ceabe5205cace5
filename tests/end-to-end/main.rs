//! The real binary, in the lab.
#![allow(clippy::unwrap_used)]

mod contract;
mod drain;
mod fleet;
mod manifests;
mod offline;
mod stacks;

const CLM: &str = env!("CARGO_BIN_EXE_clm");
