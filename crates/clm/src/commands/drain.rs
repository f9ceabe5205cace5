//! `clm drain`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clm_core::drain::{DrainReport, DrainStage, Forecast, Protections};
use clm_engine::manual_drain::ManualDrain;
use clm_engine::ports::ClusterApi;
use clm_engine::{Clock, Task, manual_drain};
use clm_kube::Session;
use serde_json::json;

use crate::flags::{Drains, OutputFlag};
use crate::output::Format;
use crate::{output, progress};

#[derive(clap::Args)]
pub struct Args {
    #[arg(
        value_name = "NODE", required_unless_present = "selector", conflicts_with = "selector",
        value_parser = node_name,
    )]
    nodes: Vec<String>,
    /// Drain the nodes that have these labels
    #[arg(long, short = 'l')]
    selector: Option<String>,
    /// [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// [default: the kubeconfig's current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// List what would happen to each pod, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: OutputFlag,
    /// Also evict pods that no controller will recreate
    #[arg(long)]
    force: bool,
    /// Also evict pods with emptyDir volumes, whose data is lost
    #[arg(long)]
    delete_emptydir_data: bool,
    /// As kubectl needs it; clm always leaves DaemonSet pods alone
    #[arg(long, hide = true)]
    ignore_daemonsets: bool,
    #[command(flatten)]
    drains: Drains,
}

fn node_name(text: &str) -> Result<String, String> {
    let name = text.strip_prefix("node/").unwrap_or(text);
    let is_valid = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
    is_valid.then(|| name.to_owned()).ok_or("a node's name has only letters, digits, dots and hyphens".to_owned())
}

pub async fn run(args: Args) -> Result<()> {
    let task = Task::new(Clock::System, super::on_signal()?, Arc::new(()));
    super::on_hangup(task.cancel.clone())?;
    let api: Arc<dyn ClusterApi> = Arc::new(Session::for_user(args.kubeconfig.as_deref(), args.context.as_deref())?);
    let mut names = args.nodes;
    let mut seen = BTreeSet::new();
    if let Some(selector) = &args.selector {
        ensure!(!selector.trim().is_empty(), "an empty --selector would drain every node");
        names = task
            .abortable(api.nodes(selector))
            .await?
            .context("cannot list the nodes")?
            .into_iter()
            .map(|node| node.name)
            .collect();
        ensure!(!names.is_empty(), "no node matches the selector {selector:?}");
    }
    names.retain(|name| seen.insert(name.clone()));
    let protections =
        Protections { ownerless_pods: !args.force, empty_dirs: !args.delete_emptydir_data, ..Protections::default() };
    let how = ManualDrain { settings: args.drains.settings(), protections, hurry_at: None };
    if args.dry_run {
        return show_forecasts(&manual_drain::preview(&api, &task, &names, &how).await?, args.output.format);
    }

    let reports = progress::showing(&task, "", manual_drain::drain(&api, &task, &names, &how)).await?;
    match args.output.format {
        Format::Json => output::print_json(&reports)?,
        Format::Text => reports.iter().filter(|report| report.stage == DrainStage::Drained).for_each(|report| {
            output::print(format_args!(
                "node {} is drained and cordoned; {} left it",
                report.node,
                output::count(report.pods_gone, "pod")
            ));
        }),
    }
    if how.settings.force && reports.iter().any(|report| report.stage == DrainStage::TimedOut) {
        tracing::warn!("no blocked pod is forced until all five minimums under Forcing in --help are met");
    }
    let unfinished: Vec<String> =
        reports.iter().filter(|report| report.stage != DrainStage::Drained).map(describe).collect();
    let why = if task.cancel.is_cancelled() {
        "interrupted"
    } else if reports.iter().any(|report| report.stage == DrainStage::Forbidden) {
        "the credentials lack a right"
    } else if unfinished.is_empty() {
        return Ok(());
    } else {
        "the timeout has passed"
    };
    bail!("{why}; nodes that were not drained are as they were\n{}", unfinished.join("\n"))
}

/// With every blocker, each on a line.
fn describe(report: &DrainReport) -> String {
    let blockers: String =
        report.blockers.iter().map(|blocker| format!("\n  {}: {}", blocker.pod, blocker.explanation())).collect();
    format!("{}{blockers}", DrainReport { blockers: Vec::new(), ..report.clone() })
}

fn show_forecasts(nodes: &[(String, Vec<Forecast>)], format: Format) -> Result<()> {
    if format == Format::Json {
        return output::print_json(
            &nodes.iter().map(|(node, pods)| json!({"node": node, "pods": pods})).collect::<Vec<_>>(),
        );
    }
    for (node, pods) in nodes {
        output::print(format_args!(
            "node {node} would be cordoned, and lose {}",
            output::count(pods.iter().filter(|pod| pod.evicted).count(), "pod")
        ));
        for Forecast { pod, evicted, blocked_by, losses } in pods {
            let verb = if blocked_by.is_some() {
                "blocked"
            } else if *evicted {
                "evict"
            } else {
                "stays"
            };
            let notes: Vec<String> =
                blocked_by.iter().map(ToString::to_string).chain(losses.iter().map(ToString::to_string)).collect();
            output::print(format_args!(
                "  {verb:<7} {pod}{}{}",
                if notes.is_empty() { "" } else { ": " },
                notes.join("; ")
            ));
        }
    }
    Ok(())
}
