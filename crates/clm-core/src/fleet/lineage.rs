//! Which later revisions a halt covers.
//!
//! Only the config sources know a revision's history and files. So the planner notes what it needs to know, and holds
//! the revision back until the engine has brought the answers.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::{Order, Orders, Verb};
use crate::edits::EditLog;
use crate::version::Revision;
use crate::waiting::{Reason, Wait};

/// It names revisions by their ids.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    /// The answer is `Has` or `Lacks`.
    History { ancestor: String, revision: String },
    /// What has become of the change from one of `before` to `halted`.
    Change { halted: String, before: Vec<String>, revision: String },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kinship {
    Lacks,
    /// It has the other in its history.
    Has,
    /// The same, where the halted release is not known to have changed any file.
    Follows,
    /// Each changed file is just as the halted revision has it, whatever the history.
    Repeats,
    /// Each changed file is as it was before.
    Reverts,
}

pub type Answers = BTreeMap<Question, Kinship>;

/// Whether a revision may go to the stages after the first.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Clearance<'a> {
    Clear,
    /// A question is open.
    Unknown,
    /// This order halts it, or a change that it has.
    Halted(&'a Order),
}

type ReleaseKey = (String, Option<jiff::Timestamp>);

pub struct Lineage<'a> {
    orders: &'a Orders,
    answers: &'a Answers,
    /// Of the clusters whose records have been edited.
    edit_logs: &'a [&'a EditLog],
    open: RefCell<BTreeSet<Question>>,
    /// A large fleet asks about the same few releases.
    clearances: RefCell<BTreeMap<ReleaseKey, Option<Option<usize>>>>,
}

impl<'a> Lineage<'a> {
    pub fn new(orders: &'a Orders, answers: &'a Answers, edit_logs: &'a [&'a EditLog]) -> Self {
        Self { orders, answers, edit_logs, open: RefCell::default(), clearances: RefCell::default() }
    }

    /// What was asked, and had no answer.
    pub fn open_questions(&self) -> BTreeSet<Question> {
        self.open.borrow().clone()
    }

    fn ask(&self, question: Question) -> Option<Kinship> {
        let answer = self.answers.get(&question).copied();
        if answer.is_none() {
            self.open.borrow_mut().insert(question);
        }
        answer
    }

    /// These three give `None` while a question is open.
    pub(super) fn follows(&self, ancestor: &Revision, revision: &Revision) -> Option<bool> {
        if ancestor.id == revision.id || ancestor.edited > revision.edited {
            return Some(ancestor.edited <= revision.edited);
        }
        let question = Question::History { ancestor: ancestor.id.clone(), revision: revision.id.clone() };
        Some(self.ask(question)? == Kinship::Has)
    }

    /// What has become of the registry fields that the halted release changed. `None` if it changed none.
    fn kinship_by_edits(&self, halt: &Order, revision: &Revision) -> Option<Kinship> {
        let before = halt.since.as_ref()?.edited;
        let halted = halt.revision.edited;
        let mut reverts = true;
        let mut repeats = true;
        let mut has_fields = false;
        for log in self.edit_logs {
            for field in log.changed_fields(before, halted) {
                let value = log.value_at(field, revision.edited);
                reverts &= value == log.value_at(field, before);
                repeats &= value == log.value_at(field, halted);
                has_fields = true;
            }
        }
        let is_later = revision.edited >= halted;
        Some(match (reverts, repeats) {
            // The edited clusters may be another controller's, which then records a revert.
            _ if !has_fields && (halt.revision.name.is_none() || before == halted) => return None,
            _ if !has_fields && is_later => Kinship::Has,
            (true, _) if has_fields => Kinship::Reverts,
            (false, true) => Kinship::Repeats,
            _ if is_later => Kinship::Has,
            _ => Kinship::Lacks,
        })
    }

    fn kinship_by_files(&self, halt: &Order, revision: &Revision) -> Option<Kinship> {
        let before = halt.before.clone().unwrap_or_default();
        self.ask(Question::Change { halted: halt.revision.id.clone(), before, revision: revision.id.clone() })
    }

    pub(super) fn kinship(&self, halt: &Order, revision: &Revision) -> Option<Kinship> {
        let by_edits = self.kinship_by_edits(halt, revision);
        if halt.is_only_edit() {
            return Some(by_edits.unwrap_or(Kinship::Lacks));
        }
        Some(match (self.kinship_by_files(halt, revision)?, by_edits) {
            (Kinship::Follows, by_edits) => by_edits.unwrap_or(Kinship::Has),
            (by_files, None) => by_files,
            (Kinship::Repeats, _) | (_, Some(Kinship::Repeats)) => Kinship::Repeats,
            (Kinship::Has, _) | (_, Some(Kinship::Has)) => Kinship::Has,
            (Kinship::Reverts, Some(Kinship::Reverts)) => Kinship::Reverts,
            _ => Kinship::Lacks,
        })
    }

    pub(super) fn follows_fix(&self, halt: &Order, revision: &Revision, wants_revert: bool) -> Option<bool> {
        for order in self.orders.fixes(halt) {
            let Verb::Fix { fixed_by, is_revert } = &order.verb else { continue };
            if *is_revert != wants_revert || !self.follows(fixed_by, revision)? {
                continue;
            }
            // Everything follows a commit from before the halted one, so that vouches only for the registry edits.
            let lacks_files =
                || Some(matches!(self.kinship_by_files(halt, revision)?, Kinship::Lacks | Kinship::Reverts));
            // A reset branch is such a commit, whatever edits it comes with.
            let is_other_commit = fixed_by.id != halt.revision.id && !halt.is_only_edit();
            let commit = fixed_by.with_edits(if is_other_commit { halt.revision.edited } else { fixed_by.edited });
            if !self.follows(&commit, &halt.revision)?
                || self.kinship_by_edits(halt, revision).is_some() && lacks_files()?
            {
                return Some(true);
            }
        }
        Some(false)
    }

    fn covers(&self, halt: &Order, revision: &Revision) -> Option<bool> {
        if self.follows_fix(halt, revision, false)? {
            return Some(false);
        }
        Some(match self.kinship(halt, revision)? {
            Kinship::Lacks | Kinship::Reverts => false,
            Kinship::Repeats => true,
            Kinship::Has | Kinship::Follows => !self.follows_fix(halt, revision, true)?,
        })
    }

    /// The position of the newest order that covers it. `None` while that may depend on an open question.
    fn covering_order(&self, revision: &Revision) -> Option<Option<usize>> {
        let verdicts: Vec<_> =
            self.orders.lasting_halts().map(|(at, halt)| (at, self.covers(halt, revision))).collect();
        let found = verdicts.iter().rfind(|(_, covers)| *covers == Some(true)).map(|(at, _)| *at);
        (found.is_some() || verdicts.iter().all(|(_, covers)| covers.is_some())).then_some(found)
    }

    pub fn clearance(&self, revision: &Revision) -> Clearance<'a> {
        if let Some(halt) = self.orders.halt(revision) {
            return Clearance::Halted(halt);
        }
        let mut clearances = self.clearances.borrow_mut();
        match clearances.entry((revision.id.clone(), revision.edited)).or_insert_with(|| self.covering_order(revision))
        {
            None => Clearance::Unknown,
            Some(None) => Clearance::Clear,
            Some(Some(at)) => Clearance::Halted(&self.orders.0[*at]),
        }
    }

    /// The first stage may try a revision that has a halted change, so that a fix can be tested.
    pub fn clearance_for(&self, is_first_stage: bool, revision: &Revision) -> Clearance<'a> {
        match self.orders.halt(revision) {
            None if is_first_stage => Clearance::Clear,
            _ => self.clearance(revision),
        }
    }

    /// How to go on from a halt. It names no command that would let the halted revision itself through.
    pub(super) fn advice(&self, halt: &Order, head: Option<&Revision>) -> String {
        let is_fix = |head: &&Revision| {
            let is_same_commit = !halt.is_only_edit() && head.id == halt.revision.id;
            !is_same_commit && self.orders.halt(head).is_none() && self.follows_fix(halt, head, false) != Some(true)
        };
        match head.filter(is_fix) {
            Some(head) => format!(
                "if {head} fixes it, run `clm resume {} --fixed-by {} --reason fixed`",
                halt.revision.argument(),
                head.argument()
            ),
            None => "push a fix or a revert".to_owned(),
        }
    }

    /// Why the revision must wait, if it must. `head` is the newest of its track.
    pub fn wait(&self, clearance: Clearance, revision: &Revision, head: Option<&Revision>) -> Option<Wait> {
        let detail = match clearance {
            Clearance::Clear => return None,
            Clearance::Unknown => format!("{revision} is being checked for halted changes"),
            Clearance::Halted(halt) if halt.revision.has_content_of(revision) => halt.to_string(),
            Clearance::Halted(halt) => {
                format!("{revision} has a halted change ({halt}); {}", self.advice(halt, head))
            }
        };
        Some(Wait::new(Reason::Halt, detail))
    }
}
