//! A deadline for writing. A Lease does not fence AWS, so the leader has to stop by itself.

use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use crate::lock;

/// It is looked at before each change, and so holds even if the process was suspended and its timers are late.
/// Without leader election it is always open.
#[derive(Debug, Clone, Default)]
pub struct Fence(Arc<Mutex<Option<Instant>>>);

impl Fence {
    pub fn open_until(&self, deadline: Instant) {
        *lock(&self.0) = Some(deadline);
    }

    pub fn is_open(&self) -> bool {
        lock(&self.0).is_none_or(|deadline| Instant::now() < deadline)
    }
}
