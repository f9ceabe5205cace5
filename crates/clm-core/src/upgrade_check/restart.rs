//! What would keep an evicted pod from starting again, although it runs now.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::workloads::by_workload;
use super::{Need, PodSpec};
use crate::Strings;
use crate::finding::{Check, Finding};
use crate::node::Node;
use crate::selector::Selector;
use crate::workload::Pod;

/// An admission webhook that is asked about new pods, and refuses them if it does not answer.
#[derive(Debug, Clone, PartialEq)]
pub struct PodWebhook {
    /// Those of its configuration.
    pub kind: String,
    pub name: String,
    pub namespace_selector: Selector,
    pub object_selector: Selector,
    pub service_namespace: String,
    pub service: String,
    /// Of the pods behind that Service. `None` if the Service does not exist.
    pub backends: Option<Selector>,
}

/// What the API server consults before it admits a pod.
#[derive(Debug, Clone, Default)]
pub struct Admission {
    pub webhooks: Vec<PodWebhook>,
    /// By the namespace's name.
    pub namespace_labels: BTreeMap<String, Strings>,
    pub overspent_quotas: Vec<OverspentQuota>,
}

/// A ResourceQuota that was lowered below what the pods use.
#[derive(Debug, Clone, PartialEq)]
pub struct OverspentQuota {
    pub namespace: String,
    pub name: String,
    pub resource: String,
}

impl Admission {
    fn intercepts(&self, webhook: &PodWebhook, pod: &Pod) -> bool {
        let namespace = self.namespace_labels.get(&pod.namespace);
        namespace.is_some_and(|labels| webhook.namespace_selector.matches(labels))
            && webhook.object_selector.matches(&pod.labels)
    }

    fn servers<'a>(webhook: &PodWebhook, pods: &'a [PodSpec]) -> Vec<&'a PodSpec> {
        let serves = |spec: &&PodSpec| {
            spec.pod.namespace == webhook.service_namespace
                && spec.pod.is_serving()
                && webhook.backends.as_ref().is_some_and(|selector| selector.matches(&spec.pod.labels))
        };
        pods.iter().filter(serves).collect()
    }

    /// Those that no pod serves.
    pub fn dead_webhooks(&self, pods: &[PodSpec]) -> Vec<&PodWebhook> {
        self.webhooks.iter().filter(|webhook| Self::servers(webhook, pods).is_empty()).collect()
    }

    pub fn is_refused_by(&self, webhooks: &[&PodWebhook], pod: &Pod) -> bool {
        webhooks.iter().any(|webhook| self.intercepts(webhook, pod))
    }

    pub fn findings(&self, pods: &[PodSpec]) -> Vec<Finding> {
        let moving = || pods.iter().filter(|spec| spec.would_move()).map(|spec| &spec.pod);
        let mut findings = Vec::new();
        for webhook in &self.webhooks {
            let service = format!("{}/{}", webhook.service_namespace, webhook.service);
            let (detail, remedy) = match Self::servers(webhook, pods)[..] {
                [] if moving().any(|pod| self.intercepts(webhook, pod)) => (
                    format!("refuses new pods, since its Service {service} has no Ready pod"),
                    "repair that Service's pods, or delete the configuration",
                ),
                [only] if only.would_move() && self.intercepts(webhook, &only.pod) => (
                    format!("would refuse the replacement of its only pod {}, and then all others", only.pod.path()),
                    "add a replica, or leave its namespace out with namespaceSelector",
                ),
                _ => continue,
            };
            findings.push(Check::RESTART.finds(&webhook.kind, &webhook.name, detail, remedy));
        }
        for OverspentQuota { namespace, name, resource } in &self.overspent_quotas {
            if moving().any(|pod| pod.namespace == *namespace) {
                let detail = format!("is below what is used of {resource}, so an evicted pod is not replaced");
                findings.push(Check::RESTART.finds("ResourceQuota", format!("{namespace}/{name}"), detail, "raise it"));
            }
        }
        findings
    }
}

/// Workloads that fit on no node any more, or whose image can no longer be pulled.
pub fn stranded(nodes: &[Node], pods: &[PodSpec]) -> Vec<Finding> {
    let unpullable: Vec<&Pod> = pods.iter().filter(|spec| spec.cannot_pull).map(|spec| &spec.pod).collect();
    let finding = |group: Vec<&PodSpec>| {
        let spec = group.iter().find(|spec| spec.pod.owner.is_some() && !spec.pod.is_owned_by("Job"))?;
        if !nodes.iter().any(|node| spec.placement.allows(node)) {
            let detail = "fits on no node, not even the one that it runs on";
            let remedy = "correct its nodeSelector, affinity or tolerations, or the nodes' labels and taints";
            return Some(spec.finding(Check::RESTART, detail, remedy));
        }
        let has_running_twin = |pod: &&&Pod| group.iter().any(|it| it.pod.ready && it.pod.owner == pod.owner);
        let stuck = unpullable.iter().find(has_running_twin)?;
        let detail = format!("cannot pull its image any more, as pod {} shows", stuck.path());
        Some(spec.finding(Check::RESTART, detail, "restore the image, or its pull secret"))
    };
    by_workload(pods).into_iter().filter_map(finding).collect()
}

/// `object` is the one that is needed, if it exists.
pub fn unmet_need(spec: &PodSpec, need: &Need, object: Option<&Value>) -> Option<Finding> {
    let name = format!("{} {}/{}", need.kind, spec.pod.namespace, need.name);
    let detail = match (object, &need.key) {
        (None, _) => format!("needs {name}, which does not exist"),
        (Some(object), _) if !object["metadata"]["deletionTimestamp"].is_null() => {
            format!("needs {name}, which is being deleted")
        }
        (Some(object), Some(key)) if object["data"][key].is_null() && object["binaryData"][key].is_null() => {
            format!("needs the key {key} of {name}, which lacks it")
        }
        _ => return None,
    };
    Some(spec.finding(Check::RESTART, detail, "restore that, or take it out of the pod's template"))
}

/// A pod as a ReplicaSet or a StatefulSet would make it.
pub fn next_pod(controller: &Value) -> Value {
    let template = &controller["spec"]["template"];
    let metadata = &controller["metadata"];
    let mut spec = template["spec"].clone();
    let mut volumes = spec["volumes"].as_array().cloned().unwrap_or_default();
    for claim in controller["spec"]["volumeClaimTemplates"].as_array().into_iter().flatten() {
        let name = &claim["metadata"]["name"];
        volumes.retain(|volume| volume["name"] != *name);
        volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    }
    spec["volumes"] = volumes.into();
    let metadata = json!({
        "generateName": "clm-check-", "namespace": metadata["namespace"],
        "labels": template["metadata"]["labels"], "annotations": template["metadata"]["annotations"],
    });
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}
