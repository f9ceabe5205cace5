//! Carries out what the planners decide, through ports that the adapters and the simulation implement.

pub mod agent;
mod clock;
pub mod controller;
pub mod evictor;
mod fence;
mod go_clm;
mod lineage;
pub mod manual_drain;
mod pipeline;
mod pools;
pub mod ports;
mod process;
mod records;
mod roll;
mod sources;
mod state_cell;
pub mod status;
mod task;
mod tokens;
pub mod update;
mod watch_cache;

pub use clock::Clock;
pub use fence::Fence;
pub use pipeline::CheckReport;
pub use pools::backend_faults;
pub use process::{Finished, Processes};
pub use records::Records;
pub use sources::Sources;
pub use state_cell::StateCell;
pub use task::{Task, TaskError};
pub use tokens::{FixedToken, TokenFile};

/// Locks a mutex whose data stays usable even if a holder panicked. One cluster's panic must not stop the others.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
