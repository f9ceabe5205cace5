//! The controller's stored state, changed one saved step at a time.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use clm_core::state::State;

use crate::lock;
use crate::ports::{Error, Result, StateStore};

pub struct StateCell {
    store: Arc<dyn StateStore>,
    /// As last saved.
    state: Mutex<Arc<State>>,
    writing: tokio::sync::Mutex<()>,
    /// Nothing has ever been saved.
    is_blank: AtomicBool,
}

impl StateCell {
    pub async fn open(store: Arc<dyn StateStore>) -> Result<Self> {
        let state = Self::read(store.as_ref()).await?;
        let is_blank = AtomicBool::new(state.is_none());
        Ok(Self {
            store,
            state: Mutex::new(Arc::new(state.unwrap_or_default())),
            writing: tokio::sync::Mutex::default(),
            is_blank,
        })
    }

    pub fn is_blank(&self) -> bool {
        self.is_blank.load(Ordering::Relaxed)
    }

    pub fn store(&self) -> &dyn StateStore {
        self.store.as_ref()
    }

    async fn read(store: &dyn StateStore) -> Result<Option<State>> {
        let decode = |bytes: Vec<u8>| State::decode(&bytes).map_err(Error::permanent);
        let state = store.load().await.and_then(|bytes| bytes.map(decode).transpose());
        state.map_err(|error| error.during(format_args!("cannot read the state in {}", store.place())))
    }

    pub fn state(&self) -> Arc<State> {
        lock(&self.state).clone()
    }

    /// The change shows only once it is saved.
    pub async fn change(&self, edit: impl FnOnce(&mut State)) -> Result<()> {
        let _turn = self.writing.lock().await;
        let before = self.state();
        let mut state = State::clone(&before);
        edit(&mut state);
        if state != *before || self.is_blank() {
            let saved = self.store.save(&state.encode().map_err(Error::permanent)?).await;
            saved.map_err(|error| error.during(format_args!("cannot save the state in {}", self.store.place())))?;
            *lock(&self.state) = Arc::new(state);
            self.is_blank.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}
