//! The planner for a managed node group, whose nodes EKS replaces.

use clm_core::eks::node_groups::{Image, NodeGroup};
use clm_core::eks::{EksHealth, EksState, NODE_GROUP_LABEL};
use clm_core::node::Node;
use clm_core::roll::Goal;
use clm_core::roll::node_group::{BeforeUpdate, NodeGroupPlanner, NodeGroupStep};
use clm_core::settings::RollSettings;

use crate::builders::State::{self, *};
use crate::builders::{Finding, Surroundings, describe_outcome, describe_patch, in_minutes, node, now};
use crate::{Case, check};

/// The group `general`, which wants two nodes. They are named `old-1`, `old-2`, `new-1` and so on.
struct Group {
    step: NodeGroupStep,
    goal: Goal,
    old: Vec<State>,
    new: Vec<State>,
    degraded: bool,
    unhealthy_cluster: bool,
    finding: Option<Finding>,
    /// Plans a second time after this long, with the same snapshot.
    minutes_later: Option<i64>,
}

fn due() -> Group {
    Group {
        step: NodeGroupStep::Due(None),
        goal: Goal::Replace,
        old: vec![Ready, Ready],
        new: Vec::new(),
        degraded: false,
        unhealthy_cluster: false,
        finding: None,
        minutes_later: None,
    }
}

fn finished(old: &[State], new: &[State]) -> Group {
    Group { step: NodeGroupStep::Finished, old: old.to_vec(), new: new.to_vec(), ..due() }
}

fn blocking_pod() -> Option<String> {
    Some("default/web-1".to_owned())
}

fn group_nodes(age: &str, states: &[State]) -> Vec<Node> {
    let joined = states.iter().enumerate().filter_map(|(index, &state)| node(&format!("{age}-{}", index + 1), state));
    joined.map(|node| Node { labels: [(NODE_GROUP_LABEL.to_owned(), "general".to_owned())].into(), ..node }).collect()
}

/// Lists the patches and drains, which are EKS's business, what is asked of EKS, and the outcome.
fn run(input: &Group) -> Vec<String> {
    let mut group = NodeGroup {
        name: "general".to_owned(),
        health: EksHealth::default(),
        image: Image::Amazon,
        version: "1.35".parse().expect("a valid version"),
        release: "1.35.3-20260714".to_owned(),
        template: None,
        desired: 2,
    };
    let mut nodes = group_nodes("old", &input.old);
    let has_begun = !matches!(input.step, NodeGroupStep::Due(_));
    let before = has_begun.then(|| BeforeUpdate::new(&group, &nodes, &[], None));
    nodes.extend(group_nodes("new", &input.new));
    // It belongs to no node group.
    nodes.extend(node("other-1", Ready));
    if input.step == NodeGroupStep::Finished {
        group.release = "1.35.4-20260820".to_owned();
    }
    if input.degraded {
        group.health = EksHealth { state: EksState::Unwell, description: "DEGRADED".to_owned() };
    }
    let mut planner = NodeGroupPlanner::new(group, before);
    planner.step = input.step.clone();
    let around = Surroundings {
        goal: input.goal,
        settings: &RollSettings::default(),
        nodes: &nodes,
        drains: &[],
        own_node: None,
        others_busy: false,
        allowance: 10,
        unhealthy_cluster: input.unhealthy_cluster,
        finding: input.finding,
    };
    let mut plan = around.plan(&mut planner, now());
    if let Some(minutes) = input.minutes_later {
        plan = around.plan(&mut planner, in_minutes(minutes));
    }
    let mut lines: Vec<String> = plan.patches.iter().filter_map(describe_patch).collect();
    lines.extend(plan.evicting.iter().map(|node| format!("drain {}", node.name)));
    lines.extend(planner.starts_update.then(|| "ask EKS to update".to_owned()));
    lines.push(describe_outcome(&plan.outcome));
    lines
}

#[test]
fn eks_is_asked_only_when_nothing_is_in_the_way() {
    let cases = [
        Case { description: "nothing is in the way", input: due(), expected: &["ask EKS to update", "wait: eks"] },
        Case {
            description: "an unhealthy cluster gets no update",
            input: Group { unhealthy_cluster: true, ..due() },
            expected: &["wait: health"],
        },
        Case {
            description: "a pod could not be evicted",
            input: Group { step: NodeGroupStep::Due(blocking_pod()), minutes_later: Some(4), ..due() },
            expected: &["wait: drain"],
        },
        Case {
            description: "after drain_stall_timeout, the update fails and names the pod",
            input: Group { step: NodeGroupStep::Due(blocking_pod()), minutes_later: Some(5), ..due() },
            expected: &["failed: after 5m, EKS is not asked to update, because of default/web-1"],
        },
        Case {
            description: "the group has no Node here, so its pods cannot have been checked",
            input: Group { old: Vec::new(), ..due() },
            expected: &["wait: replacement"],
        },
        Case {
            description: "a group is never taken back",
            input: Group { goal: Goal::Revert, ..due() },
            expected: &["failed: EKS cannot take node group general back, so it needs a later configuration"],
        },
    ];
    check(run, &cases);
}

#[test]
fn an_update_that_has_begun_runs_to_its_end() {
    let cases = [
        Case {
            description: "it is waited for in spite of a hold, and not asked for twice",
            input: Group { step: NodeGroupStep::Running(None), unhealthy_cluster: true, ..due() },
            expected: &["wait: eks"],
        },
        Case {
            description: "the wait has a deadline, and the error names the pod that holds EKS up",
            input: Group { step: NodeGroupStep::Running(blocking_pod()), minutes_later: Some(72 * 60), ..due() },
            expected: &["failed: after 72h, EKS is updating node group general, and has yet to evict default/web-1"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_group_is_done_only_once_its_new_nodes_run_pods() {
    let cases = [
        Case { description: "all are new and Ready", input: finished(&[], &[Ready, Ready]), expected: &["done"] },
        Case {
            description: "an old node is left",
            input: finished(&[Ready], &[Ready, Ready]),
            expected: &["wait: replacement"],
        },
        Case {
            description: "a node's DaemonSet pods are not Ready",
            input: Group { finding: Some(Finding::Starting("new-2")), ..finished(&[], &[Ready, Ready]) },
            expected: &["wait: proof"],
        },
        Case {
            description: "a node never becomes Ready",
            input: Group { minutes_later: Some(15), ..finished(&[], &[Ready, NotReady]) },
            expected: &["failed: after 15m, 1 of the 2 nodes of node group general are Ready"],
        },
        Case {
            description: "EKS leaves the group degraded",
            input: Group { degraded: true, minutes_later: Some(15), ..finished(&[], &[Ready, Ready]) },
            expected: &["failed: after 15m, node group general is DEGRADED"],
        },
    ];
    check(run, &cases);
}

#[test]
fn every_node_must_be_ready_after_the_update() {
    let cases = [Case {
        description: "a node beyond the desired size is not Ready",
        input: finished(&[], &[Ready, Ready, NotReady]),
        expected: &["wait: replacement"],
    }];
    check(run, &cases);
}
