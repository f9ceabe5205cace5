//! The Pod that upgrades one of a pool's hosts.

use clm_core::roll::hosts::RUN_ANNOTATION;
use clm_core::workload::{UPGRADE_LABEL, UPGRADE_NAMESPACE};
use serde_json::{Value, json};

use crate::addons::digest;

#[derive(Clone)]
pub struct HostUpgrade {
    /// Without the fields that `clm` sets.
    pod: Value,
}

impl HostUpgrade {
    /// `objects` are what `upgrade.yaml` has rendered to.
    pub fn new(objects: &[Value]) -> Result<Self, String> {
        let [object] = objects else {
            return Err(format!("it must render to one Pod, and has {} objects", objects.len()));
        };
        if object["apiVersion"] != "v1" || object["kind"] != "Pod" {
            return Err("it must render to an object with apiVersion: v1 and kind: Pod".to_owned());
        }
        let metadata = &object["metadata"];
        let mut spec = object["spec"].clone();
        if spec["containers"].as_array().is_none_or(Vec::is_empty) {
            return Err("the Pod has no spec.containers".to_owned());
        }
        if let Some(spec) = spec.as_object_mut() {
            spec.retain(|key, _| !["nodeName", "tolerations", "restartPolicy"].contains(&key.as_str()));
        }
        let map = |key: &str| metadata[key].as_object().cloned().unwrap_or_default();
        let metadata = json!({"labels": map("labels"), "annotations": map("annotations")});
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        pod.sort_all_objects();
        Ok(Self { pod })
    }

    /// A host is old if it was upgraded at another one. Comments and layout do not change it.
    pub fn version(&self) -> String {
        format!("{:.12}", digest([self.pod.to_string()]))
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.pod.to_string().contains(text)
    }

    /// Its name is the same for each run on a host, so the API server admits no second one.
    pub fn pod_for(&self, node: &str, run_id: &str) -> Value {
        let mut pod = self.pod.clone();
        let start = format!("{node:.40}").replace('.', "-");
        pod["metadata"]["name"] = format!("clm-upgrade-{start}-{:.8}", digest([node])).into();
        pod["metadata"]["namespace"] = UPGRADE_NAMESPACE.into();
        pod["metadata"]["labels"][UPGRADE_LABEL] = "true".into();
        pod["metadata"]["annotations"][RUN_ANNOTATION] = run_id.into();
        pod["spec"]["nodeName"] = node.into();
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        pod["spec"]["restartPolicy"] = "Never".into();
        pod
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Another value would upgrade every host of every user.
    #[test]
    fn the_version_is_pinned_and_ignores_what_clm_sets() {
        let version = |name: &str, spec: Value| {
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
            HostUpgrade::new(&[pod]).unwrap().version()
        };
        assert_eq!(version("a", json!({"containers": [{"image": "x"}]})), "a7f376e47015");
        assert_eq!(version("b", json!({"containers": [{"image": "x"}], "restartPolicy": "Always"})), "a7f376e47015");
        assert_ne!(version("a", json!({"containers": [{"image": "y"}]})), "a7f376e47015");
    }
}
