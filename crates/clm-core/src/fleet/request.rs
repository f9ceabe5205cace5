//! Turns what an operator asks for into an order that is bound to one exact revision, or refuses it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::rollback::{NoFallback, fallback, first_alike, is_same_for, within_milestone};
use super::{Clearance, FleetInput, Member, Order, StageState, Verb};
use crate::list_briefly;
use crate::time::{self, parse_duration};
use crate::version::Revision;
use crate::yaml::suggestion;

const SHORTEST_ID: usize = 7;
const LONGEST_TEXT: usize = 500;
/// How many of the releases before a halted one are kept with the halt.
const MOST_BEFORE: usize = 5;
const OVERRIDE: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Approve,
    Halt,
    Resume,
    Rollback,
    Override,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    /// Its id, or the start of it. A rollback may leave it out, and then means the stage's target.
    pub revision: Option<String>,
    pub stage: Option<String>,
    pub by: String,
    pub reason: String,
    /// These two are for an override.
    pub unproven: bool,
    pub duration: Option<String>,
    /// For a resume. The revision then stays halted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fixed_by: Option<String>,
    /// These two are for a rollback: where to, and whether windows and freezes are ignored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub now: bool,
}

/// The one release whose id starts with `id`. Of several with one id, it is the first of `among`.
fn named<'a>(id: &str, among: impl Iterator<Item = &'a Revision>) -> Result<Option<&'a Revision>, String> {
    if id.len() < SHORTEST_ID {
        return Err(format!("give at least {SHORTEST_ID} characters of the revision's id"));
    }
    let mut found = BTreeMap::new();
    for release in among.filter(|it| it.release_id().starts_with(id)) {
        found.entry(release.release_id()).or_insert(release);
    }
    if found.len() > 1 {
        return Err(format!("that could be {}; give the revision in full", list_briefly(found.keys())));
    }
    Ok(found.into_values().next())
}

/// What the earliest stage on the order's tracks had proved before the order's release, newest first.
fn released_before<'a>(order: &Order, input: &'a FleetInput) -> Vec<&'a Revision> {
    let all = || [input.stage_states].into_iter().chain(input.peers.iter().map(|peer| peer.stage_states));
    let mut stage_states = input.policy.stages.iter().flat_map(|stage| {
        all().flat_map(|stage_states| order.tracks.iter().filter_map(|track| stage_states.get(track)?.get(&stage.name)))
    });
    let Some(stage_state) = stage_states.find(|stage_state| !stage_state.proofs.is_empty()) else { return Vec::new() };
    let halted = &order.revision;
    let earlier =
        stage_state.proofs.iter().take_while(|proof| *proof != halted).filter(|it| it.edited <= halted.edited);
    earlier.collect::<Vec<_>>().into_iter().rev().collect()
}

/// Notes what the halted change is measured against.
fn bound_change(order: &mut Order, input: &FleetInput) {
    let before = released_before(order, input);
    let mut ids: Vec<String> = before.iter().map(|proof| proof.id.clone()).collect();
    ids.dedup();
    // A commit that edits the registry may change nothing else, and must not be taken for the commits before it.
    let has_edit = before.first().is_some_and(|newest| newest.edited != order.revision.edited);
    ids.truncate(if has_edit { 1 } else { MOST_BEFORE });
    order.before = Some(ids);
    // An operator who names a registry edit does not mean the commit that it was made on.
    order.since = match before.first() {
        newest if order.revision.name.is_some() => Some(order.revision.with_edits(newest.and_then(|it| it.edited))),
        newest => newest.copied().cloned(),
    };
}

/// The id of the registry edit that a stage asks an approval for, while it has this release of the same commit.
fn superseding_edit<'a>(release: &Revision, input: &'a FleetInput) -> Option<&'a str> {
    let stage_states = || input.stage_states.values().flat_map(BTreeMap::values);
    let has = |stage_state: &StageState, id: &str| stage_state.releases().any(|it| it.release_id() == id);
    let mut asked = stage_states().filter_map(|stage_state| {
        Some((stage_state, stage_state.asked.as_deref().filter(|id| !has(stage_state, id))?))
    });
    let is_later = |id: &str| {
        Request::known(input)
            .iter()
            .any(|(it, _)| it.release_id() == id && it.id == release.id && it.edited > release.edited)
    };
    let is_wanted = asked.clone().any(|(_, id)| id == release.release_id());
    asked
        .find(|(stage_state, id)| !is_wanted && stage_state.releases().any(|it| it == release) && is_later(id))
        .map(|(_, id)| id)
}

/// A halt that was given while the channel could not be fetched may have other registry edits under the same id. No
/// command can name it apart from a second halt, so a resume is for all of them.
fn repeated_for_same_id(resume: &Order, input: &FleetInput) -> Vec<Order> {
    let mut orders = vec![resume.clone()];
    for other in input.orders.0.iter().filter(|it| it.revision.release_id() == resume.revision.release_id()) {
        let is_new = orders.iter().all(|order| !order.revision.has_content_of(&other.revision));
        if is_new && input.orders.halt(&other.revision).is_some() {
            let at = time::after(resume.at, Duration::from_nanos(orders.len() as u64));
            orders.push(Order { revision: other.revision.clone(), at, ..resume.clone() });
        }
    }
    orders.split_off(1)
}

impl Request {
    /// Gives each known release with a track that it is on. Of those with one id, one that a stage asks for is first.
    fn known<'a>(input: &'a FleetInput) -> Vec<(&'a Revision, &'a str)> {
        let stage_states =
            [input.stage_states].into_iter().chain(input.peers.iter().map(|peer| peer.stage_states)).flatten();
        let stored = stage_states.flat_map(|(track, stage_states)| {
            stage_states.values().flat_map(StageState::releases).map(move |it| (it, track.as_str()))
        });
        let heads = input.members.iter().filter_map(|member| Some((&member.head.ok()?.revision, member.track)));
        let ordered =
            input.orders.0.iter().flat_map(|order| order.tracks.iter().map(|track| (&order.revision, track.as_str())));
        let is_asked = |release: &Revision, track: &str| {
            let mut stage_states = input.stage_states.get(track).into_iter().flat_map(BTreeMap::values);
            stage_states.any(|stage_state| stage_state.asked.as_deref() == Some(release.release_id()))
        };
        // An order that was given while the channel could not be fetched may have other edits under the same id.
        let in_play = stored.chain(heads).map(|found| (false, found));
        let mut known: Vec<_> = in_play.chain(ordered.map(|found| (true, found))).collect();
        known
            .sort_by_key(|(is_past, (it, track))| (it.release_id(), !is_asked(it, track), *is_past, it.edited, *track));
        known.dedup();
        known.into_iter().map(|(_, found)| found).collect()
    }

    /// Revisions whose first release no stage remembers. They get the registry as it is now, or as it was before the
    /// edits that were made on them.
    fn unreleased<'a>(input: &'a FleetInput, resolved: &[Revision], command: Command) -> Vec<(Revision, &'a str)> {
        let edited = input.members.iter().filter_map(|member| member.head.ok()?.revision.edited).max();
        let mut seen = BTreeMap::new();
        for member in input.members {
            let stops = member.head.iter().flat_map(|head| &head.milestones);
            seen.extend(stops.chain(member.current).map(|it| ((&it.id, member.track), it)));
        }
        if input.stage_states.len() == 1 || command == Command::Halt {
            for revision in resolved {
                if seen.keys().all(|(id, _)| **id != revision.id) {
                    seen.extend(input.stage_states.keys().map(|track| ((&revision.id, track.as_str()), revision)));
                }
            }
        }
        let known = Self::known(input);
        let release = |revision: &Revision| {
            let first_edit = known.iter().filter(|(it, _)| it.id == revision.id).filter_map(|(it, _)| it.edited).min();
            let before = first_edit.and_then(|at| at.checked_sub(Duration::from_nanos(1)).ok());
            Revision { name: None, ..revision.with_edits(before.or(edited)) }
        };
        seen.into_iter().map(|((_, track), revision)| (release(revision), track)).collect()
    }

    /// The release that the request is about, with its tracks.
    fn subject(
        &self,
        command: Command,
        input: &FleetInput,
        resolved: &[Revision],
    ) -> Result<(Revision, Vec<String>), String> {
        let unreleased = Self::unreleased(input, resolved, command);
        let mut among = Self::known(input);
        if command == Command::Resume {
            among.sort_by_key(|(it, _)| input.orders.halt(it).is_none());
        }
        let found = match self.revision.as_deref() {
            _ if command == Command::Rollback && self.stage.is_none() => {
                return Err("a rollback needs a stage".to_owned());
            }
            Some(id) => {
                if named(id, among.iter().map(|(it, _)| *it))?.is_none() {
                    among = unreleased.iter().map(|(it, track)| (it, *track)).collect();
                }
                named(id, among.iter().map(|(it, _)| *it))?
                    .ok_or("the controller knows no such revision; `clm status` shows the ones in play")?
            }
            None if command == Command::Rollback => {
                among = self
                    .stage_states(input)
                    .filter_map(|(track, stage_state)| Some((stage_state.target.as_ref()?, track)))
                    .collect();
                let ids: BTreeSet<&str> = among.iter().map(|(it, _)| it.release_id()).collect();
                if ids.len() > 1 {
                    return Err(format!("that could be {}; give the revision in full", list_briefly(ids)));
                }
                let (target, _) = *among.first().ok_or("that stage has no target to roll back from")?;
                target
            }
            None => return Err("an order needs a revision".to_owned()),
        };
        let same = among.iter().filter(|(it, _)| it.release_id() == found.release_id());
        let tracks: BTreeSet<&str> = same.map(|(_, track)| *track).collect();
        Ok((found.clone(), tracks.into_iter().map(str::to_owned).collect()))
    }

    /// Those of the request's stage, each with its track.
    fn stage_states<'a>(&self, input: &'a FleetInput) -> impl Iterator<Item = (&'a str, &'a StageState)> {
        input
            .stage_states
            .iter()
            .filter_map(|(track, stage_states)| Some((track.as_str(), stage_states.get(self.stage.as_ref()?)?)))
    }

    /// The rollback that this request only repeats, and where that leads. Taken afresh, it would halt the good release.
    fn repeated_rollback<'a>(&'a self, input: &'a FleetInput) -> Option<(&'a Order, &'a Revision)> {
        let stage = self.stage.as_ref()?;
        let is_meant = |id: &String, release: &Revision| release.release_id().starts_with(id.as_str());
        self.stage_states(input).filter_map(|(track, _)| input.orders.pin(track, stage)).find(|(pin, to)| {
            self.revision.as_ref().is_none_or(|id| is_meant(id, &pin.revision))
                && self.to.as_ref().is_none_or(|id| is_meant(id, to))
        })
    }

    /// Makes the order one that takes the stage back from the order's release.
    fn roll_back(&self, order: &mut Order, input: &FleetInput) -> Result<Verb, String> {
        let stage = input.policy.stages.iter().position(|stage| Some(&stage.name) == self.stage.as_ref());
        for (track, stage_state) in self.stage_states(input) {
            let is_in_stage = |member: &Member| member.track == track && input.policy.stage_of(member.cluster) == stage;
            let members: Vec<Member> = input.members.iter().copied().filter(is_in_stage).collect();
            let is_meant = |it: &&Revision| it.id == order.revision.id && is_same_for(&members, it, &order.revision);
            let Some(target) = stage_state.target.as_ref().filter(is_meant) else { continue };
            let to = self.destination(stage_state, &members, target, input);
            let to = to.map_err(|why| format!("the stage cannot be rolled back: {why}"))?;
            order.revision = first_alike(stage_state, &members, target).clone();
            order.tracks = vec![track.to_owned()];
            order.before = Some(vec![to.id.clone()]);
            order.since = Some(to.clone());
            return Ok(Verb::Rollback { to: to.clone() });
        }
        Err(format!("{} is not that stage's target", order.revision))
    }

    /// The order, and any that goes with it. `resolved` is what the config sources make of the request's names, for
    /// revisions that no poll has come across.
    pub fn orders(
        &self,
        command: Command,
        input: &FleetInput,
        resolved: &[Revision],
        now: Timestamp,
    ) -> Result<Vec<Order>, String> {
        let is_misplaced = self.fixed_by.is_some() && command != Command::Resume
            || (self.to.is_some() || self.now) && command != Command::Rollback;
        if is_misplaced {
            return Err("fixed_by is only for a resume, and to and now are only for a rollback".to_owned());
        }
        let order = self.order(command, input, resolved, now)?;
        let hurry = match &order.verb {
            Verb::Rollback { to } if self.now => Some(Order {
                verb: Verb::Override { until: time::after(now, OVERRIDE), unproven: false },
                revision: to.clone(),
                before: None,
                since: None,
                at: time::after(order.at, Duration::from_nanos(1)),
                ..order.clone()
            }),
            _ => None,
        };
        let repeats = if command == Command::Resume { repeated_for_same_id(&order, input) } else { Vec::new() };
        Ok([order].into_iter().chain(hurry).chain(repeats).collect())
    }

    fn fix(&self, id: &str, halt: &Order, input: &FleetInput, resolved: &[Revision]) -> Result<Verb, String> {
        if self.stage.is_some() {
            return Err("a fix holds in every stage; leave the stage out".to_owned());
        }
        let unreleased = Self::unreleased(input, resolved, Command::Halt);
        let known = Self::known(input).into_iter().map(|(revision, _)| revision);
        let fix = named(id, known.chain(unreleased.iter().map(|(revision, _)| revision)))?;
        let fix = fix.ok_or(format!("the controller knows no revision {id} yet"))?;
        if let Some(halt) = input.orders.halt(fix) {
            return Err(format!("{fix} cannot be the fix, since {halt}"));
        }
        // A branch that was reset has an older commit as its fix.
        let is_head = input.members.iter().any(|member| member.head.is_ok_and(|head| head.revision.id == fix.id));
        let halted = &halt.revision;
        if !is_head
            && fix.id != halted.id
            && input.lineage.follows(&fix.with_edits(halted.edited), halted) != Some(false)
        {
            return Err(format!("{fix} cannot be the fix, since it comes before {halted}"));
        }
        Ok(Verb::Fix { fixed_by: fix.clone(), is_revert: false })
    }

    fn destination<'a>(
        &self,
        stage_state: &'a StageState,
        members: &[Member],
        from: &Revision,
        input: &FleetInput,
    ) -> Result<&'a Revision, String> {
        let Some(id) = &self.to else {
            return fallback(stage_state, members, from, input).map_err(|lack| match lack {
                NoFallback::Unknown => "its history has yet to be read".to_owned(),
                NoFallback::Because(why) => why,
            });
        };
        let others = stage_state.proofs.iter().filter(|proof| !is_same_for(members, proof, from));
        let to = named(id, others)?.ok_or(format!("{id} is no other revision that it has proved"))?;
        match input.lineage.clearance(to) {
            Clearance::Halted(halt) => Err(format!("{to} must be resumed first, since {halt}")),
            _ => within_milestone(from, to),
        }
    }

    fn order(
        &self,
        command: Command,
        input: &FleetInput,
        resolved: &[Revision],
        now: Timestamp,
    ) -> Result<Order, String> {
        if [&self.by, &self.reason].iter().any(|text| text.trim().is_empty() || text.len() > LONGEST_TEXT) {
            return Err(format!("an order needs who gives it and why, each in up to {LONGEST_TEXT} bytes"));
        }
        let names = || input.policy.stages.iter().map(|stage| stage.name.as_str());
        if let Some(stage) = self.stage.as_deref().filter(|stage| names().all(|name| name != *stage)) {
            return Err(format!("there is no stage {stage:?}{}", suggestion(stage, names())));
        }
        let repeated = if command == Command::Rollback { self.repeated_rollback(input) } else { None };
        let (revision, tracks) = match repeated {
            Some((pin, to)) => (to.clone(), pin.tracks.clone()),
            None => self.subject(command, input, resolved)?,
        };
        let mut order = Order {
            stage: self.stage.clone(),
            tracks,
            by: self.by.clone(),
            reason: self.reason.clone(),
            ..Order::new(Verb::Halt, revision.clone(), input.orders.next_moment(now))
        };
        let (revision, halt) = (&revision, input.orders.halt(&revision));
        let is_for_first_stage = self.stage.as_deref() == names().next() || names().count() == 1;
        order.verb = match command {
            Command::Halt if self.stage.is_some() => {
                return Err("a halt holds in every stage; leave the stage out".to_owned());
            }
            Command::Halt => {
                bound_change(&mut order, input);
                Verb::Halt
            }
            Command::Resume => {
                let halt = halt.ok_or(format!("{revision} is neither halted nor rolled back"))?;
                self.fixed_by.as_ref().map_or(Ok(Verb::Resume), |id| self.fix(id, halt, input, resolved))?
            }
            Command::Approve | Command::Override if let Some(halt) = halt => {
                return Err(format!("it must be resumed first, since {halt}"));
            }
            Command::Approve | Command::Override
                if let held @ Clearance::Halted(_) = input.lineage.clearance_for(is_for_first_stage, revision) =>
            {
                return Err(input
                    .lineage
                    .wait(held, revision, Some(revision))
                    .map(|wait| wait.detail)
                    .unwrap_or_default());
            }
            Command::Approve if let Some(later) = superseding_edit(revision, input) => {
                return Err(format!(
                    "the stage has {revision} already, and waits with a registry edit; `clm approve {later:.12} --reason WHY` admits that"
                ));
            }
            Command::Approve => {
                let waiting = |name: &&str| {
                    input.stage_states.values().filter_map(|stage_states| stage_states.get(*name)).any(|stage_state| {
                        stage_state.asked.as_deref() == Some(revision.release_id())
                            && stage_state.target.as_ref() != Some(revision)
                    })
                };
                let manual: Vec<&str> = input
                    .policy
                    .stages
                    .iter()
                    .filter(|stage| stage.needs_approval)
                    .map(|stage| stage.name.as_str())
                    .collect();
                let only_manual = if manual.len() == 1 { Some(manual[0]) } else { None };
                let only = names().find(waiting).or(only_manual);
                order.stage =
                    Some(self.stage.as_deref().or(only).ok_or("say which stage it is approved for")?.to_owned());
                Verb::Approve
            }
            Command::Override => Verb::Override {
                until: time::after(now, self.duration.as_deref().map_or(Ok(OVERRIDE), parse_duration)?),
                unproven: self.unproven,
            },
            Command::Rollback if repeated.is_some() && self.now && halt.is_none() => {
                Verb::Override { until: time::after(now, OVERRIDE), unproven: false }
            }
            // If its destination has been halted since, the stage goes further back.
            Command::Rollback
                if let Some((pin, _)) = repeated
                    && halt.is_none() =>
            {
                return Err(format!(
                    "the stage is rolled back already, from {} to {revision}; add --now to go past its windows, or name \
                     {revision} to halt that too and go further back",
                    pin.revision
                ));
            }
            Command::Rollback => self.roll_back(&mut order, input)?,
        };
        Ok(order)
    }
}
