//! Reads what a roll checks before a wave: the state of the zones, and the cluster's health.

use std::sync::Mutex;
use std::time::Duration;

use clm_core::roll::health::{Baseline, Checkup, FRESH, Wave};
use clm_core::roll::{HeldBack, PoolDecision};
use clm_core::waiting::Wait;
use clm_core::{list_briefly, time};
use jiff::Timestamp;

use crate::pools::Machines;
use crate::ports::ClusterApi;
use crate::{Task, TaskError, lock};

/// Zones are also looked at between waves, since one drain can take days.
const ZONE_POLL: Duration = Duration::from_secs(60);

/// It outlasts an attempt, so that a retry does not take damage for normal.
pub type HealthMemory = Mutex<Baseline>;

#[derive(Default)]
pub struct Checks {
    zones_seen: Option<Timestamp>,
    checkup: Checkup,
}

impl Checks {
    pub fn next_look(&self) -> Option<Timestamp> {
        self.checkup.next_look()
    }

    /// A sick zone fails the roll.
    pub async fn zones(
        &mut self,
        task: &Task,
        machines: &[Box<dyn Machines + '_>],
        decisions: &[PoolDecision],
    ) -> Result<(), TaskError> {
        let now = task.clock.now();
        let is_about_to_begin = decisions.iter().any(|decision| decision.held_back != HeldBack::Nothing);
        let pause = if is_about_to_begin { FRESH } else { ZONE_POLL };
        let Some(at) = decisions.iter().position(|decision| !decision.zones.is_empty()) else { return Ok(()) };
        if self.zones_seen.is_some_and(|seen| time::between(seen, now) < pause) {
            return Ok(());
        }
        let mut sick = task.read("read the state of the zones", || machines[at].sick_zones()).await?;
        sick.retain(|zone, _| decisions.iter().any(|decision| decision.zones.contains(zone)));
        if !sick.is_empty() {
            let states = list_briefly(sick.iter().map(|(zone, state)| format!("{zone} is {state}")));
            return Err(format!("the roll has stopped, because zone {states}").into());
        }
        self.zones_seen = Some(now);
        Ok(())
    }

    /// Why no drain may begin now. Ill health that lasts fails the roll.
    pub async fn health(
        &mut self,
        task: &Task,
        api: &dyn ClusterApi,
        memory: &HealthMemory,
        wave: &Wave<'_>,
    ) -> Result<Option<Wait>, TaskError> {
        let now = task.clock.now();
        if self.checkup.is_due(wave, &lock(memory), now) {
            let illness = match task.abortable(api.ping()).await? {
                Err(error) => Some(format!("the API server is not ready: {error}")),
                Ok(()) => {
                    let budgets = task.read("list the disruption budgets", || api.budgets(None)).await?;
                    lock(memory).regression(&wave.staying, &budgets)
                }
            };
            self.checkup.record(illness, now);
        }
        Ok(self.checkup.hold(wave, now)?)
    }
}
