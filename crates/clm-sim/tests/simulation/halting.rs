//! An operator's halt or rollback holds through later commits.

use clm_core::fleet::{Command, Order, Request};
use clm_core::waiting::Reason;
use clm_engine::controller::Refusal;
use clm_engine::lock;
use serde_json::Value;

use crate::promotion::policy;
use crate::support::{Rig, minutes, pass};

async fn rig(test: &str, production: &str) -> Rig {
    let mut rig = Rig::fleet(&["test", "prod"], |_| {}).await;
    rig.adopt(&policy(test, production)).await;
    pass(35).await;
    rig
}

fn typo_fix(rig: &Rig) -> String {
    rig.fleet.repository.commit("main", |files| files.entry("README.md".into()).or_default().push('.'))
}

async fn send(rig: &Rig, command: Command, rest: Request) -> Result<Order, Refusal> {
    rig.daemon.handle.order(command, Request { by: "ops".into(), reason: "a test".into(), ..rest }).await
}

fn rollback() -> Request {
    Request { stage: Some("production".into()), ..Request::default() }
}

/// What the status says of production.
fn advice(rig: &Rig) -> String {
    rig.daemon.snapshot().stages[1].admitting.clone().unwrap().detail
}

async fn paste_advice(rig: &Rig) {
    let advice = advice(rig);
    let words: Vec<&str> = advice.split('`').nth(1).unwrap().split(' ').collect();
    let ["clm", "resume", revision, "--fixed-by", fix, "--reason", _] = words[..] else { panic!("{advice}") };
    let request = Request { revision: Some(revision.into()), fixed_by: Some(fix.into()), ..Request::default() };
    send(rig, Command::Resume, request).await.unwrap();
}

/// A commit that is halted while it soaks in test.
async fn halted(rig: &Rig) -> String {
    let bad = rig.release("bad");
    pass(3).await;
    rig.order(Command::Halt, &bad, None).await.unwrap();
    bad
}

#[tokio::test(start_paused = true)]
async fn a_commit_from_before_the_halted_one_is_refused_as_its_fix() {
    let rig = rig("soak: 30m", "").await;
    let bad = halted(&rig).await;
    let request = Request { revision: Some(bad), fixed_by: Some(rig.first.clone()), ..Request::default() };
    let refusal = send(&rig, Command::Resume, request).await.unwrap_err();
    assert!(refusal.to_string().contains("since it comes before"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn later_commits_reach_only_the_first_stage_until_one_is_named_as_the_fix() {
    let mut rig = rig("soak: 30m", "").await;
    let bad = halted(&rig).await;
    let typo = typo_fix(&rig);
    pass(60).await;
    rig.restart().await;
    pass(60).await;
    assert_eq!((rig.revision("test"), rig.revision("prod")), (typo.clone(), rig.first.clone()));
    let refusal = rig.order(Command::Approve, &typo, Some("production")).await.unwrap_err();
    assert!(refusal.to_string().contains("has a halted change"), "{refusal}");

    // Test has proved the typo fix, and not yet the real one.
    let fix = rig.release("fixed");
    pass(3).await;
    paste_advice(&rig).await;
    pass(20).await;
    assert_eq!(rig.revision("prod"), rig.first);
    rig.reach(&fix).await;
    rig.reach(&rig.release("later")).await;

    rig.fleet.repository.reset("main", &bad);
    pass(120).await;
    assert_eq!(rig.view("test").wait().unwrap().reason, Reason::Halt);
}

#[tokio::test(start_paused = true)]
async fn a_revert_goes_on_by_itself_and_the_same_change_again_does_not() {
    let rig = rig("soak: 30m", "").await;
    halted(&rig).await;
    typo_fix(&rig);
    pass(3).await;
    let original = rig.fleet.repository.files(&rig.first);
    rig.reach(&rig.fleet.repository.commit("main", |files| files.extend(original))).await;
    let other = rig.release("another try");
    rig.reach(&other).await;
    rig.release("bad");
    pass(120).await;
    assert_eq!(rig.revision("prod"), other);
}

#[tokio::test(start_paused = true)]
async fn a_halted_file_that_is_renamed_or_moved_into_another_is_not_reverted() {
    const BAD: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: bad\ndata:\n  release: bad\n";
    let edited = BAD.replace("release: bad", "release: as bad");
    for (path, text) in
        [("web/10-bad.yaml", BAD), ("other/bad.yaml", &edited), ("web/all.yaml", &format!("# all\n{BAD}"))]
    {
        let rig = rig("soak: 30m", "").await;
        let commit = |from: &str, to: &str, text: &str| {
            rig.fleet.repository.commit("main", |files| {
                files.remove(&format!("cluster/manifests/{from}"));
                files.insert(format!("cluster/manifests/{to}"), text.to_owned());
            })
        };
        let bad = commit("none", "web/bad.yaml", BAD);
        pass(3).await;
        rig.order(Command::Halt, &bad, None).await.unwrap();
        commit("web/bad.yaml", path, text);
        pass(120).await;
        assert_eq!(rig.revision("prod"), rig.first, "{path}");
        rig.reach(&commit(path, "README.md", "Gone.")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_halted_file_that_is_split_among_files_with_the_same_usual_lines_is_not_reverted() {
    let map = |name: &str| format!("---\napiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\n");
    let rig = rig("soak: 30m", "").await;
    let commit = |contents: [&[&str]; 3]| {
        rig.fleet.repository.commit("main", |files| {
            for (file, names) in ["a", "b", "c"].into_iter().zip(contents) {
                let path = format!("cluster/manifests/web/{file}.yaml");
                files.remove(&path);
                files.extend((!names.is_empty()).then(|| (path, names.iter().map(|name| map(name)).collect())));
            }
        })
    };
    let good = commit([&["a"], &["b"], &[]]);
    rig.reach(&good).await;
    let bad = commit([&["a"], &["b"], &["bad", "worse"]]);
    pass(3).await;
    rig.order(Command::Halt, &bad, None).await.unwrap();
    commit([&["a", "bad"], &["b", "worse"], &[]]);
    pass(120).await;
    assert_eq!(rig.revision("prod"), good);
    rig.reach(&commit([&["a"], &["b"], &[]])).await;
}

#[tokio::test(start_paused = true)]
async fn a_rollback_that_is_given_again_goes_no_further_back_and_now_hurries_it() {
    let rig = rig("", "windows: ['Mon 00:00-02:00']").await;
    let good = rig.release("good");
    rig.reach(&good).await;
    pass(5).await;
    let bad = rig.release("bad");
    rig.reach(&bad).await;
    pass(120).await;
    send(&rig, Command::Rollback, rollback()).await.unwrap();
    for revision in [None, Some(bad)] {
        let again = Request { revision, ..rollback() };
        let refusal = send(&rig, Command::Rollback, again.clone()).await.unwrap_err();
        assert!(format!("{refusal:?}").contains("is rolled back already"), "{refusal:?}");
        send(&rig, Command::Rollback, Request { now: true, ..again }).await.unwrap();
        pass(10).await;
        assert_eq!(rig.revision("prod"), good);
    }
    send(&rig, Command::Rollback, Request { revision: Some(good), now: true, ..rollback() }).await.unwrap();
    pass(10).await;
    assert_eq!(rig.revision("prod"), rig.first);
}

#[tokio::test(start_paused = true)]
async fn a_revert_of_only_the_last_commit_of_a_push_is_not_enough_nor_does_a_rebase_shed_the_halt() {
    let rig = rig("soak: 30m", "").await;
    rig.release("bad");
    let last = typo_fix(&rig);
    pass(3).await;
    rig.order(Command::Halt, &last, None).await.unwrap();
    rig.fleet.repository.commit("main", |files| _ = files.remove("README.md"));
    pass(120).await;
    assert_eq!(rig.revision("prod"), rig.first);

    rig.fleet.repository.reset("main", &rig.first);
    rig.fleet.repository.commit("main", |files| _ = files.insert("NOTES.md".into(), String::new()));
    typo_fix(&rig);
    rig.release("bad");
    pass(120).await;
    assert_eq!(rig.revision("prod"), rig.first);
}

#[tokio::test(start_paused = true)]
async fn with_no_policy_and_no_test_cluster_production_tries_nothing() {
    let rig = Rig::fleet(&["prod"], |_| {}).await;
    halted(&rig).await;
    typo_fix(&rig);
    let before = rig.revision("prod");
    pass(60).await;
    assert_eq!(rig.revision("prod"), before);
}

#[tokio::test(start_paused = true)]
async fn the_advice_after_a_rollback_never_brings_the_bad_revision_back() {
    let rig = rig("soak: 30m", "").await;
    rig.reach(&rig.release("bad")).await;
    send(&rig, Command::Rollback, rollback()).await.unwrap();
    pass(5).await;
    assert!(!advice(&rig).contains('`'), "{}", advice(&rig));
    let fix = rig.release("fixed");
    pass(3).await;
    paste_advice(&rig).await;
    rig.until(minutes(60), |rig| rig.revision("prod") != rig.first).await;
    assert_eq!(rig.revision("prod"), fix);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_skips_what_was_ever_halted_unless_it_is_told_and_a_halt_stops_its_target() {
    let rig = rig("", "").await;
    let resumed = rig.release("bad");
    rig.reach(&resumed).await;
    pass(3).await;
    send(&rig, Command::Rollback, rollback()).await.unwrap();
    rig.order(Command::Resume, &resumed, None).await.unwrap();
    rig.reach(&resumed).await;
    let second = rig.image("ami-v2");
    for (to, expected) in [(None, &rig.first), (Some(resumed.clone()), &resumed)] {
        rig.reach(&second).await;
        pass(5).await;
        let order = send(&rig, Command::Rollback, Request { to, ..rollback() }).await.unwrap();
        assert!(order.to_string().contains(&format!("to {expected}")), "{order}");
        rig.order(Command::Halt, expected, None).await.unwrap();
        pass(60).await;
        assert_eq!((rig.revision("prod"), rig.view("prod").wait().unwrap().reason), (second.clone(), Reason::Halt));
        for revision in [expected, &second] {
            rig.order(Command::Resume, revision, None).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollback_says_what_still_holds_it_and_now_goes_past_that() {
    for now in [false, true] {
        let rig = rig("", "windows: ['Mon 00:00-02:00']").await;
        let bad = rig.release("bad");
        rig.reach(&bad).await;
        pass(120).await;
        let answer = send(&rig, Command::Rollback, Request { now, ..rollback() }).await.unwrap().to_string();
        pass(10).await;
        let notice = lock(&rig.fleet.notices).last().unwrap().text.lines().next().unwrap().to_owned();
        let says_so = answer.contains("not yet for prod: the maintenance window is closed until 2027-03-08");
        assert_eq!((says_so, rig.revision("prod") == bad, notice), (!now, !now, answer));
    }
}

#[tokio::test(start_paused = true)]
async fn a_routine_commit_does_not_preempt_an_override() {
    let rig = rig("", "windows: ['Mon 00:00-00:30']").await;
    let urgent = rig.image("ami-v2");
    rig.until_waiting("prod", Reason::Window).await;
    rig.order(Command::Override, &urgent, None).await.unwrap();
    pass(1).await;
    rig.release("routine");
    pass(60).await;
    assert_eq!((rig.revision("prod"), rig.view("prod").wait().unwrap().reason), (urgent, Reason::Window));
    rig.assert_clean();
}

/// Its orders had no origin, and no record of what came before.
async fn restart_from_format_1(rig: &mut Rig, order: &Order) {
    rig.daemon.kill().await;
    for bytes in lock(&rig.fleet.stored).values_mut() {
        let mut state: Value = serde_json::from_slice(bytes).unwrap();
        let mut order = serde_json::to_value(order).unwrap();
        order.as_object_mut().unwrap().retain(|key, _| key != "origin" && key != "before");
        (state["format"], state["orders"]) = (1.into(), vec![order].into());
        *bytes = serde_json::to_vec(&state).unwrap();
    }
    rig.restart().await;
}

#[tokio::test(start_paused = true)]
async fn a_halt_of_format_1_holds_later_commits_unless_production_had_gone_past_it() {
    for has_gone_past in [false, true] {
        let mut rig = rig("soak: 30m", "").await;
        let bad = halted(&rig).await;
        let halt = rig.daemon.snapshot().orders[0].clone();
        if has_gone_past {
            rig.order(Command::Resume, &bad, None).await.unwrap();
            rig.reach(&rig.release("fixed")).await;
            pass(5).await;
        }
        restart_from_format_1(&mut rig, &halt).await;
        let next = rig.release("next");
        pass(120).await;
        assert_eq!(rig.revision("prod") == next, has_gone_past);
    }
}
