//! Puts the clusters in the order in which they are served, and shares the workers among them.

use std::collections::{BTreeMap, BTreeSet};

use super::dispatch::action;
use super::{Action, Decision, FleetInput, Member, Place, Step};
use crate::waiting::{Reason, Wait};

/// An update that has left its place still takes memory. With this many, no further one starts.
const MOST_SET_ASIDE: usize = 200;

/// Lower goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// An update that is halfway holds cordons and spare machines.
    is_fresh: bool,
    stage: usize,
    is_troubled: bool,
    /// How recent its revision is.
    recency: Option<usize>,
}

impl Rank {
    pub const LAST: Self = Self { is_fresh: true, stage: usize::MAX, is_troubled: true, recency: None };

    pub fn of(member: &Member, stage: usize, recency: Option<usize>) -> Self {
        let (is_halfway, is_troubled) = match member.running {
            Some(running) => (running.is_halfway, running.place != Place::Held && !running.is_halfway),
            None => (member.cluster.status.is_unfinished() && member.failure.is_none(), member.failure.is_some()),
        };
        Self { is_fresh: !is_halfway, stage, is_troubled, recency }
    }
}

#[derive(Default)]
pub struct Queue {
    pub decisions: Vec<(Rank, Decision)>,
    /// The stages that update one cluster at a time for now.
    pub awaiting_canary: BTreeSet<usize>,
}

impl Queue {
    /// Applies the limits of the stages and of the workers.
    pub fn finish(mut self, input: &FleetInput) -> Vec<Decision> {
        let FleetInput { members, policy, limits, .. } = *input;
        self.decisions.sort_by_cached_key(|(rank, decision)| {
            (*rank, members[decision.member].cluster.name(), &members[decision.member].cluster.id)
        });
        let place = |decision: &Decision| members[decision.member].running.map(|running| running.place);
        let mut sizes = BTreeMap::<usize, u32>::new();
        let mut busy = BTreeMap::<usize, u32>::new();
        let mut set_aside = 0;
        for (rank, decision) in &self.decisions {
            *sizes.entry(rank.stage).or_default() += u32::from(action(&members[decision.member]) != Action::None);
            *busy.entry(rank.stage).or_default() += u32::from(place(decision) == Some(Place::Held));
            set_aside += usize::from(place(decision).is_some_and(|place| place != Place::Held));
        }
        let mut free = limits.workers.saturating_sub(busy.values().sum::<u32>() as usize);
        for (rank, decision) in &mut self.decisions {
            let is_returning = place(decision) == Some(Place::Wanted);
            if decision.step != Step::Start
                && !(is_returning && matches!(decision.step, Step::Continue | Step::WindDown))
            {
                continue;
            }
            let stage = &policy.stages[rank.stage];
            let busy = busy.entry(rank.stage).or_default();
            let wait = match stage.max_concurrent.map(|amount| amount.rounded_down(sizes[&rank.stage]).max(1)) {
                _ if *busy > 0 && self.awaiting_canary.contains(&rank.stage) => {
                    Wait::new(Reason::Gate, "a registry edit goes to one cluster of the stage first")
                }
                Some(most) if *busy >= most => {
                    Wait::new(Reason::Concurrency, format!("stage {} updates {most} at a time", stage.name))
                }
                _ if free == 0 || !is_returning && set_aside >= MOST_SET_ASIDE => {
                    Wait::new(Reason::Worker, format!("--concurrent-updates allows {} at a time", limits.workers))
                }
                _ => {
                    *busy += 1;
                    free -= 1;
                    decision.gets_place = true;
                    continue;
                }
            };
            if !is_returning {
                decision.step = Step::Wait(wait);
            }
        }
        self.decisions.into_iter().map(|(_, decision)| decision).collect()
    }
}
