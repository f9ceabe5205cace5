//! Karpenter pools. A group that no stack has stands in for Karpenter itself.

use std::time::Duration;

use clm_core::cluster::NodePool;
use clm_core::waiting::Reason;
use clm_sim::aws::Group;
use serde_json::json;

use crate::support::{Rig, pass, pool};

/// As the Go CLM's channels have it.
const PROVISIONERS: &str = include_str!("karpenter/go-clm.yaml");
/// The status that Karpenter would write is in the template, since the simulation keeps objects as they are applied.
const WITH_ALIAS: &str = include_str!("karpenter/alias.yaml");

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

/// Each machine has a NodeClaim with the hash of an earlier Karpenter.
async fn with_claims(items: &[(&str, &str)], is_tagged: bool) -> Rig {
    let rig = rig(items).await;
    rig.world.edit(|state| {
        if !is_tagged {
            state.aws.group("burst").unwrap().tags.remove("node.kubernetes.io/node-pool");
        }
        for instance in state.aws.groups["burst"].instances.clone() {
            let hash = json!({"karpenter.sh/nodepool-hash": "old", "karpenter.sh/nodepool-hash-version": "v3"});
            let class = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "burst"});
            let claim = json!({
                "metadata": {"labels": {"karpenter.sh/nodepool": "burst"}, "annotations": hash},
                "spec": {"nodeClassRef": class, "requirements": []},
                "status": {"providerID": format!("aws:///a/{}", instance.id), "imageID": instance.image},
            });
            state.kube.objects.insert(("NodeClaim".into(), String::new(), instance.id), claim);
        }
    });
    let text =
        WITH_ALIAS.replace("team: shop", if is_tagged { "node.kubernetes.io/node-pool: burst" } else { "team: shop" });
    let commit = rig.fleet.repository.commit("main", |files| {
        files.insert("cluster/node-pools/worker-karpenter/provisioners.yaml".into(), text);
    });
    rig.reach(&commit).await;
    rig
}

fn disruption(rig: &Rig) -> serde_json::Value {
    let key = ("NodePool".to_owned(), String::new(), "burst".to_owned());
    rig.world.look(|state| state.kube.objects[&key]["spec"]["disruption"].clone())
}

#[tokio::test(start_paused = true)]
async fn by_default_the_claims_decide_and_karpenter_is_kept_from_replacing_nodes_itself() {
    assert!(disruption(&rig(&[]).await).is_null(), "the Go CLM's pools stay as they are");
    for is_tagged in [false, true] {
        let rig = with_claims(&[], is_tagged).await;
        assert_eq!(rig.times("terminate"), []);
        let budgets = json!([{"nodes": "10%"}, {"nodes": "0", "reasons": ["Drifted"]}]);
        assert_eq!(disruption(&rig), json!({"consolidateAfter": "0s", "budgets": budgets}));
        let other = ("NodePool".to_owned(), String::new(), "other".to_owned());
        assert!(rig.world.look(|state| state.kube.objects[&other]["spec"]["disruption"].is_null()));
        rig.image("none");
        assert!(rig.failure("test").await.contains("EC2NodeClass burst is not Ready: no AMI"));
        rig.reach(&rig.image("ami-v2")).await;
        assert_eq!(rig.images(), ["ami-v2", "ami-v2", "ami-v2", "ami-v1"]);
        rig.assert_clean();
    }
}

#[tokio::test(start_paused = true)]
async fn with_clc_a_drifted_claim_is_only_marked() {
    let rig = with_claims(&[("update_strategy", "clc")], false).await;
    let drifted = rig.world.edit(|state| {
        let id = state.aws.groups["burst"].instances[1].id.clone();
        let claim = state.kube.objects.get_mut(&("NodeClaim".into(), String::new(), id.clone())).unwrap();
        claim["status"]["conditions"] =
            json!([{"type": "Drifted", "status": "True", "lastTransitionTime": "2027-03-01T00:00:00Z"}]);
        id
    });
    rig.release("v2");
    rig.until_waiting("test", Reason::Delegated).await;
    let marked: Vec<String> = rig.world.look(|state| {
        let tainted = state.kube.nodes.values().filter(|node| !node.taints.is_empty());
        tainted.map(|node| node.machine_id().to_owned()).collect()
    });
    assert_eq!((marked, rig.times("terminate")), (vec![drifted], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_not_to_be_disrupted_stays_until_its_annotation_goes() {
    let rig = rig(&[]).await;
    let name = rig.world.look(|state| clm_sim::node_name(&state.aws.groups["burst"].instances[0].id));
    let annotate = |value: &str| {
        let annotation = [("karpenter.sh/do-not-disrupt".to_owned(), value.to_owned())];
        rig.world.edit(|state| state.kube.edit_node(&name, |node| node.annotations.extend(annotation)));
    };
    let pods = || rig.world.look(|state| state.kube.pods.iter().filter(|pod| pod.node == name).count());
    annotate("true");
    let (before, commit) = (pods(), rig.image("ami-v2"));
    pass(30).await;
    assert!(rig.times("terminate").len() == 2 && pods() >= before);
    assert!(rig.view("test").to_string().contains("karpenter.sh/do-not-disrupt"), "{}", rig.view("test"));
    annotate("false");
    rig.reach(&commit).await;
    assert_eq!(rig.times("terminate").len(), 3);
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

#[tokio::test(start_paused = true)]
async fn karpenter_gets_time_to_judge_the_claims_of_a_pool_that_turns_ready_after_another() {
    let rig = with_claims(&[], false).await;
    let (own_objects, _) = WITH_ALIAS.rsplit_once("---").unwrap();
    let template = own_objects.replace("name: burst", "name: '{{ .NodePool.Name }}' ");
    let commit = rig.fleet.repository.commit("main", |files| {
        files.insert("cluster/node-pools/worker-karpenter/provisioners.yaml".into(), template);
    });
    rig.reach(&commit).await;
    let early = NodePool { profile: "worker-karpenter".into(), ..pool("early", 0, 0, &[("node_image", "ami-v1")]) };
    rig.fleet.edit("test", |cluster| cluster.node_pools.insert(1, early));
    rig.reach(&commit).await;

    let commit = rig.image("none");
    rig.until_waiting("test", Reason::Replacement).await;
    pass(1).await;
    let set_status = |kind: &str, name: &str, status| {
        let key = (kind.to_owned(), String::new(), name.to_owned());
        rig.world.edit(|state| state.kube.objects.get_mut(&key).unwrap()["status"]["conditions"] = status);
    };
    rig.world.edit(|state| {
        let class = state.kube.objects.get_mut(&("EC2NodeClass".into(), String::new(), "burst".into())).unwrap();
        class["status"]["amis"][0]["id"] = "ami-v1".into();
    });
    set_status("EC2NodeClass", "burst", json!([{"type": "Ready", "status": "True"}]));
    tokio::time::sleep(Duration::from_millis(9900)).await;
    let drifted = rig.world.look(|state| state.aws.groups["burst"].instances[0].id.clone());
    set_status("NodeClaim", &drifted, json!([{"type": "Drifted", "status": "True"}]));
    rig.reach(&commit).await;
    assert_eq!(rig.times("terminate").len(), 1);
}
