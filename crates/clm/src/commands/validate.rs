//! `clm validate`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clm_core::calendar;
use clm_core::cluster::{Cluster, ClusterId};
use clm_core::policy::Policy;
use clm_engine::status::label;
use clm_render::Rendering;
use serde::Serialize;

use crate::flags::ClusterFlag;
use crate::offline::{Offline, render_cluster};
use crate::output::{self, Format};
use crate::survey::Survey;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    clusters: ClusterFlag,
    #[arg(long, value_name = "FILE")]
    rollout_policy: Option<PathBuf>,
    #[command(flatten)]
    offline: Offline,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Warning,
    Error,
}

#[derive(Serialize)]
struct Remark {
    cluster: Option<ClusterId>,
    level: Level,
    message: String,
}

impl Remark {
    fn general(level: Level, message: impl ToString) -> Self {
        Self { cluster: None, level, message: message.to_string() }
    }

    fn on(cluster: &Cluster, level: Level, message: impl ToString) -> Self {
        Self { cluster: Some(cluster.id.clone()), ..Self::general(level, message) }
    }
}

/// Gives the policy, if there is one that can be read.
async fn check_policy(survey: &Survey, path: Option<&Path>, remarks: &mut Vec<Remark>) -> Result<Option<Policy>> {
    let Some(source) = survey.wiring.policy(path)? else { return Ok(None) };
    let policy = match source.policy().await {
        Ok(policy) => policy,
        Err(error) => {
            remarks.push(Remark::general(Level::Error, error));
            return Ok(None);
        }
    };
    for (at, stage) in policy.stages.iter().enumerate() {
        if survey.listing.entries.iter().all(|entry| policy.stage_of(&entry.cluster) != Some(at)) {
            let message = format!("stage {} matches no cluster, and so blocks the stages after it", stage.name);
            remarks.push(Remark::general(Level::Warning, message));
        }
    }
    Ok(Some(policy))
}

pub async fn run(args: Args) -> Result<()> {
    let (survey, facts) = args.offline.open().await?;
    let entries = survey.select(&args.clusters.names)?;
    let mut remarks = Vec::from_iter(survey.listing.warnings.iter().map(|it| Remark::general(Level::Warning, it)));
    if entries.is_empty() {
        remarks.push(Remark::general(Level::Warning, "no cluster was selected, so no channel was checked"));
    }
    let policy = check_policy(&survey, args.rollout_policy.as_deref(), &mut remarks).await?;
    for entry in &entries {
        let cluster = &entry.cluster;
        if policy.as_ref().is_some_and(|policy| policy.stage_of(cluster).is_none()) {
            let message = "no stage of the rollout policy matches it, so it is never updated";
            remarks.push(Remark::on(cluster, Level::Error, message));
        }
        if let Some(Err(fault)) = cluster.item("maintenance_window").map(calendar::windows) {
            remarks.push(Remark::on(cluster, Level::Error, fault));
        }
        match render_cluster(&survey, entry, &facts, false).await {
            Ok(Rendering { findings, .. }) => {
                remarks.extend(findings.warnings.iter().map(|warning| Remark::on(cluster, Level::Warning, warning)));
                remarks.extend(findings.faults.iter().map(|fault| Remark::on(cluster, Level::Error, fault)));
            }
            Err(error) => remarks.push(Remark::on(cluster, Level::Error, format!("{error:#}"))),
        }
    }
    if args.offline.output.format == Format::Json {
        output::print_json(&remarks)?;
    } else {
        for Remark { cluster, level, message } in &remarks {
            let subject = cluster.as_ref().map(|id| format!("cluster {id}: ")).unwrap_or_default();
            output::print(format_args!("{}: {subject}{message}", label(level)));
        }
        output::print(format_args!("checked {}", output::count(entries.len(), "cluster")));
    }
    let faults = remarks.iter().filter(|remark| remark.level == Level::Error).count();
    ensure!(faults == 0, "found {}", output::count(faults, "fault"));
    Ok(())
}
