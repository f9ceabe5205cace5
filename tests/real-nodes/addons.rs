//! A chart whose pods serve requests, through a good commit and a bad one.

use anyhow::Result;
use clm_lab::programs::run;
use clm_lab::real::{self, RealNodes, services};
use clm_lab::{Controller, Lab, Repository, eventually};
use serde_json::json;

use crate::CLM;

const POLICY: &str = "stages:
  - {name: test, match: {environment: test}, auto_rollback: true, gate_interval: 2s}
  - {name: production, match: {}, gate_interval: 2s}";

/// The chart has a hook that really runs.
async fn commit_chart(repository: &mut Repository, version: &str, image: &str) -> Result<String> {
    let [mut web, service] = services::web("web", 2);
    web["spec"]["template"]["metadata"]["labels"]["version"] = json!(version);
    web["spec"]["template"]["spec"]["containers"][0]["image"] = json!(image);
    let container =
        json!({"name": "main", "image": services::BASE_IMAGE, "imagePullPolicy": "Never", "args": ["true"]});
    let hook = json!({
        "apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"name": format!("migrate-{version}"), "annotations": {"helm.sh/hook": "pre-install,pre-upgrade"}},
        "spec": {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}},
    });
    let extra = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("web-{version}")}});
    repository.write("charts/web/Chart.yaml", format!("apiVersion: v2\nname: web\nversion: {version}"));
    repository.write(
        "charts/web/templates/all.yaml",
        [web, service, hook, extra].map(|it| format!("{it:#}\n")).join("---\n"),
    );
    repository.write("cluster/addons/web.yaml", "helm: {chart: charts/web}\ntimeout: 40s");
    repository.write("cluster/channel.yaml", "prune: true");
    repository.commit(&[]).await
}

#[test]
fn a_chart_goes_through_test_and_production_and_a_broken_one_is_rolled_back_with_nothing_left() -> Result<()> {
    real::test(async || {
        let mut lab = Lab::<RealNodes>::with_pools(&["test", "prod"], &[("workers", 1, 1)]).await?;
        lab.repository.commit(&[]).await?;
        for site in &lab.sites {
            site.cluster.add_ingress()?;
            site.cluster.plane.kubectl("create clusterrolebinding all --clusterrole cluster-admin --group clm").await?;
        }
        run(&mut lab.clm(CLM, "provision"), "").await?;
        lab.records.iter_mut().for_each(|record| record["lifecycle_status"] = json!("ready"));
        lab.save_registry()?;
        std::fs::write(lab.path("policy.yaml"), POLICY)?;
        let first = commit_chart(&mut lab.repository, "1.0.0", services::WEB_IMAGE).await?;
        let controller =
            Controller::start(&mut lab.clm(CLM, "controller --interval 1s --rollout-policy policy.yaml")).await?;
        controller.until_at("prod", &first).await?;
        let Lab { sites, repository, .. } = &mut lab;
        let clients = [sites[0].cluster.send_requests("web").await?, sites[1].cluster.send_requests("web").await?];
        let contents = async |site: usize| sites[site].cluster.plane.kubectl("get configmaps,jobs -o name").await;

        let good = commit_chart(repository, "1.1.0", services::WEB_IMAGE).await?;
        let in_prod = controller.until_at("prod", &good).await?;
        let ended = |cluster: &serde_json::Value| {
            cluster["history"].as_array()?.last()?["at"].as_str()?.parse::<jiff::Timestamp>().ok()
        };
        assert!(ended(&controller.cluster("test").await?).unwrap() < ended(&in_prod).unwrap());
        let expected = contents(1).await?;
        assert!(
            expected.contains("web-1.1.0") && expected.contains("migrate-1.1.0") && !expected.contains("1.0.0"),
            "{expected}"
        );

        let bad = commit_chart(repository, "2.0.0", "lab/absent:1").await?;
        let has_gone_back = |cluster: &serde_json::Value| {
            let history = cluster["history"].as_array().unwrap();
            history.iter().any(|update| update["revision"] == bad) && history.last().unwrap()["outcome"] == "succeeded"
        };
        let history = controller.until("test", has_gone_back).await?["history"].to_string();
        assert!(history.contains("add-on web is not healthy") && history.contains("ErrImageNeverPull"), "{history}");
        assert_eq!([contents(0).await?, contents(1).await?], [expected.clone(), expected]);
        let pods =
            async || Ok(sites[0].cluster.plane.kubectl("get pods --selector version=2.0.0 -o name").await?.is_empty());
        eventually("the broken pods to go", pods).await?;
        for client in clients {
            let tally = client.take().await;
            eprintln!("{tally}");
            assert!(tally.sent > 0 && tally.failed == 0, "{tally}");
        }
        Ok(())
    })
}
