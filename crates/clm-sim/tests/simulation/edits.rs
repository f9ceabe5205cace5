//! Registry edits are releases.

use clm_core::fleet::{Command, Verb};
use clm_core::time::between;
use clm_core::waiting::Reason;
use clm_engine::lock;
use clm_engine::status::Standing;
use clm_sim::sample;

use crate::promotion::policy;
use crate::support::{Rig, minutes, pass, pool};

async fn rig(names: &[&str], test: &str, production: &str) -> Rig {
    let mut rig = Rig::fleet(names, |_| {}).await;
    rig.adopt(&policy(test, production)).await;
    pass(35).await;
    rig
}

/// What the cluster's ConfigMap has for the item `release`.
fn live(rig: &Rig, id: &str) -> String {
    rig.world_of(id)
        .look(|state| state.kube.objects.values().next().unwrap()["data"]["release"].as_str().unwrap().to_owned())
}

fn edit_all(rig: &Rig, value: &str) {
    rig.fleet.worlds().keys().for_each(|id| rig.set_item(id.as_str(), "release", value));
}

fn head(rig: &Rig) -> String {
    rig.daemon.snapshot().stages[0].head.clone().unwrap()
}

async fn approve(rig: &Rig) {
    let stage = rig.daemon.snapshot().stages[1].clone();
    let release = stage.awaiting_approval.unwrap();
    assert!(stage.admitting.unwrap().detail.contains(&format!("`clm approve {release:.12} ")));
    rig.order(Command::Approve, &release, None).await.unwrap();
    pass(5).await;
}

#[tokio::test(start_paused = true)]
async fn an_edit_soaks_and_needs_approval_through_a_restart_and_production_gets_what_was_approved() {
    let mut rig = rig(&["test", "prod"], "soak: 30m", "approval: manual").await;
    edit_all(&rig, "edited");
    pass(20).await;
    assert_eq!((live(&rig, "test"), rig.view("prod").wait().unwrap().reason), ("edited".into(), Reason::Stage));
    rig.restart().await;
    pass(60).await;
    assert_eq!((live(&rig, "prod"), rig.view("prod").wait().unwrap().reason), ("v1".into(), Reason::Approval));
    let refusal = rig.order(Command::Approve, &rig.first, None).await.unwrap_err();
    assert!(refusal.to_string().contains("waits with a registry edit"), "{refusal}");

    edit_all(&rig, "unproved");
    pass(5).await;
    approve(&rig).await;
    assert_eq!([live(&rig, "test"), live(&rig, "prod")], ["unproved", "edited"]);
}

#[tokio::test(start_paused = true)]
async fn an_edit_made_while_no_controller_runs_is_staged_too() {
    let mut rig = rig(&["test", "prod"], "", "approval: manual").await;
    rig.daemon.kill().await;
    rig.set_item("prod", "release", "edited");
    rig.restart().await;
    pass(60).await;
    assert_eq!(live(&rig, "prod"), "v1");
    approve(&rig).await;
    assert_eq!(live(&rig, "prod"), "edited");
}

#[tokio::test(start_paused = true)]
async fn a_rollback_puts_back_the_edit_and_not_the_commit_before_it_and_a_revert_ends_it() {
    let rig = rig(&["test", "prod"], "", "").await;
    let innocent = rig.image("ami-v2");
    rig.reach(&innocent).await;
    pass(5).await;
    rig.set_item("prod", "release", "bad");
    pass(5).await;
    // Neither of these is the stage's business, or a rollback's.
    rig.set_item("test", "release", "elsewhere");
    rig.fleet.edit("prod", |cluster| (cluster.node_pools[0].min_size, cluster.node_pools[0].max_size) = (3, 3));
    pass(15).await;
    let answer = rig.order(Command::Rollback, "", Some("production")).await.unwrap().to_string();
    assert!(answer.ends_with("it puts back prod: config_items.release"), "{answer}");
    pass(15).await;
    let images = rig.world_of("prod").look(|it| Vec::from_iter(it.aws.instances().map(|(_, it)| it.image.clone())));
    assert_eq!((live(&rig, "prod"), rig.revision("prod"), images), ("v1".into(), innocent, vec!["ami-v2".into(); 3]));

    let later = rig.fleet.repository.commit("main", |files| _ = files.insert("README.md".into(), String::new()));
    pass(30).await;
    assert_eq!((live(&rig, "prod"), rig.revision("test")), ("v1".into(), later.clone()));
    rig.fleet.edit("prod", |cluster| cluster.config_items.clear());
    rig.reach(&later).await;
    assert!(matches!(rig.daemon.snapshot().orders.last().unwrap().verb, Verb::Fix { is_revert: true, .. }));
}

#[tokio::test(start_paused = true)]
async fn a_halted_edit_stays_out_of_production_through_commits_and_other_edits_until_a_fix_is_named() {
    let rig = rig(&["test", "prod"], "soak: 30m", "").await;
    edit_all(&rig, "bad");
    pass(5).await;
    let bad = head(&rig);
    rig.order(Command::Halt, &bad, None).await.unwrap();
    rig.fleet.repository.set(&[("other", "1")]);
    pass(60).await;
    edit_all(&rig, "fixed");
    pass(60).await;
    assert_eq!([live(&rig, "test"), live(&rig, "prod")], ["fixed", "v1"]);
    rig.name_fix(&bad, &head(&rig)).await;
    pass(5).await;
    assert_eq!(live(&rig, "prod"), "fixed");
}

#[tokio::test(start_paused = true)]
async fn an_edit_does_not_carry_a_halted_commit_to_production() {
    let rig = rig(&["test", "prod"], "soak: 30m", "").await;
    let bad = rig.release("bad");
    pass(5).await;
    rig.order(Command::Halt, &bad, None).await.unwrap();
    for id in ["prod", "test"] {
        rig.set_item(id, "other", "1");
        pass(60).await;
        assert_eq!((live(&rig, "prod"), rig.revision("prod")), ("v1".into(), rig.first.clone()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_halt_stops_its_commit_although_other_clusters_were_edited_since_and_no_edit_is_advised_as_the_fix() {
    let rig = rig(&["test", "prod"], "", "").await;
    let bad = rig.image("ami-v2");
    pass(2).await;
    rig.set_item("prod", "other", "1");
    pass(1).await;
    rig.order(Command::Halt, &bad, None).await.unwrap();
    pass(60).await;
    assert_eq!(rig.revision("test"), rig.first);
    let advice = rig.daemon.snapshot().stages[1].admitting.clone().unwrap().detail;
    assert!(!advice.contains("--fixed-by"), "{advice}");
}

#[tokio::test(start_paused = true)]
async fn an_edit_of_production_alone_skips_the_soak_and_is_checked_on_one_cluster_first() {
    let gate = "gates: [{http: {url: 'http://gate'}}]";
    let rig = rig(&["test", "prod-a", "prod-b", "prod-c"], "soak: 30m", gate).await;
    let edited = |rig: &Rig| ["prod-a", "prod-b", "prod-c"].iter().filter(|id| live(rig, id) == "edited").count();
    rig.fleet.gates_fail.store(true, std::sync::atomic::Ordering::Relaxed);
    ["prod-a", "prod-b", "prod-c"].iter().for_each(|id| rig.set_item(id, "release", "edited"));
    pass(10).await;
    assert_eq!((edited(&rig), rig.view("prod-b").wait().unwrap().reason), (1, Reason::Gate));
    rig.fleet.gates_fail.store(false, std::sync::atomic::Ordering::Relaxed);
    pass(3).await;
    assert_eq!((edited(&rig), rig.view("test").state), (3, Standing::UpToDate));
}

#[tokio::test(start_paused = true)]
async fn with_no_policy_an_edit_that_breaks_its_first_cluster_reaches_no_other() {
    let rig = Rig::fleet(&["test", "prod-a", "prod-b"], |_| {}).await;
    let changes = || rig.world_of("prod-b").look(|state| state.changes.len());
    let before = changes();
    ["prod-a", "prod-b"].iter().for_each(|id| rig.set_item(id, "node_image", "ami-broken"));
    pass(120).await;
    assert_eq!(changes(), before);
    assert!(rig.view("prod-b").wait().unwrap().detail.contains("prod-a"));
    ["prod-a", "prod-b"].iter().for_each(|id| rig.set_item(id, "node_image", "ami-good"));
    pass(60).await;
    assert_eq!((rig.view("prod-a").state, rig.view("prod-b").state), (Standing::UpToDate, Standing::UpToDate));
}

#[tokio::test(start_paused = true)]
async fn a_branch_that_is_reset_after_an_edit_and_put_back_still_has_the_halted_change() {
    let rig = rig(&["test", "prod"], "soak: 30m", "").await;
    let (good, bad) = (head(&rig), rig.release("bad"));
    pass(5).await;
    rig.order(Command::Rollback, &bad, Some("test")).await.unwrap();
    let later = rig.release("worse");
    rig.set_item("test", "other", "1");
    pass(5).await;
    for commit in [good, later] {
        rig.fleet.repository.reset("main", &commit);
        pass(90).await;
    }
    assert_eq!((live(&rig, "test"), live(&rig, "prod")), ("worse".into(), "v1".into()));
}

#[tokio::test(start_paused = true)]
async fn an_edit_of_other_clusters_restarts_no_soak_and_needs_no_second_approval() {
    let rig = rig(&["test", "prod"], "soak: 30m", "").await;
    let (start, commit) = (rig.now(), rig.release("v2"));
    pass(20).await;
    rig.set_item("prod", "other", "1");
    rig.reach(&commit).await;
    assert!(between(start, rig.now()) < minutes(35));

    let rig = self::rig(&["test", "prod"], "", "approval: manual").await;
    rig.set_item("test", "release", "edited");
    pass(10).await;
    assert_eq!((rig.view("prod").state, rig.daemon.snapshot().stages[1].admitting.clone()), (Standing::UpToDate, None));
}

#[tokio::test(start_paused = true)]
async fn settings_a_larger_size_and_a_new_cluster_go_at_once_and_a_smaller_size_does_not() {
    let rig = rig(&["test", "prod"], "soak: 30m", "approval: manual").await;
    let size = |id: &str| rig.world_of(id).look(|state| state.aws.instances().count());
    let resize = |to| rig.fleet.edit("prod", |it| (it.node_pools[0].min_size, it.node_pools[0].max_size) = (to, to));
    rig.set_item("prod", "release", "held");
    rig.set_item("prod", "max_surge", "2");
    resize(4);
    let mut new = sample::cluster("prod-new", vec![pool("workers", 1, 1, &[])]);
    new.config_items.insert("release".into(), "its own".into());
    rig.fleet.add(new);
    pass(15).await;
    assert_eq!((size("prod"), live(&rig, "prod"), live(&rig, "prod-new")), (4, "v1".into(), "its own".into()));
    resize(3);
    pass(15).await;
    assert_eq!(size("prod"), 4);
    approve(&rig).await;
    pass(15).await;
    assert_eq!((size("prod"), live(&rig, "prod")), (3, "held".into()));
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_a_cut_registry_lacked_for_a_moment_is_no_edit() {
    let rig = rig(&["test", "prod"], "", "approval: manual").await;
    let pools = lock(&rig.fleet.clusters)[1].node_pools.clone();
    rig.fleet.edit("prod", |cluster| cluster.node_pools.clear());
    rig.until_waiting("prod", Reason::PoolRemoval).await;
    rig.fleet.edit("prod", |cluster| cluster.node_pools = pools);
    pass(10).await;
    assert_eq!((head(&rig), rig.view("prod").state), (rig.first.clone(), Standing::UpToDate));
}

#[tokio::test(start_paused = true)]
async fn production_gets_no_edit_while_the_record_of_the_test_cluster_cannot_be_read() {
    let rig = rig(&["test", "prod"], "soak: 30m", "").await;
    edit_all(&rig, "edited");
    rig.fleet.edit("test", |cluster| cluster.provider = "aw".into());
    pass(60).await;
    rig.fleet.edit("test", |cluster| cluster.provider = "aws".into());
    pass(20).await;
    assert_eq!([live(&rig, "test"), live(&rig, "prod")], ["edited", "v1"]);
}

#[tokio::test(start_paused = true)]
async fn a_change_of_channel_goes_through_the_stages_and_a_misspelt_one_can_be_corrected() {
    let rig = rig(&["test", "prod"], "soak: 30m", "").await;
    rig.fleet.repository.commit("next", |files| sample::set_default(files, "release", "next"));
    let follow = |id, channel: &str| rig.fleet.edit(id, |cluster| cluster.channel = channel.into());
    follow("test", "nxet");
    rig.until_waiting("test", Reason::Invalid).await;
    ["test", "prod"].into_iter().for_each(|id| follow(id, "next"));
    pass(25).await;
    assert_eq!([live(&rig, "test"), live(&rig, "prod")], ["next", "v1"]);
    pass(15).await;
    assert_eq!((live(&rig, "prod"), rig.view("prod").track), ("next".into(), "next".into()));
}

#[tokio::test(start_paused = true)]
async fn an_edit_soaks_on_another_branch_that_has_moved_ahead() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    rig.fleet.repository.commit("stable", |files| *files = rig.fleet.repository.files(&rig.first));
    rig.fleet.edit("prod", |cluster| cluster.channel = "stable".into());
    pass(10).await;
    rig.adopt(&policy("soak: 30m", "")).await;
    pass(35).await;
    rig.fleet.repository.set(&[("other", "1")]);
    pass(35).await;
    edit_all(&rig, "edited");
    pass(25).await;
    assert_eq!(live(&rig, "prod"), "v1");
    pass(15).await;
    assert_eq!(live(&rig, "prod"), "edited");
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_fails_is_halted_and_rolled_back_by_the_policy() {
    let rig = rig(&["test", "prod"], "", "auto_rollback: true").await;
    rig.set_item("prod", "node_image", "ami-broken");
    rig.until(minutes(120), |rig| rig.daemon.snapshot().stages[1].pinned).await;
    pass(30).await;
    assert!(rig.world_of("prod").look(|state| state.aws.instances().all(|(_, it)| it.image == "ami-v1")));
    rig.fleet.edit("prod", |cluster| cluster.config_items.clear());
    rig.reach(&rig.release("v2")).await;
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_edits_leave_a_short_log_from_which_a_waiting_stage_still_gets_its_own_record() {
    let rig = rig(&["test", "prod"], "soak: 10h", "").await;
    rig.set_item("test", "release", "soaking");
    for number in 0..300 {
        rig.set_item("prod", "release", &format!("r{number}"));
        pass(1).await;
    }
    rig.set_item("prod", "max_surge", "2");
    pass(5).await;
    let stored = String::from_utf8(lock(&rig.fleet.documents)[""]["cluster/prod"].clone()).unwrap();
    assert!(live(&rig, "prod") == "v1" && stored.matches("\"before\"").count() < 100, "{stored}");
}

#[tokio::test(start_paused = true)]
async fn controllers_that_split_a_fleet_stage_an_edit_together() {
    let mut rig = Rig::fleet(&["prod", "test"], |_| {}).await;
    rig.daemon.kill().await;
    rig.forget_versions();
    let only = |at: usize, interval| clm_engine::controller::Config {
        filter: clm_engine::controller::Filter {
            include: lock(&rig.fleet.clusters)[at].infrastructure_account.parse().ok(),
            ..Default::default()
        },
        interval,
        ..rig.config.clone()
    };
    let (of_production, of_test) = (only(0, minutes(1)), only(1, minutes(10)));
    rig.config = of_production;
    rig.adopt(&policy("soak: 30m", "")).await;
    let _other = rig.fleet.start(of_test, Default::default(), std::sync::Arc::new(())).await.unwrap();
    pass(63).await;
    edit_all(&rig, "edited");
    pass(25).await;
    assert_eq!([live(&rig, "test"), live(&rig, "prod")], ["edited", "v1"]);
    pass(15).await;
    assert_eq!((live(&rig, "prod"), rig.view("prod").state), ("edited".into(), Standing::UpToDate));
}
