//! A controller's stamp in a managed cluster, as a ConfigMap.

use clm_core::cluster::ClusterId;
use clm_core::state::Stamp;
use clm_core::version::digest;
use clm_engine::ports::{Error, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::ownership::MANAGER;
use crate::session::{Session, within};

const NAMESPACE: &str = "kube-system";

/// An id can have characters that a name cannot.
fn name(cluster: &ClusterId) -> String {
    format!("clm-{:.16}", digest(cluster.as_str()))
}

pub async fn read(session: &Session, cluster: &ClusterId) -> Result<Option<Stamp>> {
    let (name, found) =
        (name(cluster), session.lookup::<Value>(&within::<ConfigMap>(NAMESPACE), &name(cluster)).await?);
    let damaged = |error| Error::permanent(format!("ConfigMap {NAMESPACE}/{name} is damaged ({error}); delete it"));
    found.map(|mut map| serde_json::from_value(map["data"].take()).map_err(damaged)).transpose()
}

pub async fn write(session: &Session, stamp: &Stamp) -> Result<()> {
    let name = name(&stamp.cluster);
    let metadata = json!({"name": name, "labels": {"clm/stamp": "true"}});
    let patch = Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": stamp}));
    session.send(within::<ConfigMap>(NAMESPACE).patch(&name, &PatchParams::apply(MANAGER).force(), &patch)).await?.ok()
}
