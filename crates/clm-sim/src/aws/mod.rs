//! A model of one AWS account and region. The simulation calls it directly, and the lab serves it over HTTP.
//!
//! It keeps to what AWS documents, and refuses what it does not model.

pub mod eks;
mod intrinsics;
mod network;
pub mod node_groups;
mod resources;
mod scaling;
mod stacks;
mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clm_core::Strings;
use clm_core::remnants::{DnsRecord, Rule};
use clm_core::time::Alarm;
use jiff::Timestamp;
use serde_json::Value;

pub use network::{Sort, Thing};
pub use scaling::{Departure, Ended, Group, Instance, Target};
pub use stacks::{ChangeSet, Difference, Stack, StackEvent};
pub use template::Resource;

pub const ZONES: [&str; 3] = ["eu-central-1a", "eu-central-1b", "eu-central-1c"];

#[derive(Debug, Clone, PartialEq)]
pub struct Refusal {
    pub code: &'static str,
    pub message: String,
}

pub fn invalid<T>(message: impl ToString) -> Result<T, Refusal> {
    Err(Refusal { code: "ValidationError", message: message.to_string() })
}

#[derive(Debug, Clone, Copy)]
pub struct Delays {
    pub stack: Duration,
    pub boot: Duration,
    /// From boot until a load balancer's check passes.
    pub health_check: Duration,
    pub deregistration: Duration,
}

impl Default for Delays {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { stack: seconds(40), boot: seconds(90), health_check: seconds(20), deregistration: seconds(300) }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Faults {
    /// A resource with this logical id cannot be created or updated.
    pub failing_resource: Option<String>,
    /// A change set with this logical id fails its early validation.
    pub invalid_resource: Option<String>,
    pub rollbacks_fail: bool,
    pub zones_without_capacity: BTreeSet<String>,
    pub impaired_zones: BTreeSet<String>,
    /// A launch takes this long to show in its group, and lands even if launches are suspended meanwhile.
    pub launch_delay: Duration,
    /// This many of the next instances never join.
    pub failed_boots: u32,
    /// Each subnet has only this many addresses left.
    pub free_addresses: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Account {
    pub id: String,
    pub now: Timestamp,
    pub delays: Delays,
    pub faults: Faults,
    /// Deleted ones too, which are found only by id.
    pub stacks: Vec<Stack>,
    pub change_sets: BTreeMap<String, ChangeSet>,
    pub groups: BTreeMap<String, Group>,
    /// The data of each version, the first at 0.
    pub launch_templates: BTreeMap<String, Vec<Value>>,
    pub eks_clusters: BTreeMap<String, eks::EksCluster>,
    /// Oldest first.
    pub eks_updates: Vec<eks::Update>,
    pub addon_versions: Vec<eks::AddonVersion>,
    pub buckets: BTreeMap<String, BTreeMap<String, Vec<u8>>>,
    /// Volumes that are attached to nothing, with their tags.
    pub volumes: BTreeMap<String, Strings>,
    /// By id.
    pub things: BTreeMap<String, Thing>,
    /// The instances that wait at a termination hook, each with its name.
    pub hooked: Strings,
    pub rules: Vec<Rule>,
    pub records: Vec<DnsRecord>,
    /// The instances that have ended, for whoever runs their nodes to collect.
    pub ended: Vec<Ended>,
    /// The zone and the network of each subnet that a stack has made.
    subnets: BTreeMap<String, (String, String)>,
    /// The last terminations by name, oldest first.
    departures: Vec<Departure>,
    tokens: BTreeSet<String>,
    serial: u64,
}

impl Account {
    pub fn new(id: &str, delays: Delays) -> Self {
        Self { id: id.to_owned(), delays, ..Self::default() }
    }

    fn next_id(&mut self, prefix: &str) -> String {
        self.serial += 1;
        format!("{prefix}-{:0>4.4}{:05}", self.id, self.serial)
    }

    /// Does what is due by `now`, and says when more will be.
    pub fn advance(&mut self, now: Timestamp) -> Option<Timestamp> {
        self.now = now;
        let mut alarm = Alarm::at(now);
        self.advance_stacks(&mut alarm);
        self.advance_groups(&mut alarm);
        if self.eks_updates.iter().any(|update| update.outcome.is_none()) {
            self.advance_eks(&mut alarm);
            self.advance_groups(&mut alarm);
        }
        alarm.next
    }

    pub fn instances(&self) -> impl Iterator<Item = (&Group, &Instance)> {
        self.groups.values().flat_map(|group| group.instances.iter().map(move |instance| (group, instance)))
    }

    pub fn free_addresses(&self) -> u32 {
        self.faults.free_addresses.unwrap_or(4000)
    }

    pub fn launch_data(&self, template: &str, version: usize) -> Option<&Value> {
        self.launch_templates.get(template)?.get(version.checked_sub(1)?)
    }

    /// All that exists, by name. An account is as it began if this is.
    pub fn contents(&self) -> Vec<String> {
        let stacks = self.stacks.iter().filter(|stack| stack.status != "DELETE_COMPLETE").map(|stack| &stack.name);
        let keyed = self.groups.keys().chain(self.launch_templates.keys()).chain(self.buckets.keys());
        let others = self.volumes.keys().chain(self.things.keys()).chain(self.rules.iter().map(|rule| &rule.id));
        let instances = self.instances().map(|(_, instance)| &instance.id);
        let records = self.records.iter().map(|record| format!("{} {}", record.kind, record.name));
        stacks.chain(keyed).chain(others).chain(instances).cloned().chain(records).collect()
    }

    /// The group of a pool, if it has only one.
    pub fn pool(&mut self, name: &str) -> Option<&mut Group> {
        self.groups.values_mut().find(|group| group.tags.get("NodePool").is_some_and(|pool| pool == name))
    }

    pub fn outputs(&self, stack: &str) -> Strings {
        self.stack(stack).map(|stack| stack.outputs.clone()).unwrap_or_default()
    }
}
