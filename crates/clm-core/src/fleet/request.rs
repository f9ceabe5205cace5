//! Turns what an operator asks for into an order that is bound to one exact revision, or refuses it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{FleetInput, Order, Orders, StageState, Verb};
use crate::list_briefly;
use crate::time::{self, parse_duration};
use crate::version::Revision;
use crate::yaml::suggestion;

const SHORTEST_ID: usize = 7;
const LONGEST_TEXT: usize = 500;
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
}

/// The revision that a lane goes back to from `from`.
pub fn fallback<'a>(lane: &'a StageState, from: &Revision, orders: &Orders) -> Result<&'a Revision, String> {
    let is_good = |proof: &&Revision| proof.tree != from.tree && orders.halt(proof).is_none();
    let to = lane.proofs.iter().rev().find(is_good).ok_or("it has proved no other revision to go back to")?;
    if to.milestone == from.milestone {
        Ok(to)
    } else {
        Err(format!("{to} is on the other side of the milestone {}", from.milestone))
    }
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

    /// `resolved` is what the config source makes of the revision's name, for one that no poll has come across.
    pub fn order(
        &self,
        command: Command,
        view: &FleetInput,
        resolved: Option<&Revision>,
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
        if let Some(resolved) =
            resolved.filter(|it| found.is_empty() && self.revision.as_ref().is_some_and(|id| it.id.starts_with(id)))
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
            verb: Verb::Halt,
            stage: self.stage.clone(),
            tracks: found.iter().map(|(_, track)| (*track).to_owned()).collect(),
            by: self.by.clone(),
            reason: self.reason.clone(),
            at: view.orders.next_moment(now),
            revision,
        };
        let (revision, halt) = (&order.revision, view.orders.halt(&order.revision));
        order.verb = match command {
            Command::Halt if self.stage.is_some() => {
                return Err("a halt holds in every stage; leave the stage out".to_owned());
            }
            Command::Halt => Verb::Halt,
            Command::Resume if halt.is_none() => return Err(format!("{revision} is neither halted nor rolled back")),
            Command::Resume => Verb::Resume,
            Command::Approve | Command::Override if let Some(halt) = halt => {
                return Err(format!("it must be resumed first, since {halt}"));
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
                Verb::Rollback {
                    to: fallback(lane, revision, view.orders)
                        .map_err(|why| format!("the stage cannot be rolled back: {why}"))?
                        .clone(),
                }
            }
        };
        Ok(order)
    }
}
