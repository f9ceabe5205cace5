//! The rollout policy. `docs/rollouts.md` describes the file.

mod file;

use std::collections::BTreeMap;
use std::time::Duration;

use crate::calendar::{Freeze, Window};
use crate::cluster::Cluster;
use crate::settings::Amount;

#[derive(Debug, Clone)]
pub struct Policy {
    pub stages: Vec<Stage>,
    pub freezes: Vec<Freeze>,
    /// There is no file. Each channel is then promoted on its own, and a failure halts nothing.
    pub implicit: bool,
}

#[derive(Debug, Clone)]
pub struct Stage {
    pub name: String,
    pub selector: Match,
    pub max_concurrent: Option<Amount>,
    pub failure_budget: Amount,
    pub soak: Duration,
    pub needs_approval: bool,
    pub auto_rollback: bool,
    pub windows: Vec<Window>,
    /// How long drains may go on after the window has closed.
    pub window_overrun: Duration,
    pub checks_health: bool,
    pub gates: Vec<GateCheck>,
    pub gate_interval: Duration,
}

/// How a gate's requests are authenticated. Each names the file that has the secret.
#[derive(Debug, Clone, PartialEq)]
pub enum Login {
    Bearer { token_file: String },
    Basic { username: String, password_file: String },
}

#[derive(Debug, Clone, PartialEq)]
pub enum GateCheck {
    Prometheus {
        url: String,
        query: String,
        min: Option<f64>,
        max: Option<f64>,
        login: Option<Login>,
    },
    Http {
        url: String,
        login: Option<Login>,
    },
    /// It runs once, at the end of the soak.
    Command {
        words: Vec<String>,
        timeout: Duration,
    },
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Match {
    /// By the name of a field, or `config_items.KEY`. One of the patterns must fit, where `*` is any text.
    fields: BTreeMap<String, Vec<String>>,
    /// Only the built-in stages have this.
    production: Option<bool>,
}

fn glob(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let rest = parts.next().and_then(|first| text.strip_prefix(first));
    let last = parts.next_back();
    let rest = rest.and_then(|rest| parts.try_fold(rest, |rest, part| rest.split_once(part).map(|(_, after)| after)));
    rest.is_some_and(|rest| last.map_or(rest.is_empty(), |last| rest.ends_with(last)))
}

impl Match {
    pub fn matches(&self, cluster: &Cluster) -> bool {
        let value = |field: &str| match field {
            "environment" => Some(cluster.environment.trim()),
            "channel" => Some(cluster.channel.as_str()),
            "region" => Some(cluster.region.as_str()),
            "id" => Some(cluster.id.as_str()),
            _ => cluster.item(field.strip_prefix("config_items.")?),
        };
        let fits = |(field, patterns): (&String, &Vec<String>)| {
            value(field).is_some_and(|value| patterns.iter().any(|pattern| glob(pattern, value)))
        };
        self.production.is_none_or(|wanted| cluster.is_production() == wanted) && self.fields.iter().all(fits)
    }
}

impl Policy {
    /// The position of the first stage that matches.
    pub fn stage_of(&self, cluster: &Cluster) -> Option<usize> {
        self.stages.iter().position(|stage| stage.selector.matches(cluster))
    }
}

impl Default for Policy {
    fn default() -> Self {
        let stage = |name, production| Stage::new(name, Match { production: Some(production), ..Match::default() });
        Self { stages: vec![stage("test", false), stage("production", true)], freezes: Vec::new(), implicit: true }
    }
}

impl Stage {
    fn new(name: &str, selector: Match) -> Self {
        Self {
            name: name.to_owned(),
            selector,
            max_concurrent: None,
            failure_budget: Amount::Count(0),
            soak: Duration::ZERO,
            needs_approval: false,
            auto_rollback: false,
            windows: Vec::new(),
            window_overrun: Duration::from_secs(3600),
            checks_health: true,
            gates: Vec::new(),
            gate_interval: Duration::from_secs(60),
        }
    }

    pub fn has_checks(&self) -> bool {
        self.checks_health || !self.gates.is_empty()
    }
}
