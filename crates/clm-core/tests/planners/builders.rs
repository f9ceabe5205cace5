//! The clock, nodes, drain reports and wording that the tables share.

use clm_core::Strings;
use clm_core::drain::{Blocker, Cause, DrainReport, DrainStage};
use clm_core::marks::{self, Role};
use clm_core::node::{Node, NodePatch, Readiness};
use clm_core::roll::machines::VERSION_LABEL;
use clm_core::roll::{
    Assessment, ClusterSnapshot, Goal, NodeIndex, Outcome, PoolContext, PoolDecision, PoolMember, PoolPlanner, Proof,
};
use clm_core::settings::{Amount, DrainSettings, RollSettings};
use clm_core::waiting::{Reason, Wait};
use jiff::{SignedDuration, Timestamp};

/// Noon on a Monday.
pub fn now() -> Timestamp {
    "2027-03-01T12:00:00Z".parse().expect("a valid time")
}

pub fn in_minutes(minutes: i64) -> Timestamp {
    now() + SignedDuration::from_mins(minutes)
}

pub fn minutes_ago(minutes: i64) -> Timestamp {
    in_minutes(-minutes)
}

pub fn surge_and_unavailable(surge: u32, unavailable: u32) -> RollSettings {
    RollSettings { max_surge: Amount::Count(surge), max_unavailable: Amount::Count(unavailable), ..Default::default() }
}

/// How far a machine and its node have come.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// The machine runs, and has no node.
    NotJoined,
    NotReady,
    /// Ready, with no marks.
    Ready,
    /// Ready, and marked as waiting for its turn.
    Waiting,
    /// Cordoned, like all that follow, and its pods are leaving.
    Evicting,
    /// A budget holds its last pod, and may allow the eviction later.
    Blocked,
    /// Its last pod has `do-not-disrupt`, so only a person can unblock it.
    Stuck,
    TimedOut,
    Drained,
}

/// The machine of the node `old-1` is `i-old-1`.
pub fn machine_id(name: &str) -> String {
    format!("i-{name}")
}

pub fn ready_node(name: &str) -> Node {
    Node {
        name: name.to_owned(),
        uid: format!("uid-{name}"),
        provider_id: format!("cloud:///zone-a/{}", machine_id(name)),
        readiness: Readiness::Ready,
        ..Default::default()
    }
}

pub fn node(name: &str, state: State) -> Option<Node> {
    let ready = ready_node(name);
    match state {
        State::NotJoined => None,
        State::NotReady => Some(Node { readiness: Readiness::NotReady, ..ready }),
        State::Ready => Some(ready),
        State::Waiting => Some(with_marks(ready, Role::Waiting { repel: false })),
        _ => Some(with_marks(ready, Role::Draining { repel: false })),
    }
}

/// Gives a node that has no labels or annotations yet the marks of a role.
fn with_marks(node: Node, role: Role) -> Node {
    let patch = marks::assign(&node, role, now()).expect("the role has marks");
    let labels: Strings = patch.labels.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    let annotations: Strings = patch.annotations.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    Node {
        labels,
        annotations,
        taints: patch.taints.unwrap_or_default(),
        unschedulable: patch.unschedulable.unwrap_or_default(),
        ..node
    }
}

pub fn drain_report(name: &str, state: State) -> Option<DrainReport> {
    let evicting =
        DrainReport { stage: DrainStage::Evicting, pods_left: 1, ..DrainReport::new(name, now(), in_minutes(72 * 60)) };
    let blocked_by = |cause: Cause| DrainReport {
        blockers: vec![Blocker::new("default/web-1".to_owned(), cause, now())],
        stalled_since: Some(now()),
        ..evicting.clone()
    };
    let budget = Cause::Budget { budget: "default/web".to_owned(), healthy: 2, required: 2, never_allows: false };
    match state {
        State::NotJoined | State::NotReady | State::Ready | State::Waiting => None,
        State::Blocked => Some(blocked_by(budget)),
        State::Stuck => Some(blocked_by(Cause::DoNotDisrupt)),
        State::Evicting => Some(evicting),
        State::TimedOut => Some(DrainReport { stage: DrainStage::TimedOut, ..evicting }),
        State::Drained => Some(DrainReport { stage: DrainStage::Drained, pods_left: 0, ..evicting }),
    }
}

/// What the roll has found out, besides the state of each node. A name is that of a node.
#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    /// The proof has yet to be given, by a pod of this old node.
    Probing(&'static str),
    /// This new node's DaemonSet pods are not Ready.
    Starting(&'static str),
    /// A workload that has left this node has not recovered.
    ShortOfPods(&'static str),
    /// This new node has failed its proof.
    Bad(&'static str),
    /// No machine of the cluster has been seen with a Node.
    NoNodeMatches,
}

impl Finding {
    fn add_to(self, assessment: &mut Assessment) {
        let wait = |reason: Reason| Wait::new(reason, "a pod is not Ready").until(in_minutes(15));
        match self {
            Self::Probing(name) => {
                let pod = "default/web-1".to_owned();
                assessment.proof = Proof::Probing { node: name.to_owned(), pod, wait: Some(wait(Reason::Proof)) };
            }
            Self::Starting(name) => assessment.starting = [(name.to_owned(), wait(Reason::Proof))].into(),
            Self::ShortOfPods(name) => assessment.kept = [(name.to_owned(), wait(Reason::Health))].into(),
            Self::Bad(name) => assessment.bad_nodes = [name.to_owned()].into(),
            Self::NoNodeMatches => {}
        }
    }
}

/// What a pool's planner is told of the cluster.
pub struct Surroundings<'a> {
    pub goal: Goal,
    pub settings: &'a RollSettings,
    pub nodes: &'a [Node],
    pub drains: &'a [DrainReport],
    pub own_node: Option<&'a str>,
    pub others_busy: bool,
    pub allowance: u32,
    pub unhealthy_cluster: bool,
    pub finding: Option<Finding>,
}

impl Surroundings<'_> {
    pub fn plan(&self, planner: &mut dyn PoolPlanner, now: Timestamp) -> PoolDecision {
        let hold = Wait::new(Reason::Health, "the cluster is less healthy than before");
        let cluster = ClusterSnapshot {
            now,
            nodes: &NodeIndex::new(self.nodes),
            nodes_match: self.finding != Some(Finding::NoNodeMatches),
            drains: self.drains,
            own_node: self.own_node,
            hold: self.unhealthy_cluster.then_some(&hold),
        };
        // What the monitor says of a pool with no pods: a new node is proved once it is Ready.
        let is_new_and_ready =
            |member: &PoolMember| !member.is_old && cluster.nodes.of(&member.id).is_some_and(Node::is_ready);
        let members = planner.members(cluster.nodes);
        let mut assessment = Assessment::default();
        if self.goal.replaces() && members.iter().any(|member| member.is_old) && !members.iter().any(is_new_and_ready) {
            assessment.proof = Proof::NoNewNode;
        }
        if let Some(finding) = self.finding {
            finding.add_to(&mut assessment);
        }
        planner.plan(&PoolContext {
            assessment: &assessment,
            spares: planner.spares(self.settings),
            goal: self.goal,
            settings: self.settings,
            drain: &DrainSettings::default(),
            cluster: &cluster,
            others_busy: self.others_busy,
            others_emptying: false,
            allowance: self.allowance,
            contended: false,
        })
    }
}

/// Names a patch by its most important change. One that changes only annotations is left out.
pub fn describe_patch(patch: &NodePatch) -> Option<String> {
    let change = if let Some(cordoned) = patch.unschedulable {
        if cordoned { "cordon" } else { "uncordon" }
    } else if let Some(taints) = &patch.taints {
        if taints.is_empty() { "unmark" } else { "mark" }
    } else if patch.labels.get(VERSION_LABEL) == Some(&None) {
        "remove the version label of"
    } else {
        return None;
    };
    Some(format!("{change} {}", patch.name))
}

pub fn describe_outcome(outcome: &Outcome) -> String {
    match outcome {
        Outcome::Done => "done".to_owned(),
        Outcome::Waiting(wait) => format!("wait: {}", wait.reason),
        Outcome::Failed(why) => format!("failed: {why}"),
    }
}
