//! The daemon: polls, asks the fleet planner what to do, and starts and stops the work.

mod attempt;
mod checks;
mod config;
mod control_channel;
mod drift;
mod fleet;
mod handover;
mod health;
mod job;
mod known;
mod lookups;
mod news;
mod notices;
mod orders;
mod ownership;
mod polls;
mod releases;
mod steering;
mod timeline;
mod view;
mod watched_pools;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::ClusterId;
use clm_core::fleet::{self as planner, GateResult, GateRun};
use clm_core::policy::Policy;
use jiff::Timestamp;
use tokio::sync::{Notify, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;

use crate::ports::Result;
use crate::status::Snapshot;
pub use config::{Config, Filter, Parts};
use control_channel::Message;
pub use control_channel::{ControlChannel, Handle, Problem, Refusal};
pub use drift::SyncOptions;
use fleet::Fleet;
use job::{Done, Job};
pub use polls::Trigger;

/// A request of the process before this one may still be on its way. Landing later, it would undo this one's changes.
const LANDING_TIME: Duration = Duration::from_secs(5);
/// Polls in a row that must agree before a cluster or a pool counts as gone from the registry.
pub const GRACE_POLLS: u32 = 3;

// Keys of `problems` and `last_polls`. Their text appears in logs and in the status.
const PEERS: &str = "peers";
const STATE_STORE: &str = "state store";
const HISTORY: &str = "history";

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
    early_checks: checks::EarlyChecks,
    drift: drift::DriftChecks,
    next_look_at_pools: Option<Timestamp>,
    lookups: lookups::Lookups,
    edit_clock: releases::EditClock,
    timeline: timeline::Timeline,
    stamping: ownership::Stamping,
    handover: handover::Handover,
    /// An update has left its place or wants it back, or a check has found drift to repair.
    wake_up: Arc<Notify>,
    /// Deletes the copies of directory revisions, after each poll of the channels.
    pruning: JoinSet<()>,
    is_pruning_due: bool,
    /// `--init-state` has yet to be stored.
    must_adopt: bool,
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
        Ok(Self {
            must_adopt: parts.config.init_state,
            parts: Arc::new(parts),
            control,
            policy,
            fleet: Fleet::default(),
            jobs: BTreeMap::new(),
            running: JoinSet::new(),
            running_gates: Vec::new(),
            checks: JoinSet::new(),
            gate_results: Vec::new(),
            early_checks: Default::default(),
            drift: Default::default(),
            next_look_at_pools: None,
            lookups: Default::default(),
            edit_clock: Default::default(),
            timeline: Default::default(),
            stamping: Default::default(),
            handover: Default::default(),
            wake_up: Arc::default(),
            pruning: JoinSet::new(),
            is_pruning_due: false,
            notices: JoinSet::new(),
            problems: BTreeMap::new(),
            last_polls: BTreeMap::new(),
            is_ready: false,
            turn_began: std::time::Instant::now(),
        })
    }

    /// On `shutdown`, work stops where it is and its marks stay, for the next process to carry on from. Dropping the
    /// future does the same, without letting requests finish.
    pub async fn run(mut self, shutdown: CancellationToken) {
        self.fleet.quiet_until = self.parts.clock.after(LANDING_TIME);
        let (sender, mut news) = mpsc::channel(4);
        let mut commands = self.control.commands.clone().lock_owned().await;
        let mut polls = polls::start(&self.parts, &self.control.handle().trigger, sender);
        let mut wake_at = self.steer(&shutdown).await;
        let wake_up = self.wake_up.clone();
        loop {
            tokio::select! {
                biased;
                () = shutdown.cancelled() => break,
                Some(message) = commands.recv() => match message {
                    Message::Order(command, request, reply) => self.hear(command, request, reply).await,
                    Message::Sync(cluster, options, reply) => self.sync(&cluster, options, reply, &shutdown),
                },
                Some(Ok(done)) = self.running.join_next() => {
                    let is_plan_current = news.is_empty() && wake_at.is_none_or(|at| self.parts.clock.now() < at);
                    if let Some(stage) = self.finish(done)
                        && is_plan_current
                        && self.parts.fence.is_open()
                        && let Some(next_plan) = self.hand_over(&stage, &shutdown)
                    {
                        wake_at = wake_at.into_iter().chain([next_plan]).min();
                        continue;
                    }
                }
                Some(result) = self.checks.join_next() => result.into_iter().for_each(|result| self.accept(result)),
                Some(Ok(found)) = self.lookups.running.join_next() => self.finish_lookup(found),
                Some(Ok(result)) = self.timeline.running.join_next() => self.finish_recording(result),
                Some(Ok(ids)) = self.stamping.running.join_next() => self.fleet.reread(&self.parts, &ids),
                Some(Ok(ids)) = self.early_checks.running.join_next() => self.fleet.reread(&self.parts, &ids),
                Some(batch) = news.recv() => batch.into_iter().for_each(|news| self.learn(news)),
                () = wake_up.notified() => {}
                () = self.parts.clock.sleep_until(wake_at) => {}
            }
            while let Some(Ok(done)) = self.running.try_join_next() {
                self.finish(done);
            }
            if !self.parts.fence.is_open() {
                break;
            }
            wake_at = self.steer(&shutdown).await;
        }
        tokio::join!(polls.shutdown(), self.checks.shutdown(), self.running.join_all());
    }

    /// What it would do at the time of its clock. It reads everything once, and starts nothing. Its store must be one
    /// that only pretends to save.
    pub async fn schedule(mut self) -> Result<Arc<Snapshot>> {
        let parts = self.parts.clone();
        let refreshed = parts.provisioner.sources.refresh().await.err();
        let (listed, wanted) = polls::registry(&parts).await;
        let (heads, _) = polls::Channels::default().resolve(&parts, wanted.unwrap_or_default(), refreshed).await;
        for news in [listed, heads, polls::peers(parts.records.state_cell.store().peers().await)] {
            if let (_, Some(error)) = self.absorb(news) {
                return Err(error);
            }
        }
        self.edit_clock.listed(Timestamp::MAX);
        self.note_edits(false).await?;
        self.release_heads();
        let now = parts.clock.now();
        let plan = self.with_history(now, |input| planner::plan(input, now)).await?;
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
}
