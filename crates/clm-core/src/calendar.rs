//! Maintenance windows and freezes.
//!
//! A local time that daylight saving skips means the first instant after the gap. Of a repeated one, an opening takes
//! the first and a closing the second.

use std::str::FromStr;
use std::time::Duration;

use cronexpr::Crontab;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use crate::time;
use crate::waiting::{Reason, Wait};

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const LONGEST_WINDOW: Duration = Duration::from_secs(31 * 24 * 3600);
/// More than any clock has ever been moved for the summer.
const SHIFT: SignedDuration = SignedDuration::from_hours(3);

#[derive(Debug, Clone)]
pub struct Window {
    /// Runs on the wall clock as if that were UTC. Cron libraries each have their own idea of daylight saving.
    openings: Crontab,
    length: Duration,
    /// The length is measured on the wall clock too.
    closes_by_wall: bool,
    zone: TimeZone,
}

pub fn zone(name: Option<&str>) -> Result<TimeZone, String> {
    let named = |name| {
        TimeZone::get(name)
            .ok()
            .filter(|zone| !zone.is_unknown())
            .ok_or(format!("{name:?} is not a time zone; write it like Europe/Berlin"))
    };
    name.map_or(Ok(TimeZone::UTC), named)
}

fn instant(zone: &TimeZone, wall: DateTime, closing: bool) -> Option<Timestamp> {
    let found = zone.to_ambiguous_timestamp(wall);
    match found.offset() {
        AmbiguousOffset::Gap { .. } => {
            zone.following(found.earlier().ok()?).next().map(|transition| transition.timestamp())
        }
        _ if closing => found.later().ok(),
        _ => found.earlier().ok(),
    }
}

/// `Mon-Thu,Sat` as cron's `1,2,3,4,6`. A range may run over the weekend.
fn weekdays(text: &str) -> Result<String, String> {
    let day = |name: &str| {
        DAYS.iter()
            .position(|day| name.len() >= 3 && day.starts_with(&name.to_lowercase()))
            .ok_or(format!("{name:?} is not a weekday"))
    };
    let mut days = std::collections::BTreeSet::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let first = day(first)?;
        let last = day(last)?;
        days.extend((0..=(last + 7 - first) % 7).map(|step| ((first + step) % 7 + 1).to_string()));
    }
    Ok(Vec::from_iter(days).join(","))
}

/// In minutes from midnight.
fn time_of_day(text: &str) -> Option<u64> {
    let (hour, minute) = text.split_once(':').filter(|(hour, minute)| {
        minute.len() == 2 && [*hour, minute].concat().bytes().all(|byte| byte.is_ascii_digit())
    })?;
    let (hour, minute): (u8, u8) = (hour.parse().ok()?, minute.parse().ok()?);
    Some(u64::from(hour) * 60 + u64::from(minute)).filter(|total| minute < 60 && *total <= 24 * 60)
}

impl Window {
    fn read(text: &str) -> Result<Self, String> {
        let usage = || {
            "write it like \"Mon-Thu 22:00-04:00 Europe/Berlin\" or \"cron(0 22 * * 1-4) 6h Europe/Berlin\"".to_owned()
        };
        let cron = text.strip_prefix("cron(").and_then(|rest| rest.split_once(')'));
        let words: Vec<&str> = cron.map_or(text, |(_, rest)| rest).split_whitespace().collect();
        let (fields, length, rest) = match (cron, &words[..]) {
            (Some((fields, _)), [length, rest @ ..]) if fields.split_whitespace().count() == 5 => {
                (fields.to_owned(), time::parse_duration(length)?, rest)
            }
            (None, [days, hours, rest @ ..]) if !days.contains([':', '(']) => {
                let times = hours
                    .split_once('-')
                    .and_then(|(from, to)| time_of_day(from).filter(|from| *from < 24 * 60).zip(time_of_day(to)));
                let (from, to) = times.ok_or(format!("{hours:?} is not two times of day, like 22:00-04:00"))?;
                if from == to {
                    return Err("it closes as it opens; a whole day is 00:00-24:00".to_owned());
                }
                let minutes = if to > from { to - from } else { to + 24 * 60 - from };
                (
                    format!("{} {} * * {}", from % 60, from / 60, weekdays(days)?),
                    Duration::from_secs(minutes * 60),
                    rest,
                )
            }
            _ => return Err(usage()),
        };
        if rest.len() > 1 {
            return Err(usage());
        }
        if length.is_zero() || length > LONGEST_WINDOW {
            return Err("it must last longer than 0, and 31 days at the most".to_owned());
        }
        let unreadable = |error: cronexpr::Error| {
            format!(
                "cron({fields}) cannot be read: {}",
                error.to_string().lines().last().unwrap_or_default().trim_start_matches([' ', '^'])
            )
        };
        let openings = cronexpr::parse_crontab(&format!("{fields} UTC")).map_err(unreadable)?;
        openings.find_next(Timestamp::UNIX_EPOCH).map_err(|_| "it never opens".to_owned())?;
        Ok(Self { openings, length, closes_by_wall: cron.is_none(), zone: zone(rest.first().copied())? })
    }

    /// The opening and the closing of the occurrence that `now` is in, or else of the next.
    fn occurrence(&self, now: Timestamp) -> Option<(Timestamp, Timestamp)> {
        let wall = self.zone.to_datetime(now).checked_sub(self.length).ok()?.checked_sub(SHIFT).ok()?;
        let mut after = TimeZone::UTC.to_timestamp(wall).ok()?;
        loop {
            let next = self.openings.find_next(after).ok()?;
            let opens = instant(&self.zone, next.datetime(), false)?;
            let closes = if self.closes_by_wall {
                instant(&self.zone, next.datetime().checked_add(self.length).ok()?, true)?
            } else {
                time::after(opens, self.length)
            };
            if closes > now && closes > opens {
                return Some((opens, closes));
            }
            after = next.timestamp();
        }
    }
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::read(text.trim()).map_err(|fault| format!("the window {:?}: {fault}", text.trim()))
    }
}

/// The value of the config item `maintenance_window`.
pub fn windows(item: &str) -> Result<Vec<Window>, String> {
    let windows = item.trim().trim_end_matches(';').split(';').map(str::parse);
    windows.collect::<Result<_, String>>().map_err(|fault| format!("config item maintenance_window: {fault}"))
}

#[derive(Debug, Clone, PartialEq)]
pub struct Freeze {
    pub name: String,
    pub from: Timestamp,
    pub until: Timestamp,
    /// Empty means the whole fleet.
    pub stages: Vec<String>,
}

/// One end of a freeze: a whole day, a local time, or an instant.
pub fn boundary(text: &str, zone: &TimeZone, is_end: bool) -> Result<Timestamp, String> {
    let day = || {
        if text.len() != 10 {
            return None;
        }
        let day = text.parse::<Date>().ok()?;
        if is_end { day.tomorrow().ok() } else { Some(day) }
    };
    let local = match day() {
        Some(day) => instant(zone, day.to_datetime(Time::midnight()), false),
        None => text.parse().ok().and_then(|wall| instant(zone, wall, is_end)),
    };
    text.parse()
        .ok()
        .or(local)
        .ok_or(format!("{text:?} is not a date like 2027-11-25, or a time like 2027-11-25T18:00"))
}

/// What the calendar says of one moment.
#[derive(Debug, Clone, PartialEq)]
pub enum Opening {
    /// With the moment by which to ask again.
    Open(Option<Timestamp>),
    /// With the first moment that is inside a window and outside every freeze.
    Shut(Wait),
}

/// Without any window, all times are inside one.
pub fn consult(windows: &[Window], freezes: &[&Freeze], now: Timestamp) -> Opening {
    let frozen = |at: Timestamp| freezes.iter().find(|freeze| freeze.from <= at && at < freeze.until);
    let next = |at: Timestamp| match windows {
        [] => Some((at, Timestamp::MAX)),
        _ => windows.iter().filter_map(|window| window.occurrence(at)).min(),
    };
    let mut moment = Some(now);
    while let Some((at, (opens, closes))) = moment.and_then(|at| Some((at, next(at)?))) {
        match frozen(opens.max(at)) {
            Some(freeze) => moment = Some(freeze.until),
            None if opens.max(at) == now => {
                return Opening::Open(
                    freezes
                        .iter()
                        .map(|freeze| freeze.from)
                        .chain([closes])
                        .filter(|end| *end > now && *end < Timestamp::MAX)
                        .min(),
                );
            }
            None => return Opening::Shut(shut(frozen(now).copied()).until(opens.max(at))),
        }
    }
    Opening::Shut(shut(frozen(now).copied()))
}

fn shut(freeze: Option<&Freeze>) -> Wait {
    match freeze {
        Some(freeze) => Wait::new(Reason::Freeze, format!("the freeze {} is on", freeze.name)),
        None => Wait::new(Reason::Window, "the maintenance window is closed"),
    }
}
