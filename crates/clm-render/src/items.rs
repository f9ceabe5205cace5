//! Config items and their defaults.

use std::sync::Arc;

use clm_core::cluster::{Cluster, strings};
use clm_core::{Strings, yaml};
use gotemplate::Value;
use serde::Deserialize;

use crate::channel::Channel;
use crate::facts::Facts;
use crate::files::Files;
use crate::layout::Rendering;
use crate::records::{Record, cluster_value};

/// An item that starts with this is the base64 of a KMS ciphertext.
pub const KMS_PREFIX: &str = "aws:kms:";

pub fn root(cluster: Value, values: Value, pool: Value) -> Value {
    Record::value("Context", [("Cluster", cluster), ("Values", values), ("NodePool", pool)])
}

/// The channel's defaults for a cluster. They cannot see its items, so they mean the same whatever it overrides.
pub fn defaults(
    channel: &Channel,
    cluster: &Cluster,
    account: &Arc<[Arc<Cluster>]>,
    facts: &Facts,
) -> (Strings, Rendering) {
    #[derive(Deserialize)]
    struct Flat(#[serde(deserialize_with = "strings")] Strings);

    let bare = Arc::new(Cluster { config_items: Strings::new(), ..cluster.clone() });
    let root = root(cluster_value(bare, account.clone()), Value::map::<String>([]), Value::Nil);
    let files = Files::new(channel, facts);
    let (mut defaults, mut outputs) = (Strings::new(), Vec::new());
    for place in files.everywhere("cluster/config-defaults.yaml").filter(|place| files.exists(place)) {
        let documents = files.render(&place, &root).and_then(|output| {
            outputs.push((output.name.clone(), output.bytes().to_vec()));
            files.parse(&output, yaml::typed::<Flat>)
        });
        let mut documents = documents.into_iter().flatten();
        defaults.extend(documents.next().map(|Flat(items)| items).unwrap_or_default());
        if documents.next().is_some() {
            files.warn(format!("{}: only the first document counts", files.name(&place)));
        }
    }
    (defaults, Rendering { outputs, findings: files.finish(), ..Rendering::default() })
}

/// Gives each pool the cluster's items that it lacks.
pub fn share_with_pools(cluster: &mut Cluster) {
    for pool in &mut cluster.node_pools {
        let own = std::mem::replace(&mut pool.config_items, cluster.config_items.clone());
        pool.config_items.extend(own);
    }
}
