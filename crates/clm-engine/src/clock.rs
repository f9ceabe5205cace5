//! The time of day, real or simulated.

use std::time::Duration;

use clm_core::time;
use jiff::Timestamp;
use tokio::time::Instant;

/// The system clock can jump, and a suspended machine's timers stand still, so long sleeps are taken in pieces.
const LONGEST_NAP: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub enum Clock {
    System,
    /// For working out what would happen at one moment.
    Fixed(Timestamp),
    /// Follows tokio's timer, which a test can pause and skip ahead.
    Virtual {
        origin: Timestamp,
        start: Instant,
    },
}

impl Clock {
    pub fn starting_at(origin: Timestamp) -> Self {
        Self::Virtual { origin, start: Instant::now() }
    }

    pub fn now(&self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            Self::Fixed(moment) => *moment,
            Self::Virtual { origin, start } => time::after(*origin, start.elapsed()),
        }
    }

    pub fn after(&self, duration: Duration) -> Timestamp {
        time::after(self.now(), duration)
    }

    /// Without a moment, it never ends.
    pub async fn sleep_until(&self, moment: Option<Timestamp>) {
        let Some(moment) = moment else { return std::future::pending().await };
        while self.now() < moment {
            let left = time::between(self.now(), moment);
            tokio::time::sleep(if matches!(self, Self::System) { left.min(LONGEST_NAP) } else { left }).await;
        }
    }
}
