//! A controller tells a lost state from a first start, and holds.

use clm_core::fleet::Command;
use clm_core::waiting::Reason;
use clm_engine::lock;

use crate::promotion::policy;
use crate::support::{Rig, pass};

/// Gives a commit that test has, and that is halted before production gets it.
async fn halted(rig: &Rig) -> String {
    rig.world_of("prod").edit(|state| state.chaos.api_down = true);
    rig.set_item("prod", "maintenance_window", "Sun 00:00-01:00");
    pass(2).await;
    let bad = rig.release("bad");
    pass(3).await;
    rig.order(Command::Halt, &bad, None).await.unwrap();
    rig.fleet.edit("prod", |cluster| cluster.config_items.clear());
    rig.world_of("prod").edit(|state| state.chaos.api_down = false);
    pass(3).await;
    bad
}

fn changes(rig: &Rig) -> Vec<usize> {
    rig.fleet.worlds().values().map(|world| world.look(|state| state.changes.len())).collect()
}

#[tokio::test(start_paused = true)]
async fn whatever_part_is_lost_nothing_changes_until_the_state_is_restored() {
    for (has_policy, lost, registry_has_versions) in
        [(false, "all", false), (true, "all", false), (false, "main document", false), (false, "all", true)]
    {
        let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
        if has_policy {
            rig.adopt(&policy("", "")).await;
        }
        let bad = halted(&rig).await;
        for id in ["test", "prod"].into_iter().filter(|_| registry_has_versions) {
            let status = rig.view(id).status;
            rig.fleet.edit(id, |cluster| cluster.status = status);
        }
        rig.daemon.kill().await;
        let (backup, before) = ((lock(&rig.fleet.stored).clone(), lock(&rig.fleet.documents).clone()), changes(&rig));
        match lost {
            "all" => rig.fleet.lose_state(),
            _ => lock(&rig.fleet.stored).clear(),
        }
        for _ in 0..2 {
            rig.restart().await;
            pass(60).await;
            assert_eq!(changes(&rig), before);
            assert!(rig.daemon.snapshot().problems["state store"].contains("--init-state"));
            assert!(rig.daemon.snapshot().orders.iter().all(|order| order.by != "clm"), "a loss is no failure");
        }

        rig.daemon.kill().await;
        (*lock(&rig.fleet.stored), *lock(&rig.fleet.documents)) = backup;
        rig.restart().await;
        pass(5).await;
        assert_eq!(rig.daemon.snapshot().problems.len(), 0);
        rig.order(Command::Resume, &bad, None).await.unwrap();
        rig.reach(&bad).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_awaits_approval_is_not_let_through_by_the_loss_of_the_clusters_documents() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    rig.adopt(&policy("", "approval: manual")).await;
    rig.set_item("prod", "release", "edited");
    pass(10).await;
    rig.daemon.kill().await;
    let before = changes(&rig);
    lock(&rig.fleet.documents).clear();
    rig.restart().await;
    pass(60).await;
    assert_eq!(changes(&rig), before);
    assert!(rig.daemon.snapshot().problems["state store"].contains("--init-state"));
}

#[tokio::test(start_paused = true)]
async fn the_halt_can_be_given_again_and_one_start_with_the_flag_adopts_every_cluster() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    let bad = halted(&rig).await;
    rig.daemon.kill().await;
    rig.fleet.lose_state();
    rig.restart().await;
    rig.until_waiting("test", Reason::State).await;
    rig.order(Command::Halt, &bad, None).await.unwrap();
    for init_state in [true, false] {
        rig.config.init_state = init_state;
        rig.restart().await;
        pass(30).await;
    }
    assert!(rig.world_of("prod").look(|state| state.kube.objects.values().all(|it| it["data"]["release"] == "v1")));
    let fix = rig.release("fixed");
    pass(2).await;
    rig.name_fix(&bad, &fix).await;
    rig.reach(&fix).await;
}

#[tokio::test(start_paused = true)]
async fn a_first_start_over_a_fleet_with_versions_needs_no_flag_and_its_first_halt_stamps_the_idle_clusters() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    rig.daemon.kill().await;
    for id in ["test", "prod"] {
        let status = rig.view(id).status;
        rig.fleet.edit(id, |cluster| cluster.status = status);
        rig.world_of(id).edit(|state| state.kube.stamp = None);
    }
    rig.fleet.lose_state();
    rig.adopt(&policy("soak: 30m", "")).await;
    pass(60).await;
    assert_eq!((changes(&rig), rig.daemon.snapshot().problems.len()), (vec![0, 0], 0));
    let bad = rig.release("bad");
    pass(5).await;
    assert_eq!(rig.revision("test"), bad);
    rig.order(Command::Halt, &bad, None).await.unwrap();
    pass(1).await;
    assert!(rig.world_of("prod").look(|state| state.kube.stamp.is_some() && state.changes.len() == 1));
}

#[tokio::test(start_paused = true)]
async fn a_cluster_from_another_fleet_waits_and_holds_no_other() {
    let rig = Rig::fleet(&["test-a", "test-b"], |_| {}).await;
    let mut stamp = rig.world.look(|state| state.kube.stamp.clone()).unwrap();
    stamp.state = "another".into();
    rig.fleet.add(clm_sim::sample::cluster("test-c", Vec::new())).edit(|state| state.kube.stamp = Some(stamp));
    pass(5).await;
    let commit = rig.release("v2");
    pass(5).await;
    assert_eq!((rig.revision("test-b"), rig.view("test-c").wait().unwrap().reason), (commit, Reason::State));
}
