//! Installs add-ons side by side, each once those that it comes after are healthy.

use std::collections::BTreeSet;
use std::time::Duration;

use clm_core::inventory::{self, AddonStep};
use clm_core::manifest::Manifest;
use clm_render::addons::hooks;
use futures::stream::{FuturesUnordered, StreamExt};

use super::Addon;
use super::wait::Waiter;
use crate::TaskError;
use crate::ports::ClusterApi;
use crate::task::gather;
use crate::update::UpdateContext;
use crate::update::manifests::{self, Compared};

/// A custom resource has no status until its controller has seen it, and looks healthy meanwhile.
const FIRST_STATUS: Duration = Duration::from_secs(2);

pub struct Installer<'a> {
    pub update: &'a UpdateContext<'a>,
    pub api: &'a dyn ClusterApi,
    /// All that the channel has.
    pub definitions: &'a [Manifest],
    /// Comparisons that still hold. Any other object is compared in its turn.
    pub compared: &'a [Compared<'a>],
    /// The nodes are yet to be replaced. They may be why an add-on that has not changed is unhealthy.
    pub is_before_nodes: bool,
}

impl Installer<'_> {
    async fn run_hook(&self, waiter: Waiter<'_>, hook: &Manifest) -> Result<(), TaskError> {
        let is_deleted_at = |moment| hooks::is_deleted_at(hook, moment) && !inventory::is_protected(&hook.key());
        waiter.task.take_place().await?;
        if is_deleted_at("before-hook-creation") {
            waiter.delete_hook(hook).await?;
        }
        manifests::apply(waiter.task, self.api, &[hook], self.definitions).await?;
        if !hooks::is_task(hook) {
            return Ok(());
        }
        let result = waiter.await_health(&[hook]).await;
        if matches!(result, Err(TaskError::Failed(_))) && is_deleted_at("hook-failed") {
            waiter.delete_hook(hook).await?;
        }
        result
    }

    /// A later hook may need what an earlier one has made, so none is cleared away before all have run.
    async fn run_hooks(&self, waiter: Waiter<'_>, hooks: &[&Manifest]) -> Result<(), TaskError> {
        for hook in hooks {
            self.run_hook(waiter, hook).await?;
        }
        for hook in hooks.iter().rev() {
            if hooks::is_deleted_at(hook, "hook-succeeded") && !inventory::is_protected(&hook.key()) {
                waiter.delete_hook(hook).await?;
            }
        }
        Ok(())
    }

    async fn install(&self, addon: &Addon, is_after_change: bool) -> Result<bool, TaskError> {
        let update = self.update;
        let api = self.api;
        let task = self.update.task;
        let timeout = addon.timeout.unwrap_or(update.input.settings(None)?.roll.health_timeout);
        let waiter = Waiter { task, api, addon: &addon.name, timeout };
        let step = update.step_of(addon).await;
        // It has run if the add-on is done, and would run again each time that it is made.
        let is_due = |object: &&Manifest| step != AddonStep::Done || !object.deletes_itself();
        let objects: Vec<&Manifest> = addon.objects.iter().filter(is_due).collect();

        let mut has_changed =
            manifests::ensure_namespace(task, api, addon.bundle.namespace.as_deref(), &objects).await?;
        if step == AddonStep::Begun && !addon.hooks("pre").is_empty() {
            let first: Vec<_> = objects.iter().copied().filter(|it| it.is_namespace() || it.is_definition()).collect();
            manifests::apply(task, api, &first, self.definitions).await?;
            self.run_hooks(waiter, &addon.hooks("pre")).await?;
            update.note_step(addon, AddonStep::Prepared).await?;
            has_changed = true;
        }
        let known = if has_changed || is_after_change { &[] } else { self.compared };
        let compared = manifests::compare_anew(task, api, &objects, known).await?;
        let has_new_custom = compared.iter().any(|it| it.is_change() && !it.object.is_built_in());
        has_changed |= manifests::apply_compared(task, api, compared, self.definitions).await?;

        let is_left_to_later = self.is_before_nodes && (step == AddonStep::Done || update.request.is_rollback);
        if is_left_to_later {
            return Ok(has_changed);
        }
        if addon.waits {
            if has_new_custom {
                task.sleep(FIRST_STATUS).await?;
            }
            waiter.await_health(&objects).await?;
        }
        if step != AddonStep::Done {
            self.run_hooks(waiter, &addon.hooks("post")).await?;
            update.note_step(addon, AddonStep::Done).await?;
            task.stepped();
        }
        Ok(has_changed)
    }

    async fn install_named<'n>(&self, addon: &'n Addon, is_after_change: bool) -> (&'n str, Result<bool, TaskError>) {
        (&addon.name, self.install(addon, is_after_change).await)
    }

    /// One that fails holds back only those that come after it. True if any has changed the cluster.
    pub async fn install_all(&self, addons: &[&Addon]) -> Result<bool, TaskError> {
        let mut unfinished: BTreeSet<&str> = addons.iter().map(|addon| addon.name.as_str()).collect();
        let mut waiting = addons.to_vec();
        let mut running = FuturesUnordered::new();
        let mut results = Vec::new();
        loop {
            let is_after_change = results.contains(&Ok(true));
            let is_free = |addon: &mut &Addon| addon.after.iter().all(|name| !unfinished.contains(name.as_str()));
            for addon in waiting.extract_if(.., is_free) {
                running.push(self.install_named(addon, is_after_change));
            }
            let Some((name, result)) = running.next().await else { break };
            if result.is_ok() {
                unfinished.remove(name);
            }
            results.push(result);
        }
        Ok(gather(results)?.contains(&true))
    }
}
