//! Revisions that no cluster may skip, or be taken back across.

use crate::version::Revision;

/// A track's head, and the commits on its way that each set a new milestone, oldest first.
#[derive(Debug, Clone, PartialEq)]
pub struct Head {
    pub revision: Revision,
    pub milestones: Vec<Revision>,
}

#[derive(Debug, PartialEq)]
pub enum Route<'a> {
    Direct,
    /// This milestone comes first. It may be the destination itself.
    Via(&'a Revision),
    /// It would leave a milestone that has been reached.
    Back,
}

impl Head {
    /// `None` for a milestone that this track has never had.
    fn level(&self, revision: &Revision) -> Option<usize> {
        if revision.milestone.is_empty() {
            Some(0)
        } else {
            self.milestones.iter().position(|it| it.milestone == revision.milestone).map(|at| at + 1)
        }
    }

    pub fn route(&self, from: &Revision, to: &Revision) -> Route<'_> {
        match (self.level(from), self.level(to)) {
            _ if from.milestone == to.milestone => Route::Direct,
            (Some(from), Some(to)) if from < to => Route::Via(&self.milestones[from]),
            (Some(_), None) => Route::Direct,
            _ => Route::Back,
        }
    }
}
