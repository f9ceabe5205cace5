//! Reads from a pod's spec what it asks of a node, and which objects it needs.

use clm_core::node::Resources;
use clm_core::selector::{Requirement, Selector};
use clm_core::upgrade_check::placement::{Affinity, Placement, Toleration};
use clm_core::upgrade_check::{Need, PodSpec};
use k8s_openapi::api::core::v1 as core;

use crate::convert::{self, resources};

/// Sidecars run beside the containers, and the other init containers before them.
fn requests(spec: &core::PodSpec) -> Resources {
    let of = |container: &core::Container| resources(container.resources.as_ref().and_then(|it| it.requests.as_ref()));
    let (sidecars, first): (Vec<_>, Vec<_>) =
        spec.init_containers.iter().flatten().partition(|container| container.restart_policy.is_some());
    let running = spec.containers.iter().chain(sidecars).map(of);
    let sum = running.fold(Resources { pods: 1, ..Resources::default() }, |a, b| a.combine(b, i64::saturating_add));
    first.into_iter().map(of).fold(sum, |a, b| a.combine(b, i64::max))
}

/// The operators `Gt` and `Lt`, and a node's fields, are taken to match.
pub fn affinity(required: Option<&core::NodeSelector>) -> Affinity {
    let requirement = |expression: &core::NodeSelectorRequirement| {
        let key = expression.key.clone();
        let values = expression.values.clone().unwrap_or_default();
        match expression.operator.as_str() {
            "In" => Requirement::In(key, values),
            "NotIn" => Requirement::NotIn(key, values),
            "DoesNotExist" => Requirement::Absent(key),
            _ => Requirement::Exists(key),
        }
    };
    let terms = required.into_iter().flat_map(|it| &it.node_selector_terms);
    Affinity(terms.map(|term| Selector(term.match_expressions.iter().flatten().map(requirement).collect())).collect())
}

fn placement(spec: &core::PodSpec) -> Placement {
    let of_nodes = spec.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
    let toleration = |it: &core::Toleration| Toleration {
        key: it.key.clone().unwrap_or_default(),
        value: (it.operator.as_deref() != Some("Exists")).then(|| it.value.clone().unwrap_or_default()),
        effect: it.effect.clone().unwrap_or_default(),
    };
    Placement {
        node_selector: Selector::of_labels(spec.node_selector.clone().unwrap_or_default()),
        affinity: affinity(of_nodes.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref())),
        tolerations: spec.tolerations.iter().flatten().map(toleration).collect(),
    }
}

#[derive(Default)]
struct Needs {
    found: Vec<Need>,
}

impl Needs {
    fn add(&mut self, kind: &'static str, name: &str, key: Option<&String>, optional: Option<bool>) {
        if optional != Some(true) {
            self.found.push(Need { kind, name: name.to_owned(), key: key.cloned() });
        }
    }

    fn add_files(
        &mut self,
        kind: &'static str,
        name: &str,
        items: &Option<Vec<core::KeyToPath>>,
        optional: Option<bool>,
    ) {
        self.add(kind, name, None, optional);
        items.iter().flatten().for_each(|item| self.add(kind, name, Some(&item.key), optional));
    }

    fn add_container(&mut self, container: &core::Container) {
        for source in container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref()) {
            source.config_map_key_ref.iter().for_each(|it| self.add("ConfigMap", &it.name, Some(&it.key), it.optional));
            source.secret_key_ref.iter().for_each(|it| self.add("Secret", &it.name, Some(&it.key), it.optional));
        }
        for source in container.env_from.iter().flatten() {
            source.config_map_ref.iter().for_each(|it| self.add("ConfigMap", &it.name, None, it.optional));
            source.secret_ref.iter().for_each(|it| self.add("Secret", &it.name, None, it.optional));
        }
    }

    fn add_volume(&mut self, volume: &core::Volume) {
        volume.config_map.iter().for_each(|it| self.add_files("ConfigMap", &it.name, &it.items, it.optional));
        if let Some(secret) = &volume.secret {
            self.add_files("Secret", secret.secret_name.as_deref().unwrap_or_default(), &secret.items, secret.optional);
        }
        for source in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            source.config_map.iter().for_each(|it| self.add_files("ConfigMap", &it.name, &it.items, it.optional));
            source.secret.iter().for_each(|it| self.add_files("Secret", &it.name, &it.items, it.optional));
        }
        volume
            .persistent_volume_claim
            .iter()
            .for_each(|it| self.add("PersistentVolumeClaim", &it.claim_name, None, None));
    }
}

pub fn of(pod: core::Pod) -> PodSpec {
    let spec = pod.spec.clone().unwrap_or_default();
    let containers = || spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut needs = Needs::default();
    containers().for_each(|container| needs.add_container(container));
    spec.volumes.iter().flatten().for_each(|volume| needs.add_volume(volume));
    let is_host_path = |name: &str| spec.volumes.iter().flatten().any(|it| it.name == name && it.host_path.is_some());
    let mut mounts = containers().flat_map(|container| container.volume_mounts.iter().flatten());
    let pod = convert::pod(pod);
    PodSpec {
        requests: requests(&spec),
        placement: placement(&spec),
        needs: needs.found,
        writes_to_host: mounts.any(|mount| mount.read_only != Some(true) && is_host_path(&mount.name)),
        cannot_pull: pod.is_alive()
            && pod.reason.as_ref().is_some_and(|it| it.starts_with("ErrImage") || it.starts_with("ImagePullBackOff")),
        pod,
    }
}
