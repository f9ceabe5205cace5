//! Results by the digest of their input, in memory. Those who ask for the same one at once share the work.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use clm_engine::lock;
use clm_engine::ports::Result;
use tokio::sync::OnceCell;

const MOST_ENTRIES: usize = 500;
const MOST_BYTES: usize = 64 << 20;

/// A result, with its size.
type Slot<T> = Arc<OnceCell<(T, usize)>>;

pub struct Cache<T> {
    /// The one that was used last is at the back.
    entries: Mutex<VecDeque<(String, Slot<T>)>>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { entries: Mutex::default() }
    }
}

impl<T: Clone> Cache<T> {
    fn slot(&self, key: String) -> Slot<T> {
        let mut entries = lock(&self.entries);
        let known = entries.iter().position(|(other, _)| *other == key).and_then(|at| entries.remove(at));
        let size = |(_, slot): &(String, Slot<T>)| slot.get().map_or(0, |(_, size)| *size);
        while entries.len() >= MOST_ENTRIES || entries.iter().map(size).sum::<usize>() > MOST_BYTES {
            entries.pop_front();
        }
        let slot = known.map(|(_, slot)| slot).unwrap_or_default();
        entries.push_back((key, slot.clone()));
        slot
    }

    /// `work` gives the result and its size in bytes. An error is not kept.
    pub async fn get(&self, key: String, work: impl Future<Output = Result<(T, usize)>>) -> Result<T> {
        self.slot(key).get_or_try_init(|| work).await.map(|(result, _)| result.clone())
    }
}
