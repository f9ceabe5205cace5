//! One node's drain.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::pace::Pace;
use super::verdict::{Verdict, judge, losses, must_leave, siblings_are_settled};
use super::{Action, Answer, Blocker, Cause, DrainDecision, DrainInput, DrainOrder, Report, Stage};
use crate::node::{Node, Readiness};
use crate::time::{self, Alarm};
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

pub struct DrainPass<'a> {
    pub order: &'a DrainOrder,
    pub view: &'a DrainInput<'a>,
    pub pace: &'a mut Pace,
    pub plan: &'a mut DrainDecision,
    pub alarm: &'a mut Alarm,
}

impl<'a> DrainPass<'a> {
    fn budgets(&self, pod: &Pod) -> Option<&'a [Budget]> {
        self.view.budgets.get(pod.namespace.as_str()).copied()
    }

    fn warn(&mut self, subject: &str, message: impl FnOnce() -> String) {
        if self.pace.is_news(subject) {
            self.plan.warnings.push(message());
        }
    }
}

#[derive(Debug, Default)]
pub struct Drain {
    pub uid: String,
    started: Timestamp,
    progressed: Timestamp,
    last_forced: Option<Timestamp>,
    rounds: u32,
    /// By UID, since a name comes back with a StatefulSet.
    pods: BTreeMap<String, Tracked>,
    gone: usize,
    disturbed: BTreeSet<String>,
    volumes: Volumes,
}

#[derive(Debug, Default)]
struct Tracked {
    since: Timestamp,
    /// It came after the last round, and holds the drain only while its budget could not do without it.
    late: bool,
    leaving_since: Option<Timestamp>,
    failures: u32,
    refusal: Option<(String, Timestamp)>,
    replacement: Replacement,
    siblings: Option<Vec<Pod>>,
    siblings_listed: Option<Timestamp>,
}

#[derive(Debug, Default, PartialEq)]
enum Replacement {
    #[default]
    Untried,
    Starting,
    Impossible,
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
        Self {
            uid: node.uid.clone(),
            started: marks::time(node, marks::DRAIN_START).unwrap_or(now),
            progressed: now,
            last_forced: marks::time(node, marks::LAST_FORCED),
            ..Self::default()
        }
    }

    pub fn advance(&mut self, mut pass: DrainPass) -> Report {
        let DrainOrder { node, settings } = pass.order;
        let deadline = time::after(self.started, settings.timeout);
        let overdue = pass.alarm.reached(deadline);
        let all = pass.view.pods.get(node.name.as_str()).copied();
        let left = all.map(|all| self.holding(all, &mut pass)).unwrap_or_default();

        let ordinary_left = left.iter().any(|pod| !pod.critical);
        let due: Vec<&Pod> = left.iter().copied().filter(|pod| !(pod.critical && ordinary_left)).collect();
        let mut blockers = Vec::new();
        for pod in &due {
            if let Some(cause) = self.serve(pod, overdue, &mut pass) {
                blockers.push(Blocker {
                    pod: pod.path(),
                    cause,
                    // A node that gave up its turn has been waiting for this pod all along.
                    since: self
                        .pods
                        .get(&pod.uid)
                        .filter(|_| pod.created > self.started)
                        .map_or(self.started, |it| it.since),
                });
            }
        }
        let stage = match all {
            Some(all) if left.is_empty() => self.detach(all, &mut pass),
            // A drain that is taken up again after its deadline may have nothing left to do.
            None if overdue && !pass.alarm.elapsed(self.progressed, LISTING_PATIENCE) => Stage::Starting,
            _ if overdue => Stage::TimedOut,
            Some(_) => Stage::Evicting,
            None => Stage::Starting,
        };
        let budgets_moved = blockers.iter().filter_map(|blocker| pass.pace.last_success(blocker.cause.budget()?));
        let moved = budgets_moved.fold(self.progressed, Timestamp::max);
        Report {
            node: node.name.clone(),
            stage,
            started: self.started,
            deadline,
            pods_left: left.len(),
            pods_gone: self.gone,
            stalled_since: (!due.is_empty() && blockers.len() == due.len()).then_some(moved),
            blockers,
            disturbed: self.disturbed.clone(),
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
            (self.gone, self.progressed) = (self.gone + before - self.pods.len(), now);
        }
        self.volumes.expected |= present.iter().any(|pod| !pod.claims.is_empty());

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
            tracked.late && (pod.do_not_disrupt || pass.budgets(pod).is_none_or(|budgets| budgets.iter().any(needed)))
        });
        left
    }

    /// Takes the pod's next step, and says what blocks it.
    fn serve(&mut self, pod: &Pod, overdue: bool, pass: &mut DrainPass) -> Option<Cause> {
        let settings = &pass.order.settings;
        let tracked = self.pods.get_mut(&pod.uid).filter(|tracked| tracked.leaving_since.is_none())?;
        let budgets =
            pass.budgets(pod).or_else(|| pass.alarm.elapsed(tracked.since, BUDGET_PATIENCE).then_some(&[]))?;
        let refused = tracked.refusal.as_ref().map(|(message, _)| Cause::Refused { message: message.clone() });
        let rested = tracked.refusal.as_ref().is_none_or(|(_, at)| {
            pass.alarm.elapsed(
                *at,
                crate::fleet::backoff(Duration::from_secs(1), settings.poll_interval, tracked.failures, 0.0),
            )
        });
        let may_ask = !overdue && !pass.pace.is_asking(&pod.uid);

        let wants_surge = pod.wants_surge || settings.surge_single_replicas;
        let can_surge = pod.ready && pod.is_owned_by("ReplicaSet") && pod.claims.is_empty() && !pod.do_not_disrupt;
        let cause = match judge(pod, budgets, time::after(self.started, settings.job_grace), pass.alarm) {
            _ if tracked.replacement == Replacement::Starting && pod.ready => Cause::Replacement,
            _ if wants_surge && can_surge && tracked.replacement == Replacement::Untried => {
                if may_ask && rested && pass.pace.ask(&pod.uid) {
                    pass.plan.actions.push(Action::Replace(pod.clone()));
                }
                return refused;
            }
            Verdict::Held(cause) => cause,
            Verdict::Free => {
                if may_ask && rested && pass.pace.ask(&pod.uid) {
                    evict(pod, pass);
                }
                refused?
            }
            Verdict::Costs(budget) => {
                if may_ask && rested && pass.pace.draw(&pod.uid, budget, settings.poll_interval, pass.alarm) {
                    evict(pod, pass);
                }
                if budget.allowed > 0 && budget.observed { refused? } else { Cause::of(budget) }
            }
        };
        if cause.is_lasting() {
            let subject = if let Cause::Budget { budget, .. } = &cause { budget } else { &pod.uid };
            pass.warn(subject, || format!("pod {} on node {} will block the drain: {cause}", pod.path(), pod.node));
        }
        if settings.force && !overdue && !pass.pace.is_asking(&pod.uid) {
            self.force(pod, &cause, budgets, pass);
        }
        Some(cause)
    }

    fn force(&mut self, pod: &Pod, cause: &Cause, budgets: &[Budget], pass: &mut DrainPass) {
        let (settings, now) = (&pass.order.settings, pass.alarm.now);
        let rules = &settings.force_rules;
        let Some(tracked) = self.pods.get_mut(&pod.uid) else { return };
        // Siblings are judged only on a listing made for this very decision.
        let siblings = tracked.siblings.take();
        let due = (cause.budget().is_some() || *cause == Cause::DoNotDisrupt)
            && pass.alarm.elapsed(self.started, rules.grace_period)
            && pass.alarm.elapsed(pod.created, rules.pod_lifetime)
            && self.last_forced.is_none_or(|last| pass.alarm.elapsed(last, rules.interval));
        if !due {
            return;
        }
        if siblings.is_some_and(|siblings| siblings_are_settled(pod, &siblings, rules, now)) {
            if pass.pace.ask(&pod.uid) {
                self.last_forced = Some(now);
                pass.plan.actions.push(Action::Force { pod: pod.clone(), cause: cause.clone() });
            }
        } else if tracked.siblings_listed.is_none_or(|at| pass.alarm.elapsed(at, settings.poll_interval))
            && pass.pace.ask(&pod.uid)
        {
            tracked.siblings_listed = Some(now);
            let selectors =
                budgets.iter().filter(|budget| budget.covers(pod)).filter_map(|budget| budget.selector.clone());
            pass.plan.actions.push(Action::ListSiblings { pod: pod.clone(), selectors: selectors.collect() });
        }
    }

    fn detach(&mut self, all: &[Pod], pass: &mut DrainPass) -> Stage {
        let DrainOrder { node, settings } = pass.order;
        let volumes = &mut self.volumes;
        let none_left = volumes.left.as_ref().map_or(!volumes.expected && !node.has_volumes, Vec::is_empty);
        if none_left || node.readiness == Readiness::Unreachable {
            return Stage::Drained;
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
            return Stage::Drained;
        }
        if !volumes.asking && volumes.listed.is_none_or(|at| pass.alarm.elapsed(at, VOLUME_POLL)) {
            volumes.asking = true;
            let staying = all.iter().filter(|pod| pod.stays());
            let except = staying.flat_map(|pod| pod.claims.iter().map(|claim| (pod.namespace.clone(), claim.clone())));
            pass.plan.actions.push(Action::ListVolumes { node: node.name.clone(), except: except.collect() });
        }
        Stage::Detaching
    }

    pub fn record(&mut self, action: &Action, answer: Answer, now: Timestamp) {
        let pod = match action {
            Action::Evict(pod)
            | Action::Replace(pod)
            | Action::ListSiblings { pod, .. }
            | Action::Force { pod, .. } => pod,
            Action::ListVolumes { .. } => {
                (self.volumes.asking, self.volumes.listed) = (false, Some(now));
                if let Answer::Volumes(left) = answer {
                    self.volumes.left = Some(left);
                }
                return;
            }
        };
        if answer == Answer::Accepted {
            self.progressed = now;
            self.disturbed.extend(pod.owner.iter().filter(|_| pod.ready).map(|owner| owner.uid.clone()));
        }
        let Some(tracked) = self.pods.get_mut(&pod.uid) else { return };
        tracked.refusal = None;
        match answer {
            Answer::Accepted if matches!(action, Action::Replace(_)) => tracked.replacement = Replacement::Starting,
            Answer::Accepted | Answer::Gone => tracked.leaving_since = tracked.leaving_since.or(Some(now)),
            Answer::NotApplicable => tracked.replacement = Replacement::Impossible,
            Answer::Siblings(siblings) => tracked.siblings = Some(siblings),
            Answer::Refused { message, .. } => {
                (tracked.failures, tracked.refusal) = (tracked.failures.min(3) + 1, Some((message, now)))
            }
            Answer::Failed(message) => {
                (tracked.failures, tracked.refusal) = (tracked.failures + 1, Some((message, now)))
            }
            Answer::Volumes(_) => {}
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
            let message =
                || format!("pod {} on node {} does not end, and is no longer waited for", pod.path(), pod.node);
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
    pass.plan.actions.push(Action::Evict(pod.clone()));
}
