//! `clm-agent`, with the rights that `manifests/clm-agent.yaml` and `deploy/iam/agent.json` give it.

use std::path::Path;

use anyhow::Result;
use clm_lab::aws::metadata;
use clm_lab::programs::{fail, run};
use clm_lab::{Lab, aws, eventually, lock, workloads};
use clm_sim::node_name;
use serde_json::json;
use tokio::process::{Child, Command};

use crate::CLM;

async fn start(size: u32) -> Result<Lab> {
    let mut lab = Lab::start(&["test"], &[("workers", size, size)]).await?;
    lab.repository.commit(&[]).await?;
    run(&mut lab.clm(CLM, "provision"), "").await?;
    lab.records[0]["lifecycle_status"] = json!("ready");
    lab.save_registry()?;
    let cluster = &lab.sites[0].cluster;
    cluster.plane.apply_shipped("clm-agent.yaml").await?;
    cluster.plane.apply(&[workloads::app("Deployment", "web", 6, 0.2), workloads::budget("web", "web", 1)]).await?;
    cluster.watchdog.await_ready("web", 6).await.map(|()| lab)
}

fn agent(lab: &Lab, kubeconfig: &Path, arguments: &str) -> Result<Child> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_clm-agent"));
    aws::confine(&mut command, &lab.aws.url);
    command.env("AWS_ACCESS_KEY_ID", aws::AGENT_KEY).args(arguments.split(' ')).arg("--kubeconfig").arg(kubeconfig);
    Ok(command
        .stderr(std::fs::File::options().append(true).create(true).open(lab.path("agent.log"))?)
        .kill_on_drop(true)
        .spawn()?)
}

fn instances(lab: &Lab) -> Vec<(String, String)> {
    lock(&lab.sites[0].account).instances().map(|(_, it)| (it.id.clone(), it.image.clone())).collect()
}

#[tokio::test]
async fn it_replaces_the_nodes_that_are_granted_and_none_beside_an_image_that_never_boots() -> Result<()> {
    let mut lab = start(2).await?;
    let kubeconfig = lab.sites[0].cluster.plane.kubeconfig_of("clm-agent-replace", None).await?;
    let (_agent, before) = (agent(&lab, &kubeconfig, "replace")?, instances(&lab));
    lab.repository.commit(&[("node_image", "ami-broken"), ("node_join_timeout", "5s")]).await?;
    for strategy in ["rolling", "clc"] {
        assert!(
            fail(&mut lab.clm(CLM, &format!("provision --update-strategy {strategy}")))
                .await?
                .contains("has not joined")
        );
        assert!(
            before.iter().all(|old| instances(&lab).contains(old))
                && lab.sites[0].cluster.watchdog.fewest_ready("web") == 6
        );
    }
    lab.repository.commit(&[("node_image", "ami-v2"), ("node_join_timeout", "5m")]).await?;
    run(&mut lab.clm(CLM, "provision --update-strategy clc"), "").await?;
    let site = &lab.sites[0];
    assert_eq!(instances(&lab).iter().map(|(_, image)| image).collect::<Vec<_>>(), ["ami-v2"; 2]);
    assert_eq!(lock(&lab.aws.control).agent_calls, ["TerminateInstanceInAutoScalingGroup"; 2]);
    assert!(site.cluster.plane.requests("clm")?.iter().all(|(_, path, _)| !path.contains("/eviction")));
    eventually("the old nodes to go", async || Ok(site.cluster.marks().await?.is_empty())).await?;
    assert_eq!((lock(&site.violations).clone(), site.cluster.watchdog.fewest_ready("web")), (vec![], 5));
    Ok(())
}

#[tokio::test]
async fn it_drains_its_node_on_a_spot_notice_and_completes_a_hook_only_once_that_is_drained() -> Result<()> {
    let lab = start(3).await?;
    let (site, mut guards) = (&lab.sites[0], Vec::new());
    let plane = &site.cluster.plane;
    for (id, _) in &instances(&lab)[..2] {
        let facts = metadata::Facts::default();
        lock(&facts)
            .extend([("instance-id", id.clone()), ("autoscaling/target-lifecycle-state", "InService".to_owned())]);
        let find = format!(
            "get pods -n kube-system -l component=guard --field-selector spec.nodeName={} -o name",
            node_name(id)
        );
        eventually("the guard's pod", async || Ok(!plane.kubectl(&find).await?.is_empty())).await?;
        let kubeconfig =
            plane.kubeconfig_of("clm-agent-guard", plane.kubectl(&find).await?.trim().strip_prefix("pod/")).await?;
        let flags = format!(
            "guard --interval 100ms --node-name {} --metadata-endpoint {}",
            node_name(id),
            metadata::serve(facts.clone()).await?
        );
        guards.push((id.clone(), facts, agent(&lab, &kubeconfig, &flags)?));
    }
    let pods_on = async |id: &str| {
        anyhow::Ok(
            plane
                .list(&format!("/api/v1/namespaces/default/pods?fieldSelector=spec.nodeName%3D{}", node_name(id)))
                .await?
                .len(),
        )
    };
    let ((spot, spot_facts, _), (hooked, hook_facts, _)) = (&guards[0], &guards[1]);
    assert!(pods_on(spot).await? > 0 && site.cluster.marks().await?.is_empty());

    lock(spot_facts)
        .insert("spot/instance-action", r#"{"action": "terminate", "time": "2027-03-01T00:02:00Z"}"#.to_owned());
    eventually("the drain", async || Ok(std::fs::read_to_string(lab.path("agent.log"))?.contains("is drained")))
        .await?;
    assert_eq!(
        (
            pods_on(spot).await?,
            plane.get(&format!("/api/v1/nodes/{}", node_name(spot))).await?["spec"]["unschedulable"].clone()
        ),
        (0, json!(true))
    );

    plane.apply(&[workloads::pod("db", &node_name(hooked), None), workloads::budget("db", "db", 0)]).await?;
    site.cluster.watchdog.await_ready("db", 1).await?;
    lock(&site.account).hooked.insert(hooked.clone(), "clm-agent".to_owned());
    lock(hook_facts).insert("autoscaling/target-lifecycle-state", "Terminated".to_owned());
    let has_called = |action: &str| lock(&lab.aws.control).agent_calls.iter().any(|call| call == action);
    eventually("all but the blocked pod to go", async || {
        Ok(pods_on(hooked).await? == 1 && has_called("RecordLifecycleActionHeartbeat"))
    })
    .await?;
    assert!(!has_called("CompleteLifecycleAction"));
    plane.kubectl("delete poddisruptionbudget db").await?;
    eventually("the hook", async || Ok(plane.get(&format!("/api/v1/nodes/{}", node_name(hooked))).await.is_err()))
        .await?;
    assert_eq!((lock(&site.violations).clone(), site.cluster.watchdog.fewest_ready("web")), (vec![], 5));
    assert_eq!(lock(&lab.aws.control).denied, [""; 0]);
    Ok(())
}
