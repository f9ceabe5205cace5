//! What is recorded about a cluster's updates, in the Go CLM's format.

use serde::{Deserialize, Serialize};

use crate::nullable::or_default;
use crate::version::Version;

const PROBLEM_TYPES: &str = "https://cluster-lifecycle-manager.zalando.org/problems";
const MOST_PROBLEMS: usize = 25;
const LONGEST_TITLE: usize = 2000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub current_version: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub last_version: String,
    /// Set before an update's first change, and cleared by its success.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub next_version: String,
    #[serde(deserialize_with = "or_default")]
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Problem {
    #[serde(rename = "type", deserialize_with = "or_default")]
    pub kind: String,
    #[serde(deserialize_with = "or_default")]
    pub title: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub detail: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub instance: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<i32>,
}

impl Problem {
    fn new(kind: &str, title: &str) -> Self {
        let title = title[..title.floor_char_boundary(LONGEST_TITLE)].to_owned();
        Self { kind: format!("{PROBLEM_TYPES}/{kind}"), title, ..Self::default() }
    }
}

impl Status {
    /// An update began and has not succeeded, so the cluster may be anywhere between two versions.
    pub fn is_unfinished(&self) -> bool {
        !self.next_version.is_empty()
    }

    pub fn is_at(&self, version: &Version) -> bool {
        self.is_at_parts(&version.revision, &version.cluster_hash)
    }

    pub(crate) fn is_at_parts(&self, revision: &str, cluster_hash: &str) -> bool {
        let hash = self.current_version.strip_prefix(revision).and_then(|rest| rest.strip_prefix('#'));
        !self.is_unfinished() && hash == Some(cluster_hash)
    }

    pub fn begin(&mut self, version: &Version) {
        self.next_version = version.to_string();
    }

    pub fn succeed(&mut self) {
        let reached = std::mem::take(&mut self.next_version);
        if reached != self.current_version {
            self.last_version = std::mem::replace(&mut self.current_version, reached);
        }
        self.problems.clear();
    }

    pub fn decommission(&mut self) {
        *self = Self { last_version: std::mem::take(&mut self.current_version), ..Self::default() };
    }

    pub fn fail(&mut self, message: &str) {
        self.problems.push(Problem::new("general-error", message));
        self.problems.dedup();
        if self.problems.len() > MOST_PROBLEMS {
            self.problems.drain(..self.problems.len() - MOST_PROBLEMS);
            self.problems[0] = Problem::new("too-many-problems", "<multiple problems>");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_problems_merge_and_old_ones_are_cut() {
        let mut status = Status::default();
        for number in 0..60 {
            status.fail(&format!("fault {}", number / 2));
        }
        let titles: Vec<&str> = status.problems.iter().map(|problem| problem.title.as_str()).collect();
        assert_eq!(
            (titles.len(), titles[0], titles[1], titles[24]),
            (25, "<multiple problems>", "fault 6", "fault 29")
        );
    }
}
