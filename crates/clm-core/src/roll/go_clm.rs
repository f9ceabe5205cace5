//! The Go CLM's strategy `clc` without `clm-agent`: old nodes are only marked, and Zalando's in-cluster
//! cluster-lifecycle-controller replaces them.

use jiff::Timestamp;

use super::{Outcome, PoolContext};
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};

#[derive(Debug, Default)]
pub struct Delegation {
    progress: Option<Progress>,
}

/// The fewest old nodes so far, and since when.
#[derive(Debug)]
struct Progress {
    fewest_old: u32,
    since: Timestamp,
}

impl Delegation {
    /// The other controller has `drain_timeout` for each node.
    pub fn await_replacement(&mut self, old: u32, context: &PoolContext, alarm: &mut Alarm) -> Outcome {
        self.progress.take_if(|progress| old < progress.fewest_old);
        let progress = self.progress.get_or_insert(Progress { fewest_old: old, since: alarm.now });
        let deadline = time::after(progress.since, context.drain.timeout);
        let detail = format!("{old} old nodes are marked for replacement");
        if alarm.reached(deadline) {
            Outcome::Failed(format!("no progress in {}: {detail}", time::show(context.drain.timeout)))
        } else {
            Outcome::Waiting(Wait::new(Reason::Delegated, detail).until(deadline))
        }
    }
}
