//! All the config sources, taken as one.

use std::collections::BTreeSet;
use std::sync::Arc;

use clm_core::cluster::Cluster;
use clm_core::fleet::Head;
use clm_core::history::Commit;
use clm_core::version::Revision;
use clm_render::Channel;
use futures::future::{join_all, try_join_all};

use crate::ports::{ConfigSource, Error, Result};

/// In flag order, each with its name.
#[derive(Clone)]
pub struct Sources(pub Vec<(String, Arc<dyn ConfigSource>)>);

impl Sources {
    pub(crate) fn named(&self) -> &[(String, Arc<dyn ConfigSource>)] {
        &self.0
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.named().iter().map(|(name, _)| name)
    }

    fn count(&self) -> usize {
        self.named().len()
    }

    fn join(&self, parts: impl IntoIterator<Item = String>) -> String {
        let named =
            self.names().zip(parts).map(|(name, part)| if self.count() == 1 { part } else { format!("{name}={part}") });
        named.collect::<Vec<_>>().join(";")
    }

    pub(crate) fn split<'a>(&self, joined: &'a str) -> Result<Vec<&'a str>> {
        if self.count() == 1 {
            return Ok(vec![joined]);
        }
        let part = |name: &str| joined.split(';').find_map(|part| part.strip_prefix(name)?.strip_prefix('='));
        let parts = self.names().map(|name| {
            part(name).ok_or_else(|| Error::permanent(format!("{joined} has nothing for the source {name}")))
        });
        parts.collect()
    }

    /// The channel that a cluster follows in each source, spelt like a revision.
    pub fn track(&self, cluster: &Cluster) -> std::result::Result<String, String> {
        self.track_of(&cluster.channel, cluster.item("override_channel"))
    }

    pub(crate) fn track_of(&self, channel: &str, overrides: Option<&str>) -> std::result::Result<String, String> {
        let mut channels = vec![channel.to_owned(); self.count()];
        let overrides = if self.count() > 1 { overrides.unwrap_or_default() } else { "" };
        for entry in overrides.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (source, channel) = entry
                .split_once('=')
                .ok_or(format!("config item override_channel: {entry:?} is not source=channel"))?;
            if let Some(at) = self.names().position(|name| name == source) {
                channels[at] = channel.to_owned();
            }
        }
        self.spell(channels)
    }

    fn spell(&self, channels: Vec<String>) -> std::result::Result<String, String> {
        match channels.iter().find(|channel| channel.contains(';')) {
            Some(channel) => Err(format!("the channel {channel:?} has a semicolon")),
            None => Ok(self.join(channels)),
        }
    }

    /// A track with other channels in some sources, which are given by name.
    pub fn switch(&self, track: &str, channels: &[(String, String)]) -> std::result::Result<String, String> {
        let parts = self.names().zip(self.split(track).map_err(|error| error.message)?);
        let other =
            |name: &String| channels.iter().rfind(|(source, _)| source == name).map(|(_, channel)| channel.as_str());
        self.spell(parts.map(|(name, channel)| other(name).unwrap_or(channel).to_owned()).collect())
    }

    /// One that fails does not keep the others from being refreshed.
    pub async fn refresh(&self) -> Result<()> {
        let each = self.named().iter().map(|(name, source)| async move {
            source.refresh().await.map_err(|error| error.during(format_args!("config source {name}")))
        });
        join_all(each).await.into_iter().collect()
    }

    pub async fn resolve(&self, track: &str) -> Result<Revision> {
        let each = self.named().iter().zip(self.split(track)?).map(|((name, source), channel)| async move {
            source.resolve(channel).await.map_err(|error| error.during(format_args!("config source {name}")))
        });
        Ok(self.unite(try_join_all(each).await?))
    }

    /// The first source's milestone is that of the whole.
    fn unite(&self, parts: Vec<Revision>) -> Revision {
        let milestone = parts.first().map(|first| first.milestone.clone()).unwrap_or_default();
        let (ids, trees): (Vec<_>, Vec<_>) = parts.into_iter().map(|Revision { id, tree, .. }| (id, tree)).unzip();
        Revision { id: self.join(ids), tree: self.join(trees), milestone, ..Revision::default() }
    }

    /// A stop on the way has the other sources as they are at the head.
    pub async fn head(&self, track: &str) -> Result<Head> {
        let revision = self.resolve(track).await?;
        let parts = self.split(&revision.id)?.into_iter().zip(self.split(&revision.tree)?);
        let parts: Vec<Revision> = parts
            .map(|(id, tree)| Revision { id: id.to_owned(), tree: tree.to_owned(), ..Revision::default() })
            .collect();
        let Some(((_, source), (first, others))) = self.named().first().zip(parts.split_first()) else {
            return Err(Error::permanent("there is no config source"));
        };
        let stops = source.milestones(&first.id).await?.into_iter().map(|stop| self.unite([&[stop], others].concat()));
        Ok(Head { milestones: stops.collect(), revision })
    }

    /// The commits that lead to a revision and not to `since`. Without `since`, it is each source's newest.
    pub async fn log(&self, revision: &str, since: Option<&str>, most: usize) -> Result<Vec<Commit>> {
        let mut commits = Vec::new();
        let since = since.and_then(|since| self.split(since).ok());
        for (at, ((_, source), id)) in self.named().iter().zip(self.split(revision)?).enumerate() {
            let since = since.as_ref().map(|ids| ids[at]);
            commits.extend(source.log(id, since, if since.is_some() { most } else { 1 }).await?);
        }
        commits.truncate(most);
        Ok(commits)
    }

    /// Directory sources share one archive, so each is told of all the ids.
    pub async fn keep_only<'a>(&self, needed: impl Iterator<Item = &'a str>) -> Result<()> {
        let parts = needed.flat_map(|revision| revision.split(';')).filter_map(|part| part.rsplit('=').next());
        let ids: BTreeSet<String> = parts.map(str::to_owned).collect();
        try_join_all(self.named().iter().map(|(_, source)| source.keep_only(&ids))).await.map(drop)
    }

    pub async fn load(&self, revision: &str) -> Result<Channel> {
        let each = self.named().iter().zip(self.split(revision)?).map(|((name, source), id)| async move {
            Ok((
                name.clone(),
                source.load(id).await.map_err(|error| error.during(format_args!("config source {name}")))?,
            ))
        });
        try_join_all(each).await.map(Channel)
    }
}
