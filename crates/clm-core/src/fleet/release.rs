//! Joins a channel's revision and the registry's edits into a release, and names it.

use jiff::Timestamp;

use crate::version::{Revision, digest};

/// The first release of a commit is named by the commit's id, and each later one gets an id of its own. `known` has
/// the releases of the same track that any controller remembers.
pub fn release<'a>(
    revision: &Revision,
    edited: Option<Timestamp>,
    known: impl Iterator<Item = &'a Revision>,
) -> Revision {
    let siblings: Vec<&Revision> = known.filter(|other| other.id == revision.id).collect();
    // Two controllers may have named it differently, and must come to agree.
    let same = siblings.iter().filter(|other| other.edited == edited).map(|other| other.name.clone()).max();
    let is_first = siblings.iter().all(|other| other.edited > edited);
    let own_id = || if is_first { None } else { edited.map(|edited| digest(&format!("{}@{edited}", revision.id))) };
    Revision { edited, name: same.unwrap_or_else(own_id), ..revision.clone() }
}
