//! Makes releases of what the polls bring: notes the registry's edits, and joins them with each track's head.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clm_core::cluster::{ClusterId, Lifecycle};
use clm_core::edits::EditLog;
use clm_core::fleet::{self, Head, StageStates};
use clm_core::state::ClusterState;
use clm_core::time;
use jiff::Timestamp;

use super::Controller;
use super::known::{Known, track_at};
use crate::ports::Result;

/// The time of the newest registry edit, which the controllers of a fleet come to agree on.
#[derive(Default)]
pub struct EditClock {
    /// What the heads have.
    latest: Option<Timestamp>,
    /// A later one that another controller has seen, and when that was heard of.
    heard: Option<(Timestamp, Timestamp)>,
}

impl EditClock {
    /// True if it is news.
    pub fn hear(&mut self, edited: Option<Timestamp>, now: Timestamp) -> bool {
        let is_news = edited > self.latest.max(self.heard.map(|(edited, _)| edited));
        if is_news && let Some(edited) = edited {
            self.heard = Some((edited, now));
        }
        is_news
    }

    /// Only a listing that began afterwards is sure to show what that edit did to this controller's clusters.
    pub fn listed(&mut self, began: Timestamp) {
        self.latest = self.latest.max(self.heard.take_if(|(_, at)| *at <= began).map(|(edited, _)| edited));
    }

    fn next(&self, now: Timestamp) -> Timestamp {
        let last = self.latest.max(self.heard.map(|(edited, _)| edited));
        last.map_or(now, |last| now.max(time::after(last, Duration::from_nanos(1))))
    }
}

impl Controller {
    /// Until it succeeds, releases have each record as it was before.
    pub(super) async fn note_edits(&mut self, starts_logs: bool) -> Result<()> {
        let parts = self.parts.clone();
        let is_due = |known: &Known| {
            let has_news = !known.is_noted || !known.kept_pools.is_empty() && known.may_remove_pools(&parts);
            has_news && known.fault.is_none() && (starts_logs || known.stored.registry.is_some())
        };
        let due: Vec<ClusterId> =
            self.fleet.clusters.iter().filter(|(_, known)| is_due(known)).map(|(id, _)| id.clone()).collect();
        if due.is_empty() {
            return Ok(());
        }
        self.catch_up_edit_clock();
        let at = self.edit_clock.next(parts.clock.now());
        let in_use = self.edits_in_use();
        let note = |id: &ClusterId, stored: &mut ClusterState| {
            let known = &self.fleet.clusters[id];
            // There is nothing to protect in a cluster that has never been updated.
            let is_new = known.cluster.lifecycle() == Some(Lifecycle::Requested)
                || known.cluster.status.current_version.is_empty();
            if !is_new && let Some(log) = &mut stored.registry {
                log.note(&known.cluster, known.may_remove_pools(&parts), at);
                log.compact(&in_use);
            } else {
                stored.registry = Some(EditLog::new(&known.cluster));
            }
        };
        parts.records.state_cell.change_clusters(&due, note).await?;
        for id in &due {
            let Some(known) = self.fleet.clusters.get_mut(id) else { continue };
            known.reread(&parts);
            known.is_noted = true;
        }
        self.fleet.forget_accounts();
        Ok(())
    }

    fn edits_in_use(&self) -> BTreeSet<Option<Timestamp>> {
        let state = self.parts.records.state_cell.state();
        let states = [state.as_ref()].into_iter().chain(self.fleet.peers.iter().map(|peer| &peer.state));
        states.flat_map(|state| state.releases()).map(|(_, release)| release.edited).collect()
    }

    fn catch_up_edit_clock(&mut self) {
        let state = self.parts.records.state_cell.state();
        let logged = self.fleet.clusters.values().map(|known| known.stored.registry.as_ref()?.last_edit());
        let stored = state.heads.values().map(|head| head.edited);
        self.edit_clock.latest = logged.chain(stored).fold(self.edit_clock.latest, Option::max);
    }

    pub(super) fn release_heads(&mut self) {
        self.catch_up_edit_clock();
        let state = self.parts.records.state_cell.state();
        let mut known = BTreeMap::<&str, Vec<_>>::new();
        for state in [state.as_ref()].into_iter().chain(self.fleet.peers.iter().map(|peer| &peer.state)) {
            state.releases().for_each(|(track, release)| known.entry(track).or_default().push(release));
        }
        for (track, head) in &mut self.fleet.heads {
            let Ok(Head { revision, .. }) = head else { continue };
            let known = known.get(track.as_str()).into_iter().flatten().copied();
            *revision = fleet::release(revision, self.edit_clock.latest, known);
        }
    }

    /// Moves the clusters whose stages have admitted a change of their channel. A channel that is gone admits nothing,
    /// and so is left at once. True if any has moved.
    pub(super) async fn change_tracks(&mut self, stage_states: &StageStates) -> Result<bool> {
        let parts = self.parts.clone();
        let stage_of = |known: &Known| Some(&self.policy.stages[self.policy.stage_of(&known.cluster)?].name);
        let admitted = |known: &Known| {
            let log = known.log()?;
            if !known.may_change_track {
                return None;
            }
            let edited = match self.fleet.heads.get(&known.track)? {
                Ok(_) => stage_states.get(&known.track)?.get(stage_of(known)?)?.target.as_ref()?.edited,
                Err(_) => log.last_edit(),
            };
            track_at(&parts, log, edited).is_ok_and(|track| track != known.track).then_some(edited)
        };
        let moves: BTreeMap<ClusterId, Option<Timestamp>> =
            self.fleet.clusters.iter().filter_map(|(id, known)| Some((id.clone(), admitted(known)?))).collect();
        if moves.is_empty() {
            return Ok(false);
        }
        let track_and_stage = |known: &Known| Some((known.track.clone(), stage_of(known)?.clone()));
        let (leaving, staying): (Vec<_>, Vec<_>) =
            self.fleet.clusters.iter().partition(|(id, _)| moves.contains_key(id));
        let [left, kept]: [BTreeSet<_>; 2] = [leaving, staying]
            .map(|clusters| clusters.into_iter().filter_map(|(_, known)| track_and_stage(known)).collect());

        let state_cell = &parts.records.state_cell;
        let ids = Vec::from_iter(moves.keys().cloned());
        let settle =
            |id: &ClusterId, it: &mut ClusterState| it.registry.iter_mut().for_each(|log| log.settle(moves[id]));
        state_cell.change_clusters(&ids, settle).await?;
        self.fleet.reread(&parts, &ids);
        // Otherwise the next stage would wait for these stages as if the registry had been cut off.
        let drop_stages = |state: &mut clm_core::state::State| {
            for (track, stage) in left.difference(&kept) {
                state.stage_states.get_mut(track).map(|stage_states| stage_states.remove(stage));
            }
        };
        state_cell.change(drop_stages).await.map(|()| true)
    }
}
