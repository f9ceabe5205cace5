//! A model of a Kubernetes cluster: nodes, the pods of some applications, their budgets and their volumes.

mod eviction;
mod workloads;

use std::collections::BTreeMap;
use std::time::Duration;

use clm_core::Strings;
use clm_core::node::{Node, NodePatch, Readiness};
use clm_core::time::{self, Alarm};
use clm_core::workload::{HASH_LABEL, Owner, Pod};
use clm_engine::ports::{Error, Kind, Result};
use jiff::Timestamp;
use serde_json::Value;

pub use eviction::Rule;

/// Pods that a controller keeps at a number.
#[derive(Debug, Clone)]
pub struct App {
    pub replicas: usize,
    /// What its pods are made from. The owner's kind says how: a StatefulSet reuses names, a DaemonSet has one a node.
    pub template: Pod,
    /// Its new pods never become ready.
    pub crashes: bool,
    pub max_unavailable: u32,
    /// At most one of its pods runs on a node.
    pub spreads: bool,
    /// Its claims are bound to volumes on its pods' nodes.
    pub has_local_volumes: bool,
    /// Its claims are bound to volumes in this zone.
    pub zone: Option<String>,
}

impl App {
    /// A Deployment has one ReplicaSet, and a `maxSurge` of 25%.
    pub fn new(name: &str, kind: &str, replicas: usize) -> Self {
        let mut labels = Strings::from([("app".to_owned(), name.to_owned())]);
        let mut owner = Owner { kind: kind.to_owned(), name: name.to_owned(), uid: name.to_owned() };
        if kind == "Deployment" {
            labels.insert(HASH_LABEL.to_owned(), "h".to_owned());
            owner = Owner { kind: "ReplicaSet".to_owned(), name: format!("{name}-h"), ..owner };
        }
        let template = Pod { namespace: "default".to_owned(), labels, owner: Some(owner), ..Pod::default() };
        Self {
            replicas,
            template,
            crashes: false,
            max_unavailable: 0,
            spreads: false,
            has_local_volumes: false,
            zone: None,
        }
    }
}

/// What is wrong with a node that is Ready. A word in the name of its machine's image says so.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Defect {
    /// `no-pods`: none starts.
    NoPods,
    /// `no-apps`: DaemonSet pods run, and no other becomes Ready.
    NoApps,
    /// `tainted`: the scheduler puts nothing on it.
    Tainted,
}

impl Defect {
    pub fn of(image: &str) -> Option<Self> {
        let words = [("no-pods", Self::NoPods), ("no-apps", Self::NoApps), ("tainted", Self::Tainted)];
        words.into_iter().find(|(word, _)| image.contains(word)).map(|(_, defect)| defect)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Delays {
    pub start: Duration,
    pub stop: Duration,
    pub detach: Duration,
}

impl Default for Delays {
    fn default() -> Self {
        Self { start: Duration::from_secs(10), stop: Duration::from_secs(10), detach: Duration::from_secs(15) }
    }
}

#[derive(Debug, Default)]
pub struct Cluster {
    pub now: Timestamp,
    pub delays: Delays,
    /// That of the API server, if it is not 1.34.
    pub version: Option<String>,
    pub nodes: BTreeMap<String, Node>,
    /// By node.
    pub defects: BTreeMap<String, Defect>,
    pub pods: Vec<Pod>,
    pub apps: BTreeMap<String, App>,
    pub rules: BTreeMap<String, Rule>,
    /// The node and the claim of each attached volume, and when it will be detached.
    pub volumes: BTreeMap<(String, String), Option<Timestamp>>,
    /// By kind, namespace and name.
    pub objects: BTreeMap<(String, String, String), Value>,
    pub stamp: Option<clm_core::state::Stamp>,
    /// What `clm` keeps in Secrets, by name.
    pub records: BTreeMap<String, Vec<u8>>,
    pub events: Vec<String>,
    /// Every eviction request: the pod's name, and whether it was granted.
    pub evictions: Vec<(String, bool)>,
    /// The evictions that took more of an application than its strategy allows.
    pub excesses: Vec<String>,
    /// By application, when each eviction was made that no new Ready pod has made up for.
    outstanding: BTreeMap<String, Vec<Timestamp>>,
    /// When each pod will be ready.
    starting: BTreeMap<String, Timestamp>,
    serial: u64,
}

impl Cluster {
    fn next(&mut self) -> String {
        self.serial += 1;
        self.serial.to_string()
    }

    pub fn join(&mut self, name: &str, provider_id: &str, labels: Strings) {
        let name = name.to_owned();
        let provider_id = provider_id.to_owned();
        let uid = self.next();
        self.nodes.insert(
            name.clone(),
            Node {
                name,
                resource_version: uid.clone(),
                uid,
                provider_id,
                readiness: Readiness::Ready,
                kubelet_version: "v1.34.0".to_owned(),
                labels,
                ..Node::default()
            },
        );
    }

    /// For a node whose machine has just booted from this image.
    pub fn boot_from(&mut self, node: &str, image: &str) {
        self.defects.remove(node);
        self.defects.extend(Defect::of(image).map(|defect| (node.to_owned(), defect)));
    }

    pub fn leave(&mut self, node: &str) {
        self.nodes.remove(node);
        self.defects.remove(node);
        self.pods.retain(|pod| pod.node != node);
        self.volumes.retain(|(attached, _), _| attached != node);
    }

    pub fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) -> Option<Node> {
        let version = self.next();
        let node = self.nodes.get_mut(name)?;
        edit(node);
        node.resource_version = version;
        Some(node.clone())
    }

    pub fn patch_node(&mut self, patch: &NodePatch) -> Result<Option<Node>> {
        if self
            .nodes
            .get(&patch.name)
            .is_some_and(|node| !patch.resource_version.is_empty() && node.resource_version != patch.resource_version)
        {
            return Err(Error::new(Kind::Conflict, "the object has been modified"));
        }
        Ok(self.edit_node(&patch.name, |node| {
            for (map, changes) in [(&mut node.labels, &patch.labels), (&mut node.annotations, &patch.annotations)] {
                map.retain(|key, _| !changes.contains_key(key));
                map.extend(changes.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?))));
            }
            node.taints = patch.taints.clone().unwrap_or(node.taints.clone());
            node.unschedulable = patch.unschedulable.unwrap_or(node.unschedulable);
        }))
    }

    /// A pod that is running already.
    pub fn place(&mut self, pod: Pod) {
        let uid = self.next();
        self.volumes.extend(pod.claims.iter().map(|claim| ((pod.node.clone(), claim.clone()), None)));
        self.pods.push(Pod { uid, created: self.now, ..pod });
    }

    pub fn of<'a>(&'a self, app: &'a str) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(move |pod| pod.owner.as_ref().is_some_and(|owner| owner.uid == app))
    }

    pub fn advance(&mut self, now: Timestamp) -> Option<Timestamp> {
        self.now = now;
        let mut alarm = Alarm::at(now);
        let has_kubelet =
            |pod: &Pod| self.nodes.get(&pod.node).is_none_or(|node| node.readiness != Readiness::Unreachable);
        self.pods.retain(|pod| pod.deadline.is_none_or(|deadline| !has_kubelet(pod) || !alarm.reached(deadline)));
        let apps = std::mem::take(&mut self.apps);
        apps.iter().for_each(|(name, app)| self.reconcile(name, app));
        self.apps = apps;
        self.schedule();
        self.start_pods(&mut alarm);
        for deadline in self.pods.iter().filter_map(|pod| pod.deadline) {
            alarm.reached(deadline);
        }
        let in_use =
            |node: &str, claim: &String| self.pods.iter().any(|pod| pod.node == node && pod.claims.contains(claim));
        self.volumes.retain(|(node, claim), due| {
            in_use(node, claim) || !alarm.reached(*due.get_or_insert(time::after(now, self.delays.detach)))
        });
        let is_stale =
            |node: &&Node| node.has_volumes != self.volumes.keys().any(|(attached, _)| *attached == node.name);
        for name in self.nodes.values().filter(is_stale).map(|node| node.name.clone()).collect::<Vec<_>>() {
            self.edit_node(&name, |node| node.has_volumes = !node.has_volumes);
        }
        alarm.next
    }

    pub fn delete(&mut self, uid: &str) -> bool {
        let found = self.pods.iter_mut().find(|pod| pod.uid == uid);
        found.map(|pod| pod.deadline.get_or_insert(time::after(self.now, self.delays.stop))).is_some()
    }
}
