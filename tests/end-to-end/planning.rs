//! `clm plan` and `clm doctor`.

use anyhow::Result;
use clm_lab::programs::{attempt, fail, run};
use clm_lab::{Lab, eventually, lock, workloads};
use serde_json::{Value, json};

use crate::CLM;

const SECRET: &str = "cluster/manifests/web/secret.yaml";

fn secret(value: &str) -> String {
    format!("{{apiVersion: v1, kind: Secret, metadata: {{name: key}}, stringData: {{key: {value}}}}}")
}

#[tokio::test]
async fn a_branch_is_planned_in_each_format_and_nothing_changes() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 2, 2)]).await?;
    lab.repository.write(SECRET, secret("hunter2"));
    lab.repository.commit(&[]).await?;
    let plan = async |lab: &Lab, flags: &str| attempt(&mut lab.clm(CLM, &format!("plan {flags}")), "").await;
    let unborn = plan(&lab, "").await?;
    assert!(unborn.code == Some(2) && unborn.stdout.contains("+ pool workers gets 2 new nodes"), "{}", unborn.stdout);
    run(&mut lab.clm(CLM, "provision"), "").await?;
    assert_eq!(plan(&lab, "").await?.code, Some(0));
    let cluster = &lab.sites[0].cluster;
    cluster.plane.apply(&[workloads::app("StatefulSet", "db", 1, 0.1), workloads::budget("db", "db", 0)]).await?;
    let budget = "/apis/policy/v1/namespaces/default/poddisruptionbudgets/db";
    eventually("the budget", async || Ok(cluster.plane.get(budget).await?["status"]["currentHealthy"] == 1)).await?;

    lab.repository.git("checkout --quiet -b next").await?;
    lab.repository.write(SECRET, secret("hunter3"));
    let stack = lab.repository.files["cluster/cluster.yaml"]
        .replace("::TargetGroup", "::TargetGroup\n    Properties: {Name: new}");
    lab.repository.write("cluster/cluster.yaml", stack);
    lab.repository.commit(&[("node_image", "ami-v2"), ("release", "v2")]).await?;
    let state = async |lab: &Lab| {
        let versions = lab.sites[0]
            .cluster
            .plane
            .kubectl("get configmaps,secrets -o jsonpath={.items[*].metadata.resourceVersion}")
            .await?;
        anyhow::Ok((
            versions,
            format!("{:?}", {
                let account = lock(&lab.sites[0].account);
                (account.stacks.clone(), account.change_sets.len(), account.contents())
            }),
        ))
    };
    let before = state(&lab).await?;
    assert_eq!(plan(&lab, "").await?.code, Some(0));
    for format in ["text", "markdown"] {
        let outcome = plan(&lab, &format!("--branch next --base main --output {format}")).await?;
        for words in [
            "! pool workers rolls 2 of 2 nodes",
            "because ImageId changes from ami-v1 to ami-v2",
            "! default/db-0 would block: budget default/db can never allow",
            "REPLACE Targets (AWS::ElasticLoadBalancingV2::TargetGroup): Name",
            "-   data.release: v1",
            "+   data.release: v2",
            "+   data.key: <secret>",
        ] {
            assert!(outcome.stdout.contains(words), "{words} in {}", outcome.stdout);
        }
        assert!(
            outcome.code == Some(2)
                && !["hunter", "aHVudGVy", "\u{1b}"].iter().any(|word| outcome.stdout.contains(word))
        );
    }
    let plans: Value = serde_json::from_str(&plan(&lab, "--branch next --output json").await?.stdout)?;
    assert_eq!(
        (&plans[0]["outcome"], &plans[0]["pools"][0]["nodes"], &plans[0]["blockers"][0]["budget"]),
        (&json!("changes"), &json!(2), &json!("default/db"))
    );
    for (no_color, is_coloured) in [("", true), ("1", false)] {
        let outcome =
            attempt(lab.clm(CLM, "plan --branch next").env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_color), "")
                .await?;
        assert_eq!(outcome.stdout.contains('\u{1b}'), is_coloured);
    }
    assert_eq!(state(&lab).await?, before);

    lab.repository
        .write("cluster/manifests/web/bad.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: bad}, dta: {}}");
    let kind = "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: ws.example.org},
        spec: {group: example.org, scope: Cluster, names: {kind: W, plural: ws},
        versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}";
    let object = "{apiVersion: example.org/v1, kind: W, metadata: {name: w}}";
    lab.repository.write("cluster/manifests/web/w.yaml", format!("{kind}\n---\n{object}"));
    lab.repository.commit(&[]).await?;
    for (flags, words) in [
        ("--branch next", "bad.yaml:1"),
        ("--branch next", "W w: clm may not get ws.example.org"),
        ("--branch none", "none"),
        ("--base none", "no cluster"),
        ("--brnach", "--branch"),
    ] {
        let outcome = plan(&lab, flags).await?;
        assert!(
            outcome.code == Some(1) && (outcome.stdout.clone() + &outcome.stderr).contains(words),
            "{flags}: {}",
            outcome.stdout
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_doctor_says_what_to_fix_for_each_thing_that_cannot_be_reached() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[]).await?;
    lab.repository.commit(&[]).await?;
    lab.records[0]["lifecycle_status"] = json!("ready");
    lab.save_registry()?;
    assert!(run(&mut lab.clm(CLM, "doctor"), "").await?.contains("ok   Kubernetes rights"));
    lab.sites[0].cluster.plane.kubectl("delete clusterrolebinding clm-nodes").await?;
    lab.records.push(json!({"id": "lost", "provider": "kubernetes", "channel": "gone", "lifecycle_status": "ready"}));
    lab.save_registry()?;
    for (flags, expected) in [
        (
            "",
            &["it may not list nodes", "fix: apply manifests/clm-rbac.yaml", "FAIL channel", "no context \"lost\""][..],
        ),
        ("--lease default/clm --lease-kubeconfig kubeconfig", &["FAIL state: it may not update leases"]),
        ("--assumed-role other", &["FAIL AWS account", "fix: give the process AWS credentials"]),
        (
            "--registry none.yaml --config-source other:git:none",
            &["FAIL registry", "FAIL config sources", "git ls-remote"],
        ),
    ] {
        let report = fail(&mut lab.clm(CLM, &format!("doctor {flags}"))).await?;
        assert!(expected.iter().all(|words| report.contains(words)), "{report}");
    }
    assert_eq!(lock(&lab.aws.control).changes().len(), 0);

    // A rolling upgrade must not put such a replica in the place of one that works.
    let flags = "controller --lease default/clm --lease-kubeconfig kubeconfig";
    let replica = clm_lab::Controller::start(&mut lab.clm(CLM, flags)).await?;
    eventually("its problem", async || Ok(replica.json("/api/v1/status").await?["problems"]["lease"].is_string()))
        .await?;
    assert!(replica.text("/readyz").await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_plan_lists_what_a_roll_would_lose_and_a_local_volume_blocks_until_its_loss_is_allowed() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 1, 1)]).await?;
    lab.repository.commit(&[]).await?;
    run(&mut lab.clm(CLM, "provision"), "").await?;
    lab.records[0]["lifecycle_status"] = json!("ready");
    lab.save_registry()?;
    let plane = &lab.sites[0].cluster.plane;
    let node = plane.kubectl("get nodes --output jsonpath={.items[0].metadata.name}").await?;
    let tied_to = |key: &str, value: &str| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]}});
    let csi = json!({"driver": "example.org", "volumeHandle": "1"});
    let volumes = [
        ("disk", json!({"local": {"path": "/mnt"}, "nodeAffinity": tied_to("kubernetes.io/hostname", &node)})),
        ("lvm", json!({"csi": csi, "nodeAffinity": tied_to("topology.example.org/node", &node)})),
        ("zonal", json!({"csi": csi, "nodeAffinity": tied_to("topology.kubernetes.io/zone", "eu-central-1a")})),
    ];
    for (name, mut spec) in volumes {
        (spec["accessModes"], spec["capacity"]) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name});
        let mut pod = workloads::pod(name, &node, None);
        pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
        let object = |kind, spec| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        plane.apply(&[object("PersistentVolume", spec), object("PersistentVolumeClaim", claim), pod]).await?;
    }

    lab.repository.commit(&[("node_image", "ami-v2"), ("drain_timeout", "5s")]).await?;
    let plan = attempt(&mut lab.clm(CLM, "plan"), "").await?.stdout;
    for words in [
        "default/disk would block: the data of its local volume disk would be lost",
        "default/lvm would block",
        "default/zonal would be evicted: no controller will recreate it",
    ] {
        assert!(plan.contains(words) && !plan.contains("zonal would block"), "{words} in {plan}");
    }
    assert!(fail(&mut lab.clm(CLM, "provision")).await?.contains("allow_local_volume_loss"));
    assert_eq!(lab.sites[0].cluster.plane.kubectl("get pods --output name").await?, "pod/disk\npod/lvm\n");

    lab.records[0]["node_pools"][0]["config_items"] = json!({"allow_local_volume_loss": "true", "drain_timeout": "5m"});
    lab.save_registry()?;
    let plan = attempt(&mut lab.clm(CLM, "plan"), "").await?.stdout;
    assert!(plan.contains("default/disk would be evicted: the data of its local volume disk is lost"), "{plan}");
    run(&mut lab.clm(CLM, "provision"), "").await?;
    assert_eq!(*lock(&lab.sites[0].violations), [""; 0]);
    Ok(())
}
