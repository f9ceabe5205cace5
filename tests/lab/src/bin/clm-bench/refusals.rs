//! What it costs the real binary to refuse input that is past a limit. `docs/benchmarks.md` has the figures.

use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use axum::body::Bytes;
use axum::http::Uri;
use clm_core::cluster_hash::cluster_hash;
use clm_lab::programs::{fail, free_port};
use clm_lab::{ControlPlane, Controller, Lab, Repository, RestRegistry, aws, eventually};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use crate::oversized::{CASES, Files, MIB, POLICY, REGISTRY};
use crate::{Bench, cpu_seconds, peak_memory};

const VALIDATE: &str = "validate --directory channel --rollout-policy policy.yaml";

/// Seconds of CPU, and MiB.
type Cost = (f64, f64);

fn record(name: &str) -> Value {
    let pool =
        |n| json!({"name": format!("p{n}"), "profile": "worker", "instance_types": ["m7i.large"], "max_size": 2});
    json!({
        "id": name, "local_id": name, "provider": "aws", "channel": "main", "environment": "test",
        "lifecycle_status": "ready", "infrastructure_account": "aws:100000000000", "region": "eu-central-1",
        "node_pools": Vec::from_iter((0..10).map(pool)),
    })
}

/// A registry, a policy and a channel that are in order, but for some files.
struct Scene<'a> {
    bench: &'a Bench,
    folder: TempDir,
    repository: Repository,
    commit: String,
}

impl<'a> Scene<'a> {
    async fn new(bench: &'a Bench, files: Files) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut repository = Repository::new(&folder.path().join("channel")).await?;
        let scene = Self { bench, commit: repository.commit(&[]).await?, folder, repository };
        scene.write(REGISTRY, json!({"clusters": [record("test")]}))?;
        scene.write(POLICY, "stages: [{name: all, match: {}}]")?;
        files.iter().try_for_each(|(path, text)| scene.write(path, text)).map(|()| scene)
    }

    fn write(&self, path: &str, text: impl ToString) -> Result<()> {
        let path = self.folder.path().join(path);
        path.parent().map(std::fs::create_dir_all).transpose()?;
        Ok(std::fs::write(path, text.to_string())?)
    }

    fn clm(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.bench.clm);
        command.current_dir(&self.folder).args(arguments.split(' '));
        aws::confine(&mut command, &format!("http://127.0.0.1:{}", free_port()));
        command.env("TMPDIR", self.folder.path());
        command
    }
}

/// Runs a command that must fail with these words, under GNU time.
async fn of_failure(command: &Command, words: &str) -> Result<Cost> {
    let (inner, figures, mut timed) = (command.as_std(), NamedTempFile::new()?, Command::new("time"));
    timed.args(["--quiet", "--format", "%U %S %M", "--output"]).arg(figures.path());
    timed.arg(inner.get_program()).args(inner.get_args());
    timed.current_dir(inner.get_current_dir().unwrap_or(Path::new(".")));
    for (key, value) in inner.get_envs() {
        match value {
            Some(value) => timed.env(key, value),
            None => timed.env_remove(key),
        };
    }
    let report = fail(&mut timed).await.context("under GNU time, which must be installed")?;
    ensure!(report.contains(words), "{words:?} is not in: {report:.1000}");
    let figures = std::fs::read_to_string(figures)?;
    match figures.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?[..] {
        [user, system, kib] => Ok((user + system, kib / 1024.0)),
        _ => anyhow::bail!("time printed {figures:?}"),
    }
}

/// Since its start.
fn of_controller(controller: &Controller) -> Result<Cost> {
    let id = controller.id().context("it has ended")?;
    Ok((cpu_seconds(id)?.0, peak_memory(id).context("it has ended")?))
}

async fn once_it_logs(controller: &Controller, words: &str) -> Result<Cost> {
    let said = eventually(words, async || Ok(controller.log().contains(words))).await;
    said.with_context(|| format!("{:.2000}", controller.log())).and_then(|()| of_controller(controller))
}

/// A server on loopback that has one answer to everything. Asked for a node by its name, it has that node.
async fn serve(answer: String) -> Result<(String, AbortOnDropHandle<std::io::Result<()>>)> {
    let (listener, answer) = (tokio::net::TcpListener::bind("127.0.0.1:0").await?, Bytes::from(answer));
    let url = format!("http://{}", listener.local_addr()?);
    let routes = axum::Router::new().fallback(async move |uri: Uri| match uri.path().strip_prefix("/api/v1/nodes/") {
        Some(name) => json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}).to_string().into(),
        None => answer,
    });
    Ok((url, AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future()))))
}

async fn links(bench: &Bench, in_git: bool) -> Result<Cost> {
    let scene = Scene::new(bench, vec![("channel/cluster/manifests/a/45.yaml".into(), String::new())]).await?;
    let (directory, count) = (scene.folder.path().join("channel/cluster/manifests/a"), if in_git { 45 } else { 2100 });
    (0..count).filter(|n| *n != 45).try_for_each(|n| {
        symlink(format!("{}.yaml", if in_git { n + 1 } else { 45 }), directory.join(format!("{n}.yaml")))
    })?;
    if !in_git {
        return of_failure(&scene.clm(VALIDATE), "2000 links").await;
    }
    scene.repository.git("add --all").await?;
    scene.repository.git("commit --message links").await?;
    of_failure(&scene.clm("validate --config-source main:git:channel"), "form a loop").await
}

async fn rest_registry(bench: &Bench, answer: String, words: &str) -> Result<Cost> {
    let (scene, (url, _server)) = (Scene::new(bench, Vec::new()).await?, serve(answer).await?);
    of_failure(&scene.clm(&format!("{VALIDATE} --token t --registry {url}")), words).await
}

fn records(count: usize, items: usize) -> String {
    let items: serde_json::Map<_, _> = (0..items).map(|n| (format!("item_{n}"), json!("a"))).collect();
    format!(r#"{{"items": [{}]}}"#, vec![json!({"id": "a", "config_items": items}).to_string(); count].join(","))
}

async fn api_server(bench: &Bench, user: Value, arguments: &str, words: &str) -> Result<Cost> {
    let (scene, (url, _server)) = (Scene::new(bench, Vec::new()).await?, serve(" ".repeat(300 * MIB)).await?);
    let config = json!({
        "clusters": [{"name": "k", "cluster": {"server": url}}],
        "users": [{"name": "k", "user": user}],
        "contexts": [{"name": "k", "context": {"cluster": "k", "user": "k"}}],
        "current-context": "k",
    });
    scene.write("kubeconfig", config)?;
    scene.write(REGISTRY, "clusters: [{id: k, provider: kubernetes, lifecycle_status: ready}]")?;
    of_failure(&scene.clm(&format!("{arguments} --kubeconfig kubeconfig")), words).await
}

/// Eight clusters ask at once.
async fn gate(bench: &Bench) -> Result<Cost> {
    let (scene, (url, _server)) = (Scene::new(bench, Vec::new()).await?, serve("[0],".repeat(5 * MIB)).await?);
    let gates = json!([{"prometheus": {"url": url, "query": "up{cluster='${cluster}'}"}}]);
    let first = json!({"name": "test", "match": {"environment": "test"}, "health": false, "gates": gates});
    scene.write(POLICY, json!({"stages": [first, {"name": "rest", "match": {}}]}))?;
    let mut records: Vec<Value> = (0..8).map(|n| record(&format!("test-{n}"))).collect();
    for record in &mut records {
        let hash = cluster_hash(&serde_json::from_value(record.clone())?);
        record["status"] = json!({"current_version": format!("{}#{hash}", scene.commit)});
    }
    let registry = RestRegistry::start(records, "t").await?;
    let flags = "--config-source main:git:channel --rollout-policy policy.yaml --init-state --token t";
    let mut command = scene.clm(&format!("controller {flags} --registry {}", registry.url));
    once_it_logs(&Controller::start(&mut command).await?, "larger than 16 MiB").await
}

async fn request(bench: &Bench, route: &str, size: usize) -> Result<Cost> {
    let scene =
        Scene::new(bench, vec![(REGISTRY.into(), "clusters: []".into()), ("secret".into(), "s".into())]).await?;
    let arguments = "controller --directory channel --api-token-file secret --webhook-secret-file secret";
    let controller = Controller::start(&mut scene.clm(arguments)).await?;
    let request = reqwest::Client::builder().no_proxy().build()?.post(format!("{}/api/v1/{route}", controller.url));
    let status = request.body(vec![b' '; size]).bearer_auth("s").header("x-gitlab-token", "s").send().await?.status();
    ensure!(status.as_u16() == 413, "it answers {status}");
    of_controller(&controller)
}

async fn plugin(bench: &Bench) -> Result<Cost> {
    let mut lab = Lab::start(&["lab"], &[]).await?;
    std::fs::write(lab.path("flood"), "#!/bin/sh\nexec cat /dev/zero\n")?;
    std::fs::set_permissions(lab.path("flood"), std::fs::Permissions::from_mode(0o755))?;
    lab.records = vec![json!({
        "id": "lab", "provider": "external", "channel": "main", "lifecycle_status": "ready",
        "config_items": {"plugin": "flood"},
    })];
    lab.save_registry()?;
    lab.repository.commit(&[]).await?;
    of_failure(&lab.clm(&bench.clm, "provision --plugin flood=flood"), "it wrote more than 16 MiB").await
}

/// A state of so many MiB, which gzips to just over what `clm` stores.
async fn state(bench: &Bench, size: usize) -> Result<Cost> {
    let (scene, plane) = (Scene::new(bench, Vec::new()).await?, ControlPlane::start().await?);
    let mut random = fastrand::Rng::with_seed(0);
    let noise: String = std::iter::repeat_with(|| random.alphanumeric()).take(1_020_000).collect();
    let problem = json!({"title": noise, "detail": "a".repeat((size - 1) * MIB)});
    let state = json!({"format": 1, "clusters": {"test": {"status": {"problems": [problem]}}}});
    let file = std::fs::File::create(scene.folder.path().join("state.json.gz"))?;
    let mut encoder = flate2::write::GzEncoder::new(file, flate2::Compression::default());
    encoder.write_all(state.to_string().as_bytes()).and_then(|()| encoder.finish())?;
    plane.kubectl(&format!("create configmap clm --from-file {}/state.json.gz", scene.folder.path().display())).await?;
    let mut command = scene.clm("controller --directory channel --lease default/clm --lease-kubeconfig");
    command.arg(plane.kubeconfig("lab"));
    let words = if size > 256 { "unpacks to more than 256 MiB" } else { "it has outgrown" };
    once_it_logs(&Controller::start(&mut command).await?, words).await
}

/// Prints the worst of the runs.
async fn measure(bench: &Bench, name: &str, once: impl AsyncFn() -> Result<Cost>) -> Result<()> {
    if !name.contains(&bench.only) {
        return Ok(());
    }
    let (mut seconds, mut memory) = (0.0, 0.0);
    for _ in 0..bench.runs {
        let cost = once().await.with_context(|| name.to_owned())?;
        (seconds, memory) = (cost.0.max(seconds), cost.1.max(memory));
    }
    println!("  {name:<32}{seconds:>5.1} s {memory:>6.0} MiB");
    Ok(())
}

pub async fn measure_all(bench: &Bench) -> Result<()> {
    println!("the CPU time and the memory of a refusal");
    for (name, words, files) in CASES {
        let once = async || of_failure(&Scene::new(bench, files()).await?.clm(VALIDATE), words).await;
        measure(bench, name, once).await?;
    }
    measure(bench, "links in a directory", async || links(bench, false).await).await?;
    measure(bench, "links in git", async || links(bench, true).await).await?;
    measure(bench, "REST size", async || rest_registry(bench, " ".repeat(65 * MIB), "than 64 MiB").await).await?;
    measure(bench, "REST records", async || rest_registry(bench, records(100_001, 17), "100000 records").await).await?;
    measure(bench, "REST values", async || rest_registry(bench, records(100_000, 19), "4000000 values").await).await?;
    let (token, provision) = (json!({"token": "t"}), "provision --directory channel --dry-run");
    let program = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "yes"}});
    for (name, user, arguments, words) in [
        ("API server", &token, provision, "larger than 256 MiB"),
        ("API server, eight watches", &token, "drain a b c d e f g h", "larger than 64 MiB"),
        ("credential program", &program, provision, "it wrote more than"),
    ] {
        measure(bench, name, async || api_server(bench, user.clone(), arguments, words).await).await?;
    }
    measure(bench, "gate", async || gate(bench).await).await?;
    measure(bench, "order", async || request(bench, "orders/halt", 2 * MIB + 1).await).await?;
    measure(bench, "webhook", async || request(bench, "webhook", 25 * MIB + 1).await).await?;
    measure(bench, "plugin", async || plugin(bench).await).await?;
    measure(bench, "state, reading", async || state(bench, 257).await).await?;
    measure(bench, "state, saving", async || state(bench, 255).await).await
}
