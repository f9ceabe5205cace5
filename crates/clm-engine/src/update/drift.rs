//! Compares a cluster with the copy of its objects that its last update has left there, and repairs what differs.

use clm_core::drift::{DriftReport, DriftedObject};
use clm_core::inventory::{AddonStep, EntryState, Inventory};
use clm_core::manifest::Manifest;
use clm_core::{list_briefly, state};
use futures::{StreamExt, stream};

use super::addons::Bundle;
use super::{Provisioner, UpdateContext, UpdateRequest, manifests, prune, records};
use crate::ports::Drift;
use crate::{Task, TaskError};

const READS_AT_ONCE: usize = 8;

pub struct DriftCheck {
    pub report: DriftReport,
    /// [`Provisioner::sync`] has work to do: a repair that the channel asks for, or a first inventory.
    pub needs_sync: bool,
}

/// What the last update has applied.
struct Copies {
    inventory: Inventory,
    objects: Vec<Manifest>,
    /// Those that charts are installed in.
    namespaces: Vec<String>,
    /// They are those of the release that the controller has recorded.
    is_recorded: bool,
}

impl UpdateContext<'_> {
    /// `None` if a record is missing.
    async fn read_applied(&self, last: Option<&state::Applied>) -> Result<Option<Copies>, TaskError> {
        let inventory = self.inventory().await??;
        let records = self.records().await?;
        if !inventory.is_complete && !inventory.entries.is_empty() {
            return Err("an update has not finished there".to_owned().into());
        }
        let Some(mut objects) = records.read_copy::<Vec<Manifest>>(records::COMPONENTS, &inventory.components).await?
        else {
            return Ok(None);
        };
        let mut namespaces = Vec::new();
        for addon in &inventory.addons {
            let Some(bundle) = records.read_copy::<Bundle>(&records::of_addon(&addon.name), &addon.digest).await?
            else {
                return Ok(None);
            };
            objects.extend(bundle.objects);
            namespaces.extend(bundle.namespace);
        }
        objects.retain(|object| !object.deletes_itself());
        let objects = manifests::in_order(self.task, &objects).into_iter().cloned().collect();
        let is_recorded = inventory.revision == self.request.revision
            || last.is_some_and(|last| last.inventory == Some(inventory.digest()));
        Ok(Some(Copies { inventory, objects, namespaces, is_recorded }))
    }

    /// With the manifests that would repair it. The server's words could quote a secret, and are left out.
    async fn find_drift(&self, applied: &Copies) -> Result<(DriftReport, Vec<Manifest>), TaskError> {
        let api = self.api().await?;
        let checks: Vec<_> = applied.objects.iter().map(|object| api.drift(object)).collect();
        let results: Vec<_> = self.task.abortable(stream::iter(checks).buffered(READS_AT_ONCE).collect()).await?;
        let mut found = Vec::new();
        let mut repairs = Vec::new();
        let mut unchecked = Vec::new();
        for (object, result) in applied.objects.iter().zip(results) {
            match result {
                Ok(Some(Drift { state, detail, repair })) => {
                    found.push(DriftedObject { object: object.key().to_string(), state, detail });
                    repairs.extend(repair);
                }
                Ok(None) => {}
                Err(_) => unchecked.push(object),
            }
        }
        for entry in applied.inventory.entries.iter().filter(|entry| entry.state != EntryState::Wanted) {
            let live = self.task.abortable(api.live_object(&entry.api_version, &entry.key)).await?;
            if !matches!(live, Ok(None)) {
                found.push(prune::left_behind(entry));
            }
        }
        let mut report = DriftReport::new(found, self.task.clock.now());
        report.error =
            (!unchecked.is_empty()).then(|| format!("cannot check {}; `clm plan` tells why", list_briefly(unchecked)));
        // Someone has run `clm provision` there, or another tool has updated it.
        if !applied.is_recorded {
            report.held = Some(format!("its objects are those of revision {:.12}", applied.inventory.revision));
            repairs.clear();
        }
        Ok((report, repairs))
    }

    /// Gives the objects that it has repaired, and those that it could not.
    async fn repair(&self, applied: &Copies, repairs: &[Manifest]) -> Result<[Vec<String>; 2], TaskError> {
        let task = self.task;
        let api = self.api().await?.as_ref();
        let all: Vec<&Manifest> = applied.objects.iter().collect();
        for namespace in &applied.namespaces {
            manifests::ensure_namespace(task, api, Some(namespace), &all).await?;
        }
        let definitions: Vec<Manifest> = applied.objects.iter().filter(|it| it.is_definition()).cloned().collect();
        let mut repaired = Vec::new();
        let mut failed = Vec::new();
        for object in repairs {
            match manifests::apply(task, api, &[object], &definitions).await {
                Ok(_) => repaired.push(object.key().to_string()),
                Err(TaskError::Failed(_)) => failed.push(object.key().to_string()),
                Err(TaskError::Cancelled) => return Err(TaskError::Cancelled),
            }
        }
        Ok([repaired, failed])
    }
}

impl Provisioner {
    /// `last` is `None` for a cluster that no update of this controller has been to.
    async fn reach<'a>(
        &'a self,
        task: &'a Task,
        request: &'a UpdateRequest,
        last: Option<&state::Applied>,
    ) -> Result<UpdateContext<'a>, TaskError> {
        let update = match last {
            Some(last) => self.without_channel(task, request, last.context.as_deref()).await?,
            None => self.without_rendering(task, request).await?,
        };
        task.abortable(update.api().await?.ping())
            .await?
            .map_err(|error| error.during("cannot reach the API server"))?;
        Ok(update)
    }

    /// It renders nothing, and writes nothing.
    pub async fn check_drift(
        &self,
        task: &Task,
        request: &UpdateRequest,
        last: Option<&state::Applied>,
    ) -> Result<DriftCheck, TaskError> {
        let update = self.reach(task, request, last).await?;
        let Some(applied) = update.read_applied(last).await? else {
            let error = Some("it has no inventory yet, so it is not checked for drift".to_owned());
            return Ok(DriftCheck { report: DriftReport { error, ..DriftReport::default() }, needs_sync: true });
        };
        let (report, repairs) = update.find_drift(&applied).await?;
        Ok(DriftCheck { report, needs_sync: applied.inventory.repairs_drift && !repairs.is_empty() })
    }

    /// For a cluster that got its release with no inventory, or has lost that. It changes none of the objects.
    async fn take_inventory(&self, task: &Task, request: &UpdateRequest) -> Result<(), TaskError> {
        let (update, rendering) = self.prepare(task, request).await?;
        let contents = update.contents(&rendering, Some(update.api().await?.as_ref())).await?;
        update.inventory().await??;
        update.change_inventory(|inventory| inventory.components.clear()).await?;
        update.enter_objects(&contents, true, &Vec::from_iter(&contents.addons), &[]).await?;
        for addon in &contents.addons {
            update.note_step(addon, AddonStep::Done).await?;
        }
        update.complete_inventory(&contents).await
    }

    /// Repairs drift if the channel asks for that, or `is_ordered`. It runs no hook.
    pub async fn sync(
        &self,
        task: &Task,
        request: &UpdateRequest,
        last: Option<&state::Applied>,
        is_ordered: bool,
    ) -> Result<DriftReport, TaskError> {
        let mut update = self.reach(task, request, last).await?;
        let mut applied = update.read_applied(last).await?;
        if applied.is_none() {
            self.take_inventory(task, request).await.map_err(|error| task.masked(error))?;
            update = self.reach(task, request, last).await?;
            applied = update.read_applied(last).await?;
        }
        let applied = applied.ok_or("clm may not write its inventory there, as Secrets in kube-system".to_owned())?;
        let (report, repairs) = update.find_drift(&applied).await?;
        if repairs.is_empty() || !is_ordered && !applied.inventory.repairs_drift {
            return Ok(report);
        }
        let [repaired, failed] = update.repair(&applied, &repairs).await?;
        let (report, _) = update.find_drift(&applied).await?;
        let failure =
            (!failed.is_empty()).then(|| format!("cannot repair {}; `clm plan` tells why", list_briefly(failed)));
        Ok(DriftReport { repaired, error: failure.or(report.error.clone()), ..report })
    }
}
