//! `clm facts`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clm_engine::{Clock, Task};
use clm_render::FactsFile;
use tokio_util::sync::CancellationToken;

use crate::flags::{ClusterFlag, Inputs};
use crate::wiring::Archive;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    clusters: ClusterFlag,
    /// [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
}

pub async fn run(args: Args) -> Result<()> {
    let survey = args.inputs.wire(None, Archive::None)?.survey().await?;
    let mut file = FactsFile::default();
    for entry in survey.select(&args.clusters.names)? {
        let task = Task::new(Clock::System, CancellationToken::new(), Arc::new(()));
        let facts = async { anyhow::Ok(survey.wiring.provisioner.facts(&task, &survey.request(entry).await?).await?) };
        file.add(entry.cluster.id.as_str(), facts.await.with_context(|| format!("cluster {}", entry.cluster.id))?);
    }
    match args.out {
        Some(path) => std::fs::write(&path, serde_json::to_string_pretty(&file)? + "\n")
            .with_context(|| format!("cannot write {}", path.display())),
        None => crate::output::print_json(&file),
    }
}
