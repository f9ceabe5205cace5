//! Pairs a pool's instances with their Nodes, and picks the ones that have to go.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::group::{Balancing, Group, Instance};
use super::{Goal, NodeState, NodeView, View};
use crate::marks;
use crate::node::Node;

#[derive(Debug, Clone)]
pub struct Machine<'a> {
    /// The position of its group in the pool.
    pub group: usize,
    pub instance: &'a Instance,
    pub node: Option<&'a Node>,
    /// It is to be drained and terminated.
    pub doomed: bool,
}

impl Machine<'_> {
    pub fn is_draining(&self) -> bool {
        self.node.is_some_and(marks::is_draining)
    }

    pub fn runs_pods(&self) -> bool {
        self.instance.in_service && self.node.is_some_and(Node::is_ready)
    }

    /// What a new machine has to reach.
    pub fn is_ready(&self) -> bool {
        self.runs_pods() && matches!(self.instance.balancing, Balancing::Unused | Balancing::Healthy)
    }

    /// It counts towards its group's capacity.
    pub fn is_available(&self) -> bool {
        !self.is_draining() && if self.instance.current { self.is_ready() } else { self.runs_pods() }
    }

    pub fn view(&self) -> NodeView {
        let state = match self.doomed {
            _ if self.is_draining() => NodeState::Draining,
            true => NodeState::Old,
            false if self.is_ready() => NodeState::New,
            false => NodeState::Booting,
        };
        let name = self.node.map_or(&self.instance.id, |node| &node.name).clone();
        NodeView { name, zone: self.instance.zone.clone(), state }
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

pub struct Census<'a> {
    pub machines: Vec<Machine<'a>>,
    /// The configurations of the machines that have a Node.
    joined: BTreeSet<&'a str>,
}

impl<'a> Census<'a> {
    /// `is_dud` names current instances that are given up on.
    pub fn take(view: &View<'a>, is_dud: impl Fn(&str) -> bool) -> Self {
        let instances = view.groups.iter().flat_map(|group| &group.instances);
        let joined = instances.filter(|it| view.nodes.contains_key(it.id.as_str())).map(|it| it.configuration.as_str());
        let mut census = Self { machines: Vec::new(), joined: joined.collect() };
        for (at, group) in view.groups.iter().enumerate() {
            census.machines.extend(group.instances.iter().map(|instance| Machine {
                group: at,
                instance,
                node: view.nodes.get(instance.id.as_str()).copied(),
                doomed: match view.goal {
                    Goal::Roll | Goal::Boot | Goal::Delegate => !instance.current || is_dud(&instance.id),
                    Goal::Remove => true,
                    Goal::Fit | Goal::Release => false,
                },
            }));
            let (size, doomed) = (group.instances.len() as u32, census.doomed(at));
            let kept = match view.goal {
                Goal::Roll | Goal::Boot if group.ledger.surge > doomed => base(group),
                Goal::Fit => view.limit(group).unwrap_or(size),
                _ => size,
            };
            (kept..size - doomed).for_each(|_| census.doom_one(at, view));
        }
        census
    }

    /// Picks the machine that a group which is too large misses least. The choice holds from one turn to the next.
    fn doom_one(&mut self, group: usize, view: &View) {
        let spared =
            || self.machines.iter().enumerate().filter(|(_, machine)| machine.group == group && !machine.doomed);
        let choice = spared().min_by_key(|(_, machine)| {
            let Machine { instance, node, .. } = machine;
            let in_zone = spared().filter(|(_, other)| other.instance.zone == instance.zone).count();
            let own = node.is_some_and(|node| Some(node.name.as_str()) == view.own_node);
            let tried = node.is_some_and(|node| node.annotations.contains_key(marks::DRAIN_START));
            let order = (instance.current, Reverse(instance.launched), &instance.id);
            // No node makes room for a machine that may never boot.
            let is_unproven = view.goal == Goal::Fit && self.is_barren(machine);
            // Where no machine has a Node, only the surge is known to hold no pods.
            let is_spare = !view.nodes_match && instance.current && view.groups[group].ledger.surge > 0;
            // Then the fullest zone, or AZRebalance would terminate an undrained node there.
            (
                !is_unproven,
                !(is_unproven && is_spare),
                !machine.is_draining(),
                Reverse(in_zone),
                node.is_some(),
                machine.is_available(),
                own,
                tried,
                order,
            )
        });
        if let Some((at, _)) = choice {
            self.machines[at].doomed = true;
        }
    }

    pub fn count(&self, test: impl Fn(&Machine<'a>) -> bool) -> u32 {
        self.machines.iter().filter(|machine| test(machine)).count() as u32
    }

    pub fn doomed(&self, group: usize) -> u32 {
        self.count(|machine| machine.group == group && machine.doomed)
    }

    /// Current machines that are ready, and so show that the configuration boots.
    pub fn proof(&self) -> u32 {
        self.count(|machine| machine.instance.current && machine.is_ready())
    }

    /// No machine of its configuration has a Node. A group launches such ones for the autoscaler too.
    pub fn is_barren(&self, machine: &Machine) -> bool {
        !self.joined.contains(machine.instance.configuration.as_str())
    }

    /// A surge instance of a configuration that has never joined, in a pool whose other instances have.
    pub fn is_failed_canary(&self, machine: &Machine, group: &Group) -> bool {
        let alike = |other: &Machine| other.instance.configuration == machine.instance.configuration;
        self.is_barren(machine)
            && self.count(|other| alike(other) && other.group == machine.group) <= group.ledger.surge
            && !self.joined.is_empty()
    }

    /// How many machines each of the group's zones has of those that pass `test`.
    pub fn by_zone(&self, at: usize, group: &'a Group, test: impl Fn(&Machine<'a>) -> bool) -> Vec<(&'a str, u32)> {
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
