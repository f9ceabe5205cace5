//! Reads and writes the [`Stamp`] in a cluster, by which a controller notices that its state has been lost.

use std::sync::Arc;

use clm_core::state::{Ownership, Stamp};

use super::UpdateContext;
use crate::ports::{ClusterApi, Code, Error};
use crate::{StateCell, TaskError};

/// The controller on whose behalf an update runs.
#[derive(Clone)]
pub struct StateOwner {
    pub state_cell: Arc<StateCell>,
    /// The ids of the states of the fleet's other controllers, one of which may have had the cluster before.
    pub peers: Vec<String>,
    pub version: String,
}

impl UpdateContext<'_> {
    async fn note_ownership(&self, owner: &StateOwner, is_stamped: bool) -> Result<(), TaskError> {
        let ownership = Ownership { state: owner.state_cell.state().id.clone(), is_stamped };
        let note = || owner.state_cell.change_cluster(&self.cluster().id, |it| it.ownership = Some(ownership.clone()));
        self.task.write("record who manages the cluster", note).await
    }

    async fn has_no_machines(&self) -> Result<bool, TaskError> {
        match self.infrastructure() {
            Some(infrastructure) => Ok(infrastructure.own_machines().await?.is_empty()),
            None => Ok(false),
        }
    }

    async fn read_stamp(&self, api: &dyn ClusterApi) -> Result<Option<Stamp>, TaskError> {
        match self.task.ask("read the cluster's stamp", || api.read_stamp(&self.cluster().id)).await? {
            Err(error) if error.code != Code::Forbidden => Err(error.during("cannot read the cluster's stamp").into()),
            stamp => Ok(stamp.unwrap_or_default()),
        }
    }

    /// Also `None` if the control plane is down.
    pub(super) async fn stamp_if_up(&self) -> Result<Option<Stamp>, TaskError> {
        if self.is_new() && self.has_no_machines().await? {
            return Ok(None);
        }
        let Some(api) = self.api_if_up().await? else { return Ok(None) };
        self.read_stamp(api.as_ref()).await
    }

    /// `None` for a cluster that has no stamp to read: it has yet to be created, or the state's origin is known.
    async fn api_for_stamp(&self, owner: &StateOwner) -> Result<Option<&Arc<dyn ClusterApi>>, TaskError> {
        if self.is_new() && self.has_no_machines().await? {
            return Ok(None);
        }
        if let Some(api) = self.api_if_up().await? {
            return Ok(Some(api));
        }
        // This update may be what repairs its control plane.
        if owner.state_cell.state().adopted_at.is_some() || self.has_no_machines().await? {
            return Ok(None);
        }
        self.ready_api().await.map(Some)
    }

    /// Before a controller first changes a cluster. It fails if another state has managed that.
    pub(crate) async fn check_stamp(&self, owner: &StateOwner) -> Result<(), TaskError> {
        let id = &self.cluster().id;
        if owner.state_cell.cluster(id).ownership.as_ref().is_some_and(|it| it.state == owner.state_cell.state().id) {
            return Ok(());
        }
        let Some(api) = self.api_for_stamp(owner).await? else { return self.note_ownership(owner, false).await };
        // With a stamp of its own, the state has lost the cluster's document.
        let stamp = self.read_stamp(api.as_ref()).await?;
        if let Some(stamp) = stamp.filter(|stamp| !owner.state_cell.state().accepts(stamp, &owner.peers)) {
            let message =
                format!("it was given {} at {:.0}, and the state has no record of that", stamp.version, stamp.at);
            return Err(Error { code: Code::LostState, ..Error::permanent(message) }.into());
        }
        self.note_ownership(owner, false).await?;
        self.stamp(owner, &self.cluster().status.current_version).await
    }

    /// An update that has changed nothing leaves a stamp as it is.
    pub(crate) async fn renew_stamp(&self, owner: &StateOwner) -> Result<(), TaskError> {
        let is_stamped =
            owner.state_cell.cluster(&self.cluster().id).ownership.as_ref().is_some_and(|it| it.is_stamped);
        if is_stamped && !self.task.progress.with(|progress| progress.has_changed) {
            return Ok(());
        }
        self.stamp(owner, &owner.version).await
    }

    /// Credentials that were cut to a channel's needs may lack the right.
    async fn stamp(&self, owner: &StateOwner, version: &str) -> Result<(), TaskError> {
        let task = self.task;
        let api = self.api().await?;
        let state = owner.state_cell.state().id.clone();
        let stamp =
            Stamp { cluster: self.cluster().id.clone(), state, version: version.to_owned(), at: task.clock.now() };
        match task.write("stamp the cluster", || api.write_stamp(&stamp)).await {
            Err(TaskError::Failed(error)) if error.code == Code::Forbidden => {
                task.warn(format_args!("a loss of the controller's state would go unnoticed here: {error}"));
                self.note_ownership(owner, false).await
            }
            Err(error) => Err(error),
            Ok(()) => self.note_ownership(owner, true).await,
        }
    }
}
