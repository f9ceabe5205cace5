//! Clusters' statuses: in the registry if it can hold them, else in the state store.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use clm_core::cluster::{Cluster, ClusterId};
use clm_core::registry::Listing;
use clm_core::state::{ClusterState, Record};

use crate::ports::{Registry, Result};
use crate::{StateCell, lock};

pub struct Records {
    pub registry: Arc<dyn Registry>,
    pub state_cell: Arc<StateCell>,
    written: Mutex<Written>,
}

/// A listing that began before one of our writes may not show it.
#[derive(Default)]
struct Written {
    count: u64,
    last: BTreeMap<ClusterId, (u64, Record)>,
}

/// When a listing began, in terms of our own writes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Moment(u64);

impl Records {
    pub fn new(registry: Arc<dyn Registry>, state_cell: Arc<StateCell>) -> Self {
        Self { registry, state_cell, written: Mutex::default() }
    }

    pub async fn list(&self) -> Result<(Listing, Moment)> {
        let moment = Moment(lock(&self.written).count);
        Ok((self.registry.list().await?, moment))
    }

    /// What has been written that a listing does not show.
    pub fn newer(&self, id: &ClusterId, listed: Moment) -> Option<Record> {
        match self.registry.writer() {
            None => self.state_cell.cluster(id).record.clone(),
            Some(_) => lock(&self.written)
                .last
                .get(id)
                .filter(|(count, _)| *count > listed.0)
                .map(|(_, record)| record.clone()),
        }
    }

    pub fn overlay(&self, cluster: &mut Cluster, listed: Moment) {
        if let Some(record) = self.newer(&cluster.id, listed) {
            record.overlay(cluster);
        }
    }

    /// Without a transition, an earlier one goes on holding. `also` changes the rest of the cluster's state.
    pub async fn write(&self, id: &ClusterId, record: &Record, also: impl Fn(&mut ClusterState)) -> Result<()> {
        let merged = |before: Option<&Record>| Record {
            lifecycle: record.lifecycle.clone().or_else(|| before?.lifecycle.clone()),
            status: record.status.clone(),
        };
        let Some(writer) = self.registry.writer() else {
            let edit = |stored: &mut ClusterState| {
                stored.record = Some(merged(stored.record.as_ref()));
                also(stored);
            };
            return self.state_cell.change_cluster(id, edit).await;
        };
        writer.write_status(id, record).await?;
        {
            let mut written = lock(&self.written);
            written.count += 1;
            let entry = (written.count, merged(written.last.get(id).map(|(_, record)| record)));
            written.last.insert(id.clone(), entry);
        }
        self.state_cell.change_cluster(id, also).await
    }
}
