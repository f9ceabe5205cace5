//! Server-side apply, with the steps around it that make it converge wherever `kubectl apply` does.

use clm_core::manifest::Manifest;
use clm_engine::ports::{Comparison, Difference, DryRun, Error, Kind, Result};
use k8s_openapi::api::autoscaling::v1::HorizontalPodAutoscaler;
use kube::api::{Patch, PatchParams};
use kube::core::Request;
use serde_json::{Value, json};

use crate::discovery::Resource;
use crate::fields::{self, members};
use crate::ownership::{self, MANAGER};
use crate::session::{Reply, Session, labelled, within};
use crate::{body, rejection, unchanged};

/// One manifest, and its object as it was just read.
pub struct Target<'a> {
    session: &'a Session,
    manifest: &'a Manifest,
    home: Request,
    pub live: Option<Value>,
    pub body: Value,
}

/// The server has filled in `rollingUpdate` as a default, and rejects it beside another type.
fn drop_unwanted_strategy(object: &mut Value, body: &Value) {
    if body["apiVersion"] != "apps/v1" {
        return;
    }
    for pointer in ["/spec/strategy", "/spec/updateStrategy"] {
        let (Some(wanted), Some(strategy)) = (body.pointer(pointer), object.pointer_mut(pointer)) else { continue };
        if wanted["type"].is_string() && wanted["type"] != "RollingUpdate" && wanted["rollingUpdate"].is_null() {
            *strategy = json!({"type": wanted["type"]});
        }
    }
}

/// An apply that removes all the entries of a map or a list leaves a null, which a custom resource may not have.
fn empty_out(object: &mut Value, ours: &Value, body: &Value) {
    for (key, our_part) in members(ours) {
        let (Some(part), Some(wanted)) = (fields::get_mut(object, key), fields::get(body, key)) else { continue };
        if body::is_blank(wanted) && !wanted.is_null() {
            members(our_part).for_each(|(entry, _)| fields::remove(part, entry));
        } else {
            empty_out(part, our_part, wanted);
        }
    }
}

fn without_bookkeeping(mut object: Value) -> Value {
    object.as_object_mut().map(|object| object.remove("status"));
    for key in ["managedFields", "resourceVersion", "generation"] {
        object.get_mut("metadata").and_then(Value::as_object_mut).map(|metadata| metadata.remove(key));
    }
    object
}

impl Session {
    pub(crate) async fn live(&self, manifest: &Manifest) -> Result<(Resource, Option<Value>)> {
        let resource = self.required(manifest.api_version(), manifest.kind()).await?;
        let live = self.lookup(&resource.home(manifest.namespace()), manifest.name()).await?;
        Ok((resource, live))
    }

    /// Without the right to look, the manifest's replicas count.
    async fn has_autoscaler(&self, manifest: &Manifest) -> Result<bool> {
        let all = within::<HorizontalPodAutoscaler>(manifest.namespace().unwrap_or("default"));
        let found: Vec<Value> = match self.pages(&all, labelled("")).await {
            Err(error) if error.kind == Kind::Permanent => Vec::new(),
            found => found?,
        };
        let mut targets = found.iter().map(|autoscaler| &autoscaler["spec"]["scaleTargetRef"]);
        Ok(targets.any(|target| target["kind"] == manifest.kind() && target["name"] == manifest.name()))
    }

    pub(crate) async fn target<'a>(&'a self, manifest: &'a Manifest) -> Result<Target<'a>> {
        let (resource, live) = self.live(manifest).await?;
        let mut body = body::of(manifest, &resource);
        if let Some(live) = &live {
            let live = ownership::adopted(live, manifest);
            // An autoscaler leaves a workload at 0 alone, so that is how people stop one.
            let has_replicas = body["spec"]["replicas"].as_u64().is_some_and(|replicas| replicas > 0);
            if has_replicas && ownership::is_scaled_by_controller(&live) && self.has_autoscaler(manifest).await? {
                body["spec"].as_object_mut().map(|spec| spec.remove("replicas"));
            }
            body::keep_replicas(&mut body, &live);
            body::spare_filled_blanks(&mut body, &live);
        }
        Ok(Target { session: self, manifest, home: resource.home(manifest.namespace()), live, body })
    }
}

impl Target<'_> {
    fn verdict(&self, reply: Reply) -> Result<Reply> {
        rejection::of(self.manifest, &reply).map_or(Ok(reply), Err)
    }

    pub fn is_terminating(&self) -> bool {
        self.live.as_ref().is_some_and(|live| !live["metadata"]["deletionTimestamp"].is_null())
    }

    async fn send(&self, body: &Value, dry_run: bool) -> Result<Reply> {
        let options = PatchParams { dry_run, ..PatchParams::apply(MANAGER).force().validation_strict() };
        let request = self.home.patch(self.manifest.name(), &options, &Patch::Apply(()));
        self.session.send(request.map(|request| request.map(|_| body::encode(body)))).await
    }

    /// A key with nothing under it is null. Where the schema does not allow that, it means that the key is absent.
    async fn send_apply(&self, dry_run: bool) -> Result<Reply> {
        let reply = self.send(&self.body, dry_run).await?;
        if reply.code() != 422 {
            return Ok(reply);
        }
        let rejected = rejection::fields(&reply);
        let mut body = self.body.clone();
        body::visit_maps(&mut body, "", &mut |path, map| {
            map.retain(|key, value| !value.is_null() || !rejected.contains(&body::path_of(path, key)))
        });
        if body == self.body { Ok(reply) } else { self.send(&body, dry_run).await }
    }

    /// Makes `live` into `object`, unless it has changed since it was read. It takes only the right to patch.
    async fn rewrite(&self, live: &Value, object: &Value, dry_run: bool) -> Result<Reply> {
        let set = object.as_object().into_iter().flatten().filter(|(key, _)| *key != "status");
        let set = set.map(|(key, value)| json!({"op": "add", "path": format!("/{key}"), "value": value}));
        let gone = live.as_object().into_iter().flatten().filter(|(key, _)| object.get(*key).is_none());
        let steps: Value = set.chain(gone.map(|(key, _)| json!({"op": "remove", "path": format!("/{key}")}))).collect();
        let options = PatchParams { dry_run, field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() };
        let request = self.home.patch(self.manifest.name(), &options, &Patch::Merge(steps)).map(|mut request| {
            let json_patch = http::HeaderValue::from_static("application/json-patch+json");
            request.headers_mut().insert(http::header::CONTENT_TYPE, json_patch);
            request
        });
        self.verdict(self.session.send(request).await?)
    }

    /// What the object has to be made into before an apply gives the right result, if anything. `reply` is a dry run's.
    fn prepared(&self, reply: &Reply) -> Option<Value> {
        let live = self.live.as_ref()?;
        let mut object = live.clone();
        if rejection::is_about_retired_version(reply) {
            ownership::move_to_version(&mut object, self.manifest.api_version());
        }
        let mut object = ownership::adopted(&object, self.manifest);
        ownership::release_dropped(&mut object, &self.body);
        if reply.code() == 422 {
            drop_unwanted_strategy(&mut object, &self.body);
            if self.manifest.is_custom() {
                let ours = ownership::our_fields(&object);
                empty_out(&mut object, &ours, &self.body);
            }
        }
        (object != *live).then_some(object)
    }

    pub async fn compare(&self) -> Result<Comparison> {
        if self.is_terminating() {
            return Ok(Difference::Terminating.into());
        }
        if let Some(live) = &self.live
            && !ownership::has_predecessor(live, self.manifest)
            && unchanged::is_certain(&self.body, live)
        {
            return Ok(Difference::None.into());
        }
        let reply = self.send_apply(true).await?;
        let rejection = rejection::of(self.manifest, &reply);
        let difference = match &self.live {
            None => Difference::Absent,
            Some(live) if ownership::has_predecessor(live, self.manifest) => Difference::Foreign,
            Some(_) if self.prepared(&reply).is_some() => Difference::Obstructed,
            Some(_) if rejection.is_some() => Difference::Changed,
            Some(live) if ownership::essence(reply.json()?) == ownership::essence(live.clone()) => Difference::None,
            Some(_) => Difference::Changed,
        };
        Ok(Comparison { difference, rejection })
    }

    /// A dry run cannot be told of other managers. So it leaves behind what they have, and that is removed here.
    pub async fn dry_run(&self) -> Result<DryRun> {
        let reply = self.send_apply(true).await?;
        let prepared = self.prepared(&reply);
        let mut after: Value = self.verdict(reply)?.json()?;
        let before = self.live.clone().unwrap_or_default();
        let rivals = ownership::rivals(&before, &after);
        if let Some(prepared) = prepared {
            ownership::remove_dropped(&mut after, &prepared, &self.body);
            // The server brings the defaults back.
            after["metadata"]["resourceVersion"] = before["metadata"]["resourceVersion"].clone();
            after = self.rewrite(&before, &after, true).await?.json()?;
        }
        Ok(DryRun { before: without_bookkeeping(before), after: without_bookkeeping(after), rivals })
    }

    pub async fn prepare(&self) -> Result<()> {
        let Some(live) = &self.live else { return Ok(()) };
        match self.prepared(&self.send_apply(true).await?) {
            Some(object) => self.rewrite(live, &object, false).await.map(drop),
            None => Ok(()),
        }
    }

    /// Gives the server's warnings.
    pub async fn apply(&self) -> Result<Vec<String>> {
        if self.is_terminating() {
            return Err(Error::new(Kind::Transient, "it is still being deleted"));
        }
        let reply = self.send_apply(false).await?;
        // The server takes a moment to drop a version that the same update has retired.
        if rejection::is_about_retired_version(&reply)
            && let Some((live, object)) = self.live.as_ref().zip(self.prepared(&reply))
        {
            self.rewrite(live, &object, false).await?;
            return Err(Error::new(Kind::Conflict, "its managers had an API version that is gone"));
        }
        Ok(self.verdict(reply)?.warnings)
    }
}
