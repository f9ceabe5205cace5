//! The part of a registry record that decides what a cluster runs, as a flat map.
//!
//! A field is named by its path, such as `config_items.replicas` or `node_pools.workers.max_size`. The field
//! `node_pools` has the pools' names, in their order.

use crate::Strings;
use crate::cluster::{Cluster, NodePool};
use crate::settings::is_setting;

const POOLS: &str = "node_pools";
const ITEM: &str = "config_items.";

/// They say how to reach a cluster, when to leave it alone, and which risks are accepted.
/// `clm` writes the last three itself.
const IMMEDIATE_ITEMS: [&str; 9] = [
    "kubeconfig_context",
    "cluster_update_block",
    "maintenance_window",
    "allow_destructive_changes",
    "allow_wipe",
    "check_waivers",
    "eks_endpoint",
    "eks_certificate_authority_data",
    "eks_oidc_issuer_url",
];

fn is_immediate_item(key: &str) -> bool {
    IMMEDIATE_ITEMS.contains(&key) || is_setting(key)
}

/// A pool's settings are among them, since a pool that has left the registry is known only from here.
pub fn of(cluster: &Cluster) -> Strings {
    let mut fields = Strings::from([
        ("channel".to_owned(), cluster.channel.clone()),
        ("provider".to_owned(), cluster.provider.clone()),
        ("criticality_level".to_owned(), cluster.criticality_level.to_string()),
        (POOLS.to_owned(), cluster.node_pools.iter().map(|pool| pool.name.as_str()).collect::<Vec<_>>().join(",")),
    ]);
    let items = cluster.config_items.iter().filter(|(key, _)| !is_immediate_item(key));
    fields.extend(items.map(|(key, value)| (format!("{ITEM}{key}"), value.clone())));
    for pool in &cluster.node_pools {
        let own = [
            ("profile", pool.profile.clone()),
            ("discount_strategy", pool.discount_strategy.clone()),
            ("instance_types", serde_json::json!(pool.instance_types).to_string()),
            ("min_size", pool.min_size.to_string()),
            ("max_size", pool.max_size.to_string()),
        ];
        let prefix = format!("{POOLS}.{}.", pool.name);
        fields.extend(own.map(|(key, value)| (format!("{prefix}{key}"), value)));
        fields.extend(pool.config_items.iter().map(|(key, value)| (format!("{prefix}{ITEM}{key}"), value.clone())));
    }
    fields
}

fn below(fields: &Strings, prefix: &str) -> Strings {
    let from_prefix = fields.range(prefix.to_owned()..);
    from_prefix.map_while(|(field, value)| Some((field.strip_prefix(prefix)?.to_owned(), value.clone()))).collect()
}

pub fn pool_names(fields: &Strings) -> impl Iterator<Item = &str> {
    fields.get(POOLS).into_iter().flat_map(|names| names.split(',')).filter(|name| !name.is_empty())
}

fn pool(fields: &Strings, name: &str) -> NodePool {
    let own = below(fields, &format!("{POOLS}.{name}."));
    let text = |key: &str| own.get(key).cloned().unwrap_or_default();
    let size = |key: &str| text(key).parse::<i64>().unwrap_or_default();
    NodePool {
        name: name.to_owned(),
        profile: text("profile"),
        discount_strategy: text("discount_strategy"),
        instance_types: serde_json::from_str(&text("instance_types")).unwrap_or_default(),
        min_size: size("min_size"),
        // A minimum that was raised at once may be above an earlier maximum.
        max_size: size("max_size").max(if text("profile") == "worker-karpenter" { 0 } else { size("min_size") }),
        config_items: below(&own, ITEM),
    }
}

/// The listed record, with these fields in place of its own.
pub fn put_on(listed: &Cluster, fields: &Strings) -> Cluster {
    let text = |key: &str| fields.get(key).cloned().unwrap_or_default();
    let mut cluster = listed.clone();
    cluster.channel = text("channel");
    cluster.provider = text("provider");
    cluster.criticality_level = text("criticality_level").parse().unwrap_or_default();
    cluster.config_items.retain(|key, _| is_immediate_item(key));
    cluster.config_items.extend(below(fields, ITEM));
    cluster.node_pools = pool_names(fields).map(|name| pool(fields, name)).collect();
    cluster
}

/// Adds the pools that only `before` has, each in its old place.
pub fn keep_pools(fields: &mut Strings, before: &Strings) {
    let mut names: Vec<String> = pool_names(fields).map(str::to_owned).collect();
    for (at, name) in pool_names(before).enumerate() {
        if names.iter().all(|listed| listed != name) {
            names.insert(at.min(names.len()), name.to_owned());
            let prefix = format!("{POOLS}.{name}.");
            fields.extend(below(before, &prefix).into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)));
        }
    }
    fields.insert(POOLS.to_owned(), names.join(","));
}

/// Whether a change of this field passes the stages by: a setting or a larger size, of a pool that is in both.
pub fn is_immediate(field: &str, before: &Strings, after: &Strings) -> bool {
    let Some((name, key)) = field.strip_prefix("node_pools.").and_then(|rest| rest.split_once('.')) else {
        return false;
    };
    let size = |fields: &Strings| fields.get(field).and_then(|text| text.parse::<i64>().ok());
    [before, after].iter().all(|fields| pool_names(fields).any(|other| other == name))
        && match key {
            "min_size" | "max_size" => size(after) > size(before),
            _ => key.strip_prefix(ITEM).is_some_and(is_setting),
        }
}

/// The fields whose values differ.
pub fn differing<'a>(one: &'a Strings, other: &'a Strings) -> impl Iterator<Item = &'a String> {
    let changed = one.iter().filter(|(field, value)| other.get(*field) != Some(value)).map(|(field, _)| field);
    changed.chain(other.keys().filter(|field| !one.contains_key(*field)))
}

/// The same for people. A pool that only one of them has is named once. Values may be secret, and are left out.
pub fn name_differences(one: &Strings, other: &Strings) -> Vec<String> {
    let has = |fields, name| pool_names(fields).any(|pool| pool == name);
    let name = |field: &'_ String| match field.strip_prefix("node_pools.").and_then(|rest| rest.split_once('.')) {
        Some((pool, _)) if !has(one, pool.to_owned()) || !has(other, pool.to_owned()) => format!("{POOLS}.{pool}"),
        _ => field.clone(),
    };
    let mut names: std::collections::BTreeSet<String> = differing(one, other).map(name).collect();
    if names.iter().any(|name| name.starts_with("node_pools.")) {
        names.remove(POOLS);
    }
    names.into_iter().collect()
}
