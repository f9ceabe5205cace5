//! Versions: which channel content, applied to which registry record.

use std::fmt;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

use crate::Strings;
use crate::cluster::Cluster;

/// A point in the history of the config sources.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// A commit id or a content hash. With several sources, `name=id` of each, joined by `;`.
    pub id: String,
    /// Names the content alone, so that two commits with the same files have the same tree.
    pub tree: String,
    /// What `cluster/channel.yaml` names as the milestone.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub milestone: String,
}

impl Revision {
    /// As a shell takes it.
    pub fn argument(&self) -> String {
        if self.id.contains(';') { format!("'{}'", self.id.replace('\'', r"'\''")) } else { self.to_string() }
    }
}

/// Short enough to read, and long enough to type into an order.
impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.id.contains(';') { &self.id } else { &self.id[..self.id.floor_char_boundary(12)] })
    }
}

/// `<revision>#<cluster hash>`, exactly as the Go CLM writes it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Version {
    pub revision: String,
    pub cluster_hash: String,
}

impl Version {
    pub fn of(cluster: &Cluster, revision: &str) -> Self {
        Self { revision: revision.to_owned(), cluster_hash: cluster_hash(cluster) }
    }

    /// The first half of a stored version.
    pub fn revision_of(text: &str) -> &str {
        text.split_once('#').filter(|(_, hash)| !hash.contains('#')).map_or("", |(revision, _)| revision)
    }

    /// Text without exactly one `#` gives two empty halves.
    pub fn parse(text: &str) -> Self {
        match text.split_once('#') {
            Some((revision, hash)) if !hash.contains('#') => {
                Self { revision: revision.into(), cluster_hash: hash.into() }
            }
            _ => Self::default(),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{}", self.revision, self.cluster_hash)
    }
}

impl Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

/// The fields run together with no separator. That is weak, but stored versions depend on it.
pub fn cluster_hash(cluster: &Cluster) -> String {
    fn flat(items: &Strings) -> impl Iterator<Item = &[u8]> {
        items.iter().flat_map(|(key, value)| [key.as_bytes(), value.as_bytes()])
    }
    let mut hash = Sha1::new();
    let mut add = |bytes: &[u8]| hash.update(bytes);
    let Cluster { id, infrastructure_account: account, local_id, api_server_url, channel, environment, .. } = cluster;
    add([id.as_str(), account, local_id, api_server_url, channel, environment].concat().as_bytes());
    add(&cluster.criticality_level.to_le_bytes());
    add([cluster.lifecycle_status.as_str(), &cluster.provider, &cluster.region].concat().as_bytes());
    flat(&cluster.config_items).for_each(&mut add);
    for pool in &cluster.node_pools {
        add([pool.name.as_str(), &pool.profile, pool.instance_types.concat().as_str(), &pool.discount_strategy]
            .concat()
            .as_bytes());
        add(&[pool.min_size.to_le_bytes(), pool.max_size.to_le_bytes()].concat());
        flat(&pool.config_items).for_each(&mut add);
    }
    BASE64_URL_SAFE_NO_PAD.encode(hash.finalize())
}
