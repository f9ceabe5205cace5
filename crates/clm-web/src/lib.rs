//! Health, status and metrics over HTTP.

mod metrics;
mod status;

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use clm_engine::controller::Handle;
use clm_engine::{Clock, Processes};
use tokio::net::TcpListener;

pub use metrics::Metrics;

#[derive(Clone)]
pub struct Web {
    pub controller: Handle,
    pub metrics: Arc<Metrics>,
    pub processes: Option<Processes>,
    pub clock: Clock,
}

impl Web {
    /// Serves until the future is dropped.
    pub async fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        let routes = Router::new()
            .route("/", get(status::page))
            .route("/healthz", get(async || ()))
            .route("/readyz", get(status::ready))
            .route("/metrics", get(metrics::scrape))
            .route("/api/v1/status", get(status::controller))
            .route("/api/v1/clusters", get(status::clusters))
            .route("/api/v1/clusters/{id}", get(status::cluster));
        axum::serve(listener, routes.with_state(self)).await
    }
}
