//! Decides whether a cluster is fit for the next wave.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clm_core::drain::Report;
use clm_core::health::Baseline;
use clm_core::node::Node;
use clm_core::pool::{Goal, GroupChange, Intent, Ledger, Plan};
use clm_core::waiting::{Reason, Wait};
use clm_core::{list_briefly, marks, time};
use jiff::Timestamp;

use super::Scene;
use super::pool::Pool;
use crate::ports::Pods;
use crate::{Halt, lock};

/// How long a verdict holds.
const FRESH: Duration = Duration::from_secs(2);
/// Zones are also looked at between waves, since one drain can take days.
const ZONE_POLL: Duration = Duration::from_secs(60);
/// Pods are listed on the canary of each pool, and on this many of its newest nodes, where evicted pods tend to land.
const SAMPLED_NODES: usize = 3;

/// The cluster's health before the update. It outlasts an attempt, so that a retry does not take damage for normal.
#[derive(Debug, Default)]
pub struct Memory(Mutex<Option<Baseline>>, AtomicBool);

impl Memory {
    /// Whether a machine has been matched to a Node, now or earlier in the update.
    pub(super) fn nodes_match(&self, now: bool) -> bool {
        self.1.fetch_or(now, Ordering::Relaxed) || now
    }

    pub(super) fn note(&self, drains: &[Report]) {
        if let Some(baseline) = &mut *lock(&self.0) {
            baseline.note_disturbed(drains.iter().flat_map(|drain| drain.disturbed.iter().cloned()));
        }
    }
}

#[derive(Default)]
pub struct Gate {
    zones_seen: Option<Timestamp>,
    /// When the cluster was last looked at, and what was wrong then.
    verdict: Option<(Timestamp, Option<String>)>,
    ill_since: Option<Timestamp>,
}

fn grows(plan: &Plan) -> bool {
    let mut steps = plan.changes.iter().flat_map(|(_, steps)| steps);
    steps.any(|step| matches!(step, GroupChange::Record(Ledger { intent: Some(Intent::Grow { .. }), .. })))
}

impl Gate {
    pub fn next_look(&self) -> Option<Timestamp> {
        self.ill_since.and(self.verdict.as_ref()).map(|(at, _)| time::after(*at, FRESH))
    }

    /// Why no drain may begin now. A sick zone, and ill health that lasts, fail the roll.
    pub async fn judge(
        &mut self,
        scene: Scene<'_>,
        pools: &[Pool],
        plans: &[Plan],
        nodes: &[Node],
    ) -> Result<Option<Wait>, Halt> {
        let now = scene.task.clock.now();
        let is_older = |at: Option<Timestamp>, age| at.is_none_or(|at| time::between(at, now) >= age);
        let begins = plans.iter().any(|plan| plan.begun > 0);
        let rolling =
            pools.iter().zip(plans).filter(|(pool, plan)| pool.order.goal != Goal::Delegate && !plan.doomed.is_empty());
        let zones: BTreeSet<&String> =
            rolling.flat_map(|(pool, _)| &pool.groups).flat_map(|group| &group.zones).collect();
        if !zones.is_empty()
            && is_older(self.zones_seen, if begins || plans.iter().any(grows) { FRESH } else { ZONE_POLL })
        {
            let sick = scene.task.read("read the state of the zones", || scene.cloud.sick_zones()).await?;
            let ours = list_briefly(
                sick.iter().filter(|(zone, _)| zones.contains(zone)).map(|(zone, state)| format!("{zone} is {state}")),
            );
            if !ours.is_empty() {
                return Err(format!("the roll has stopped, because zone {ours}").into());
            }
            self.zones_seen = Some(now);
        }
        if !begins {
            self.ill_since = None;
            if lock(&scene.health.0).is_none() && !zones.is_empty() {
                examine(scene, pools, plans, nodes).await?;
            }
            return Ok(None);
        }
        if is_older(self.verdict.as_ref().map(|(at, _)| *at), FRESH) {
            self.verdict = Some((now, examine(scene, pools, plans, nodes).await?));
        }
        let Some((_, Some(illness))) = &self.verdict else {
            self.ill_since = None;
            return Ok(None);
        };
        let patience = pools.iter().map(|pool| pool.order.settings.health_timeout).max().unwrap_or_default();
        let deadline = time::after(*self.ill_since.get_or_insert(now), patience);
        if now >= deadline {
            return Err(format!(
                "the roll has stopped, because the cluster has been worse for {}: {illness}",
                time::show(patience)
            )
            .into());
        }
        Ok(Some(Wait::new(Reason::Health, illness).until(deadline)))
    }
}

async fn examine(scene: Scene<'_>, pools: &[Pool], plans: &[Plan], nodes: &[Node]) -> Result<Option<String>, Halt> {
    let Scene { task, api, .. } = scene;
    if let Err(error) = task.abortable(api.ping()).await? {
        return Ok(Some(format!("the API server is not ready: {error}")));
    }
    let budgets = task.read("list the disruption budgets", || api.budgets(None)).await?;
    let mut places = vec![""];
    for pool in pools {
        let mut new: Vec<_> =
            pool.groups.iter().flat_map(|group| &group.instances).filter(|instance| instance.current).collect();
        new.sort_by_key(|instance| instance.launched);
        let mut named =
            new.into_iter().filter_map(|instance| nodes.iter().find(|node| node.machine_id() == instance.id));
        places.extend(named.next().into_iter().chain(named.rev().take(SAMPLED_NODES)).map(|node| node.name.as_str()));
    }
    let lists = places.into_iter().map(|node| task.read("list pods", move || api.pods(Pods::OnNode(node))));
    let pods = futures::future::try_join_all(lists).await?.concat();

    let doomed: BTreeSet<&str> = plans.iter().flat_map(|plan| &plan.doomed).map(String::as_str).collect();
    let staying: Vec<&Node> =
        nodes.iter().filter(|node| !doomed.contains(node.machine_id()) && !marks::is_draining(node)).collect();
    Ok(lock(&scene.health.0).get_or_insert_with(|| Baseline::new(&budgets)).regression(&staying, &budgets, &pods))
}
