//! A roll comes out the same whenever the process dies, and whichever calls fail.

use clm_core::cluster::NodePool;

use crate::support::{Rig, minutes, pool};

fn pools() -> Vec<NodePool> {
    vec![
        pool("master", 1, 1, &[]),
        pool("workers", 3, 3, &[("zones", "eu-central-1a,eu-central-1b"), ("max_surge", "2")]),
    ]
}

/// Runs `change` once for each remote change that it takes, and dies just before that one, or just after.
pub async fn crash_everywhere(rig: impl AsyncFn() -> Rig, change: impl Fn(&Rig) -> String, check: impl Fn(&Rig)) {
    crash_at_more_points_than(40, rig, change, check).await;
}

pub async fn crash_at_more_points_than(
    least: usize,
    rig: impl AsyncFn() -> Rig,
    change: impl Fn(&Rig) -> String,
    check: impl Fn(&Rig),
) {
    for point in 0.. {
        let mut rig = rig().await;
        let crashed = rig.world.edit(|state| {
            state.chaos.crash_at = Some((point / 2, point % 2 == 1));
            state.chaos.crashed.clone()
        });
        let commit = change(&rig);
        if crashed.run_until_cancelled(rig.reach(&commit)).await.is_some() {
            return assert!(point > least, "only {point} moments were tried");
        }
        println!("crash at {point}");
        rig.restart().await;
        rig.reach(&commit).await;
        check(&rig);
        rig.assert_clean();
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_survives_a_crash_before_and_after_every_change() {
    let check =
        |rig: &Rig| assert_eq!((rig.images(), rig.sizes()), (vec!["ami-v2".to_owned(); 4], vec![(1, 1, 1), (3, 3, 3)]));
    crash_everywhere(async || Rig::one(pools()).await, |rig| rig.image("ami-v2"), check).await;
}

#[tokio::test(start_paused = true)]
async fn so_do_a_shrink_and_a_removal() {
    let change = |rig: &Rig| {
        rig.fleet.edit("test", |cluster| cluster.node_pools = vec![pool("a", 1, 1, &[])]);
        rig.first.clone()
    };
    crash_everywhere(
        async || Rig::one(vec![pool("a", 3, 3, &[]), pool("b", 2, 2, &[])]).await,
        change,
        |rig| assert_eq!(rig.sizes(), [(1, 1, 1)]),
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_block_after_every_change_leaves_no_mark_on_a_node_and_the_roll_goes_on_later() {
    for point in 0.. {
        let mut rig = Rig::one(pools()).await;
        let crashed = rig.world.edit(|state| {
            state.chaos.crash_at = Some((point, true));
            state.chaos.crashed.clone()
        });
        let commit = rig.image("ami-v2");
        if crashed.run_until_cancelled(rig.reach(&commit)).await.is_some() {
            return assert!(point > 20);
        }
        println!("block at {point}");
        rig.set_item("test", "cluster_update_block", "");
        rig.restart().await;
        tokio::time::sleep(minutes(5)).await;
        assert!(rig.world.look(|state| state.leftovers().iter().all(|left| !left.starts_with("Node"))));
        rig.fleet.edit("test", |cluster| cluster.config_items.clear());
        rig.reach(&commit).await;
        assert_eq!(rig.sizes(), [(1, 1, 1), (3, 3, 3)]);
        rig.assert_clean();
    }
}

#[tokio::test(start_paused = true)]
async fn throttling_and_lost_replies_change_nothing_in_the_outcome() {
    for seed in 0..30 {
        println!("seed {seed}");
        fastrand::seed(seed);
        let rig = Rig::one(pools()).await;
        rig.world.edit(|state| {
            (state.chaos.random, state.chaos.failure_rate) = (Some(fastrand::Rng::with_seed(seed)), 0.15)
        });
        rig.roll("ami-v2").await;
        assert_eq!(rig.world.look(|state| (state.fewest_masters, state.ended.len())), (Some(1), 4));
    }
}

#[tokio::test(start_paused = true)]
async fn surge_is_repaid_although_spot_takes_the_machine_that_was_to_repay_it_during_a_restart() {
    for point in 0.. {
        let mut rig = Rig::workers(2, 5, &[]).await;
        let crashed = rig.world.edit(|state| {
            state.chaos.crash_at = Some((point, true));
            state.chaos.crashed.clone()
        });
        let commit = rig.image("ami-v2");
        assert!(crashed.run_until_cancelled(rig.reach(&commit)).await.is_none(), "no repayment was recorded");
        let ledger = rig.world.edit(|state| state.aws.pool("workers").unwrap().tags.get("clm/ledger").cloned());
        let meant = ledger.iter().flat_map(|it| it.split(' ')).find_map(|field| field.strip_prefix("repay="));
        let Some(victim) = meant else { continue };
        rig.world.edit(|state| state.aws.terminate(victim, false, clm_sim::SPOT)).unwrap();
        rig.restart().await;
        rig.reach(&commit).await;
        assert_eq!(rig.sizes(), [(2, 2, 5)]);
        return rig.assert_clean();
    }
}
