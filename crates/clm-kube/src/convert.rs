//! Keeps of Kubernetes objects only what the planners need.

use std::collections::BTreeMap;

use clm_core::marks::DO_NOT_DISRUPT;
use clm_core::node::{Node, Readiness, Resources, Taint};
use clm_core::time;
use clm_core::workload::{Budget, DETACHED_FROM, DETACHED_LABEL, Owner, Pod, PodPhase, Requirement, Selector};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::Expression;

/// The lowest priority of the system classes.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const FAILING: [&str; 7] = [
    "ErrImageNeverPull",
    "CrashLoopBackOff",
    "ImagePullBackOff",
    "ErrImagePull",
    "CreateContainerError",
    "CreateContainerConfigError",
    "RunContainerError",
];

pub fn node(node: core::Node) -> Node {
    let meta = node.metadata;
    let spec = node.spec.unwrap_or_default();
    let status = node.status.unwrap_or_default();
    let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
    let created = meta.creation_timestamp.map(|time| time.0).unwrap_or_default();
    let info = status.node_info.unwrap_or_default();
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
        allocatable: resources(status.allocatable.as_ref()),
        boot_id: info.boot_id,
        system_uuid: info.system_uuid,
        kubelet_version: info.kubelet_version,
        labels: meta.labels.unwrap_or_default(),
        annotations: meta.annotations.unwrap_or_default(),
        taints: spec.taints.into_iter().flatten().map(taint).collect(),
    }
}

pub fn controller(meta: &ObjectMeta) -> Option<Owner> {
    let owner = meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))?;
    Some(Owner { kind: owner.kind.clone(), name: owner.name.clone(), uid: owner.uid.clone() })
}

fn waiting_reason(wait: &core::ContainerStateWaiting) -> Option<String> {
    let detail = wait.message.as_ref().map(|message| format!(" ({message:.200})")).unwrap_or_default();
    Some(format!("{}{detail}", wait.reason.as_ref()?))
}

/// A DaemonSet binds each of its pods to one node in this way.
fn node_by_name(affinity: core::Affinity) -> Option<String> {
    let terms = affinity.node_affinity?.required_during_scheduling_ignored_during_execution?.node_selector_terms;
    let field = terms.into_iter().next()?.match_fields?.into_iter().find(|field| field.key == "metadata.name")?;
    field.values?.into_iter().next()
}

fn tolerates_cordon(toleration: &core::Toleration) -> bool {
    matches!(toleration.key.as_deref(), None | Some("" | "node.kubernetes.io/unschedulable"))
        && matches!(toleration.effect.as_deref(), None | Some("" | "NoSchedule"))
}

pub fn pod(pod: core::Pod) -> Pod {
    let meta = pod.metadata;
    let spec = pod.spec.unwrap_or_default();
    let status = pod.status.unwrap_or_default();
    let annotation =
        |key: &str| meta.annotations.as_ref().and_then(|annotations| annotations.get(key)).map(String::as_str);
    let condition = |kind: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
    let containers = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    let waits = containers.clone().filter_map(|container| container.state.as_ref()?.waiting.as_ref());
    // While an init container fails, the others only wait for it.
    let wait = waits.clone().min_by_key(|wait| wait.reason.as_deref() == Some("PodInitializing"));
    let unschedulable = condition("PodScheduled").filter(|it| it.reason.as_deref() == Some("Unschedulable"));
    let created = meta.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
    let started = status.start_time.as_ref().map_or(created, |time| time.0);
    let is_detached = meta.labels.as_ref().is_some_and(|labels| labels.contains_key(DETACHED_LABEL));
    let name = meta.name.clone().unwrap_or_default();
    let volumes = spec.volumes.unwrap_or_default();
    let claim = |volume: &core::Volume| match &volume.persistent_volume_claim {
        Some(claim) => Some(claim.claim_name.clone()),
        None => volume.ephemeral.as_ref().map(|_| format!("{name}-{}", volume.name)),
    };
    Pod {
        node: spec.node_name.unwrap_or_default(),
        owner: controller(&meta),
        phase: match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => PodPhase::Finished,
            Some("Pending") | None => PodPhase::Pending,
            _ => PodPhase::Running,
        },
        ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
        failing: unschedulable.is_some()
            || waits.filter_map(|wait| wait.reason.as_deref()).any(|it| FAILING.contains(&it)),
        ready_changed: condition("Ready")
            .and_then(|it| it.last_transition_time.as_ref())
            .map_or(created, |time| time.0),
        restarts: containers.map(|container| container.restart_count.unsigned_abs()).sum(),
        reason: unschedulable.and_then(|it| it.message.clone()).or(wait.and_then(waiting_reason)),
        meant_for: spec.affinity.and_then(node_by_name),
        host_network: spec.host_network.unwrap_or_default(),
        tolerates_cordon: spec.tolerations.iter().flatten().any(tolerates_cordon),
        finalizers: meta.finalizers.clone().unwrap_or_default(),
        detached_from: if is_detached { annotation(DETACHED_FROM).map(str::to_owned) } else { None },
        mirror: annotation("kubernetes.io/config.mirror").is_some(),
        critical: spec.priority.is_some_and(|priority| priority >= CRITICAL_PRIORITY),
        protected_until: match annotation(DO_NOT_DISRUPT) {
            Some("true") => Some(jiff::Timestamp::MAX),
            Some(text) => time::positive_duration(text).ok().map(|duration| time::after(started, duration)),
            None => None,
        },
        wants_surge: annotation("clm/surge-on-drain") == Some("true"),
        has_local_data: volumes.iter().any(|volume| volume.empty_dir.is_some()),
        claims: volumes.iter().filter_map(claim).collect(),
        created,
        deadline: meta.deletion_timestamp.map(|time| time.0),
        namespace: meta.namespace.unwrap_or_default(),
        uid: meta.uid.unwrap_or_default(),
        labels: meta.labels.unwrap_or_default(),
        name,
    }
}

/// In thousandths.
pub fn millis(quantity: &Quantity) -> i64 {
    quantity.0.parse::<clm_render::Quantity>().map_or(0, clm_render::Quantity::millis)
}

pub fn resources(amounts: Option<&BTreeMap<String, Quantity>>) -> Resources {
    let amount = |name: &str| amounts.and_then(|all| all.get(name)).map_or(0, millis);
    Resources { millicores: amount("cpu"), memory_bytes: amount("memory") / 1000, pods: amount("pods") / 1000 }
}

pub fn selector_text(selector: &Selector) -> String {
    let expressions = selector.0.iter().cloned().map(|requirement| match requirement {
        Requirement::In(key, values) => Expression::In(key, values.into_iter().collect()),
        Requirement::NotIn(key, values) => Expression::NotIn(key, values.into_iter().collect()),
        Requirement::Exists(key) => Expression::Exists(key),
        Requirement::Absent(key) => Expression::DoesNotExist(key),
    });
    kube::core::Selector::from_iter(expressions).to_string()
}

pub fn selector(selector: LabelSelector) -> Selector {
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
    let meta = budget.metadata;
    let spec = budget.spec.unwrap_or_default();
    let status = budget.status.unwrap_or_default();
    let observed = status.observed_generation >= meta.generation;
    let is_relative = spec.max_unavailable.is_some() || matches!(spec.min_available, Some(IntOrString::String(_)));
    let sync_failed = status.conditions.iter().flatten().any(|condition| condition.reason == "SyncFailed");
    let lacks_scale =
        is_relative && (sync_failed || observed && status.expected_pods == 0 && status.current_healthy > 0);
    Budget {
        namespace: meta.namespace.unwrap_or_default(),
        name: meta.name.unwrap_or_default(),
        resource_version: meta.resource_version.unwrap_or_default(),
        selector: spec.selector.map(selector),
        observed,
        allowed: status.disruptions_allowed,
        healthy: status.current_healthy,
        required: status.desired_healthy,
        expected: status.expected_pods,
        lacks_scale,
        frees_unready: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
    }
}
