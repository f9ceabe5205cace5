//! `clm drain` on a real API server.

use anyhow::Result;
use clm_lab::programs::{fail, run};
use clm_lab::workloads::{app, budget, pod};
use clm_lab::{Cluster, eventually};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::CLM;

fn drain(cluster: &Cluster, arguments: &str) -> Command {
    let mut command = Command::new(CLM);
    command.arg("drain").args(arguments.split(' ')).env("KUBECONFIG", cluster.plane.kubeconfig("clm"));
    command
}

#[tokio::test]
async fn it_empties_a_node_within_its_budgets_and_never_lists_all_pods() -> Result<()> {
    let cluster = Cluster::start(&["a"]).await?;
    let mut solo = app("Deployment", "solo", 1, 0.5);
    solo["spec"]["template"]["metadata"]["annotations"]["clm/surge-on-drain"] = json!("true");
    let mut loose = pod("loose", "a", None);
    loose["spec"]["volumes"] = json!([{"name": "scratch", "emptyDir": {}}]);
    let apps = [
        app("Deployment", "web", 6, 0.2),
        app("DaemonSet", "agent", 1, 0.2),
        solo,
        loose,
        pod("done", "a", Some("finish")),
    ];
    cluster.plane.apply(&[&apps[..], &[budget("web", "web", 1), budget("solo", "solo", 0)]].concat()).await?;
    for (name, count) in [("web", 6), ("agent", 1), ("solo", 1), ("loose", 1)] {
        cluster.watchdog.await_ready(name, count).await?;
    }
    cluster.kubelets.join("b", "", "spare").await?;

    let forecast = run(&mut drain(&cluster, "--selector pool=default --dry-run"), "").await?;
    assert!(
        forecast.contains("default/loose: no controller will recreate it; its emptyDir data is lost")
            && forecast.contains("stays   default/done"),
        "{forecast}"
    );
    assert!(fail(&mut drain(&cluster, "a nowhere")).await?.contains("no node named nowhere"));
    assert!(cluster.plane.requests("clm")?.iter().all(|(verb, ..)| ["get", "list", "watch"].contains(&verb.as_str())));

    let reports: Value = serde_json::from_str(&run(&mut drain(&cluster, "a --output json"), "").await?)?;
    assert_eq!((&reports[0]["stage"], &reports[0]["pods_gone"]), (&json!("drained"), &json!(8)));
    assert_eq!(cluster.plane.list("/api/v1/pods?fieldSelector=spec.nodeName=a").await?.len(), 2);
    assert_eq!((cluster.watchdog.fewest_ready("web"), cluster.watchdog.fewest_ready("solo")), (5, 1));
    cluster.plane.kubectl("uncordon a").await?;
    eventually("no marks", async || Ok(cluster.marks().await?.is_empty())).await?;
    assert!(
        cluster
            .plane
            .requests("clm")?
            .iter()
            .all(|(_, path, _)| !path.contains("/pods?") || path.contains("fieldSelector=spec.nodeName"))
    );
    Ok(())
}

#[tokio::test]
async fn it_names_what_blocks_frees_the_node_and_forces_only_when_told() -> Result<()> {
    let cluster = Cluster::start(&["a"]).await?;
    let mut precious = pod("precious", "a", None);
    precious["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] = json!("true");
    let budgets = [budget("never", "db", 0), budget("one", "twice", 1), budget("two", "twice", 1)];
    cluster
        .plane
        .apply(
            &[&[app("StatefulSet", "db", 1, 0.1), app("StatefulSet", "twice", 1, 0.1), precious][..], &budgets]
                .concat(),
        )
        .await?;
    for name in ["db", "twice", "precious"] {
        cluster.watchdog.await_ready(name, 1).await?;
    }
    eventually("the budgets", async || {
        Ok(cluster.plane.kubectl("get pdb never -o jsonpath={.status.currentHealthy}").await? == "1")
    })
    .await?;

    let complaint = fail(&mut drain(&cluster, "a --timeout 5s")).await?;
    for words in [
        "default/db-0: budget default/never can never allow",
        "several budgets (default/one, default/two)",
        "default/precious: it has the annotation",
    ] {
        assert!(complaint.contains(words), "{complaint}");
    }
    assert_eq!((cluster.marks().await?, cluster.watchdog.fewest_ready("db")), (vec![], 1));

    let mut process = drain(&cluster, "a").stderr(std::process::Stdio::null()).kill_on_drop(true).spawn()?;
    eventually("the cordon", async || Ok(!cluster.marks().await?.is_empty())).await?;
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(process.id().unwrap() as i32).unwrap(),
        rustix::process::Signal::TERM,
    )?;
    assert_eq!((process.wait().await?.code(), cluster.marks().await?), (Some(1), vec![]));

    let minimums =
        ["grace-period", "force-evict-interval", "min-pod-lifetime"].map(|name| format!("--drain-{name} 0")).join(" ");
    run(&mut drain(&cluster, &format!("a --drain-force {minimums}")), "").await?;
    assert_eq!(cluster.plane.list("/api/v1/events?fieldSelector=reason=ForcedDeletion").await?.len(), 3);
    Ok(())
}

#[tokio::test]
async fn it_waits_for_a_volume_attachment_to_go() -> Result<()> {
    let cluster = Cluster::start(&["a"]).await?;
    let mut db = pod("db", "a", None);
    db["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    let spec = json!({"attacher": "lab", "nodeName": "a", "source": {"persistentVolumeName": "disk-1"}});
    cluster.plane.apply(&[db, json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "disk-1"}, "spec": spec,
    })]).await?;
    let mut process = drain(&cluster, "a --drain-volume-timeout 10m").kill_on_drop(true).spawn()?;
    eventually("two looks", async || {
        Ok(cluster.plane.requests("clm")?.iter().filter(|(_, path, _)| path.contains("volumeattachments")).count() >= 2)
    })
    .await?;
    assert!(process.try_wait()?.is_none());
    cluster.plane.kubectl("delete volumeattachment disk-1").await?;
    assert!(process.wait().await?.success());
    Ok(())
}
