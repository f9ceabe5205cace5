//! The phase `manifests` of an update: deletions, components, add-ons, and pruning.

use std::collections::BTreeSet;

use clm_core::drift::DriftedObject;
use clm_core::manifest::Manifest;
use clm_render::StackDeletion;

use super::{Compared, apply, apply_compared, compare_anew, delete, ensure_namespace};
use crate::TaskError;
use crate::ports::ClusterApi;
use crate::status::Phase;
use crate::update::UpdateContext;
use crate::update::addons::Installer;
use crate::update::contents::Contents;

impl UpdateContext<'_> {
    /// Makes the add-ons' namespaces that these other objects are in. True if it has changed any.
    async fn apply_shared_namespaces(
        &self,
        api: &dyn ClusterApi,
        contents: &Contents,
        users: &[&[Manifest]],
    ) -> Result<bool, TaskError> {
        let mut needed = BTreeSet::new();
        for objects in users {
            let is_own = |name: &&str| objects.iter().any(|object| object.is_namespace() && object.name() == *name);
            let names: BTreeSet<&str> = objects.iter().filter_map(Manifest::namespace).collect();
            needed.extend(names.into_iter().filter(|name| !is_own(name)));
        }
        let declared: Vec<&Manifest> =
            contents.objects.iter().filter(|object| object.is_namespace() && needed.contains(object.name())).collect();
        let mut has_changed = apply(self.task, api, &declared, &[]).await?;
        // A chart makes its own, unless others need that first.
        let of_components: BTreeSet<&str> = contents.components.iter().filter_map(Manifest::namespace).collect();
        for addon in &contents.addons {
            let is_shared = |name: &&str| {
                let mut others = contents.addons.iter().filter(|other| other.bundle.namespace.is_none());
                of_components.contains(name)
                    || others.any(|it| it.objects.iter().any(|it| it.namespace() == Some(name)))
            };
            let name = addon.bundle.namespace.as_deref().filter(|name| needed.contains(name)).filter(is_shared);
            has_changed |= ensure_namespace(self.task, api, name, &declared).await?;
        }
        Ok(has_changed)
    }

    /// The add-ons that have `before_nodes`. With `checks_all`, the server first tries out the other objects too.
    pub(crate) async fn apply_before_nodes(&self, contents: &Contents, checks_all: bool) -> Result<(), TaskError> {
        let addons = contents.addons_before_nodes();
        if addons.is_empty() {
            return Ok(());
        }
        let task = self.task;
        let api = self.ready_api().await?.as_ref();
        task.checkpoint().await?;
        task.enter(Phase::Manifests);
        let mut objects: Vec<&Manifest> = contents.objects.iter().collect();
        if !checks_all {
            objects.retain(|object| addons.iter().any(|addon| addon.objects.contains(object)));
        }
        let compared = self.check_objects(contents, &objects).await?;
        self.enter_objects(contents, false, &addons, &compared).await?;
        let users: Vec<&[Manifest]> = addons.iter().map(|addon| &addon.objects[..]).collect();
        self.apply_shared_namespaces(api, contents, &users).await?;
        let installer =
            Installer { update: self, api, definitions: &contents.definitions, compared: &[], is_before_nodes: true };
        installer.install_all(&addons).await.map(drop)
    }

    /// Up to the components. `checked` is what [`Self::check_manifests`] has given, if nothing has happened since.
    /// Gives the comparisons that still hold.
    pub(crate) async fn apply_components<'c>(
        &self,
        contents: &'c Contents,
        checked: Option<Vec<Compared<'c>>>,
    ) -> Result<Vec<Compared<'c>>, TaskError> {
        let task = self.task;
        let api = self.ready_api().await?.as_ref();
        task.checkpoint().await?;
        task.enter(Phase::Manifests);
        let mut compared = match checked {
            Some(compared) => compared,
            None => self.check_manifests(contents).await?,
        };
        self.enter_objects(contents, true, &Vec::from_iter(&contents.addons), &compared).await?;
        let mut has_changed = delete(task, api, &contents.deletions.pre_apply).await? > 0;
        self.delete_listed_stacks(&contents.stack_deletions.pre_apply).await?;
        if !contents.addons.is_empty() {
            let mut users: Vec<&[Manifest]> = contents.addons.iter().map(|addon| &addon.objects[..]).collect();
            users.push(&contents.components);
            has_changed |= self.apply_shared_namespaces(api, contents, &users).await?;
        }
        if has_changed {
            compared.clear();
        }
        let objects: Vec<&Manifest> = contents.components.iter().filter(|it| !contents.needs_addon(it)).collect();
        if apply_compared(task, api, compare_anew(task, api, &objects, &compared).await?, &contents.definitions).await?
        {
            compared.clear();
        }
        Ok(compared)
    }

    /// The rest, from the add-ons on. Gives what is left behind.
    pub(crate) async fn apply_addons(
        &self,
        contents: &Contents,
        compared: &[Compared<'_>],
    ) -> Result<Vec<DriftedObject>, TaskError> {
        let task = self.task;
        let api = self.api().await?.as_ref();
        let definitions = &contents.definitions;
        let installer = Installer { update: self, api, definitions, compared, is_before_nodes: false };
        installer.install_all(&Vec::from_iter(&contents.addons)).await?;
        let last: Vec<&Manifest> = contents.components.iter().filter(|it| contents.needs_addon(it)).collect();
        apply(task, api, &last, definitions).await?;
        delete(task, api, &contents.deletions.post_apply).await?;
        self.delete_listed_stacks(&contents.stack_deletions.post_apply).await?;
        self.prune(contents).await
    }

    /// For a roll that is blocked. It is done once, and true then. If it fails, their own turn will tell.
    pub(crate) async fn apply_manifests_ahead(&self) -> Result<bool, TaskError> {
        let Some(contents) = crate::lock(&self.manifests_ahead).take() else { return Ok(false) };
        let task = self.task;
        let phase = self.task.progress.with(|progress| progress.phase);
        if task.wind_down.is_cancelled() {
            return Ok(false);
        }
        tracing::info!("the manifests go ahead of the blocked roll");
        let work = async { self.apply_addons(&contents, &self.apply_components(&contents, None).await?).await };
        if let Err(TaskError::Failed(error)) = Box::pin(work).await {
            task.warn(format_args!("the manifests cannot go ahead of the blocked roll: {error}"));
        }
        task.enter(phase);
        task.check().map(|()| true)
    }

    async fn delete_listed_stacks(&self, deletions: &[StackDeletion]) -> Result<(), TaskError> {
        match self.infrastructure() {
            Some(infrastructure) => infrastructure.delete_listed_stacks(deletions).await,
            None => Ok(()),
        }
    }
}
