//! The faults that calls to a simulated cluster and to its account meet.

use std::collections::BTreeMap;
use std::time::Duration;

use clm_core::time;
use clm_engine::lock;
use clm_engine::ports::{Error, Kind, Result};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::{State, World, aws};

const LATENCY: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub struct Chaos {
    pub random: Option<fastrand::Rng>,
    /// The share of calls that fail, half of the changes among them after they have been made.
    pub failure_rate: f64,
    /// The process is to die just before the change with this number, or with `true` just after it.
    pub crash_at: Option<(usize, bool)>,
    /// A change that the process dies before has been sent all the same, and lands this much later.
    pub lands_after: Option<Duration>,
    pub crashed: CancellationToken,
    pub api_down: bool,
    /// While it is down, a ping is not refused, and times out.
    pub api_hangs: bool,
    /// Every call to the account fails.
    pub credentials_expired: bool,
    /// For this long after a change, half the reads of groups show them as they were before it.
    pub staleness: Duration,
    /// How late a watch tells of a change.
    pub watch_lag: Duration,
    /// Counting it up breaks every watch.
    pub watch_epoch: u32,
    /// The groups before each recent change.
    pub past: Vec<(Timestamp, BTreeMap<String, aws::Group>)>,
    /// How often each fault has struck.
    pub struck: BTreeMap<&'static str, usize>,
}

impl Chaos {
    pub(crate) fn strike(&mut self, fault: &'static str) {
        *self.struck.entry(fault).or_default() += 1;
    }

    fn chances(&mut self, fault: &'static str) -> bool {
        let strikes = self.random.as_mut().is_some_and(|random| random.f64() < self.failure_rate);
        if strikes {
            self.strike(fault);
        }
        strikes
    }

    fn forget(&mut self, now: Timestamp) {
        self.past.retain(|(at, _)| time::between(*at, now) < self.staleness);
    }
}

impl World {
    /// Wakes no watch.
    pub(crate) fn chaos<T>(&self, use_it: impl FnOnce(&mut Chaos) -> T) -> T {
        use_it(&mut lock(&self.state).chaos)
    }

    pub(crate) fn stale_groups(&self) -> Option<BTreeMap<String, aws::Group>> {
        self.chaos(|chaos| {
            chaos.forget(self.clock.now());
            let at = chaos.random.as_mut().filter(|_| !chaos.past.is_empty())?.usize(..chaos.past.len() * 2);
            chaos.past.get(at).map(|(_, groups)| groups.clone()).inspect(|_| chaos.strike("stale read"))
        })
    }

    fn authorise(&self) -> Result<()> {
        self.chaos(|chaos| match chaos.credentials_expired {
            true => Err(Error::transient("ExpiredToken: the security token has expired"))
                .inspect_err(|_| chaos.strike("expired credentials")),
            false => Ok(()),
        })
    }

    async fn travel(&self) -> Result<()> {
        self.chaos(|chaos| chaos.strike("call"));
        tokio::time::sleep(LATENCY).await;
        if self.chaos(|chaos| chaos.chances("throttling")) {
            Err(Error::transient("Throttling: Rate exceeded"))
        } else {
            Ok(())
        }
    }

    /// A read from the account.
    pub(crate) async fn read<T>(&self, look: impl FnOnce(&State) -> Result<T>) -> Result<T> {
        self.authorise()?;
        self.ask(look).await
    }

    pub(crate) async fn write<T>(&self, what: String, edit: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.authorise()?;
        self.tell(what, edit).await
    }

    /// A read that needs no credentials of the account.
    pub(crate) async fn ask<T>(&self, look: impl FnOnce(&State) -> Result<T>) -> Result<T> {
        self.travel().await?;
        self.look(look)
    }

    /// If the process dies in it, it never returns.
    pub(crate) async fn tell<T>(&self, what: String, edit: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.travel().await?;
        let is_orphan = self.crashes(false);
        match self.chaos(|chaos| chaos.lands_after).filter(|_| is_orphan) {
            Some(delay) => tokio::time::sleep(delay).await,
            None if is_orphan => std::future::pending().await,
            None => {}
        }
        let result = self.edit(|state| {
            let now = self.clock.now();
            state.chaos.forget(now);
            state.chaos.past.extend((!state.chaos.staleness.is_zero()).then(|| (now, state.aws.groups.clone())));
            state.changes.push((now, what));
            edit(state)
        });
        if is_orphan || self.crashes(true) {
            self.chaos(|chaos| chaos.strike(if is_orphan { "late effect" } else { "crash after" }));
            std::future::pending::<()>().await;
        }
        if self.chaos(|chaos| chaos.chances("lost reply")) {
            Err(Error::new(Kind::Unknown, "the connection was reset"))
        } else {
            result
        }
    }

    fn crashes(&self, after: bool) -> bool {
        let State { chaos, changes, .. } = &mut *lock(&self.state);
        let is_now = chaos.crash_at.take_if(|at| *at == (changes.len() - usize::from(after), after)).is_some();
        if is_now {
            chaos.strike("crash");
            chaos.crashed.cancel();
        }
        is_now
    }
}
