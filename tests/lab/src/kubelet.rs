//! Stands in for the kubelets of all of a cluster's nodes. Nothing runs: pods only go through their states.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use crate::{ControlPlane, Machine, NodeRunner, lock, nodes};

/// A pod takes this many seconds to start and to stop, unless its annotation of the same name says otherwise.
pub const SECONDS: &str = "lab/seconds";
const USUAL_SECONDS: f64 = 0.2;
/// A pod with this annotation never becomes ready, or with the value `finish` succeeds.
pub const FATE: &str = "lab/fate";

pub struct Kubelets {
    client: Client,
    nodes: Arc<Mutex<BTreeSet<String>>>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

#[async_trait]
impl NodeRunner for Kubelets {
    const API_ADDRESS: &str = "127.0.0.1";

    async fn start(plane: &ControlPlane) -> Result<Self> {
        let client = plane.client.clone();
        let nodes = Arc::<Mutex<BTreeSet<String>>>::default();
        let tasks = [tokio::spawn(run_pods(client.clone())), tokio::spawn(renew_leases(client.clone(), nodes.clone()))];
        Ok(Self { client, nodes, _tasks: tasks.map(AbortOnDropHandle::new) })
    }

    async fn add(&self, machine: &Machine) -> Result<()> {
        self.join(machine.name, machine.provider_id, machine.pool).await
    }

    async fn remove(&self, name: &str) -> Result<Vec<Pod>> {
        lock(&self.nodes).remove(name);
        let pods = self.pods(name).await?;
        nodes::delete(&self.client, name, &pods).await?;
        Ok(pods)
    }
}

impl Kubelets {
    pub async fn join(&self, name: &str, provider_id: &str, pool: &str) -> Result<()> {
        let room = json!({"pods": "250", "cpu": "64", "memory": "256Gi"});
        let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now(), "lastTransitionTime": now()});
        let labels = json!({"pool": pool, "kubernetes.io/hostname": name, "kubernetes.io/os": "linux"});
        let about = json!({"kubeletVersion": self.client.apiserver_version().await?.git_version});
        let node = json!({
            "metadata": {"name": name, "labels": labels},
            "spec": {"providerID": provider_id},
            "status": {"capacity": room, "allocatable": room, "conditions": [ready], "nodeInfo": about},
        });
        let nodes = Api::<Node>::all(self.client.clone());
        let mut node = nodes.create(&Default::default(), &serde_json::from_value(node)?).await?;
        lock(&self.nodes).insert(name.to_owned());
        // The node controller would lift the not-ready taint only on its next round, up to five seconds later.
        while let Some(taints) = node
            .spec
            .as_ref()
            .and_then(|spec| spec.taints.as_ref())
            .filter(|taints| taints.iter().any(|taint| taint.key.ends_with("/not-ready")))
        {
            let others: Vec<_> = taints.iter().filter(|taint| !taint.key.ends_with("/not-ready")).collect();
            let patch = json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": others}});
            node = match nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await {
                Err(_) => nodes.get(name).await?,
                Ok(node) => node,
            };
        }
        Ok(())
    }

    pub async fn pods(&self, node: &str) -> Result<Vec<Pod>> {
        nodes::pods_on(&self.client, node).await
    }

    /// For a machine whose Node outlasts a reboot. False if there is no such Node.
    pub async fn set_ready(&self, name: &str, is_ready: bool) -> Result<bool> {
        let status = if is_ready { "True" } else { "False" };
        let ready = json!({"type": "Ready", "status": status, "lastHeartbeatTime": now(), "lastTransitionTime": now()});
        let patch = Patch::Merge(json!({"status": {"conditions": [ready]}}));
        match Api::<Node>::all(self.client.clone()).patch_status(name, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(refusal)) if refusal.code == 404 => return Ok(false),
            result => drop(result?),
        }
        // The node controller may have marked its pods as not Ready meanwhile.
        for pod in self.pods(name).await?.iter().filter(|_| is_ready) {
            start(self.client.clone(), pod).await;
        }
        Ok(true)
    }

    pub async fn set_system_uuid(&self, name: &str, uuid: &str) -> Result<()> {
        let patch = Patch::Merge(json!({"status": {"nodeInfo": {"systemUUID": uuid}}}));
        Ok(Api::<Node>::all(self.client.clone()).patch_status(name, &PatchParams::default(), &patch).await.map(drop)?)
    }

    pub async fn label(&self, name: &str, key: &str, value: &str) -> Result<()> {
        nodes::label(&self.client, name, key, value).await
    }
}

/// Tries until it works, or the API server says that the pod is gone or is another by now.
async fn persist<T, F: Future<Output = kube::Result<T>>>(request: impl Fn() -> F) {
    let is_passing = |error| !matches!(error, kube::Error::Api(refusal) if [404, 409, 422].contains(&refusal.code));
    while request().await.is_err_and(is_passing) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

pub async fn remove(client: Client, pod: &Pod) {
    let options =
        DeleteParams::default().grace_period(0).preconditions(Preconditions { uid: pod.uid(), resource_version: None });
    let (pods, name) = (Api::<Pod>::namespaced(client, &pod.namespace().unwrap_or_default()), pod.name_any());
    persist(|| pods.delete(&name, &options)).await;
}

async fn start(client: Client, pod: &Pod) {
    let fate = pod.annotations().get(FATE).map(String::as_str);
    let ready =
        json!({"type": "Ready", "status": if fate.is_none() { "True" } else { "False" }, "lastTransitionTime": now()});
    let container = |name: &str| {
        json!({
            "name": name, "ready": fate.is_none(), "state": {"running": {}}, "image": "", "imageID": "", "restartCount": 0,
        })
    };
    let containers: Vec<_> = pod
        .spec
        .iter()
        .flat_map(|spec| &spec.containers)
        .filter(|_| fate != Some("finish"))
        .map(|it| container(&it.name))
        .collect();
    let status = json!({
        "phase": if fate == Some("finish") { "Succeeded" } else { "Running" }, "conditions": [ready],
        "containerStatuses": containers,
    });
    let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid()}, "status": status}));
    let (pods, name, options) =
        (Api::<Pod>::namespaced(client, &pod.namespace().unwrap_or_default()), pod.name_any(), PatchParams::default());
    persist(|| pods.patch_status(&name, &options, &patch)).await;
}

async fn run_pods(client: Client) {
    let bound = watcher::Config::default().fields("spec.nodeName!=");
    let (mut pods, mut seen) =
        (watcher(Api::<Pod>::all(client.clone()), bound).default_backoff().applied_objects().boxed(), BTreeSet::new());
    while let Some(event) = pods.next().await {
        let Ok(pod) = event else { continue };
        let is_ending = pod.metadata.deletion_timestamp.is_some();
        if seen.insert((pod.uid(), is_ending)) {
            let (client, seconds) = (
                client.clone(),
                pod.annotations().get(SECONDS).and_then(|text| text.parse().ok()).unwrap_or(USUAL_SECONDS),
            );
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
                if is_ending { remove(client, &pod).await } else { start(client, &pod).await }
            });
        }
    }
}

async fn renew_leases(client: Client, nodes: Arc<Mutex<BTreeSet<String>>>) {
    let leases = Api::<Lease>::namespaced(client, "kube-node-lease");
    loop {
        tokio::time::sleep(Duration::from_secs(10)).await;
        let names = lock(&nodes).clone();
        for name in names {
            let spec = json!({
                "holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": format!("{:.6}", Timestamp::now()),
            });
            let lease = json!({
                "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": spec,
            });
            // One that is missed is made up for in the next round.
            let _ = leases.patch(&name, &PatchParams::apply("kubelet"), &Patch::Apply(lease)).await;
        }
    }
}
