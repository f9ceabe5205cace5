//! A registry and a channel that go wrong under a running controller, and the manual's way to install from git.

use anyhow::Result;
use clm_lab::programs::{fail, run};
use clm_lab::{Controller, checkout, eventually};
use tokio::process::Command;

use crate::offline::{clm, folder};

const RECORD: &str = "clusters:\n- id: one\n  provider: kubernetes\n  channel: main\n  lifecycle_status: ready\n";

#[tokio::test]
async fn a_block_or_a_window_that_is_cut_off_holds_until_more_polls_agree() -> Result<()> {
    for item in ["cluster_update_block: an incident", "maintenance_window: cron(0 0 29 2 *) 1m"] {
        for (interval, end, holds) in [("1h", "", true), ("1h", "...\n", false), ("200ms", "", false)] {
            let (folder, _) = folder(&format!("{RECORD}  config_items:\n    {item}\n")).await?;
            std::fs::write(folder.path().join("secret"), "open")?;
            let flags = format!("controller --directory channel --webhook-secret-file secret --interval {interval}");
            let controller = Controller::start(&mut clm(&folder, &flags)).await?;
            let reason = controller
                .until("one", |it| it["waiting"]["reason"] == "blocked" || it["waiting"]["reason"] == "window")
                .await?["waiting"]["reason"]
                .take();
            std::fs::write(folder.path().join("clusters.yaml"), format!("{RECORD}{end}"))?;
            controller.poll_now("open").await?;
            if holds {
                eventually("the warning", async || Ok(controller.log().contains("more polls agree"))).await?;
                assert_eq!(controller.cluster("one").await?["waiting"]["reason"], reason);
            } else {
                eventually("an update", async || Ok(controller.log().contains("updating to"))).await?;
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_branch_that_is_deleted_is_logged_once() -> Result<()> {
    let (folder, repository) = folder(RECORD).await?;
    let controller =
        Controller::start(&mut clm(&folder, "controller --config-source main:git:channel --interval 100ms")).await?;
    eventually("an update", async || Ok(controller.log().contains("updating to"))).await?;
    repository.git("branch --move main other").await?;
    eventually("the warning", async || Ok(controller.log().contains("get no update"))).await?;
    repository.git("branch --move other main").await?;
    eventually("its return", async || Ok(controller.log().contains("channel main is back"))).await?;
    assert_eq!(controller.log().matches("get no update").count(), 1);
    Ok(())
}

/// A build would take too long, so it asks for a binary that is not there. Cargo says so once it has the package.
#[tokio::test]
async fn the_manuals_command_finds_the_package_in_a_repository_with_no_tag() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let repository = folder.path().join("clm.git");
    for step in ["init --quiet", "add --all", "-c user.name=lab -c user.email=lab@example.org commit --quiet -m copy"] {
        let mut git = Command::new("git");
        git.current_dir(checkout("")).env("GIT_DIR", &repository).env("GIT_WORK_TREE", checkout(""));
        run(git.env("GIT_CONFIG_GLOBAL", "/dev/null").args(step.split(' ')), "").await?;
    }
    let manual = std::fs::read_to_string(checkout("docs/install.md"))?;
    let line = manual.lines().find_map(|line| line.strip_prefix("cargo install ")).unwrap();
    let line = line.replace("https://example.org/clm.git", &format!("file://{}", repository.display()));
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&folder).arg("install").args(line.split(' ')).args(["--bin", "absent", "--root", "root"]);
    let complaint = fail(&mut cargo).await?;
    assert!(complaint.contains("Installing clm v") && complaint.contains("no bin target named"), "{complaint}");
    Ok(())
}
