//! Server-side apply and deletions, on a real API server.

use anyhow::Result;
use clm_lab::programs::{attempt, fail, run};
use clm_lab::{Lab, workloads};
use serde_json::json;

use crate::CLM;

pub async fn lab() -> Result<Lab> {
    let mut lab = Lab::start(&["test"], &[]).await?;
    lab.records = vec![json!({"id": "test", "provider": "kubernetes", "channel": "main", "lifecycle_status": "ready"})];
    lab.repository.files.clear();
    lab.save_registry().map(|()| lab)
}

const WIDGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.org}
spec:
  group: example.org
  scope: Namespaced
  names: {plural: widgets, kind: Widget}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: shop, namespace: ignored}}
";

#[tokio::test]
async fn namespaces_and_definitions_go_first_deletions_run_and_faults_name_their_place() -> Result<()> {
    let mut lab = lab().await?;
    // As the manual says for a channel's own kinds.
    let rules = json!([{
        "apiGroups": ["example.org", ""], "resources": ["widgets", "endpoints"],
        "verbs": ["get", "list", "create", "patch"],
    }]);
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "widgets"}, "rules": rules});
    lab.sites[0].cluster.plane.apply(&[role]).await?;
    lab.sites[0].cluster.plane.kubectl("create clusterrolebinding widgets --clusterrole widgets --group clm").await?;
    let map = |name: &str| {
        json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"era": &name[..3]}},
        })
    };
    lab.sites[0].cluster.plane.apply(&[map("old-1"), map("old-2"), map("named"), map("kept")]).await?;
    lab.repository.write("cluster/manifests/a/widget.yaml", "{apiVersion: example.org/v1, kind: Widget, metadata: {name: w, namespace: shop}, spec: {fast: yes, mode: 0400}}");
    lab.repository.write("cluster/manifests/z/definitions.yaml", WIDGETS);
    lab.repository.write(
        "cluster/manifests/z/secret.yaml",
        "{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {a: b, c: d}}",
    );
    let deletions = "pre_apply: [{kind: configmaps, labels: {era: old}, has_owner: false}, {kind: Gadget, name: g}]\npost_apply: [{kind: ConfigMap, name: named, namespace: default}]";
    lab.repository.write("cluster/manifests/deletions.yaml", deletions);
    lab.repository.commit(&[]).await?;

    let preview = run(&mut lab.clm(CLM, "provision --dry-run"), "").await?;
    assert!(preview.contains("delete ConfigMap old-2") && preview.contains("create Namespace"), "{preview}");
    assert_eq!(
        lab.sites[0].cluster.plane.list("/api/v1/namespaces/default/configmaps?labelSelector=era").await?.len(),
        4
    );
    run(&mut lab.clm(CLM, "provision"), "").await?;
    let plane = &lab.sites[0].cluster.plane;
    assert_eq!(
        plane.get("/apis/example.org/v1/namespaces/shop/widgets/w").await?["spec"],
        json!({"fast": true, "mode": 256})
    );
    assert_eq!(plane.kubectl("get configmaps -l era -o name").await?, "configmap/kept\n");
    assert_eq!(run(&mut lab.clm(CLM, "provision --dry-run"), "").await?, "test: would change nothing\n");

    lab.repository.write(
        "cluster/manifests/z/secret.yaml",
        "{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {a: b}}",
    );
    lab.repository.write("cluster/manifests/z/old.yaml", "{apiVersion: v1, kind: Endpoints, metadata: {name: e}}");
    lab.repository.commit(&[]).await?;
    let outcome = attempt(&mut lab.clm(CLM, "provision"), "").await?;
    assert!(
        outcome.succeeded && outcome.stderr.contains("z/old.yaml:1: v1 Endpoints is deprecated"),
        "{}",
        outcome.stderr
    );
    assert_eq!(
        lab.sites[0].cluster.plane.get("/api/v1/namespaces/default/secrets/s").await?["data"],
        json!({"a": "Yg=="})
    );

    for (text, words) in [
        (
            "\n{apiVersion: v1, kind: Service, metadata: {name: s}, spec: {ports: [{port: 0}]}}",
            "Service s from cluster/manifests/z/bad.yaml:2",
        ),
        ("{apiVersion: v1, kind: Service, metadata: {name: s}, spec: {protz: []}}", "protz"),
        ("{apiVersion: v1, kind: Secret, metadata: {name: t}, data: {pin: 918273}}", "Secret t"),
        (
            "{apiVersion: policy/v1beta1, kind: PodDisruptionBudget, metadata: {name: p}}",
            "bad.yaml:1: the cluster does not serve PodDisruptionBudget in policy/v1beta1",
        ),
    ] {
        lab.repository.write("cluster/manifests/z/bad.yaml", text);
        lab.repository.commit(&[]).await?;
        let complaint = fail(&mut lab.clm(CLM, "provision")).await?;
        assert!(complaint.contains(words) && !complaint.contains("918273"), "{complaint}");
    }
    Ok(())
}

#[tokio::test]
async fn objects_of_kubectl_are_taken_over_without_a_rollout() -> Result<()> {
    let mut lab = lab().await?;
    let mut web = workloads::app("Deployment", "web", 3, 0.1);
    web["metadata"]["labels"] = json!({"dropped": "soon"});
    web["spec"]["template"]["spec"]["containers"][0]["env"] = json!([{"name": "NODE", "value": "fixed"}]);
    lab.sites[0].cluster.plane.apply(std::slice::from_ref(&web)).await?;
    lab.sites[0].cluster.plane.kubectl("label deployment web theirs=kept").await?;
    let mut apply = async |web: &serde_json::Value| {
        lab.repository.write("cluster/manifests/web/web.yaml", web);
        lab.repository.commit(&[]).await?;
        run(&mut lab.clm(CLM, "provision"), "").await?;
        let plane = &lab.sites[0].cluster.plane;
        anyhow::Ok((
            plane.get("/apis/apps/v1/namespaces/default/deployments/web").await?,
            plane.list("/apis/apps/v1/replicasets").await?.len(),
        ))
    };

    web["metadata"].as_object_mut().unwrap().remove("labels");
    web["spec"].as_object_mut().unwrap().remove("replicas");
    let (live, sets) = apply(&web).await?;
    assert_eq!(
        (&live["metadata"]["labels"], &live["spec"]["replicas"], sets),
        (&json!({"theirs": "kept"}), &json!(3), 1)
    );
    let from_field =
        json!([{"name": "NODE", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "spec.nodeName"}}}]);
    web["spec"]["template"]["spec"]["containers"][0]["env"] = from_field.clone();
    assert_eq!(apply(&web).await?.0["spec"]["template"]["spec"]["containers"][0]["env"], from_field);
    Ok(())
}
