//! The events that the metrics count.

use std::time::Duration;

use clm_core::history::Ending;
use serde::Serialize;

use super::progress::Phase;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EvictionOutcome {
    Accepted,
    Gone,
    Refused,
    Failed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MetricEvent {
    Update {
        ending: Ending,
        took: Duration,
    },
    Phase {
        phase: Phase,
        took: Duration,
    },
    Eviction(EvictionOutcome),
    /// From the start of its node's drain until its eviction was accepted.
    Evicted {
        took: Duration,
    },
    Forced,
    Terminated,
}

pub trait Observer: Send + Sync {
    fn note(&self, event: MetricEvent);

    fn phase_ended(&self, _phase: Phase, _ending: Ending) {}
}

impl Observer for () {
    fn note(&self, _: MetricEvent) {}
}
