//! `clm controller`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clm_engine::controller::{ControlChannel, Controller};
use clm_engine::ports::StateStore;
use clm_engine::status::Observer;
use clm_engine::{Clock, Fence};
use clm_kube::Lease;
use clm_sources::ReadOnly;
use clm_web::Web;
use tokio_util::sync::CancellationToken;

use crate::flags::{Daemon, Inputs, Updates};
use crate::wiring::{Archive, Wiring};

/// Between a term that could not begin and the next attempt, which leaves the other replicas their chance.
const RETRY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    daemon: Daemon,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    updates: Updates,
}

struct Process {
    daemon: Daemon,
    wiring: Wiring,
    dry_run: bool,
    store: Arc<dyn StateStore>,
    observer: Arc<dyn Observer>,
    control: ControlChannel,
    shutdown: CancellationToken,
}

pub async fn run(Args { daemon, inputs, updates }: Args) -> Result<()> {
    let (shutdown, dry_run) = (super::on_signal()?, updates.dry_run);
    let state_dir = if dry_run { inputs.state_dir(&daemon)? } else { inputs.settled_state_dir(&daemon)? };
    let wiring =
        inputs.wire(Some(&updates), if dry_run { Archive::Read(&state_dir) } else { Archive::Keep(&state_dir) })?;
    let files = [
        inputs.registry_file()?,
        daemon.api_token_file.as_deref(),
        daemon.webhook_secret_file.as_deref(),
        daemon.notify_url_file.as_deref(),
    ];
    for path in files.into_iter().flatten() {
        std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    if let Some(source) = wiring.policy(daemon.rollout_policy.as_deref())? {
        source.policy().await?;
    }
    let (metrics, control, listener) =
        (super::metrics()?, ControlChannel::default(), super::listen(&daemon.listen).await?);
    let address = daemon.address_for_replicas(listener.local_addr()?.port());
    let (store, lease) = daemon.state(&state_dir, !dry_run, address).await?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let (token_file, webhook_secret_file) = (daemon.api_token_file.clone(), daemon.webhook_secret_file.clone());
    let web = Web {
        controller: control.handle(),
        metrics: metrics.clone(),
        processes: Some(wiring.processes.clone()),
        clock: Clock::System,
        token_file,
        webhook_secret_file,
    };
    let store = if dry_run { Arc::new(ReadOnly(store)) } else { store };
    let process = Process { daemon, wiring, dry_run, store, observer: metrics, control, shutdown };
    tokio::spawn(web.serve(listener));
    match lease.filter(|_| !dry_run) {
        Some(lease) => process.take_turns(lease).await,
        None => process.act(Fence::default()).await,
    }
}

impl Process {
    async fn act(&self, fence: Fence) -> Result<()> {
        let mut parts = self.daemon.parts(&self.wiring, self.store.clone(), Clock::System).await?;
        (parts.config.dry_run, parts.observer, parts.fence) = (self.dry_run, self.observer.clone(), fence);
        Controller::new(parts, self.control.clone()).await?.run(self.shutdown.clone()).await;
        Ok(())
    }

    /// Each term starts from the stored state, and remembers nothing of the one before.
    async fn take_turns(&self, mut lease: Lease) -> Result<()> {
        let (mut last_problem, mut has_reached_it) = (None, false);
        self.control.await_lease(None);
        while !self.shutdown.is_cancelled() {
            let fence = Fence::default();
            let attempt = lease.try_acquire(&fence).await;
            has_reached_it |= attempt.is_ok();
            let problem = match attempt {
                Ok(true) => self.lead(&mut lease, &fence).await.err().map(|error| format!("{error:#}")),
                other => other.err().map(|error| error.message),
            };
            if std::mem::replace(&mut last_problem, problem) != last_problem {
                last_problem.iter().for_each(|problem| tracing::error!("{problem}"));
            }
            let leader = lease.rival().and_then(|identity| Some(identity.split_once('@')?.1.to_owned()));
            match has_reached_it {
                true => self.control.stand_by_for(leader, last_problem.clone()).await,
                false => self.control.await_lease(last_problem.clone()),
            }
        }
        Ok(())
    }

    async fn lead(&self, lease: &mut Lease, fence: &Fence) -> Result<()> {
        tracing::info!("this replica is the leader");
        let result = tokio::select! {
            biased;
            () = lease.keep(fence) => {
                tracing::warn!("the Lease could not be renewed, so all work has stopped");
                return Ok(());
            }
            result = self.act(fence.clone()) => result,
        };
        lease.release().await?;
        if let Err(error) = &result {
            self.control.stand_by(Some(format!("{error:#}"))).await;
            self.shutdown.run_until_cancelled(tokio::time::sleep(RETRY)).await;
        }
        result
    }
}
