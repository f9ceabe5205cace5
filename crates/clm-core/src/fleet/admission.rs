//! Chooses a stage's target.

use jiff::Timestamp;

use super::milestones::Route;
use super::pass::StagePass;
use super::stage_state::remember;
use super::{Clearance, FleetDecision, Head, Member, Origin, Place, Verb};
use crate::time::Alarm;
use crate::version::{Revision, Version};
use crate::waiting::{Reason, Wait};

/// On a busy branch, "newest wins" would never finish anything. So a healthy candidate gives way this often, and
/// the one after that is seen through.
const MOST_SUPERSEDED: u32 = 2;

/// Who vouches for a stage's revisions.
enum Source<'a> {
    /// It is the first stage.
    Nobody,
    /// The stage before, on the same track.
    Commits(&'a StagePass<'a>),
    /// The stage before, on other tracks, where only the content can be the same. With the stage's own target.
    Trees(Vec<&'a StagePass<'a>>, Option<Revision>),
}

impl StagePass<'_> {
    /// It has verified the release's registry edits, or they change nothing in it.
    fn is_past_edits(&self, release: &Revision) -> bool {
        let proved = self.proofs().next().and_then(|proof| proof.edited);
        proved >= release.edited || self.shards.is_empty() && self.has_same_records(proved, release.edited)
    }
}

impl Source<'_> {
    fn has_proved(&self, revision: &Revision) -> bool {
        match self {
            Self::Nobody => true,
            Self::Commits(pass) => pass.proofs().any(|proof| proof == revision),
            Self::Trees(passes, _) => {
                self.knows_files(revision) && passes.iter().all(|pass| pass.is_past_edits(revision))
            }
        }
    }

    /// Its files were verified on another track, or it only adds a registry edit to the stage's target.
    fn knows_files(&self, revision: &Revision) -> bool {
        let Self::Trees(passes, target) = self else { return false };
        let is_edit = target.as_ref().is_some_and(|target| target.id == revision.id && target != revision);
        passes.iter().any(|pass| {
            // A squashed merge has the content of a halted change, and not its history.
            let is_clear = |proof: &Revision| {
                pass.input.orders.halt(proof).is_some() || pass.input.lineage.clearance(proof) == Clearance::Clear
            };
            is_edit || pass.proofs().any(|proof| proof.tree == revision.tree && is_clear(proof))
        })
    }

    /// The stage that has this content, or will come to it.
    fn trying(&self, revision: &Revision) -> Option<&StagePass<'_>> {
        let has = |pass: &&&StagePass| {
            pass.parts()
                .flatten()
                .filter_map(|stage_state| stage_state.target.as_ref())
                .chain(pass.head.map(|head| &head.revision))
                .any(|it| it.tree == revision.tree)
        };
        match self {
            Self::Nobody => None,
            Self::Commits(pass) => Some(pass),
            Self::Trees(passes, _) => {
                let behind = passes.iter().find(|pass| self.knows_files(revision) && !pass.is_past_edits(revision));
                behind.or(passes.iter().find(has)).copied()
            }
        }
    }
}

impl<'a> StagePass<'a> {
    fn source<'b>(&self, upstream: &'b [StagePass<'b>]) -> Source<'b> {
        let holding = || upstream.iter().filter(|pass| pass.holds_next());
        match holding().find(|pass| pass.track == self.track) {
            Some(pass) => Source::Commits(pass),
            None if self.is_first() || self.input.policy.implicit => Source::Nobody,
            None => Source::Trees(holding().collect(), self.state.target.clone()),
        }
    }

    /// Why a later stage waits for this stage.
    pub fn awaited(&self) -> Wait {
        let unheard = self
            .shards
            .iter()
            .any(Option::is_none)
            .then_some("another controller has clusters in it, and has not reported on them");
        let detail = match (unheard, &self.proving) {
            (Some(unheard), _) => unheard.to_owned(),
            (None, Some(wait)) => wait.detail.clone(),
            (None, None) if !self.lagging.is_empty() => {
                format!("{} must be updated first", crate::list_briefly(&self.lagging))
            }
            (None, None) => {
                self.admitting.as_ref().map_or("it has not proved the revision", |wait| &wait.detail).to_owned()
            }
        };
        let until = self.proving.as_ref().filter(|wait| wait.reason == Reason::Soak).and_then(|wait| wait.until);
        Wait { until, ..Wait::new(Reason::Stage, format!("stage {}: {detail}", self.stage.name)) }
    }

    pub fn admit(&mut self, upstream: &[StagePass], plan: &mut FleetDecision, alarm: &mut Alarm) {
        let orders = self.input.orders;
        let source = self.source(upstream);
        if let Some((order, pin)) = orders.pin(self.track, &self.stage.name) {
            let advice = self.input.lineage.advice(order, self.head.map(|head| &head.revision));
            let detail = format!("the stage is rolled back from {}; {advice}", order.revision);
            self.admitting = Some(Wait::new(Reason::Halt, detail));
            return self.state.aim(pin);
        }
        let Some(head) = self.head else { return };
        if matches!(source, Source::Trees(..)) {
            remember(&mut self.state.heads, head.revision.clone(), |_, _| false);
        }
        let offered = match &source {
            Source::Nobody => Some(&head.revision),
            Source::Commits(pass) => {
                let is_outrun = |proof: &Revision| self.state.outrun.iter().any(|id| id == proof.release_id());
                pass.proofs().next().filter(|proof| !is_outrun(proof))
            }
            // Nothing older than the target, which may be an approved fix.
            Source::Trees(..) => self
                .state
                .heads
                .iter()
                .rev()
                .find(|it| source.has_proved(it) || Some(*it) == self.state.target.as_ref()),
        };
        let offered = offered.cloned();
        let has_upstream = matches!(&source, Source::Trees(passes, _) if !passes.is_empty());
        let is_foreign = |revision: &Revision| has_upstream && source.trying(revision).is_none();
        // An approval of an earlier milestone is for a cluster that lags.
        let is_ahead =
            |revision: &Revision| self.state.proven().is_none_or(|proven| head.route(proven, revision) != Route::Back);
        let order = orders
            .admissions(self.track, &self.stage.name, alarm.now)
            .take_while(|order| Some(order.at) > self.state.obeyed)
            .find(|order| {
                self.clearance(&order.revision) == Clearance::Clear
                    && (order.verb != Verb::Approve
                        || is_ahead(&order.revision)
                            && (source.has_proved(&order.revision) || is_foreign(&order.revision)))
            });
        let leader = self
            .shards
            .iter()
            .flatten()
            .find(|(_, leads)| *leads)
            .and_then(|(stage_state, _)| stage_state.target.as_ref());

        // A blocked cluster does not count. But people block one that is failing, and must not thereby pass the
        // revision on.
        let mut earlier = upstream
            .iter()
            .filter(|pass| pass.track == self.track && matches!(source, Source::Nobody))
            .flat_map(|pass| &pass.members);
        let is_head = |version: &str| Version::revision_of(version) == head.revision.id;
        let abandoned = earlier.find(|Member { cluster, running, .. }| {
            let began = is_head(&cluster.status.next_version)
                || running.is_some_and(|it| it.version.revision == head.revision.id);
            began && cluster.is_blocked() && !is_head(&cluster.status.current_version)
        });

        let outcome = match (leader, order, &offered) {
            (Some(theirs), ..) => Ok(theirs.clone()),
            (_, Some(order), _) => self.on_the_way(&order.revision, head, &source, order.verb != Verb::Approve),
            _ if let Some(Member { cluster, .. }) = abandoned => {
                let detail =
                    format!("{} was blocked halfway to {}; unblock it, or commit again", cluster.name(), head.revision);
                Err(Some(Wait::new(Reason::Stage, detail)))
            }
            (.., Some(offered)) if Some(offered) != self.state.target.as_ref() => {
                self.consider(offered, head, &source, alarm)
            }
            _ => Err(None),
        };
        let obstacle = outcome.map(|next| self.take_target(&next)).err().flatten();
        if let Some(order) = order.filter(|order| self.state.target.as_ref() == Some(&order.revision)) {
            self.state.obeyed = Some(order.at);
            self.state.superseded = MOST_SUPERSEDED;
            self.state.outrun = match &source {
                Source::Commits(pass) if !source.has_proved(&order.revision) => {
                    let theirs = pass
                        .parts()
                        .flatten()
                        .flat_map(|stage_state| stage_state.target.iter().chain(stage_state.proven()));
                    theirs.filter(|it| **it != order.revision).map(|it| it.release_id().to_owned()).collect()
                }
                _ => Vec::new(),
            };
        }
        let newest = Some(&head.revision).filter(|newest| Some(*newest) != self.state.target.as_ref());
        let obstacle = match (obstacle, self.inherited_halt(&head.revision, &source)) {
            (Some(wait), _) if wait.reason == Reason::Approval => Some(wait),
            (obstacle, inherited) => inherited.or(obstacle),
        };
        self.admitting = obstacle.or_else(|| {
            newest.map(|newest| match source.trying(newest) {
                _ if source.has_proved(newest) => {
                    Wait::new(Reason::Candidate, "the revision before it is being seen through")
                }
                Some(pass) => pass.awaited(),
                None if has_upstream => Wait::new(
                    Reason::Approval,
                    format!(
                        "no earlier stage has run the content of {newest}; `clm approve {} --reason WHY` admits it",
                        newest.argument()
                    ),
                ),
                None => {
                    Wait::new(Reason::Stage, "the stage before matches no cluster that counts, and so blocks this one")
                }
            })
        });

        let wanted = if self.stage.needs_approval {
            offered.as_ref().filter(|it| Some(*it) != self.state.target.as_ref()).or(newest)
        } else {
            newest
        };
        let Some((wait, wanted)) = self.admitting.as_ref().filter(|wait| wait.reason == Reason::Approval).zip(wanted)
        else {
            return;
        };
        self.awaiting_approval = Some(wanted.release_id().to_owned());
        if self.state.asked != self.awaiting_approval {
            let text = format!("stage {} waits: {}", self.stage.name, wait.detail);
            plan.notices.push(self.notice("approval", wanted, text));
            self.state.asked.clone_from(&self.awaiting_approval);
        }
    }

    fn take_target(&mut self, next: &Revision) {
        if self.state.target.as_ref().is_some_and(|target| self.is_alike(target, next)) {
            self.state.carry_over(next);
        } else {
            self.state.aim(next);
        }
    }

    /// An edit may have touched a cluster whose record cannot be read.
    fn unread_record(&self) -> Option<Wait> {
        let is_unread = |it: &&Member| it.head.is_err() || it.hold.is_some_and(|hold| hold.reason == Reason::Registry);
        let member = self.counted.iter().find(is_unread)?;
        Some(Wait::new(Reason::Stage, format!("the record of {} cannot be read", member.cluster.name())))
    }

    /// An edit of other clusters is no reason to try a halted target again.
    fn halt_of_alike(&self, target: &Revision, offered: &Revision) -> Option<Wait> {
        let halt = self.input.orders.halt(target)?;
        if self.state.is_proved() {
            return None;
        }
        let stands = match halt.origin {
            Origin::Automatic => !self.state.verification.failed.is_empty(),
            Origin::Operator => self.input.lineage.clearance(offered) != Clearance::Clear,
        };
        let is_same = target.tree == offered.tree && self.has_same_records(target.edited, offered.edited);
        // Asked in either case. Asking records any open question about the target.
        let wait = self.halt_of(target);
        if is_same && stands { wait } else { None }
    }

    /// Says how to go on, as soon as the head has a halted change.
    fn inherited_halt(&self, head: &Revision, source: &Source) -> Option<Wait> {
        if self.input.orders.halt(head).is_some() {
            return None;
        }
        self.certain_halt_of(head).or_else(|| {
            let Source::Trees(passes, _) = source else { return None };
            let proof = passes.iter().flat_map(|pass| pass.proofs()).find(|proof| proof.tree == head.tree)?;
            self.input.lineage.wait(self.input.lineage.clearance(proof), proof, Some(proof))
        })
    }

    /// An override is for one revision. One that took its place would have to wait for the window, with clusters
    /// halfway.
    fn is_seeing_override_through(&self, next: &Revision, now: Timestamp) -> bool {
        let is_overridden = |revision: &Revision| {
            self.input.orders.overridden(|to| self.is_alike(to, revision), &self.stage.name, now).is_some()
        };
        self.state.target.as_ref().is_some_and(|target| {
            is_overridden(target)
                && !is_overridden(next)
                && self.members.iter().any(|member| member.takes_updates() && !member.is_at(target))
                && !self.is_failing(target)
        })
    }

    /// What to admit of a revision that nobody has ordered, or why not.
    fn consider(
        &mut self,
        offered: &Revision,
        head: &Head,
        source: &Source,
        alarm: &mut Alarm,
    ) -> Result<Revision, Option<Wait>> {
        if let Some(wait) = self.halt_of(offered) {
            return Err(Some(wait));
        }
        if let Some(target) = &self.state.target {
            if let Some(wait) = self.halt_of_alike(target, offered) {
                return Err(Some(wait));
            }
            if self.is_alike(target, offered) {
                return self.unread_record().map_or(Ok(offered.clone()), |wait| Err(Some(wait)));
            }
        }
        let has_it = self.state.holds_next && self.counted.iter().all(|member| member.has(offered));
        if self.stage.needs_approval && !has_it {
            return Err(Some(Wait::new(
                Reason::Approval,
                format!(
                    "{offered} needs `clm approve {} --stage {} --reason WHY`",
                    offered.argument(),
                    self.stage.name
                ),
            )));
        }
        let next = self.on_the_way(offered, head, source, false)?;
        let is_under_way = self.state.target.as_ref().is_some_and(|target| self.is_under_way(target, alarm));
        if Some(&next) == self.state.target.as_ref() {
            return Err(Some(Wait::new(Reason::Milestone, format!("the milestone {} comes first", next.milestone))));
        }
        if self.is_seeing_override_through(&next, alarm.now) {
            return Err(Some(Wait::new(Reason::Candidate, "the overridden revision before it is being seen through")));
        }
        if is_under_way && self.state.superseded >= MOST_SUPERSEDED {
            return Err(Some(Wait::new(Reason::Candidate, "the revision before it is being seen through")));
        }
        self.state.superseded = if self.is_finished() { 0 } else { self.state.superseded + u32::from(is_under_way) };
        Ok(next)
    }

    /// The next milestone on the way to a revision, or else the revision itself.
    fn on_the_way(
        &self,
        to: &Revision,
        head: &Head,
        source: &Source,
        is_overridden: bool,
    ) -> Result<Revision, Option<Wait>> {
        let Some(from) = self.state.proven().or(self.earliest_base(head)) else { return Ok(to.clone()) };
        let stop = match head.route(from, to) {
            Route::Direct => return Ok(to.clone()),
            Route::Back if is_overridden => return Ok(to.clone()),
            Route::Back => {
                return Err(Some(Wait::new(
                    Reason::Milestone,
                    format!("{to} would go back across the milestone {}", from.milestone),
                )));
            }
            Route::Via(stop) => &if stop.id == to.id { to.clone() } else { stop.with_edits(to.edited) },
        };
        // A milestone's own commit may be bad. A later one with the same milestone then stands in for it.
        let is_alike = |it: &&Revision| it.milestone == stop.milestone && self.certain_halt_of(it).is_none();
        let tried = self.state.target.as_ref().filter(|target| target.milestone == stop.milestone);
        let proofs: Vec<&Revision> =
            if let Source::Commits(pass) = source { pass.proofs().collect() } else { Vec::new() };
        let untried = [stop]
            .into_iter()
            .chain(proofs.into_iter().rev())
            .chain(&self.state.heads)
            .filter(|it| tried.is_none() && (is_overridden || source.has_proved(it)));
        let next = tried
            .filter(|tried| !self.is_failing(tried))
            .into_iter()
            .chain(untried)
            .chain([to])
            .chain(tried)
            .find(is_alike);
        next.cloned().ok_or_else(|| {
            Some(Wait::new(
                Reason::Milestone,
                format!("no good revision of the milestone {} is known to stop at; approve one", stop.milestone),
            ))
        })
    }

    /// Before its first proof, a stage stands where the cluster that is furthest behind does.
    fn earliest_base(&self, head: &Head) -> Option<&'a Revision> {
        let currents = self.counted.iter().filter_map(|member| member.current);
        currents.reduce(
            |earliest, other| if matches!(head.route(other, earliest), Route::Via(_)) { other } else { earliest },
        )
    }

    fn is_finished(&self) -> bool {
        let Some(target) = &self.state.target else { return true };
        let is_ours_done = if self.state.holds_next {
            self.state.is_proved()
        } else {
            self.members.iter().filter(|member| member.takes_updates()).all(|member| member.is_at(target))
        };
        is_ours_done && self.shards.iter().flatten().all(|(stage_state, _)| stage_state.proofs.contains(target))
    }

    fn is_failing(&self, target: &Revision) -> bool {
        let has_failed = |member: &Member| {
            member.takes_updates()
                && (member.head.is_err()
                    || member.failure.is_some_and(|it| member.is_of(&it.version, target))
                    || member.stall.is_some_and(|stall| stall.release == target.release_id()))
        };
        let tolerated = if self.input.policy.implicit { 0 } else { self.budget() };
        let has_setbacks = self
            .parts()
            .flatten()
            .any(|stage_state| stage_state.target.as_ref() == Some(target) && stage_state.verification.setbacks > 0);
        self.certain_halt_of(target).is_some()
            || has_setbacks
            || self.members.iter().filter(|member| has_failed(member)).count() > tolerated
    }

    /// Begun, not finished, and neither failing nor stuck.
    fn is_under_way(&self, target: &Revision, alarm: &mut Alarm) -> bool {
        let members = || self.members.iter().filter(|member| member.takes_updates());
        let begun = members().any(|member| {
            member.running.is_some()
                || member.has_got(target)
                || member.is_of(&Version::parse(&member.cluster.status.next_version), target)
        });
        // What would free it may be in the newer release.
        let is_blocked =
            members().filter_map(|member| member.running).any(|it| it.is_halfway && it.place != Place::Held);
        let mut last_moves = members()
            .filter_map(|member| member.running)
            .map(|running| running.last_step)
            .chain(self.parts().flatten().filter_map(|stage_state| stage_state.verification.ill_since));
        begun
            && !is_blocked
            && !self.is_finished()
            && !self.is_failing(target)
            && !last_moves.any(|at| alarm.elapsed(at, self.input.limits.stuck_after))
    }
}
