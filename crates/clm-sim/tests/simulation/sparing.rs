//! A drain spares workloads that have no budget, and can start a pod's replacement first.

use std::time::Duration;

use clm_core::drain::{Cause, DrainStage};
use clm_sim::State;
use clm_sim::kube::{App, Cluster};

use crate::faults::crash_everywhere;
use crate::scene::{Scene, add};
use crate::support::{Rig, minutes, pass};

fn ready(state: &State, app: &str) -> usize {
    state.kube.pods.iter().filter(|pod| pod.is_serving() && pod.labels["app"] == app).count()
}

fn detached(state: &State) -> usize {
    state.kube.pods.iter().filter(|pod| pod.detached_from.is_some() && pod.is_alive()).count()
}

/// Drains the nodes, and gives the seconds that it took. `web` must have `least` Ready pods throughout.
async fn drain_keeping(scene: &Scene, nodes: &[&str], least: usize) -> u64 {
    tokio::select! {
        (reports, seconds) = scene.drain(nodes) => {
            assert!(reports.iter().all(|report| report.stage == DrainStage::Drained), "{reports:?}");
            assert_eq!(scene.world.look(detached), 0);
            seconds
        }
        () = scene.world.until(|state| ready(state, "web") < least) => panic!("fewer than {least} pods were Ready"),
    }
}

#[tokio::test(start_paused = true)]
async fn over_all_nodes_a_workload_loses_no_more_pods_than_its_strategy_allows() {
    // A pod takes 10 seconds to start and 10 to stop. A StatefulSet's starts only once the old one has stopped.
    for (kind, max_unavailable, least, expected) in [
        ("Deployment", 0, 5, 60),
        ("Deployment", 2, 4, 30),
        ("Deployment", 6, 0, 10),
        ("ReplicaSet", 0, 5, 60),
        ("StatefulSet", 0, 5, 110),
    ] {
        let fill = |cluster: &mut Cluster| add(cluster, "web", kind, 6, None).max_unavailable = max_unavailable;
        let scene = Scene::new(&["a", "b"], fill).await;
        assert_eq!(drain_keeping(&scene, &["a", "b"], least).await, expected, "{kind} with {max_unavailable}");
    }
}

#[tokio::test(start_paused = true)]
async fn different_workloads_go_side_by_side_and_the_wait_shows() {
    let fill = |cluster: &mut Cluster| ["web", "api", "shop"].map(|name| _ = add(cluster, name, "Deployment", 2, None));
    let scene = Scene::new(&["a"], |cluster| _ = fill(cluster)).await;
    let (_, seconds) = scene
        .drain_while(async {
            tokio::time::sleep(Duration::from_secs(5)).await;
            let blockers = scene.task.progress.get().drains[0].blockers.clone();
            let cause = Cause::Workload { workload: "Deployment default/web".into(), ready: 1, required: 1 };
            assert!(blockers.len() == 3 && blockers.iter().any(|it| it.cause == cause), "{blockers:?}");
            assert!(blockers.iter().all(|blocker| blocker.until.is_some()));
        })
        .await;
    assert_eq!(seconds, 20);
}

#[tokio::test(start_paused = true)]
async fn a_workload_whose_replacements_never_get_ready_is_waited_for_only_once() {
    let scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "Deployment", 3, None)).await;
    scene.world.edit(|state| state.kube.apps.get_mut("web").unwrap().crashes = true);
    let (reports, seconds) = scene.drain(&["a"]).await;
    assert_eq!((reports[0].stage, seconds), (DrainStage::Drained, 310));
    assert!(scene.warnings().contains("Deployment default/web has had no new Ready pod for 5m"));
}

#[tokio::test(start_paused = true)]
async fn with_surge_every_replica_stays_ready_and_max_surge_go_at_a_time() {
    for (replicas, budget, expected) in [(1, None, 20), (1, Some(0), 20), (8, None, 50), (20, Some(1), 50)] {
        let mut scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "Deployment", replicas, budget)).await;
        scene.settings.surge = true;
        tokio::select! {
            seconds = drain_keeping(&scene, &["a"], replicas) => assert_eq!(seconds, expected, "{replicas} replicas"),
            () = scene.world.until(|state| detached(state) > replicas.div_ceil(4)) => panic!("it passed maxSurge"),
        }
        assert_eq!(scene.evicted().len(), replicas);
    }
}

#[tokio::test(start_paused = true)]
async fn an_autoscaler_may_change_the_replicas_during_a_surge() {
    for replicas in [3, 12] {
        let mut scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "Deployment", 8, None)).await;
        scene.settings.surge = true;
        let scale = async {
            scene.world.until(|state| detached(state) > 0).await;
            scene.world.edit(|state| state.kube.apps.get_mut("web").unwrap().replicas = replicas);
        };
        let (seconds, ()) = tokio::join!(drain_keeping(&scene, &["a"], replicas.min(8)), scale);
        pass(1).await;
        assert!(seconds < 120, "{seconds} s for {replicas}");
        assert_eq!(scene.world.look(|state| (ready(state, "web"), state.kube.pods.len())), (replicas, replicas));
    }
}

#[tokio::test(start_paused = true)]
async fn a_workload_that_cannot_surge_is_evicted_as_usual_with_the_reason() {
    let mut scene = Scene::new(&["a"], |cluster| {
        add(cluster, "web", "Deployment", 2, None).template.claims = vec!["data".into()];
        add(cluster, "db", "StatefulSet", 1, None);
        add(cluster, "spread", "Deployment", 1, None).spreads = true;
    })
    .await;
    scene.settings.surge = true;
    drain_keeping(&scene, &["a"], 1).await;
    let warnings = scene.warnings();
    assert!(warnings.contains("default/web are evicted with no replacement first: its claim"), "{warnings}");
    assert!(warnings.contains("default/db are evicted with no replacement first: only a Deployment"), "{warnings}");
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_finds_no_room_ends_the_surge_and_not_the_drain() {
    let mut scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "Deployment", 1, None)).await;
    scene.world.edit(|state| state.kube.leave("spare"));
    scene.settings.surge = true;
    assert!((310..320).contains(&drain_keeping(&scene, &["a"], 0).await));
    assert!(scene.warnings().contains("with no replacement first: none became Ready in 5m"));
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_surge_gives_its_pods_back() {
    let mut scene = Scene::new(&["a"], |cluster| _ = add(cluster, "web", "Deployment", 4, None)).await;
    scene.settings.surge = true;
    tokio::join!(scene.drain(&["a"]), async {
        scene.world.until(|state| detached(state) > 0).await;
        scene.task.cancel.cancel();
    });
    pass(1).await;
    assert_eq!(scene.world.look(|state| (state.leftovers(), state.kube.pods.len())), (vec![], 4));
}

#[tokio::test(start_paused = true)]
async fn a_roll_with_surge_leaves_no_pod_unowned_whenever_the_process_dies() {
    let rig = async || {
        let rig = Rig::workers(2, 2, &[("drain_surge", "true")]).await;
        rig.world.edit(|state| state.kube.apps.insert("solo".into(), App::new("solo", "Deployment", 1)));
        pass(1).await;
        let world = rig.world.clone();
        tokio::spawn(async move {
            world.until(|state| ready(state, "solo") == 0).await;
            world.edit(|state| state.violations.push("solo was down".into()));
        });
        rig
    };
    crash_everywhere(rig, |rig| rig.image("ami-v2"), |rig| assert_eq!(rig.images(), ["ami-v2"; 2])).await;
}

#[tokio::test(start_paused = true)]
async fn a_local_volume_blocks_a_roll_until_its_loss_is_allowed() {
    let rig = Rig::workers(2, 2, &[("drain_force", "true")]).await;
    rig.world.edit(|state| {
        let database = add(&mut state.kube, "db", "StatefulSet", 1, None);
        database.template.claims = vec!["data".into()];
        database.has_local_volumes = true;
    });
    pass(1).await;
    let commit = rig.image("ami-v2");
    rig.until(minutes(5 * 24 * 60), |rig| !rig.view("test").status.problems.is_empty()).await;
    let problem = rig.view("test").status.problems[0].title.clone();
    assert!(problem.contains("default/db-0") && problem.contains("allow_local_volume_loss"), "{problem}");
    assert_eq!(rig.times("db-0"), []);

    rig.fleet.edit("test", |cluster| {
        cluster.node_pools[0].config_items.insert("allow_local_volume_loss".into(), "true".into());
    });
    rig.reach(&commit).await;
    assert_eq!(rig.images(), ["ami-v2"; 2]);
    rig.assert_clean();
}
