//! One node's drain.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::force::{Forcing, Siblings};
use super::verdict::{Verdict, judge, losses, must_leave};
use super::workloads::{Permission, WorkloadPass};
use super::{Answer, Blocker, Cause, DrainAction, DrainOrder, DrainPass, DrainReport, DrainScope, DrainStage};
use crate::node::{Node, Readiness};
use crate::time;
use crate::workload::{Budget, Pod};
use crate::{list_briefly, marks};

/// How long to wait for a namespace's budgets. After that the Eviction API's answers have to do.
const BUDGET_PATIENCE: Duration = Duration::from_secs(5);
/// How long a pod may outlast its grace period, held by a finalizer or a slow kubelet.
const OVERRUN: Duration = Duration::from_secs(120);
/// No kubelet will confirm the end of a pod on an unreachable node.
const UNREACHABLE_PATIENCE: Duration = Duration::from_secs(60);
const LISTING_PATIENCE: Duration = Duration::from_secs(5);
const VOLUME_POLL: Duration = Duration::from_secs(1);
/// The pods that were there at first, and then the ones that slipped in meanwhile.
const ROUNDS: u32 = 2;

#[derive(Debug, Default)]
pub struct Drain {
    pub uid: String,
    started: Timestamp,
    progressed: Timestamp,
    forcing: Forcing,
    rounds: u32,
    /// By UID, since a name comes back with a StatefulSet.
    pods: BTreeMap<String, Tracked>,
    gone: usize,
    /// A pod whose eviction was forbidden, and the API server's words.
    denial: Option<(String, String)>,
    volumes: Volumes,
}

#[derive(Debug, Default)]
struct Tracked {
    since: Timestamp,
    /// It came after the last round, and holds the drain only while its budget could not do without it.
    late: bool,
    /// Its eviction has been sent at least once.
    was_tried: bool,
    leaving_since: Option<Timestamp>,
    failures: u32,
    refusal: Option<(String, Timestamp)>,
    /// `None` until they are known.
    local_volumes: Option<Vec<String>>,
    siblings: Siblings,
}

#[derive(Debug, Default)]
struct Volumes {
    expected: bool,
    since: Option<Timestamp>,
    asking: bool,
    listed: Option<Timestamp>,
    left: Option<Vec<String>>,
}

impl Drain {
    pub fn new(node: &Node, now: Timestamp) -> Self {
        let started = marks::time(node, marks::DRAIN_START).unwrap_or(now);
        let forcing = Forcing { started, last_forced: marks::time(node, marks::LAST_FORCED) };
        Self { uid: node.uid.clone(), started, progressed: now, forcing, ..Self::default() }
    }

    pub fn advance(&mut self, pass: &mut DrainPass, workloads: &mut WorkloadPass) -> DrainReport {
        let DrainOrder { node, settings, scope, .. } = pass.order;
        let deadline = time::after(self.started, settings.timeout);
        let mut report = DrainReport::new(&node.name, self.started, deadline);
        let denial = self.denial.clone().or(pass.input.denial.map(|words| ("any pod".to_owned(), words.to_owned())));
        if let Some((pod, message)) = denial {
            let blockers = vec![Blocker::new(pod, Cause::Refused { message }, self.started)];
            return DrainReport {
                stage: DrainStage::Forbidden,
                pods_left: self.pods.len(),
                pods_gone: self.gone,
                blockers,
                ..report
            };
        }
        let overdue = pass.alarm.reached(deadline);
        let all = pass.input.pods.get(node.name.as_str()).copied();
        if pass.order.protections.annotated_nodes && marks::is_protected(node) {
            let left: Vec<String> = all.into_iter().flatten().filter(|pod| must_leave(pod)).map(Pod::path).collect();
            let named = if left.is_empty() { vec!["any pod".to_owned()] } else { left.clone() };
            return DrainReport {
                stage: if overdue { DrainStage::TimedOut } else { DrainStage::Evicting },
                blockers: named.into_iter().map(|pod| Blocker::new(pod, Cause::DoNotDisrupt, self.started)).collect(),
                stalled_since: Some(self.started),
                pods_left: left.len(),
                pods_gone: self.gone,
                ..report
            };
        }
        let left = all.map(|all| self.holding(all, pass)).unwrap_or_default();

        let ordinary_left = left.iter().any(|pod| !pod.critical);
        let is_due = |pod: &&Pod| match scope {
            DrainScope::All => !(pod.critical && ordinary_left),
            DrainScope::OnePod(uid) => pod.uid == *uid,
            DrainScope::Nothing => false,
        };
        let due: Vec<&Pod> = left.iter().copied().filter(is_due).collect();
        report.blockers = due.iter().filter_map(|pod| self.serve(pod, overdue, pass, workloads)).collect();
        report.stage = match all {
            Some(all) if left.is_empty() => self.await_volumes(all, pass),
            // A drain that is taken up again after its deadline may have nothing left to do.
            None if overdue && !pass.alarm.elapsed(self.progressed, LISTING_PATIENCE) => DrainStage::Starting,
            _ if overdue => DrainStage::TimedOut,
            Some(_) => DrainStage::Evicting,
            None => DrainStage::Starting,
        };
        let budgets_moved =
            report.blockers.iter().filter_map(|blocker| pass.pace.last_success(blocker.cause.budget()?));
        let moved = budgets_moved.fold(self.progressed, Timestamp::max);
        // A wait for a workload, or for a pod to end, is over in its own time.
        let stalls =
            |blocker: &&Blocker| blocker.until.is_none() && !matches!(blocker.cause, Cause::Terminating { .. });
        let has_stalled = !due.is_empty() && report.blockers.iter().filter(stalls).count() == due.len();
        DrainReport {
            pods_left: left.len(),
            pods_gone: self.gone,
            stalled_since: has_stalled.then_some(moved),
            ..report
        }
    }

    /// The pods that keep the node from being drained.
    fn holding<'a>(&mut self, all: &'a [Pod], pass: &mut DrainPass) -> Vec<&'a Pod> {
        let now = pass.alarm.now;
        let present: Vec<&Pod> = all.iter().filter(|pod| must_leave(pod)).collect();
        let uids: BTreeSet<&str> = present.iter().map(|pod| pod.uid.as_str()).collect();
        let before = self.pods.len();
        self.pods.retain(|uid, _| uids.contains(uid.as_str()));
        if self.pods.len() < before {
            self.gone += before - self.pods.len();
            self.progressed = now;
        }
        self.volumes.expected |= present.iter().any(|pod| !pod.claims.is_empty());
        for pod in
            present.iter().filter(|pod| self.rounds > 0 && pod.tolerates_cordon && !self.pods.contains_key(&pod.uid))
        {
            if let Some(workload) = pod.workload() {
                let message = || {
                    format!(
                        "the pods of {workload} tolerate the cordon, and come back to node {}; some may stay there",
                        pod.node
                    )
                };
                pass.warn(&format!("{workload} comes back"), message);
            }
        }

        loop {
            let mut left = present.clone();
            left.retain(|pod| {
                self.pods.get_mut(&pod.uid).is_some_and(|tracked| !tracked.late && tracked.is_awaited(pod, pass))
            });
            if !left.is_empty() {
                return left;
            }
            if self.rounds == ROUNDS {
                return self.indispensable(&present, pass);
            }
            self.rounds += 1;
            for pod in &present {
                self.pods.entry(pod.uid.clone()).or_insert_with(|| Tracked { since: now, ..Tracked::default() });
            }
        }
    }

    /// Of the pods that keep arriving, those whose loss with the node would break a budget.
    fn indispensable<'a>(&mut self, present: &[&'a Pod], pass: &mut DrainPass) -> Vec<&'a Pod> {
        let now = pass.alarm.now;
        let serving: Vec<&Pod> = present.iter().copied().filter(|pod| pod.ready && pod.deadline.is_none()).collect();
        let mut left = serving.clone();
        left.retain(|pod| {
            let needed = |budget: &Budget| {
                budget.covers(pod) && serving.iter().filter(|pod| budget.covers(pod)).count() as i32 > budget.allowed
            };
            let tracked = self.pods.entry(pod.uid.clone()).or_insert_with(|| Tracked {
                since: now,
                late: true,
                ..Tracked::default()
            });
            tracked.late
                && (pod.is_protected(pass.alarm) || pass.budgets(pod).is_none_or(|budgets| budgets.iter().any(needed)))
        });
        left
    }

    /// Takes the pod's next step, and says what blocks it.
    fn serve(
        &mut self,
        pod: &Pod,
        overdue: bool,
        pass: &mut DrainPass,
        workloads: &mut WorkloadPass,
    ) -> Option<Blocker> {
        let DrainOrder { node, settings, protections, .. } = pass.order;
        let tracked = self.pods.get_mut(&pod.uid)?;
        // A node that gave up its turn has been waiting for this pod all along.
        let since = if pod.created > self.started { tracked.since } else { self.started };
        let blocker = |cause| Blocker::new(pod.path(), cause, since);
        if tracked.leaving_since.is_some() {
            let lingers = overdue || pod.deadline.is_some_and(|deadline| pass.alarm.reached(deadline));
            return lingers.then(|| blocker(Cause::Terminating { finalizers: pod.finalizers.clone() }));
        }
        let budgets =
            pass.budgets(pod).or_else(|| pass.alarm.elapsed(tracked.since, BUDGET_PATIENCE).then_some(&[]))?;
        let refused = tracked.refusal.as_ref().map(|(message, _)| Cause::Refused { message: message.clone() });
        let pause = crate::fleet::backoff(Duration::from_secs(1), settings.poll_interval, tracked.failures, 0.0);
        let is_idle = !overdue && !pass.pace.is_asking(&pod.uid);
        let may_ask = tracked.refusal.as_ref().is_none_or(|(_, at)| pass.alarm.elapsed(*at, pause)) && is_idle;

        let mut verdict = judge(pod, budgets, *protections, time::after(self.started, settings.job_grace), pass.alarm);
        if protections.local_volumes && !pod.claims.is_empty() {
            let Some(volumes) = tracked.local_volumes.clone() else {
                if may_ask {
                    pass.ask(pod, DrainAction::ListLocalVolumes);
                }
                return refused.map(blocker);
            };
            if !volumes.is_empty() {
                verdict = Verdict::Held(Cause::LocalVolumes { volumes });
            }
        }
        let budget = match verdict {
            Verdict::Held(cause) => return Some(self.held(pod, blocker(cause), is_idle, pass)),
            Verdict::Free => None,
            Verdict::Costs(budget) => Some(budget),
        };
        match workloads.admit(pod, budget, may_ask, self.started, pass) {
            Permission::Granted => {}
            Permission::Pending => return refused.map(blocker),
            Permission::Blocked { cause, until } => return Some(Blocker { until: Some(until), ..blocker(cause) }),
        }
        let closed_budget = budget.filter(|budget| budget.allowed <= 0 || !budget.observed);
        if closed_budget.is_some() && !pod.ready && tracked.was_tried && marks::is_quarantined(node) {
            if may_ask {
                pass.ask(pod, DrainAction::Discard);
            }
            return refused.map(blocker);
        }
        let is_sent = may_ask
            && match budget {
                Some(budget) => {
                    pass.pace.draw(&pod.uid, !tracked.was_tried, budget, settings.poll_interval, pass.alarm)
                }
                None => pass.pace.ask(&pod.uid),
            };
        if is_sent {
            tracked.was_tried = true;
            workloads.note_eviction(pod);
            evict(pod, pass);
        }
        let mut cause = closed_budget.map(Cause::of).or(refused)?;
        if let Cause::Budget { never_allows, .. } = &mut cause {
            // The budget has yet to count the pod's replacement.
            *never_allows &= pod.detached_from.is_none();
        }
        Some(self.held(pod, blocker(cause), is_idle && !is_sent, pass))
    }

    /// Warns of a blocker that will last, and lets forcing look at it.
    fn held(&mut self, pod: &Pod, mut blocker: Blocker, may_ask: bool, pass: &mut DrainPass) -> Blocker {
        let cause = &blocker.cause;
        if cause.is_lasting() {
            let subject = if let Cause::Budget { budget, .. } = cause { budget } else { &pod.uid };
            if pass.pace.is_news(subject) {
                let message = format!("pod {} on node {} will block the drain: {cause}", pod.path(), pod.node);
                pass.decision.blocker_warnings.push((pod.path(), message));
            }
        }
        if pass.order.settings.force
            && cause.yields_to_force()
            && let Some(tracked) = self.pods.get_mut(&pod.uid)
        {
            blocker.forced_at = Some(self.forcing.advance(pod, cause, &mut tracked.siblings, may_ask, pass));
        }
        blocker
    }

    fn await_volumes(&mut self, all: &[Pod], pass: &mut DrainPass) -> DrainStage {
        let DrainOrder { node, settings, .. } = pass.order;
        let volumes = &mut self.volumes;
        let none_left = volumes.left.as_ref().map_or(!volumes.expected && !node.has_volumes, Vec::is_empty);
        if none_left || node.readiness == Readiness::Unreachable {
            return DrainStage::Drained;
        }
        if pass.alarm.elapsed(*volumes.since.get_or_insert(pass.alarm.now), settings.volume_timeout) {
            let left = volumes.left.as_ref().map_or("they could not be listed".to_owned(), list_briefly);
            pass.warn(&node.uid, || {
                format!(
                    "node {} still has volumes attached after {}: {left}",
                    node.name,
                    time::show(settings.volume_timeout)
                )
            });
            return DrainStage::Drained;
        }
        if !volumes.asking && volumes.listed.is_none_or(|at| pass.alarm.elapsed(at, VOLUME_POLL)) {
            volumes.asking = true;
            let staying = all.iter().filter(|pod| pod.stays());
            let except = staying.flat_map(|pod| pod.claims.iter().map(|claim| (pod.namespace.clone(), claim.clone())));
            pass.decision.actions.push(DrainAction::ListVolumes { node: node.name.clone(), except: except.collect() });
        }
        DrainStage::Detaching
    }

    pub fn record(&mut self, action: &DrainAction, answer: Answer, now: Timestamp) {
        let Some(pod) = action.pod() else {
            self.volumes.asking = false;
            self.volumes.listed = Some(now);
            if let Answer::Volumes(left) = answer {
                self.volumes.left = Some(left);
            }
            return;
        };
        let Some(tracked) = self.pods.get_mut(&pod.uid) else { return };
        let removes_pod = matches!(action, DrainAction::Evict(_) | DrainAction::Force { .. } | DrainAction::Discard(_));
        // For these, a plain no is an answer that the workload goes on with.
        let is_optional =
            matches!(action, DrainAction::ReadWorkload(_) | DrainAction::CheckSurge(_) | DrainAction::Detach(_));
        tracked.refusal = None;
        match answer {
            Answer::Accepted | Answer::Gone if removes_pod => {
                tracked.leaving_since.get_or_insert(now);
                self.progressed = now;
            }
            Answer::Forbidden(message) if matches!(action, DrainAction::Evict(_)) => {
                self.denial = Some((pod.path(), message))
            }
            Answer::Forbidden(_) | Answer::Impossible(_) if is_optional => {}
            Answer::Refused { message, .. } => {
                tracked.failures = tracked.failures.min(3) + 1;
                tracked.refusal = Some((message, now));
            }
            Answer::Failed(message) | Answer::Forbidden(message) | Answer::Impossible(message) => {
                tracked.failures += 1;
                tracked.refusal = Some((message, now));
            }
            Answer::Siblings(siblings) => tracked.siblings.fresh = Some(siblings),
            Answer::Volumes(volumes) => tracked.local_volumes = Some(volumes),
            Answer::Accepted | Answer::Gone | Answer::Workload(_) => {}
        }
    }
}

impl Tracked {
    /// False once a terminating pod has had all the time that it gets.
    fn is_awaited(&mut self, pod: &Pod, pass: &mut DrainPass) -> bool {
        let Some(deadline) = pod.deadline else { return true };
        let since = *self.leaving_since.get_or_insert(pass.alarm.now);
        let unreachable = pass.order.node.readiness == Readiness::Unreachable;
        let given_up =
            pass.alarm.elapsed(deadline, OVERRUN) || unreachable && pass.alarm.elapsed(since, UNREACHABLE_PATIENCE);
        if given_up {
            let why = Cause::Terminating { finalizers: pod.finalizers.clone() };
            let message = || format!("pod {} on node {} is no longer waited for, although {why}", pod.path(), pod.node);
            pass.warn(&format!("{} overran", pod.uid), message);
        }
        !given_up
    }
}

fn evict(pod: &Pod, pass: &mut DrainPass) {
    let losses = losses(pod);
    if !losses.is_empty() {
        pass.warn(&format!("{} loses", pod.uid), || format!("evicting pod {}: {}", pod.path(), losses.join(", and ")));
    }
    pass.decision.actions.push(DrainAction::Evict(pod.clone()));
}
