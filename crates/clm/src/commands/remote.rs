//! The commands that talk to a running controller.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clm_core::fleet::{Command, Order, Request};
use clm_engine::status::label;
use reqwest::{RequestBuilder, Url};
use serde_json::Value;

use crate::output;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Server {
    /// The controller's address
    #[arg(long, value_name = "URL", env = "CLM_SERVER", default_value = "http://127.0.0.1:9090")]
    server: String,
    #[arg(long, default_value = "text")]
    pub output: Format,
}

#[derive(clap::Args)]
pub struct Args {
    /// The revision's id, or at least its first 7 characters
    revision: Option<String>,
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Why, for the record
    #[arg(long)]
    reason: String,
    /// Who, for the record
    #[arg(long, value_name = "NAME", env = "USER")]
    by: String,
    /// The file with the token that the controller has in --api-token-file
    #[arg(long, value_name = "FILE", env = "CLM_API_TOKEN_FILE")]
    api_token_file: PathBuf,
    #[command(flatten)]
    server: Server,
}

#[derive(clap::Args)]
pub struct OverrideArgs {
    /// Also admit it without proof or approval, and across a milestone
    #[arg(long)]
    unproven: bool,
    /// How long the override holds [default: 24h]
    #[arg(long = "for", value_name = "DURATION")]
    duration: Option<String>,
    #[command(flatten)]
    order: Args,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    /// Keep the revision halted, and let this later one and those after it go on
    #[arg(long, value_name = "REVISION")]
    fixed_by: Option<String>,
    #[command(flatten)]
    order: Args,
}

#[derive(clap::Args)]
pub struct RollbackArgs {
    /// A revision that the stage has proved [default: the last one that was never halted]
    #[arg(long, value_name = "REVISION")]
    to: Option<String>,
    /// Ignore windows and freezes, for a day
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    order: Args,
}

impl Server {
    pub async fn get(&self, path: &[&str], query: &[(&str, usize)]) -> Result<Value> {
        self.call(path, |client, url| client.get(url).query(query)).await
    }

    pub async fn post(&self, path: &[&str], token_file: &Path, body: &impl serde::Serialize) -> Result<Value> {
        let token =
            std::fs::read_to_string(token_file).with_context(|| format!("cannot read {}", token_file.display()))?;
        anyhow::ensure!(
            !token.trim().is_empty() && !token.trim().contains(char::is_control),
            "{} must hold the token, on one line",
            token_file.display()
        );
        self.call(path, |client, url| client.post(url).bearer_auth(token.trim()).json(body)).await
    }

    async fn call(
        &self,
        path: &[&str],
        request: impl FnOnce(&reqwest::Client, Url) -> RequestBuilder,
    ) -> Result<Value> {
        let base = if self.server.contains("://") { self.server.clone() } else { format!("http://{}", self.server) };
        let mut url = Url::parse(&base).context("--server is no address")?;
        url.path_segments_mut()
            .ok()
            .context("--server is no address")?
            .pop_if_empty()
            .extend(["api", "v1"])
            .extend(path);
        let client = reqwest::Client::builder().timeout(Duration::from_secs(60)).build()?;
        let sent = request(&client, url).send().await;
        let response =
            sent.map_err(reqwest::Error::without_url).context("cannot reach the controller; check --server")?;
        let status = response.status();
        let body: Value = response.json().await.unwrap_or_default();
        if let Some(why) = body["error"].as_str() {
            bail!("the controller refuses: {why}");
        }
        anyhow::ensure!(
            status.is_success() && !body.is_null(),
            "--server answers {status}, and not as a controller does"
        );
        Ok(body)
    }
}

pub async fn order(command: Command, args: Args) -> Result<()> {
    send(command, args, Request::default()).await
}

pub async fn resume(ResumeArgs { fixed_by, order }: ResumeArgs) -> Result<()> {
    send(Command::Resume, order, Request { fixed_by, ..Request::default() }).await
}

pub async fn roll_back(RollbackArgs { to, now, order }: RollbackArgs) -> Result<()> {
    send(Command::Rollback, order, Request { to, now, ..Request::default() }).await
}

pub async fn overrule(OverrideArgs { unproven, duration, order }: OverrideArgs) -> Result<()> {
    send(Command::Override, order, Request { unproven, duration, ..Request::default() }).await
}

async fn send(
    command: Command,
    Args { revision, stage, reason, by, api_token_file, server }: Args,
    rest: Request,
) -> Result<()> {
    let request = Request { revision, stage, by, reason, ..rest };
    let order = server.post(&["orders", &label(command)], &api_token_file, &request).await?;
    match server.output {
        Format::Json => return output::print_json(&order),
        Format::Text => output::print(serde_json::from_value::<Order>(order)?),
    }
    Ok(())
}
