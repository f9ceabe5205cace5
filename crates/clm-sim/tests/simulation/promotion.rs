//! Stages, soaks, gates, orders and milestones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use clm_core::fleet::{Command, Request, Verb};
use clm_core::node::Readiness;
use clm_core::time::between;
use clm_core::waiting::Reason;
use clm_engine::controller::{Config, Filter};
use clm_engine::lock;
use clm_engine::status::Standing;
use clm_sim::sample::{self, SETTINGS};
use jiff::Timestamp;

use crate::support::{Rig, cordoned, minutes, pass, pool};

pub fn policy(test: &str, production: &str) -> String {
    format!(
        "stages:\n- {{name: test, match: {{environment: test}}, {test}}}\n- {{name: production, match: {{id: 'prod*'}}, {production}}}\n"
    )
}

async fn rig(names: &[&str], test: &str, production: &str) -> Rig {
    let mut rig = Rig::fleet(names, |_| {}).await;
    rig.adopt(&policy(test, production)).await;
    rig
}

fn events(rig: &Rig) -> Vec<&'static str> {
    lock(&rig.fleet.notices).iter().map(|notice| notice.event).collect()
}

fn rejected(rig: &Rig) -> String {
    rig.fleet.repository.commit("main", |files| files.get_mut(SETTINGS).unwrap().push_str("rejected: true\n"))
}

fn mended(rig: &Rig) -> String {
    rig.fleet.repository.commit("main", |files| {
        files.insert(SETTINGS.into(), sample::channel()[SETTINGS].clone() + "# mended\n");
    })
}

/// Commits every minute for a week. From the clusters' own statuses, it checks that production only ever gets what
/// every test cluster had run for six hours, and gives the longest that a production cluster went without advancing.
async fn busy_week(production: &str, approve_every: Option<u64>) -> u64 {
    let rig =
        rig(&["test-a", "test-b", "prod-a", "prod-b", "prod-c"], "soak: 6h, gate_interval: 30m", production).await;
    let (mut minutes_in_test, mut last, mut longest) = (BTreeMap::<String, u64>::new(), BTreeMap::new(), 0);
    for minute in 0..7 * 24 * 60 {
        rig.release(&format!("r{minute}"));
        pass(1).await;
        if rig.revision("test-a") == rig.revision("test-b") {
            *minutes_in_test.entry(rig.revision("test-a")).or_default() += 1;
        }
        if let Some(proven) = rig.daemon.snapshot().stages[0]
            .proven
            .clone()
            .filter(|_| approve_every.is_some_and(|every| minute % every == 0))
        {
            rig.order(Command::Approve, &proven, None).await.unwrap();
        }
        for id in ["prod-a", "prod-b", "prod-c"] {
            let (revision, since) = last.entry(id).or_insert((rig.first.clone(), 0));
            if rig.revision(id) != *revision {
                (*revision, *since) = (rig.revision(id), minute);
                assert!(
                    minutes_in_test.get(revision).is_some_and(|soaked| *soaked >= 359),
                    "{id} got {revision} unproved"
                );
            }
            longest = longest.max(minute - *since);
        }
    }
    longest
}

/// Each candidate gives way to two more commits, rolls out within a minute, and soaks.
const CYCLE: u64 = 6 * 60 + 10;

#[tokio::test(start_paused = true)]
async fn with_a_commit_every_minute_production_advances_once_a_soak() {
    let longest = busy_week("max_concurrent: 1", None).await;
    assert!(longest <= CYCLE, "{longest}");
}

#[tokio::test(start_paused = true)]
async fn with_approvals_twice_a_day_and_a_short_window_it_advances_daily() {
    let longest =
        busy_week("approval: manual, max_concurrent: 1, windows: ['Mon-Sun 14:00-14:05']", Some(12 * 60)).await;
    assert!(longest <= 24 * 60 + 5, "{longest}");
}

#[tokio::test(start_paused = true)]
async fn a_failure_in_test_halts_the_revision_past_edits_new_clusters_restarts_and_a_second_commit_of_it() {
    let mut rig = rig(&["test", "prod"], "", "").await;
    let bad = rejected(&rig);
    rig.until_waiting("test", Reason::Halt).await;
    rig.set_item("prod", "release", "edited");
    rig.fleet.add(sample::cluster("prod-new", vec![pool("workers", 1, 1, &[])]));
    rig.restart().await;
    rig.fleet.repository.commit("main", |_| {});
    pass(120).await;
    assert_eq!(
        (rig.revision("prod"), rig.revision("prod-new"), rig.times("apply").len()),
        (rig.first.clone(), rig.first.clone(), 1)
    );
    assert_eq!(
        (rig.view("prod").wait().unwrap().reason, rig.daemon.snapshot().orders[0].revision.id.clone()),
        (Reason::Stage, bad)
    );
    assert_eq!(events(&rig).iter().filter(|event| **event == "halt").count(), 1);
    assert!(rig.view("test").failure().is_some_and(|why| why.contains("ConfigMap")), "{}", rig.view("test"));
    rig.reach(&mended(&rig)).await;
    pass(2).await;
    assert_eq!(events(&rig).last(), Some(&"finished"));
}

#[tokio::test(start_paused = true)]
async fn only_a_halt_of_clms_own_lapses_and_only_a_week_on_with_its_revision_left_behind() {
    const DAY: u64 = 24 * 60;
    let mut rig = Rig::fleet(&["test", "prod"], |config| config.interval = minutes(30)).await;
    rig.adopt(&policy("", "")).await;
    let halted = |rig: &Rig| {
        let orders = rig.daemon.snapshot().orders.clone();
        Vec::from_iter(orders.into_iter().filter(|it| it.verb == Verb::Halt).map(|it| it.revision.id))
    };
    let by_hand = rig.release("v2");
    rig.until(minutes(60), |rig| rig.daemon.snapshot().stages[0].head.as_ref() == Some(&by_hand)).await;
    rig.order(Command::Halt, &by_hand, None).await.unwrap();
    rig.name_fix(&by_hand, &rig.release("v2.1")).await;
    let first = rejected(&rig);
    pass(8 * DAY).await;
    assert_eq!(halted(&rig), [by_hand.clone(), first.clone()]);
    rig.reach(&mended(&rig)).await;
    assert_eq!(halted(&rig), std::slice::from_ref(&by_hand));

    // The same content starts at the first stage again.
    rig.fleet.repository.reset("main", &first);
    pass(120).await;
    rig.release("v3");
    let good = mended(&rig);
    pass(6 * DAY).await;
    assert_eq!((halted(&rig), rig.revision("prod")), (vec![by_hand.clone(), first], good));
    pass(DAY).await;
    assert_eq!(halted(&rig), [by_hand]);
}

#[tokio::test(start_paused = true)]
async fn a_restart_at_any_moment_skips_no_soak_and_forgets_no_halt() {
    for seconds in (0..2400).step_by(37) {
        let mut rig = rig(&["test", "prod"], "soak: 30m", "").await;
        let (commit, halts) = (rig.release("v2"), seconds % 2 == 1 && (70..1800).contains(&seconds));
        tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
        if halts {
            rig.order(Command::Halt, &commit, None).await.unwrap();
        }
        rig.restart().await;
        pass(60).await;
        let reached = |id: &str| rig.world_of(id).look(|state| state.changes.first().map(|(at, _)| *at));
        let soaked =
            reached("test").zip(reached("prod")).map(|(test, production)| between(test, production).as_secs() / 60);
        assert!(
            if halts { soaked.is_none() } else { soaked.is_some_and(|soaked| (30..33).contains(&soaked)) },
            "{seconds} s: {soaked:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn ill_health_and_a_failing_gate_each_start_the_soak_afresh() {
    for by_gate in [false, true] {
        let rig = rig(&["test", "prod"], "soak: 1h, gates: [{http: {url: 'http://gate'}}]", "").await;
        let set_ill = |ill: bool| match by_gate {
            true => rig.fleet.gates_fail.store(ill, Relaxed),
            false => rig.world.edit(|state| {
                state.kube.nodes.values_mut().next().unwrap().readiness =
                    if ill { Readiness::NotReady } else { Readiness::Ready }
            }),
        };
        let commit = rig.release("v2");
        pass(50).await;
        set_ill(true);
        pass(30).await;
        assert!(rig.view("prod").wait().unwrap().detail.contains("a check fails"));
        set_ill(false);
        pass(59).await;
        assert_eq!(rig.revision("prod"), rig.first);
        pass(4).await;
        assert_eq!(rig.revision("prod"), commit);
    }
}

#[tokio::test(start_paused = true)]
async fn a_superseded_revision_is_never_proved_and_a_workload_must_roll_out() {
    let rig = rig(&["test", "prod"], "soak: 1h", "").await;
    rig.release("v2");
    pass(59).await;
    rig.fleet.repository.commit("main", |files| {
        files.insert(
            "cluster/manifests/a/a.yaml".into(),
            "{apiVersion: apps/v1, kind: Deployment, metadata: {name: a}, unhealthy: true}".into(),
        );
    });
    pass(600).await;
    assert!(
        rig.revision("prod") == rig.first
            && rig.view("prod").wait().unwrap().detail.contains("Deployment a has no available pods")
    );
}

#[tokio::test(start_paused = true)]
async fn an_approval_is_for_one_exact_revision_and_skips_no_soak() {
    let rig = rig(&["test", "prod"], "soak: 10m", "approval: manual").await;
    let approved = rig.release("v2");
    pass(2).await;
    assert!(rig.order(Command::Approve, "0000000", None).await.is_err());
    assert_eq!(rig.order(Command::Approve, &approved[..7], None).await.unwrap().by, "ops");
    pass(5).await;
    assert_eq!(rig.revision("prod"), rig.first);
    pass(10).await;
    rig.release("v3");
    pass(60).await;
    assert_eq!((rig.revision("prod"), rig.view("prod").wait().unwrap().reason), (approved, Reason::Approval));
    assert_eq!(events(&rig).last(), Some(&"approval"));
}

#[tokio::test(start_paused = true)]
async fn a_halt_stops_evictions_and_releases_marks_until_it_is_resumed() {
    let rig = rig(&["test", "prod"], "", "").await;
    let commit = rig.image("ami-v2");
    rig.until_state(|state| cordoned(state) == 1).await;
    rig.order(Command::Halt, &commit, None).await.unwrap();
    let halted = rig.now();
    pass(60).await;
    assert!(
        rig.times("evict").iter().all(|at| between(halted, *at).as_millis() < 50)
            && rig.world.look(|state| state.kube.nodes.values().all(|node| node.annotations.is_empty()))
    );
    rig.order(Command::Resume, &commit, None).await.unwrap();
    rig.reach(&commit).await;
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_rollback_by_hand_or_by_policy_pins_the_stage_until_it_is_resumed() {
    for automatic in [false, true] {
        let rig =
            rig(&["test", "prod-a", "prod-b"], "", &format!("max_concurrent: 1, auto_rollback: {automatic}")).await;
        pass(3).await;
        rig.world_of("prod-b").edit(|state| state.aws.faults.failing_resource = automatic.then(|| "Group0".into()));
        let bad = rig.image("ami-v2");
        if !automatic {
            rig.reach(&bad).await;
            pass(3).await;
            rig.order(Command::Rollback, "", Some("production")).await.unwrap();
        }
        rig.until(minutes(120), |rig| rig.daemon.snapshot().stages[1].pinned).await;
        rig.world_of("prod-b").edit(|state| state.aws.faults.failing_resource = None);
        let fixed = rig.image("ami-v3");
        pass(120).await;
        assert_eq!(
            ["test", "prod-a", "prod-b"].map(|id| rig.revision(id)),
            [fixed.clone(), rig.first.clone(), rig.first.clone()]
        );
        assert!(
            rig.world_of("prod-a").look(|state| state.aws.instances().all(|(_, instance)| instance.image == "ami-v1"))
        );
        rig.name_fix(&bad, &fixed).await;
        rig.reach(&fixed).await;
    }
}

#[tokio::test(start_paused = true)]
async fn failures_within_the_budget_are_tolerated_and_max_concurrent_holds() {
    let rig = rig(
        &["test-a", "test-b", "prod-a", "prod-b", "prod-c", "prod-d"],
        "failure_budget: 50%",
        "max_concurrent: 50%",
    )
    .await;
    rig.world.edit(|state| state.aws.faults.failing_resource = Some("Group0".into()));
    let (commit, most) = (rig.image("ami-v2"), std::cell::Cell::new(0));
    rig.until(minutes(120), |rig| {
        most.set(
            most.get().max(
                rig.daemon
                    .snapshot()
                    .clusters
                    .iter()
                    .filter(|it| it.stage == "production" && it.state == Standing::Updating)
                    .count(),
            ),
        );
        rig.revision("prod-d") == commit
    })
    .await;
    assert_eq!((most.get(), rig.revision("test-a")), (2, rig.first.clone()));
}

#[tokio::test(start_paused = true)]
async fn between_branches_a_proven_tree_passes_and_other_content_needs_an_approval() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    let merge =
        |commit: &str| rig.fleet.repository.commit("stable", |files| *files = rig.fleet.repository.files(commit));
    merge(&rig.first);
    rig.fleet.edit("prod", |cluster| cluster.channel = "stable".into());
    pass(5).await;
    let merged = merge(&rig.release("v2"));
    rig.adopt(&policy("soak: 1h", "")).await;
    pass(55).await;
    assert_eq!((rig.revision("prod") == merged, rig.view("prod").wait().unwrap().reason), (false, Reason::Stage));
    let hotfix = rig.fleet.repository.commit("stable", |files| sample::set_default(files, "release", "hotfix"));
    pass(60).await;
    assert_eq!((rig.revision("prod"), rig.view("prod").wait().unwrap().reason), (merged, Reason::Approval));
    rig.order(Command::Approve, &hotfix, None).await.unwrap();
    pass(60).await;
    assert_eq!(rig.revision("prod"), hotfix);
}

#[tokio::test(start_paused = true)]
async fn piled_up_changes_stop_at_each_milestone_and_nothing_goes_back_across_one() {
    let rig = rig(&["test", "prod-a", "prod-b"], "soak: 5m", "").await;
    let commit = |milestone: &str, release: &str| {
        rig.fleet.repository.commit("main", |files| {
            files.insert("cluster/channel.yaml".into(), format!("milestone: {milestone}"));
            sample::set_default(files, "release", release);
        })
    };
    rig.set_item("prod-b", "cluster_update_block", "");
    pass(10).await;
    let head = [("1.33", "a"), ("1.33", "b"), ("1.34", "c"), ("1.34", "d")]
        .map(|(milestone, release)| commit(milestone, release));
    let paths = std::cell::RefCell::new(BTreeMap::<&str, Vec<String>>::new());
    let follow =
        |ids: &'static [&'static str]| rig.until(minutes(120), |rig| ids.iter().all(|id| rig.revision(id) == head[3]));
    let record = async |id: &'static str| {
        let world = rig.world_of(id);
        let release = |state: &clm_sim::State| {
            state.kube.objects.values().next().unwrap()["data"]["release"].as_str().unwrap().to_owned()
        };
        loop {
            let seen = world.look(release);
            paths.borrow_mut().entry(id).or_default().push(seen.clone());
            world.until(|state| release(state) != seen).await;
        }
    };
    tokio::select! {
        _ = futures::future::join_all(["test", "prod-a", "prod-b"].map(record)) => {}
        () = async {
            follow(&["test", "prod-a"]).await;
            rig.fleet.edit("prod-b", |cluster| cluster.config_items.clear());
            follow(&["prod-b"]).await;
        } => {}
    }
    assert!(paths.borrow().values().all(|path| *path == ["v1", "a", "c", "d"]), "{paths:?}");

    commit("1.33", "revert");
    rig.until_waiting("test", Reason::Milestone).await;
    rig.order(Command::Halt, &head[2], None).await.unwrap();
    assert!(
        rig.order(Command::Rollback, "", Some("production"))
            .await
            .unwrap_err()
            .to_string()
            .contains("other side of the milestone")
    );
}

#[tokio::test(start_paused = true)]
async fn a_stray_cluster_an_empty_stage_and_a_bad_policy_each_hold_and_say_so() {
    let rig = rig(&["test", "prod"], "", "").await;
    rig.fleet.edit("test", |cluster| cluster.environment = "tset".into());
    pass(10).await;
    rig.release("v2");
    *lock(&rig.fleet.policy) = Some("stages: [{name: all, match: {}, soke: 1h}]".into());
    pass(60).await;
    assert_eq!(
        ["test", "prod"].map(|id| (rig.revision(id), rig.view(id).wait().unwrap().reason)),
        [Reason::Unmatched, Reason::Stage].map(|reason| (rig.first.clone(), reason))
    );
    assert!(
        rig.view("prod").wait().unwrap().detail.contains("matches no cluster")
            && rig.daemon.snapshot().problems["policy"].contains("did you mean \"soak\"")
    );
}

#[tokio::test(start_paused = true)]
async fn an_override_admits_one_revision_without_proof_and_is_recorded() {
    let rig = rig(&["test", "prod"], "soak: 100m", "windows: ['Mon 01:00-02:00', 'Mon 04:00-09:00']").await;
    pass(130).await;
    let urgent = rig.release("urgent");
    let request = Request {
        revision: Some(urgent.clone()),
        by: "ops".into(),
        reason: "an outage".into(),
        unproven: true,
        ..Request::default()
    };
    pass(2).await;
    rig.daemon.handle.order(Command::Override, request).await.unwrap();
    pass(1).await;
    assert_eq!(rig.revision("prod"), urgent);
    // The stage before still has only the revision before it proved, when the next window opens.
    for _ in 0..2 {
        pass(80).await;
        rig.release(&rig.now().to_string());
    }
    assert_eq!((rig.revision("prod"), rig.daemon.snapshot().orders[0].reason.as_str()), (urgent, "an outage"));
}

#[tokio::test(start_paused = true)]
async fn controllers_that_split_a_fleet_share_proofs_and_halts() {
    let mut rig = Rig::fleet(&["prod", "test-a", "test-b"], |_| {}).await;
    rig.daemon.kill().await;
    rig.forget_versions();
    let only = |at: usize| Filter {
        include: lock(&rig.fleet.clusters)[at].infrastructure_account.parse().ok(),
        ..Filter::default()
    };
    let configs = [0, 1, 2].map(|at| Config { filter: only(at), ..rig.config.clone() });
    rig.config = configs[0].clone();
    rig.adopt(&policy("soak: 30m", "")).await;
    let _first = rig.fleet.start(configs[1].clone(), Default::default(), Arc::new(())).await.unwrap();
    pass(60).await;
    assert!(rig.view("prod").wait().unwrap().detail.contains("has not reported"));
    let second = rig.fleet.start(configs[2].clone(), Default::default(), Arc::new(())).await.unwrap();

    let mut changes: Vec<(String, Timestamp)> = Vec::new();
    for minute in 0..240 {
        rig.release(&format!("r{minute}"));
        pass(1).await;
        changes.extend(
            Some((rig.revision("prod"), rig.now()))
                .filter(|(now, _)| changes.last().is_none_or(|(before, _)| before != now)),
        );
    }
    assert!(
        changes.len() >= 6 && changes[1..].windows(2).all(|pair| between(pair[0].1, pair[1].1) >= minutes(29)),
        "{changes:?}"
    );

    pass(120).await;
    let (before, commit) = (rig.revision("prod"), rig.release("last"));
    pass(20).await;
    rig.order(Command::Halt, &commit, None).await.unwrap();
    pass(60).await;
    assert_eq!(
        (rig.revision("prod"), second.snapshot().stages[0].proving.as_ref().unwrap().reason),
        (before, Reason::Halt)
    );
}
