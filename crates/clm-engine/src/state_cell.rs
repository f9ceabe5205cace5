//! The controller's stored state, changed one saved step at a time. A change shows only once it is saved.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use clm_core::cluster::ClusterId;
use clm_core::history::{Release, Releases};
use clm_core::state::{ClusterState, State};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lock;
use crate::ports::{Document, Error, Result, StateStore};

/// The names of the documents. A cluster's is followed by its id.
const CLUSTER: &str = "cluster/";
const RELEASES: &str = "releases";

pub struct StateCell {
    store: Arc<dyn StateStore>,
    saved: Mutex<Saved>,
    writing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Saved {
    state: Arc<State>,
    /// The state has never been saved.
    is_blank: bool,
    clusters: BTreeMap<ClusterId, Arc<ClusterState>>,
    releases: Arc<Releases>,
    /// Parts of the store have been deleted, and have yet to be written again.
    has_gaps: bool,
}

fn decode<T: DeserializeOwned>(Document { name, bytes }: &Document) -> Result<T> {
    let damaged = |error| Error::permanent(format!("its part {name} is damaged ({error}); restore it, or remove it"));
    serde_json::from_slice(bytes).map_err(damaged)
}

fn encode(name: String, content: &impl Serialize) -> Result<Document> {
    Ok(Document { name, bytes: serde_json::to_vec(content).map_err(Error::permanent)? })
}

impl StateCell {
    pub async fn open(store: Arc<dyn StateStore>) -> Result<Self> {
        let saved = Self::read(store.as_ref()).await;
        let saved =
            saved.map_err(|error| error.during(format_args!("cannot read the state in {}", store.location())))?;
        Ok(Self { store, saved: Mutex::new(saved), writing: tokio::sync::Mutex::default() })
    }

    async fn read(store: &dyn StateStore) -> Result<Saved> {
        let state = store.load().await?.map(|bytes| State::decode(&bytes).map_err(Error::permanent)).transpose()?;
        let mut saved =
            Saved { is_blank: state.is_none(), state: Arc::new(state.unwrap_or_default()), ..Saved::default() };
        for document in store.load_documents().await? {
            if let Some(id) = document.name.strip_prefix(CLUSTER) {
                saved.clusters.insert(id.into(), decode(&document)?);
            } else if document.name == RELEASES {
                saved.releases = decode(&document)?;
            }
        }
        // Format 1 is the newer of the two: the move has not finished, or an older `clm` has run since.
        for (id, record) in &saved.state.clusters {
            Arc::make_mut(saved.clusters.entry(id.clone()).or_default()).record = Some(record.clone());
        }
        Ok(saved)
    }

    pub fn is_blank(&self) -> bool {
        lock(&self.saved).is_blank
    }

    pub fn store(&self) -> &dyn StateStore {
        self.store.as_ref()
    }

    pub fn state(&self) -> Arc<State> {
        lock(&self.saved).state.clone()
    }

    pub fn cluster(&self, id: &ClusterId) -> Arc<ClusterState> {
        lock(&self.saved).clusters.get(id).cloned().unwrap_or_default()
    }

    pub fn releases(&self) -> Arc<Releases> {
        lock(&self.saved).releases.clone()
    }

    fn unsaved(&self, error: Error) -> Error {
        error.during(format_args!("cannot save the state in {}", self.store.location()))
    }

    async fn save_clusters(&self, clusters: Vec<(ClusterId, Arc<ClusterState>)>) -> Result<()> {
        if clusters.is_empty() {
            return Ok(());
        }
        let documents = clusters.iter().map(|(id, cluster)| encode(format!("{CLUSTER}{id}"), cluster));
        self.store.save_documents(documents.collect::<Result<_>>()?).await.map_err(|error| self.unsaved(error))?;
        lock(&self.saved).clusters.extend(clusters);
        Ok(())
    }

    async fn save_all(&self) -> Result<()> {
        let clusters = lock(&self.saved).clusters.clone();
        self.store.save(&self.state().encode().map_err(Error::permanent)?).await?;
        self.store.save_documents(vec![encode(RELEASES.to_owned(), &self.releases())?]).await?;
        self.save_clusters(clusters.into_iter().collect()).await
    }

    /// After a save. Someone may have deleted the store under this process, which still has all of it.
    async fn fill_gaps(&self) {
        if !self.store.has_met_deletion() && !lock(&self.saved).has_gaps {
            return;
        }
        let result = self.save_all().await;
        // Those were the gaps that it has just filled.
        self.store.has_met_deletion();
        lock(&self.saved).has_gaps = result.is_err();
        match result {
            Ok(()) => tracing::warn!("the state in {} had been deleted, and is written again", self.store.location()),
            Err(error) => {
                tracing::error!("the state in {} lacks parts that were deleted: {error}", self.store.location())
            }
        }
    }

    pub async fn change(&self, edit: impl FnOnce(&mut State)) -> Result<()> {
        let _turn = self.writing.lock().await;
        let before = self.state();
        let mut state = State::clone(&before);
        edit(&mut state);
        let of_format_1 = std::mem::take(&mut state.clusters).into_keys();
        self.save_clusters(of_format_1.map(|id| (id.clone(), self.cluster(&id))).collect()).await?;
        if state != *before || self.is_blank() {
            self.store.save(&state.encode().map_err(Error::permanent)?).await.map_err(|error| self.unsaved(error))?;
            let mut saved = lock(&self.saved);
            saved.state = Arc::new(state);
            saved.is_blank = false;
        }
        self.fill_gaps().await;
        Ok(())
    }

    pub async fn change_clusters(&self, ids: &[ClusterId], edit: impl Fn(&ClusterId, &mut ClusterState)) -> Result<()> {
        let _turn = self.writing.lock().await;
        let changed = |id: &ClusterId| {
            let before = self.cluster(id);
            let mut after = ClusterState::clone(&before);
            edit(id, &mut after);
            (after != *before).then(|| (id.clone(), Arc::new(after)))
        };
        self.save_clusters(ids.iter().filter_map(changed).collect()).await?;
        self.fill_gaps().await;
        Ok(())
    }

    pub async fn change_cluster(&self, id: &ClusterId, edit: impl Fn(&mut ClusterState)) -> Result<()> {
        self.change_clusters(std::slice::from_ref(id), |_, cluster| edit(cluster)).await
    }

    pub async fn add_releases(&self, new: Vec<Release>) -> Result<()> {
        let _turn = self.writing.lock().await;
        let mut releases = Releases::clone(&self.releases());
        new.into_iter().for_each(|release| releases.add(release));
        let document = encode(RELEASES.to_owned(), &releases)?;
        self.store.save_documents(vec![document]).await.map_err(|error| self.unsaved(error))?;
        lock(&self.saved).releases = Arc::new(releases);
        self.fill_gaps().await;
        Ok(())
    }
}
