//! Lets a command change clusters in a controller's place: never beside one, and never against its orders.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clm_core::fleet::Orders;
use clm_core::state::{Stamp, State};
use clm_engine::ports::StateStore;
use clm_engine::{Fence, StateCell};
use clm_kube::Lease;
use clm_sources::StateFile;
use tokio_util::sync::CancellationToken;

use crate::flags::Daemon;

/// A Lease whose holder has died is free after 15 seconds.
const LEASE_PATIENCE: Duration = Duration::from_secs(18);

/// What the controllers of the fleet have stored.
pub struct Stored {
    pub orders: Orders,
    pub state_cell: StateCell,
    /// The ids of the other controllers' states.
    peers: Vec<String>,
}

impl Stored {
    /// Whether the controller that wrote the stamp has its halts here.
    pub fn knows(&self, stamp: &Stamp) -> bool {
        let state = self.state_cell.state();
        stamp.state == state.id || state.accepts(stamp, &self.peers)
    }
}

async fn read(store: std::sync::Arc<dyn StateStore>) -> Result<Stored> {
    let peers = store.peers().await.context("cannot read the state of the other controllers")?;
    let state_cell = StateCell::open(store).await?;
    let mut orders = state_cell.state().orders.clone();
    let mut ids = Vec::new();
    for peer in peers {
        let state = State::decode(&peer.bytes).map_err(anyhow::Error::msg).context(peer.name)?;
        orders.extend(state.orders);
        ids.push(state.id);
    }
    Ok(Stored { orders: Orders::merged(&orders), state_cell, peers: ids })
}

async fn acquire(lease: &mut Lease, fence: &Fence, stop: &CancellationToken) -> Result<()> {
    let deadline = tokio::time::Instant::now() + LEASE_PATIENCE;
    while !lease.try_acquire(fence).await? {
        if stop.is_cancelled() || tokio::time::Instant::now() > deadline {
            bail!(
                "the controller {} holds the Lease; stop it first, or leave the update to it",
                lease.rival().unwrap_or("?")
            );
        }
    }
    Ok(())
}

/// Runs `work` with the stored orders. Unless it is a dry run, it holds the state's lock or the Lease meanwhile, and
/// cancels `stop` if it loses that.
pub async fn with_orders(
    daemon: &Daemon,
    state_dir: &Path,
    dry_run: bool,
    stop: &CancellationToken,
    work: impl AsyncFnOnce(Stored) -> Result<()>,
) -> Result<()> {
    let (store, lease) = daemon.state(state_dir, false, None).await?;
    let work = async { work(read(store).await?).await };
    let mut lease = match lease {
        _ if dry_run => return work.await,
        Some(lease) => lease,
        None => {
            let _lock = StateFile::keep_controllers_out(state_dir)
                .map_err(|error| anyhow::anyhow!("{error}; stop it first, or leave the update to it"))?;
            return work.await;
        }
    };
    let fence = Fence::default();
    acquire(&mut lease, &fence, stop).await?;
    let keep = async {
        lease.keep(&fence).await;
        tracing::error!("the Lease could not be renewed, so the work stops");
        stop.cancel();
        std::future::pending().await
    };
    let result = tokio::select! { result = work => result, result = keep => result };
    result.and(lease.release().await.context("cannot release the Lease"))
}
