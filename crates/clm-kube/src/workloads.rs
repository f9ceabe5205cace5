//! Pods, their budgets, and the ways to make a pod go.

use std::time::Duration;

use async_trait::async_trait;
use clm_core::drain::Answer;
use clm_core::workload::{Budget, Owner, Pod};
use clm_engine::ports::{Pods, Result, Watch, Workloads};
use http::Method;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, ReplicaSet};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::Api;
use serde_json::json;

use crate::convert;
use crate::session::{MERGE, Reply, Session, escape};

const JSON: &str = "application/json";

fn path(pod: &Pod) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", escape(&pod.namespace), escape(&pod.name))
}

fn apps_path(pod: &Pod, resource: &str, owner: &Owner) -> String {
    format!("/apis/apps/v1/namespaces/{}/{resource}/{}", escape(&pod.namespace), escape(&owner.name))
}

fn answer(reply: &Reply) -> Result<Answer> {
    if reply.code() < 300 {
        return Ok(Answer::Accepted);
    }
    let status = reply.status();
    let (causes, seconds) =
        status.details.map(|details| (details.causes, details.retry_after_seconds)).unwrap_or_default();
    let message = causes.first().map_or(status.message, |cause| cause.message.clone());
    match reply.code() {
        404 => Ok(Answer::Gone),
        409 if message.contains("UID") => Ok(Answer::Gone),
        429 => Ok(Answer::Refused { message, retry_after: (seconds > 0).then(|| Duration::from_secs(seconds.into())) }),
        500 if message.contains("more than one PodDisruptionBudget") => {
            Ok(Answer::Refused { message, retry_after: None })
        }
        _ => reply.ok().map(|()| Answer::Accepted),
    }
}

/// Whether a rollout starts the one new pod before it ends the one old pod.
fn surges_alone(spec: &DeploymentSpec) -> bool {
    let strategy = spec.strategy.clone().unwrap_or_default();
    let keeps_one = match strategy.rolling_update.and_then(|rolling| rolling.max_unavailable) {
        Some(IntOrString::Int(count)) => count == 0,
        Some(IntOrString::String(share)) => {
            share.trim_end_matches('%').parse::<u32>().is_ok_and(|percent| percent < 100)
        }
        None => true,
    };
    spec.replicas == Some(1) && spec.paused != Some(true) && strategy.type_.as_deref() != Some("Recreate") && keeps_one
}

#[async_trait]
impl Workloads for Session {
    fn watch_pods(&self, node: &str) -> Watch<Pod> {
        self.watch(Api::all, Some(format!("spec.nodeName={node}")), convert::pod)
    }

    fn watch_budgets(&self, namespace: &str) -> Watch<Budget> {
        let namespace = namespace.to_owned();
        self.watch(move |client| Api::namespaced(client, &namespace), None, convert::budget)
    }

    async fn pods(&self, which: Pods<'_>) -> Result<Vec<Pod>> {
        let (path, key, value) = match which {
            Pods::OnNode(node) => ("/api/v1/pods".to_owned(), "fieldSelector", format!("spec.nodeName={node}")),
            Pods::Selected { namespace, selector } => {
                (format!("/api/v1/namespaces/{}/pods", escape(namespace)), "labelSelector", selector.to_string())
            }
        };
        Ok(self.pages(&path, &[(key, &value)]).await?.into_iter().map(convert::pod).collect())
    }

    async fn budgets(&self, namespace: Option<&str>) -> Result<Vec<Budget>> {
        let within = namespace.map(|namespace| format!("namespaces/{}/", escape(namespace))).unwrap_or_default();
        Ok(self
            .pages(&format!("/apis/policy/v1/{within}poddisruptionbudgets"), &[])
            .await?
            .into_iter()
            .map(convert::budget)
            .collect())
    }

    async fn evict(&self, pod: &Pod) -> Result<Answer> {
        let metadata = json!({"name": pod.name, "namespace": pod.namespace});
        let body = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata,
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        answer(&self.send(Method::POST, &format!("{}/eviction", path(pod)), Some((JSON, &body))).await?)
    }

    async fn delete_pod(&self, pod: &Pod) -> Result<Answer> {
        answer(&self.send(Method::DELETE, &path(pod), Some((JSON, &json!({"preconditions": {"uid": pod.uid}})))).await?)
    }

    /// The annotation names the pod, so asking twice starts one rollout.
    async fn replace_pod(&self, pod: &Pod) -> Result<Answer> {
        let Some(owner) = &pod.owner else { return Ok(Answer::NotApplicable) };
        let set: Option<ReplicaSet> = self.get(&apps_path(pod, "replicasets", owner)).await?.found()?;
        let Some(owner) =
            set.and_then(|set| convert::controller(&set.metadata)).filter(|owner| owner.kind == "Deployment")
        else {
            return Ok(Answer::NotApplicable);
        };
        let path = apps_path(pod, "deployments", &owner);
        let deployment: Option<Deployment> = self.get(&path).await?.found()?;
        let Some(deployment) = deployment.filter(|deployment| deployment.spec.as_ref().is_some_and(surges_alone))
        else {
            return Ok(Answer::NotApplicable);
        };
        let template = json!({"metadata": {"annotations": {"clm/replaces": pod.uid}}});
        let body = json!({
            "metadata": {"resourceVersion": deployment.metadata.resource_version}, "spec": {"template": template},
        });
        self.send(Method::PATCH, &format!("{path}?fieldManager=clm-drain"), Some((MERGE, &body)))
            .await?
            .ok()
            .map(|()| Answer::Accepted)
    }

    async fn announce(&self, pod: &Pod, reason: &str, message: &str) -> Result<()> {
        let now = format!("{:.0}", jiff::Timestamp::now());
        let event = json!({
            "metadata": {"generateName": format!("{:.200}.", pod.name).replace("-.", ".").replace("..", ".") + "clm-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid},
            "type": "Warning", "reason": reason, "message": message, "source": {"component": "clm"},
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        self.send(Method::POST, &format!("/api/v1/namespaces/{}/events", escape(&pod.namespace)), Some((JSON, &event)))
            .await?
            .ok()
    }
}
