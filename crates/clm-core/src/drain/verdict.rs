//! What stands between one pod and its eviction, going by the pod and the budgets alone.

use jiff::Timestamp;
use serde::Serialize;

use super::{Cause, Protections};
use crate::settings::{DrainSettings, ForceRules};
use crate::time::{self, Alarm};
use crate::workload::{Budget, Pod, PodPhase};

pub enum Verdict<'a> {
    /// It takes nothing from any budget.
    Free,
    /// It needs one of this budget's allowed disruptions.
    Costs(&'a Budget),
    Held(Cause),
}

/// An evicted pod is finished a moment before its kubelet removes it. If the machine ended in between, the pod would
/// linger, and its StatefulSet would make no other.
pub fn must_leave(pod: &Pod) -> bool {
    let awaits_kubelet = pod.deadline.is_some() && pod.finalizers.is_empty();
    !pod.stays() && (pod.phase != PodPhase::Finished || awaits_kubelet)
}

/// Follows the Eviction API, so that no request is sent that is sure to be refused.
pub fn judge<'a>(
    pod: &Pod,
    budgets: &'a [Budget],
    protections: Protections,
    job_until: Timestamp,
    alarm: &mut Alarm,
) -> Verdict<'a> {
    if let Some(flag) = protections.missing_flags(pod) {
        return Verdict::Held(Cause::NeedsFlag { flag });
    }
    if pod.is_protected(alarm) {
        return Verdict::Held(Cause::DoNotDisrupt);
    }
    if pod.phase == PodPhase::Pending {
        return Verdict::Free;
    }
    if pod.is_owned_by("Job") && !alarm.reached(job_until) {
        return Verdict::Held(Cause::Job { until: job_until });
    }
    match budgets.iter().filter(|budget| budget.covers(pod)).collect::<Vec<_>>()[..] {
        [] => Verdict::Free,
        [budget] if !pod.ready && (budget.frees_unready || budget.is_met() && budget.required > 0) => Verdict::Free,
        [budget] => Verdict::Costs(budget),
        ref several => {
            Verdict::Held(Cause::SeveralBudgets { budgets: several.iter().map(|budget| budget.path()).collect() })
        }
    }
}

/// What an eviction loses for good.
pub fn losses(pod: &Pod) -> Vec<&'static str> {
    let losses = [
        (pod.workload().is_none(), "no controller will recreate it"),
        (pod.has_local_data, "its emptyDir data is lost"),
    ];
    losses.into_iter().filter_map(|(applies, loss)| applies.then_some(loss)).collect()
}

/// When the two forcing rules that concern the other pods of the same budgets are met.
pub fn siblings_settle_at(pod: &Pod, selected: &[Pod], rules: &ForceRules) -> Timestamp {
    let siblings = selected
        .iter()
        .filter(|other| other.uid != pod.uid && other.phase != PodPhase::Finished && !other.is_owned_by("Job"));
    let settles_at = |sibling: &Pod| {
        let minimum = if sibling.ready { rules.healthy_sibling_lifetime } else { rules.unhealthy_sibling_lifetime };
        time::after(sibling.created, minimum)
    };
    siblings.map(settles_at).max().unwrap_or(Timestamp::MIN)
}

/// What a drain that began now would do with a pod.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Forecast {
    pub pod: String,
    #[serde(rename = "would_evict")]
    pub evicted: bool,
    pub blocked_by: Option<Cause>,
    pub losses: Vec<&'static str>,
}

pub fn forecast(
    pod: &Pod,
    budgets: &[Budget],
    settings: &DrainSettings,
    protections: Protections,
    now: Timestamp,
) -> Forecast {
    let evicted = must_leave(pod);
    let blocked_by = match judge(pod, budgets, protections, time::after(now, settings.job_grace), &mut Alarm::at(now)) {
        _ if !evicted || pod.deadline.is_some() => None,
        Verdict::Held(cause) => Some(cause),
        Verdict::Costs(budget) if budget.allowed <= 0 => Some(Cause::of(budget)),
        _ => None,
    };
    Forecast { pod: pod.path(), evicted, blocked_by, losses: if evicted { losses(pod) } else { Vec::new() } }
}
