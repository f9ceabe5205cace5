//! The routes that only read.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use clm_engine::status::{ClusterView, Snapshot};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use crate::Web;

/// The header that a 401 must have.
pub fn challenge(status: StatusCode) -> Option<[(&'static str, &'static str); 1]> {
    (status == StatusCode::UNAUTHORIZED).then_some([("www-authenticate", "Bearer")])
}

pub fn refuse(status: StatusCode, message: impl ToString) -> Response {
    (status, challenge(status), Json(json!({"error": message.to_string()}))).into_response()
}

#[derive(Serialize)]
pub struct Shown {
    #[serde(flatten)]
    cluster: ClusterView,
    summary: String,
}

/// With the wait of a running update in place of the queue's.
fn shown(cluster: &ClusterView) -> Shown {
    Shown { cluster: ClusterView { waiting: cluster.wait(), ..cluster.clone() }, summary: cluster.to_string() }
}

/// Only who may read the status is told why it is not.
pub async fn ready(State(web): State<Web>, headers: HeaderMap) -> Response {
    let snapshot = web.controller.status.borrow().clone();
    let why = snapshot.problems.values().next().map_or("the first poll has not finished", String::as_str);
    let why = if web.access.check_reading(&headers).is_ok() { why } else { "it is not ready; the log says why" };
    if snapshot.ready {
        "ok\n".into_response()
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")).into_response()
    }
}

#[derive(Serialize)]
pub struct Overview {
    now: Timestamp,
    version: &'static str,
    #[serde(flatten)]
    snapshot: Arc<Snapshot>,
}

pub async fn controller(State(web): State<Web>) -> Json<Overview> {
    let snapshot = web.controller.status.borrow().clone();
    Json(Overview { now: web.clock.now(), version: env!("CARGO_PKG_VERSION"), snapshot })
}

pub async fn clusters(State(web): State<Web>) -> Json<Vec<Shown>> {
    let snapshot = web.controller.status.borrow().clone();
    Json(snapshot.clusters.iter().map(shown).collect())
}

pub async fn cluster(State(web): State<Web>, Path(id): Path<String>) -> Response {
    let snapshot = web.controller.status.borrow().clone();
    let by_id = snapshot.clusters.iter().find(|cluster| cluster.id.as_str() == id);
    match by_id.or_else(|| snapshot.clusters.iter().find(|cluster| cluster.alias == id)) {
        Some(cluster) => Json(shown(cluster)).into_response(),
        None => refuse(StatusCode::NOT_FOUND, format!("there is no cluster {id:?}")),
    }
}
