//! The queue, the workers, preemption and outages.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clm_core::time::between;
use clm_core::waiting::Reason;
use clm_engine::lock;
use clm_engine::status::Standing;
use clm_sim::demo::Demo;
use clm_sim::sample;

use crate::support::{Rig, clock, cordoned, minutes, pass, pool};

fn span(rig: &Rig, id: &str) -> (jiff::Timestamp, jiff::Timestamp) {
    rig.world_of(id).look(|state| (state.changes[0].0, state.changes.last().unwrap().0))
}

#[tokio::test(start_paused = true)]
async fn test_goes_before_production_in_name_order_and_no_worker_idles() {
    let rig = Rig::fleet(&["prod-b", "test-b", "prod-a", "test-a"], |config| config.workers = 1).await;
    rig.roll("ami-v2").await;
    for pair in ["test-a", "test-b", "prod-a", "prod-b"].map(|id| span(&rig, id)).windows(2) {
        assert!(pair[0].1 < pair[1].0 && between(pair[0].1, pair[1].0) < Duration::from_secs(2), "{pair:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_commit_stays_in_test_also_past_a_registry_edit_or_a_new_cluster_and_its_fix_skips_the_backoff() {
    let rig = Rig::fleet(&["test", "prod"], |config| config.first_retry = minutes(600)).await;
    rig.image("ami-broken");
    rig.failure("test").await;
    rig.set_item("prod", "release", "edited");
    rig.fleet.add(sample::cluster("prod-new", vec![pool("workers", 1, 1, &[])]));
    pass(5).await;
    assert!(["prod", "prod-new"].iter().all(|id| {
        rig.world_of(id)
            .look(|state| state.aws.launch_templates.values().flatten().all(|data| data["ImageId"] == "ami-v1"))
    }));
    assert_eq!(rig.view("test").wait().unwrap().reason, Reason::Backoff);
    let (start, commit) = (rig.now(), rig.image("ami-v2"));
    rig.until(minutes(5), |rig| rig.view("test").state == Standing::Updating).await;
    assert!(between(start, rig.now()) <= Duration::from_secs(61));
    rig.reach(&commit).await;
    assert!(rig.view("test").status.problems.is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_backoff_grows_with_jitter_up_to_its_cap_and_other_clusters_go_on() {
    let rig = Rig::fleet(&["test-a", "test-b"], |config| config.workers = 1).await;
    rig.set_item("test-a", "max_surge", "many");
    let (commit, mut pauses) = (rig.image("ami-v2"), Vec::new());
    for attempt in 1..=12 {
        let is_resting = |rig: &Rig| {
            rig.view("test-a").wait().is_some_and(|wait| wait.detail == format!("attempt {attempt} failed"))
        };
        rig.until(minutes(60), is_resting).await;
        pauses.push(between(rig.now(), rig.view("test-a").wait().unwrap().until.unwrap()).as_secs());
    }
    assert!(
        pauses[0] <= 30
            && pauses[7..].iter().all(|pause| (880..=1800).contains(pause))
            && pauses[7..].iter().any(|pause| *pause != pauses[7]),
        "{pauses:?}"
    );
    assert!(rig.view("test-b").status.current_version.starts_with(&commit));
    assert_eq!(rig.view("test-a").status.problems.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_commit_or_an_edit_preempts_within_two_seconds_wherever_the_update_waits() {
    for (reason, by_edit) in
        [(Reason::Stack, false), (Reason::Replacement, true), (Reason::Drain, false), (Reason::LoadBalancer, true)]
    {
        let rig = Rig::workers(3, 3, &[("load_balanced", "true")]).await;
        let mut commit = rig.image("ami-v2");
        rig.until_waiting("test", reason).await;
        let before = rig.view("test").status.next_version;
        if by_edit {
            rig.set_item("test", "node_image", "ami-v3")
        } else {
            commit = rig.image("ami-v3")
        }
        rig.daemon.handle.trigger.pull();
        rig.until(Duration::from_secs(2), |rig| {
            rig.view("test").status.next_version != before && rig.view("test").update.is_some()
        })
        .await;
        rig.reach(&commit).await;
        assert_eq!((rig.images(), rig.sizes()), (vec!["ami-v3".to_owned(); 3], vec![(3, 3, 3)]));
        rig.assert_clean();
    }
}

#[tokio::test(start_paused = true)]
async fn a_healthy_candidate_gives_way_twice_and_is_then_seen_through() {
    let rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    let mut commits = Vec::new();
    for number in 2..9 {
        commits.push(rig.image(&format!("ami-v{number}")));
        pass(1).await;
    }
    rig.until(minutes(60), |rig| rig.view("prod").state == Standing::Updating).await;
    assert!(rig.view("prod").status.next_version.starts_with(&commits[2]));
    rig.reach(&commits[6]).await;
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_the_registry_or_of_git_leaves_running_work_alone() {
    let rig = Rig::fleet(&["test"], |_| {}).await;
    let commit = rig.image("ami-v2");
    rig.until_waiting("test", Reason::Replacement).await;
    rig.fleet.registry_down.store(true, Relaxed);
    rig.fleet.repository.down.store(true, Relaxed);
    rig.reach(&commit).await;
    assert_eq!(rig.daemon.snapshot().problems.len(), 2);
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_cut_off_registry_opens_production_to_nothing_and_deletes_nothing() {
    let rig = Rig::fleet(&["prod", "test"], |_| {}).await;
    rig.image("ami-broken");
    rig.until_waiting("test", Reason::Replacement).await;
    let cut = lock(&rig.fleet.clusters).split_off(1);
    pass(5).await;
    lock(&rig.fleet.clusters).extend(cut);
    pass(5).await;
    assert_eq!((rig.times(""), rig.world_of("test").look(|state| state.kube.nodes.len())), (vec![], 2));
}

#[tokio::test(start_paused = true)]
async fn nothing_starts_while_the_state_cannot_be_saved() {
    let rig = Rig::fleet(&["test"], |_| {}).await;
    rig.fleet.store_down.store(true, Relaxed);
    let commit = rig.image("ami-v2");
    pass(30).await;
    assert!(rig.times("").is_empty() && rig.daemon.snapshot().problems["state store"].contains("no space left"));
    rig.fleet.store_down.store(false, Relaxed);
    rig.reach(&commit).await;
}

#[tokio::test(start_paused = true)]
async fn a_clean_stop_comes_at_once_and_the_next_process_carries_on_from_its_marks() {
    let mut rig = Rig::workers(4, 4, &[]).await;
    let commit = rig.image("ami-v2");
    rig.until_state(|state| cordoned(state) == 1).await;
    let start = rig.now();
    rig.daemon.stop().await;
    assert!(between(start, rig.now()) < Duration::from_secs(1) && rig.world.look(cordoned) == 1);
    rig.restart().await;
    rig.reach(&commit).await;
    assert_eq!(rig.world.look(|state| state.ended.len()), 4);
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn the_demo_tells_a_true_story() {
    let said = std::sync::Mutex::new(Vec::new());
    Demo::start(clock(), std::sync::Arc::new(())).await.unwrap().play(|line| lock(&said).push(line)).await.unwrap();
    let said = lock(&said).concat();
    assert!(said.contains("72 of 72 old nodes are still there") && said.contains("72 of 72 nodes replaced"), "{said}");
}

#[tokio::test(start_paused = true)]
async fn blocking_the_test_cluster_does_not_pass_its_bad_commit_on() {
    let mut rig = Rig::fleet(&["prod", "test"], |_| {}).await;
    rig.image("ami-broken");
    rig.until_waiting("test", Reason::Replacement).await;
    rig.set_item("test", "cluster_update_block", "");
    pass(30).await;
    rig.restart().await;
    pass(30).await;
    assert!(rig.times("").is_empty() && rig.view("prod").wait().unwrap().detail.contains("blocked halfway"));
    let fixed = rig.image("ami-v2");
    rig.until(minutes(60), |rig| rig.revision("prod") == fixed).await;
}
