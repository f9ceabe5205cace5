//! The daemon: polls, asks the fleet planner what to do, and starts and stops the work.

mod fleet;
mod job;
mod polls;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::{Cluster, ClusterId};
use clm_core::fleet::{self as planner, Decision, Limits, Step};
use clm_core::waiting::Reason;
use jiff::Timestamp;
use regex::Regex;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::board::{Board, Observer, Snapshot};
use crate::provision::Provisioner;
use crate::{Clock, Records};
use fleet::Fleet;
use job::{Done, Job};
pub use polls::Trigger;

/// How soon to try again when the state cannot be saved.
const SAVE_RETRY: Duration = Duration::from_secs(5);
/// Polls in a row that must agree before a cluster or a pool counts as gone from the registry.
pub const GRACE_POLLS: u32 = 3;

/// Which of the registry's clusters are this process's business.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub include: Option<Regex>,
    pub exclude: Option<Regex>,
    /// Empty means all.
    pub providers: Vec<String>,
}

impl Filter {
    pub fn admits(&self, cluster: &Cluster) -> bool {
        let matches = |pattern: &Regex| pattern.is_match(&cluster.infrastructure_account);
        let provider = self.providers.is_empty() || self.providers.contains(&cluster.provider);
        provider && self.include.as_ref().is_none_or(matches) && !self.exclude.as_ref().is_some_and(matches)
    }
}

#[derive(Debug, Clone)]
pub struct Config {
    pub interval: Duration,
    pub workers: usize,
    pub filter: Filter,
    pub dry_run: bool,
    pub first_retry: Duration,
    pub longest_retry: Duration,
    pub stuck_after: Duration,
}

impl Default for Config {
    fn default() -> Self {
        let minutes = |count: u64| Duration::from_secs(count * 60);
        let (first_retry, longest_retry) = (Duration::from_secs(30), minutes(30));
        Self {
            interval: minutes(10),
            workers: 1,
            filter: Filter::default(),
            dry_run: false,
            first_retry,
            longest_retry,
            stuck_after: minutes(10),
        }
    }
}

/// What the controller and its jobs work with.
pub struct Parts {
    pub config: Config,
    pub clock: Clock,
    pub records: Records,
    pub provisioner: Provisioner,
    pub observer: Arc<dyn Observer>,
}

/// A running controller, from outside.
#[derive(Clone)]
pub struct Handle {
    pub board: Board,
    pub trigger: Trigger,
}

pub struct Controller {
    parts: Arc<Parts>,
    fleet: Fleet,
    jobs: BTreeMap<ClusterId, Job>,
    running: JoinSet<Done>,
    problems: BTreeMap<&'static str, String>,
    last_polls: BTreeMap<&'static str, Timestamp>,
    board: watch::Sender<Arc<Snapshot>>,
    trigger: Trigger,
}

impl Controller {
    pub fn new(parts: Parts) -> Self {
        let (fleet, jobs, running, problems, last_polls, board, trigger) = Default::default();
        Self { parts: Arc::new(parts), fleet, jobs, running, problems, last_polls, board, trigger }
    }

    pub fn handle(&self) -> Handle {
        Handle { board: self.board.subscribe(), trigger: self.trigger.clone() }
    }

    /// On `shutdown`, work stops where it is and its marks stay, for the next process to carry on from.
    pub async fn run(mut self, shutdown: CancellationToken) {
        let (sender, mut news) = mpsc::channel(4);
        let mut polls = polls::start(&self.parts, &self.trigger, sender);
        loop {
            let wake_at = self.steer(&shutdown).await;
            tokio::select! {
                biased;
                () = shutdown.cancelled() => break,
                Some(Ok(done)) = self.running.join_next() => self.finish(done),
                Some(news) = news.recv() => self.learn(news),
                () = self.parts.clock.sleep_until(wake_at) => {}
            }
            while let Some(Ok(done)) = self.running.try_join_next() {
                self.finish(done);
            }
        }
        polls.shutdown().await;
        self.running.join_all().await;
    }

    fn set_problem(&mut self, part: &'static str, problem: Option<String>) {
        let before = match problem.clone() {
            Some(problem) => self.problems.insert(part, problem),
            None => self.problems.remove(part),
        };
        match problem {
            problem if problem == before => {}
            Some(problem) => tracing::error!("{problem}"),
            None => tracing::info!("the {part} can be used again"),
        }
    }

    fn learn(&mut self, news: polls::News) {
        let now = self.parts.clock.now();
        let (part, error) = match news {
            polls::News::Registry(Ok(listed)) => {
                self.fleet.relist(&self.parts, listed);
                ("registry", None)
            }
            polls::News::Registry(Err(error)) => {
                self.fleet.is_stale = true;
                ("registry", Some(error.during("cannot read the registry")))
            }
            polls::News::Heads { heads, error } => {
                self.fleet.heads.extend(heads);
                ("channel", error)
            }
        };
        self.last_polls.extend(error.is_none().then_some((part, now)));
        self.set_problem(part, error.map(|error| error.message));
    }

    /// Plans, stores the plan's promotions, and acts. Gives the time by which to do so again.
    async fn steer(&mut self, shutdown: &CancellationToken) -> Option<Timestamp> {
        let parts = self.parts.clone();
        let (now, config) = (parts.clock.now(), &parts.config);
        if !self.fleet.is_listed() {
            self.publish(&[], &[]);
            return None;
        }
        for (id, job) in &mut self.jobs {
            if !self.fleet.clusters.contains_key(id) {
                job.stop("the registry no longer lists the cluster");
            }
            job.refresh();
        }
        let limits = Limits {
            workers: config.workers,
            stuck_after: config.stuck_after,
            vacancy_grace: config.interval * GRACE_POLLS,
        };
        let holds = self.fleet.holds(&parts, now);
        let members = self.fleet.members(&self.jobs, &holds);
        let plan = planner::plan(&members, &parts.records.journal.state().lanes, &limits, now);
        let ids: Vec<ClusterId> = members.iter().map(|member| member.cluster.id.clone()).collect();

        let saved = parts.records.journal.change(|state| state.lanes = plan.lanes).await;
        self.set_problem("state store", saved.as_ref().err().map(ToString::to_string));
        for decision in &plan.decisions {
            self.act(&ids[decision.member], decision, saved.is_ok(), shutdown);
        }
        self.publish(&ids, &plan.decisions);
        plan.wake_at.into_iter().chain(saved.is_err().then(|| parts.clock.after(SAVE_RETRY))).min()
    }

    fn act(&mut self, id: &ClusterId, decision: &Decision, may_start: bool, shutdown: &CancellationToken) {
        match (&decision.step, self.jobs.get_mut(id)) {
            (Step::Start, None) if may_start => self.start_update(id, decision, shutdown),
            // The update that follows inherits whatever is not yet released.
            (Step::Start, Some(release)) => release.stop("an update is due"),
            (Step::Preempt, Some(job)) => job.preempt(decision),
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
