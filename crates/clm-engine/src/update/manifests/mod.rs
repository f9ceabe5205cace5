//! Applies a channel's Kubernetes objects.

mod check;
mod deletions;
mod phase;

use std::collections::BTreeMap;
use std::time::Duration;

use clm_core::manifest::Manifest;
use clm_core::waiting::Reason;
use futures::{StreamExt, stream};

pub use deletions::delete;

use crate::ports::{ClusterApi, Code, Comparison, Difference, Error, Served};
use crate::{Task, TaskError};

const READS_AT_ONCE: usize = 16;
const DEFINITION_TIMEOUT: Duration = Duration::from_secs(2 * 60);

/// By [`Manifest::rank`], and then as the channel has them. Of an object that stands twice, the last counts.
pub fn in_order<'a>(task: &Task, all: impl IntoIterator<Item = &'a Manifest>) -> Vec<&'a Manifest> {
    let mut seen = BTreeMap::new();
    let mut objects = Vec::<&Manifest>::new();
    for object in all {
        let at = *seen.entry(object.key()).or_insert(objects.len());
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
#[derive(Clone)]
pub struct Compared<'a> {
    pub object: &'a Manifest,
    /// `None` if that could not be found out. It then counts as changed, and its turn will tell why.
    comparison: Option<Comparison>,
}

impl Compared<'_> {
    pub fn difference(&self) -> Option<Difference> {
        self.comparison.as_ref().map(|comparison| comparison.difference)
    }

    pub fn is_change(&self) -> bool {
        self.difference() != Some(Difference::None)
    }

    fn needs_preparing(&self) -> bool {
        matches!(self.difference(), Some(Difference::Foreign | Difference::Obstructed) | None)
    }

    /// The server's verdict on an object that has yet to be prepared says nothing.
    fn rejection(&self) -> Option<&Error> {
        let comparison = self.comparison.as_ref()?;
        if self.needs_preparing() { None } else { comparison.rejection.as_ref() }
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

/// Compares only those that `known` lacks.
pub async fn compare_anew<'a>(
    task: &Task,
    api: &dyn ClusterApi,
    objects: &[&'a Manifest],
    known: &[Compared<'_>],
) -> Result<Vec<Compared<'a>>, TaskError> {
    let known: BTreeMap<_, _> = known.iter().map(|it| (it.object.key(), &it.comparison)).collect();
    let unknown: Vec<&Manifest> = objects.iter().copied().filter(|it| !known.contains_key(&it.key())).collect();
    let mut fresh = compare(task, api, &unknown).await?.into_iter();
    let pick = |object: &&'a Manifest| match known.get(&object.key()) {
        Some(comparison) => Some(Compared { object, comparison: Option::clone(comparison) }),
        None => fresh.next(),
    };
    Ok(objects.iter().filter_map(pick).collect())
}

/// `objects` are [in order](in_order), and `definitions` are those to wait for. True if it has changed any.
pub async fn apply(
    task: &Task,
    api: &dyn ClusterApi,
    objects: &[&Manifest],
    definitions: &[Manifest],
) -> Result<bool, TaskError> {
    apply_compared(task, api, compare(task, api, objects).await?, definitions).await
}

pub async fn apply_compared(
    task: &Task,
    api: &dyn ClusterApi,
    mut early: Vec<Compared<'_>>,
    definitions: &[Manifest],
) -> Result<bool, TaskError> {
    let objects: Vec<&Manifest> = early.iter().map(|compared| compared.object).collect();
    let has_changes = early.iter().any(Compared::is_change);
    check::refuse_vanishing_namespaces(task, api, &objects).await?;
    let mut rest = early.split_off(objects.partition_point(|object| object.is_namespace() || object.is_definition()));
    apply_changes(task, api, &early, &[]).await?;
    // A definition's defaults change what its objects come to, and a namespace that was made anew is empty.
    if early.iter().any(Compared::is_change) {
        rest = compare(task, api, &objects[early.len()..]).await?;
    }
    apply_changes(task, api, &rest, definitions).await.map(|()| has_changes)
}

/// A chart's namespace, if the cluster lacks it and it is not among the `objects`.
pub async fn missing_namespace(
    task: &Task,
    api: &dyn ClusterApi,
    name: Option<&str>,
    objects: &[&Manifest],
) -> Result<Option<Manifest>, TaskError> {
    let is_own = |name: &str| objects.iter().any(|object| object.is_namespace() && object.name() == name);
    let Some(name) = name.filter(|name| !is_own(name)) else { return Ok(None) };
    let object = serde_json::json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
    let namespace = Manifest::new("its add-on".to_owned(), object)?;
    let key = namespace.key();
    let live = task.read(format!("read {namespace}"), || api.live_object("v1", &key)).await?;
    Ok(live.is_none().then_some(namespace))
}

/// True if it had to be made.
pub async fn ensure_namespace(
    task: &Task,
    api: &dyn ClusterApi,
    name: Option<&str>,
    objects: &[&Manifest],
) -> Result<bool, TaskError> {
    match missing_namespace(task, api, name, objects).await? {
        Some(namespace) => apply(task, api, &[&namespace], &[]).await,
        None => Ok(false),
    }
}

/// An object whose webhook does not answer is put off, since one of the others may be what brings that up.
async fn apply_changes(
    task: &Task,
    api: &dyn ClusterApi,
    batch: &[Compared<'_>],
    definitions: &[Manifest],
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
