//! Hosts that `clm` did not create, upgraded in place by a Pod.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clm_lab::programs::{attempt, run};
use clm_lab::real::{self, RealNodes, services};
use clm_lab::{Cluster, Controller, Lab, Machine, eventually, workloads};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::CLM;
use crate::support::{ALL, Services};

const CONTROLLER: &str = "controller --interval 1s --state-dir state --drain-surge";

/// The Pod has the host's `/var/lib` as `/host`, and notes each of its runs there.
fn upgrade(name: &str, script: &str) -> String {
    let container = json!({
        "name": "main", "image": services::BASE_IMAGE, "imagePullPolicy": "Never",
        "args": ["sh", "-ec", format!("echo {name} >>/host/runs; {script}")],
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    });
    let volume = json!({"name": "host", "hostPath": {"path": "/var/lib"}});
    let spec = json!({"hostPID": true, "containers": [container], "volumes": [volume]});
    format!("{:#}", json!({"apiVersion": "v1", "kind": "Pod", "spec": spec}))
}

fn runs(cluster: &Cluster<RealNodes>, host: &str) -> String {
    std::fs::read_to_string(cluster.kubelets.var_lib(host).join("runs")).unwrap_or_default().replace('\n', " ")
}

/// Each cluster has two hosts in one pool, named after it. The channel is empty.
async fn start(names: &[&str]) -> Result<Lab<RealNodes>> {
    let mut lab = Lab::<RealNodes>::with_pools(names, &[]).await?;
    lab.repository.files.clear();
    for (site, record) in lab.sites.iter().zip(&mut lab.records) {
        let pool = json!({"name": "hosts", "profile": "patch", "config_items": {"node_selector": "pool=hosts"}});
        *record = json!({
            "id": site.name, "provider": "kubernetes", "channel": "main", "lifecycle_status": "ready",
            "environment": record["environment"], "node_pools": [pool],
        });
        for name in ["a", "b"].map(|letter| format!("{}-{letter}", site.name)) {
            site.cluster.kubelets.boot(&Machine { name: &name, provider_id: "", pool: "hosts", image: "" }, "")?;
        }
    }
    for site in &lab.sites {
        let nodes = async || site.cluster.plane.kubectl("get nodes --no-headers").await;
        eventually("the hosts", async || Ok(nodes().await?.matches(" Ready ").count() == 2)).await?;
    }
    lab.save_registry().map(|()| lab)
}

#[test]
fn each_host_is_patched_once_across_a_reboot_and_a_kill_and_a_bad_patch_stops_at_one() -> Result<()> {
    real::test(async || {
        let mut lab = start(&["test"]).await?;
        let hosts = ["test-a", "test-b"];
        let until_reboot = "[ -e /host/patched ] || { touch /host/patched /host/wants-reboot; sleep 600; }";
        lab.repository.write("cluster/node-pools/patch/upgrade.yaml", upgrade("good", until_reboot));
        let good = lab.repository.commit(&[]).await?;
        let commands = [lab.clm(CLM, CONTROLLER), lab.clm(CLM, CONTROLLER)];
        let ([mut first, mut second], Lab { sites, repository, .. }) = (commands, &mut lab);
        let cluster = &sites[0].cluster;
        let services = Services::start(cluster).await?;

        let next_reboot = async || {
            let request = |host: &str| cluster.kubelets.var_lib(host).join("wants-reboot");
            eventually("a host to ask for a reboot", async || Ok(hosts.iter().any(|it| request(it).exists()))).await?;
            let host = hosts.into_iter().find(|host| request(host).exists()).unwrap();
            anyhow::Ok(std::fs::remove_file(request(host)).map(|()| host)?)
        };
        let mut controller = Controller::start(&mut first).await?;
        let canary = next_reboot().await?;
        controller.end(Signal::KILL).await?;
        let controller = Controller::start(&mut second).await?;
        controller.until("test", |cluster| cluster["waiting"].to_string().contains("still running its Pod")).await?;
        assert_eq!(runs(cluster, canary), "good ");
        cluster.kubelets.reboot(canary).await?;
        controller.until("test", |cluster| cluster["update"]["pools"]["hosts"]["new"] == 1).await?;
        cluster.kubelets.reboot(next_reboot().await?).await?;
        controller.until_at("test", &good).await?;
        assert_eq!(hosts.map(|host| runs(cluster, host)), ["good good "; 2]);
        assert_eq!(cluster.marks().await?, ["clm/host-version"; 2]);
        assert_eq!(runs(cluster, services::INGRESS), "");
        services.check("the patch", &ALL).await?;

        repository.write("cluster/node-pools/patch/upgrade.yaml", upgrade("bad", "echo no space left; exit 3"));
        repository.commit(&[]).await?;
        let failed = controller.until("test", |cluster| cluster["state"] == "failed").await?;
        let problem = failed["status"]["problems"].to_string();
        assert!(problem.contains("has exited with 3") && problem.contains("no space left"), "{problem}");
        assert_eq!(hosts.iter().filter(|host| runs(cluster, host).contains("bad")).count(), 1);
        assert_eq!(cluster.plane.kubectl("get nodes").await?.matches("SchedulingDisabled").count(), 1);
        services.check("the bad patch", &ALL).await
    })
}

fn next_program(variable: &str) -> Result<PathBuf> {
    std::env::var_os(variable).map(PathBuf::from).context("run this test with scripts/test-upgrade")
}

#[test]
#[ignore = "it needs two versions of Kubernetes, and scripts/test-upgrade runs it"]
fn a_minor_upgrade_is_checked_and_goes_through_test_and_then_production() -> Result<()> {
    real::test(async || {
        let (api_server, kubelet) = (next_program("CLM_LAB_NEXT_API_SERVER")?, next_program("CLM_LAB_NEXT_KUBELET")?);
        let mut lab = start(&["test", "prod"]).await?;
        let name = "to-{{ .Cluster.ConfigItems.kubernetes_version }}";
        let script = format!("ln -s {} /host/next-kubelet; busybox killall kubelet", kubelet.display());
        lab.repository.write("cluster/node-pools/patch/upgrade.yaml", upgrade(name, &script));
        lab.repository.write("cluster/config-defaults.yaml", "kubernetes_version: '1.34'");
        let commit = lab.repository.commit(&[]).await?;
        let mut clients = Vec::new();
        for site in &lab.sites {
            site.cluster.add_ingress()?;
            site.cluster.plane.apply(&services::web("web", 2)).await?;
            site.cluster.watchdog.await_ready("web", 2).await?;
            clients.push(site.cluster.send_requests("web").await?);
        }

        lab.sites[1].cluster.plane.apply(&[workloads::budget("web", "web", 0)]).await?;
        let check = async || attempt(&mut lab.clm(CLM, "check"), "").await;
        eventually("the check to find the budget", async || Ok(check().await?.code == Some(2))).await?;
        lab.sites[1].cluster.plane.apply(&[workloads::budget("web", "web", 1)]).await?;
        eventually("the check to pass", async || Ok(check().await?.succeeded)).await?;
        assert!(check().await?.stdout.contains("prod, from 1.33.4 to 1.34: nothing blocks"));
        let too_early = attempt(&mut lab.clm(CLM, "provision --cluster test"), "").await?;
        assert!((too_early.stderr + &too_early.stdout).contains("upgrade the control plane first"));

        for site in &mut lab.sites {
            site.cluster.plane.upgrade_api_server(&api_server).await?;
        }
        let controller = Controller::start(&mut lab.clm(CLM, CONTROLLER)).await?;
        controller.until("test", |cluster| cluster["update"]["pools"]["hosts"]["new"] == 1).await?;
        let in_test = controller.until_at("test", &commit).await?;
        assert_eq!(["prod-a", "prod-b"].map(|host| runs(&lab.sites[1].cluster, host)), [""; 2]);
        controller.until("prod", |cluster| cluster["update"]["pools"]["hosts"]["new"] == 1).await?;
        let in_prod = controller.until_at("prod", &commit).await?;
        let is_clean = |cluster: &Value| cluster["history"].as_array().unwrap().len() == 1;
        assert!(is_clean(&in_test) && is_clean(&in_prod), "{in_test} {in_prod}");
        for (site, client) in lab.sites.iter().zip(clients) {
            let versions = "get nodes --selector pool=hosts -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}";
            assert_eq!(site.cluster.plane.kubectl(versions).await?, "v1.34.3 v1.34.3");
            assert_eq!(runs(&site.cluster, &format!("{}-a", site.name)), "to-1.34 ");
            let tally = client.take().await;
            eprintln!("{}: {tally}", site.name);
            assert!(tally.sent > 0 && tally.failed == 0, "{tally}");
        }
        run(&mut lab.clm(CLM, "plan"), "").await.map(drop)
    })
}
