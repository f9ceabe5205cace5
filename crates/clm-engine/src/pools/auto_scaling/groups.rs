//! Reads and changes a pool's Auto Scaling groups during its roll.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::Strings;
use clm_core::drain::request::{AgentReport, DrainRequest, Termination};
use clm_core::node::Node;
use clm_core::roll::groups::{Group, GroupChange, GroupPlanner, Intent, Ledger, OwnWrites};
use clm_core::roll::{Goal, NodeIndex, PoolPlanner};

use super::Limits;
use crate::TaskError;
use crate::ports::{self, Error, Kind};
use crate::roll::Machines;
use crate::status::MetricEvent;
use crate::task::pauses;
use crate::update::infrastructure::Infrastructure;

/// A change that is asked for again has not shown its effect yet.
const REPEAT_PAUSE: Duration = Duration::from_secs(2);
/// How long the agent may take to terminate. The planner takes one that has not shown in 20 seconds not to have happened.
const AGENT_TIME: Duration = Duration::from_secs(15);

pub struct GroupMachines<'a> {
    infrastructure: Infrastructure<'a>,
    pool: String,
    goal: Goal,
    /// By logical id.
    names: Strings,
    by_agent: bool,
    planner: GroupPlanner,
    writes: OwnWrites,
    last_changes: Vec<(String, Vec<GroupChange>)>,
}

#[async_trait]
impl Machines for GroupMachines<'_> {
    fn planner(&mut self) -> &mut dyn PoolPlanner {
        &mut self.planner
    }

    async fn observe(&mut self) -> Result<bool, TaskError> {
        let Infrastructure { task, cloud, .. } = self.infrastructure;
        let found = cloud.groups(&Vec::from_iter(self.names.values().cloned())).await;
        let mut found = found.map_err(|error| error.during(format_args!("cannot read node pool {}", self.pool)))?;
        let mut groups = Vec::new();
        for (logical_id, name) in &self.names {
            let Some(at) = found.iter().position(|group| group.name == *name) else {
                let was_seen = self.planner.groups.iter().any(|group| group.name == *name);
                if was_seen || !matches!(self.goal, Goal::Remove | Goal::CleanUp) {
                    return Err(
                        Error::transient(format!("group {name} of node pool {} is not found", self.pool)).into()
                    );
                }
                continue;
            };
            let group = Group { logical_id: logical_id.clone(), ..found.swap_remove(at) };
            let stale = || Error::new(Kind::Conflict, format!("group {name} does not show its last change yet"));
            let mut group = self.writes.correct(group, task.clock.now()).ok_or_else(stale)?;
            if let Some(instance) = self.writes.doubtful_repayment(&group)
                && cloud.was_lost(name, instance).await?
            {
                group.ledger.intent = None;
            }
            groups.push(group);
        }
        Ok(std::mem::replace(&mut self.planner.groups, groups) != self.planner.groups)
    }

    /// Stops at the first error. What was done up to then is found out by reading.
    async fn before_patches(&mut self, nodes: &NodeIndex) -> Result<(), TaskError> {
        let task = self.infrastructure.task;
        let changes = self.planner.changes.clone();
        let repeats = std::mem::replace(&mut self.last_changes, changes.clone()) == changes;
        for (group, steps) in &changes {
            let mut previous = None;
            for step in steps {
                task.check()?;
                if let Err(error) = self.change(group, step, nodes).await {
                    self.note_failure(group, previous, step, &error).await;
                    return Err(error.during(format_args!("cannot change group {group}")).into());
                }
                self.writes.note(group, step, task.clock.now());
                if let GroupChange::Terminate { instance, .. } = step {
                    task.observer.note(MetricEvent::Terminated);
                    task.did(format_args!("terminated instance {instance} of node pool {}", self.pool));
                } else {
                    tracing::debug!(group, "{step:?}");
                }
                previous = Some(step);
            }
        }
        if repeats { task.sleep(REPEAT_PAUSE).await } else { Ok(()) }
    }

    async fn sick_zones(&self) -> ports::Result<BTreeMap<String, String>> {
        self.infrastructure.cloud.sick_zones().await
    }
}

impl<'a> GroupMachines<'a> {
    pub fn new(
        infrastructure: Infrastructure<'a>,
        pool: &str,
        goal: Goal,
        names: Strings,
        limits: Limits,
        by_agent: bool,
    ) -> Self {
        let mut planner = GroupPlanner::default();
        planner.limits = limits;
        let writes = OwnWrites::default();
        Self { infrastructure, pool: pool.to_owned(), goal, names, by_agent, planner, writes, last_changes: Vec::new() }
    }

    async fn change(&self, group: &str, change: &GroupChange, nodes: &NodeIndex<'_>) -> ports::Result<()> {
        // An instance that never joined has no Node through which the agent could be asked.
        if let GroupChange::Terminate { instance, decrement } = change
            && let Some(node) = nodes.of(instance)
            && self.by_agent
        {
            return self.have_agent_terminate(group, node, *decrement).await;
        }
        self.infrastructure.cloud.change(group, change).await
    }

    async fn note_failure(&mut self, group: &str, previous: Option<&GroupChange>, step: &GroupChange, error: &Error) {
        let Infrastructure { task, cloud, .. } = self.infrastructure;
        if error.kind == Kind::Unknown {
            self.writes.note_unanswered(group, step, task.clock.now());
        } else if let Some(GroupChange::Record(ledger @ Ledger { intent: Some(Intent::Repay { .. }), .. })) = previous {
            // The termination was refused, perhaps since an autoscaler has just ended the instance. With the intent
            // left in the ledger, that would pass for a repayment.
            let retraction = GroupChange::Record(Ledger { serial: ledger.serial + 1, intent: None, ..ledger.clone() });
            if task.fence.is_open() && cloud.change(group, &retraction).await.is_ok() {
                self.writes.note(group, &retraction, task.clock.now());
            }
        }
    }

    /// Returns once the group no longer lists the instance, or the agent may no longer end it.
    async fn have_agent_terminate(&self, group: &str, node: &Node, decrement: bool) -> ports::Result<()> {
        let Infrastructure { update, task, cloud } = self.infrastructure;
        let id = node.machine_id();
        let until = task.clock.after(AGENT_TIME);
        let patch = DrainRequest::on(node).and_then(|it| it.with(Some(Termination { decrement, until })).put_on(node));
        let patch = patch.ok_or(Error::new(Kind::Conflict, "the agent has not been asked to drain the node yet"))?;
        update.api().await.map_err(Error::transient)?.patch_node(&patch).await?;
        for pause in pauses(REPEAT_PAUSE) {
            if task.clock.now() >= until || task.sleep(pause).await.is_err() {
                break;
            }
            let found = cloud.groups(&[group.to_owned()]).await.unwrap_or_default();
            if found.first().is_some_and(|group| group.instances.iter().all(|instance| instance.id != id)) {
                if decrement
                    && cloud.was_lost(group, id).await.map_err(|error| Error { kind: Kind::Unknown, ..error })?
                {
                    return Err(Error::new(Kind::Conflict, format!("instance {id} has ended in another way")));
                }
                return Ok(());
            }
        }
        let refusal = AgentReport::on(node).and_then(|report| report.refusal);
        let why = refusal.unwrap_or("it does not run, or its clock is ahead".to_owned());
        task.warn(format_args!("clm-agent has not terminated an instance of group {group}: {why}"));
        Err(Error::new(Kind::Unknown, format!("clm-agent has not terminated instance {id}: {why}")))
    }
}
