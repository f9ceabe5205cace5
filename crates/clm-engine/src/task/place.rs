//! An update's place among the `--concurrent-updates`.
//!
//! An update that cannot go on leaves its place, so that other clusters get their turn. It takes the place back before
//! it next disrupts its cluster. Without a controller, a task always has its place.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use clm_core::fleet::Place;
use clm_core::time;
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;
use tokio::sync::Notify;

use super::{Task, TaskError};
use crate::status::Phase;

/// How long an update that has changed nothing yet keeps its place while a call is unanswered.
const FIRST_ANSWER: Duration = Duration::from_millis(1500);
/// How long one that is halfway keeps it while calls fail. An API server is often away for a moment during a roll.
const OUTAGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct PlaceSignals {
    /// Wakes the controller.
    pub controller: Option<Arc<Notify>>,
    granted: Notify,
}

impl Task {
    pub fn place(&self) -> Place {
        self.progress.with(|progress| progress.place)
    }

    /// True if the place was `from`.
    fn move_place(&self, from: Place, to: Place) -> bool {
        let Some(controller) = &self.place_signals.controller else { return false };
        if self.place() != from {
            return false;
        }
        self.progress.with(|progress| progress.place = to);
        controller.notify_one();
        true
    }

    pub fn leave_place(&self, why: impl Display) {
        if self.move_place(Place::Held, Place::Left) {
            tracing::debug!("other clusters may go ahead: {}", self.mask(&why.to_string()));
        }
    }

    /// For calls that have been failing since then.
    pub fn leave_place_if_failing(&self, since: Timestamp, why: impl Display) {
        if !self.is_halfway() || time::between(since, self.clock.now()) >= OUTAGE {
            self.leave_place(why);
        }
    }

    pub fn is_halfway(&self) -> bool {
        self.progress.with(|progress| progress.phase != Phase::Render)
    }

    /// Awaits a call, and leaves the place if the cluster seems to be dead.
    pub async fn await_answer<T>(&self, call: impl Future<Output = T>) -> T {
        tokio::pin!(call);
        match tokio::time::timeout(if self.is_halfway() { OUTAGE } else { FIRST_ANSWER }, &mut call).await {
            Ok(answer) => answer,
            Err(_) => {
                self.leave_place("it does not answer");
                call.await
            }
        }
    }

    /// True if it has its place. If not, it asks for it.
    pub fn claim_place(&self) -> bool {
        self.move_place(Place::Left, Place::Wanted);
        self.place() == Place::Held
    }

    pub(crate) fn grant_place(&self) {
        self.progress.with(|progress| (progress.place, progress.place_since) = (Place::Held, self.clock.now()));
        self.place_signals.granted.notify_waiters();
    }

    /// Ends once it has its place, without asking for it.
    pub async fn place_is_held(&self) {
        let granted = self.place_signals.granted.notified();
        if self.place() != Place::Held {
            granted.await;
        }
    }

    /// True if it had to wait, so that what it had read may be outdated.
    pub async fn take_place(&self) -> Result<bool, TaskError> {
        if self.claim_place() {
            return Ok(false);
        }
        self.waiting(Wait::new(Reason::Worker, "it had let other clusters go ahead, and waits for its turn"));
        self.abortable(self.place_is_held()).await?;
        self.progress.with(|progress| (progress.waiting, progress.last_step) = (None, self.clock.now()));
        Ok(true)
    }
}
