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
    let roots = yaml::documents(&text).map_err(located)?;
    let records: Vec<&Node> =
        roots.iter().filter_map(|root| root.get("clusters")).flat_map(Node::items).map(AsRef::as_ref).collect();
    let warnings =
        records.iter().flat_map(|record| slips(record)).map(|(line, slip)| format!("{name}:{line}: {slip}")).collect();
    // A file that is being written looks like this for a moment, and must not read as an empty fleet.
    let clusters = yaml::single::<File>(&text).map_err(located)?.clusters;
    let clusters =
        clusters.ok_or_else(|| format!("{name} has no `clusters` list; write `clusters: []` for an empty fleet"))?;
    let placed = clusters.into_iter().map(|cluster| (format!("{name}:{}", cluster.referenced.line()), cluster.value));
    let mut listing = Listing { warnings, ..Listing::checked(placed) };
    // Absent would mean 0, and every node of the pool would be drained and terminated.
    for (record, pool) in records.iter().flat_map(|record| pools(record).map(move |pool| (record, pool))) {
        let text = |node: &Node, key| node.get(key).and_then(Node::text).unwrap_or_default().to_owned();
        if text(pool, "profile") != "worker-karpenter"
            && pool.get("max_size").is_none_or(|size| size.to_json().is_null())
        {
            let fault = format!("{name}:{}: node pool {:?}: max_size is missing", pool.line, text(pool, "name"));
            listing
                .entries
                .iter_mut()
                .find(|entry| entry.cluster.id.as_str() == text(record, "id"))
                .map(|entry| entry.fault.get_or_insert(fault));
        }
    }
    Ok(listing)
}

const CLUSTER_KEYS: &str = "id alias local_id api_server_url channel environment infrastructure_account \
    lifecycle_status provider region owner account_name criticality_level created_at config_items node_pools status";
const POOL_KEYS: &str = "name profile discount_strategy instance_types min_size max_size config_items";

/// The config items that keep an update from doing harm. Any other may be the channel's own.
const GUARD_ITEMS: &str =
    "cluster_update_block maintenance_window max_surge max_unavailable max_parallel_drains drain_timeout";

fn pools(cluster: &Node) -> impl Iterator<Item = &Node> + Clone {
    cluster.get("node_pools").into_iter().flat_map(Node::items).map(AsRef::as_ref)
}

/// Keys that are unknown, misspelt or given twice, each with its line.
fn slips(cluster: &Node) -> Vec<(usize, String)> {
    let records = [(cluster, CLUSTER_KEYS)].into_iter().chain(pools(cluster).map(|pool| (pool, POOL_KEYS)));
    let items = records.clone().filter_map(|(record, _)| Some((record.get("config_items")?, GUARD_ITEMS)));
    let mut slips = Vec::new();
    for (map, known) in records.chain(items) {
        let mut seen = BTreeSet::new();
        for (key, text) in map.entries().iter().filter_map(|(key, _)| Some((key, key.text()?))) {
            let is_known = known.split(' ').any(|known| known == text);
            let near = known.split(' ').find(|known| strsim::damerau_levenshtein(text, known) <= 2);
            // A key that a merge brought in is there to be overridden.
            if map.span.contains(&key.span.start) && !seen.insert(text) {
                slips.push((key.line, format!("the key {text:?} is given twice, and only this one counts")));
            } else if !is_known && known != GUARD_ITEMS {
                slips.push((key.line, format!("the key {text:?} is ignored{}", suggestion(text, known.split(' ')))));
            } else if let Some(near) = near.filter(|_| !is_known) {
                slips
                    .push((key.line, format!("the config item {text:?} means nothing to clm; did you mean {near:?}?")));
            }
        }
    }
    slips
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
