//! Where a registry file names channels and profiles. Whether those exist shows only once the channel is read.

use std::collections::BTreeMap;

use crate::yaml::{self, Node};

/// Lines, by a cluster's id and the name of a pool.
#[derive(Debug, Default)]
pub struct Places {
    lines: BTreeMap<(String, Option<String>), usize>,
}

impl Places {
    pub fn read(bytes: &[u8]) -> Result<Self, yaml::Error> {
        let mut lines = BTreeMap::new();
        let text = |record: &Node, key: &str| record.get(key).and_then(Node::text).unwrap_or_default().to_owned();
        let line = |record: &Node, key: &str| record.get(key).unwrap_or(record).line;
        yaml::Reader::default().visiting(&yaml::decode(bytes)?, "clusters", |cluster| {
            lines.insert((text(cluster, "id"), None), line(cluster, "channel"));
            for pool in cluster.get("node_pools").map(Node::items).unwrap_or_default() {
                lines.insert((text(cluster, "id"), Some(text(pool, "name"))), line(pool, "profile"));
            }
            Ok(())
        })?;
        Ok(Self { lines })
    }

    /// The line of the pool's profile, or without a pool that of the cluster's channel.
    pub fn line(&self, cluster: &str, pool: Option<&str>) -> Option<usize> {
        self.lines.get(&(cluster.to_owned(), pool.map(str::to_owned))).copied()
    }
}
