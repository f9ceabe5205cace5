//! What the controller keeps of one cluster. Each is saved on its own, so a save costs the same in any fleet.

use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, ClusterId};
use crate::edits::EditLog;
use crate::fleet::Action;
use crate::health::Stall;
use crate::history::{Ending, UpdateRecord};
use crate::manifest::Manifest;
use crate::status::Status;
use crate::version::Revision;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterState {
    /// Only for a registry that cannot hold statuses itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record: Option<Record>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ownership: Option<Ownership>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registry: Option<EditLog>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied: Option<Applied>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall: Option<Stall>,
    /// Oldest first.
    pub history: Vec<UpdateRecord>,
}

impl ClusterState {
    /// Records what a health check has found `during` that time. A stall from before `resumed` has been forgiven.
    pub fn note_stall(
        &mut self,
        release: &Revision,
        error: Option<&str>,
        during: Range<Timestamp>,
        resumed: Option<Timestamp>,
    ) {
        // An update may have come in between.
        if self.history.last().is_some_and(|update| update.at > during.start) {
            return;
        }
        let Some(error) = error else {
            self.stall = None;
            return;
        };
        let id = release.release_id();
        if self.stall.as_ref().is_some_and(|stall| stall.release == id && Some(stall.at) > resumed) {
            return;
        }
        self.stall = Some(Stall { release: id.to_owned(), at: during.end, error: error.to_owned() });
        let failure = UpdateRecord {
            at: during.end,
            outcome: Ending::Failed,
            action: Action::Update,
            revision: release.id.clone(),
            release: id.to_owned(),
            seconds: 0,
            detail: Some(error.to_owned()),
            error: Some(error.to_owned()),
            attempts: 1,
        };
        failure.add_to(&mut self.history);
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub status: Status,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifecycle: Option<Transition>,
}

/// A change of `lifecycle_status` that could not be written to the registry. It holds while that still says `from`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Transition {
    pub from: String,
    pub to: String,
}

impl Record {
    pub fn overlay(&self, cluster: &mut Cluster) {
        cluster.status = self.status.clone();
        if let Some(transition) = self.lifecycle.as_ref().filter(|change| change.from == cluster.lifecycle_status) {
            cluster.lifecycle_status = transition.to.clone();
        }
    }
}

/// A state has found no [`Stamp`] in the cluster that tells of a loss.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ownership {
    /// That state's id.
    pub state: String,
    /// It has left its own.
    pub is_stamped: bool,
}

/// What a controller leaves in each cluster that it manages. One with an empty state can then tell a first start from
/// a loss.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub cluster: ClusterId,
    /// The id of the controller's state.
    pub state: String,
    /// What it last applied.
    pub version: String,
    pub at: Timestamp,
}

/// What the last successful update found in the channel, so that a health check need not render that again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub workloads: Vec<WorkloadRef>,
    /// The items `kubeconfig_context` and `health_timeout`, which may come from the channel's defaults.
    pub context: Option<String>,
    pub health_timeout_seconds: u64,
    /// The digest of the inventory that the update has left in the cluster.
    #[serde(default)]
    pub inventory: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<WatchedPool>,
    /// The pools of Auto Scaling groups whose launch templates others change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adopted_pools: Vec<String>,
}

impl Applied {
    /// Its nodes can become outdated with no new release.
    pub fn has_watched_pools(&self) -> bool {
        !self.hosts.is_empty() || !self.adopted_pools.is_empty()
    }
}

/// A pool of hosts, which others can add to at any time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WatchedPool {
    pub selector: String,
    pub version: String,
}

/// A Deployment, a StatefulSet or a DaemonSet of the channel.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WorkloadRef {
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl WorkloadRef {
    pub fn of(manifest: &Manifest) -> Option<Self> {
        (manifest.api_version() == "apps/v1").then(|| Self {
            kind: manifest.kind().to_owned(),
            namespace: manifest.namespace().map(str::to_owned),
            name: manifest.name().to_owned(),
        })
    }

    /// Enough of the object to look it up.
    pub fn manifest(&self) -> Result<Manifest, String> {
        let metadata = serde_json::json!({"namespace": self.namespace, "name": self.name});
        Manifest::new(
            String::new(),
            serde_json::json!({"apiVersion": "apps/v1", "kind": self.kind, "metadata": metadata}),
        )
    }
}
