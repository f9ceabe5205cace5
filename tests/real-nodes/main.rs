//! The real binaries, against real kubelets and containers, under steady requests.
#![allow(clippy::unwrap_used)]

mod addons;
mod fleet;
mod hosts;
mod plugin;
mod shipped;
mod support;

const CLM: &str = env!("CARGO_BIN_EXE_clm");
