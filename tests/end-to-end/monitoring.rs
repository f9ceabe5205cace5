//! The metrics, the dashboard and the alerts, before a real Prometheus.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clm_lab::programs::{self, free_port, run, serve};
use clm_lab::{Controller, Lab, eventually, workloads};
use jiff::Timestamp;
use regex::Regex;
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::CLM;

const DRAIN_SERIES: [&str; 3] = ["clm_drain_pods_left", "clm_pod_blocked_seconds", "clm_pool_nodes"];
const UP_TO_DATE: &str = r#"clm_clusters{state="up_to_date"} == 1"#;

fn shipped(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// What the pattern's group matches, anywhere in a shipped file.
fn found_in(path: &str, pattern: &str) -> Result<BTreeSet<String>> {
    let (text, pattern) = (std::fs::read_to_string(shipped(path))?, Regex::new(pattern)?);
    Ok(pattern.captures_iter(&text).map(|found| found[1].to_owned()).collect())
}

async fn promtool(arguments: &str, input: &str) -> Result<String> {
    let mut command = Command::new(programs::path("promtool")?);
    run(command.current_dir(shipped("deploy/prometheus")).args(arguments.split(' ')), input).await
}

async fn checked_scrape(controller: &Controller) -> Result<String> {
    let metrics = controller.text("/metrics").await?;
    promtool("check metrics", &metrics).await.map(|_| metrics)
}

struct Prometheus {
    address: String,
    client: reqwest::Client,
    _process: Child,
}

impl Prometheus {
    fn start(folder: &Path, controller: &Controller) -> Result<Self> {
        let targets = json!([{"targets": [controller.url.trim_start_matches("http://")]}]);
        let job = json!({"job_name": "clm", "scrape_interval": "1s", "static_configs": targets});
        std::fs::write(folder.join("prometheus.yaml"), json!({"scrape_configs": [job]}).to_string())?;
        let address = format!("127.0.0.1:{}", free_port());
        let flags = format!("--config.file prometheus.yaml --storage.tsdb.path series --web.listen-address {address}");
        let client = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { address, client, _process: serve("prometheus", folder, &flags)? })
    }

    async fn series(&self, route: &str, parameters: &[(&str, &str)]) -> Result<Vec<Value>> {
        let request = self.client.get(format!("http://{}/api/v1/{route}", self.address)).query(parameters);
        let answer: Value = request.send().await?.json().await?;
        ensure!(answer["status"] == "success", "{parameters:?}: {answer}");
        Ok(answer["data"]["result"].as_array().cloned().unwrap_or_default())
    }

    async fn until(&self, query: &str) -> Result<()> {
        eventually(query, async || Ok(!self.series("query", &[("query", query)]).await?.is_empty())).await
    }

    /// A panel would show nothing for NaN.
    async fn has_data(&self, query: &str, since: Timestamp) -> Result<bool> {
        let (start, end) = (since.as_second().to_string(), (Timestamp::now().as_second() + 1).to_string());
        let parameters = [("query", query), ("start", start.as_str()), ("end", end.as_str()), ("step", "1")];
        let series = self.series("query_range", &parameters).await?;
        Ok(series.iter().flat_map(|it| it["values"].as_array().into_iter().flatten()).any(|sample| sample[1] != "NaN"))
    }
}

/// The title and the query of each of the dashboard's targets, with the variables filled in as Grafana would.
fn panel_queries(cluster: &str) -> Result<Vec<(String, String)>> {
    let dashboard: Value = serde_json::from_slice(&std::fs::read(shipped("deploy/grafana/clm.json"))?)?;
    let mut queries = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        if panel["type"] == "row" {
            assert_eq!(panel["panels"], json!([]), "a collapsed row hides its panels from this test");
            continue;
        }
        assert_eq!(panel["datasource"]["uid"], "${datasource}");
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"].as_str().unwrap().replace("$cluster", cluster);
            let query = query.replace("$__rate_interval", "1m").replace("$__range", "1h");
            queries.push((panel["title"].to_string(), query));
        }
    }
    Ok(queries)
}

#[tokio::test]
async fn every_alert_is_tested_and_has_a_runbook_entry() -> Result<()> {
    promtool("check rules alerts.yaml", "").await?;
    promtool("test rules alerts-test.yaml", "").await?;
    let alerts = found_in("deploy/prometheus/alerts.yaml", r"alert: (\w+)")?;
    assert!(!alerts.is_empty());
    for (path, pattern) in [
        ("deploy/prometheus/alerts-test.yaml", r"name: (\w+) fires"),
        ("deploy/prometheus/alerts-test.yaml", r"name: (\w+) is quiet"),
        ("docs/runbook.md", r"(?m)^## (Clm\w+)$"),
    ] {
        assert_eq!(found_in(path, pattern)?, alerts, "{path}");
    }
    let links = found_in("deploy/prometheus/alerts.yaml", r"runbook: docs/runbook.md#(\w+)")?;
    assert_eq!(links, alerts.iter().map(|alert| alert.to_lowercase()).collect::<BTreeSet<_>>());
    Ok(())
}

#[tokio::test]
async fn every_panel_has_data_from_a_blocked_roll_and_no_drain_series_outlives_it() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[("workers", 2, 2)]).await?;
    lab.repository
        .write("cluster/manifests/watched/map.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: watched} }");
    let first = lab.repository.commit(&[("drain_poll_interval", "200ms")]).await?;
    let arguments = "controller --interval 300ms --drift-interval 1s --state-dir state";
    let controller = Controller::start(&mut lab.clm(CLM, arguments)).await?;
    let (start, prometheus) = (Timestamp::now(), Prometheus::start(lab.folder.path(), &controller)?);
    controller.until_at("test", &first).await?;
    let cluster = &lab.sites[0].cluster;
    cluster.plane.apply(&[workloads::app("Deployment", "web", 2, 0.1), workloads::budget("web", "web", 0)]).await?;
    cluster.watchdog.await_ready("web", 2).await?;
    // An increase shows only from a sample before it.
    prometheus.until(UP_TO_DATE).await?;
    cluster.plane.kubectl("delete configmap watched").await?;
    prometheus.until(r#"clm_drift_objects{cluster="test", state="missing"} == 1"#).await?;

    let second = lab.repository.commit(&[("node_image", "ami-v2")]).await?;
    prometheus.until(r#"clm_pod_blocked_seconds{cluster="test", budget=~".*web"} > 2"#).await?;
    prometheus.until(r#"clm_cluster_waiting{cluster="test", reason="drain"}"#).await?;
    let blocked = checked_scrape(&controller).await?;
    assert!(DRAIN_SERIES.iter().all(|name| blocked.contains(name)), "{blocked}");
    // The alerts' unit tests make up their input, and so would not notice a metric's new name.
    for name in found_in("deploy/prometheus/alerts.yaml", r"(clm_\w+)")? {
        assert!(blocked.contains(&format!("# TYPE {name} ")), "an alert uses {name}, which is not served");
    }

    cluster.plane.apply(&[workloads::budget("web", "web", 1)]).await?;
    controller.until_at("test", &second).await?;
    prometheus.until(UP_TO_DATE).await?;
    for name in DRAIN_SERIES.into_iter().chain(["clm_drift_objects"]) {
        prometheus.until(&format!("absent({name})")).await?;
    }
    let finished = checked_scrape(&controller).await?;
    assert!(DRAIN_SERIES.iter().all(|name| !finished.contains(name)), "{finished}");

    let (queries, mut empty) = (panel_queries("test")?, Vec::new());
    for (title, query) in &queries {
        if !prometheus.has_data(query, start).await? {
            empty.push((title, query));
        }
    }
    assert!(!queries.is_empty() && empty.is_empty(), "{empty:#?}");
    Ok(())
}
