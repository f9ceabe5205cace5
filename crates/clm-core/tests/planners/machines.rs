//! The planner for a pool whose machines a plugin runs.

use clm_core::roll::machines::{
    MachineList, MachinePlanner, PluginCall, PluginMachine, Replacement, VERSION_LABEL, WantedPool,
};
use clm_core::roll::{Goal, PoolDecision};
use clm_core::settings::RollSettings;

use crate::builders::State::{self, *};
use crate::builders::{
    Surroundings, describe_outcome, describe_patch, drain_report, in_minutes, machine_id, node, now,
    surge_and_unavailable,
};
use crate::{Case, check};

/// A pool on its way from `v1` to `v2`. Its nodes are named `old-1`, `old-2`, `new-1` and so on.
struct Pool {
    replacement: Replacement,
    goal: Goal,
    settings: RollSettings,
    size: u32,
    old: Vec<State>,
    new: Vec<State>,
    spare: Option<Spare>,
    own_node: Option<&'static str>,
    unhealthy_cluster: bool,
    /// Plans a second time after this long. The plugin has accepted the first plan, and the snapshot is the same.
    minutes_later: Option<i64>,
}

/// The machine `i-spare`, which has no node and has never been installed.
#[derive(Clone, Copy, PartialEq)]
enum Spare {
    Off,
    Running,
}

fn by_surge(old: &[State], new: &[State]) -> Pool {
    Pool {
        replacement: Replacement::Surge,
        goal: Goal::Replace,
        settings: surge_and_unavailable(1, 0),
        size: old.len() as u32,
        old: old.to_vec(),
        new: new.to_vec(),
        spare: None,
        own_node: None,
        unhealthy_cluster: false,
        minutes_later: None,
    }
}

fn in_place(old: &[State], new: &[State]) -> Pool {
    Pool { replacement: Replacement::InPlace, settings: surge_and_unavailable(0, 2), ..by_surge(old, new) }
}

fn machine(name: &str) -> PluginMachine {
    PluginMachine { id: machine_id(name), pool: "workers".to_owned(), running: true, ..Default::default() }
}

fn run(input: &Pool) -> Vec<String> {
    let mut inventory = MachineList { replacement: input.replacement, machines: Vec::new() };
    let mut nodes = Vec::new();
    let mut drains = Vec::new();
    for (age, version, states) in [("old", "v1", &input.old), ("new", "v2", &input.new)] {
        for (index, &state) in states.iter().enumerate() {
            let name = format!("{age}-{}", index + 1);
            inventory.machines.push(PluginMachine { version: Some(version.to_owned()), ..machine(&name) });
            if let Some(mut joined) = node(&name, state) {
                joined.labels.insert(VERSION_LABEL.to_owned(), version.to_owned());
                nodes.push(joined);
            }
            drains.extend(drain_report(&name, state));
        }
    }
    if let Some(spare) = input.spare {
        inventory.machines.push(PluginMachine { running: spare == Spare::Running, ..machine("spare") });
    }
    let name = "workers".to_owned();
    let wanted = WantedPool {
        consent: "i-spare".to_owned(),
        prefix: name.clone(),
        name,
        version: "v2".to_owned(),
        size: input.size,
        is_cluster_new: false,
    };
    let mut planner = MachinePlanner::new(wanted, inventory);
    let Pool { goal, own_node, unhealthy_cluster, .. } = *input;
    let settings = &input.settings;
    let around = Surroundings {
        goal,
        settings,
        nodes: &nodes,
        drains: &drains,
        own_node,
        others_busy: false,
        allowance: 10,
        unhealthy_cluster,
        finding: None,
    };
    let mut plan = around.plan(&mut planner, now());
    if let Some(minutes) = input.minutes_later {
        for call in planner.calls.clone() {
            planner.record(&call, now());
        }
        plan = around.plan(&mut planner, in_minutes(minutes));
    }
    describe(&planner.calls, &plan)
}

/// Lists the patches, the calls of the plugin, the drains that go on, and the outcome.
fn describe(calls: &[PluginCall], plan: &PoolDecision) -> Vec<String> {
    let mut lines: Vec<String> = plan.patches.iter().filter_map(describe_patch).collect();
    for call in calls {
        lines.push(match call {
            PluginCall::Install(id) => format!("install {id}"),
            PluginCall::Create(id) => format!("create {id}"),
            PluginCall::Delete(id) => format!("delete {id}"),
        });
    }
    lines.extend(plan.evicting.iter().map(|node| format!("drain {}", node.name)));
    lines.push(describe_outcome(&plan.outcome));
    lines
}

#[test]
fn a_surge_drains_no_old_node_until_one_canary_is_ready() {
    let cases = [
        Case {
            description: "a roll begins with one machine, although max_surge allows two",
            input: Pool { settings: surge_and_unavailable(2, 0), ..by_surge(&[Ready, Ready], &[]) },
            expected: &["mark old-1", "mark old-2", "create workers-v2-1", "wait: replacement"],
        },
        Case {
            description: "the canary is not Ready",
            input: Pool { settings: surge_and_unavailable(2, 1), ..by_surge(&[Waiting, Waiting], &[NotReady]) },
            expected: &["wait: replacement"],
        },
        Case {
            description: "the canary is Ready",
            input: by_surge(&[Waiting, Waiting], &[Ready]),
            expected: &["cordon old-1", "wait: drain"],
        },
        Case {
            description: "the canary never joins",
            input: Pool { minutes_later: Some(15), ..by_surge(&[Waiting, Waiting], &[NotJoined]) },
            expected: &["delete i-new-1", "failed: after 15m, machine i-new-1 has not joined as a Ready node"],
        },
        Case {
            description: "with no surge, only one node is risked",
            input: Pool { settings: surge_and_unavailable(0, 2), ..by_surge(&[Waiting; 3], &[]) },
            expected: &["cordon old-1", "wait: drain"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_surge_replaces_every_old_machine() {
    let cases = [
        Case {
            description: "one ready node allows four new machines",
            input: Pool { settings: surge_and_unavailable(6, 0), ..by_surge(&[Waiting; 6], &[Ready]) },
            expected: &[
                "cordon old-1",
                "create workers-v2-1",
                "create workers-v2-2",
                "create workers-v2-3",
                "wait: drain",
            ],
        },
        Case {
            description: "a machine stays while it has pods",
            input: by_surge(&[Evicting, Waiting], &[Ready]),
            expected: &["drain old-1", "wait: drain"],
        },
        Case {
            description: "a drained machine is deleted",
            input: by_surge(&[Drained, Waiting], &[Ready]),
            expected: &["delete i-old-1", "drain old-1", "wait: replacement"],
        },
        Case {
            description: "nothing is left to do",
            input: Pool { size: 2, ..by_surge(&[], &[Ready, Ready]) },
            expected: &["done"],
        },
    ];
    check(run, &cases);
}

#[test]
fn some_nodes_have_to_wait_for_their_turn() {
    let cases = [
        Case {
            description: "the controller's own node goes last",
            input: Pool { own_node: Some("old-1"), ..by_surge(&[Waiting, Waiting], &[Ready]) },
            expected: &["cordon old-2", "wait: drain"],
        },
        Case {
            description: "an unhealthy cluster gets no surge",
            input: Pool { unhealthy_cluster: true, ..by_surge(&[Waiting, Waiting], &[]) },
            expected: &["wait: health"],
        },
        Case {
            description: "an unhealthy cluster gets no drain",
            input: Pool { unhealthy_cluster: true, ..in_place(&[Waiting, Waiting], &[]) },
            expected: &["wait: health"],
        },
        Case {
            description: "a stuck drain gives its turn to another node",
            input: by_surge(&[Stuck, Waiting], &[Ready]),
            expected: &["uncordon old-1", "cordon old-2", "wait: drain"],
        },
        Case {
            description: "so does a drain that has timed out",
            input: by_surge(&[TimedOut, Waiting], &[Ready]),
            expected: &["uncordon old-1", "cordon old-2", "wait: drain"],
        },
    ];
    check(run, &cases);
}

#[test]
fn in_place_one_machine_must_come_back_before_more_are_risked() {
    let cases = [
        Case {
            description: "one node goes first, although max_unavailable allows two",
            input: in_place(&[Waiting; 3], &[]),
            expected: &["cordon old-1", "wait: drain"],
        },
        Case {
            description: "it is installed once it is drained",
            input: in_place(&[Drained, Waiting], &[]),
            expected: &["remove the version label of old-1", "install i-old-1", "drain old-1", "wait: replacement"],
        },
        Case {
            description: "it is waited for, and not installed twice",
            input: Pool { minutes_later: Some(14), ..in_place(&[Drained, Waiting], &[]) },
            expected: &["wait: replacement"],
        },
        Case {
            description: "it never returns, and stays cordoned",
            input: Pool { minutes_later: Some(15), ..in_place(&[Drained, Waiting], &[]) },
            expected: &["failed: after 15m, machine i-old-1 has not joined as a Ready node at the new version"],
        },
        Case {
            description: "once it is back, max_unavailable nodes go at once",
            input: in_place(&[Waiting; 3], &[Ready]),
            expected: &["cordon old-1", "cordon old-2", "wait: drain"],
        },
        Case { description: "all are back", input: in_place(&[], &[Ready, Ready]), expected: &["done"] },
    ];
    check(run, &cases);
}

#[test]
fn a_spare_is_installed_first_unless_it_may_be_in_use() {
    let cases = [
        Case {
            description: "a spare that is off is the canary",
            input: Pool { spare: Some(Spare::Off), ..in_place(&[Waiting, Waiting], &[]) },
            expected: &["install i-spare", "wait: replacement"],
        },
        Case {
            description: "an unknown machine that runs is not wiped",
            input: Pool { spare: Some(Spare::Running), ..in_place(&[], &[Ready]) },
            expected: &[
                "failed: machine i-spare runs, and is no node of this cluster; power it off to have it installed",
            ],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_removal_or_a_release_deletes_only_machines_without_pods() {
    let cases = [
        Case {
            description: "a removal deletes what is drained, and keeps to the margins of a roll",
            input: Pool { goal: Goal::Remove, ..by_surge(&[Drained, Waiting], &[]) },
            expected: &["delete i-old-1", "drain old-1", "wait: replacement"],
        },
        Case {
            description: "a release deletes surge that never joined",
            input: Pool { goal: Goal::CleanUp, ..by_surge(&[Evicting, Waiting], &[NotJoined]) },
            expected: &["uncordon old-1", "unmark old-2", "delete i-new-1", "wait: replacement"],
        },
        Case {
            description: "a release keeps surge that has joined",
            input: Pool { goal: Goal::CleanUp, ..by_surge(&[Ready], &[Ready]) },
            expected: &["done"],
        },
    ];
    check(run, &cases);
}
