//! A `clm controller` process.

use std::process::ExitStatus;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

pub struct Controller {
    pub url: String,
    child: Child,
    log: NamedTempFile,
    client: reqwest::Client,
}

impl Controller {
    pub async fn start(command: &mut Command) -> Result<Self> {
        Self::start_with(command, "127.0.0.1", "http").await
    }

    /// Whatever `host` it listens on, it is reached on loopback. Any certificate passes.
    pub async fn start_with(command: &mut Command, host: &str, scheme: &str) -> Result<Self> {
        let (port, log) = (crate::programs::free_port(), NamedTempFile::new()?);
        let child =
            command.args(["--listen", &format!("{host}:{port}")]).stderr(log.reopen()?).kill_on_drop(true).spawn()?;
        let mut controller = Self {
            url: format!("{scheme}://127.0.0.1:{port}"),
            child,
            log,
            client: reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true).build()?,
        };
        crate::eventually("the controller", async || {
            Ok(controller.child.try_wait()?.is_some() || controller.text("/healthz").await.is_ok())
        })
        .await?;
        controller.text("/healthz").await.with_context(|| controller.log()).map(|_| controller)
    }

    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub async fn text(&self, path: &str) -> Result<String> {
        Ok(self.client.get(format!("{}{path}", self.url)).send().await?.error_for_status()?.text().await?)
    }

    /// As a webhook does.
    pub async fn poll_now(&self, secret: &str) -> Result<()> {
        let request = self.client.post(format!("{}/api/v1/webhook", self.url)).header("x-gitlab-token", secret);
        Ok(request.send().await?.error_for_status().map(drop)?)
    }

    pub async fn json(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(path).await?)?)
    }

    pub async fn cluster(&self, id: &str) -> Result<Value> {
        self.json(&format!("/api/v1/clusters/{id}")).await
    }

    pub async fn until(&self, id: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        let mut last = Value::Null;
        let look = async || self.cluster(id).await.map(|cluster| last = cluster).map(|()| test(&last));
        crate::eventually(id, look).await.with_context(|| format!("{}\n{last}", self.log())).map(|()| last)
    }

    pub async fn until_at(&self, id: &str, commit: &str) -> Result<Value> {
        self.until(id, |cluster| {
            cluster["state"] == "up_to_date"
                && cluster["status"]["current_version"].as_str().is_some_and(|version| version.starts_with(commit))
        })
        .await
    }

    pub async fn end(&mut self, signal: Signal) -> Result<ExitStatus> {
        kill_process(
            self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).context("it has ended already")?,
            signal,
        )?;
        Ok(self.child.wait().await?)
    }
}
