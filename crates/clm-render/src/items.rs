//! Config items and their defaults.

use std::sync::Arc;

use clm_core::cluster::Cluster;
use clm_core::nullable::strings;
use clm_core::registry::item_warning;
use clm_core::{Strings, yaml};
use gotemplate::Value;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::channel::Channel;
use crate::facts::Facts;
use crate::files::Files;
use crate::layout::Rendering;
use crate::records::{cluster_value, root};

/// An item that starts with this is the base64 of a KMS ciphertext.
pub const KMS_PREFIX: &str = "aws:kms:";

/// The later one wins. SOPS cannot encrypt a template that is not YAML yet, so secrets have a file of their own.
pub(crate) const ITEM_FILES: [&str; 2] = ["cluster/config-defaults.yaml", "cluster/config-secrets.yaml"];

/// The spelling of this many defaults is checked, since that is slow.
const MOST_SPELT: usize = 10_000;

/// Such a key may hold a map or a list, as a place for anchors.
fn may_hold_anchors(key: &str) -> bool {
    key.starts_with("x-") || key.starts_with('.')
}

/// The items of a document, without those that may hold anchors. Null is the empty string.
#[derive(Default)]
struct Flat {
    items: Strings,
}

impl<'de> Deserialize<'de> for Flat {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Flat {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a map of config items")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if may_hold_anchors(&key) {
                map.next_value::<IgnoredAny>()?;
            } else {
                self.items.insert(key, map.next_value::<Option<String>>()?.unwrap_or_default());
            }
        }
        Ok(self)
    }
}

/// The first document's items, and whether there is another.
fn read_defaults(text: &str) -> Result<(Strings, bool), yaml::Error> {
    #[derive(Deserialize)]
    struct Plain(#[serde(deserialize_with = "strings")] Strings);

    if let Ok(mut documents) = yaml::typed::<Plain>(text).map(Vec::into_iter) {
        return Ok((documents.next().map(|Plain(items)| items).unwrap_or_default(), documents.next().is_some()));
    }
    let mut documents = yaml::typed::<Option<Flat>>(text)?.into_iter();
    let Flat { mut items } = documents.next().flatten().unwrap_or_default();
    // With a single value, such a key is an item like any other.
    for (key, value) in yaml::documents(text)?.first().map(|root| root.entries()).unwrap_or_default() {
        if let Some((key, text)) = key.text().filter(|key| may_hold_anchors(key)).zip(value.text()) {
            items.insert(key.to_owned(), if value.to_json().is_null() { "" } else { text }.to_owned());
        }
    }
    Ok((items, documents.next().is_some()))
}

/// The channel's defaults for a cluster. They cannot see its items, so they mean the same whatever it overrides.
pub fn defaults(
    channel: &Channel,
    cluster: &Cluster,
    account: &Arc<[Arc<Cluster>]>,
    facts: &Facts,
) -> (Strings, Rendering) {
    let bare = Arc::new(Cluster { config_items: Strings::new(), ..cluster.clone() });
    let root = root(cluster_value(bare, account.clone()), Value::map::<String>([]), Value::Nil);
    let files = Files::new(channel, facts);
    let mut defaults = Strings::new();
    let mut outputs = Vec::new();
    let mut places: Vec<_> = ITEM_FILES.into_iter().flat_map(|path| files.everywhere(path)).collect();
    places.sort_by_key(|place| place.source);
    for place in places.into_iter().filter(|place| files.exists(place)) {
        let read = files.render(&place, &root).and_then(|output| {
            outputs.push((output.name.clone(), output.bytes().to_vec()));
            files.parse(&output, read_defaults)
        });
        let (items, has_more) = read.unwrap_or_default();
        for warning in items.keys().take(MOST_SPELT).filter_map(|name| item_warning(name)) {
            files.warn(format!("{}: {warning}", files.name(&place)));
        }
        defaults.extend(items);
        if has_more {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_holds_anchors_is_no_item_and_one_with_a_value_is() {
        let text = "x-usual: &usual {a: 1.10, b: no}\n.list: [12e4567]\n<<: *usual\nb: ~\nx-version: 1.20\nx-none:\n";
        let wanted = [("a", "1.10"), ("b", ""), ("x-none", ""), ("x-version", "1.20")];
        assert_eq!(read_defaults(text), Ok((wanted.map(|(key, value)| (key.into(), value.into())).into(), false)));
        assert_eq!(read_defaults("---\n# none\n"), Ok(Default::default()));
    }
}
