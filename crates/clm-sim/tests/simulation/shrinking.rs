//! Shrinking and removing pools.

use clm_core::waiting::Reason;

use crate::rolling::{THREE_ZONES, pin};
use crate::support::{Rig, cordoned, minutes, pass, pool};

#[tokio::test(start_paused = true)]
async fn lowering_the_maximum_from_twelve_to_five_drains_seven_nodes_first() {
    let rig = Rig::workers(2, 12, &[THREE_ZONES]).await;
    rig.world.edit(|state| state.aws.pool("workers").unwrap().desired = 12);
    pass(3).await;
    rig.world.edit(|state| state.kube.apps.get_mut("web").unwrap().replicas = 30);
    pass(1).await;
    rig.fleet.edit("test", |cluster| cluster.node_pools[0].max_size = 5);
    rig.reach(&rig.first).await;
    assert_eq!((rig.sizes(), rig.times("Terminate").len()), (vec![(2, 5, 5)], 7));
    assert!(rig.times("Terminate").last() < rig.times("Execute").first());
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_leaves_the_registry_is_kept_for_some_polls_and_then_drained() {
    let rig = Rig::one(vec![pool("keep", 2, 2, &[]), pool("old", 4, 4, &[])]).await;
    let leave = || rig.fleet.edit("test", |cluster| cluster.node_pools.truncate(1));
    leave();
    rig.until_waiting("test", Reason::PoolRemoval).await;
    rig.fleet.edit("test", |cluster| cluster.node_pools.push(pool("old", 4, 4, &[])));
    pass(30).await;
    assert!(rig.times("").is_empty() && rig.daemon.is_at(&rig.first));

    let start = rig.now();
    leave();
    rig.until_state(|state| cordoned(state) > 0).await;
    assert!(rig.now() >= start + minutes(3));
    assert!(
        rig.world.look(|state| state
            .kube
            .nodes
            .values()
            .all(|node| node.taints.is_empty() == (node.labels["pool"] == "keep")))
    );
    rig.reach(&rig.first).await;
    assert_eq!(
        (rig.sizes(), rig.world.look(|state| state.aws.stack("nodepool-old-test").is_err())),
        (vec![(2, 2, 2)], true)
    );
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_removal_that_is_blocked_ends_at_the_deadline_and_deletes_nothing() {
    let rig = Rig::one(vec![pool("old", 2, 2, &[])]).await;
    pin(&rig).await;
    rig.fleet.edit("test", |cluster| cluster.node_pools = vec![pool("new", 2, 2, &[])]);
    rig.set_item("test", "drain_timeout", "1h");
    assert!(rig.failure("test").await.contains("default/db-0"));
    assert!(rig.world.look(|state| state.aws.stack("nodepool-old-test").is_ok()
        && cordoned(state) == 0
        && state.violations.is_empty()));
}

#[tokio::test(start_paused = true)]
async fn a_shrink_terminates_nothing_if_no_machine_can_be_matched_to_a_node() {
    let rig = Rig::workers(3, 3, &[]).await;
    pass(60).await;
    rig.world.edit(|state| state.kube.nodes.values_mut().for_each(|node| node.provider_id.clear()));
    rig.fleet.edit("test", |cluster| cluster.node_pools = vec![pool("workers", 1, 1, &[])]);
    assert!(rig.failure("test").await.contains("has not joined"));
    assert_eq!(rig.images().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_pool_whose_machines_never_joined_can_be_removed() {
    let rig = Rig::workers(1, 1, &[]).await;
    rig.fleet.edit("test", |cluster| cluster.node_pools.push(pool("bad", 2, 2, &[("node_image", "ami-broken")])));
    rig.failure("test").await;
    rig.fleet.edit("test", |cluster| cluster.node_pools.truncate(1));
    rig.reach(&rig.first).await;
    assert_eq!(rig.images(), ["ami-v1"]);
}
