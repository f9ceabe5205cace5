//! Keeps of Kubernetes objects only what the planners need.

use clm_core::node::{Node, Readiness, Taint};
use clm_core::workload::{Budget, Owner, Phase, Pod, Requirement, Selector};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};

/// The lowest priority of the system classes.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const FAILING: [&str; 6] = [
    "CrashLoopBackOff",
    "ImagePullBackOff",
    "ErrImagePull",
    "CreateContainerError",
    "CreateContainerConfigError",
    "RunContainerError",
];

pub fn node(node: core::Node) -> Node {
    let (meta, spec, status) = (node.metadata, node.spec.unwrap_or_default(), node.status.unwrap_or_default());
    let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
    let created = meta.creation_timestamp.map(|time| time.0).unwrap_or_default();
    let taint = |taint: core::Taint| Taint {
        key: taint.key,
        value: taint.value.unwrap_or_default(),
        effect: taint.effect,
        time_added: taint.time_added.map(|time| time.0.to_string()),
    };
    Node {
        name: meta.name.unwrap_or_default(),
        uid: meta.uid.unwrap_or_default(),
        resource_version: meta.resource_version.unwrap_or_default(),
        provider_id: spec.provider_id.unwrap_or_default(),
        created,
        booting: ready.is_none_or(|ready| {
            ready.status == "False" && ready.last_transition_time.as_ref().is_none_or(|at| at.0 <= created)
        }),
        readiness: match ready.map(|condition| condition.status.as_str()) {
            Some("True") => Readiness::Ready,
            Some("Unknown") => Readiness::Unreachable,
            _ => Readiness::NotReady,
        },
        unschedulable: spec.unschedulable.unwrap_or_default(),
        has_volumes: status.volumes_attached.is_some_and(|volumes| !volumes.is_empty()),
        labels: meta.labels.unwrap_or_default(),
        annotations: meta.annotations.unwrap_or_default(),
        taints: spec.taints.into_iter().flatten().map(taint).collect(),
    }
}

pub fn controller(meta: &ObjectMeta) -> Option<Owner> {
    let owner = meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))?;
    Some(Owner { kind: owner.kind.clone(), name: owner.name.clone(), uid: owner.uid.clone() })
}

pub fn pod(pod: core::Pod) -> Pod {
    let (meta, spec, status) = (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
    let annotation =
        |key: &str| meta.annotations.as_ref().and_then(|annotations| annotations.get(key)).map(String::as_str);
    let condition = |kind: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
    let containers = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    let mut waits = containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    let (name, volumes) = (meta.name.clone().unwrap_or_default(), spec.volumes.unwrap_or_default());
    let claim = |volume: &core::Volume| match &volume.persistent_volume_claim {
        Some(claim) => Some(claim.claim_name.clone()),
        None => volume.ephemeral.as_ref().map(|_| format!("{name}-{}", volume.name)),
    };
    Pod {
        node: spec.node_name.unwrap_or_default(),
        owner: controller(&meta),
        phase: match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => Phase::Finished,
            Some("Pending") | None => Phase::Pending,
            _ => Phase::Running,
        },
        ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
        failing: condition("PodScheduled")
            .is_some_and(|scheduled| scheduled.reason.as_deref() == Some("Unschedulable"))
            || waits.any(|reason| FAILING.contains(&reason)),
        mirror: annotation("kubernetes.io/config.mirror").is_some(),
        critical: spec.priority.is_some_and(|priority| priority >= CRITICAL_PRIORITY),
        do_not_disrupt: annotation("karpenter.sh/do-not-disrupt") == Some("true"),
        wants_surge: annotation("clm/surge-on-drain") == Some("true"),
        has_local_data: volumes.iter().any(|volume| volume.empty_dir.is_some()),
        claims: volumes.iter().filter_map(claim).collect(),
        created: meta.creation_timestamp.map(|time| time.0).unwrap_or_default(),
        deadline: meta.deletion_timestamp.map(|time| time.0),
        namespace: meta.namespace.unwrap_or_default(),
        uid: meta.uid.unwrap_or_default(),
        labels: meta.labels.unwrap_or_default(),
        name,
    }
}

fn selector(selector: LabelSelector) -> Selector {
    let labels = selector.match_labels.into_iter().flatten().map(|(key, value)| Requirement::In(key, vec![value]));
    let expressions = selector.match_expressions.into_iter().flatten().map(|term| match term.operator.as_str() {
        "Exists" => Requirement::Exists(term.key),
        "DoesNotExist" => Requirement::Absent(term.key),
        "NotIn" => Requirement::NotIn(term.key, term.values.unwrap_or_default()),
        _ => Requirement::In(term.key, term.values.unwrap_or_default()),
    });
    Selector(labels.chain(expressions).collect())
}

pub fn budget(budget: PodDisruptionBudget) -> Budget {
    let (meta, spec, status) = (budget.metadata, budget.spec.unwrap_or_default(), budget.status.unwrap_or_default());
    Budget {
        namespace: meta.namespace.unwrap_or_default(),
        name: meta.name.unwrap_or_default(),
        resource_version: meta.resource_version.unwrap_or_default(),
        selector: spec.selector.map(selector),
        observed: status.observed_generation >= meta.generation,
        allowed: status.disruptions_allowed,
        healthy: status.current_healthy,
        required: status.desired_healthy,
        expected: status.expected_pods,
        frees_unready: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
    }
}
