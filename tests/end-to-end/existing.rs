//! Clusters that `clm` did not create: `clm import`, `clm check`, and the shipped profiles for hosts.

use anyhow::{Result, ensure};
use clm_lab::programs::{self, attempt, fail, run};
use clm_lab::{Lab, eventually, workloads};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::CLM;
use crate::channels::{documents, init};

async fn set_kubelet(lab: &Lab, node: &str, version: &str) -> Result<()> {
    let patch = json!({"status": {"nodeInfo": {"kubeletVersion": version}}});
    lab.sites[0]
        .cluster
        .plane
        .kubectl(&format!("patch node {node} --subresource status --patch {patch}"))
        .await
        .map(drop)
}

/// The exit code, and each finding that is not waived as `level check object`.
pub async fn check(lab: &Lab, flags: &str) -> Result<(i32, Vec<String>)> {
    let outcome = attempt(&mut lab.clm(CLM, &format!("check --output json {flags}")), "").await?;
    let report: Value = serde_json::from_str(&outcome.stdout)?;
    let findings = report[0]["findings"].as_array().unwrap().iter().filter(|finding| finding["waived"] == false);
    let line = |it: &Value| ["level", "check", "object"].map(|key| it[key].as_str().unwrap()).join(" ");
    Ok((outcome.code.unwrap(), findings.map(line).collect()))
}

fn app(name: &str, replicas: usize, edit: impl FnOnce(&mut Value)) -> Value {
    let mut app = workloads::app("Deployment", name, replicas, 0.1);
    edit(&mut app["spec"]["template"]["spec"]);
    app
}

fn object(api_version: &str, kind: &str, name: &str, rest: Value) -> Value {
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    object.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    object
}

fn webhook(name: &str, app: &str) -> Value {
    let webhook = json!({
        "name": "check.example.org", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 1,
        "clientConfig": {"service": {"namespace": "default", "name": name}},
        "objectSelector": {"matchLabels": {"app": app}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
    });
    object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", name, json!({"webhooks": [webhook]}))
}

fn in_namespace(namespace: &str, mut object: Value) -> Value {
    object["metadata"]["namespace"] = json!(namespace);
    object
}

/// Each runs, and then gets something in its way.
async fn add_troubled_workloads(lab: &Lab) -> Result<()> {
    let plane = &lab.sites[0].cluster.plane;
    let variable = json!([{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "gone"}}}]);
    let volume = json!({
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "nfs": {"server": "nfs.invalid", "path": "/"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["x"]}]}]}},
    });
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": "zonal"});
    plane.kubectl("label node a zone=x kind=old").await?;
    plane.kubectl("label node b kind=old").await?;
    for command in ["namespace strict", "namespace capped", "serviceaccount robot", "configmap settings"] {
        plane.kubectl(&format!("create {command}")).await?;
    }
    let apps = [
        app("stuck", 2, |_| {}),
        app("twice", 2, |_| {}),
        app("single", 1, |_| {}),
        app("scratch", 2, |spec| spec["volumes"] = json!([{"name": "v", "emptyDir": {}}])),
        app("zonal", 2, |spec| {
            spec["volumes"] = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "zonal"}}])
        }),
        app("large", 2, |spec| spec["containers"][0]["resources"] = json!({"requests": {"cpu": "40"}})),
        app("keyless", 2, |spec| spec["containers"][0]["env"] = variable),
        app("accountless", 2, |spec| spec["serviceAccountName"] = json!("robot")),
        app("homeless", 2, |spec| spec["nodeSelector"] = json!({"kind": "old"})),
        app("intercepted", 2, |_| {}),
        app("own-hook", 1, |_| {}),
        in_namespace("strict", app("root", 2, |_| {})),
        in_namespace("capped", app("many", 2, |_| {})),
        object("v1", "PersistentVolume", "zonal", json!({"spec": volume})),
        object("v1", "PersistentVolumeClaim", "zonal", json!({"spec": claim})),
    ];
    plane.apply(&apps).await?;
    plane.kubectl("wait deployments --all --all-namespaces --for condition=Available --timeout 90s").await?;

    let mut proxy = in_namespace("kube-system", workloads::app("DaemonSet", "kube-proxy", 0, 0.1));
    proxy["spec"]["template"]["spec"]["containers"][0]["image"] =
        json!("registry.example.org:5000/kube-proxy:v1.31.2-eksbuild.1");
    let service = json!({"spec": {"selector": {"app": "own-hook"}, "ports": [{"port": 443}]}});
    let obstacles = [
        workloads::budget("stuck", "stuck", 0),
        workloads::budget("one", "twice", 1),
        workloads::budget("two", "twice", 1),
        webhook("dead", "intercepted"),
        webhook("own-hook", "own-hook"),
        object("v1", "Service", "own-hook", service),
        in_namespace("capped", object("v1", "ResourceQuota", "low", json!({"spec": {"hard": {"pods": "1"}}}))),
        // It is used up, and no more than that.
        in_namespace("kube-system", object("v1", "ResourceQuota", "full", json!({"spec": {"hard": {"pods": "2"}}}))),
        workloads::pod("bare", "a", None),
        proxy,
    ];
    plane.apply(&obstacles).await?;
    plane.kubectl("delete serviceaccount robot").await?;
    plane.kubectl("label nodes a b kind-").await?;
    plane.kubectl("label namespace strict pod-security.kubernetes.io/enforce=restricted").await?;
    set_kubelet(lab, "b", "v1.31.0+k3s1").await
}

#[tokio::test]
async fn a_check_finds_what_would_stop_or_harm_an_upgrade_and_never_passes_unseen() -> Result<()> {
    let mut lab = crate::manifests::lab().await?;
    lab.repository.write("cluster/config-defaults.yaml", "");
    lab.repository.commit(&[]).await?;
    for node in ["a", "b"] {
        lab.sites[0].cluster.kubelets.join(node, "", "default").await?;
    }
    lab.sites[0].cluster.plane.apply(&[app("fine", 2, |_| {}), workloads::budget("fine", "fine", 1)]).await?;
    lab.sites[0].cluster.watchdog.await_ready("fine", 2).await?;
    assert_eq!(check(&lab, "").await?, (0, vec![]));
    assert_eq!(check(&lab, "--to 1.36").await?, (2, vec!["blocks version kube-apiserver".to_owned()]));
    assert_eq!(check(&lab, "--to v1.33").await?.1.len(), 3);
    assert_eq!(attempt(&mut lab.clm(CLM, "check --to next"), "").await?.code, Some(1));

    add_troubled_workloads(&lab).await?;
    let old = "{apiVersion: flowcontrol.apiserver.k8s.io/v1beta3, kind: FlowSchema, metadata: {name: old} }";
    lab.repository.write("cluster/manifests/old/old.yaml", old);
    lab.repository.commit(&[]).await?;
    let expected = [
        "blocks budget default/twice",
        "blocks budget default/stuck",
        "blocks kube-proxy-skew kube-system/kube-proxy",
        "blocks kubelet-skew b",
        "blocks removed-api old",
        "blocks restart default/accountless",
        "blocks restart default/homeless",
        "blocks restart default/keyless",
        "blocks restart default/own-hook",
        "blocks restart strict/root",
        "blocks restart capped/low",
        "blocks restart dead",
        "blocks restart own-hook",
        "warns interruption default/homeless",
        "warns interruption default/own-hook",
        "warns interruption default/single",
        "warns interruption default/bare",
        "warns local-data default/scratch",
        "warns local-data default/zonal",
    ];
    let finds_all = async || {
        let (code, mut found) = check(&lab, "--to 1.35").await?;
        let without_room = found.extract_if(.., |line| line.starts_with("warns room ")).count();
        ensure!(code == 2 && found == expected && without_room > 0, "{code} {without_room} {found:#?}");
        Ok(true)
    };
    eventually("every finding", finds_all).await?;
    let text = fail(&mut lab.clm(CLM, "check")).await?;
    assert!(text.contains("BLOCKS  budget: PodDisruptionBudget default/stuck needs 2 of 2 pods"), "{text}");
    assert!(
        fail(&mut lab.clm(CLM, "check --output markdown")).await?.contains("| BLOCKS | kubelet-skew | `Node b runs")
    );

    let waivers = "budget:default/twice, budget:default/stuck,kube-proxy-skew\nkubelet-skew removed-api:old";
    lab.records[0]["config_items"] = json!({"check_waivers": format!("{waivers} restart")});
    lab.save_registry()?;
    assert_eq!(check(&lab, "").await?.0, 0);
    lab.sites[0].cluster.plane.kubectl("delete clusterrolebinding clm-check").await?;
    eventually("the right to go", async || Ok(check(&lab, "").await?.0 == 1)).await?;
    lab.records[0]["config_items"] = json!({"kubeconfig_context": "absent"});
    lab.save_registry()?;
    assert_eq!(check(&lab, "").await?, (1, vec!["unknown access the cluster".to_owned()]));
    Ok(())
}

#[tokio::test]
async fn an_imported_fleet_plans_empty_and_the_shipped_profiles_are_admitted() -> Result<()> {
    let lab = crate::manifests::lab().await?;
    lab.sites[0].cluster.kubelets.join("a", "", "default").await?;
    init(lab.folder.path(), "hosts").await?;
    let clm = |arguments: &str| {
        let mut command = Command::new(CLM);
        command.current_dir(lab.path("hosts")).args(arguments.split(' ')).env("KUBECONFIG", lab.path("kubeconfig"));
        lab.confine(&mut command);
        command
    };
    let plan = "plan --directory . --kubeconfig ../kubeconfig --workdir ../work";
    std::fs::write(lab.path("hosts/clusters.yaml"), run(&mut clm("import"), "").await?)?;
    assert!(run(&mut clm(plan), "").await?.contains("no changes"));

    for profile in ["os-patch", "kubeadm", "k3s"] {
        let registry = run(&mut clm(&format!("import --profile {profile}")), "").await?;
        let registry = registry.replace("node_selector:", "kubernetes_version: 1.34.3\n          node_selector:");
        std::fs::write(lab.path("hosts/clusters.yaml"), registry)?;
        let planned = attempt(&mut clm(plan), "").await?;
        assert!(planned.code == Some(2) && planned.stdout.contains("in place"), "{}{}", planned.stdout, planned.stderr);
        run(&mut clm("render --directory . --cluster test --out ../out --workdir ../work"), "").await?;
        let pod = documents(&lab.path("out/pools/hosts/upgrade.yaml")).remove(0);
        let script = pod["spec"]["containers"][0]["args"][0].as_str().unwrap();
        run(Command::new(programs::path("shellcheck")?).args(["--shell=sh", "--exclude=SC2153", "-"]), script).await?;
    }
    let path = lab.path("hosts/cluster/node-pools/k3s/upgrade.yaml");
    std::fs::write(&path, std::fs::read_to_string(&path)?.replace("hostPID", "hostPid"))?;
    assert!(fail(&mut clm(plan)).await?.contains(r#"unknown field "spec.hostPid""#));

    let cluster = |name: &str, server: &str| json!({"name": name, "cluster": {"server": server}});
    let context = |name: &str, cluster: &str| json!({"name": name, "context": {"cluster": cluster}});
    let kubeconfig = json!({
        "clusters": [cluster("1", "https://one.invalid"), cluster("2", "https://two.invalid")],
        "contexts": [context("no: #shop", "1"), context("admin", "1"), context("kind-dev", "2"), context("lost", "3")],
    });
    std::fs::write(lab.path("other"), kubeconfig.to_string())?;
    std::fs::write(lab.path("imported"), run(&mut clm("import --kubeconfig ../other"), "").await?)?;
    let records = documents(&lab.path("imported"))[0]["clusters"].as_array().unwrap().clone();
    let found: Vec<_> = records.iter().map(|record| json!([record["id"], record["environment"]])).collect();
    assert_eq!(found, [json!(["no: #shop", "production"]), json!(["kind-dev", "test"])]);
    assert!(
        fail(&mut clm("import --kubeconfig ../other --context kind-dv")).await?.contains(r#"did you mean "kind-dev""#)
    );
    Ok(())
}
