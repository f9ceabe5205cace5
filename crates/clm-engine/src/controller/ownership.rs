//! Notices that the state has been lost, and holds the clusters back, since it may have had a halt.

use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::{ClusterId, Lifecycle};
use clm_core::list_briefly;
use clm_core::state::State;
use clm_core::version::Version;
use clm_core::waiting::{Reason, Wait};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::Controller;
use super::known::Known;
use crate::Task;
use crate::ports::Result;
use crate::update::{StateOwner, UpdateRequest};

const STAMPS_AT_ONCE: usize = 8;
const STAMP_TIMEOUT: Duration = Duration::from_secs(30);
const STAMP_RETRY: Duration = Duration::from_secs(60 * 60);

/// Clusters that get their stamps without an update.
#[derive(Default)]
pub struct Stamping {
    pub running: JoinSet<Vec<ClusterId>>,
    not_before: Timestamp,
}

pub struct StateLoss {
    pub wait: Wait,
    /// Otherwise only the clusters that show it wait, since they may have come from another fleet.
    pub holds_all: bool,
}

/// Whether a state other than this one has managed the cluster.
pub fn shows_loss(known: &Known, state: &State) -> bool {
    let is_other = known.stored.ownership.as_ref().is_some_and(|ownership| ownership.state != state.id);
    known.has_foreign_stamp || is_other && state.adopted_at.is_none()
}

impl Controller {
    /// Gives a new state its id. One that is older than stamps, or that the operator vouches for, adopts the clusters.
    pub(super) async fn identify_state(&mut self) -> Result<()> {
        let state_cell = &self.parts.records.state_cell;
        let now = self.parts.clock.now();
        let has_id = !state_cell.state().id.is_empty();
        let adopts = self.must_adopt || !has_id && !state_cell.is_blank();
        if has_id && !adopts {
            return Ok(());
        }
        let identify = |state: &mut State| {
            if !has_id {
                state.id = format!("{:032x}", fastrand::u128(..));
            }
            state.adopted_at = adopts.then_some(now);
            state.scope = self.parts.config.filter.scope();
        };
        state_cell.change(identify).await.map(|()| self.must_adopt = false)
    }

    pub(super) fn owner(&self, version: &str) -> StateOwner {
        let peers = self.fleet.peers.iter().map(|peer| peer.state.id.clone()).collect();
        StateOwner { state_cell: self.parts.records.state_cell.clone(), peers, version: version.to_owned() }
    }

    pub(super) fn loss(&self) -> Option<StateLoss> {
        let state_cell = &self.parts.records.state_cell;
        let state = state_cell.state();
        let lost: Vec<&Known> = self.fleet.clusters.values().filter(|known| shows_loss(known, &state)).collect();
        if lost.is_empty() {
            return None;
        }
        let detail = format!(
            "the state in {} is not the one that has managed {}, which may have had a halt; restore that one, or halt \
             or undo what it held back and then start once with --init-state",
            state_cell.store().location(),
            list_briefly(lost.iter().map(|known| known.cluster.name()))
        );
        let rest = self.fleet.clusters.values().filter(|known| !shows_loss(known, &state));
        let ours = rest.filter(|known| known.stored.ownership.is_some()).count();
        Some(StateLoss { wait: Wait::new(Reason::State, detail), holds_all: lost.len() >= ours })
    }

    /// A cluster that has needed no update yet has no stamp. It gets one as soon as there is a halt to lose.
    pub(super) fn stamp_idle_clusters(&mut self, shutdown: &CancellationToken) {
        let now = self.parts.clock.now();
        let is_due = self.stamping.running.is_empty() && now >= self.stamping.not_before && !self.parts.config.dry_run;
        if !is_due || !self.orders().hold_anything() {
            return;
        }
        let lacks_stamp = |known: &&Known| {
            known.stored.ownership.as_ref().is_none_or(|ownership| !ownership.is_stamped)
                && !known.cluster.status.current_version.is_empty()
                && known.cluster.lifecycle() == Some(Lifecycle::Ready)
                && !known.cluster.is_blocked()
                && !self.jobs.contains_key(&known.cluster.id)
                && self.fleet.head(known).is_ok()
        };
        let request = |known: &Known| {
            let version = &known.cluster.status.current_version;
            let request = self.fleet.request(&self.parts, known, Version::revision_of(version), known.applied());
            UpdateRequest { owner: Some(self.owner(version)), ..request }
        };
        let requests: Vec<UpdateRequest> = self.fleet.clusters.values().filter(lacks_stamp).map(request).collect();
        if requests.is_empty() {
            return;
        }
        self.stamping.not_before = self.parts.clock.after(STAMP_RETRY);
        let parts = self.parts.clone();
        let shutdown = shutdown.clone();
        let stamp = move |request: UpdateRequest| {
            let (parts, mut task) = (parts.clone(), Task::new(parts.clock, shutdown.clone(), Arc::new(())));
            task.is_quiet = true;
            task.fence = parts.fence.clone();
            async move {
                let result = tokio::time::timeout(STAMP_TIMEOUT, parts.provisioner.stamp(&task, &request)).await;
                if let Err(why) = result.unwrap_or(Err("it does not answer".to_owned().into())) {
                    tracing::warn!(cluster = %request.cluster.id, "cannot stamp the cluster: {why}");
                }
                request.cluster.id.clone()
            }
        };
        self.stamping.running.spawn(stream::iter(requests).map(stamp).buffer_unordered(STAMPS_AT_ONCE).collect());
    }
}
