//! Shares requests and budgets among all the nodes of a drain.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::Answer;
use crate::time::{self, Alarm};
use crate::workload::Budget;

/// A full node's pods. Evictions that come later have to compete with the work that the first ones have set off.
const MOST_IN_FLIGHT: usize = 110;

#[derive(Debug, Default)]
pub struct Pace {
    /// By pod UID, with the budget that the request draws on.
    in_flight: BTreeMap<String, Option<String>>,
    budgets: BTreeMap<String, Account>,
    warned: BTreeSet<String>,
}

/// What has been drawn from a budget that its watch does not show yet.
#[derive(Debug)]
struct Account {
    resource_version: String,
    spent: i32,
    last_try: Timestamp,
    not_before: Timestamp,
    last_success: Option<Timestamp>,
}

impl Pace {
    pub fn forget(&mut self) {
        self.budgets.clear();
    }

    pub fn is_asking(&self, uid: &str) -> bool {
        self.in_flight.contains_key(uid)
    }

    /// Whether a request about this pod may go now. If so, it counts as sent.
    pub fn ask(&mut self, uid: &str) -> bool {
        let free = self.in_flight.len() < MOST_IN_FLIGHT;
        if free {
            self.in_flight.insert(uid.to_owned(), None);
        }
        free
    }

    /// Like [`Self::ask`], for an eviction that draws on a budget. These go one at a time: the API server updates the
    /// budget for each, so parallel ones only conflict.
    ///
    /// A pod that `is_untried` is tried once even under a budget that has allowed nothing so far. An operator may keep
    /// its budget at 0, and move a pod itself once it has seen an eviction of it.
    pub fn draw(
        &mut self,
        uid: &str,
        is_untried: bool,
        budget: &Budget,
        probe_interval: Duration,
        alarm: &mut Alarm,
    ) -> bool {
        let path = budget.path();
        let now = alarm.now;
        let fresh = || Account {
            resource_version: String::new(),
            spent: 0,
            last_try: now,
            not_before: now,
            last_success: None,
        };
        let account = self.budgets.entry(path.clone()).or_insert_with(fresh);
        if self.in_flight.len() >= MOST_IN_FLIGHT || self.in_flight.values().flatten().any(|drawn| *drawn == path) {
            return false;
        }
        if account.resource_version != budget.resource_version {
            account.resource_version.clone_from(&budget.resource_version);
            account.spent = 0;
            account.not_before = now;
        }
        let allows = budget.observed && budget.allowed > account.spent;
        let is_first_try = is_untried && account.last_success.is_none() && (budget.observed || budget.lacks_scale);
        let due = is_first_try
            || alarm.reached(account.not_before) && (allows || alarm.elapsed(account.last_try, probe_interval));
        if due {
            account.last_try = now;
            self.in_flight.insert(uid.to_owned(), Some(path));
        }
        due
    }

    pub fn answered(&mut self, uid: &str, answer: &Answer, now: Timestamp) {
        let Some(account) = self.in_flight.remove(uid).flatten().and_then(|path| self.budgets.get_mut(&path)) else {
            return;
        };
        match answer {
            Answer::Accepted => {
                account.spent = account.spent.saturating_add(1);
                account.last_success = Some(now);
            }
            Answer::Refused { retry_after, .. } => {
                account.not_before = time::after(now, retry_after.unwrap_or(Duration::from_secs(1)))
            }
            _ => {}
        }
    }

    pub fn last_success(&self, budget: &str) -> Option<Timestamp> {
        self.budgets.get(budget)?.last_success
    }

    /// True the first time only.
    pub fn is_news(&mut self, subject: &str) -> bool {
        !self.warned.contains(subject) && self.warned.insert(subject.to_owned())
    }
}
