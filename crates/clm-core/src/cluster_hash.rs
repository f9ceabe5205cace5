//! The hash of a registry record, which is the second half of a version.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha1::{Digest, Sha1};

use crate::Strings;
use crate::cluster::Cluster;
use crate::version::Version;

impl Version {
    pub fn of(cluster: &Cluster, revision: &str) -> Self {
        Self { revision: revision.to_owned(), cluster_hash: cluster_hash(cluster) }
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
