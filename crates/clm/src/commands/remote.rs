//! The commands that talk to a running controller.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clm_core::fleet::{Command, Order, Request};
use clm_engine::status::label;
use clm_tls::Verifier;
use clm_web::TokenList;
use reqwest::{RequestBuilder, Url};
use serde_json::Value;

use crate::flags::OutputFlag;
use crate::output;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Server {
    /// The controller's address
    #[arg(long, value_name = "URL", env = "CLM_SERVER", default_value = "http://127.0.0.1:9090")]
    server: String,
    /// The file with a token that the controller knows; orders need one, and so does reading beyond loopback
    #[arg(long, value_name = "FILE", env = "CLM_API_TOKEN_FILE")]
    api_token_file: Option<PathBuf>,
    /// The authority that has signed the controller's certificate, or that certificate [default: the system's]
    #[arg(long, value_name = "FILE", env = "CLM_SERVER_CA_FILE")]
    server_ca_file: Option<PathBuf>,
    #[command(flatten)]
    pub output: OutputFlag,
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
    /// Who, for the record; a token's own name is recorded with it
    #[arg(long, value_name = "NAME", env = "USER")]
    by: Option<String>,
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

    pub async fn post(&self, path: &[&str], body: &impl serde::Serialize) -> Result<Value> {
        anyhow::ensure!(self.api_token_file.is_some(), "this needs a token; give --api-token-file");
        self.call(path, |client, url| client.post(url).json(body)).await
    }

    fn client(&self) -> Result<reqwest::Client> {
        let mut client = reqwest::Client::builder().timeout(Duration::from_secs(60));
        if let Some(path) = &self.server_ca_file {
            let pem = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            let authorities = clm_tls::certificates(&pem).map_err(|fault| anyhow!("{}: {fault}", path.display()))?;
            client = client.tls_backend_preconfigured(Verifier::with_authorities(authorities).into_client_config()?);
        }
        Ok(client.build()?)
    }

    fn with_token(&self, request: RequestBuilder) -> Result<RequestBuilder> {
        let Some(path) = &self.api_token_file else { return Ok(request) };
        let tokens = TokenList::read(path).map_err(|fault| anyhow!(fault))?;
        let token = tokens.only().with_context(|| format!("{} must hold only your own token", path.display()))?;
        Ok(request.bearer_auth(token.expose()))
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
        let sent = self.with_token(request(&self.client()?, url))?.send().await;
        let response =
            sent.map_err(reqwest::Error::without_url).context("cannot reach the controller; check --server")?;
        let status = response.status();
        let body: Value = response.json().await.unwrap_or_default();
        if let Some(why) = body["error"].as_str() {
            let lacks_token = status == reqwest::StatusCode::UNAUTHORIZED && self.api_token_file.is_none();
            bail!("the controller refuses: {why}{}", if lacks_token { "; give --api-token-file" } else { "" });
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

async fn send(command: Command, Args { revision, stage, reason, by, server }: Args, rest: Request) -> Result<()> {
    let request = Request { revision, stage, by: by.unwrap_or_default(), reason, ..rest };
    let order = server.post(&["orders", &label(command)], &request).await?;
    match server.output.format {
        Format::Json => return output::print_json(&order),
        Format::Text => output::print(serde_json::from_value::<Order>(order)?),
    }
    Ok(())
}
