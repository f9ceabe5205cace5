//! Whether an object is healthy, by the conventions that Kubernetes has for a status.

use clm_core::health::{Deadline, Lack};
use clm_core::manifest::Manifest;
use serde_json::Value;

fn rollout_lack(object: &Value) -> Option<String> {
    let status = &object["status"];
    let number = |value: &Value| value.as_i64().unwrap_or_default();
    let (wanted, updated, available) = match object["kind"].as_str()? {
        "CustomResourceDefinition" => {
            let conditions = status["conditions"].as_array().map_or(&[][..], Vec::as_slice);
            let why = conditions
                .iter()
                .find(|condition| condition["status"] == "False")
                .and_then(|condition| condition["message"].as_str());
            let is_established =
                conditions.iter().any(|condition| condition["type"] == "Established" && condition["status"] == "True");
            return (!is_established)
                .then(|| format!("is not established: {}", why.unwrap_or("the server has not got to it")));
        }
        "Deployment" | "StatefulSet" => {
            (&object["spec"]["replicas"], &status["updatedReplicas"], &status["availableReplicas"])
        }
        "DaemonSet" => {
            (&status["desiredNumberScheduled"], &status["updatedNumberScheduled"], &status["numberAvailable"])
        }
        _ => return None,
    };
    let strategy = &object["spec"]["updateStrategy"];
    let is_manual = strategy["type"] == "OnDelete"
        || number(&strategy["rollingUpdate"]["partition"]) > 0
        || object["spec"]["paused"] == true;
    let wanted = number(wanted);
    let updated = number(updated);
    let available = number(available);
    let done = number(&status["observedGeneration"]) >= number(&object["metadata"]["generation"])
        && available >= wanted
        && (is_manual || updated >= wanted.max(number(&status["replicas"])));
    let old = number(&status["replicas"]) - updated;
    let still = if old > 0 { format!(", with {old} still old") } else { String::new() };
    (!done).then(|| format!("has {updated} updated and {available} available pods of {wanted}{still}"))
}

/// Until its controller has seen the new spec, the condition is about the rollout before.
fn deadline(object: &Value) -> Deadline {
    let status = &object["status"];
    let limit = object["spec"]["progressDeadlineSeconds"].as_i64();
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    let reason = conditions.find(|condition| condition["type"] == "Progressing").map(|condition| &condition["reason"]);
    match reason.and_then(Value::as_str) {
        _ if limit.is_none_or(|seconds| seconds == i64::from(i32::MAX)) => Deadline::None,
        _ if status["observedGeneration"] != object["metadata"]["generation"] => Deadline::Ahead,
        Some("ProgressDeadlineExceeded") => Deadline::Passed,
        // Kubernetes takes it for finished, also if its pods crash once they have been Ready for a moment.
        Some("NewReplicaSetAvailable") => Deadline::None,
        _ => Deadline::Ahead,
    }
}

/// A condition that has one of these statuses, in words.
fn condition(object: &Value, name: &str, statuses: &[&str]) -> Option<String> {
    let mut all = object["status"]["conditions"].as_array()?.iter();
    let found = all.find(|it| it["type"] == name && statuses.iter().any(|status| it["status"] == *status))?;
    let words = [&found["reason"], &found["message"]].into_iter().filter_map(Value::as_str).filter(|it| !it.is_empty());
    let state = format!("has {name}={}", found["status"].as_str()?);
    Some(words.fold(state, |text, more| format!("{text}: {more}")))
}

/// Its status, or its main condition, is about an earlier spec.
fn is_unobserved(object: &Value) -> bool {
    let conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    let main = conditions.filter(|it| ["Ready", "Available", "Stalled"].iter().any(|name| it["type"] == *name));
    let mut observed = main.chain([&object["status"]]).filter_map(|it| it["observedGeneration"].as_i64());
    observed.any(|observed| Some(observed) < object["metadata"]["generation"].as_i64())
}

/// For any kind that has no rollout.
fn status_lack(manifest: &Manifest, object: &Value) -> Option<Lack> {
    let failed = |detail| Lack { detail, deadline: Deadline::Passed };
    let pending = |detail| Lack { detail, deadline: Deadline::None };
    let phase = object["status"]["phase"].as_str().unwrap_or("Pending");
    match (manifest.group(), manifest.kind()) {
        ("batch", "Job") if object["spec"]["suspend"] == true || condition(object, "Complete", &["True"]).is_some() => {
            None
        }
        ("batch", "Job") => {
            Some(condition(object, "Failed", &["True"]).map_or(pending("has not finished".to_owned()), failed))
        }
        ("", "Pod") if phase == "Failed" => Some(failed("has failed".to_owned())),
        ("", "Pod") => {
            let is_task = object["spec"]["restartPolicy"] != "Always";
            let is_well = phase == "Succeeded" || !is_task && condition(object, "Ready", &["True"]).is_some();
            (!is_well).then(|| pending(if is_task { "has not finished" } else { "is not Ready" }.to_owned()))
        }
        ("", "PersistentVolumeClaim") => (phase != "Bound").then(|| pending("is not bound".to_owned())),
        _ if is_unobserved(object) => Some(pending("has not been seen by its controller".to_owned())),
        _ => {
            let is_ready = condition(object, "Ready", &["True"]).is_some();
            let unready = condition(object, "Reconciling", &["True"])
                .or_else(|| condition(object, "Ready", &["False", "Unknown"]))
                .or_else(|| if is_ready { None } else { condition(object, "Available", &["False", "Unknown"]) });
            condition(object, "Stalled", &["True"]).map(failed).or(unready.map(pending))
        }
    }
}

pub fn lack(manifest: &Manifest, live: Option<&Value>) -> Option<Lack> {
    let Some(live) = live else {
        let lack = Lack { detail: "does not exist".to_owned(), deadline: Deadline::Ahead };
        return (!manifest.deletes_itself()).then_some(lack);
    };
    if manifest.group() != "apps" && !manifest.is_definition() {
        return status_lack(manifest, live);
    }
    let mut detail = rollout_lack(live)?;
    let deadline = deadline(live);
    if deadline == Deadline::Passed {
        detail += ", and is past its progress deadline";
    }
    Some(Lack { detail, deadline })
}
