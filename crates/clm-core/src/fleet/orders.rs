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
    /// The revision stays halted. Its rollbacks are lifted, and the fix and what follows it may go on.
    Fix {
        fixed_by: Revision,
        /// Then a later revision that makes the very same change again is still covered.
        is_revert: bool,
    },
    Rollback {
        to: Revision,
    },
    /// Windows and freezes do not hold for the revision. With `unproven`, neither do the stages before.
    Override {
        until: Timestamp,
        unproven: bool,
    },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    #[default]
    Operator,
    Automatic,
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
    /// For a halt or a rollback, the ids of the revisions that were released before it, newest first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<Vec<String>>,
    /// The newest of those. The registry edits since then are part of the halted change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Revision>,
    #[serde(default)]
    pub origin: Origin,
    pub by: String,
    pub reason: String,
    pub at: Timestamp,
    /// In the answer to a rollback and in its notice, what keeps clusters from going back. It is not stored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held_by: Vec<String>,
    /// Likewise, the registry fields that a rollback puts back, each as `cluster: field`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub puts_back: Vec<String>,
}

impl Order {
    /// By an operator, for every stage.
    pub fn new(verb: Verb, revision: Revision, at: Timestamp) -> Self {
        Self {
            verb,
            revision,
            stage: None,
            tracks: Vec::new(),
            before: None,
            since: None,
            origin: Origin::Operator,
            by: String::new(),
            reason: String::new(),
            at,
            held_by: Vec::new(),
            puts_back: Vec::new(),
        }
    }

    /// Whether a halt or rollback is about a registry edit, and not the commit that the edit was made on.
    pub(super) fn is_only_edit(&self) -> bool {
        self.since.as_ref().is_some_and(|since| since.id == self.revision.id)
    }

    /// Its own, and the one that it names as the fix or goes back to.
    pub fn releases(&self) -> impl Iterator<Item = &Revision> {
        let other = match &self.verb {
            Verb::Fix { fixed_by: other, .. } | Verb::Rollback { to: other } => Some(other),
            _ => None,
        };
        [&self.revision].into_iter().chain(other)
    }
}

impl std::fmt::Display for Order {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verb = match &self.verb {
            Verb::Approve => "approved",
            Verb::Halt => "halted",
            Verb::Resume => "resumed",
            Verb::Fix { .. } => "recorded a fix for",
            Verb::Rollback { .. } => "rolled back",
            Verb::Override { unproven: true, .. } => "overrode the calendar, proof and approval for",
            Verb::Override { .. } => "overrode the calendar for",
        };
        let stage = self.stage.as_ref().map(|stage| format!(" in stage {stage}")).unwrap_or_default();
        let to = match &self.verb {
            Verb::Rollback { to } => format!(" to {to}"),
            Verb::Fix { fixed_by, .. } => format!(" in {fixed_by}"),
            Verb::Override { until, .. } => format!(" until {until:.0}"),
            _ => String::new(),
        };
        write!(f, "{} {verb} {}{stage}{to}: {}", self.by, self.revision, self.reason)?;
        if !self.puts_back.is_empty() {
            write!(f, "; it puts back {}", self.puts_back.join(", "))?;
        }
        self.held_by.iter().try_for_each(|hold| write!(f, "; not yet for {hold}"))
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
    fn about(&self, revision: &Revision) -> impl Iterator<Item = &Order> {
        self.0.iter().rev().filter(move |order| order.revision.has_content_of(revision))
    }

    fn is_full_resume(order: &Order) -> bool {
        order.verb == Verb::Resume && order.stage.is_none()
    }

    /// A rollback halts the revision that it leaves.
    pub fn halt(&self, revision: &Revision) -> Option<&Order> {
        self.about(revision)
            .take_while(|order| !Self::is_full_resume(order))
            .find(|order| matches!(order.verb, Verb::Halt | Verb::Rollback { .. }))
    }

    /// The halts and rollbacks that cover later revisions too, each with its position. Only a halt of `clm`'s own does
    /// not, since the same failure stops those again.
    pub(super) fn lasting_halts(&self) -> impl Iterator<Item = (usize, &Order)> {
        self.0.iter().enumerate().filter(|(_, order)| {
            let covers = order.verb == Verb::Halt && order.origin == Origin::Operator
                || matches!(order.verb, Verb::Rollback { .. });
            covers && self.resumed(&order.revision) < Some(order.at)
        })
    }

    /// Those that were recorded since the halt.
    pub(super) fn fixes(&self, halt: &Order) -> impl Iterator<Item = &Order> {
        self.about(&halt.revision).filter(|order| order.at > halt.at && matches!(order.verb, Verb::Fix { .. }))
    }

    /// It holds a change back, and nobody has resumed or fixed that.
    pub fn is_unfixed_halt(&self, order: &Order) -> bool {
        self.lasting_halts().any(|(_, halt)| halt == order) && self.fixes(order).next().is_none()
    }

    /// Also those that have been resumed since.
    pub(super) fn ever_halted(&self) -> impl Iterator<Item = &Revision> {
        let orders = self.0.iter().filter(|it| matches!(it.verb, Verb::Halt | Verb::Rollback { .. } | Verb::Resume));
        orders.map(|order| &order.revision)
    }

    /// Whether the loss of these orders would set a change free.
    pub fn hold_anything(&self) -> bool {
        self.lasting_halts().next().is_some()
    }

    /// Failures before this moment are forgiven.
    pub fn resumed(&self, revision: &Revision) -> Option<Timestamp> {
        self.about(revision).find(|order| Self::is_full_resume(order)).map(|order| order.at)
    }

    fn for_stage<'a>(&'a self, track: &'a str, stage: &'a str) -> impl Iterator<Item = &'a Order> {
        self.0.iter().rev().filter(move |order| {
            order.stage.as_ref().is_none_or(|name| name == stage) && order.tracks.iter().any(|name| name == track)
        })
    }

    /// The rollback that holds a stage, and the revision that it holds it at.
    pub fn pin<'a>(&'a self, track: &'a str, stage: &'a str) -> Option<(&'a Order, &'a Revision)> {
        let (order, to) = self
            .for_stage(track, stage)
            .find_map(|order| if let Verb::Rollback { to } = &order.verb { Some((order, to)) } else { None })?;
        let lifts = |later: &Order| {
            matches!(later.verb, Verb::Resume | Verb::Fix { .. })
                && later.at > order.at
                && later.stage.as_ref().is_none_or(|name| name == stage)
        };
        (!self.about(&order.revision).any(lifts)).then_some((order, to))
    }

    pub fn pins_any_stage(&self) -> bool {
        let pins = |order: &Order| {
            order.stage.as_ref().is_some_and(|stage| order.tracks.iter().any(|track| self.pin(track, stage).is_some()))
        };
        self.0.iter().any(pins)
    }

    /// The orders to admit a revision, newest first.
    pub fn admissions<'a>(&'a self, track: &'a str, stage: &'a str, now: Timestamp) -> impl Iterator<Item = &'a Order> {
        self.for_stage(track, stage).filter(move |order| match order.verb {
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
            Verb::Halt | Verb::Rollback { .. } | Verb::Fix { .. } => all.halt(&order.revision).is_some(),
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
        let revision = |id: &str| Revision { id: id.to_owned(), tree: id.to_owned(), ..Revision::default() };
        let mut log = Vec::new();
        for (verb, id) in [(Verb::Halt, "bad")].into_iter().chain(vec![(Verb::Approve, "good"); 2 * MOST_SPENT]) {
            let all = Orders::merged(&log);
            let at = all.next_moment(Timestamp::UNIX_EPOCH);
            all.append(&mut log, Order::new(verb, revision(id), at));
        }
        assert!(log.len() == MOST_SPENT + 1 && Orders::merged(&log).halt(&revision("bad")).is_some());
    }
}
