//! Where a stage stands, for the status.

use jiff::Timestamp;
use serde::Serialize;

use super::pass::StagePass;
use crate::policy::Stage;
use crate::version::Revision;
use crate::waiting::{Reason, Wait};

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct StageReport {
    pub stage: String,
    pub track: String,
    pub clusters: usize,
    /// The newest revision of its track.
    pub head: Option<String>,
    pub target: Option<String>,
    pub proven: Option<String>,
    pub pinned: bool,
    /// What keeps it from proving its target.
    pub proving: Option<Wait>,
    /// What keeps it from admitting something newer.
    pub admitting: Option<Wait>,
    /// The release that `admitting` asks an approval for.
    pub awaiting_approval: Option<String>,
    pub soak: SoakReport,
    pub gates: GateReport,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct SoakReport {
    pub seconds: u64,
    pub since: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct GateReport {
    /// The clusters' own health counts as one.
    pub count: usize,
    pub state: GateState,
    pub detail: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GateState {
    #[default]
    None,
    Pending,
    Passing,
    Failing,
}

impl StageReport {
    fn of(stage: &Stage) -> Self {
        let state = if stage.has_checks() { GateState::Pending } else { GateState::None };
        Self {
            stage: stage.name.clone(),
            soak: SoakReport { seconds: stage.soak.as_secs(), since: None },
            gates: GateReport { count: stage.gates.len() + usize::from(stage.checks_health), state, detail: None },
            ..Self::default()
        }
    }

    pub(super) fn vacant(stage: &Stage) -> Self {
        let proving = Some(Wait::new(Reason::Stage, "it matches no cluster, and so blocks the stages after it"));
        Self { proving, ..Self::of(stage) }
    }
}

impl StagePass<'_> {
    pub fn report(&self) -> StageReport {
        let mut report = StageReport::of(self.stage);
        let id = |revision: &Revision| revision.release_id().to_owned();
        let result = self.input.gate_results.iter().find(|result| {
            let run = &result.run;
            run.track == self.track && run.stage == self.stage.name && Some(&run.revision) == self.state.target.as_ref()
        });
        report.soak.since = self.state.verification.soak_since;
        (report.gates.state, report.gates.detail) = match result.map(|result| result.fault.clone()) {
            _ if !self.stage.has_checks() => (GateState::None, None),
            _ if self.state.is_proved() => (GateState::Passing, None),
            Some(None) => (GateState::Passing, None),
            Some(fault) => (GateState::Failing, fault),
            None => (GateState::Pending, None),
        };
        StageReport {
            track: self.track.to_owned(),
            clusters: self.members.len(),
            head: self.head.map(|head| id(&head.revision)),
            target: self.state.target.as_ref().map(id),
            proven: self.proofs().next().map(id),
            pinned: self.pinned,
            proving: self.proving.clone(),
            admitting: self.admitting.clone(),
            awaiting_approval: self.awaiting_approval.clone(),
            ..report
        }
    }
}
