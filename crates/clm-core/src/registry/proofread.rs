//! Finds what serde passes over in a registry file: keys that are unknown, misspelt, missing or given twice.

use std::collections::HashMap;
use std::fmt::Display;

use super::{MAX_CLUSTERS, Notes};
use crate::upgrade_check;
use crate::yaml::{self, Node, suggestion};

/// Node pools in a file. An empty one is a single value, and takes far more memory than that.
const MAX_POOLS: usize = 500_000;

/// Different ones. Finding the nearest right word is slow.
const MAX_UNKNOWN_KEYS: usize = 1_000;
/// The spelling of this many different config items is checked.
const MOST_SPELT: usize = 10_000;
const MOST_WARNINGS: usize = 20_000;

const CLUSTER_KEYS: &str = "id alias local_id api_server_url channel environment infrastructure_account \
    lifecycle_status provider region owner account_name criticality_level created_at config_items node_pools status";
const POOL_KEYS: &str = "name profile discount_strategy instance_types min_size max_size config_items";
const DISCOUNT_STRATEGIES: [&str; 3] = ["none", "spot", "spot_max_price"];

/// If one of these goes unread, pools are removed or an update loses its guards.
const VITAL_KEYS: [&str; 2] = ["node_pools", "config_items"];

/// One of these given twice is two records that have run together, for want of a dash.
const NAMING_KEYS: [&str; 2] = ["id", "name"];
/// The config items that hold an update back. They count only in a cluster's own `config_items`.
pub const GUARDS: [&str; 2] = ["cluster_update_block", "maintenance_window"];

/// The config items that `clm` itself reads. Any other may be the channel's own.
const OWN_ITEMS: &str = "allow_destructive_changes allow_local_volume_loss allow_wipe ami_release_version \
    availability_zones check_waivers cluster_update_block decommission_node_no_schedule_taint deregistration_timeout \
    dns_owner_id dns_txt_prefix drain_force drain_force_evict_interval drain_grace_period drain_job_grace \
    drain_min_healthy_sibling_lifetime drain_min_pod_lifetime drain_min_unhealthy_sibling_lifetime drain_poll_interval \
    drain_ready_timeout drain_stall_timeout drain_surge drain_surge_single_replicas drain_timeout drain_volume_timeout \
    eks_oidc_issuer_url etcd_instance_type etcd_stack_name health_timeout host_upgrade_timeout \
    karpenter_ami_family_alias kubeconfig_context kubernetes_version labels launch_template_version maintenance_window \
    max_parallel_drains max_surge max_unavailable node_group node_join_timeout node_selector override_channel plugin \
    pool_backend requirements subnets taints update_strategy vpc_id";

/// For a config item that is nearly one of `clm`'s own.
pub fn item_warning(word: &str) -> Option<String> {
    // Two edits turn a short word into many others.
    let meant = yaml::nearest(word, OWN_ITEMS.split(' '), if word.len() < 8 { 1 } else { 2 })?;
    (meant != word).then(|| format!("the config item {word:?} means nothing to clm; did you mean {meant:?}?"))
}

fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

/// The vital key that a value looks like that of.
fn resembles(value: &Node) -> Option<&'static str> {
    let is_pool = |item: &Node| item.get("profile").is_some();
    match value.items().first() {
        Some(first) => is_pool(first).then_some("node_pools"),
        None => GUARDS.iter().any(|guard| value.get(guard).is_some()).then_some("config_items"),
    }
}

fn keys(map: &Node) -> impl Iterator<Item = (usize, &str)> {
    map.entries().iter().filter_map(|(key, _)| Some((key.line, key.text()?)))
}

#[derive(Default)]
pub struct Proofreader<'a> {
    name: &'a str,
    text: &'a str,
    pub warnings: Vec<String>,
    /// For each record, in order.
    pub notes: Vec<Notes>,
    pools: usize,
    /// The first fault in the record that is being read.
    fault: Option<String>,
    /// By config item. A large fleet has the same few names over and over.
    item_warnings: HashMap<String, Option<String>>,
    /// What each unknown key of a cluster, and of a pool, was meant to be.
    meant_keys: [HashMap<String, Option<&'static str>>; 2],
}

impl<'a> Proofreader<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, ..Self::default() }
    }

    fn warn(&mut self, line: usize, message: impl Display) {
        match self.warnings.len() {
            ..MOST_WARNINGS => self.warnings.push(format!("{}:{line}: {message}", self.name)),
            MOST_WARNINGS => self.warnings.push(format!("{}:{line}: from here on, no warning is given", self.name)),
            _ => {}
        }
    }

    fn fail(&mut self, line: usize, message: impl Display) {
        if self.fault.is_none() {
            self.fault = Some(format!("{}:{line}: {message}", self.name));
        }
    }

    /// Whether the list is in brackets, so that the file could not have been read without its end.
    pub fn file(&mut self, text: &'a str) -> Result<bool, yaml::Error> {
        self.text = text;
        let mut reader = yaml::Reader::default();
        let roots = reader.visiting(text, "clusters", |record| self.cluster(record))?;
        if reader.anchored() > yaml::MAX_ANCHORED {
            return Err(yaml::Error::at(1, yaml::anchors_too_large()));
        }
        let Some(root) = roots.first() else { return Ok(false) };
        if let Some(key) = root.repeated_keys().find(|key| key.text() == Some("clusters")) {
            return Err(key.given_twice());
        }
        let list = root.get("clusters");
        // Any other key may be there to hold anchors.
        for (key, value) in root.entries() {
            let word = key.text().unwrap_or_default();
            if word == "clusters" || yaml::meant(word, ["clusters"]).is_none() {
                continue;
            }
            let slip = format!("the key {word:?} is ignored; did you mean \"clusters\"?");
            if list.is_none() {
                return Err(yaml::Error::at(key.line, slip));
            }
            if !value.items().is_empty() {
                self.warn(key.line, slip);
            }
        }
        self.outdented(root);
        Ok(list.and_then(|list| text.get(list.span.start..)).is_some_and(|list| list.starts_with('[')))
    }

    /// What follows the list can hold no anchor for it. It may be the rest of the last cluster, without its indent.
    fn outdented(&mut self, root: &Node) {
        for (line, word) in keys(root).skip_while(|(_, word)| *word != "clusters").skip(1) {
            let slip = format_args!("the key {word:?} is outside any cluster; indent it");
            if VITAL_KEYS.contains(&word) || GUARDS.contains(&word) {
                self.fail(line, slip);
            } else if is_among(word, CLUSTER_KEYS) || is_among(word, POOL_KEYS) || is_among(word, OWN_ITEMS) {
                self.warn(line, slip);
            }
        }
        if let Some(last) = self.notes.last_mut() {
            last.fault = last.fault.take().or(self.fault.take());
        }
    }

    fn cluster(&mut self, record: &Node) -> Result<(), yaml::Error> {
        if self.notes.len() >= MAX_CLUSTERS {
            return Err(yaml::Error::at(record.line, format!("more than {MAX_CLUSTERS} clusters")));
        }
        let pools = record.get("node_pools").map(Node::items).unwrap_or_default();
        self.pools += pools.len();
        if self.pools > MAX_POOLS {
            return Err(yaml::Error::at(record.line, format!("more than {MAX_POOLS} node pools")));
        }
        self.fields(record, false)?;
        if let Some(value) = record.get("environment")
            && let Some(warning) = value.text().and_then(crate::environment::warning)
        {
            self.warn(value.line, warning);
        }
        for pool in pools {
            self.fields(pool, true)?;
            self.pool(
                pool,
                !matches!(record.get("provider").and_then(Node::text), Some("kubernetes" | "existing-eks")),
            );
        }
        self.items(record);
        for pool in pools {
            self.items(pool);
        }
        let pool_places = pools.iter().map(|pool| format!("{}:{}", self.name, pool.line)).collect();
        let fault = self.fault.take();
        self.notes.push(Notes { pool_places, fault });
        Ok(())
    }

    fn pool(&mut self, pool: &Node, has_sizes: bool) {
        for (line, word) in pool.get("config_items").into_iter().flat_map(keys).filter(|(_, it)| GUARDS.contains(it)) {
            self.warn(line, format_args!("the config item {word:?} does nothing in a pool; give it to the cluster"));
        }
        let given = |key: &str| pool.get(key).filter(|value| !value.is_null());
        let text = |key: &str| given(key).and_then(Node::text).unwrap_or_default();
        // Absent would mean 0, and every node of the pool would be drained and terminated.
        if has_sizes && text("profile") != "worker-karpenter" && given("max_size").is_none() {
            self.fail(pool.line, format!("node pool {:?}: max_size is missing", text("name")));
        }
        let strategy = text("discount_strategy");
        if !strategy.is_empty() && !DISCOUNT_STRATEGIES.contains(&strategy) {
            let line = given("discount_strategy").map_or(pool.line, |value| value.line);
            let hint = suggestion(strategy, DISCOUNT_STRATEGIES);
            self.warn(line, format!("the discount_strategy {strategy:?} is unknown, and counts as none{hint}"));
        }
    }

    fn fields(&mut self, record: &Node, is_pool: bool) -> Result<(), yaml::Error> {
        let known = if is_pool { POOL_KEYS } else { CLUSTER_KEYS };
        for key in record.repeated_keys() {
            match key.text().filter(|word| is_among(word, known)).unwrap_or_default() {
                word if VITAL_KEYS.contains(&word) => self.fail(key.line, key.given_twice().message),
                word if NAMING_KEYS.contains(&word) => {
                    self.fail(key.line, format_args!("the key {word:?} is given twice; is a dash missing?"))
                }
                _ => self.repeat(key),
            }
        }
        // Beside the right key, a look-alike may be there to hold anchors.
        let lacking: Vec<_> = VITAL_KEYS.into_iter().filter(|key| record.get(key).is_none()).collect();
        let mut follows_no_items = false;
        for (key, value) in record.entries() {
            let has_no_items = key.text() == Some("config_items") && value.is_null();
            let is_outdented = std::mem::replace(&mut follows_no_items, has_no_items);
            let Some(word) = key.text().filter(|word| !is_among(word, known)) else { continue };
            let line = key.line;
            let seen = &mut self.meant_keys[usize::from(is_pool)];
            if !seen.contains_key(word) {
                let meant = yaml::meant(word, known.split(' ')).or_else(|| yaml::meant(word, OWN_ITEMS.split(' ')));
                seen.insert(word.to_owned(), meant);
            }
            if seen.len() > MAX_UNKNOWN_KEYS {
                return Err(yaml::Error::at(line, format!("more than {MAX_UNKNOWN_KEYS} different unknown keys")));
            }
            let meant = seen[word];
            let alike = resembles(value).filter(|key| !is_pool && lacking.contains(key));
            match alike.or(meant) {
                _ if is_outdented => self.fail(line, format_args!("config_items is empty; indent {word:?} under it")),
                Some(guard) if GUARDS.contains(&guard) => {
                    self.fail(line, format_args!("{guard:?} belongs in the cluster's config_items"))
                }
                Some(key) if VITAL_KEYS.contains(&key) => {
                    self.fail(line, format_args!("there is no key {word:?}; did you mean {key:?}?"));
                }
                Some(item) if is_among(item, OWN_ITEMS) => {
                    self.warn(line, format_args!("the key {word:?} is ignored; did you mean {item:?} in config_items?"))
                }
                Some(key) => self.warn(line, format_args!("the key {word:?} is ignored; did you mean {key:?}?")),
                None => self.warn(line, format_args!("the key {word:?} is ignored")),
            }
        }
        Ok(())
    }

    fn has_colon(&self, key: &Node) -> bool {
        self.text.get(key.span.end..).is_none_or(|rest| rest.trim_start().starts_with(':'))
    }

    fn items(&mut self, record: &Node) {
        let Some(items) = record.get("config_items") else { return };
        for key in items.repeated_keys() {
            self.repeat(key);
        }
        for ((_, before), (key, value)) in items.entries().iter().zip(items.entries().iter().skip(1)) {
            if value.is_null() && key.line == before.line && !self.has_colon(key) {
                let word = key.text().unwrap_or_default();
                self.fail(
                    key.line,
                    format_args!(
                        "{word:?} is cut off from the item before it; in braces, quote a value that has a comma"
                    ),
                );
            }
        }
        if let Some(waivers) = items.get(upgrade_check::WAIVERS_ITEM) {
            upgrade_check::unknown_waivers(waivers.text().unwrap_or_default())
                .for_each(|it| self.warn(waivers.line, it));
        }
        for (line, word) in keys(items) {
            if self.item_warnings.len() < MOST_SPELT && !self.item_warnings.contains_key(word) {
                self.item_warnings.insert(word.to_owned(), item_warning(word));
            }
            if let Some(warning) = self.item_warnings.get(word).cloned().flatten() {
                self.warn(line, warning);
            }
        }
    }

    fn repeat(&mut self, key: &Node) {
        self.warn(key.line, format!("{}, and only this one counts", key.given_twice().message));
    }
}
