//! Does in a cluster what EKS does there while it updates a managed node group.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use clm_sim::aws::Account;
use clm_sim::node_name;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt};

use crate::{lock, nodes};

async fn step(account: &Mutex<Account>, client: &Client, cordoned: &mut BTreeSet<String>) -> Result<()> {
    let (drains, api) = (lock(account).eks_drains(), Api::<Node>::all(client.clone()));
    for id in cordoned.extract_if(.., |id| !drains.cordoned.contains(id)).collect::<Vec<_>>() {
        // Its Node has usually gone with it.
        api.uncordon(&node_name(&id)).await.ok();
    }
    for id in drains.cordoned {
        if !cordoned.contains(&id) {
            api.cordon(&node_name(&id)).await?;
            cordoned.insert(id);
        }
    }
    for id in drains.draining {
        let pods = nodes::pods_on(client, &node_name(&id)).await?;
        let left = nodes::workload_pods(pods.clone());
        for pod in pods.iter().filter(|pod| left.contains(&pod.name_any())) {
            let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
            // One that a budget refuses is tried again in the next round.
            api.evict(&pod.name_any(), &Default::default()).await.ok();
        }
        if left.is_empty() {
            lock(account).finish_eks_drain(&id);
        }
    }
    Ok(())
}

pub async fn run(account: Arc<Mutex<Account>>, client: Client) {
    let mut cordoned = BTreeSet::new();
    loop {
        tokio::time::sleep(Duration::from_millis(300)).await;
        if let Err(error) = step(&account, &client, &mut cordoned).await {
            eprintln!("EKS tries its drains again: {error}");
        }
    }
}
