//! What AWS does by itself about markets and zones, and how a roll keeps ahead of that.

use clm_core::cluster::NodePool;
use clm_sim::aws::ZONES;

use crate::scene::add;
use crate::support::{Rig, pass, pool};

async fn spot(size: i64, base: &str, items: &[(&str, &str)]) -> Rig {
    let items = [items, &[("on_demand_base", base)]].concat();
    Rig::one(vec![NodePool { discount_strategy: "spot".into(), ..pool("workers", size, size, &items) }]).await
}

fn on_demand(rig: &Rig) -> usize {
    rig.world.look(|state| state.aws.instances().filter(|(_, instance)| !instance.spot).count())
}

#[tokio::test(start_paused = true)]
async fn the_on_demand_base_never_repays_the_surge() {
    for (size, base, surge) in [(1, 1, "1"), (2, 1, "1"), (3, 1, "100%"), (4, 3, "2"), (2, 2, "1"), (3, 1, "0")] {
        let rig = spot(
            size,
            &base.to_string(),
            &[("max_surge", surge), ("max_unavailable", if surge == "0" { "1" } else { "0" })],
        )
        .await;
        rig.roll("ami-v2").await;
        rig.image("ami-no-apps");
        rig.failure("test").await;
        rig.roll("ami-v3").await;
        assert_eq!(on_demand(&rig), base, "{size} nodes, and a surge of {surge}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pool_shrinks_by_its_spot_nodes() {
    let rig = spot(4, "1", &[]).await;
    rig.fleet.edit("test", |cluster| (cluster.node_pools[0].min_size, cluster.node_pools[0].max_size) = (2, 2));
    rig.reach("").await;
    pass(5).await;
    assert_eq!((rig.images().len(), on_demand(&rig)), (2, 1));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_change_of_the_base_or_the_market_is_refused() {
    let edits: [fn(&mut NodePool); 2] = [
        |pool| drop(pool.config_items.insert("on_demand_base".into(), "2".into())),
        |pool| pool.discount_strategy = "none".into(),
    ];
    for edit in edits {
        let rig = spot(3, "1", &[]).await;
        rig.fleet.edit("test", |cluster| edit(&mut cluster.node_pools[0]));
        assert!(rig.failure("test").await.contains("to change how many are on demand"));
        assert!(rig.world.look(|state| state.ended.is_empty()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pool_with_fewer_nodes_than_zones_keeps_the_zones_of_its_volumes() {
    let zones_of = |rig: &Rig| {
        let mut zones: Vec<_> = rig.world.look(|state| state.aws.instances().map(|(_, it)| it.zone.clone()).collect());
        zones.sort();
        zones
    };
    // The simulation launches in the first of its emptiest zones, so the order decides where a pool would wander.
    for (size, surge, order) in [(2, "1", [0, 1, 2]), (2, "100%", [0, 1, 2]), (1, "1", [0, 1, 2]), (1, "1", [1, 2, 0])]
    {
        let rig = Rig::workers(size, size, &[("zones", &ZONES[..3].join(",")), ("max_surge", surge)]).await;
        let before = zones_of(&rig);
        rig.world.edit(|state| {
            for (number, zone) in before.iter().enumerate() {
                let app = add(&mut state.kube, &format!("db{number}"), "StatefulSet", 1, None);
                (app.zone, app.template.claims) = (Some(zone.clone()), vec!["data".into()]);
            }
        });
        pass(2).await;
        let commit = rig.image("ami-v2");
        rig.until_state(|state| state.aws.groups.values().any(|group| group.template.1 > 1)).await;
        rig.world.edit(|state| state.aws.pool("workers").unwrap().zones = order.map(|at| ZONES[at].into()).into());
        rig.reach(&commit).await;
        assert_eq!(zones_of(&rig), before, "{size} nodes, and a surge of {surge}");
        assert!(rig.world.look(|state| state.kube.pods.iter().all(|pod| pod.ready)));
        rig.assert_clean();
    }
}
