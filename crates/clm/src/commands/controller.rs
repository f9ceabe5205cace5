//! `clm controller`.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use clm_engine::controller::{Config, Controller, Parts};
use clm_engine::ports::StateStore;
use clm_engine::{Clock, Journal, Records};
use clm_sources::{MemoryStore, StateFile};
use clm_web::{Metrics, Web};

use crate::flags::{Daemon, Inputs, Updates};
use crate::wiring::Wiring;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    daemon: Daemon,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    updates: Updates,
}

pub async fn run(Args { daemon, inputs, updates }: Args) -> Result<()> {
    let (shutdown, state_dir) = (super::on_signal()?, inputs.state_dir(&daemon));
    let Wiring { registry, filter, processes, provisioner } = inputs.wire(Some(&updates), Some(&state_dir))?;
    if let Some(path) = inputs.registry_file()? {
        std::fs::File::open(path).with_context(|| format!("cannot read the registry {}", path.display()))?;
    }
    if daemon.state_dir.is_none() && inputs.workdir.is_none() {
        tracing::warn!("the state is kept in {}, which may not outlast a reboot; set --state-dir", state_dir.display());
    }
    let store: Arc<dyn StateStore> = match updates.dry_run {
        true => Arc::new(MemoryStore(Mutex::new(StateFile::for_reading(&state_dir).load().await?))),
        false => Arc::new(StateFile::for_writing(&state_dir)?),
    };
    let records = Records::new(registry, Arc::new(Journal::open(store).await?));
    let config = Config {
        interval: daemon.interval,
        workers: daemon.concurrent_updates.into(),
        filter,
        dry_run: updates.dry_run,
        first_retry: daemon.retry_interval,
        longest_retry: daemon.max_retry_interval,
        stuck_after: daemon.stuck_after,
    };
    let (clock, metrics, listener) = (Clock::System, Arc::new(Metrics::new()?), super::listen(&daemon.listen).await?);
    let controller = Controller::new(Parts { config, clock, records, provisioner, observer: metrics.clone() });
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let web = tokio::spawn(
        Web { controller: controller.handle(), metrics, processes: Some(processes), clock }.serve(listener),
    );
    controller.run(shutdown).await;
    web.abort();
    Ok(())
}
