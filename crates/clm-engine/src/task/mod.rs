//! One piece of work on one cluster: its cancellation, its retries, and what it says of itself.

mod place;

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use clm_core::drain::DrainReport;
use clm_core::secret::Redactor;
use clm_core::time;
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use self::place::PlaceSignals;
use crate::ports::{self, Code, Kind};
use crate::status::{Ending, Live, MetricEvent, Observer, Phase};
use crate::{Clock, Fence, lock};

/// How long a call that fails for a passing reason is tried again, before the update fails.
pub const PATIENCE: Duration = Duration::from_secs(5 * 60);
/// A wait is first logged after this long, and then each time that it has doubled.
pub const FIRST_REMINDER: Duration = Duration::from_secs(30);
pub const RAREST_REMINDER: Duration = Duration::from_secs(30 * 60);
/// Other controllers write the same objects all the time, so conflicts are shown only if they last longer than this.
const ROUTINE_CONFLICTS: Duration = Duration::from_secs(5);
const MOST_WARNINGS: usize = 50;

/// Why work ended early.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum TaskError {
    #[error("interrupted")]
    Cancelled,
    #[error("{0}")]
    Failed(ports::Error),
}

impl From<String> for TaskError {
    fn from(message: String) -> Self {
        Self::Failed(ports::Error::permanent(message))
    }
}

impl From<ports::Error> for TaskError {
    fn from(error: ports::Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Task {
    pub clock: Clock,
    pub cancel: CancellationToken,
    /// Drains that have begun may finish, and nothing else begins.
    pub wind_down: CancellationToken,
    pub progress: Live,
    pub observer: Arc<dyn Observer>,
    pub span: tracing::Span,
    pub fence: Fence,
    /// Its warnings are not logged, since the update has given them already.
    pub is_quiet: bool,
    pub(crate) place_signals: PlaceSignals,
    redactor: Mutex<Redactor>,
    phase_began: Mutex<Timestamp>,
    reminded: Mutex<Timestamp>,
    deadline: Mutex<Timestamp>,
}

/// Pauses that start short, since most waits are, and grow.
pub fn pauses(longest: Duration) -> impl Iterator<Item = Duration> + Send + Sync {
    let growing = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_factor(1.5);
    growing.with_max_delay(longest / 2).with_jitter().with_jitter_seed(fastrand::u64(..)).without_max_times().build()
}

impl Task {
    pub fn new(clock: Clock, cancel: CancellationToken, observer: Arc<dyn Observer>) -> Self {
        let progress = Live::default();
        let now = clock.now();
        progress.with(|progress| (progress.started, progress.last_step) = (now, now));
        Self {
            clock,
            cancel,
            wind_down: CancellationToken::new(),
            progress,
            observer,
            span: tracing::Span::none(),
            fence: Fence::default(),
            is_quiet: false,
            place_signals: PlaceSignals::default(),
            redactor: Mutex::default(),
            phase_began: Mutex::new(now),
            reminded: Mutex::new(now),
            deadline: Mutex::new(Timestamp::MAX),
        }
    }

    pub fn keep_secret(&self, secret: &str) {
        lock(&self.redactor).learn(secret);
    }

    pub fn secrets(&self) -> Redactor {
        lock(&self.redactor).clone()
    }

    pub fn has_secrets(&self) -> bool {
        !lock(&self.redactor).is_empty()
    }

    pub fn has_secret_in(&self, text: &str) -> bool {
        lock(&self.redactor).is_in(text)
    }

    pub fn mask(&self, text: &str) -> String {
        lock(&self.redactor).mask(text)
    }

    pub fn check(&self) -> Result<(), TaskError> {
        if self.cancel.is_cancelled() || !self.fence.is_open() { Err(TaskError::Cancelled) } else { Ok(()) }
    }

    /// A point before a change that need not be made now.
    pub async fn checkpoint(&self) -> Result<(), TaskError> {
        if !self.wind_down.is_cancelled() {
            self.wind_down.run_until_cancelled(self.take_place()).await.transpose()?;
        }
        if self.wind_down.is_cancelled() { Err(TaskError::Cancelled) } else { self.check() }
    }

    pub fn enter(&self, phase: Phase) {
        if self.progress.with(|progress| progress.phase) != phase {
            self.end_phase(Ending::Succeeded);
            self.progress.with(|progress| progress.phase = phase);
            self.stepped();
        }
    }

    pub(crate) fn end_phase(&self, ending: Ending) {
        let now = self.clock.now();
        let phase = self.progress.with(|progress| progress.phase);
        let began = std::mem::replace(&mut *lock(&self.phase_began), now);
        self.observer.note(MetricEvent::Phase { phase, took: time::between(began, now) });
        self.observer.phase_ended(phase, ending);
    }

    /// Something was finished, so the work is not stuck.
    pub fn stepped(&self) {
        self.progress.with(|progress| (progress.last_step, progress.waiting) = (self.clock.now(), None));
    }

    pub fn did(&self, what: impl Display) {
        tracing::info!("{}", self.mask(&what.to_string()));
        self.progress.with(|progress| progress.has_changed = true);
        self.stepped();
    }

    pub fn warn(&self, message: impl Display) {
        let message = self.mask(&message.to_string());
        self.progress.with(|progress| {
            if !progress.warnings.contains(&message) {
                if !self.is_quiet {
                    tracing::warn!("{message}");
                }
                if progress.warnings.len() < MOST_WARNINGS {
                    progress.warnings.push(message);
                }
            }
        });
    }

    /// What it warned of is over.
    pub(crate) fn withdraw_warning(&self, message: &str) {
        let message = self.mask(message);
        self.progress.with(|progress| progress.warnings.retain(|warning| *warning != message));
    }

    pub(crate) fn show_drains(&self, reports: &[DrainReport]) {
        let pods_gone = |reports: &[DrainReport]| reports.iter().map(|report| report.pods_gone).sum::<usize>();
        self.progress.with(|progress| {
            if pods_gone(reports) > pods_gone(&progress.drains) {
                progress.last_step = self.clock.now();
                progress.blocked_since = None;
            }
            progress.drains = reports.to_vec();
        });
    }

    /// The same error, with the secrets in it hidden.
    pub(crate) fn masked(&self, error: TaskError) -> TaskError {
        match error {
            TaskError::Failed(error) => ports::Error { message: self.mask(&error.message), ..error }.into(),
            TaskError::Cancelled => TaskError::Cancelled,
        }
    }

    /// The whole work is given up then, so no wait shows a later time.
    pub(crate) fn set_deadline(&self, deadline: Timestamp) {
        *lock(&self.deadline) = deadline;
    }

    pub fn waiting(&self, wait: Wait) {
        let until = wait.until.map(|until| until.min(*lock(&self.deadline)));
        let wait = Wait { detail: self.mask(&wait.detail), until, ..wait };
        let before = self.progress.with(|progress| progress.waiting.replace(wait.clone()));
        let now = self.clock.now();
        let last_step = self.progress.with(|progress| progress.last_step);
        let mut reminded = lock(&self.reminded);
        let pause = time::between(last_step, *reminded).clamp(FIRST_REMINDER, RAREST_REMINDER);
        // The evictor tells of the pods that block a drain.
        if !self.is_quiet && wait.reason != Reason::Drain && time::between(last_step.max(*reminded), now) >= pause {
            *reminded = now;
            tracing::info!(reason = %wait.reason, "waiting for {}: {}", time::show(time::between(last_step, now)), wait.detail);
        } else if before.is_none_or(|before| before.reason != wait.reason) {
            tracing::debug!(reason = %wait.reason, "waiting: {}", wait.detail);
        }
    }

    /// Gives `work` up as soon as the task is cancelled.
    pub async fn abortable<T>(&self, work: impl Future<Output = T>) -> Result<T, TaskError> {
        self.check()?;
        self.cancel.run_until_cancelled(work).await.ok_or(TaskError::Cancelled)
    }

    /// Work of another program, which is not tried again. If it is slow, other clusters may go ahead.
    pub async fn run<T>(
        &self,
        what: impl Display,
        work: impl Future<Output = ports::Result<T>>,
    ) -> Result<T, TaskError> {
        let result = self.abortable(self.await_answer(work)).await?;
        Ok(result.map_err(|error| ports::Error { kind: Kind::Permanent, ..error }.during(what))?)
    }

    pub async fn sleep(&self, duration: Duration) -> Result<(), TaskError> {
        self.abortable(tokio::time::sleep(duration)).await
    }

    /// A call that changes nothing. A permanent error is left for the caller to judge.
    pub async fn ask<T, F>(&self, what: impl Display, call: impl Fn() -> F) -> Result<ports::Result<T>, TaskError>
    where
        F: Future<Output = ports::Result<T>>,
    {
        self.abortable(self.persist(what, call)).await?
    }

    pub async fn read<T, F>(&self, what: impl Display, call: impl Fn() -> F) -> Result<T, TaskError>
    where
        F: Future<Output = ports::Result<T>>,
    {
        match self.abortable(self.write(what, call)).await? {
            Err(TaskError::Failed(error)) => Err(error.or_code(Code::NoAnswer).into()),
            result => result,
        }
    }

    /// A change that is safe to repeat. A request that has been sent is let finish.
    pub async fn write<T, F>(&self, what: impl Display, call: impl Fn() -> F) -> Result<T, TaskError>
    where
        F: Future<Output = ports::Result<T>>,
    {
        let what = what.to_string();
        Ok(self.persist(&what, call).await?.map_err(|error| error.during(format_args!("cannot {what}")))?)
    }

    async fn persist<T, F>(&self, what: impl Display, call: impl Fn() -> F) -> Result<ports::Result<T>, TaskError>
    where
        F: Future<Output = ports::Result<T>>,
    {
        let mut retry = Retry::default();
        loop {
            self.check()?;
            match self.await_answer(call()).await {
                Err(error) if error.kind != Kind::Permanent => {
                    retry.pause_after(self, error.during(format!("cannot {what}"))).await?
                }
                result => {
                    let is_ours = |wait: &mut Wait| retry.backoff.is_some() && wait.reason == Reason::Retry;
                    self.progress.with(|progress| progress.waiting.take_if(is_ours));
                    return Ok(result);
                }
            }
        }
    }

    /// Looks again and again until `look` has an answer. Without one, it says what is lacking.
    pub async fn until<T, F>(&self, reason: Reason, limit: Duration, look: impl Fn() -> F) -> Result<T, TaskError>
    where
        F: Future<Output = Result<Result<T, String>, TaskError>>,
    {
        let deadline = self.clock.after(limit);
        let mut pauses = pauses(Duration::from_secs(10));
        loop {
            match look().await? {
                Ok(answer) => return Ok(answer),
                Err(lack) if self.clock.now() >= deadline => {
                    let error = ports::Error::permanent(format!("gave up after {}: {lack}", time::show(limit)));
                    return Err(error.or_code(Code::NoAnswer).into());
                }
                Err(lack) => self.waiting(Wait::new(reason, lack).until(deadline)),
            }
            self.sleep(pauses.next().unwrap_or(limit)).await?;
        }
    }
}

/// All the results, or all the failures in one.
pub fn gather<T>(results: Vec<Result<T, TaskError>>) -> Result<Vec<T>, TaskError> {
    let failures = results.iter().filter_map(|result| match result {
        Err(TaskError::Failed(error)) => Some(error.clone()),
        _ => None,
    });
    match failures.reduce(|first, next| ports::Error { message: format!("{first}; {next}"), ..first }) {
        Some(error) => Err(error.into()),
        None => results.into_iter().collect(),
    }
}

/// A run of failures that may pass.
#[derive(Default)]
pub struct Retry {
    /// `None` until the first failure.
    backoff: Option<Backoff>,
}

struct Backoff {
    since: Timestamp,
    pauses: Box<dyn Iterator<Item = Duration> + Send + Sync>,
}

impl Retry {
    /// Pauses before the next try, or gives up.
    pub async fn pause_after(&mut self, task: &Task, error: ports::Error) -> Result<(), TaskError> {
        let Backoff { since, pauses } = self.backoff.get_or_insert_with(|| {
            if !matches!(error.kind, Kind::Conflict | Kind::Permanent) {
                tracing::info!("trying again: {}", task.mask(&error.message));
            }
            Backoff { since: task.clock.now(), pauses: Box::new(pauses(Duration::from_secs(20))) }
        });
        let deadline = time::after(*since, PATIENCE);
        if error.kind == Kind::Permanent {
            return Err(error.into());
        }
        if task.clock.now() >= deadline {
            // No caller is to try it all over again.
            return Err(ports::Error { kind: Kind::Permanent, ..error }.or_code(Code::NoAnswer).into());
        }
        if error.kind != Kind::Conflict || time::between(*since, task.clock.now()) > ROUTINE_CONFLICTS {
            task.leave_place_if_failing(*since, &error);
            task.waiting(Wait::new(Reason::Retry, error.message).until(deadline));
        }
        task.sleep(pauses.next().unwrap_or(PATIENCE)).await
    }

    pub fn end(&mut self) {
        self.backoff = None;
    }
}
