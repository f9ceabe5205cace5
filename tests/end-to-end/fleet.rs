//! A git commit rolls a fleet.

use anyhow::Result;
use clm_lab::{Controller, Lab, Site, eventually, lock, workloads};
use rustix::process::Signal;

use crate::CLM;

const FLAGS: &str =
    "controller --interval 300ms --concurrent-updates 4 --concurrent-external-processes 1 --state-dir state";
const NAMES: [&str; 2] = ["test-1", "prod-1"];

fn instances(site: &Site) -> Vec<clm_sim::aws::Instance> {
    lock(&site.account).instances().map(|(_, instance)| instance.clone()).collect()
}

async fn assert_rolled(lab: &Lab, controller: &Controller, commit: &str, image: &str) -> Result<()> {
    for site in &lab.sites {
        controller.until_at(&site.name, commit).await?;
        assert_eq!(instances(site).iter().map(|instance| instance.image.as_str()).collect::<Vec<_>>(), [image; 5]);
        let groups: Vec<_> = lock(&site.account)
            .groups
            .values()
            .map(|it| (it.min, it.desired, it.max, it.suspended.len(), it.tags.contains_key("clm/ledger")))
            .collect();
        assert_eq!(groups, [(1, 1, 1, 0, false), (2, 4, 4, 0, false)]);
        eventually("the old nodes to go", async || Ok(site.cluster.plane.list("/api/v1/nodes").await?.len() == 5))
            .await?;
        assert_eq!((site.cluster.marks().await?, lock(&site.violations).clone()), (vec![], vec![]));
        assert!(site.cluster.watchdog.fewest_ready("web") == 7 && site.cluster.watchdog.fewest_ready("db") == 2);
    }
    Ok(())
}

#[tokio::test]
async fn commits_roll_test_and_then_production_through_a_bad_image_and_a_crash() -> Result<()> {
    let mut lab = Lab::start(&NAMES, &[("master", 1, 1), ("workers", 2, 4)]).await?;
    lock(&lab.aws.control).throttle_every = Some(23);
    let first = lab
        .repository
        .commit(&[("load_balanced", "true"), ("zones", "eu-central-1a,eu-central-1b"), ("max_surge", "2")])
        .await?;
    let mut controller = Controller::start(&mut lab.clm(CLM, FLAGS)).await?;
    for site in &lab.sites {
        assert_eq!(controller.until_at(&site.name, &first).await?["lifecycle_status"], "ready");
        lock(&site.account).pool("workers").unwrap().desired = 4;
        let apps = [("Deployment", "web", 8), ("StatefulSet", "db", 3), ("DaemonSet", "agent", 5)];
        site.cluster.plane.apply(&apps.map(|(kind, name, replicas)| workloads::app(kind, name, replicas, 0.2))).await?;
        site.cluster.plane.apply(&[workloads::budget("web", "web", 1), workloads::budget("db", "db", 1)]).await?;
        for (_, name, replicas) in apps {
            site.cluster.watchdog.await_ready(name, replicas).await?;
        }
    }
    controller.text("/readyz").await?;

    // A new image and a changed manifest.
    let calls = lock(&lab.aws.control).changes().len();
    let second = lab.repository.commit(&[("node_image", "ami-v2"), ("release", "v2")]).await?;
    assert_rolled(&lab, &controller, &second, "ami-v2").await?;
    let mut accounts: Vec<String> =
        lock(&lab.aws.control).changes()[calls..].iter().map(|(account, _)| account.clone()).collect();
    accounts.dedup();
    assert_eq!(accounts, ["111111111111", "222222222222"]);
    for site in &lab.sites {
        assert_eq!(site.cluster.plane.kubectl("get configmap settings -o jsonpath={.data.release}").await?, "v2");
    }
    let metrics = controller.text("/metrics").await?;
    assert!(
        metrics.contains("\nclm_instances_terminated_total 1") && !metrics.contains("clm_drain_pods_left{"),
        "{metrics}"
    );

    // An image that never boots, and the commit that fixes it.
    let (before, calls) = (instances(&lab.sites[0]), lock(&lab.aws.control).changes().len());
    lab.repository.commit(&[("node_image", "ami-broken"), ("node_join_timeout", "5s")]).await?;
    let failed =
        controller.until("test-1", |cluster| cluster["state"] == "failed" && cluster["update"].is_null()).await?;
    assert!(failed["status"]["problems"][0]["title"].as_str().unwrap().contains("has not joined"));
    assert_eq!(controller.cluster("prod-1").await?["waiting"]["reason"], "stage");
    assert!(before.iter().all(|old| instances(&lab.sites[0]).iter().any(|instance| instance.id == old.id)));
    assert!(lock(&lab.aws.control).changes()[calls..].iter().all(|(account, _)| account == "111111111111"));
    let fixed = lab.repository.commit(&[("node_image", "ami-v3"), ("node_join_timeout", "15m")]).await?;
    assert_rolled(&lab, &controller, &fixed, "ami-v3").await?;

    // Killed in the middle of the workers' roll, in each cluster.
    let last = lab.repository.commit(&[("node_image", "ami-v4")]).await?;
    for site in &lab.sites {
        controller
            .until(&site.name, |cluster| cluster["update"]["pools"]["workers"]["draining"].as_u64() > Some(0))
            .await?;
        controller.end(Signal::KILL).await?;
        assert!(!site.cluster.marks().await?.is_empty());
        controller = Controller::start(&mut lab.clm(CLM, FLAGS)).await?;
    }
    assert_rolled(&lab, &controller, &last, "ami-v4").await?;
    assert!(controller.end(Signal::TERM).await?.success());

    // A further pass, by a controller that has forgotten everything. It changes nothing but its own stamp.
    let writes = |lab: &Lab| {
        let requests = lab.sites.iter().flat_map(|site| site.cluster.plane.requests("clm").unwrap());
        (
            lock(&lab.aws.control).changes().len(),
            requests
                .filter(|(verb, path, _)| {
                    !["get", "list", "watch"].contains(&verb.as_str())
                        && !path.contains("dryRun=All")
                        && !path.contains("/kube-system/configmaps/clm-")
                })
                .count(),
        )
    };
    let before = writes(&lab);
    let controller = Controller::start(&mut lab.clm(CLM, &format!("{FLAGS} --state-dir other --init-state"))).await?;
    assert_rolled(&lab, &controller, &last, "ami-v4").await?;
    assert!(writes(&lab) == before && controller.log().contains("updated to") && lock(&lab.aws.control).throttled > 10);
    Ok(())
}
