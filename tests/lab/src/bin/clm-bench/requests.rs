//! The requests that fail while real nodes are drained, one after the other.

use anyhow::{Result, ensure};
use clm_lab::real::{self, RealNodes, Tally, services};
use clm_lab::{Cluster, Machine, NodeRunner, eventually, workloads};
use futures::future::{join_all, try_join_all};
use tokio::process::Command;

use crate::{Bench, run};

/// Each with its replicas. Only the first has a budget.
const SERVICES: [(&str, usize); 3] = [("budgeted", 3), ("pair", 2), ("single", 1)];
const TOOLS: [&str; 3] = ["kubectl drain", "clm drain", "clm drain --drain-surge"];

/// All pods begin on one of two nodes. In a run, a tool drains that one and then the other.
pub async fn compare(bench: &Bench) -> Result<()> {
    if !real::is_enclosed() {
        let mut command = real::enclosed_self()?;
        let status = command.arg(&bench.clm).args(["requests", "--runs", &bench.runs.to_string()]).status()?;
        ensure!(status.success(), "the benchmark on real nodes has failed");
        return Ok(());
    }
    let cluster = Cluster::<RealNodes>::empty().await?;
    let boot = async |name| cluster.kubelets.add(&Machine { name, provider_id: "", pool: "workers", image: "" }).await;
    let await_whole =
        async || try_join_all(SERVICES.map(|(name, replicas)| cluster.watchdog.await_ready(name, replicas))).await;
    cluster.add_ingress()?;
    boot("a").await?;
    let mut objects = vec![workloads::budget("budgeted", "budgeted", 1)];
    objects.extend(SERVICES.iter().flat_map(|(name, replicas)| services::web(name, *replicas)));
    cluster.plane.apply(&objects).await?;
    await_whole().await?;
    boot("b").await?;
    let is_ready = async || cluster.plane.kubectl("wait --for condition=Ready node/b").await.map(|_| true);
    eventually("the second node", is_ready).await?;
    let clients = try_join_all(SERVICES.map(|(name, _)| cluster.send_requests(name))).await?;

    let mut totals = [[Tally::default(); SERVICES.len()]; TOOLS.len()];
    for _ in 0..bench.runs {
        for (tool, totals) in TOOLS.into_iter().zip(&mut totals) {
            for node in ["a", "b"] {
                let (program, arguments) = tool.split_once(' ').unwrap_or_default();
                let mut command =
                    if program == "clm" { Command::new(&bench.clm) } else { cluster.plane.kubectl_as("peer", "")? };
                command.args(arguments.split(' ')).arg(node).arg("--kubeconfig").arg(cluster.plane.kubeconfig("peer"));
                run(command).await?;
                await_whole().await?;
                cluster.plane.kubectl(&format!("uncordon {node}")).await?;
            }
            for (total, tally) in totals.iter_mut().zip(join_all(clients.iter().map(|it| it.take())).await) {
                total.sent += tally.sent;
                total.failed += tally.failed;
            }
        }
    }
    println!("real nodes under ten requests a second, over {} drains", 2 * bench.runs);
    for (tool, totals) in TOOLS.into_iter().zip(totals) {
        println!("  {tool}");
        for ((name, _), total) in SERVICES.into_iter().zip(totals) {
            println!("    {name:<10}{total}");
        }
    }
    Ok(())
}
