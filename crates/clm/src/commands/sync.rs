//! `clm sync`.

use anyhow::{Result, bail};
use clm_core::drift::DriftReport;
use clm_engine::controller::SyncOptions;

use super::remote::Server;
use crate::output::{self, Format, plain};

#[derive(clap::Args)]
pub struct Args {
    /// A cluster's id or alias
    cluster: String,
    /// Report the drift, and repair nothing
    #[arg(long)]
    dry_run: bool,
    /// Ignore windows and freezes
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    server: Server,
}

pub async fn run(Args { cluster, dry_run, now, server }: Args) -> Result<()> {
    let answer = server.post(&["clusters", &cluster, "sync"], &SyncOptions { dry_run, now }).await?;
    let report: DriftReport = serde_json::from_value(answer["drift"].clone())?;
    if server.output.format == Format::Json {
        output::print_json(&report)?;
    } else {
        report.repaired.iter().for_each(|object| output::print(plain(&format!("repaired {object}"))));
        report.objects.iter().for_each(|object| output::print(plain(&object.to_string())));
    }
    let drifted = format!("cluster {cluster} has {}", output::count(report.drifted(), "drifted object"));
    match (&report.error, &report.held) {
        (Some(error), _) => bail!("cluster {cluster}: {error}"),
        (None, Some(why)) if report.drifted() > 0 => bail!("{drifted}, and gets no repair while {why}"),
        (None, None) if report.drifted() > 0 => bail!("{drifted}"),
        _ if server.output.format == Format::Text => output::print(format_args!("cluster {cluster} has no drift")),
        _ => {}
    }
    Ok(())
}
