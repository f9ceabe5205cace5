//! Health, status and metrics over HTTP.

mod access;
mod certificate;
mod connections;
mod control;
mod fleet;
mod forward;
mod metrics;
mod page;
mod revisions;
mod status;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use clm_engine::controller::Handle;
use clm_engine::{Clock, Processes};
use tokio::net::TcpListener;

pub use access::{Access, Readers};
pub use certificate::ServingCertificate;
pub use metrics::Metrics;
pub use tokens::TokenList;

/// What GitHub sends at the most.
const LARGEST_PUSH: usize = 25 << 20;
const WEBHOOK: &str = "/api/v1/webhook";

#[derive(Clone)]
pub struct Web {
    pub controller: Handle,
    pub metrics: Arc<Metrics>,
    pub processes: Option<Processes>,
    pub clock: Clock,
    pub access: Access,
}

impl Web {
    /// Serves until the future is dropped.
    pub async fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        let certificate = self.access.certificate.clone();
        let forwarder = forward::Forwarder::new(self.controller.status.clone(), certificate.clone())?;
        let routes = Router::new()
            .route("/api/v1/status", get(status::controller))
            .route("/api/v1/fleet", get(fleet::rows))
            .route("/api/v1/clusters", get(status::clusters))
            .route("/api/v1/clusters/{id}", get(status::cluster))
            .route("/api/v1/clusters/{id}/sync", post(control::sync))
            .route("/api/v1/revisions", get(revisions::list))
            .route("/api/v1/revisions/{id}", get(revisions::one))
            .route("/api/v1/orders/{command}", post(control::order))
            .route(WEBHOOK, post(control::webhook).layer(DefaultBodyLimit::max(LARGEST_PUSH)))
            .route_layer(axum::middleware::from_fn_with_state(forwarder, forward::to_leader))
            .route_layer(axum::middleware::from_fn_with_state(self.clone(), access::admit))
            .route("/api/v1/token", get(access::holder))
            .route("/api/v1/openapi.json", get(page::openapi))
            .route("/", get(page::index))
            .route("/page/{name}", get(page::asset))
            .route("/healthz", get(async || ()))
            .route("/readyz", get(status::ready))
            .route("/metrics", get(metrics::scrape));
        connections::serve(listener, routes.with_state(self), certificate).await
    }
}
