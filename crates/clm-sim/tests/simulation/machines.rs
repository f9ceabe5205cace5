//! Pools whose machines a plugin runs.

use clm_core::cluster::{Cluster, NodePool};
use clm_core::node::Readiness;
use clm_core::roll::machines::PluginMachine;
use clm_core::waiting::Reason;
use clm_engine::status::Ending;
use clm_sim::kube::App;
use clm_sim::sample;

use crate::faults::crash_everywhere;
use crate::support::{Rig, cordoned, minutes, pass, pool};

pub async fn external(surges: bool, pools: Vec<NodePool>) -> Rig {
    requested(surges, pools, "ami-v1").await.populated().await
}

async fn requested(surges: bool, pools: Vec<NodePool>, image: &str) -> Rig {
    let config_items = [("plugin".to_owned(), "any".to_owned())].into();
    let cluster = Cluster {
        provider: "external".into(),
        lifecycle_status: "requested".into(),
        config_items,
        ..sample::cluster("test", pools.clone())
    };
    let rig = Rig::unborn(vec![cluster], &[("node_image", image)], |_| {}).await;
    rig.world.edit(|state| {
        state.metal.surges = surges;
        for pool in pools.iter().filter(|_| !surges) {
            (1..=pool.min_size).for_each(|number| state.metal.mount(&format!("{}{number}", pool.name), &pool.name));
        }
    });
    rig
}

/// How many machines run, at how many versions, and how many Ready nodes there are.
fn count_machines(rig: &Rig) -> (usize, usize, usize) {
    rig.world.look(|state| {
        let running = || state.metal.machines.values().filter(|machine| machine.running);
        let versions: std::collections::BTreeSet<_> = running().map(|machine| &machine.version).collect();
        (running().count(), versions.len(), state.kube.nodes.values().filter(|node| node.is_ready()).count())
    })
}

#[tokio::test(start_paused = true)]
async fn in_place_one_machine_goes_first_and_then_as_many_as_may_be_unavailable() {
    for (items, most) in [(&[][..], 1), (&[("max_unavailable", "3")], 3)] {
        let rig = external(false, vec![pool("a", 7, 7, items)]).await;
        rig.reach(&rig.image("v2")).await;
        let installs = rig.times("Install");
        assert_eq!(
            (installs.len(), count_machines(&rig), rig.world.look(|state| state.most_cordoned)),
            (7, (7, 1, 7), most)
        );
        assert!(installs[1].duration_since(installs[0]).as_secs() > 90);
        rig.assert_clean();
    }
}

#[tokio::test(start_paused = true)]
async fn an_image_that_never_boots_costs_one_machine_in_place_and_none_by_surge() {
    for (surges, ready) in [(false, 2), (true, 3)] {
        let rig = external(surges, vec![pool("a", 3, 3, &[("max_unavailable", if surges { "0" } else { "2" })])]).await;
        rig.image("broken");
        assert!(rig.failure("test").await.contains("has not joined as a Ready node"));
        rig.image("broken-too");
        pass(600).await;
        assert_eq!((count_machines(&rig).2, rig.world.look(cordoned)), (ready, 3 - ready));
        rig.reach(&rig.image("v3")).await;
        assert_eq!(count_machines(&rig), (3, 1, 3));
        rig.assert_clean();
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_of_either_kind_survives_a_crash_before_and_after_every_change() {
    for surges in [false, true] {
        let rig = async || external(surges, vec![pool("a", 3, 3, &[])]).await;
        crash_everywhere(rig, |rig| rig.image("v2"), |rig| assert_eq!(count_machines(rig), (3, 1, 3))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_revert_during_an_installation_brings_that_machine_back_too() {
    let rig = external(false, vec![pool("a", 2, 2, &[])]).await;
    rig.image("v2");
    rig.until(minutes(30), |rig| !rig.times("Install").is_empty()).await;
    rig.reach(&rig.image("ami-v1")).await;
    pass(10).await;
    assert_eq!((count_machines(&rig), rig.times("Install").len()), ((2, 1, 2), 2));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_be_drained_lets_the_others_go_and_is_named() {
    for surges in [false, true] {
        let rig = external(surges, vec![pool("a", 3, 3, &[("drain_timeout", "2h"), ("max_surge", "2")])]).await;
        rig.world.edit(|state| {
            state.kube.apps.insert("db".into(), App::new("db", "StatefulSet", 1));
            state.kube.protect("db", 0);
        });
        rig.image("v2");
        assert!(rig.failure("test").await.contains("default/db-0 (budget default/db can never allow"));
        assert_eq!(rig.times(if surges { "Delete" } else { "Install" }).len(), 2);
        assert_eq!(rig.world.look(|state| state.violations.clone()), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_block_waits_for_the_machine_that_is_away_and_leaves_no_mark() {
    let rig = external(false, vec![pool("a", 3, 3, &[])]).await;
    rig.image("v2");
    rig.until(minutes(30), |rig| !rig.times("Install").is_empty()).await;
    rig.set_item("test", "cluster_update_block", "");
    rig.until_waiting("test", Reason::Blocked).await;
    pass(10).await;
    assert_eq!(count_machines(&rig), (3, 2, 3));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_running_machine_that_the_plugin_never_installed_is_not_wiped() {
    let rig = external(false, vec![pool("a", 2, 3, &[])]).await;
    let stranger = PluginMachine { id: "database".into(), pool: "a".into(), running: true, ..PluginMachine::default() };
    rig.world.edit(|state| state.metal.machines.insert("database".into(), stranger));
    rig.image("v2");
    assert!(rig.failure("test").await.contains("machine database runs, and is no node of this cluster"));
    rig.fleet.edit("test", |cluster| cluster.lifecycle_status = "decommission-requested".into());
    let is_named = |rig: &Rig| rig.view("test").failure().is_some_and(|why| why.contains("installed them: database"));
    rig.until(minutes(30), is_named).await;
    assert_eq!((rig.times("database"), count_machines(&rig).0), (vec![], 1));
    rig.world.edit(|state| state.metal.machines.remove("database"));
    rig.until(minutes(120), |rig| rig.daemon.cluster("test").is_none()).await;
}

#[tokio::test(start_paused = true)]
async fn running_machines_that_have_lost_their_nodes_try_a_new_image_one_at_a_time() {
    let rig = external(false, vec![pool("a", 4, 4, &[])]).await;
    rig.world.edit(|state| {
        let kept = state.kube.nodes.keys().next().cloned();
        state.kube.nodes.retain(|name, _| Some(name) == kept.as_ref());
    });
    rig.image("broken");
    assert!(rig.failure("test").await.contains("has not joined"));
    assert_eq!(rig.times("Install").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_surges_and_has_no_fixed_size_loses_nothing() {
    let rig = external(true, vec![pool("a", 3, 3, &[])]).await;
    rig.fleet.edit("test", |cluster| cluster.node_pools[0].min_size = 0);
    assert!(rig.failure("test").await.contains("min_size and max_size must be the same"));
    assert_eq!(count_machines(&rig), (3, 1, 3));
}

#[tokio::test(start_paused = true)]
async fn machines_are_not_wiped_through_the_api_server_of_another_cluster() {
    for surges in [false, true] {
        let mut rig = external(surges, vec![pool("a", 2, 2, &[])]).await;
        rig.daemon.kill().await;
        rig.forget_versions();
        rig.world.edit(|state| state.kube.nodes.values_mut().for_each(|node| node.provider_id = "other".into()));
        // No new machine shows up in it either.
        rig.image("broken");
        rig.restart().await;
        pass(1).await;
        pass(300).await;
        assert_eq!((rig.times("Install"), rig.times("Delete")), (vec![], vec![]));
    }
}

#[tokio::test(start_paused = true)]
async fn pools_shrink_and_go_drained_and_a_decommissioning_ends_the_rest() {
    for (surges, left) in [(false, 3), (true, 2)] {
        let rig = external(surges, vec![pool("a", 3, 3, &[]), pool("b", 2, 2, &[])]).await;
        rig.fleet.edit("test", |cluster| cluster.node_pools = vec![pool("a", 2, left as i64, &[])]);
        rig.reach(&rig.first).await;
        assert_eq!((count_machines(&rig), rig.world.look(|state| state.kube.nodes.len())), ((left, 1, left), left));
        rig.assert_clean();
        rig.fleet.edit("test", |cluster| cluster.lifecycle_status = "decommission-requested".into());
        rig.until(minutes(30), |rig| rig.daemon.cluster("test").is_none()).await;
        assert_eq!(count_machines(&rig), (0, 0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_creation_in_which_no_machine_boots_fails_and_a_fix_finishes_it() {
    for surges in [false, true] {
        let rig = requested(surges, vec![pool("a", 2, 2, &[])], "broken").await;
        pass(1).await;
        assert!(
            rig.failure("test").await.contains("has not joined") && rig.view("test").lifecycle_status == "requested"
        );
        rig.reach(&rig.image("v2")).await;
        assert_eq!((count_machines(&rig), rig.view("test").lifecycle_status.as_str()), ((2, 1, 2), "ready"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_outlives_a_machine_of_clms_making_is_removed_and_no_other_is() {
    let rig = external(true, vec![pool("a", 2, 2, &[])]).await;
    let (ours, others) = ("test-a-0123456789ab-1", ["test-a-database-1", "test0-a-0123456789ab-1"]);
    let set = |name: &str, readiness| rig.world.edit(|state| state.kube.edit_node(name, |it| it.readiness = readiness));
    for name in others.into_iter().chain([ours]) {
        rig.world.edit(|state| state.kube.join(name, "", Default::default()));
        set(name, if name == ours { Readiness::Ready } else { Readiness::Unreachable });
    }
    let commit = rig.release("v2");
    rig.until_waiting("test", Reason::Deletion).await;
    set(ours, Readiness::Unreachable);
    rig.reach(&commit).await;
    let is_left = |name: &str| rig.world.look(|state| state.kube.nodes.contains_key(name));
    assert_eq!((is_left(ours), others.map(is_left)), (false, [true; 2]));
}

#[tokio::test(start_paused = true)]
async fn a_silent_node_that_a_partial_list_leaves_out_is_kept() {
    let rig = external(true, vec![pool("a", 3, 3, &[])]).await;
    rig.image("broken");
    rig.until_waiting("test", Reason::Replacement).await;
    let cut_off = rig.world.edit(|state| {
        let name = state.kube.nodes.keys().next().unwrap().clone();
        state.metal.machines.remove(&name);
        state.kube.edit_node(&name, |node| node.readiness = Readiness::Unreachable);
        name
    });
    rig.set_item("test", "cluster_update_block", "");
    pass(30).await;
    assert!(rig.view("test").update.is_none() && rig.world.look(|state| state.kube.nodes.contains_key(&cut_off)));
}

#[tokio::test(start_paused = true)]
async fn one_machine_that_never_joins_where_others_do_is_replaced() {
    let rig = external(true, vec![pool("a", 3, 3, &[])]).await;
    let commit = rig.image("v2");
    rig.until(minutes(30), |rig| rig.times("Create").len() == 2).await;
    rig.world.edit(|state| state.metal.booting.clear());
    rig.reach(&commit).await;
    assert_eq!((count_machines(&rig), rig.times("Create").len()), ((3, 1, 3), 4));
    assert!(rig.view("test").history.iter().all(|update| update.outcome == Ending::Succeeded));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn one_cluster_mixes_groups_with_a_plugins_machines() {
    let pools = vec![pool("cloud", 2, 2, &[]), pool("metal", 2, 2, &[("pool_backend", "plugin")])];
    let config_items = [("plugin".to_owned(), "any".to_owned())].into();
    let rig = Rig::unborn(vec![Cluster { config_items, ..sample::cluster("test", pools) }], &[], |_| {}).await;
    rig.world.edit(|state| state.metal.surges = true);
    let rig = rig.populated().await;
    rig.roll("ami-v2").await;
    assert_eq!((rig.images().len(), count_machines(&rig), rig.times("Delete").len()), (2, (2, 1, 4), 2));

    rig.fleet.edit("test", |cluster| cluster.node_pools[1].config_items.extend([("pool_backend".into(), "x".into())]));
    assert!(
        rig.failure("test").await.contains("\"x\" is not a backend; use one of auto-scaling, hosts, karpenter, plugin")
    );
    rig.fleet.edit("test", |cluster| cluster.node_pools.truncate(1));
    rig.reach("").await;
    assert_eq!((rig.images().len(), count_machines(&rig)), (2, (0, 0, 2)));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_changes_its_backend_gets_its_new_machines_before_it_loses_the_old_ones() {
    let config_items = [("plugin".to_owned(), "any".to_owned())].into();
    let cluster = Cluster { config_items, ..sample::cluster("test", vec![pool("workers", 2, 2, &[])]) };
    let rig = Rig::unborn(vec![cluster], &[], |_| {}).await;
    rig.world.edit(|state| state.metal.surges = true);
    let rig = rig.populated().await;
    let item = ("pool_backend".to_owned(), "plugin".to_owned());
    rig.fleet.edit("test", |cluster| cluster.node_pools[0].config_items.extend([item]));
    rig.reach(&rig.first).await;
    assert_eq!((rig.images().len(), rig.times("Create").len()), (0, 2));
    assert!(rig.times("Create")[1] < rig.times("evict")[0]);
    rig.assert_clean();
}
