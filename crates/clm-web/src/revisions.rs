//! The history of releases, and where each of them is.

use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use clm_core::fleet::{Order, Orders};
use clm_core::history::{Ending, MOST_RELEASES, Release, UpdateRecord};
use clm_core::list_briefly;
use clm_core::version::Revision;
use clm_engine::status::{ClusterView, Snapshot, Standing};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Web;
use crate::status::refuse;

const SHORTEST_ID: usize = 4;

#[derive(Deserialize)]
pub struct Page {
    limit: Option<usize>,
}

#[derive(Default, Serialize)]
struct Counts {
    total: usize,
    having: usize,
    failed: usize,
}

/// What the fleet's clusters run and have failed on, in one pass over them.
#[derive(Default)]
struct Tally<'a> {
    /// By track, and then by the release that they run.
    running: BTreeMap<&'a str, BTreeMap<&'a str, usize>>,
    /// By release.
    failed: BTreeMap<&'a str, usize>,
}

impl<'a> Tally<'a> {
    fn of(snapshot: &'a Snapshot) -> Self {
        let mut tally = Self::default();
        for cluster in &snapshot.clusters {
            *tally.running.entry(&cluster.track).or_default().entry(&cluster.release).or_default() += 1;
            let mut seen = BTreeSet::new();
            for update in cluster.history.iter().rev().filter(|update| is_telling(update)) {
                if seen.insert(&update.release) && update.error.is_some() {
                    *tally.failed.entry(&update.release).or_default() += 1;
                }
            }
        }
        tally
    }

    fn counts(&self, release: &Release, including: &BTreeSet<&str>) -> Counts {
        let mut counts =
            Counts { failed: self.failed.get(release.id.as_str()).copied().unwrap_or(0), ..Counts::default() };
        for (id, clusters) in release.tracks.iter().filter_map(|track| self.running.get(track.as_str())).flatten() {
            counts.total += clusters;
            counts.having += if including.contains(id) { *clusters } else { 0 };
        }
        counts
    }
}

/// An attempt that was cut short says nothing of the failure before it.
fn is_telling(update: &UpdateRecord) -> bool {
    update.error.is_some() || update.outcome == Ending::Succeeded
}

/// An order may name any commit of a push.
fn is_part_of(revision: &Revision, release: &Release) -> bool {
    let id = revision.release_id();
    id == release.id || release.commits.iter().any(|commit| commit.id == id)
}

fn summary(release: &Release, orders: &Orders) -> Value {
    let own = orders.0.iter().map(|order| &order.revision).filter(|it| is_part_of(it, release));
    let Release { id, commit, tracks, seen_at, author, subject, .. } = release;
    json!({
        "id": id, "commit": commit, "tracks": tracks, "seen_at": seen_at, "author": author, "subject": subject,
        "is_edit": release.is_edit(), "halt": own.rev().find_map(|revision| orders.halt(revision)),
    })
}

pub async fn list(State(web): State<Web>, Query(Page { limit }): Query<Page>) -> Json<Value> {
    let snapshot = web.controller.status.borrow().clone();
    let tally = Tally::of(&snapshot);
    let orders = Orders(snapshot.orders.clone());
    let entry = |release: &Release| {
        let mut entry = summary(release, &orders);
        entry["clusters"] = json!(tally.counts(release, &snapshot.releases.including(release)));
        entry
    };
    let revisions: Vec<Value> =
        snapshot.releases.0.iter().rev().take(limit.unwrap_or(MOST_RELEASES)).map(entry).collect();
    Json(json!({"now": web.clock.now(), "revisions": revisions}))
}

/// With several sources, a release's id has one for each.
fn starts_with(id: &str, start: &str) -> bool {
    id.starts_with(start) || id.split(';').any(|part| part.rsplit('=').next().is_some_and(|id| id.starts_with(start)))
}

/// A release that the history does not have is still known by the clusters that have tried it, and by orders.
fn find(snapshot: &Snapshot, start: &str) -> Vec<Release> {
    let all = || snapshot.releases.0.iter();
    let mut found: Vec<Release> = all().filter(|release| release.id.starts_with(start)).cloned().collect();
    if found.is_empty() {
        let brought = all().find(|release| release.commits.iter().any(|commit| commit.id.starts_with(start)));
        found.extend(brought.or(all().find(|release| starts_with(&release.id, start))).cloned());
    }
    if !found.is_empty() {
        return found;
    }
    let mut tracks = BTreeMap::<&String, BTreeSet<String>>::new();
    for cluster in &snapshot.clusters {
        let ids = cluster.history.iter().map(|update| &update.release).chain([&cluster.release]);
        for id in ids.chain(&cluster.desired_release).filter(|id| starts_with(id, start)) {
            tracks.entry(id).or_default().insert(cluster.track.clone());
        }
    }
    for order in snapshot.orders.iter().filter(|it| it.revision.name.is_none() && starts_with(&it.revision.id, start)) {
        tracks.entry(&order.revision.id).or_default().extend(order.tracks.iter().cloned());
    }
    let bare = |(id, tracks): (&String, BTreeSet<String>)| Release {
        id: id.clone(),
        commit: id.clone(),
        tracks: tracks.into_iter().collect(),
        ..Release::default()
    };
    tracks.into_iter().map(bare).collect()
}

fn outcome(cluster: &ClusterView, release: &Release, including: &BTreeSet<&str>) -> Value {
    let attempts = || cluster.history.iter().rev().filter(|update| update.release == release.id);
    let last = attempts().find(|update| is_telling(update)).or(attempts().next());
    let got =
        cluster.history.iter().find(|it| it.outcome == Ending::Succeeded && including.contains(it.release.as_str()));
    let has = match &cluster.release {
        id if *id == release.id => "runs",
        id if including.contains(id.as_str()) => "includes",
        _ => "lacks",
    };
    json!({
        "id": cluster.id, "alias": cluster.alias, "stage": cluster.stage, "track": cluster.track, "has": has,
        "is_updating": cluster.state == Standing::Updating && cluster.desired_release.as_ref() == Some(&release.id),
        "outcome": last.map(|update| update.outcome), "at": last.map(|update| update.at),
        "error": last.and_then(|update| update.error.as_ref()), "detail": last.and_then(|update| update.detail.as_ref()),
        "got_at": got.map(|update| update.at),
    })
}

pub async fn one(State(web): State<Web>, Path(id): Path<String>) -> Response {
    let snapshot = web.controller.status.borrow().clone();
    if id.len() < SHORTEST_ID {
        return refuse(StatusCode::NOT_FOUND, format!("give at least {SHORTEST_ID} characters of the revision's id"));
    }
    let found = find(&snapshot, &id);
    let release = match &found[..] {
        [release] => release,
        [] => return refuse(StatusCode::NOT_FOUND, format!("the history has no revision {id:?}")),
        _ => {
            let ids = list_briefly(found.iter().map(|release| &release.id));
            return refuse(StatusCode::CONFLICT, format!("that could be {ids}; give the revision in full"));
        }
    };
    let including = snapshot.releases.including(release);
    let is_about = |order: &&Order| order.releases().any(|it| is_part_of(it, release));
    let reports = snapshot.stages.iter().filter(|report| release.tracks.contains(&report.track));
    let stages = reports.map(|report| {
        let target = match report.target.as_deref() {
            Some(id) if id == release.id => "is",
            Some(id) if including.contains(id) => "includes",
            _ => "lacks",
        };
        json!({"stage": report.stage, "track": report.track, "target": target})
    });
    let has_tried = |cluster: &ClusterView| cluster.history.iter().any(|update| update.release == release.id);
    let clusters =
        snapshot.clusters.iter().filter(|cluster| release.tracks.contains(&cluster.track) || has_tried(cluster));

    let mut answer = summary(release, &Orders(snapshot.orders.clone()));
    answer["now"] = json!(web.clock.now());
    answer["counts"] = json!(Tally::of(&snapshot).counts(release, &including));
    answer["commits"] = json!(release.commits);
    answer["edits"] = json!(release.edits);
    answer["orders"] = json!(snapshot.orders.iter().filter(is_about).collect::<Vec<_>>());
    answer["stages"] = stages.collect();
    answer["clusters"] = clusters.map(|cluster| outcome(cluster, release, &including)).collect();
    Json(answer).into_response()
}
