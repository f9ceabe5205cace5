//! What a pod's workload allows, over all the nodes of a drain.
//!
//! A workload with no budget loses no more Ready pods than its update strategy allows. With surge, a Deployment loses
//! none: its pod is detached from the ReplicaSet, which starts another, and is evicted once that one is Ready.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::{Answer, Cause, DrainAction, DrainInput, DrainOrder, DrainPass};
use crate::node::Readiness;
use crate::time::{self, Alarm};
use crate::workload::{Budget, HASH_LABEL, Pod, Workload, WorkloadName};

/// An autoscaler may change the replicas during a drain.
const SPEC_POLL: Duration = Duration::from_secs(10);
const REATTACH_PAUSE: Duration = Duration::from_secs(5);
/// How long an obstacle to surge is remembered from one node's drain to the next.
const OBSTACLE_MEMORY: Duration = Duration::from_secs(60 * 60);

pub enum Permission {
    /// As far as its workload goes, the pod may be evicted.
    Granted,
    /// Something has to be read or changed first.
    Pending,
    Blocked {
        cause: Cause,
        until: Timestamp,
    },
}

#[derive(Debug, Default)]
enum Spec {
    #[default]
    Unread,
    Known(Workload),
    Gone,
    /// With the reason.
    Unreadable(String),
}

#[derive(Debug, Default)]
enum Surge {
    #[default]
    Unchecked,
    Possible,
    Impossible {
        why: String,
        since: Timestamp,
    },
}

#[derive(Debug, Default)]
struct State {
    spec: Spec,
    read_at: Option<Timestamp>,
    surge: Surge,
    /// A read or a check of it is under way.
    is_asking: bool,
    /// The most pods that it was seen to have. It stands in for a spec that cannot be read.
    size: u32,
    /// The pods whose eviction was sent, and those that were asked to be detached. The watch may not show either yet.
    taken: BTreeSet<String>,
    detaching: BTreeSet<String>,
    seen_ready: BTreeSet<String>,
    /// Since when a pod has been waiting for it, with none of its others turning Ready.
    waiting_since: Option<Timestamp>,
    /// An eviction was accepted since one last did.
    has_lost_pod: bool,
    /// How many pods it lacked for good before the drain took any.
    lacked: u32,
    /// Its replacements have stalled, and it is no longer waited for.
    is_passed_by: bool,
}

#[derive(Debug, Default)]
pub struct Workloads {
    states: BTreeMap<String, State>,
    /// The pods that may be detached, by UID.
    detached: BTreeMap<String, DetachedPod>,
}

#[derive(Debug)]
struct DetachedPod {
    pod: Pod,
    /// The last failure to give it back.
    failed_at: Option<Timestamp>,
}

impl DetachedPod {
    fn new(pod: &Pod) -> Self {
        Self { pod: pod.clone(), failed_at: None }
    }
}

/// The workloads during one run of the planner.
pub struct WorkloadPass<'a> {
    memory: &'a mut Workloads,
    pods: BTreeMap<WorkloadName<'a>, Vec<&'a Pod>>,
}

impl Workloads {
    pub fn forget(&mut self, now: Timestamp) {
        self.states.retain(|_, state| {
            *state = State { surge: std::mem::take(&mut state.surge), ..State::default() };
            matches!(state.surge, Surge::Impossible { since, .. } if time::between(since, now) < OBSTACLE_MEMORY)
        });
    }

    pub fn observe<'a>(&'a mut self, input: &DrainInput<'a>) -> WorkloadPass<'a> {
        for pod in input.pods.values().copied().flatten().filter(|pod| pod.detached_from.is_some()) {
            if pod.is_alive() {
                self.detached.entry(pod.uid.clone()).or_insert_with(|| DetachedPod::new(pod));
            } else {
                self.detached.remove(&pod.uid);
            }
        }
        let mut pods: BTreeMap<WorkloadName, Vec<&Pod>> = BTreeMap::new();
        for pod in input.namespaces.values().copied().flatten() {
            if let Some(name) = pod.workload() {
                pods.entry(name).or_default().push(pod);
            }
        }
        WorkloadPass { memory: self, pods }
    }

    /// The detached pods whose nodes are no longer being drained, and that are due to be given back.
    pub fn left_behind(&self, orders: &[DrainOrder], alarm: &mut Alarm) -> Vec<Pod> {
        let abandoned = self.detached.values().filter(|it| orders.iter().all(|order| order.node.name != it.pod.node));
        let due = abandoned.filter(|it| it.failed_at.is_none_or(|at| alarm.elapsed(at, REATTACH_PAUSE)));
        due.map(|it| it.pod.clone()).collect()
    }

    pub fn record(&mut self, action: &DrainAction, pod: &Pod, answer: &Answer, now: Timestamp) {
        let is_done = matches!(answer, Answer::Accepted | Answer::Gone);
        match action {
            DrainAction::Evict(_) | DrainAction::Force { .. } | DrainAction::Reattach(_) if is_done => {
                drop(self.detached.remove(&pod.uid))
            }
            DrainAction::Reattach(_) => {
                self.detached.entry(pod.uid.clone()).or_insert_with(|| DetachedPod::new(pod)).failed_at = Some(now)
            }
            DrainAction::Detach(_) if matches!(answer, Answer::Accepted | Answer::Failed(_)) => {
                self.detached.insert(pod.uid.clone(), DetachedPod::new(pod));
            }
            _ => {}
        }
        let Some(state) = pod.workload().and_then(|name| self.states.get_mut(&name.to_string())) else { return };
        if matches!(action, DrainAction::ReadWorkload(_) | DrainAction::CheckSurge(_)) {
            state.is_asking = false;
        }
        match (action, answer) {
            (DrainAction::ReadWorkload(_), Answer::Workload(spec)) => state.spec = Spec::Known(spec.clone()),
            (DrainAction::ReadWorkload(_), Answer::Gone) => state.spec = Spec::Gone,
            (DrainAction::ReadWorkload(_), Answer::Forbidden(why) | Answer::Impossible(why)) => {
                state.spec = Spec::Unreadable(why.clone())
            }
            (DrainAction::CheckSurge(_), Answer::Accepted) => state.surge = Surge::Possible,
            (DrainAction::CheckSurge(_) | DrainAction::Detach(_), Answer::Forbidden(why) | Answer::Impossible(why)) => {
                state.surge = Surge::Impossible { why: why.clone(), since: now };
            }
            (DrainAction::Evict(_), Answer::Accepted) => {
                state.has_lost_pod |= pod.ready && pod.detached_from.is_none();
                state.waiting_since = None;
            }
            (DrainAction::Evict(_), Answer::Refused { .. } | Answer::Forbidden(_) | Answer::Impossible(_)) => {
                state.taken.remove(&pod.uid);
            }
            _ => {}
        }
        if matches!(action, DrainAction::Reattach(_))
            || matches!(action, DrainAction::Detach(_)) && *answer != Answer::Accepted
        {
            state.detaching.remove(&pod.uid);
        }
    }
}

/// One pod's question to its workload.
struct Question<'a, 'p> {
    pod: &'a Pod,
    name: WorkloadName<'a>,
    /// All the workload's pods.
    pods: &'a [&'a Pod],
    state: &'a mut State,
    may_ask: bool,
    drain_started: Timestamp,
    pass: &'a mut DrainPass<'p>,
}

impl WorkloadPass<'_> {
    pub fn note_eviction(&mut self, pod: &Pod) {
        if let Some(state) = pod.workload().and_then(|name| self.memory.states.get_mut(&name.to_string())) {
            state.taken.insert(pod.uid.clone());
        }
    }

    pub fn admit(
        &mut self,
        pod: &Pod,
        budget: Option<&Budget>,
        may_ask: bool,
        drain_started: Timestamp,
        pass: &mut DrainPass,
    ) -> Permission {
        let order = pass.order;
        let is_hurried = order.hurry_at.is_some_and(|moment| pass.alarm.reached(moment));
        let is_lost_anyway = !pod.ready || order.node.readiness == Readiness::Unreachable || is_hurried;
        if is_lost_anyway {
            return Permission::Granted;
        }
        let Some(name) = pod.workload() else { return Permission::Granted };
        let is_detached = pod.detached_from.is_some();
        let wants_surge = order.settings.surge || pod.wants_surge || is_detached;
        let is_deployment = name.kind == "Deployment";
        if wants_surge && !is_deployment {
            warn_of_obstacle(name, "only a Deployment starts a second copy of a pod", pass);
        }
        let may_surge = is_deployment && (wants_surge || order.settings.surge_single_replicas);
        if !name.has_replicas() || budget.is_some() && !may_surge {
            return Permission::Granted;
        }

        let state = self.memory.states.entry(name.to_string()).or_default();
        let is_due = state.read_at.is_none_or(|at| time::between(at, pass.alarm.now) >= SPEC_POLL);
        let is_unread = matches!(state.spec, Spec::Unread);
        if may_ask && !state.is_asking && (is_due || is_unread) && pass.ask(pod, DrainAction::ReadWorkload) {
            state.is_asking = true;
            state.read_at = Some(pass.alarm.now);
            return Permission::Pending;
        }
        let spec = match &state.spec {
            Spec::Unread => return Permission::Pending,
            Spec::Gone => return Permission::Granted,
            Spec::Known(spec) => Some(spec.clone()),
            Spec::Unreadable(why) => {
                let message = || format!("{name} loses one pod at a time, since it cannot be read: {why}");
                pass.warn(&format!("{name} is unreadable"), message);
                None
            }
        };
        let surges = may_surge && (wants_surge || spec.as_ref().is_some_and(|spec| spec.replicas == 1));
        let is_free =
            budget.is_some() || spec.as_ref().is_some_and(|spec| spec.max_unavailable.max(1) >= spec.replicas);
        if is_free && !surges {
            return Permission::Granted;
        }
        pass.decision.namespaces.insert(pod.namespace.clone());
        // A watch that does not have the pod itself is behind.
        let Some(pods) = self.pods.get(&name).filter(|pods| pods.iter().any(|other| other.uid == pod.uid)) else {
            return Permission::Pending;
        };
        let mut question = Question { pod, name, pods, state, may_ask, drain_started, pass };
        question.note_progress();
        if surges && let Some(admission) = question.surge(spec.as_ref(), budget) {
            return admission;
        }
        if is_free { Permission::Granted } else { question.pace(spec.as_ref()) }
    }
}

fn warn_of_obstacle(name: WorkloadName, why: &str, pass: &mut DrainPass) {
    pass.warn(&format!("{name} cannot surge"), || {
        format!("the pods of {name} are evicted with no replacement first: {why}")
    });
}

impl Question<'_, '_> {
    fn note_progress(&mut self) {
        let state = &mut *self.state;
        for pod in self.pods.iter().filter(|pod| pod.is_serving()) {
            if !state.seen_ready.contains(&pod.uid) {
                state.seen_ready.insert(pod.uid.clone());
                state.waiting_since = None;
                state.has_lost_pod = false;
                state.is_passed_by = false;
            }
        }
        // A StatefulSet makes a pod anew only once the old one is gone.
        let counts = |pod: &&&Pod| pod.detached_from.is_none() && (pod.is_alive() || self.name.kind == "StatefulSet");
        state.size = state.size.max(self.pods.iter().filter(counts).count() as u32);
    }

    fn remaining(&self) -> impl Iterator<Item = &Pod> {
        let is_taken = |pod: &Pod| pod.uid != self.pod.uid && self.state.taken.contains(&pod.uid);
        self.pods.iter().copied().filter(move |pod| pod.is_alive() && !is_taken(pod))
    }

    fn ready(&self) -> u32 {
        self.remaining().filter(|pod| pod.ready).count() as u32
    }

    /// The Ready pods that it would have with no drain. One that was unready long before does not count.
    fn expected(&self, spec: Option<&Workload>) -> u32 {
        let limit = self.pass.order.settings.ready_timeout;
        let is_broken = |pod: &&Pod| !pod.ready && time::after(pod.ready_changed, limit) <= self.drain_started;
        let broken = self.remaining().filter(is_broken).count() as u32;
        spec.map_or(self.state.size, |spec| spec.replicas).saturating_sub(broken.max(self.state.lacked))
    }

    /// When the wait has gone on for too long.
    fn deadline(&mut self) -> Timestamp {
        let mut since = *self.state.waiting_since.get_or_insert(self.pass.alarm.now);
        if self.name.kind == "StatefulSet" {
            let ending = self.pods.iter().filter(|pod| self.state.taken.contains(&pod.uid));
            since = ending.filter_map(|pod| pod.deadline).fold(since, Timestamp::max);
        }
        // The spec is read again meanwhile.
        self.pass.alarm.elapsed(self.state.read_at.unwrap_or(since), SPEC_POLL);
        time::after(since, self.pass.order.settings.ready_timeout)
    }

    fn pace(&mut self, spec: Option<&Workload>) -> Permission {
        let ready = self.ready();
        // What it has made up since is spared again.
        let size = spec.map_or(self.state.size, |spec| spec.replicas);
        self.state.lacked = self.state.lacked.min(size.saturating_sub(ready));
        let required = self.expected(spec).saturating_sub(spec.map_or(1, |spec| spec.max_unavailable.max(1)));
        if ready > required || self.state.is_passed_by {
            return Permission::Granted;
        }
        let until = self.deadline();
        if !self.pass.alarm.reached(until) || self.pass.order.awaits_workloads {
            return Permission::Blocked {
                cause: Cause::Workload { workload: self.name.to_string(), ready, required },
                until,
            };
        }
        // If the drain has taken none of its pods, it was short before. What it has is then spared as the whole was.
        self.state.is_passed_by = self.state.has_lost_pod;
        self.state.lacked = size.saturating_sub(ready);
        // The next of its pods may ask before this eviction is answered.
        self.state.waiting_since = None;
        let name = self.name;
        let waited = time::show(self.pass.order.settings.ready_timeout);
        let message = || format!("{name} has had no new Ready pod for {waited}, and the drain goes on without waiting");
        self.pass.warn(&format!("{name} has stalled"), message);
        Permission::Granted
    }

    fn obstacle(&self, spec: Option<&Workload>, budget: Option<&Budget>) -> Option<String> {
        let hashes: BTreeSet<&String> = self.remaining().filter_map(|pod| pod.labels.get(HASH_LABEL)).collect();
        let names_hash = |budget: &&Budget| budget.selector.as_ref().is_some_and(|selector| selector.names(HASH_LABEL));
        let why = match (spec, &self.state.surge) {
            (_, Surge::Impossible { why, .. }) => why,
            (None, _) => "it cannot be read",
            (Some(spec), _) if spec.recreates => "its strategy is Recreate",
            (Some(spec), _) if spec.max_surge == 0 => "its maxSurge is 0",
            (Some(spec), _) if spec.paused => "it is paused",
            _ if hashes.len() > 1 => "it is being rolled out",
            _ => {
                return budget
                    .filter(names_hash)
                    .map(|it| format!("budget {} selects them by {HASH_LABEL}", it.path()));
            }
        };
        Some(why.to_owned())
    }

    /// `None` if the pod has to go with no replacement first.
    fn surge(&mut self, spec: Option<&Workload>, budget: Option<&Budget>) -> Option<Permission> {
        let is_detached = self.pod.detached_from.is_some();
        if is_detached && self.ready() > self.expected(spec) {
            return Some(Permission::Granted);
        }
        let is_detaching = |pod: &Pod| pod.detached_from.is_some() || self.state.detaching.contains(&pod.uid);
        let detached = self.remaining().filter(|pod| is_detaching(pod)).count() as u32;
        let has_asked = is_detaching(self.pod);
        if let Some(why) = self.obstacle(spec, budget) {
            warn_of_obstacle(self.name, &why, self.pass);
            if is_detached && self.may_ask {
                self.pass.ask(self.pod, DrainAction::Reattach);
            }
            return has_asked.then_some(Permission::Pending);
        }
        if !has_asked && matches!(self.state.surge, Surge::Unchecked) {
            self.state.is_asking =
                self.state.is_asking || self.may_ask && self.pass.ask(self.pod, DrainAction::CheckSurge);
            return Some(Permission::Pending);
        }
        let has_room = detached < spec.map_or(0, |spec| spec.max_surge);
        if !has_asked && has_room && self.may_ask && self.pass.ask(self.pod, DrainAction::Detach) {
            self.state.detaching.insert(self.pod.uid.clone());
        }
        let until = self.deadline();
        // A replacement that is starting may be on a bad node, which is for a roll's health check to say. One that has
        // no node, or does not exist, may need the very room that the old pod takes up.
        let is_starting = self.remaining().any(|pod| !pod.ready && !pod.node.is_empty());
        if self.pass.alarm.reached(until) && !(is_starting && self.pass.order.awaits_workloads) {
            let why = format!("none became Ready in {}", time::show(self.pass.order.settings.ready_timeout));
            self.state.surge = Surge::Impossible { why, since: self.pass.alarm.now };
            self.state.waiting_since = None;
            return self.surge(spec, budget);
        }
        Some(Permission::Blocked { cause: Cause::Replacement, until })
    }
}
