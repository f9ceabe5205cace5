//! The real binary, with ten thousand clusters.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use clm_core::cluster_hash::cluster_hash;
use clm_lab::{Controller, Repository, RestRegistry, aws, eventually, lock};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use crate::{Bench, cpu_seconds, median, peak_memory};

const CLUSTERS: usize = 10_000;
const POLLS: usize = 10;
const POLICY: &str = "stages: [{name: test, match: {environment: test}, health: false},
  {name: production, match: {}, max_concurrent: 10%, health: false, windows: [Mon-Thu 22:00-04:00 Europe/Berlin]}]";

/// Every tenth is a test cluster.
fn record(number: usize, server: &str) -> Value {
    let items: serde_json::Map<_, _> =
        (0..30).map(|at| (format!("some_config_item_{at}"), json!(format!("value-{number}-{at}")))).collect();
    let (name, account) = (format!("cluster-{number}"), format!("aws:{}", 100_000_000_000 + number));
    json!({
        "id": format!("{account}:eu-central-1:{name}"), "alias": name, "local_id": name, "provider": "aws",
        "channel": "main", "environment": if number.is_multiple_of(10) { "test" } else { "production" },
        "lifecycle_status": "ready", "infrastructure_account": account, "region": "eu-central-1",
        "api_server_url": server, "config_items": items,
        "node_pools": [{"name": "a", "profile": "worker", "instance_types": ["m7i.large"], "min_size": 1, "max_size": 9}],
    })
}

/// As people write it.
fn block_yaml(record: &Value) -> String {
    let field = |(key, value): (&String, &Value)| match value.as_object() {
        Some(items) => format!(
            "    {key}:\n{}",
            items.iter().map(|(key, value)| format!("      {key}: {value}\n")).collect::<String>()
        ),
        None => format!("    {key}: {value}\n"),
    };
    format!("  -\n{}", record.as_object().into_iter().flatten().map(field).collect::<String>())
}

fn clm(build: &Path, folder: &Path, aws: &str, arguments: &str) -> Result<Command> {
    std::fs::write(folder.join("policy.yaml"), POLICY)?;
    let mut command = Command::new(build);
    command.current_dir(folder).args(arguments.split(' '));
    command.args("--config-source main:git:channel --workdir work --rollout-policy policy.yaml".split(' '));
    aws::confine(&mut command, aws);
    Ok(command)
}

/// The seconds of CPU, and the MiB.
async fn schedule_once(mut command: Command, clusters: usize) -> Result<(f64, f64)> {
    let (before, mut child) = (cpu_seconds("self")?.1, command.stdout(Stdio::piped()).spawn()?);
    let mut output = child.stdout.take().context("it has no output")?;
    // The list is longer than a pipe holds, so the process is still there after its first byte.
    let mut text = vec![output.read_u8().await?];
    let peak = child.id().and_then(peak_memory).context("it has ended")?;
    output.read_to_end(&mut text).await?;
    ensure!(child.wait().await?.success() && serde_json::from_slice::<Vec<Value>>(&text)?.len() == clusters);
    Ok((cpu_seconds("self")?.1 - before, peak))
}

pub async fn schedule(bench: &Bench) -> Result<()> {
    let (folder, nowhere) = (tempfile::tempdir()?, format!("http://127.0.0.1:{}", clm_lab::programs::free_port()));
    Repository::new(&folder.path().join("channel")).await?.commit(&[]).await?;
    let sizes = [CLUSTERS / 10, CLUSTERS];
    for size in sizes {
        let records: String = (0..size).map(|number| block_yaml(&record(number, &nowhere))).collect();
        std::fs::write(folder.path().join(size.to_string()), format!("clusters:\n{records}"))?;
    }
    let mut samples = BTreeMap::<_, Vec<_>>::new();
    for size in sizes.repeat(bench.runs) {
        for (name, build) in bench.builds() {
            let command = clm(build, folder.path(), &nowhere, &format!("schedule --output json --registry {size}"))?;
            samples.entry((name, size)).or_default().push(schedule_once(command, size).await?);
        }
    }
    for (name, _) in bench.builds() {
        println!("{name}: schedule, with 30 items a cluster");
        let [small, large] = sizes.map(|size| {
            let runs = &samples[&(name, size)];
            let seconds = median(runs.iter().map(|(seconds, _)| *seconds));
            let memory = median(runs.iter().map(|(_, memory)| *memory));
            println!("  {size:>6} clusters: {seconds:.2} s of CPU, {memory:.0} MiB");
            seconds
        });
        println!("  {:.1}x the time for 10x the clusters", large / small);
    }
    Ok(())
}

/// A `git` that notes when each fetch has ended, in the file `fetches`.
fn count_fetches(folder: &Path, command: &mut Command) -> Result<()> {
    let (path, script) = (std::env::var("PATH")?, folder.join("git"));
    let note = format!("case \" $* \" in *' fetch '*) echo >>'{}';; esac", folder.join("fetches").display());
    std::fs::write(&script, format!("#!/bin/sh\nPATH='{path}' git \"$@\" || exit\n{note}\n"))?;
    std::fs::set_permissions(script, std::fs::Permissions::from_mode(0o755))?;
    command.env("PATH", format!("{}:{path}", folder.display()));
    Ok(())
}

pub async fn idle(bench: &Bench, name: &str, build: &Path) -> Result<()> {
    // It stands for AWS and for every API server, and only counts.
    let (folder, listener) = (tempfile::tempdir()?, std::net::TcpListener::bind("127.0.0.1:0")?);
    listener.set_nonblocking(true)?;
    let (server, mut repository) =
        (format!("http://{}", listener.local_addr()?), Repository::new(&folder.path().join("channel")).await?);
    let (first, mut records) =
        (repository.commit(&[]).await?, Vec::from_iter((0..CLUSTERS).map(|number| record(number, &server))));
    for record in &mut records {
        record["status"] =
            json!({"current_version": format!("{first}#{}", cluster_hash(&serde_json::from_value(record.clone())?))});
    }
    let registry = RestRegistry::start(records, "token").await?;
    let flags =
        format!("controller --interval 3s --state-dir state --init-state --token token --registry {}", registry.url);
    let mut command = clm(build, folder.path(), &server, &flags)?;
    count_fetches(folder.path(), &mut command)?;
    let (controller, fetches) = (Controller::start(&mut command).await?, folder.path().join("fetches"));
    let gauge = async |name: &str| {
        let text = controller.text("/metrics").await?;
        let values = text
            .lines()
            .filter(|line| line.starts_with(name))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        anyhow::Ok(values.sum::<f64>())
    };
    eventually("an idle fleet", async || {
        Ok(gauge("clm_clusters{").await? == CLUSTERS as f64 && gauge("clm_cluster_outdated").await? == 0.0)
    })
    .await?;
    let (counts, start) =
        (|| anyhow::Ok((lock(&registry.content).listings, std::fs::metadata(&fetches)?.len())), Instant::now());
    let (before, mut plans) = (counts()?, Vec::new());
    for poll in 1..=POLLS {
        eventually("a poll", async || Ok(counts()?.0 >= before.0 + poll)).await?;
        plans.push(gauge("clm_plan_duration_seconds").await? * 1000.0);
    }
    let (after, calls, seconds) =
        (counts()?, listener.incoming().map_while(Result::ok).count(), start.elapsed().as_secs_f64());
    println!("{name}: an idle controller with {CLUSTERS} clusters, resting 3 s between polls");
    println!(
        "  in {seconds:.0} s: {} listings, {} fetches, {calls} calls to AWS or a cluster",
        after.0 - before.0,
        after.1 - before.1
    );
    let (slowest, memory) =
        (plans.iter().copied().fold(0.0, f64::max), controller.id().and_then(peak_memory).unwrap_or(f64::NAN));
    println!("  a plan: {:.0} ms, and {slowest:.0} ms at the most; {memory:.0} MiB", median(plans.into_iter()));

    let mut delays = Vec::new();
    for run in 0..bench.runs {
        // Just after a fetch, so that the next is the first to have the commit.
        let fetched = counts()?.1;
        eventually("a fetch", async || Ok(counts()?.1 > fetched)).await?;
        let commit = repository.commit(&[("release", &format!("r{run}"))]).await?;
        let has_begun =
            |record: &Value| record["status"]["next_version"].as_str().is_some_and(|next| next.starts_with(&commit));
        let (mut writes, limit) = (lock(&registry.content).writes, Instant::now() + Duration::from_secs(60));
        loop {
            tokio::time::sleep(Duration::from_millis(2)).await;
            let content = lock(&registry.content);
            if std::mem::replace(&mut writes, content.writes) != writes && content.clusters.iter().any(has_begun) {
                break;
            }
            ensure!(Instant::now() < limit, "no update began: {}", controller.log());
        }
        ensure!(counts()?.1 == fetched + 2, "it took more than one poll");
        delays.push(SystemTime::now().duration_since(std::fs::metadata(&fetches)?.modified()?)?.as_secs_f64() * 1000.0);
    }
    println!("  from the fetch of a commit until the registry has the first update's start: {delays:.0?} ms");
    Ok(())
}
