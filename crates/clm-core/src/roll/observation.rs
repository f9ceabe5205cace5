//! What the monitor can see of a cluster's pods. Asking for something notes that it is wanted, so the engine watches
//! only that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use crate::time::Alarm;
use crate::workload::{Budget, Owner, Pod, WorkloadName};

const SCALE_POLL: Duration = Duration::from_secs(5);

/// A reading of a controller's replicas.
#[derive(Debug, Clone, Copy)]
pub struct Scale {
    /// `None` if it may not be read. A controller that is gone has 0.
    pub replicas: Option<u32>,
    pub read_at: Timestamp,
}

#[derive(Debug, Default)]
pub struct Wanted {
    /// An empty name stands for the pods that have no node.
    pub nodes: BTreeSet<String>,
    pub namespaces: BTreeSet<String>,
    /// The controllers whose replicas are to be read now, by UID. Each with its namespace.
    pub scales: BTreeMap<String, (String, Owner)>,
    pub budgets: bool,
    /// Something that was asked for was not there, so the verdicts must not be acted on.
    pub is_lacking: bool,
}

pub struct Observation<'a> {
    pub alarm: Alarm,
    pub by_node: BTreeMap<&'a str, &'a [Pod]>,
    pub by_namespace: BTreeMap<&'a str, &'a [Pod]>,
    pub scales: &'a BTreeMap<String, Scale>,
    /// Of the whole cluster, if they were listed just now.
    pub budgets: Option<&'a [Budget]>,
    pub wanted: Wanted,
}

impl<'a> Observation<'a> {
    pub fn is_complete(&self) -> bool {
        !self.wanted.is_lacking
    }

    fn noting<T>(&mut self, found: Option<T>) -> Option<T> {
        self.wanted.is_lacking |= found.is_none();
        found
    }

    pub(super) fn pods_on(&mut self, node: &str) -> Option<&'a [Pod]> {
        self.wanted.nodes.insert(node.to_owned());
        self.noting(self.by_node.get(node).copied())
    }

    pub(super) fn pods_in(&mut self, namespace: &str) -> Option<&'a [Pod]> {
        self.wanted.namespaces.insert(namespace.to_owned());
        self.noting(self.by_namespace.get(namespace).copied())
    }

    pub(super) fn all_budgets(&mut self) -> Option<&'a [Budget]> {
        self.wanted.budgets = true;
        self.noting(self.budgets)
    }

    /// `None` until they are read. Inside, `None` if they cannot be.
    pub(super) fn replicas(&mut self, namespace: &str, owner: &Owner) -> Option<Option<u32>> {
        if !WorkloadName::of(namespace, owner).has_replicas() {
            return Some(None);
        }
        let fresh = self.scales.get(&owner.uid).filter(|scale| !self.alarm.elapsed(scale.read_at, SCALE_POLL));
        if fresh.is_none() {
            self.wanted.scales.insert(owner.uid.clone(), (namespace.to_owned(), owner.clone()));
        }
        self.noting(fresh.map(|scale| scale.replicas))
    }

    /// It is Ready, and not just between two crashes.
    pub(super) fn is_steady(&mut self, pod: &Pod) -> bool {
        pod.steady_at().is_some_and(|moment| self.alarm.reached(moment))
    }
}
