//! What the controller remembers of one cluster from one poll to the next.

use std::sync::{Arc, Mutex};

use clm_core::cluster::{Cluster, Lifecycle};
use clm_core::cluster_hash::cluster_hash;
use clm_core::edits::{EditLog, Hashes};
use clm_core::fleet::Failure;
use clm_core::health::Rollouts;
use clm_core::registry::{GUARDS, MAY_BE_CUT};
use clm_core::state::ClusterState;
use clm_core::version::{Revision, Version};
use clm_core::waiting::{Reason, Wait};
use clm_core::{list_briefly, time};
use jiff::Timestamp;

use super::drift::DriftWatch;
use super::{GRACE_POLLS, Parts};
use crate::records::Moment;
use crate::status::Live;
use crate::update::HealthMemory;

#[derive(Default)]
pub struct Known {
    /// As the registry lists it. A release may give it an earlier record: see [`Self::record_at`].
    pub cluster: Arc<Cluster>,
    pub hash: String,
    pub stored: Arc<ClusterState>,
    pub hashes: Hashes,
    /// Its edit log has taken in the listed record.
    pub is_noted: bool,
    /// A change of `channel` moves it only once its stage has admitted that.
    pub track: String,
    pub may_change_track: bool,
    pub fault: Option<String>,
    pub listed: Moment,
    /// Since when the registry has not listed it, and in how many polls.
    pub absent: Option<(Timestamp, u32)>,
    pub same_pools: SamePools,
    /// The registry may have been cut off in its record.
    pub may_be_cut: bool,
    /// Since when such a record has lacked a block or a window that it had, and in how many polls.
    pub guard_vanished: Option<(Timestamp, u32)>,
    /// The registry has just stopped listing these, which is no edit yet.
    pub kept_pools: Vec<String>,
    pub failure: Option<Failure>,
    /// The pools whose removal is put off, and the head and hash that all else was done for.
    pub deferred: Option<(Vec<String>, Option<Revision>, String)>,
    /// Its stamp names another state.
    pub has_foreign_stamp: bool,
    /// An update of this process has ended.
    pub was_updated: bool,
    /// No marks of an unfinished update are left, as far as this process can tell.
    pub is_cleaned_up: bool,
    /// After a clean-up that failed, when to try again.
    pub clean_up_at: Option<Timestamp>,
    pub health: Option<(Version, Arc<HealthMemory>)>,
    pub rollouts: Arc<Mutex<Rollouts>>,
    pub drift: Arc<DriftWatch>,
    pub outdated_since: Option<Timestamp>,
    pub last_update: Option<Live>,
    /// In a dry run, the last version that was previewed.
    pub previewed: Option<Version>,
}

/// Since when a cluster has had the same pools, and in how many polls.
#[derive(Default)]
pub struct SamePools {
    pub since: Timestamp,
    pub polls: u32,
}

/// The track that a cluster follows in a release. The log may lag behind the listed record.
pub fn track_at(parts: &Parts, log: &EditLog, edited: Option<Timestamp>) -> Result<String, String> {
    let overrides = log.value_at("config_items.override_channel", edited);
    parts.provisioner.sources.track_of(log.value_at("channel", edited).unwrap_or_default(), overrides)
}

impl Known {
    pub fn set(&mut self, parts: &Parts, mut cluster: Cluster) {
        parts.records.overlay(&mut cluster, self.listed);
        let stored = parts.records.state_cell.cluster(&cluster.id);
        let mut is_news = !Arc::ptr_eq(&stored, &self.stored) && stored.registry != self.stored.registry;
        self.stored = stored;
        if *self.cluster != cluster || self.hash.is_empty() {
            let hash = cluster_hash(&cluster);
            is_news |= hash != self.hash;
            self.is_noted &= hash == self.hash;
            self.hash = hash;
            self.cluster = Arc::new(cluster);
        }
        if is_news {
            self.derive(parts);
        }
    }

    /// A record that may be cut off keeps its block and its window, until further polls agree that they are gone.
    pub fn keep_vanished_guards(&mut self, parts: &Parts, listed: &mut Cluster) {
        let lost = |key: &&str| {
            let had = self.cluster.item(key)?;
            let has = listed.item(key);
            has.is_none_or(|has| has != had && had.starts_with(has)).then(|| ((*key).to_owned(), had.to_owned()))
        };
        let vanished: Vec<_> = if self.may_be_cut { GUARDS.iter().filter_map(lost).collect() } else { Vec::new() };
        let now = parts.clock.now();
        let earlier = self.guard_vanished.take();
        let (since, polls) = earlier.unwrap_or((now, 0));
        let is_agreed = polls >= GRACE_POLLS && time::between(since, now) >= parts.config.interval * GRACE_POLLS;
        if vanished.is_empty() || is_agreed {
            return;
        }
        if earlier.is_none() {
            let keys = list_briefly(vanished.iter().map(|(key, _)| key));
            tracing::warn!(cluster = %listed.id, "{keys} is gone, but holds until {GRACE_POLLS} more polls agree; {MAY_BE_CUT}");
        }
        self.guard_vanished = Some((since, polls + 1));
        listed.config_items.extend(vanished);
    }

    /// Shows what has been written since.
    pub fn reread(&mut self, parts: &Parts) {
        self.set(parts, Cluster::clone(&self.cluster));
    }

    fn derive(&mut self, parts: &Parts) {
        let listed_track = parts.provisioner.sources.track(&self.cluster).unwrap_or(self.cluster.channel.clone());
        let Some(log) = self.log() else {
            self.hashes = Hashes::constant(self.hash.clone());
            self.track = listed_track;
            self.may_change_track = false;
            self.kept_pools = Vec::new();
            return;
        };
        let track = track_at(parts, log, None).unwrap_or(listed_track.clone());
        let hashes = log.hashes(&self.cluster);
        let kept_pools = log.kept_pools(&self.cluster);
        self.may_change_track = track != listed_track || log.has_changed_channel();
        self.hashes = hashes;
        self.track = track;
        self.kept_pools = kept_pools;
    }

    /// A cluster that is being decommissioned goes by the listed record alone.
    pub fn log(&self) -> Option<&EditLog> {
        let is_leaving =
            matches!(self.cluster.lifecycle(), Some(Lifecycle::DecommissionRequested | Lifecycle::Decommissioned));
        if is_leaving { None } else { self.stored.registry.as_ref() }
    }

    pub fn applied(&self) -> Option<Timestamp> {
        self.log()?.applied
    }

    /// The record that a release gives it.
    pub fn record_at(&self, edited: Option<Timestamp>) -> Arc<Cluster> {
        if let Some(log) = self.log()
            && self.hashes.at(edited) != self.hash
        {
            Arc::new(log.record_at(&self.cluster, edited))
        } else {
            self.cluster.clone()
        }
    }

    pub fn removal_due(&self, parts: &Parts) -> Timestamp {
        time::after(self.same_pools.since, parts.config.interval * GRACE_POLLS)
    }

    pub fn may_remove_pools(&self, parts: &Parts) -> bool {
        !self.may_be_cut && self.same_pools.polls > GRACE_POLLS && parts.clock.now() >= self.removal_due(parts)
    }

    pub fn pool_removal(&self, parts: &Parts, pools: &[String]) -> Wait {
        let lack = format!("the registry no longer lists node pool {}", list_briefly(pools));
        if self.may_be_cut {
            return Wait::new(Reason::PoolRemoval, format!("{lack}; {MAY_BE_CUT}"));
        }
        let wait = Wait::new(Reason::PoolRemoval, format!("{lack}; it is removed if {GRACE_POLLS} more polls agree"));
        wait.until(self.removal_due(parts).max(parts.clock.now()))
    }
}
