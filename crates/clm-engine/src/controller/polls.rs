//! Polls the registry, the config sources and the other controllers, each on its own, so that an outage of one does
//! not delay the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use clm_core::fleet::Head;
use clm_core::policy::Policy;
use clm_core::registry::Listing;
use clm_core::state::State;
use clm_core::version::{Revision, Version};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::{Filter, Parts};
use crate::ports::{Error, Kind, PeerState, Result};
use crate::records::Moment;

/// After a failed poll, the next one comes no later than this.
const RETRY: Duration = Duration::from_secs(30);
/// A halt in another controller must be heard of soon, however long the interval is.
const PEER_POLL: Duration = Duration::from_secs(5);

pub type Heads = BTreeMap<String, std::result::Result<Head, String>>;

pub struct Listed {
    pub listing: Listing,
    pub moment: Moment,
    pub began: jiff::Timestamp,
}

#[derive(Debug)]
pub struct PeerView {
    pub state: State,
    pub filter: Filter,
    pub leads: bool,
}

pub enum News {
    Registry(Result<Listed>),
    Policy(Result<Policy>),
    /// A track that is left out keeps its last head.
    Heads {
        heads: Heads,
        revisions: BTreeMap<String, Option<Revision>>,
        error: Option<Error>,
    },
    Peers(Result<Vec<PeerView>>),
}

/// What the config sources are asked for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Wanted {
    tracks: BTreeSet<String>,
    revisions: BTreeSet<String>,
}

/// Asks for a poll now.
#[derive(Debug, Clone, Default)]
pub struct Trigger(watch::Sender<()>);

impl Trigger {
    pub fn pull(&self) {
        self.0.send_replace(());
    }
}

pub fn start(parts: &Arc<Parts>, trigger: &Trigger, news: mpsc::Sender<Vec<News>>) -> JoinSet<Option<()>> {
    let (want, mut wanted) = watch::channel(Wanted::default());
    let mut polls = JoinSet::new();
    let own = || (parts.clone(), trigger.0.subscribe(), news.clone());

    let (parts, mut trigger, news) = own();
    let is_one_repository =
        parts.records.registry.is_in_channel() || parts.policy.as_ref().is_some_and(|policy| policy.is_in_channel());
    polls.spawn(async move {
        let mut channels = Channels::default();
        loop {
            // A commit that changes both the registry and the channel is one release, so they are told of together.
            let refreshed = if is_one_repository { parts.provisioner.sources.refresh().await } else { Ok(()) };
            if let Err(error) = refreshed.clone()
                && !channels.ever_fresh
            {
                news.send(vec![News::Registry(Err(error))]).await.ok()?;
                rest(&parts, &mut trigger, true).await;
                continue;
            }
            let (listed, next) = registry(&parts).await;
            let mut batch = vec![listed];
            let mut has_failed = next.is_none();
            if let Some(source) = &parts.policy {
                batch.push(News::Policy(source.policy().await));
            }
            if is_one_repository && let Some(asked) = next.clone() {
                let (heads, failed) = channels.resolve(&parts, asked, refreshed.err()).await;
                batch.push(heads);
                has_failed |= failed;
            }
            want.send_if_modified(|before| next.is_some_and(|next| std::mem::replace(before, next) != *before));
            news.send(batch).await.ok()?;
            rest(&parts, &mut trigger, has_failed).await;
        }
    });
    let (parts, mut trigger, news) = own();
    polls.spawn(async move {
        if is_one_repository {
            return None;
        }
        let mut channels = Channels::default();
        loop {
            let error = parts.provisioner.sources.refresh().await.err();
            let asked = wanted.borrow_and_update().clone();
            let (heads, failed) = channels.resolve(&parts, asked, error).await;
            news.send(vec![heads]).await.ok()?;
            tokio::select! { biased; () = rest(&parts, &mut trigger, failed) => {} Ok(()) = wanted.changed() => {} }
        }
    });
    let (parts, _, news) = own();
    polls.spawn(async move {
        let mut last = None;
        loop {
            let found = parts.records.state_cell.store().peers().await;
            if last.replace(found.clone()).as_ref() != Some(&found) {
                news.send(vec![peers(found)]).await.ok()?;
            }
            tokio::time::sleep(PEER_POLL).await;
        }
    });
    polls
}

async fn rest(parts: &Parts, trigger: &mut watch::Receiver<()>, failed: bool) {
    let pause = if failed { parts.config.interval.min(RETRY) } else { parts.config.interval };
    tokio::select! { biased; () = tokio::time::sleep(pause) => {} Ok(()) = trigger.changed() => {} }
}

pub async fn registry(parts: &Parts) -> (News, Option<Wanted>) {
    let began = parts.clock.now();
    let listed = parts.records.list().await.map(|(listing, moment)| Listed { listing, moment, began });
    let wanted = listed.as_ref().ok().map(|Listed { listing, moment, .. }| {
        let mut wanted = Wanted::default();
        for cluster in
            listing.entries.iter().map(|entry| &entry.cluster).filter(|cluster| parts.config.filter.admits(cluster))
        {
            let newer = parts.records.newer(&cluster.id, *moment);
            let status = newer.as_ref().map_or(&cluster.status, |record| &record.status);
            let ids = [&status.current_version, &status.next_version].map(|it| Version::revision_of(it).to_owned());
            wanted.revisions.extend(ids.into_iter().filter(|id| !id.is_empty()));
            wanted.tracks.extend(parts.provisioner.sources.track(cluster));
            let stored = parts.records.state_cell.cluster(&cluster.id);
            wanted.tracks.extend(stored.registry.iter().flat_map(|log| super::known::track_at(parts, log, None)));
        }
        wanted
    });
    (News::Registry(listed), wanted)
}

pub fn peers(found: Result<Vec<PeerState>>) -> News {
    let read = |PeerState { name, leads, bytes }| {
        let view =
            State::decode(&bytes).and_then(|state| Ok(PeerView { filter: Filter::of(&state.scope)?, state, leads }));
        view.map_err(|fault| Error::permanent(format!("{name}: {fault}")))
    };
    News::Peers(
        found
            .and_then(|found| found.into_iter().map(read).collect())
            .map_err(|error| error.during("cannot read the state of the other controllers")),
    )
}

#[derive(Default)]
pub struct Channels {
    ever_fresh: bool,
    revisions: BTreeMap<String, Option<Revision>>,
}

impl Channels {
    /// `error` is that of the refresh. Also says whether anything failed.
    pub async fn resolve(&mut self, parts: &Parts, wanted: Wanted, mut error: Option<Error>) -> (News, bool) {
        let sources = &parts.provisioner.sources;
        let mut heads = Heads::new();
        self.ever_fresh |= error.is_none();
        // A mirror from an earlier run may be behind the clusters, and would take them backwards.
        let Wanted { tracks, revisions } = if self.ever_fresh { wanted } else { Wanted::default() };
        for track in tracks {
            match sources.head(&track).await {
                Err(passing) if passing.kind != Kind::Permanent => error = error.or(Some(passing)),
                head => drop(heads.insert(track, head.map_err(|error| error.message))),
            }
        }
        self.revisions.retain(|id, _| revisions.contains(id));
        for id in revisions.iter().filter(|id| !self.revisions.contains_key(*id)).collect::<Vec<_>>() {
            match sources.resolve(id).await {
                Err(passing) if passing.kind != Kind::Permanent => error = error.or(Some(passing)),
                found => drop(self.revisions.insert(id.clone(), found.ok().filter(|found| found.id == *id))),
            }
        }
        let failed = error.is_some();
        (News::Heads { heads, revisions: self.revisions.clone(), error }, failed)
    }
}
