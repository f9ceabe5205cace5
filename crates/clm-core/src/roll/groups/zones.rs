//! The zones that a roll must not leave without a machine, since a volume cannot follow its pod to another.
//!
//! A group launches in its emptiest zone, so a pool with fewer machines than zones would otherwise wander.

use std::collections::BTreeMap;

use super::{Group, Pool};

/// Why a zone should keep a machine. The greater counts for more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ZoneNeed {
    /// It had one before the roll, so a workload that is not running now may have a volume there.
    HadMachine,
    HasVolumes,
}

#[derive(Debug, Default)]
pub struct HeldZones {
    /// By the group's name, and then by zone.
    needs: BTreeMap<String, BTreeMap<String, ZoneNeed>>,
    /// How often each group has grown only to get back into a zone.
    attempts: BTreeMap<String, usize>,
}

impl HeldZones {
    pub fn observe(&mut self, pool: Pool) {
        if !pool.context.goal.replaces() {
            return;
        }
        for group in pool.groups {
            let needs = self.needs.entry(group.name.clone()).or_default();
            for instance in &group.instances {
                let need = match pool.context.node(&instance.id) {
                    Some(node) if pool.context.is_bad(Some(node)) => continue,
                    Some(node) if node.has_volumes => ZoneNeed::HasVolumes,
                    Some(_) if !instance.current => ZoneNeed::HadMachine,
                    _ => continue,
                };
                let known = needs.entry(instance.zone.clone()).or_insert(need);
                *known = need.max(*known);
            }
            needs.retain(|zone, _| group.zones.contains(zone));
        }
    }

    pub fn need(&self, group: &Group, zone: &str) -> Option<ZoneNeed> {
        self.needs.get(&group.name)?.get(zone).copied()
    }

    /// Whether the group is to launch one more, or has yet to, because a zone with volumes has no machine. With all its
    /// machines kept meanwhile, it comes to every zone in turn.
    pub fn is_returning(&self, group: &Group) -> bool {
        let with_volumes: Vec<&String> =
            group.zones.iter().filter(|zone| self.need(group, zone) == Some(ZoneNeed::HasVolumes)).collect();
        let is_empty = |zone: &&String| group.instances.iter().all(|instance| instance.zone != **zone);
        let is_launching = group.desired as usize > group.instances.len();
        let may_try = self.attempts.get(&group.name).copied().unwrap_or_default() + 1 < group.zones.len();
        group.ledger.surge > 0
            && with_volumes.len() as u32 <= super::pool_machines::base(group)
            && with_volumes.iter().any(is_empty)
            && group.launch_failure.is_none()
            && (may_try || is_launching)
    }

    pub fn note_attempt(&mut self, group: &Group) {
        *self.attempts.entry(group.name.clone()).or_default() += 1;
    }
}
