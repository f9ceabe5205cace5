//! One short row for each cluster, small enough to be fetched again and again for thousands of them.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use clm_core::drift::DriftReport;
use clm_core::fleet::Action;
use clm_core::version::Version;
use clm_core::waiting::Reason;
use clm_engine::status::{ClusterView, Phase, Progress, Standing};
use jiff::Timestamp;
use serde::Serialize;

use crate::Web;

/// The cluster's own route has the whole text.
const LONGEST_DETAIL: usize = 300;

#[derive(Serialize)]
struct Fleet<'a> {
    now: Timestamp,
    clusters: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    id: &'a str,
    alias: &'a str,
    environment: &'a str,
    stage: &'a str,
    track: &'a str,
    state: Standing,
    action: Action,
    revision: &'a str,
    target: Option<&'a str>,
    release: &'a str,
    desired_release: Option<&'a str>,
    phase: Option<Phase>,
    reason: Option<Reason>,
    detail: Option<String>,
    until: Option<Timestamp>,
    outdated_since: Option<Timestamp>,
    old_nodes: u32,
    new_nodes: u32,
    blocked_pods: usize,
    drifted_objects: usize,
}

fn row(cluster: &ClusterView) -> Row<'_> {
    let gist = |progress: &mut Progress| {
        (Some(progress.phase), progress.old_and_new(), progress.drains.iter().map(|drain| drain.blockers.len()).sum())
    };
    let (phase, (old_nodes, new_nodes), blocked_pods) =
        cluster.update.as_ref().map(|live| live.with(gist)).unwrap_or_default();
    let wait = cluster.wait();
    let drift = if cluster.update.is_none() { cluster.drift.with(DriftReport::summary) } else { None };
    let detail = cluster.failure().or(wait.as_ref().map(|wait| wait.detail.as_str())).or(drift.as_deref());
    Row {
        id: cluster.id.as_str(),
        alias: &cluster.alias,
        environment: &cluster.environment,
        stage: &cluster.stage,
        track: &cluster.track,
        state: cluster.state,
        action: cluster.action,
        revision: Version::revision_of(&cluster.status.current_version),
        target: cluster.desired_version.as_ref().map(|version| version.revision.as_str()),
        release: &cluster.release,
        desired_release: cluster.desired_release.as_deref(),
        phase,
        reason: wait.as_ref().map(|wait| wait.reason),
        detail: detail.map(|text| text[..text.floor_char_boundary(LONGEST_DETAIL)].to_owned()),
        until: wait.as_ref().and_then(|wait| wait.until),
        outdated_since: cluster.outdated_since,
        old_nodes,
        new_nodes,
        blocked_pods,
        drifted_objects: cluster.drift.with(DriftReport::drifted),
    }
}

pub async fn rows(State(web): State<Web>) -> Response {
    let snapshot = web.controller.status.borrow().clone();
    Json(Fleet { now: web.clock.now(), clusters: snapshot.clusters.iter().map(row).collect() }).into_response()
}
