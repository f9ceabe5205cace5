//! An EKS cluster that others have made, from `clm import` to the next version, with only the shipped IAM policy.

use anyhow::Result;
use clm_lab::existing_eks::{ROLE, build_as_terraform_would};
use clm_lab::programs::{attempt, fail, run};
use clm_lab::{Lab, eventually, lock, workloads};
use serde_json::json;
use tokio::process::Command;

use crate::CLM;
use crate::channels::{documents, init};
use crate::existing::check;

#[tokio::test]
async fn an_imported_eks_cluster_plans_empty_is_checked_and_is_upgraded_with_nothing_recreated() -> Result<()> {
    let mut lab = Lab::start(&["shop-dev"], &[]).await?;
    let account = lab.sites[0].account.clone();
    build_as_terraform_would(&mut lock(&account));
    lab.offer_eks(0);
    lock(&lab.aws.control).policies = Some(vec!["controller", "existing-eks"]);
    init(lab.folder.path(), "existing-eks").await?;
    lab.repository.adopt(&lab.path("existing-eks"))?;
    lab.repository.commit(&[]).await?;

    let import = |arguments: &str| {
        let mut command = Command::new(CLM);
        lab.confine(command.args(["import", "--region", "eu-central-1", "--aws-account"]).args(arguments.split(' ')));
        command
    };
    assert!(fail(&mut import("222222222222")).await?.contains("the credentials are for account 111111111111"));
    assert!(fail(&mut import("prod")).await?.contains("12 digits"));
    let registry = run(&mut import("1111-1111-1111 --assumed-role clm"), "").await?;
    assert!(registry.contains(r#"# To have clm roll "untagged", tag each"#), "{registry}");
    std::fs::write(lab.path("clusters.yaml"), registry)?;
    lab.records = documents(&lab.path("clusters.yaml"))[0]["clusters"].as_array().unwrap().clone();
    let pools = json!([
        {"name": "own", "profile": "self-managed"},
        {"name": "main-2026", "profile": "managed", "config_items": {"node_group": "main_2026"}},
    ]);
    assert_eq!((&lab.records[0]["environment"], &lab.records[0]["node_pools"]), (&json!("test"), &pools));
    // The lab's API server cannot check an EKS token, so the way in is the kubeconfig.
    lab.records[0]["config_items"] = json!({"kubeconfig_context": "shop-dev"});
    lab.save_registry()?;

    let cluster = &lab.sites[0].cluster;
    eventually("the nodes", async || Ok(cluster.plane.list("/api/v1/nodes").await?.len() == 3)).await?;
    cluster.plane.apply(&[workloads::app("Deployment", "web", 6, 0.2), workloads::budget("web", "web", 1)]).await?;
    cluster.watchdog.await_ready("web", 6).await?;
    assert!(run(&mut lab.clm(CLM, "doctor"), "").await?.contains("1 managed node groups and 4 add-ons"));
    assert!(run(&mut lab.clm(CLM, "plan"), "").await?.contains("no changes"));
    run(&mut lab.clm(CLM, "provision"), "").await?;
    assert_eq!(lock(&lab.aws.control).changes().len(), 0);

    lab.records[0]["node_pools"][1]["config_items"]["node_group"] = json!("main_2025");
    lab.save_registry()?;
    assert!(check(&lab, "").await?.1.contains(&"blocks pool the record".to_owned()));
    lab.records[0]["node_pools"] = pools;
    lab.save_registry()?;

    lock(&account).faults.free_addresses = Some(3);
    lock(&account)
        .eks_clusters
        .get_mut("shop-dev")
        .unwrap()
        .insights
        .insert("Add-on compatibility".into(), "old".into());
    let findings = [
        "blocks eks-addon old-agent",
        "warns addresses subnet-eu-central-1a",
        "warns eks-insight Add-on-compatibility",
    ];
    assert_eq!(check(&lab, "").await?, (2, findings.map(str::to_owned).to_vec()));
    lab.repository.commit(&[("kubernetes_version", "1.34"), ("eks_addon_vpc-cni", "v1.20.1-eksbuild.1")]).await?;
    assert!(fail(&mut lab.clm(CLM, "provision")).await?.contains("old-agent has no version for Kubernetes 1.34"));
    assert_eq!(lock(&lab.aws.control).changes().len(), 0);

    lock(&account).eks_clusters.get_mut("shop-dev").unwrap().addons.remove("old-agent");
    let template = lock(&account).add_template_version("lt-theirs", "ami-second");
    lock(&account).group("theirs").unwrap().template = template;
    let planned = attempt(&mut lab.clm(CLM, "plan"), "").await?.stdout;
    for words in [
        "upgrade the control plane from 1.33 to 1.34",
        "upgrade the EKS add-on vpc-cni from v1.19.5-eksbuild.1 to v1.20.1-eksbuild.1",
        "pool main-2026 rolls 2 of 2 nodes",
        "pool own rolls 1 of 1 node",
    ] {
        assert!(planned.contains(words), "{words} in {planned}");
    }
    let site = &lab.sites[0];
    run(&mut lab.clm(CLM, "provision"), "").await?;
    let actions: Vec<String> = lock(&lab.aws.control).changes().iter().map(|(_, action)| action.clone()).collect();
    assert_eq!(actions[..4], ["UpdateClusterVersion", "UpdateAddon", "UpdateAddon", "UpdateAddon"]);
    let images: Vec<String> = lock(&account).instances().map(|(_, instance)| instance.image.clone()).collect();
    assert_eq!(images, ["ami-1.34.0-20270101", "ami-1.34.0-20270101", "ami-second"]);
    let addons = lock(&account).eks_clusters["shop-dev"].addons.clone();
    assert!(addons.values().all(|addon| addon.role.as_deref() == Some(ROLE) && addon.configuration.is_some()));
    assert_eq!(
        (site.cluster.marks().await?, lock(&site.violations).clone(), site.cluster.watchdog.fewest_ready("web")),
        (vec![], vec![], 5)
    );
    assert!(run(&mut lab.clm(CLM, "plan"), "").await?.contains("no changes"));

    lab.repository.commit(&[("kubernetes_version", "1.33")]).await?;
    lab.sites[0].cluster.plane.kubectl("annotate pods --all karpenter.sh/do-not-disrupt=1h").await?;
    let mut found = check(&lab, "").await?.1;
    found.retain(|finding| !finding.contains("addresses"));
    assert_eq!(found, ["blocks version kube-apiserver", "warns do-not-disrupt default/web"]);

    let before = lock(&account).contents();
    run(&mut lab.clm(CLM, "decommission --cluster shop-dev --yes"), "").await?;
    assert_eq!((lock(&account).contents(), lock(&lab.aws.control).denied.clone()), (before, vec![]));
    lock(&lab.aws.control).policies = Some(vec!["controller"]);
    assert_eq!(check(&lab, "").await?.0, 1);
    Ok(())
}
