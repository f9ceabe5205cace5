//! Server-side apply and deletion of objects of any kind.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::cluster::ClusterId;
use clm_core::manifest::{Deletion, Manifest, Propagation};
use clm_core::state::Stamp;
use clm_engine::ports::{Deadline, Difference, Error, Kind, Lack, Object, Objects, Result, Served};
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, Preconditions, PropagationPolicy};
use kube::core::Request;
use serde_json::{Value, json};

use crate::discovery::Resource;
use crate::ownership::{self, MANAGER};
use crate::session::{Reply, Session, labelled};

/// The server folds `stringData` into `data` after it has worked out who owns what, and so would never remove a key.
fn body(manifest: &Manifest, resource: &Resource) -> Value {
    let mut object = manifest.object().clone();
    if let Some(metadata) =
        object["metadata"].as_object_mut().filter(|_| !resource.namespaced || manifest.namespace().is_none())
    {
        metadata.remove("namespace");
    }
    let is_plain = object["stringData"].as_object().is_some_and(|plain| plain.values().all(Value::is_string));
    if is_secret(manifest) && is_plain && (object["data"].is_object() || object["data"].is_null()) {
        let plain = object.as_object_mut().and_then(|object| object.remove("stringData")).unwrap_or_default();
        for (key, text) in plain.as_object().into_iter().flatten() {
            object["data"][key] = json!(BASE64_STANDARD.encode(text.as_str().unwrap_or_default()));
        }
    }
    object
}

fn is_secret(manifest: &Manifest) -> bool {
    manifest.kind() == "Secret" && manifest.api_version() == "v1"
}

/// The server quotes the values that it rejects.
fn verdict(manifest: &Manifest, reply: &Reply) -> Result<()> {
    let Err(error) = reply.ok() else { return Ok(()) };
    let is_malformed =
        error.message.contains("failed to create typed patch object") || error.message.contains("failed to convert");
    let kind = if is_malformed { Kind::Permanent } else { error.kind };
    if !is_secret(manifest) || !is_malformed && !matches!(reply.code(), 400 | 422) {
        return Err(Error { kind, ..error });
    }
    let fields: Vec<String> =
        reply.status().details.into_iter().flat_map(|details| details.causes).map(|cause| cause.field).collect();
    let place = if fields.is_empty() {
        "check that its values are strings, and in base64 under data".to_owned()
    } else {
        format!("look at {}", fields.join(", "))
    };
    Err(Error::new(kind, format!("the API server rejects it, in words that may quote the secret; {place}")))
}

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

impl Session {
    async fn live(&self, manifest: &Manifest) -> Result<(Resource, Option<Value>)> {
        let resource = self.required(manifest.api_version(), manifest.kind()).await?;
        let live = self.lookup(&resource.home(manifest.namespace()), manifest.name()).await?;
        Ok((resource, live))
    }

    async fn send_apply(&self, manifest: &Manifest, resource: &Resource, dry_run: bool) -> Result<Reply> {
        let options = PatchParams { dry_run, ..PatchParams::apply(MANAGER).force().validation_strict() };
        let patch = Patch::Apply(body(manifest, resource));
        let reply = self.send(resource.home(manifest.namespace()).patch(manifest.name(), &options, &patch)).await?;
        verdict(manifest, &reply).map(|()| reply)
    }

    async fn home_of(&self, object: &Object) -> Result<Request> {
        Ok(self.required(&object.api_version, &object.kind).await?.home(object.namespace.as_deref()))
    }
}

#[async_trait]
impl Objects for Session {
    async fn serves(&self, api_version: &str, kind: &str) -> Result<Served> {
        let Some(resource) = self.resource(api_version, kind).await? else {
            return Ok(Served::No {
                versions: self.versions(api_version.split_once('/').map_or("", |(group, _)| group)).await?,
            });
        };
        // Any request for a deprecated kind draws the warning, also one for an object that is not there.
        let warnings = self.send(resource.home(None).get("clm-probe", &GetParams::default())).await?.warnings;
        Ok(Served::Yes { deprecation: warnings.into_iter().find(|warning| warning.contains("deprecated")) })
    }

    async fn compare(&self, manifest: &Manifest) -> Result<Difference> {
        let (resource, Some(live)) = self.live(manifest).await? else { return Ok(Difference::Absent) };
        if ownership::is_foreign(&live) {
            return Ok(Difference::Foreign);
        }
        let applied = self.send_apply(manifest, &resource, true).await?.json()?;
        Ok(if ownership::essence(applied) == ownership::essence(live) { Difference::None } else { Difference::Changed })
    }

    async fn dry_run_apply(&self, manifest: &Manifest) -> Result<Option<[Value; 2]>> {
        let (resource, live) = self.live(manifest).await?;
        let applied = self.send_apply(manifest, &resource, true).await?.json()?;
        Ok(Some([live.unwrap_or_default(), applied].map(|mut object| {
            object.as_object_mut().map(|object| object.remove("status"));
            for key in ["managedFields", "resourceVersion", "generation"] {
                object.get_mut("metadata").and_then(Value::as_object_mut).map(|metadata| metadata.remove(key));
            }
            object
        })))
    }

    async fn allows(&self, verb: &str, resource: &str) -> Result<bool> {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        self.may(json!({"verb": verb, "group": group, "resource": resource, "subresource": subresource})).await
    }

    async fn take_over(&self, manifest: &Manifest) -> Result<()> {
        let (resource, live) = self.live(manifest).await?;
        let Some(live) = live.filter(ownership::is_foreign) else { return Ok(()) };
        let metadata = json!({
            "resourceVersion": live["metadata"]["resourceVersion"], "managedFields": ownership::taken_over(&live),
        });
        verdict(
            manifest,
            &self.merge(&resource.home(manifest.namespace()), manifest.name(), &json!({"metadata": metadata})).await?,
        )
    }

    async fn apply(&self, manifest: &Manifest) -> Result<Vec<String>> {
        let resource = self.required(manifest.api_version(), manifest.kind()).await?;
        Ok(self.send_apply(manifest, &resource, false).await?.warnings)
    }

    async fn lack(&self, manifest: &Manifest) -> Result<Option<Lack>> {
        let (_, Some(live)) = self.live(manifest).await? else {
            return Ok(Some(Lack { detail: "does not exist".to_owned(), deadline: Deadline::Ahead }));
        };
        Ok(rollout_lack(&live).map(|detail| match deadline(&live) {
            Deadline::Passed => {
                Lack { detail: format!("{detail}, and is past its progress deadline"), deadline: Deadline::Passed }
            }
            deadline => Lack { detail, deadline },
        }))
    }

    async fn read_stamp(&self, cluster: &ClusterId) -> Result<Option<Stamp>> {
        crate::stamp::read(self, cluster).await
    }

    async fn write_stamp(&self, stamp: &Stamp) -> Result<()> {
        crate::stamp::write(self, stamp).await
    }

    async fn find(&self, deletion: &Deletion) -> Result<Option<Vec<Object>>> {
        let Some(resource) = self.resource_named(&deletion.kind).await? else { return Ok(None) };
        let namespace = Some(deletion.namespace.as_str()).filter(|namespace| !namespace.is_empty());
        let found: Vec<Value> = match (deletion.name.as_str(), namespace) {
            ("", _) => self.pages(&resource.collection(namespace), labelled(&deletion.label_selector())).await?,
            (name, None) if resource.namespaced => {
                return Err(Error::permanent(format!("{} {name} needs a namespace", resource.kind)));
            }
            (name, _) => Vec::from_iter(self.lookup(&resource.home(namespace), name).await?),
        };
        let metadata = found.iter().map(|object| &object["metadata"]).filter(|metadata| {
            let has_owner = metadata["ownerReferences"].as_array().is_some_and(|owners| !owners.is_empty());
            metadata["deletionTimestamp"].is_null() && deletion.has_owner.is_none_or(|wanted| wanted == has_owner)
        });
        let object = |metadata: &Value| {
            let text = |key: &str| metadata[key].as_str().map(str::to_owned);
            let Resource { api_version, kind, .. } = resource.clone();
            Some(Object { api_version, kind, namespace: text("namespace"), name: text("name")?, uid: text("uid")? })
        };
        Ok(Some(metadata.filter_map(object).collect()))
    }

    async fn list(&self, kind: &str, selector: &str) -> Result<Option<Vec<Value>>> {
        let Some(resource) = self.resource_named(kind).await? else { return Ok(None) };
        self.pages(&resource.collection(None), labelled(selector)).await.map(Some)
    }

    async fn patch(&self, object: &Object, patch: &Value) -> Result<()> {
        self.merge(&self.home_of(object).await?, &object.name, patch).await?.found::<Value>().map(drop)
    }

    async fn delete(&self, object: &Object, how: &Deletion) -> Result<()> {
        let options = DeleteParams {
            preconditions: Some(Preconditions { uid: Some(object.uid.clone()), resource_version: None }),
            grace_period_seconds: how.grace_period_seconds,
            propagation_policy: how.propagation_policy.map(|policy| match policy {
                Propagation::Orphan => PropagationPolicy::Orphan,
                Propagation::Background => PropagationPolicy::Background,
                Propagation::Foreground => PropagationPolicy::Foreground,
            }),
            ..DeleteParams::default()
        };
        let reply = self.send(self.home_of(object).await?.delete(&object.name, &options)).await?;
        // A conflict means that the name is another object's by now.
        if matches!(reply.code(), 404 | 409) { Ok(()) } else { reply.ok() }
    }
}
