//! The planner that decides which cluster gets which revision, and when.

use std::time::Duration;

use clm_core::cluster::{Cluster, ClusterId};
use clm_core::fleet::{
    self, Action, Failure, FleetDecision, FleetInput, Head, Limits, Member, Order, Orders, Place, Running, StageStates,
    Step, Verb,
};
use clm_core::policy::Policy;
use clm_core::version::{Revision, Version};
use clm_core::waiting::Wait;
use jiff::Timestamp;

use self::Progress::*;
use crate::builders::{in_minutes, minutes_ago, now};
use crate::{Case, check};

/// Where a cluster stands between the revisions `old` and `new`.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Old,
    /// At `old`, with `cluster_update_block`.
    Blocked,
    Updating,
    /// Its update has just failed, and may be tried again at 12:05.
    Failed,
    New,
}

/// Clusters on one channel, whose head is `new`. They are named `test-1`, `test-2`, `prod-1` and so on.
struct Fleet {
    policy: Policy,
    test: Vec<Progress>,
    production: Vec<Progress>,
    orders: Vec<Order>,
    workers: usize,
    /// Plans a second time after this long, with the same clusters and what the first plan has stored.
    minutes_later: Option<i64>,
}

/// The cases have no results of checks.
fn without_health_checks(mut policy: Policy) -> Policy {
    policy.stages.iter_mut().for_each(|stage| stage.checks_health = false);
    policy
}

fn clusters(test: &[Progress], production: &[Progress]) -> Fleet {
    Fleet {
        policy: without_health_checks(Policy::default()),
        test: test.to_vec(),
        production: production.to_vec(),
        orders: Vec::new(),
        workers: 10,
        minutes_later: None,
    }
}

/// A policy of two stages without gates. Each argument is one more line for its stage, or empty.
fn policy(test: &str, production: &str) -> Policy {
    let text = format!(
        "stages:
  - name: test
    match: {{environment: test}}
    health: false
    {test}
  - name: production
    match: {{environment: production}}
    health: false
    {production}
"
    );
    Policy::parse("policy.yaml", text.as_bytes()).expect("a valid policy")
}

fn revision(id: &str) -> Revision {
    Revision { id: id.to_owned(), tree: format!("tree-{id}"), ..Revision::default() }
}

fn version(id: &str) -> Version {
    Version { revision: id.to_owned(), cluster_hash: "hash".to_owned() }
}

/// An operator's order about the revision `new`.
fn order(verb: Verb, stage: Option<&str>) -> Order {
    Order {
        stage: stage.map(str::to_owned),
        tracks: vec!["main".to_owned()],
        by: "operator".to_owned(),
        reason: "a test".to_owned(),
        ..Order::new(verb, revision("new"), minutes_ago(1))
    }
}

fn cluster(id: &str, environment: &str, progress: Progress) -> Cluster {
    let mut cluster = Cluster {
        id: ClusterId::from(id),
        environment: environment.to_owned(),
        lifecycle_status: "ready".to_owned(),
        ..Default::default()
    };
    cluster.status.current_version = version(if progress == New { "new" } else { "old" }).to_string();
    if matches!(progress, Updating | Failed) {
        cluster.status.begin(&version("new"));
    }
    if progress == Blocked {
        cluster.config_items.insert("cluster_update_block".to_owned(), "true".to_owned());
    }
    cluster
}

fn run(input: &Fleet) -> Vec<String> {
    let mut records = Vec::new();
    for (prefix, environment, stage) in [("test", "test", &input.test), ("prod", "production", &input.production)] {
        for (index, &progress) in stage.iter().enumerate() {
            records.push((cluster(&format!("{prefix}-{}", index + 1), environment, progress), progress));
        }
    }
    let old = revision("old");
    let new = revision("new");
    let head = Head { revision: new.clone(), milestones: Vec::new() };
    let running =
        Running { version: version("new"), last_step: now(), wound_down: None, place: Place::Held, is_halfway: true };
    let hashes = clm_core::edits::Hashes::constant("hash".to_owned());
    let failure =
        Failure { version: version("new"), at: now(), attempts: 1, retry_at: in_minutes(5), has_changed: false };
    let mut members = Vec::new();
    for (cluster, progress) in &records {
        members.push(Member {
            cluster,
            hashes: &hashes,
            applied: None,
            stall: None,
            track: "main",
            head: Ok(&head),
            current: Some(if *progress == New { &new } else { &old }),
            next: cluster.status.is_unfinished().then_some(&new),
            hold: None,
            running: (*progress == Updating).then_some(&running),
            failure: (*progress == Failed).then_some(&failure),
        });
    }
    let limits = Limits {
        workers: input.workers,
        stuck_after: Duration::from_secs(24 * 3600),
        vacancy_grace: Duration::from_secs(600),
    };
    let question = fleet::Question::Change { halted: new.id.clone(), before: Vec::new(), revision: old.id.clone() };
    let answers = fleet::Answers::from([(question, fleet::Kinship::Lacks)]);
    let plan_at = |time: Timestamp, stage_states: &StageStates, orders: &Orders| {
        let view = FleetInput {
            policy: &input.policy,
            members: &members,
            peer_clusters: &[],
            peers: &[],
            stage_states,
            orders,
            lineage: &fleet::Lineage::new(orders, &answers, &[]),
            gate_results: &[],
            limits,
        };
        fleet::plan(&view, time)
    };
    let mut plan = plan_at(now(), &StageStates::new(), &Orders::merged(&input.orders));
    if let Some(minutes) = input.minutes_later {
        let orders = Orders::merged(input.orders.iter().chain(&plan.orders));
        plan = plan_at(in_minutes(minutes), &plan.stage_states, &orders);
    }
    describe(&plan, &members)
}

/// Lists each cluster's step, in the order of the input, and then the orders that the planner gives itself.
fn describe(plan: &FleetDecision, members: &[Member]) -> Vec<String> {
    let why = |wait: &Wait| match wait.until {
        Some(until) => format!("{} until {}", wait.reason, until.strftime("%H:%M")),
        None => wait.reason.to_string(),
    };
    let mut decisions = plan.decisions.clone();
    decisions.sort_by_key(|decision| decision.member);
    let mut lines = Vec::new();
    for decision in &decisions {
        let step = match (&decision.step, &decision.revision) {
            (Step::Idle, _) => "idle".to_owned(),
            (Step::Start, Some(revision)) if decision.action == Action::Update => format!("update to {revision}"),
            (Step::Continue, _) => "continue".to_owned(),
            (Step::WindDown, _) => "wind down".to_owned(),
            (Step::Stop(wait), _) => format!("stop: {}", why(wait)),
            (Step::Wait(wait), _) => format!("wait: {}", why(wait)),
            _ => format!("{decision:?}"),
        };
        lines.push(format!("{}: {step}", members[decision.member].cluster.id));
    }
    for order in &plan.orders {
        lines.push(match &order.verb {
            Verb::Halt => format!("halt {}", order.revision),
            _ => order.to_string(),
        });
    }
    lines
}

#[test]
fn production_gets_a_revision_once_every_test_cluster_has_it() {
    let cases = [
        Case {
            description: "test goes first",
            input: clusters(&[Old], &[Old]),
            expected: &["test-1: update to new", "prod-1: wait: stage"],
        },
        Case {
            description: "one test cluster is not finished",
            input: clusters(&[New, Updating], &[Old]),
            expected: &["test-1: idle", "test-2: continue", "prod-1: wait: stage"],
        },
        Case {
            description: "every test cluster has it",
            input: clusters(&[New, New], &[Old]),
            expected: &["test-1: idle", "test-2: idle", "prod-1: update to new"],
        },
        Case {
            description: "a blocked cluster is not updated, and does not count",
            input: clusters(&[New, Blocked], &[Old]),
            expected: &["test-1: idle", "test-2: stop: blocked", "prod-1: update to new"],
        },
        Case {
            description: "a fleet that is up to date does nothing",
            input: clusters(&[New], &[New]),
            expected: &["test-1: idle", "prod-1: idle"],
        },
    ];
    check(run, &cases);
}

#[test]
fn production_waits_for_the_soak() {
    let cases = [
        Case {
            description: "the soak is nearly over",
            input: Fleet { policy: policy("soak: 1h", ""), minutes_later: Some(59), ..clusters(&[New], &[Old]) },
            expected: &["test-1: idle", "prod-1: wait: stage until 13:00"],
        },
        Case {
            description: "the soak is over",
            input: Fleet { policy: policy("soak: 1h", ""), minutes_later: Some(60), ..clusters(&[New], &[Old]) },
            expected: &["test-1: idle", "prod-1: update to new"],
        },
    ];
    check(run, &cases);
}

#[test]
fn updates_run_only_inside_a_window() {
    let cases = [
        Case {
            description: "the window is open",
            input: Fleet { policy: policy("", "windows: Mon-Fri 09:00-17:00"), ..clusters(&[New], &[Old]) },
            expected: &["test-1: idle", "prod-1: update to new"],
        },
        Case {
            description: "the window has yet to open",
            input: Fleet { policy: policy("", "windows: Mon-Fri 22:00-04:00"), ..clusters(&[New], &[Old]) },
            expected: &["test-1: idle", "prod-1: wait: window until 22:00"],
        },
        Case {
            description: "the window has closed during an update",
            input: Fleet { policy: policy("", "windows: Mon-Fri 09:00-11:00"), ..clusters(&[New], &[Updating]) },
            expected: &["test-1: idle", "prod-1: wind down"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_manual_stage_needs_both_an_approval_and_a_proof() {
    let cases = [
        Case {
            description: "proved, and not approved",
            input: Fleet { policy: policy("", "approval: manual"), ..clusters(&[New], &[Old]) },
            expected: &["test-1: idle", "prod-1: wait: approval"],
        },
        Case {
            description: "approved, and not proved",
            input: Fleet {
                policy: policy("", "approval: manual"),
                orders: vec![order(Verb::Approve, Some("production"))],
                ..clusters(&[Old], &[Old])
            },
            expected: &["test-1: update to new", "prod-1: wait: stage"],
        },
        Case {
            description: "proved and approved",
            input: Fleet {
                policy: policy("", "approval: manual"),
                orders: vec![order(Verb::Approve, Some("production"))],
                ..clusters(&[New], &[Old])
            },
            expected: &["test-1: idle", "prod-1: update to new"],
        },
    ];
    check(run, &cases);
}

#[test]
fn a_halted_revision_goes_no_further() {
    let cases = [
        Case {
            description: "an operator has halted it",
            input: Fleet { orders: vec![order(Verb::Halt, None)], ..clusters(&[Old], &[Old]) },
            expected: &["test-1: wait: halt", "prod-1: wait: stage"],
        },
        Case {
            description: "a failure beyond the budget halts it",
            input: Fleet { policy: policy("", ""), ..clusters(&[Failed, Old], &[Old]) },
            expected: &["test-1: wait: backoff until 12:05", "test-2: wait: halt", "prod-1: wait: stage", "halt new"],
        },
        Case {
            description: "that halt stops the updates in progress",
            input: Fleet { policy: policy("", ""), minutes_later: Some(1), ..clusters(&[Failed, Updating], &[Old]) },
            expected: &["test-1: stop: halt", "test-2: stop: halt", "prod-1: wait: stage"],
        },
        Case {
            description: "a failure within the budget halts nothing",
            input: Fleet { policy: policy("failure_budget: 1", ""), ..clusters(&[Failed, New], &[Old]) },
            expected: &["test-1: wait: backoff until 12:05", "test-2: idle", "prod-1: update to new"],
        },
    ];
    check(run, &cases);
}

#[test]
fn without_a_policy_a_failed_cluster_backs_off_and_halts_nothing() {
    let cases = [
        Case {
            description: "it has just failed",
            input: clusters(&[Failed, Old], &[Old]),
            expected: &["test-1: wait: backoff until 12:05", "test-2: update to new", "prod-1: wait: stage"],
        },
        Case {
            description: "its pause is over",
            input: Fleet { minutes_later: Some(5), ..clusters(&[Failed], &[Old]) },
            expected: &["test-1: update to new", "prod-1: wait: stage"],
        },
    ];
    check(run, &cases);
}

#[test]
fn only_so_many_clusters_are_updated_at_once() {
    let cases = [
        Case {
            description: "the stage's limit counts the updates that start",
            input: Fleet { policy: policy("max_concurrent: 1", ""), ..clusters(&[Old, Old], &[]) },
            expected: &["test-1: update to new", "test-2: wait: concurrency"],
        },
        Case {
            description: "the stage's limit counts the updates that run",
            input: Fleet { policy: policy("max_concurrent: 1", ""), ..clusters(&[Old, Updating], &[]) },
            expected: &["test-1: wait: concurrency", "test-2: continue"],
        },
        Case {
            description: "every worker is busy",
            input: Fleet { workers: 1, ..clusters(&[Old, Old], &[]) },
            expected: &["test-1: update to new", "test-2: wait: worker"],
        },
    ];
    check(run, &cases);
}
