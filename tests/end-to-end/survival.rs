//! Kills, restarts and a full disk.

use std::time::Duration;

use anyhow::Result;
use clm_lab::programs::run;
use clm_lab::{Cluster, Controller, Lab, eventually, lock, workloads};
use rustix::process::Signal;
use tokio::process::Command;

use crate::CLM;

const FLAGS: &str = "controller --interval 300ms --state-dir state --retry-interval 1s";

async fn start(size: u32) -> Result<(Lab, String)> {
    let mut lab = Lab::start(&["test"], &[("workers", size, size)]).await?;
    let first = lab.repository.commit(&[("load_balanced", "true"), ("zones", "eu-central-1a,eu-central-1b")]).await?;
    Ok((lab, first))
}

async fn populate(lab: &Lab) -> Result<()> {
    let cluster = &lab.sites[0].cluster;
    cluster.plane.apply(&[workloads::app("Deployment", "web", 8, 0.2), workloads::budget("web", "web", 1)]).await?;
    cluster.watchdog.await_ready("web", 8).await
}

async fn assert_whole(lab: &Lab, image: &str, size: u32) -> Result<()> {
    let site = &lab.sites[0];
    let group = lock(&site.account).pool("workers").unwrap().clone();
    assert_eq!(group.instances.iter().map(|it| it.image.as_str()).collect::<Vec<_>>(), vec![image; size as usize]);
    assert_eq!(
        (group.min, group.desired, group.max, group.suspended.len(), group.tags.get("clm/ledger")),
        (size, size, size, 0, None)
    );
    eventually("the old nodes to go", async || {
        Ok(site.cluster.plane.list("/api/v1/nodes").await?.len() == size as usize)
    })
    .await?;
    assert_eq!(
        (site.cluster.marks().await?, lock(&site.violations).clone(), site.cluster.watchdog.fewest_ready("web")),
        (vec![], vec![], 7)
    );
    Ok(())
}

#[tokio::test]
async fn a_roll_finishes_through_twenty_kills_at_seeded_points() -> Result<()> {
    let (mut lab, first) = start(6).await?;
    let mut controller = Controller::start(&mut lab.clm(CLM, FLAGS)).await?;
    controller.until("test", |cluster| cluster["lifecycle_status"] == "ready").await?;
    controller.until_at("test", &first).await?;
    populate(&lab).await?;
    let (commit, mut random) =
        (lab.repository.commit(&[("node_image", "ami-v2")]).await?, fastrand::Rng::with_seed(20));
    // Of AWS, and of the cluster's API.
    let changes = || {
        let requests = lab.sites[0].cluster.plane.requests("clm")?;
        anyhow::Ok(
            lock(&lab.aws.control).changes().len()
                + requests.iter().filter(|(verb, ..)| verb == "patch" || verb == "create").count(),
        )
    };
    for kill in 0..20 {
        let point = changes()? + random.usize(1..=4);
        while changes()? < point {
            assert!(
                !controller.log().contains(&format!("updated to {commit}")),
                "the roll was over before kill {kill}"
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        controller.end(Signal::KILL).await?;
        controller = Controller::start(&mut lab.clm(CLM, FLAGS)).await?;
    }
    controller.until_at("test", &commit).await?;
    assert_whole(&lab, "ami-v2", 6).await
}

#[tokio::test]
async fn a_drain_goes_on_through_a_restart_of_the_api_server() -> Result<()> {
    let mut cluster = Cluster::start(&["old"]).await?;
    cluster.plane.apply(&[workloads::app("Deployment", "web", 6, 1.0), workloads::budget("web", "web", 1)]).await?;
    cluster.watchdog.await_ready("web", 6).await?;
    cluster.kubelets.join("new", "", "default").await?;
    let mut drain = Command::new(CLM);
    drain.args(["drain", "old", "--timeout", "5m", "--kubeconfig"]).arg(cluster.plane.kubeconfig("clm"));
    let restart = async {
        eventually("an eviction", async || Ok(!cluster.kubelets.pods("new").await?.is_empty())).await?;
        assert!(cluster.kubelets.pods("old").await?.len() > 1);
        cluster.plane.restart_api_server().await
    };
    tokio::try_join!(run(&mut drain, ""), restart)?;
    assert_eq!((cluster.kubelets.pods("old").await?.len(), cluster.watchdog.fewest_ready("web")), (0, 5));
    assert_eq!(cluster.marks().await?, ["unschedulable"]);
    Ok(())
}

/// The state directory is a small file system of the controller's own, in a namespace that needs no privilege.
#[tokio::test]
async fn a_full_disk_loses_nothing_and_the_roll_finishes_once_there_is_room() -> Result<()> {
    let (mut lab, first) = start(2).await?;
    std::fs::create_dir(lab.path("state"))?;
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        r#"mount -t tmpfs -o size=256k tmpfs state && exec "$@""#,
        "sh",
        CLM,
    ]);
    clm_lab::aws::confine(
        command.current_dir(&lab.folder).args(Lab::FLAGS.split(' ')).args(FLAGS.split(' ')),
        &lab.aws.url,
    );
    let controller = Controller::start(&mut command).await?;
    let state = std::path::PathBuf::from(format!("/proc/{}/cwd/state", controller.id().unwrap()));
    let fill = || {
        assert_eq!(
            std::fs::write(state.join("filler"), [0; 1 << 20]).unwrap_err().kind(),
            std::io::ErrorKind::StorageFull
        )
    };
    let stored = async || {
        // SQLite would resolve the link into the controller's namespace to a path in this one.
        let copy = tempfile::tempdir()?;
        run(Command::new("cp").arg("-rT").arg(&state).arg(copy.path()), "").await?;
        let store = clm_sources::StateFile::for_reading(copy.path());
        let stored = clm_engine::StateCell::open(std::sync::Arc::new(store)).await?;
        anyhow::Ok((stored.state(), stored.cluster(&"test".into()).record.clone().unwrap().status))
    };
    controller.until("test", |cluster| cluster["lifecycle_status"] == "ready").await?;
    controller.until_at("test", &first).await?;
    populate(&lab).await?;

    // Nothing begins that cannot be recorded.
    let (before, changes) = (stored().await?, lock(&lab.aws.control).changes().len());
    fill();
    let commit = lab.repository.commit(&[("node_image", "ami-v2")]).await?;
    controller
        .until("test", |cluster| cluster["waiting"]["detail"].as_str().is_some_and(|why| why.contains("No space left")))
        .await?;
    assert_eq!((stored().await?, lock(&lab.aws.control).changes().len()), (before, changes));
    std::fs::remove_file(state.join("filler"))?;

    // What has begun goes on, and its end is recorded later.
    controller.until("test", |cluster| cluster["update"]["phase"] == "workers").await?;
    fill();
    controller
        .until("test", |cluster| {
            cluster["waiting"]["detail"].as_str().is_some_and(|why| why.contains("record the end"))
        })
        .await?;
    assert!(stored().await?.1.next_version.starts_with(&commit));
    std::fs::remove_file(state.join("filler"))?;
    controller.until_at("test", &commit).await?;
    assert_whole(&lab, "ami-v2", 2).await
}
