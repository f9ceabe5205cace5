//! One module for each command.

pub mod check;
pub mod controller;
pub mod decommission;
pub mod demo;
pub mod doctor;
pub mod drain;
pub mod facts;
pub mod history;
pub mod import;
pub mod init;
pub mod plan;
pub mod provision;
pub mod remote;
pub mod render;
pub mod schedule;
pub mod status;
pub mod sync;
pub mod validate;

use std::sync::Arc;

use anyhow::{Context, Result};
use clm::signals::{on_hangup, on_signal};
use clm_web::Metrics;
use tokio::net::TcpListener;

fn metrics() -> Result<Arc<Metrics>> {
    Ok(Arc::new(Metrics::new()?.with_build(env!("CARGO_PKG_VERSION"), clm::COMMIT)?))
}

/// `:9090` means every interface.
async fn listen(address: &str) -> Result<TcpListener> {
    let bound = match address.strip_prefix(':') {
        Some(port) => match TcpListener::bind(format!("[::]:{port}")).await {
            Err(_) => TcpListener::bind(format!("0.0.0.0:{port}")).await,
            both => both,
        },
        None => TcpListener::bind(address).await,
    };
    bound.with_context(|| format!("cannot listen on {address}"))
}
