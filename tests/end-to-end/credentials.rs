//! Ways into a cluster and into git.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use clm_core::secret::Secret;
use clm_engine::Processes;
use clm_engine::ports::{self, Access, Connector, Tokens};
use clm_kube::KubeConnector;
use clm_lab::ControlPlane;
use clm_lab::programs::fail;
use futures::StreamExt;
use serde_json::{Value, json};

use crate::offline::{clm, folder};

/// Its token is good once it has been told that the last one was not.
#[derive(Default)]
struct Expired(AtomicUsize);

#[async_trait::async_trait]
impl Tokens for Expired {
    async fn token(&self, refused: bool) -> ports::Result<Secret> {
        self.0.fetch_add(refused.into(), Relaxed);
        Ok(if self.0.load(Relaxed) > 0 { "clm" } else { "expired" }.to_owned().into())
    }
}

#[tokio::test]
async fn a_401_brings_one_fresh_token_and_a_missing_context_is_an_error() -> Result<()> {
    let (plane, cluster) = (ControlPlane::start().await?, clm_sim::sample::cluster("lab", Vec::new()));
    let mut connector = KubeConnector {
        kubeconfig: None,
        tokens: Arc::new(Expired::default()),
        processes: Processes::new(1, Duration::from_secs(60)),
    };
    for by_watch in [false, true] {
        let tokens = Arc::new(Expired::default());
        let access =
            Access { server: plane.server.clone(), authority: plane.authority.clone().into(), tokens: tokens.clone() };
        let api = connector.connect(&cluster, Some(access)).await?;
        assert!(!by_watch || api.watch_nodes(None).next().await.unwrap().is_err());
        api.nodes("").await.and(api.nodes("").await)?;
        assert!(api.watch_nodes(None).next().await.unwrap().is_ok() && tokens.0.load(Relaxed) == 1);
    }

    // A credential program whose first token is stale.
    let scratch = tempfile::tempdir()?;
    let mut config: Value = serde_json::from_slice(&std::fs::read(plane.kubeconfig("clm"))?)?;
    let script = r#"test -e "$0" && token=clm; echo >> "$0"; echo "{\"status\": {\"token\": \"${token:-stale}\"}}""#;
    config["users"][0]["user"] = json!({
        "exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script, scratch.path().join("runs")]},
    });
    connector.kubeconfig = Some(clm_kube::KubeconfigFile::new(scratch.path().join("kubeconfig")));
    std::fs::write(scratch.path().join("kubeconfig"), config.to_string())?;
    let api = connector.connect(&cluster, None).await?;
    for _ in 0..3 {
        api.ping().await.and(api.nodes("").await)?;
    }
    assert_eq!(std::fs::read(scratch.path().join("runs"))?, b"\n\n");
    let other = connector.connect(&clm_sim::sample::cluster("lob", Vec::new()), None).await;
    assert!(other.err().unwrap().message.contains("no context \"lob\""));
    Ok(())
}

#[tokio::test]
async fn ssh_gets_the_key_and_checks_the_host_and_a_password_is_never_shown() -> Result<()> {
    let (folder, _) = folder("clusters: []").await?;
    let ssh = folder.path().join("ssh");
    std::fs::write(&ssh, "#!/bin/sh\necho \"$@\" >&2; exit 1")?;
    std::fs::set_permissions(&ssh, std::fs::Permissions::from_mode(0o755))?;
    let mut command = clm(&folder, "validate --config-source main:git:git@127.0.0.1:channel");
    let complaint = fail(command.env("GIT_SSH_COMMAND", &ssh).env("SSH_PRIVATE_KEY_PATH", "/a key; true")).await?;
    assert!(complaint.contains("-i /a key; true") && complaint.contains("StrictHostKeyChecking=yes"), "{complaint}");

    let url = format!("http://user:hunter2@127.0.0.1:{}/channel", clm_lab::programs::free_port());
    let complaint = fail(&mut clm(&folder, &format!("validate --debug --config-source main:git:{url}"))).await?;
    assert!(complaint.contains("git fetch failed") && !complaint.contains("hunter2"), "{complaint}");
    Ok(())
}
