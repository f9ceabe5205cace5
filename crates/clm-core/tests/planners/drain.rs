//! The planner that empties cordoned nodes.

use std::collections::BTreeMap;

use clm_core::Strings;
use clm_core::drain::{Answer, Cause, DrainAction, DrainDecision, DrainInput, DrainOrder, DrainPlanner, DrainStage};
use clm_core::marks;
use clm_core::settings::DrainSettings;
use clm_core::workload::{Budget, Owner, Pod, PodPhase, Requirement, Selector, Workload};

use crate::builders::{in_minutes, minutes_ago, now, ready_node};
use crate::{Case, check};

const HOUR: i64 = 60;

#[derive(Default)]
struct Drain {
    nodes: Vec<&'static str>,
    pods: Vec<Pod>,
    budgets: Vec<Budget>,
    force: bool,
    has_volumes: bool,
    started_minutes_ago: i64,
    /// The first evictions have been sent, and refused.
    was_refused: bool,
    /// Gives this answer to every action, and plans a second time with the same snapshot.
    answer: Option<Answer>,
    /// Plans a second time after this long, with the same snapshot.
    minutes_later: Option<i64>,
}

fn draining(pods: &[Pod], budgets: &[Budget]) -> Drain {
    Drain { nodes: vec!["node-1"], pods: pods.to_vec(), budgets: budgets.to_vec(), ..Default::default() }
}

fn refused(pods: &[Pod], budgets: &[Budget]) -> Drain {
    Drain { was_refused: true, ..draining(pods, budgets) }
}

/// A spent budget has blocked `web-1` for long enough to force it.
fn long_blocked() -> Drain {
    Drain { force: true, started_minutes_ago: 6 * HOUR, ..refused(&[pod("web-1")], &[budget("web", 0)]) }
}

/// A ready pod on `node-1`, with a controller of its own. The pod `web-1` has the label `app=web`.
fn pod(name: &str) -> Pod {
    let (app, _) = name.split_once('-').expect("a name like web-1");
    Pod {
        namespace: "default".to_owned(),
        name: name.to_owned(),
        uid: format!("uid-{name}"),
        node: "node-1".to_owned(),
        labels: Strings::from([("app".to_owned(), app.to_owned())]),
        owner: Some(Owner { kind: "StatefulSet".to_owned(), name: name.to_owned(), uid: format!("owner-{name}") }),
        ready: true,
        created: minutes_ago(100 * HOUR),
        ..Default::default()
    }
}

fn pod_of(kind: &str, name: &str) -> Pod {
    let owner = Owner { kind: kind.to_owned(), name: name.to_owned(), uid: format!("owner-{name}") };
    Pod { owner: Some(owner), ..pod(name) }
}

/// It requires two of the app's four pods.
fn budget(app: &str, allowed: i32) -> Budget {
    Budget {
        namespace: "default".to_owned(),
        name: app.to_owned(),
        resource_version: "1".to_owned(),
        selector: Some(Selector(vec![Requirement::In("app".to_owned(), vec![app.to_owned()])])),
        observed: true,
        allowed,
        healthy: 2 + allowed,
        required: 2,
        expected: 4,
        ..Default::default()
    }
}

fn run(input: &Drain) -> Vec<String> {
    let mut orders = Vec::new();
    let mut pods_by_node: BTreeMap<&str, Vec<Pod>> = BTreeMap::new();
    for &name in &input.nodes {
        let mut node = ready_node(name);
        node.unschedulable = true;
        node.has_volumes = input.has_volumes;
        node.annotations.insert(marks::DRAIN_START.to_owned(), minutes_ago(input.started_minutes_ago).to_string());
        orders.push(DrainOrder::new(node, DrainSettings { force: input.force, ..Default::default() }));
        pods_by_node.insert(name, input.pods.iter().filter(|pod| pod.node == name).cloned().collect());
    }
    let view = DrainInput {
        orders: &orders,
        pods: pods_by_node.iter().map(|(name, pods)| (*name, pods.as_slice())).collect(),
        budgets: BTreeMap::from([("default", input.budgets.as_slice())]),
        ..Default::default()
    };
    let mut planner = DrainPlanner::default();
    let mut plan = planner.plan(&view, now());
    // Each pod's controller has that one pod. The simulation covers those that have more.
    if plan.actions.iter().any(|action| matches!(action, DrainAction::ReadWorkload(_))) {
        let (reads, others): (Vec<_>, Vec<_>) =
            plan.actions.into_iter().partition(|action| matches!(action, DrainAction::ReadWorkload(_)));
        for read in &reads {
            planner.record(read, Answer::Workload(Workload { replicas: 1, ..Default::default() }), now());
        }
        plan = planner.plan(&view, now());
        plan.actions.splice(..0, others);
    }
    if input.was_refused {
        for action in &plan.actions {
            planner.record(
                action,
                Answer::Refused { message: "the budget is spent".to_owned(), retry_after: None },
                now(),
            );
        }
        plan = planner.plan(&view, now());
    }
    if let Some(answer) = &input.answer {
        for action in &plan.actions {
            planner.record(action, answer.clone(), now());
        }
    }
    if input.answer.is_some() || input.minutes_later.is_some() {
        plan = planner.plan(&view, in_minutes(input.minutes_later.unwrap_or(0)));
    }
    describe(&plan)
}

/// Lists the actions, and then each node's blocked pods and its stage.
fn describe(plan: &DrainDecision) -> Vec<String> {
    let mut lines = Vec::new();
    for action in &plan.actions {
        lines.push(match action {
            DrainAction::Evict(pod) => format!("evict {}", pod.name),
            DrainAction::ListSiblings { pod, .. } => format!("list the siblings of {}", pod.name),
            DrainAction::Force { pod, .. } => format!("force {}", pod.name),
            DrainAction::ListVolumes { node, .. } => format!("list the volumes of {node}"),
            other => format!("{other:?}"),
        });
    }
    for report in &plan.reports {
        for blocker in &report.blockers {
            let cause = match &blocker.cause {
                Cause::Budget { budget, .. } => format!("waits for budget {budget}"),
                Cause::SeveralBudgets { .. } => "has several budgets".to_owned(),
                Cause::DoNotDisrupt => "has do-not-disrupt".to_owned(),
                Cause::Job { .. } => "waits for its Job".to_owned(),
                other => format!("{other:?}"),
            };
            lines.push(format!("{} {cause}", blocker.pod));
        }
        let stage = match report.stage {
            DrainStage::Starting => "starting",
            DrainStage::Evicting => "evicting",
            DrainStage::Detaching => "detaching",
            DrainStage::Drained => "drained",
            DrainStage::TimedOut => "timed out",
            DrainStage::Forbidden => "forbidden",
        };
        lines.push(format!("{}: {stage}", report.node));
    }
    lines
}

#[test]
fn the_kind_of_a_pod_decides_whether_and_when_it_is_evicted() {
    let cases = [
        Case {
            description: "ordinary pods go together",
            input: draining(&[pod("web-1"), pod("api-1")], &[]),
            expected: &["evict web-1", "evict api-1", "node-1: evicting"],
        },
        Case {
            description: "DaemonSet and mirror pods stay",
            input: draining(&[pod_of("DaemonSet", "logs-1"), Pod { mirror: true, ..pod("proxy-1") }], &[]),
            expected: &["node-1: drained"],
        },
        Case {
            description: "a finished pod stays",
            input: draining(&[Pod { phase: PodPhase::Finished, ..pod("web-1") }], &[]),
            expected: &["node-1: drained"],
        },
        Case {
            description: "an evicted pod has finished, and its kubelet has yet to remove it",
            input: draining(&[Pod { phase: PodPhase::Finished, deadline: Some(in_minutes(1)), ..pod("web-1") }], &[]),
            expected: &["node-1: evicting"],
        },
        Case {
            description: "a critical pod waits for the others",
            input: draining(&[Pod { critical: true, ..pod("dns-1") }, pod("web-1")], &[]),
            expected: &["evict web-1", "node-1: evicting"],
        },
        Case {
            description: "a critical pod goes once it is alone",
            input: draining(&[Pod { critical: true, ..pod("dns-1") }], &[]),
            expected: &["evict dns-1", "node-1: evicting"],
        },
        Case {
            description: "do-not-disrupt blocks only its own pod",
            input: draining(&[Pod { protected_until: Some(jiff::Timestamp::MAX), ..pod("web-1") }, pod("api-1")], &[]),
            expected: &["evict api-1", "default/web-1 has do-not-disrupt", "node-1: evicting"],
        },
        Case {
            description: "a Job gets time to finish",
            input: Drain { started_minutes_ago: 9, ..draining(&[pod_of("Job", "backup-1")], &[]) },
            expected: &["default/backup-1 waits for its Job", "node-1: evicting"],
        },
        Case {
            description: "a Job has had its time",
            input: Drain { started_minutes_ago: 10, ..draining(&[pod_of("Job", "backup-1")], &[]) },
            expected: &["evict backup-1", "node-1: evicting"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_budget_is_spent_one_eviction_at_a_time() {
    let cases = [
        Case {
            description: "one request goes first, although the budget allows two",
            input: draining(&[pod("web-1"), pod("web-2")], &[budget("web", 2)]),
            expected: &["evict web-1", "node-1: evicting"],
        },
        Case {
            description: "the second follows the answer to the first",
            input: Drain {
                answer: Some(Answer::Accepted),
                ..draining(&[pod("web-1"), pod("web-2")], &[budget("web", 2)])
            },
            expected: &["evict web-2", "node-1: evicting"],
        },
        Case {
            description: "an eviction counts before the budget's status shows it",
            input: Drain {
                answer: Some(Answer::Accepted),
                ..draining(&[pod("web-1"), pod("web-2")], &[budget("web", 1)])
            },
            expected: &["node-1: evicting"],
        },
        Case {
            description: "a spent budget blocks only its own pods, and is tried once, for an operator that waits for that",
            input: draining(&[pod("web-1"), pod("api-1")], &[budget("web", 0), budget("api", 1)]),
            expected: &["evict web-1", "evict api-1", "default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "a spent budget is not tried again at once",
            input: refused(&[pod("web-1")], &[budget("web", 0)]),
            expected: &["default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "a spent budget is tried now and then, in case its status is stale",
            input: Drain { minutes_later: Some(1), ..refused(&[pod("web-1")], &[budget("web", 0)]) },
            expected: &["evict web-1", "default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "the first node gets a budget that two nodes share",
            input: Drain {
                nodes: vec!["node-1", "node-2"],
                ..draining(&[Pod { node: "node-2".to_owned(), ..pod("web-1") }, pod("web-2")], &[budget("web", 1)])
            },
            expected: &["evict web-2", "node-1: evicting", "node-2: evicting"],
        },
        Case {
            description: "a pod under two budgets is not asked for",
            input: draining(
                &[pod("web-1")],
                &[budget("web", 1), Budget { name: "other".to_owned(), ..budget("web", 1) }],
            ),
            expected: &["default/web-1 has several budgets", "node-1: evicting"],
        },
    ];
    check(run, &cases);
}

#[test]
fn an_unready_pod_goes_if_its_budget_does_not_need_it() {
    let cases = [
        Case {
            description: "the budget has enough healthy pods",
            input: draining(&[Pod { ready: false, ..pod("web-1") }], &[budget("web", 0)]),
            expected: &["evict web-1", "node-1: evicting"],
        },
        Case {
            description: "the budget has too few",
            input: refused(&[Pod { ready: false, ..pod("web-1") }], &[Budget { healthy: 1, ..budget("web", 0) }]),
            expected: &["default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "the budget has too few, but always lets unready pods go",
            input: draining(
                &[Pod { ready: false, ..pod("web-1") }],
                &[Budget { healthy: 1, frees_unready: true, ..budget("web", 0) }],
            ),
            expected: &["evict web-1", "node-1: evicting"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_pod_is_forced_only_when_forcing_is_on_and_every_minimum_is_met() {
    let cases = [
        Case {
            description: "forcing is off",
            input: Drain { force: false, ..long_blocked() },
            expected: &["default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "the drain is too young",
            input: Drain { started_minutes_ago: 5 * HOUR, ..long_blocked() },
            expected: &["default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "the pod is too young",
            input: Drain { pods: vec![Pod { created: minutes_ago(71 * HOUR), ..pod("web-1") }], ..long_blocked() },
            expected: &["default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "its siblings are looked at first",
            input: long_blocked(),
            expected: &["list the siblings of web-1", "default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "a sibling is too young",
            input: Drain {
                answer: Some(Answer::Siblings(vec![Pod { created: minutes_ago(59), ..pod("web-2") }])),
                ..long_blocked()
            },
            expected: &["default/web-1 waits for budget default/web", "node-1: evicting"],
        },
        Case {
            description: "every minimum is met",
            input: Drain { answer: Some(Answer::Siblings(vec![pod("web-2")])), ..long_blocked() },
            expected: &["force web-1", "default/web-1 waits for budget default/web", "node-1: evicting"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_drain_ends_when_the_volumes_are_detached_or_its_time_is_up() {
    let cases = [
        Case {
            description: "the pods are gone, and the node has volumes",
            input: Drain { has_volumes: true, ..draining(&[], &[]) },
            expected: &["list the volumes of node-1", "node-1: detaching"],
        },
        Case {
            description: "the volumes are detached",
            input: Drain { has_volumes: true, answer: Some(Answer::Volumes(Vec::new())), ..draining(&[], &[]) },
            expected: &["node-1: drained"],
        },
        Case {
            description: "a volume outlasts the volume timeout",
            input: Drain {
                has_volumes: true,
                answer: Some(Answer::Volumes(vec!["data".to_owned()])),
                minutes_later: Some(2),
                ..draining(&[], &[])
            },
            expected: &["node-1: drained"],
        },
        Case {
            description: "after the drain timeout, nothing more is evicted",
            input: Drain {
                started_minutes_ago: 72 * HOUR,
                ..draining(&[pod("web-1"), pod("api-1")], &[budget("web", 0)])
            },
            expected: &["default/web-1 waits for budget default/web", "node-1: timed out"],
        },
    ];
    check(run, &cases);
}
