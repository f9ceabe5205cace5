//! Versions: which channel content, applied to which registry record.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

/// A point in the history of the config sources. Together with the registry's edits, it is a release.
#[derive(Debug, Clone, Default, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// A commit id or a content hash. With several sources, `name=id` of each, joined by `;`.
    pub id: String,
    /// Names the content alone, so that two commits with the same files have the same tree.
    pub tree: String,
    /// What `cluster/channel.yaml` names as the milestone.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub milestone: String,
    /// The release has the registry edits that were first seen up to then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub edited: Option<Timestamp>,
    /// The id of a release that is a registry edit on an unchanged revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// The controllers of a split fleet may have different names for one release, for a moment.
impl PartialEq for Revision {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.has_content_of(other)
    }
}

impl Revision {
    /// What the status shows, and what orders take.
    pub fn release_id(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.id)
    }

    /// The same files and the same registry edits.
    pub fn has_content_of(&self, other: &Self) -> bool {
        self.tree == other.tree && self.edited == other.edited
    }

    /// The same revision, with the registry edits of another release.
    pub fn with_edits(&self, edited: Option<Timestamp>) -> Self {
        let name = if edited == self.edited { self.name.clone() } else { None };
        Self { edited, name, ..self.clone() }
    }

    /// As a shell takes it.
    pub fn argument(&self) -> String {
        let id = self.release_id();
        if id.contains(';') { format!("'{}'", id.replace('\'', r"'\''")) } else { self.to_string() }
    }
}

/// Short enough to read, and long enough to type into an order.
impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.release_id();
        f.write_str(if id.contains(';') { id } else { &id[..id.floor_char_boundary(12)] })
    }
}

/// 40 hex digits that stand for a text, where the text itself is too long or has the wrong characters.
pub fn digest(text: &str) -> String {
    format!("{:x}", Sha1::digest(text))
}

/// `<revision>#<cluster hash>`, exactly as the Go CLM writes it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Version {
    pub revision: String,
    pub cluster_hash: String,
}

impl Version {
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
