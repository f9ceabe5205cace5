//! Kubernetes objects to apply, and to delete.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Strings;
use crate::nullable::{or_default, strings};

/// Helm puts the release's name in this annotation, on the objects that it installs.
pub const HELM_RELEASE: &str = "meta.helm.sh/release-name";

/// The kinds of Kubernetes' own that are in no namespace, as far as manifests have them.
const CLUSTER_SCOPED: [&str; 24] = [
    "APIService",
    "CSIDriver",
    "CSINode",
    "ClusterRole",
    "ClusterRoleBinding",
    "ClusterTrustBundle",
    "CustomResourceDefinition",
    "DeviceClass",
    "FlowSchema",
    "IngressClass",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PriorityClass",
    "PriorityLevelConfiguration",
    "RuntimeClass",
    "StorageClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingWebhookConfiguration",
    "VolumeAttributesClass",
];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// `file:line` in the channel.
    pub origin: String,
    object: Arc<Value>,
}

/// What tells an object from all others in a cluster. It is the same in every version of the object's API.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectKey {
    pub group: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        write!(f, "{} {namespace}{}", self.kind, self.name)
    }
}

impl Manifest {
    pub fn new(origin: String, object: Value) -> Result<Self, String> {
        for field in ["apiVersion", "kind", "metadata/name"] {
            match object.pointer(&format!("/{field}")) {
                Some(Value::String(text)) if !text.is_empty() => {}
                None | Some(Value::Null | Value::String(_)) => {
                    return Err(format!("the object has no {}", field.replace('/', ".")));
                }
                Some(_) => return Err(format!("{} is not a string; quote it", field.replace('/', "."))),
            }
        }
        if object["metadata"].get("namespace").is_some_and(|namespace| !namespace.is_string() && !namespace.is_null()) {
            return Err("metadata.namespace is not a string; quote it".to_owned());
        }
        Ok(Self { origin, object: Arc::new(object) })
    }

    pub fn object(&self) -> &Value {
        &self.object
    }

    pub fn object_mut(&mut self) -> &mut Value {
        Arc::make_mut(&mut self.object)
    }

    pub fn with_label(&self, key: &str, value: &str) -> Self {
        self.with_entry("labels", key, value)
    }

    pub fn with_annotation(&self, key: &str, value: &str) -> Self {
        self.with_entry("annotations", key, value)
    }

    fn with_entry(&self, map: &str, key: &str, value: &str) -> Self {
        let mut marked = self.clone();
        // Anything but a map is left for the API server to reject.
        if let entries @ (Value::Null | Value::Object(_)) = &mut marked.object_mut()["metadata"][map] {
            entries[key] = value.into();
        }
        marked
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.object["metadata"]["annotations"][key].as_str()
    }

    pub fn key(&self) -> ObjectKey {
        ObjectKey {
            group: self.group().to_owned(),
            kind: self.kind().to_owned(),
            namespace: (!self.is_cluster_scoped(&[])).then(|| self.namespace().unwrap_or("default").to_owned()),
            name: self.name().to_owned(),
        }
    }

    /// A custom resource counts as namespaced, unless one of the definitions says otherwise.
    pub fn is_cluster_scoped(&self, definitions: &[Manifest]) -> bool {
        self.is_built_in() && CLUSTER_SCOPED.contains(&self.kind())
            || definitions.iter().any(|it| it.defines(self) && it.text("/spec/scope") == "Cluster")
    }

    /// It is a Job that Kubernetes deletes once it has finished.
    pub fn deletes_itself(&self) -> bool {
        self.kind() == "Job" && self.object["spec"]["ttlSecondsAfterFinished"].is_number()
    }

    fn text(&self, pointer: &str) -> &str {
        self.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn api_version(&self) -> &str {
        self.text("/apiVersion")
    }

    pub fn kind(&self) -> &str {
        self.text("/kind")
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub fn namespace(&self) -> Option<&str> {
        Some(self.text("/metadata/namespace")).filter(|namespace| !namespace.is_empty())
    }

    pub fn is_namespace(&self) -> bool {
        self.kind() == "Namespace" && self.api_version() == "v1"
    }

    pub fn is_definition(&self) -> bool {
        self.kind() == "CustomResourceDefinition" && self.api_version().starts_with("apiextensions.k8s.io/")
    }

    pub fn is_secret(&self) -> bool {
        self.kind() == "Secret" && self.api_version() == "v1"
    }

    pub fn is_webhook(&self) -> bool {
        self.group() == "admissionregistration.k8s.io" && self.kind().ends_with("WebhookConfiguration")
    }

    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }

    /// A definition's group must have a dot. So do some of Kubernetes' own.
    pub fn is_custom(&self) -> bool {
        self.group().contains('.')
    }

    /// Its group is one of those that are reserved for Kubernetes.
    pub fn is_built_in(&self) -> bool {
        !self.is_custom() || self.group().ends_with(".k8s.io")
    }

    /// It is a webhook that the cluster's own pods serve.
    pub fn calls_service(&self) -> bool {
        let mut webhooks = self.object["webhooks"].as_array().into_iter().flatten();
        self.is_webhook() && webhooks.any(|webhook| webhook["clientConfig"]["service"].is_object())
    }

    /// Lower is applied first, so that an object finds what it needs.
    pub fn rank(&self) -> u8 {
        match (self.group(), self.kind()) {
            _ if self.is_namespace() => 0,
            _ if self.is_definition() => 1,
            // A token is deleted if its account is missing, and a pod or a binding is rejected.
            ("", "ServiceAccount")
            | ("rbac.authorization.k8s.io", "Role" | "ClusterRole")
            | ("scheduling.k8s.io", "PriorityClass")
            | ("node.k8s.io", "RuntimeClass")
            | ("storage.k8s.io", "StorageClass") => 2,
            // Until its pods run, it would reject all that it covers.
            _ if self.calls_service() => 4,
            _ => 3,
        }
    }

    /// Whether this is the CustomResourceDefinition of `other`'s kind.
    pub fn defines(&self, other: &Manifest) -> bool {
        self.is_definition()
            && self.text("/spec/group") == other.group()
            && self.text("/spec/names/kind") == other.kind()
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        write!(f, "{} {namespace}{}", self.kind(), self.name())
    }
}

/// The object may be a Secret, so only its name is shown.
impl fmt::Debug for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({})", self.origin)
    }
}

/// An entry of `deletions.yaml`. A misspelt key could widen what is deleted, so it is an error.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Deletion {
    #[serde(skip)]
    pub origin: String,
    #[serde(deserialize_with = "or_default")]
    pub kind: String,
    #[serde(deserialize_with = "not_empty")]
    pub namespace: String,
    #[serde(deserialize_with = "or_default")]
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    pub selector: String,
    #[serde(deserialize_with = "strings")]
    pub labels: Strings,
    pub has_owner: Option<bool>,
    pub grace_period_seconds: Option<u32>,
    pub propagation_policy: Option<Propagation>,
}

/// A template that has rendered to nothing must not widen a deletion to all namespaces.
fn not_empty<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let name: String = or_default(input)?;
    if name.trim().is_empty() {
        return Err(serde::de::Error::custom("the namespace is empty; leave the key out to mean all namespaces"));
    }
    Ok(name)
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, Serialize)]
pub enum Propagation {
    Orphan,
    Background,
    Foreground,
}

impl Deletion {
    pub fn check(&self) -> Result<(), String> {
        let given = [!self.name.is_empty(), !self.selector.trim().is_empty(), !self.labels.is_empty()];
        match given.into_iter().filter(|given| *given).count() {
            _ if self.kind.is_empty() => Err("a deletion needs a kind".to_owned()),
            1 if given[0] && self.has_owner.is_some() => {
                Err("has_owner goes with selector or labels, not name".to_owned())
            }
            1 => Ok(()),
            _ => Err("a deletion needs exactly one of name, selector and labels".to_owned()),
        }
    }

    /// Empty for a deletion by name.
    pub fn label_selector(&self) -> String {
        let pairs: Vec<String> = self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        if pairs.is_empty() { self.selector.clone() } else { pairs.join(",") }
    }
}

/// What runs before the manifests are applied, and what runs after.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, bound = "T: Deserialize<'de>")]
pub struct Around<T> {
    #[serde(deserialize_with = "or_default")]
    pub pre_apply: Vec<T>,
    #[serde(deserialize_with = "or_default")]
    pub post_apply: Vec<T>,
}

impl<T> Default for Around<T> {
    fn default() -> Self {
        Self { pre_apply: Vec::new(), post_apply: Vec::new() }
    }
}
