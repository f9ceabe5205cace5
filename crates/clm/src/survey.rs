//! The registry and the channels as they are now, for a command that acts once.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clm_core::cluster::{Cluster, Lifecycle};
use clm_core::registry::{Entry, Listing};
use clm_engine::ports::{Error, Kind};
use clm_engine::update::UpdateRequest;

use crate::wiring::Wiring;

pub struct Survey {
    pub wiring: Wiring,
    pub listing: Listing,
    all: Vec<Arc<Cluster>>,
}

impl Wiring {
    pub async fn survey(self) -> Result<Survey> {
        let survey = self.list().await?;
        survey.wiring.provisioner.sources.refresh().await?;
        Ok(survey)
    }

    /// Without the channels.
    pub async fn list(self) -> Result<Survey> {
        let listing = self.registry.list().await.context("cannot read the registry")?;
        Ok(Survey {
            all: listing.entries.iter().map(|entry| Arc::new(entry.cluster.clone())).collect(),
            wiring: self,
            listing,
        })
    }
}

impl Survey {
    /// The named clusters, or else all that pass the filter and are not decommissioned.
    pub fn select(&self, names: &[String]) -> Result<Vec<&Entry>> {
        let admits = |entry: &Entry| self.wiring.filter.admits(&entry.cluster);
        if names.is_empty() {
            return Ok(self
                .listing
                .entries
                .iter()
                .filter(|entry| admits(entry) && entry.cluster.lifecycle() != Some(Lifecycle::Decommissioned))
                .collect());
        }
        let named = names.iter().map(|name| {
            let entry = self.listing.find(name).map_err(|fault| anyhow!(fault))?;
            ensure!(admits(entry), "--include, --exclude or --provider leaves out cluster {name}");
            Ok(entry)
        });
        named.collect()
    }

    /// For no revision.
    pub fn bare_request(&self, Entry { cluster, fault }: &Entry) -> Result<UpdateRequest> {
        fault.iter().try_for_each(|fault| Err(anyhow!("{fault}")))?;
        let account = self
            .all
            .iter()
            .filter(|other| other.infrastructure_account == cluster.infrastructure_account)
            .cloned()
            .collect();
        Ok(UpdateRequest {
            cluster: Arc::new(cluster.clone()),
            account,
            revision: String::new(),
            may_remove_pools: !self.listing.may_be_cut || self.all.last().is_some_and(|last| last.id != cluster.id),
            health: Arc::default(),
            later_pools: Vec::new(),
            had_pools: false,
            edited: None,
            is_rollback: false,
            owner: None,
        })
    }

    /// For the head of the cluster's channel.
    pub async fn request(&self, entry: &Entry) -> Result<UpdateRequest> {
        self.request_on(entry, &[]).await
    }

    /// The same, with other channels in some sources, which are given by name.
    pub async fn request_on(&self, entry: &Entry, channels: &[(String, String)]) -> Result<UpdateRequest> {
        let sources = &self.wiring.provisioner.sources;
        let request = self.bare_request(entry)?;
        let track = sources.track(&entry.cluster).and_then(|track| sources.switch(&track, channels));
        let placed = |error: Error| {
            let is_unknown = error.kind == Kind::Permanent && channels.is_empty();
            match is_unknown.then(|| self.wiring.registry.location(&entry.cluster.id, None)).flatten() {
                Some(place) => error.during(place),
                None => error,
            }
        };
        let revision = sources.resolve(&track.map_err(|fault| anyhow!(fault))?).await.map_err(placed)?;
        Ok(UpdateRequest { revision: revision.id, ..request })
    }
}
