//! Draining one node.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clm_lab::{Cluster, workloads};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{Bench, Sample, measure, median, report, run};

/// Lets the control plane finish with what came before.
const REST: Duration = Duration::from_secs(3);

fn clm(build: &Path, cluster: &Cluster, node: &str) -> Command {
    let mut command = Command::new(build);
    command.args(["drain", node, "--kubeconfig"]).arg(cluster.plane.kubeconfig("clm"));
    command
}

/// Its strategy lets all its pods go at once, so that only a budget sets the pace.
fn hasty_deployment(pods: usize, seconds: f64) -> Value {
    let mut web = workloads::app("Deployment", "web", pods, seconds);
    web["spec"]["strategy"] = json!({"rollingUpdate": {"maxUnavailable": "100%"}});
    web
}

/// Two nodes, between which the pods of `web` go back and forth.
struct TwoNodes {
    cluster: Cluster,
    pods: usize,
}

impl TwoNodes {
    /// The pods begin on `a`.
    async fn start(pods: usize, objects: &[Value]) -> Result<Self> {
        let cluster = Cluster::start(&["a"]).await?;
        cluster.plane.apply(objects).await?;
        cluster.watchdog.await_ready("web", pods).await?;
        cluster.kubelets.join("b", "", "default").await?;
        Ok(Self { cluster, pods })
    }

    /// Times a drain to the `other` node, during which at most `most_down` pods may be down.
    async fn drain(&self, user: &str, command: Command, other: &str, most_down: usize) -> Result<Sample> {
        let Cluster { plane, watchdog, .. } = &self.cluster;
        plane.kubectl(&format!("uncordon {other}")).await?;
        watchdog.await_ready("web", self.pods).await?;
        tokio::time::sleep(REST).await;
        let sample = measure(plane, user, run(command)).await?;
        ensure!(watchdog.fewest_ready("web") + most_down >= self.pods, "{user} took more than {most_down} pods");
        Ok(sample)
    }
}

/// `clm` empties one node, and kubectl the other.
pub async fn compare(bench: &Bench, pods: usize, seconds: f64, has_budget: bool) -> Result<()> {
    let mut objects = vec![hasty_deployment(pods, seconds)];
    objects.extend(has_budget.then(|| workloads::budget("web", "web", 1)));
    let nodes = TwoNodes::start(pods, &objects).await?;
    let most_down = if has_budget { 1 } else { pods };
    let mut pairs = Vec::new();
    for _ in 0..bench.runs {
        let peer = match &bench.against {
            Some(other) => {
                let mut command = Command::new(other);
                command.args(["drain", "b", "--kubeconfig"]).arg(nodes.cluster.plane.kubeconfig("peer"));
                command
            }
            None => nodes.cluster.plane.kubectl_as("peer", "drain b")?,
        };
        pairs.push([
            nodes.drain("clm", clm(&bench.clm, &nodes.cluster, "a"), "b", most_down).await?,
            nodes.drain("peer", peer, "a", most_down).await?,
        ]);
    }
    let case = format!("{pods} pods of {seconds} s, {}", if has_budget { "maxUnavailable: 1" } else { "no budget" });
    report(bench.sides(), &case, Some(if has_budget { pods as f64 * seconds } else { seconds }), &pairs);
    Ok(())
}

/// `clm` empties one node with `--drain-surge`, and the other without. The Deployment has the default strategy.
pub async fn compare_surge(bench: &Bench) -> Result<()> {
    const PODS: usize = 20;
    let objects = [workloads::app("Deployment", "web", PODS, 1.0), workloads::budget("web", "web", 1)];
    let nodes = TwoNodes::start(PODS, &objects).await?;
    let mut pairs = Vec::new();
    for _ in 0..bench.runs {
        let mut surging = clm(&bench.clm, &nodes.cluster, "a");
        surging.arg("--drain-surge");
        pairs.push([
            nodes.drain("clm", surging, "b", 0).await?,
            nodes.drain("clm", clm(&bench.clm, &nodes.cluster, "b"), "a", 1).await?,
        ]);
    }
    // Four rounds of five pods start, and then the last ones stop.
    report(["surge", "without"], &format!("{PODS} pods of 1 s, maxUnavailable: 1, by surge"), Some(5.0), &pairs);
    Ok(())
}

/// Gives the most memory that it has held, in MiB, as Linux last reported it.
async fn peak_memory(mut command: Command) -> Result<f64> {
    let mut child = command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn()?;
    let (id, mut peak) = (child.id().context("it has ended")?, f64::NAN);
    while child.try_wait()?.is_none() {
        peak = crate::peak_memory(id).unwrap_or(peak);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    ensure!(child.wait().await?.success(), "the drain failed");
    Ok(peak)
}

/// A node with 30 pods, in a cluster that has 30 on each of its other nodes too.
pub async fn scale(bench: &Bench) -> Result<()> {
    const PODS: usize = 30;
    let (cluster, mut nodes) = (Cluster::start(&["a"]).await?, 1);
    let mut web = hasty_deployment(PODS, 1.0);
    web["spec"]["template"]["spec"]["nodeSelector"] = json!({"pool": "default"});
    cluster.plane.apply(&[web]).await?;
    println!("one node with {PODS} pods, in a small cluster and in a large one");
    for size in [5, 50] {
        for number in nodes..size {
            let (name, mut app) =
                (format!("other-{number}"), workloads::app("Deployment", &format!("other-{number}"), PODS, 0.1));
            cluster.kubelets.join(&name, "", "others").await?;
            (app["metadata"]["namespace"], app["spec"]["template"]["spec"]["nodeName"]) =
                (name.as_str().into(), name.as_str().into());
            let mut budget = workloads::budget(&name, &name, 1);
            budget["metadata"]["namespace"] = name.as_str().into();
            cluster
                .plane
                .apply(&[json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}), app, budget])
                .await?;
            cluster.watchdog.await_ready(&name, PODS).await?;
        }
        nodes = size;
        for (name, build) in bench.builds() {
            let mut requests = Vec::new();
            let mut memory = Vec::new();
            for _ in 0..bench.runs {
                cluster.watchdog.await_ready("web", PODS).await?;
                tokio::time::sleep(REST).await;
                let drain = async { peak_memory(clm(build, &cluster, "a")).await.map(|peak| memory.push(peak)) };
                requests.push(measure(&cluster.plane, "clm", drain).await?.requests);
                cluster.plane.kubectl("uncordon a").await?;
            }
            println!(
                "  {name:<8}{size:>3} nodes, {:>4} pods: {} requests, {:.1} MiB",
                size * PODS,
                median(requests.into_iter()),
                median(memory.into_iter())
            );
        }
    }
    Ok(())
}
