//! Durations in Go's spelling, and arithmetic that cannot overflow.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

/// Far beyond any real wait, and far below what overflows a clock.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Reads `90s`, `1h30m`, `1.5h` or `0`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok() };
    let duration = parsed.and_then(|signed| Duration::try_from(signed).ok()).filter(|duration| *duration <= LONGEST);
    duration.ok_or_else(|| format!("{text:?} is not a duration; write it like 90s, 10m or 1h30m, in hours at the most"))
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    parse_duration(text)
        .and_then(|duration| if duration.is_zero() { Err("it must be longer than 0".to_owned()) } else { Ok(duration) })
}

/// `1h 30m`, to the second.
pub fn show(duration: Duration) -> String {
    let rounded = if duration.as_secs() == 0 { duration } else { Duration::from_secs(duration.as_secs()) };
    format!("{:#}", SignedDuration::from_millis(rounded.min(LONGEST).as_millis() as i64))
}

pub fn after(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}

/// Zero if `start` is still to come.
pub fn between(start: Timestamp, end: Timestamp) -> Duration {
    Duration::try_from(end.duration_since(start)).unwrap_or_default()
}

/// The present, and the earliest later moment that a decision depended on.
#[derive(Debug)]
pub struct Alarm {
    pub now: Timestamp,
    pub next: Option<Timestamp>,
}

impl Alarm {
    pub fn at(now: Timestamp) -> Self {
        Self { now, next: None }
    }

    /// Whether `moment` has come. If not, the planner is to be run again by then.
    pub fn reached(&mut self, moment: Timestamp) -> bool {
        if moment > self.now {
            self.next = Some(self.next.map_or(moment, |next| next.min(moment)));
        }
        moment <= self.now
    }

    pub fn elapsed(&mut self, start: Timestamp, duration: Duration) -> bool {
        self.reached(after(start, duration))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_durations_are_read() {
        for (text, millis) in [("0", 0), ("250ms", 250), ("90s", 90_000), ("1h30m", 5_400_000), ("1.5h", 5_400_000)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "10", "-1s", "3d", "soon", "99999999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
