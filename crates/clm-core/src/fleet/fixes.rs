//! Records that a halted change has been dealt with, where no operator needs to say so.
//!
//! Without the record, the next change to the same files would count as having the halted one again.

use jiff::Timestamp;

use super::{FleetInput, Kinship, Order, Origin, Verb};
use crate::version::Revision;

pub fn found(input: &FleetInput, now: Timestamp) -> Option<Order> {
    input.orders.lasting_halts().find_map(|(_, halt)| {
        let by_revert = || Some((revert(input, halt)?, true, "what it changed is as it was before"));
        let by_upgrade = || Some((successor(input, halt)?, false, "the last stage had gone past this halt already"));
        let (fix, is_revert, reason) = by_revert().or_else(by_upgrade)?;
        Some(Order {
            verb: Verb::Fix { fixed_by: fix.clone(), is_revert },
            origin: Origin::Automatic,
            stage: None,
            before: None,
            since: None,
            by: "clm".to_owned(),
            reason: reason.to_owned(),
            at: input.orders.next_moment(now),
            ..halt.clone()
        })
    })
}

fn is_news(input: &FleetInput, halt: &Order, fix: &Revision) -> bool {
    let is_same = |order: &Order| matches!(&order.verb, Verb::Fix { fixed_by, .. } if fixed_by == fix);
    input.orders.halt(fix).is_none()
        && !input.orders.fixes(halt).any(is_same)
        && [false, true].iter().all(|is_revert| input.lineage.follows_fix(halt, fix, *is_revert) == Some(false))
}

fn revert<'a>(input: &FleetInput<'a>, halt: &Order) -> Option<&'a Revision> {
    halt.tracks.iter().find_map(|track| {
        let head = &input.members.iter().filter(|member| member.track == track).find_map(|it| it.head.ok())?.revision;
        let reverts = is_news(input, halt, head) && input.lineage.kinship(halt, head)? == Kinship::Reverts;
        // A branch that was reset has nothing to record, unless that ends a rollback.
        let is_pinned = halt.stage.as_ref().is_some_and(|stage| input.orders.pin(track, stage).is_some());
        (reverts && (is_pinned || input.lineage.follows(&halt.revision, head)?)).then_some(head)
    })
}

/// A halt in a state of format 1 covered no later revision. If one has gone all the way, the halt is history.
fn successor<'a>(input: &FleetInput<'a>, halt: &Order) -> Option<&'a Revision> {
    if halt.before.is_some() {
        return None;
    }
    let stage = &input.policy.stages.last()?.name;
    let mut proofs = input.stage_states.values().filter_map(|stage_states| stage_states.get(stage)?.proven());
    proofs.find(|proof| is_news(input, halt, proof) && input.lineage.follows(&halt.revision, proof) == Some(true))
}
