//! Decides each cluster's next step.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::canary::Canary;
use super::milestones::Route;
use super::pass::StagePass;
use super::queue::{Queue, Rank};
use super::{Action, Decision, FleetInput, Member, Place, Running, Step, Verb};
use crate::calendar::{self, Freeze, Opening};
use crate::cluster::Lifecycle;
use crate::time::Alarm;
use crate::version::{Revision, Version};
use crate::waiting::{Reason, Wait};

/// The stage before has proved this release, and is still taking in an edit that goes at once.
type Editing<'a> = (&'a Revision, Wait);

pub struct Dispatcher<'a> {
    input: &'a FleetInput<'a>,
    pub queue: Queue,
    /// Clusters share few calendars: by stage, by their own item, and by whether windows hold at all.
    calendars: BTreeMap<(usize, Option<&'a str>, bool), Result<Opening, String>>,
}

pub fn action(member: &Member) -> Action {
    match member.cluster.lifecycle() {
        Some(Lifecycle::Decommissioned) => Action::None,
        Some(Lifecycle::DecommissionRequested) => Action::Decommission,
        Some(Lifecycle::Requested) => Action::Create,
        _ => Action::Update,
    }
}

impl<'a> Dispatcher<'a> {
    pub fn new(input: &'a FleetInput<'a>) -> Self {
        Self { input, queue: Queue::default(), calendars: BTreeMap::new() }
    }

    /// A cluster that no stage matches.
    pub fn add_stray(&mut self, at: usize) {
        let member = &self.input.members[at];
        let head = member.head.ok().map(|head| &head.revision);
        let action = if head.is_some_and(|head| member.is_at(head)) && action(member) == Action::Update {
            Action::None
        } else {
            action(member)
        };
        let step = Step::Stop(Wait::new(
            Reason::Unmatched,
            "no stage of the rollout policy matches it, so it is never updated",
        ));
        let decision = Decision {
            member: at,
            stage: String::new(),
            desired: head.map(|head| member.version(head)),
            revision: head.cloned(),
            action,
            step,
            gets_place: false,
        };
        self.queue.decisions.push((Rank::LAST, decision));
    }

    pub fn add_stage(&mut self, pass: &StagePass, stage: usize, upstream: &[StagePass], alarm: &mut Alarm) {
        // The revision is proved, but an edit that goes at once may have reached both stages. It too goes to test first.
        let editing = upstream
            .iter()
            .find(|other| other.track == pass.track && other.state.holds_next)
            .filter(|other| !other.pinned && other.state.is_proved() && !other.lagging.is_empty())
            .and_then(|other| Some((other.state.target.as_ref()?, other.awaited())));
        let fails_at_target = |member: &Member| {
            pass.state
                .target
                .as_ref()
                .zip(member.failure)
                .is_some_and(|(target, it)| it.version == member.version(target) && !member.is_at(target))
        };
        let failing = pass
            .members
            .iter()
            .filter(|member| fails_at_target(member) && member.takes_updates() && action(member) == Action::Update)
            .count();
        if pass.canary == Canary::Awaited {
            self.queue.awaiting_canary.insert(stage);
        }
        for &at in &pass.positions {
            let member = &self.input.members[at];
            let (revision, action, mut step) = self.decide(member, pass, stage, editing.as_ref(), alarm);
            if step == Step::Start
                && member.failure.is_none()
                && !self.input.policy.implicit
                && !pass.pinned
                && failing > pass.budget()
                && action != Action::Decommission
            {
                step = Step::Wait(Wait::new(
                    Reason::Halt,
                    format!("{failing} of the stage's clusters are failing, which is over its failure budget"),
                ));
            }
            if let (Canary::Checking(wait), Some(revision)) = (&pass.canary, &revision)
                && action == Action::Update
                && pass.is_edited(member, revision)
                && !member.has_got(revision)
                && !member.has_part_of(revision)
            {
                step = match step {
                    Step::Start => Step::Wait(wait.clone()),
                    Step::Continue if member.running.is_some_and(|it| it.place != Place::Held) => {
                        Step::Stop(wait.clone())
                    }
                    step => step,
                };
            }
            let current = Version::revision_of(&member.cluster.status.current_version);
            let rank = Rank::of(member, stage, pass.state.history.iter().position(|id| id == current));
            self.queue.decisions.push((
                rank,
                Decision {
                    member: at,
                    stage: pass.stage.name.clone(),
                    desired: revision.as_ref().map(|it| member.version(it)),
                    revision,
                    action,
                    step,
                    gets_place: false,
                },
            ));
        }
    }

    /// Where a cluster goes next, if anywhere.
    fn target<'b>(member: &Member<'b>, pass: &'b StagePass, alarm: &Alarm) -> Result<Option<Cow<'b, Revision>>, Wait> {
        let Ok(head) = member.head else { return Ok(pass.state.target.as_ref().map(Cow::Borrowed)) };
        let orders = pass.input.orders;
        let mut admissions = orders.admissions(pass.track, &pass.stage.name, alarm.now);
        let Some(target) = &pass.state.target else {
            // While nothing is proved, a cluster stays on the revision that it has, and a new one can be approved.
            let is_new = member.cluster.status.current_version.is_empty();
            let own = member.current.map(|current| Cow::Owned(current.with_edits(member.applied)));
            return Ok(if is_new { admissions.next().map(|order| Cow::Borrowed(&order.revision)) } else { own });
        };
        let is_overridden =
            admissions.any(|order| order.verb != Verb::Approve && pass.is_alike(&order.revision, target));
        if let Some(reached) =
            member.next.into_iter().chain(member.current).find(|it| head.route(it, target) == Route::Back)
            && !is_overridden
        {
            return Err(Wait::new(
                Reason::Milestone,
                format!("{target} would go back across the milestone {}", reached.milestone),
            ));
        }
        Ok(Some(match member.current.map(|current| head.route(current, target)) {
            Some(Route::Via(stop)) if !is_overridden => {
                let proved = pass
                    .state
                    .proofs
                    .iter()
                    .find(|proof| proof.milestone == stop.milestone && pass.certain_halt_of(proof).is_none());
                let approved = orders.admissions(pass.track, &pass.stage.name, alarm.now).map(|order| &order.revision);
                let is_first = pass.is_first() || pass.input.policy.implicit && !pass.has_upstream;
                let others = [target]
                    .into_iter()
                    .chain(approved)
                    .chain(is_first.then_some(stop))
                    .find(|it| it.milestone == stop.milestone);
                let unproved = || {
                    Wait::new(
                        Reason::Milestone,
                        format!(
                            "it must stop at {stop} for the milestone {}, which its stage has not proved; approve that",
                            stop.milestone
                        ),
                    )
                };
                let stop = || others.map(|stop| Cow::Owned(stop.with_edits(target.edited)));
                proved.map(Cow::Borrowed).or_else(stop).ok_or_else(unproved)?
            }
            _ => Cow::Borrowed(target),
        }))
    }

    fn decide(
        &mut self,
        member: &Member<'a>,
        pass: &StagePass,
        stage: usize,
        editing: Option<&Editing>,
        alarm: &mut Alarm,
    ) -> (Option<Revision>, Action, Step) {
        let Member { cluster, running, .. } = *member;
        let action = action(member);
        if action == Action::None {
            return (
                None,
                action,
                running
                    .map_or(Step::Idle, |_| Step::Stop(Wait::new(Reason::Registry, "the cluster is decommissioned"))),
            );
        }
        let head = member.head.ok().map(|head| &head.revision);
        let target = Self::target(member, pass, alarm);
        let refusal = target.as_ref().err().cloned();
        let target = target.as_ref().ok().and_then(Option::as_deref);
        // Without a target, a cluster that has the newest revision needs nothing.
        let target = target.or(head.filter(|head| action == Action::Decommission || member.is_at(head)));
        let pending = target.filter(|target| action == Action::Decommission || !member.is_at(target));
        let is_same_here = |one: &Revision, other: &Revision| {
            one.id == other.id && member.hashes.at(one.edited) == member.hashes.at(other.edited)
        };
        let newer = head.filter(|head| target.is_none_or(|target| !is_same_here(head, target)));
        let desired = pending.or(newer).or(target).cloned();
        let calendar = self.calendar(member, pass, stage, pending, alarm);
        let haltable = if action == Action::Decommission { None } else { pending };

        let unadmitted = || {
            let nothing = Wait::new(Reason::Stage, "its stage has admitted nothing");
            refusal.clone().or(pass.admitting.clone()).unwrap_or(nothing)
        };
        let step = if cluster.is_blocked() {
            Step::Stop(Wait::new(Reason::Blocked, "the config item cluster_update_block is set"))
        } else if let Some(halt) = haltable.and_then(|target| pass.certain_halt_of(target)) {
            Step::Stop(halt)
        } else if let Some(running) = running {
            let is_wanted = pending.is_some_and(|target| running.version == member.version(target));
            let is_outdated = member.head.is_ok() && !is_wanted;
            match calendar {
                Ok(Some(freeze)) if freeze.reason == Reason::Freeze => Step::Stop(freeze),
                _ if is_outdated && pending.is_some() => Step::Preempt,
                _ if is_outdated => Step::Stop(unadmitted()),
                Ok(Some(window)) if has_overrun(running, pass, alarm) => Step::Stop(window),
                Ok(Some(_)) | Err(_) => Step::WindDown,
                Ok(None) => Step::Continue,
            }
        } else if let Some(fault) = member.head.err().or(calendar.as_ref().err().map(String::as_str)) {
            Step::Wait(Wait::new(Reason::Invalid, fault))
        } else if let Some(target) = pending {
            let closed = calendar.unwrap_or_default();
            let wait = closed.or_else(|| pass.halt_of(haltable?)).or_else(|| obstacle(member, target, editing, alarm));
            wait.map_or(Step::Start, Step::Wait)
        } else if newer.is_none() && refusal.is_none() {
            Step::Idle
        } else {
            Step::Wait(unadmitted())
        };
        let awaits_milestone = matches!(&step, Step::Wait(wait) if wait.reason == Reason::Milestone);
        let has_work = pending.or(newer).is_some() || awaits_milestone;
        (desired, if has_work { action } else { Action::None }, step)
    }

    /// Why the calendar allows no work now. A window that cannot be read is an error, also with nothing to do.
    fn calendar(
        &mut self,
        member: &Member<'a>,
        pass: &StagePass,
        stage: usize,
        target: Option<&Revision>,
        alarm: &mut Alarm,
    ) -> Result<Option<Wait>, String> {
        let item = member.cluster.item("maintenance_window");
        let has_windows = action(member) == Action::Update;
        let now = alarm.now;
        let gate = self.calendars.entry((stage, item, has_windows)).or_insert_with(|| {
            let own = item.map(calendar::windows).transpose()?;
            let freezes: Vec<&Freeze> = pass
                .input
                .policy
                .freezes
                .iter()
                .filter(|it| it.stages.is_empty() || it.stages.contains(&pass.stage.name))
                .collect();
            Ok(calendar::consult(
                if has_windows { own.as_ref().unwrap_or(&pass.stage.windows) } else { &[] },
                &freezes,
                now,
            ))
        });
        let gate = gate.clone()?;
        let Some(target) = target else { return Ok(None) };
        // A milestone on the way to the revision is part of getting there.
        let leads_to = |to: &Revision| {
            let is_stop = |head: &super::Head| {
                head.milestones.iter().any(|stop| stop.id == target.id) && head.route(target, to) != Route::Back
            };
            if to.id == target.id {
                member.hashes.at(to.edited) == member.hashes.at(target.edited)
            } else {
                member.head.is_ok_and(is_stop)
            }
        };
        let (change, wait) = match (self.input.orders.overridden(leads_to, &pass.stage.name, now), gate) {
            (Some(until), _) => (Some(until), None),
            (None, Opening::Open(until)) => (until, None),
            (None, Opening::Shut(wait)) => (wait.until, Some(wait)),
        };
        // A freeze that begins during a wind-down must stop it.
        let freezes = self.input.policy.freezes.iter().flat_map(|freeze| [freeze.from, freeze.until]);
        change.into_iter().chain(freezes).for_each(|moment| _ = alarm.reached(moment));
        Ok(wait)
    }
}

/// Its window has closed, and it has had its time to finish the drains that it had begun.
fn has_overrun(running: &Running, pass: &StagePass, alarm: &mut Alarm) -> bool {
    running.wound_down.is_some_and(|since| alarm.elapsed(since, pass.stage.window_overrun))
}

fn obstacle(member: &Member, to: &Revision, editing: Option<&Editing>, alarm: &mut Alarm) -> Option<Wait> {
    if let Some(hold) = member.hold {
        return Some(hold.clone());
    }
    if let Some((_, wait)) = editing.filter(|(proved, _)| *proved == to)
        && action(member) != Action::Decommission
        && !member.cluster.status.is_unfinished()
    {
        return Some(wait.clone());
    }
    let failure =
        member.failure.filter(|failure| failure.version == member.version(to) && !alarm.reached(failure.retry_at))?;
    Some(Wait::new(Reason::Backoff, format!("attempt {} failed", failure.attempts)).until(failure.retry_at))
}
