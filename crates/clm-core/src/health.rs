//! Whether a cluster got worse during a roll.

use std::collections::BTreeSet;

use crate::list_briefly;
use crate::node::Node;
use crate::workload::{Budget, Pod};

/// What was wrong before the roll, and so does not count against it.
#[derive(Debug, Clone, Default)]
pub struct Baseline {
    /// Nodes that have been seen ready. One that is still booting is not a regression.
    were_ready: BTreeSet<String>,
    unmet_budgets: BTreeSet<String>,
    /// Controllers whose ready pods the roll has evicted.
    disturbed: BTreeSet<String>,
}

impl Baseline {
    pub fn new(budgets: &[Budget]) -> Self {
        Self {
            unmet_budgets: budgets.iter().filter(|budget| !budget.is_met()).map(Budget::path).collect(),
            ..Self::default()
        }
    }

    pub fn note_disturbed(&mut self, owners: impl IntoIterator<Item = String>) {
        self.disturbed.extend(owners);
    }

    /// Says what got worse. `nodes` leaves out those that the roll is about to remove. `pods` are the ones without a
    /// node, and the ones on new nodes.
    pub fn regression(&mut self, nodes: &[&Node], budgets: &[Budget], pods: &[Pod]) -> Option<String> {
        self.were_ready.extend(nodes.iter().filter(|node| node.is_ready()).map(|node| node.uid.clone()));
        let lost = nodes.iter().filter(|node| !node.is_ready() && self.were_ready.contains(&node.uid));
        let unmet = budgets.iter().filter(|budget| !budget.is_met() && !self.unmet_budgets.contains(&budget.path()));
        let moved = || pods.iter().filter(|pod| pod.owner.as_ref().is_some_and(|o| self.disturbed.contains(&o.uid)));
        let findings = [
            ("nodes are no longer Ready", list_briefly(lost.map(|node| &node.name))),
            ("budgets have too few healthy pods", list_briefly(unmet.map(Budget::path))),
            (
                "evicted pods fit on no node",
                list_briefly(moved().filter(|pod| pod.node.is_empty() && pod.failing).map(Pod::path)),
            ),
            (
                "evicted pods fail on new nodes",
                list_briefly(moved().filter(|pod| !pod.node.is_empty() && pod.failing).map(Pod::path)),
            ),
        ];
        let found =
            findings.iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what}: {names}"));
        Some(found.collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
    }
}
