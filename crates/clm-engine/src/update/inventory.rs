//! Keeps the cluster's inventory during an update. An object is entered before it is applied, so none is ever missed.

use std::collections::{BTreeMap, BTreeSet};

use clm_core::inventory::{AddonRecord, AddonStep, Arrival, Inventory, ReleaseRef};
use clm_core::manifest::{Manifest, ObjectKey};

use super::UpdateContext;
use super::addons::Addon;
use super::contents::Contents;
use super::manifests::Compared;
use super::records::{self, Encoded, InClusterRecords};
use crate::TaskError;
use crate::ports::{Code, Difference, Error};

/// The inventory as the cluster has it.
#[derive(Default)]
pub(super) enum KeptInventory {
    #[default]
    Unread,
    Read(Inventory),
    /// Credentials that were cut to a channel's needs may lack the right to Secrets.
    Forbidden(Error),
}

impl UpdateContext<'_> {
    pub(super) async fn records(&self) -> Result<InClusterRecords<'_>, TaskError> {
        Ok(InClusterRecords { task: self.task, api: self.api().await?.as_ref(), cluster: &self.cluster().id })
    }

    pub(super) fn release(&self) -> ReleaseRef {
        ReleaseRef { revision: self.request.revision.clone(), edited: self.request.edited }
    }

    /// The inner error says that the credentials allow none.
    pub(super) async fn inventory(&self) -> Result<Result<Inventory, Error>, TaskError> {
        let mut kept = self.inventory.lock().await;
        if matches!(*kept, KeptInventory::Unread) {
            *kept = match self.records().await?.read_inventory().await {
                Err(TaskError::Failed(error)) if error.code == Code::Forbidden => KeptInventory::Forbidden(error),
                found => KeptInventory::Read(found?.unwrap_or_default()),
            };
        }
        Ok(match &*kept {
            KeptInventory::Read(inventory) => Ok(inventory.clone()),
            KeptInventory::Forbidden(error) => Err(error.clone()),
            KeptInventory::Unread => Ok(Inventory::default()),
        })
    }

    pub(super) async fn inventory_for_addons(&self) -> Result<Inventory, TaskError> {
        Ok(self.inventory().await?.map_err(|error| error.during("add-ons need an inventory"))?)
    }

    /// It writes only if something has changed.
    pub(super) async fn change_inventory(&self, edit: impl FnOnce(&mut Inventory) + Send) -> Result<(), TaskError> {
        let mut kept = self.inventory.lock().await;
        let KeptInventory::Read(present) = &mut *kept else { return Ok(()) };
        let mut changed = present.clone();
        edit(&mut changed);
        if changed != *present {
            self.records().await?.write_inventory(&changed).await?;
            *present = changed;
        }
        Ok(())
    }

    /// `None` if this update has not read it.
    pub(super) async fn inventory_digest(&self) -> Option<String> {
        let KeptInventory::Read(inventory) = &*self.inventory.lock().await else { return None };
        Some(inventory.digest())
    }

    pub(super) async fn step_of(&self, addon: &Addon) -> AddonStep {
        let KeptInventory::Read(inventory) = &*self.inventory.lock().await else { return AddonStep::Begun };
        let record = inventory.addon(&addon.name).filter(|record| record.source == addon.bundle.source);
        record.map_or(AddonStep::Begun, |record| record.step)
    }

    pub(super) async fn note_step(&self, addon: &Addon, step: AddonStep) -> Result<(), TaskError> {
        self.change_inventory(|inventory| {
            inventory.addons.iter_mut().filter(|it| it.name == addon.name).for_each(|it| it.step = step);
        })
        .await
    }

    /// Of the objects that the inventory lacks, those that the cluster has all the same.
    async fn already_there(
        &self,
        arrivals: &[Arrival<'_>],
        inventory: &Inventory,
        compared: &[Compared<'_>],
    ) -> Result<BTreeSet<ObjectKey>, TaskError> {
        let api = self.api().await?;
        let mut found = BTreeSet::new();
        let known: BTreeSet<&ObjectKey> = inventory.entries.iter().map(|entry| &entry.key).collect();
        let differences: BTreeMap<_, _> = compared.iter().map(|it| (it.object.key(), it.difference())).collect();
        for Arrival { manifest, .. } in arrivals {
            let key = manifest.key();
            let read = || api.live_object(manifest.api_version(), &key);
            let is_there = match differences.get(&key).copied().flatten() {
                _ if known.contains(&key) => false,
                Some(difference) => !matches!(difference, Difference::Absent | Difference::Terminating),
                None => self.task.read(format!("read {manifest}"), read).await?.is_some(),
            };
            if is_there {
                found.insert(key);
            }
        }
        Ok(found)
    }

    /// Stores a copy of the add-on's objects, unless the cluster has it.
    async fn store_addon(&self, addon: &Addon, inventory: &Inventory) -> Result<AddonRecord, TaskError> {
        let before = inventory.addon(&addon.name);
        let digest = match addon.stored_digest.clone() {
            Some(digest) => digest,
            None => {
                let Encoded { bytes, digest } = records::encode(&addon.bundle)?;
                self.records().await?.write(&records::of_addon(&addon.name), &bytes).await?;
                digest
            }
        };
        let source = addon.bundle.source.clone();
        let first_step = if addon.is_installed_by_helm { AddonStep::Done } else { AddonStep::Begun };
        let step = before.filter(|record| record.source == source).map_or(first_step, |record| record.step);
        Ok(AddonRecord { name: addon.name.clone(), source, digest, is_upgrade: addon.is_upgrade, step })
    }

    async fn write_entries(
        &self,
        components: Option<&[Manifest]>,
        addons: &[&Addon],
        compared: &[Compared<'_>],
    ) -> Result<(), TaskError> {
        let inventory = self.inventory().await??;
        let mut arrivals = Vec::new();
        for manifest in components.unwrap_or_default() {
            arrivals.push(Arrival { manifest, addon: None, is_hook: false, exists: false, holds_secret: false });
        }
        let mut addon_records = Vec::new();
        for addon in addons {
            let record = self.store_addon(addon, &inventory).await?;
            let hooks = if record.step == AddonStep::Done {
                Vec::new()
            } else {
                [addon.hooks("pre"), addon.hooks("post")].concat()
            };
            for (objects, is_hook) in [(hooks, true), (addon.objects.iter().collect(), false)] {
                for manifest in objects {
                    arrivals.push(Arrival {
                        manifest,
                        addon: Some(&addon.name),
                        is_hook,
                        exists: false,
                        holds_secret: false,
                    });
                }
            }
            addon_records.push(record);
        }
        let mut components_digest = inventory.components.clone();
        if let Some(Encoded { bytes, digest }) = components.as_ref().map(records::encode).transpose()? {
            if digest != components_digest {
                self.records().await?.write(records::COMPONENTS, &bytes).await?;
            }
            components_digest = digest;
        }
        let present = self.already_there(&arrivals, &inventory, compared).await?;
        for arrival in &mut arrivals {
            arrival.exists = present.contains(&arrival.manifest.key());
            arrival.holds_secret = self.task.has_secrets() && {
                let text = arrival.manifest.object().to_string();
                self.task.has_secret_in(&text)
            };
        }
        self.change_inventory(|changed| {
            changed.components = components_digest;
            for record in addon_records {
                match changed.addons.iter_mut().find(|it| it.name == record.name) {
                    Some(place) => *place = record,
                    None => changed.addons.push(record),
                }
            }
            changed.enter(arrivals, &self.release());
            changed.is_complete &= *changed == inventory;
        })
        .await
    }

    /// Enters the objects of these add-ons, and with `has_components` those of the components.
    pub(super) async fn enter_objects(
        &self,
        contents: &Contents,
        has_components: bool,
        addons: &[&Addon],
        compared: &[Compared<'_>],
    ) -> Result<(), TaskError> {
        match self.write_entries(has_components.then_some(&contents.components), addons, compared).await {
            Err(TaskError::Failed(error))
                if error.code == Code::Forbidden && contents.addons.is_empty() && !contents.prunes =>
            {
                self.task.warn(format_args!(
                    "with no inventory, no rollback deletes an object, and drift goes unseen: {error}"
                ));
                *self.inventory.lock().await = KeptInventory::Forbidden(error);
                Ok(())
            }
            result => result,
        }
    }

    /// All the objects are in. The copies of add-ons that have left the channel go.
    pub(super) async fn complete_inventory(&self, contents: &Contents) -> Result<(), TaskError> {
        let Ok(inventory) = self.inventory().await? else { return Ok(()) };
        let position = |name: &str| contents.addons.iter().position(|addon| addon.name == name);
        for gone in inventory.addons.iter().filter(|record| position(&record.name).is_none()) {
            self.records().await?.delete(&records::of_addon(&gone.name)).await?;
        }
        self.change_inventory(|inventory| {
            let before = inventory.clone();
            inventory.addons.retain(|record| position(&record.name).is_some());
            inventory.addons.sort_by_key(|record| position(&record.name));
            inventory.repairs_drift = contents.repairs_drift;
            inventory.is_complete = true;
            // A commit that changes nothing for the cluster writes nothing.
            if *inventory != before {
                inventory.revision.clone_from(&self.request.revision);
            }
        })
        .await
    }
}
