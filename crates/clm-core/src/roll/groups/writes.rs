//! Reads of a group are eventually consistent. One from before our own last write would have us make it again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::{Group, GroupChange, Intent, Ledger};
use crate::time;

/// A ledger that still differs from what was written, after this long, has been changed by someone else.
const STALENESS: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct OwnWrites {
    /// The last ledger written to each group, and when.
    ledgers: BTreeMap<String, (Ledger, Timestamp)>,
    terminated: BTreeSet<String>,
    /// Those of them whose group did not get smaller.
    replaced: BTreeSet<String>,
    /// The instances whose termination got no answer, each with its group.
    unanswered: BTreeMap<String, String>,
    /// Those of them that a read has shown to be gone.
    vanished: BTreeSet<String>,
}

impl OwnWrites {
    pub fn note(&mut self, group: &str, change: &GroupChange, now: Timestamp) {
        match change {
            GroupChange::Record(ledger) => {
                self.ledgers.insert(group.to_owned(), (ledger.clone(), now));
            }
            GroupChange::Terminate { instance, decrement } => {
                self.terminated.insert(instance.clone());
                if !decrement {
                    self.replaced.insert(instance.clone());
                }
            }
            _ => {}
        }
    }

    /// The change may have landed, and a plan from a read without it would contradict it.
    pub fn note_unanswered(&mut self, group: &str, change: &GroupChange, now: Timestamp) {
        match change {
            GroupChange::Terminate { instance, .. } => {
                self.unanswered.insert(instance.clone(), group.to_owned());
            }
            _ => self.note(group, change, now),
        }
    }

    /// The group without the instances that were terminated. `None` if the read is too old to act on.
    pub fn correct(&mut self, mut group: Group, now: Timestamp) -> Option<Group> {
        for (id, _) in self.unanswered.iter().filter(|(_, name)| **name == group.name) {
            if group.instances.iter().all(|instance| instance.id != *id) {
                self.vanished.insert(id.clone());
            }
        }
        group.instances.retain(|it| !self.terminated.contains(&it.id) && !self.vanished.contains(&it.id));
        if let Some((written, at)) = self.ledgers.get(&group.name) {
            // An empty ledger has no tag, and so no serial.
            let are_both_empty = written.is_empty() && group.ledger.is_empty();
            if group.ledger.serial < written.serial && !are_both_empty && time::between(*at, now) < STALENESS {
                return None;
            }
            group.ledger.serial = group.ledger.serial.max(written.serial);
        }
        // An earlier attempt's intent may show only after this one has replaced the instance, which repaid nothing.
        if let Some(Intent::Repay { instance }) = &group.ledger.intent
            && self.replaced.contains(instance)
            && group.desired > group.min
        {
            group.ledger.intent = None;
        }
        Some(group)
    }

    /// The instance that was to repay the surge, if it is gone and this process did not see it terminated. It may have
    /// ended in another way, and then the surge is still owed.
    pub fn doubtful_repayment<'a>(&self, group: &'a Group) -> Option<&'a str> {
        let Some(Intent::Repay { instance }) = &group.ledger.intent else { return None };
        let is_gone = group.instances.iter().all(|other| other.id != *instance);
        (is_gone && !self.terminated.contains(instance)).then_some(instance)
    }
}
