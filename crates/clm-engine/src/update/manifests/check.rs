//! Finds out what the API server would reject, before any object is changed.

use std::collections::BTreeSet;

use clm_core::inventory::AddonStep;
use clm_core::list_briefly;
use clm_core::manifest::{Deletion, Manifest};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Compared, READS_AT_ONCE, compare, missing_namespace};
use crate::ports::{ClusterApi, Code, Kind, Served};
use crate::update::UpdateContext;
use crate::update::contents::Contents;
use crate::{Task, TaskError};

/// No change to one of these makes the server accept another object.
const INERT_KINDS: [&str; 3] = ["ConfigMap", "Secret", "Service"];

/// Sorts as Kubernetes does: `v1alpha1`, `v1beta1`, `v1`, `v2beta1`, `v2`.
fn maturity(version: &str) -> (u32, u32, u32) {
    let version = version.trim_start_matches('v');
    let staged =
        [(0, "alpha"), (1, "beta")].into_iter().find_map(|(stage, word)| Some((stage, version.split_once(word)?)));
    let (stage, (major, minor)) = staged.unwrap_or((2, (version, "")));
    (major.parse().unwrap_or_default(), stage, minor.parse().unwrap_or_default())
}

/// Whether another change of the same update may make the server accept what it has rejected.
fn may_be_cured(rejected: &Compared, code: Code, all: &[Compared]) -> bool {
    let mut accepted = all.iter().filter(|other| other.is_change() && other.rejection().is_none());
    if matches!(code, Code::Invalid | Code::Immutable) {
        accepted.any(|other| other.object.defines(rejected.object))
    } else {
        accepted.any(|other| !INERT_KINDS.contains(&other.object.kind()))
    }
}

async fn is_deleted(
    task: &Task,
    api: &dyn ClusterApi,
    object: &Manifest,
    deletions: &[Deletion],
) -> Result<bool, TaskError> {
    let namespace = object.namespace().unwrap_or("default");
    for deletion in deletions {
        let found = task.read(format!("find what {} deletes", deletion.origin), || api.find(deletion)).await?;
        for deleted in found.into_iter().flatten() {
            let is_there = deleted.namespace.as_ref().is_none_or(|theirs| theirs == namespace);
            let is_it = deleted.kind == object.kind() && deleted.name == object.name() && is_there;
            if is_it || deleted.kind == "Namespace" && deleted.name == namespace {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Fails for the rejections that nothing in the update can cure. `deletions` run before the objects are applied.
async fn refuse_rejected(
    task: &Task,
    api: &dyn ClusterApi,
    all: &[Compared<'_>],
    deletions: &[Deletion],
    excused: &[&Manifest],
) -> Result<(), TaskError> {
    let mut faults = Vec::new();
    for compared in all {
        let Some(error) = compared.rejection().filter(|error| error.kind == Kind::Permanent) else { continue };
        let object = compared.object;
        let is_excused = excused.contains(&object) || may_be_cured(compared, error.code, all);
        if !is_excused && !is_deleted(task, api, object, deletions).await? {
            faults.push(format!("cannot apply {object} from {}: {error}", object.origin));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(list_briefly(faults).into()) }
}

/// What is in a namespace that is being deleted looks well until it vanishes.
pub(super) async fn refuse_vanishing_namespaces(
    task: &Task,
    api: &dyn ClusterApi,
    objects: &[&Manifest],
) -> Result<(), TaskError> {
    let mut names: BTreeSet<&str> = objects.iter().filter_map(|object| object.namespace()).collect();
    objects.iter().filter(|object| object.is_namespace()).for_each(|own| _ = names.remove(own.name()));
    // These cannot be deleted.
    for name in names.into_iter().filter(|name| !["default", "kube-system", "kube-public"].contains(name)) {
        if task.ask(format!("read the namespace {name}"), || api.is_namespace_terminating(name)).await? == Ok(true) {
            return Err(format!("the namespace {name} is being deleted, and the channel has objects in it").into());
        }
    }
    Ok(())
}

impl UpdateContext<'_> {
    /// Has the server try each object out.
    pub(crate) async fn check_manifests<'c>(&self, contents: &'c Contents) -> Result<Vec<Compared<'c>>, TaskError> {
        self.check_objects(contents, &Vec::from_iter(&contents.objects)).await
    }

    pub(super) async fn check_objects<'c>(
        &self,
        contents: &Contents,
        objects: &[&'c Manifest],
    ) -> Result<Vec<Compared<'c>>, TaskError> {
        let task = self.task;
        let api = self.ready_api().await?.as_ref();
        let compared = compare(task, api, objects).await?;
        // A chart's namespace is yet to be made, and its hooks may make or delete what an object needs.
        let mut excused = Vec::new();
        let is_valid = |it: &&Compared| it.rejection().is_some_and(|error| error.code != Code::Invalid);
        let rejected: Vec<&Manifest> = compared.iter().filter(is_valid).map(|it| it.object).collect();
        if !rejected.is_empty() {
            for addon in &contents.addons {
                let namespace = missing_namespace(task, api, addon.bundle.namespace.as_deref(), &[]).await?;
                let has_hooks = self.step_of(addon).await == AddonStep::Begun && !addon.hooks("pre").is_empty();
                let is_in_it =
                    |object: &Manifest| namespace.as_ref().is_some_and(|it| object.namespace() == Some(it.name()));
                excused.extend(
                    rejected.iter().filter(|object| is_in_it(object) || has_hooks && addon.objects.contains(object)),
                );
            }
        }
        refuse_rejected(task, api, &compared, &contents.deletions.pre_apply, &excused).await.map(|()| compared)
    }

    /// Finds API versions that are gone before anything changes. One that is merely too new may come with this update.
    pub(crate) async fn check_api_versions(&self, contents: &Contents) -> Result<(), TaskError> {
        let task = self.task;
        if self.is_new() && self.cluster().has_stacks() {
            return Ok(());
        }
        let api = self.api().await?;
        if let Err(error) = task.abortable(task.await_answer(api.ping())).await? {
            if error.kind == Kind::Permanent {
                return Err(error.during("cannot use the API server").into());
            }
            task.leave_place(&error);
            task.warn(format_args!(
                "the manifests are not checked beforehand, since the API server is not ready: {error}"
            ));
            return Ok(());
        }
        let deletions = contents.deletions.pre_apply.iter().chain(&contents.deletions.post_apply);
        for deletion in deletions.filter(|deletion| deletion.name.is_empty() || deletion.namespace.is_empty()) {
            task.read(format!("find what {} deletes", deletion.origin), || api.find(deletion)).await?;
        }
        let objects = &contents.objects;
        let mut seen = BTreeSet::new();
        let kinds = objects.iter().filter(|object| seen.insert((object.api_version(), object.kind())));
        let kinds: Vec<_> =
            kinds.filter(|object| !contents.definitions.iter().any(|other| other.defines(object))).collect();
        let looks: Vec<_> = kinds
            .iter()
            .map(|object| task.read("discover the API", || api.serves(object.api_version(), object.kind())))
            .collect();
        let answers: Vec<Served> = stream::iter(looks).buffered(READS_AT_ONCE).try_collect().await?;
        let mut faults = Vec::new();
        for (object, served) in kinds.into_iter().zip(answers) {
            let (group, version) = object.api_version().split_once('/').unwrap_or(("", object.api_version()));
            match served {
                Served::Yes { deprecation, .. } => {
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
