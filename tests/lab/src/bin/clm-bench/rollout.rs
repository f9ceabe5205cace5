//! What one commit costs the controller, in fleets of several sizes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clm_lab::{ControlPlane, Controller, Repository, aws};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{Bench, cpu_seconds, peak_memory};

const SETTINGS: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Cluster.ID }} }, data: {release: {{ .Cluster.ConfigItems.release }} }}";
const LONGEST_ROLLOUT: Duration = Duration::from_secs(3600);

/// To files and to sockets.
fn bytes_written(process: u32) -> Result<f64> {
    let counters = std::fs::read_to_string(format!("/proc/{process}/io"))?;
    Ok(counters.lines().find_map(|line| line.strip_prefix("wchar: ")).context("no wchar")?.parse()?)
}

/// It asks only for the stages, which costs the same in any fleet.
async fn await_rollout(controller: &Controller, commit: &str) -> Result<()> {
    let start = Instant::now();
    while controller.json("/api/v1/status").await?["stages"][1]["proven"] != commit {
        ensure!(start.elapsed() < LONGEST_ROLLOUT, "the rollout did not end");
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

/// Every cluster has a context of its own, on one real API server. Gives seconds of CPU, bytes, and MiB of memory.
async fn one_commit(bench: &Bench, size: usize, has_lease: bool) -> Result<[f64; 3]> {
    let (folder, plane) = (tempfile::tempdir()?, ControlPlane::start().await?);
    let names: Vec<String> = (0..size).map(|number| format!("cluster-{number}")).collect();
    let record = |(number, name): (usize, &String)| {
        let environment = if number.is_multiple_of(10) { "test" } else { "production" };
        json!({"id": name, "provider": "kubernetes", "channel": "main", "environment": environment, "lifecycle_status": "ready"})
    };
    let records: Vec<Value> = names.iter().enumerate().map(record).collect();
    let contexts: Vec<_> = names.iter().map(|name| (name.as_str(), &plane)).collect();
    std::fs::write(folder.path().join("clusters.yaml"), json!({"clusters": records}).to_string())?;
    std::fs::write(folder.path().join("kubeconfig"), ControlPlane::joint_kubeconfig(&contexts))?;
    std::fs::write(folder.path().join("secret"), "secret")?;
    let mut repository = Repository::new(&folder.path().join("channel")).await?;
    repository.files.retain(|path, _| path == "cluster/config-defaults.yaml");
    repository.write("cluster/manifests/web/settings.yaml", SETTINGS);
    let first = repository.commit(&[]).await?;

    let mut command = Command::new(&bench.clm);
    let flags = "controller --config-source main:git:channel --workdir work --kubeconfig kubeconfig --webhook-secret-file secret";
    command.current_dir(folder.path()).args(flags.split(' '));
    if has_lease {
        command.args(["--lease", "default/clm", "--lease-kubeconfig"]).arg(plane.kubeconfig("lab"));
    }
    aws::confine(&mut command, &format!("http://127.0.0.1:{}", clm_lab::programs::free_port()));
    let controller = Controller::start(&mut command).await?;
    await_rollout(&controller, &first).await?;

    let process = controller.id().context("it has ended")?;
    let usage = || cpu_seconds(process).and_then(|(own, children)| Ok([own + children, bytes_written(process)?]));
    let (before, commit) = (usage()?, repository.commit(&[("release", "v2")]).await?);
    controller.poll_now("secret").await?;
    await_rollout(&controller, &commit).await?;
    let after = usage()?;
    let live = plane.list("/api/v1/namespaces/default/configmaps").await?;
    ensure!(
        live.iter().filter(|map| map["data"]["release"] == "v2").count() == size,
        "not every cluster has the commit"
    );
    Ok([after[0] - before[0], after[1] - before[1], peak_memory(process).unwrap_or(f64::NAN)])
}

pub async fn compare(bench: &Bench) -> Result<()> {
    let stores = [(false, "a state directory"), (true, "a Lease")];
    for (has_lease, store) in stores.into_iter().filter(|(_, store)| store.contains(&bench.only)) {
        println!("one commit, with {store} and default flags");
        let mut costs = Vec::new();
        for size in [bench.clusters / 10, bench.clusters] {
            let [seconds, bytes, memory] = one_commit(bench, size, has_lease).await?;
            println!("  {size:>6} clusters: {seconds:.2} s of CPU, {:.1} MB written, {memory:.0} MiB", bytes / 1e6);
            costs.push([seconds, bytes]);
        }
        let [cpu, bytes] = [0, 1].map(|at| costs[1][at] / costs[0][at]);
        println!("  {cpu:.1}x the CPU and {bytes:.1}x the bytes for 10x the clusters");
    }
    Ok(())
}
