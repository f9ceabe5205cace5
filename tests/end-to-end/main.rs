//! The real binary, in the lab.
#![allow(clippy::unwrap_used)]

mod access;
mod addons;
mod agent;
mod applying;
mod channels;
mod chart;
mod command_line;
mod contract;
mod credentials;
mod drain;
mod existing;
mod existing_eks;
mod fleet;
mod halts;
mod image;
mod incident;
mod inputs;
mod leadership;
mod life;
mod limits;
mod manifests;
mod monitoring;
mod offline;
mod planning;
mod plugins;
mod rollouts;
mod sources;
mod stacks;
mod survival;
mod takeover;

const CLM: &str = env!("CARGO_BIN_EXE_clm");
