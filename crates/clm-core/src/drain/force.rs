//! Forcing: when a blocked pod is deleted, against its budget.

use jiff::Timestamp;

use super::verdict::siblings_settle_at;
use super::{Cause, DrainAction, DrainPass};
use crate::time;
use crate::workload::{Budget, Pod};

/// What forcing has found out about the other pods of one pod's budgets.
#[derive(Debug, Default)]
pub struct Siblings {
    /// A listing that no decision has used yet.
    pub fresh: Option<Vec<Pod>>,
    listed: Option<Timestamp>,
    settle_at: Option<Timestamp>,
}

/// A node's clocks for forcing.
#[derive(Debug, Default)]
pub struct Forcing {
    pub started: Timestamp,
    pub last_forced: Option<Timestamp>,
}

impl Forcing {
    /// Takes the next step towards deleting the pod. Gives the earliest time for that, as far as it is known.
    pub fn advance(
        &mut self,
        pod: &Pod,
        cause: &Cause,
        siblings: &mut Siblings,
        may_ask: bool,
        pass: &mut DrainPass,
    ) -> Timestamp {
        let settings = &pass.order.settings;
        let rules = &settings.force_rules;
        let now = pass.alarm.now;
        let after_last = self.last_forced.map_or(Timestamp::MIN, |last| time::after(last, rules.interval));
        let due = time::after(self.started, rules.grace_period)
            .max(time::after(pod.created, rules.pod_lifetime))
            .max(after_last);
        // Siblings are judged only on a listing made for this very decision.
        let fresh = siblings.fresh.take().map(|listed| siblings_settle_at(pod, &listed, rules));
        siblings.settle_at = fresh.or(siblings.settle_at);
        if may_ask && pass.alarm.reached(due) {
            if fresh.is_some_and(|settle_at| settle_at <= now) {
                if pass.ask(pod, |pod| DrainAction::Force { pod, cause: cause.clone() }) {
                    self.last_forced = Some(now);
                }
            } else if siblings.listed.is_none_or(|at| pass.alarm.elapsed(at, settings.poll_interval)) {
                let budgets = pass.budgets(pod).unwrap_or_default().iter().filter(|budget| budget.covers(pod));
                let selectors = budgets.filter_map(|budget: &Budget| budget.selector.clone()).collect();
                if pass.ask(pod, |pod| DrainAction::ListSiblings { pod, selectors }) {
                    siblings.listed = Some(now);
                }
            }
        }
        due.max(siblings.settle_at.unwrap_or(due))
    }
}
