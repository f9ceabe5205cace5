//! The channels that `clm init` copies.

use std::path::Path;

use anyhow::Result;
use clm_core::yaml;
use clm_lab::programs::{self, attempt, fail, run};
use clm_lab::{ControlPlane, checkout};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use crate::CLM;
use crate::offline::clm;

/// Those that have manifests.
const CHANNELS: [&str; 3] = ["addons-only", "bare-metal", "eks"];

pub async fn init(folder: &Path, channel: &str) -> Result<String> {
    run(Command::new(CLM).current_dir(folder).args(["init", channel]), "").await
}

pub fn documents(path: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(path).unwrap();
    yaml::documents(&text).unwrap_or_else(|error| panic!("{path:?}: {error}")).iter().map(|it| it.to_json()).collect()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Renders each cluster of `tests/channels` to `out/CHANNEL/ID`, and gives their records.
async fn render(folder: &TempDir, channel: &str) -> Result<Vec<Value>> {
    let (registry, facts) = (
        checkout(&format!("tests/channels/{channel}.yaml")),
        checkout(&format!("tests/channels/{channel}-facts.json")),
    );
    init(folder.path(), channel).await?;
    let clusters = list(&documents(&registry)[0]["clusters"]).to_vec();
    for id in clusters.iter().map(|cluster| cluster["id"].as_str().unwrap()) {
        let mut command = clm(folder, &format!("render --directory {channel} --cluster {id} --out out/{channel}/{id}"));
        command
            .arg("--registry")
            .arg(&registry)
            .args(facts.exists().then_some([Path::new("--facts"), &facts]).into_iter().flatten());
        run(&mut command, "").await?;
    }
    Ok(clusters)
}

fn files(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<std::path::PathBuf> {
    let all = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().map(|entry| entry.unwrap().into_path());
    all.filter(|path| path.is_file() && is_wanted(&path.to_string_lossy())).collect()
}

#[tokio::test]
async fn init_writes_a_channel_that_validates_and_overwrites_nothing() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let all = [&CHANNELS[..], &["existing-eks", "hosts"]].concat();
    assert_eq!(std::fs::read_dir(checkout("config-channels"))?.count(), all.len());
    for channel in all {
        let advice = init(folder.path(), channel).await?;
        let validate = advice.lines().find_map(|line| line.trim().strip_prefix("clm validate")).unwrap();
        let outcome =
            attempt(clm(&folder, &format!("validate{validate}")).current_dir(folder.path().join(channel)), "").await?;
        assert!(
            outcome.succeeded && !(outcome.stdout.clone() + &outcome.stderr).to_lowercase().contains("warning:"),
            "{}",
            outcome.stdout
        );
        std::fs::write(folder.path().join(channel).join("clusters.yaml"), "mine")?;
        assert!(
            fail(Command::new(CLM).current_dir(&folder).args(["init", channel])).await?.contains("nothing was written")
        );
        assert_eq!(std::fs::read(folder.path().join(channel).join("clusters.yaml"))?, b"mine");
    }
    assert!(
        fail(Command::new(CLM).current_dir(&folder).args(["init", "gke"]))
            .await?
            .contains("addons-only, bare-metal, eks, existing-eks")
    );
    Ok(())
}

#[tokio::test]
async fn every_option_has_its_effect_and_every_stack_and_script_passes_its_linter() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for channel in CHANNELS {
        let clusters = render(&folder, channel).await?;
        let records = || clusters.iter().flat_map(|cluster| list(&cluster["node_pools"]).iter().chain([cluster]));
        let defaults = documents(&folder.path().join(channel).join("cluster/config-defaults.yaml"));
        for (key, usual) in defaults[0].as_object().unwrap() {
            assert!(
                records().any(|it| it["config_items"].get(key).is_some_and(|value| value != usual)),
                "{channel} never tries {key}"
            );
        }
        for expected in list(&documents(&checkout(&format!("tests/channels/{channel}-expected.yaml")))[0]) {
            let [cluster, file] = ["cluster", "file"].map(|key| expected[key].as_str().unwrap());
            let text = std::fs::read_to_string(folder.path().join(format!("out/{channel}/{cluster}/{file}")))?;
            for (key, is_there) in [("has", true), ("lacks", false)] {
                let wrong =
                    list(&expected[key]).iter().find(|words| text.contains(words.as_str().unwrap()) != is_there);
                assert_eq!(wrong, None, "{channel}: {cluster} {file} {key}");
            }
        }
    }
    let stacks =
        files(&folder.path().join("out"), |path| path.ends_with("/stack.yaml") || path.ends_with("/cluster.yaml"));
    let scripts = files(&folder.path().join("out"), |path| path.ends_with(".sh"));
    assert!(stacks.len() > 6 && !scripts.is_empty());
    let mut lint = Command::new(programs::path("cfn-lint")?);
    clm_lab::aws::confine(&mut lint, &format!("http://127.0.0.1:{}", programs::free_port()));
    run(lint.arg("--template").args(stacks), "").await?;
    run(Command::new(programs::path("shellcheck")?).args(scripts), "").await.map(drop)
}

fn assert_well_made(workload: &Value) {
    let (pod, name) = (&workload["spec"]["template"], &workload["metadata"]["name"]);
    assert!(
        ["application", "version"].iter().all(|key| pod["metadata"]["labels"][key].is_string()),
        "{name} lacks a label"
    );
    for container in list(&pod["spec"]["containers"]).iter().chain(list(&pod["spec"]["initContainers"])) {
        assert!(
            ["cpu", "memory"].iter().all(|key| !container["resources"]["requests"][key].is_null()),
            "{name} lacks requests"
        );
        let tag = container["image"].as_str().unwrap().rsplit('/').next().unwrap().split_once(':');
        assert!(tag.is_some_and(|(_, tag)| tag.contains(|c: char| c.is_ascii_digit())), "{name} is not pinned");
    }
}

#[tokio::test]
async fn a_real_api_server_takes_all_the_manifests_and_the_readers_can_only_read() -> Result<()> {
    let (folder, plane) = (tempfile::tempdir()?, ControlPlane::start().await?);
    let (mut workloads, mut readers) = (0, std::collections::BTreeSet::new());
    for channel in CHANNELS {
        for cluster in render(&folder, channel).await? {
            let out =
                folder.path().join(format!("out/{channel}/{}/cluster/manifests", cluster["id"].as_str().unwrap()));
            let objects: Vec<Value> =
                files(&out, |path| !path.ends_with("deletions.yaml")).iter().flat_map(|path| documents(path)).collect();
            workloads += objects
                .iter()
                .filter(|it| it["spec"]["template"].is_object())
                .inspect(|it| assert_well_made(it))
                .count();
            let subjects = objects.iter().flat_map(|object| list(&object["subjects"]));
            readers
                .extend(subjects.filter(|it| it["kind"] == "Group").map(|it| it["name"].as_str().unwrap().to_owned()));
            let namespaces = objects
                .iter()
                .filter_map(|it| it["metadata"]["namespace"].as_str())
                .collect::<std::collections::BTreeSet<_>>();
            let namespaces = namespaces
                .into_iter()
                .map(|name| serde_json::json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
            let all = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": namespaces.chain(objects.clone()).collect::<Vec<_>>()});
            if !objects.is_empty() {
                run(
                    &mut plane.kubectl_as("clm", "apply --server-side --force-conflicts --validate=strict -f -")?,
                    &all.to_string(),
                )
                .await?;
            }
            for group in std::mem::take(&mut readers) {
                let can = async |what: &str| {
                    attempt(
                        &mut plane.kubectl_as("lab", &format!("auth can-i {what} --as ann --as-group {group}"))?,
                        "",
                    )
                    .await
                };
                clm_lab::eventually("a reader's rights", async || Ok(can("list pods").await?.succeeded)).await?;
                for what in [
                    "create pods --subresource exec",
                    "get pods --subresource exec",
                    "get secrets",
                    "patch deployments",
                    "delete pods",
                ] {
                    assert_eq!(can(what).await?.stdout.trim(), "no", "{group} may {what}");
                }
            }
            // The channels have objects of the same names, and no cluster has two channels.
            plane.kubectl("delete deployments,daemonsets --all --all-namespaces").await?;
        }
    }
    assert!(workloads > 15);
    Ok(())
}

#[test]
fn the_milestone_of_the_eks_channel_names_its_version_of_kubernetes() {
    let read = |name: &str| documents(&checkout("config-channels/eks/cluster").join(name)).remove(0);
    let version = read("config-defaults.yaml")["kubernetes_version"].take();
    assert_eq!(read("channel.yaml")["milestone"], format!("kubernetes-{}", version.as_str().unwrap()));
}
