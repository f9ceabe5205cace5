//! Past each limit in `docs/limits.md`, the refusal is clear.

use std::convert::Infallible;
use std::future::ready;
use std::os::unix::fs::symlink;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use axum::extract::RawQuery;
use clm_engine::ports::{Event, Gates, Nodes};
use clm_lab::Controller;
use clm_lab::programs::{attempt, fail};
use futures::StreamExt;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use crate::inputs::{
    CLUSTERS, CONFIG_MAP, DEFAULTS, DELETIONS, MANIFEST, POLICY, REGISTRY, RULES, STACK, VALIDATE, VALIDATE_GIT,
    with_file, write,
};
use crate::offline::{clm, folder};

const MIB: usize = 1 << 20;
/// It ends a run that no limit has stopped, and measures nothing.
const PATIENCE: Duration = Duration::from_secs(120);

async fn assert_refused(folder: &TempDir, arguments: &str, words: &[&str]) -> Result<()> {
    let mut command = clm(folder, arguments);
    let report = tokio::time::timeout(PATIENCE, fail(&mut command)).await;
    let report = report.with_context(|| format!("no refusal with {words:?} came"))??;
    assert!(words.iter().all(|words| report.contains(words)), "{words:?} in {report:.2000}");
    Ok(())
}

/// The refusal names the file too.
async fn assert_file_refused(path: &str, text: &str, words: &str) -> Result<()> {
    assert_refused(&with_file(path, text).await?, VALIDATE, &[path.trim_start_matches("channel/"), words]).await
}

/// It takes no room on the disk.
fn sparse(folder: &TempDir, path: &str, size: usize) -> Result<()> {
    write(folder, path, "")?;
    Ok(std::fs::File::create(folder.path().join(path))?.set_len(size as u64)?)
}

fn kubeconfig(server: &str, user: serde_json::Value) -> String {
    let config = json!({
        "clusters": [{"name": "k", "cluster": {"server": server}}],
        "users": [{"name": "k", "user": user}],
        "contexts": [{"name": "k", "context": {"cluster": "k", "user": "k"}}],
    });
    config.to_string()
}

/// Each line doubles the one before.
fn doubling(lines: usize) -> String {
    (1..lines).fold("a0: &a0 {k: x}\n".to_owned(), |text, n| format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1))
}

/// A server on loopback that answers every request with so many MiB of spaces.
async fn verbose_server(size: usize) -> Result<(String, AbortOnDropHandle<std::io::Result<()>>)> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let routes = axum::Router::new().fallback(move || async move {
        let chunk = Ok::<_, Infallible>(Bytes::from(vec![b' '; MIB]));
        Body::from_stream(futures::stream::iter(std::iter::repeat_n(chunk, size)))
    });
    Ok((url, AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future()))))
}

#[tokio::test]
async fn a_file_that_is_too_large_is_named() -> Result<()> {
    for (path, limit) in [(REGISTRY, 64), (POLICY, 64), (MANIFEST, 16), (DEFAULTS, 16), (RULES, 16)] {
        let folder = with_file(path, "").await?;
        sparse(&folder, path, limit * MIB + 1)?;
        let words = format!("it is larger than {limit} MiB");
        assert_refused(&folder, VALIDATE, &[path.trim_start_matches("channel/"), &words]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn git_has_the_same_limits_as_a_directory() -> Result<()> {
    let (folder, repository) = folder(CLUSTERS).await?;
    for (files, size, words) in [(1, 16 * MIB + 1, "0.yaml: it is larger than 16 MiB"), (17, 16 * MIB, "than 256 MiB")]
    {
        (0..files).try_for_each(|n| sparse(&folder, &format!("channel/cluster/manifests/a/{n}.yaml"), size))?;
        repository.git("add --all").await?;
        repository.git("commit --message large").await?;
        assert_refused(&folder, VALIDATE_GIT, &[words]).await?;
    }
    assert_refused(&folder, "validate --directory channel", &["than 256 MiB"]).await
}

async fn assert_depth_and_aliases_are_limited(paths: &[&str]) -> Result<()> {
    for path in paths {
        let deep = format!("a: {}{}", "[".repeat(101), "]".repeat(101));
        assert_file_refused(path, &deep, ":1: nested more than 100 deep").await?;
        assert_file_refused(path, &doubling(40), "with aliases expanded").await?;
    }
    Ok(())
}

#[tokio::test]
async fn deep_yaml_and_runaway_aliases_are_refused() -> Result<()> {
    assert_depth_and_aliases_are_limited(&[REGISTRY, POLICY, MANIFEST, STACK]).await
}

#[tokio::test]
async fn defaults_rules_and_deletions_are_refused_in_the_same_words() -> Result<()> {
    assert_depth_and_aliases_are_limited(&[DEFAULTS, RULES, DELETIONS]).await
}

#[tokio::test]
async fn anchors_clusters_and_pools_are_counted() -> Result<()> {
    let anchors: String = (0..=100_000).map(|n| format!("- &a{n} a\n")).collect();
    assert_file_refused(REGISTRY, &format!("spare:\n{anchors}"), "more than 100000 anchors").await?;
    let clusters = format!("clusters:\n{}", "- {}\n".repeat(100_001));
    assert_file_refused(REGISTRY, &clusters, "more than 100000 clusters").await?;
    let pools = format!("clusters:\n- node_pools:\n{}", "  - {}\n".repeat(500_001));
    assert_file_refused(REGISTRY, &pools, "more than 500000 node pools").await
}

#[tokio::test]
async fn a_runaway_template_is_refused_at_its_line() -> Result<()> {
    let long_name = "{{$N := 1}}{{range 1000}}{{$N = 2}}{{end}}".replace('N', &"n".repeat(MIB));
    let many_items = r#"{{$a := indent 100000 "x"}}{{range 70}}{{$b := split $a ""}}{{end}}"#.to_owned();
    for (text, words) in [
        (
            r#"{{define "a"}}{{template "a"}}{{end}}{{template "a"}}"#,
            ":2: templates and blocks nest more than 256 deep",
        ),
        (&*long_name, "more than 2000000 steps"),
        (&*many_items, "more than 2000000 steps"),
        ("{{range 9000000000}}{{end}}", ":2: the template takes more than 2000000 steps"),
        (r#"{{$s := "ab"}}{{range 64}}{{$s = print $s $s}}{{end}}"#, ":2: print: a value is larger than 32 MiB"),
        (r#"{{$s := printf "%1000000d" 1}}{{range 40}}{{$s}}{{end}}"#, ":2: the output is larger than 32 MiB"),
        (r#"{{indent 9000000000 "a"}}"#, ":2: indent: the result would be over 32 MiB"),
        (r#"{{$s := "\n"}}{{range 24}}{{$s = print $s $s}}{{end}}{{indent 1 $s}}"#, ":2: indent: the result would"),
        ("{{1}}".repeat(400_000).as_str(), ":2: the template has more than 1000000 tokens"),
        (r#"{{indexedList "a" 9000000000}}"#, ":2: indexedList: the result would be over 32 MiB"),
        ("{{$l := list}}{{range 100}}{{$l = list $l}}{{end}}", ":2: list: a value is nested more than 64 deep"),
        ("{{if 1}}".repeat(100).as_str(), ":2: nested more than 64 deep"),
    ] {
        assert_file_refused(MANIFEST, &format!("\n{text}"), words).await?;
    }
    Ok(())
}

#[tokio::test]
async fn work_that_gives_a_small_result_counts_as_steps_too() -> Result<()> {
    let large = r#"{{$s := "ab"}}{{range 23}}{{$s = print $s $s}}{{end}}"#;
    for body in ["{{$x := sha256 $s}}".to_owned(), format!("{{{{if and {}}}}}{{{{end}}}}", "1 ".repeat(10_000))] {
        assert_file_refused(MANIFEST, &format!("{large}{{{{range 9000000}}}}{body}{{{{end}}}}"), "steps").await?;
    }
    Ok(())
}

#[tokio::test]
async fn files_that_are_each_within_a_limit_are_limited_together() -> Result<()> {
    // The output is never read as YAML, since each file fails in the end. It counts all the same.
    let output = r#"{{$s := printf "%1000000d" 1}}{{range 30}}{{$s}}{{end}}{{.Absent}}"#.to_owned();
    for (text, words) in [
        (CONFIG_MAP.to_owned() + &doubling(16), "1000000 values"),
        (output, "128 MiB of output"),
        ("{{range 1900000}}{{end}}".to_owned(), "10000000 steps"),
    ] {
        let folder = with_file(MANIFEST, "").await?;
        (0..10).try_for_each(|n| write(&folder, &format!("channel/cluster/manifests/a/{n}.yaml"), &text))?;
        let report = attempt(&mut clm(&folder, VALIDATE), "").await?.stdout;
        assert_eq!(report.matches(&format!("come to more than {words}")).count(), 1, "{report}");
        assert!(!report.contains("a/9.yaml"), "{report}");
    }
    Ok(())
}

#[tokio::test]
async fn links_that_multiply_a_directory_are_refused() -> Result<()> {
    let folder = with_file("channel/cluster/30/file", "").await?;
    for level in 0..30 {
        let directory = folder.path().join(format!("channel/cluster/{level}"));
        std::fs::create_dir(&directory)?;
        ["a", "b"].iter().try_for_each(|name| symlink(format!("../{}", level + 1), directory.join(name)))?;
    }
    assert_refused(&folder, VALIDATE, &["more than"]).await
}

#[tokio::test]
async fn what_aws_would_not_take_is_refused_before_it_is_sent() -> Result<()> {
    let stack = |name: &str| format!("Metadata: {{StackName: {name}}}\nResources: {{A: {{Type: b}}}}\n");
    let noise = "{{range 2000}}{{sha256 (print .)}}{{end}}".to_owned();
    for (path, text, words) in [
        (STACK, format!("{}#{}", stack("a"), "x".repeat(1_000_000)), "CloudFormation takes 1 MB"),
        (STACK, stack(&"a".repeat(129)), "a name has up to 128 letters"),
        ("channel/cluster/node-pools/worker/userdata.yaml", noise, "EC2 takes 16384"),
    ] {
        assert_file_refused(path, &text, words).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_rest_registry_cannot_answer_without_end() -> Result<()> {
    let ((folder, _), (url, _server)) = (folder("").await?, verbose_server(300).await?);
    let arguments = format!("validate --directory channel --token t --registry {url}");
    assert_refused(&folder, &arguments, &["the answer is larger than 64 MiB"]).await
}

#[tokio::test]
async fn a_rest_registrys_values_and_records_are_counted() -> Result<()> {
    for (item, count, words) in [
        ("{},", 500_000, "500000 objects"),
        ("0,", 4_000_000, "more than 4000000 values"),
        (r#""\"{{{{{{","#, 100_000, "more than 100000 records"),
    ] {
        let answer = Bytes::from(format!(r#"{{"items": [{}0]}}"#, item.repeat(count)));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let arguments = format!("validate --directory channel --token t --registry http://{}", listener.local_addr()?);
        let routes = axum::Router::new().fallback(move || async move { answer });
        let _server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future()));
        let (folder, _) = folder("").await?;
        assert_refused(&folder, &arguments, &[words]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_api_server_cannot_answer_without_end() -> Result<()> {
    let (folder, _) = folder("clusters: [{id: k, provider: kubernetes, lifecycle_status: ready}]").await?;
    let (url, _server) = verbose_server(300).await?;
    write(&folder, "kubeconfig", kubeconfig(&url, json!({"token": "t"})))?;
    let arguments = "provision --directory channel --kubeconfig kubeconfig --dry-run";
    assert_refused(&folder, arguments, &["larger than"]).await
}

/// The first error of a watch on a server whose events are each padded to so many MiB, or else its first removal.
async fn watch(events: &'static [usize]) -> Result<clm_engine::ports::Result<()>> {
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a", "resourceVersion": "2"}});
    let answer = move |RawQuery(query): RawQuery| async move {
        if !query.unwrap_or_default().contains("watch=true") {
            return Body::from(json!({"metadata": {"resourceVersion": "1"}, "items": []}).to_string());
        }
        let (padding, mut chunks) = (Bytes::from(vec![b' '; MIB]), Vec::new());
        for (kind, size) in events.iter().map(|size| ("MODIFIED", *size)).chain([("DELETED", 0)]) {
            chunks.extend(std::iter::repeat_n(padding.clone(), size));
            chunks.push(format!("{}\n", json!({"type": kind, "object": node})).into());
        }
        Body::from_stream(futures::stream::iter(chunks).map(Ok::<_, Infallible>))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let (folder, url) = (tempfile::tempdir()?, format!("http://{}", listener.local_addr()?));
    let _server =
        AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future()));
    write(&folder, "kubeconfig", kubeconfig(&url, json!({"token": "t"})))?;
    let session = clm_kube::Session::for_user(Some(&folder.path().join("kubeconfig")), Some("k"))?;
    let mut ends = session.watch_nodes(None).filter(|event| ready(matches!(event, Err(_) | Ok(Event::Remove(_)))));
    Ok(ends.next().await.context("the watch has ended")?.map(drop))
}

#[tokio::test]
async fn a_watch_is_limited_for_each_event_and_not_as_a_whole() -> Result<()> {
    assert!(watch(&[1, 65]).await?.is_err_and(|error| error.message.contains("larger than 64 MiB")));
    Ok(watch(&[10; 7]).await??)
}

#[tokio::test]
async fn a_credential_program_cannot_print_without_end() -> Result<()> {
    let (folder, _) = folder("clusters: [{id: k, provider: kubernetes, lifecycle_status: ready}]").await?;
    let (url, _server) = verbose_server(0).await?;
    let program = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "yes"});
    write(&folder, "kubeconfig", kubeconfig(&url, json!({"exec": program})))?;
    let arguments = "provision --directory channel --kubeconfig kubeconfig --dry-run";
    assert_refused(&folder, arguments, &["yes: it wrote more than"]).await
}

#[tokio::test]
async fn a_request_that_is_too_large_gets_413() -> Result<()> {
    let (folder, _) = folder("clusters: []").await?;
    write(&folder, "secret", "right")?;
    let arguments = "controller --directory channel --api-token-file secret --webhook-secret-file secret";
    let controller = Controller::start(&mut clm(&folder, arguments)).await?;
    let client = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build()?;
    for (route, limit) in [("orders/halt", 2 * MIB), ("webhook", 25 * MIB)] {
        for size in [limit, limit + 1] {
            let request = client.post(format!("{}/api/v1/{route}", controller.url)).body(vec![b' '; size]);
            let status = request.bearer_auth("right").header("x-gitlab-token", "right").send().await?.status();
            assert_eq!(status.as_u16() == 413, size > limit, "{route}, {size} bytes: {status}");
        }
    }
    controller.text("/healthz").await.map(drop)
}

#[tokio::test]
async fn a_body_that_never_comes_is_not_waited_for() -> Result<()> {
    let (folder, _) = folder("clusters: []").await?;
    write(&folder, "secret", "right")?;
    let arguments = "controller --directory channel --webhook-secret-file secret";
    let controller = Controller::start(&mut clm(&folder, arguments)).await?;
    let signature = format!("x-hub-signature-256: sha256={}", "0".repeat(64));
    for (route, header, status) in [
        ("orders/halt", "authorization: Bearer right", "403"),
        ("webhook", "x-gitlab-token: wrong", "401"),
        ("webhook", signature.as_str(), "408"),
    ] {
        let mut stream = tokio::net::TcpStream::connect(controller.url.trim_start_matches("http://")).await?;
        let head = format!("POST /api/v1/{route} HTTP/1.1\r\nhost: clm\r\ncontent-length: 9\r\n{header}\r\n\r\n");
        stream.write_all(head.as_bytes()).await?;
        let mut answer = [0; 12];
        tokio::time::timeout(PATIENCE, stream.read_exact(&mut answer)).await??;
        assert_eq!(String::from_utf8_lossy(&answer), format!("HTTP/1.1 {status}"));
    }
    Ok(())
}

#[tokio::test]
async fn stages_and_unknown_keys_are_counted() -> Result<()> {
    let many = |head: &str, line: fn(usize) -> String| head.to_owned() + &(0..1001).map(line).collect::<String>();
    let stages = many("stages:\n", |n| format!("- {{name: s{n}, match: {{}}}}\n"));
    assert_file_refused(POLICY, &stages, ":1002: more than 1000 stages").await?;
    assert_file_refused(POLICY, &doubling(17), "more than 200000 values").await?;
    let keys = many(CLUSTERS, |n| format!("    key{n}: a\n"));
    assert_file_refused(REGISTRY, &keys, "more than 1000 different unknown keys").await
}

#[tokio::test]
async fn a_gate_fails_on_an_answer_that_is_too_large() -> Result<()> {
    let (url, _server) = verbose_server(20).await?;
    let gate = clm_core::policy::GateCheck::Prometheus { url, query: "up".into(), min: None, max: None, login: None };
    let checker = clm_sources::Checker::new(clm_engine::Processes::new(1, PATIENCE));
    let fault = checker.check(&gate, &[Default::default()], "abc").await.err().context("it has passed")?;
    assert!(fault.message.contains("larger than 16 MiB"), "{fault:?}");
    Ok(())
}
