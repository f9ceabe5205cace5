//! One bad cluster delays no other, and no more are disrupted at once than `--concurrent-updates` allows.

use std::time::Duration;

use clm_core::time::between;
use clm_engine::lock;
use clm_engine::status::Standing;
use clm_sim::kube::App;
use clm_sim::sample;

use crate::support::{Rig, cordoned, minutes, pass, pool};

fn add_guarded_pod(rig: &Rig, id: &str) {
    rig.world_of(id).edit(|state| {
        state.kube.apps.insert("db".into(), App::new("db", "StatefulSet", 1));
        state.kube.protect("db", 0);
    });
}

#[tokio::test(start_paused = true)]
async fn a_healthy_cluster_behind_a_dozen_dead_ones_starts_within_30_seconds() {
    for (provider, hangs) in [("kubernetes", true), ("kubernetes", false), ("aws", true), ("aws", false)] {
        let cluster = |name: String| {
            let pools = Vec::from_iter((provider == "aws").then(|| pool("workers", 1, 1, &[])));
            clm_core::cluster::Cluster { provider: provider.into(), ..sample::cluster(&name, pools) }
        };
        let names = (0..12).map(|at| format!("test-{at:02}")).chain(["test-well".to_owned()]);
        let rig = Rig::of(names.map(cluster).collect(), |config| config.workers = 1).await;
        for (_, world) in rig.fleet.worlds().into_iter().filter(|(id, _)| id.as_str() != "test-well") {
            world.edit(|state| (state.chaos.api_down, state.chaos.api_hangs) = (true, hangs));
        }
        let commit = rig.fleet.repository.set(&[("release", "v2"), ("node_image", "ami-v2")]);
        rig.daemon.handle.trigger.pull();
        rig.until(Duration::from_secs(30), |rig| rig.world_of("test-well").look(|state| !state.changes.is_empty()))
            .await;
        rig.until(minutes(10), |rig| rig.revision("test-well") == commit).await;
        rig.fleet.worlds().values().for_each(|world| world.edit(|state| state.chaos.api_down = false));
        rig.reach(&commit).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_blocked_drain_lets_others_go_ahead_tells_of_it_and_evicts_nothing_until_it_has_its_place_back() {
    let rig = Rig::fleet(&["test-a", "test-b", "test-c"], |config| config.workers = 1).await;
    add_guarded_pod(&rig, "test-a");
    pass(1).await;
    let commit = rig.image("ami-v2");
    rig.until(minutes(30), |rig| rig.revision("test-b") == commit).await;
    let notices = || Vec::from_iter(lock(&rig.fleet.notices).iter().filter(|it| it.event == "blocked").cloned());
    rig.until(minutes(30), |rig| rig.world_of("test-c").look(cordoned) > 0).await;
    assert!(!rig.view("test-a").update.unwrap().get().warnings.is_empty());

    rig.world.edit(|state| state.kube.protect("db", 1));
    let freed = rig.now();
    rig.reach(&commit).await;
    let other_ended = rig.world_of("test-c").look(|state| state.changes.last().unwrap().0);
    assert!(rig.times("evict").iter().all(|at| *at <= freed || *at >= other_ended));
    assert_eq!((rig.view("test-a").last_update.unwrap().get().warnings, notices().len()), (vec![], 0));
    rig.assert_clean();

    rig.world.edit(|state| state.kube.protect("db", 0));
    rig.image("ami-v3");
    pass(120).await;
    let [notice] = &notices()[..] else { panic!("{:?}", notices()) };
    assert!(notice.text.contains("test-a") && notice.text.contains("default/db-0"), "{}", notice.text);
}

#[tokio::test(start_paused = true)]
async fn a_manifest_fix_reaches_a_cluster_whose_drain_is_stuck() {
    let rig = Rig::fleet(&["test"], |_| {}).await;
    add_guarded_pod(&rig, "test");
    pass(1).await;
    // The third commit in a row would otherwise be seen through.
    for image in ["ami-v2", "ami-v3", "ami-v4"] {
        rig.image(image);
        pass(1).await;
    }
    rig.until(minutes(30), |rig| rig.daemon.snapshot().busy_workers == 0).await;
    let (start, fix) = (rig.now(), rig.release("fix"));
    rig.until_state(|state| state.kube.objects.values().any(|it| it["data"]["release"] == "fix")).await;
    assert!(between(start, rig.now()) < minutes(2) && rig.revision("test") != fix);
}

#[tokio::test(start_paused = true)]
async fn a_roll_that_has_hurt_a_workload_keeps_its_place() {
    let rig = Rig::fleet(&["test-a", "test-b"], |config| config.workers = 1).await;
    rig.image("ami-no-apps");
    rig.until(minutes(60), |rig| rig.view("test-a").state == Standing::Failed).await;
    let began = rig.world_of("test-b").look(|state| state.changes.first().map(|(at, _)| *at));
    assert!(began.is_none_or(|at| between(at, rig.now()) < minutes(1)));
}

#[tokio::test(start_paused = true)]
async fn a_large_fleet_is_served_in_order_one_at_a_time_and_a_halt_stops_it_at_once() {
    let cluster = |at| clm_core::cluster::Cluster {
        provider: "kubernetes".into(),
        ..sample::cluster(&format!("test-{at:03}"), vec![])
    };
    let rig = Rig::of((0..300).map(cluster).collect(), |config| config.workers = 1).await;
    let commit = rig.release("v2");
    rig.world_of("test-150").until(|state| !state.changes.is_empty()).await;
    rig.order(clm_core::fleet::Command::Halt, &commit, None).await.unwrap();
    pass(5).await;
    let span = |state: &clm_sim::State| Some((state.changes.first()?.0, state.changes.last()?.0));
    let spans: Vec<_> = rig.fleet.worlds().values().filter_map(|world| world.look(span)).collect();
    assert!(spans.len() == 151 && spans.windows(2).all(|pair| pair[0].1 < pair[1].0), "{}", spans.len());
}
