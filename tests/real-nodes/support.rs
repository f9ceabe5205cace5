//! Services under steady requests, and what must hold of them after an update.

use anyhow::{Result, ensure};
use clm_lab::real::{RealNodes, Traffic, services};
use clm_lab::{Cluster, Site, eventually, lock, workloads};
use futures::future::{join_all, try_join_all};

/// Each with its replicas. Only the first has a budget.
const SERVICES: [(&str, usize); 3] = [("budgeted", 3), ("pair", 2), ("single", 1)];
pub const REPLICATED: [&str; 2] = ["budgeted", "pair"];
pub const ALL: [&str; 3] = ["budgeted", "pair", "single"];

pub struct Services<'a> {
    cluster: &'a Cluster<RealNodes>,
    clients: Vec<Traffic>,
}

impl<'a> Services<'a> {
    /// The cluster's pool must have nodes. Each of them also runs a DaemonSet.
    pub async fn start(cluster: &'a Cluster<RealNodes>) -> Result<Self> {
        cluster.add_ingress()?;
        let mut objects = vec![services::daemon_set("logs"), workloads::budget("budgeted", "budgeted", 1)];
        objects.extend(SERVICES.iter().flat_map(|(name, replicas)| services::web(name, *replicas)));
        // All start on one node, which is the hardest case for a drain.
        let others = pool_nodes(cluster).await?[1..].join(" ");
        cluster.plane.kubectl(&format!("cordon {others}")).await?;
        cluster.plane.apply(&objects).await?;
        let mut services = Self { cluster, clients: Vec::new() };
        services.await_whole().await?;
        cluster.plane.kubectl(&format!("uncordon {others}")).await?;
        services.clients = try_join_all(SERVICES.iter().map(|(name, _)| cluster.send_requests(name))).await?;
        Ok(services)
    }

    async fn await_whole(&self) -> Result<()> {
        for (name, replicas) in SERVICES {
            self.cluster.watchdog.await_ready(name, replicas).await?;
        }
        Ok(())
    }

    /// Every service gets all its replicas back with no help, and those that are named have failed no request since
    /// the last check.
    pub async fn check(&self, after: &str, spared: &[&str]) -> Result<()> {
        self.await_whole().await?;
        let tallies = join_all(self.clients.iter().map(Traffic::take)).await;
        for ((name, _), tally) in SERVICES.iter().zip(&tallies) {
            eprintln!("{after}: {name}: {tally}");
        }
        for ((name, _), tally) in SERVICES.iter().zip(tallies).filter(|((name, _), _)| spared.contains(name)) {
            ensure!(tally.sent > 0 && tally.failed == 0, "{after}: {name}: {tally}");
        }
        let pods = self.cluster.plane.list("/api/v1/namespaces/default/pods").await?;
        let unowned = pods
            .iter()
            .find(|pod| pod["metadata"]["ownerReferences"].is_null() && pod["metadata"]["deletionTimestamp"].is_null());
        ensure!(unowned.is_none(), "{after}: a pod has no owner: {unowned:?}");
        Ok(())
    }
}

/// That of each instance.
pub fn images(site: &Site<RealNodes>) -> Vec<String> {
    lock(&site.account).instances().map(|(_, instance)| instance.image.clone()).collect()
}

/// The names of the nodes in pools.
pub async fn pool_nodes(cluster: &Cluster<RealNodes>) -> Result<Vec<String>> {
    let names = cluster.plane.kubectl("get nodes --selector pool!=ingress --output name").await?;
    Ok(names.lines().map(|name| name.trim_start_matches("node/").to_owned()).collect())
}

/// Waits until `clm` has left nothing on the nodes but the version of a machine that is installed in place.
pub async fn await_no_marks(cluster: &Cluster<RealNodes>) -> Result<()> {
    let look = async || {
        let mut marks = cluster.marks().await?;
        marks.retain(|key| key != "clm/node-version");
        ensure!(marks.is_empty(), "{marks:?}");
        Ok(true)
    };
    eventually("the marks to go", look).await
}
