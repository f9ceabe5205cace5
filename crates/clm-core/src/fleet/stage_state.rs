//! What is stored of a stage, once for each track, or channel, that its clusters follow. It admits one revision at a
//! time, and proves it to the next stage.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cluster::ClusterId;
use crate::version::Revision;

/// How many proofs, heads and targets are remembered.
const HISTORY: usize = 50;

/// By track, then by stage.
pub type StageStates = BTreeMap<String, BTreeMap<String, StageState>>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StageState {
    /// What its clusters are brought to.
    pub target: Option<Revision>,
    /// Healthy candidates that gave way since the last one that was finished.
    pub superseded: u32,
    #[serde(rename = "trial")]
    pub verification: Verification,
    /// The revisions that its clusters ran through their soak and gates, oldest first.
    pub proofs: Vec<Revision>,
    /// The revisions that its clusters have had, oldest first. They tell who is furthest behind.
    pub history: Vec<String>,
    /// Its track's recent heads, where the stage before is on another track and may prove their content later.
    pub heads: Vec<Revision>,
    /// The time of the last approval or override that has been carried out.
    pub obeyed: Option<Timestamp>,
    /// What the stage before had when an override went past it. Taking one of these would undo the override.
    pub outrun: Vec<String>,
    /// The last revision whose approval was asked for.
    pub asked: Option<String>,
    /// It has clusters that count, so the next stage takes only what it has proved.
    #[serde(rename = "gates")]
    pub holds_next: bool,
    /// Since when the registry has listed none of its clusters.
    pub vacant_since: Option<Timestamp>,
}

/// How the target is doing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verification {
    /// The clusters whose update to it failed.
    pub failed: BTreeSet<ClusterId>,
    /// The resume that these failures came after.
    pub resumed: Option<Timestamp>,
    pub soak_since: Option<Timestamp>,
    /// Since when its checks have been failing.
    pub ill_since: Option<Timestamp>,
    /// Soaks that had begun, and were lost to a failed check.
    pub setbacks: u32,
    /// The first cluster with the target's registry edit has passed the gates.
    pub has_passed_canary: bool,
    /// Earlier targets that give the stage's clusters just what this one does. They are verified with it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub alike: Vec<Revision>,
}

/// Makes `item` the newest.
pub fn remember<T: PartialEq>(history: &mut Vec<T>, item: T, is_dear: impl Fn(&[T], usize) -> bool) {
    history.retain(|earlier| *earlier != item);
    history.push(item);
    if let Some(oldest) = (0..history.len()).find(|&at| !is_dear(history, at))
        && history.len() > HISTORY
    {
        history.remove(oldest);
    }
}

impl StageState {
    pub fn proven(&self) -> Option<&Revision> {
        self.proofs.last()
    }

    pub fn is_proved(&self) -> bool {
        self.target.is_some() && self.proven() == self.target.as_ref()
    }

    pub fn releases(&self) -> impl Iterator<Item = &Revision> {
        self.target.iter().chain(&self.verification.alike).chain(&self.proofs).chain(&self.heads)
    }

    /// Takes a target that changes nothing for its clusters. What has been verified so far holds for that too.
    pub fn carry_over(&mut self, revision: &Revision) {
        let was_proved = self.is_proved();
        let Some(before) = self.target.replace(revision.clone()).filter(|before| before != revision) else { return };
        if was_proved {
            self.add_proof(revision.clone());
        } else {
            remember(&mut self.verification.alike, before, |_, at| at == 0);
        }
    }

    pub fn aim(&mut self, revision: &Revision) {
        if self.target.as_ref() != Some(revision) {
            self.target = Some(revision.clone());
            self.verification = Verification::default();
        }
    }

    /// The first proof of each milestone is never forgotten, since a cluster that lags must stop there.
    pub fn add_proof(&mut self, revision: Revision) {
        let is_first_of_milestone = |proofs: &[Revision], at: usize| {
            !proofs[at].milestone.is_empty() && (at == 0 || proofs[at - 1].milestone != proofs[at].milestone)
        };
        remember(&mut self.proofs, revision, is_first_of_milestone);
    }
}
