//! What `clm` has put in a cluster, and which of that may be deleted. It is kept in the cluster: see `docs/state.md`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::manifest::{Manifest, ObjectKey};

pub const FORMAT: u32 = 1;
/// As an annotation, `"false"` keeps an object, and `"true"` lets one of the [`PROTECTED_KINDS`] go.
pub const PRUNE: &str = "clm/prune";

/// Deleting one of these destroys data.
const PROTECTED_KINDS: [&str; 4] =
    ["CustomResourceDefinition", "Namespace", "PersistentVolume", "PersistentVolumeClaim"];
/// The labels and annotations that keep an object, each with what its value has to contain.
const KEEP_MARKS: [(&str, &str); 4] = [
    (PRUNE, "false"),
    ("helm.sh/resource-policy", "keep"),
    ("kustomize.toolkit.fluxcd.io/prune", "disabled"),
    ("argocd.argoproj.io/sync-options", "prune=false"),
];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub format: u32,
    /// The channel's revision in the last finished update that changed anything here.
    pub revision: String,
    /// That update has applied them all.
    pub is_complete: bool,
    /// The channel has `drift: repair`.
    pub repairs_drift: bool,
    /// The digest of the stored copy of the components' objects.
    pub components: String,
    pub addons: Vec<AddonRecord>,
    pub entries: Vec<InventoryEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AddonRecord {
    pub name: String,
    /// The digest of its chart and values, or of its files.
    pub source: String,
    /// The digest of the stored copy of its objects.
    pub digest: String,
    /// It was installed before it got this source.
    pub is_upgrade: bool,
    pub step: AddonStep,
}

/// How far an add-on has come with its source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AddonStep {
    #[default]
    Begun,
    /// The hooks that come before its objects have run.
    Prepared,
    Done,
}

/// A revision of the channel, with the registry edits up to some time.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReleaseRef {
    pub revision: String,
    pub edited: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InventoryEntry {
    #[serde(flatten)]
    pub key: ObjectKey,
    pub api_version: String,
    /// `None` for an object of a component.
    pub addon: Option<String>,
    pub is_hook: bool,
    /// Its manifest has only a name, so the object has no field that could show `clm`'s mark.
    pub is_bare: bool,
    /// It has held a decrypted value, so a plan shows none of its earlier values.
    pub has_held_secret: bool,
    /// The first release that had it.
    pub added_by: ReleaseRef,
    /// It was in the cluster before that.
    pub is_adopted: bool,
    pub state: EntryState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryState {
    Wanted,
    /// It has left the channel, and is still in the cluster.
    LeftBehind,
    /// A rollback has undone the release that added it, and is yet to delete it.
    Undone,
}

/// Where the release that added an object stands, seen from the target of a rollback.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// It is the target, or in the target's history.
    Earlier,
    Later,
    /// It is on another branch.
    Aside,
}

/// What becomes of an object that has left the channel.
#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Delete,
    /// With the reason.
    Keep(String),
    /// It is not `clm`'s to delete, now or later.
    Forget,
}

/// An object of the inventory, as the cluster has it.
pub struct LiveObject {
    pub manifest: Manifest,
    /// `clm` is among its field managers.
    pub has_mark: bool,
    /// Another tool applies the same fields.
    pub rival: Option<String>,
    /// Another tool that applies any of its fields, or a person's tool that has written one.
    pub other_author: Option<String>,
}

/// What decides, besides the object itself, whether it is pruned.
#[derive(Debug, Clone, Default)]
pub struct Pruning {
    /// The channel has `prune: true`.
    pub is_on: bool,
    pub is_channel_empty: bool,
    /// The add-ons that have rendered to no object.
    pub empty_addons: BTreeSet<String>,
    /// What the channel has for this entry of the registry, and for others that share its API server.
    pub wanted: BTreeSet<ObjectKey>,
}

/// An object that an update is about to apply.
pub struct Arrival<'a> {
    pub manifest: &'a Manifest,
    pub addon: Option<&'a str>,
    pub is_hook: bool,
    pub exists: bool,
    pub holds_secret: bool,
}

impl Inventory {
    /// It stands for the content of all the objects.
    pub fn digest(&self) -> String {
        let copies = self.addons.iter().map(|addon| addon.digest.as_str()).chain([self.components.as_str()]);
        crate::version::digest(&Vec::from_iter(copies).join(" "))
    }

    pub fn addon(&self, name: &str) -> Option<&AddonRecord> {
        self.addons.iter().find(|addon| addon.name == name)
    }

    /// An add-on that has left the channel, and whose objects have stayed, counts too.
    pub fn has_installed(&self, name: &str) -> bool {
        let has_stayed = |entry: &InventoryEntry| {
            entry.addon.as_deref() == Some(name) && entry.state == EntryState::LeftBehind && !is_protected(&entry.key)
        };
        self.addon(name).is_some_and(|addon| addon.is_upgrade || addon.step == AddonStep::Done)
            || self.entries.iter().any(has_stayed)
    }

    /// An object that is known already keeps the release that added it.
    pub fn enter<'a>(&mut self, arrivals: impl IntoIterator<Item = Arrival<'a>>, release: &ReleaseRef) {
        let mut entries: BTreeMap<_, _> = self.entries.drain(..).map(|entry| (entry.key.clone(), entry)).collect();
        for Arrival { manifest, addon, is_hook, exists, holds_secret } in arrivals {
            let key = manifest.key();
            let has_held_secret =
                holds_secret || entries.get(&key).is_some_and(|known: &InventoryEntry| known.has_held_secret);
            let (added_by, is_adopted) =
                entries.remove(&key).map_or((release.clone(), exists), |known| (known.added_by, known.is_adopted));
            let entry = InventoryEntry {
                key: key.clone(),
                api_version: manifest.api_version().to_owned(),
                addon: addon.map(str::to_owned),
                is_hook,
                is_bare: is_bare(manifest),
                has_held_secret,
                added_by,
                is_adopted,
                state: EntryState::Wanted,
            };
            entries.insert(key, entry);
        }
        self.entries = entries.into_values().collect();
    }

    /// The entries that the channel no longer has. What a hook has made stays with its add-on, as it does with Helm,
    /// since a chart may have that hook only when it is first installed.
    pub fn departed(&self, wanted: &BTreeSet<ObjectKey>, addons: &[&str]) -> Vec<InventoryEntry> {
        let stays_with_addon = |entry: &InventoryEntry| {
            entry.is_hook
                && entry.state != EntryState::Undone
                && !["Job", "Pod"].contains(&entry.key.kind.as_str())
                && entry.addon.as_deref().is_some_and(|addon| addons.contains(&addon))
        };
        self.entries.iter().filter(|entry| !wanted.contains(&entry.key) && !stays_with_addon(entry)).cloned().collect()
    }

    /// Marks what a rollback has to delete. What was left behind on another branch is not the undone releases' doing.
    pub fn undo(&mut self, wanted: &BTreeSet<ObjectKey>, positions: &BTreeMap<ReleaseRef, Position>) {
        for entry in self.entries.iter_mut().filter(|entry| !wanted.contains(&entry.key)) {
            match positions.get(&entry.added_by) {
                Some(Position::Later) => entry.state = EntryState::Undone,
                Some(Position::Aside) if entry.state == EntryState::Wanted => entry.state = EntryState::Undone,
                _ => {}
            }
        }
    }
}

fn is_bare(manifest: &Manifest) -> bool {
    fn has_values(value: &Value) -> bool {
        match value {
            Value::Object(map) => map.values().any(has_values),
            Value::Array(items) => !items.is_empty(),
            _ => !value.is_null(),
        }
    }
    let mut fields = manifest.object().as_object().into_iter().flatten();
    let metadata = &manifest.object()["metadata"];
    !fields
        .any(|(key, value)| !["apiVersion", "kind", "metadata", "status"].contains(&key.as_str()) && has_values(value))
        && !["labels", "annotations", "finalizers"].iter().any(|key| has_values(&metadata[key]))
}

pub fn is_protected(key: &ObjectKey) -> bool {
    PROTECTED_KINDS.contains(&key.kind.as_str())
}

/// Whether deleting a Namespace or a CustomResourceDefinition would delete that other object.
pub fn takes_along(deleted: &Manifest, other: &ObjectKey) -> bool {
    let spec = &deleted.object()["spec"];
    deleted.is_namespace() && other.namespace.as_deref() == Some(deleted.name())
        || deleted.is_definition() && spec["group"] == other.group && spec["names"]["kind"] == other.kind
}

/// Whether an object of this kind can keep others from being applied, or from becoming healthy.
pub fn is_restriction(key: &ObjectKey) -> bool {
    ["Policy", "PolicyBinding", "WebhookConfiguration", "ResourceQuota", "LimitRange", "APIService"]
        .iter()
        .any(|ending| key.kind.ends_with(ending))
}

fn keep_mark(object: &Value) -> Option<&'static str> {
    let has = |key: &str, word: &str| {
        let mut values = ["annotations", "labels"].into_iter().filter_map(|map| object["metadata"][map][key].as_str());
        values.any(|value| value.to_lowercase().contains(word))
    };
    KEEP_MARKS.into_iter().find(|(key, word)| has(key, word)).map(|(key, _)| key)
}

impl Pruning {
    pub fn fate(&self, entry: &InventoryEntry, live: &LiveObject) -> Fate {
        let LiveObject { manifest, has_mark, rival, other_author } = live;
        let rival = if *has_mark { rival } else { other_author };
        // A manifest may give a namespace to a custom resource that has none.
        let is_same = |key: &ObjectKey| {
            (&key.group, &key.kind, &key.name) == (&entry.key.group, &entry.key.kind, &entry.key.name)
                && (manifest.namespace().is_none() || key.namespace == entry.key.namespace)
        };
        let is_undone = entry.state == EntryState::Undone;
        let is_going = !manifest.object()["metadata"]["deletionTimestamp"].is_null();
        let is_ours = *has_mark || entry.is_bare && !entry.is_adopted;
        if !is_ours || is_going || is_undone && entry.is_adopted || self.wanted.iter().any(is_same) {
            return Fate::Forget;
        }
        let reason = if let Some(mark) = keep_mark(manifest.object()) {
            format!("it is marked to be kept, with {mark}")
        } else if let Some(rival) = rival {
            format!("{rival} manages it too")
        } else if is_protected(&entry.key) && manifest.annotation(PRUNE) != Some("true") {
            format!("a {} is deleted only if it has the annotation {PRUNE}: \"true\"", entry.key.kind)
        } else if !self.is_on && !is_undone {
            "cluster/channel.yaml does not have prune: true".to_owned()
        } else if self.is_channel_empty {
            "the channel renders to no object, which may be a mistake".to_owned()
        } else if let Some(addon) = entry.addon.as_ref().filter(|addon| self.empty_addons.contains(*addon)) {
            format!("the add-on {addon} renders to no object, which may be a mistake")
        } else {
            return Fate::Delete;
        };
        Fate::Keep(reason)
    }
}
