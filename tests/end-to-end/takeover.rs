//! Stepping into the Go CLM's place.

use std::io::Write;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::version::Version;
use clm_lab::programs::{fail, run};
use clm_lab::{Controller, Lab, Relay, RestRegistry, eventually, lock, workloads};
use clm_sim::sample::SETTINGS;
use serde_json::{Value, json};

use crate::CLM;

/// Makes the stacks as the Go CLM would have, with user data from a compressor that only stores.
async fn deploy(lab: &Lab) -> Result<()> {
    let (account, owned) = (&lab.sites[0].account, ("kubernetes.io/cluster/test", "owned"));
    let main = [owned, ("cluster-lifecycle-controller.zalando.org/main-stack", "true")];
    let pool = [
        owned,
        ("kubernetes.io/role/node-pool", "true"),
        ("kubernetes.io/node-pool", "workers"),
        ("NodePool", "workers"),
        ("kubernetes.io/node-pool/profile", "worker"),
    ];
    for (name, file, tags) in
        [("test", "cluster/cluster.yaml", &main[..]), ("nodepool-workers-test", "pools/workers/stack.yaml", &pool)]
    {
        run(&mut lab.clm(CLM, "facts --out facts.json"), "").await?;
        run(&mut lab.clm(CLM, "render --cluster test --facts facts.json --out out"), "").await?;
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
        encoder.write_all(&std::fs::read(lab.path("out/pools/workers/userdata.yaml"))?)?;
        let (theirs, ours) =
            (BASE64_STANDARD.encode(encoder.finish()?), std::fs::read_to_string(lab.path(&format!("out/{file}")))?);
        let body: Vec<&str> =
            ours.split('"').map(|word| if word.starts_with("H4sI") { &theirs } else { word }).collect();
        lock(account)
            .create_stack(
                name,
                &body.join("\""),
                tags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
                true,
                "",
            )
            .unwrap();
        eventually("the stack", async || Ok(lock(account).stack(name).unwrap().status == "CREATE_COMPLETE")).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_cluster_of_the_go_clm_needs_nothing_and_a_commit_changes_only_its_manifest() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 2, 2)]).await?;
    let site = &lab.sites[0];
    (lab.records[0]["provider"], lab.records[0]["lifecycle_status"], lab.records[0]["api_server_url"]) =
        (json!("zalando-aws"), json!("ready"), json!(site.cluster.plane.server));
    lab.save_registry()?;
    lab.repository.write("cluster/manifests/web/web.yaml", workloads::app("Deployment", "web", 2, 0.1));
    lab.repository.write("cluster/manifests/agent/agent.yaml", workloads::app("DaemonSet", "agent", 0, 0.1));
    let first = lab.repository.commit(&[]).await?;
    deploy(&lab).await?;
    site.cluster
        .plane
        .kubectl(&format!("apply --recursive -f {}", lab.path("out/cluster/manifests").display()))
        .await?;
    site.cluster.watchdog.await_ready("web", 2).await?;
    site.cluster.watchdog.await_ready("agent", 2).await?;
    lab.records[0]["status"] =
        json!({"current_version": Version::of(&serde_json::from_value(lab.records[0].clone())?, &first)});
    let registry = RestRegistry::start(lab.records.clone(), "registry").await?;
    let pods = async || site.cluster.plane.kubectl("get pods -o jsonpath={.items[*].metadata.uid}").await;
    let (before, calls) = (pods().await?, lock(&lab.aws.control).changes().len());

    // With the Go CLM's flags: token files and no kubeconfig. A proxy and a private authority are in the way.
    for (name, text) in [
        ("cluster-registry-rw-token-secret", "registry"),
        ("cluster-rw-token-secret", "clm"),
        ("ca.pem", &site.cluster.plane.authority),
    ] {
        std::fs::write(lab.path(name), text)?;
    }
    let (plain, secure, mut command) =
        (Relay::start(None).await?, Relay::start(None).await?, tokio::process::Command::new(CLM));
    clm_lab::aws::confine(command.current_dir(&lab.folder), &lab.aws.url);
    command.env_remove("NO_PROXY").env_remove("no_proxy").env("SSL_CERT_FILE", "ca.pem").env("CREDENTIALS_DIR", ".");
    command
        .env("HTTP_PROXY", format!("http://127.0.0.1:{}", plain.port))
        .env("HTTPS_PROXY", format!("http://127.0.0.1:{}", secure.port));
    let flags = format!(
        "--registry={} --config-source=main:git:channel --workdir=work --assumed-role=clm --no-dry-run --interval=300ms controller",
        registry.url
    );
    let controller = Controller::start(command.args(flags.split(' '))).await?;
    controller.until_at("test", &first).await?;
    assert_eq!(
        (lock(&registry.content).writes, site.cluster.plane.requests("clm")?.len(), secure.connections()),
        (0, 0, 0)
    );

    let connections = plain.connections();
    lab.repository.write(SETTINGS, lab.repository.files[SETTINGS].replace("release:", "renamed:"));
    let second = lab.repository.commit(&[]).await?;
    controller.until_at("test", &second).await?;
    assert_eq!(
        site.cluster.plane.get("/api/v1/namespaces/default/configmaps/settings").await?["data"],
        json!({"renamed": "v1"})
    );
    assert_eq!(
        (pods().await?, site.cluster.marks().await?, lock(&lab.aws.control).changes().len()),
        (before, vec![], calls)
    );
    assert_eq!(site.cluster.plane.list("/apis/apps/v1/replicasets").await?.len(), 1);
    assert!(lock(&registry.content).clusters[0]["status"]["last_version"].as_str().unwrap().starts_with(&first));
    assert!(connections > 0 && plain.connections() > connections && secure.connections() > 0);

    // A stack update for another reason keeps their bytes too.
    lock(&registry.content).clusters[0]["node_pools"][0]["max_size"] = json!(3);
    eventually("the new maximum", async || Ok(lock(&site.account).pool("workers").unwrap().max == 3)).await?;
    assert!(lock(&site.account).launch_templates.values().all(|versions| versions.len() == 1));
    Ok(())
}

#[tokio::test]
async fn an_eks_cluster_is_created_with_secret_files_and_a_karpenter_pool_and_is_then_decommissioned() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 1, 1), ("master", 1, 1)]).await?;
    let site = &lab.sites[0];
    let (plane, authority) = (&site.cluster.plane, BASE64_STANDARD.encode(&site.cluster.plane.authority));
    let described = json!({
        "endpoint": plane.server, "certificateAuthority": {"data": authority},
        "identity": {"oidc": {"issuer": "https://issuer.example.org"}},
    });
    lock(&lab.aws.control).eks_access.insert("test".into(), described);
    (lab.records[0]["provider"], lab.records[0]["config_items"]) =
        (json!("eks"), json!({"password": "aws:kms:MnJldG51aA=="}));
    lab.records[0]["node_pools"].as_array_mut().unwrap().push(json!({"name": "burst", "profile": "worker-karpenter"}));
    let cluster = lab.repository.files["cluster/cluster.yaml"]
        .replace("Outputs:", "  Plane: {Type: AWS::EKS::Cluster, Properties: {Name: test} }\nOutputs:\n  WorkerFilesEncryptionKey: {Value: key}");
    lab.repository.write("cluster/cluster.yaml", cluster);
    lab.repository.write("cluster/node-pools/worker/files.yaml", "files: [{path: /etc/password, data: {{ .Cluster.ConfigItems.password | base64 }}, permissions: 0400, encrypted: true}]");
    let version = json!({
        "name": "v1", "served": true, "storage": true,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
    });
    let spec = json!({
        "group": "karpenter.sh", "scope": "Cluster", "names": {"plural": "nodepools", "kind": "NodePool"},
        "versions": [version],
    });
    lab.repository.write(
        "cluster/manifests/karpenter/crd.yaml",
        json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": "nodepools.karpenter.sh"}, "spec": spec,
        }),
    );
    lab.repository.write("cluster/node-pools/worker-karpenter/provisioners.yaml", "{apiVersion: karpenter.sh/v1, kind: NodePool, metadata: {name: burst}, spec: {issuer: '{{ .Cluster.OIDCProvider }}'}}");
    lab.repository.commit(&[]).await?;
    let registry = RestRegistry::start(lab.records.clone(), "registry").await?;
    let clm = |arguments: &str| {
        lab.clm(CLM, &format!("--registry {} --token registry --bucket files {arguments}", registry.url))
    };

    // The lab's API server cannot check an EKS token, so the way in is the kubeconfig.
    run(&mut clm("provision"), "").await?;
    assert_eq!(plane.get("/apis/karpenter.sh/v1/nodepools/burst").await?["spec"]["issuer"], "issuer.example.org");
    assert_eq!(lock(&registry.content).clusters[0]["config_items"]["eks_endpoint"], *plane.server);
    let (mut archive, packed) = (Vec::new(), lock(&site.account).buckets["files"].values().next().unwrap().clone());
    std::io::copy(&mut flate2::read::GzDecoder::new(&packed[..]), &mut archive)?;
    let archive = String::from_utf8_lossy(&archive);
    assert!(
        archive.contains("/etc/password.enc")
            && archive.contains("2retnuh")
            && !archive.contains("hunter2")
            && lock(&site.account).groups.len() == 1
    );

    let stacks = || lock(&site.account).stacks.iter().filter(|stack| stack.status != "DELETE_COMPLETE").count();
    run(&mut clm("decommission --yes"), "").await?;
    assert!(fail(&mut clm("decommission --cluster test")).await?.contains("give --yes"));
    let preview: Value =
        serde_json::from_str(&run(&mut clm("decommission --cluster test --dry-run --output json"), "").await?)?;
    assert_eq!((&preview[0]["resources"], stacks()), (&json!(["stack nodepool-workers-test", "stack test"]), 2));
    lock(&registry.content).clusters[0]["lifecycle_status"] = json!("decommission-requested");
    run(&mut clm("decommission --yes"), "").await?;
    assert_eq!(stacks(), 0);
    Ok(())
}
