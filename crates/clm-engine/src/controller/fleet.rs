//! What the controller remembers of each cluster from one poll to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use clm_core::cluster::{Cluster, ClusterId};
use clm_core::fleet::{Failure, Head, Member, PeerCluster, StageStates};
use clm_core::registry::{Entry, MAY_BE_CUT};
use clm_core::version::{Revision, Version, cluster_hash};
use clm_core::waiting::{Reason, Wait};
use clm_core::{list_briefly, time};
use jiff::Timestamp;

use super::job::Job;
use super::polls::{Heads, Listed, PeerView};
use super::{GRACE_POLLS, Parts};
use crate::records::Moment;
use crate::status::{Live, UpdateRecord};
use crate::update::{HealthMemory, Request};

const NOT_FETCHED: &str = "its channel has not been fetched yet";

#[derive(Default)]
pub struct Known {
    pub cluster: Arc<Cluster>,
    pub hash: String,
    pub track: String,
    pub fault: Option<String>,
    listed: Moment,
    /// Since when the registry has not listed it, and in how many polls.
    absent: Option<(Timestamp, u32)>,
    /// Since when it has had the same pools, and in how many polls.
    same_pools: (Timestamp, u32),
    /// The registry may have been cut off in its record.
    may_be_cut: bool,
    pub failure: Option<Failure>,
    /// The pools whose removal is put off, and the head and hash that all else was done for.
    pub deferred: Option<(Vec<String>, Option<Revision>, String)>,
    /// No marks of an unfinished update are left, as far as this process can tell.
    pub released: bool,
    /// After a release that failed, when to try again.
    pub release_at: Option<Timestamp>,
    pub health: Option<(Version, Arc<HealthMemory>)>,
    pub outdated_since: Option<Timestamp>,
    pub last_update: Option<Live>,
    pub history: Arc<[UpdateRecord]>,
    /// In a dry run, the last version that was previewed.
    pub previewed: Option<Version>,
}

#[derive(Default)]
pub struct Fleet {
    pub clusters: BTreeMap<ClusterId, Known>,
    /// All that the registry lists, ours or not, in its order.
    listed: Option<Vec<Arc<Cluster>>>,
    /// The other controllers' clusters, each with its track.
    foreign: Vec<(Arc<Cluster>, String)>,
    pub heads: Heads,
    /// The revisions that statuses name, by id. `None` is one that the channel does not have.
    pub revisions: BTreeMap<String, Option<Revision>>,
    pub peers: Vec<PeerView>,
    /// The last poll of the registry failed.
    pub is_stale: bool,
    /// Until then, what an earlier process has left unfinished is not touched.
    pub quiet_until: Timestamp,
    warnings: BTreeSet<String>,
}

impl Known {
    fn set(&mut self, parts: &Parts, mut cluster: Cluster) {
        parts.records.overlay(&mut cluster, self.listed);
        if *self.cluster != cluster || self.hash.is_empty() {
            (self.hash, self.cluster) = (cluster_hash(&cluster), Arc::new(cluster));
        }
    }

    /// Shows what a job has written.
    pub fn reread(&mut self, parts: &Parts) {
        self.set(parts, Cluster::clone(&self.cluster));
    }

    fn removal_due(&self, parts: &Parts) -> Timestamp {
        time::after(self.same_pools.0, parts.config.interval * GRACE_POLLS)
    }

    pub fn may_remove_pools(&self, parts: &Parts) -> bool {
        !self.may_be_cut && self.same_pools.1 > GRACE_POLLS && parts.clock.now() >= self.removal_due(parts)
    }
}

impl Fleet {
    pub fn is_listed(&self) -> bool {
        self.listed.is_some()
    }

    pub fn relist(&mut self, parts: &Parts, Listed { listing, moment }: Listed) {
        let now = parts.clock.now();
        let faults = listing
            .entries
            .iter()
            .filter(|entry| parts.config.filter.admits(&entry.cluster))
            .filter_map(|entry| entry.fault.clone());
        let warnings: BTreeSet<String> = listing.warnings.into_iter().chain(faults).collect();
        warnings.difference(&self.warnings).for_each(|warning| tracing::warn!("{warning}"));
        (self.warnings, self.is_stale) = (warnings, false);

        let cut = listing.entries.last().filter(|_| listing.may_be_cut).map(|entry| entry.cluster.id.clone());
        let (mut before, mut listed) = (std::mem::take(&mut self.clusters), Vec::new());
        self.foreign.clear();
        for Entry { mut cluster, fault } in listing.entries {
            let earlier = before.remove(&cluster.id);
            if !parts.config.filter.admits(&cluster) {
                parts.records.overlay(&mut cluster, moment);
                let (track, cluster) =
                    (parts.provisioner.sources.track(&cluster).unwrap_or_default(), Arc::new(cluster));
                listed.push(cluster.clone());
                self.foreign.push((cluster, track));
                continue;
            }
            let mut known = earlier.unwrap_or_default();
            let names =
                |cluster: &Cluster| cluster.node_pools.iter().map(|pool| pool.name.clone()).collect::<BTreeSet<_>>();
            let is_same = known.same_pools.1 > 0 && names(&known.cluster) == names(&cluster);
            known.same_pools =
                if is_same { (known.same_pools.0, known.same_pools.1.saturating_add(1)) } else { (now, 1) };
            let track = parts.provisioner.sources.track(&cluster);
            known.may_be_cut = cut.as_ref() == Some(&cluster.id);
            known.fault = fault.or(track.clone().err());
            (known.track, known.listed, known.absent) =
                (track.unwrap_or_else(|_| cluster.channel.clone()), moment, None);
            known.set(parts, cluster);
            listed.push(known.cluster.clone());
            self.clusters.insert(known.cluster.id.clone(), known);
        }
        for (id, mut known) in before {
            let (since, polls) = known.absent.get_or_insert((now, 0));
            *polls += 1;
            if *polls <= GRACE_POLLS || time::between(*since, now) < parts.config.interval * GRACE_POLLS {
                self.clusters.insert(id, known);
            } else {
                tracing::warn!(cluster = %id, "the registry no longer lists the cluster, so it is left as it is");
            }
        }
        self.listed = Some(listed);
    }

    pub fn request(&self, parts: &Parts, id: &ClusterId, version: &Version) -> Option<Request> {
        let known = self.clusters.get(id)?;
        let (cluster, revision, may_remove_pools) =
            (known.cluster.clone(), version.revision.clone(), known.may_remove_pools(parts));
        Some(Request { account: self.account(&cluster), cluster, revision, may_remove_pools, health: Arc::default() })
    }

    fn account(&self, cluster: &Cluster) -> Arc<[Arc<Cluster>]> {
        let neighbours =
            self.listed.iter().flatten().filter(|other| other.infrastructure_account == cluster.infrastructure_account);
        neighbours.map(|other| self.clusters.get(&other.id).map_or(other, |known| &known.cluster).clone()).collect()
    }

    fn is_placed(&self, cluster: &Cluster) -> bool {
        let id = Version::revision_of(&cluster.status.current_version);
        id.is_empty() || self.revisions.contains_key(id)
    }

    pub fn has_versions(&self) -> bool {
        self.clusters
            .values()
            .any(|known| !known.cluster.status.current_version.is_empty() || known.cluster.status.is_unfinished())
    }

    pub fn peer_clusters(&self) -> Vec<PeerCluster<'_>> {
        let peer = |cluster| self.peers.iter().position(|peer| peer.filter.admits(cluster));
        self.foreign.iter().map(|(cluster, track)| PeerCluster { cluster, track, peer: peer(cluster) }).collect()
    }

    pub fn head<'a>(&'a self, known: &'a Known) -> Result<&'a Head, &'a str> {
        match (&known.fault, self.heads.get(&known.track)) {
            (Some(fault), _) | (_, Some(Err(fault))) => Err(fault),
            // Where a cluster stands tells which milestones it has passed.
            (_, Some(Ok(head))) if head.milestones.is_empty() || self.is_placed(&known.cluster) => Ok(head),
            _ => Err(NOT_FETCHED),
        }
    }

    pub fn is_inherited(&self, known: &Known, now: Timestamp) -> bool {
        now < self.quiet_until && known.cluster.status.is_unfinished() && known.history.is_empty()
    }

    /// Reasons not to start that the planner cannot know of.
    pub fn holds(&self, parts: &Parts, general: Option<&Wait>, now: Timestamp) -> BTreeMap<ClusterId, Wait> {
        let hold = |known: &Known| match &known.deferred {
            _ if general.is_some() => general.cloned(),
            // What was last read may have been replaced by a block since.
            _ if self.is_stale => Some(Wait::new(Reason::Registry, "the registry cannot be read")),
            _ if self.is_inherited(known, now) => Some(
                Wait::new(Reason::Retry, "the last requests of an earlier process may still land")
                    .until(self.quiet_until),
            ),
            _ if known.absent.is_some() => {
                Some(Wait::new(Reason::Registry, "the registry has stopped listing the cluster"))
            }
            _ if known.previewed.as_ref().is_some_and(|seen| {
                seen.cluster_hash == known.hash && self.head(known).is_ok_and(|head| head.revision.id == seen.revision)
            }) =>
            {
                Some(Wait::new(Reason::DryRun, "this is a dry run, and the log says what would change"))
            }
            Some((pools, head, hash))
                if head.as_ref() == self.head(known).ok().map(|head| &head.revision)
                    && *hash == known.hash
                    && !known.may_remove_pools(parts) =>
            {
                let lack = format!("the registry no longer lists node pool {}", list_briefly(pools));
                Some(match known.may_be_cut {
                    true => Wait::new(Reason::PoolRemoval, format!("{lack}; {MAY_BE_CUT}")),
                    false => Wait::new(
                        Reason::PoolRemoval,
                        format!("{lack}; it is removed if {GRACE_POLLS} more polls agree"),
                    )
                    .until(known.removal_due(parts).max(now)),
                })
            }
            _ => None,
        };
        self.clusters.iter().filter_map(|(id, known)| Some((id.clone(), hold(known)?))).collect()
    }

    pub fn members<'a>(
        &'a self,
        jobs: &'a BTreeMap<ClusterId, Job>,
        holds: &'a BTreeMap<ClusterId, Wait>,
        lanes: &'a StageStates,
    ) -> Vec<Member<'a>> {
        let mut revisions: BTreeMap<&str, &Revision> =
            self.revisions.values().flatten().map(|it| (it.id.as_str(), it)).collect();
        let stored = lanes.values().flat_map(BTreeMap::values).flat_map(|lane| lane.target.iter().chain(&lane.proofs));
        revisions.extend(stored.map(|it| (it.id.as_str(), it)));
        let member = |(id, known): (&ClusterId, &'a Known)| Member {
            cluster: &known.cluster,
            hash: &known.hash,
            track: &known.track,
            head: self.head(known),
            current: revisions.get(Version::revision_of(&known.cluster.status.current_version)).copied(),
            next: revisions.get(Version::revision_of(&known.cluster.status.next_version)).copied(),
            hold: holds.get(id),
            running: jobs.get(id).and_then(|job| job.update.as_ref()),
            failure: known.failure.as_ref(),
        };
        self.clusters.iter().map(member).collect()
    }

    /// Its channel's state is known, be it good or bad.
    pub fn is_fetched(&self, known: &Known) -> bool {
        self.head(known) != Err(NOT_FETCHED)
    }
}
