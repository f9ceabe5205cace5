//! Replacing the nodes of pools.

use clm_core::marks::{EXCLUDE_LABEL, NO_SCALE_DOWN};
use clm_core::node::Readiness;
use clm_core::waiting::Reason;
use clm_sim::kube::App;
use clm_sim::{SPOT, State, node_name};

use crate::support::{Rig, cordoned, minutes, pass, pool};

pub const THREE_ZONES: (&str, &str) = ("zones", "eu-central-1a,eu-central-1b,eu-central-1c");

fn new_nodes(state: &State) -> usize {
    state.aws.instances().filter(|(_, instance)| instance.image == "ami-v2" && instance.in_service).count()
}

/// A pod whose budget allows nothing. Gives its node.
pub async fn pin(rig: &Rig) -> String {
    rig.world.edit(|state| {
        state.kube.apps.insert("db".into(), App::new("db", "StatefulSet", 1));
        state.kube.protect("db", 0);
    });
    pass(1).await;
    rig.world.look(|state| state.kube.of("db").next().unwrap().node.clone())
}

#[tokio::test(start_paused = true)]
async fn one_canary_goes_first_and_the_waves_widen_up_to_the_surge() {
    let rig = Rig::workers(20, 20, &[THREE_ZONES, ("load_balanced", "true")]).await;
    let watch = async {
        rig.until_state(|state| new_nodes(state) == 1).await;
        assert_eq!(rig.world.look(|state| (state.most_instances, state.most_cordoned)), (21, 0));
        rig.until_state(|state| cordoned(state) > 1).await;
        rig.world.look(|state| {
            let old = state.kube.nodes.values().filter(|node| !node.taints.is_empty());
            assert!(
                old.clone().count() > 15
                    && old.into_iter().all(|node| node.labels.contains_key(EXCLUDE_LABEL) == node.unschedulable)
            );
            assert!(state.aws.groups.values().all(|group| group.suspended.contains("AZRebalance")));
        });
    };
    tokio::join!(rig.roll("ami-v2"), watch);
    assert_eq!(rig.world.look(|state| (state.most_instances, state.most_cordoned)), (25, 5));
    assert_eq!((rig.times("Deregister").len(), rig.times("SetDesired").len()), (rig.times("Terminate").len(), 0));
}

#[tokio::test(start_paused = true)]
async fn without_surge_the_group_keeps_its_bounds_and_a_bad_image_costs_one_node() {
    let rig = Rig::workers(6, 6, &[("max_surge", "0"), ("max_unavailable", "34%")]).await;
    rig.roll("ami-v2").await;
    assert_eq!(rig.world.look(|state| (state.most_instances, state.most_cordoned)), (6, 2));
    assert_eq!((rig.times("SetBounds").len(), rig.times("decrement: false").len()), (0, 6));
    rig.image("ami-broken");
    pass(300).await;
    assert_eq!(rig.images().iter().filter(|image| *image == "ami-v2").count(), 5);
    rig.roll("ami-v3").await;
}

#[tokio::test(start_paused = true)]
async fn an_image_that_never_joins_removes_no_old_node_however_often_it_is_tried() {
    let rig = Rig::workers(4, 4, &[]).await;
    rig.image("ami-broken");
    assert!(rig.failure("test").await.contains("has not joined the cluster"));
    assert_eq!((rig.images(), rig.sizes()), (vec!["ami-v1".to_owned(); 4], vec![(4, 4, 4)]));
    rig.assert_clean();
    pass(300).await;
    assert!(rig.world.look(|state| state.most_cordoned == 0
        && state.ended.len() > 3
        && state.ended.iter().all(|(_, ended)| !ended.instance.joins)));
}

#[tokio::test(start_paused = true)]
async fn a_fix_reaches_a_pool_that_has_lost_its_last_node_to_two_broken_images() {
    for max in [1, 9] {
        let rig = Rig::workers(1, max, &[]).await;
        let last = rig.world.look(|state| state.aws.instances().next().unwrap().1.id.clone());
        rig.image("ami-broken");
        rig.until_state(|state| state.aws.instances().count() == 2).await;
        rig.world.edit(|state| state.aws.terminate(&last, false, SPOT)).unwrap();
        pass(3).await;
        rig.image("ami-broken-too");
        rig.until_state(|state| state.aws.instances().any(|(_, it)| it.image == "ami-broken-too")).await;
        let commit = rig.image("ami-v2");
        rig.reach(&commit).await;
        assert_eq!((rig.images(), rig.sizes()), (vec!["ami-v2".to_owned()], vec![(1, 1, max as u32)]));
        rig.assert_clean();
    }
}

#[tokio::test(start_paused = true)]
async fn a_revert_replaces_only_the_nodes_that_changed() {
    let rig = Rig::workers(8, 8, &[]).await;
    rig.image("ami-v2");
    rig.until_state(|state| state.ended.len() == 1).await;
    let commit = rig.image("ami-v1");
    rig.reach(&commit).await;
    assert_eq!((rig.images(), rig.sizes()), (vec!["ami-v1".to_owned(); 8], vec![(8, 8, 8)]));
    assert!(
        rig.world.look(|state| state.aws.instances().filter(|(_, instance)| instance.template.1 == 1).count()) >= 4
    );
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_blocked_node_holds_up_no_other_and_the_failure_names_node_pod_and_budget() {
    let rig = Rig::workers(4, 4, &[("max_surge", "1"), ("drain_timeout", "3h")]).await;
    let node = pin(&rig).await;
    let commit = rig.image("ami-v2");
    let problem = rig.failure("test").await;
    assert!(
        [&node, "default/db-0", "budget default/db can never allow"].iter().all(|name| problem.contains(name)),
        "{problem}"
    );
    assert_eq!(rig.images().iter().filter(|image| *image == "ami-v1").count(), 1);
    assert!(rig.world.look(|state| cordoned(state) == 0 && state.kube.nodes[&node].annotations.is_empty()));
    rig.world.edit(|state| state.kube.protect("db", 1));
    rig.reach(&commit).await;
    assert_eq!(rig.sizes(), [(4, 4, 4)]);
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn no_instance_ends_before_its_volumes_are_detached() {
    let rig = Rig::workers(3, 3, &[THREE_ZONES, ("group_per_zone", "true")]).await;
    rig.world.edit(|state| {
        state.kube.apps.entry("db".into()).or_insert(App::new("db", "StatefulSet", 3)).template.claims =
            vec!["data".into()]
    });
    pass(1).await;
    rig.roll("ami-v2").await;
    // Each drain began only once its own zone had a spare node.
    assert_eq!((rig.times("decrement: true").len(), rig.world.look(|state| state.most_instances)), (3, 4));
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_never_joined_ends_without_a_drain_and_a_stale_node_is_not_its() {
    let rig = Rig::workers(3, 9, &[]).await;
    let failed_machine = rig.world.edit(|state| {
        (state.aws.faults.failed_boots, state.aws.pool("workers").unwrap().desired) = (2, 4);
        state.aws.advance(rig.now());
        state.aws.instances().last().unwrap().1.id.clone()
    });
    let commit = rig.image("ami-v2");
    rig.until_state(|state| state.aws.instances().count() == 5).await;
    let canary = rig.world.look(|state| node_name(&state.aws.instances().last().unwrap().1.id));
    rig.world.edit(|state| state.kube.join(&canary, "aws:///eu-central-1a/i-dead", Default::default()));
    pass(10).await;
    assert_eq!(rig.world.look(|state| state.most_cordoned), 0);
    rig.world.edit(|state| state.kube.leave(&canary));
    rig.reach(&commit).await;
    assert_eq!(rig.images(), ["ami-v2"; 4]);
    assert!(rig.times(&node_name(&failed_machine)).is_empty() && rig.times("name: \"\"").is_empty());
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn an_old_instance_that_is_still_booting_is_replaced_too() {
    let rig = Rig::workers(2, 9, &[]).await;
    let commit = rig.image("ami-v2");
    rig.until_state(|state| state.aws.stacks.iter().any(|stack| stack.status == "UPDATE_IN_PROGRESS")).await;
    rig.world.edit(|state| state.aws.pool("workers").unwrap().desired = 3);
    assert_eq!(rig.images(), ["ami-v1"; 3]);
    rig.reach(&commit).await;
    assert_eq!(rig.images(), ["ami-v2"; 3]);
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn what_the_autoscaler_adds_stays_and_only_our_own_marks_are_removed() {
    let rig = Rig::workers(2, 20, &[]).await;
    rig.world.edit(|state| {
        let group = state.aws.pool("workers").unwrap();
        group.desired = 7;
        group.suspended.insert("AZRebalance".into());
    });
    pass(3).await;
    let commit = rig.image("ami-v2");
    rig.until_state(|state| state.kube.nodes.values().any(|node| node.annotations.contains_key(NO_SCALE_DOWN))).await;
    let theirs = rig.world.edit(|state| {
        state.aws.pool("workers").unwrap().desired += 2;
        state.aws.advance(rig.now());
        let name = node_name(&state.aws.instances().last().unwrap().1.id);
        let provider_id = format!("aws:///eu-central-1a/{}", state.aws.instances().last().unwrap().1.id);
        state.kube.join(&name, &provider_id, Default::default());
        state.kube.edit_node(&name, |node| node.annotations.extend([(NO_SCALE_DOWN.into(), "true".into())]));
        name
    });
    rig.reach(&commit).await;
    assert_eq!((rig.sizes(), rig.images().len()), (vec![(2, 9, 20)], 9));
    let left = rig.world.look(State::leftovers);
    assert!(left.len() == 2 && left[0].contains(&theirs) && left[1].ends_with("{\"AZRebalance\"} None"), "{left:?}");
    assert_eq!(rig.world.look(|state| state.violations.clone()), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_block_releases_our_marks_and_leaves_a_cordon_made_by_hand() {
    let rig = Rig::workers(4, 4, &[]).await;
    let pinned = pin(&rig).await;
    rig.world.edit(|state| state.kube.edit_node(&pinned, |node| node.unschedulable = true));
    rig.image("ami-v2");
    rig.until_state(|state| state.ended.len() == 3 && state.kube.nodes[&pinned].labels.contains_key(EXCLUDE_LABEL))
        .await;
    rig.set_item("test", "cluster_update_block", "");
    pass(2).await;
    let nodes = rig.world.look(|state| state.kube.nodes.values().cloned().collect::<Vec<_>>());
    assert!(nodes.iter().all(|node| node.unschedulable == (node.name == pinned)
        && node.taints.is_empty()
        && node.annotations.is_empty()));
    let changes = rig.times("").len();
    pass(60).await;
    assert_eq!((rig.times("").len(), rig.view("test").wait().unwrap().reason), (changes, Reason::Blocked));
}

#[tokio::test(start_paused = true)]
async fn masters_go_first_and_singly_and_a_slow_one_is_waited_for() {
    for masters in [1, 3] {
        let rig = Rig::one(vec![
            pool("workers", 2, 2, &[]),
            pool("master", masters, masters, &[("max_unavailable", "100%")]),
        ])
        .await;
        let old: Vec<String> = rig.world.edit(|state| {
            (state.aws.delays.health_check, state.fewest_masters) = (minutes(12), None);
            state.aws.pool("master").unwrap().instances.iter().map(|instance| instance.id.clone()).collect()
        });
        rig.roll("ami-v2").await;
        rig.world.look(|state| {
            assert_eq!((state.fewest_masters, state.most_cordoned), (Some(masters as usize), 1));
            assert!(state.ended.iter().take(old.len()).all(|(_, ended)| old.contains(&ended.instance.id)));
        });
    }
}

#[tokio::test(start_paused = true)]
async fn pools_roll_side_by_side_under_one_limit_and_our_own_node_goes_last() {
    let items = [("max_surge", "2"), ("max_parallel_drains", "3")];
    let mut rig = Rig::one(vec![pool("a", 4, 4, &items), pool("b", 4, 4, &items), pool("c", 4, 4, &items)]).await;
    let own = rig.world.look(|state| state.aws.instances().next().unwrap().1.id.clone());
    rig.options.own_node = Some(node_name(&own));
    rig.restart().await;
    rig.roll("ami-v2").await;
    assert_eq!(
        rig.world.look(|state| (state.most_cordoned, state.ended.last().unwrap().1.instance.id.clone())),
        (3, own)
    );
}

#[tokio::test(start_paused = true)]
async fn a_spot_pool_waits_out_a_lack_of_capacity_and_an_interruption() {
    let mut spot = pool("workers", 6, 6, &[THREE_ZONES]);
    (spot.discount_strategy, spot.instance_types) = ("spot".into(), vec!["m7i.large".into(), "m6i.large".into()]);
    let rig = Rig::one(vec![spot]).await;
    rig.world.edit(|state| state.aws.faults.zones_without_capacity = clm_sim::aws::ZONES.map(String::from).into());
    let commit = rig.image("ami-v2");
    assert!(rig.failure("test").await.contains("no Spot capacity"));
    assert_eq!((rig.images().len(), rig.sizes()), (6, vec![(6, 6, 6)]));
    rig.assert_clean();
    rig.world.edit(|state| state.aws.faults.zones_without_capacity.clear());
    rig.until_state(|state| cordoned(state) == 1).await;
    rig.world.edit(|state| {
        let node = state.kube.nodes.values().find(|node| node.unschedulable).unwrap();
        state.aws.terminate(node.machine_id(), false, SPOT).unwrap();
    });
    rig.reach(&commit).await;
    assert_eq!((rig.images(), rig.sizes()), (vec!["ami-v2".to_owned(); 6], vec![(6, 6, 6)]));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_roll_stops_when_the_cluster_gets_worse() {
    for (illness, words) in [(0, "is in CrashLoopBackOff"), (1, "no longer Ready")] {
        let rig = Rig::workers(8, 8, &[("max_surge", "1")]).await;
        rig.world.edit(|state| state.kube.rules.clear());
        rig.image("ami-v2");
        rig.until_state(|state| state.ended.len() == 2).await;
        rig.world.edit(|state| match illness {
            0 => state.kube.apps.get_mut("web").unwrap().crashes = true,
            _ => {
                let first =
                    state.aws.instances().find(|(_, instance)| instance.image == "ami-v2").unwrap().1.id.clone();
                state.kube.edit_node(&node_name(&first), |node| node.readiness = Readiness::NotReady);
            }
        });
        if illness == 0 {
            assert!(rig.failure("test").await.contains(words));
            pass(120).await;
        } else {
            pass(12).await;
        }
        assert!(rig.world.look(|state| state.ended.len()) <= 3, "{words}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_sick_zone_stops_a_roll_before_it_begins_and_in_its_course() {
    let rig = Rig::workers(6, 6, &[THREE_ZONES, ("max_surge", "1")]).await;
    let impair = || rig.world.edit(|state| state.aws.faults.impaired_zones.insert("eu-central-1b".into()));
    impair();
    let commit = rig.image("ami-v2");
    // The drain that has begun by then is let finish.
    for ended in [0, 3] {
        assert!(rig.failure("test").await.contains("zone eu-central-1b is impaired"));
        assert_eq!(rig.world.look(|state| (state.ended.len(), cordoned(state))), (ended, 0));
        rig.world.edit(|state| state.aws.faults.impaired_zones.clear());
        rig.until_state(|state| state.ended.len() == ended + 2).await;
        if ended == 0 {
            impair();
        }
    }
    rig.reach(&commit).await;
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn the_clc_strategy_only_marks_and_has_a_deadline() {
    let rig = Rig::workers(2, 2, &[("update_strategy", "clc"), ("drain_timeout", "1h")]).await;
    rig.image("ami-v2");
    rig.until_waiting("test", Reason::Delegated).await;
    assert!(
        rig.world.look(|state| state
            .kube
            .nodes
            .values()
            .all(|node| node.labels["lifecycle-status"] == "decommission-pending"))
    );
    assert!(rig.failure("test").await.contains("no progress in 1h"));
    assert_eq!((rig.images().len(), rig.times("evict").len()), (2, 0));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_launch_that_is_under_way_when_a_roll_is_stopped_costs_no_old_node() {
    let rig = Rig::workers(3, 3, &[]).await;
    rig.world.edit(|state| state.aws.faults.launch_delay = std::time::Duration::from_secs(30));
    rig.image("ami-v2");
    rig.until_state(|state| state.aws.groups.values().any(|group| !group.launching.is_empty())).await;
    rig.set_item("test", "cluster_update_block", "");
    rig.daemon.handle.trigger.pull();
    pass(10).await;
    assert_eq!((rig.images(), rig.sizes()), (vec!["ami-v1".to_owned(); 3], vec![(3, 3, 3)]));
    rig.assert_clean();
    rig.fleet.edit("test", |cluster| cluster.config_items.clear());
    rig.roll("ami-v3").await;
}

#[tokio::test(start_paused = true)]
async fn a_new_zone_is_filled_by_drains_and_not_by_azrebalance() {
    let rig = Rig::workers(6, 6, &[]).await;
    rig.reach(&rig.fleet.repository.set(&[THREE_ZONES])).await;
    let in_first =
        rig.world.look(|state| state.aws.instances().filter(|(_, instance)| instance.zone.ends_with('a')).count());
    assert_eq!((in_first, rig.sizes()), (2, vec![(6, 6, 6)]));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn without_surge_a_second_bad_image_costs_no_second_node() {
    let rig = Rig::workers(4, 4, &[("max_surge", "0"), ("max_unavailable", "1")]).await;
    for image in ["ami-broken-1", "ami-broken-2", "ami-broken-3"] {
        rig.image(image);
        pass(6).await;
    }
    pass(120).await;
    assert_eq!(rig.images().iter().filter(|image| *image == "ami-v1").count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_release_that_fails_is_tried_again() {
    let rig = Rig::workers(3, 3, &[]).await;
    rig.image("ami-v2");
    rig.until_state(|state| cordoned(state) == 1).await;
    rig.world.edit(|state| state.chaos.api_down = true);
    rig.set_item("test", "cluster_update_block", "");
    pass(60).await;
    rig.world.edit(|state| state.chaos.api_down = false);
    rig.until_state(|state| cordoned(state) == 0).await;
}
