//! Workloads whose containers really run. Both images hold busybox.

use anyhow::Result;
use serde_json::{Value, json};

use super::{RealNodes, Traffic};
use crate::{Cluster, Machine, eventually, workloads};

/// Every node has this image, also one with the fault `no-images`.
pub const BASE_IMAGE: &str = "lab/app:1";
pub const WEB_IMAGE: &str = "lab/web:1";
/// The node that requests enter by. It is in no pool, and runs none of the workloads.
pub const INGRESS: &str = "ingress";
/// A server ignores SIGTERM and answers for this long, as a real one does until kube-proxy has let go of it.
const GRACE_SECONDS: u32 = 4;

/// A Deployment of web servers with the default strategy, and its NodePort Service.
pub fn web(name: &str, replicas: usize) -> [Value; 2] {
    let mut deployment = workloads::app("Deployment", name, replicas, 0.0);
    deployment["spec"]["template"]["spec"] = json!({
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "containers": [{
            "name": "main", "image": WEB_IMAGE, "imagePullPolicy": "Never",
            "args": ["httpd", "-f", "-p", "8080", "-h", "/etc"],
            "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 5},
        }],
    });
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
        "spec": {"type": "NodePort", "selector": {"app": name}, "ports": [{"port": 8080}]},
    });
    [deployment, service]
}

/// A DaemonSet whose pods only wait.
pub fn daemon_set(name: &str) -> Value {
    let mut set = workloads::app("DaemonSet", name, 0, 0.0);
    set["spec"]["template"]["spec"] = json!({
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": BASE_IMAGE, "imagePullPolicy": "Never"}],
    });
    set
}

impl Cluster<RealNodes> {
    /// Boots the node that requests enter by.
    pub fn add_ingress(&self) -> Result<()> {
        let machine = Machine { name: INGRESS, provider_id: "", pool: INGRESS, image: "" };
        self.kubelets.boot(&machine, "ingress=only:NoSchedule")
    }

    /// Waits until a Service of [`web`] answers, and then sends it steady requests.
    pub async fn send_requests(&self, service: &str) -> Result<Traffic> {
        let found = self.plane.get(&format!("/api/v1/namespaces/default/services/{service}")).await?;
        let url = format!("http://{}:{}/passwd", self.kubelets.address(INGRESS), found["spec"]["ports"][0]["nodePort"]);
        let client = Traffic::client()?;
        let answers = async || Ok(client.get(&url).send().await?.status().is_success());
        eventually(&format!("an answer of {service}"), answers).await?;
        Ok(Traffic::start(client, url))
    }
}
