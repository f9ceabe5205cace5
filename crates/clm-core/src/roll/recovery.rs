//! Follows the workloads whose pods a roll has moved, until they have as many Ready pods as before.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::PoolRoll;
use super::observation::Observation;
use crate::drain::must_leave;
use crate::node::{Node, NodePatch, Readiness};
use crate::waiting::{Reason, Wait};
use crate::workload::{Owner, Pod, PodPhase, WorkloadName};
use crate::{marks, time};

/// A controller whose replicas cannot be read, and that makes no pod for this long, is taken to want none.
const UNKNOWN_SCALE_PATIENCE: Duration = Duration::from_secs(60);
/// A drain stops waiting for a pod this long after its grace period.
const OVERRUN: Duration = Duration::from_secs(120);

/// What ran well before a node's drain. It is kept on the Node, so that a later process holds the roll to it too.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeBaseline {
    /// By UID, those that were Ready on the pool's old nodes.
    pub daemon_sets: BTreeSet<String>,
    pub workloads: Vec<ReadyBefore>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadyBefore {
    pub namespace: String,
    #[serde(flatten)]
    pub owner: Owner,
    /// Over all nodes.
    pub ready: u32,
}

impl NodeBaseline {
    pub fn on(node: &Node) -> Option<Self> {
        serde_json::from_str(node.annotations.get(marks::BASELINE)?).ok()
    }

    pub fn put_on(&self, node: &Node) -> Option<NodePatch> {
        marks::annotate(node, marks::BASELINE, &serde_json::to_string(self).ok()?)
    }
}

/// A controller makes this pod again elsewhere. A Job's may just have finished, so nothing is expected of that.
pub fn comes_back(pod: &Pod) -> bool {
    must_leave(pod) && pod.owner.is_some() && pod.detached_from.is_none() && !pod.is_owned_by("Job")
}

/// Why a workload has fewer Ready pods than before.
#[derive(Debug, Clone, PartialEq)]
pub enum Shortfall {
    /// Its newest pod that is not Ready has a node, or is about to get one.
    Starting(Pod),
    Unschedulable(Pod),
    /// An old pod has to end before its replacement is made.
    Ending(Pod),
    /// No pod is being made.
    Missing,
}

#[derive(Debug, Clone)]
pub struct MovedWorkload {
    pub before: ReadyBefore,
    /// Those whose drains have moved it.
    pools: BTreeSet<String>,
    pub shortfall: Option<Shortfall>,
    /// Its pods that run for good: the UID and the node of each.
    pub running: BTreeMap<String, String>,
    /// Its other pods.
    pub unready: Vec<Pod>,
    /// It has run on a new node of this roll.
    pub runs_on_new_nodes: bool,
    /// A detached pod still serves in place of the one that it lacks.
    has_stand_in: bool,
    /// Since when it has been short, with no further pod turning Ready.
    stalled_since: Option<Timestamp>,
    /// When it last waited for something that has a deadline of its own, such as a machine that boots.
    excused_at: Option<Timestamp>,
}

impl MovedWorkload {
    pub fn name(&self) -> WorkloadName<'_> {
        WorkloadName::of(&self.before.namespace, &self.before.owner)
    }

    /// The pod that does not run, and why.
    pub fn problem(&self) -> Option<String> {
        Some(match self.shortfall.as_ref()? {
            Shortfall::Starting(pod) | Shortfall::Unschedulable(pod) | Shortfall::Ending(pod) => {
                format!("pod {} {}", pod.path(), pod.trouble())
            }
            Shortfall::Missing => {
                format!("{} makes no pod in place of one that was moved; see its events", self.name())
            }
        })
    }

    /// The node of a replacement that is not Ready.
    pub fn stuck_on(&self) -> Option<&str> {
        if let Some(Shortfall::Starting(pod)) = &self.shortfall { Some(&pod.node) } else { None }
    }

    pub fn is_failing(&self) -> bool {
        matches!(&self.shortfall, Some(Shortfall::Starting(pod) | Shortfall::Unschedulable(pod)) if pod.failing)
    }

    /// It may be short only for want of the room that the old machine's replacement brings.
    pub fn lacks_room(&self) -> bool {
        matches!(self.shortfall, Some(Shortfall::Unschedulable(_) | Shortfall::Ending(_)))
    }

    pub fn has_waited(&self, duration: Duration, seen: &mut Observation) -> bool {
        self.stalled_since.is_some_and(|since| seen.alarm.elapsed(since, duration))
    }

    pub fn deadline(&self, pool: &PoolRoll) -> Option<Timestamp> {
        let mut since = self.stalled_since?;
        if let Some(Shortfall::Ending(Pod { deadline: Some(end), .. })) = self.shortfall {
            since = since.max(end);
        }
        let settings = &pool.settings;
        let longest_excuse = settings.join_timeout + settings.deregistration_timeout + pool.drain.ready_timeout;
        let start = self.excused_at.unwrap_or(since).clamp(since, time::after(since, longest_excuse));
        Some(time::after(start, settings.health_timeout))
    }

    pub fn wait(&self, pool: &PoolRoll) -> Option<Wait> {
        Some(Wait::new(Reason::Health, self.problem()?).until(self.deadline(pool)?))
    }

    fn observe(&mut self, seen: &mut Observation, new_nodes: &BTreeSet<&str>, is_room_coming: bool) {
        let Some(all) = seen.pods_in(&self.before.namespace) else { return };
        let now = seen.alarm.now;
        let owner = &self.before.owner;
        let own: Vec<&Pod> = all.iter().filter(|pod| is_of(pod, owner) && pod.phase != PodPhase::Finished).collect();
        let (steady, others): (Vec<&Pod>, Vec<&Pod>) = own.iter().partition(|pod| seen.is_steady(pod));
        if steady.iter().any(|pod| !self.running.contains_key(&pod.uid) && pod.restarts == 0) {
            self.stalled_since = None;
        }
        self.running = steady.iter().map(|pod| (pod.uid.clone(), pod.node.clone())).collect();
        self.runs_on_new_nodes |= steady.iter().any(|pod| new_nodes.contains(pod.node.as_str()));
        self.has_stand_in = all.iter().any(|pod| pod.detached_from.as_ref() == Some(&owner.name) && pod.is_serving());
        self.unready = others.iter().copied().cloned().collect();
        let ready = steady.len() as u32;
        let newest = others.into_iter().max_by_key(|pod| (pod.is_alive(), pod.created, &pod.uid));
        if ready < self.before.ready && newest.is_none_or(|pod| !pod.is_alive()) {
            // It may have been scaled down or deleted.
            let is_late = self.stalled_since.is_some_and(|since| seen.alarm.elapsed(since, UNKNOWN_SCALE_PATIENCE));
            match seen.replicas(&self.before.namespace, owner) {
                Some(Some(replicas)) => self.before.ready = self.before.ready.min(replicas),
                Some(None) if is_late && newest.is_none() => self.before.ready = ready,
                _ => {}
            }
        }
        self.shortfall = match newest {
            _ if ready >= self.before.ready => None,
            Some(pod) if !pod.is_alive() => Some(Shortfall::Ending(pod.clone())),
            Some(pod) if pod.is_unschedulable() => Some(Shortfall::Unschedulable(pod.clone())),
            Some(pod) => Some(Shortfall::Starting(pod.clone())),
            None => Some(Shortfall::Missing),
        };
        self.stalled_since = self.shortfall.as_ref().and(self.stalled_since.or(Some(now)));
        if self.lacks_room() && is_room_coming || self.has_stand_in && self.stuck_on().is_none() {
            self.excused_at = self.excused_at.max(Some(now));
        }
    }
}

fn is_of(pod: &Pod, owner: &Owner) -> bool {
    pod.detached_from.is_none() && pod.owner.as_ref().is_some_and(|own| own.uid == owner.uid)
}

/// A node that is being drained.
#[derive(Debug, Clone, Default)]
struct Source {
    /// The UIDs of the controllers whose pods it had.
    owners: BTreeSet<String>,
    /// The UIDs of those pods. `None` until they have been listed.
    pods: Option<BTreeSet<String>>,
}

#[derive(Debug, Clone, Default)]
pub struct Recovery {
    /// By the UID of their controller.
    workloads: BTreeMap<String, MovedWorkload>,
    /// By the UID of their Node.
    sources: BTreeMap<String, Source>,
}

impl Recovery {
    /// A new attempt gives each workload its whole time, and judges its own new nodes.
    pub fn start_again(&mut self) {
        self.sources.clear();
        for workload in self.workloads.values_mut() {
            workload.stalled_since = None;
            workload.runs_on_new_nodes = false;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.workloads.is_empty()
    }

    /// The time until then does not count against the workload whose controller has this UID.
    pub fn excuse(&mut self, controller: &str, until: Timestamp) {
        if let Some(workload) = self.workloads.get_mut(controller) {
            workload.excused_at = workload.excused_at.max(Some(until));
        }
    }

    /// For a pool with no name, all of them.
    pub fn moved_by<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = &'a MovedWorkload> + Clone {
        self.workloads.values().filter(move |workload| pool.is_empty() || workload.pools.contains(pool))
    }

    pub fn moved_from(&self, node: &Node) -> impl Iterator<Item = &MovedWorkload> {
        let owners = self.sources.get(&node.uid).into_iter().flat_map(|source| &source.owners);
        owners.filter_map(|owner| self.workloads.get(owner))
    }

    /// Counts the Ready pods of each workload that the node is about to lose one of. `None` until those are listed.
    pub fn count_before(node: &Node, seen: &mut Observation) -> Option<Vec<ReadyBefore>> {
        let mut found = BTreeMap::new();
        for pod in seen.pods_on(&node.name)?.iter().filter(|pod| comes_back(pod)) {
            let Some(owner) = &pod.owner else { continue };
            if !seen.is_steady(pod) {
                continue;
            }
            found.entry(&owner.uid).or_insert_with(|| {
                let all = seen.pods_in(&pod.namespace)?;
                let ready = all.iter().filter(|other| is_of(other, owner) && seen.is_steady(other)).count() as u32;
                Some(ReadyBefore { namespace: pod.namespace.clone(), owner: owner.clone(), ready })
            });
        }
        found.into_values().collect()
    }

    /// Begins to follow the workloads of a Node's baseline.
    pub fn follow(&mut self, pool: &str, node: &Node, baseline: NodeBaseline) {
        if self.sources.contains_key(&node.uid) {
            return;
        }
        let owners = baseline.workloads.iter().map(|before| before.owner.uid.clone()).collect();
        self.sources.insert(node.uid.clone(), Source { owners, pods: None });
        self.follow_workloads(pool, baseline.workloads);
    }

    pub fn follow_workloads(&mut self, pool: &str, workloads: Vec<ReadyBefore>) {
        for before in workloads {
            let ready = before.ready;
            let workload = self.workloads.entry(before.owner.uid.clone()).or_insert_with(|| MovedWorkload {
                before,
                pools: BTreeSet::new(),
                shortfall: None,
                running: BTreeMap::new(),
                unready: Vec::new(),
                runs_on_new_nodes: false,
                has_stand_in: false,
                stalled_since: None,
                excused_at: None,
            });
            workload.before.ready = workload.before.ready.max(ready);
            workload.pools.insert(pool.to_owned());
        }
    }

    pub fn observe(
        &mut self,
        seen: &mut Observation,
        draining: &[&Node],
        new_nodes: &BTreeSet<&str>,
        is_room_coming: bool,
    ) {
        self.sources.retain(|uid, _| {
            draining.iter().any(|node| node.uid == *uid && node.annotations.contains_key(marks::BASELINE))
        });
        for workload in self.workloads.values_mut() {
            workload.observe(seen, new_nodes, is_room_coming);
        }
        for node in draining {
            if self.sources.get(&node.uid).is_some_and(|source| source.pods.is_none()) && seen.is_complete() {
                let pods = self.pods_left_on(node, seen).iter().map(|pod| pod.uid.clone()).collect();
                self.sources.entry(node.uid.clone()).or_default().pods = Some(pods);
            }
        }
    }

    fn pods_left_on<'a>(&self, node: &Node, seen: &mut Observation<'a>) -> Vec<&'a Pod> {
        let namespaces: BTreeSet<&String> = self.moved_from(node).map(|it| &it.before.namespace).collect();
        let lists: Vec<&[Pod]> = namespaces.into_iter().filter_map(|namespace| seen.pods_in(namespace)).collect();
        lists.into_iter().flatten().filter(|pod| pod.node == node.name && must_leave(pod)).collect()
    }

    /// Whether the watches here may not show yet what the node's drain has done.
    pub fn is_behind(&self, node: &Node, seen: &mut Observation) -> bool {
        let Some(pods) = self.sources.get(&node.uid).and_then(|source| source.pods.as_ref()) else { return true };
        let mut left = self.pods_left_on(node, seen).into_iter().filter(|pod| pods.contains(&pod.uid));
        left.any(|pod| {
            pod.deadline.is_none_or(|end| node.readiness != Readiness::Unreachable && !seen.alarm.elapsed(end, OVERRUN))
        })
    }

    /// Lets go of the workloads that have recovered, unless a drain or the proof of a pool still needs them.
    pub fn forget_recovered(&mut self, is_needed_by: impl Fn(&str) -> bool) {
        let Self { workloads, sources } = self;
        workloads.retain(|uid, workload| {
            let is_draining = sources.values().any(|source| source.owners.contains(uid));
            workload.shortfall.is_some() || is_draining || workload.pools.iter().any(|pool| is_needed_by(pool))
        });
    }
}
