//! The planner for a pool that is an Auto Scaling group.

use clm_core::node::Node;
use clm_core::roll::groups::{Balancing, Group, GroupChange, GroupPlanner, Instance, Ledger, Process};
use clm_core::roll::{Goal, PoolDecision};
use clm_core::settings::RollSettings;

use crate::builders::State::{self, *};
use crate::builders::{
    Surroundings, describe_outcome, describe_patch, drain_report, in_minutes, machine_id, node, now,
    surge_and_unavailable,
};
use crate::{Case, check};

const GROUP_MINIMUM: u32 = 1;

/// One group in one zone. Its nodes are named `old-1`, `old-2`, `new-1` and so on.
struct Pool {
    goal: Goal,
    settings: RollSettings,
    old: Vec<State>,
    new: Vec<State>,
    /// How many of the instances are beyond the group's own size.
    surge: u32,
    rebalance_suspended: bool,
    old_balancing: Balancing,
    new_balancing: Balancing,
    own_node: Option<&'static str>,
    others_busy: bool,
    allowance: u32,
    unhealthy_cluster: bool,
    /// Plans a second time after this long, with the same snapshot.
    minutes_later: Option<i64>,
}

/// A pool whose roll has begun.
fn rolling(old: &[State], new: &[State]) -> Pool {
    Pool {
        goal: Goal::Replace,
        settings: surge_and_unavailable(1, 0),
        old: old.to_vec(),
        new: new.to_vec(),
        surge: 0,
        rebalance_suspended: true,
        old_balancing: Balancing::Unused,
        new_balancing: Balancing::Unused,
        own_node: None,
        others_busy: false,
        allowance: 10,
        unhealthy_cluster: false,
        minutes_later: None,
    }
}

/// The same, once the group has grown by one instance.
fn surged(old: &[State], new: &[State]) -> Pool {
    Pool { surge: 1, ..rolling(old, new) }
}

fn run(input: &Pool) -> Vec<String> {
    let mut instances = Vec::new();
    let mut nodes: Vec<Node> = Vec::new();
    let mut drains = Vec::new();
    for (age, states, balancing) in [("old", &input.old, input.old_balancing), ("new", &input.new, input.new_balancing)]
    {
        for (index, &state) in states.iter().enumerate() {
            let name = format!("{age}-{}", index + 1);
            instances.push(Instance {
                is_spot: false,
                id: machine_id(&name),
                zone: "zone-a".to_owned(),
                configuration: age.to_owned(),
                current: age == "new",
                in_service: true,
                balancing,
                launched: now(),
            });
            nodes.extend(node(&name, state));
            drains.extend(drain_report(&name, state));
        }
    }
    let size = instances.len() as u32;
    let suspended = if input.rebalance_suspended { vec![Process::Rebalance] } else { Vec::new() };
    let groups = [Group {
        name: "workers".to_owned(),
        min: GROUP_MINIMUM,
        max: 20,
        desired: size,
        zones: vec!["zone-a".to_owned()],
        instances,
        autoscaled: true,
        suspended: suspended.clone(),
        ledger: Ledger { surge: input.surge, suspended, ..Default::default() },
        ..Default::default()
    }];
    let mut planner = GroupPlanner::default();
    planner.groups = groups.into();
    let Pool { goal, own_node, others_busy, allowance, unhealthy_cluster, .. } = *input;
    let settings = &input.settings;
    let around = Surroundings {
        goal,
        settings,
        nodes: &nodes,
        drains: &drains,
        own_node,
        others_busy,
        allowance,
        unhealthy_cluster,
        finding: None,
    };
    let mut plan = around.plan(&mut planner, now());
    if let Some(minutes) = input.minutes_later {
        plan = around.plan(&mut planner, in_minutes(minutes));
    }
    describe(&planner, &plan, size)
}

/// Lists the changes to the group, the patches, the drains that go on, and the outcome. Ledger writes are left out.
fn describe(planner: &GroupPlanner, plan: &PoolDecision, size: u32) -> Vec<String> {
    let mut lines = Vec::new();
    for change in planner.changes.iter().flat_map(|(_, changes)| changes) {
        lines.push(match change {
            GroupChange::Record(_) => continue,
            // A group grows by having its minimum raised, and then put back.
            GroupChange::SetBounds { min: Some(min), max: None } if *min > size => format!("grow by {}", min - size),
            GroupChange::SetBounds { min: Some(GROUP_MINIMUM), max: None } => continue,
            GroupChange::Suspend(process) => format!("suspend {}", process.as_str()),
            GroupChange::Resume(process) => format!("resume {}", process.as_str()),
            GroupChange::SetAutoscaled(false) => "stop autoscaling".to_owned(),
            GroupChange::Deregister { instance } => format!("deregister {instance}"),
            GroupChange::Terminate { instance, decrement: false } => format!("terminate {instance}"),
            GroupChange::Terminate { instance, decrement: true } => format!("terminate {instance} with decrement"),
            other => format!("{other:?}"),
        });
    }
    lines.extend(plan.patches.iter().filter_map(describe_patch));
    lines.extend(plan.evicting.iter().map(|node| format!("drain {}", node.name)));
    if plan.wants_allowance {
        lines.push("ask for allowance".to_owned());
    }
    lines.push(describe_outcome(&plan.outcome));
    lines
}

#[test]
fn no_old_node_is_drained_until_one_canary_is_ready() {
    let cases = [
        Case {
            description: "a roll begins with one instance, although max_surge allows two",
            input: Pool {
                settings: surge_and_unavailable(2, 0),
                rebalance_suspended: false,
                ..rolling(&[Ready, Ready], &[])
            },
            expected: &["suspend AZRebalance", "grow by 1", "mark old-1", "mark old-2", "wait: replacement"],
        },
        Case {
            description: "the canary is not Ready",
            input: Pool { settings: surge_and_unavailable(2, 1), ..surged(&[Waiting, Waiting], &[NotReady]) },
            expected: &["wait: replacement"],
        },
        Case {
            description: "the canary is Ready, but not healthy in its load balancers",
            input: Pool { new_balancing: Balancing::Unhealthy, ..surged(&[Waiting, Waiting], &[Ready]) },
            expected: &["wait: replacement"],
        },
        Case {
            description: "the canary is ready",
            input: surged(&[Waiting, Waiting], &[Ready]),
            expected: &["cordon old-1", "wait: drain"],
        },
        Case {
            description: "the canary never joins",
            input: Pool { minutes_later: Some(15), ..surged(&[Waiting, Waiting], &[NotJoined]) },
            expected: &["failed: no progress in 15m: instance i-new-1 has not joined the cluster"],
        },
    ];
    check(run, &cases);
}

#[test]
fn the_settings_decide_how_many_nodes_are_replaced_at_once() {
    let cases = [
        Case {
            description: "one ready node allows a surge of four",
            input: Pool { settings: surge_and_unavailable(6, 0), ..surged(&[Waiting; 6], &[Ready]) },
            expected: &["grow by 3", "cordon old-1", "wait: drain"],
        },
        Case {
            description: "max_unavailable allows a drain beyond the surge",
            input: Pool { settings: surge_and_unavailable(1, 1), ..surged(&[Waiting; 3], &[Ready]) },
            expected: &["cordon old-1", "cordon old-2", "wait: drain"],
        },
        Case {
            description: "with no surge, only one node is risked",
            input: Pool { settings: surge_and_unavailable(0, 2), ..rolling(&[Waiting; 3], &[]) },
            expected: &["cordon old-1", "wait: drain"],
        },
        Case {
            description: "with no surge, the next node waits for the first replacement",
            input: Pool { settings: surge_and_unavailable(0, 2), ..rolling(&[Waiting; 2], &[NotReady]) },
            expected: &["wait: replacement"],
        },
    ];
    check(run, &cases);
}

#[test]
fn the_controllers_own_node_goes_last() {
    let cases = [
        Case {
            description: "another node of its pool goes first",
            input: Pool { own_node: Some("old-1"), ..surged(&[Waiting, Waiting], &[Ready]) },
            expected: &["cordon old-2", "wait: drain"],
        },
        Case {
            description: "other pools go first",
            input: Pool { own_node: Some("old-1"), others_busy: true, ..surged(&[Waiting], &[Ready]) },
            expected: &["wait: drain"],
        },
        Case {
            description: "it is the only one left",
            input: Pool { own_node: Some("old-1"), ..surged(&[Waiting], &[Ready]) },
            expected: &["cordon old-1", "wait: drain"],
        },
    ];
    check(run, &cases);
}

#[test]
fn the_rest_of_the_cluster_can_hold_a_pool_back() {
    let cases = [
        Case {
            description: "an unhealthy cluster gets no surge",
            input: Pool { unhealthy_cluster: true, ..rolling(&[Waiting, Waiting], &[]) },
            expected: &["wait: health"],
        },
        Case {
            description: "an unhealthy cluster gets no drain",
            input: Pool { unhealthy_cluster: true, ..surged(&[Waiting, Waiting], &[Ready]) },
            expected: &["wait: health"],
        },
        Case {
            description: "other pools use all the parallel drains",
            input: Pool { allowance: 0, ..surged(&[Waiting, Waiting], &[Ready]) },
            expected: &["ask for allowance", "wait: drain"],
        },
    ];
    check(run, &cases);
}

#[test]
fn the_last_terminations_repay_the_surge() {
    let cases = [
        Case {
            description: "an earlier instance is replaced by its group",
            input: surged(&[Drained, Waiting], &[Ready]),
            expected: &["terminate i-old-1", "drain old-1", "wait: replacement"],
        },
        Case {
            description: "the last instance shrinks its group",
            input: surged(&[Drained], &[Ready, Ready]),
            expected: &["terminate i-old-1 with decrement", "drain old-1", "wait: replacement"],
        },
        Case {
            description: "the group then gets its settings back",
            input: rolling(&[], &[Ready, Ready]),
            expected: &["resume AZRebalance", "wait: replacement"],
        },
        Case {
            description: "nothing is left to do",
            input: Pool { rebalance_suspended: false, ..rolling(&[], &[Ready, Ready]) },
            expected: &["done"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_drained_instance_leaves_its_load_balancers_before_it_is_terminated() {
    let cases = [
        Case {
            description: "it still takes traffic",
            input: Pool { old_balancing: Balancing::Healthy, ..surged(&[Drained], &[Ready]) },
            expected: &["deregister i-old-1", "drain old-1", "wait: load_balancer"],
        },
        Case {
            description: "its connections are still open",
            input: Pool { old_balancing: Balancing::Leaving, minutes_later: Some(9), ..surged(&[Drained], &[Ready]) },
            expected: &["drain old-1", "wait: load_balancer"],
        },
        Case {
            description: "its connections outlast the timeout",
            input: Pool { old_balancing: Balancing::Leaving, minutes_later: Some(10), ..surged(&[Drained], &[Ready]) },
            expected: &["terminate i-old-1 with decrement", "drain old-1", "wait: replacement"],
        },
        Case {
            description: "it has left",
            input: Pool { old_balancing: Balancing::Out, ..surged(&[Drained], &[Ready]) },
            expected: &["terminate i-old-1 with decrement", "drain old-1", "wait: replacement"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_drain_that_cannot_finish_gives_its_turn_to_another_node() {
    let cases = [
        Case {
            description: "at once, if only a person can unblock it",
            input: surged(&[Stuck, Waiting], &[Ready]),
            expected: &["uncordon old-1", "cordon old-2", "wait: drain"],
        },
        Case {
            description: "not if no other node is waiting",
            input: surged(&[Stuck], &[Ready]),
            expected: &["drain old-1", "wait: drain"],
        },
        Case {
            description: "not before the stall timeout, if a budget blocks it",
            input: Pool { minutes_later: Some(4), ..surged(&[Blocked, Waiting], &[Ready]) },
            expected: &["drain old-1", "wait: drain"],
        },
        Case {
            description: "after the stall timeout",
            input: Pool { minutes_later: Some(5), ..surged(&[Blocked, Waiting], &[Ready]) },
            expected: &["uncordon old-1", "cordon old-2", "wait: drain"],
        },
        Case {
            description: "after the drain timeout, the other nodes are finished first",
            input: surged(&[TimedOut, Waiting], &[Ready]),
            expected: &["uncordon old-1", "cordon old-2", "wait: drain"],
        },
        Case {
            description: "the roll fails once only that node is left",
            input: surged(&[TimedOut], &[Ready]),
            expected: &["uncordon old-1", "failed: node old-1 was not drained in time, and has 1 pod left"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_pool_that_is_removed_cannot_grow_and_needs_no_canary() {
    let cases = [
        Case {
            description: "its first node is cordoned",
            input: Pool { goal: Goal::Remove, ..rolling(&[Waiting, Waiting], &[]) },
            expected: &["stop autoscaling", "suspend Launch", "cordon old-1", "wait: drain"],
        },
        Case {
            description: "a drained instance is not replaced",
            input: Pool { goal: Goal::Remove, ..rolling(&[Drained, Waiting], &[]) },
            expected: &[
                "stop autoscaling",
                "suspend Launch",
                "terminate i-old-1 with decrement",
                "drain old-1",
                "wait: replacement",
            ],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_release_undoes_all_that_needs_no_eviction() {
    let cases = [
        Case {
            description: "surge that never joined is terminated",
            input: Pool { goal: Goal::CleanUp, ..surged(&[Evicting, Waiting], &[NotJoined]) },
            expected: &["terminate i-new-1 with decrement", "uncordon old-1", "unmark old-2", "wait: replacement"],
        },
        Case {
            description: "surge that has joined stays",
            input: Pool { goal: Goal::CleanUp, ..surged(&[Waiting], &[Ready]) },
            expected: &["resume AZRebalance", "unmark old-1", "wait: replacement"],
        },
    ];
    check(run, &cases);
}
