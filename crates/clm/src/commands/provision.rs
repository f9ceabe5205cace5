//! `clm provision`.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use clm_core::cluster::Lifecycle;
use clm_core::registry::{Entry, MAY_BE_CUT};
use clm_engine::update::Report;
use clm_engine::{Clock, Task};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::flags::FleetFlags;
use crate::output::Format;
use crate::survey::Survey;
use crate::{output, progress};

#[derive(clap::Args)]
#[command(mut_args(crate::flags::hiding(&["Controller"])))]
pub struct Args {
    /// A cluster's id or alias; repeatable [default: all that are not blocked]
    #[arg(long, value_name = "ID")]
    cluster: Vec<String>,
    #[arg(long, default_value = "text")]
    output: Format,
    #[command(flatten)]
    fleet: FleetFlags,
}

pub async fn run(args: Args) -> Result<()> {
    ensure!(
        args.fleet.daemon.rollout_policy.is_none(),
        "provision acts at once, and keeps to no --rollout-policy; use the controller"
    );
    let stop = super::on_signal()?;
    super::on_hangup(stop.clone())?;
    let Some(survey) =
        stop.run_until_cancelled(args.fleet.inputs.wire(Some(&args.fleet.updates), None)?.survey()).await
    else {
        bail!("interrupted")
    };
    let survey = survey?;
    survey.listing.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut entries = survey.select(&args.cluster)?;
    entries.sort_by_key(|entry| (entry.cluster.is_production(), entry.cluster.name()));

    let (mut results, mut failures, mut unproved) = (Vec::new(), 0, BTreeSet::new());
    for entry in entries.into_iter().take_while(|_| !stop.is_cancelled()) {
        let (cluster, is_named) = (&entry.cluster, !args.cluster.is_empty());
        let is_leaving =
            matches!(cluster.lifecycle(), Some(Lifecycle::DecommissionRequested | Lifecycle::Decommissioned));
        let (outcome, detail) = match () {
            () if is_leaving => {
                (if is_named { "failed" } else { "skipped" }, format!("it is {}", cluster.lifecycle_status))
            }
            () if cluster.is_blocked() && !is_named => {
                ("skipped", "it has cluster_update_block; name it with --cluster to go ahead".to_owned())
            }
            () if cluster.is_production() && unproved.contains(&cluster.channel) => {
                ("skipped", "a test cluster on its channel has failed".to_owned())
            }
            () => match provision(&survey, entry, args.fleet.updates.dry_run, &stop)
                .instrument(tracing::info_span!("update", cluster = %cluster.id))
                .await
            {
                Ok(detail) => ("succeeded", detail),
                Err(error) => ("failed", format!("{error:#}")),
            },
        };
        if outcome == "failed" {
            failures += 1;
            unproved.extend((!cluster.is_production() && !args.fleet.updates.dry_run).then_some(&cluster.channel));
            tracing::error!(cluster = %cluster.id, "{detail}");
        } else if args.output == Format::Text {
            output::print(format_args!(
                "{}: {}{detail}",
                cluster.id,
                if outcome == "skipped" { "skipped, since " } else { "" }
            ));
        }
        results.push(json!({"id": cluster.id, "outcome": outcome, "detail": detail}));
    }
    if args.output == Format::Json {
        output::print_json(&results)?;
    }
    ensure!(!stop.is_cancelled(), "interrupted");
    ensure!(failures == 0, "{} failed", output::count(failures, "cluster"));
    Ok(())
}

/// No daemon will carry on from here, so an update that ends early releases its marks.
async fn provision(survey: &Survey, entry: &Entry, dry_run: bool, stop: &CancellationToken) -> Result<String> {
    let (provisioner, request) = (&survey.wiring.provisioner, survey.request(entry).await?);
    let task = Task::new(Clock::System, stop.clone(), Arc::new(()));
    if dry_run {
        return Ok(provisioner.preview(&task, &request).await?.to_string());
    }
    let result = progress::showing(&task, entry.cluster.id.as_str(), provisioner.provision(&task, &request)).await;
    if result.is_err() && task.progress.get().phase != clm_engine::status::Phase::Render {
        let tidying = Task::new(Clock::System, CancellationToken::new(), Arc::new(()));
        if let Err(halt) =
            progress::showing(&tidying, entry.cluster.id.as_str(), provisioner.clean_up(&tidying, &request)).await
        {
            tracing::error!("cannot release the marks of the unfinished update: {halt}");
        }
    }
    let Report { items, kept_pools } = result?;
    kept_pools.iter().for_each(|pool| tracing::warn!("the registry no longer lists node pool {pool}; {MAY_BE_CUT}"));
    if let Some(writer) = survey.wiring.registry.writer() {
        for (key, value) in &items {
            task.write(format!("write the config item {key}"), || writer.write_item(&entry.cluster.id, key, value))
                .await?;
        }
    }
    Ok(format!("at {}", request.revision))
}
