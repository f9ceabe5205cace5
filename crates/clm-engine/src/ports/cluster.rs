//! A cluster's Kubernetes API.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use clm_core::cluster::{Cluster, ClusterId};
use clm_core::drain::Answer;
use clm_core::drift::DriftState;
use clm_core::health::Lack;
use clm_core::inventory::LiveObject;
use clm_core::kube_version::KubeVersion;
use clm_core::manifest::{Deletion, Manifest, ObjectKey};
use clm_core::node::{Node, NodePatch};
use clm_core::secret::Secret;
use clm_core::state::Stamp;
use clm_core::workload::{Budget, Pod, Selector, Workload, WorkloadName};
use futures::stream::BoxStream;

use super::{Error, Hosts, Inspection, Result};

#[async_trait]
pub trait Tokens: Send + Sync {
    /// A bearer token that is good now. `refused` says that the last one was not.
    async fn token(&self, refused: bool) -> Result<Secret>;
}

/// A way in that the cloud has told of.
#[derive(Clone)]
pub struct Access {
    pub server: String,
    /// PEM.
    pub authority: Vec<u8>,
    pub tokens: Arc<dyn Tokens>,
}

#[async_trait]
pub trait Connector: Send + Sync {
    /// Sends no request.
    async fn connect(&self, cluster: &Cluster, access: Option<Access>) -> Result<Arc<dyn ClusterApi>>;
}

pub trait ClusterApi: Nodes + Workloads + Objects + ClusterRecords + Hosts + Inspection {}
impl<T: Nodes + Workloads + Objects + ClusterRecords + Hosts + Inspection> ClusterApi for T {}

#[derive(Debug, Clone, PartialEq)]
pub enum Event<T> {
    /// Everything there is. A watch begins with this, and may repeat it.
    Reset(Vec<T>),
    Upsert(T),
    Remove(T),
}

/// After an error it is dropped, and a new one is started.
pub type Watch<T> = BoxStream<'static, Result<Event<T>>>;

#[async_trait]
pub trait Nodes: Send + Sync {
    /// Whether the API server is ready.
    async fn ping(&self) -> Result<()>;
    /// One Node, or all of them.
    fn watch_nodes(&self, name: Option<&str>) -> Watch<Node>;
    async fn nodes(&self, selector: &str) -> Result<Vec<Node>>;
    /// Gives the Node as it is afterwards, or `None` if it is gone.
    async fn patch_node(&self, patch: &NodePatch) -> Result<Option<Node>>;
    /// The volumes that are attached to it, but for those of the claims in `except`.
    async fn volumes(&self, node: &str, except: &[(String, String)]) -> Result<Vec<String>>;
}

#[derive(Debug, Clone, Copy)]
pub enum Pods<'a> {
    /// With an empty name, those that have no node yet.
    OnNode(&'a str),
    Selected {
        namespace: &'a str,
        selector: &'a Selector,
    },
    /// Those that a drain has taken from their ReplicaSet.
    Detached,
}

#[async_trait]
pub trait Workloads: Send + Sync {
    fn watch_pods(&self, node: &str) -> Watch<Pod>;
    fn watch_namespace(&self, namespace: &str) -> Watch<Pod>;
    fn watch_budgets(&self, namespace: &str) -> Watch<Budget>;
    async fn pods(&self, which: Pods<'_>) -> Result<Vec<Pod>>;
    /// Of one namespace, or of all.
    async fn budgets(&self, namespace: Option<&str>) -> Result<Vec<Budget>>;
    /// `None` if it is gone.
    async fn workload(&self, name: WorkloadName<'_>) -> Result<Option<Workload>>;
    /// What its volumes, or the objects that select it, have against detaching it and running a second copy.
    async fn surge_obstacle(&self, pod: &Pod) -> Result<Option<String>>;
    /// The names of its PersistentVolumes whose data is on its node.
    async fn local_volumes(&self, pod: &Pod) -> Result<Vec<String>>;
    /// This and the next three act only on the pod with that UID. It is forbidden only for want of the right.
    async fn evict(&self, pod: &Pod) -> Result<Answer>;
    async fn delete_pod(&self, pod: &Pod) -> Result<Answer>;
    /// Takes off the label by which its ReplicaSet selects it, and marks it in the same write.
    async fn detach(&self, pod: &Pod) -> Result<Answer>;
    async fn reattach(&self, pod: &Pod) -> Result<Answer>;
    /// Makes a Kubernetes Event.
    async fn announce(&self, pod: &Pod, reason: &str, message: &str) -> Result<()>;
}

#[derive(Debug, Clone, PartialEq)]
pub enum Served {
    Yes {
        deprecation: Option<String>,
        removed_in: Option<KubeVersion>,
    },
    /// With the versions that its API group does have.
    No {
        versions: Vec<String>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Difference {
    None,
    Absent,
    Changed,
    /// `kubectl apply` or Helm owns fields of it, and a plain apply would leave those behind.
    Foreign,
    /// It has changed in a way that a plain apply cannot make.
    Obstructed,
    /// It is being deleted, and has to be made anew afterwards.
    Terminating,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Comparison {
    pub difference: Difference,
    /// Why a dry run of the apply has failed.
    pub rejection: Option<Error>,
}

impl From<Difference> for Comparison {
    fn from(difference: Difference) -> Self {
        Self { difference, rejection: None }
    }
}

/// What an apply would do to an object.
#[derive(Debug, Clone, PartialEq)]
pub struct DryRun {
    /// Null if it does not exist.
    pub before: serde_json::Value,
    pub after: serde_json::Value,
    /// The other field managers that have some of the manifest's fields.
    pub rivals: BTreeSet<String>,
}

/// How an object differs from its manifest.
pub struct Drift {
    pub state: DriftState,
    /// The rest of a sentence that begins with the object. It has no value of any field.
    pub detail: String,
    /// The manifest, without the fields that other controllers have taken. `None` if applying it would not help.
    pub repair: Option<Manifest>,
}

/// One object in a cluster.
#[derive(Debug, Clone, PartialEq)]
pub struct Object {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    pub uid: String,
}

impl From<&Manifest> for Object {
    /// For a manifest that was read from the cluster.
    fn from(live: &Manifest) -> Self {
        Self {
            api_version: live.api_version().to_owned(),
            kind: live.kind().to_owned(),
            namespace: live.namespace().map(str::to_owned),
            name: live.name().to_owned(),
            uid: live.object()["metadata"]["uid"].as_str().unwrap_or_default().to_owned(),
        }
    }
}

/// What `clm` keeps in a cluster for itself. Several entries of a registry can share an API server, so each has its own.
#[async_trait]
pub trait ClusterRecords: Send + Sync {
    async fn read_stamp(&self, cluster: &ClusterId) -> Result<Option<Stamp>>;
    async fn write_stamp(&self, stamp: &Stamp) -> Result<()>;
    /// A record is guarded as a Secret is. One that was written only in part is `None`.
    async fn read_record(&self, cluster: &ClusterId, name: &str) -> Result<Option<Vec<u8>>>;
    /// The records of that name that the other entries have.
    async fn read_neighbours_records(&self, cluster: &ClusterId, name: &str) -> Result<Vec<Vec<u8>>>;
    async fn write_record(&self, cluster: &ClusterId, name: &str, bytes: &[u8]) -> Result<()>;
    async fn delete_record(&self, cluster: &ClusterId, name: &str) -> Result<()>;
}

#[async_trait]
pub trait Objects: Send + Sync {
    /// Such as `v1.34.3`.
    async fn kubernetes_version(&self) -> Result<String>;
    /// All that it serves, as `group/version` and `group/version/Kind`.
    async fn api_versions(&self) -> Result<BTreeSet<String>>;
    /// A kubeconfig with the present credentials, for Helm.
    async fn kubeconfig(&self) -> Result<Secret>;
    /// The manifest of a release that Helm itself has deployed.
    async fn helm_release(&self, namespace: &str, name: &str) -> Result<Option<String>>;
    /// Only a yes is ever remembered.
    async fn serves(&self, api_version: &str, kind: &str) -> Result<Served>;
    /// Changes nothing.
    async fn compare(&self, manifest: &Manifest) -> Result<Comparison>;
    /// Changes nothing.
    async fn dry_run_apply(&self, manifest: &Manifest) -> Result<DryRun>;
    async fn is_namespace_terminating(&self, name: &str) -> Result<bool>;
    /// Whether the credentials allow a verb on all of a resource, such as `pods/eviction` or `deployments.apps`.
    async fn allows(&self, verb: &str, resource: &str) -> Result<bool>;
    /// Makes an object that is foreign or obstructed fit for an apply.
    async fn prepare(&self, manifest: &Manifest) -> Result<()>;
    /// Gives the API server's warnings. While the object is being deleted, it fails for the time being.
    async fn apply(&self, manifest: &Manifest) -> Result<Vec<String>>;
    /// Whether an object is healthy, by the usual conventions for its status. If not, what it lacks.
    async fn lack(&self, manifest: &Manifest) -> Result<Option<Lack>>;
    /// Changes nothing. `None` if the object is as its manifest has it, or has opted out.
    async fn drift(&self, manifest: &Manifest) -> Result<Option<Drift>>;
    /// In that API version, or in another if that is gone. `None` if there is no such object, or no such kind.
    async fn live_object(&self, api_version: &str, key: &ObjectKey) -> Result<Option<LiveObject>>;
    /// `None` if the cluster does not know the kind.
    async fn find(&self, deletion: &Deletion) -> Result<Option<Vec<Object>>>;
    /// The objects of `Kind.group` that match, in all namespaces. `None` if the cluster does not know the kind.
    async fn list(&self, kind: &str, selector: &str) -> Result<Option<Vec<serde_json::Value>>>;
    /// A JSON merge patch.
    async fn patch(&self, object: &Object, patch: &serde_json::Value) -> Result<()>;
    async fn delete(&self, object: &Object, how: &Deletion) -> Result<()>;
}
