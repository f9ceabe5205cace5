//! The planner for a pool that is one or more Auto Scaling groups.
//!
//! Everything that must be undone is read from the groups' ledgers and the Nodes' marks, so any process can carry on
//! from any other.

mod editor;
mod group;
mod pass;
mod pool_machines;
mod retire;
mod size;
mod writes;
mod zones;

use std::collections::BTreeMap;

use jiff::Timestamp;

pub use group::{Balancing, Group, GroupChange, Instance, Intent, Ledger, Market, Moved, Process};
pub use writes::OwnWrites;

use super::go_clm::Delegation;
use super::queue::QueueMemory;
use super::{NodeIndex, PoolContext, PoolDecision, PoolMember, PoolPlanner, Spares};
use crate::settings::RollSettings;

#[derive(Debug, Default)]
pub struct GroupPlanner {
    pub groups: Vec<Group>,
    /// The template's `MaxSize`, by logical id.
    pub limits: BTreeMap<String, u32>,
    /// For each group by name, the steps of the last decision. They are taken in order, and before its patches.
    pub changes: Vec<(String, Vec<GroupChange>)>,
    memory: GroupMemory,
    queue: QueueMemory,
}

impl PoolPlanner for GroupPlanner {
    fn members(&self, _nodes: &NodeIndex) -> Vec<PoolMember> {
        let mut instances: Vec<&Instance> = self.groups.iter().flat_map(|group| &group.instances).collect();
        instances.sort_by_key(|instance| instance.launched);
        instances
            .into_iter()
            .map(|it| PoolMember { id: it.id.clone(), zone: it.zone.clone(), is_old: !it.current })
            .collect()
    }

    fn spares(&self, settings: &RollSettings) -> Spares {
        if settings.max_surge.is_zero() { Spares::None } else { Spares::InAdvance }
    }

    fn plan(&mut self, context: &PoolContext) -> PoolDecision {
        let pool = Pool { context, groups: &self.groups, limits: &self.limits };
        let (decision, changes) = pass::GroupPass::new(pool, &mut self.memory, &mut self.queue).run();
        self.changes = changes;
        decision
    }
}

/// What one pass goes by.
#[derive(Clone, Copy)]
struct Pool<'a> {
    context: &'a PoolContext<'a>,
    groups: &'a [Group],
    limits: &'a BTreeMap<String, u32>,
}

impl Pool<'_> {
    fn limit(&self, group: &Group) -> Option<u32> {
        self.limits.get(&group.logical_id).copied()
    }
}

/// Losing it makes a wait start again, or leaves it to the pool's volumes alone to tell which zones it must keep.
#[derive(Debug, Default)]
struct GroupMemory {
    progress: Option<Progress>,
    delegation: Delegation,
    /// When each wait was first seen, by what it is for.
    since: BTreeMap<(Timer, String), Timestamp>,
    /// The last attempt to even out each group's zones, by the group's position.
    evening_out: BTreeMap<usize, EveningOut>,
    zones: zones::HeldZones,
    /// How often each termination was asked for, and never happened.
    abandoned: BTreeMap<String, u32>,
    /// The pool has had machines to replace.
    rolling: bool,
}

/// The best that the pool has reached so far, and when it last improved.
#[derive(Debug, Clone, Copy)]
struct Progress {
    fewest_old: u32,
    most_ready: u32,
    since: Timestamp,
}

#[derive(Debug, Clone, Copy)]
struct EveningOut {
    /// The sum of the squares of the zones' sizes. It is lowest when they are even.
    unevenness: u32,
    has_surged: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Deregistration,
    Intent,
    Suspension,
}

impl GroupMemory {
    fn since(&mut self, timer: Timer, subject: &str, now: Timestamp) -> Timestamp {
        *self.since.entry((timer, subject.to_owned())).or_insert(now)
    }

    fn forget(&mut self, timer: Timer, subject: &str) {
        self.since.remove(&(timer, subject.to_owned()));
    }
}
