//! The real engine against the simulated fleet, on virtual time.
#![allow(clippy::unwrap_used)]

mod daemon;
mod draining;
mod faults;
mod rolling;
mod stacks;
mod support;
