//! `clm provision`.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use clm_core::cluster::Lifecycle;
use clm_core::registry::{Entry, MAY_BE_CUT};
use clm_engine::update::UpdateReport;
use clm_engine::{Clock, Task};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::flags::{FleetFlags, OutputFlag};
use crate::output::Format;
use crate::survey::Survey;
use crate::wiring::Archive;
use crate::without_controller::Stored;
use crate::{output, progress, without_controller};

#[derive(clap::Args)]
#[command(mut_args(crate::flags::hiding(&["Controller"])))]
pub struct Args {
    /// A cluster's id or alias; repeatable [default: all that are not blocked]
    #[arg(long, value_name = "ID")]
    cluster: Vec<String>,
    /// Do not ask before taking several clusters
    #[arg(long)]
    yes: bool,
    /// Also take a cluster whose controller keeps its state elsewhere; that controller's halts do not hold
    #[arg(long)]
    without_state: bool,
    #[command(flatten)]
    output: OutputFlag,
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
    let FleetFlags { inputs, daemon, updates, .. } = &args.fleet;
    let state_dir = inputs.state_dir(daemon)?;
    let wiring = inputs.wire(Some(updates), Archive::Read(&state_dir))?;
    let Some(survey) = stop.run_until_cancelled(wiring.survey()).await else { bail!("interrupted") };
    let survey = survey?;
    survey.listing.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut entries = survey.select(&args.cluster)?;
    entries.sort_by_key(|entry| (entry.cluster.is_production(), entry.cluster.name()));

    if entries.len() > 1 && !args.yes && !updates.dry_run && std::io::stdin().is_terminal() {
        let names = clm_core::list_briefly(entries.iter().map(|entry| entry.cluster.name()));
        let question =
            format!("Update {} now, outside any stage or window: {names}?", output::count(entries.len(), "cluster"));
        ensure!(
            stop.run_until_cancelled(output::agrees(question)).await.transpose()? == Some(true),
            "nothing was changed"
        );
    }
    let work = async |stored| provision_all(&args, &survey, entries, &stored, &stop).await;
    without_controller::with_orders(daemon, &state_dir, updates.dry_run, &stop, work).await
}

async fn provision_all(
    args: &Args,
    survey: &Survey,
    entries: Vec<&Entry>,
    stored: &Stored,
    stop: &CancellationToken,
) -> Result<()> {
    let mut results = Vec::new();
    let mut failures = 0;
    let mut unproved = BTreeSet::new();
    for entry in entries.into_iter().take_while(|_| !stop.is_cancelled()) {
        let cluster = &entry.cluster;
        let is_named = !args.cluster.is_empty();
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
            () => match provision(args, survey, entry, stored, stop)
                .instrument(tracing::info_span!("update", cluster = %cluster.id))
                .await
            {
                Ok(detail) => ("succeeded", detail),
                Err(error) => ("failed", format!("{error:#}")),
            },
        };
        if outcome == "failed" {
            failures += 1;
            if !cluster.is_production() && !args.fleet.updates.dry_run {
                unproved.insert(&cluster.channel);
            }
            tracing::error!(cluster = %cluster.id, "{detail}");
        } else if args.output.format == Format::Text {
            output::print(format_args!(
                "{}: {}{detail}",
                cluster.id,
                if outcome == "skipped" { "skipped, since " } else { "" }
            ));
        }
        results.push(json!({"id": cluster.id, "outcome": outcome, "detail": detail}));
    }
    if args.output.format == Format::Json {
        output::print_json(&results)?;
    }
    ensure!(!stop.is_cancelled(), "interrupted");
    ensure!(failures == 0, "{} failed", output::count(failures, "cluster"));
    Ok(())
}

/// The cluster is to get its record as the registry lists it now, so that counts as the newest edit.
async fn check_halts(survey: &Survey, entry: &Entry, stored: &Stored, id: &str) -> Result<()> {
    let Stored { orders, state_cell, .. } = stored;
    if orders.0.is_empty() {
        return Ok(());
    }
    let noted = |Entry { cluster, .. }: &Entry| {
        let mut log = state_cell.cluster(&cluster.id).registry.clone()?;
        log.note(cluster, true, jiff::Timestamp::MAX);
        Some(log).filter(|log| log.last_edit().is_some())
    };
    let logs: Vec<_> = survey.listing.entries.iter().filter_map(noted).collect();
    let stored = state_cell.state().heads.values().filter_map(|head| head.edited).max();
    let edited = logs.iter().map(|log| log.last_edit()).fold(stored, Option::max);
    let sources = &survey.wiring.provisioner.sources;
    let state = state_cell.state();
    let release = clm_core::fleet::release(&sources.resolve(id).await?, edited, state.heads.values());
    // With no policy at hand, a stage that is rolled back could be this cluster's.
    let may_try_fix = !entry.cluster.is_production() && !orders.pins_any_stage();
    match sources.halt_of(orders, &Vec::from_iter(&logs), &release, may_try_fix).await? {
        Some(why) => bail!("{why}"),
        None => Ok(()),
    }
}

/// No daemon will carry on from here, so an update that ends early cleans up after itself.
async fn provision(
    args: &Args,
    survey: &Survey,
    entry: &Entry,
    stored: &Stored,
    stop: &CancellationToken,
) -> Result<String> {
    let provisioner = &survey.wiring.provisioner;
    let request = survey.request(entry).await?;
    check_halts(survey, entry, stored, &request.revision).await?;
    let task = Task::new(Clock::System, stop.clone(), Arc::new(()));
    if args.fleet.updates.dry_run {
        return Ok(provisioner.preview(&task, &request).await?.to_string());
    }
    if !args.without_state && provisioner.read_stamp(&task, &request).await?.is_some_and(|it| !stored.knows(&it)) {
        bail!(
            "a controller manages it, and may have halted this change, but its state is not in {}; give that \
             controller's --state-dir or --lease, or --without-state to go ahead regardless",
            stored.state_cell.store().location()
        );
    }
    let result = progress::showing(&task, entry.cluster.id.as_str(), provisioner.provision(&task, &request)).await;
    if result.is_err() && task.progress.get().phase != clm_engine::status::Phase::Render {
        let tidying = Task::new(Clock::System, CancellationToken::new(), Arc::new(()));
        if let Err(halt) =
            progress::showing(&tidying, entry.cluster.id.as_str(), provisioner.clean_up(&tidying, &request)).await
        {
            tracing::error!("cannot clean up after the unfinished update: {halt}");
        }
    }
    let UpdateReport { items, kept_pools, .. } = result?;
    kept_pools.iter().for_each(|pool| tracing::warn!("the registry no longer lists node pool {pool}; {MAY_BE_CUT}"));
    if let Some(writer) = survey.wiring.registry.writer() {
        for (key, value) in &items {
            task.write(format!("write the config item {key}"), || writer.write_item(&entry.cluster.id, key, value))
                .await?;
        }
    }
    Ok(format!("at {}", request.revision))
}
