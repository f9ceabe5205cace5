//! What operators, and `clm` on their behalf, have ordered. Each order is bound to one revision.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::version::Revision;

/// Orders that no longer hold are kept as a record, up to this many.
const MOST_SPENT: usize = 200;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
pub enum Verb {
    Approve,
    Halt,
    /// Lifts a halt and the rollbacks from the revision. With a stage, it lifts only that stage's rollback.
    Resume,
    Rollback {
        to: Revision,
    },
    /// Windows and freezes do not hold for the revision. With `unproven`, neither do the stages before.
    Override {
        until: Timestamp,
        unproven: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Order {
    #[serde(flatten)]
    pub verb: Verb,
    pub revision: Revision,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// The tracks that the revision was on.
    #[serde(default)]
    pub tracks: Vec<String>,
    pub by: String,
    pub reason: String,
    pub at: Timestamp,
}

impl Order {
    /// Stored halts are known by these words.
    pub(super) const SPENT_BUDGET: &str = "which spends the failure budget of stage";

    /// The name alone could be that of the user who runs `clm halt`.
    pub(super) fn is_automatic(&self) -> bool {
        self.by == "clm" && self.reason.contains(Self::SPENT_BUDGET)
    }
}

impl std::fmt::Display for Order {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verb = match &self.verb {
            Verb::Approve => "approved",
            Verb::Halt => "halted",
            Verb::Resume => "resumed",
            Verb::Rollback { .. } => "rolled back",
            Verb::Override { unproven: true, .. } => "overrode the calendar, proof and approval for",
            Verb::Override { .. } => "overrode the calendar for",
        };
        let stage = self.stage.as_ref().map(|stage| format!(" in stage {stage}")).unwrap_or_default();
        let to = match &self.verb {
            Verb::Rollback { to } => format!(" to {to}"),
            Verb::Override { until, .. } => format!(" until {until:.0}"),
            _ => String::new(),
        };
        write!(f, "{} {verb} {}{stage}{to}: {}", self.by, self.revision, self.reason)
    }
}

/// The orders of all the controllers of a fleet, oldest first.
#[derive(Debug, Clone, Default)]
pub struct Orders(pub Vec<Order>);

impl Orders {
    pub fn merged<'a>(logs: impl IntoIterator<Item = &'a Order>) -> Self {
        let mut orders: Vec<Order> = logs.into_iter().cloned().collect();
        orders.sort_by_key(|order| order.at);
        Self(orders)
    }

    /// A moment that sorts after every order so far, even if another controller's clock is ahead.
    pub fn next_moment(&self, now: Timestamp) -> Timestamp {
        self.0.last().map_or(now, |last| now.max(crate::time::after(last.at, std::time::Duration::from_nanos(1))))
    }

    /// They go by content, so that a halted change is not let through by being merged or committed again.
    fn about<'a>(&'a self, revision: &'a Revision) -> impl Iterator<Item = &'a Order> {
        self.0.iter().rev().filter(|order| order.revision.tree == revision.tree)
    }

    fn is_full_resume(order: &Order) -> bool {
        order.verb == Verb::Resume && order.stage.is_none()
    }

    /// A rollback halts the revision that it leaves.
    pub fn halt<'a>(&'a self, revision: &'a Revision) -> Option<&'a Order> {
        self.about(revision)
            .take_while(|order| !Self::is_full_resume(order))
            .find(|order| matches!(order.verb, Verb::Halt | Verb::Rollback { .. }))
    }

    /// Failures before this moment are forgiven.
    pub fn resumed(&self, revision: &Revision) -> Option<Timestamp> {
        self.about(revision).find(|order| Self::is_full_resume(order)).map(|order| order.at)
    }

    fn for_lane<'a>(&'a self, track: &'a str, stage: &'a str) -> impl Iterator<Item = &'a Order> {
        self.0.iter().rev().filter(move |order| {
            order.stage.as_ref().is_none_or(|name| name == stage) && order.tracks.iter().any(|name| name == track)
        })
    }

    /// The rollback that holds a lane, and the revision that it holds it at.
    pub fn pin<'a>(&'a self, track: &'a str, stage: &'a str) -> Option<(&'a Order, &'a Revision)> {
        let (order, to) = self
            .for_lane(track, stage)
            .find_map(|order| if let Verb::Rollback { to } = &order.verb { Some((order, to)) } else { None })?;
        let lifts = |later: &Order| {
            later.verb == Verb::Resume && later.at > order.at && later.stage.as_ref().is_none_or(|name| name == stage)
        };
        (!self.about(&order.revision).any(lifts)).then_some((order, to))
    }

    /// The orders to admit a revision, newest first.
    pub fn admissions<'a>(&'a self, track: &'a str, stage: &'a str, now: Timestamp) -> impl Iterator<Item = &'a Order> {
        self.for_lane(track, stage).filter(move |order| match order.verb {
            Verb::Override { until, unproven } => unproven && now < until,
            _ => order.verb == Verb::Approve,
        })
    }

    /// Until when the calendar does not hold for an update that leads to an overridden revision.
    pub fn overridden(&self, leads_to: impl Fn(&Revision) -> bool, stage: &str, now: Timestamp) -> Option<Timestamp> {
        let ours = self
            .0
            .iter()
            .filter(|order| leads_to(&order.revision) && order.stage.as_ref().is_none_or(|name| name == stage));
        ours.filter_map(|order| if let Verb::Override { until, .. } = order.verb { Some(until) } else { None })
            .max()
            .filter(|until| now < *until)
    }

    /// Adds to one controller's own log, and drops the oldest entries that decide nothing any more.
    pub fn append(&self, log: &mut Vec<Order>, order: Order) {
        log.push(order);
        let all = Self::merged(self.0.iter().chain(log.last()));
        let decides = |order: &Order| match order.verb {
            Verb::Halt | Verb::Rollback { .. } => all.halt(&order.revision).is_some(),
            Verb::Resume => all
                .about(&order.revision)
                .any(|other| other.at < order.at && matches!(other.verb, Verb::Halt | Verb::Rollback { .. })),
            _ => false,
        };
        let mut excess = log.iter().filter(|order| !decides(order)).count().saturating_sub(MOST_SPENT);
        log.retain(|order| {
            excess == 0 || decides(order) || {
                excess -= 1;
                false
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_halt_outlasts_any_number_of_later_orders() {
        let revision = |id: &str| Revision { id: id.to_owned(), tree: id.to_owned(), milestone: String::new() };
        let mut log = Vec::new();
        for (verb, id) in [(Verb::Halt, "bad")].into_iter().chain(vec![(Verb::Approve, "good"); 2 * MOST_SPENT]) {
            let (all, (by, reason)) = (Orders::merged(&log), Default::default());
            let at = all.next_moment(Timestamp::UNIX_EPOCH);
            all.append(
                &mut log,
                Order { verb, revision: revision(id), stage: None, tracks: Vec::new(), by, reason, at },
            );
        }
        assert!(log.len() == MOST_SPENT + 1 && Orders::merged(&log).halt(&revision("bad")).is_some());
    }
}
