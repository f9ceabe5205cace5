//! Two real processes and a real Lease.

use anyhow::Result;
use clm_lab::programs::{fail, run};
use clm_lab::{Controller, Lab, Relay, eventually, lock, workloads};
use jiff::Timestamp;
use rustix::process::Signal;

use crate::CLM;

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases/clm";

async fn leads(controller: &Controller) -> Result<bool> {
    let status = controller.json("/api/v1/status").await?;
    Ok(status["standby"] == false && status["ready"] == true)
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_before_its_lease_expires_and_a_standby_carries_on() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 2, 2)]).await?;
    let first = lab.repository.commit(&[("drain_poll_interval", "200ms")]).await?;
    let port = |url: &str| url.rsplit(':').next().unwrap().to_owned();
    let server = port(&lab.sites[0].cluster.plane.server);
    let relay = Relay::start(Some(server.parse()?)).await?;
    let direct = std::fs::read_to_string(lab.sites[0].cluster.plane.kubeconfig("lab"))?;
    for (name, text) in [
        ("direct", direct.clone()),
        ("relayed", direct.replace(&format!(":{server}"), &format!(":{}", relay.port))),
        ("token", "open".into()),
    ] {
        std::fs::write(lab.path(name), text)?;
    }
    let start = async |lab: &Lab, way: &str| {
        Controller::start(&mut lab.clm(
            CLM,
            &format!("controller --interval 300ms --lease default/clm --lease-kubeconfig {way} --api-token-file token"),
        ))
        .await
    };
    let old = start(&lab, "relayed").await?;
    old.until_at("test", &first).await?;
    let mut standby = start(&lab, "direct").await?;

    // A blocked drain keeps the leader writing, five times a second, to a cluster that it can still reach.
    lab.sites[0]
        .cluster
        .plane
        .apply(&[workloads::app("Deployment", "web", 2, 0.1), workloads::budget("web", "web", 0)])
        .await?;
    lab.sites[0].cluster.watchdog.await_ready("web", 2).await?;
    let second = lab.repository.commit(&[("node_image", "ami-v2")]).await?;
    let plane = &lab.sites[0].cluster.plane;
    let evictions = || plane.requests("clm").unwrap().iter().filter(|(_, path, _)| path.contains("eviction")).count();
    eventually("evictions", async || Ok(evictions() > 2)).await?;
    assert!(leads(&old).await? && !leads(&standby).await?);
    drop(relay);
    eventually("the leader to stop", async || Ok(!leads(&old).await?)).await?;
    let (stopped, lease, writes) = (Timestamp::now(), plane.get(LEASE).await?, evictions());
    let renewed: Timestamp = lease["spec"]["renewTime"].as_str().unwrap().parse()?;
    assert!(
        lease["spec"]["leaseTransitions"] == 0
            && stopped.duration_since(renewed).as_secs() < lease["spec"]["leaseDurationSeconds"].as_i64().unwrap()
    );
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert!(evictions() <= writes + 1 || plane.get(LEASE).await?["spec"]["leaseTransitions"] == 1);

    // The standby finishes the roll. A halt outlasts its crash, and a clean stop gives the Lease up.
    eventually("the standby", async || leads(&standby).await).await?;
    plane.apply(&[workloads::budget("web", "web", 1)]).await?;
    standby.until_at("test", &second).await?;
    let mut halt = tokio::process::Command::new(CLM);
    run(
        halt.current_dir(&lab.folder)
            .args(["halt", &second, "--server", &standby.url])
            .args("--api-token-file token --by ops --reason test".split(' ')),
        "",
    )
    .await?;
    let mut third = start(&lab, "direct").await?;
    standby.end(Signal::KILL).await?;
    eventually("the third", async || leads(&third).await).await?;
    assert_eq!(third.json("/api/v1/status").await?["orders"][0]["order"], "halt");
    let provision = || lab.clm(CLM, "provision --lease default/clm --lease-kubeconfig direct");
    assert!(fail(&mut provision()).await?.contains("holds the Lease"));
    assert!(!third.log().contains("updating to") && third.end(Signal::TERM).await?.success());
    assert_eq!(plane.get(LEASE).await?["spec"]["holderIdentity"], "");
    assert!(fail(&mut provision()).await?.contains("ops halted"));
    assert_eq!(plane.get(LEASE).await?["spec"]["holderIdentity"], "");
    assert!(lock(&lab.sites[0].violations).is_empty() && lab.sites[0].cluster.marks().await?.is_empty());
    Ok(())
}
