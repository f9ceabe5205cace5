//! The edits of a cluster's registry record, so that each stage can be given the record as its release has it.
//!
//! A release has the edits that were first seen up to some time. `None` stands for a release that has none of them.

mod fields;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Strings;
use crate::cluster::Cluster;
use crate::cluster_hash::cluster_hash;

/// Up to this many edits are kept apart although no release tells them apart.
const MOST_UNUSED: usize = 20;

/// Values can be secret, so it has no `Debug`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EditLog {
    /// The record after the last edit.
    fields: Strings,
    /// Oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    edits: Vec<Edit>,
    /// The edits that the cluster's last successful update had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied: Option<Timestamp>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Edit {
    at: Timestamp,
    /// What each changed field was before. `None` if it was absent.
    before: BTreeMap<String, Option<String>>,
}

/// The hash in a cluster's version, for each release.
#[derive(Debug, Clone, Default)]
pub struct Hashes {
    first: String,
    later: Vec<(Timestamp, String)>,
}

impl Hashes {
    /// For a record that is the same in every release.
    pub fn constant(hash: String) -> Self {
        Self { first: hash, later: Vec::new() }
    }

    pub fn at(&self, edited: Option<Timestamp>) -> &str {
        self.later.iter().rfind(|(at, _)| Some(*at) <= edited).map_or(&self.first, |(_, hash)| hash)
    }

    /// The edits of the newest release that has this hash.
    pub fn edits_of(&self, hash: &str) -> Option<Option<Timestamp>> {
        let later = self.later.iter().rfind(|(_, other)| other == hash).map(|(at, _)| Some(*at));
        later.or((self.first == hash).then_some(None))
    }

    pub fn is_constant(&self) -> bool {
        self.later.is_empty()
    }
}

/// The fields in which two records differ, for people.
pub fn differences(one: &Cluster, other: &Cluster) -> Vec<String> {
    let mut names = fields::name_differences(&fields::of(one), &fields::of(other));
    let immediate = fields::differing(&one.config_items, &other.config_items).map(|key| format!("config_items.{key}"));
    let rest = [
        ("environment", one.environment != other.environment),
        ("lifecycle_status", one.lifecycle_status != other.lifecycle_status),
        ("api_server_url", one.api_server_url != other.api_server_url),
        ("infrastructure_account", one.infrastructure_account != other.infrastructure_account),
        ("region", one.region != other.region),
        ("local_id", one.local_id != other.local_id),
        ("alias", one.alias != other.alias),
    ];
    names.extend(immediate.chain(rest.iter().filter(|(_, differs)| *differs).map(|(name, _)| (*name).to_owned())));
    names.sort();
    names.dedup();
    names
}

impl EditLog {
    pub fn new(listed: &Cluster) -> Self {
        Self { fields: fields::of(listed), ..Self::default() }
    }

    /// Takes in the record as the registry lists it now. Unless `may_remove_pools`, a pool that it lacks is kept.
    pub fn note(&mut self, listed: &Cluster, may_remove_pools: bool, at: Timestamp) {
        let mut fields = fields::of(listed);
        if !may_remove_pools {
            fields::keep_pools(&mut fields, &self.fields);
        }
        let mut before = BTreeMap::new();
        for field in fields::differing(&self.fields, &fields) {
            if !fields::is_immediate(field, &self.fields, &fields) {
                before.insert(field.clone(), self.fields.get(field).cloned());
                continue;
            }
            if !field.ends_with("_size") {
                continue;
            }
            // No earlier release may undo a larger size.
            let size = |text: &String| text.parse::<i64>().ok();
            for earlier in self.edits.iter_mut().filter_map(|edit| edit.before.get_mut(field)?.as_mut()) {
                *earlier = size(earlier).max(fields.get(field).and_then(size)).unwrap_or_default().to_string();
            }
        }
        self.fields = fields;
        if !before.is_empty() {
            self.edits.push(Edit { at, before });
        }
    }

    pub fn last_edit(&self) -> Option<Timestamp> {
        self.edits.last().map(|edit| edit.at)
    }

    pub fn has_changed_channel(&self) -> bool {
        let mut changed = self.edits.iter().flat_map(|edit| edit.before.keys());
        changed.any(|field| field == "channel" || field == "config_items.override_channel")
    }

    pub fn has_changed_pools(&self) -> bool {
        self.edits.iter().any(|edit| edit.before.contains_key("node_pools"))
    }

    /// The pools that it keeps although the registry no longer lists them.
    pub fn kept_pools(&self, listed: &Cluster) -> Vec<String> {
        let is_unlisted = |name: &&str| listed.pool(name).is_none();
        fields::pool_names(&self.fields).filter(is_unlisted).map(str::to_owned).collect()
    }

    fn after(&self, edited: Option<Timestamp>) -> impl DoubleEndedIterator<Item = &Edit> {
        self.edits.iter().filter(move |edit| Some(edit.at) > edited)
    }

    fn fields_at(&self, edited: Option<Timestamp>) -> Strings {
        let mut fields = self.fields.clone();
        for (field, value) in self.after(edited).rev().flat_map(|edit| &edit.before) {
            match value {
                Some(value) => fields.insert(field.clone(), value.clone()),
                None => fields.remove(field),
            };
        }
        fields
    }

    pub fn value_at(&self, field: &str, edited: Option<Timestamp>) -> Option<&str> {
        let undone = self.after(edited).find_map(|edit| edit.before.get(field));
        undone.map_or(self.fields.get(field), Option::as_ref).map(String::as_str)
    }

    /// The record that a release gives the cluster. What takes effect at once is as `listed` has it.
    pub fn record_at(&self, listed: &Cluster, edited: Option<Timestamp>) -> Cluster {
        fields::put_on(listed, &self.fields_at(edited))
    }

    pub fn hashes(&self, listed: &Cluster) -> Hashes {
        let hash = |edited| cluster_hash(&self.record_at(listed, edited));
        Hashes { first: hash(None), later: self.edits.iter().map(|edit| (edit.at, hash(Some(edit.at)))).collect() }
    }

    /// The fields that differ between two releases.
    pub fn changed_fields(&self, from: Option<Timestamp>, to: Option<Timestamp>) -> BTreeSet<&str> {
        let between = self.after(from.min(to)).filter(|edit| Some(edit.at) <= from.max(to));
        let touched = between.flat_map(|edit| edit.before.keys()).map(String::as_str);
        touched.filter(|field| self.value_at(field, from) != self.value_at(field, to)).collect()
    }

    /// The same, for people.
    pub fn name_changes(&self, from: Option<Timestamp>, to: Option<Timestamp>) -> Vec<String> {
        if self.changed_fields(from, to).is_empty() {
            return Vec::new();
        }
        fields::name_differences(&self.fields_at(from), &self.fields_at(to))
    }

    /// Makes the edits up to then part of every release.
    pub fn settle(&mut self, edited: Option<Timestamp>) {
        self.edits.retain(|edit| Some(edit.at) > edited);
    }

    /// Joins the edits that none of these releases tells apart, so that the log stays as short as their list.
    pub fn compact(&mut self, releases: &BTreeSet<Option<Timestamp>>) {
        if self.edits.len() <= MOST_UNUSED {
            return;
        }
        let is_used =
            |from, until| releases.range(from..until).next().is_some() || (from..until).contains(&self.applied);
        let mut kept: Vec<Edit> = Vec::new();
        for mut edit in std::mem::take(&mut self.edits) {
            let is_apart = is_used(kept.last().map(|last| last.at), Some(edit.at));
            if !is_apart {
                let Some(earlier) = kept.pop() else { continue };
                edit.before.extend(earlier.before);
            }
            kept.push(edit);
        }
        self.edits = kept;
    }
}
