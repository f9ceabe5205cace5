//! The fleet planner: which cluster gets which revision, and when.

mod admission;
mod canary;
mod dispatch;
mod fixes;
mod lapse;
mod lineage;
mod milestones;
mod orders;
mod pass;
mod queue;
mod release;
mod report;
mod request;
mod rollback;
mod stage_state;
mod verification;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use lapse::lapsed;
pub use lineage::{Answers, Clearance, Kinship, Lineage, Question};
pub use milestones::Head;
pub use orders::{Order, Orders, Origin, Verb};
pub use release::release;
pub use report::{GateReport, GateState, SoakReport, StageReport};
pub use request::{Command, Request};
pub use stage_state::{StageState, StageStates, Verification};

use pass::StagePass;

use crate::cluster::{Cluster, ClusterId, Lifecycle};
use crate::edits::Hashes;
use crate::health::Stall;
use crate::policy::Policy;
use crate::time::Alarm;
use crate::version::{Revision, Version};
use crate::waiting::Wait;

/// A cluster, and what the controller knows of it.
#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    pub cluster: &'a Cluster,
    pub hashes: &'a Hashes,
    /// The registry edits that its last successful update had.
    pub applied: Option<Timestamp>,
    /// The branch of each config source that it follows. Promotion works within a track, or by content between two.
    pub track: &'a str,
    /// The newest revision of its track, or why the cluster cannot be acted on.
    pub head: Result<&'a Head, &'a str>,
    /// The revisions that its status names, where the channel knows them: the current one, and the next.
    pub current: Option<&'a Revision>,
    pub next: Option<&'a Revision>,
    /// A reason from outside the planner not to start it.
    pub hold: Option<&'a Wait>,
    pub running: Option<&'a Running>,
    pub failure: Option<&'a Failure>,
    pub stall: Option<&'a Stall>,
}

/// A cluster that is another controller's business.
#[derive(Debug, Clone, Copy)]
pub struct PeerCluster<'a> {
    pub cluster: &'a Cluster,
    pub track: &'a str,
    /// That controller's position among the peers, if one is known.
    pub peer: Option<usize>,
}

/// Another controller of the same fleet.
#[derive(Debug, Clone, Copy)]
pub struct Peer<'a> {
    pub stage_states: &'a StageStates,
    /// Where both have clusters in one stage, it picks the candidate. Otherwise they might never prove the same one.
    pub leads: bool,
}

#[derive(Debug, Clone)]
pub struct Running {
    pub version: Version,
    /// When it last finished a step.
    pub last_step: Timestamp,
    /// When it was told to wind down.
    pub wound_down: Option<Timestamp>,
    pub place: Place,
    /// It has begun to change the cluster.
    pub is_halfway: bool,
}

/// Whether an update takes up one of the workers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    #[default]
    Held,
    /// Its cluster does not answer, or something blocks it. It disrupts nothing until it has its place back.
    Left,
    Wanted,
}

/// The last attempt failed.
#[derive(Debug, Clone)]
pub struct Failure {
    pub version: Version,
    pub at: Timestamp,
    pub attempts: u32,
    pub retry_at: Timestamp,
    /// One of the attempts has changed the cluster.
    pub has_changed: bool,
}

/// A stage's checks are due.
#[derive(Debug, Clone, PartialEq)]
pub struct GateRun {
    pub track: String,
    pub stage: String,
    pub revision: Revision,
    pub clusters: Vec<ClusterId>,
    /// The soak is over, so the commands run too.
    pub last: bool,
    /// It is about the first cluster with a registry edit, and has no part in the soak.
    pub is_canary: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct GateResult {
    pub run: GateRun,
    pub started: Timestamp,
    pub finished: Timestamp,
    pub fault: Option<String>,
}

/// Something that people want to hear of.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Notice {
    pub event: &'static str,
    /// The release's id.
    pub revision: String,
    /// The channel's revision in it.
    pub commit: String,
    pub author: String,
    pub subject: String,
    pub stage: Option<String>,
    pub text: String,
}

impl Notice {
    /// Its author and its subject have yet to be looked up.
    pub fn new(event: &'static str, release: &Revision, stage: Option<String>, text: String) -> Self {
        let revision = release.release_id().to_owned();
        let commit = release.id.clone();
        Self { event, revision, commit, stage, text, ..Self::default() }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub workers: usize,
    /// After this long without a finished step, a revision is no longer held against a newer one.
    pub stuck_after: Duration,
    /// How long a stage whose clusters have all left the registry still holds the next one back.
    pub vacancy_grace: Duration,
}

#[derive(Clone, Copy)]
pub struct FleetInput<'a> {
    pub policy: &'a Policy,
    pub members: &'a [Member<'a>],
    pub peer_clusters: &'a [PeerCluster<'a>],
    pub peers: &'a [Peer<'a>],
    pub stage_states: &'a StageStates,
    pub orders: &'a Orders,
    pub lineage: &'a Lineage<'a>,
    /// The last of each stage.
    pub gate_results: &'a [GateResult],
    pub limits: Limits,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    None,
    Create,
    Update,
    Decommission,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Idle,
    Start,
    Continue,
    /// Cancel the work in hand. Its successor starts once it has ended.
    Preempt,
    /// Let the drains in hand finish, and start no more.
    WindDown,
    /// Cancel any work in hand, and release its marks.
    Stop(Wait),
    Wait(Wait),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// The member's position in the input.
    pub member: usize,
    /// Empty if no stage matches.
    pub stage: String,
    /// The version that it goes to next.
    pub desired: Option<Version>,
    pub revision: Option<Revision>,
    pub action: Action,
    pub step: Step,
    /// A worker is free for it: to start, or to go on after it had left its place.
    pub gets_place: bool,
}

#[derive(Debug, Default)]
pub struct FleetDecision {
    /// This and `orders` are to be stored before anything else is acted on.
    pub stage_states: StageStates,
    pub orders: Vec<Order>,
    /// In the order in which clusters are served.
    pub decisions: Vec<Decision>,
    pub gate_runs: Vec<GateRun>,
    pub notices: Vec<Notice>,
    pub reports: Vec<StageReport>,
    pub wake_at: Option<Timestamp>,
}

impl Member<'_> {
    fn version(&self, revision: &Revision) -> Version {
        Version { revision: revision.id.clone(), cluster_hash: self.hashes.at(revision.edited).to_owned() }
    }

    /// Whether an update to this version is one to that release.
    fn is_of(&self, version: &Version, revision: &Revision) -> bool {
        version.revision == revision.id
            && (self.hashes.is_constant() || version.cluster_hash == self.hashes.at(revision.edited))
    }

    fn is_at(&self, revision: &Revision) -> bool {
        let hash = self.hashes.at(revision.edited);
        // A running update records its success before it ends, and its start a moment after it begins.
        self.head.is_ok() && self.running.is_none() && self.cluster.status.is_at_parts(&revision.id, hash)
    }

    /// Its last successful update was to the release.
    fn has_got(&self, revision: &Revision) -> bool {
        let current = &self.cluster.status.current_version;
        let hash = self.hashes.at(revision.edited);
        Version::revision_of(current) == revision.id
            && (self.hashes.at(self.applied) == hash || current.ends_with(hash))
    }

    /// It runs the release, although an edit that goes at once may be on its way.
    fn has(&self, revision: &Revision) -> bool {
        let status = &self.cluster.status;
        self.has_got(revision)
            && (!status.is_unfinished() || self.is_of(&Version::parse(&status.next_version), revision))
            && self.running.is_none_or(|it| self.is_of(&it.version, revision))
    }

    fn takes_updates(&self) -> bool {
        takes_updates(self.cluster)
    }

    fn counts(&self) -> bool {
        counts(self.cluster)
    }
}

fn takes_updates(cluster: &Cluster) -> bool {
    !cluster.is_blocked()
        && !matches!(cluster.lifecycle(), Some(Lifecycle::DecommissionRequested | Lifecycle::Decommissioned))
}

/// Whether it has a say in proving a revision. A record that cannot be read does: it holds promotion back.
fn counts(cluster: &Cluster) -> bool {
    takes_updates(cluster) && cluster.lifecycle() != Some(Lifecycle::Requested)
}

/// The clusters of one stage and track.
#[derive(Default)]
struct Occupants {
    /// Our members, by their position in the input.
    positions: Vec<usize>,
    /// The controllers of the others.
    owners: BTreeSet<Option<usize>>,
}

pub fn plan(input: &FleetInput, now: Timestamp) -> FleetDecision {
    let mut plan = FleetDecision::default();
    let mut alarm = Alarm::at(now);
    let stages = &input.policy.stages;
    let mut places: BTreeMap<(usize, &str), Occupants> = BTreeMap::new();
    for (track, name) in
        input.stage_states.iter().flat_map(|(track, stage_states)| stage_states.keys().map(move |name| (track, name)))
    {
        places.extend(
            stages.iter().position(|stage| stage.name == *name).map(|at| ((at, track.as_str()), Default::default())),
        );
    }
    let mut dispatcher = dispatch::Dispatcher::new(input);
    for (at, member) in input.members.iter().enumerate() {
        match input.policy.stage_of(member.cluster) {
            Some(stage) => places.entry((stage, member.track)).or_default().positions.push(at),
            None => dispatcher.add_stray(at),
        }
    }
    for PeerCluster { cluster, track, peer } in
        input.peer_clusters.iter().filter(|peer_cluster| counts(peer_cluster.cluster))
    {
        input.policy.stage_of(cluster).map(|stage| places.entry((stage, track)).or_default().owners.insert(*peer));
    }

    // A registry that is cut off for a moment must not make their clusters cease to count.
    for (at, peer) in input.peers.iter().enumerate() {
        for (track, name) in peer.stage_states.iter().flat_map(|(track, stage_states)| {
            stage_states.iter().filter(|(_, stage_state)| stage_state.holds_next).map(move |(name, _)| (track, name))
        }) {
            stages
                .iter()
                .position(|stage| stage.name == *name)
                .map(|stage| places.entry((stage, track)).or_default().owners.insert(Some(at)));
        }
    }

    let mut upstream: Vec<StagePass> = Vec::new();
    for (at, stage) in stages.iter().enumerate() {
        let mut passes = Vec::new();
        for ((_, track), Occupants { positions, owners }) in places.extract_if(.., |(stage, _), _| *stage == at) {
            let mut pass = StagePass::new(input, stage, track, positions, &owners);
            if !pass.advance(&upstream, &mut plan, &mut alarm) {
                continue;
            }
            dispatcher.add_stage(&pass, at, &upstream, &mut alarm);
            plan.stage_states.entry(track.to_owned()).or_default().insert(stage.name.clone(), pass.state.clone());
            plan.reports.push(pass.report());
            passes.push(pass);
        }
        if passes.is_empty() && !input.policy.implicit {
            plan.reports.push(StageReport::vacant(stage));
        }
        upstream = passes;
    }
    if plan.orders.is_empty() {
        plan.orders.extend(fixes::found(input, now));
    }
    FleetDecision { decisions: dispatcher.queue.finish(input), wake_at: alarm.next, ..plan }
}

/// The pause after `attempts` failures in a row. `jitter` is from 0 to 1, and takes up to half of it away.
pub fn backoff(first: Duration, cap: Duration, attempts: u32, jitter: f64) -> Duration {
    first.saturating_mul(1 << attempts.saturating_sub(1).min(20)).min(cap).mul_f64(1.0 - jitter.clamp(0.0, 1.0) / 2.0)
}
