//! Who may read and give orders, over which connections.

use std::time::Duration;

use anyhow::Result;
use clm_lab::programs::{fail, run};
use clm_lab::{ControlPlane, Controller, eventually};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::CLM;
use crate::offline::{clm, folder};

const CONTROLLER: &str = "controller --directory channel --api-token-file tokens";

async fn with_tokens() -> Result<TempDir> {
    let (folder, _) = folder("clusters: []").await?;
    std::fs::write(folder.path().join("tokens"), "wall read for-reading\nci order for-orders\n")?;
    std::fs::write(folder.path().join("token"), "for-reading\n")?;
    Ok(folder)
}

fn status(folder: &TempDir, controller: &Controller, flags: &str) -> Command {
    let mut command = Command::new(CLM);
    command.current_dir(folder).args(["status", "--server", &controller.url]).args(flags.split_whitespace());
    command.env("NO_PROXY", "127.0.0.1");
    command
}

#[tokio::test]
async fn beyond_loopback_reading_needs_a_token_and_only_some_tokens_give_orders() -> Result<()> {
    let (folder, client) = (with_tokens().await?, reqwest::Client::builder().no_proxy().build()?);
    assert!(run(Command::new(CLM).args(["controller", "--help"]), "").await?.contains("127.0.0.1:9090"));
    for (host, flag, stranger) in [("127.0.0.1", "", 200), ("0.0.0.0", "", 401), ("0.0.0.0", " --open-status", 200)] {
        let mut controller =
            Controller::start_with(&mut clm(&folder, &format!("{CONTROLLER}{flag}")), host, "http").await?;
        let get = |path: &str| client.get(format!("{}{path}", controller.url));
        let code = async |request: reqwest::RequestBuilder| request.send().await.map(|it| it.status().as_u16());
        eventually("readiness", async || Ok(code(get("/readyz")).await? == 200)).await?;
        for path in ["/", "/api/v1/status", "/api/v1/fleet", "/api/v1/clusters", "/api/v1/revisions"] {
            assert_eq!([code(get(path)).await?, code(get(path).bearer_auth("for-reading")).await?], [stranger, 200]);
        }
        assert_eq!([code(get("/healthz")).await?, code(get("/metrics")).await?], [200, 200]);
        let rebound = code(get("/api/v1/status").header("host", "other.example.org")).await?;
        assert_eq!(rebound, if flag.is_empty() { 401 } else { 200 });
        // The last gets as far as the order's content.
        for (token, expected) in [("wrong", 401), ("for-reading", 403), ("for-orders", 422)] {
            for path in ["orders/halt", "clusters/absent/sync"] {
                let post = client.post(format!("{}/api/v1/{path}", controller.url)).bearer_auth(token).body("{}");
                assert_eq!(code(post).await?, expected, "{token} {path}");
            }
        }
        run(&mut status(&folder, &controller, "--api-token-file token"), "").await?;
        assert!(
            stranger == 200 || fail(&mut status(&folder, &controller, "")).await?.contains("give --api-token-file")
        );
        controller.end(rustix::process::Signal::TERM).await?;
    }
    let controller = Controller::start(&mut clm(&folder, CONTROLLER)).await?;
    std::fs::write(folder.path().join("tokens"), "wall read for-reading\nci hunter2\n")?;
    let refusal = client.get(format!("{}/api/v1/token", controller.url)).send().await?.text().await?;
    assert!(refusal.contains("is unusable") && !refusal.contains("tokens:2"), "{refusal}");
    eventually("the cause in the log", async || Ok(controller.log().contains("tokens:2"))).await?;
    let complaint = fail(&mut clm(&folder, &format!("{CONTROLLER} --listen 127.0.0.1:0"))).await?;
    assert!(complaint.contains("tokens:2: write NAME ROLE TOKEN") && !complaint.contains("hunter2"), "{complaint}");
    Ok(())
}

#[tokio::test]
async fn connections_that_say_or_read_nothing_are_few_end_and_keep_no_probe_out() -> Result<()> {
    let folder = with_tokens().await?;
    let controller = Controller::start(&mut clm(&folder, CONTROLLER)).await?;
    let mut streams = Vec::new();
    for number in 0..450 {
        let mut stream = TcpStream::connect(controller.url.trim_start_matches("http://")).await?;
        let unread = "GET /api/v1/openapi.json HTTP/1.1\r\nhost: localhost\r\n\r\n".repeat(3);
        stream.write_all(["", "GET /healthz HTTP/1.1\r\nho", &unread][number % 3].as_bytes()).await?;
        streams.push(stream);
    }
    controller.text("/healthz").await?;
    assert!(std::fs::read_dir(format!("/proc/{}/fd", controller.id().unwrap()))?.count() < 200);
    for mut stream in streams {
        // It may end with a reset.
        tokio::time::timeout(Duration::from_secs(120), stream.read_to_end(&mut Vec::new())).await?.ok();
    }
    Ok(())
}

/// As `openssl req -x509` makes one.
fn renew_certificate(folder: &TempDir) -> Result<()> {
    let (key, mut params) = (rcgen::KeyPair::generate()?, rcgen::CertificateParams::new(["127.0.0.1".to_owned()])?);
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    std::fs::write(folder.path().join("tls.crt"), params.self_signed(&key)?.pem())?;
    Ok(std::fs::write(folder.path().join("tls.key"), key.serialize_pem())?)
}

#[tokio::test]
async fn a_standby_forwards_over_tls_and_is_ready_only_once_it_has_read_git() -> Result<()> {
    let (folder, plane) = (with_tokens().await?, ControlPlane::start().await?);
    renew_certificate(&folder)?;
    let start = async |source: &str| {
        let flags = "--interval 200ms --tls-cert-file tls.crt --tls-key-file tls.key --lease default/clm";
        let source = folder.path().join(source);
        let mut command = clm(&folder, &format!("controller --config-source main:git:{} {flags}", source.display()));
        command.arg("--lease-kubeconfig").arg(plane.kubeconfig("lab")).env("POD_IP", "127.0.0.1");
        Controller::start_with(&mut command, "127.0.0.1", "https").await
    };
    let leader = start("channel").await?;
    eventually("a leader", async || Ok(leader.json("/api/v1/status").await?["standby"] == false)).await?;
    let standby = start("not-yet").await?;
    eventually("forwarding", async || Ok(standby.json("/api/v1/status").await?["standby"] == false)).await?;
    eventually("the complaint", async || Ok(standby.log().contains("cannot read the channel"))).await?;
    assert!(standby.text("/readyz").await.is_err());
    std::os::unix::fs::symlink("channel", folder.path().join("not-yet"))?;
    eventually("readiness", async || standby.text("/readyz").await.map(|_| true)).await?;

    std::fs::copy(folder.path().join("tls.crt"), folder.path().join("old.crt"))?;
    renew_certificate(&folder)?;
    run(&mut status(&folder, &standby, "--server-ca-file tls.crt"), "").await?;
    assert!(fail(&mut status(&folder, &standby, "--server-ca-file old.crt")).await?.contains("certificate"));
    Ok(())
}
