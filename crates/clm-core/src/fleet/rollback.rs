//! Finds what a stage is rolled back from, and to.
//!
//! Releases that differ only in edits of other clusters are one and the same to a stage.

use super::{Clearance, FleetInput, Member, StageState};
use crate::version::Revision;

pub enum NoFallback {
    /// The history of a candidate has yet to be looked at.
    Unknown,
    Because(String),
}

/// Whether the two give these clusters the same files and records.
pub fn is_same_for(members: &[Member], one: &Revision, other: &Revision) -> bool {
    one.tree == other.tree && members.iter().all(|it| it.hashes.at(one.edited) == it.hashes.at(other.edited))
}

/// The release that brought the stage what it has in its target.
pub fn first_alike<'a>(stage_state: &'a StageState, members: &[Member], target: &'a Revision) -> &'a Revision {
    let earlier = stage_state.proofs.iter().chain(&stage_state.verification.alike).rev();
    earlier.take_while(|it| it.id == target.id && is_same_for(members, it, target)).last().unwrap_or(target)
}

/// The release that a stage goes back to from `from`.
pub fn fallback<'a>(
    stage_state: &'a StageState,
    members: &[Member],
    from: &Revision,
    input: &FleetInput,
) -> Result<&'a Revision, NoFallback> {
    let is_bad = |proof: &Revision| {
        let is_same = |halted: &Revision| halted.edited <= proof.edited && is_same_for(members, halted, proof);
        is_same_for(members, proof, from) || input.orders.ever_halted().any(is_same)
    };
    for to in stage_state.proofs.iter().rev().filter(|proof| !is_bad(proof)) {
        match input.lineage.clearance(to) {
            Clearance::Unknown => return Err(NoFallback::Unknown),
            Clearance::Halted(_) => {}
            Clearance::Clear => return within_milestone(from, to).map_err(NoFallback::Because),
        }
    }
    Err(NoFallback::Because("it has proved no other revision that was never halted; name one with --to".to_owned()))
}

pub fn within_milestone<'a>(from: &Revision, to: &'a Revision) -> Result<&'a Revision, String> {
    if to.milestone == from.milestone {
        Ok(to)
    } else {
        Err(format!("{to} is on the other side of the milestone {}", from.milestone))
    }
}
