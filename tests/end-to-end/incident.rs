//! The runbook, step by step. The registry and the policy are in the channel's repository, and the state in ConfigMaps.

use anyhow::Result;
use clm_lab::programs::run;
use clm_lab::{Controller, Lab, eventually, workloads};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::CLM;
use crate::halts::{advice, await_releases, head, lab, paste};

const IN_GIT: &str = "--registry git:main:clusters.yaml --rollout-policy git:main:policy.yaml";
const POLICY: &str = "stages:
  - {name: test, match: {environment: test}, gate_interval: 1s}
  - {name: production, match: {}, gate_interval: 1s}
";

async fn commit(lab: &mut Lab, defaults: &[(&str, &str)]) -> Result<String> {
    lab.repository.write("clusters.yaml", json!({"clusters": lab.records}));
    lab.repository.commit(defaults).await
}

async fn start(lab: &Lab, more: &str) -> Result<Controller> {
    let lease =
        format!("--lease default/clm --lease-kubeconfig {}", lab.sites[0].cluster.plane.kubeconfig("lab").display());
    let flags = format!("controller --interval 200ms --api-token-file token {IN_GIT} {lease} {more}");
    Controller::start(&mut lab.clm(CLM, &flags)).await
}

async fn delete_state(lab: &Lab) -> Result<()> {
    let plane = &lab.sites[0].cluster.plane;
    plane.kubectl("delete configmap clm --ignore-not-found").await?;
    plane.kubectl("delete configmaps --selector clm/state=clm").await.map(drop)
}

async fn await_verified(controller: &Controller, release: &str) -> Result<()> {
    let look = async || Ok(controller.json("/api/v1/status").await?["stages"][1]["proven"] == release);
    eventually("the end of the rollout", look).await
}

#[tokio::test]
async fn a_bad_commit_a_bad_edit_and_a_lost_state_are_dealt_with_as_the_runbook_says() -> Result<()> {
    let lab = &mut lab().await?;
    lab.sites[0].cluster.kubelets.join("node", "", "default").await?;
    lab.repository.write("policy.yaml", POLICY);
    let good = commit(lab, &[("release", "v1")]).await?;
    let mut controller = start(lab, "").await?;
    await_verified(&controller, &good).await?;

    // A bad commit.
    let bad = commit(lab, &[("release", "bad")]).await?;
    await_verified(&controller, &bad).await?;
    let history = paste(lab, &controller, "clm history").await?;
    assert!(
        history.starts_with(&bad[..12]) && history.contains("on 2 of 2") && history.contains("change (lab)"),
        "{history}"
    );
    paste(lab, &controller, &format!("clm halt {bad:.7} --reason 'DNS errors'")).await?;
    paste(lab, &controller, "clm rollback --stage production --reason 'DNS errors'").await?;
    await_releases(lab, "bad v1").await?;
    let fix = commit(lab, &[("release", "fixed")]).await?;
    paste(lab, &controller, &advice(lab, &controller, &bad).await?).await?;
    await_verified(&controller, &fix).await?;

    // A halt of a commit inside a push shows with that push.
    lab.repository.git("checkout --quiet -b push").await?;
    let inner = commit(lab, &[("note", "inner")]).await?;
    let push = commit(lab, &[("note", "outer")]).await?;
    lab.repository.git("checkout --quiet -B main").await?;
    await_verified(&controller, &push).await?;
    paste(lab, &controller, &format!("clm halt {inner} --reason 'a doubt'")).await?;
    let story = paste(lab, &controller, &format!("clm history {inner:.7}")).await?;
    assert!(story.contains("halted") && story.contains("a doubt"), "{story}");
    paste(lab, &controller, &format!("clm resume {inner} --reason 'it was fine'")).await?;
    let (first_fix, fix) = (fix, push);

    // A pull request that edits the registry and the policy.
    lab.repository.git("checkout --quiet -b edit").await?;
    lab.records[1]["config_items"] = json!({"release": "edited"});
    lab.repository.write("policy.yaml", POLICY.replace("match: {},", "match: {}, approval: manual,"));
    let edit = commit(lab, &[]).await?;
    let plan = lab.clm(CLM, &format!("plan {IN_GIT} --branch edit")).output().await?;
    let text = String::from_utf8(plan.stdout)?;
    let expected =
        ["registry: config_items.release", "+   data.release: edited", "+  - {name: production, match: {}, approval"];
    assert!(plan.status.code() == Some(2) && expected.iter().all(|line| text.contains(line)), "{text}");
    lab.repository.git("checkout --quiet -B main").await?;
    controller.until("production", |cluster| cluster["waiting"]["reason"] == "approval").await?;
    await_releases(lab, "fixed fixed").await?;
    let status = paste(lab, &controller, "clm status").await?;
    paste(lab, &controller, status.split('`').nth(1).unwrap()).await?;
    await_verified(&controller, &edit).await?;
    paste(lab, &controller, &format!("clm halt {edit:.7} --reason 'wrong value'")).await?;
    let answer = paste(lab, &controller, "clm rollback --stage production --reason 'wrong value'").await?;
    assert!(answer.contains("it puts back production: config_items.release"), "{answer}");
    await_releases(lab, "fixed fixed").await?;

    // Another leader knows all that has happened.
    controller.end(Signal::TERM).await?;
    let mut controller = start(lab, "").await?;
    controller.until("production", |cluster| cluster["release"] == fix).await?;
    let story = paste(lab, &controller, &format!("clm history {bad:.7}")).await?;
    assert!(story.contains("ops rolled back") && story.contains("has had it since"), "{story}");
    let updates = paste(lab, &controller, "clm history --cluster production --output json").await?;
    let releases: Vec<Value> =
        serde_json::from_str::<Vec<Value>>(&updates)?.iter().map(|it| it["release"].clone()).collect();
    assert_eq!(releases, [&good, &bad, &good, &first_fix, &fix, &edit, &fix].map(|id| json!(id)));

    // The state is lost, and restored from a backup.
    let plane = &lab.sites[0].cluster.plane;
    let (main, documents) = (lab.path("state.yaml"), lab.path("documents.yaml"));
    std::fs::write(&main, plane.kubectl("get configmap clm -o yaml").await?)?;
    std::fs::write(&documents, plane.kubectl("get configmaps --selector clm/state=clm -o yaml").await?)?;
    controller.end(Signal::TERM).await?;
    delete_state(lab).await?;
    let mut controller = start(lab, "").await?;
    controller.until("test", |cluster| cluster["waiting"]["reason"] == "state").await?;
    controller.end(Signal::TERM).await?;
    delete_state(lab).await?;
    plane.kubectl(&format!("create -f {} -f {}", main.display(), documents.display())).await?;
    let mut controller = start(lab, "").await?;
    controller.until("production", |cluster| cluster["release"] == fix).await?;
    let status = paste(lab, &controller, "clm status").await?;
    assert!(status.contains("wrong value") && !status.contains("problem:"), "{status}");

    // It is lost with no backup, and with it the rollback.
    controller.end(Signal::TERM).await?;
    delete_state(lab).await?;
    lab.repository.write("policy.yaml", POLICY);
    let newest = commit(lab, &[]).await?;
    let mut controller = start(lab, "").await?;
    controller.until("test", |cluster| cluster["waiting"]["reason"] == "state").await?;
    assert!(paste(lab, &controller, "clm status").await?.contains("--init-state"));
    paste(lab, &controller, &format!("clm halt {newest} --reason 'wrong value'")).await?;
    controller.end(Signal::TERM).await?;
    let controller = start(lab, "--init-state").await?;
    controller.until("test", |cluster| cluster["waiting"]["reason"] == "halt").await?;
    await_releases(lab, "fixed fixed").await?;
    lab.records[1]["config_items"] = json!({"release": "right"});
    commit(lab, &[]).await?;
    paste(lab, &controller, &advice(lab, &controller, &newest).await?).await?;
    await_releases(lab, "fixed right").await
}

#[tokio::test]
async fn with_no_policy_a_deployment_past_its_deadline_fails_in_test_and_a_dead_cluster_delays_no_other() -> Result<()>
{
    let lab = &mut lab().await?;
    lab.sites[0].cluster.kubelets.join("node", "", "default").await?;
    // It takes connections, and never answers.
    let dead = std::net::TcpListener::bind("127.0.0.1:0")?;
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(lab.path("kubeconfig"))?)?;
    let add = |list: &mut Value, entry: Value| list.as_array_mut().unwrap().push(entry);
    add(
        &mut kubeconfig["clusters"],
        json!({"name": "dead", "cluster": {"server": format!("https://{}", dead.local_addr()?)}}),
    );
    add(&mut kubeconfig["contexts"], json!({"name": "dead", "context": {"cluster": "dead"}}));
    std::fs::write(lab.path("kubeconfig"), kubeconfig.to_string())?;
    for number in 0..3 {
        let mut record = lab.records[1].clone();
        (record["id"], record["config_items"]) =
            (json!(format!("dead-{number}")), json!({"kubeconfig_context": "dead"}));
        lab.records.push(record);
    }
    lab.save_registry()?;
    let good = lab.repository.commit(&[("release", "v1")]).await?;
    let controller = Controller::start(&mut lab.clm(CLM, "controller --interval 200ms")).await?;
    controller.until_at("production", &good).await?;
    assert_eq!(controller.cluster("dead-0").await?["update"]["place"], "left");

    let mut web = workloads::app("Deployment", "web", 1, 0.1);
    web["spec"]["progressDeadlineSeconds"] = 3.into();
    web["spec"]["template"]["metadata"]["annotations"]["lab/fate"] = "never".into();
    lab.repository.write("cluster/manifests/web/web.yaml", web);
    let bad = lab.repository.commit(&[("release", "bad")]).await?;
    controller.until("test", |cluster| cluster["state"] == "failed").await?;
    await_releases(lab, "bad v1").await?;
    let story = controller.json(&format!("/api/v1/revisions/{}", head(&controller).await?)).await?;
    assert!(story["id"] == bad && story["clusters"].to_string().contains("past its progress deadline"), "{story}");
    Ok(())
}

#[tokio::test]
async fn a_config_map_of_format_1_that_is_full_of_errors_opens_whole_and_then_has_room_for_an_order() -> Result<()> {
    let lab = &lab().await?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = || std::iter::repeat_with(|| random.alphanumeric()).take(2000).collect::<String>();
    let mut failed = || json!({"status": {"problems": Vec::from_iter((0..25).map(|_| json!({"title": noise()})))}});
    let clusters: serde_json::Map<_, _> = (0..26).map(|at| (format!("gone-{at}"), failed())).collect();
    let mut state = json!({"format": 1, "clusters": clusters});
    state["clusters"]["production"] = json!({"status": {"problems": [{"title": "from 0.2.1"}]}});
    std::fs::write(lab.path("state.json"), state.to_string())?;
    run(tokio::process::Command::new("gzip").arg(lab.path("state.json")), "").await?;
    assert!(std::fs::metadata(lab.path("state.json.gz"))?.len() > 960_000);
    let plane = &lab.sites[0].cluster.plane;
    plane.kubectl(&format!("create configmap clm --from-file {}", lab.path("state.json.gz").display())).await?;

    let mut records = lab.records.clone();
    records.iter_mut().for_each(|record| record["config_items"] = json!({"cluster_update_block": ""}));
    std::fs::write(lab.path("blocked.yaml"), json!({"clusters": records}).to_string())?;
    let flags = "controller --registry blocked.yaml --api-token-file token --lease default/clm --lease-kubeconfig";
    let flags = format!("{flags} {}", plane.kubeconfig("lab").display());
    for _ in 0..2 {
        let mut controller = Controller::start(&mut lab.clm(CLM, &flags)).await?;
        controller.until("production", |it| it["status"]["problems"][0]["title"] == "from 0.2.1").await?;
        eventually("the first poll", async || Ok(controller.text("/readyz").await.is_ok())).await?;
        paste(lab, &controller, &format!("clm halt {} --reason {}", head(&controller).await?, &noise()[..500])).await?;
        controller.end(Signal::TERM).await?;
    }
    assert!(plane.kubectl("get configmap clm -o yaml").await?.len() < 10_000);
    assert!(plane.list("/api/v1/namespaces/default/configmaps?labelSelector=clm/state").await?.len() > 26);
    Ok(())
}
