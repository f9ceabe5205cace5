//! Lets go of the halts that `clm` ordered itself, once the fleet has left their revisions behind.
//!
//! Otherwise each bad commit would add to the stored state for good. Content that comes back later starts at the first
//! stage, like any other.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::{FleetInput, Order, Origin, Verb};
use crate::time;
use crate::version::{Revision, Version};

const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// An operator's orders never lapse.
pub fn lapsed(input: &FleetInput, now: Timestamp) -> Vec<Order> {
    let is_old = |order: &&Order| {
        order.verb == Verb::Halt && order.origin == Origin::Automatic && time::between(order.at, now) >= KEPT_FOR
    };
    input.orders.0.iter().filter(is_old).filter(|order| is_left_behind(input, &order.revision)).cloned().collect()
}

fn is_left_behind(input: &FleetInput, revision: &Revision) -> bool {
    let is_other = |other: &Revision| other.tree != revision.tree;
    let is_unnamed = |cluster: &crate::cluster::Cluster| {
        let versions = [&cluster.status.current_version, &cluster.status.next_version];
        versions.iter().all(|version| Version::revision_of(version) != revision.id)
    };
    let stage_states = [input.stage_states].into_iter().chain(input.peers.iter().map(|peer| peer.stage_states));
    let mut remembered = stage_states
        .flat_map(|stage_states| stage_states.values().flat_map(|stages| stages.values()))
        .flat_map(|stage_state| stage_state.target.iter().chain(&stage_state.proofs).chain(&stage_state.heads));
    // The head of a track that only another controller follows is not known here.
    let tracks: BTreeSet<&str> = input.members.iter().map(|member| member.track).collect();
    // Only the halt may be what keeps an approval from taking effect.
    let admits = |order: &&Order| matches!(order.verb, Verb::Approve | Verb::Override { .. });
    remembered.all(is_other)
        && input.orders.0.iter().filter(admits).all(|order| is_other(&order.revision))
        && !tracks.is_empty()
        && input
            .peer_clusters
            .iter()
            .all(|peer_cluster| tracks.contains(peer_cluster.track) && is_unnamed(peer_cluster.cluster))
        && input.members.iter().all(|member| {
            is_unnamed(member.cluster)
                && member.current.into_iter().chain(member.next).all(is_other)
                && member.head.is_ok_and(|head| is_other(&head.revision) && head.milestones.iter().all(is_other))
        })
}
