//! EKS clusters that others have made.

use std::time::Duration;

use clm_core::cluster::{Cluster, NodePool};
use clm_core::finding::Level;
use clm_core::waiting::Reason;
use clm_engine::update::plan::Depth;
use clm_sim::aws::eks::{Addon, Request};
use clm_sim::kube::App;
use clm_sim::{State, sample};

use crate::faults::crash_at_more_points_than;
use crate::planning::{command_for, plan};
use crate::support::{Rig, minutes, pass, pool};

fn listed(name: &str, profile: &str) -> NodePool {
    NodePool { profile: profile.to_owned(), ..pool(name, 0, 0, &[]) }
}

/// A cluster at 1.33, with the managed node groups `a` and `b`, and the self-managed pool `own`.
async fn start_with(prepare: impl FnOnce(&mut State)) -> Rig {
    let pools = vec![listed("a", "managed"), listed("b", "managed"), listed("own", "self-managed")];
    let cluster = Cluster { provider: "existing-eks".to_owned(), ..sample::cluster("test", pools) };
    let rig = Rig::unborn(vec![cluster], &[], |_| {}).await;
    rig.world.edit(|state| {
        let aws = &mut state.aws;
        aws.addon_versions = vec![
            ("coredns", "v1.11", 32..=33),
            ("coredns", "v1.12-degraded", 34..=34),
            ("coredns", "v1.12-failing", 34..=34),
            ("coredns", "v1.12", 33..=34),
            ("kube-proxy", "v1.33.0", 33..=35),
            ("kube-proxy", "v1.34.0", 34..=35),
            ("vpc-cni", "v1.19", 32..=35),
            ("vpc-cni", "v1.20", 32..=35),
        ];
        aws.add_node_group("test", "a", 33, 3, None);
        aws.add_node_group("test", "b", 33, 2, None);
        aws.add_group("test", "theirs", ("clm/pool", "own"), "ami-1.33.0-own", 2);
        let cluster = aws.eks_clusters.get_mut("test").unwrap();
        cluster.minor = 33;
        for (name, version) in [("coredns", "v1.11"), ("kube-proxy", "v1.33.0"), ("vpc-cni", "v1.19")] {
            cluster.addons.insert(name.to_owned(), Addon { version: version.to_owned(), ..Addon::default() });
        }
        prepare(state);
    });
    rig.populated().await
}

async fn start() -> Rig {
    start_with(|_| {}).await
}

fn set(rig: &Rig, items: &[(&str, &str)]) -> String {
    rig.fleet.repository.set(items)
}

fn upgrade(rig: &Rig) -> String {
    set(rig, &[("kubernetes_version", "'1.34'")])
}

/// What EKS has been asked for, in order.
fn updates(rig: &Rig) -> Vec<String> {
    let describe = |request: &Request| match request {
        Request::ControlPlane(minor) => format!("control plane {minor}"),
        Request::Addon(name, addon) => format!("{name} {}", addon.version),
        Request::NodeGroup(name, wanted) => format!("{name} {}", wanted.minor.unwrap_or_default()),
    };
    rig.world.look(|state| state.aws.eks_updates.iter().map(|update| describe(&update.request)).collect())
}

const UPGRADE: [&str; 5] = ["control plane 34", "coredns v1.12", "kube-proxy v1.34.0", "a 34", "b 34"];

#[track_caller]
fn assert_upgraded(rig: &Rig) {
    assert_eq!(updates(rig), UPGRADE);
    assert_eq!(rig.images().iter().filter(|image| image.starts_with("ami-1.34")).count(), 5);
    assert!(rig.world.look(|state| state.kube.records.keys().all(|name| !name.contains("node-group"))));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn the_control_plane_goes_first_then_the_add_ons_and_then_one_node_group_after_another() {
    let mut rig = start().await;
    assert_eq!(updates(&rig), [""; 0]);
    let commit = upgrade(&rig);
    let planned = plan(&mut rig, commit.clone(), Depth::ChangeSets).await;
    assert_eq!(planned.upgrades.len(), 3, "{planned:?}");
    assert_eq!(Vec::from_iter(planned.pools.iter().map(|pool| (pool.name.as_str(), pool.nodes))), [("a", 3), ("b", 2)]);
    assert_eq!(updates(&rig), [""; 0]);

    rig.restart().await;
    rig.until_state(|state| state.aws.eks_updates.len() == 5).await;
    assert_eq!(rig.world.look(|state| state.aws.eks_status("test", "a")), "ACTIVE");
    rig.reach(&commit).await;
    assert_upgraded(&rig);
    let again = plan(&mut rig, commit, Depth::ChangeSets).await;
    assert!(again.is_empty(), "{again:?}");
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_survives_a_crash_before_and_after_every_change_and_asks_for_nothing_twice() {
    crash_at_more_points_than(15, start, upgrade, assert_upgraded).await;
}

#[tokio::test(start_paused = true)]
async fn a_node_group_that_lags_catches_up_before_the_control_plane_moves() {
    let lags = |state: &mut State| {
        state.aws.add_node_group("test", "b", 32, 2, None);
        state.aws.add_node_group("test", "unlisted", 32, 0, None);
    };
    let rig = start_with(lags).await;
    let commit = upgrade(&rig);
    let failure = rig.failure("test").await;
    assert!(failure.contains("Node group unlisted is at 1.32") && updates(&rig).is_empty(), "{failure}");
    rig.fleet.edit("test", |cluster| cluster.node_pools.push(listed("unlisted", "managed")));
    rig.reach(&commit).await;
    assert_eq!(updates(&rig), [&["b 33", "unlisted 33"], &UPGRADE[..], &["unlisted 34"]].concat());
}

#[tokio::test(start_paused = true)]
async fn what_cannot_work_is_refused_before_the_first_change() {
    let cases: [(&[(&str, &str)], &str); 8] = [
        (&[("kubernetes_version", "'1.35'")], "would skip a minor version"),
        (&[("kubernetes_version", "'1.32'")], "would be a downgrade"),
        (&[("eks_addon_kube_proxy", "v1.35.0")], "set eks_addon_kube_proxy to one of v1.34.0, v1.33.0"),
        (&[("eks_addon_coredns", "keep")], "coredns is at v1.11, which is not for Kubernetes 1.34"),
        (&[("ami_release_version", "1.34.0-2027010")], "is no release for Kubernetes 1.34"),
        (&[("ami_release_version", "1.33.0-20270202")], "is no release for Kubernetes 1.34"),
        (&[("launch_template_version", "'2'")], "node group a has no launch template"),
        (&[("node_group", "aa")], "has no node group \"aa\""),
    ];
    for (items, words) in cases {
        let rig = start().await;
        set(&rig, &[&[("kubernetes_version", "'1.34'")], items].concat());
        let failure = rig.failure("test").await;
        assert!(failure.contains(words) && updates(&rig).is_empty(), "{failure}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_revert_across_a_version_is_refused_until_a_waiver_leaves_the_versions_as_they_are() {
    let rig = start().await;
    rig.reach(&upgrade(&rig)).await;
    let revert = set(&rig, &[("kubernetes_version", "'1.33'"), ("ami_release_version", "1.33.0-20270101")]);
    assert!(rig.failure("test").await.contains("as in version:kube-apiserver"));
    rig.set_item("test", "check_waivers", "version");
    rig.reach(&revert).await;
    assert_upgraded(&rig);
}

#[tokio::test(start_paused = true)]
async fn an_add_on_that_fails_or_is_degraded_stops_the_upgrade_before_the_nodes_also_when_it_is_tried_again() {
    for (version, words) in [("v1.12-failing", "ConfigurationConflict"), ("v1.12-degraded", "coredns is DEGRADED")] {
        let rig = start().await;
        set(&rig, &[("kubernetes_version", "'1.34'"), ("eks_addon_coredns", version)]);
        assert!(rig.failure("test").await.contains(words));
        pass(120).await;
        assert!(rig.failure("test").await.contains(words));
        assert!(rig.images().iter().all(|image| image.starts_with("ami-1.33")));
        rig.reach(&set(&rig, &[("eks_addon_coredns", "v1.12")])).await;
        assert!(updates(&rig).ends_with(&["a 34".to_owned(), "b 34".to_owned()]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_that_would_block_is_named_and_eks_is_not_asked() {
    let rig = start().await;
    rig.world.edit(|state| state.kube.protect("web", 0));
    let commit = set(&rig, &[("ami_release_version", "1.33.0-20270202")]);
    rig.until_waiting("test", Reason::Drain).await;
    let failure = rig.failure("test").await;
    assert!(failure.contains("pod default/web") && failure.contains("budget default/web can never"), "{failure}");
    assert_eq!(updates(&rig), [""; 0]);
    rig.world.edit(|state| state.kube.protect("web", 1));
    rig.reach(&commit).await;
    assert_eq!(updates(&rig), ["a 33", "b 33"]);
}

#[tokio::test(start_paused = true)]
async fn the_pod_that_holds_up_eks_is_named_while_it_does_and_when_eks_gives_up() {
    let rig = start().await;
    set(&rig, &[("ami_release_version", "1.33.0-20270202")]);
    rig.until_state(|state| !state.aws.eks_updates.is_empty()).await;
    rig.world.edit(|state| state.kube.protect("web", 0));
    let names_pod = |rig: &Rig| rig.view("test").wait().is_some_and(|wait| wait.detail.contains("pod default/web"));
    rig.until(minutes(10), names_pod).await;
    let failure = rig.failure("test").await;
    assert!(failure.contains("PodEvictionFailure") && failure.contains("cannot evict pod default/web"), "{failure}");
    assert_eq!(updates(&rig), ["a 33"]);
}

/// With no budget, EKS reports a success whatever becomes of the pods.
#[tokio::test(start_paused = true)]
async fn an_image_that_runs_no_pods_stops_at_the_first_group_whatever_eks_says_and_through_a_restart() {
    for defect in ["no-apps", "no-pods"] {
        let mut rig = start().await;
        rig.world.edit(|state| {
            state.kube.rules.clear();
            state.kube.apps.insert("more".into(), App::new("more", "ReplicaSet", 30));
        });
        pass(1).await;
        set(&rig, &[("ami_release_version", &format!("1.33.0-{defect}-20270202"))]);
        rig.until_state(|state| state.aws.eks_updates.iter().any(|update| update.outcome == Some(Ok(())))).await;
        rig.restart().await;
        pass(1).await;
        let failure = rig.failure("test").await;
        assert!(failure.contains("pod default/") && failure.contains("needs a later configuration"), "{failure}");

        let typo = rig.release("a later commit");
        pass(180).await;
        assert!(!rig.daemon.is_at(&typo) && updates(&rig) == ["a 33"]);
        rig.reach(&set(&rig, &[("ami_release_version", "1.33.0-20270303")])).await;
        assert_eq!(updates(&rig), ["a 33", "a 33", "b 33"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_custom_image_changes_with_its_launch_template_alone() {
    let rig = start_with(|state| state.aws.add_node_group("test", "b", 33, 2, Some("ami-custom"))).await;
    rig.reach(&upgrade(&rig)).await;
    assert_eq!(updates(&rig), UPGRADE[..4]);
    rig.world.edit(|state| state.aws.add_template_version("lt-of-b", "ami-later"));
    rig.fleet.edit("test", |it| it.node_pools[1].config_items.extend([("launch_template_version".into(), "2".into())]));
    rig.until(minutes(60), |rig| rig.images().iter().filter(|image| *image == "ami-later").count() == 2).await;
}

fn change_template(rig: &Rig, image: &str) {
    rig.world
        .edit(|state| state.aws.group("theirs").unwrap().template = state.aws.add_template_version("lt-theirs", image));
}

fn own_images(state: &State) -> Vec<&str> {
    state.aws.groups["theirs"].instances.iter().map(|instance| instance.image.as_str()).collect()
}

#[tokio::test(start_paused = true)]
async fn an_adopted_group_is_rolled_when_anyone_changes_its_template_and_a_bad_image_leaves_it_whole() {
    let rig = start_with(|state| state.aws.add_group("test", "untagged", ("team", "x"), "ami-untagged", 1)).await;
    rig.world.edit(|state| {
        state.aws.group("untagged").unwrap().template = state.aws.add_template_version("lt-untagged", "ami-2")
    });
    change_template(&rig, "ami-no-apps");
    assert!(rig.failure("test").await.contains("node pool own"));
    assert_eq!(rig.world.look(|state| own_images(state).join(" ")), "ami-1.33.0-own ami-1.33.0-own");

    change_template(&rig, "ami-good");
    rig.until_state(|state| own_images(state) == ["ami-good"; 2]).await;
    rig.reach(&rig.first).await;
    rig.assert_clean();
    assert!(rig.images().contains(&"ami-untagged".to_owned()) && updates(&rig).is_empty());
}

#[tokio::test(start_paused = true)]
async fn nothing_is_deleted_when_a_pool_leaves_the_registry_or_the_cluster_is_decommissioned() {
    let rig = start().await;
    let before = rig.world.look(|state| state.aws.contents());
    rig.fleet.edit("test", |cluster| cluster.node_pools.clear());
    pass(60).await;
    rig.reach(&rig.first).await;
    rig.fleet.edit("test", |cluster| cluster.lifecycle_status = "decommission-requested".to_owned());
    rig.until(minutes(60), |rig| rig.daemon.cluster("test").is_none()).await;
    assert_eq!(rig.world.look(|state| (state.aws.contents(), state.aws.eks_clusters.len())), (before, 1));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_leaves_the_registry_during_its_roll_is_released() {
    let rig = start().await;
    change_template(&rig, "ami-good");
    rig.world.edit(|state| state.kube.protect("web", 0));
    rig.until_state(|state| crate::support::cordoned(state) > 0).await;
    rig.fleet.edit("test", |cluster| drop(cluster.node_pools.pop()));
    rig.until_state(|state| crate::support::cordoned(state) == 0 && state.aws.groups["theirs"].suspended.is_empty())
        .await;
    rig.reach(&rig.first).await;
    assert_eq!(rig.world.look(|state| (own_images(state).len(), state.violations.len())), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stack_with_an_add_on_that_does_not_fit_is_refused_before_its_control_plane_moves() {
    for provider in ["eks", "zalando-eks"] {
        upgrade_through_stack(provider).await;
    }
}

async fn upgrade_through_stack(provider: &str) {
    let cluster = Cluster {
        provider: provider.into(),
        lifecycle_status: "requested".into(),
        ..sample::cluster("test", Vec::new())
    };
    let rig =
        Rig::unborn(vec![cluster], &[("kubernetes_version", "'1.34'"), ("proxy", "v1.34.0-eksbuild.1")], |_| {}).await;
    let resources = "  Plane: {Type: AWS::EKS::Cluster, Properties: {Name: test, Version: '{{ .Cluster.ConfigItems.kubernetes_version }}'} }
  Proxy:
    Type: AWS::EKS::Addon
    Properties: {ClusterName: !Ref Plane, AddonName: kube-proxy, AddonVersion: {{ .Cluster.ConfigItems.proxy }} }
Outputs:";
    let first = rig.fleet.repository.commit("main", |files| {
        files.insert("cluster/cluster.yaml".into(), files["cluster/cluster.yaml"].replace("Outputs:", resources));
    });
    rig.world.edit(|state| state.aws.addon_versions.push(("kube-proxy", "v1.35.0-eksbuild.7", 35..=35)));
    rig.reach(&first).await;
    let minor = || rig.world.look(|state| state.aws.eks_clusters["test"].minor);
    set(&rig, &[("kubernetes_version", "'1.35'"), ("proxy", "v1.35.0-eksbuild.99")]);
    let problem = rig.failure("test").await;
    assert!(problem.contains("does not offer for Kubernetes 1.35") && problem.contains("eksbuild.7"), "{problem}");
    assert_eq!(minor(), 34);
    rig.reach(&set(&rig, &[("proxy", "v1.35.0-eksbuild.7")])).await;
    set(&rig, &[("kubernetes_version", "'1.34'")]);
    assert!(rig.failure("test").await.contains("as in version:kube-apiserver") && minor() == 35);
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_an_update_that_eks_is_making_is_followed_whatever_the_check_would_find() {
    let mut rig = start().await;
    let commit = upgrade(&rig);
    rig.until_state(|state| state.aws.eks_status("test", "a") == "UPDATING").await;
    rig.world.edit(|state| state.kube.protect("web", 0));
    rig.restart().await;
    pass(8).await;
    let view = rig.view("test");
    assert!(view.status.problems.is_empty() && view.to_string().contains("default/web"), "{view}");
    rig.world.edit(|state| state.kube.protect("web", 1));
    rig.reach(&commit).await;
    assert_upgraded(&rig);
}

#[tokio::test(start_paused = true)]
async fn an_outage_at_any_point_of_a_check_is_never_told_as_something_that_blocks() {
    let mut rig = start().await;
    rig.daemon.kill().await;
    let provisioner = rig.fleet.provisioner(rig.options.clone());
    let mut unchecked = Vec::new();
    // A call takes 10 ms.
    for calls in 0..40 {
        let (task, request) = command_for(&rig, rig.first.clone());
        let outage = async {
            tokio::time::sleep(Duration::from_millis(10 * calls)).await;
            rig.world.edit(|state| state.chaos.credentials_expired = true);
        };
        let (report, ()) = tokio::join!(provisioner.check(&task, &request, None), outage);
        rig.world.edit(|state| state.chaos.credentials_expired = false);
        for finding in report.unwrap_or_default().findings {
            assert_ne!(finding.level, Level::Blocks, "after {calls} calls: {finding}");
            if finding.level == Level::Unknown {
                unchecked.push(finding.check);
            }
        }
    }
    assert!(unchecked.contains(&"pool"), "{unchecked:?}");
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_does_not_fit_blocks_the_check_and_has_no_part_in_a_clean_up() {
    let mut rig = start().await;
    rig.daemon.kill().await;
    rig.set_item("test", "pool_backend", "plugin");
    let provisioner = rig.fleet.provisioner(rig.options.clone());
    let (task, request) = command_for(&rig, rig.first.clone());
    let findings = provisioner.check(&task, &request, None).await.unwrap().findings;
    assert_eq!((findings[0].check, findings[0].level), ("pool", Level::Blocks), "{findings:?}");
    assert_eq!(provisioner.clean_up(&task, &request).await, Ok(()));
}
