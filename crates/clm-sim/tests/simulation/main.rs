//! The real engine against the simulated fleet, on virtual time.
#![allow(clippy::unwrap_used)]

mod addons;
mod agent;
mod creating;
mod daemon;
mod decommissioning;
mod draining;
mod drift;
mod edits;
mod eks;
mod faults;
mod halting;
mod health;
mod history;
mod hosts;
mod karpenter;
mod lost_state;
mod machines;
mod places;
mod placing;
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
