//! The types that every other crate shares, and the planners.
//!
//! Nothing here does I/O or reads a clock. A planner takes a snapshot and the time, and returns what to do, why the
//! rest waits, and when to look again.

pub mod calendar;
pub mod cluster;
pub mod cluster_hash;
pub mod difference;
pub mod drain;
pub mod drift;
pub mod edits;
pub mod eks;
pub mod environment;
pub mod finding;
pub mod fleet;
pub mod health;
pub mod history;
pub mod inventory;
pub mod karpenter;
pub mod kube_version;
pub mod manifest;
pub mod marks;
pub mod node;
pub mod nullable;
pub mod policy;
pub mod registry;
pub mod remnants;
pub mod roll;
pub mod secret;
pub mod selector;
pub mod settings;
pub mod stack;
pub mod state;
pub mod status;
pub mod time;
pub mod upgrade_check;
pub mod version;
pub mod waiting;
pub mod workload;
pub mod yaml;

/// Config items, labels, annotations and tags.
pub type Strings = std::collections::BTreeMap<String, String>;

/// Joins the first few of `items`, and counts the rest.
pub fn list_briefly<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The entries of a config item that is a list, with commas or spaces between them.
pub fn list_entries(item: &str) -> impl Iterator<Item = &str> {
    item.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty())
}
