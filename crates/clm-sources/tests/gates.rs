//! The gates, against a real Prometheus and real commands.

use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::Cluster;
use clm_core::policy::{GateCheck, Policy};
use clm_engine::Processes;
use clm_engine::ports::Gates;
use clm_lab::programs::{free_port, serve};
use clm_sources::Checker;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

async fn check(gate: GateCheck, id: &str) -> Result<(), String> {
    let checker = Checker::new(Processes::new(1, Duration::from_secs(60)));
    checker
        .check(&gate, &[Arc::new(Cluster { id: id.into(), ..Cluster::default() })], "abc")
        .await
        .map_err(|error| error.message)
}

#[tokio::test]
async fn a_query_passes_only_with_data_within_its_bounds() {
    let (folder, address) = (tempfile::tempdir().unwrap(), format!("127.0.0.1:{}", free_port()));
    let scrape = format!(
        "{{job_name: own, scrape_interval: 1s, static_configs: [{{targets: ['{address}'], labels: {{cluster: 'aws:1'}}}}]}}"
    );
    let dead_store =
        format!("{{url: 'http://127.0.0.1:{}', read_recent: true, required_matchers: {{store: far}}}}", free_port());
    let config = format!("scrape_configs: [{scrape}]\nremote_read: [{dead_store}]");
    std::fs::write(folder.path().join("prometheus.yml"), config).unwrap();
    let query = |query: &str, min, max| GateCheck::Prometheus {
        url: format!("http://{address}"),
        query: query.into(),
        min,
        max,
        login: None,
    };
    let up = || query("up{cluster=\"${cluster}\"}", None, None);
    assert!(check(up(), "aws:1").await.is_err());
    let _prometheus = serve("prometheus", folder.path(), &format!("--web.listen-address {address}")).unwrap();
    clm_lab::eventually("a scrape", async || Ok(check(up(), "aws:1").await.is_ok())).await.unwrap();

    assert!(check(up(), "other\"} or up{a=\"").await.unwrap_err().contains("it gives no data"));
    for (gate, fault) in [
        (query("up - 1", None, Some(0.01)), None),
        (query("scalar(up)", Some(1.0), None), None),
        (query("up", None, Some(0.5)), Some("it gives 1")),
        (query("up < bool 1", None, None), Some("it gives 0")),
        (query("up < 1", None, None), Some("no data")),
        (query("scalar(absent_metric)", None, Some(1.0)), Some("NaN")),
        (query("up or up{store='far'}", None, None), Some("Prometheus warns")),
        (query("up{", None, None), Some("400")),
        (query("up[1m]", None, None), Some("matrix")),
        (GateCheck::Http { url: format!("http://{address}/-/ready"), login: None }, None),
        (GateCheck::Http { url: format!("http://{address}/${{revision}}"), login: None }, Some("404")),
        (GateCheck::Http { url: format!("http://{address}/${{clutser}}"), login: None }, Some("no variable")),
    ] {
        let result = check(gate.clone(), "aws:1").await;
        assert!(
            fault.map_or(result.is_ok(), |words| result.as_ref().is_err_and(|error| error.contains(words))),
            "{gate:?}: {result:?}"
        );
    }
}

#[tokio::test]
async fn a_command_is_told_its_cluster_and_has_a_timeout() {
    let command = |script: &str, seconds| GateCheck::Command {
        words: ["sh", "-c", script].map(String::from).into(),
        timeout: Duration::from_secs(seconds),
    };
    assert_eq!(check(command("test \"$CLM_CLUSTER $CLM_REVISION\" = 'a; b abc'", 60), "a; b").await, Ok(()));
    assert!(check(command("echo 3 tests failed >&2; exit 1", 60), "a").await.unwrap_err().ends_with("3 tests failed"));
    assert!(check(command("sleep 600", 1), "a").await.unwrap_err().contains("did not finish"));
}

#[tokio::test]
async fn a_gate_logs_in_with_the_secret_that_its_file_has_now() {
    let (folder, address) = (tempfile::tempdir().unwrap(), format!("127.0.0.1:{}", free_port()));
    let listener = tokio::net::TcpListener::bind(&address).await.unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
            let is_known = head.contains("Bearer right\r") || head.contains("Basic Y2xtOnJpZ2h0\r");
            let answer = format!("HTTP/1.1 {} -\r\ncontent-length: 0\r\n\r\n", if is_known { 200 } else { 401 });
            stream.write_all(answer.as_bytes()).await.unwrap();
        }
    });
    let file = folder.path().join("secret");
    for login in [format!("token_file: {file:?}"), format!("username: clm, password_file: {file:?}")] {
        let text =
            format!("stages: [{{name: a, match: {{}}, gates: [{{http: {{url: 'http://{address}', {login}}}}}]}}]");
        let gate = Policy::parse("policy.yaml", text.as_bytes()).unwrap().stages[0].gates[0].clone();
        std::fs::write(&file, "hunter2\n").unwrap();
        assert!(check(gate.clone(), "a").await.unwrap_err().ends_with("401 Unauthorized"));
        std::fs::write(&file, "\u{feff}right\r\n").unwrap();
        assert_eq!(check(gate, "a").await, Ok(()));
    }
}
