//! What a controller is given.

use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::Cluster;
use clm_core::state::Scope;
use regex::Regex;

use crate::ports::{Gates, Notifier, PolicySource};
use crate::status::Observer;
use crate::update::Provisioner;
use crate::{Clock, Fence, Records};

/// Which of the registry's clusters are this process's business.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub include: Option<Regex>,
    pub exclude: Option<Regex>,
    /// Empty means all.
    pub providers: Vec<String>,
}

impl Filter {
    pub fn of(scope: &Scope) -> Result<Self, String> {
        let pattern =
            |text: &Option<String>| text.as_deref().map(Regex::new).transpose().map_err(|error| error.to_string());
        Ok(Self {
            include: pattern(&scope.include)?,
            exclude: pattern(&scope.exclude)?,
            providers: scope.providers.clone(),
        })
    }

    pub fn scope(&self) -> Scope {
        let text = |pattern: &Option<Regex>| pattern.as_ref().map(Regex::to_string);
        Scope { include: text(&self.include), exclude: text(&self.exclude), providers: self.providers.clone() }
    }

    pub fn admits(&self, cluster: &Cluster) -> bool {
        let matches = |pattern: &Regex| pattern.is_match(&cluster.infrastructure_account);
        let provider = self.providers.is_empty() || self.providers.contains(&cluster.provider);
        provider && self.include.as_ref().is_none_or(matches) && !self.exclude.as_ref().is_some_and(matches)
    }
}

#[derive(Debug, Clone)]
pub struct Config {
    pub interval: Duration,
    pub workers: usize,
    pub filter: Filter,
    pub dry_run: bool,
    /// A missing state is known to have held nothing.
    pub init_state: bool,
    pub first_retry: Duration,
    pub longest_retry: Duration,
    pub stuck_after: Duration,
    /// `None` turns the checks off.
    pub drift_interval: Option<Duration>,
}

impl Default for Config {
    fn default() -> Self {
        let minutes = |count: u64| Duration::from_secs(count * 60);
        let first_retry = Duration::from_secs(30);
        let longest_retry = minutes(30);
        Self {
            interval: minutes(10),
            workers: 1,
            filter: Filter::default(),
            dry_run: false,
            init_state: false,
            first_retry,
            longest_retry,
            stuck_after: minutes(10),
            drift_interval: Some(minutes(10)),
        }
    }
}

/// What the controller and its jobs work with.
pub struct Parts {
    pub config: Config,
    pub clock: Clock,
    pub records: Records,
    pub provisioner: Provisioner,
    pub observer: Arc<dyn Observer>,
    pub policy: Option<Arc<dyn PolicySource>>,
    pub gates: Arc<dyn Gates>,
    pub notifier: Option<Arc<dyn Notifier>>,
    pub fence: Fence,
}
