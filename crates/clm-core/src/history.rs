//! What has happened: the releases, and each cluster's updates. No decision depends on it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::fleet::Action;

pub const MOST_RELEASES: usize = 200;
/// For each cluster.
pub const MOST_UPDATES: usize = 50;
/// Of the commits and of the edits, for each release.
pub const MOST_PARTS: usize = 20;
const LONGEST_ERROR: usize = 2000;
const LONGEST_LINE: usize = 200;

fn cut(text: &str, longest: usize) -> String {
    text[..text.floor_char_boundary(longest)].to_owned()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Succeeded,
    Failed,
    Preempted,
    Stopped,
    /// Its window closed.
    Paused,
    /// All is done but the removal of a pool.
    Deferred,
}

/// An update that has ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UpdateRecord {
    pub at: Timestamp,
    pub outcome: Ending,
    pub action: Action,
    pub revision: String,
    pub release: String,
    pub seconds: u64,
    /// Why it failed, or why it was stopped.
    pub detail: Option<String>,
    /// What it failed with, or what it was failing with when it was stopped.
    pub error: Option<String>,
    /// How many in a row have ended this way. The rest of the record is about the last of them.
    pub attempts: u32,
}

impl UpdateRecord {
    /// `updates` has the oldest first.
    pub fn add_to(mut self, updates: &mut Vec<Self>) {
        self.detail = self.detail.map(|text| cut(&text, LONGEST_ERROR));
        self.error = self.error.map(|text| cut(&text, LONGEST_ERROR));
        let is_repeat = |last: &mut Self| {
            self.error.is_some()
                && (last.outcome, &last.release, &last.error) == (self.outcome, &self.release, &self.error)
        };
        self.attempts += updates.pop_if(is_repeat).map_or(0, |last| last.attempts);
        updates.push(self);
        updates.drain(..updates.len().saturating_sub(MOST_UPDATES));
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub id: String,
    pub author: String,
    pub subject: String,
}

impl Commit {
    pub fn new(id: &str, author: &str, subject: &str) -> Self {
        Self { id: id.to_owned(), author: cut(author, LONGEST_LINE), subject: cut(subject, LONGEST_LINE) }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Release {
    pub id: String,
    /// The channel's revision.
    pub commit: String,
    /// It has the registry edits that were first seen up to then.
    pub edited: Option<Timestamp>,
    pub tracks: Vec<String>,
    pub seen_at: Option<Timestamp>,
    pub author: String,
    pub subject: String,
    /// The commits that it brought, newest first.
    pub commits: Vec<Commit>,
    /// The registry edits that it brought, each as `cluster: field`.
    pub edits: Vec<String>,
    /// The revisions of earlier releases that its own descends from, as far as they do not follow from each other.
    pub parents: Vec<String>,
}

impl Release {
    pub fn is_edit(&self) -> bool {
        self.id != self.commit
    }

    /// The first few of some edits, and a count of the rest.
    pub fn list_edits(edits: impl Iterator<Item = String>) -> Vec<String> {
        let mut edits = edits.map(|edit| cut(&edit, LONGEST_LINE));
        let mut listed: Vec<String> = edits.by_ref().take(MOST_PARTS).collect();
        listed.extend(Some(edits.count()).filter(|more| *more > 0).map(|more| format!("and {more} more")));
        listed
    }
}

/// Oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Releases(pub Vec<Release>);

impl Releases {
    pub fn get(&self, id: &str) -> Option<&Release> {
        self.0.iter().rfind(|release| release.id == id)
    }

    /// One that it has already only gains a track.
    pub fn add(&mut self, release: Release) {
        match self.0.iter_mut().find(|known| known.id == release.id) {
            Some(known) => {
                let tracks: BTreeSet<String> = known.tracks.drain(..).chain(release.tracks).collect();
                known.tracks = tracks.into_iter().collect();
            }
            None => self.0.push(release),
        }
        self.0.drain(..self.0.len().saturating_sub(MOST_RELEASES));
    }

    /// The ids of the release, and of those that descend from it.
    pub fn including<'a>(&'a self, release: &'a Release) -> BTreeSet<&'a str> {
        let mut commits = BTreeSet::from([&release.commit]);
        let mut ids = BTreeSet::from([release.id.as_str()]);
        for later in &self.0 {
            if commits.contains(&later.commit) || later.parents.iter().any(|parent| commits.contains(parent)) {
                commits.insert(&later.commit);
                let has_edits = release.edits.is_empty() && !release.is_edit() || later.edited >= release.edited;
                if has_edits {
                    ids.insert(later.id.as_str());
                }
            }
        }
        ids
    }
}
