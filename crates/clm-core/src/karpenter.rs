//! What Karpenter's own objects say: NodePools, EC2NodeClasses and NodeClaims.

use serde_json::{Value, json};

use crate::manifest::Manifest;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn conditions(object: &Value) -> impl Iterator<Item = &Value> {
    items(&object["status"]["conditions"])
}

/// Gives a NodePool a budget of no nodes for drift, and leaves its other disruptions as they were. Karpenter would
/// otherwise replace drifted nodes at once, with no canary, and through any halt or window.
pub fn hold_back_drift(pool: &mut Manifest) {
    if pool.kind() != "NodePool" || pool.api_version() != "karpenter.sh/v1" {
        return;
    }
    // Anything but a map is left for the API server to refuse.
    let is_map = |value: &Value| value.is_object() || value.is_null();
    let object = pool.object_mut();
    if !is_map(&object["spec"]) || !is_map(&object["spec"]["disruption"]) {
        return;
    }
    // The two defaults are those of Karpenter's definition.
    let disruption = &mut object["spec"]["disruption"];
    if disruption.is_null() {
        *disruption = json!({"consolidateAfter": "0s"});
    }
    if disruption["budgets"].is_null() {
        disruption["budgets"] = json!([{"nodes": "10%"}]);
    }
    let hold = json!({"nodes": "0", "reasons": ["Drifted"]});
    if let Some(budgets) = disruption["budgets"].as_array_mut().filter(|budgets| !budgets.contains(&hold)) {
        budgets.push(hold);
    }
}

/// Why no machine could be launched from it as it is now, or why that is not known yet.
pub fn lack(kind: &str, object: &Value) -> Option<String> {
    let generation = object["metadata"]["generation"].as_i64();
    let is_fresh = |it: &&Value| it["observedGeneration"].as_i64().is_none_or(|seen| Some(seen) >= generation);
    let name = format!("{kind} {}", object["metadata"]["name"].as_str().unwrap_or_default());
    match conditions(object).find(|it| it["type"] == "Ready").filter(is_fresh) {
        None => Some(format!("Karpenter has not looked at {name} as it is now")),
        Some(ready) if ready["status"] == "True" => None,
        Some(_) => {
            let unmet = conditions(object).filter(|it| it["status"] != "True");
            let reasons =
                unmet.filter_map(|it| it["message"].as_str().filter(|it| !it.is_empty()).or(it["reason"].as_str()));
            Some(format!("{name} is not Ready: {}", crate::list_briefly(reasons)))
        }
    }
}

/// The condition comes later than the hashes and the class's images, so those are compared too.
pub fn has_drifted(claim: &Value, pool: &Value, classes: &[Value]) -> bool {
    let is_its = |class: &&Value| class["metadata"]["name"] == claim["spec"]["nodeClassRef"]["name"];
    let class = classes.iter().find(is_its).unwrap_or(&Value::Null);
    // A new Karpenter may hash in another way. It then rewrites the claim's hash, and that is no drift.
    let differs = |owner: &Value, hash: &str| {
        let ours = &claim["metadata"]["annotations"];
        let theirs = &owner["metadata"]["annotations"];
        let version = format!("{hash}-version");
        ours[hash].is_string()
            && theirs[hash].is_string()
            && ours[hash] != theirs[hash]
            && ours[&version] == theirs[&version]
    };
    let image = &claim["status"]["imageID"];
    let images = &class["status"]["amis"];
    conditions(claim).any(|it| it["type"] == "Drifted" && it["status"] == "True")
        || image.is_string() && items(images).next().is_some() && items(images).all(|it| it["id"] != *image)
        || differs(pool, "karpenter.sh/nodepool-hash")
        || differs(class, "karpenter.k8s.aws/ec2nodeclass-hash")
}
