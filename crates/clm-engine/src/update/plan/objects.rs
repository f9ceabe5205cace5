//! Plans the Kubernetes objects, through the API server's dry run.

use std::collections::BTreeMap;

use clm_core::difference;
use clm_core::manifest::{Deletion, Manifest};
use clm_render::Component;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Depth, ObjectPlan, PlanBuilder, Verb};
use crate::TaskError;
use crate::pools::BackendPools;
use crate::ports::{self, Difference, DryRun, Object};
use crate::update::manifests;

const READS_AT_ONCE: usize = 8;

fn entry(object: &Manifest, action: Verb) -> ObjectPlan {
    let (kind, namespace, name) =
        (object.kind().to_owned(), object.namespace().map(str::to_owned), object.name().to_owned());
    ObjectPlan { kind, namespace, name, action, fields: Vec::new() }
}

impl PlanBuilder<'_> {
    fn components(&self) -> Vec<Component> {
        let mut components = self.rendering.components.clone();
        for pools in BackendPools::all(self.update) {
            let specs = pools.specs(&self.rendering.pools);
            components.extend(specs.into_iter().filter_map(|spec| pools.backend.objects(spec)));
        }
        components
    }

    pub fn objects_of_new_cluster(&mut self) {
        let components = self.components();
        self.plan.objects =
            manifests::in_order(self.update.task, &components).iter().map(|it| entry(it, Verb::Create)).collect();
    }

    async fn deletions(&mut self, deletions: &[Deletion]) -> Result<(), TaskError> {
        let (task, api) = (self.update.task, self.update.api().await?);
        for deletion in deletions {
            let found = task.read(format!("find what {} deletes", deletion.origin), || api.find(deletion)).await?;
            let plan = |Object { kind, namespace, name, .. }| ObjectPlan {
                kind,
                namespace,
                name,
                action: Verb::Delete,
                fields: Vec::new(),
            };
            self.plan.objects.extend(found.into_iter().flatten().map(plan));
        }
        Ok(())
    }

    /// The server cannot judge an object before what it needs is there, or before what is in its way is gone.
    fn is_premature(&self, object: &Manifest, all: &[&Manifest]) -> bool {
        let is_planned =
            |other: &Manifest| self.plan.objects.iter().any(|it| it.kind == other.kind() && it.name == other.name());
        let is_needed = |other: &Manifest| {
            other.defines(object) || other.is_namespace() && Some(other.name()) == object.namespace()
        };
        // A binding is refused to whoever lacks the rights of a role that does not exist.
        let role = &object.object()["roleRef"];
        all.iter().any(|other| {
            (is_needed(other) || role["kind"] == other.kind() && role["name"] == other.name()) && is_planned(other)
        })
    }

    async fn dry_run_apply(&self, object: &Manifest) -> Result<ports::Result<Option<DryRun>>, TaskError> {
        let api = self.update.api().await?;
        match self.depth {
            Depth::Reading => Ok(Ok(None)),
            _ => self
                .update
                .task
                .ask(format!("try {object} out"), || api.dry_run_apply(object))
                .await
                .map(|it| it.map(Some)),
        }
    }

    /// The manifests come last, so a refusal would otherwise show only once the nodes are replaced.
    async fn check_rights(&mut self, object: &Manifest, resource: &str) -> Result<(), TaskError> {
        let (task, api) = (self.update.task, self.update.api().await?);
        for verb in ["get", "create", "patch"] {
            if !task.read("ask for clm's rights", || api.allows(verb, resource)).await? {
                let advice = "grant that before this change";
                self.plan
                    .refusals
                    .push(format!("{}: {object}: clm may not {verb} {resource}; {advice}", object.origin));
                break;
            }
        }
        Ok(())
    }

    pub async fn objects(&mut self) -> Result<(), TaskError> {
        let (task, api, components) = (self.update.task, self.update.api().await?.as_ref(), self.components());
        self.deletions(&self.rendering.deletions.pre_apply).await?;
        let all = manifests::in_order(task, &components);
        let is_deleted = |object: &Manifest| {
            let is_there = |it: &ObjectPlan| {
                it.namespace.as_deref().is_none_or(|ours| ours == object.namespace().unwrap_or("default"))
            };
            self.plan.objects.iter().any(|it| it.kind == object.kind() && it.name == object.name() && is_there(it))
        };
        let action = |compared: &manifests::Compared| match compared.difference() {
            _ if is_deleted(compared.object) => Some((Verb::Create, false)),
            Some(Difference::Terminating) => Some((Verb::Create, false)),
            Some(Difference::None) => None,
            Some(Difference::Absent) => Some((Verb::Create, true)),
            // Until its fields are ours, a dry run can fail for them.
            Some(Difference::Foreign) => Some((Verb::TakeOver, false)),
            Some(Difference::Obstructed) => Some((Verb::Update, false)),
            Some(Difference::Changed) | None => Some((Verb::Update, true)),
        };
        let actions: Vec<_> = manifests::compare(task, api, &all).await?.iter().map(action).collect();
        let changing: Vec<_> =
            all.iter().zip(actions).filter_map(|(object, action)| Some((*object, action?))).collect();
        let dry_runs: Vec<_> = changing.iter().map(|(object, _)| self.dry_run_apply(object)).collect();
        let dry_runs: Vec<_> = stream::iter(dry_runs).buffered(READS_AT_ONCE).try_collect().await?;
        let mut unchecked = Vec::new();
        let mut contested = BTreeMap::<String, Vec<&Manifest>>::new();
        for ((object, (action, must_pass)), dry_run) in changing.into_iter().zip(dry_runs) {
            let mut plan = entry(object, action);
            match dry_run {
                Ok(Some(DryRun { before, after, rivals })) if action != Verb::Create => {
                    plan.fields = difference::between(&before, &after, |text| task.mask(text));
                    rivals.into_iter().for_each(|manager| contested.entry(manager).or_default().push(object));
                }
                Err(error) if must_pass && !self.is_premature(object, &all) => {
                    self.plan.refusals.push(task.mask(&format!("{}: {object}: {error}", object.origin)));
                }
                Err(_) => {
                    let definition = all.iter().find(|it| it.defines(object));
                    if definition.is_some_and(|it| self.plan.objects.contains(&entry(it, Verb::Create))) {
                        plan.action = Verb::Create;
                    }
                    if let Some(definition) = definition {
                        self.check_rights(object, definition.name()).await?;
                    }
                    unchecked.push(object);
                }
                _ => {}
            }
            self.plan.objects.push(plan);
        }
        for (manager, objects) in contested {
            let names = clm_core::list_briefly(objects);
            self.plan.notes.push(format!("clm takes fields that {manager} manages, in {names}"));
        }
        if !unchecked.is_empty() {
            let names = clm_core::list_briefly(unchecked);
            self.plan.notes.push(format!("the API server can judge these only after other changes are in: {names}"));
        }
        self.deletions(&self.rendering.deletions.post_apply).await
    }
}
