//! A node pool's machines, as its provider reports them.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;

/// An Auto Scaling group. A pool has one, or one per zone.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Group {
    pub name: String,
    /// Its name in the pool's template.
    pub logical_id: String,
    pub min: u32,
    pub max: u32,
    pub desired: u32,
    pub zones: Vec<String>,
    pub market: Market,
    /// Without those that are terminating.
    pub instances: Vec<Instance>,
    pub suspended: Vec<Process>,
    /// The cluster autoscaler has been told to manage it.
    pub autoscaled: bool,
    pub ledger: Ledger,
    /// Why its last launch failed, while it is short of instances.
    pub launch_failure: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Instance {
    pub id: String,
    pub zone: String,
    /// Equal for instances that were launched the same way.
    pub configuration: String,
    /// The group would launch it this way today.
    pub current: bool,
    pub is_spot: bool,
    pub in_service: bool,
    pub balancing: Balancing,
    pub launched: Timestamp,
}

/// How many of a group's instances are on demand. AWS keeps to it by replacing instances, undrained.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Market {
    pub on_demand_base: u32,
    /// Of the instances above the base.
    pub on_demand_percent: u32,
}

impl Default for Market {
    fn default() -> Self {
        Self { on_demand_base: 0, on_demand_percent: 100 }
    }
}

impl Market {
    pub fn on_demand_among(self, size: u32) -> u32 {
        let base = self.on_demand_base.min(size);
        base + (size - base).saturating_mul(self.on_demand_percent).div_ceil(100)
    }
}

/// An instance's standing in all the load balancers and target groups of its group.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Balancing {
    /// The group has none.
    #[default]
    Unused,
    Healthy,
    /// Registered somewhere, and not healthy everywhere.
    Unhealthy,
    /// Deregistered, with connections still draining.
    Leaving,
    Out,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Process {
    /// Evens out zones by terminating instances, undrained.
    Rebalance,
    Launch,
}

impl Process {
    pub const ALL: [Self; 2] = [Self::Rebalance, Self::Launch];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rebalance => "AZRebalance",
            Self::Launch => "Launch",
        }
    }
}

/// What `clm` has done to a group and must undo. It is kept in a tag on the group, and written before the change.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ledger {
    /// Counts writes, so that a stale read can be told from a fresh one.
    pub serial: u32,
    /// Instances beyond what the group had asked for.
    pub surge: u32,
    /// A change of size that may or may not have happened yet.
    pub intent: Option<Intent>,
    pub min: Option<Moved>,
    pub max: Option<Moved>,
    pub suspended: Vec<Process>,
    /// The cluster autoscaler's tag was taken off.
    pub unscaled: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Intent {
    /// It has happened once the minimum is `Ledger::min`'s `to`.
    Grow { by: u32 },
    /// It has happened once the instance is gone, unless the provider says that the group did not shrink with it.
    Repay { instance: String },
    /// It has happened once desired capacity is `to` or less.
    Withdraw { by: u32, to: u32 },
}

/// A bound that was changed. It is put back only while it still is `to`; otherwise someone has set it since.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Moved {
    pub from: u32,
    pub to: u32,
}

impl Group {
    /// If the group shrank by this instance, AWS would launch another on demand, and end a Spot one to make room.
    pub fn needs_for_base(&self, instance: &Instance) -> bool {
        let on_demand = self.instances.iter().filter(|other| !other.is_spot).count();
        !instance.is_spot && on_demand <= self.market.on_demand_base as usize && on_demand < self.instances.len()
    }

    /// Its maximum once a growth that was begun has happened, be it by a request that lands late.
    pub fn coming_max(&self) -> u32 {
        let is_growing = matches!(self.ledger.intent, Some(Intent::Grow { .. }));
        match self.ledger.min {
            Some(moved) if is_growing => moved.to.max(self.max),
            _ => self.max,
        }
    }
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        *self == Self { serial: self.serial, ..Self::default() }
    }
}

/// `format=1 serial=4 surge=2 max=3:5 suspended=AZRebalance`, in the characters that a tag allows.
impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "format=1 serial={} surge={}", self.serial, self.surge)?;
        match &self.intent {
            Some(Intent::Grow { by }) => write!(f, " grow={by}")?,
            Some(Intent::Repay { instance }) => write!(f, " repay={instance}")?,
            Some(Intent::Withdraw { by, to }) => write!(f, " withdraw={by}:{to}")?,
            None => {}
        }
        for (name, bound) in [("min", self.min), ("max", self.max)] {
            bound.map_or(Ok(()), |Moved { from, to }| write!(f, " {name}={from}:{to}"))?;
        }
        if self.unscaled {
            f.write_str(" unscaled=true")?;
        }
        self.suspended.iter().try_for_each(|process| write!(f, " suspended={}", process.as_str()))
    }
}

impl FromStr for Ledger {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let mut ledger = Self::default();
            for field in text.strip_prefix("format=1 ")?.split_whitespace() {
                let (key, value) = field.split_once('=')?;
                let pair = || value.split_once(':').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
                match key {
                    "serial" => ledger.serial = value.parse().ok()?,
                    "surge" => ledger.surge = value.parse().ok()?,
                    "grow" => ledger.intent = Some(Intent::Grow { by: value.parse().ok()? }),
                    "repay" => ledger.intent = Some(Intent::Repay { instance: value.to_owned() }),
                    "withdraw" => ledger.intent = Some(pair().map(|(by, to)| Intent::Withdraw { by, to })?),
                    "min" => ledger.min = Some(pair().map(|(from, to)| Moved { from, to })?),
                    "max" => ledger.max = Some(pair().map(|(from, to)| Moved { from, to })?),
                    "unscaled" => ledger.unscaled = value.parse().ok()?,
                    "suspended" => ledger.suspended.push(Process::ALL.into_iter().find(|p| p.as_str() == value)?),
                    _ => return None,
                }
            }
            Some(ledger)
        };
        read().ok_or_else(|| format!("cannot read {text:?}, which was edited by hand or written by a newer clm"))
    }
}

/// One remote change to a group.
#[derive(Debug, Clone, PartialEq)]
pub enum GroupChange {
    /// An empty ledger removes the tag.
    Record(Ledger),
    /// Raising the minimum raises desired capacity with it. Unlike setting that, it can never lower it.
    SetBounds {
        min: Option<u32>,
        max: Option<u32>,
    },
    /// Only with launches suspended, and never below the number of instances.
    SetDesired(u32),
    Suspend(Process),
    Resume(Process),
    SetAutoscaled(bool),
    Deregister {
        instance: String,
    },
    Register {
        instance: String,
    },
    Terminate {
        instance: String,
        decrement: bool,
    },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tag_format_is_stable() {
        let text =
            "format=1 serial=4 surge=2 repay=i-0a min=3:2 max=3:5 unscaled=true suspended=AZRebalance suspended=Launch";
        let ledger = Ledger {
            serial: 4,
            surge: 2,
            intent: Some(Intent::Repay { instance: "i-0a".into() }),
            min: Some(Moved { from: 3, to: 2 }),
            max: Some(Moved { from: 3, to: 5 }),
            suspended: Process::ALL.to_vec(),
            unscaled: true,
        };
        assert_eq!(text.parse(), Ok(ledger.clone()));
        assert_eq!(ledger.to_string(), text);
        for intent in [Intent::Grow { by: 2 }, Intent::Withdraw { by: 1, to: 3 }] {
            let ledger = Ledger { intent: Some(intent), ..Ledger::default() };
            assert_eq!(ledger.to_string().parse(), Ok(ledger));
        }
        assert!("format=2 serial=1".parse::<Ledger>().is_err());
    }
}
