//! A local copy of some objects, kept current by a watch that is started again whenever it breaks.

use std::collections::BTreeMap;
use std::task::{Context, Poll};
use std::time::Duration;

use clm_core::node::Node;
use clm_core::workload::{Budget, Pod};
use futures::StreamExt;
use tokio::time::Instant;

use crate::ports::{Code, Error, Event, Watch};
use crate::task::pauses;

pub trait Keyed: Send + 'static {
    fn key(&self) -> &str;

    /// Orders two readings of one object, where that is needed and possible.
    fn age(&self) -> Option<u64> {
        None
    }
}

impl Keyed for Node {
    fn key(&self) -> &str {
        &self.name
    }

    fn age(&self) -> Option<u64> {
        self.resource_version.parse().ok()
    }
}

impl Keyed for Pod {
    fn key(&self) -> &str {
        &self.uid
    }
}

impl Keyed for Budget {
    fn key(&self) -> &str {
        &self.name
    }
}

pub struct WatchCache<T> {
    subscribe: Box<dyn Fn() -> Watch<T> + Send + Sync>,
    watch: Watch<T>,
    pauses: Box<dyn Iterator<Item = Duration> + Send>,
    /// In order of key. `None` until they are listed, and while the watch is broken: a stale copy is not acted on.
    items: Option<Vec<T>>,
    pub error: Option<Error>,
    forbidden_since: Option<Instant>,
}

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// An API server that is starting forbids everything, until it has read its roles.
const DENIAL_PATIENCE: Duration = Duration::from_secs(5);

impl<T: Keyed> WatchCache<T> {
    pub fn new(subscribe: impl Fn() -> Watch<T> + Send + Sync + 'static) -> Self {
        Self {
            watch: subscribe(),
            subscribe: Box::new(subscribe),
            pauses: Box::new(pauses(LONGEST_PAUSE)),
            items: None,
            error: None,
            forbidden_since: None,
        }
    }

    pub fn items(&self) -> Option<&[T]> {
        self.items.as_deref()
    }

    pub fn get(&self, key: &str) -> Option<&T> {
        let items = self.items()?;
        items.binary_search_by(|item| item.key().cmp(key)).ok().map(|at| &items[at])
    }

    /// Also for the answer to a write, which the watch must not undo with an older reading.
    pub fn upsert(&mut self, item: T) {
        let Some(items) = &mut self.items else { return };
        match items.binary_search_by(|other| other.key().cmp(item.key())) {
            Ok(at) if item.age().zip(items[at].age()).is_some_and(|(new, old)| new < old) => {}
            Ok(at) => items[at] = item,
            Err(at) => items.insert(at, item),
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.items.iter_mut().for_each(|items| items.retain(|item| item.key() != key));
    }

    /// Takes in all the events that have arrived, and is ready if there were any.
    pub fn poll(&mut self, context: &mut Context) -> Poll<()> {
        let mut result = Poll::Pending;
        while let Poll::Ready(event) = self.watch.poll_next_unpin(context) {
            result = Poll::Ready(());
            match event.unwrap_or_else(|| Err(Error::transient("the watch ended"))) {
                Ok(Event::Reset(items)) => {
                    let sorted: BTreeMap<String, T> =
                        items.into_iter().map(|item| (item.key().to_owned(), item)).collect();
                    self.items = Some(sorted.into_values().collect());
                    self.error = None;
                    self.forbidden_since = None;
                }
                Ok(Event::Upsert(item)) => {
                    self.upsert(item);
                    self.pauses = Box::new(pauses(LONGEST_PAUSE));
                }
                Ok(Event::Remove(item)) => self.remove(item.key()),
                Err(error) => {
                    let pause = tokio::time::sleep(self.pauses.next().unwrap_or(LONGEST_PAUSE));
                    let next = (self.subscribe)();
                    self.watch = futures::stream::once(async {
                        pause.await;
                        next
                    })
                    .flatten()
                    .boxed();
                    let is_forbidden = error.code == Code::Forbidden;
                    self.forbidden_since = is_forbidden.then(|| self.forbidden_since.unwrap_or_else(Instant::now));
                    let may_pass = self.forbidden_since.is_some_and(|since| since.elapsed() < DENIAL_PATIENCE);
                    self.items = None;
                    self.error = Some(if may_pass { Error::transient(error.message) } else { error });
                }
            }
        }
        result
    }

    pub async fn changed(&mut self) {
        std::future::poll_fn(|context| self.poll(context)).await;
    }

    pub async fn catch_up(&mut self) {
        std::future::poll_fn(|context| Poll::Ready(self.poll(context).is_ready())).await;
    }
}

/// Ready once any of the mirrors has changed.
pub fn poll_all<T: Keyed>(mirrors: &mut BTreeMap<String, WatchCache<T>>, context: &mut Context) -> bool {
    mirrors.values_mut().map(|cache| cache.poll(context)).filter(Poll::is_ready).count() > 0
}

/// The mirrors that are current, by name.
pub fn current<T: Keyed>(mirrors: &BTreeMap<String, WatchCache<T>>) -> BTreeMap<&str, &[T]> {
    mirrors.iter().filter_map(|(name, cache)| Some((name.as_str(), cache.items()?))).collect()
}
