//! `clm drain` on a real API server.

use anyhow::Result;
use clm_lab::programs::{attempt, fail, run};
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
        forecast.contains("blocked default/loose: it is evicted only with --force and --delete-emptydir-data")
            && forecast.contains("no controller will recreate it; its emptyDir data is lost")
            && forecast.contains("stays   default/done"),
        "{forecast}"
    );
    assert!(fail(&mut drain(&cluster, "a nowhere")).await?.contains("no node named nowhere"));
    for (flags, missing) in [("a", "--force and --delete-emptydir-data"), ("a --force", "--delete-emptydir-data")] {
        let complaint = fail(&mut drain(&cluster, flags)).await?;
        assert!(
            complaint.contains(&format!("default/loose needs {missing}")) && !complaint.contains("done"),
            "{complaint}"
        );
    }
    assert!(cluster.plane.requests("clm")?.iter().all(|(verb, ..)| ["get", "list", "watch"].contains(&verb.as_str())));

    let reports: Value =
        serde_json::from_str(&run(&mut drain(&cluster, "a --force --delete-emptydir-data --output json"), "").await?)?;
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
            .all(|(_, path, _)| !path.starts_with("/api/v1/pods?") || path.contains("fieldSelector=spec.nodeName"))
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
    await_counted(&cluster, "never", 1).await?;

    let complaint = fail(&mut drain(&cluster, "a --force --timeout 5s")).await?;
    for words in [
        "default/db-0: budget default/never can never allow",
        "several budgets (default/one, default/two)",
        "default/precious: it has the annotation",
    ] {
        assert!(complaint.contains(words), "{complaint}");
    }
    assert_eq!((cluster.marks().await?, cluster.watchdog.fewest_ready("db")), (vec![], 1));

    let mut process = drain(&cluster, "a --force").stderr(std::process::Stdio::null()).kill_on_drop(true).spawn()?;
    eventually("the cordon", async || Ok(!cluster.marks().await?.is_empty())).await?;
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(process.id().unwrap() as i32).unwrap(),
        rustix::process::Signal::TERM,
    )?;
    assert_eq!((process.wait().await?.code(), cluster.marks().await?), (Some(1), vec![]));

    let minimums =
        ["grace-period", "force-evict-interval", "min-pod-lifetime"].map(|name| format!("--drain-{name} 0")).join(" ");
    run(&mut drain(&cluster, &format!("a --force --drain-force {minimums}")), "").await?;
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
    let mut process = drain(&cluster, "a --force --drain-volume-timeout 10m").kill_on_drop(true).spawn()?;
    let looks =
        || cluster.plane.requests("clm").unwrap().iter().filter(|(_, path, _)| path.contains("volumeattach")).count();
    eventually("a list and a watch", async || Ok(looks() >= 2)).await?;
    tokio::time::sleep(std::time::Duration::from_secs(4)).await;
    assert_eq!(looks(), 2);
    assert!(process.try_wait()?.is_none());
    cluster.plane.kubectl("delete volumeattachment disk-1").await?;
    assert!(process.wait().await?.success());
    Ok(())
}

/// Waits until a budget has counted that many healthy pods.
async fn await_counted(cluster: &Cluster, budget: &str, count: usize) -> Result<()> {
    let question = format!("get pdb {budget} -o jsonpath={{.status.currentHealthy}}");
    eventually("the budget", async || Ok(cluster.plane.kubectl(&question).await? == count.to_string())).await
}

fn evictions_of(cluster: &Cluster, pod: &str) -> Result<usize> {
    let requests = cluster.plane.requests("clm")?;
    Ok(requests
        .iter()
        .filter(|(_, path, _)| path.contains(&format!("/pods/{pod}")) && path.contains("/eviction"))
        .count())
}

#[tokio::test]
async fn it_spares_workloads_with_no_budget_and_surges_without_changing_a_deployment() -> Result<()> {
    let cluster = Cluster::start(&["a"]).await?;
    let apps = [("Deployment", "pair", 2), ("Deployment", "eight", 8), ("StatefulSet", "db", 3)];
    cluster.plane.apply(&apps.map(|(kind, name, replicas)| app(kind, name, replicas, 0.2))).await?;
    let await_whole = async || {
        for (_, name, replicas) in apps {
            cluster.watchdog.await_ready(name, replicas).await?;
        }
        anyhow::Ok(())
    };
    let fewest_ready = || apps.map(|(_, name, _)| cluster.watchdog.fewest_ready(name));
    await_whole().await?;
    cluster.kubelets.join("b", "", "default").await?;
    run(&mut drain(&cluster, "a"), "").await?;
    assert_eq!(fewest_ready(), [1, 6, 2]);

    await_whole().await?;
    cluster.plane.kubectl("uncordon a").await?;
    let outcome = attempt(&mut drain(&cluster, "b --drain-surge"), "").await?;
    assert!(
        outcome.succeeded && outcome.stderr.contains("StatefulSet default/db are evicted with no replacement first")
    );
    assert_eq!(fewest_ready(), [2, 8, 2]);
    let generations = cluster.plane.kubectl("get deployments -o jsonpath={.items[*].metadata.generation}").await?;
    assert_eq!(generations, "1 1");

    // Without the right to detach a pod, the drain goes on as it would without surge.
    await_whole().await?;
    cluster.plane.kubectl("uncordon b").await?;
    cluster.plane.kubectl("delete clusterrolebinding clm-surge clm-apply clm-decommission --ignore-not-found").await?;
    let outcome = attempt(&mut drain(&cluster, "a --drain-surge"), "").await?;
    let reason = "Deployment default/pair are evicted with no replacement first";
    assert!(
        outcome.succeeded && outcome.stderr.contains(reason) && outcome.stderr.contains("forbidden"),
        "{}",
        outcome.stderr
    );
    assert_eq!(fewest_ready(), [1, 6, 2]);
    Ok(())
}

#[tokio::test]
async fn it_passes_no_budget_by_tries_each_pod_once_and_ends_with_its_node_or_its_rights() -> Result<()> {
    let cluster = Cluster::start(&["a"]).await?;
    let mut solo = app("Deployment", "solo", 1, 0.1);
    solo["spec"]["strategy"] = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "25%"}});
    let objects = [solo, app("StatefulSet", "db", 3, 0.1), budget("solo", "solo", 0), budget("db", "db", 0)];
    cluster.plane.apply(&objects).await?;
    tokio::try_join!(await_counted(&cluster, "solo", 1), await_counted(&cluster, "db", 3))?;
    cluster.watchdog.await_ready("solo", 1).await?;
    cluster.kubelets.join("b", "", "default").await?;

    // The second try of a budget would come after the timeout.
    let complaint = fail(&mut drain(&cluster, "a --drain-surge-single-replicas --timeout 5s")).await?;
    assert!(complaint.contains("its maxSurge is 0") && complaint.contains("budget default/solo"), "{complaint}");
    assert_eq!(cluster.watchdog.fewest_ready("solo"), 1);
    for pod in ["db-0", "db-1", "db-2", "solo"] {
        assert_eq!(evictions_of(&cluster, pod)?, 1, "{pod}");
    }

    let mut role = cluster.plane.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/clm-nodes").await?;
    role["rules"].as_array_mut().unwrap().retain(|rule| rule["resources"] != json!(["pods/eviction"]));
    role["metadata"] = json!({"name": "clm-nodes"});
    cluster.plane.apply(&[role]).await?;
    let complaint = fail(&mut drain(&cluster, "a")).await?;
    assert!(complaint.contains("lack a right") && complaint.contains("pods/eviction"), "{complaint}");
    assert_eq!(cluster.marks().await?, [""; 0]);
    cluster.plane.apply_shipped("clm-rbac.yaml").await?;

    let (tried, mut command) = (evictions_of(&cluster, "db-0")?, drain(&cluster, "a"));
    let delete_node = async {
        eventually("the drain", async || Ok(evictions_of(&cluster, "db-0")? > tried)).await?;
        cluster.plane.kubectl("delete node a").await
    };
    let (output, _) = tokio::try_join!(run(&mut command, ""), delete_node)?;
    assert!(output.contains("node a is drained"), "{output}");
    Ok(())
}

#[tokio::test]
async fn it_explains_pods_that_come_back_a_finalizer_and_a_budget_that_can_never_allow() -> Result<()> {
    let cluster = Cluster::start(&["a"]).await?;
    let mut clinging = app("Deployment", "clinging", 1, 0.1);
    clinging["spec"]["template"]["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let mut held = pod("held", "a", None);
    held["metadata"]["finalizers"] = json!(["example.org/backup"]);
    cluster.plane.apply(&[clinging, held, pod("loose", "a", None), budget("loose", "loose", 1)]).await?;
    for name in ["clinging", "held", "loose"] {
        cluster.watchdog.await_ready(name, 1).await?;
    }
    let complaint = fail(&mut drain(&cluster, "a --force --timeout 8s")).await?;
    for words in [
        "the pods of Deployment default/clinging tolerate the cordon",
        "default/held: the finalizer example.org/backup holds it",
        "default/loose: budget default/loose can never allow an eviction",
    ] {
        assert!(complaint.contains(words), "{words}: {complaint}");
    }
    Ok(())
}
