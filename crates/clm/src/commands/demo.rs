//! `clm demo`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clm_core::waiting::Reason;
use clm_engine::Clock;
use clm_engine::status::{Standing, StatusWatch};
use clm_sim::demo::Demo;
use clm_web::{Access, Readers, Web};
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::{self, BARS};

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve the status and the metrics [default: a free port on loopback]
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0", hide_default_value = true)]
    listen: String,
    /// Do not go on serving after the story
    #[arg(long)]
    exit_when_done: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let stop = super::on_signal()?;
    let clock = Clock::System;
    let metrics = super::metrics()?;
    let listener = super::listen(&args.listen).await?;
    let address = listener.local_addr()?;
    let demo = Demo::start(clock, metrics.clone()).await.map_err(|fault| anyhow!(fault))?;
    // Nothing in it is real.
    let access = Access { readers: Readers::Anybody, ..Access::default() };
    tokio::spawn(
        Web { controller: demo.daemon.handle.clone(), metrics, processes: None, clock, access }.serve(listener),
    );
    output::print(format_args!("Status: http://{address}/  Metrics: http://{address}/metrics"));
    tokio::select! {
        played = demo.play(|line| output::print(format_args!("\n== {line}"))) => played.map_err(|fault| anyhow!(fault))?,
        shown = show(demo.daemon.status()) => shown?,
        () = stop.cancelled() => return Ok(()),
    }
    if !args.exit_when_done {
        output::print("The status is still being served. Press Ctrl-C to end.");
        stop.cancelled().await;
    }
    Ok(())
}

/// On a terminal, a live table. Otherwise a line whenever a cluster's state, target or lasting obstacle changes.
async fn show(status: StatusWatch) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_msg}")?;
    let mut rows = BTreeMap::new();
    let mut told = BTreeMap::new();
    loop {
        let snapshot = status.borrow().clone();
        let clusters = if snapshot.ready { &snapshot.clusters[..] } else { &[] };
        for cluster in clusters {
            if !BARS.is_hidden() {
                rows.entry(cluster.id.clone())
                    .or_insert_with(|| BARS.add(ProgressBar::no_length().with_style(style.clone())))
                    .set_message(cluster.to_string());
                continue;
            }
            let progress = cluster.update.as_ref().map(|update| update.get()).unwrap_or_default();
            let is_stuck = progress.drains.iter().any(|drain| drain.is_stuck());
            let is_canary = cluster.wait().is_some_and(|wait| wait.reason == Reason::Replacement)
                && progress.pools.values().any(|pool| pool.new == 0 && pool.booting > 0);
            let target = match &cluster.desired_version {
                Some(version) if cluster.state == Standing::Updating => Some(version.revision.clone()),
                _ => None,
            };
            let gist = (cluster.state, target.clone(), is_stuck, is_canary);
            if told.insert(cluster.id.clone(), gist.clone()) != Some(gist) {
                output::print(format_args!(
                    "{cluster}{}",
                    target.map(|target| format!(" -> {target}")).unwrap_or_default()
                ));
            }
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
