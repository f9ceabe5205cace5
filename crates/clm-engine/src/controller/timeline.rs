//! Adds each new release to the history, with its author, its subject, and what it descends from.

use std::sync::Arc;
use std::time::Duration;

use clm_core::history::{MOST_PARTS, Release, Releases};
use clm_core::list_briefly;
use clm_core::version::Revision;
use jiff::Timestamp;
use tokio::task::JoinSet;

use super::{Controller, HISTORY, Parts};
use crate::ports::{Kind, Result};

const RETRY: Duration = Duration::from_secs(30);
/// How far back to look for a release's parent, after a forced push.
const MOST_CANDIDATES: usize = 10;

#[derive(Default)]
pub struct Timeline {
    /// Those that have yet to be saved, oldest first.
    pending: Vec<Release>,
    /// Gives how many it has saved.
    pub running: JoinSet<Result<usize>>,
}

/// The newest earlier release of each track that this one descends from.
async fn parents(parts: &Parts, earlier: &Releases, release: &Release) -> Result<Vec<String>> {
    let mut tracks: Vec<&String> = release.tracks.iter().collect();
    for track in earlier.0.iter().rev().flat_map(|other| &other.tracks) {
        if !tracks.contains(&track) && tracks.len() < MOST_CANDIDATES {
            tracks.push(track);
        }
    }
    let mut parents = Vec::new();
    for track in tracks {
        let on_track = earlier.0.iter().rev().filter(|other| other.tracks.contains(track));
        for other in on_track.filter(|other| !other.is_edit() && other.commit != release.commit).take(MOST_CANDIDATES) {
            let is_parent = match parts.provisioner.sources.descends_from(&release.commit, &other.commit).await {
                Err(error) if error.kind == Kind::Permanent => false,
                answer => answer?,
            };
            if is_parent {
                if !parents.contains(&other.commit) {
                    parents.push(other.commit.clone());
                }
                break;
            }
        }
    }
    Ok(parents)
}

async fn record(parts: Arc<Parts>, mut new: Vec<Release>) -> Result<usize> {
    let mut all = Releases::clone(&parts.records.state_cell.releases());
    for release in &mut new {
        if release.is_edit() {
            release.subject = format!("Registry edit: {}", list_briefly(&release.edits));
        } else {
            release.parents = parents(&parts, &all, release).await?;
            let since = release.parents.first().map(String::as_str);
            release.commits = match parts.provisioner.sources.log(&release.commit, since, MOST_PARTS).await {
                Err(error) if error.kind == Kind::Permanent => Vec::new(),
                commits => commits?,
            };
            let newest = release.commits.first().cloned().unwrap_or_default();
            release.author = newest.author;
            release.subject = newest.subject;
        }
        all.add(release.clone());
    }
    let count = new.len();
    if parts.fence.is_open() {
        parts.records.state_cell.add_releases(new).await?;
    }
    Ok(count)
}

impl Controller {
    /// The registry fields that differ between two releases, each as `cluster: field`.
    pub(super) fn name_edits(&self, [from, to]: [Option<Timestamp>; 2], stage: Option<&str>) -> Vec<String> {
        let edited = self.fleet.clusters.values().filter(|known| {
            let own_stage = || self.policy.stage_of(&known.cluster).map(|at| self.policy.stages[at].name.as_str());
            known.hashes.at(from) != known.hashes.at(to) && (stage.is_none() || own_stage() == stage)
        });
        Release::list_edits(edited.flat_map(|known| {
            let fields = known.log().map(|log| log.name_changes(from, to)).unwrap_or_default();
            fields.into_iter().map(|field| format!("{}: {field}", known.cluster.name()))
        }))
    }

    fn new_release(&self, known: &Releases, track: &str, head: &Revision) -> Option<Release> {
        let on_track =
            || known.0.iter().chain(&self.timeline.pending).filter(|it| it.tracks.iter().any(|it| it == track));
        if on_track().any(|release| release.id == head.release_id()) {
            return None;
        }
        let before = on_track().next_back().map_or(head.edited, |release| release.edited);
        Some(Release {
            id: head.release_id().to_owned(),
            commit: head.id.clone(),
            edited: head.edited,
            tracks: vec![track.to_owned()],
            seen_at: Some(self.parts.clock.now()),
            edits: self.name_edits([before, head.edited], None),
            ..Release::default()
        })
    }

    /// `before` has the heads as they were stored until now.
    pub(super) fn record_releases(&mut self, before: &std::collections::BTreeMap<String, Revision>) {
        let state_cell = self.parts.records.state_cell.clone();
        let known = state_cell.releases();
        for (track, head) in &state_cell.state().heads {
            // With more tracks than the history holds releases, an unchanged head would come back at every turn.
            if before.get(track) != Some(head) || known.0.len() < clm_core::history::MOST_RELEASES {
                self.timeline.pending.extend(self.new_release(&known, track, head));
            }
        }
        let pending = &mut self.timeline.pending;
        if self.timeline.running.is_empty() && !pending.is_empty() {
            pending.drain(..pending.len().saturating_sub(clm_core::history::MOST_RELEASES));
            let pause = if self.problems.contains_key(HISTORY) { RETRY } else { Duration::ZERO };
            let work = record(self.parts.clone(), pending.clone());
            self.timeline.running.spawn(async move {
                tokio::time::sleep(pause).await;
                work.await
            });
        }
    }

    pub(super) fn finish_recording(&mut self, result: Result<usize>) {
        self.timeline.pending.drain(..*result.as_ref().unwrap_or(&0));
        self.set_problem(HISTORY, result.err().map(|error| error.during("cannot record a release").message));
    }
}
