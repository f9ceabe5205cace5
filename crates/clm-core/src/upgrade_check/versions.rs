//! Kubernetes's rules for versions: one minor version at a time, and the skew that its parts allow.

use crate::finding::{Check, Finding};
use crate::kube_version::KubeVersion;
use crate::node::Node;

/// How many minor versions a kubelet or kube-proxy may be behind the API server.
const MOST_SKEW: u32 = 3;

/// A deprecated API that a client has called since the API server started.
#[derive(Debug, Clone, PartialEq)]
pub struct DeprecatedCall {
    /// Such as `flowschemas.v1beta3.flowcontrol.apiserver.k8s.io`.
    pub resource: String,
    pub removed_in: KubeVersion,
}

pub fn step(server: KubeVersion, target: KubeVersion) -> Option<Finding> {
    let (detail, remedy) = if target.minor < server.minor {
        (format!("is at {server}, so {target} would be a downgrade"), format!("stay at 1.{}", server.minor))
    } else if target.minor > server.minor + 1 {
        let detail = format!("is at {server}, so {target} would skip a minor version");
        (detail, format!("upgrade to 1.{} first", server.minor + 1))
    } else {
        return None;
    };
    // A waiver that was left from a rollback must not let a version be skipped.
    Some(Finding {
        can_be_waived: target.minor < server.minor,
        ..Check::VERSION.finds("", "kube-apiserver", detail, remedy)
    })
}

/// `version` is what the part says of itself.
pub fn skew(check: Check, kind: &str, object: &str, version: &str, target: KubeVersion) -> Option<Finding> {
    let part = check.name.trim_end_matches("-skew");
    let Ok(actual) = version.parse::<KubeVersion>() else {
        let why = format!("{version:?} does not tell the version of its {part}");
        return Some(check.could_not_look(
            format!("{kind} {object}"),
            why,
            "compare its version with the target yourself",
        ));
    };
    let (detail, remedy) = if actual.minor > target.minor {
        (format!("runs {part} {actual}, which is ahead of {target}"), format!("choose 1.{} or later", actual.minor))
    } else if actual.minor + MOST_SKEW < target.minor {
        let detail = format!("runs {part} {actual}, which is more than {MOST_SKEW} minor versions behind {target}");
        (detail, format!("upgrade it to 1.{} or later first", target.minor - MOST_SKEW))
    } else {
        return None;
    };
    Some(check.finds(kind, object, detail, remedy))
}

pub fn kubelets(nodes: &[Node], target: KubeVersion) -> Vec<Finding> {
    nodes.iter().filter_map(|it| skew(Check::KUBELET_SKEW, "Node", &it.name, &it.kubelet_version, target)).collect()
}

/// The tag of a container image. It is empty if there is none.
pub fn tag_of(image: &str) -> &str {
    let name = image.split('@').next().unwrap_or_default().rsplit('/').next().unwrap_or_default();
    name.split_once(':').map_or("", |(_, tag)| tag)
}

pub fn removed_calls(calls: &[DeprecatedCall], target: KubeVersion) -> Vec<Finding> {
    let finding = |call: &DeprecatedCall| {
        let detail = format!("has been called, and is removed in {}", call.removed_in);
        let remedy = "find the client by the annotation k8s.io/removed-release in the audit log, and upgrade it";
        Check::REMOVED_API_CALL.finds("API", &call.resource, detail, remedy)
    };
    calls.iter().filter(|call| call.removed_in.minor <= target.minor).map(finding).collect()
}
