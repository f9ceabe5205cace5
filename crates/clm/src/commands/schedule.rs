//! `clm schedule`.

use anyhow::Result;
use clm_core::fleet::Action;
use clm_engine::Clock;
use clm_engine::controller::{ControlChannel, Controller};
use clm_engine::status::{ClusterView, label};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::flags::{Daemon, Inputs, OutputFlag};
use crate::output;
use crate::output::Format;
use crate::wiring::Archive;

#[derive(clap::Args)]
pub struct Args {
    /// A time like 2027-03-28T01:00:00Z [default: now]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    at: Option<Timestamp>,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    daemon: Daemon,
    #[command(flatten)]
    inputs: Inputs,
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    text.parse().map_err(|_| "write it like 2027-03-28T01:00:00Z, or with an offset like +02:00")
}

fn entry(cluster: &ClusterView) -> Value {
    let wait = cluster.waiting.as_ref();
    json!({
        "id": cluster.id, "desired_version": cluster.desired_version, "action": cluster.action, "stage": cluster.stage,
        "waiting_for": wait.map(|wait| wait.reason), "not_before": wait.and_then(|wait| wait.until),
        "detail": wait.map(|wait| &wait.detail),
    })
}

pub async fn run(Args { at, output, daemon, inputs }: Args) -> Result<()> {
    let state_dir = inputs.state_dir(&daemon)?;
    let wiring = inputs.wire(None, Archive::Read(&state_dir))?;
    let (store, _) = daemon.state(&state_dir, false, None).await?;
    let mut parts = daemon
        .parts(&wiring, std::sync::Arc::new(clm_sources::ReadOnly(store)), at.map_or(Clock::System, Clock::Fixed))
        .await?;
    // The order of the list shows who gets a worker first.
    parts.config.workers = usize::MAX;
    let clusters = &Controller::new(parts, ControlChannel::default()).await?.schedule().await?.clusters;
    if output.format == Format::Json {
        return output::print_json(&clusters.iter().map(entry).collect::<Vec<_>>());
    }
    let width = clusters.iter().map(|cluster| cluster.id.as_str().len()).max().unwrap_or_default();
    for cluster in clusters {
        let when = match &cluster.waiting {
            Some(wait) => format!(
                "waits{}: {}",
                wait.until.map(|until| format!(" until {until:.0}")).unwrap_or_default(),
                wait.detail
            ),
            None if cluster.action == Action::None => "is up to date".to_owned(),
            None => "goes now".to_owned(),
        };
        let revision = cluster.desired_version.as_ref().map_or("", |version| &version.revision);
        output::print(format_args!(
            "{:<width$}  {:<10}  {:<12}  {revision:<12.12}  {when}",
            cluster.id,
            cluster.stage,
            label(cluster.action)
        ));
    }
    Ok(())
}
