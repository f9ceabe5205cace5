//! How nodes are drained and replaced. Flags give the defaults, and config items override them.

use std::str::FromStr;
use std::time::Duration;

use crate::Strings;
use crate::time::parse_duration;

const fn minutes(count: u64) -> Duration {
    Duration::from_secs(count * 60)
}

#[derive(Debug, Clone, PartialEq)]
pub struct DrainSettings {
    pub timeout: Duration,
    /// How often an eviction is tried although its budget looks spent, in case the watch is behind.
    pub poll_interval: Duration,
    pub job_grace: Duration,
    pub volume_timeout: Duration,
    /// How long a workload's replacement pods are waited for, with none of them turning Ready.
    pub ready_timeout: Duration,
    /// Start a Deployment's new pod before the old one goes.
    pub surge: bool,
    /// The same, only for a Deployment of one replica.
    pub surge_single_replicas: bool,
    pub force: bool,
    pub force_rules: ForceRules,
    /// A roll may end a machine although a pod has a local PersistentVolume on it.
    pub allow_local_volume_loss: bool,
}

/// The minimums that must all be met before a blocked pod is deleted.
#[derive(Debug, Clone, PartialEq)]
pub struct ForceRules {
    pub grace_period: Duration,
    pub interval: Duration,
    pub pod_lifetime: Duration,
    pub healthy_sibling_lifetime: Duration,
    pub unhealthy_sibling_lifetime: Duration,
}

impl Default for DrainSettings {
    fn default() -> Self {
        Self {
            timeout: minutes(72 * 60),
            poll_interval: Duration::from_secs(30),
            job_grace: minutes(10),
            volume_timeout: minutes(2),
            ready_timeout: minutes(5),
            surge: false,
            surge_single_replicas: false,
            allow_local_volume_loss: false,
            force: false,
            force_rules: ForceRules {
                grace_period: minutes(6 * 60),
                interval: minutes(5),
                pod_lifetime: minutes(72 * 60),
                healthy_sibling_lifetime: minutes(60),
                unhealthy_sibling_lifetime: minutes(6 * 60),
            },
        }
    }
}

type Fields<'a, T, const N: usize> = [(&'static str, &'a mut T); N];

impl DrainSettings {
    /// Each with the name of its config item.
    fn fields(&mut self) -> (Fields<'_, Duration, 10>, Fields<'_, bool, 4>) {
        let rules = &mut self.force_rules;
        let durations = [
            ("drain_timeout", &mut self.timeout),
            ("drain_poll_interval", &mut self.poll_interval),
            ("drain_job_grace", &mut self.job_grace),
            ("drain_volume_timeout", &mut self.volume_timeout),
            ("drain_ready_timeout", &mut self.ready_timeout),
            ("drain_grace_period", &mut rules.grace_period),
            ("drain_force_evict_interval", &mut rules.interval),
            ("drain_min_pod_lifetime", &mut rules.pod_lifetime),
            ("drain_min_healthy_sibling_lifetime", &mut rules.healthy_sibling_lifetime),
            ("drain_min_unhealthy_sibling_lifetime", &mut rules.unhealthy_sibling_lifetime),
        ];
        let switches = [
            ("drain_force", &mut self.force),
            ("drain_surge", &mut self.surge),
            ("drain_surge_single_replicas", &mut self.surge_single_replicas),
            ("allow_local_volume_loss", &mut self.allow_local_volume_loss),
        ];
        (durations, switches)
    }

    pub fn with_items(&self, items: &Strings) -> Result<Self, String> {
        let mut settings = self.clone();
        let (durations, switches) = settings.fields();
        durations.into_iter().try_for_each(|(key, field)| read(items, key, parse_duration, field))?;
        switches.into_iter().try_for_each(|(key, field)| read(items, key, parse_switch, field))?;
        Ok(settings)
    }

    /// The items that give these settings, whatever they are applied to.
    pub fn into_items(mut self) -> Strings {
        let (durations, switches) = self.fields();
        let durations = durations.map(|(key, value)| (key.to_owned(), format!("{}ms", value.as_millis())));
        durations.into_iter().chain(switches.map(|(key, value)| (key.to_owned(), value.to_string()))).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// `clm` surges, drains and terminates.
    Rolling,
    /// `clm` marks old nodes, and the in-cluster cluster-lifecycle-controller replaces them. Where `clm-agent` runs, that
    /// drains and terminates each node that `clm` grants it.
    Clc,
}

impl FromStr for Strategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "rolling" => Ok(Self::Rolling),
            "clc" => Ok(Self::Clc),
            _ => Err(format!("{text:?} is not a strategy; use rolling or clc")),
        }
    }
}

/// A number, or a share of a whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Amount {
    Count(u32),
    Percent(u32),
}

impl Amount {
    pub fn rounded_up(self, whole: u32) -> u32 {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => whole.saturating_mul(percent).div_ceil(100),
        }
    }

    pub fn rounded_down(self, whole: u32) -> u32 {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => whole.saturating_mul(percent) / 100,
        }
    }

    pub fn is_zero(self) -> bool {
        matches!(self, Self::Count(0) | Self::Percent(0))
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = match text.strip_suffix('%') {
            Some(percent) => percent.trim().parse().ok().filter(|percent| *percent <= 100).map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        };
        amount.ok_or_else(|| format!("{text:?} is neither a number nor a percentage up to 100%"))
    }
}

/// What the flags and the config items say for one pool.
#[derive(Debug, Clone, Default)]
pub struct PoolSettings {
    pub roll: RollSettings,
    pub drain: DrainSettings,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RollSettings {
    /// `None` leaves it to the provider.
    pub strategy: Option<Strategy>,
    pub max_surge: Amount,
    pub max_unavailable: Amount,
    /// Over all the pools of a cluster.
    pub max_parallel_drains: u32,
    /// From an instance's launch until it is ready.
    pub join_timeout: Duration,
    /// How long a drain may be blocked before other nodes get its turn.
    pub stall_timeout: Duration,
    pub deregistration_timeout: Duration,
    /// How long the cluster may stay less healthy than it was.
    pub health_timeout: Duration,
    /// How long the Pod that upgrades a host may run.
    pub upgrade_timeout: Duration,
    /// Waiting nodes get `NoSchedule` and not `PreferNoSchedule`.
    pub repel_pods: bool,
}

impl Default for RollSettings {
    fn default() -> Self {
        Self {
            strategy: None,
            max_surge: Amount::Percent(25),
            max_unavailable: Amount::Count(0),
            max_parallel_drains: 10,
            join_timeout: minutes(15),
            stall_timeout: minutes(5),
            deregistration_timeout: minutes(10),
            health_timeout: minutes(15),
            upgrade_timeout: minutes(60),
            repel_pods: false,
        }
    }
}

impl RollSettings {
    pub fn with_items(&self, items: &Strings) -> Result<Self, String> {
        let mut settings = self.clone();
        let at_least_one = |text: &str| {
            text.parse().ok().filter(|count| *count > 0).ok_or_else(|| format!("{text:?} is not a number above 0"))
        };
        read(items, "update_strategy", |text| text.parse().map(Some), &mut settings.strategy)?;
        read(items, "max_surge", str::parse, &mut settings.max_surge)?;
        read(items, "max_unavailable", str::parse, &mut settings.max_unavailable)?;
        read(items, "max_parallel_drains", at_least_one, &mut settings.max_parallel_drains)?;
        read(items, "node_join_timeout", parse_duration, &mut settings.join_timeout)?;
        read(items, "drain_stall_timeout", parse_duration, &mut settings.stall_timeout)?;
        read(items, "deregistration_timeout", parse_duration, &mut settings.deregistration_timeout)?;
        read(items, "health_timeout", parse_duration, &mut settings.health_timeout)?;
        read(items, "host_upgrade_timeout", parse_duration, &mut settings.upgrade_timeout)?;
        read(items, "decommission_node_no_schedule_taint", parse_switch, &mut settings.repel_pods)?;
        if settings.max_surge.is_zero() && settings.max_unavailable.is_zero() {
            return Err("max_surge and max_unavailable are both 0, so no node could be replaced; raise one".to_owned());
        }
        Ok(settings)
    }

    /// One node at a time, and never fewer than before, whatever the items say.
    pub fn for_control_plane(self) -> Self {
        Self { max_surge: Amount::Count(1), max_unavailable: Amount::Count(0), repel_pods: false, ..self }
    }
}

/// Whether a config item says how nodes are drained and replaced, and not what they run.
pub fn is_setting(key: &str) -> bool {
    const OF_ROLLS: [&str; 10] = [
        "host_upgrade_timeout",
        "update_strategy",
        "max_surge",
        "max_unavailable",
        "max_parallel_drains",
        "node_join_timeout",
        "drain_stall_timeout",
        "deregistration_timeout",
        "health_timeout",
        "decommission_node_no_schedule_taint",
    ];
    let mut drain = DrainSettings::default();
    let (durations, switches) = drain.fields();
    OF_ROLLS.contains(&key)
        || durations.iter().any(|(name, _)| *name == key)
        || switches.iter().any(|(name, _)| *name == key)
}

pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

/// An empty item counts as not set.
fn read<T>(items: &Strings, key: &str, parse: impl Fn(&str) -> Result<T, String>, field: &mut T) -> Result<(), String> {
    if let Some(text) = items.get(key).map(|text| text.trim()).filter(|text| !text.is_empty()) {
        *field = parse(text).map_err(|reason| format!("config item {key}: {reason}"))?;
    }
    Ok(())
}
