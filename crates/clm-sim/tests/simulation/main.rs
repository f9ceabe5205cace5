//! The real engine against the simulated fleet, on virtual time.
#![allow(clippy::unwrap_used)]

mod agent;
mod creating;
mod daemon;
mod decommissioning;
mod draining;
mod faults;
mod halting;
mod karpenter;
mod machines;
mod planning;
mod promotion;
mod proving;
mod rolling;
mod scene;
mod shrinking;
mod sparing;
mod stacks;
mod support;
mod windows;
