//! Pods, their budgets, and the ways to make a pod go.

use std::time::Duration;

use async_trait::async_trait;
use clm_core::drain::Answer;
use clm_core::workload::{Budget, DETACHED_FROM, DETACHED_LABEL, HASH_LABEL, Pod, Workload, WorkloadName};
use clm_engine::ports::{Pods, Result, Watch, Workloads};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Api;
use kube::api::{DeleteParams, EvictParams, ListParams, Preconditions};
use kube::core::Request;
use serde_json::{Value, json};

use crate::convert;
use crate::session::{Reply, Session, all, labelled, within};

fn home(pod: &Pod) -> Request {
    within::<core::Pod>(&pod.namespace)
}

fn only(pod: &Pod) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid: Some(pod.uid.clone()), resource_version: None })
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

impl Session {
    async fn relabel(&self, pod: &Pod, labels: Value, detached_from: Option<&str>) -> Result<Answer> {
        let metadata = json!({"uid": pod.uid, "labels": labels, "annotations": {DETACHED_FROM: detached_from}});
        answer(&self.merge(&home(pod), &pod.name, &json!({"metadata": metadata})).await?)
    }
}

#[async_trait]
impl Workloads for Session {
    fn watch_pods(&self, node: &str) -> Watch<Pod> {
        self.watch(Api::all, Some(format!("spec.nodeName={node}")), convert::pod)
    }

    fn watch_namespace(&self, namespace: &str) -> Watch<Pod> {
        let namespace = namespace.to_owned();
        self.watch(move |client| Api::namespaced(client, &namespace), None, convert::pod)
    }

    fn watch_budgets(&self, namespace: &str) -> Watch<Budget> {
        let namespace = namespace.to_owned();
        self.watch(move |client| Api::namespaced(client, &namespace), None, convert::budget)
    }

    async fn pods(&self, which: Pods<'_>) -> Result<Vec<Pod>> {
        let (collection, which) = match which {
            Pods::OnNode(node) => (all::<core::Pod>(), ListParams::default().fields(&format!("spec.nodeName={node}"))),
            Pods::Selected { namespace, selector } => {
                (within::<core::Pod>(namespace), labelled(&convert::selector_text(selector)))
            }
            Pods::Detached => (all::<core::Pod>(), labelled(DETACHED_LABEL)),
        };
        Ok(self.pages(&collection, which).await?.into_iter().map(convert::pod).collect())
    }

    async fn budgets(&self, namespace: Option<&str>) -> Result<Vec<Budget>> {
        let collection = namespace.map_or_else(all::<PodDisruptionBudget>, within::<PodDisruptionBudget>);
        Ok(self.pages(&collection, labelled("")).await?.into_iter().map(convert::budget).collect())
    }

    async fn workload(&self, name: WorkloadName<'_>) -> Result<Option<Workload>> {
        self.read_workload(name).await
    }

    async fn surge_obstacle(&self, pod: &Pod) -> Result<Option<String>> {
        if let Some(claim) = self.exclusive_claim(pod).await? {
            return Ok(Some(format!("its claim {claim} is for one node at a time")));
        }
        Ok(self.selected_by_hash(pod).await?.map(|object| format!("{object} selects them by {HASH_LABEL}")))
    }

    async fn local_volumes(&self, pod: &Pod) -> Result<Vec<String>> {
        Ok(self.find_volumes(pod).await?.into_iter().filter(|it| it.is_local).map(|it| it.name).collect())
    }

    async fn evict(&self, pod: &Pod) -> Result<Answer> {
        let options = EvictParams { delete_options: Some(only(pod)), ..EvictParams::default() };
        let reply = self.send(home(pod).evict(&pod.name, &options)).await?;
        // An admission webhook, or a namespace that is being deleted, answers 403 too, and may relent.
        let right = json!({"verb": "create", "resource": "pods", "subresource": "eviction", "namespace": pod.namespace, "name": pod.name});
        if reply.code() == 403 && self.may(right).await? {
            return Ok(Answer::Refused { message: reply.status().message, retry_after: None });
        }
        answer(&reply)
    }

    async fn delete_pod(&self, pod: &Pod) -> Result<Answer> {
        answer(&self.send(home(pod).delete(&pod.name, &only(pod))).await?)
    }

    async fn detach(&self, pod: &Pod) -> Result<Answer> {
        let labels = json!({HASH_LABEL: null, DETACHED_LABEL: pod.labels.get(HASH_LABEL)});
        self.relabel(pod, labels, pod.owner.as_ref().map(|owner| owner.name.as_str())).await
    }

    async fn reattach(&self, pod: &Pod) -> Result<Answer> {
        let hash = pod.labels.get(DETACHED_LABEL).or(pod.labels.get(HASH_LABEL));
        self.relabel(pod, json!({HASH_LABEL: hash, DETACHED_LABEL: null}), None).await
    }

    async fn announce(&self, pod: &Pod, reason: &str, message: &str) -> Result<()> {
        let now = format!("{:.0}", jiff::Timestamp::now());
        let event = json!({
            "metadata": {"generateName": format!("{:.200}.", pod.name).replace("-.", ".").replace("..", ".") + "clm-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid},
            "type": "Warning", "reason": reason, "message": message, "source": {"component": "clm"},
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        self.create(&within::<core::Event>(&pod.namespace), &event).await?.ok()
    }
}
