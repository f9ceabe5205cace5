//! Takes a stage's target through its failure budget, its soak and its gates.

use super::canary::Canary;
use super::pass::StagePass;
use super::rollback::{NoFallback, fallback, first_alike};
use super::stage_state::{Verification, remember};
use super::{Clearance, FleetDecision, GateResult, GateRun, Member, Order, Origin, Verb};
use crate::list_briefly;
use crate::time::{self, Alarm};
use crate::version::{Revision, Version};
use crate::waiting::{Reason, Wait};

impl StagePass<'_> {
    pub fn budget(&self) -> usize {
        self.stage.failure_budget.rounded_down(self.counted.len() as u32) as usize
    }

    pub fn prove(&mut self, plan: &mut FleetDecision, alarm: &mut Alarm) {
        let implicit = self.input.policy.implicit;
        let Some(target) = self.state.target.clone() else { return };
        self.canary = Canary::Over;
        if self.members.iter().any(|member| Version::revision_of(&member.cluster.status.current_version) == target.id)
            && !implicit
        {
            remember(&mut self.state.history, target.id.clone(), |_, _| false);
        }
        // Asked even of a pinned stage. Asking records any open question about the target.
        let halt = self.halt_of(&target);
        let halt = if self.pinned { None } else { halt };
        let is_spent = !implicit && self.count_failures(&target);
        if halt.is_none() && !is_spent && !self.state.is_proved() {
            self.canary = self.follow_canary(&target, plan, alarm);
        }
        let is_excused = |member: &Member| !is_spent && self.state.verification.failed.contains(&member.cluster.id);
        let counted: Vec<&Member> = self.counted.iter().filter(|member| !is_excused(member)).collect();
        self.lagging =
            counted.iter().filter(|member| !member.is_at(&target)).map(|member| member.cluster.name()).collect();
        let runners = (!self.state.is_proved() && counted.iter().all(|member| member.has(&target)))
            .then(|| counted.iter().map(|member| member.cluster.id.clone()).collect::<Vec<_>>());
        if !self.state.holds_next && implicit {
            // The next stage now follows the head. An old proof, once this one holds it back again, would take it backwards.
            self.state.proofs.clear();
        }
        if is_spent && halt.is_none() && !self.pinned {
            plan.orders.extend(self.order_for_spent_budget(&target, alarm));
        }

        self.proving = if halt.is_some() {
            halt
        } else if self.pinned {
            Some(Wait::new(Reason::Halt, "it proves nothing while it is rolled back"))
        } else if self.state.is_proved() {
            None
        } else if let Some(clusters) = runners.filter(|runners| !runners.is_empty()) {
            self.proving = self.soak(self.gate_run(&target, clusters), plan, alarm).or(self.await_lagging());
            if self.proving.is_none() {
                self.add_proof(&target, plan);
            }
            return;
        } else {
            Some(self.await_clusters())
        };
        // A look at the history takes a moment, and says nothing against the soak so far.
        let is_unknown = self.clearance(&target) == Clearance::Unknown;
        self.state.verification.soak_since.take_if(|_| self.proving.is_some() && !is_unknown);
    }

    fn await_lagging(&self) -> Option<Wait> {
        let names = list_briefly(&self.lagging);
        (!self.lagging.is_empty()).then(|| Wait::new(Reason::Stage, format!("{names} must be updated first")))
    }

    /// Why the soak cannot begin.
    fn await_clusters(&self) -> Wait {
        if !self.state.holds_next {
            // With the state lost, clusters only seem to be new.
            let mut holds = self.members.iter().filter_map(|member| member.hold);
            let uncounted = Wait::new(Reason::Stage, "none of its clusters counts: they are blocked, new or leaving");
            return holds.find(|hold| hold.reason == Reason::State).cloned().unwrap_or(uncounted);
        }
        if let Canary::Checking(wait) = &self.canary {
            return wait.clone();
        }
        self.await_lagging().unwrap_or(Wait::new(Reason::Stage, "no cluster has run the revision"))
    }

    fn add_proof(&mut self, target: &Revision, plan: &mut FleetDecision) {
        for release in std::mem::take(&mut self.state.verification.alike).into_iter().chain([target.clone()]) {
            self.state.add_proof(release);
        }
        if self.input.policy.stages.last().is_some_and(|last| last.name == self.stage.name) {
            let text = format!("{target} has been rolled out through stage {}", self.stage.name);
            plan.notices.push(self.notice("finished", target, text));
        }
    }

    /// True if the budget is spent. An update of a cluster that had the release already fails for reasons of its own.
    fn count_failures(&mut self, target: &Revision) -> bool {
        let resumed = self.input.orders.resumed(target);
        if self.state.verification.resumed < resumed {
            let alike = std::mem::take(&mut self.state.verification.alike);
            self.state.verification = Verification { resumed, alike, ..Verification::default() };
        }
        let has_failed = |member: &&Member| {
            let had_failed = self.state.verification.failed.contains(&member.cluster.id);
            let is_new = |at| Some(at) > self.state.verification.resumed;
            if member.has_got(target) {
                member.stall.is_some_and(|stall| had_failed || stall.release == target.release_id() && is_new(stall.at))
            } else {
                had_failed || member.failure.is_some_and(|it| member.is_of(&it.version, target) && is_new(it.at))
            }
        };
        self.state.verification.failed =
            self.counted.iter().filter(has_failed).map(|member| member.cluster.id.clone()).collect();
        self.state.verification.failed.len() > self.budget()
    }

    /// `None` until it is known where a rollback would go.
    fn order_for_spent_budget(&self, target: &Revision, alarm: &Alarm) -> Option<Order> {
        let back = match self.stage.auto_rollback.then(|| fallback(&self.state, &self.members, target, self.input)) {
            Some(Err(NoFallback::Unknown)) => return None,
            found => found.and_then(Result::ok),
        };
        let failed = list_briefly(&self.state.verification.failed);
        let stage = &self.stage.name;
        let culprit = first_alike(&self.state, &self.members, target);
        let verb = back.map_or(Verb::Halt, |to| Verb::Rollback { to: to.clone() });
        Some(Order {
            stage: back.map(|_| stage.clone()),
            tracks: vec![self.track.to_owned()],
            before: back.map(|to| vec![to.id.clone()]),
            since: back.cloned(),
            origin: Origin::Automatic,
            by: "clm".to_owned(),
            reason: format!("it failed on {failed}, which spends the failure budget of stage {stage}"),
            ..Order::new(
                verb,
                if back.is_some() { culprit } else { target }.clone(),
                self.input.orders.next_moment(alarm.now),
            )
        })
    }

    /// What is still to be waited for. The soak begins with a check that passes, and a failed one starts it again.
    fn soak(&mut self, run: GateRun, plan: &mut FleetDecision, alarm: &mut Alarm) -> Option<Wait> {
        let stage = self.stage;
        let verification = &mut self.state.verification;
        let is_ours =
            |result: &&GateResult| GateRun { last: false, clusters: run.clusters.clone(), ..result.run.clone() } == run;
        // One from long ago is about an earlier time that the clusters had this revision.
        let result = self
            .input
            .gate_results
            .iter()
            .find(is_ours)
            .filter(|result| time::between(result.finished, alarm.now) < stage.gate_interval * 2);
        match result {
            _ if !stage.has_checks() => _ = verification.soak_since.get_or_insert(alarm.now),
            Some(GateResult { fault: Some(_), started, .. }) => {
                verification.setbacks += u32::from(verification.soak_since.take().is_some());
                verification.ill_since.get_or_insert(*started);
            }
            Some(GateResult { finished, .. }) => {
                (verification.ill_since, verification.soak_since) = (None, verification.soak_since.or(Some(*finished)))
            }
            None => {}
        }
        let end = verification.soak_since.map(|since| time::after(since, stage.soak));
        let last = end.is_some_and(|end| alarm.reached(end));
        let has_passed = result.is_some_and(|result| {
            result.run.last && result.fault.is_none() && end.is_some_and(|end| result.started >= end)
        });
        if last && (has_passed || !stage.has_checks()) {
            return None;
        }
        let next = if last { None } else { result.map(|result| time::after(result.finished, stage.gate_interval)) };
        if stage.has_checks() && next.is_none_or(|next| alarm.reached(next)) {
            plan.gate_runs.push(GateRun { last, ..run });
        }
        Some(match (result.and_then(|result| result.fault.as_ref()), end) {
            (Some(fault), _) => Wait { until: next, ..Wait::new(Reason::Gate, format!("a check fails: {fault}")) },
            (None, Some(end)) if !last => {
                let setbacks = if verification.setbacks > 0 {
                    format!(", and failed checks have restarted that {} times", verification.setbacks)
                } else {
                    String::new()
                };
                Wait::new(Reason::Soak, format!("it soaks until {end:.0}{setbacks}")).until(end)
            }
            _ => Wait::new(Reason::Gate, "its checks are running"),
        })
    }
}
