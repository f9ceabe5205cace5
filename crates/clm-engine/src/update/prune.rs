//! Deletes what has left the channel, and what the releases that a rollback undoes have added.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use clm_core::drift::{DriftState, DriftedObject};
use clm_core::inventory::{self, EntryState, Fate, InventoryEntry, Position, Pruning, ReleaseRef};
use clm_core::list_briefly;
use clm_core::manifest::{Deletion, Manifest, ObjectKey, Propagation};

use super::UpdateContext;
use super::contents::Contents;
use crate::ports::{self, Kind, Object};
use crate::{TaskError, go_clm};

/// An object that has left the channel.
pub struct Departure {
    pub entry: InventoryEntry,
    /// `None` if it is gone from the cluster too.
    pub live: Option<Manifest>,
    pub fate: Fate,
}

/// A line for each reason to keep objects.
pub fn describe_kept(departures: &[Departure]) -> Vec<String> {
    let mut by_reason = BTreeMap::<&str, Vec<String>>::new();
    for Departure { entry, fate, .. } in departures {
        if let Fate::Keep(reason) = fate {
            by_reason.entry(reason).or_default().push(entry.key.to_string());
        }
    }
    by_reason
        .into_iter()
        .map(|(reason, objects)| format!("left behind, since {reason}: {}", list_briefly(objects)))
        .collect()
}

pub fn left_behind(entry: &InventoryEntry) -> DriftedObject {
    let detail = "has left the channel, and is still there".to_owned();
    DriftedObject { object: entry.key.to_string(), state: DriftState::LeftBehind, detail }
}

impl UpdateContext<'_> {
    async fn position(&self, added_by: &ReleaseRef) -> ports::Result<Position> {
        let target = self.release();
        let descends = async |revision: &str, ancestor: &str| match self.sources.descends_from(revision, ancestor).await
        {
            // The source no longer has one of them.
            Err(error) if error.kind == Kind::Permanent => Ok(false),
            answer => answer,
        };
        Ok(if descends(&target.revision, &added_by.revision).await? {
            if added_by.edited > target.edited { Position::Later } else { Position::Earlier }
        } else if descends(&added_by.revision, &target.revision).await? {
            Position::Later
        } else {
            Position::Aside
        })
    }

    /// For a rollback. What restricts other objects goes at once, since it may be what has broken the cluster, and may
    /// stand in the rollback's way. The rest goes once the objects that it has replaced are back.
    pub(crate) async fn begin_undoing(&self, contents: &Contents) -> Result<(), TaskError> {
        let (Ok(inventory), wanted) = (self.inventory().await?, contents.keys()) else { return Ok(()) };
        let unwanted = inventory.entries.iter().filter(|entry| !wanted.contains(&entry.key));
        let releases: BTreeSet<&ReleaseRef> = unwanted.map(|entry| &entry.added_by).collect();
        let mut positions = BTreeMap::new();
        for release in releases {
            positions.insert(
                release.clone(),
                self.task.read("read the channel's history", || self.position(release)).await?,
            );
        }
        self.change_inventory(|inventory| inventory.undo(&wanted, &positions)).await?;
        let mut departures = self.departures(contents).await?;
        departures.retain(|it| it.entry.state == EntryState::Undone && inventory::is_restriction(&it.entry.key));
        self.carry_out(&departures).await
    }

    /// In the order in which they are to be deleted. It changes nothing.
    pub(super) async fn departures(&self, contents: &Contents) -> Result<Vec<Departure>, TaskError> {
        let Ok(inventory) = self.inventory().await? else { return Ok(Vec::new()) };
        let mut wanted = contents.keys();
        let departed = inventory.departed(&wanted, &Vec::from_iter(contents.addons.iter().map(|it| it.name.as_str())));
        if departed.is_empty() {
            return Ok(Vec::new());
        }
        let records = self.records().await?;
        let neighbours = records.read_neighbours().await?.into_iter().flat_map(|inventory| inventory.entries);
        wanted.extend(neighbours.filter(|entry| entry.state == EntryState::Wanted).map(|entry| entry.key));
        wanted.extend(contents.pool_objects.iter().cloned());
        let empty_addons = contents.addons.iter().filter(|addon| addon.objects.is_empty());
        let pruning = Pruning {
            is_on: contents.prunes,
            is_channel_empty: contents.objects.is_empty(),
            empty_addons: empty_addons.map(|addon| addon.name.clone()).collect(),
            wanted,
        };
        let mut departures = Vec::new();
        for entry in departed {
            let read = || records.api.live_object(&entry.api_version, &entry.key);
            let (fate, live) = match self.task.ask(format!("read {}", entry.key), read).await? {
                Ok(Some(live)) => (pruning.fate(&entry, &live), Some(live.manifest)),
                Ok(None) => (Fate::Forget, None),
                Err(error) => (Fate::Keep(format!("it cannot be read ({error})")), None),
            };
            departures.push(Departure { entry, live, fate });
        }
        let staying = departures.iter().filter(|it| it.fate != Fate::Delete && it.live.is_some());
        let staying: Vec<ObjectKey> = staying.map(|it| it.entry.key.clone()).collect();
        for Departure { live, fate, .. } in departures.iter_mut().filter(|it| it.fate == Fate::Delete) {
            let lost =
                |live: &Manifest| pruning.wanted.iter().chain(&staying).find(|key| inventory::takes_along(live, key));
            if let Some(key) = live.as_ref().and_then(lost) {
                *fate = Fate::Keep(format!("{key} would be deleted with it"));
            }
        }
        // A custom resource goes while its controller still runs, and a webhook before the pods that serve it.
        let order = |live: &Manifest| (live.is_built_in(), Reverse(live.rank()));
        departures.sort_by_key(|departure| departure.live.as_ref().map(order));
        Ok(departures)
    }

    async fn delete_departed(&self, live: &Manifest) -> Result<(), TaskError> {
        let task = self.task;
        let api = self.api().await?;
        let object = Object::from(live);
        let how = Deletion { propagation_policy: Some(Propagation::Background), ..Deletion::default() };
        task.take_place().await?;
        if live.is_namespace() {
            let consent = go_clm::consent_to_deletion(&object.name, task.clock.now());
            task.write(format!("delete {live}"), || api.patch(&object, &consent)).await?;
        }
        task.write(format!("delete {live}"), || api.delete(&object, &how)).await?;
        task.did(format_args!("deleted {live}, which has left the channel"));
        Ok(())
    }

    async fn carry_out(&self, departures: &[Departure]) -> Result<(), TaskError> {
        for Departure { entry, live, fate } in departures {
            match (fate, live) {
                (Fate::Delete, Some(live)) => self.delete_departed(live).await?,
                (Fate::Forget, Some(live)) if entry.state == EntryState::Undone && entry.is_adopted => self.task.warn(
                    format_args!("{live} was there before the undone release changed it, and stays as it is now"),
                ),
                _ => {}
            }
        }
        let fates: BTreeMap<_, _> = departures.iter().map(|it| (&it.entry.key, &it.fate)).collect();
        self.change_inventory(|inventory| {
            inventory.entries.retain_mut(|entry| match fates.get(&entry.key) {
                Some(Fate::Keep(_)) if entry.state == EntryState::Wanted => {
                    entry.state = EntryState::LeftBehind;
                    true
                }
                Some(Fate::Keep(_)) | None => true,
                Some(Fate::Delete | Fate::Forget) => false,
            });
        })
        .await
    }

    /// Once every object is applied, and every add-on healthy. Gives what is left behind.
    pub(super) async fn prune(&self, contents: &Contents) -> Result<Vec<DriftedObject>, TaskError> {
        let departures = self.departures(contents).await?;
        self.carry_out(&departures).await?;
        describe_kept(&departures).into_iter().for_each(|line| self.task.warn(line));
        self.complete_inventory(contents).await?;
        Ok(departures.iter().filter(|it| matches!(it.fate, Fate::Keep(_))).map(|it| left_behind(&it.entry)).collect())
    }
}
