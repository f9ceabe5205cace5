//! A client that sends steady requests, and counts those that fail.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use tokio::time::MissedTickBehavior;
use tokio_util::task::AbortOnDropHandle;

use crate::lock;

const PAUSE: Duration = Duration::from_millis(100);
/// A request that has no answer by then has failed.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The client stops by itself after two hours' worth.
const MOST_REQUESTS: usize = 72_000;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tally {
    pub sent: usize,
    pub failed: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} requests failed", self.failed, self.sent)
    }
}

pub struct Traffic {
    tally: Arc<Mutex<Tally>>,
    _task: AbortOnDropHandle<()>,
}

impl Traffic {
    /// It makes a new connection for each request, so that each is routed afresh, and never tries one again.
    pub(super) fn client() -> reqwest::Result<reqwest::Client> {
        reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(TIMEOUT).build()
    }

    pub(super) fn start(client: reqwest::Client, url: String) -> Self {
        let tally = Arc::<Mutex<Tally>>::default();
        let shared = tally.clone();
        let task = tokio::spawn(async move {
            let mut clock = tokio::time::interval(PAUSE);
            clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let ticks = futures::stream::poll_fn(|context| clock.poll_tick(context).map(Some));
            let request = async |_| {
                let answer = client.get(&url).send().await;
                let mut tally = lock(&shared);
                tally.sent += 1;
                tally.failed += usize::from(!answer.is_ok_and(|answer| answer.status().is_success()));
            };
            ticks.take(MOST_REQUESTS).for_each_concurrent(None, request).await;
        });
        Self { tally, _task: AbortOnDropHandle::new(task) }
    }

    /// Gives the count since the last call, once the requests that are under way have had their time.
    pub async fn take(&self) -> Tally {
        tokio::time::sleep(TIMEOUT).await;
        std::mem::take(&mut *lock(&self.tally))
    }
}
