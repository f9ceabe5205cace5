//! `clm controller`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clm_engine::controller::{ControlChannel, Controller, Problem};
use clm_engine::ports::StateStore;
use clm_engine::status::Observer;
use clm_engine::{Clock, Fence};
use clm_kube::Lease;
use clm_sources::ReadOnly;
use clm_web::{Access, Readers, ServingCertificate, TokenList, Web};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::flags::{Daemon, Inputs, Updates};
use crate::wiring::{Archive, Wiring};

/// Between a term that could not begin and the next attempt, which leaves the other replicas their chance.
const RETRY: Duration = Duration::from_secs(5);
const SOURCE_RETRY: Duration = Duration::from_secs(30);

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

fn access(daemon: &Daemon, bound: SocketAddr) -> Result<Access> {
    if let Some(path) = &daemon.api_token_file {
        TokenList::read(path).map_err(|fault| anyhow!(fault))?;
    }
    let files = daemon.tls_cert_file.clone().zip(daemon.tls_key_file.clone());
    let certificate = files.map(|(chain, key)| ServingCertificate::new(chain, key)).transpose();
    Ok(Access {
        readers: if daemon.open_status {
            Readers::Anybody
        } else if bound.ip().is_loopback() {
            Readers::Local
        } else {
            Readers::Nobody
        },
        token_file: daemon.api_token_file.clone(),
        webhook_secret_file: daemon.webhook_secret_file.clone(),
        certificate: certificate.map_err(|fault| anyhow!("cannot serve TLS: {fault}"))?.map(Arc::new),
    })
}

pub async fn run(Args { daemon, inputs, updates }: Args) -> Result<()> {
    let shutdown = super::on_signal()?;
    let dry_run = updates.dry_run;
    let state_dir = if dry_run { inputs.state_dir(&daemon)? } else { inputs.settled_state_dir(&daemon)? };
    let wiring =
        inputs.wire(Some(&updates), if dry_run { Archive::Read(&state_dir) } else { Archive::Keep(&state_dir) })?;
    let files = [inputs.registry_file()?, daemon.webhook_secret_file.as_deref(), daemon.notify_url_file.as_deref()];
    for path in files.into_iter().flatten() {
        std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    if let Some(source) = wiring.policy(daemon.rollout_policy.as_deref())? {
        source.policy().await?;
    }
    let metrics = super::metrics()?;
    let control = ControlChannel::default();
    let listener = super::listen(&daemon.listen).await?;
    let bound = listener.local_addr()?;
    let access = access(&daemon, bound)?;
    // No other pod could reach an address on loopback.
    let address = if bound.ip().is_loopback() && std::env::var("POD_IP") != Ok(bound.ip().to_string()) {
        daemon.advertise_address.clone()
    } else {
        daemon.address_for_replicas(bound.port())
    };
    let (store, lease) = daemon.state(&state_dir, !dry_run, address).await?;
    tracing::info!("listening on {}://{bound}", if access.certificate.is_some() { "https" } else { "http" });
    if access.readers == Readers::Nobody && access.token_file.is_none() {
        tracing::warn!("nobody can read the status page or the API; give --api-token-file, or --open-status");
    }
    let web = Web {
        controller: control.handle(),
        metrics: metrics.clone(),
        processes: Some(wiring.processes.clone()),
        clock: Clock::System,
        access,
    };
    let store = if dry_run { Arc::new(ReadOnly(store)) } else { store };
    let process = Process { daemon, wiring, dry_run, store, observer: metrics, control, shutdown };
    tokio::spawn(web.serve(listener));
    match lease {
        Some(lease) if !dry_run => process.take_turns(lease).await,
        _ => process.act(Fence::default()).await,
    }
}

impl Process {
    async fn act(&self, fence: Fence) -> Result<()> {
        let mut parts = self.daemon.parts(&self.wiring, self.store.clone(), Clock::System).await?;
        parts.config.dry_run = self.dry_run;
        parts.observer = self.observer.clone();
        parts.fence = fence;
        Controller::new(parts, self.control.clone()).await?.run(self.shutdown.clone()).await;
        Ok(())
    }

    /// Tries the channel and the registry until each has answered, and tells what has not yet. A replica that could
    /// not lead must not pass for ready, or an upgrade would put it in the place of one that can.
    fn try_sources(&self) -> watch::Receiver<Option<Problem>> {
        let (sender, receiver) = watch::channel(Some(("channel", "it has yet to be fetched".to_owned())));
        let sources = self.wiring.provisioner.sources.clone();
        let registry = self.wiring.registry.clone();
        let pause = self.daemon.interval.min(SOURCE_RETRY);
        let attempts = async move {
            loop {
                let (part, error) = match sources.refresh().await {
                    Ok(()) => match registry.list().await {
                        Ok(_) => return sender.send_replace(None),
                        Err(error) => ("registry", error),
                    },
                    Err(error) => ("channel", error),
                };
                let problem = Some((part, error.message.clone()));
                if sender.send_replace(problem.clone()) != problem {
                    tracing::error!("this replica is not ready, since it cannot read the {part}: {error}");
                }
                tokio::time::sleep(pause).await;
            }
        };
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(attempts));
        receiver
    }

    /// Each term starts from the stored state, and remembers nothing of the one before.
    async fn take_turns(&self, mut lease: Lease) -> Result<()> {
        let sources = self.try_sources();
        let mut last_problem = None;
        let mut has_reached_it = false;
        self.control.await_lease(None);
        while !self.shutdown.is_cancelled() {
            let fence = Fence::default();
            let attempt = lease.try_acquire(&fence).await;
            has_reached_it |= attempt.is_ok();
            let problem = match attempt {
                Ok(true) => self.lead(&mut lease, &fence, &sources).await.err().map(|error| format!("{error:#}")),
                other => other.err().map(|error| error.message),
            };
            if std::mem::replace(&mut last_problem, problem) != last_problem {
                last_problem.iter().for_each(|problem| tracing::error!("{problem}"));
            }
            let leader =
                lease.rival().and_then(|identity| identity.split_once('@')).map(|(_, address)| address.to_owned());
            let unread = sources.borrow().clone();
            if has_reached_it {
                self.control.stand_by_for(leader, last_problem.clone(), unread).await;
            } else {
                self.control.await_lease(last_problem.clone());
            }
        }
        Ok(())
    }

    async fn lead(&self, lease: &mut Lease, fence: &Fence, sources: &watch::Receiver<Option<Problem>>) -> Result<()> {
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
            let unread = sources.borrow().clone();
            self.control.stand_by_for(None, Some(format!("{error:#}")), unread).await;
            self.shutdown.run_until_cancelled(tokio::time::sleep(RETRY)).await;
        }
        result
    }
}
