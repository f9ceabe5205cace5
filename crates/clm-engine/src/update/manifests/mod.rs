//! Applies a channel's Kubernetes objects.

mod check;
mod deletions;

use std::collections::BTreeMap;
use std::time::Duration;

use clm_core::manifest::Manifest;
use clm_core::waiting::Reason;
use clm_render::{Component, Rendering, StackDeletion};
use futures::{StreamExt, stream};

pub use deletions::delete;

use super::UpdateContext;
use crate::ports::{ClusterApi, Code, Comparison, Difference, Error, Served};
use crate::status::Phase;
use crate::{Task, TaskError};

const READS_AT_ONCE: usize = 16;
const DEFINITION_TIMEOUT: Duration = Duration::from_secs(2 * 60);

/// By [`Manifest::rank`], and then as the channel has them. Of an object that stands twice, the last counts.
pub fn in_order<'a>(task: &Task, components: &'a [Component]) -> Vec<&'a Manifest> {
    let (mut seen, mut objects) = (BTreeMap::new(), Vec::<&Manifest>::new());
    for object in components.iter().flat_map(|component| &component.objects) {
        let at = *seen
            .entry((object.group(), object.kind(), object.namespace().unwrap_or("default"), object.name()))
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
    objects.sort_by_key(|object| object.rank());
    objects
}

/// An object of the channel, and what an apply would do to it.
pub struct Compared<'a> {
    pub object: &'a Manifest,
    /// `None` if that could not be found out. It then counts as changed, and its turn will tell why.
    comparison: Option<Comparison>,
}

impl Compared<'_> {
    pub fn difference(&self) -> Option<Difference> {
        self.comparison.as_ref().map(|comparison| comparison.difference)
    }

    fn is_change(&self) -> bool {
        self.difference() != Some(Difference::None)
    }

    fn needs_preparing(&self) -> bool {
        matches!(self.difference(), Some(Difference::Foreign | Difference::Obstructed) | None)
    }

    /// The server's verdict on an object that has yet to be prepared says nothing.
    fn rejection(&self) -> Option<&Error> {
        self.comparison.as_ref().filter(|_| !self.needs_preparing())?.rejection.as_ref()
    }
}

/// Looks at all of them at once.
pub async fn compare<'a>(
    task: &Task,
    api: &dyn ClusterApi,
    objects: &[&'a Manifest],
) -> Result<Vec<Compared<'a>>, TaskError> {
    let looks: Vec<_> = objects.iter().map(|object| api.compare(object)).collect();
    let found: Vec<_> = task.abortable(stream::iter(looks).buffered(READS_AT_ONCE).collect()).await?;
    Ok(objects.iter().zip(found).map(|(object, found)| Compared { object, comparison: found.ok() }).collect())
}

pub async fn apply(task: &Task, api: &dyn ClusterApi, components: &[Component]) -> Result<(), TaskError> {
    apply_compared(task, api, compare(task, api, &in_order(task, components)).await?).await
}

async fn apply_compared(task: &Task, api: &dyn ClusterApi, mut early: Vec<Compared<'_>>) -> Result<(), TaskError> {
    let objects: Vec<&Manifest> = early.iter().map(|compared| compared.object).collect();
    check::refuse_vanishing_namespaces(task, api, &objects).await?;
    let mut rest = early.split_off(objects.partition_point(|object| object.is_namespace() || object.is_definition()));
    let (definitions, others) = objects.split_at(early.len());
    apply_changes(task, api, &early, &[]).await?;
    // A definition's defaults change what its objects come to, and a namespace that was made anew is empty.
    if early.iter().any(Compared::is_change) {
        rest = compare(task, api, others).await?;
    }
    apply_changes(task, api, &rest, definitions).await
}

/// An object whose webhook does not answer is put off, since one of the others may be what brings that up.
async fn apply_changes(
    task: &Task,
    api: &dyn ClusterApi,
    batch: &[Compared<'_>],
    definitions: &[&Manifest],
) -> Result<(), TaskError> {
    let mut changes: Vec<&Compared> = batch.iter().filter(|compared| compared.is_change()).collect();
    changes
        .sort_by_key(|it| it.object.calls_service() || it.rejection().is_some_and(|it| it.code == Code::WebhookDown));
    for compared in changes {
        let object = compared.object;
        if let Some(definition) = definitions.iter().find(|definition| definition.defines(object)) {
            await_definition(task, api, definition, object).await?;
        }
        task.take_place().await?;
        let what = format!("apply {object} from {}", object.origin);
        if compared.needs_preparing() {
            task.write(&what, || api.prepare(object)).await?;
        }
        for warning in task.write(&what, || api.apply(object)).await? {
            task.warn(format_args!("{}: {object}: {warning}", object.origin));
        }
        task.did(format_args!("applied {object}"));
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

impl UpdateContext<'_> {
    /// `checked` is what [`Self::check_manifests`] has given, if nothing has happened since.
    pub(super) async fn apply_manifests(
        &self,
        rendering: &Rendering,
        checked: Option<Vec<Compared<'_>>>,
    ) -> Result<(), TaskError> {
        let (task, api) = (self.task, self.ready_api().await?.as_ref());
        task.checkpoint().await?;
        task.enter(Phase::Manifests);
        let mut compared = match checked {
            Some(compared) => compared,
            None => self.check_manifests(rendering).await?,
        };
        if delete(task, api, &rendering.deletions.pre_apply).await? > 0 {
            compared = compare(task, api, &in_order(task, &rendering.components)).await?;
        }
        self.delete_listed_stacks(&rendering.stack_deletions.pre_apply).await?;
        apply_compared(task, api, compared).await?;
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
        if let Err(TaskError::Failed(error)) = self.apply_manifests(&rendering, None).await {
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
