//! Nodes, and the volumes attached to them.

use async_trait::async_trait;
use clm_core::node::{Node, NodePatch};
use clm_engine::ports::{Nodes, Result, Watch};
use k8s_openapi::api::core::v1::{self as core, PersistentVolumeClaim};
use kube::Api;
use serde_json::json;

use crate::convert;
use crate::session::{Session, all, labelled, within};

#[async_trait]
impl Nodes for Session {
    async fn ping(&self) -> Result<()> {
        self.get("/readyz").await?.ok()
    }

    fn watch_nodes(&self, name: Option<&str>) -> Watch<Node> {
        self.watch(Api::all, name.map(|name| format!("metadata.name={name}")), convert::node)
    }

    async fn nodes(&self, selector: &str) -> Result<Vec<Node>> {
        Ok(self.pages(&all::<core::Node>(), labelled(selector)).await?.into_iter().map(convert::node).collect())
    }

    async fn patch_node(&self, patch: &NodePatch) -> Result<Option<Node>> {
        let mut body = json!({"metadata": {"labels": patch.labels, "annotations": patch.annotations}, "spec": {}});
        if !patch.resource_version.is_empty() {
            body["metadata"]["resourceVersion"] = json!(patch.resource_version);
        }
        if let Some(taints) = &patch.taints {
            body["spec"]["taints"] = json!(taints);
        }
        if let Some(unschedulable) = patch.unschedulable {
            body["spec"]["unschedulable"] = json!(unschedulable);
        }
        let reply = self.merge(&all::<core::Node>(), &patch.name, &body).await?;
        Ok(reply.found()?.map(convert::node))
    }

    /// The Node's own status drops a volume before it is detached, so only the attachments tell.
    async fn volumes(&self, node: &str, except: &[(String, String)]) -> Result<Vec<String>> {
        let mut volumes = self.attached_volumes(node).await?;
        for (namespace, name) in if volumes.is_empty() { &[] } else { except } {
            let claim: Option<PersistentVolumeClaim> =
                self.lookup(&within::<PersistentVolumeClaim>(namespace), name).await?;
            let bound = claim.and_then(|claim| claim.spec?.volume_name);
            volumes.retain(|volume| Some(volume) != bound.as_ref());
        }
        Ok(volumes)
    }
}
