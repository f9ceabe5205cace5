//! The SDK against the lab's AWS endpoint: failures, large templates, discovery and pools of every kind.

use anyhow::Result;
use clm_lab::programs::{fail, run};
use clm_lab::{Lab, lock, workloads};
use serde_json::json;

use crate::CLM;

#[tokio::test]
async fn stacks_fail_with_their_reason_recover_and_go_through_s3_when_large() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 1, 1)]).await?;
    let facts =
        "{{ index .Values.subnets \"*\" }} {{ amiID \"base\" \"1\" }} {{ instanceTypeMemoryQuantity \"i3.metal\" }}";
    let template = format!(
        "Metadata: {{StackName: big}}\nResources: {{Key: {{Type: AWS::KMS::Key}}}}\nOutputs: {{Facts: {{Value: '{facts}'}}}}\n#{}",
        "é".repeat(26_000)
    );
    lab.repository.write("cluster/cf-manifests/big.yaml", template);
    lab.repository.commit(&[]).await?;
    let account = lab.sites[0].account.clone();

    assert!(fail(&mut lab.clm(CLM, "provision --assumed-role other")).await?.contains("AccessDenied"));
    lock(&account).faults.failing_resource = Some("LaunchTemplate".into());
    assert!(
        fail(&mut lab.clm(CLM, "provision"))
            .await?
            .contains("ROLLBACK_COMPLETE: LaunchTemplate (AWS::EC2::LaunchTemplate): The resource is set up to fail")
    );
    lock(&account).faults.failing_resource = None;
    run(&mut lab.clm(CLM, "provision"), "").await?;
    assert_eq!(
        lock(&account).outputs("big")["Facts"],
        "subnet-eu-central-1a,subnet-eu-central-1b,subnet-eu-central-1c ami-base 512Gi"
    );
    assert_eq!(lock(&account).buckets["cluster-lifecycle-manager-111111111111-eu-central-1"].len(), 1);

    assert_eq!(run(&mut lab.clm(CLM, "provision --dry-run"), "").await?, "test: would change nothing\n");

    lab.repository.commit(&[("node_image", "ami-v2")]).await?;
    lock(&account).faults =
        clm_sim::aws::Faults { failing_resource: Some("Group0".into()), rollbacks_fail: true, ..Default::default() };
    assert!(fail(&mut lab.clm(CLM, "provision")).await?.contains("UPDATE_ROLLBACK_FAILED: Group0"));
    lock(&account).faults = clm_sim::aws::Faults { invalid_resource: Some("Group0".into()), ..Default::default() };
    assert!(
        fail(&mut lab.clm(CLM, "provision"))
            .await?
            .contains("Group0 (AWS::AutoScaling::AutoScalingGroup): Unsupported")
    );
    lock(&account).faults = Default::default();
    run(&mut lab.clm(CLM, "provision"), "").await?;
    assert!(lock(&account).instances().all(|(_, instance)| instance.image == "ami-v2"));

    let stack = lab.repository.files[clm_sim::sample::WORKER_STACK]
        .replace("      MinSize", "      AutoScalingGroupName: named\n      MinSize");
    lab.repository.write(clm_sim::sample::WORKER_STACK, stack);
    lab.repository.commit(&[]).await?;
    assert!(fail(&mut lab.clm(CLM, "provision")).await?.contains("it would replace Group0"));

    lab.records[0]["infrastructure_account"] = json!("aws:999999999999");
    lab.save_registry()?;
    assert!(fail(&mut lab.clm(CLM, "provision")).await?.contains("the credentials are for account 111111111111"));
    assert_eq!(*lock(&lab.sites[0].violations), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn pools_change_market_and_type_shrink_and_go() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("zonal", 3, 3), ("mixed", 4, 4), ("old", 2, 2)]).await?;
    lab.records[0]["node_pools"][0]["config_items"] =
        json!({"group_per_zone": "true", "zones": "eu-central-1a,eu-central-1b,eu-central-1c"});
    lab.save_registry()?;
    lab.repository.commit(&[]).await?;
    run(&mut lab.clm(CLM, "provision"), "").await?;
    let site = &lab.sites[0];
    site.cluster
        .plane
        .apply(&[workloads::app("Deployment", "web", 12, 0.1), workloads::budget("web", "web", 2)])
        .await?;
    site.cluster.watchdog.await_ready("web", 12).await?;
    let zonal = || {
        lock(&site.account)
            .instances()
            .filter(|(group, _)| group.name.contains("zonal"))
            .map(|(_, it)| it.id.clone())
            .collect::<Vec<_>>()
    };
    let before = zonal();

    lab.records[0]["lifecycle_status"] = json!("ready");
    lab.records[0]["node_pools"].as_array_mut().unwrap().pop();
    lab.records[0]["node_pools"][1] = json!({
        "name": "mixed", "profile": "worker", "discount_strategy": "spot", "instance_types": ["m7i.large", "m6i.large"],
        "min_size": 2, "max_size": 2,
    });
    lab.save_registry()?;
    let refusal = fail(&mut lab.clm(CLM, "provision")).await?;
    let (_, consent) = refusal.split_once("allow_destructive_changes to ").expect(&refusal);
    lab.records[0]["config_items"] = json!({"allow_destructive_changes": consent.lines().next()});
    lab.save_registry()?;
    lock(&site.account).faults.impaired_zones.insert("eu-central-1a".into());
    assert!(fail(&mut lab.clm(CLM, "provision")).await?.contains("zone eu-central-1a is impaired"));
    lock(&site.account).faults = Default::default();
    run(&mut lab.clm(CLM, "provision"), "").await?;

    let others: Vec<bool> = lock(&site.account)
        .instances()
        .filter(|(group, _)| !group.name.contains("zonal"))
        .map(|(_, it)| it.spot)
        .collect();
    assert_eq!((zonal(), others, lock(&site.account).groups.len()), (before, vec![true; 2], 4));
    assert!(site.cluster.watchdog.fewest_ready("web") >= 10 && lock(&site.violations).is_empty());
    Ok(())
}

#[tokio::test]
async fn the_scaling_activities_tell_whether_a_machine_that_is_gone_has_repaid_the_surge() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 2, 5)]).await?;
    lab.repository.commit(&[]).await?;
    run(&mut lab.clm(CLM, "provision"), "").await?;
    let account = &lab.sites[0].account;
    let edit = |edit: &dyn Fn(&mut clm_sim::aws::Group)| lock(account).pool("workers").map(edit);
    let size = || lock(account).pool("workers").map(|group| (group.desired, group.instances.len()));
    // The autoscaler has asked for a third machine, and the fourth is surge.
    for was_repaid in [false, true] {
        edit(&|group| group.desired = 4);
        clm_lab::eventually("four machines", async || Ok(size() == Some((4, 4)))).await?;
        let gone = lock(account).instances().map(|(_, instance)| instance.id.clone()).next().unwrap();
        edit(&|group| group.tags.extend([("clm/ledger".into(), format!("format=1 serial=1 surge=1 repay={gone}"))]));
        lock(account).terminate(&gone, was_repaid, clm_sim::SPOT).unwrap();
        run(&mut lab.clm(CLM, "provision"), "").await?;
        assert_eq!(size(), Some((3, 3)), "{was_repaid}");
    }
    Ok(())
}

#[tokio::test]
async fn a_policy_on_the_role_does_not_replace_the_cluster_and_a_plan_has_the_values() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[]).await?;
    let mut commit = async |role: &str, version: &str| {
        let plane = format!(
            "{{Type: AWS::EKS::Cluster, Properties: {{Name: it, Version: '{version}', RoleArn: !GetAtt Role.Arn}} }}"
        );
        let resources = format!("  Role: {{Type: AWS::IAM::Role, Properties: {{ {role} }} }}\n  Plane: {plane}");
        lab.repository
            .write("cluster/cf-manifests/eks.yaml", format!("Metadata: {{StackName: eks}}\nResources:\n{resources}"));
        lab.repository.commit(&[]).await?;
        let plan = clm_lab::programs::attempt(&mut lab.clm(CLM, "plan"), "").await?.stdout;
        anyhow::Ok((plan, clm_lab::programs::attempt(&mut lab.clm(CLM, "provision"), "").await?))
    };
    assert!(commit("RoleName: a", "1.35").await?.1.succeeded);
    let (plan, update) = commit("RoleName: a, ManagedPolicyArns: [more]", "1.36").await?;
    assert!(update.succeeded && plan.contains("Version: 1.35") && plan.contains("Version: 1.36"), "{plan}");
    let (_, update) = commit("RoleName: b, ManagedPolicyArns: [more]", "1.36").await?;
    assert!(
        update.stderr.contains("it would replace Plane") && update.stderr.contains("eks/Plane"),
        "{}",
        update.stderr
    );
    Ok(())
}
