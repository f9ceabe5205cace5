//! Applying a channel's worth of objects that have not changed.

use anyhow::{Result, ensure};
use clm_lab::{Cluster, Lab, workloads};
use serde_json::{Value, json};

use crate::{Bench, measure, report, run};

const COMPONENTS: usize = 46;
const OBJECTS: usize = 365;

fn component(name: &str) -> [Value; 8] {
    let (metadata, rbac) = (json!({"name": name, "labels": {"bench": "true"}}), "rbac.authorization.k8s.io");
    let plain = |kind: &str, key: &str, value: Value| {
        json!({
            "apiVersion": "v1", "kind": kind, "metadata": metadata, key: value,
        })
    };
    let role = json!({
        "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": metadata,
        "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}],
    });
    let (subjects, role_ref) = (
        json!([{"kind": "ServiceAccount", "name": name, "namespace": "default"}]),
        json!({"apiGroup": rbac, "kind": "ClusterRole", "name": name}),
    );
    [
        plain("ServiceAccount", "automountServiceAccountToken", json!(true)),
        role,
        json!({
            "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": metadata,
            "subjects": subjects, "roleRef": role_ref,
        }),
        plain("ConfigMap", "data", json!({"settings": "key: value\n".repeat(50)})),
        plain("Secret", "data", json!({"key": "c2VjcmV0"})),
        plain("Service", "spec", json!({"selector": {"app": name}, "ports": [{"port": 80}]})),
        workloads::app("Deployment", name, 1, 0.1),
        workloads::budget(name, name, 1),
    ]
}

async fn versions(cluster: &Cluster) -> Result<String> {
    cluster.plane.kubectl("get sa,clusterroles,clusterrolebindings,cm,secrets,svc,deploy,pdb -o jsonpath={.items[*].metadata.resourceVersion}").await
}

/// Each tool has a cluster of its own, since the one would otherwise take the other's objects over.
pub async fn compare(bench: &Bench) -> Result<()> {
    let mut lab = Lab::start(&["ours", "theirs"], &[]).await?;
    let record = |id| json!({"id": id, "provider": "kubernetes", "channel": "main", "lifecycle_status": "ready"});
    lab.records = vec![record("ours"), record("theirs")];
    lab.save_registry()?;
    lab.repository.files.clear();
    let objects = (0..COMPONENTS).flat_map(|number| {
        component(&format!("part-{number}")).into_iter().enumerate().map(move |(at, object)| (number, at, object))
    });
    for (number, at, object) in objects.take(OBJECTS) {
        lab.repository.write(&format!("cluster/manifests/part-{number}/{at}.yaml"), object);
    }
    lab.repository.commit(&[]).await?;

    let [ours, theirs] = [&lab.sites[0].cluster, &lab.sites[1].cluster];
    let peer = if bench.against.is_some() { "clm" } else { "peer" };
    let apply_theirs = async || {
        if let Some(other) = &bench.against {
            return run(lab.clm(other, "provision --cluster theirs --workdir other")).await;
        }
        for number in 0..COMPONENTS {
            let mut command = theirs.plane.kubectl_as("peer", "apply -f")?;
            command.arg(lab.repository.path.join(format!("cluster/manifests/part-{number}")));
            run(command).await?;
        }
        Ok(())
    };
    run(lab.clm(&bench.clm, "provision --cluster ours")).await?;
    apply_theirs().await?;
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    let (before, mut pairs) = (versions(ours).await?, Vec::new());
    for _ in 0..bench.runs {
        pairs.push([
            measure(&ours.plane, "clm", run(lab.clm(&bench.clm, "provision --cluster ours"))).await?,
            measure(&theirs.plane, peer, apply_theirs()).await?,
        ]);
    }
    ensure!(versions(ours).await? == before, "a resourceVersion has changed");
    report(
        bench.sides(),
        &format!("{OBJECTS} unchanged objects in {COMPONENTS} components; no resourceVersion changed"),
        None,
        &pairs,
    );
    Ok(())
}
