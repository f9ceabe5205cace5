//! What is remembered of releases and updates.

use clm_core::fleet::Command;
use clm_core::history::{Ending, MOST_RELEASES, MOST_UPDATES};
use clm_core::waiting::Reason;
use clm_engine::lock;

use crate::support::{Rig, minutes, pass};

#[tokio::test(start_paused = true)]
async fn releases_and_errors_outlast_a_restart_and_a_release_knows_what_it_includes() {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    let bad = rig.fleet.repository.set(&[("max_surge", "many")]);
    pass(30).await;
    let unseen = rig.release("v2");
    let fix = rig.fleet.repository.set(&[("max_surge", "1")]);
    rig.reach(&fix).await;
    rig.set_item("prod", "release", "edited");
    pass(5).await;
    rig.fleet.repository.reset("main", &rig.first);
    rig.reach(&rig.release("elsewhere")).await;
    rig.restart().await;
    pass(1).await;

    let releases = rig.daemon.snapshot().releases.clone();
    let subjects: Vec<&str> = releases.0[1..].iter().map(|release| release.subject.as_str()).collect();
    let edit = "Registry edit: prod: config_items.release";
    assert_eq!(subjects, ["Set max_surge to many", "Set max_surge to 1", edit, "Set release to elsewhere"]);
    assert_eq!(releases.get(&fix).unwrap().commits[1].id, unseen);
    assert_eq!(releases.including(releases.get(&bad).unwrap()), [&*bad, &fix, &releases.0[3].id].into());
    let failure = rig.view("test").history.iter().find(|update| update.release == bad).cloned().unwrap();
    assert!(failure.attempts > 3 && failure.error.unwrap().contains("max_surge"));
}

#[tokio::test(start_paused = true)]
async fn an_update_that_is_preempted_while_it_fails_keeps_its_error() {
    let rig = Rig::fleet(&["test"], |_| {}).await;
    rig.world.edit(|state| state.chaos.credentials_expired = true);
    let first = rig.release("v2");
    rig.until_waiting("test", Reason::Retry).await;
    rig.release("v3");
    rig.until(minutes(2), |rig| rig.view("test").history.last().is_some_and(|it| it.release == first)).await;
    let update = rig.view("test").history.last().cloned().unwrap();
    assert!(update.outcome == Ending::Preempted && update.error.unwrap().contains("ExpiredToken"));
}

#[tokio::test(start_paused = true)]
async fn a_notice_gives_the_author_and_the_subject_and_the_history_is_bounded() {
    let rig = Rig::fleet(&["test"], |_| {}).await;
    let mut commit = String::new();
    for number in 0..MOST_RELEASES + 10 {
        commit = rig.release(&format!("r{number}"));
        pass(2).await;
    }
    assert_eq!((rig.daemon.snapshot().releases.0.len(), rig.view("test").history.len()), (MOST_RELEASES, MOST_UPDATES));
    rig.order(Command::Halt, &commit, None).await.unwrap();
    pass(1).await;
    let notice = lock(&rig.fleet.notices).last().cloned().unwrap();
    assert!(notice.text.ends_with("\nSet release to r209, by simulation") && notice.author == "simulation");
}
