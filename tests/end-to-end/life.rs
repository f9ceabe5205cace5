//! One cluster on AWS, from `clm init` to an account that is as it began.

use anyhow::Result;
use clm_lab::programs::run;
use clm_lab::{Controller, Lab, eventually, lock, workloads};
use clm_sim::aws::Group;
use serde_json::{Value, json};

use crate::CLM;
use crate::channels::{documents, init};

/// The image of each instance of a pool.
fn images(lab: &Lab, pool: &str) -> Vec<String> {
    let mut account = lock(&lab.sites[0].account);
    account.pool(pool).into_iter().flat_map(|group| &group.instances).map(|it| it.image.clone()).collect()
}

/// Saves an edit of the record, and waits until the cluster has it.
async fn edit(lab: &mut Lab, controller: &Controller, change: impl FnOnce(&mut Value)) -> Result<()> {
    let before = controller.cluster("example").await?["status"]["current_version"].clone();
    change(&mut lab.records[0]);
    lab.save_registry()?;
    controller
        .until("example", |it| it["state"] == "up_to_date" && it["status"]["current_version"] != before)
        .await
        .map(drop)
}

#[tokio::test]
async fn a_cluster_is_made_from_the_shipped_channel_changed_and_deleted_beside_one_of_a_similar_name() -> Result<()> {
    let mut lab = Lab::start(&["example"], &[]).await?;
    let (account, copy) = (lab.sites[0].account.clone(), lab.path("eks"));
    init(lab.folder.path(), "eks").await?;
    lab.repository.adopt(&copy)?;
    lab.records = documents(&copy.join("clusters.yaml"))[0]["clusters"].as_array().unwrap().clone();
    lab.save_registry()?;
    lab.offer_eks(0);
    let karpenter = |name: &str| {
        let tags = [
            (format!("kubernetes.io/cluster/{name}"), "owned".to_owned()),
            ("karpenter.sh/nodepool".into(), "burst".into()),
        ];
        let mut account = lock(&account);
        // They join no cluster.
        account.faults.failed_boots = 1;
        let group = Group {
            name: name.into(),
            max: 1,
            desired: 1,
            zones: vec!["a".into()],
            tags: tags.into(),
            ..Group::default()
        };
        account.groups.insert(name.into(), group);
        account.advance(jiff::Timestamp::now());
    };
    lock(&account).litter("example-2", "vpc-theirs");
    karpenter("example-2");
    let before = lock(&account).contents();

    let first = lab.repository.commit(&[]).await?;
    run(&mut lab.clm(CLM, "doctor"), "").await?;
    let controller =
        Controller::start(&mut lab.clm(CLM, "controller --interval 300ms --state-dir state --remove-volumes")).await?;
    let created = controller
        .until("example", |cluster| cluster["lifecycle_status"] == "ready" || cluster["state"] == "failed")
        .await?;
    assert_eq!(created["status"]["problems"], json!([]));
    let cluster = &lab.sites[0].cluster;
    assert_eq!(cluster.plane.kubectl("get nodes --no-headers").await?.matches(" Ready ").count(), 2);
    assert!(cluster.plane.kubectl("get storageclass").await?.contains("(default)"));
    controller.until_at("example", &first).await?;
    cluster.plane.apply(&[workloads::app("Deployment", "web", 4, 0.2), workloads::budget("web", "web", 1)]).await?;
    cluster.watchdog.await_ready("web", 4).await?;

    lock(&account).addon_versions = vec![
        ("eks-pod-identity-agent", "v1.3.10-eksbuild.2", 35..=36),
        ("kube-proxy", "v1.36.0-eksbuild.1", 36..=36),
        ("vpc-cni", "v1.22.4-eksbuild.3", 35..=36),
    ];
    let upgrade =
        [("kubernetes_version", "1.36"), ("kube_proxy_version", "v1.36.0-eksbuild.1"), ("al2023_release", "v20270101")];
    let second = lab.repository.commit(&upgrade).await?;
    controller.until_at("example", &second).await?;
    assert_eq!(images(&lab, "default").iter().filter(|image| image.ends_with("v20270101")).count(), 2);

    let upgraded = lock(&account).eks_clusters["example"].clone();
    assert_eq!((upgraded.minor, upgraded.addons["kube-proxy"].version.as_str()), (36, "v1.36.0-eksbuild.1"));

    let extra = json!({"name": "extra", "profile": "spot", "instance_types": ["m7i.large"], "min_size": 3, "max_size": 3, "config_items": {"bootstrap": "bottlerocket"}});
    edit(&mut lab, &controller, |record| record["node_pools"].as_array_mut().unwrap().push(extra)).await?;
    assert_eq!(images(&lab, "extra").iter().filter(|image| image.contains("bottlerocket")).count(), 3);
    let cluster = &lab.sites[0].cluster;
    eventually("the new nodes", async || Ok(cluster.plane.list("/api/v1/nodes").await?.len() == 5)).await?;
    cluster.plane.kubectl("scale deployment web --replicas 12").await?;
    cluster.watchdog.await_ready("web", 12).await?;

    edit(&mut lab, &controller, |record| {
        ["min_size", "max_size"].iter().for_each(|key| record["node_pools"][1][key] = json!(1))
    })
    .await?;
    assert_eq!(images(&lab, "extra").len(), 1);
    edit(&mut lab, &controller, |record| drop(record["node_pools"].as_array_mut().unwrap().pop())).await?;
    assert_eq!((images(&lab, "extra").len(), images(&lab, "default").len()), (0, 2));
    let site = &lab.sites[0];
    assert_eq!(
        (site.cluster.marks().await?, lock(&site.violations).clone(), site.cluster.watchdog.fewest_ready("web")),
        (vec![], vec![], 12)
    );

    site.cluster.plane.kubectl("create service loadbalancer web --tcp 80").await?;
    site.cluster.plane.kubectl("create ingress web --rule /=web:80").await?;
    let vpc = lock(&account).outputs("example")["VpcId"].clone();
    lock(&account).litter("example", &vpc);
    karpenter("example");
    let changes = lock(&lab.aws.control).changes().len();
    let listed = run(&mut lab.clm(CLM, "decommission --cluster example --dry-run --remove-volumes"), "").await?;
    for words in [
        "balancer classic-example,",
        "balancer alb-example,",
        "DNS A example.example.org.",
        "of sg-database",
        "vol-example,",
        "stack example",
    ] {
        assert!(listed.contains(words) && !listed.contains("example-2"), "{words} in {listed}");
    }
    assert_eq!(lock(&lab.aws.control).changes().len(), changes);

    lab.records[0]["lifecycle_status"] = json!("decommission-requested");
    lab.save_registry()?;
    eventually("the end", async || {
        Ok(controller.json("/api/v1/clusters").await? == json!([]) || controller.log().contains("failed"))
    })
    .await?;
    // The group was only the stand-in for Karpenter.
    assert_eq!(lock(&account).groups.remove("example").unwrap().instances.len(), 0, "{}", controller.log());
    assert_eq!(
        (lock(&account).contents(), lock(&lab.aws.control).denied.clone()),
        (before, vec![]),
        "{}",
        controller.log()
    );
    let plane = &lab.sites[0].cluster.plane;
    assert!(!plane.kubectl("get services,ingresses -o name").await?.contains("web"));
    assert!(
        plane.list("/apis/apps/v1/deployments").await?.iter().all(|deployment| deployment["spec"]["replicas"] == 0)
    );
    Ok(())
}
