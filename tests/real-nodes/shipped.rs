//! The chart and the agent run as containers, under their shipped RBAC, on the nodes that they replace.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clm_lab::aws::{self, metadata};
use clm_lab::programs::{helm, run};
use clm_lab::real::{self, BRIDGE, RealNodes};
use clm_lab::{ControlPlane, Lab, Relay, checkout, eventually, lock};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::CLM;
use crate::support::{REPLICATED, Services, await_no_marks, images};

const IMAGE: &str = concat!("clm:", env!("CARGO_PKG_VERSION"));
/// Where a pod finds the lab's AWS endpoint and its metadata service, on its own loopback.
const AWS_PORT: u16 = 4566;
const METADATA_PORT: u16 = 4567;

/// With the Dockerfile's programs, user and entry point. Busybox is for the sidecars.
async fn build_image(lab: &Lab<RealNodes>) -> Result<PathBuf> {
    let git = run(Command::new("sh").args(["-c", "command -v git"]), "").await?;
    let certificates = lab.path("certificates");
    std::fs::write(&certificates, &lab.sites[0].cluster.plane.authority)?;
    let files = [
        format!("{CLM}:/usr/local/bin/clm"),
        format!("{}:/usr/local/bin/clm-agent", env!("CARGO_BIN_EXE_clm-agent")),
        format!("{}:/usr/bin/tini", real::tool("tini")?.display()),
        format!("{}:/bin/busybox", real::tool("busybox")?.display()),
        format!("{}:/usr/bin/git", git.trim()),
        format!("{}:/etc/ssl/certs/ca-certificates.crt", certificates.display()),
    ];
    let mut arguments = vec!["--user", "65532:65532", "--entrypoint", r#"["tini", "--", "clm"]"#];
    arguments.extend(files.iter().map(String::as_str));
    let tar = lab.path("clm.tar");
    real::build_image(&tar, IMAGE, &arguments).await?;
    Ok(tar)
}

/// Brings a server on the enclosure's loopback to the nodes' network.
async fn expose(url: &str) -> Result<Relay> {
    Relay::start_at(BRIDGE, Some(url.rsplit(':').next().context("it has no port")?.parse()?)).await
}

/// Applies the objects as they are, except that their pods reach only the lab, through sidecars.
async fn install(plane: &ControlPlane, yaml: &str, key: &str, relays: &[(u16, &Relay)]) -> Result<()> {
    let text = run(&mut plane.kubectl_as("lab", "create --dry-run=client --output json --filename -")?, yaml).await?;
    let text = text.replace("http://169.254.169.254", &format!("http://127.0.0.1:{METADATA_PORT}"));
    let mut objects: Vec<Value> = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<_, _>>()?;
    for pod in objects.iter_mut().filter_map(|object| object.pointer_mut("/spec/template/spec")) {
        let sidecar = |(port, relay): &(u16, &Relay)| {
            let arguments = format!("nc -ll -p {port} -e busybox nc {BRIDGE} {}", relay.port);
            json!({
                "name": format!("relay-{port}"), "image": IMAGE, "restartPolicy": "Always",
                "command": ["tini", "--", "busybox"], "args": Vec::from_iter(arguments.split(' ')),
            })
        };
        pod["initContainers"] = relays.iter().map(sidecar).collect();
        let variables = pod["containers"][0]["env"].as_array_mut().context("it has no variables")?;
        variables.retain(|variable| variable["name"] != "AWS_REGION");
        for (name, value) in aws::environment(&format!("http://127.0.0.1:{AWS_PORT}")) {
            variables.push(json!({"name": name, "value": if name == "AWS_ACCESS_KEY_ID" { key } else { value }}));
        }
    }
    plane.apply(&objects).await
}

/// Asks whichever replica the Service gives.
async fn await_commit(plane: &ControlPlane, commit: &str) -> Result<()> {
    let look = async || {
        let cluster = plane.get("/api/v1/namespaces/fleet/services/clm:http/proxy/api/v1/clusters/test").await?;
        let version = cluster["status"]["current_version"].as_str().unwrap_or_default();
        anyhow::ensure!(cluster["state"] == "up_to_date" && version.starts_with(commit), "{cluster}");
        Ok(true)
    };
    let result = eventually("the update", look).await;
    let pods = plane.kubectl("get pods --all-namespaces --output wide").await?;
    let log = plane.kubectl("logs --namespace fleet --selector app.kubernetes.io/name=clm --tail 40").await;
    result.with_context(|| format!("{pods}{}", log.unwrap_or_default()))
}

#[test]
fn the_chart_replaces_the_nodes_that_it_runs_on_by_itself_and_with_the_agent() -> Result<()> {
    real::test(async || {
        let mut lab = Lab::<RealNodes>::with_pools(&["test"], &[("workers", 2, 2)]).await?;
        lab.sites[0].cluster.kubelets.add_image(build_image(&lab).await?);
        let first = lab.repository.commit(&[]).await?;
        run(&mut lab.clm(CLM, "provision"), "").await?;
        lab.records[0]["lifecycle_status"] = json!("ready");
        lab.save_registry()?;
        let _git = Command::new("git")
            .args(["daemon", "--export-all", &format!("--listen={BRIDGE}"), "--base-path=."])
            .current_dir(&lab.folder)
            .kill_on_drop(true)
            .spawn()?;
        let facts = [("instance-id", "i-0"), ("autoscaling/target-lifecycle-state", "InService")];
        let facts = metadata::Facts::new(std::sync::Mutex::new(facts.map(|(key, value)| (key, value.into())).into()));
        let (aws_relay, metadata_relay) = (expose(&lab.aws.url).await?, expose(&metadata::serve(facts).await?).await?);

        let Lab { sites, repository, folder, aws: endpoint, .. } = &mut lab;
        let (site, plane) = (&sites[0], &sites[0].cluster.plane);
        let services = Services::start(&site.cluster).await?;
        plane.kubectl("create namespace fleet").await?;
        let kubeconfig = folder.path().join("kubeconfig");
        plane.kubectl(&format!("-n fleet create secret generic ours --from-file {}", kubeconfig.display())).await?;
        let arguments = format!(
            "template clm CHART --namespace fleet --set image.repository=clm --set-file registry.file=clusters.yaml
             --set configSources[0].name=main --set configSources[0].url=git://{BRIDGE}/channel
             --set assumedRole=clm --set interval=1s --set secrets.kubeconfig.name=ours --set logFormat=text
             --set openStatus=true"
        );
        let chart = run(&mut helm(folder.path(), &arguments)?, "").await?;
        install(plane, &chart, "dummy", &[(AWS_PORT, &aws_relay)]).await?;
        let agent = std::fs::read_to_string(checkout("manifests/clm-agent.yaml"))?;
        install(plane, &agent, aws::AGENT_KEY, &[(AWS_PORT, &aws_relay), (METADATA_PORT, &metadata_relay)]).await?;
        await_commit(plane, &first).await?;
        plane.kubectl("-n kube-system rollout status daemonset/clm-agent-guard --timeout 5m").await?;

        for (image, strategy, agent_terminations) in [("ami-v2", "rolling", 0), ("ami-v3", "clc", 2)] {
            plane.kubectl("-n fleet rollout status deployment/clm --timeout 5m").await?;
            let commit = repository.commit(&[("node_image", image), ("update_strategy", strategy)]).await?;
            await_commit(plane, &commit).await?;
            assert_eq!(images(site), [image; 2]);
            assert_eq!(
                lock(&endpoint.control).agent_calls,
                vec!["TerminateInstanceInAutoScalingGroup"; agent_terminations]
            );
            services.check(strategy, &REPLICATED).await?;
            await_no_marks(&site.cluster).await?;
        }
        let lease = plane.get("/apis/coordination.k8s.io/v1/namespaces/fleet/leases/clm").await?;
        assert!(lease["spec"]["leaseTransitions"].as_i64() >= Some(2), "{lease}");
        assert!(metadata_relay.connections() > 0);
        let restarts =
            plane.kubectl("get pods -A -o jsonpath={.items[*].status.containerStatuses[*].restartCount}").await?;
        assert!(restarts.split(' ').all(|count| count == "0"), "{restarts}");
        assert_eq!(*lock(&site.violations), [""; 0]);
        Ok(())
    })
}
