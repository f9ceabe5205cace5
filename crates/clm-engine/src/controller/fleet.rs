//! The clusters that the registry lists, as the planner is to see them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use clm_core::cluster::{Cluster, ClusterId};
use clm_core::fleet::{Head, Member, PeerCluster, StageStates};
use clm_core::registry::Entry;
use clm_core::time;
use clm_core::version::{Revision, Version};
use clm_core::waiting::{Reason, Wait};
use jiff::Timestamp;

use super::job::Job;
use super::known::{Known, SamePools};
use super::ownership::{StateLoss, shows_loss};
use super::polls::{Heads, Listed, PeerView};
use super::{GRACE_POLLS, Parts};
use crate::lock;
use crate::update::UpdateRequest;

const NOT_FETCHED: &str = "its channel has not been fetched yet";

type Account = Arc<[Arc<Cluster>]>;

#[derive(Default)]
pub struct Fleet {
    pub clusters: BTreeMap<ClusterId, Known>,
    /// All that the registry lists, ours or not, by account and in its order.
    listed: Option<BTreeMap<String, Vec<Arc<Cluster>>>>,
    /// The same as a release has them, once that has been asked for.
    accounts: Mutex<BTreeMap<(String, Option<Timestamp>), Account>>,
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

impl Fleet {
    pub fn is_listed(&self) -> bool {
        self.listed.is_some()
    }

    pub fn relist(&mut self, parts: &Parts, Listed { listing, moment, .. }: Listed) {
        let now = parts.clock.now();
        let faults = listing
            .entries
            .iter()
            .filter(|entry| parts.config.filter.admits(&entry.cluster))
            .filter_map(|entry| entry.fault.clone());
        let warnings: BTreeSet<String> = listing.warnings.into_iter().chain(faults).collect();
        warnings.difference(&self.warnings).for_each(|warning| tracing::warn!("{warning}"));
        self.warnings = warnings;
        self.is_stale = false;

        let cut = if listing.may_be_cut { listing.entries.last().map(|entry| entry.cluster.id.clone()) } else { None };
        let mut before = std::mem::take(&mut self.clusters);
        let mut listed = BTreeMap::<String, Vec<_>>::new();
        let mut list = |cluster: &Arc<Cluster>| {
            listed.entry(cluster.infrastructure_account.clone()).or_default().push(cluster.clone());
        };
        self.foreign.clear();
        self.forget_accounts();
        for Entry { mut cluster, fault } in listing.entries {
            let earlier = before.remove(&cluster.id);
            if !parts.config.filter.admits(&cluster) {
                parts.records.overlay(&mut cluster, moment);
                let track = parts.provisioner.sources.track(&cluster).unwrap_or_default();
                let cluster = Arc::new(cluster);
                list(&cluster);
                self.foreign.push((cluster, track));
                continue;
            }
            let mut known = earlier.unwrap_or_default();
            let names =
                |cluster: &Cluster| cluster.node_pools.iter().map(|pool| pool.name.clone()).collect::<BTreeSet<_>>();
            if known.same_pools.polls > 0 && names(&known.cluster) == names(&cluster) {
                known.same_pools.polls = known.same_pools.polls.saturating_add(1);
            } else {
                known.same_pools = SamePools { since: now, polls: 1 };
            }
            known.may_be_cut = cut.as_ref() == Some(&cluster.id);
            known.keep_vanished_guards(parts, &mut cluster);
            known.fault = fault.or(parts.provisioner.sources.track(&cluster).err());
            known.listed = moment;
            known.absent = None;
            known.set(parts, cluster);
            list(&known.cluster);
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

    /// Shows what has been written of these clusters.
    pub fn reread(&mut self, parts: &Parts, ids: &[ClusterId]) {
        for id in ids {
            self.clusters.get_mut(id).into_iter().for_each(|known| known.reread(parts));
        }
    }

    pub fn forget_accounts(&self) {
        lock(&self.accounts).clear();
    }

    /// For the channel's revision, and the registry edits up to `edited`.
    pub fn request(&self, parts: &Parts, known: &Known, revision: &str, edited: Option<Timestamp>) -> UpdateRequest {
        UpdateRequest {
            cluster: known.record_at(edited),
            account: self.account(&known.cluster.infrastructure_account, edited),
            revision: revision.to_owned(),
            edited,
            may_remove_pools: known.may_remove_pools(parts),
            later_pools: known.cluster.node_pools.iter().map(|pool| pool.name.clone()).collect(),
            had_pools: known.log().is_some_and(|log| log.has_changed_pools()),
            health: Arc::default(),
            is_rollback: false,
            owner: None,
        }
    }

    /// Templates can read a cluster's neighbours, so their edits go through the stages too.
    fn account(&self, name: &str, edited: Option<Timestamp>) -> Account {
        let record =
            |listed: &Arc<Cluster>| self.clusters.get(&listed.id).map_or(listed.clone(), |it| it.record_at(edited));
        let collect = || self.listed.iter().filter_map(|listed| listed.get(name)).flatten().map(record).collect();
        lock(&self.accounts).entry((name.to_owned(), edited)).or_insert_with(collect).clone()
    }

    fn is_placed(&self, cluster: &Cluster) -> bool {
        let id = Version::revision_of(&cluster.status.current_version);
        id.is_empty() || self.revisions.contains_key(id)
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
        now < self.quiet_until && known.cluster.status.is_unfinished() && !known.was_updated
    }

    /// Reasons not to start that the planner cannot know of.
    pub fn holds(
        &self,
        parts: &Parts,
        general: Option<&Wait>,
        loss: Option<&StateLoss>,
        now: Timestamp,
    ) -> BTreeMap<ClusterId, Wait> {
        let state = parts.records.state_cell.state();
        let hold = |known: &Known| match &known.deferred {
            _ if general.is_some() => general.cloned(),
            _ if let Some(loss) = loss.filter(|loss| loss.holds_all || shows_loss(known, &state)) => {
                Some(loss.wait.clone())
            }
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
                self.head(known).is_ok_and(|Head { revision: head, .. }| {
                    head.id == seen.revision && seen.cluster_hash == known.hash
                })
            }) =>
            {
                Some(Wait::new(Reason::DryRun, "this is a dry run, and the log says what would change"))
            }
            Some((pools, head, hash))
                if head.as_ref() == self.head(known).ok().map(|head| &head.revision)
                    && *hash == known.hash
                    && !known.may_remove_pools(parts) =>
            {
                Some(known.pool_removal(parts, pools))
            }
            _ => None,
        };
        self.clusters.iter().filter_map(|(id, known)| Some((id.clone(), hold(known)?))).collect()
    }

    pub fn members<'a>(
        &'a self,
        jobs: &'a BTreeMap<ClusterId, Job>,
        holds: &'a BTreeMap<ClusterId, Wait>,
        stage_states: &'a StageStates,
    ) -> Vec<Member<'a>> {
        let mut revisions: BTreeMap<&str, &Revision> =
            self.revisions.values().flatten().map(|it| (it.id.as_str(), it)).collect();
        let stored = stage_states
            .values()
            .flat_map(BTreeMap::values)
            .flat_map(|stage_state| stage_state.target.iter().chain(&stage_state.proofs));
        revisions.extend(stored.map(|it| (it.id.as_str(), it)));
        let member = |(id, known): (&ClusterId, &'a Known)| Member {
            cluster: &known.cluster,
            hashes: &known.hashes,
            applied: known.applied(),
            track: &known.track,
            head: self.head(known),
            current: revisions.get(Version::revision_of(&known.cluster.status.current_version)).copied(),
            next: revisions.get(Version::revision_of(&known.cluster.status.next_version)).copied(),
            hold: holds.get(id),
            running: jobs.get(id).and_then(|job| job.update.as_ref()),
            failure: known.failure.as_ref(),
            stall: known.stored.stall.as_ref(),
        };
        self.clusters.iter().map(member).collect()
    }

    /// Its channel's state is known, be it good or bad.
    pub fn is_fetched(&self, known: &Known) -> bool {
        self.head(known) != Err(NOT_FETCHED)
    }
}
