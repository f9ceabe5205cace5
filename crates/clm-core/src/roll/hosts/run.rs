//! Follows one run of the upgrade's Pod on one host, and says what it has come to.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use super::{PodState, SignsOfLife, Upgrade, UpgradePod};
use crate::list_briefly;
use crate::node::Node;
use crate::settings::RollSettings;
use crate::time::{self, Alarm};
use crate::waiting::{Reason, Wait};

/// A Pod can end just before its host goes down, and the Node then stays Ready for most of a minute. So the kubelet must
/// renew its Lease twice more. By the second time it has also reported a new boot id.
const HEARTBEATS: usize = 3;
/// For a kubelet that has no Lease. Kubernetes notices a silent one in less.
const SILENCE: Duration = Duration::from_secs(60);

pub enum RunProgress {
    Waiting(Wait),
    /// The run has no Pod yet.
    NeedsPod,
    /// The Pod of an earlier run has to go first.
    HasEarlierPod,
    /// The Pod has succeeded, and the host is back.
    Succeeded,
    /// A reboot has cut the Pod short, and the host is back.
    Rebooted,
    /// With the rest of a sentence that begins with the host.
    Failed(String),
}

#[derive(Debug, Default)]
pub struct RunMemory {
    run_id: String,
    /// Since the Pod has ended, or the host has stopped being Ready.
    awaited_since: Option<Timestamp>,
    /// These three are of the host's present time up, as far as that follows the Pod's end.
    boot_id: String,
    up_since: Option<Timestamp>,
    heartbeats: BTreeSet<Timestamp>,
}

pub struct Run<'a> {
    pub upgrade: &'a Upgrade,
    pub node: &'a Node,
    pub pod: Option<&'a UpgradePod>,
    pub signs: Option<&'a SignsOfLife>,
    pub settings: &'a RollSettings,
}

impl Run<'_> {
    /// `lack` is the rest of a sentence that begins with the host.
    fn wait(&self, since: Timestamp, limit: Duration, lack: &str, alarm: &mut Alarm) -> RunProgress {
        let deadline = time::after(since, limit);
        if alarm.reached(deadline) {
            return RunProgress::Failed(format!("{lack}, after {}", time::show(limit)));
        }
        RunProgress::Waiting(Wait::new(Reason::Replacement, format!("host {} {lack}", self.node.name)).until(deadline))
    }

    fn has_stayed_up(&self, memory: &mut RunMemory, alarm: &mut Alarm) -> bool {
        let Some(signs) = self.signs else { return false };
        let up_since = *memory.up_since.get_or_insert(alarm.now);
        memory.heartbeats.extend(signs.heartbeat);
        memory.heartbeats.len() >= HEARTBEATS || signs.heartbeat.is_none() && alarm.elapsed(up_since, SILENCE)
    }

    fn after_end(&self, pod: &UpgradePod, memory: &mut RunMemory, alarm: &mut Alarm) -> RunProgress {
        let since = *memory.awaited_since.get_or_insert(alarm.now);
        if !self.node.is_ready() || memory.boot_id != self.node.boot_id {
            memory.boot_id.clone_from(&self.node.boot_id);
            memory.up_since = None;
            memory.heartbeats.clear();
        }
        if !self.node.is_ready() || !self.has_stayed_up(memory, alarm) {
            let end = if let PodState::Failed(why) = &pod.state { why } else { "has succeeded" };
            let lack = format!("has yet to show that it is up, now that its Pod {end}");
            return self.wait(since, self.settings.join_timeout, &lack, alarm);
        }
        let unready = self.signs.map(|signs| list_briefly(&signs.unready_static_pods)).unwrap_or_default();
        match &pod.state {
            PodState::Failed(_) if self.node.boot_id != self.upgrade.boot_id => RunProgress::Rebooted,
            PodState::Failed(why) => RunProgress::Failed(format!("is not upgraded, since its Pod {why}")),
            _ if unready.is_empty() => RunProgress::Succeeded,
            _ => {
                let lack = format!("has static pods that are not Ready: {unready}");
                self.wait(since, self.settings.join_timeout, &lack, alarm)
            }
        }
    }

    pub fn progress(&self, memory: &mut RunMemory, alarm: &mut Alarm) -> RunProgress {
        let Self { upgrade, node, settings, .. } = self;
        if memory.run_id != upgrade.run_id() {
            *memory = RunMemory { run_id: upgrade.run_id(), ..RunMemory::default() };
        }
        let Some(pod) = self.pod else { return RunProgress::NeedsPod };
        if pod.run_id != memory.run_id && !pod.is_terminating {
            return RunProgress::HasEarlierPod;
        }
        if pod.run_id == memory.run_id && pod.has_ended() {
            return self.after_end(pod, memory, alarm);
        }
        if !node.is_ready() {
            let since = *memory.awaited_since.get_or_insert(alarm.now);
            return self.wait(since, settings.join_timeout, "has gone down in its upgrade, and is not back", alarm);
        }
        memory.awaited_since = None;
        let start_limit = settings.health_timeout.min(settings.upgrade_timeout);
        let (limit, lack) = match &pod.state {
            _ if pod.is_terminating => (start_limit, "has a Pod that is still being deleted".to_owned()),
            PodState::Pending(why) => (start_limit, format!("has a Pod that has not started: {why}")),
            _ => (settings.upgrade_timeout, "is still running its Pod".to_owned()),
        };
        self.wait(upgrade.started, limit, &lack, alarm)
    }
}
