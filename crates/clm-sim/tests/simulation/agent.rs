//! The strategy `clc`, with `clm-agent`.

use std::sync::Arc;

use clm_core::marks;
use clm_engine::ports::ClusterApi;
use clm_engine::{Task, agent};
use clm_sim::kube::App;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::faults::crash_everywhere;
use crate::support::{Rig, minutes, pass, pool};

fn install(rig: &Rig) {
    let deployment = json!({"metadata": {"labels": {"application": "clm-agent", "component": "replace"}}});
    rig.world.edit(|state| {
        state.kube.objects.insert(("Deployment".into(), "kube-system".into(), "agent".into()), deployment)
    });
}

/// A crash ends it as it does the controller, and another takes its place.
fn start(rig: &Rig) -> tokio::task::AbortHandle {
    let (world, clock) = (rig.world.clone(), rig.fleet.clock);
    tokio::spawn(async move {
        let (api, task): (Arc<dyn ClusterApi>, _) =
            (Arc::new(world.clone()), Task::new(clock, CancellationToken::new(), Arc::new(())));
        world.look(|state| state.chaos.crashed.clone()).run_until_cancelled(agent::replace(&api, &world, &task)).await;
        agent::replace(&api, &world, &task).await;
    })
    .abort_handle()
}

fn old_nodes(rig: &Rig) -> usize {
    rig.images().iter().filter(|image| *image == "ami-v1").count()
}

pub async fn rig(pools: &[(&str, &str)]) -> Rig {
    let rig =
        Rig::one(pools.iter().map(|(name, strategy)| pool(name, 2, 4, &[("update_strategy", strategy)])).collect())
            .await;
    install(&rig);
    start(&rig);
    rig
}

#[tokio::test(start_paused = true)]
async fn the_agent_ends_every_old_node_of_its_pool_and_none_of_another() {
    let rig = rig(&[("a", "clc"), ("b", "rolling")]).await;
    rig.roll("ami-v2").await;
    let ended = rig.world.look(|state| state.ended.iter().map(|(_, ended)| ended.cause).collect::<Vec<_>>());
    assert_eq!(ended, ["clm", "clm", "clm-agent", "clm-agent"]);
}

#[tokio::test(start_paused = true)]
async fn beside_an_image_that_never_boots_it_touches_no_node_that_is_pending() {
    for strategy in ["rolling", "clc"] {
        let rig = rig(&[("a", strategy)]).await;
        rig.image("ami-broken");
        rig.until_state(|state| {
            state
                .kube
                .nodes
                .values()
                .all(|node| node.labels.get(marks::STATUS_LABEL).is_some_and(|it| it == marks::TAINT))
        })
        .await;
        pass(300).await;
        assert_eq!((rig.times("evict"), rig.times("agent")), (vec![], vec![]));
        assert_eq!(old_nodes(&rig), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_of_both_before_and_after_every_change_changes_nothing() {
    let check = |rig: &Rig| assert_eq!((rig.images(), rig.sizes()), (vec!["ami-v2".to_owned(); 2], vec![(2, 2, 4)]));
    crash_everywhere(async || rig(&[("a", "clc")]).await, |rig| rig.image("ami-v2"), check).await;
}

#[tokio::test(start_paused = true)]
async fn its_blockers_are_shown_and_a_block_takes_the_grant_back() {
    let rig = rig(&[("a", "clc")]).await;
    rig.world.edit(|state| {
        state.kube.apps.insert("db".into(), App::new("db", "StatefulSet", 2));
        state.kube.protect("db", 0);
    });
    rig.image("ami-v2");
    rig.until(minutes(60), |rig| rig.view("test").wait().is_some_and(|wait| wait.detail.contains("budget default/db")))
        .await;
    rig.set_item("test", "cluster_update_block", "");
    pass(5).await;
    rig.world.edit(|state| state.kube.protect("db", 1));
    pass(60).await;
    assert!(rig.world.look(|state| state.leftovers().iter().all(|left| !left.starts_with("Node"))));
    assert_eq!(old_nodes(&rig), 2);
    assert!(
        rig.world.look(|state| state.kube.evictions.iter().all(|(pod, granted)| !granted || !pod.starts_with("db")))
    );
}

#[tokio::test(start_paused = true)]
async fn no_node_is_granted_outside_the_window() {
    let rig = rig(&[("a", "clc")]).await;
    rig.set_item("test", "maintenance_window", "Mon 10:00-14:00");
    pass(2).await;
    rig.roll("ami-v2").await;
    assert!(rig.times(marks::GRANT)[0] > "2027-03-01T10:00:00Z".parse().unwrap());
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_does_not_run_fails_the_update_by_name() {
    let rig = Rig::workers(2, 2, &[("update_strategy", "clc")]).await;
    install(&rig);
    rig.image("ami-v2");
    assert!(rig.failure("test").await.contains("clm-agent does not report"));
    assert_eq!(old_nodes(&rig), 2);
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_spot_takes_before_the_agent_does_repays_no_surge() {
    let rig = Rig::one(vec![pool("a", 2, 4, &[("update_strategy", "clc")])]).await;
    install(&rig);
    let agent = start(&rig);
    let commit = rig.image("ami-v2");
    let meant = |state: &clm_sim::State| {
        let ledger = state.aws.groups.values().next()?.tags.get("clm/ledger")?;
        ledger.split(' ').find_map(|field| field.strip_prefix("repay=")).map(str::to_owned)
    };
    rig.world.until(|state| meant(state).is_some()).await;
    agent.abort();
    let victim = rig.world.look(meant).unwrap();
    rig.world.edit(|state| state.aws.terminate(&victim, false, clm_sim::SPOT)).unwrap();
    pass(1).await;
    start(&rig);
    rig.reach(&commit).await;
    assert_eq!(rig.sizes(), [(2, 2, 4)]);
}
