//! The planner for a pool whose machines Karpenter launches.

use clm_core::node::NodePatch;
use clm_core::roll::Goal;
use clm_core::roll::on_demand::{LaunchedMachine, OnDemandPlanner};
use clm_core::settings::RollSettings;

use crate::builders::State::{self, *};
use crate::builders::{
    Finding, Surroundings, describe_outcome, describe_patch, drain_report, machine_id, minutes_ago, node, now,
    surge_and_unavailable,
};
use crate::{Case, check};

/// Its nodes are named `old-1`, `old-2`, `new-1` and so on.
struct Pool {
    goal: Goal,
    settings: RollSettings,
    old: Vec<State>,
    new: Vec<State>,
    /// Of every machine.
    age_in_minutes: i64,
    unhealthy_cluster: bool,
    finding: Option<Finding>,
}

fn pool(old: &[State], new: &[State]) -> Pool {
    Pool {
        goal: Goal::Replace,
        settings: surge_and_unavailable(3, 0),
        old: old.to_vec(),
        new: new.to_vec(),
        age_in_minutes: 15,
        unhealthy_cluster: false,
        finding: None,
    }
}

/// Lists the patches, the terminations, the drains that go on, and the outcome.
fn run(input: &Pool) -> Vec<String> {
    let mut planner = OnDemandPlanner::default();
    let mut nodes = Vec::new();
    let mut drains = Vec::new();
    for (age, states) in [("old", &input.old), ("new", &input.new)] {
        for (index, &state) in states.iter().enumerate() {
            let name = format!("{age}-{}", index + 1);
            planner.machines.push(LaunchedMachine {
                id: machine_id(&name),
                zone: "zone-a".to_owned(),
                launched: minutes_ago(input.age_in_minutes),
                is_old: age == "old",
            });
            nodes.extend(node(&name, state));
            drains.extend(drain_report(&name, state));
        }
    }
    let around = Surroundings {
        goal: input.goal,
        settings: &input.settings,
        nodes: &nodes,
        drains: &drains,
        own_node: None,
        others_busy: false,
        allowance: 10,
        unhealthy_cluster: input.unhealthy_cluster,
        finding: input.finding,
    };
    let plan = around.plan(&mut planner, now());
    let mut lines: Vec<String> = plan.patches.iter().filter_map(describe_with_effect).collect();
    lines.extend(planner.to_terminate.iter().map(|id| format!("terminate {id}")));
    lines.extend(plan.evicting.iter().map(|node| format!("drain {}", node.name)));
    lines.push(describe_outcome(&plan.outcome));
    lines
}

fn describe_with_effect(patch: &NodePatch) -> Option<String> {
    let repels = patch.taints.iter().flatten().any(|taint| taint.effect == "NoSchedule");
    describe_patch(patch).map(|line| if repels { format!("{line} with NoSchedule") } else { line })
}

#[test]
fn no_old_machine_ends_before_the_proof() {
    let probing = Some(Finding::Probing("old-1"));
    let cases = [
        Case {
            description: "only the probe's node is cordoned, and no old node takes its replacement",
            input: Pool { finding: probing, settings: surge_and_unavailable(0, 2), ..pool(&[Ready, Ready], &[]) },
            expected: &["cordon old-1 with NoSchedule", "mark old-2 with NoSchedule", "wait: drain"],
        },
        Case {
            description: "the probe's node stays, although it is empty",
            input: Pool { finding: probing, ..pool(&[Drained], &[Ready]) },
            expected: &["mark old-1 with NoSchedule", "drain old-1", "wait: proof"],
        },
        Case {
            description: "a failed proof puts the old nodes back, and cordons the new one",
            input: Pool {
                goal: Goal::Revert,
                finding: Some(Finding::Bad("new-1")),
                ..pool(&[Drained, Waiting], &[Ready])
            },
            expected: &["uncordon old-1", "unmark old-2", "cordon new-1", "wait: replacement"],
        },
    ];
    check(run, &cases);
}

#[test]
fn old_nodes_drain_within_the_limits() {
    let cases = [
        Case {
            description: "one goes at a time, whatever max_surge allows",
            input: pool(&[Waiting; 3], &[Ready]),
            expected: &["cordon old-1", "wait: drain"],
        },
        Case {
            description: "or max_unavailable at a time, of which one has begun",
            input: Pool { settings: surge_and_unavailable(3, 2), ..pool(&[Evicting, Waiting, Waiting], &[Ready]) },
            expected: &["cordon old-2", "drain old-1", "wait: drain"],
        },
        Case {
            description: "but no more than max_parallel_drains",
            input: Pool {
                settings: RollSettings { max_parallel_drains: 2, ..surge_and_unavailable(0, 3) },
                ..pool(&[Waiting; 3], &[Ready])
            },
            expected: &["cordon old-1", "cordon old-2", "wait: drain"],
        },
        Case {
            description: "an unhealthy cluster gets no drain",
            input: Pool { unhealthy_cluster: true, ..pool(&[Waiting, Waiting], &[Ready]) },
            expected: &["wait: health"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_machine_ends_only_once_its_pods_have_a_place() {
    let cases = [
        Case {
            description: "a drained machine is terminated, and one that has pods stays",
            input: Pool { settings: surge_and_unavailable(0, 2), ..pool(&[Blocked, Drained], &[Ready]) },
            expected: &["terminate i-old-2", "drain old-1", "drain old-2", "wait: drain"],
        },
        Case {
            description: "a drained machine is kept for a workload that has not recovered",
            input: Pool { finding: Some(Finding::ShortOfPods("old-1")), ..pool(&[Drained], &[Ready]) },
            expected: &["drain old-1", "wait: health"],
        },
        Case {
            description: "the last drain times out, so its node returns to service and the roll fails",
            input: pool(&[TimedOut], &[Ready]),
            expected: &["uncordon old-1", "failed: node old-1 was not drained in time, and has 1 pod left"],
        },
        Case { description: "nothing is left to do", input: pool(&[], &[Ready, Ready]), expected: &["done"] },
    ];
    check(run, &cases);
}

#[test]
fn a_machine_with_no_node_ends_only_if_it_is_known_to_be_empty() {
    let cases = [
        Case {
            description: "it may still join",
            input: Pool { age_in_minutes: 14, ..pool(&[NotJoined], &[Ready]) },
            expected: &["wait: replacement"],
        },
        Case {
            description: "it is node_join_timeout old",
            input: pool(&[NotJoined], &[Ready]),
            expected: &["terminate i-old-1", "wait: replacement"],
        },
        Case {
            description: "no machine has a Node, so this may be the wrong cluster",
            input: Pool { finding: Some(Finding::NoNodeMatches), ..pool(&[NotJoined], &[]) },
            expected: &["failed: instance i-old-1 has not joined the cluster"],
        },
    ];
    check(run, &cases);
}
