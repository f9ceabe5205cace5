//! Reads what a roll checks before a wave: the state of the zones, and the cluster's health.

use clm_core::roll::PoolDecision;
use clm_core::roll::health::{Checkup, Wave, ZoneCheck};
use clm_core::waiting::Wait;
use jiff::Timestamp;

use super::Machines;
use crate::ports::ClusterApi;
use crate::update::HealthMemory;
use crate::{Task, TaskError, lock};

#[derive(Default)]
pub struct Checks {
    zones: ZoneCheck,
    checkup: Checkup,
}

impl Checks {
    pub fn next_look(&self) -> Option<Timestamp> {
        self.checkup.next_look()
    }

    /// No wave is to begin, so there is no next look. One that stayed due would keep the roll from ever sleeping.
    pub fn rest(&mut self) {
        self.checkup = Checkup::default();
    }

    /// A sick zone fails the roll.
    pub async fn zones(
        &mut self,
        task: &Task,
        machines: &[Box<dyn Machines + '_>],
        decisions: &[PoolDecision],
    ) -> Result<(), TaskError> {
        let now = task.clock.now();
        let Some(pool) = self.zones.pool_to_ask(decisions, now) else { return Ok(()) };
        let sick = task.read("read the state of the zones", || machines[pool].sick_zones()).await?;
        Ok(self.zones.judge(sick, decisions, now)?)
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
