//! Drift is reported, and is repaired only when that is allowed.

use clm_core::drift::DriftReport;
use clm_core::fleet::Command;
use clm_engine::controller::SyncOptions;

use crate::support::{Rig, pass};

async fn rig(rules: &str) -> Rig {
    let rig = Rig::workers(1, 1, &[]).await;
    let commit =
        rig.fleet.repository.commit("main", |files| drop(files.insert("cluster/channel.yaml".into(), rules.into())));
    rig.reach(&commit).await;
    rig
}

fn delete_objects(rig: &Rig) {
    rig.world.edit(|state| {
        state.kube.objects.clear();
        state.changes.clear();
    });
}

fn report(rig: &Rig) -> DriftReport {
    rig.view("test").drift.with(DriftReport::clone)
}

fn is_whole(rig: &Rig) -> bool {
    rig.world.look(|state| state.kube.objects.len() == 1)
}

#[tokio::test(start_paused = true)]
async fn by_default_drift_is_reported_with_no_write_and_a_sync_repairs_it() {
    let rig = rig("").await;
    delete_objects(&rig);
    pass(11).await;
    let line = rig.view("test").to_string();
    assert!(line.contains("drifted") && line.contains("ConfigMap default/settings is missing"), "{line}");
    assert_eq!(rig.world.look(|state| state.changes.len()), 0);

    let synced = rig.daemon.handle.sync("test".into(), SyncOptions::default()).await.unwrap();
    assert_eq!((synced.drifted(), synced.repaired), (0, vec!["ConfigMap default/settings".to_owned()]));
    assert!(is_whole(&rig) && rig.view("test").to_string().contains("up to date"));
}

#[tokio::test(start_paused = true)]
async fn a_repair_brings_back_the_release_that_the_cluster_has_and_not_a_newer_one() {
    let mut rig = rig("drift: repair").await;
    rig.adopt("stages: [{name: all, match: {}, approval: manual}]").await;
    let before = rig.world.look(|state| state.kube.objects.clone());
    rig.release("unapproved");
    delete_objects(&rig);
    pass(11).await;
    assert_eq!(rig.world.look(|state| state.kube.objects.clone()), before);
}

#[tokio::test(start_paused = true)]
async fn a_repair_waits_for_a_block_a_window_a_freeze_and_a_halt() {
    let freeze = "freezes: [{name: sale, from: 2027-01-01T00:00:00Z, until: 2028-01-01T00:00:00Z}]";
    for hold in ["cluster_update_block", "window", "freeze", "halted"] {
        let mut rig = rig("drift: repair").await;
        match hold {
            "cluster_update_block" => rig.set_item("test", hold, "why"),
            "window" => rig.adopt("stages: [{name: all, match: {}, windows: ['Sun 01:00-02:00']}]").await,
            "freeze" => rig.adopt(&format!("stages: [{{name: all, match: {{}}}}]\n{freeze}")).await,
            _ => drop(rig.order(Command::Halt, &rig.revision("test"), None).await.unwrap()),
        }
        pass(2).await;
        delete_objects(&rig);
        pass(21).await;
        assert!(!is_whole(&rig) && report(&rig).held.unwrap().contains(hold), "{hold}");

        let synced = rig.daemon.handle.sync("test".into(), SyncOptions::default()).await.unwrap();
        assert_eq!(synced.drifted(), 1, "{hold}");
        rig.daemon.handle.sync("test".into(), SyncOptions { now: true, dry_run: false }).await.unwrap();
        assert_eq!(is_whole(&rig), ["window", "freeze"].contains(&hold), "{hold}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cluster_with_no_inventory_gets_one_without_a_change_to_its_objects() {
    let rig = rig("").await;
    rig.world.edit(|state| state.kube.records.clear());
    delete_objects(&rig);
    pass(11).await;
    assert_eq!((report(&rig).drifted(), report(&rig).error, is_whole(&rig)), (1, None, false));
}
