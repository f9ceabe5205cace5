//! The daemon: polls, asks the fleet planner what to do, and starts and stops the work.

mod checks;
mod config;
mod control_channel;
mod fleet;
mod history;
mod job;
mod orders;
mod polls;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::ClusterId;
use clm_core::fleet::{
    self as planner, Decision, FleetDecision, FleetInput, GateResult, GateRun, Limits, Lineage, Order, Orders, Peer,
    Question, StageStates, Step,
};
use clm_core::policy::Policy;
use clm_core::state::State;
use clm_core::version::Version;
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;

use crate::ports::{Error, Result};
use crate::status::Snapshot;
pub use config::{Config, Filter, Parts};
pub use control_channel::{ControlChannel, Handle, Refusal};
use fleet::Fleet;
use job::{Done, Job};
use polls::News;
pub use polls::Trigger;

/// How soon to try again when the state cannot be saved.
const SAVE_RETRY: Duration = Duration::from_secs(5);
/// A request of the process before this one may still be on its way. Landing later, it would undo this one's books.
const LANDING_TIME: Duration = Duration::from_secs(5);
/// Polls in a row that must agree before a cluster or a pool counts as gone from the registry.
pub const GRACE_POLLS: u32 = 3;

pub struct Controller {
    parts: Arc<Parts>,
    control: ControlChannel,
    /// The last one that could be read.
    policy: Policy,
    fleet: Fleet,
    jobs: BTreeMap<ClusterId, Job>,
    running: JoinSet<Done>,
    running_gates: Vec<(GateRun, AbortHandle)>,
    checks: JoinSet<GateResult>,
    gate_results: Vec<GateResult>,
    lookups: history::Lookups,
    notices: JoinSet<()>,
    problems: BTreeMap<&'static str, String>,
    last_polls: BTreeMap<&'static str, Timestamp>,
    is_ready: bool,
    /// In real time, whatever the clock.
    turn_began: std::time::Instant,
}

impl Controller {
    /// Fails if the policy cannot be read, since there is no good one to go on with.
    pub async fn new(parts: Parts, control: ControlChannel) -> Result<Self> {
        let policy = match &parts.policy {
            Some(source) => source.policy().await?,
            None => Policy::default(),
        };
        let (fleet, jobs, running, running_gates, checks, gate_results, notices, problems, last_polls) =
            Default::default();
        Ok(Self {
            parts: Arc::new(parts),
            control,
            policy,
            fleet,
            jobs,
            running,
            running_gates,
            checks,
            gate_results,
            lookups: history::Lookups::default(),
            notices,
            problems,
            last_polls,
            is_ready: false,
            turn_began: std::time::Instant::now(),
        })
    }

    /// On `shutdown`, work stops where it is and its marks stay, for the next process to carry on from. Dropping the
    /// future does the same, without letting requests finish.
    pub async fn run(mut self, shutdown: CancellationToken) {
        self.fleet.quiet_until = self.parts.clock.after(LANDING_TIME);
        let ((sender, mut news), mut commands) = (mpsc::channel(4), self.control.commands.clone().lock_owned().await);
        let mut polls = polls::start(&self.parts, &self.control.handle().trigger, sender);
        while self.parts.fence.is_open() {
            let wake_at = self.steer(&shutdown).await;
            tokio::select! {
                biased;
                () = shutdown.cancelled() => break,
                Some(command_request) = commands.recv() => self.hear(command_request).await,
                Some(Ok(done)) = self.running.join_next() => self.finish(done),
                Some(result) = self.checks.join_next() => result.into_iter().for_each(|result| self.accept(result)),
                Some(Ok(found)) = self.lookups.running.join_next() => self.finish_lookup(found),
                Some(news) = news.recv() => self.learn(news),
                () = self.parts.clock.sleep_until(wake_at) => {}
            }
            while let Some(Ok(done)) = self.running.try_join_next() {
                self.finish(done);
            }
        }
        tokio::join!(polls.shutdown(), self.checks.shutdown(), self.running.join_all());
    }

    /// What it would do at the time of its clock. It reads everything once, and starts and stores nothing.
    pub async fn schedule(mut self) -> Result<Arc<Snapshot>> {
        let parts = self.parts.clone();
        let (listed, wanted) = polls::registry(&parts).await;
        let refreshed = parts.provisioner.sources.refresh().await.err();
        let (heads, _) = polls::Channels::default().resolve(&parts, wanted.unwrap_or_default(), refreshed).await;
        for news in [listed, heads, polls::peers(parts.records.state_cell.store().peers().await)] {
            if let (_, Some(error)) = self.absorb(news) {
                return Err(error);
            }
        }
        let now = parts.clock.now();
        let plan = self.with_history(now, |view| planner::plan(view, now)).await?;
        self.publish(&plan.decisions, plan.reports);
        Ok(self.control.status.borrow().clone())
    }

    fn set_problem(&mut self, part: &'static str, problem: Option<String>) {
        let before = match problem.clone() {
            Some(problem) => self.problems.insert(part, problem),
            None => self.problems.remove(part),
        };
        match problem {
            problem if problem == before => {}
            Some(problem) => tracing::error!("{problem}"),
            None => tracing::info!("the problem with the {part} is over"),
        }
    }

    fn learn(&mut self, news: News) {
        let (part, error) = self.absorb(news);
        self.set_problem(part, error.map(|error| error.message));
    }

    /// Gives the part that the news is of, and what is wrong with it.
    fn absorb(&mut self, news: News) -> (&'static str, Option<Error>) {
        let (part, result) = match news {
            News::Registry(listed) => {
                self.fleet.is_stale = listed.is_err();
                (
                    "registry",
                    listed
                        .map(|listed| self.fleet.relist(&self.parts, listed))
                        .map_err(|error| error.during("cannot read the registry")),
                )
            }
            News::Policy(policy) => (
                "policy",
                policy
                    .map(|policy| self.policy = policy)
                    .map_err(|error| error.during("the last good rollout policy stays in force")),
            ),
            News::Peers(peers) => ("peers", peers.map(|peers| self.fleet.peers = peers)),
            News::Heads { heads, revisions, error } => {
                self.fleet.heads.extend(heads);
                self.fleet.revisions.retain(|id, _| {
                    self.jobs
                        .values()
                        .any(|job| job.update.as_ref().is_some_and(|update| update.version.revision == *id))
                        || self
                            .fleet
                            .clusters
                            .values()
                            .any(|known| Version::revision_of(&known.cluster.status.current_version) == id)
                });
                self.fleet.revisions.extend(revisions);
                ("channel", error.map_or(Ok(()), Err))
            }
        };
        self.last_polls.extend(result.is_ok().then_some((part, self.parts.clock.now())));
        (part, result.err())
    }

    fn orders(&self) -> Orders {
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

    /// The state may have held a halt.
    fn lost_state(&self) -> Option<Wait> {
        let Parts { records: crate::Records { state_cell, .. }, config, .. } = self.parts.as_ref();
        let is_lost = !self.policy.implicit && state_cell.is_blank() && !config.init_state && self.fleet.has_versions();
        let advice = "although the fleet has versions; restore it, or start once with --init-state if it held no halt";
        is_lost
            .then(|| Wait::new(Reason::State, format!("there is no state in {}, {advice}", state_cell.store().place())))
    }

    fn with_view<T>(&self, now: Timestamp, use_it: impl FnOnce(&FleetInput) -> T) -> T {
        let (config, state) = (&self.parts.config, self.parts.records.state_cell.state());
        let unheard = self.problems.get("peers").cloned();
        let holds = self.fleet.holds(
            &self.parts,
            self.lost_state().or(unheard.map(|why| Wait::new(Reason::State, why))).as_ref(),
            now,
        );
        let orders = self.orders();
        use_it(&FleetInput {
            policy: &self.policy,
            members: &self.fleet.members(&self.jobs, &holds, &state.lanes),
            peer_clusters: &self.fleet.peer_clusters(),
            peers: &self
                .fleet
                .peers
                .iter()
                .map(|peer| Peer { lanes: &peer.state.lanes, leads: peer.leads })
                .collect::<Vec<_>>(),
            lanes: &state.lanes,
            orders: &orders,
            lineage: &Lineage::new(&orders, &self.lookups.answers),
            gate_results: &self.gate_results,
            limits: Limits {
                workers: config.workers,
                stuck_after: config.stuck_after,
                vacancy_grace: config.interval * GRACE_POLLS,
            },
        })
    }

    /// With the orders that have lapsed, and the open questions. The members are the fleet's clusters, in its order.
    fn plan(&self) -> (FleetDecision, Vec<Order>, BTreeSet<Question>) {
        let now = self.parts.clock.now();
        self.with_view(now, |view| {
            (planner::plan(view, now), planner::lapsed(view, now), view.lineage.open_questions())
        })
    }

    /// The state of a large fleet takes long to copy, so that is done only if there is something to store.
    async fn store(&self, lanes: StageStates, given: &[Order], lapsed: &[Order]) -> Result<()> {
        let (state_cell, scope) = (&self.parts.records.state_cell, self.parts.config.filter.scope());
        let before = state_cell.state();
        let keeps_orders = given.is_empty() && lapsed.iter().all(|order| !before.orders.contains(order));
        if before.lanes == lanes && before.scope == scope && keeps_orders && !state_cell.is_blank() {
            return Ok(());
        }
        let orders = self.orders();
        let edit = |state: &mut State| {
            (state.lanes, state.scope) = (lanes, scope);
            given.iter().for_each(|order| orders.append(&mut state.orders, order.clone()));
            let dropped = state.orders.extract_if(.., |order| lapsed.contains(order));
            dropped.for_each(|order| tracing::info!("the halt of {} lapses, since nothing has it", order.revision));
        };
        state_cell.change(edit).await
    }

    /// Plans, stores the plan's promotions, and acts. Gives the time by which to do so again.
    async fn steer(&mut self, shutdown: &CancellationToken) -> Option<Timestamp> {
        self.turn_began = std::time::Instant::now();
        // Until the other controllers are heard, their clusters could be taken for nobody's.
        if !self.fleet.is_listed() || !self.last_polls.contains_key("peers") {
            self.publish(&[], Vec::new());
            return None;
        }
        for (id, job) in &mut self.jobs {
            if !self.fleet.clusters.contains_key(id) {
                job.stop("the registry no longer lists the cluster");
            }
            job.refresh();
        }
        let began = self.parts.clock.now();
        let ((mut plan, lapsed, questions), parts) = (self.plan(), self.parts.clone());
        self.start_lookup(questions);
        let fault = match self.lost_state() {
            Some(wait) => Some(wait.detail),
            // An empty first listing must not pass a lost state off as a new one.
            None if self.fleet.clusters.is_empty() && parts.records.state_cell.is_blank() => None,
            None => self.store(plan.lanes, &plan.orders, &lapsed).await.err().map(|error| error.message),
        };
        let (is_saved, is_overtaken) = (fault.is_none(), !plan.orders.is_empty());
        if let Some(fault) = &fault {
            let wait = Wait::new(Reason::State, fault).until(parts.clock.after(SAVE_RETRY));
            let starts = plan.decisions.iter_mut().filter(|decision| decision.step == Step::Start);
            starts.for_each(|decision| decision.step = Step::Wait(wait.clone()));
        }
        self.set_problem("state store", fault);
        if is_saved {
            plan.orders.into_iter().for_each(|order| _ = self.tell_of(order));
            plan.notices.into_iter().for_each(|notice| self.tell(notice));
            self.start_checks(plan.gate_runs);
        }
        // A plan that halts a revision was made without that halt, so the next one decides what starts.
        let members: Vec<_> = self.fleet.clusters.values().map(|known| known.cluster.clone()).collect();
        for decision in plan.decisions.iter().filter(|decision| decision.step != Step::Idle) {
            self.act(&members[decision.member].id, decision, is_saved && !is_overtaken, shutdown);
        }
        self.publish(&plan.decisions, plan.reports);
        let again =
            if is_saved { is_overtaken.then(|| parts.clock.now()) } else { Some(parts.clock.after(SAVE_RETRY)) };
        let quiet_ends = Some(self.fleet.quiet_until).filter(|end| *end > began);
        plan.wake_at.into_iter().chain(again).chain(quiet_ends).min()
    }

    fn act(&mut self, id: &ClusterId, decision: &Decision, may_start: bool, shutdown: &CancellationToken) {
        match (&decision.step, self.jobs.get_mut(id)) {
            (Step::Start, None) if may_start => self.start_update(id, decision, shutdown),
            // The update that follows inherits whatever is not yet released.
            (Step::Start, Some(release)) => release.stop("an update is due"),
            (Step::Preempt, Some(job)) => job.preempt(decision),
            (Step::WindDown, Some(job)) => job.wind_down(),
            (Step::Stop(wait), Some(job)) if job.update.is_some() => job.stop(&wait.detail),
            (Step::Stop(wait) | Step::Wait(wait), None)
                if !matches!(wait.reason, Reason::Worker | Reason::Registry) =>
            {
                self.start_release(id, shutdown)
            }
            _ => {}
        }
    }
}
