//! Karpenter pools. A group that no stack has stands in for Karpenter itself.

use clm_core::cluster::NodePool;
use clm_core::waiting::Reason;
use clm_sim::aws::Group;
use serde_json::json;

use crate::support::{Rig, pass, pool};

const PROVISIONERS: &str = "
{apiVersion: karpenter.sh/v1, kind: NodePool, metadata: {name: {{ .NodePool.Name }} }}
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: {{ .NodePool.Name }} }
spec: {userData: boot, amiSelectorTerms: [{id: {{ .NodePool.ConfigItems.node_image }} }]}
";

/// With three machines in the pool `burst`, and a NodePool that is someone else's.
pub async fn rig(items: &[(&str, &str)]) -> Rig {
    let rig = Rig::one(vec![pool("workers", 1, 1, &[("node_image", "ami-v1")])]).await;
    let commit = rig.fleet.repository.commit("main", |files| {
        files.insert("cluster/node-pools/worker-karpenter/provisioners.yaml".into(), PROVISIONERS.into());
        files.insert(
            "cluster/manifests/karpenter/it.yaml".into(),
            "{apiVersion: apps/v1, kind: Deployment, metadata: {name: karpenter, namespace: kube-system}}".into(),
        );
    });
    rig.reach(&commit).await;
    rig.fleet.edit("test", |cluster| {
        cluster.node_pools.push(NodePool { profile: "worker-karpenter".into(), ..pool("burst", 0, 0, items) })
    });
    rig.reach(&commit).await;
    rig.world.edit(|state| {
        let tags = [
            ("kubernetes.io/cluster/test", "owned"),
            ("karpenter.sh/nodepool", "burst"),
            ("node.kubernetes.io/node-pool", "burst"),
        ];
        let (tags, zones) = (tags.map(|(key, value)| (key.into(), value.into())).into(), vec!["eu-central-1a".into()]);
        state.aws.launch_templates.insert(
            "burst".into(),
            ["ami-v1", "ami-v2"].map(|image| json!({"ImageId": image, "UserData": "boot"})).into(),
        );
        state.aws.groups.insert(
            "burst".into(),
            Group {
                name: "burst".into(),
                max: 3,
                desired: 3,
                zones,
                template: ("burst".into(), 1),
                tags,
                ..Group::default()
            },
        );
        state.kube.objects.insert(
            ("NodePool".into(), String::new(), "theirs".into()),
            json!({"kind": "NodePool", "metadata": {"name": "theirs"}}),
        );
    });
    pass(3).await;
    rig.world.edit(|state| {
        (state.kube.apps.get_mut("web").unwrap().replicas, state.aws.group("burst").unwrap().template.1) = (8, 2)
    });
    pass(3).await;
    rig
}

#[tokio::test(start_paused = true)]
async fn nodes_unlike_their_class_are_drained_one_at_a_time() {
    let rig = rig(&[]).await;
    rig.reach(&rig.release("v2")).await;
    assert_eq!(rig.times("terminate"), []);
    rig.reach(&rig.image("ami-v2")).await;
    assert_eq!(
        (rig.images(), rig.world.look(|state| state.most_cordoned)),
        (["ami-v2", "ami-v2", "ami-v2", "ami-v1"].map(String::from).into(), 1)
    );
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn where_karpenter_picks_the_image_only_drifted_claims_count_and_clc_only_marks() {
    let rig = rig(&[("karpenter_ami_family_alias", "al2023@latest"), ("update_strategy", "clc")]).await;
    let drifted = rig.world.edit(|state| {
        let id = state.aws.groups["burst"].instances[1].id.clone();
        let status =
            json!({"providerID": format!("aws:///a/{id}"), "conditions": [{"type": "Drifted", "status": "True"}]});
        state.kube.objects.insert(
            ("NodeClaim".into(), String::new(), "c".into()),
            json!({"metadata": {"labels": {"karpenter.sh/nodepool": "burst"}}, "status": status}),
        );
        id
    });
    rig.image("ami-v2");
    rig.until_waiting("test", Reason::Delegated).await;
    let marked = rig.world.look(|state| {
        state
            .kube
            .nodes
            .values()
            .filter(|node| !node.taints.is_empty())
            .map(|node| node.machine_id().to_owned())
            .collect::<Vec<_>>()
    });
    assert_eq!((marked, rig.times("terminate")), (vec![drifted], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_removed_pool_is_drained_and_only_our_own_objects_are_deleted() {
    let rig = rig(&[]).await;
    rig.fleet.edit("test", |cluster| cluster.node_pools.truncate(1));
    rig.until_waiting("test", Reason::PoolRemoval).await;
    rig.reach("").await;
    let names = rig.world.look(|state| state.kube.objects.keys().map(|(.., name)| name.clone()).collect::<Vec<_>>());
    assert_eq!((names, rig.images().len()), (["settings", "karpenter", "theirs"].map(String::from).into(), 1));
    rig.assert_clean();
}
