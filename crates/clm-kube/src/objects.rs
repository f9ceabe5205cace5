//! Objects of any kind: comparing, applying, finding and deleting them.

use std::collections::BTreeSet;

use async_trait::async_trait;
use clm_core::health::Lack;
use clm_core::inventory::LiveObject;
use clm_core::manifest::{Deletion, Manifest, ObjectKey, Propagation};
use clm_core::secret::Secret;
use clm_engine::ports::{Comparison, Drift, DryRun, Error, Object, Objects, Result, Served};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{DeleteParams, GetParams, Preconditions, PropagationPolicy};
use kube::core::Request;
use serde_json::{Value, json};

use crate::discovery::Resource;
use crate::session::{Session, all, labelled};
use crate::{drift, health, ownership};

impl Session {
    async fn home_of(&self, object: &Object) -> Result<Request> {
        Ok(self.required(&object.api_version, &object.kind).await?.home(object.namespace.as_deref()))
    }
}

#[async_trait]
impl Objects for Session {
    async fn kubernetes_version(&self) -> Result<String> {
        let about: Value = self.get("/version").await?.json()?;
        about["gitVersion"].as_str().map(str::to_owned).ok_or(Error::transient("the API server tells no version"))
    }

    async fn api_versions(&self) -> Result<BTreeSet<String>> {
        self.discover_all().await
    }

    async fn kubeconfig(&self) -> Result<Secret> {
        self.export().await
    }

    async fn helm_release(&self, namespace: &str, name: &str) -> Result<Option<String>> {
        self.read_helm_release(namespace, name).await
    }

    async fn serves(&self, api_version: &str, kind: &str) -> Result<Served> {
        let Some(resource) = self.resource(api_version, kind).await? else {
            return Ok(Served::No {
                versions: self.versions(api_version.split_once('/').map_or("", |(group, _)| group)).await?,
            });
        };
        // Any request for a deprecated kind draws the warning, also one for an object that is not there.
        let warnings = self.send(resource.home(None).get("clm-probe", &GetParams::default())).await?.warnings;
        let deprecation = warnings.into_iter().find(|warning| warning.contains("deprecated"));
        let removed_in = deprecation.as_ref().and_then(|text| {
            let (_, version) = text.split_once("unavailable in ")?;
            version.parse().ok()
        });
        Ok(Served::Yes { deprecation, removed_in })
    }

    async fn compare(&self, manifest: &Manifest) -> Result<Comparison> {
        self.target(manifest).await?.compare().await
    }

    async fn dry_run_apply(&self, manifest: &Manifest) -> Result<DryRun> {
        self.target(manifest).await?.dry_run().await
    }

    async fn is_namespace_terminating(&self, name: &str) -> Result<bool> {
        let found: Option<Namespace> = self.lookup(&all::<Namespace>(), name).await?;
        Ok(found.is_some_and(|namespace| namespace.metadata.deletion_timestamp.is_some()))
    }

    async fn allows(&self, verb: &str, resource: &str) -> Result<bool> {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        self.may(json!({"verb": verb, "group": group, "resource": resource, "subresource": subresource})).await
    }

    async fn prepare(&self, manifest: &Manifest) -> Result<()> {
        self.target(manifest).await?.prepare().await
    }

    async fn apply(&self, manifest: &Manifest) -> Result<Vec<String>> {
        self.target(manifest).await?.apply().await
    }

    async fn lack(&self, manifest: &Manifest) -> Result<Option<Lack>> {
        let (_, live) = self.live(manifest).await?;
        Ok(health::lack(manifest, live.as_ref()))
    }

    async fn drift(&self, manifest: &Manifest) -> Result<Option<Drift>> {
        drift::of(self, manifest).await
    }

    async fn live_object(&self, api_version: &str, key: &ObjectKey) -> Result<Option<LiveObject>> {
        let mut resource = self.resource(api_version, &key.kind).await?;
        if resource.is_none() {
            for version in self.versions(&key.group).await? {
                resource = resource.or(self.resource(&format!("{}/{version}", key.group), &key.kind).await?);
            }
        }
        let Some(resource) = resource else { return Ok(None) };
        let Some(live) = self.lookup::<Value>(&resource.home(key.namespace.as_deref()), &key.name).await? else {
            return Ok(None);
        };
        let has_mark = ownership::has_our_mark(&live);
        let rival = ownership::rival_applier(&live);
        Ok(Some(LiveObject {
            other_author: ownership::other_author(&live),
            manifest: Manifest::new(String::new(), live).map_err(Error::permanent)?,
            has_mark,
            rival,
        }))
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
