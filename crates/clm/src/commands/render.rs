//! `clm render`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clm_render::Rendering;
use serde_json::json;

use crate::offline::{Offline, render_cluster};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    /// A cluster's id or alias
    #[arg(long, value_name = "ID")]
    cluster: String,
    /// Where to write
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Decrypt secrets with KMS and SOPS, and write them out unmasked
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    offline: Offline,
}

pub async fn run(args: Args) -> Result<()> {
    let (survey, facts) = args.offline.open().await?;
    let entry = survey.select(std::slice::from_ref(&args.cluster))?[0];
    let Rendering { outputs, findings, .. } = render_cluster(&survey, entry, &facts, args.show_secrets).await?;
    // The output has the channel's own layout, and would overwrite its templates.
    let directories = args
        .offline
        .inputs
        .config_source
        .iter()
        .filter_map(|source| source.splitn(3, ':').nth(2))
        .chain(args.offline.inputs.directory.as_deref());
    let is_source = |out: PathBuf| {
        directories
            .filter_map(|place| std::fs::canonicalize(place).ok())
            .any(|source| out == source || out.starts_with(source.join("cluster")))
    };
    ensure!(
        !std::fs::canonicalize(&args.out).is_ok_and(is_source),
        "--out is the channel itself; give another directory"
    );
    for (name, bytes) in &outputs {
        let path = args.out.join(name);
        let write =
            || path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&path, bytes));
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    survey.listing.warnings.iter().chain(&findings.warnings).for_each(|warning| tracing::warn!("{warning}"));
    findings.faults.iter().for_each(|fault| tracing::error!("{fault}"));
    match args.offline.output.format {
        Format::Json => output::print_json(
            &json!({"files": outputs.iter().map(|(name, _)| name).collect::<Vec<_>>(), "faults": findings.faults}),
        )?,
        Format::Text => {
            output::print(format_args!("wrote {} to {}", output::count(outputs.len(), "file"), args.out.display()))
        }
    }
    ensure!(
        findings.faults.is_empty(),
        "the channel has {} for cluster {}",
        output::count(findings.faults.len(), "fault"),
        entry.cluster.id
    );
    Ok(())
}
