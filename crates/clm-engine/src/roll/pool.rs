//! One pool in a roll: reading its groups, and changing them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clm_core::drain::Report;
use clm_core::node::Node;
use clm_core::pool::{self, Goal, Group, GroupChange, Intent, Ledger, Memory, Outcome, Plan, View};
use clm_core::settings::{DrainSettings, RollSettings};
use clm_core::waiting::Wait;
use clm_core::{Strings, marks, time};
use jiff::Timestamp;

use crate::Task;
use crate::board::Happening;
use crate::ports::{Error, Groups, Kind, Result};

/// Groups cannot be watched. They are read often just after a change, and then less and less.
const SHORTEST_POLL: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_secs(15);
/// A ledger that still differs from what was written, after this long, has been changed by someone else.
const STALENESS: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct PoolOrder {
    pub name: String,
    pub goal: Goal,
    pub settings: RollSettings,
    pub drain: DrainSettings,
    /// The names of its groups, by logical id.
    pub groups: Strings,
    /// `MaxSize`, by logical id.
    pub limits: BTreeMap<String, u32>,
    /// `clm-agent` drains and terminates its nodes.
    pub by_agent: bool,
}

#[derive(Clone)]
pub struct Pool {
    pub order: PoolOrder,
    pub groups: Vec<Group>,
    memory: Memory,
    pub next_read: Timestamp,
    pause: Duration,
    /// The last ledger written to each group, and when.
    written: BTreeMap<String, (Ledger, Timestamp)>,
    /// A read may go on listing these for a while.
    terminated: BTreeSet<String>,
    confirmed: bool,
    done: bool,
    /// It has machines left to replace, besides this process's own.
    busy: bool,
    wants_allowance: bool,
}

pub struct Surroundings<'a> {
    pub nodes: &'a BTreeMap<&'a str, &'a Node>,
    pub nodes_match: bool,
    pub drains: &'a [Report],
    pub own_node: Option<&'a str>,
    pub hold: Option<&'a Wait>,
    pub now: Timestamp,
}

/// The pools share one allowance of drains. Those that had to go without come first.
pub fn plan_all(pools: &mut [Pool], around: &Surroundings) -> Vec<Plan> {
    let Surroundings { nodes, nodes_match, drains, own_node, hold, now } = *around;
    let machines = pools.iter().flat_map(|pool| &pool.groups).flat_map(|group| &group.instances);
    let mut in_use = machines
        .filter(|instance| nodes.get(instance.id.as_str()).is_some_and(|node| marks::is_draining(node)))
        .count() as u32;
    let mut turns: Vec<usize> = (0..pools.len()).collect();
    turns.sort_by_key(|&at| !pools[at].wants_allowance);
    let mut plans = BTreeMap::new();
    for at in turns {
        let others = || pools.iter().enumerate().filter(|(other, _)| *other != at).map(|(_, pool)| pool);
        let (others_busy, contended) = (others().any(|pool| pool.busy), others().any(|pool| pool.wants_allowance));
        let Pool { order, groups, memory, .. } = &mut pools[at];
        let PoolOrder { goal, settings, limits, .. } = &*order;
        let (drain_timeout, allowance) = (order.drain.timeout, settings.max_parallel_drains.saturating_sub(in_use));
        let view = View {
            goal: *goal,
            settings,
            drain_timeout,
            groups,
            limits,
            nodes,
            nodes_match,
            drains,
            own_node,
            others_busy,
            allowance,
            contended,
            hold,
        };
        let plan = pool::plan(&view, memory, now);
        in_use += plan.begun;
        let is_own = |id: &String| nodes.get(id.as_str()).is_some_and(|node| Some(node.name.as_str()) == own_node);
        let pool = &mut pools[at];
        pool.busy = !matches!(plan.outcome, Outcome::Failed(_)) && plan.doomed.iter().any(|id| !is_own(id));
        (pool.wants_allowance, pool.done) = (plan.wants_allowance, plan.outcome == Outcome::Done);
        pool.confirmed &= pool.done;
        plans.insert(at, plan);
    }
    plans.into_values().collect()
}

impl Pool {
    pub fn new(order: PoolOrder) -> Self {
        let (groups, memory, written, terminated) = Default::default();
        let (next_read, pause) = (Timestamp::MIN, SHORTEST_POLL);
        Self {
            order,
            groups,
            memory,
            next_read,
            pause,
            written,
            terminated,
            confirmed: false,
            done: false,
            busy: true,
            wants_allowance: false,
        }
    }

    pub fn look_soon(&mut self, now: Timestamp) {
        (self.next_read, self.pause) = (self.next_read.min(now), SHORTEST_POLL);
    }

    /// True if the pool was found done twice in a row. If not, it is read again.
    pub fn confirm(&mut self) -> bool {
        if !self.confirmed {
            self.next_read = Timestamp::MIN;
        }
        std::mem::replace(&mut self.confirmed, true)
    }

    pub async fn refresh(&mut self, cloud: &dyn Groups, now: Timestamp) -> Result<()> {
        if now < self.next_read {
            return Ok(());
        }
        let names: Vec<String> = self.order.groups.values().cloned().collect();
        let mut found = cloud
            .groups(&names)
            .await
            .map_err(|error| error.during(format_args!("cannot read node pool {}", self.order.name)))?;
        let mut groups = Vec::new();
        for (logical_id, name) in &self.order.groups {
            match found.iter().position(|group| group.name == *name) {
                Some(at) => {
                    let group =
                        self.corrected(Group { logical_id: logical_id.clone(), ..found.swap_remove(at) }, now)?;
                    groups.push(self.audited(cloud, group).await?);
                }
                None if matches!(self.order.goal, Goal::Remove | Goal::Release)
                    && self.groups.iter().all(|group| group.name != *name) => {}
                None => {
                    return Err(Error::transient(format!(
                        "group {name} of node pool {} is not found",
                        self.order.name
                    )));
                }
            }
        }
        self.pause = if groups == self.groups { (self.pause * 3 / 2).min(LONGEST_POLL) } else { SHORTEST_POLL };
        self.next_read = time::after(now, if self.done { LONGEST_POLL } else { self.pause });
        self.groups = groups;
        Ok(())
    }

    /// Reads are eventually consistent. One from before our own last write would have us make that change again.
    fn corrected(&self, mut group: Group, now: Timestamp) -> Result<Group> {
        group.instances.retain(|instance| !self.terminated.contains(&instance.id));
        if let Some((written, at)) = self.written.get(&group.name) {
            let is_stale = if written.is_empty() {
                !group.ledger.is_empty() && group.ledger.serial < written.serial
            } else {
                group.ledger.serial < written.serial
            };
            if is_stale && time::between(*at, now) < STALENESS {
                return Err(Error::new(
                    Kind::Conflict,
                    format!("group {} does not show its last change yet", group.name),
                ));
            }
            group.ledger.serial = group.ledger.serial.max(written.serial);
        }
        Ok(group)
    }

    /// The instance that was to repay the surge may have ended in another way, and then the surge is still owed.
    async fn audited(&self, cloud: &dyn Groups, mut group: Group) -> Result<Group> {
        if let Some(Intent::Repay { instance }) = &group.ledger.intent
            && group.instances.iter().all(|it| it.id != *instance)
            && !self.terminated.contains(instance)
            && cloud.was_lost(&group.name, instance).await?
        {
            group.ledger.intent = None;
        }
        Ok(group)
    }

    /// A termination was refused, perhaps since an autoscaler has just ended the instance. With the intent left in the
    /// ledger, that would pass for a repayment.
    async fn retract(&mut self, cloud: &dyn Groups, task: &Task, group: &str, ledger: &Ledger) {
        let ledger = Ledger { serial: ledger.serial + 1, intent: None, ..ledger.clone() };
        if cloud.change(group, &GroupChange::Record(ledger.clone())).await.is_ok() {
            self.written.insert(group.to_owned(), (ledger, task.clock.now()));
        }
    }

    /// Stops at the first error. What was done up to then is found out by reading.
    pub async fn carry_out(
        &mut self,
        cloud: &dyn Groups,
        task: &Task,
        changes: &[(String, Vec<GroupChange>)],
    ) -> Result<()> {
        for (group, steps) in changes {
            self.look_soon(Timestamp::MIN);
            for (at, step) in steps.iter().enumerate().take_while(|_| task.check().is_ok()) {
                if let Err(error) = cloud.change(group, step).await {
                    if let [.., GroupChange::Record(ledger @ Ledger { intent: Some(Intent::Repay { .. }), .. }), _] =
                        &steps[..=at]
                        && error.kind != Kind::Unknown
                        && task.fence.is_open()
                    {
                        self.retract(cloud, task, group, ledger).await;
                    }
                    // It may have landed, and a plan from a read without it would contradict it.
                    if let (GroupChange::Record(ledger), Kind::Unknown) = (step, error.kind) {
                        self.written.insert(group.clone(), (ledger.clone(), task.clock.now()));
                    }
                    return Err(error.during(format_args!("cannot change group {group}")));
                }
                match step {
                    GroupChange::Record(ledger) => {
                        drop(self.written.insert(group.clone(), (ledger.clone(), task.clock.now())))
                    }
                    GroupChange::Terminate { instance, .. } => {
                        self.terminated.insert(instance.clone());
                        task.observer.note(Happening::Terminated);
                        task.did(format_args!("terminated instance {instance} of node pool {}", self.order.name));
                    }
                    _ => tracing::debug!(group, "{step:?}"),
                }
            }
        }
        Ok(())
    }
}
