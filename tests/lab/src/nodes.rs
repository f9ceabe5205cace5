//! What faked and real nodes have in common.

use anyhow::Result;
use async_trait::async_trait;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::ControlPlane;

/// A machine that is to become a node.
pub struct Machine<'a> {
    pub name: &'a str,
    pub provider_id: &'a str,
    pub pool: &'a str,
    pub image: &'a str,
}

/// Runs the nodes of one cluster.
#[async_trait]
pub trait NodeRunner: Sized + Send + Sync + 'static {
    /// Where the API server must listen for these nodes to reach it.
    const API_ADDRESS: &str;

    async fn start(plane: &ControlPlane) -> Result<Self>;
    async fn add(&self, machine: &Machine) -> Result<()>;
    /// The machine is gone, and so is its Node. Gives the pods that were on it.
    async fn remove(&self, name: &str) -> Result<Vec<Pod>>;
}

pub async fn pods_on(client: &Client, node: &str) -> Result<Vec<Pod>> {
    let on_it = ListParams::default().fields(&format!("spec.nodeName={node}"));
    Ok(Api::<Pod>::all(client.clone()).list(&on_it).await?.items)
}

/// The names of the pods that a drain would have moved. One that was evicted before it ever started is not among them:
/// on a node with no network plugin, the kubelet cannot remove it.
pub fn workload_pods(pods: Vec<Pod>) -> Vec<String> {
    let stays = |pod: &Pod| pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet");
    let is_void = |pod: &Pod| {
        pod.metadata.deletion_timestamp.is_some()
            && pod.status.as_ref().and_then(|it| it.phase.as_deref()) == Some("Pending")
    };
    pods.iter().filter(|pod| !stays(pod) && !is_void(pod)).map(Pod::name_any).collect()
}

pub async fn label(client: &Client, node: &str, key: &str, value: &str) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"labels": {key: value}}}));
    Api::<Node>::all(client.clone()).patch(node, &PatchParams::default(), &patch).await?;
    Ok(())
}

/// Does what the cloud controller and the pod garbage collector do once a machine has ended.
pub async fn delete(client: &Client, node: &str, pods: &[Pod]) -> Result<()> {
    match Api::<Node>::all(client.clone()).delete(node, &DeleteParams::default()).await {
        // The machine ended before its kubelet had registered.
        Err(kube::Error::Api(refusal)) if refusal.code == 404 => {}
        result => drop(result?),
    }
    futures::future::join_all(pods.iter().map(|pod| crate::kubelet::remove(client.clone(), pod))).await;
    Ok(())
}
