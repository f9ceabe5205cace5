//! Replacing a pool of 30 nodes.

use anyhow::{Context, Result, ensure};
use clm_lab::{Lab, Site, eventually, lock, workloads};
use clm_sim::node_name;

use crate::{Bench, Sample, measure, report, run};

const NODES: u32 = 30;
/// A quarter, rounded up.
const SURGE: u32 = 8;
const POD_SECONDS: f64 = 1.0;
/// Each with its replicas, and its `maxUnavailable` if it has a budget.
const APPS: [(&str, usize, Option<usize>); 4] =
    [("strict", 60, Some(1)), ("tenth", 60, Some(6)), ("fifth", 30, Some(6)), ("free", 30, None)];

/// No pod can move before the stack is updated and one new node has booted. From then on, every pod of an application
/// must move once, and its budget lets only `maxUnavailable` of them be starting at a time. Or, if that takes longer:
/// only `SURGE` machines can boot at once, and each batch must wait for the pods of the one before to stop.
fn floor() -> f64 {
    let (stack, boot) = (Lab::DELAYS.stack.as_secs_f64(), Lab::DELAYS.boot.as_secs_f64());
    let rounds = APPS
        .iter()
        .filter_map(|(_, replicas, unavailable)| Some(replicas.div_ceil((*unavailable)?)))
        .max()
        .unwrap_or_default();
    stack + f64::max(boot + rounds as f64 * POD_SECONDS, f64::from(NODES.div_ceil(SURGE)) * (boot + POD_SECONDS))
}

/// The same surge and the same taint, and then `kubectl drain` on one node after another. Replacements boot meanwhile.
async fn by_hand(site: &Site) -> Result<()> {
    let (plane, old) =
        (&site.cluster.plane, lock(&site.account).instances().map(|(_, it)| it.id.clone()).collect::<Vec<_>>());
    let resize = |max, desired| {
        let mut account = lock(&site.account);
        let group = account.pool("workers").context("the pool is gone")?;
        (group.max, group.desired) = (max, desired);
        anyhow::Ok(())
    };
    run(plane.kubectl_as("peer", "taint nodes --all decommission-pending=rolling-upgrade:PreferNoSchedule")?).await?;
    resize(NODES + SURGE, NODES + SURGE)?;
    eventually("the surge", async || Ok(plane.list("/api/v1/nodes").await?.len() > old.len())).await?;
    for (number, id) in old.iter().enumerate() {
        run(plane.kubectl_as("peer", &format!("drain {}", node_name(id)))?).await?;
        lock(&site.account)
            .terminate(id, number as u32 >= NODES - SURGE, "the peer")
            .ok()
            .context("cannot terminate")?;
    }
    resize(NODES, NODES)
}

/// One side's roll. `user` makes its requests.
async fn turn(site: &Site, user: &str, work: impl Future<Output = Result<()>>) -> Result<Sample> {
    let cluster = &site.cluster;
    // Both start from pods that are spread evenly, as the scheduler places them on an idle pool.
    cluster.plane.kubectl("delete deployments --all --cascade=foreground").await?;
    for (name, replicas, unavailable) in APPS {
        let budget = unavailable.map(|count| workloads::budget(name, name, count));
        cluster
            .plane
            .apply(&Vec::from_iter(
                [workloads::app("Deployment", name, replicas, POD_SECONDS)].into_iter().chain(budget),
            ))
            .await?;
        cluster.watchdog.await_ready(name, replicas).await?;
    }
    let sample = measure(&cluster.plane, user, work).await?;
    let is_kept = |(name, replicas, unavailable): &(&str, usize, Option<usize>)| {
        unavailable.is_none_or(|count| cluster.watchdog.fewest_ready(name) + count >= *replicas)
    };
    ensure!(
        APPS.iter().all(is_kept) && lock(&site.violations).is_empty(),
        "{user} broke a budget, or lost pods: {:?}",
        lock(&site.violations)
    );
    Ok(sample)
}

pub async fn compare(bench: &Bench) -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", NODES, NODES)]).await?;
    lab.repository.commit(&[]).await?;
    run(lab.clm(&bench.clm, "provision")).await?;
    lab.records[0]["lifecycle_status"] = "ready".into();
    lab.save_registry()?;

    let mut pairs = Vec::new();
    for number in 0..bench.runs {
        lab.repository.commit(&[("node_image", &format!("ami-run{number}"))]).await?;
        let ours = turn(&lab.sites[0], "clm", run(lab.clm(&bench.clm, "provision"))).await?;
        let peers = match &bench.against {
            Some(other) => {
                lab.repository.commit(&[("node_image", &format!("ami-other{number}"))]).await?;
                turn(&lab.sites[0], "clm", run(lab.clm(other, "provision --workdir other"))).await?
            }
            None => turn(&lab.sites[0], "peer", by_hand(&lab.sites[0])).await?,
        };
        pairs.push([ours, peers]);
    }
    report(bench.sides(), &format!("a pool of {NODES} nodes with mixed budgets, surge 25%"), Some(floor()), &pairs);
    Ok(())
}
