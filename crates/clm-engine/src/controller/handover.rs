//! Passes a free worker to the next cluster in the queue, without planning again.
//!
//! A plan costs in proportion to the fleet, so one after each update would make a rollout cost its square. An update
//! that has ended as expected changes nothing for the clusters that only wait for a worker.

use std::collections::VecDeque;
use std::time::Duration;

use clm_core::cluster::ClusterId;
use clm_core::fleet::{Decision, Place, Step};
use clm_core::waiting::Reason;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::Controller;

/// However large the fleet, a rollout is planned about this often. A small fleet is planned after every update.
const PLANS_PER_ROLLOUT: usize = 50;
/// How far the status may lag, for each cluster of the fleet.
const LAG_PER_CLUSTER: Duration = Duration::from_millis(1);

/// The start of the last plan's queue. Any other news ends it.
#[derive(Default)]
pub struct Handover {
    queue: VecDeque<(ClusterId, Decision)>,
}

impl Controller {
    /// `ids` has the plan's members.
    pub(super) fn prepare_handover(&mut self, ids: &[ClusterId], decisions: &[Decision]) {
        let is_queued = |decision: &&Decision| matches!(&decision.step, Step::Wait(wait) if matches!(wait.reason, Reason::Worker | Reason::Concurrency));
        let queue = decisions.iter().filter(is_queued).take((ids.len() / PLANS_PER_ROLLOUT).saturating_sub(1));
        self.handover.queue = queue.map(|decision| (ids[decision.member].clone(), decision.clone())).collect();
    }

    /// For a worker that an update in this stage has given back. If it is handed over, gives the time of the next plan.
    pub(super) fn hand_over(&mut self, stage: &str, shutdown: &CancellationToken) -> Option<Timestamp> {
        // Within one stage, the exchange keeps to its limit too.
        let (id, decision) = self.handover.queue.pop_front_if(|(_, next)| next.stage == stage)?;
        if self.jobs.contains_key(&id) || self.jobs.values().any(|job| job.task.place() == Place::Wanted) {
            return None;
        }
        self.start_update(&id, &decision, shutdown);
        Some(self.parts.clock.after(LAG_PER_CLUSTER * self.fleet.clusters.len() as u32))
    }
}
