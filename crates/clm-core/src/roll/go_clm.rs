//! The Go CLM's strategy `clc` without `clm-agent`: old nodes are only marked, and Zalando's in-cluster
//! cluster-lifecycle-controller replaces them.

use jiff::Timestamp;

use super::{Outcome, PoolContext};
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};

/// The fewest old nodes so far, and since when.
#[derive(Debug, Default)]
pub struct Delegation(Option<(u32, Timestamp)>);

impl Delegation {
    /// The other controller has `drain_timeout` for each node.
    pub fn await_replacement(&mut self, old: u32, context: &PoolContext, alarm: &mut Alarm) -> Outcome {
        self.0.take_if(|(fewest, _)| old < *fewest);
        let (_, since) = *self.0.get_or_insert((old, alarm.now));
        let deadline = time::after(since, context.drain.timeout);
        let detail = format!("{old} old nodes are marked for replacement");
        if alarm.reached(deadline) {
            Outcome::Failed(format!("no progress in {}: {detail}", time::show(context.drain.timeout)))
        } else {
            Outcome::Waiting(Wait::new(Reason::Delegated, detail).until(deadline))
        }
    }
}
