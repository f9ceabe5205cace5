//! Polls the registry and the config sources, each on its own, so that an outage of one does not delay the other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use clm_core::registry::Listing;
use clm_core::version::Revision;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::Parts;
use crate::ports::{Error, Kind, Result};
use crate::records::Moment;

/// After a failed poll, the next one comes no later than this.
const RETRY: Duration = Duration::from_secs(30);

pub type Heads = BTreeMap<String, std::result::Result<Revision, String>>;

pub struct Listed {
    pub listing: Listing,
    pub moment: Moment,
}

pub enum News {
    Registry(Result<Listed>),
    /// A track that is left out keeps its last head.
    Heads {
        heads: Heads,
        error: Option<Error>,
    },
}

/// Asks for a poll now.
#[derive(Debug, Clone, Default)]
pub struct Trigger(watch::Sender<()>);

impl Trigger {
    pub fn pull(&self) {
        self.0.send_replace(());
    }
}

pub fn start(parts: &Arc<Parts>, trigger: &Trigger, news: mpsc::Sender<News>) -> JoinSet<()> {
    let (tracks, wanted) = watch::channel(BTreeSet::new());
    let mut polls = JoinSet::new();
    polls.spawn(registry(parts.clone(), trigger.0.subscribe(), tracks, news.clone()));
    polls.spawn(sources(parts.clone(), trigger.0.subscribe(), wanted, news));
    polls
}

async fn rest(parts: &Parts, trigger: &mut watch::Receiver<()>, failed: bool) {
    let pause = if failed { parts.config.interval.min(RETRY) } else { parts.config.interval };
    tokio::select! { biased; () = tokio::time::sleep(pause) => {} Ok(()) = trigger.changed() => {} }
}

async fn registry(
    parts: Arc<Parts>,
    mut trigger: watch::Receiver<()>,
    tracks: watch::Sender<BTreeSet<String>>,
    news: mpsc::Sender<News>,
) {
    loop {
        let listed = parts.records.list().await.map(|(listing, moment)| Listed { listing, moment });
        if let Ok(Listed { listing, .. }) = &listed {
            let ours = listing.entries.iter().filter(|entry| parts.config.filter.admits(&entry.cluster));
            let wanted = ours.filter_map(|entry| parts.provisioner.sources.track(&entry.cluster).ok()).collect();
            tracks.send_if_modified(|before| std::mem::replace(before, wanted) != *before);
        }
        let failed = listed.is_err();
        if news.send(News::Registry(listed)).await.is_err() {
            return;
        }
        rest(&parts, &mut trigger, failed).await;
    }
}

async fn sources(
    parts: Arc<Parts>,
    mut trigger: watch::Receiver<()>,
    mut tracks: watch::Receiver<BTreeSet<String>>,
    news: mpsc::Sender<News>,
) {
    let (sources, mut ever_fresh) = (&parts.provisioner.sources, false);
    loop {
        let mut error = sources.refresh().await.err();
        ever_fresh |= error.is_none();
        // A mirror from an earlier run may be behind the clusters, and would take them backwards.
        let wanted = Some(tracks.borrow_and_update().clone()).filter(|_| ever_fresh).unwrap_or_default();
        let mut heads = Heads::new();
        for track in wanted {
            match sources.resolve(&track).await {
                Err(passing) if passing.kind != Kind::Permanent => error = error.or(Some(passing)),
                head => drop(heads.insert(track, head.map_err(|error| error.message))),
            }
        }
        let failed = error.is_some();
        if news.send(News::Heads { heads, error }).await.is_err() {
            return;
        }
        tokio::select! { biased; () = rest(&parts, &mut trigger, failed) => {} Ok(()) = tracks.changed() => {} }
    }
}
