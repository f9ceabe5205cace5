//! Reads and checks a registry.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::cluster::{Cluster, Lifecycle, NodePool, PROVIDERS, Platform};
use crate::yaml::{self, Node, suggestion};

#[derive(Debug, Clone, Default)]
pub struct Listing {
    pub entries: Vec<Entry>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub cluster: Cluster,
    /// Why this record cannot be acted on. The other clusters go on.
    pub fault: Option<String>,
}

impl Listing {
    /// Each cluster comes with the words for where it stands, such as `clusters.yaml:12`.
    pub fn checked(clusters: impl IntoIterator<Item = (String, Cluster)>) -> Self {
        let mut entries: Vec<Entry> = Vec::new();
        let mut seen = BTreeMap::new();
        let mut stacks = BTreeMap::new();
        for (place, cluster) in clusters {
            if let Some((at, first)) = seen.get(&cluster.id) {
                let entry: &mut Entry = &mut entries[*at];
                entry.fault = Some(format!("{place}: the id {:?} is also used at {first}", cluster.id.as_str()));
                continue;
            }
            let mut fault = check(&cluster).err().map(|fault| format!("{place}: {fault}"));
            if cluster.is_on_aws() && fault.is_none() && cluster.lifecycle() != Some(Lifecycle::Decommissioned) {
                let stack = (cluster.infrastructure_account.clone(), cluster.region.clone(), cluster.local_id.clone());
                if let Some(other) = stacks.insert(stack, entries.len()) {
                    let clash = format!("the local_id {:?} is used twice in one account and region", cluster.local_id);
                    fault = Some(format!("{place}: {clash}"));
                    entries[other].fault.clone_from(&fault);
                }
            }
            seen.insert(cluster.id.clone(), (entries.len(), place));
            entries.push(Entry { cluster, fault });
        }
        Self { entries, warnings: Vec::new() }
    }

    /// By id, or else by alias.
    pub fn find(&self, name: &str) -> Result<&Entry, String> {
        let by_alias: Vec<&Entry> = self.entries.iter().filter(|entry| entry.cluster.alias == name).collect();
        match (self.entries.iter().find(|entry| entry.cluster.id.as_str() == name), &by_alias[..]) {
            (Some(entry), _) | (None, &[entry]) => Ok(entry),
            (None, []) => {
                let names = self.entries.iter().flat_map(|entry| [entry.cluster.id.as_str(), &entry.cluster.alias]);
                Err(format!("the registry has no cluster {name:?}{}", suggestion(name, names)))
            }
            (None, _) => Err(format!("several clusters have the alias {name:?}; give the id")),
        }
    }
}

/// `name` is the file's name in messages.
pub fn parse_file(name: &str, bytes: &[u8]) -> Result<Listing, String> {
    #[derive(Default, Deserialize)]
    struct File {
        clusters: Option<Vec<Spanned<Cluster>>>,
    }
    let located = |error: yaml::Error| format!("{name}:{}: {}", error.line, error.message);
    let text = yaml::decode(bytes).map_err(located)?;
    let warnings: Vec<String> =
        yaml::documents(&text).map_err(located)?.iter().flat_map(|root| unknown_keys(name, root)).collect();
    // A file that is being written looks like this for a moment, and must not read as an empty fleet.
    let clusters = yaml::single::<File>(&text).map_err(located)?.clusters;
    let clusters =
        clusters.ok_or_else(|| format!("{name} has no `clusters` list; write `clusters: []` for an empty fleet"))?;
    let placed = clusters.into_iter().map(|cluster| (format!("{name}:{}", cluster.referenced.line()), cluster.value));
    Ok(Listing { warnings, ..Listing::checked(placed) })
}

const CLUSTER_KEYS: &str = "id alias local_id api_server_url channel environment infrastructure_account \
    lifecycle_status provider region owner account_name criticality_level created_at config_items node_pools status";
const POOL_KEYS: &str = "name profile discount_strategy instance_types min_size max_size config_items";

fn unknown_keys(name: &str, root: &Node) -> Vec<String> {
    let clusters = root.get("clusters").map_or(&[][..], Node::items);
    let pools = clusters.iter().filter_map(|cluster| cluster.get("node_pools")).flat_map(Node::items);
    let records = clusters.iter().map(|cluster| (cluster, CLUSTER_KEYS)).chain(pools.map(|pool| (pool, POOL_KEYS)));
    let keys = records.flat_map(|(record, known)| record.entries().iter().map(move |(key, _)| (key, known)));
    keys.filter_map(|(key, known)| {
        let text = key.text().filter(|text| !known.split(' ').any(|known| known == *text))?;
        Some(format!("{name}:{}: the key {text:?} is ignored{}", key.line, suggestion(text, known.split(' '))))
    })
    .collect()
}

fn one_of<'a>(field: &str, value: &str, known: impl Iterator<Item = &'a str> + Clone) -> Result<(), String> {
    if known.clone().any(|name| name == value) {
        return Ok(());
    }
    Err(format!("{field} is {value:?}, and must be one of {}", known.collect::<Vec<_>>().join(", ")))
}

fn required(fields: &[(&str, &str)]) -> Result<(), String> {
    fields.iter().find(|(_, value)| value.is_empty()).map_or(Ok(()), |(field, _)| Err(format!("{field} is missing")))
}

fn check(cluster: &Cluster) -> Result<(), String> {
    required(&[("id", cluster.id.as_str())])?;
    one_of("lifecycle_status", &cluster.lifecycle_status, Lifecycle::ALL.into_iter().map(Lifecycle::as_str))?;
    one_of("provider", &cluster.provider, PROVIDERS.into_iter().map(|(name, _)| name))?;
    if cluster.is_on_aws() {
        required(&[("local_id", &cluster.local_id), ("region", &cluster.region), ("alias", cluster.name())])?;
        let account = cluster.infrastructure_account.strip_prefix("aws:").unwrap_or_default();
        if account.is_empty() || !account.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(format!(
                "infrastructure_account is {:?}, and must be aws:<account id>",
                cluster.infrastructure_account
            ));
        }
    }
    if cluster.platform() == Some(Platform::Kubernetes) && !cluster.node_pools.is_empty() {
        return Err("provider kubernetes manages no machines; remove node_pools".to_owned());
    }
    let mut names = BTreeSet::new();
    for pool in &cluster.node_pools {
        check_pool(cluster, pool).map_err(|fault| format!("node pool {:?}: {fault}", pool.name))?;
        if !names.insert(&pool.name) {
            return Err(format!("node pool {:?} is listed twice", pool.name));
        }
    }
    Ok(())
}

fn check_pool(cluster: &Cluster, pool: &NodePool) -> Result<(), String> {
    required(&[("name", &pool.name), ("profile", &pool.profile)])?;
    if !pool.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err("a name has only letters, digits and hyphens".to_owned());
    }
    if pool.is_karpenter() {
        return Ok(());
    }
    if cluster.is_on_aws() && pool.instance_types.is_empty() {
        return Err("instance_types is missing".to_owned());
    }
    if pool.min_size < 0 || pool.min_size > pool.max_size {
        return Err(format!("min_size {} is not between 0 and max_size {}", pool.min_size, pool.max_size));
    }
    Ok(())
}
