//! Registry entries for the EKS clusters of an account.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clm_core::cluster::{Cluster, MANAGED, SELF_MANAGED};
use clm_core::eks::node_groups::NAME_ITEM;
use clm_core::eks::{EksCluster, POOL_TAG};
use clm_core::stack::MAIN_STACK_TAG;
use clm_core::{environment, list_briefly};
use clm_engine::ports::Cloud;
use clm_engine::update::self_managed_groups;

use super::{Args, quoted};
use crate::wiring;

/// A pool's name has only letters, digits and hyphens.
fn pool_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

/// A line for each pool, and a comment for each group that is left out.
async fn pools(cloud: &dyn Cloud, cluster: &str) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    let mut taken = BTreeSet::new();
    for (pool, names) in self_managed_groups(cloud, cluster).await? {
        let line = format!("- {{name: {}, profile: {SELF_MANAGED}}}", quoted(&pool));
        if pool.is_empty() || pool != pool_name(&pool) {
            let names = list_briefly(names.iter().map(|name| quoted(name)));
            lines.push(format!("# To have clm roll {names}, tag each with {POOL_TAG}=NAME, and list that pool here."));
            if !pool.is_empty() {
                lines.push("# A NAME has only letters, digits and hyphens.".to_owned());
            }
        } else if cloud.groups(&names).await?.iter().flat_map(|group| &group.instances).any(|it| !it.current) {
            lines.push(format!("# This pool has outdated instances, which clm replaces once it is listed: {line}"));
        } else {
            lines.push(line);
        }
        taken.insert(pool);
    }
    for group in cloud.node_group_names(cluster).await? {
        let mut pool = pool_name(&group);
        while !taken.insert(pool.clone()) {
            pool += "-managed";
        }
        let item =
            if pool == group { String::new() } else { format!(", config_items: {{{NAME_ITEM}: {}}}", quoted(&group)) };
        lines.push(format!("- {{name: {}, profile: {MANAGED}{item}}}", quoted(&pool)));
    }
    Ok(lines)
}

/// Its name and its tag for the environment both count.
fn environment_of(name: &str, cluster: &EksCluster) -> &'static str {
    let tags = cluster.tags.iter().filter(|(key, _)| ["environment", "env"].contains(&key.to_lowercase().as_str()));
    environment::guess(&tags.fold(name.to_owned(), |words, (_, value)| format!("{words} {value}")))
}

async fn entries_in(args: &Args, cloud: &dyn Cloud, place: &Cluster) -> Result<Vec<String>> {
    let Cluster { infrastructure_account: account, region, .. } = place;
    let mut entries = Vec::new();
    for name in cloud.cluster_names().await? {
        let Some(cluster) = cloud.eks_cluster(&name).await? else { continue };
        if cluster.tags.contains_key(MAIN_STACK_TAG) {
            tracing::warn!("the cluster {name:?} is left out, since a stack of clm's has made it");
            continue;
        }
        let mut lines = vec![
            format!("  - id: {}", quoted(&format!("{account}:{region}:{name}"))),
            format!("    alias: {}", quoted(&name)),
            "    provider: existing-eks".to_owned(),
            format!("    infrastructure_account: {}", quoted(account)),
            format!("    region: {}", quoted(region)),
            format!("    channel: {}", quoted(&args.channel)),
            format!("    environment: {}", environment_of(&name, &cluster)),
            "    lifecycle_status: ready".to_owned(),
            "    node_pools:".to_owned(),
        ];
        lines.extend(pools(cloud, &name).await?.iter().map(|line| format!("      {line}")));
        entries.push(lines.join("\n"));
    }
    Ok(entries)
}

pub async fn entries(args: &Args, account: &str) -> Result<Vec<String>> {
    let id = account.trim().trim_start_matches("aws:").replace('-', "");
    ensure!(id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_digit()), "--aws-account takes an id of 12 digits");
    let provider = wiring::aws(args.assumed_role.as_deref(), 5, Duration::from_secs(10))?;
    let mut entries = Vec::new();
    for region in BTreeSet::from_iter(&args.region) {
        let place =
            Cluster { infrastructure_account: format!("aws:{id}"), region: region.clone(), ..Cluster::default() };
        let found = async { entries_in(args, provider.open(&place).await?.as_ref(), &place).await };
        entries.extend(found.await.with_context(|| format!("cannot read account {id} in {region}"))?);
    }
    ensure!(!entries.is_empty(), "account {id} has no EKS cluster to import in {}", list_briefly(&args.region));
    Ok(entries)
}
