//! Changes to a group's size and settings, in an order that a crash cannot break.
//!
//! The ledger is written before each change, and says how to tell whether the change was made. So any prefix of the
//! steps leaves a group that the next reader can carry on from.

use super::group::{Group, GroupChange, Intent, Ledger, Moved, Process};

/// Collects steps, and keeps a copy of the group as they will leave it.
pub struct GroupEditor {
    pub group: Group,
    pub steps: Vec<GroupChange>,
}

impl GroupEditor {
    pub fn new(group: &Group) -> Self {
        Self { group: group.clone(), steps: Vec::new() }
    }

    fn record(&mut self, edit: impl FnOnce(&mut Ledger)) {
        let before = self.group.ledger.clone();
        edit(&mut self.group.ledger);
        if self.group.ledger != before {
            self.group.ledger.serial += 1;
            self.steps.push(GroupChange::Record(self.group.ledger.clone()));
        }
    }

    fn set_bounds(&mut self, min: Option<u32>, max: Option<u32>) {
        let group = &mut self.group;
        let min = min.filter(|min| *min != group.min);
        let max = max.filter(|max| *max != group.max);
        if min.or(max).is_some() {
            group.min = min.unwrap_or(group.min);
            group.max = max.unwrap_or(group.max);
            group.desired = group.desired.min(group.max).max(group.min);
            self.steps.push(GroupChange::SetBounds { min, max });
        }
    }

    /// Capacity that has been asked for and has no instance.
    pub fn unfilled(&self) -> u32 {
        self.group.desired.saturating_sub(self.group.instances.len() as u32)
    }

    /// Finishes what the ledger says was begun. A termination that may still land is given up only with `patience_over`.
    pub fn settle(&mut self, patience_over: bool) {
        match self.group.ledger.intent.clone() {
            Some(Intent::Grow { by }) => {
                // An autoscaler may have shrunk the group since, and all that the minimum adds is surge.
                let by = by.max(self.group.ledger.min.map_or(0, |moved| moved.to.saturating_sub(self.group.desired)));
                self.record(|ledger| ledger.intent = Some(Intent::Grow { by }));
                self.finish_growing(by);
            }
            Some(Intent::Repay { instance }) if self.group.instances.iter().all(|found| found.id != instance) => {
                self.paid(1)
            }
            Some(Intent::Withdraw { by, to }) if self.group.desired <= to => self.paid(by),
            Some(_) if patience_over => self.paid(0),
            _ => {}
        }
    }

    fn paid(&mut self, count: u32) {
        self.record(|ledger| {
            ledger.surge = ledger.surge.saturating_sub(count);
            ledger.intent = None;
        });
    }

    /// Raises the minimum for a moment. Setting desired capacity could undo what the autoscaler has just added.
    pub fn grow(&mut self, by: u32) {
        let Group { min, max, desired, .. } = self.group;
        let to = desired + by;
        self.record(|ledger| {
            ledger.intent = Some(Intent::Grow { by });
            ledger.min = Some(moved(ledger.min, min, to));
            if to > max {
                ledger.max = Some(moved(ledger.max, max, to));
            }
        });
        self.finish_growing(by);
    }

    fn finish_growing(&mut self, by: u32) {
        if let Some(Moved { to, .. }) = self.group.ledger.min {
            self.set_bounds(Some(to), Some(to.max(self.group.max)));
        }
        self.record(|ledger| {
            ledger.surge += by;
            ledger.intent = None;
        });
        self.restore_min();
    }

    /// With `shrink`, the group ends up one smaller, unless it is at its minimum.
    pub fn terminate(&mut self, instance: &str, shrink: bool) {
        // Once the ledger says that it repays, it must, whatever has become the better choice since.
        let shrink = shrink || self.group.ledger.intent == Some(Intent::Repay { instance: instance.to_owned() });
        let decrement = shrink && self.group.desired > self.group.min;
        let repays = shrink && self.group.ledger.surge > 0;
        if repays {
            self.record(|ledger| ledger.intent = Some(Intent::Repay { instance: instance.to_owned() }));
        }
        self.steps.push(GroupChange::Terminate { instance: instance.to_owned(), decrement });
        self.group.instances.retain(|found| found.id != instance);
        self.group.desired -= u32::from(decrement);
        if repays {
            self.paid(1);
        }
    }

    /// Drops surge that a raised minimum has made part of the group.
    pub fn forgive(&mut self) {
        let above_minimum = self.group.desired.saturating_sub(self.group.min);
        self.record(|ledger| ledger.surge = ledger.surge.min(above_minimum));
    }

    /// An autoscaler may use the room that was made for the surge. What it has added above the maximum is owed too.
    pub fn claim_excess(&mut self, declared: Option<u32>) {
        if let Some(Moved { from, .. }) = self.group.ledger.max.filter(|moved| moved.to == self.group.max) {
            let excess = self.group.desired.saturating_sub(declared.unwrap_or(from).max(self.group.min));
            self.record(|ledger| ledger.surge = ledger.surge.max(excess));
        }
    }

    /// Takes back surge that never launched. Only with launches suspended, and none under way.
    pub fn withdraw(&mut self, by: u32) {
        let to = self.group.desired - by;
        self.record(|ledger| ledger.intent = Some(Intent::Withdraw { by, to }));
        self.steps.push(GroupChange::SetDesired(to));
        self.group.desired = to;
        self.paid(by);
    }

    /// A process that someone else suspended is theirs, and is not recorded.
    pub fn suspend(&mut self, process: Process) {
        if !self.group.suspended.contains(&process) {
            self.record(|ledger| {
                if !ledger.suspended.contains(&process) {
                    ledger.suspended.push(process);
                }
            });
            self.steps.push(GroupChange::Suspend(process));
            self.group.suspended.push(process);
        }
    }

    pub fn resume(&mut self, process: Process) {
        if self.group.ledger.suspended.contains(&process) {
            self.steps.push(GroupChange::Resume(process));
            self.group.suspended.retain(|suspended| *suspended != process);
            self.record(|ledger| ledger.suspended.retain(|suspended| *suspended != process));
        }
    }

    pub fn stop_autoscaling(&mut self) {
        if std::mem::take(&mut self.group.autoscaled) {
            self.record(|ledger| ledger.unscaled = true);
            self.steps.push(GroupChange::SetAutoscaled(false));
        }
    }

    /// Undoes what a removal or a shrink did, so that the group can grow again.
    pub fn reopen(&mut self) {
        self.resume(Process::Launch);
        if self.group.ledger.unscaled {
            self.steps.push(GroupChange::SetAutoscaled(true));
            self.record(|ledger| ledger.unscaled = false);
        }
    }

    pub fn lower_min(&mut self, to: u32) {
        let min = self.group.min;
        if min > to {
            self.record(|ledger| ledger.min = Some(moved(ledger.min, min, to)));
            self.set_bounds(Some(to), None);
        }
    }

    /// Only with launches suspended, and no more instances than `to`.
    pub fn lower_max(&mut self, to: u32) {
        let max = self.group.max;
        if max > to {
            self.record(|ledger| ledger.max = Some(moved(ledger.max, max, to)));
            self.set_bounds(None, Some(to));
        }
    }

    pub fn restore_min(&mut self) {
        if let Some(Moved { from, to }) = self.group.ledger.min {
            self.set_bounds((self.group.min == to && from <= self.group.max).then_some(from), None);
            self.record(|ledger| ledger.min = None);
        }
    }

    /// `declared` is the maximum in the deployed template, where that is known. Going below the group's size would
    /// terminate instances, so that is left for later.
    pub fn restore_max(&mut self, declared: Option<u32>) {
        let Some(Moved { from, to }) = self.group.ledger.max else { return };
        // A maximum that was lowered for a stack update may be the stack's own by now.
        let Some(wanted) = declared.or((from <= to).then_some(from)) else { return };
        if self.group.max == to && wanted < self.group.desired.max(self.group.instances.len() as u32) {
            return;
        }
        self.set_bounds(None, (self.group.max == to).then_some(wanted));
        self.record(|ledger| ledger.max = None);
    }
}

/// A bound that is moved twice still goes back to where it began.
fn moved(earlier: Option<Moved>, now: u32, to: u32) -> Moved {
    Moved { from: earlier.filter(|earlier| earlier.to == now).map_or(now, |earlier| earlier.from), to }
}
