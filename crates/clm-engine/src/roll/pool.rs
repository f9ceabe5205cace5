//! What the roll loop needs of one pool. A backend provides it.

use std::collections::BTreeMap;

use async_trait::async_trait;
use clm_core::roll::{NodeIndex, PoolPlanner, PoolRoll};

use crate::{TaskError, ports};

/// Which pools a pool may roll beside. The batches go in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Batch {
    Together,
    /// Those that `clm-agent` drains.
    ByAgent,
    /// It may have only one machine to spare.
    Alone,
}

/// A pool that is ready to be rolled.
pub struct OpenPool<'a> {
    pub state: PoolRoll,
    pub batch: Batch,
    pub machines: Box<dyn Machines + 'a>,
}

/// The I/O of one pool's roll. After an error that is not permanent, the roll observes and plans again.
#[async_trait]
pub trait Machines: Send + Sync {
    fn planner(&mut self) -> &mut dyn PoolPlanner;
    /// Gives the planner a new reading. True if it differs from the last.
    async fn observe(&mut self) -> Result<bool, TaskError>;

    /// Makes the planner's changes that come before the patches to the Nodes.
    async fn before_patches(&mut self, _nodes: &NodeIndex) -> Result<(), TaskError> {
        Ok(())
    }

    /// Makes those that come after them.
    async fn after_patches(&mut self, _nodes: &NodeIndex) -> Result<(), TaskError> {
        Ok(())
    }

    /// What a person needs in order to understand why the roll has failed, such as a log.
    async fn evidence(&self) -> Vec<String> {
        Vec::new()
    }

    /// The zones that are not simply available, each with its state.
    async fn sick_zones(&self) -> ports::Result<BTreeMap<String, String>> {
        Ok(BTreeMap::new())
    }
}
