//! Plans pools that roll side by side, and concludes what the roll as a whole does next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::{Assessment, Counts, Goal, HeldBack, NodeIndex, Outcome, PoolContext, PoolDecision, PoolPlanner};
use crate::drain::DrainReport;
use crate::marks;
use crate::settings::{DrainSettings, PoolSettings, RollSettings};
use crate::waiting::{Reason, Wait};

/// How long the drain of a bad node may take. The update has failed by then, and should say so.
const REVERT_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// How long a drain stalls before its roll is blocked: on what only a person can change, and on anything else.
const STUCK_PATIENCE: Duration = Duration::from_secs(5);
const STALL_PATIENCE: Duration = Duration::from_secs(60);

/// A blocked roll that has got its place back keeps it this long, so that the evictor can use it.
const SHORTEST_TURN: Duration = Duration::from_secs(3);

/// What is the same for every pool in one pass.
#[derive(Clone, Copy)]
pub struct ClusterSnapshot<'a> {
    pub now: Timestamp,
    pub nodes: &'a NodeIndex<'a>,
    /// Some machine of the cluster has been found among the Nodes, so they are this cluster's.
    pub nodes_match: bool,
    pub drains: &'a [DrainReport],
    /// The node that this process runs on.
    pub own_node: Option<&'a str>,
    /// Why no drain and no surge may begin.
    pub hold: Option<&'a Wait>,
}

/// One pool's part in a roll.
#[derive(Debug)]
pub struct PoolRoll {
    pub name: String,
    pub goal: Goal,
    pub settings: RollSettings,
    pub drain: DrainSettings,
    pub assessment: Assessment,
    /// It has machines left to replace, besides this process's own.
    busy: bool,
    wants_allowance: bool,
    is_emptying: bool,
}

impl PoolRoll {
    pub fn new(name: &str, goal: Goal, settings: PoolSettings) -> Self {
        Self {
            name: name.to_owned(),
            goal,
            settings: settings.roll,
            drain: settings.drain,
            assessment: Assessment::default(),
            busy: true,
            wants_allowance: false,
            is_emptying: false,
        }
    }

    /// Its old nodes return to service.
    pub(super) fn turn_back(&mut self, goal: Goal, bad_nodes: BTreeSet<String>) {
        self.goal = goal;
        self.is_emptying = !bad_nodes.is_empty();
        self.assessment = Assessment::default();
        self.assessment.bad_nodes = bad_nodes;
        self.drain.timeout = self.drain.timeout.min(REVERT_TIMEOUT);
    }
}

/// Gives a decision for each pool, in order. The pools share one allowance of drains, and those that had to go
/// without come first.
pub fn plan_pools(
    pools: &mut [PoolRoll],
    planners: &mut [&mut dyn PoolPlanner],
    cluster: &ClusterSnapshot,
) -> Vec<PoolDecision> {
    let members = planners.iter().flat_map(|planner| planner.members(cluster.nodes));
    let mut in_use =
        members.filter(|member| cluster.nodes.of(&member.id).is_some_and(marks::is_draining)).count() as u32;
    let mut order: Vec<usize> = (0..pools.len()).collect();
    order.sort_by_key(|&at| !pools[at].wants_allowance);
    let mut decisions = BTreeMap::new();
    for at in order {
        let others = || pools.iter().enumerate().filter(|(other, _)| *other != at).map(|(_, pool)| pool);
        let PoolRoll { goal, settings, drain, assessment, .. } = &pools[at];
        let context = PoolContext {
            goal: *goal,
            settings,
            drain,
            cluster,
            assessment,
            spares: planners[at].spares(settings),
            others_busy: others().any(|pool| pool.busy),
            others_emptying: others().any(|pool| pool.is_emptying),
            allowance: settings.max_parallel_drains.saturating_sub(in_use),
            contended: others().any(|pool| pool.wants_allowance),
        };
        let decision = planners[at].plan(&context);
        in_use += decision.begun;
        let has_work = decision.to_remove.iter().any(|id| !context.is_own(context.node(id)));
        pools[at].busy = has_work && !matches!(decision.outcome, Outcome::Failed(_));
        pools[at].wants_allowance = decision.wants_allowance;
        pools[at].is_emptying = decision.is_emptying;
        decisions.insert(at, decision);
    }
    decisions.into_values().collect()
}

/// What keeps everything from beginning, until the cluster has been checked.
pub fn provisional_hold(is_winding_down: bool) -> Wait {
    if is_winding_down {
        Wait::new(Reason::Window, "the window has closed, and drains are finishing")
    } else {
        Wait::new(Reason::Health, "the cluster is being checked")
    }
}

/// What does so after the check. A stalled workload holds only drains, since a new machine may be what it needs.
pub fn final_hold(decisions: &[PoolDecision], stalled_workload: Option<Wait>, illness: Option<Wait>) -> Option<Wait> {
    if decisions.iter().any(|decision| decision.held_back == HeldBack::Drain) {
        return stalled_workload.or(illness);
    }
    illness
}

#[derive(Debug, Clone, PartialEq)]
pub enum Next {
    /// Make the changes and the patches.
    Act,
    Wait(Wait),
    /// The window has closed, and no node is cordoned any more.
    Pause,
    Done,
    Fail(String),
}

/// `unfinished` is what the monitor still waits for.
pub fn next_step(
    pools: &[PoolRoll],
    decisions: &[PoolDecision],
    unfinished: Option<Wait>,
    is_winding_down: bool,
) -> Next {
    if decisions.iter().any(|decision| decision.has_changes || !decision.patches.is_empty()) {
        return Next::Act;
    }
    let mut failures = Vec::new();
    let mut waits = Vec::new();
    let mut fails_to_boot = false;
    for (pool, decision) in pools.iter().zip(decisions) {
        match &decision.outcome {
            Outcome::Done => {}
            Outcome::Waiting(wait) => {
                waits.push(Wait { detail: format!("node pool {}: {}", pool.name, wait.detail), ..wait.clone() });
            }
            Outcome::Failed(why) => {
                failures.push(format!("node pool {}: {why}", pool.name));
                fails_to_boot |= Counts::of(&decision.nodes).new == 0;
            }
        }
    }
    // A blocked pool lets the others finish. A configuration that does not boot stops them all.
    if fails_to_boot || !failures.is_empty() && waits.is_empty() {
        return Next::Fail(failures.join("; "));
    }
    let may_pause = is_winding_down && unfinished.is_none() && decisions.iter().all(|decision| decision.cordoned == 0);
    match Wait::most_telling(waits).or(unfinished) {
        None => Next::Done,
        Some(_) if may_pause => Next::Pause,
        Some(wait) => Next::Wait(wait),
    }
}

/// When the roll counts as blocked, if nothing moves until then: all that is left are drains that someone else holds up,
/// and whatever it has moved runs again.
pub fn blocked_at(decisions: &[PoolDecision], drains: &[DrainReport], unfinished: Option<&Wait>) -> Option<Timestamp> {
    let waits_for_more = |decision: &PoolDecision| {
        matches!(&decision.outcome, Outcome::Waiting(wait) if wait.reason != Reason::Drain)
            || Counts::of(&decision.nodes).booting > 0
    };
    if unfinished.is_some() || decisions.iter().any(waits_for_more) {
        return None;
    }
    let blocked_at = |drain: &DrainReport| {
        Some(crate::time::after(drain.stalled_since?, if drain.is_stuck() { STUCK_PATIENCE } else { STALL_PATIENCE }))
    };
    drains.iter().map(blocked_at).collect::<Option<Vec<_>>>()?.into_iter().max()
}

/// When a roll that is blocked from `blocked_at` on lets others go ahead. One that was blocked before gets no new patience.
pub fn gives_way_at(blocked_at: Timestamp, was_blocked: bool, place_since: Timestamp, now: Timestamp) -> Timestamp {
    crate::time::after(place_since, SHORTEST_TURN).max(if was_blocked { now } else { blocked_at })
}
