//! Applies and deletes Kubernetes objects.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clm_core::list_briefly;
use clm_core::manifest::{Deletion, Manifest};
use clm_core::waiting::Reason;
use clm_render::{Component, Rendering, StackDeletion};
use futures::{StreamExt, TryStreamExt, stream};

use super::UpdateContext;
use crate::ports::{ClusterApi, Difference, Served};
use crate::status::Phase;
use crate::{Task, TaskError, go_clm};

const READS_AT_ONCE: usize = 16;
const DEFINITION_TIMEOUT: Duration = Duration::from_secs(2 * 60);

/// Namespaces, then definitions, then the rest as the channel has them. Of an object that stands twice, the last counts.
pub fn in_order<'a>(task: &Task, components: &'a [Component]) -> Vec<&'a Manifest> {
    let (mut seen, mut objects) = (BTreeMap::new(), Vec::<&Manifest>::new());
    for object in components.iter().flat_map(|component| &component.objects) {
        let group = object.api_version().split_once('/').map_or("", |(group, _)| group);
        let at = *seen
            .entry((group, object.kind(), object.namespace().unwrap_or("default"), object.name()))
            .or_insert(objects.len());
        match objects.get_mut(at) {
            Some(earlier) if earlier.object() == object.object() => {}
            Some(earlier) => task.warn(format_args!(
                "{}: {object} replaces the one at {}",
                object.origin,
                std::mem::replace(earlier, object).origin
            )),
            None => objects.push(object),
        }
    }
    objects.sort_by_key(|object| (!object.is_namespace(), !object.is_definition()));
    objects
}

/// Looks at all of them at once. One that cannot be compared counts as changed, and its turn will tell why.
pub async fn differences(
    task: &Task,
    api: &dyn ClusterApi,
    objects: &[&Manifest],
) -> Result<Vec<Option<Difference>>, TaskError> {
    let looks: Vec<_> = objects.iter().map(|object| api.compare(object)).collect();
    task.abortable(stream::iter(looks).buffered(READS_AT_ONCE).collect::<Vec<_>>())
        .await
        .map(|found| found.into_iter().map(Result::ok).collect())
}

pub async fn apply(task: &Task, api: &dyn ClusterApi, components: &[Component]) -> Result<(), TaskError> {
    let objects = in_order(task, components);
    // A definition's defaults change what its objects come to, so those are compared only after it is in.
    let (early, rest) =
        objects.split_at(objects.partition_point(|object| object.is_namespace() || object.is_definition()));
    for batch in [early, rest] {
        let found = differences(task, api, batch).await?;
        for (object, difference) in
            batch.iter().zip(found).filter(|(_, difference)| *difference != Some(Difference::None))
        {
            if let Some(definition) = early.iter().find(|definition| definition.defines(object)) {
                await_definition(task, api, definition, object).await?;
            }
            task.take_place().await?;
            let what = format!("apply {object} from {}", object.origin);
            if matches!(difference, Some(Difference::Foreign) | None) {
                task.write(&what, || api.take_over(object)).await?;
            }
            for warning in task.write(&what, || api.apply(object)).await? {
                task.warn(format_args!("{}: {object}: {warning}", object.origin));
            }
            task.did(format_args!("applied {object}"));
        }
    }
    Ok(())
}

pub async fn await_definition(
    task: &Task,
    api: &dyn ClusterApi,
    definition: &Manifest,
    object: &Manifest,
) -> Result<(), TaskError> {
    let versions = definition.object().pointer("/spec/versions").and_then(|versions| versions.as_array());
    let is_wanted = |version: &serde_json::Value| {
        version["served"] == true && version["name"].as_str() == object.api_version().rsplit('/').next()
    };
    if !versions.is_some_and(|versions| versions.iter().any(is_wanted)) {
        return Err(format!("{}: {definition} does not serve {}", object.origin, object.api_version()).into());
    }
    let look = || async {
        if matches!(
            task.read("discover the API", || api.serves(object.api_version(), object.kind())).await?,
            Served::Yes { .. }
        ) {
            return Ok(Ok(()));
        }
        let lack = task.read(format!("read {definition}"), || api.lack(definition)).await?;
        Ok(Err(format!("{definition} {}", lack.as_ref().map_or("is not served yet", |lack| &lack.detail))))
    };
    task.until(Reason::Definition, DEFINITION_TIMEOUT, look).await
}

pub async fn delete(task: &Task, api: &dyn ClusterApi, deletions: &[Deletion]) -> Result<(), TaskError> {
    for deletion in deletions {
        let Some(objects) = task.read(format!("find what {} deletes", deletion.origin), || api.find(deletion)).await?
        else {
            task.warn(format_args!(
                "{}: the cluster has no kind {:?}, so there is nothing to delete",
                deletion.origin, deletion.kind
            ));
            continue;
        };
        for object in objects {
            let name = format!(
                "{} {}{}",
                object.kind,
                object.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default(),
                object.name
            );
            task.take_place().await?;
            let what = format!("delete {name} for {}", deletion.origin);
            if deletion.kind == "Namespace" {
                let consent = go_clm::consent_to_deletion(&object.name, task.clock.now());
                task.write(&what, || api.patch(&object, &consent)).await?;
            }
            task.write(&what, || api.delete(&object, deletion)).await?;
            task.did(format_args!("deleted {name}"));
        }
    }
    Ok(())
}

/// Sorts as Kubernetes does: `v1alpha1`, `v1beta1`, `v1`, `v2beta1`, `v2`.
fn maturity(version: &str) -> (u32, u32, u32) {
    let version = version.trim_start_matches('v');
    let staged =
        [(0, "alpha"), (1, "beta")].into_iter().find_map(|(stage, word)| Some((stage, version.split_once(word)?)));
    let (stage, (major, minor)) = staged.unwrap_or((2, (version, "")));
    (major.parse().unwrap_or_default(), stage, minor.parse().unwrap_or_default())
}

impl UpdateContext<'_> {
    pub(super) async fn apply_manifests(&self, rendering: &Rendering) -> Result<(), TaskError> {
        let (task, api) = (self.task, self.ready_api().await?.as_ref());
        task.checkpoint().await?;
        task.enter(Phase::Manifests);
        delete(task, api, &rendering.deletions.pre_apply).await?;
        self.delete_listed_stacks(&rendering.stack_deletions.pre_apply).await?;
        apply(task, api, &rendering.components).await?;
        delete(task, api, &rendering.deletions.post_apply).await?;
        self.delete_listed_stacks(&rendering.stack_deletions.post_apply).await
    }

    /// For a roll that is blocked. It is done once, and true then. If it fails, their own turn will tell.
    pub(crate) async fn apply_manifests_ahead(&self) -> Result<bool, TaskError> {
        let Some(rendering) = crate::lock(&self.manifests_ahead).take() else { return Ok(false) };
        let (task, phase) = (self.task, self.task.progress.with(|progress| progress.phase));
        if task.wind_down.is_cancelled() {
            return Ok(false);
        }
        tracing::info!("the manifests go ahead of the blocked roll");
        if let Err(TaskError::Failed(error)) = self.apply_manifests(&rendering).await {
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

    /// Finds API versions that are gone before anything changes. One that is merely too new may come with this update.
    pub(super) async fn check_api_versions(&self, rendering: &Rendering) -> Result<(), TaskError> {
        let task = self.task;
        if self.is_new() && self.cluster().is_on_aws() {
            return Ok(());
        }
        let api = self.api().await?;
        if let Err(error) = task.abortable(task.await_answer(api.ping())).await? {
            if error.kind == crate::ports::Kind::Permanent {
                return Err(error.during("cannot use the API server").into());
            }
            task.leave_place(&error);
            task.warn(format_args!(
                "the manifests are not checked beforehand, since the API server is not ready: {error}"
            ));
            return Ok(());
        }
        let deletions = rendering.deletions.pre_apply.iter().chain(&rendering.deletions.post_apply);
        for deletion in deletions.filter(|deletion| deletion.name.is_empty() || deletion.namespace.is_empty()) {
            task.read(format!("find what {} deletes", deletion.origin), || api.find(deletion)).await?;
        }
        let (objects, mut seen) = (in_order(task, &rendering.components), BTreeSet::new());
        let kinds = objects.iter().filter(|object| seen.insert((object.api_version(), object.kind())));
        let kinds: Vec<_> = kinds.filter(|object| !objects.iter().any(|other| other.defines(object))).collect();
        let looks: Vec<_> = kinds
            .iter()
            .map(|object| task.read("discover the API", || api.serves(object.api_version(), object.kind())))
            .collect();
        let answers: Vec<Served> = stream::iter(looks).buffered(READS_AT_ONCE).try_collect().await?;
        let mut faults = Vec::new();
        for (object, served) in kinds.into_iter().zip(answers) {
            let (group, version) = object.api_version().split_once('/').unwrap_or(("", object.api_version()));
            match served {
                Served::Yes { deprecation } => {
                    deprecation.into_iter().for_each(|warning| task.warn(format_args!("{}: {warning}", object.origin)))
                }
                Served::No { versions }
                    if versions.iter().any(|other| maturity(other) > maturity(version))
                        || !group.contains('.') && versions.iter().all(|other| other == version) =>
                {
                    faults.push(format!(
                        "{}: the cluster does not serve {} in {}",
                        object.origin,
                        object.kind(),
                        object.api_version()
                    ));
                }
                Served::No { .. } => {}
            }
        }
        if faults.is_empty() { Ok(()) } else { Err(list_briefly(faults).into()) }
    }
}
