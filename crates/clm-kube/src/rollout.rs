//! Whether a definition is established, or a workload has rolled out.

use clm_engine::ports::{Deadline, Lack};
use serde_json::Value;

fn rollout_lack(object: &Value) -> Option<String> {
    let (status, number) = (&object["status"], |value: &Value| value.as_i64().unwrap_or_default());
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
    let (wanted, updated, available) = (number(wanted), number(updated), number(available));
    let done = number(&status["observedGeneration"]) >= number(&object["metadata"]["generation"])
        && available >= wanted
        && (is_manual || updated >= wanted.max(number(&status["replicas"])));
    let old = number(&status["replicas"]) - updated;
    let still = if old > 0 { format!(", with {old} still old") } else { String::new() };
    (!done).then(|| format!("has {updated} updated and {available} available pods of {wanted}{still}"))
}

/// Until its controller has seen the new spec, the condition is about the rollout before.
fn deadline(object: &Value) -> Deadline {
    let (status, limit) = (&object["status"], object["spec"]["progressDeadlineSeconds"].as_i64());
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

pub fn lack(live: Option<&Value>) -> Option<Lack> {
    let Some(live) = live else { return Some(Lack { detail: "does not exist".to_owned(), deadline: Deadline::Ahead }) };
    let (mut detail, deadline) = (rollout_lack(live)?, deadline(live));
    if deadline == Deadline::Passed {
        detail += ", and is past its progress deadline";
    }
    Some(Lack { detail, deadline })
}
