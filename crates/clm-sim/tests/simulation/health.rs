//! The health of the channel's workloads, with and without a policy.

use std::sync::atomic::Ordering::Relaxed;

use clm_engine::lock;
use clm_engine::status::Standing;

use crate::promotion::policy;
use crate::support::{Rig, minutes, pass};

/// `fields` say how the simulated cluster takes it.
fn commit_workload(rig: &Rig, kind: &str, fields: &str) -> String {
    let manifest = format!("{{apiVersion: apps/v1, kind: {kind}, metadata: {{name: a}}, {fields}}}");
    rig.fleet.repository.commit("main", |files| _ = files.insert("cluster/manifests/a/a.yaml".into(), manifest))
}

#[tokio::test(start_paused = true)]
async fn with_no_policy_a_workload_that_is_not_ready_keeps_its_commit_out_of_production() {
    let rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    let bad = commit_workload(&rig, "Deployment", "unhealthy: true");
    pass(120).await;
    assert_eq!((rig.revision("test"), rig.revision("prod")), (bad, rig.first.clone()));
    assert!(rig.view("prod").wait().unwrap().detail.contains("Deployment a has no available pods"));
    rig.reach(&commit_workload(&rig, "Deployment", "")).await;
}

#[tokio::test(start_paused = true)]
async fn a_rollout_past_its_deadline_fails_and_is_rolled_back_also_for_a_kind_with_no_deadline_of_its_own() {
    for (kind, fields, limit) in
        [("Deployment", "unhealthy: true, overdue: true", 3), ("DaemonSet", "unhealthy: true", 20)]
    {
        let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
        rig.adopt(&policy("auto_rollback: true", "")).await;
        let bad = commit_workload(&rig, kind, fields);
        rig.until(minutes(limit), |rig| rig.daemon.snapshot().stages[0].pinned).await;
        pass(5).await;
        assert_eq!([rig.revision("test"), rig.revision("prod")], [rig.first.clone(), rig.first.clone()]);
        let error = rig.view("test").history.iter().rfind(|it| it.release == bad).unwrap().error.clone().unwrap();
        assert!(error.starts_with(&format!("{kind} a has no available pods")), "{error}");
        assert!(lock(&rig.fleet.notices).iter().any(|notice| notice.event == "rollback"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_rollout_spends_the_budget_shows_as_failed_and_a_resume_forgives_it() {
    for (budget, passes) in [(0, false), (1, true)] {
        let mut rig = Rig::fleet(&["test-a", "test-b", "prod"], |_| {}).await;
        rig.set_item("test-a", "stalls", "true");
        rig.adopt(&policy(&format!("failure_budget: {budget}"), "")).await;
        let stalls = r#"{{ eq (index .Cluster.ConfigItems "stalls") "true" }}"#;
        let commit = commit_workload(&rig, "Deployment", &format!("unhealthy: {stalls}, overdue: {stalls}"));
        pass(10).await;
        rig.restart().await;
        pass(10).await;
        assert_eq!((rig.view("test-a").state, rig.revision("prod") == commit), (Standing::Failed, passes));
        assert!(rig.view("test-a").failure().unwrap().contains("Deployment a"));
        if !passes {
            rig.world.edit(|state| state.kube.objects.values_mut().for_each(|it| it["unhealthy"] = false.into()));
            rig.order(clm_core::fleet::Command::Resume, &commit, None).await.unwrap();
            rig.reach(&commit).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_check_does_not_read_the_channel_even_after_a_restart() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    rig.adopt(&policy("soak: 2h", "")).await;
    commit_workload(&rig, "Deployment", "");
    pass(5).await;
    let loads = rig.fleet.repository.loads.load(Relaxed);
    rig.restart().await;
    rig.world.edit(|state| state.kube.objects.values_mut().for_each(|it| it["unhealthy"] = true.into()));
    pass(30).await;
    assert!(rig.view("prod").wait().unwrap().detail.contains("Deployment a"));
    assert_eq!(rig.fleet.repository.loads.load(Relaxed), loads);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_rollout_is_noticed_before_the_rest_of_its_stage_has_the_commit() {
    let mut rig = Rig::fleet(&["test-a", "test-b"], |_| {}).await;
    rig.set_item("test-b", "maintenance_window", "Mon 00:00-00:30; Mon 03:00-04:00");
    rig.adopt(&policy("", "")).await;
    pass(60).await;
    commit_workload(&rig, "Deployment", "unhealthy: true, overdue: true");
    pass(240).await;
    assert_eq!((rig.view("test-a").state, rig.revision("test-b")), (Standing::Failed, rig.first.clone()));
}

#[tokio::test(start_paused = true)]
async fn production_waits_for_test_clusters_that_only_seem_to_be_new_after_a_loss_of_the_state() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    commit_workload(&rig, "Deployment", "unhealthy: true");
    pass(30).await;
    rig.daemon.kill().await;
    for id in ["test", "prod"] {
        rig.fleet.edit(id, |cluster| cluster.lifecycle_status = "requested".into());
    }
    rig.forget_versions();
    rig.restart().await;
    pass(60).await;
    assert_eq!(rig.world_of("prod").look(|state| state.changes.len()), 0);
    rig.reach(&commit_workload(&rig, "Deployment", "")).await;
}
