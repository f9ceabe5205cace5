//! Gives a registry edit to one cluster of a stage first. No earlier stage may have had the same edit to try.

use super::pass::StagePass;
use super::{FleetDecision, GateResult, GateRun, Member};
use crate::time::{self, Alarm};
use crate::version::Revision;
use crate::waiting::{Reason, Wait};

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Canary {
    /// None is needed, or it has passed.
    #[default]
    Over,
    /// One cluster at a time, until one has the edit.
    Awaited,
    Checking(Wait),
}

impl Member<'_> {
    /// Whether an unfinished update to the release has changed the cluster.
    pub(super) fn has_part_of(&self, release: &Revision) -> bool {
        let version = self.version(release);
        self.failure.is_some_and(|failure| failure.has_changed && failure.version == version)
            || self.running.is_some_and(|running| running.is_halfway && running.version == version)
    }
}

impl StagePass<'_> {
    /// Whether the target gives the cluster another record than the last verified release does.
    pub fn is_edited(&self, member: &Member, target: &Revision) -> bool {
        member.hashes.at(target.edited) != member.hashes.at(self.state.proven().and_then(|proven| proven.edited))
    }

    /// A cluster that was in order until it got part of the edit stays the canary, even if it stops answering. With a
    /// policy, the failure budget decides what follows its failure.
    fn await_canary(&self, edited: &[&Member], target: &Revision) -> Canary {
        let was_well = |member: &Member| {
            let had = |proven: &Revision| member.cluster.status.current_version == member.version(proven).to_string();
            self.state.proven().is_some_and(had)
        };
        let is_canary = |member: &&&Member| {
            member.has_part_of(target) && was_well(member) && (member.failure.is_none() || self.input.policy.implicit)
        };
        edited.iter().find(is_canary).map_or(Canary::Awaited, |canary| {
            let detail = format!("the registry edit must succeed on {} first", canary.cluster.name());
            Canary::Checking(Wait::new(Reason::Gate, detail))
        })
    }

    pub fn follow_canary(&mut self, target: &Revision, plan: &mut FleetDecision, alarm: &mut Alarm) -> Canary {
        if self.is_first() || self.pinned || self.state.verification.has_passed_canary {
            return Canary::Over;
        }
        let edited = self.counted.iter().filter(|member| self.is_edited(member, target));
        let (done, rest): (Vec<&Member>, Vec<&Member>) = edited.partition(|member| member.has(target));
        if rest.is_empty() {
            return Canary::Over;
        }
        let mut well = done.iter().filter(|member| !self.state.verification.failed.contains(&member.cluster.id));
        let Some(canary) = well.next().map(|member| member.cluster) else {
            return self.await_canary(&rest, target);
        };
        let run = GateRun { is_canary: true, last: true, ..self.gate_run(target, vec![canary.id.clone()]) };
        let result = self.input.gate_results.iter().find(|result| result.run == run);
        let wait = match result {
            None if self.stage.has_checks() => {
                plan.gate_runs.push(run);
                Wait::new(Reason::Gate, format!("the registry edit is being checked on {} first", canary.name()))
            }
            Some(GateResult { fault: Some(fault), started, finished, .. }) => {
                self.state.verification.ill_since.get_or_insert(*started);
                let next = time::after(*finished, self.stage.gate_interval);
                if alarm.reached(next) {
                    plan.gate_runs.push(run);
                }
                Wait::new(Reason::Gate, format!("a check fails: {fault}")).until(next)
            }
            _ => {
                self.state.verification.has_passed_canary = true;
                self.state.verification.ill_since = None;
                return Canary::Over;
            }
        };
        Canary::Checking(wait)
    }
}
