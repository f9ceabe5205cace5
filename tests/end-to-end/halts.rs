//! A halt holds through later revisions of real sources, through `clm provision`, and when the state moves.

use anyhow::Result;
use clm_lab::programs::{fail, run};
use clm_lab::{ControlPlane, Controller, Lab, eventually};
use rustix::process::Signal;
use serde_json::json;
use tokio::process::Command;

use crate::CLM;

const CONTROLLER: &str = "controller --interval 200ms --api-token-file token";
const SETTINGS: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Cluster.ID }} }, data: {release: {{ .Cluster.ConfigItems.release }} }}";

/// Two entries of the provider `kubernetes` on one API server. Each has a ConfigMap with its release.
pub async fn lab() -> Result<Lab> {
    let mut lab = Lab::start(&["test"], &[]).await?;
    let record = |id: &str| json!({"id": id, "provider": "kubernetes", "channel": "main", "environment": id, "lifecycle_status": "ready"});
    lab.records = vec![record("test"), record("production")];
    lab.save_registry()?;
    let plane = &lab.sites[0].cluster.plane;
    std::fs::write(lab.path("kubeconfig"), ControlPlane::joint_kubeconfig(&[("test", plane), ("production", plane)]))?;
    std::fs::write(lab.path("token"), "open")?;
    lab.repository.files.retain(|path, _| path == "cluster/config-defaults.yaml");
    lab.repository.write("cluster/manifests/web/settings.yaml", SETTINGS);
    lab.repository.commit(&[]).await?;
    Ok(lab)
}

/// Runs a command line as a person would paste it.
pub async fn paste(lab: &Lab, controller: &Controller, line: &str) -> Result<String> {
    let mut shell = Command::new("sh");
    shell.current_dir(&lab.folder).env("CLM", CLM).arg("-c").arg(format!("clm() {{ \"$CLM\" \"$@\"; }}; {line}"));
    run(shell.env("CLM_SERVER", &controller.url).env("CLM_API_TOKEN_FILE", "token").env("USER", "ops"), "").await
}

pub async fn await_releases(lab: &Lab, expected: &str) -> Result<()> {
    let question = "get configmaps test production -o jsonpath={.items[*].data.release}";
    eventually(expected, async || Ok(lab.sites[0].cluster.plane.kubectl(question).await? == expected)).await
}

/// The command that `clm status` gives, once it is for the head and test has proved that.
pub async fn advice(lab: &Lab, controller: &Controller, head_before: &str) -> Result<String> {
    let mut command = String::new();
    let look = async || {
        let test = &controller.json("/api/v1/status").await?["stages"][0];
        let head = test["proven"].as_str().unwrap_or_default();
        command = paste(lab, controller, "clm status").await?.split('`').nth(1).unwrap_or_default().to_owned();
        Ok(test["head"] == head && head != head_before && command.contains(&format!("--fixed-by {head:.12}")))
    };
    eventually("the advice", look).await?;
    Ok(command)
}

pub async fn head(controller: &Controller) -> Result<String> {
    Ok(controller.json("/api/v1/status").await?["stages"][0]["head"].as_str().unwrap().to_owned())
}

#[tokio::test]
async fn a_rollback_holds_through_other_commits_and_provision_until_the_fix_or_a_revert() -> Result<()> {
    let lab = &mut lab().await?;
    lab.repository.commit(&[("release", "v1")]).await?;
    let mut controller = Controller::start(&mut lab.clm(CLM, CONTROLLER)).await?;
    let await_proved = async |controller: &Controller| {
        let is_proved = |stage: &serde_json::Value| stage["proven"] == stage["head"];
        eventually("the proof", async || Ok(is_proved(&controller.json("/api/v1/status").await?["stages"][1]))).await
    };
    await_releases(lab, "v1 v1").await?;
    await_proved(&controller).await?;
    lab.repository.commit(&[("release", "bad")]).await?;
    await_releases(lab, "bad bad").await?;
    let bad = head(&controller).await?;
    paste(lab, &controller, "clm rollback --stage production --reason 'DNS errors'").await?;
    await_releases(lab, "bad v1").await?;

    lab.repository.write("cluster/README.md", "No typo.");
    lab.repository.commit(&[]).await?;
    advice(lab, &controller, &bad).await?;
    let typo = head(&controller).await?;
    assert!(fail(&mut lab.clm(CLM, "provision")).await?.contains("a controller is using the state directory"));
    assert!(controller.end(Signal::TERM).await?.success());
    let complaint = fail(&mut lab.clm(CLM, "provision")).await?;
    assert!(complaint.contains("has a halted change") && complaint.contains("production: skipped"), "{complaint}");
    let complaint = fail(&mut lab.clm(CLM, "provision --cluster production --state-dir mistyped")).await?;
    assert!(complaint.contains("its state is not in mistyped"), "{complaint}");
    run(&mut lab.clm(CLM, "provision --cluster test --state-dir mistyped --dry-run"), "").await?;
    run(&mut lab.clm(CLM, "provision --cluster test --state-dir mistyped --without-state"), "").await?;
    await_releases(lab, "bad v1").await?;

    let controller = Controller::start(&mut lab.clm(CLM, CONTROLLER)).await?;
    lab.repository.commit(&[("release", "fixed")]).await?;
    let command = advice(lab, &controller, &typo).await?;
    await_releases(lab, "fixed v1").await?;
    paste(lab, &controller, &command).await?;
    await_releases(lab, "fixed fixed").await?;

    // A revert needs no order.
    await_proved(&controller).await?;
    lab.repository.commit(&[("release", "worse")]).await?;
    await_releases(lab, "worse worse").await?;
    paste(lab, &controller, "clm rollback --stage production --reason again").await?;
    await_releases(lab, "worse fixed").await?;
    lab.repository.commit(&[("release", "fixed")]).await?;
    await_releases(lab, "fixed fixed").await?;
    lab.repository.commit(&[("release", "better")]).await?;
    await_releases(lab, "better better").await
}

#[tokio::test]
async fn the_default_state_is_in_the_home_and_one_in_the_temporary_directory_is_brought_along() -> Result<()> {
    let lab = lab().await?;
    std::fs::create_dir(lab.path("tmp"))?;
    let start = async |flags: &str| {
        let mut command = Command::new(CLM);
        command.current_dir(&lab.folder).env("TMPDIR", lab.path("tmp")).env("HOME", lab.path("home"));
        clm_lab::aws::confine(&mut command, &lab.aws.url);
        let flags =
            format!("{CONTROLLER} --registry clusters.yaml --kubeconfig kubeconfig --directory channel {flags}");
        Controller::start(command.env_remove("XDG_STATE_HOME").args(flags.split_whitespace())).await
    };
    let mut controller = start("--workdir tmp/clm-workdir").await?;
    controller.until("production", |cluster| cluster["state"] == "up_to_date").await?;
    let first = head(&controller).await?;
    paste(&lab, &controller, &format!("clm halt {first} --reason 'DNS errors'")).await?;
    controller.end(Signal::TERM).await?;

    start("").await?.end(Signal::TERM).await?;
    std::fs::remove_dir_all(lab.path("tmp/clm-workdir"))?;
    std::fs::write(lab.path("channel/cluster/README.md"), "No typo.")?;
    let controller = start("").await?;
    assert!(advice(&lab, &controller, &first).await?.contains(&first[..12]));
    assert!(lab.path("home/.local/state/clm/revisions").join(first).exists());
    Ok(())
}

#[tokio::test]
async fn on_a_terminal_provision_asks_before_it_takes_several_clusters() -> Result<()> {
    let lab = &lab().await?;
    let answer = async |text: &str| {
        let mut terminal = Command::new("script");
        let line = format!("{CLM} provision {}", Lab::FLAGS);
        terminal.current_dir(&lab.folder).args(["--quiet", "--return", "--command", &line, "/dev/null"]);
        clm_lab::aws::confine(&mut terminal, &lab.aws.url);
        run(&mut terminal, text).await
    };
    answer("no\n").await.unwrap_err();
    lab.sites[0].cluster.plane.kubectl("get configmap test").await.unwrap_err();
    assert!(answer("yes\n").await?.contains("Update 2 clusters now"));
    await_releases(lab, "v1 v1").await
}

#[tokio::test]
async fn a_leader_writes_all_of_its_state_again_when_its_config_maps_are_deleted() -> Result<()> {
    let mut lab = lab().await?;
    lab.records[1]["config_items"] = json!({"cluster_update_block": "true"});
    lab.save_registry()?;
    let mut command = lab.clm(CLM, &format!("{CONTROLLER} --lease default/clm --lease-kubeconfig"));
    let controller = Controller::start(command.arg(lab.sites[0].cluster.plane.kubeconfig("lab"))).await?;
    controller.until_at("test", &lab.repository.commit(&[("release", "v1")]).await?).await?;
    let plane = &lab.sites[0].cluster.plane;
    let parts = async || plane.kubectl("get configmaps -l clm/state=clm -o name").await;
    eventually("both clusters and the history", async || Ok(parts().await?.lines().count() == 3)).await?;
    let before = parts().await?;
    plane.kubectl("delete configmaps -l clm/state=clm").await?;
    lab.repository.commit(&[("release", "v2")]).await?;
    eventually("all the parts", async || Ok(parts().await? == before)).await
}
