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
use clm_lab::programs::{fail, run};
use futures::StreamExt;
use rcgen::SigningKey;
use serde_json::{Value, json};
use x509_cert::der::{Decode, Encode, asn1::BitString};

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

    let place = format!("127.0.0.1:{}/channel", clm_lab::programs::free_port());
    for url in [format!("http://user:hunter2@{place}"), format!("http://{place}?token=hunter2"), "alias:".to_owned()] {
        let mut command = clm(&folder, &format!("validate --debug --config-source main:git:{url}"));
        command.env("GIT_CONFIG_COUNT", "1").env("GIT_CONFIG_VALUE_0", "alias:");
        command.env("GIT_CONFIG_KEY_0", format!("url.http://hunter2@{place}?key=hunter2.insteadOf"));
        let complaint = fail(&mut command).await?;
        assert!(complaint.contains("git fetch failed") && !complaint.contains("hunter2"), "{complaint}");
    }
    Ok(())
}

/// As `openssl x509 -req` has long made them. Gives the certificate and its key.
fn version_1_certificate(plane: &ControlPlane, user: &str) -> Result<[String; 2]> {
    let (key, mut params) = (rcgen::KeyPair::generate()?, rcgen::CertificateParams::default());
    params.distinguished_name.push(rcgen::DnType::CommonName, user);
    params.distinguished_name.push(rcgen::DnType::OrganizationName, user);
    let mut certificate =
        x509_cert::Certificate::from_der(params.signed_by(&key, &plane.client_authority)?.der()).unwrap();
    (certificate.tbs_certificate.version, certificate.tbs_certificate.extensions) = (x509_cert::Version::V1, None);
    let signature = plane.client_authority.key().sign(&certificate.tbs_certificate.to_der().unwrap())?;
    certificate.signature = BitString::from_bytes(&signature).unwrap();
    Ok([pem::encode(&pem::Pem::new("CERTIFICATE", certificate.to_der().unwrap())), key.serialize_pem()])
}

#[tokio::test]
async fn what_kubectl_accepts_connects_and_a_broken_kubeconfig_leads_to_no_other_cluster() -> Result<()> {
    let (cluster, folder) = (clm_lab::Cluster::start(&["a"]).await?, tempfile::tempdir()?);
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text);
    let drain = |kubeconfig: &str| {
        let mut command = tokio::process::Command::new(crate::CLM);
        command.current_dir(&folder).args(["drain", "a", "--dry-run"]).env("KUBECONFIG", kubeconfig);
        command.env("HOME", folder.path()).env("HTTPS_PROXY", "http://127.0.0.1:1").env("NO_PROXY", ",127.0.0.1,");
        command
    };
    let [certificate, key] = version_1_certificate(&cluster.plane, "clm")?;
    write("token", "clm\n").and(write("client.crt", &certificate)).and(write("client.key", &key))?;
    let mut config: Value = serde_json::from_slice(&std::fs::read(cluster.plane.kubeconfig("clm"))?)?;
    for user in [json!({"tokenFile": "token"}), json!({"client-certificate": "client.crt", "client-key": "client.key"})]
    {
        config["users"][0]["user"] = user;
        write("config", &config.to_string())?;
        run(&mut drain("absent:config"), "").await?;
    }
    assert!(fail(drain("config").env("NO_PROXY", ",")).await?.contains("tunnel"));
    write("broken", "clusters: [")?;
    for (files, words) in [("broken", "kubeconfig"), ("absent", "none of the files in KUBECONFIG")] {
        assert!(fail(&mut drain(files)).await?.contains(words), "{files}");
    }
    Ok(())
}

#[tokio::test]
async fn the_token_is_not_sent_in_the_clear_beyond_loopback() {
    let (tokens, processes) = (Arc::new(Expired::default()), Processes::new(1, Duration::from_secs(60)));
    let connector = KubeConnector { kubeconfig: None, tokens, processes };
    // To connect sends nothing yet.
    for (url, is_refused) in [
        ("http://api.example.org", true),
        ("HTTP://127.0.0.1.example.org", true),
        ("http://localhost@api.example.org", true),
        ("http://127.0.0.1:1", false),
        ("http://[::1]:1", false),
        ("https://api.example.org", false),
    ] {
        let cluster = clm_core::cluster::Cluster { api_server_url: url.into(), ..Default::default() };
        assert_eq!(connector.connect(&cluster, None).await.is_err(), is_refused, "{url}");
    }
}
