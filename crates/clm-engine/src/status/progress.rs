//! How far an update has come.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use clm_core::drain::DrainReport;
use clm_core::fleet::Place;
use clm_core::roll::{Counts, NodeView};
use clm_core::waiting::Wait;
use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::lock;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Render,
    Stacks,
    ControlPlane,
    Workers,
    Manifests,
    Removal,
    #[serde(rename = "release")]
    CleanUp,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Progress {
    pub phase: Phase,
    pub started: Timestamp,
    pub last_step: Timestamp,
    pub waiting: Option<Wait>,
    pub pools: BTreeMap<String, Counts>,
    /// By pool.
    pub nodes: BTreeMap<String, Vec<NodeView>>,
    pub drains: Vec<DrainReport>,
    pub warnings: Vec<String>,
    pub place: Place,
    /// It has made a change to the cluster.
    #[serde(skip)]
    pub has_changed: bool,
    /// When it last got its place.
    #[serde(skip)]
    pub place_since: Timestamp,
    /// Since when it has waited only for drains that someone else holds up.
    #[serde(skip)]
    pub blocked_since: Option<Timestamp>,
    /// What it is going to fail with, once it has turned back.
    #[serde(skip)]
    pub failure: Option<String>,
    /// Why the controller has cancelled it.
    #[serde(skip)]
    pub stopped_for: Option<String>,
    #[serde(skip)]
    pub is_preempted: bool,
}

impl Progress {
    pub fn show_pool(&mut self, name: &str, nodes: &[NodeView]) {
        self.pools.insert(name.to_owned(), Counts::of(nodes));
        self.nodes.insert(name.to_owned(), nodes.to_vec());
    }

    /// The nodes that have yet to go, and those that are new and ready.
    pub fn old_and_new(&self) -> (u32, u32) {
        self.pools.values().fold((0, 0), |(old, new), pool| (old + pool.old + pool.draining, new + pool.new))
    }
}

/// A [`Progress`] that its update keeps current.
#[derive(Debug, Clone, Default)]
pub struct Live(Arc<Mutex<Progress>>);

impl Live {
    pub fn get(&self) -> Progress {
        lock(&self.0).clone()
    }

    pub fn with<T>(&self, edit: impl FnOnce(&mut Progress) -> T) -> T {
        edit(&mut lock(&self.0))
    }
}

impl Serialize for Live {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.get().serialize(out)
    }
}
