//! Maintenance windows and freezes. The simulation starts on Monday, 1 March 2027, at midnight.

use clm_core::time::between;
use clm_core::waiting::Reason;
use clm_sim::sample;
use jiff::Timestamp;

use crate::promotion::policy;
use crate::support::{Rig, cordoned, minutes, pass, pool};

fn at(time: &str) -> Timestamp {
    format!("2027-03-{time}:00Z").parse().unwrap()
}

#[tokio::test(start_paused = true)]
async fn changes_pile_up_and_go_as_one_at_the_opening_whatever_the_poll_interval() {
    let mut rig = Rig::fleet(&["test"], |_| {}).await;
    rig.config.interval = minutes(47);
    rig.set_item("test", "maintenance_window", "Tue 22:00-04:00 Europe/Berlin; cron(0 12 * * 6) 1h");
    rig.restart().await;
    let mut last = String::new();
    for release in ["a", "b", "c"] {
        last = rig.release(release);
        pass(60).await;
    }
    let wait = rig.view("test").wait().unwrap();
    assert_eq!((wait.reason, wait.until), (Reason::Window, Some(at("02T21:00"))));
    pass(48 * 60).await;
    assert!(
        rig.revision("test") == last
            && rig.times("apply").len() == 1
            && between(at("02T21:00"), rig.times("")[0]).as_secs() < 2
    );
}

#[tokio::test(start_paused = true)]
async fn a_roll_that_outlasts_its_window_finishes_its_drain_pauses_and_goes_on_in_the_next() {
    let mut rig = Rig::workers(8, 8, &[("max_surge", "1")]).await;
    rig.adopt("stages: [{name: all, match: {}, windows: ['Mon-Sun 02:00-02:08']}]").await;
    let commit = rig.image("ami-v2");
    pass(12 * 60).await;
    let ended =
        rig.world.look(|state| state.ended.iter().filter(|(_, ended)| ended.instance.image == "ami-v1").count());
    assert!(
        (1..8).contains(&ended)
            && rig.view("test").wait().unwrap().until == Some(at("02T02:00"))
            && rig.view("test").status.problems.is_empty()
    );
    assert!(
        rig.world.look(|state| state.kube.nodes.values().all(|node| !node.unschedulable && node.taints.is_empty()))
    );
    rig.until(minutes(7 * 24 * 60), |rig| rig.daemon.is_at(&commit)).await;
    assert!(
        rig.times("unschedulable: Some(true)")
            .iter()
            .all(|at| ("02:00".."02:08").contains(&at.strftime("%R").to_string().as_str()))
    );
    assert_eq!(rig.sizes(), [(8, 8, 8)]);
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_is_blocked_at_the_closing_gets_only_the_overrun() {
    let mut rig = Rig::workers(1, 1, &[]).await;
    rig.world.edit(|state| state.kube.protect("web", 0));
    rig.adopt("stages: [{name: all, match: {}, windows: ['Mon 01:00-02:00'], window_overrun: 20m}]").await;
    rig.image("ami-v2");
    rig.until_state(|state| cordoned(state) == 1).await;
    rig.until_state(|state| cordoned(state) == 0).await;
    assert_eq!(between(at("01T02:00"), rig.now()).as_secs() / 60, 20);
}

#[tokio::test(start_paused = true)]
async fn a_freeze_stops_work_at_once_and_holds_creations_which_windows_do_not() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    let freeze = "freezes: [{name: sale, from: '2027-03-01T03:04', until: 2027-03-02, stages: [test]}]";
    rig.adopt(&(policy("windows: ['Mon-Sun 03:00-05:00']", "windows: ['Sun 03:00-05:00']") + freeze)).await;
    let create = |name: &str| {
        rig.fleet.add(clm_core::cluster::Cluster {
            lifecycle_status: "requested".into(),
            ..sample::cluster(name, vec![pool("workers", 1, 1, &[])])
        })
    };
    rig.image("ami-v2");
    pass(4 * 60).await;
    assert!(
        !rig.times("evict").is_empty()
            && rig.times("evict").iter().all(|time| *time < at("01T03:04"))
            && rig.world.look(cordoned) == 0
    );
    create("test-new");
    create("prod-new");
    pass(60).await;
    let waits = ["test", "test-new"].map(|id| rig.view(id).wait().map(|wait| (wait.reason, wait.until.unwrap())));
    assert_eq!(waits, [Some((Reason::Freeze, at("03T03:00"))), Some((Reason::Freeze, at("03T00:00")))]);
    assert_eq!(rig.view("prod-new").lifecycle_status, "ready");
}

#[tokio::test(start_paused = true)]
async fn an_override_covers_its_revision_with_the_milestones_on_the_way_and_no_other() {
    let mut rig = Rig::fleet(&["test"], |_| {}).await;
    rig.adopt("stages: [{name: all, match: {}}]\nfreezes: [{name: sale, from: 2027-03-01, until: 2027-03-09}]").await;
    rig.fleet
        .repository
        .commit("main", |files| files.extend([("cluster/channel.yaml".into(), "milestone: one".into())]));
    let urgent = rig.release("urgent");
    pass(5).await;
    rig.order(clm_core::fleet::Command::Override, &urgent, None).await.unwrap();
    rig.reach(&urgent).await;
    rig.release("next");
    pass(60).await;
    assert_eq!((rig.revision("test"), rig.view("test").wait().unwrap().reason), (urgent, Reason::Freeze));
}

#[tokio::test(start_paused = true)]
async fn a_window_that_cannot_be_read_is_never_open() {
    let rig = Rig::fleet(&["test"], |_| {}).await;
    rig.set_item("test", "maintenance_window", "Mon-Sun 00:00-24:00 Mars/Olympus");
    rig.release("v2");
    pass(60).await;
    assert!(rig.times("").is_empty() && rig.view("test").wait().unwrap().detail.contains("Mars/Olympus"));
}
