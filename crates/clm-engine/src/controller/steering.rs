//! One turn of the controller: it plans, stores the plan's promotions, and acts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clm_core::cluster::ClusterId;
use clm_core::fleet::{
    self as planner, Decision, FleetDecision, FleetInput, Limits, Lineage, Order, Orders, Peer, Question, StageStates,
    Step,
};
use clm_core::state::State;
use clm_core::version::Revision;
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::{Controller, GRACE_POLLS, PEERS, STATE_STORE};
use crate::ports::Result;

/// How soon to try again when the state cannot be saved.
const SAVE_RETRY: Duration = Duration::from_secs(5);

impl Controller {
    pub(super) fn orders(&self) -> Orders {
        Orders::merged(
            self.parts
                .records
                .state_cell
                .state()
                .orders
                .iter()
                .chain(self.fleet.peers.iter().flat_map(|peer| &peer.state.orders)),
        )
    }

    pub(super) fn with_input<T>(&self, now: Timestamp, use_it: impl FnOnce(&FleetInput) -> T) -> T {
        let unheard = self.problems.get(PEERS).map(|why| Wait::new(Reason::State, why));
        self.with_held_input(now, unheard.as_ref(), use_it)
    }

    /// `hold` is a reason for no cluster to start.
    fn with_held_input<T>(&self, now: Timestamp, hold: Option<&Wait>, use_it: impl FnOnce(&FleetInput) -> T) -> T {
        let config = &self.parts.config;
        let state = self.parts.records.state_cell.state();
        let holds = self.fleet.holds(&self.parts, hold, self.loss().as_ref(), now);
        let logs = self.fleet.clusters.values().filter_map(|known| known.log());
        let edit_logs: Vec<_> = logs.filter(|log| log.last_edit().is_some()).collect();
        let orders = self.orders();
        use_it(&FleetInput {
            policy: &self.policy,
            members: &self.fleet.members(&self.jobs, &holds, &state.stage_states),
            peer_clusters: &self.fleet.peer_clusters(),
            peers: &self
                .fleet
                .peers
                .iter()
                .map(|peer| Peer { stage_states: &peer.state.stage_states, leads: peer.leads })
                .collect::<Vec<_>>(),
            stage_states: &state.stage_states,
            orders: &orders,
            lineage: &Lineage::new(&orders, &self.lookups.answers, &edit_logs),
            gate_results: &self.gate_results,
            limits: Limits {
                workers: config.workers,
                stuck_after: config.stuck_after,
                vacancy_grace: config.interval * GRACE_POLLS,
            },
        })
    }

    /// With the orders that have lapsed, and the open questions. The members are the fleet's clusters, in its order.
    pub(super) fn plan(&self) -> (FleetDecision, Vec<Order>, BTreeSet<Question>) {
        let now = self.parts.clock.now();
        self.with_input(now, |input| {
            (planner::plan(input, now), planner::lapsed(input, now), input.lineage.open_questions())
        })
    }

    async fn store(&mut self, stage_states: StageStates, given: &[Order], lapsed: &[Order]) -> Result<()> {
        let state_cell = self.parts.records.state_cell.clone();
        let scope = self.parts.config.filter.scope();
        let before = state_cell.state();
        let orders = self.orders();
        let head_of = |track: &String| {
            let head = self.fleet.heads.get(track).and_then(|head| head.as_ref().ok()).map(|head| &head.revision);
            Some((track.clone(), head.or(before.heads.get(track))?.clone()))
        };
        let heads: BTreeMap<String, Revision> = stage_states.keys().filter_map(head_of).collect();
        let keeps_orders = given.is_empty() && lapsed.iter().all(|order| !before.orders.contains(order));
        if before.stage_states != stage_states || before.heads != heads || before.scope != scope || !keeps_orders {
            let edit = |state: &mut State| {
                state.stage_states = stage_states;
                state.heads = heads;
                state.scope = scope;
                given.iter().for_each(|order| orders.append(&mut state.orders, order.clone()));
                let dropped = state.orders.extract_if(.., |order| lapsed.contains(order));
                dropped.for_each(|order| tracing::info!("the halt of {} lapses, since nothing has it", order.revision));
            };
            state_cell.change(edit).await?;
        }
        self.record_releases(&before.heads);
        Ok(())
    }

    /// Has the sources delete the revisions that no stage, order or cluster names any more.
    fn prune_revisions(&mut self) {
        while self.pruning.try_join_next().is_some() {}
        if !self.pruning.is_empty() || !std::mem::take(&mut self.is_pruning_due) || self.problems.contains_key(PEERS) {
            return;
        }
        let state = self.parts.records.state_cell.state();
        let mut needed = BTreeSet::from_iter(self.fleet.revisions.keys().cloned());
        needed.extend(self.fleet.heads.values().flatten().map(|head| head.revision.id.clone()));
        for state in [state.as_ref()].into_iter().chain(self.fleet.peers.iter().map(|peer| &peer.state)) {
            needed.extend(state.releases().map(|(_, release)| release.id.clone()));
            needed.extend(state.orders.iter().flat_map(|order| order.before.iter().flatten()).cloned());
        }
        let sources = self.parts.provisioner.sources.clone();
        self.pruning.spawn(async move {
            if let Err(error) = sources.keep_only(needed.iter().map(String::as_str)).await {
                tracing::warn!("cannot delete old revisions: {error}");
            }
        });
    }

    /// Gives the time by which to do so again.
    pub(super) async fn steer(&mut self, shutdown: &CancellationToken) -> Option<Timestamp> {
        self.turn_began = std::time::Instant::now();
        self.handover = Default::default();
        // Until the other controllers are heard, their clusters could be taken for nobody's.
        if !self.fleet.is_listed() || !self.last_polls.contains_key(PEERS) {
            self.publish(&[], Vec::new());
            return None;
        }
        let mut saved = self.identify_state().await;
        if saved.is_ok() {
            saved = self.note_edits(true).await;
        }
        self.release_heads();
        for (id, job) in &mut self.jobs {
            if !self.fleet.clusters.contains_key(id) {
                job.stop("the registry no longer lists the cluster");
            }
            job.refresh();
        }
        let began = self.parts.clock.now();
        let (mut plan, lapsed, questions) = self.plan();
        let parts = self.parts.clone();
        self.start_lookup(questions);
        if saved.is_ok() {
            saved = self.store(plan.stage_states, &plan.orders, &lapsed).await;
        }
        // A plan that halts a release, or moves a cluster to another track, was made without that. So the next one
        // decides what starts.
        let mut is_overtaken = !plan.orders.is_empty();
        if saved.is_ok() {
            plan.orders.into_iter().for_each(|order| _ = self.tell_of(order));
            plan.notices.into_iter().for_each(|notice| self.tell(notice));
            self.start_checks(plan.gate_runs);
            saved = self
                .change_tracks(&parts.records.state_cell.state().stage_states)
                .await
                .map(|moved| is_overtaken |= moved);
        }
        if let Err(error) = &saved {
            let wait = Wait::new(Reason::State, &error.message).until(parts.clock.after(SAVE_RETRY));
            // The places then go to the updates that are under way.
            let now = parts.clock.now();
            plan.decisions = self.with_held_input(now, Some(&wait), |input| planner::plan(input, now).decisions);
        }
        let is_saved = saved.is_ok();
        let loss = self.loss().map(|loss| loss.wait.detail);
        // The lost state may need any of them.
        self.is_pruning_due &=
            loss.is_none() && parts.records.state_cell.state().stage_states.values().any(|it| !it.is_empty());
        self.set_problem(STATE_STORE, saved.err().map(|error| error.message).or(loss));
        let ids: Vec<ClusterId> = self.fleet.clusters.keys().cloned().collect();
        for decision in plan.decisions.iter().filter(|decision| decision.step != Step::Idle) {
            self.act(&ids[decision.member], decision, is_saved && !is_overtaken, shutdown);
        }
        if is_saved && !is_overtaken {
            self.prepare_handover(&ids, &plan.decisions);
            self.stamp_idle_clusters(shutdown);
            self.prune_revisions();
        }
        self.publish(&plan.decisions, plan.reports);
        let again =
            if is_saved { is_overtaken.then(|| parts.clock.now()) } else { Some(parts.clock.after(SAVE_RETRY)) };
        let quiet_ends = Some(self.fleet.quiet_until).filter(|end| *end > began);
        let checks =
            [self.tell_of_blocks(), self.start_early_checks(), self.watch_pools(shutdown), self.watch_drift(shutdown)];
        [plan.wake_at, again, quiet_ends].into_iter().chain(checks).flatten().min()
    }

    fn act(&mut self, id: &ClusterId, decision: &Decision, may_start: bool, shutdown: &CancellationToken) {
        if let Some(job) = self.jobs.get(id).filter(|job| job.update.is_some() && decision.gets_place) {
            job.task.grant_place();
        }
        match (&decision.step, self.jobs.get_mut(id)) {
            (Step::Start, None) if may_start => self.start_update(id, decision, shutdown),
            // The update that follows inherits whatever is not yet cleaned up.
            (Step::Start, Some(clean_up)) => clean_up.stop("an update is due"),
            (Step::Preempt, Some(job)) => job.preempt(decision),
            (Step::WindDown, Some(job)) => job.wind_down(),
            (Step::Stop(wait), Some(job)) if job.update.is_some() => job.stop(&wait.detail),
            (Step::Stop(wait) | Step::Wait(wait), None)
                if !matches!(wait.reason, Reason::Worker | Reason::Registry) =>
            {
                self.start_clean_up(id, shutdown)
            }
            _ => {}
        }
    }
}
