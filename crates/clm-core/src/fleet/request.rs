//! Turns what an operator asks for into an order that is bound to one exact revision, or refuses it.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Clearance, FleetInput, Order, StageState, Verb};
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

pub enum NoFallback {
    /// The history of a candidate has yet to be looked at.
    Unknown,
    Because(String),
}

/// The revision that a lane goes back to from `from`.
pub fn fallback<'a>(lane: &'a StageState, from: &Revision, view: &FleetInput) -> Result<&'a Revision, NoFallback> {
    for to in lane.proofs.iter().rev().filter(|proof| proof.tree != from.tree && !view.orders.was_ever_halted(proof)) {
        match view.lineage.clearance(to) {
            Clearance::Unknown => return Err(NoFallback::Unknown),
            Clearance::Halted(_) => {}
            Clearance::Clear => return within_milestone(from, to).map_err(NoFallback::Because),
        }
    }
    Err(NoFallback::Because("it has proved no other revision that was never halted; name one with --to".to_owned()))
}

fn within_milestone<'a>(from: &Revision, to: &'a Revision) -> Result<&'a Revision, String> {
    if to.milestone == from.milestone {
        Ok(to)
    } else {
        Err(format!("{to} is on the other side of the milestone {}", from.milestone))
    }
}

/// The one revision whose id starts with `id`.
fn named<'a>(id: &str, among: impl Iterator<Item = &'a Revision>) -> Result<Option<&'a Revision>, String> {
    if id.len() < SHORTEST_ID {
        return Err(format!("give at least {SHORTEST_ID} characters of the revision's id"));
    }
    let found: BTreeMap<&String, &Revision> = among.filter(|it| it.id.starts_with(id)).map(|it| (&it.id, it)).collect();
    if found.len() > 1 {
        return Err(format!("that could be {}; give the revision in full", list_briefly(found.keys())));
    }
    Ok(found.into_values().next())
}

/// What the earliest stage on the order's tracks had proved before the order's revision.
fn released_before(order: &Order, view: &FleetInput) -> Vec<String> {
    let all = || [view.lanes].into_iter().chain(view.peers.iter().map(|peer| peer.lanes));
    let mut lanes = view.policy.stages.iter().flat_map(|stage| {
        all().flat_map(|lanes| order.tracks.iter().filter_map(|track| lanes.get(track)?.get(&stage.name)))
    });
    let Some(lane) = lanes.find(|lane| !lane.proofs.is_empty()) else { return Vec::new() };
    let earlier: Vec<&Revision> = lane.proofs.iter().take_while(|proof| **proof != order.revision).collect();
    earlier.iter().rev().take(MOST_BEFORE).map(|proof| proof.id.clone()).collect()
}

impl Request {
    /// Gives each known revision with a track that it is on.
    fn known<'a>(view: &'a FleetInput) -> Vec<(&'a Revision, &'a str)> {
        let lanes = [view.lanes].into_iter().chain(view.peers.iter().map(|peer| peer.lanes)).flatten();
        let stored = lanes.flat_map(|(track, lanes)| {
            lanes
                .values()
                .flat_map(|lane| lane.target.iter().chain(&lane.proofs).chain(&lane.heads))
                .map(move |it| (it, track.as_str()))
        });
        let heads = view.members.iter().flat_map(|member| {
            let head = member.head.iter().flat_map(|head| [&head.revision].into_iter().chain(&head.milestones));
            head.chain(member.current).map(|it| (it, member.track))
        });
        let ordered =
            view.orders.0.iter().flat_map(|order| order.tracks.iter().map(|track| (&order.revision, track.as_str())));
        let mut known: Vec<_> = stored.chain(heads).chain(ordered).collect();
        known.sort_by_key(|(revision, track)| (&revision.id, *track));
        known.dedup();
        known
    }

    /// The order, and any that goes with it. `resolved` is what the config sources make of the request's names, for
    /// revisions that no poll has come across.
    pub fn orders(
        &self,
        command: Command,
        view: &FleetInput,
        resolved: &[Revision],
        now: Timestamp,
    ) -> Result<Vec<Order>, String> {
        let is_misplaced = self.fixed_by.is_some() && command != Command::Resume
            || (self.to.is_some() || self.now) && command != Command::Rollback;
        if is_misplaced {
            return Err("fixed_by is only for a resume, and to and now are only for a rollback".to_owned());
        }
        let order = self.order(command, view, resolved, now)?;
        let hurry = match &order.verb {
            Verb::Rollback { to } if self.now => Some(Order {
                verb: Verb::Override { until: time::after(now, OVERRIDE), unproven: false },
                revision: to.clone(),
                before: None,
                at: time::after(order.at, Duration::from_nanos(1)),
                ..order.clone()
            }),
            _ => None,
        };
        Ok([order].into_iter().chain(hurry).collect())
    }

    fn fix(&self, id: &str, view: &FleetInput, resolved: &[Revision]) -> Result<Verb, String> {
        if self.stage.is_some() {
            return Err("a fix holds in every stage; leave the stage out".to_owned());
        }
        let known = Self::known(view).into_iter().map(|(revision, _)| revision);
        let fix = named(id, known.chain(resolved))?.ok_or(format!("the controller knows no revision {id} yet"))?;
        match view.orders.halt(fix) {
            Some(halt) => Err(format!("{fix} cannot be the fix, since {halt}")),
            None => Ok(Verb::Fix { fixed_by: fix.clone(), is_revert: false }),
        }
    }

    fn destination<'a>(
        &self,
        lane: &'a StageState,
        from: &Revision,
        view: &FleetInput,
    ) -> Result<&'a Revision, String> {
        let Some(id) = &self.to else {
            return fallback(lane, from, view).map_err(|lack| match lack {
                NoFallback::Unknown => "its history has yet to be read".to_owned(),
                NoFallback::Because(why) => why,
            });
        };
        let others = lane.proofs.iter().filter(|proof| proof.tree != from.tree);
        let to = named(id, others)?.ok_or(format!("{id} is no other revision that it has proved"))?;
        match view.lineage.clearance(to) {
            Clearance::Halted(halt) => Err(format!("{to} must be resumed first, since {halt}")),
            _ => within_milestone(from, to),
        }
    }

    fn order(
        &self,
        command: Command,
        view: &FleetInput,
        resolved: &[Revision],
        now: Timestamp,
    ) -> Result<Order, String> {
        if [&self.by, &self.reason].iter().any(|text| text.trim().is_empty() || text.len() > LONGEST_TEXT) {
            return Err(format!("an order needs who gives it and why, each in up to {LONGEST_TEXT} bytes"));
        }
        let names = || view.policy.stages.iter().map(|stage| stage.name.as_str());
        if let Some(stage) = self.stage.as_deref().filter(|stage| names().all(|name| name != *stage)) {
            return Err(format!("there is no stage {stage:?}{}", suggestion(stage, names())));
        }
        let lanes: Vec<(&String, &StageState)> =
            view.lanes.iter().filter_map(|(track, lanes)| Some((track, lanes.get(self.stage.as_ref()?)?))).collect();
        let mut found: Vec<(&Revision, &str)> = match self.revision.as_deref() {
            Some(id) if id.len() < SHORTEST_ID => {
                return Err(format!("give at least {SHORTEST_ID} characters of the revision's id"));
            }
            Some(id) => Self::known(view).into_iter().filter(|(revision, _)| revision.id.starts_with(id)).collect(),
            None if command == Command::Rollback => {
                lanes.iter().filter_map(|(track, lane)| Some((lane.target.as_ref()?, track.as_str()))).collect()
            }
            None => return Err("an order needs a revision".to_owned()),
        };
        if let Some(resolved) = resolved
            .iter()
            .find(|it| found.is_empty() && self.revision.as_ref().is_some_and(|id| it.id.starts_with(id)))
        {
            found = view
                .lanes
                .keys()
                .filter(|_| view.lanes.len() == 1 || command == Command::Halt)
                .map(|track| (resolved, track.as_str()))
                .collect::<Vec<_>>();
        }
        let revision = match &found[..] {
            _ if command == Command::Rollback && self.stage.is_none() => {
                return Err("a rollback needs a stage".to_owned());
            }
            [(first, _), rest @ ..] if rest.iter().all(|(other, _)| other.id == first.id) => (*first).clone(),
            [] if self.revision.is_none() => return Err("that stage has no target to roll back from".to_owned()),
            [] => return Err("the controller knows no such revision; `clm status` shows the ones in play".to_owned()),
            _ => {
                return Err(format!(
                    "that could be {}; give the revision in full",
                    list_briefly(found.iter().map(|(it, _)| &it.id))
                ));
            }
        };
        let mut order = Order {
            stage: self.stage.clone(),
            tracks: found.iter().map(|(_, track)| (*track).to_owned()).collect(),
            by: self.by.clone(),
            reason: self.reason.clone(),
            ..Order::new(Verb::Halt, revision, view.orders.next_moment(now))
        };
        let (revision, halt) = (&order.revision, view.orders.halt(&order.revision));
        let is_for_first_stage = self.stage.as_deref() == names().next() || names().count() == 1;
        order.verb = match command {
            Command::Halt if self.stage.is_some() => {
                return Err("a halt holds in every stage; leave the stage out".to_owned());
            }
            Command::Halt => {
                order.before = Some(released_before(&order, view));
                Verb::Halt
            }
            Command::Resume if halt.is_none() => return Err(format!("{revision} is neither halted nor rolled back")),
            Command::Resume if let Some(id) = &self.fixed_by => self.fix(id, view, resolved)?,
            Command::Resume => Verb::Resume,
            Command::Approve | Command::Override if let Some(halt) = halt => {
                return Err(format!("it must be resumed first, since {halt}"));
            }
            Command::Approve | Command::Override
                if let held @ Clearance::Halted(_) = view.lineage.clearance_for(is_for_first_stage, revision) =>
            {
                return Err(view
                    .lineage
                    .wait(held, revision, Some(revision))
                    .map(|wait| wait.detail)
                    .unwrap_or_default());
            }
            Command::Approve => {
                let waiting = |name: &&str| {
                    view.lanes
                        .values()
                        .filter_map(|lanes| lanes.get(*name))
                        .any(|lane| lane.asked.as_ref() == Some(&revision.id) && lane.target.as_ref() != Some(revision))
                };
                let manual: Vec<&str> = view
                    .policy
                    .stages
                    .iter()
                    .filter(|stage| stage.needs_approval)
                    .map(|stage| stage.name.as_str())
                    .collect();
                let only = names().find(waiting).or(manual.first().copied().filter(|_| manual.len() == 1));
                order.stage =
                    Some(self.stage.as_deref().or(only).ok_or("say which stage it is approved for")?.to_owned());
                Verb::Approve
            }
            Command::Override => Verb::Override {
                until: time::after(now, self.duration.as_deref().map_or(Ok(OVERRIDE), parse_duration)?),
                unproven: self.unproven,
            },
            Command::Rollback => {
                let (track, lane) = lanes
                    .iter()
                    .find(|(_, lane)| lane.target.as_ref() == Some(revision))
                    .ok_or(format!("{revision} is not that stage's target"))?;
                order.tracks = vec![(*track).clone()];
                let to = self.destination(lane, revision, view);
                let to = to.map_err(|why| format!("the stage cannot be rolled back: {why}"))?;
                order.before = Some(vec![to.id.clone()]);
                Verb::Rollback { to: to.clone() }
            }
        };
        Ok(order)
    }
}
