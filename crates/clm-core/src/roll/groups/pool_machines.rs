//! Pairs a pool's instances with their Nodes, and picks the ones that have to go.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::Pool;
use super::group::{Balancing, Group, Instance};
use super::zones::HeldZones;
use crate::marks;
use crate::node::Node;
use crate::roll::Goal;
use crate::roll::queue::QueueEntry;

#[derive(Debug, Clone)]
pub struct GroupMember<'a> {
    /// The position of its group in the pool.
    pub group: usize,
    pub instance: &'a Instance,
    pub node: Option<&'a Node>,
    /// It is to be drained and terminated.
    pub to_remove: bool,
    /// Its node has failed to run pods.
    pub is_bad: bool,
    /// Its node is Ready, and for a new one so are its DaemonSet pods.
    has_working_node: bool,
}

impl GroupMember<'_> {
    pub fn is_draining(&self) -> bool {
        self.node.is_some_and(marks::is_draining)
    }

    pub fn runs_pods(&self) -> bool {
        self.instance.in_service && self.has_working_node
    }

    /// What a new machine has to reach.
    pub fn is_ready(&self) -> bool {
        self.runs_pods() && matches!(self.instance.balancing, Balancing::Unused | Balancing::Healthy)
    }

    /// It counts towards its group's capacity.
    pub fn is_available(&self) -> bool {
        !self.is_draining() && if self.instance.current { self.is_ready() } else { self.runs_pods() }
    }

    pub fn lack(&self) -> String {
        let id = &self.instance.id;
        match self.node {
            _ if !self.instance.in_service => format!("instance {id} is not in service"),
            None => format!("instance {id} has not joined the cluster"),
            Some(node) if !node.is_ready() => format!("node {} ({id}) is not Ready", node.name),
            Some(node) => format!("node {} ({id}) is not healthy in its load balancers", node.name),
        }
    }
}

pub struct PoolMachines<'a> {
    pub all: Vec<GroupMember<'a>>,
    /// The configurations of the machines that have a Node.
    joined: BTreeSet<&'a str>,
}

impl<'a> PoolMachines<'a> {
    /// `failed` has the ids of current instances that are to be replaced all the same.
    pub fn new(pool: Pool<'a>, failed: &BTreeSet<String>, zones: &HeldZones) -> Self {
        let goal = pool.context.goal;
        let instances = pool.groups.iter().flat_map(|group| &group.instances);
        let joined = instances.filter(|it| pool.context.node(&it.id).is_some()).map(|it| it.configuration.as_str());
        let mut machines = Self { all: Vec::new(), joined: joined.collect() };
        for (at, group) in pool.groups.iter().enumerate() {
            machines.all.extend(group.instances.iter().map(|instance| {
                let node = pool.context.node(&instance.id);
                let is_bad = pool.context.is_bad(node);
                let to_remove = match goal {
                    Goal::Replace | Goal::Boot => !instance.current || failed.contains(&instance.id) || is_bad,
                    Goal::Delegate => !instance.current,
                    Goal::Revert => is_bad,
                    Goal::Remove => true,
                    Goal::Shrink | Goal::CleanUp => false,
                };
                GroupMember {
                    group: at,
                    instance,
                    node,
                    to_remove,
                    is_bad,
                    has_working_node: pool.context.runs_pods(node),
                }
            }));
            if goal == Goal::Revert {
                machines.give_back_surge(at, group);
            }
            let size = group.instances.len() as u32;
            let leaving = machines.to_remove_in(at);
            let kept = match goal {
                Goal::Replace | Goal::Boot if leaving == 0 && zones.is_returning(group) => size,
                Goal::Replace | Goal::Boot if group.ledger.surge > leaving => base(group),
                Goal::Shrink => pool.limit(group).unwrap_or(size),
                _ => size,
            };
            for _ in kept..size - leaving {
                machines.remove_one_more(at, pool, zones);
            }
        }
        machines
    }

    /// The rest of the surge is of the configuration that has failed, so it goes with the bad nodes.
    fn give_back_surge(&mut self, at: usize, group: &Group) {
        let extra = group.ledger.surge.saturating_sub(self.to_remove_in(at)) as usize;
        let is_new = |machine: &&mut GroupMember| machine.group == at && machine.instance.current && !machine.to_remove;
        let mut new: Vec<&mut GroupMember> = self.all.iter_mut().filter(is_new).collect();
        new.sort_by_key(|machine| (!machine.is_draining(), Reverse(machine.instance.launched), &machine.instance.id));
        new.into_iter().take(extra).for_each(|machine| machine.to_remove = true);
    }

    /// Picks the machine that a group which is too large misses least. The choice holds from one pass to the next.
    fn remove_one_more(&mut self, group: usize, pool: Pool, zones: &HeldZones) {
        let context = pool.context;
        let spared = || self.all.iter().enumerate().filter(|(_, machine)| machine.group == group && !machine.to_remove);
        let choice = spared().min_by_key(|(_, machine)| {
            let GroupMember { instance, node, .. } = machine;
            let in_zone = spared().filter(|(_, other)| other.instance.zone == instance.zone).count();
            let was_tried = node.is_some_and(|node| node.annotations.contains_key(marks::DRAIN_START));
            // No node makes room for a machine that may never boot.
            let may_never_boot = context.goal == Goal::Shrink && self.never_joined(machine);
            // Where no machine has a Node, only the surge is known to hold no pods.
            let is_spare = !context.cluster.nodes_match && instance.current && pool.groups[group].ledger.surge > 0;
            let on_demand = spared().filter(|(_, other)| !other.instance.is_spot).count() as u32;
            let is_base = !instance.is_spot && on_demand <= pool.groups[group].market.on_demand_base;
            let zone_need = if in_zone == 1 { zones.need(&pool.groups[group], &instance.zone) } else { None };
            (
                !machine.is_bad,
                !may_never_boot,
                !(may_never_boot && is_spare),
                !(instance.current && context.assessment.has_only_unproved_nodes),
                !node.is_some_and(|node| {
                    context.goal == Goal::Shrink && context.assessment.idle_nodes.contains(&node.name)
                }),
                !machine.is_draining(),
                is_base,
                // The fullest zone, or AZRebalance would terminate an undrained node there.
                (Reverse(in_zone), zone_need),
                (node.is_some(), machine.is_available()),
                context.is_own(*node),
                // Of the cordoned ones, only the chosen one has a drain clock. Of the others, one that has it was stuck.
                was_tried != machine.is_draining(),
                (instance.current, Reverse(instance.launched), &instance.id),
            )
        });
        if let Some((at, _)) = choice {
            self.all[at].to_remove = true;
        }
    }

    /// For the drain queue. The newest configuration goes first, since that is an abandoned one if any is. Within it,
    /// an on-demand base does, which cannot repay the surge, and then the fullest zone.
    pub fn entries(&self, groups: &[Group]) -> Vec<QueueEntry<'a>> {
        let mut first_launches = BTreeMap::new();
        let mut available_by_zone = BTreeMap::new();
        for machine in &self.all {
            let Instance { configuration, launched, zone, .. } = machine.instance;
            let first = first_launches.entry(configuration).or_insert(*launched);
            *first = (*launched).min(*first);
            *available_by_zone.entry(zone).or_insert(0) += u32::from(machine.is_available());
        }
        let mut sorted: Vec<&GroupMember<'a>> = self.all.iter().collect();
        sorted.sort_by_key(|GroupMember { instance, group, .. }| {
            let is_base = groups[*group].needs_for_base(instance);
            (
                Reverse(first_launches[&instance.configuration]),
                !is_base,
                Reverse(available_by_zone[&instance.zone]),
                &instance.id,
            )
        });
        let entry = |machine: &GroupMember<'a>| QueueEntry {
            id: &machine.instance.id,
            zone: &machine.instance.zone,
            node: machine.node,
            is_current: machine.instance.current,
            to_remove: machine.to_remove,
            is_ready: if machine.instance.current { machine.is_ready() } else { machine.runs_pods() },
        };
        sorted.into_iter().map(entry).collect()
    }

    pub fn count(&self, test: impl Fn(&GroupMember<'a>) -> bool) -> u32 {
        self.all.iter().filter(|machine| test(machine)).count() as u32
    }

    pub fn to_remove_in(&self, group: usize) -> u32 {
        self.count(|machine| machine.group == group && machine.to_remove)
    }

    /// These show that the configuration boots.
    pub fn ready_and_current(&self) -> u32 {
        self.count(|machine| machine.instance.current && machine.is_ready())
    }

    /// A group's capacity once the nodes of `cordoned` are cordoned, and any others are back in service.
    pub fn serving(&self, group: usize, cordoned: &BTreeSet<&str>) -> u32 {
        self.count(|machine| {
            let works = if machine.is_draining() { machine.runs_pods() } else { machine.is_available() };
            machine.group == group && works && !cordoned.contains(machine.instance.id.as_str())
        })
    }

    /// No machine of its configuration has a Node. A group launches such ones for the autoscaler too.
    pub fn never_joined(&self, machine: &GroupMember) -> bool {
        !self.joined.contains(machine.instance.configuration.as_str())
    }

    /// A surge instance of a configuration that has never joined, in a pool whose other instances have.
    pub fn is_failed_canary(&self, machine: &GroupMember, group: &Group) -> bool {
        let alike = |other: &GroupMember| other.instance.configuration == machine.instance.configuration;
        self.never_joined(machine)
            && self.count(|other| alike(other) && other.group == machine.group) <= group.ledger.surge
            && !self.joined.is_empty()
    }

    /// How many machines each of the group's zones has of those that pass `test`.
    pub fn by_zone(&self, at: usize, group: &'a Group, test: impl Fn(&GroupMember<'a>) -> bool) -> Vec<(&'a str, u32)> {
        let count =
            |zone: &str| self.count(|machine| machine.group == at && machine.instance.zone == zone && test(machine));
        group.zones.iter().map(|zone| (zone.as_str(), count(zone))).collect()
    }
}

/// The size that a group has asked for itself.
pub fn base(group: &Group) -> u32 {
    group.desired.saturating_sub(group.ledger.surge)
}

/// The zones that AZRebalance would fill, by terminating instances elsewhere.
pub fn short_zones<'a>(counts: &[(&'a str, u32)]) -> Vec<&'a str> {
    let most = counts.iter().map(|(_, count)| *count).max().unwrap_or_default();
    counts.iter().filter(|(_, count)| count + 1 < most).map(|(zone, _)| *zone).collect()
}
