//! A lane is one stage of one track. It admits one revision at a time, and proves it to the next stage.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Limits, Member};
use crate::list_briefly;
use crate::time::Alarm;
use crate::version::{Revision, Version};

/// On a busy branch, "newest wins" would never finish anything. So a healthy candidate gives way this often, and
/// the one after that is seen through.
const MOST_SUPERSEDED: u32 = 2;

/// By track, then by stage.
pub type Lanes = BTreeMap<String, BTreeMap<String, Lane>>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lane {
    /// What its clusters are brought to.
    pub target: Option<Revision>,
    /// Healthy candidates that gave way since the last one that was finished.
    pub superseded: u32,
    /// The last revision that all its clusters reached.
    pub proven: Option<Revision>,
    /// It has clusters that count, so the next stage takes only what it has proved.
    pub gates: bool,
    /// Since when the registry has listed none of its clusters.
    pub vacant_since: Option<Timestamp>,
}

pub struct Outcome {
    pub lane: Lane,
    /// The clusters that count, and are not at the target.
    pub lagging: Vec<String>,
}

impl Outcome {
    pub fn awaited(&self) -> String {
        match &self.lagging[..] {
            [] if self.lane.vacant_since.is_some() => "the clusters that go first have left the registry".to_owned(),
            [] => "the stage before has not proved the revision".to_owned(),
            lagging => format!("{} must be updated first", list_briefly(lagging)),
        }
    }
}

/// `None` if the lane no longer exists.
pub fn advance(
    before: Option<&Lane>,
    members: &[Member],
    offered: Option<&Revision>,
    limits: &Limits,
    alarm: &mut Alarm,
) -> Option<Outcome> {
    if members.is_empty() {
        // A cut-off registry must not open production to a revision that nothing has run.
        let mut lane = before?.clone();
        let since = *lane.vacant_since.get_or_insert(alarm.now);
        return (!alarm.elapsed(since, limits.vacancy_grace)).then_some(Outcome { lane, lagging: Vec::new() });
    }
    let gates = members.iter().any(Member::counts);
    let mut lane = Lane { vacant_since: None, gates, ..before.cloned().unwrap_or_default() };
    // Before admitting, so that a target finished a moment ago is not lost to its successor.
    prove(&mut lane, members);
    if let Some(offered) = offered.filter(|offered| lane.target.as_ref() != Some(offered)) {
        let is_healthy_candidate =
            lane.target.as_ref().is_some_and(|target| is_under_way(&lane, target, members, limits, alarm));
        if !is_healthy_candidate || lane.superseded < MOST_SUPERSEDED {
            lane.superseded += u32::from(is_healthy_candidate);
            lane.target = Some(offered.clone());
        }
    }
    let lagging = prove(&mut lane, members);
    Some(Outcome { lane, lagging })
}

fn prove(lane: &mut Lane, members: &[Member]) -> Vec<String> {
    let has_target = |member: &Member| lane.target.as_ref().is_some_and(|target| member.is_at(target));
    let lagging: Vec<String> = members
        .iter()
        .filter(|member| member.counts() && !has_target(member))
        .map(|member| member.cluster.name().to_owned())
        .collect();
    if members.iter().filter(|member| member.takes_updates()).all(has_target) {
        lane.superseded = 0;
    }
    if !lane.gates {
        // The next stage now follows the head. An old proof, once the lane gates again, would take it backwards.
        lane.proven = None;
    } else if lagging.is_empty() && lane.proven != lane.target {
        lane.proven.clone_from(&lane.target);
        lane.superseded = 0;
    }
    lagging
}

/// Begun, not finished, and neither failing nor stuck.
fn is_under_way(lane: &Lane, target: &Revision, members: &[Member], limits: &Limits, alarm: &mut Alarm) -> bool {
    let members = || members.iter().filter(|member| member.takes_updates());
    let names_target = |version: &String| Version::parse(version).revision == target.id;
    let begun = members().any(|member| {
        let status = &member.cluster.status;
        member.running.is_some() || names_target(&status.next_version) || names_target(&status.current_version)
    });
    let finished = lane.proven.as_ref() == Some(target) || members().all(|member| member.is_at(target));
    let failing =
        members().any(|member| member.head.is_err() || member.failure.is_some_and(|f| f.version.revision == target.id));
    let stuck = members()
        .filter_map(|member| member.running)
        .any(|running| alarm.elapsed(running.last_step, limits.stuck_after));
    begun && !finished && !failing && !stuck
}
