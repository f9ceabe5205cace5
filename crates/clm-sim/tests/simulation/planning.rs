//! A plan says what the update then does.

use std::sync::Arc;

use clm_engine::update::UpdateRequest;
use clm_engine::update::plan::{Depth, Plan, PlanAction};
use clm_engine::{Task, lock};
use clm_sim::sample::{SETTINGS, WORKER_STACK};
use tokio_util::sync::CancellationToken;

use crate::support::{Rig, pool};

/// What a command would work with, for the first cluster.
pub fn command_for(rig: &Rig, revision: String) -> (Task, UpdateRequest) {
    let cluster = Arc::new(lock(&rig.fleet.clusters)[0].clone());
    let request = UpdateRequest {
        account: [cluster.clone()].into(),
        cluster,
        revision,
        may_remove_pools: true,
        health: Arc::default(),
        later_pools: Vec::new(),
        had_pools: false,
        edited: None,
        is_rollback: false,
        owner: None,
    };
    (Task::new(rig.fleet.clock, CancellationToken::new(), Arc::new(())), request)
}

/// With the controller stopped.
pub async fn plan(rig: &mut Rig, revision: String, depth: Depth) -> Plan {
    rig.daemon.kill().await;
    let (task, request) = command_for(rig, revision);
    let plan = rig.fleet.provisioner(rig.options.clone()).plan(&task, &request, depth).await.unwrap();
    assert!(rig.world.look(|state| state.aws.change_sets.values().all(|it| it.executed)));
    plan
}

fn pools(plan: &Plan) -> Vec<(&str, PlanAction, usize, bool)> {
    plan.pools.iter().map(|pool| (pool.name.as_str(), pool.action, pool.nodes, pool.at_most)).collect()
}

#[tokio::test(start_paused = true)]
async fn it_counts_the_nodes_that_the_update_then_ends() {
    let mut rig =
        Rig::one(vec![pool("a", 3, 3, &[]), pool("b", 2, 2, &[]), pool("c", 4, 4, &[]), pool("d", 2, 2, &[])]).await;
    let first = rig.first.clone();
    assert!(plan(&mut rig, first.clone(), Depth::ChangeSets).await.is_empty());
    let wanted = [
        pool("a", 3, 3, &[("node_image", "ami-v2")]),
        pool("b", 2, 9, &[]),
        pool("c", 1, 1, &[]),
        pool("e", 1, 1, &[]),
    ];
    rig.fleet.edit("test", |cluster| cluster.node_pools = wanted.into());
    let plan = plan(&mut rig, first, Depth::ChangeSets).await;
    let expected = [
        ("a", PlanAction::Roll, 3, false),
        ("c", PlanAction::Shrink, 3, false),
        ("e", PlanAction::Create, 1, false),
        ("d", PlanAction::Delete, 2, false),
    ];
    assert_eq!(
        (pools(&plan), &plan.pools[0].reasons[..]),
        (expected.into(), &["ImageId changes from ami-v1 to ami-v2".to_owned()][..])
    );
    assert!(rig.world.look(|state| {
        state.changes.iter().all(|(_, what)| what.starts_with("propose") || what.starts_with("Discard"))
    }));
    rig.restart().await;
    rig.reach(&rig.first).await;
    assert_eq!(rig.world.look(|state| state.ended.len()), 8);
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_would_be_refused_is_an_error() {
    let mut rig = Rig::workers(1, 1, &[]).await;
    let named = |text: &str| text.replace("      MinSize:", "      AutoScalingGroupName: other\n      MinSize:");
    let commit = rig
        .fleet
        .repository
        .commit("main", |files| drop(files.insert(WORKER_STACK.into(), named(&files[WORKER_STACK]))));
    let plan = plan(&mut rig, commit, Depth::ChangeSets).await;
    assert!(plan.refusals[0].contains("it would replace Group0") && plan.stacks[0].from_change_set, "{plan:?}");
}

#[tokio::test(start_paused = true)]
async fn a_large_template_goes_to_no_bucket_unless_that_is_allowed() {
    for (depth, is_asked) in [(Depth::ChangeSets, false), (Depth::Uploads, true)] {
        let mut rig = Rig::workers(2, 2, &[]).await;
        rig.fleet
            .repository
            .commit("main", |files| *files.get_mut(WORKER_STACK).unwrap() += &format!("\n#{}", "x".repeat(60_000)));
        let commit = rig.image("ami-v2");
        let plan = plan(&mut rig, commit, depth).await;
        assert_eq!(
            (pools(&plan), plan.stacks[0].from_change_set),
            (vec![("workers", PlanAction::Roll, 2, false)], is_asked)
        );
        assert_eq!(rig.world.look(|state| state.aws.buckets.len()), usize::from(is_asked));
    }
}

#[tokio::test(start_paused = true)]
async fn neither_a_new_secret_nor_the_one_before_it_is_shown() {
    let mut rig = Rig::workers(1, 1, &[]).await;
    rig.set_item("test", "release", "aws:kms:MnJldG51aA==");
    rig.reach(&rig.first).await;
    rig.set_item("test", "release", "aws:kms:M3JldG51aA==");
    let commit = rig.fleet.repository.commit("main", |files| *files.get_mut(SETTINGS).unwrap() += "  added: plain\n");
    let shown = serde_json::to_string(&plan(&mut rig, commit, Depth::ChangeSets).await).unwrap();
    assert!(shown.contains("data.release") && shown.contains("plain") && !shown.contains("hunter"), "{shown}");
}
