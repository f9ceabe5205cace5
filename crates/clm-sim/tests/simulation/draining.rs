//! The evictor, through `clm drain`'s own entry.

use std::time::Duration;

use clm_core::drain::{Cause, DrainStage, Protections};
use clm_core::node::Readiness;
use clm_core::settings::DrainSettings;
use clm_core::time::between;
use clm_core::workload::{Pod, PodPhase};
use clm_sim::State;
use clm_sim::kube::Rule;

use crate::scene::{Scene, add, bare};
use crate::support::{cordoned, minutes, pass};

#[tokio::test(start_paused = true)]
async fn a_budget_is_used_the_moment_it_allows_and_one_node_empties_first() {
    let scene = Scene::new(&["a", "b"], |cluster| _ = add(cluster, "web", "ReplicaSet", 10, Some(1))).await;
    let on_a: Vec<String> = scene
        .world
        .look(|state| state.kube.pods.iter().filter(|pod| pod.node == "a").map(|pod| pod.name.clone()).collect());
    let (reports, seconds) = scene.drain(&["a", "b"]).await;
    assert!(reports.iter().all(|report| report.stage == DrainStage::Drained));
    assert_eq!(
        (seconds, scene.world.look(|state| state.kube.evictions.len())),
        (100, 10),
        "ten pods of ten seconds, none refused"
    );
    assert!(scene.evicted()[..5].iter().all(|pod| on_a.contains(pod)));
    assert!(
        scene
            .world
            .look(|state| cordoned(state) == 2 && state.kube.nodes.values().all(|node| node.annotations.is_empty()))
    );
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_comes_back_under_its_name_elsewhere_is_not_evicted() {
    let scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "StatefulSet", 1, Some(0))).await;
    let (report, _) = scene
        .drain_while(async {
            pass(5).await;
            scene.world.edit(|state| state.kube.delete(&state.kube.pods[0].uid.clone()));
        })
        .await;
    scene.world.edit(|state| state.kube.protect("web", 1));
    pass(5).await;
    assert_eq!((report.stage, scene.evicted()), (DrainStage::Drained, vec![]));
    assert!(scene.world.look(|state| state.kube.pods[0].ready && state.kube.pods[0].node == "spare"));
}

#[tokio::test(start_paused = true)]
async fn a_pod_under_two_budgets_is_named_with_both_and_goes_once_one_is_removed() {
    let scene = Scene::new(&["a"], |cluster| {
        add(cluster, "web", "StatefulSet", 1, Some(1));
        add(cluster, "other", "StatefulSet", 1, None);
        cluster.rules.insert("second".into(), Rule { app: "web".into(), max_unavailable: 1 });
    })
    .await;
    let (report, seconds) = scene
        .drain_while(async {
            pass(5).await;
            let cause = scene.task.progress.get().drains[0].blockers[0].cause.clone();
            assert_eq!(cause, Cause::SeveralBudgets { budgets: vec!["default/second".into(), "default/web".into()] });
            assert_eq!(scene.evicted(), ["other-0"]);
            scene.world.edit(|state| state.kube.rules.remove("second"));
        })
        .await;
    assert_eq!((report.stage, seconds), (DrainStage::Drained, 310));
}

async fn crash_loop() -> Scene {
    Scene::new(&["a"], |cluster| add(cluster, "web", "StatefulSet", 2, Some(1)).crashes = true).await
}

#[tokio::test(start_paused = true)]
async fn a_budget_without_healthy_pods_fails_the_drain_at_three_days_and_frees_the_node() {
    let mut scene = crash_loop().await;
    scene.settings = DrainSettings::default();
    let (reports, seconds) = scene.drain(&["a"]).await;
    assert_eq!((reports[0].stage, seconds), (DrainStage::TimedOut, 72 * 3600));
    assert!(reports[0].to_string().contains("default/web-0 (budget default/web has no healthy pods)"));
    let tries: Vec<_> = scene
        .world
        .look(|state| state.changes.iter().filter(|(_, what)| what.starts_with("evict")).map(|(at, _)| *at).collect());
    // Each of the two pods is tried once at the start.
    assert!(
        tries[1..].windows(2).all(|pair| (29..=31).contains(&between(pair[0], pair[1]).as_secs()))
            && tries.len() > 8000
    );
    assert_eq!((scene.evicted(), scene.world.look(State::leftovers)), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn forcing_waits_for_each_of_its_five_minimums() {
    for rule in 0..5 {
        let mut scene =
            Scene::new(&["a"], |cluster| add(cluster, "web", "StatefulSet", 2, Some(0)).crashes = rule == 4).await;
        let rules = &mut scene.settings.force_rules;
        let minimums = [
            &mut rules.grace_period,
            &mut rules.interval,
            &mut rules.pod_lifetime,
            &mut rules.healthy_sibling_lifetime,
            &mut rules.unhealthy_sibling_lifetime,
        ];
        minimums
            .into_iter()
            .enumerate()
            .for_each(|(at, minimum)| *minimum = if at == rule { minutes(20) } else { Duration::ZERO });
        scene.settings.force = true;
        let start = scene.world.clock.now();
        assert_eq!(scene.drain(&["a"]).await.0[0].stage, DrainStage::Drained);
        let forced = scene.world.look(|state| {
            state
                .changes
                .iter()
                .filter(|(_, what)| what.starts_with("force"))
                .map(|(at, _)| between(start, *at).as_secs() / 60)
                .collect::<Vec<_>>()
        });
        assert!(forced.len() == 2 && forced[1] >= 19 && (rule == 1 || forced[0] >= 19), "rule {rule}: {forced:?}");
        assert_eq!(scene.world.look(|state| state.kube.events.len()), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_node_is_not_waited_for_nor_are_its_volumes() {
    let scene =
        Scene::new(&["a"], |cluster| add(cluster, "db", "StatefulSet", 1, None).template.claims = vec!["data".into()])
            .await;
    scene.world.edit(|state| state.kube.edit_node("a", |node| node.readiness = Readiness::Unreachable));
    let (reports, seconds) = scene.drain(&["a"]).await;
    assert_eq!((reports[0].stage, seconds), (DrainStage::Drained, 60));
}

#[tokio::test(start_paused = true)]
async fn only_the_volumes_of_evicted_pods_are_waited_for_and_only_so_long() {
    for (detach, expected) in [(15, 25..27), (9999, 130..131)] {
        let scene = Scene::new(&["a"], |cluster| {
            cluster.delays.detach = Duration::from_secs(detach);
            add(cluster, "db", "StatefulSet", 1, None).template.claims = vec!["data".into()];
            add(cluster, "csi", "DaemonSet", 0, None).template.claims = vec!["cache".into()];
        })
        .await;
        let (reports, seconds) = scene.drain(&["a"]).await;
        assert!(reports[0].stage == DrainStage::Drained && expected.contains(&seconds), "{seconds}");
        assert_eq!(
            (scene.evicted(), scene.warnings().contains("attached after 2m: data-db-0")),
            (vec!["db-0".to_owned()], detach > 15)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn pods_of_the_node_stay_critical_ones_go_last_and_losses_are_warned_of() {
    let scene = Scene::new(&["a"], |cluster| {
        add(cluster, "agent", "DaemonSet", 0, Some(0));
        add(cluster, "dns", "StatefulSet", 1, None).template.critical = true;
        cluster.place(Pod { mirror: true, ..bare("mirror") });
        cluster.place(Pod { phase: PodPhase::Finished, ..bare("done") });
        cluster.place(Pod { has_local_data: true, ..bare("loose") });
    })
    .await;
    let (reports, seconds) = scene.drain(&["a"]).await;
    assert_eq!(
        (reports[0].stage, seconds, scene.evicted()),
        (DrainStage::Drained, 20, vec!["loose".to_owned(), "dns-0".to_owned()])
    );
    assert!(scene.warnings().contains("default/loose: no controller will recreate it, and its emptyDir data is lost"));
}

#[tokio::test(start_paused = true)]
async fn pods_that_keep_arriving_do_not_keep_the_drain_alive() {
    let scene = Scene::new(&["a"], |cluster| {
        let app = add(cluster, "sticky", "Deployment", 3, None);
        app.template.tolerates_cordon = true;
        app.max_unavailable = 3;
    })
    .await;
    let (reports, seconds) = scene.drain(&["a"]).await;
    assert!(reports[0].stage == DrainStage::Drained && seconds <= 21, "{seconds}");
}

#[tokio::test(start_paused = true)]
async fn a_job_gets_its_time_and_do_not_disrupt_blocks_with_a_warning_up_front() {
    let scene = Scene::new(&["a"], |cluster| {
        add(cluster, "batch", "Job", 1, None);
        cluster.place(Pod { protected_until: Some(jiff::Timestamp::MAX), ..bare("precious") });
    })
    .await;
    let (report, _) = scene
        .drain_while(async {
            pass(9).await;
            assert!(scene.evicted().is_empty() && scene.warnings().contains("default/precious on node a will block"));
            pass(2).await;
            assert_eq!(scene.evicted().len(), 1);
        })
        .await;
    assert_eq!(
        (report.stage, &report.blockers[0].cause, report.pods_left),
        (DrainStage::TimedOut, &Cause::DoNotDisrupt, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn on_request_a_single_replica_is_never_down() {
    let mut scene = Scene::new(&["a"], |cluster| _ = add(cluster, "solo", "Deployment", 1, Some(0))).await;
    scene.settings.surge_single_replicas = true;
    tokio::select! {
        (reports, _) = scene.drain(&["a"]) => assert_eq!(reports[0].stage, DrainStage::Drained),
        () = scene.world.until(|state| state.kube.budgets()[0].healthy == 0) => panic!("it was down"),
    }
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_drain_undoes_its_own_cordon_and_no_other() {
    let scene = Scene::new(&["a", "b"], |cluster| _ = add(cluster, "web", "ReplicaSet", 2, Some(0))).await;
    scene.world.edit(|state| state.kube.edit_node("b", |node| node.unschedulable = true));
    tokio::join!(scene.drain(&["a", "b"]), async {
        pass(1).await;
        scene.task.cancel.cancel();
    });
    let nodes = scene.world.look(|state| {
        state.kube.nodes.values().map(|node| (node.unschedulable, node.annotations.len())).collect::<Vec<_>>()
    });
    assert_eq!(nodes, [(false, 0), (true, 0), (false, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_drain_outlasts_an_outage_of_the_api_server() {
    let scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "ReplicaSet", 10, Some(1))).await;
    let (report, _) = scene
        .drain_while(async {
            tokio::time::sleep(Duration::from_secs(25)).await;
            scene.world.edit(|state| state.chaos.api_down = true);
            pass(10).await;
            scene.world.edit(|state| state.chaos.api_down = false);
        })
        .await;
    assert_eq!((report.stage, scene.evicted().len()), (DrainStage::Drained, 10));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_deleted_while_a_budget_holds_its_pods_counts_as_drained() {
    let scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "ReplicaSet", 2, Some(0))).await;
    let (report, seconds) = scene
        .drain_while(async {
            pass(1).await;
            scene.world.edit(|state| state.kube.leave("a"));
        })
        .await;
    assert_eq!((report.stage, seconds), (DrainStage::Drained, 60));
}

#[tokio::test(start_paused = true)]
async fn what_would_be_lost_is_refused_before_anything_changes() {
    let mut scene = Scene::new(&["a"], |cluster| {
        add(cluster, "web", "ReplicaSet", 1, None);
        add(cluster, "agent", "DaemonSet", 0, None).template.has_local_data = true;
        add(cluster, "cache", "StatefulSet", 1, None).template.has_local_data = true;
        cluster.place(bare("loose"));
        cluster.place(Pod { phase: PodPhase::Finished, has_local_data: true, ..bare("done") });
    })
    .await;
    for (ownerless_pods, empty_dirs, expected) in [
        (true, true, &["default/cache-0 needs --delete-emptydir-data", "default/loose needs --force"][..]),
        (true, false, &["default/loose needs --force"]),
        (false, true, &["default/cache-0 needs --delete-emptydir-data"]),
    ] {
        scene.protections = Protections { ownerless_pods, empty_dirs, ..Protections::default() };
        let refusal = scene.try_drain(&["a"]).await.unwrap_err().to_string();
        let mut named: Vec<&str> = refusal.lines().skip(1).flat_map(|line| line.trim().split(':').next()).collect();
        named.sort();
        assert_eq!(named, expected);
        assert_eq!(scene.world.look(|state| state.changes.len()), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_blocked_pod_shows_when_forcing_will_take_it() {
    let mut scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "StatefulSet", 1, Some(0))).await;
    scene.settings = DrainSettings { force: true, timeout: minutes(7 * 24 * 60), ..DrainSettings::default() };
    let mut shown = None;
    scene
        .drain_while(async {
            pass(1).await;
            shown = scene.task.progress.get().drains[0].blockers[0].forced_at;
        })
        .await;
    let forced = scene.world.look(|state| state.changes.iter().find(|(_, what)| what == "force web-0").unwrap().0);
    assert!(forced >= shown.unwrap() && between(shown.unwrap(), forced).as_secs() <= 1, "{shown:?} {forced}");
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_protected_for_a_time_goes_when_that_is_over() {
    let scene = Scene::new(&["a"], |cluster| {
        let protected_until = Some(clm_core::time::after(cluster.now, crate::support::minutes(10)));
        cluster.place(Pod { protected_until, ..bare("precious") });
    })
    .await;
    let (reports, seconds) = scene.drain(&["a"]).await;
    assert!(reports[0].stage == DrainStage::Drained && (400..700).contains(&seconds), "{seconds}");
}
