//! `clm decommission`.

use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clm_core::cluster::Lifecycle;
use clm_engine::{Clock, Task};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::flags::{FleetFlags, OutputFlag};
use crate::output::Format;
use crate::wiring::Archive;
use crate::{output, progress};

#[derive(clap::Args)]
#[command(mut_args(crate::flags::hiding(&["Controller", "Drains", "Forcing"])))]
pub struct Args {
    /// A cluster's id or alias; repeatable [default: those that are decommission-requested and not blocked]
    #[arg(long, value_name = "ID")]
    cluster: Vec<String>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    fleet: FleetFlags,
}

async fn confirm(ids: &[&str]) -> Result<()> {
    ensure!(std::io::stdin().is_terminal(), "nothing was deleted; there is no terminal to ask at, so give --yes");
    let question = format!("Delete {}, with all that runs there?", ids.join(", "));
    ensure!(output::agrees(question).await?, "nothing was deleted");
    Ok(())
}

pub async fn run(args: Args) -> Result<()> {
    let survey = args.fleet.inputs.wire(Some(&args.fleet.updates), Archive::None)?.list().await?;
    let provisioner = &survey.wiring.provisioner;
    let mut entries = survey.select(&args.cluster)?;
    let mut leaving = Vec::new();
    entries.retain(|entry| {
        !args.cluster.is_empty()
            || entry.cluster.lifecycle() == Some(Lifecycle::DecommissionRequested) && !entry.cluster.is_blocked()
    });
    for entry in entries {
        // Only a plugin needs the channel, for the defaults of its items.
        let request = if entry.cluster.needs_channel_to_leave() {
            provisioner.sources.refresh().await?;
            survey.request(entry).await?
        } else {
            survey.bare_request(entry)?
        };
        let id = &entry.cluster.id;
        let task = Task::new(Clock::System, CancellationToken::new(), Arc::new(()));
        let inventory = provisioner.inventory(&task, &request).await.with_context(|| format!("cluster {id}"))?;
        if args.output.format == Format::Text {
            output::print(format_args!(
                "{id} has: {}",
                if inventory.is_empty() { "nothing to delete".to_owned() } else { inventory.join(", ") }
            ));
        }
        leaving.push((request, inventory));
    }
    if leaving.is_empty() {
        tracing::info!("no cluster is decommission-requested; name one with --cluster");
    } else if !args.yes && !args.fleet.updates.dry_run {
        confirm(&leaving.iter().map(|(request, _)| request.cluster.id.as_str()).collect::<Vec<_>>()).await?;
    }

    let stop = super::on_signal()?;
    let mut results = Vec::new();
    let mut failures = 0;
    for (request, inventory) in &leaving {
        let id = &request.cluster.id;
        let task = Task::new(Clock::System, stop.clone(), Arc::new(()));
        let result = if args.fleet.updates.dry_run {
            Ok("previewed")
        } else {
            progress::showing(&task, id.as_str(), provisioner.decommission(&task, request))
                .await
                .map(|()| "decommissioned")
        };
        match &result {
            Ok(outcome) => tracing::info!(cluster = %id, "{outcome}"),
            Err(halt) => tracing::error!(cluster = %id, "{halt}"),
        }
        failures += usize::from(result.is_err());
        results.push(json!({"id": id, "outcome": result.unwrap_or("failed"), "resources": inventory}));
    }
    if args.output.format == Format::Json {
        output::print_json(&results)?;
    }
    if failures > 0 {
        bail!("{} could not be decommissioned; run this again to go on", output::count(failures, "cluster"))
    } else {
        Ok(())
    }
}
