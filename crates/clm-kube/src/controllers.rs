//! What a pod's controller allows, and what else depends on the pod's labels.

use clm_core::workload::{HASH_LABEL, Pod, Workload, WorkloadName};
use clm_engine::ports::Result;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, ReplicaSet, StatefulSet, StatefulSetSpec};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::convert;
use crate::session::{Session, labelled, within};

/// A percentage is of `replicas`, and is given in hundredths of a pod.
fn hundredths(amount: Option<IntOrString>, replicas: u32) -> u32 {
    match amount {
        Some(IntOrString::Int(count)) => count.unsigned_abs().saturating_mul(100),
        Some(IntOrString::String(text)) => {
            text.trim_end_matches('%').parse::<u32>().unwrap_or_default().saturating_mul(replicas)
        }
        None => 0,
    }
}

fn of_size(replicas: Option<i32>) -> Workload {
    Workload { replicas: replicas.unwrap_or(1).unsigned_abs(), ..Workload::default() }
}

/// Kubernetes rounds `maxUnavailable` down, and `maxSurge` up.
fn of_deployment(spec: DeploymentSpec) -> Workload {
    let replicas = of_size(spec.replicas).replicas;
    let strategy = spec.strategy.unwrap_or_default();
    let rolling = strategy.rolling_update.unwrap_or_default();
    Workload {
        replicas,
        max_unavailable: hundredths(rolling.max_unavailable, replicas) / 100,
        max_surge: hundredths(rolling.max_surge, replicas).div_ceil(100),
        recreates: strategy.type_.as_deref() == Some("Recreate"),
        paused: spec.paused.unwrap_or_default(),
    }
}

fn of_stateful_set(spec: StatefulSetSpec) -> Workload {
    let workload = of_size(spec.replicas);
    let amount = spec.update_strategy.and_then(|strategy| strategy.rolling_update?.max_unavailable);
    Workload { max_unavailable: hundredths(amount, workload.replicas) / 100, ..workload }
}

impl Session {
    pub(crate) async fn read_workload(
        &self,
        WorkloadName { namespace, kind, name }: WorkloadName<'_>,
    ) -> Result<Option<Workload>> {
        Ok(match kind {
            "Deployment" => {
                let found: Option<Deployment> = self.lookup(&within::<Deployment>(namespace), name).await?;
                found.and_then(|it| it.spec).map(of_deployment)
            }
            "StatefulSet" => {
                let found: Option<StatefulSet> = self.lookup(&within::<StatefulSet>(namespace), name).await?;
                found.and_then(|it| it.spec).map(of_stateful_set)
            }
            _ => {
                let found: Option<ReplicaSet> = self.lookup(&within::<ReplicaSet>(namespace), name).await?;
                found.and_then(|it| it.spec).map(|spec| of_size(spec.replicas))
            }
        })
    }

    /// A Service or a policy that selects the pod by the label that detaching takes off would lose it at once.
    pub(crate) async fn selected_by_hash(&self, pod: &Pod) -> Result<Option<String>> {
        let services = within::<Service>(&pod.namespace);
        let policies = within::<NetworkPolicy>(&pod.namespace);
        let (services, policies): (Vec<Service>, Vec<NetworkPolicy>) =
            tokio::try_join!(self.pages(&services, labelled("")), self.pages(&policies, labelled("")))?;
        for service in services {
            let selector = service.spec.and_then(|spec| spec.selector).unwrap_or_default();
            if selector.contains_key(HASH_LABEL)
                && selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
            {
                return Ok(Some(format!("Service {}", service.metadata.name.unwrap_or_default())));
            }
        }
        for policy in policies {
            let spec = policy.spec.unwrap_or_default();
            let senders = spec.ingress.into_iter().flatten().flat_map(|rule| rule.from.into_iter().flatten());
            let receivers = spec.egress.into_iter().flatten().flat_map(|rule| rule.to.into_iter().flatten());
            let peers = senders.chain(receivers).filter_map(|peer| peer.pod_selector);
            let mut selectors = peers.chain(spec.pod_selector).map(convert::selector);
            if selectors.any(|selector| selector.names(HASH_LABEL) && selector.matches(&pod.labels)) {
                return Ok(Some(format!("NetworkPolicy {}", policy.metadata.name.unwrap_or_default())));
            }
        }
        Ok(None)
    }
}
