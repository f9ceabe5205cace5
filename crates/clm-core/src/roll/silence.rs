//! A node that cannot be reached counts as drained with less proof, so that judgement must not outlive the silence.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use crate::node::{Node, Readiness};
use crate::time::Alarm;

/// Ample for the drain to judge the node again.
const SECOND_LOOK: Duration = Duration::from_secs(10);

/// The draining nodes that were seen silent, and since when each has been back.
#[derive(Debug, Clone, Default)]
pub struct Silences {
    back_since: BTreeMap<String, Option<Timestamp>>,
}

impl Silences {
    /// Whether a report that the node is drained could be acted on. Ask at every stage, so that no silence is missed.
    pub fn believe(&mut self, node: &Node, alarm: &mut Alarm) -> bool {
        if node.readiness == Readiness::Unreachable {
            self.back_since.insert(node.name.clone(), None);
            return true;
        }
        self.back_since
            .get_mut(&node.name)
            .is_none_or(|back| alarm.elapsed(*back.get_or_insert(alarm.now), SECOND_LOOK))
    }
}
