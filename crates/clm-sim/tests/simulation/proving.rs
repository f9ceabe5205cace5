//! A new node must prove that it runs pods, in every kind of pool.

use std::collections::BTreeSet;

use clm_core::waiting::Reason;
use clm_engine::status::Ending;
use clm_sim::State;
use clm_sim::kube::Defect;

use crate::scene::add;
use crate::support::{Rig, cordoned, minutes, pass, pool};
use crate::{agent, karpenter, machines};

/// Images whose nodes turn Ready, each with words of the failure that it causes.
const BAD_IMAGES: [(&str, &str); 3] =
    [("ami-no-pods", "ContainerCreating"), ("ami-no-apps", "is not Ready"), ("ami-tainted", "")];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Group,
    WideGroup,
    GroupWithNoSurge,
    Agent,
    PluginBySurge,
    PluginInPlace,
}

/// Besides `web` and the DaemonSet, it runs two workloads with no budget.
async fn rig(kind: Kind) -> Rig {
    let rig = match kind {
        Kind::Group => Rig::workers(3, 3, &[]).await,
        Kind::WideGroup => Rig::workers(3, 3, &[("max_surge", "100%"), ("drain_surge", "true")]).await,
        Kind::GroupWithNoSurge => Rig::workers(3, 3, &[("max_surge", "0"), ("max_unavailable", "2")]).await,
        Kind::Agent => agent::rig(&[("a", "clc")]).await,
        Kind::PluginBySurge => machines::external(true, vec![pool("a", 3, 3, &[])]).await,
        Kind::PluginInPlace => machines::external(false, vec![pool("a", 3, 3, &[("max_unavailable", "2")])]).await,
    };
    rig.world.edit(|state| {
        add(&mut state.kube, "pair", "Deployment", 2, None);
        add(&mut state.kube, "single", "Deployment", 1, None);
    });
    pass(1).await;
    rig
}

fn good_nodes(state: &State) -> BTreeSet<String> {
    let in_service = state.kube.nodes.values().filter(|node| node.is_ready() && !node.unschedulable);
    in_service.map(|node| node.name.clone()).filter(|name| !state.kube.defects.contains_key(name)).collect()
}

/// The workloads that lack a Ready pod.
fn short(state: &State) -> Vec<String> {
    let apps = state
        .kube
        .apps
        .iter()
        .filter(|(name, app)| state.kube.of(name).filter(|pod| pod.is_serving()).count() < app.replicas);
    apps.map(|(name, _)| name.clone()).collect()
}

async fn bad_images_are_turned_back(kind: Kind) {
    let risked = usize::from(matches!(kind, Kind::GroupWithNoSurge | Kind::PluginInPlace));
    for (image, symptom) in BAD_IMAGES {
        println!("{image}");
        let rig = rig(kind).await;
        let before = rig.world.look(good_nodes);
        rig.image(image);
        let problem = rig.failure("test").await;
        assert!(problem.contains(symptom) && problem.contains("pod default/"), "{problem}");
        pass(1).await;
        assert_eq!(rig.world.look(short), [""; 0]);

        // Each retry takes a pod down again, so there is none for a while. They cost no further node.
        pass(25).await;
        assert!(rig.view("test").update.is_none());
        pass(180).await;
        rig.failure("test").await;
        let after = rig.world.look(good_nodes);
        assert!(after.is_subset(&before) && after.len() + risked == before.len(), "{before:?} {after:?}");
        assert!(rig.world.look(|state| state.kube.defects.len() <= risked && cordoned(state) <= risked));

        rig.reach(&rig.image("ami-v3")).await;
        assert_eq!(rig.world.look(|state| (good_nodes(state).len(), short(state))), (before.len(), vec![]));
        rig.assert_clean();
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_image_costs_a_group_no_node() {
    bad_images_are_turned_back(Kind::Group).await;
}

#[tokio::test(start_paused = true)]
async fn nor_does_it_with_a_wide_surge() {
    bad_images_are_turned_back(Kind::WideGroup).await;
}

#[tokio::test(start_paused = true)]
async fn nor_with_the_agent() {
    bad_images_are_turned_back(Kind::Agent).await;
}

#[tokio::test(start_paused = true)]
async fn nor_with_a_plugin_that_surges() {
    bad_images_are_turned_back(Kind::PluginBySurge).await;
}

#[tokio::test(start_paused = true)]
async fn it_costs_one_node_with_no_surge() {
    bad_images_are_turned_back(Kind::GroupWithNoSurge).await;
}

#[tokio::test(start_paused = true)]
async fn it_costs_one_node_in_place() {
    bad_images_are_turned_back(Kind::PluginInPlace).await;
}

#[tokio::test(start_paused = true)]
async fn a_bad_image_costs_karpenter_no_node() {
    let rig = karpenter::rig(&[]).await;
    let before = rig.world.look(good_nodes);
    rig.world.edit(|state| {
        state.aws.launch_templates.get_mut("burst").unwrap()[1]["ImageId"] = "ami-no-apps".into();
        // Karpenter launches a machine for a pod that no node takes.
        state.aws.group("burst").unwrap().max = 4;
        state.kube.edit_node(&before.first().unwrap().clone(), |node| node.unschedulable = true);
    });
    let before = rig.world.look(good_nodes);
    rig.image("ami-no-apps");
    rig.until_state(|state| state.kube.pods.iter().any(|pod| pod.node.is_empty())).await;
    rig.world.edit(|state| state.aws.group("burst").unwrap().desired = 4);
    assert!(rig.failure("test").await.contains("is not Ready"));
    pass(1).await;
    assert_eq!(rig.world.look(|state| (good_nodes(state), short(state))), (before, vec![]));
}

#[tokio::test(start_paused = true)]
async fn the_reverted_image_rolls_with_no_help_and_replaces_no_node() {
    let rig = rig(Kind::Group).await;
    let before = rig.world.look(good_nodes);
    rig.image("ami-no-apps");
    rig.failure("test").await;
    rig.roll("ami-v1").await;
    assert_eq!(rig.world.look(good_nodes), before);
}

#[tokio::test(start_paused = true)]
async fn a_commit_during_the_proof_brings_the_probe_back_at_once() {
    for kind in [Kind::Group, Kind::GroupWithNoSurge, Kind::Agent, Kind::PluginBySurge, Kind::PluginInPlace] {
        for image in ["ami-v1", "ami-v3"] {
            println!("{kind:?}, {image}");
            let rig = rig(kind).await;
            rig.world.edit(|state| ["web", "pair"].map(|name| state.kube.apps.get_mut(name).unwrap().replicas = 0));
            rig.image("ami-no-apps");
            rig.until_state(|state| state.kube.of("single").any(|pod| state.kube.defects.contains_key(&pod.node)))
                .await;
            let (before, commit) = (rig.world.look(|state| state.ended.len()), rig.image(image));
            rig.until(minutes(4), |rig| rig.world.look(short).is_empty()).await;
            rig.reach(&commit).await;
            let ended = rig.world.look(|state| state.ended[before..].to_vec());
            assert!(image != "ami-v1" || ended.iter().all(|(_, it)| it.instance.image != image), "{ended:?}");
            assert!(rig.view("test").history.iter().all(|update| update.outcome != Ending::Failed));
            rig.assert_clean();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_stuck_on_the_new_node_of_another_pool_is_brought_back_too() {
    let rig = Rig::one(vec![pool("a", 2, 2, &[]), pool("b", 1, 1, &[])]).await;
    rig.image("ami-no-apps");
    rig.failure("test").await;
    pass(2).await;
    assert_eq!(rig.world.look(short), [""; 0]);
    rig.reach(&rig.image("ami-v3")).await;
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn no_pod_moves_before_the_daemon_sets_run_and_then_only_one_that_has_siblings() {
    for (image, moved) in [("ami-no-pods", &[][..]), ("ami-no-apps", &["web"])] {
        let rig = rig(Kind::Group).await;
        rig.image(image);
        rig.until_waiting("test", Reason::Proof).await;
        pass(4).await;
        let evictions = rig.world.look(|state| state.kube.evictions.clone());
        assert_eq!(evictions.iter().map(|(pod, _)| &pod[..3]).collect::<Vec<_>>(), moved, "{image}");
    }
}

#[tokio::test(start_paused = true)]
async fn with_only_single_replicas_one_is_moved_and_with_no_pods_the_daemon_sets_decide() {
    let rig = rig(Kind::Group).await;
    rig.world.edit(|state| ["web", "pair"].map(|name| state.kube.apps.get_mut(name).unwrap().replicas = 0));
    pass(1).await;
    rig.image("ami-no-apps");
    assert!(rig.failure("test").await.contains("default/single-"));

    rig.world.edit(|state| state.kube.apps.get_mut("single").unwrap().replicas = 0);
    rig.image("ami-no-pods");
    pass(2).await;
    assert!(rig.failure("test").await.contains("default/agent-"));
    rig.roll("ami-no-apps-2").await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_was_unhealthy_before_does_not_count() {
    let rig = rig(Kind::Group).await;
    rig.world.edit(|state| {
        add(&mut state.kube, "sick", "Deployment", 2, None).crashes = true;
        add(&mut state.kube, "sick-agent", "DaemonSet", 0, None).crashes = true;
    });
    pass(10).await;
    rig.roll("ami-v2").await;
    assert!(rig.view("test").history.iter().all(|update| update.outcome == Ending::Succeeded));
}

#[tokio::test(start_paused = true)]
async fn an_update_does_not_succeed_while_a_pod_of_its_last_wave_cannot_run() {
    let rig = rig(Kind::Group).await;
    let commit = rig.image("ami-v2");
    rig.until(minutes(60), |rig| rig.images().iter().filter(|image| *image == "ami-v1").count() == 1).await;
    rig.world.edit(|state| state.kube.apps.get_mut("web").unwrap().crashes = true);
    rig.world.edit(|state| state.kube.protect("web", 6));
    assert!(rig.failure("test").await.contains("CrashLoopBackOff"));
    pass(120).await;
    assert!(!rig.daemon.is_at(&commit));

    rig.world.edit(|state| {
        state.kube.apps.get_mut("web").unwrap().crashes = false;
        state.kube.pods.retain(|pod| !pod.failing);
    });
    rig.reach(&commit).await;
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_bad_image_costs_no_node_whenever_the_process_dies() {
    for point in 0.. {
        let mut rig = rig(Kind::Group).await;
        let before = rig.world.look(good_nodes);
        let crashed = rig.world.edit(|state| {
            state.chaos.crash_at = Some((point / 2, point % 2 == 1));
            state.chaos.crashed.clone()
        });
        rig.image("ami-no-apps");
        if crashed.run_until_cancelled(rig.failure("test")).await.is_some() {
            return assert!(point > 30, "only {point} moments were tried");
        }
        println!("crash at {point}");
        rig.restart().await;
        pass(1).await;
        rig.failure("test").await;
        pass(1).await;
        let has_bad_node = |state: &State| state.kube.defects.values().any(|defect| *defect == Defect::NoApps);
        let found = rig.world.look(|state| (good_nodes(state), short(state), has_bad_node(state)));
        assert_eq!(found, (before, vec![], false));
        rig.roll("ami-v3").await;
    }
}
