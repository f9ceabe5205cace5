//! One stage, as it is being worked out.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::canary::Canary;
use super::{Clearance, FleetDecision, FleetInput, GateRun, Head, Member, Notice, Order, StageState, StageStates};
use crate::cluster::ClusterId;
use crate::policy::Stage;
use crate::time::Alarm;
use crate::version::Revision;
use crate::waiting::{Reason, Wait};

pub struct StagePass<'a> {
    pub input: &'a FleetInput<'a>,
    pub stage: &'a Stage,
    pub track: &'a str,
    pub positions: Vec<usize>,
    pub members: Vec<Member<'a>>,
    /// Those of them that have a say in proving a revision.
    pub counted: Vec<Member<'a>>,
    pub head: Option<&'a Head>,
    /// The same stage of the other controllers that have a say in it. `None` stands for one that has not been heard of.
    pub shards: Vec<Option<(&'a StageState, bool)>>,
    pub state: StageState,
    pub pinned: bool,
    pub has_upstream: bool,
    /// The clusters that count, and have yet to reach the target.
    pub lagging: Vec<&'a str>,
    pub proving: Option<Wait>,
    pub admitting: Option<Wait>,
    pub canary: Canary,
    /// The release whose approval `admitting` asks for.
    pub awaiting_approval: Option<String>,
    /// Whether its clusters have the same records in two releases. A large stage asks about the same few.
    same_records: RefCell<BTreeMap<[Option<Timestamp>; 2], bool>>,
}

impl<'a> StagePass<'a> {
    pub fn new(
        input: &'a FleetInput<'a>,
        stage: &'a Stage,
        track: &'a str,
        positions: Vec<usize>,
        owners: &BTreeSet<Option<usize>>,
    ) -> Self {
        let members: Vec<Member> = positions.iter().map(|&at| input.members[at]).collect();
        let stored = |stage_states: &'a StageStates| stage_states.get(track)?.get(&stage.name);
        let shard = |owner: &Option<usize>| {
            input.peers.get((*owner)?).and_then(|peer| Some((stored(peer.stage_states)?, peer.leads)))
        };
        let head = members.iter().find_map(|member| member.head.ok());
        let stage_state = stored(input.stage_states).cloned().unwrap_or_default();
        let shards = owners.iter().filter(|owner| owner.is_some() || !input.policy.implicit).map(shard).collect();
        let mut counted: Vec<Member> = members.iter().copied().filter(Member::counts).collect();
        // Otherwise production would follow the head. After a loss of the state, old clusters may seem to be new.
        if counted.is_empty() && input.policy.implicit {
            counted.extend(members.iter().copied().filter(Member::takes_updates));
        }
        Self {
            input,
            stage,
            track,
            positions,
            counted,
            members,
            head,
            shards,
            state: stage_state,
            pinned: false,
            has_upstream: false,
            lagging: Vec::new(),
            proving: None,
            admitting: None,
            canary: Canary::Over,
            awaiting_approval: None,
            same_records: RefCell::default(),
        }
    }

    pub fn is_first(&self) -> bool {
        self.input.policy.stages[0].name == self.stage.name
    }

    pub fn has_same_records(&self, one: Option<Timestamp>, other: Option<Timestamp>) -> bool {
        let compare = || self.members.iter().all(|member| member.hashes.at(one) == member.hashes.at(other));
        one == other || *self.same_records.borrow_mut().entry([one, other]).or_insert_with(compare)
    }

    /// The two releases differ only in edits of other clusters.
    pub fn is_alike(&self, one: &Revision, other: &Revision) -> bool {
        one.id == other.id && self.has_same_records(one.edited, other.edited)
    }

    pub fn gate_run(&self, revision: &Revision, clusters: Vec<ClusterId>) -> GateRun {
        let track = self.track.to_owned();
        let stage = self.stage.name.clone();
        GateRun { track, stage, revision: revision.clone(), clusters, last: false, is_canary: false }
    }

    pub fn clearance(&self, revision: &Revision) -> Clearance<'a> {
        // An edit of other clusters does not make a halted commit a new release, which the first stage could try.
        let is_same = |halt: &Order| halt.revision.name.is_none() && self.is_alike(&halt.revision, revision);
        let may_try = self.is_first() && !self.input.orders.lasting_halts().any(|(_, halt)| is_same(halt));
        self.input.lineage.clearance_for(may_try, revision)
    }

    /// Why a halt keeps the revision out of this stage, or may.
    pub fn halt_of(&self, revision: &Revision) -> Option<Wait> {
        self.input.lineage.wait(self.clearance(revision), revision, self.head.map(|head| &head.revision))
    }

    /// The same, once it is known.
    pub fn certain_halt_of(&self, revision: &Revision) -> Option<Wait> {
        let halt = self.halt_of(revision)?;
        if self.clearance(revision) == Clearance::Unknown { None } else { Some(halt) }
    }

    /// The next stage has to wait for this stage.
    pub fn holds_next(&self) -> bool {
        self.state.holds_next || !self.shards.is_empty()
    }

    /// Every controller's share of the stage, where it has one.
    pub fn parts(&self) -> impl Iterator<Item = Option<&StageState>> {
        self.state
            .holds_next
            .then_some(Some(&self.state))
            .into_iter()
            .chain(self.shards.iter().map(|shard| shard.map(|(stage_state, _)| stage_state)))
    }

    /// What all of them have proved, newest first.
    pub fn proofs(&self) -> impl Iterator<Item = &Revision> {
        let own = self.parts().next().flatten().into_iter().flat_map(|stage_state| stage_state.proofs.iter().rev());
        own.filter(|revision| {
            self.parts().all(|part| part.is_some_and(|stage_state| stage_state.proofs.contains(revision)))
        })
    }

    pub fn notice(&self, event: &'static str, revision: &Revision, text: String) -> Notice {
        Notice::new(event, revision, Some(self.stage.name.clone()), text)
    }

    /// False if the stage no longer exists.
    pub fn advance(&mut self, upstream: &[StagePass], plan: &mut FleetDecision, alarm: &mut Alarm) -> bool {
        if self.members.is_empty() {
            // A cut-off registry must not open production to a revision that nothing has run.
            let since = *self.state.vacant_since.get_or_insert(alarm.now);
            self.state.holds_next &= self.shards.is_empty() && !alarm.elapsed(since, self.input.limits.vacancy_grace);
            self.proving = Some(Wait::new(
                Reason::Stage,
                if self.state.holds_next {
                    "its clusters have left the registry"
                } else {
                    "another controller has its clusters"
                },
            ));
            return self.holds_next();
        }
        (self.state.vacant_since, self.state.holds_next) = (None, !self.counted.is_empty());
        self.has_upstream = upstream.iter().any(|pass| pass.track == self.track && pass.holds_next());
        self.pinned = self.input.orders.pin(self.track, &self.stage.name).is_some();
        // Before admitting, so that a target finished a moment ago is not lost to its successor.
        self.prove(plan, alarm);
        let before = self.state.target.clone();
        self.admit(upstream, plan, alarm);
        if self.state.target != before {
            plan.gate_runs.retain(|run| run.track != self.track || run.stage != self.stage.name);
            self.prove(plan, alarm);
        }
        true
    }
}
