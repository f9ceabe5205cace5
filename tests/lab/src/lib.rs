//! The lab: real control planes, faked or real nodes, and a stateful AWS endpoint for the real SDK.

pub mod aws;
mod control_plane;
mod controller;
mod eks_drains;
pub mod existing_eks;
mod kubelet;
mod lab;
mod nodes;
pub mod programs;
mod rack;
pub mod real;
mod registry;
mod relay;
mod repository;
mod watchdog;
pub mod workloads;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use control_plane::ControlPlane;
pub use controller::Controller;
pub use kubelet::Kubelets;
pub use lab::{Cluster, Lab, Site};
pub use nodes::{Machine, NodeRunner};
pub use rack::Rack;
pub use registry::RestRegistry;
pub use relay::Relay;
pub use repository::Repository;
pub use watchdog::Watchdog;

/// Long enough for a busy machine. It ends a wait that has gone wrong, and measures nothing.
const PATIENCE: Duration = Duration::from_secs(300);

/// A path in the project's own tree.
pub fn checkout(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Asks until the answer is yes. An error counts as no, and the last one is reported.
pub async fn eventually(what: &str, mut test: impl AsyncFnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let start = Instant::now();
    loop {
        match test().await {
            Ok(true) => return Ok(()),
            last if start.elapsed() > PATIENCE => anyhow::bail!("waited in vain for {what}: {last:?}"),
            _ => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
