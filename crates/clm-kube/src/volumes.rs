//! What a pod's persistent volumes mean for moving it.

use clm_core::upgrade_check::workloads::Volume;
use clm_core::workload::Pod;
use clm_engine::ports::Result;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec};

use crate::pod_spec;
use crate::session::{Session, all, within};

/// Its data is on the node's own disk. A CSI driver for local disks shows that only by tying it to the node.
fn is_local(spec: &PersistentVolumeSpec, node: &str) -> bool {
    let terms = spec.node_affinity.iter().flat_map(|it| &it.required).flat_map(|it| &it.node_selector_terms);
    let mut conditions = terms.flat_map(|term| term.match_expressions.iter().chain(&term.match_fields).flatten());
    let names_node = conditions.any(|condition| {
        let values = condition.values.as_deref().unwrap_or_default();
        condition.operator == "In"
            && values.len() == 1
            && (condition.key == "kubernetes.io/hostname" || values[0] == node)
    });
    spec.local.is_some() || spec.host_path.is_some() || names_node
}

impl Session {
    /// Without those of ephemeral volumes, which end with the pod anyway.
    async fn lasting_claims(&self, pod: &Pod) -> Result<Vec<PersistentVolumeClaim>> {
        let mut claims: Vec<PersistentVolumeClaim> = Vec::new();
        for name in &pod.claims {
            claims.extend(self.lookup(&within::<PersistentVolumeClaim>(&pod.namespace), name).await?);
        }
        claims.retain(|claim| claim.metadata.owner_references.iter().flatten().all(|owner| owner.uid != pod.uid));
        Ok(claims)
    }

    /// The name of a claim that a pod on another node could not use meanwhile.
    pub(crate) async fn exclusive_claim(&self, pod: &Pod) -> Result<Option<String>> {
        let is_shared = |claim: &PersistentVolumeClaim| {
            let mut modes = claim.spec.iter().flat_map(|spec| spec.access_modes.iter().flatten());
            modes.any(|mode| mode == "ReadWriteMany" || mode == "ReadOnlyMany")
        };
        Ok(self.lasting_claims(pod).await?.into_iter().find(|claim| !is_shared(claim)).and_then(|it| it.metadata.name))
    }

    pub(crate) async fn find_volumes(&self, pod: &Pod) -> Result<Vec<Volume>> {
        let mut found = Vec::new();
        for name in self.lasting_claims(pod).await?.into_iter().filter_map(|claim| claim.spec?.volume_name) {
            let volume: Option<PersistentVolume> = self.lookup(&all::<PersistentVolume>(), &name).await?;
            if let Some(spec) = volume.and_then(|volume| volume.spec) {
                let affinity = pod_spec::affinity(spec.node_affinity.as_ref().and_then(|it| it.required.as_ref()));
                found.push(Volume { name, is_local: is_local(&spec, &pod.node), affinity });
            }
        }
        Ok(found)
    }
}
