//! Reads and checks a registry.

mod places;
mod proofread;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use crate::cluster::{AUTO_SCALING, Cluster, HOSTS, Lifecycle, MANAGED, NodePool, PROVIDERS, Platform, SELF_MANAGED};
use crate::eks::node_groups;
use crate::roll::hosts;
use crate::yaml::{self, suggestion};
pub use places::Places;
use proofread::Proofreader;
pub use proofread::{GUARDS, item_warning};

/// Records in one registry.
pub const MAX_CLUSTERS: usize = 100_000;

pub const MAY_BE_CUT: &str = "it is kept until the file ends in a line of `...`, which shows that it is not cut off";

#[derive(Debug, Clone, Default)]
pub struct Listing {
    pub entries: Vec<Entry>,
    pub warnings: Vec<String>,
    /// It comes from a file that would read as well if its end were missing: one that is not in JSON or flow style,
    /// and does not end in a line of `...`.
    pub may_be_cut: bool,
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub cluster: Cluster,
    /// Why this record cannot be acted on. The other clusters go on.
    pub fault: Option<String>,
}

/// How a file ends, from the weakest sign that it is whole to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileEnding {
    MidLine,
    LineBreak,
    /// A line of `...`, which ends a YAML document.
    Marker,
}

impl FileEnding {
    pub fn of(text: &str) -> Self {
        let mut lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim_end());
        match lines.rfind(|line| !line.is_empty()) {
            Some("...") => Self::Marker,
            _ if text.ends_with(['\n', '\r']) => Self::LineBreak,
            _ => Self::MidLine,
        }
    }
}

/// What a file tells of a record beyond its values.
#[derive(Default)]
struct Notes {
    pool_places: Vec<String>,
    fault: Option<String>,
}

impl Listing {
    /// Each cluster comes with the words for where it stands, such as `clusters.yaml:12`.
    pub fn checked(clusters: impl IntoIterator<Item = (String, Cluster)>) -> Self {
        Self::with_notes(clusters.into_iter().map(|record| (record, Notes::default())))
    }

    fn with_notes(clusters: impl Iterator<Item = ((String, Cluster), Notes)>) -> Self {
        let mut entries: Vec<Entry> = Vec::new();
        let mut seen = BTreeMap::new();
        let mut stacks = BTreeMap::new();
        for ((place, cluster), notes) in clusters {
            if let Some((at, first)) = seen.get(&cluster.id) {
                let entry: &mut Entry = &mut entries[*at];
                entry.fault = Some(format!("{place}: the id {:?} is also used at {first}", cluster.id.as_str()));
                continue;
            }
            let mut fault = check(&cluster).err().map(|fault| format!("{place}: {fault}")).or_else(|| {
                let (at, fault) = pool_fault(&cluster)?;
                Some(format!("{}: {fault}", notes.pool_places.get(at).unwrap_or(&place)))
            });
            if cluster.is_on_aws() && fault.is_none() && cluster.lifecycle() != Some(Lifecycle::Decommissioned) {
                let (field, name) = if cluster.has_stacks() {
                    ("local_id", cluster.local_id.as_str())
                } else {
                    ("EKS cluster", cluster.name())
                };
                let stack = (cluster.infrastructure_account.clone(), cluster.region.clone(), field, name.to_owned());
                if let Some(other) = stacks.insert(stack, entries.len()) {
                    let clash = format!("the {field} {name:?} is used twice in one account and region");
                    fault = Some(format!("{place}: {clash}"));
                    entries[other].fault.clone_from(&fault);
                }
            }
            seen.insert(cluster.id.clone(), (entries.len(), place));
            entries.push(Entry { cluster, fault: notes.fault.or(fault) });
        }
        Self { entries, ..Self::default() }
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

/// The top of a file. As a derived struct, it would make serde's reader hold the whole file to look for repeated keys.
#[derive(Default)]
struct File {
    clusters: Option<Vec<Spanned<Cluster>>>,
}

impl<'de> Deserialize<'de> for File {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for File {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map with a list of clusters")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key == "clusters" {
                self.clusters = map.next_value()?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(self)
    }
}

/// `name` is the file's name in messages.
pub fn parse_file(name: &str, bytes: &[u8]) -> Result<Listing, String> {
    let located = |error: yaml::Error| format!("{name}:{}: {}", error.line, error.message);
    let text = yaml::decode(bytes).map_err(located)?;
    let mut proofreader = Proofreader::new(name);
    let is_closed = proofreader.file(&text).map_err(located)?;
    // A file that is being written looks like this for a moment, and must not read as an empty fleet.
    let clusters = yaml::deserialize_single::<File>(&text).map_err(located)?.clusters;
    let clusters =
        clusters.ok_or_else(|| format!("{name} has no `clusters` list; write `clusters: []` for an empty fleet"))?;
    let placed = clusters.into_iter().map(|cluster| (format!("{name}:{}", cluster.referenced.line()), cluster.value));
    let notes = proofreader.notes.into_iter().chain(std::iter::repeat_with(Notes::default));
    let may_be_cut = !is_closed && FileEnding::of(&text) != FileEnding::Marker;
    Ok(Listing { warnings: proofreader.warnings, may_be_cut, ..Listing::with_notes(placed.zip(notes)) })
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
    if cluster.has_stacks() {
        required(&[("local_id", &cluster.local_id)])?;
    }
    if cluster.is_on_aws() {
        required(&[("region", &cluster.region), ("alias", cluster.name())])?;
        let account = cluster.infrastructure_account.strip_prefix("aws:").unwrap_or_default();
        if account.is_empty() || !account.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(format!(
                "infrastructure_account is {:?}, and must be aws:<account id>",
                cluster.infrastructure_account
            ));
        }
    }
    Ok(())
}

/// The first pool that is not in order, by its position.
fn pool_fault(cluster: &Cluster) -> Option<(usize, String)> {
    let mut names = BTreeSet::new();
    for (at, pool) in cluster.node_pools.iter().enumerate() {
        if let Err(fault) = check_pool(cluster, pool) {
            return Some((at, format!("node pool {:?}: {fault}", pool.name)));
        }
        if !names.insert(&pool.name) {
            return Some((at, format!("node pool {:?} is listed twice", pool.name)));
        }
        let shares_group = |other: &&NodePool| {
            [pool, *other].iter().all(|it| cluster.backend_of(it) == MANAGED)
                && node_groups::name_of(other) == node_groups::name_of(pool)
        };
        if let Some(other) = cluster.node_pools[..at].iter().find(shares_group) {
            return Some((at, format!("the node pools {:?} and {:?} have the same node group", other.name, pool.name)));
        }
        if cluster.backend_of(pool) == HOSTS
            && let Some(other) = cluster.node_pools[..at].iter().find(|other| always_overlap(pool, other))
        {
            return Some((at, format!("the selectors of the node pools {:?} and {:?} overlap", other.name, pool.name)));
        }
    }
    None
}

/// Other overlaps show only in the Nodes' labels.
fn always_overlap(one: &NodePool, other: &NodePool) -> bool {
    let (Ok(one), Ok(other)) = (hosts::selector_of(one), hosts::selector_of(other)) else { return false };
    one.includes(&other) || other.includes(&one)
}

fn check_pool(cluster: &Cluster, pool: &NodePool) -> Result<(), String> {
    required(&[("name", &pool.name), ("profile", &pool.profile)])?;
    if !pool.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err("a name has only letters, digits and hyphens".to_owned());
    }
    // What a backend needs is asked for only where it fits. Elsewhere, the choice of the backend is the fault.
    if cluster.platform() == Some(Platform::Kubernetes) && cluster.backend_of(pool) == HOSTS {
        return hosts::selector_of(pool).map(drop);
    }
    if cluster.platform() == Some(Platform::ExistingEks) && cluster.backend_of(pool) == pool.profile {
        return one_of("profile", &pool.profile, [MANAGED, SELF_MANAGED].into_iter());
    }
    if pool.is_karpenter() {
        return Ok(());
    }
    if cluster.has_stacks() && cluster.backend_of(pool) == AUTO_SCALING && pool.instance_types.is_empty() {
        return Err("instance_types is missing".to_owned());
    }
    if pool.min_size < 0 || pool.min_size > pool.max_size {
        return Err(format!("min_size {} is not between 0 and max_size {}", pool.min_size, pool.max_size));
    }
    Ok(())
}
