//! Takes in what the polls bring.

use std::collections::BTreeSet;

use clm_core::version::Version;

use super::polls::News;
use super::{Controller, PEERS};
use crate::ports::Error;

impl Controller {
    pub(super) fn learn(&mut self, news: News) {
        let (part, error) = self.absorb(news);
        self.set_problem(part, error.map(|error| error.message));
    }

    /// Gives the part that the news is of, and what is wrong with it.
    pub(super) fn absorb(&mut self, news: News) -> (&'static str, Option<Error>) {
        let (part, result) = match news {
            News::Registry(listed) => {
                self.fleet.is_stale = listed.is_err();
                (
                    "registry",
                    listed
                        .map(|listed| {
                            self.edit_clock.listed(listed.began);
                            self.fleet.relist(&self.parts, listed);
                        })
                        .map_err(|error| error.during("cannot read the registry")),
                )
            }
            News::Policy(policy) => (
                "policy",
                policy
                    .map(|policy| self.policy = policy)
                    .map_err(|error| error.during("the last good rollout policy stays in force")),
            ),
            News::Peers(peers) => {
                let heads = peers.iter().flatten().flat_map(|peer| peer.state.heads.values());
                if self.edit_clock.hear(heads.filter_map(|head| head.edited).max(), self.parts.clock.now()) {
                    self.control.handle().trigger.pull();
                }
                (PEERS, peers.map(|peers| self.fleet.peers = peers))
            }
            News::Heads { heads, revisions, error } => {
                for (track, head) in heads {
                    match (self.fleet.heads.insert(track.clone(), head.clone()), head) {
                        (Some(Err(before)), Err(fault)) if before == fault => {}
                        (_, Err(fault)) => tracing::warn!("the clusters on channel {track} get no update: {fault}"),
                        (Some(Err(_)), Ok(_)) => tracing::info!("channel {track} is back"),
                        _ => {}
                    }
                }
                let current = self.fleet.clusters.values().map(|known| &known.cluster.status.current_version);
                let running = self.jobs.values().map(|job| job.release.id.as_str());
                let in_use: BTreeSet<&str> = current.map(|it| Version::revision_of(it)).chain(running).collect();
                self.fleet.revisions.retain(|id, _| in_use.contains(id.as_str()));
                self.is_pruning_due = error.is_none();
                self.fleet.revisions.extend(revisions);
                ("channel", error.map_or(Ok(()), Err))
            }
        };
        if result.is_ok() {
            self.last_polls.insert(part, self.parts.clock.now());
        }
        (part, result.err())
    }
}
