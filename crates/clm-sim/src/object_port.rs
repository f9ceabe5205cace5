//! The simulated cluster behind the engine's ports for objects of any kind, and for `clm`'s own records.

use std::collections::BTreeSet;

use async_trait::async_trait;
use clm_core::cluster::ClusterId;
use clm_core::drift::DriftState;
use clm_core::health::{Deadline, Lack};
use clm_core::inventory::LiveObject;
use clm_core::manifest::{Deletion, Manifest, ObjectKey};
use clm_core::secret::Secret;
use clm_core::state::Stamp;
use clm_engine::ports::*;
use serde_json::Value;

use crate::World;

fn key(manifest: &Manifest) -> (String, String, String) {
    (manifest.kind().to_owned(), manifest.namespace().unwrap_or_default().to_owned(), manifest.name().to_owned())
}

#[async_trait]
impl ClusterRecords for World {
    async fn read_stamp(&self, _cluster: &ClusterId) -> Result<Option<Stamp>> {
        self.get(|cluster| cluster.stamp.clone()).await
    }

    async fn write_stamp(&self, stamp: &Stamp) -> Result<()> {
        self.put(format!("stamp {}", stamp.version), |cluster| {
            cluster.stamp = Some(stamp.clone());
            Ok(())
        })
        .await
    }

    async fn read_record(&self, _cluster: &ClusterId, name: &str) -> Result<Option<Vec<u8>>> {
        self.get(|cluster| cluster.records.get(name).cloned()).await
    }

    async fn read_neighbours_records(&self, _cluster: &ClusterId, _name: &str) -> Result<Vec<Vec<u8>>> {
        self.get(|_| Vec::new()).await
    }

    async fn write_record(&self, _cluster: &ClusterId, name: &str, bytes: &[u8]) -> Result<()> {
        self.put(format!("record {name}"), |cluster| {
            cluster.records.insert(name.to_owned(), bytes.to_vec());
            Ok(())
        })
        .await
    }

    async fn delete_record(&self, _cluster: &ClusterId, name: &str) -> Result<()> {
        self.put(format!("record no {name}"), |cluster| {
            cluster.records.remove(name);
            Ok(())
        })
        .await
    }
}

/// An object with `rejected: true` is refused, and one with `unhealthy: true` never rolls out. With `overdue: true`
/// too, it is past its progress deadline.
#[async_trait]
impl Objects for World {
    async fn kubernetes_version(&self) -> Result<String> {
        self.get(|cluster| cluster.version.clone().unwrap_or("v1.34.0".to_owned())).await
    }

    async fn api_versions(&self) -> Result<BTreeSet<String>> {
        self.get(|_| BTreeSet::new()).await
    }

    async fn kubeconfig(&self) -> Result<Secret> {
        Err(Error::permanent("no other program can reach a simulated cluster"))
    }

    async fn helm_release(&self, _namespace: &str, _name: &str) -> Result<Option<String>> {
        self.get(|_| None).await
    }

    async fn serves(&self, _api_version: &str, _kind: &str) -> Result<Served> {
        self.get(|_| Served::Yes { deprecation: None, removed_in: None }).await
    }

    async fn compare(&self, manifest: &Manifest) -> Result<Comparison> {
        let differs =
            |live: &serde_json::Value| if live == manifest.object() { Difference::None } else { Difference::Changed };
        self.get(|cluster| cluster.objects.get(&key(manifest)).map_or(Difference::Absent, differs).into()).await
    }

    async fn dry_run_apply(&self, manifest: &Manifest) -> Result<DryRun> {
        let live = self.get(|cluster| cluster.objects.get(&key(manifest)).cloned().unwrap_or_default()).await?;
        Ok(DryRun { before: live, after: manifest.object().clone(), rivals: Default::default() })
    }

    async fn is_namespace_terminating(&self, _name: &str) -> Result<bool> {
        Ok(false)
    }

    async fn allows(&self, _verb: &str, _resource: &str) -> Result<bool> {
        Ok(true)
    }

    async fn prepare(&self, _manifest: &Manifest) -> Result<()> {
        self.ping().await
    }

    async fn apply(&self, manifest: &Manifest) -> Result<Vec<String>> {
        self.put(format!("apply {manifest}"), |cluster| {
            if manifest.object()["rejected"] == true {
                return Err(Error::permanent(format!("{} is invalid", manifest.object())));
            }
            cluster.objects.insert(key(manifest), manifest.object().clone());
            Ok(Vec::new())
        })
        .await
    }

    async fn lack(&self, manifest: &Manifest) -> Result<Option<Lack>> {
        let live = self.get(|cluster| cluster.objects.get(&key(manifest)).cloned().unwrap_or_default()).await?;
        let deadline = match manifest.kind() {
            _ if live["overdue"] == true => Deadline::Passed,
            "Deployment" => Deadline::Ahead,
            _ => Deadline::None,
        };
        Ok((live.is_null() || live["unhealthy"] == true)
            .then(|| Lack { detail: "has no available pods".to_owned(), deadline }))
    }

    async fn drift(&self, manifest: &Manifest) -> Result<Option<Drift>> {
        let (state, detail) = match self.compare(manifest).await?.difference {
            Difference::None => return Ok(None),
            Difference::Absent => (DriftState::Missing, "is missing"),
            _ => (DriftState::Changed, "differs"),
        };
        Ok(Some(Drift { state, detail: detail.to_owned(), repair: Some(manifest.clone()) }))
    }

    async fn live_object(&self, _api_version: &str, key: &ObjectKey) -> Result<Option<LiveObject>> {
        self.get(|cluster| {
            let mut all = cluster.objects.values().filter_map(|live| Manifest::new(String::new(), live.clone()).ok());
            all.find(|live| live.key() == *key).map(|manifest| LiveObject {
                manifest,
                has_mark: true,
                rival: None,
                other_author: None,
            })
        })
        .await
    }

    async fn find(&self, deletion: &Deletion) -> Result<Option<Vec<Object>>> {
        let all = Objects::list(self, &deletion.kind, &deletion.label_selector()).await?.unwrap_or_default();
        let object = |live: &Value| {
            let text = |pointer| live.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
            Object {
                api_version: text("/apiVersion"),
                kind: text("/kind"),
                namespace: Some(text("/metadata/namespace")),
                name: text("/metadata/name"),
                uid: String::new(),
            }
        };
        let is_meant = |it: &Object| {
            (deletion.name.is_empty() || it.name == deletion.name)
                && (deletion.namespace.is_empty() || it.namespace.as_ref() == Some(&deletion.namespace))
        };
        Ok(Some(all.iter().map(object).filter(is_meant).collect()))
    }

    async fn list(&self, kind: &str, selector: &str) -> Result<Option<Vec<Value>>> {
        let word = kind.split('.').next().unwrap_or_default().to_lowercase();
        let is_selected = |live: &Value| {
            selector.split(',').all(|term| match term.split_once('=') {
                Some((key, value)) => live["metadata"]["labels"][key] == value,
                None => term.is_empty() || live["metadata"]["labels"][term].is_string(),
            })
        };
        let is_kind = |kind: &str| [kind.to_lowercase(), kind.to_lowercase() + "s"].contains(&word);
        self.get(|cluster| {
            Some(
                cluster
                    .objects
                    .iter()
                    .filter(|((kind, ..), live)| is_kind(kind) && is_selected(live))
                    .map(|(_, live)| live.clone())
                    .collect(),
            )
        })
        .await
    }

    /// It replaces whole fields at the top.
    async fn patch(&self, object: &Object, patch: &Value) -> Result<()> {
        let Object { kind, namespace, name, .. } = object.clone();
        self.put(format!("patch {kind} {name}"), |cluster| {
            let live =
                cluster.objects.get_mut(&(kind, namespace.unwrap_or_default(), name)).and_then(Value::as_object_mut);
            live.into_iter().for_each(|live| live.extend(patch.as_object().cloned().unwrap_or_default()));
            Ok(())
        })
        .await
    }

    async fn delete(&self, object: &Object, _how: &Deletion) -> Result<()> {
        let Object { kind, namespace, name, uid, .. } = object.clone();
        if kind == "Pod" {
            let delete = |state: &mut crate::State| {
                state.hosts.delete(&uid);
                Ok(())
            };
            return self.tell(format!("delete {kind} {name}"), delete).await;
        }
        self.put(format!("delete {kind} {name}"), |cluster| {
            if kind == "Node" {
                cluster.leave(&name);
            }
            cluster.objects.remove(&(kind, namespace.unwrap_or_default(), name));
            Ok(())
        })
        .await
    }
}
