//! The planner for existing hosts, which a Pod upgrades in place.

use Host::*;
use clm_core::Strings;
use clm_core::drain::DrainReport;
use clm_core::marks;
use clm_core::node::{Node, NodePatch};
use clm_core::roll::Goal;
use clm_core::roll::hosts::{
    HostAction, HostPlanner, HostPool, Part, PodState, SignsOfLife, UNPROVED_VERSION, Upgrade, UpgradePod,
    VERSION_LABEL,
};
use jiff::SignedDuration;

use crate::builders::State::{self, *};
use crate::builders::{
    Finding, Surroundings, describe_outcome, describe_patch, drain_report, node, now, surge_and_unavailable,
};
use crate::{Case, check};

/// A pool on its way from `v1` to `v2`. Its hosts are named `host-1`, `host-2` and so on.
struct Pool {
    hosts: Vec<Host>,
    max_unavailable: u32,
    /// How often each kubelet renews its Lease while the planner looks on.
    renewals: i64,
    unready_static_pod: bool,
    unhealthy_cluster: bool,
    finding: Option<Finding>,
}

#[derive(Clone, Copy, PartialEq)]
enum Host {
    Old(State),
    PodRuns,
    PodSucceeded,
    PodFailed,
    /// Its Pod has failed in this run, and the host has another boot id.
    RebootedInRun(u32),
    /// An earlier attempt has failed on it. It is still cordoned and empty.
    FailedBefore,
    /// Upgraded and back in service, with no version label yet.
    Unproved,
    Upgraded,
}

fn pool(max_unavailable: u32, hosts: &[Host]) -> Pool {
    Pool {
        hosts: hosts.to_vec(),
        max_unavailable,
        renewals: 2,
        unready_static_pod: false,
        unhealthy_cluster: false,
        finding: None,
    }
}

fn pod(host: &str, upgrade: &Upgrade, state: PodState) -> UpgradePod {
    UpgradePod {
        name: format!("upgrade-{host}"),
        uid: format!("uid-upgrade-{host}"),
        node: host.to_owned(),
        run_id: upgrade.run_id(),
        state,
        is_terminating: false,
        container: "upgrade".to_owned(),
    }
}

fn build(name: &str, host: Host) -> (Node, Option<DrainReport>, Option<UpgradePod>) {
    let state = match host {
        Old(state) => state,
        Unproved | Upgraded => Ready,
        _ => Drained,
    };
    let mut node = Node { boot_id: "first".to_owned(), ..node(name, state).expect("a host has a Node") };
    node.labels.insert("pool".to_owned(), "workers".to_owned());
    let mut upgrade = Upgrade {
        pool: "workers".to_owned(),
        version: "v2".to_owned(),
        run: 1,
        started: now(),
        boot_id: node.boot_id.clone(),
        has_failed: host == FailedBefore,
        is_retry: false,
    };
    let failed = PodState::Failed("has exited with 1".to_owned());
    let pod_state = match host {
        Old(_) | Unproved | Upgraded => {
            let (map, key, version) = match host {
                Unproved => (&mut node.annotations, UNPROVED_VERSION, "v2"),
                Upgraded => (&mut node.labels, VERSION_LABEL, "v2"),
                _ => (&mut node.labels, VERSION_LABEL, "v1"),
            };
            map.insert(key.to_owned(), version.to_owned());
            return (node, drain_report(name, state), None);
        }
        PodRuns => PodState::Running,
        PodSucceeded => PodState::Succeeded,
        PodFailed => failed,
        RebootedInRun(run) => {
            upgrade.run = run;
            node.boot_id = "second".to_owned();
            failed
        }
        FailedBefore => {
            upgrade.started -= SignedDuration::from_hours(1);
            failed
        }
    };
    node.annotations.insert(marks::UPGRADE.to_owned(), serde_json::to_string(&upgrade).expect("a plain record"));
    (node, drain_report(name, state), Some(pod(name, &upgrade, pod_state)))
}

/// A host's step takes several passes. So each plan is carried out, until one changes nothing, and the same again after
/// each renewal. Lists all the changes in order, and then the drains that go on and the last outcome.
fn run(input: &Pool) -> Vec<String> {
    let mut planner = HostPlanner::new(HostPool {
        name: "workers".to_owned(),
        selector: Some("pool=workers".parse().expect("a valid selector")),
        part: Part::All,
        version: "v2".to_owned(),
        kubelet: None,
    });
    let mut nodes = Vec::new();
    let mut drains = Vec::new();
    for (index, &host) in input.hosts.iter().enumerate() {
        let (node, drain, pod) = build(&format!("host-{}", index + 1), host);
        planner.reading.pods.extend(pod.map(|pod| (node.name.clone(), pod)));
        nodes.push(node);
        drains.extend(drain);
    }
    let settings = surge_and_unavailable(0, input.max_unavailable);
    let mut lines = Vec::new();
    let mut renewals = 0;
    for _ in 0..20 {
        let time = now() + SignedDuration::from_secs(10 * renewals);
        let unready_static_pods = Vec::from_iter(input.unready_static_pod.then(|| "etcd".to_owned()));
        let signs = SignsOfLife { heartbeat: Some(time), unready_static_pods };
        planner.reading.signs = nodes.iter().map(|node| (node.name.clone(), signs.clone())).collect();
        let around = Surroundings {
            goal: Goal::Replace,
            settings: &settings,
            nodes: &nodes,
            drains: &drains,
            own_node: None,
            others_busy: false,
            allowance: 10,
            unhealthy_cluster: input.unhealthy_cluster,
            finding: input.finding,
        };
        let plan = around.plan(&mut planner, time);
        for patch in &plan.patches {
            lines.extend(describe_host_patch(patch));
            apply(patch, nodes.iter_mut().find(|node| node.name == patch.name).expect("a host of the pool"));
        }
        lines.extend(carry_out_actions(&mut planner));
        if plan.has_changes || !plan.patches.is_empty() {
            continue;
        }
        if renewals == input.renewals {
            lines.extend(plan.evicting.iter().map(|node| format!("drain {}", node.name)));
            lines.push(describe_outcome(&plan.outcome));
            return lines;
        }
        renewals += 1;
    }
    lines.push("the changes never end".to_owned());
    lines
}

fn apply(patch: &NodePatch, node: &mut Node) {
    let put = |map: &mut Strings, (key, value): (&String, &Option<String>)| {
        map.remove(key);
        map.extend(value.clone().map(|value| (key.clone(), value)));
    };
    patch.labels.iter().for_each(|change| put(&mut node.labels, change));
    patch.annotations.iter().for_each(|change| put(&mut node.annotations, change));
    node.taints = patch.taints.as_ref().unwrap_or(&node.taints).clone();
    node.unschedulable = patch.unschedulable.unwrap_or(node.unschedulable);
}

/// A Pod that is created runs, and goes on running.
fn carry_out_actions(planner: &mut HostPlanner) -> Vec<String> {
    let pods = &mut planner.reading.pods;
    let carry_out = |action: &HostAction| match action {
        HostAction::CreatePod { node, upgrade } => {
            pods.insert(node.clone(), pod(node, upgrade, PodState::Running));
            format!("start run {} on {node}", upgrade.run)
        }
        HostAction::DeletePod(pod) => {
            pods.remove(&pod.node);
            format!("delete the Pod of {}", pod.node)
        }
    };
    planner.actions.iter().map(carry_out).collect()
}

fn describe_host_patch(patch: &NodePatch) -> Vec<String> {
    let version = patch.labels.get(VERSION_LABEL).map(|version| match version {
        Some(version) => format!("label {} with {version}", patch.name),
        None => format!("remove the version label of {}", patch.name),
    });
    describe_patch(patch).into_iter().chain(version).collect()
}

#[test]
fn one_host_goes_first_and_is_drained_before_its_pod_runs() {
    let cases = [
        Case {
            description: "one host goes first, although max_unavailable allows three",
            input: pool(3, &[Old(Waiting); 3]),
            expected: &["cordon host-1", "drain host-1", "wait: drain"],
        },
        Case {
            description: "no Pod runs while the host has pods",
            input: pool(3, &[Old(Evicting), Old(Waiting)]),
            expected: &["drain host-1", "wait: drain"],
        },
        Case {
            description: "of two drained hosts, only one is risked",
            input: pool(3, &[Old(Drained), Old(Drained)]),
            expected: &[
                "remove the version label of host-1",
                "uncordon host-2",
                "start run 1 on host-1",
                "wait: replacement",
            ],
        },
        Case {
            description: "before the proof, the first host gets no label, and the second no Pod",
            input: Pool { finding: Some(Finding::Probing("host-2")), ..pool(3, &[Unproved, Old(Drained)]) },
            expected: &["drain host-2", "wait: proof"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_host_returns_to_service_only_once_it_has_shown_that_it_is_up() {
    let cases = [
        Case {
            description: "its kubelet has renewed its Lease only once",
            input: Pool { renewals: 1, ..pool(1, &[PodSucceeded]) },
            expected: &["wait: replacement"],
        },
        Case {
            description: "a static pod is not Ready",
            input: Pool { unready_static_pod: true, ..pool(1, &[PodSucceeded]) },
            expected: &["wait: replacement"],
        },
        Case {
            description: "after two renewals it is uncordoned, and then labelled",
            input: pool(1, &[PodSucceeded]),
            expected: &["uncordon host-1", "delete the Pod of host-1", "label host-1 with v2", "done"],
        },
    ];
    check(run, &cases);
}

#[test]
fn further_hosts_go_within_the_limits() {
    let waiting = Old(Waiting);
    let cases = [
        Case {
            description: "one host that is done allows four at once, of which three have begun",
            input: pool(6, &[Upgraded, PodRuns, PodRuns, PodRuns, waiting, waiting]),
            expected: &["cordon host-5", "drain host-5", "wait: replacement"],
        },
        Case {
            description: "a host that is not Ready counts towards max_unavailable, and is not upgraded",
            input: pool(2, &[Upgraded, Old(NotReady), waiting, waiting]),
            expected: &["mark host-2", "cordon host-3", "drain host-3", "wait: drain"],
        },
        Case {
            description: "an unhealthy cluster gets no drain",
            input: Pool { unhealthy_cluster: true, ..pool(2, &[Upgraded, waiting]) },
            expected: &["wait: health"],
        },
    ];
    check(run, &cases);
}

#[test]
fn the_pool_stops_at_a_host_that_has_failed() {
    let cases = [
        Case {
            description: "the host stays cordoned, and keeps its Pod",
            input: pool(3, &[PodFailed, Old(Waiting)]),
            expected: &["failed: host host-1 is not upgraded, since its Pod has exited with 1"],
        },
        Case {
            description: "a Pod that runs elsewhere finishes, and no further host goes",
            input: pool(3, &[Upgraded, PodFailed, PodRuns, Old(Evicting), Old(Waiting)]),
            expected: &["uncordon host-4", "wait: replacement"],
        },
        Case {
            description: "a Pod that a reboot has cut short runs again",
            input: pool(1, &[RebootedInRun(3)]),
            expected: &["delete the Pod of host-1", "start run 4 on host-1", "wait: replacement"],
        },
        Case {
            description: "but not a fifth time",
            input: pool(1, &[RebootedInRun(4)]),
            expected: &[
                "failed: host host-1 has rebooted in each of 4 runs of its Pod, which must exit with 0 at last",
            ],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_later_attempt_takes_no_other_host_until_the_failed_one_has_succeeded() {
    let cases = [
        Case {
            description: "no host is done yet",
            input: pool(3, &[Old(Waiting), FailedBefore]),
            expected: &["delete the Pod of host-2", "start run 1 on host-2", "wait: replacement"],
        },
        Case {
            description: "another host is done, and max_unavailable leaves room",
            input: pool(3, &[Upgraded, FailedBefore, Old(Waiting)]),
            expected: &["delete the Pod of host-2", "start run 1 on host-2", "wait: replacement"],
        },
    ];
    check(run, &cases);
}
