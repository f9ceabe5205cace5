//! The commands that need no cluster, and bad input.

use anyhow::Result;
use clm_lab::programs::{attempt, fail, run};
use clm_lab::{Controller, Repository};
use clm_sim::sample::SETTINGS;
use tempfile::TempDir;
use tokio::process::Command;

use crate::CLM;

const REGISTRY: &str = "clusters:
  - id: one
    local_id: one
    provider: aws
    region: eu-central-1
    infrastructure_account: aws:012345678901
    lifecycle_status: ready
    config_items: {release: 1.10, password: 'aws:kms:MnJldG51aA=='}
    node_pools:
      - {name: workers, profile: worker, instance_types: [m7i.large], min_size: 1, max_size: 2}
";

pub async fn folder(registry: &str) -> Result<(TempDir, Repository)> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("clusters.yaml"), registry)?;
    let mut repository = Repository::new(&folder.path().join("channel")).await?;
    repository.commit(&[]).await.map(|_| (folder, repository))
}

/// Nothing listens on the AWS endpoint that it gets.
pub fn clm(folder: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new(CLM);
    command.current_dir(folder).args(arguments.split(' ')).args(["--workdir", "work"]);
    clm_lab::aws::confine(&mut command, &format!("http://127.0.0.1:{}", clm_lab::programs::free_port()));
    command
}

#[tokio::test]
async fn render_writes_readable_files_and_masks_secrets() -> Result<()> {
    let (folder, mut repository) = folder(REGISTRY).await?;
    repository.write(
        "cluster/node-pools/worker/userdata.yaml",
        "password: {{ .Cluster.ConfigItems.password | base64Decode }}",
    );
    repository.commit(&[]).await?;
    run(&mut clm(&folder, "render --directory channel --cluster one --out out"), "").await?;
    let read = |path: &str| std::fs::read_to_string(folder.path().join("out").join(path));
    assert!(
        read(SETTINGS)?.contains("release: \"1.10\"") && read("pools/workers/stack.yaml")?.contains("MaxSize: \"2\"")
    );
    assert_eq!(read("pools/workers/userdata.yaml")?, "password: <secret>");
    assert!(
        fail(&mut clm(&folder, "render --directory channel --cluster one --out channel"))
            .await?
            .contains("the channel itself")
    );
    assert!(
        fail(&mut clm(&folder, "render --directory channel --cluster onr --out out"))
            .await?
            .contains("did you mean \"one\"")
    );
    Ok(())
}

#[tokio::test]
async fn validate_reports_every_fault_with_its_place() -> Result<()> {
    let (folder, mut repository) =
        folder(&format!("{REGISTRY}  - {{id: two, provider: kubernetes, lifecycle_status: redy, chanel: x}}\n"))
            .await?;
    repository.write("cluster/manifests/a/one.yaml", "a: b\n{{ if }}");
    repository.write("cluster/manifests/b/two.yaml", "{{ amiID \"base\" \"1\" }}");
    repository.write("cluster/channel.yaml", "deprecated_items: {release: use tags}");
    repository.commit(&[]).await?;
    let report = attempt(&mut clm(&folder, "validate --directory channel"), "").await?.stdout;
    for words in [
        "a/one.yaml:2",
        "b/two.yaml:1",
        "clusters.yaml:11: lifecycle_status is \"redy\"",
        "did you mean \"channel\"",
        "release, which is deprecated: use tags",
    ] {
        assert!(report.contains(words), "{words} in {report}");
    }
    repository.write("cluster/channel.yaml", "removed_items: {release: use tags}");
    repository.commit(&[]).await?;
    assert!(
        fail(&mut clm(&folder, "validate --directory channel --cluster one"))
            .await?
            .contains("release, which is removed")
    );
    Ok(())
}

#[tokio::test]
async fn the_controller_refuses_a_state_that_is_in_use_damaged_or_newer() -> Result<()> {
    let (folder, _) = folder("clusters: []").await?;
    let command = || clm(&folder, "controller --directory channel --state-dir state --listen 127.0.0.1:0");
    let mut first = Controller::start(&mut command()).await?;
    assert!(fail(&mut command()).await?.contains("another clm is using the state directory"));
    assert!(first.end(rustix::process::Signal::TERM).await?.success());
    for (text, words) in [("{\"format\": 99}", "run a newer clm"), ("{\"for", "it is damaged")] {
        let path = folder.path().join("state/state.json");
        std::fs::write(&path, text)?;
        assert!(fail(&mut command()).await?.contains(words) && std::fs::read_to_string(&path)? == text);
    }
    Ok(())
}

#[tokio::test]
async fn a_backend_that_cannot_work_is_the_one_fault_that_is_told() -> Result<()> {
    for (provider, items, words) in [
        ("aws", "pool_backend: autoscaling", "is not a backend; use one of auto-scaling"),
        ("aws", "pool_backend: hosts", "needs the provider kubernetes"),
        ("aws", "pool_backend: managed", "needs the provider existing-eks"),
        ("aws", "pool_backend: karpenter", "have the profile worker-karpenter"),
        ("aws", "pool_backend: plugin", "needs the config item plugin"),
        ("aws", "pool_backend: plugin, plugin: ipmi", "although the backend plugin needs it"),
        ("external", "pool_backend: auto-scaling", "needs the provider aws or eks"),
        ("kubernetes", "pool_backend: plugin, plugin: ipmi", "needs the provider external"),
        ("existing-eks", "pool_backend: managed", "does not fit the profile"),
    ] {
        let registry = REGISTRY.replace("provider: aws", &format!("provider: {provider}"));
        let (folder, _) = folder(&registry.replace("release: 1.10", items)).await?;
        std::fs::remove_dir_all(folder.path().join("channel/cluster/node-pools/worker/boot"))?;
        let told = fail(&mut clm(&folder, "validate --directory channel")).await?;
        assert!(told.contains(words) && told.contains("found 1 fault"), "{provider} with {items}: {told}");
    }
    Ok(())
}
