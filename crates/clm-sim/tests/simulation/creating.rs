//! From `requested` to `ready`.

use clm_core::cluster::{Cluster, NodePool};
use clm_sim::aws::Target;
use clm_sim::sample;

use crate::support::{Rig, pool};

async fn requested(pools: Vec<NodePool>, image: &str) -> Rig {
    let cluster = Cluster { lifecycle_status: "requested".into(), ..sample::cluster("test", pools) };
    Rig::unborn(vec![cluster], &[("node_image", image)], |_| {}).await
}

async fn assert_recovers(rig: &Rig, machines: usize) {
    assert_eq!(rig.view("test").lifecycle_status, "requested");
    rig.reach(&rig.image("ami-v2")).await;
    assert_eq!(
        (rig.view("test").lifecycle_status.as_str(), rig.images()),
        ("ready", vec!["ami-v2".to_owned(); machines])
    );
    assert_eq!(rig.world.look(|state| (state.kube.nodes.len(), state.kube.objects.len())), (machines, 1));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_cannot_boot_fails_the_creation_with_the_reason_and_a_fix_finishes_it() {
    let rig = requested(vec![pool("workers", 3, 3, &[])], "ami-broken").await;
    crate::support::pass(1).await;
    assert!(rig.failure("test").await.contains("has not joined the cluster"));
    assert_recovers(&rig, 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_control_plane_that_never_came_up_is_replaced_without_its_api() {
    let rig = requested(vec![pool("master", 1, 1, &[]), pool("workers", 2, 2, &[])], "ami-broken").await;
    rig.world.edit(|state| state.chaos.api_down = true);
    crate::support::pass(1).await;
    assert!(rig.failure("test").await.contains("the API server is not ready"));
    let world = rig.world.clone();
    tokio::spawn(async move {
        world.until(|state| state.aws.instances().any(|(_, instance)| instance.target == Target::Healthy)).await;
        world.edit(|state| state.chaos.api_down = false);
    });
    assert_recovers(&rig, 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_only_seems_new_keeps_its_control_plane_while_its_api_is_down() {
    let mut rig =
        requested(vec![pool("master", 1, 1, &[]), pool("workers", 2, 2, &[])], "ami-v1").await.populated().await;
    rig.daemon.kill().await;
    rig.forget_versions();
    rig.world.edit(|state| state.chaos.api_down = true);
    rig.image("ami-v2");
    rig.restart().await;
    crate::support::pass(120).await;
    assert_eq!(rig.images(), ["ami-v1"; 3]);
}
