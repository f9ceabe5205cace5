//! `clm-agent` drains nodes from inside their cluster.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::{Parser, Subcommand};
use clm::output::Logs;
use clm_aws::{AutoScaling, Instance};
use clm_core::settings::DrainSettings;
use clm_core::time::positive_duration;
use clm_engine::agent::{self, Guard};
use clm_engine::ports::ClusterApi;
use clm_engine::{Clock, Task};
use clm_kube::Session;

/// Drains nodes from inside their cluster, within their disruption budgets
#[derive(Parser)]
#[command(name = "clm-agent", version = clm::VERSION, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// [default: the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Subcommand)]
enum Command {
    /// Drain and terminate the nodes that the controller grants, for the strategy clc
    Replace,
    /// Drain this node on a Spot interruption notice or a termination hook, and then complete the hook
    Guard {
        #[arg(long, value_name = "NAME", env = "NODE_NAME")]
        node_name: String,
        /// The address of the instance metadata service
        #[arg(long, value_name = "URL")]
        metadata_endpoint: String,
        /// The name of the group's termination hook
        #[arg(long, value_name = "NAME", default_value = "clm-agent")]
        hook_name: String,
        /// How long to hold the hook for a drain that is blocked
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = positive_duration)]
        hold: Duration,
        /// How often to read the metadata
        #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = positive_duration)]
        interval: Duration,
    },
}

async fn run(Cli { command, kubeconfig, .. }: Cli) -> anyhow::Result<ExitCode> {
    let task = Task::new(Clock::System, clm::signals::on_signal()?, Arc::new(()));
    let api: Arc<dyn ClusterApi> = Arc::new(match kubeconfig {
        Some(path) => Session::for_user(Some(&path), None)?,
        None => Session::in_cluster().map_err(|error| error.during("give --kubeconfig outside a cluster"))?,
    });
    let groups = AutoScaling::from_environment().await?;
    match command {
        Command::Replace => {
            tracing::info!("waiting for the controller's grants");
            agent::replace(&api, &groups, &task).await;
        }
        Command::Guard { node_name, metadata_endpoint, hook_name, hold, interval } => {
            let host = Instance::new(groups, &metadata_endpoint, hook_name)?;
            tracing::info!("guarding node {node_name}");
            let drain = DrainSettings { timeout: hold, ..DrainSettings::default() };
            agent::guard(&api, &host, &task, &Guard { node: node_name, drain, poll_interval: interval }).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    cli.logs.start("info");
    clm::run(run(cli))
}
