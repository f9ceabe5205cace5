//! The fleet planner: which cluster gets which revision, and when.

mod lane;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use lane::{Lane, Lanes};

use crate::cluster::{Cluster, Lifecycle};
use crate::time::Alarm;
use crate::version::{Revision, Version};
use crate::waiting::{Reason, Wait};

/// A cluster, and what the controller knows of it.
#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    pub cluster: &'a Cluster,
    pub hash: &'a str,
    /// The branch of each config source that it follows. Promotion works within a track.
    pub track: &'a str,
    /// The newest revision of its track, or why the cluster cannot be acted on.
    pub head: Result<&'a Revision, &'a str>,
    /// A reason from outside the planner not to start it.
    pub hold: Option<&'a Wait>,
    pub running: Option<&'a Running>,
    pub failure: Option<&'a Failure>,
}

#[derive(Debug, Clone)]
pub struct Running {
    pub version: Version,
    /// When it last finished a step.
    pub last_step: Timestamp,
}

/// The last attempt failed.
#[derive(Debug, Clone)]
pub struct Failure {
    pub version: Version,
    pub attempts: u32,
    pub retry_at: Timestamp,
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub workers: usize,
    /// After this long without a finished step, a revision is no longer held against a newer one.
    pub stuck_after: Duration,
    /// How long a stage whose clusters have all left the registry still holds the next one back.
    pub vacancy_grace: Duration,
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
    /// Cancel any work in hand, and release its marks.
    Stop(Wait),
    Wait(Wait),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// The member's position in the input.
    pub member: usize,
    pub stage: String,
    /// The version that it goes to next.
    pub desired: Option<Version>,
    pub action: Action,
    pub step: Step,
}

#[derive(Debug)]
pub struct Plan {
    /// To be stored before any decision is acted on.
    pub lanes: Lanes,
    /// In the order in which clusters are served.
    pub decisions: Vec<Decision>,
    pub wake_at: Option<Timestamp>,
}

const STAGES: [&str; 2] = ["test", "production"];

impl Member<'_> {
    fn version(&self, revision: &Revision) -> Version {
        Version { revision: revision.id.clone(), cluster_hash: self.hash.to_owned() }
    }

    fn is_at(&self, revision: &Revision) -> bool {
        // A running update records its success before it ends, and its start a moment after it begins.
        self.head.is_ok() && self.running.is_none() && self.cluster.status.is_at(&self.version(revision))
    }

    fn takes_updates(&self) -> bool {
        let leaving =
            matches!(self.cluster.lifecycle(), Some(Lifecycle::DecommissionRequested | Lifecycle::Decommissioned));
        !self.cluster.is_blocked() && !leaving
    }

    /// Whether it has a say in proving a revision. A record that cannot be read does: it holds promotion back.
    fn counts(&self) -> bool {
        self.takes_updates() && self.cluster.lifecycle() != Some(Lifecycle::Requested)
    }
}

pub fn plan(members: &[Member], stored: &Lanes, limits: &Limits, now: Timestamp) -> Plan {
    let mut alarm = Alarm::at(now);
    let mut tracks: BTreeMap<&str, [Vec<usize>; 2]> =
        stored.keys().map(|track| (track.as_str(), Default::default())).collect();
    for (at, member) in members.iter().enumerate() {
        tracks.entry(member.track).or_default()[usize::from(member.cluster.is_production())].push(at);
    }

    let mut lanes = Lanes::new();
    let mut decisions = Vec::new();
    for (track, stages) in tracks {
        let head = stages.iter().flatten().find_map(|&at| members[at].head.ok());
        let mut upstream: Option<lane::Outcome> = None;
        for (stage, positions) in STAGES.into_iter().zip(stages) {
            let own: Vec<Member> = positions.iter().map(|&at| members[at]).collect();
            let before = stored.get(track).and_then(|stages| stages.get(stage));
            let offered = upstream.as_ref().map_or(head, |upstream| upstream.lane.proven.as_ref());
            let Some(outcome) = lane::advance(before, &own, offered, limits, &mut alarm) else { continue };
            for (&member, own) in positions.iter().zip(&own) {
                let (desired, action, step) = decide(own, &outcome.lane, upstream.as_ref(), &mut alarm);
                decisions.push(Decision { member, stage: stage.to_owned(), desired, action, step });
            }
            lanes.entry(track.to_owned()).or_default().insert(stage.to_owned(), outcome.lane.clone());
            upstream = Some(outcome).filter(|outcome| outcome.lane.gates);
        }
    }

    // An interrupted update goes first, since it holds cordons and spare machines.
    decisions.sort_by_key(|decision| {
        let Member { cluster, failure, .. } = members[decision.member];
        (!cluster.status.is_unfinished() || failure.is_some(), cluster.is_production(), cluster.name(), &cluster.id)
    });
    let free = limits.workers.saturating_sub(members.iter().filter(|member| member.running.is_some()).count());
    for decision in decisions.iter_mut().filter(|decision| decision.step == Step::Start).skip(free) {
        decision.step = Step::Wait(Wait::new(Reason::Worker, format!("all {} workers are busy", limits.workers)));
    }
    Plan { lanes, decisions, wake_at: alarm.next }
}

fn decide(
    member: &Member,
    lane: &Lane,
    upstream: Option<&lane::Outcome>,
    alarm: &mut Alarm,
) -> (Option<Version>, Action, Step) {
    let Member { cluster, running, .. } = *member;
    let action = match cluster.lifecycle() {
        Some(Lifecycle::Decommissioned) => {
            let gone = Wait::new(Reason::Registry, "the cluster is decommissioned");
            return (None, Action::None, running.map_or(Step::Idle, |_| Step::Stop(gone)));
        }
        Some(Lifecycle::DecommissionRequested) => Action::Decommission,
        Some(Lifecycle::Requested) => Action::Create,
        _ => Action::Update,
    };
    let head = member.head.ok();
    // Without a target, a cluster that has the newest revision needs nothing, and any other waits for a proof.
    let target = lane.target.as_ref().or(head.filter(|head| action == Action::Decommission || member.is_at(head)));
    let pending = target.filter(|target| action == Action::Decommission || !member.is_at(target));
    let newer = head.filter(|head| Some(*head) != target);
    let desired = pending.or(newer).or(target).map(|revision| member.version(revision));
    let action = if pending.or(newer).is_some() { action } else { Action::None };

    let step = match (member.head, pending, running) {
        _ if cluster.is_blocked() => {
            Step::Stop(Wait::new(Reason::Blocked, "the config item cluster_update_block is set"))
        }
        (Ok(_), Some(target), Some(running)) if running.version != member.version(target) => Step::Preempt,
        (.., Some(_)) => Step::Continue,
        (Err(fault), ..) => Step::Wait(Wait::new(Reason::Invalid, fault)),
        (_, Some(target), None) => obstacle(member, target, action, upstream, alarm).map_or(Step::Start, Step::Wait),
        _ if newer.is_none() => Step::Idle,
        _ => Step::Wait(match upstream.filter(|upstream| upstream.lane.proven.as_ref() != newer) {
            Some(upstream) => Wait::new(Reason::Stage, upstream.awaited()),
            None => Wait::new(Reason::Candidate, "the revision before is being seen through on other clusters"),
        }),
    };
    (desired, action, step)
}

fn obstacle(
    member: &Member,
    to: &Revision,
    action: Action,
    upstream: Option<&lane::Outcome>,
    alarm: &mut Alarm,
) -> Option<Wait> {
    if let Some(hold) = member.hold {
        return Some(hold.clone());
    }
    // The revision is proved, but a registry edit may have reached both stages. It too goes to test first.
    let editing = upstream.filter(|upstream| upstream.lane.target.as_ref() == Some(to) && !upstream.lagging.is_empty());
    if let Some(upstream) = editing.filter(|_| action != Action::Decommission && !member.cluster.status.is_unfinished())
    {
        return Some(Wait::new(Reason::Stage, upstream.awaited()));
    }
    let failure =
        member.failure.filter(|failure| failure.version == member.version(to) && !alarm.reached(failure.retry_at))?;
    Some(Wait::new(Reason::Backoff, format!("attempt {} failed", failure.attempts)).until(failure.retry_at))
}

/// The pause after `attempts` failures in a row. `jitter` is from 0 to 1, and takes up to half of it away.
pub fn backoff(first: Duration, cap: Duration, attempts: u32, jitter: f64) -> Duration {
    first.saturating_mul(1 << attempts.saturating_sub(1).min(20)).min(cap).mul_f64(1.0 - jitter.clamp(0.0, 1.0) / 2.0)
}
