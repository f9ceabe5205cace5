//! Deleting a cluster.

use clm_sim::aws::Group;

use crate::support::{Rig, minutes, pass};

fn left(rig: &Rig) -> Vec<String> {
    rig.world.look(|state| {
        let stacks =
            state.aws.stacks.iter().filter(|stack| stack.status != "DELETE_COMPLETE").map(|stack| stack.name.clone());
        stacks
            .chain(state.aws.instances().map(|(group, _)| group.name.clone()))
            .chain(state.aws.volumes.keys().cloned())
            .collect()
    })
}

#[tokio::test(start_paused = true)]
async fn all_that_has_its_tag_goes_through_a_crash_and_a_cluster_with_a_similar_name_loses_nothing() {
    for (remove_volumes, crash_at) in [(false, 99), (true, 1), (true, 5), (true, 7)] {
        let mut rig = crate::karpenter::rig(&[]).await;
        rig.options.remove_volumes = remove_volumes;
        rig.restart().await;
        let tags = |name: &str| {
            [
                (format!("kubernetes.io/cluster/{name}"), "owned".to_owned()),
                ("karpenter.sh/nodepool".into(), "burst".into()),
            ]
            .into()
        };
        let crashed = rig.world.edit(|state| {
            state
                .aws
                .create_stack("their-stack", "Resources: {Key: {Type: AWS::KMS::Key}}", tags("test-2"), false, "")
                .unwrap();
            state.aws.groups.insert(
                "theirs".into(),
                Group {
                    name: "their-machine".into(),
                    max: 1,
                    desired: 1,
                    zones: vec!["a".into()],
                    tags: tags("test-2"),
                    ..Group::default()
                },
            );
            state.aws.volumes.extend([("our-volume".into(), tags("test")), ("their-volume".into(), tags("test-2"))]);
            state.chaos.crash_at = Some((state.changes.len() + crash_at, true));
            state.chaos.crashed.clone()
        });
        rig.fleet.edit("test", |cluster| cluster.lifecycle_status = "decommission-requested".into());
        if crashed.run_until_cancelled(pass(30)).await.is_none() {
            rig.restart().await;
            pass(30).await;
        }
        let expected = ["their-stack", "their-machine", "our-volume", "their-volume"]
            .into_iter()
            .filter(|name| !remove_volumes || *name != "our-volume");
        assert_eq!((left(&rig), rig.daemon.cluster("test").is_none()), (expected.map(String::from).collect(), true));
    }
}

#[tokio::test(start_paused = true)]
async fn it_works_without_an_api_server_and_a_cluster_that_merely_vanishes_is_left_alone() {
    let rig = Rig::workers(1, 1, &[]).await;
    let listed = std::mem::take(&mut *clm_engine::lock(&rig.fleet.clusters));
    pass(600).await;
    assert_eq!(left(&rig).len(), 3);
    rig.world.edit(|state| state.chaos.api_down = true);
    *clm_engine::lock(&rig.fleet.clusters) = listed;
    rig.fleet.edit("test", |cluster| cluster.lifecycle_status = "decommission-requested".into());
    rig.until(minutes(30), |rig| left(rig).is_empty()).await;
}
