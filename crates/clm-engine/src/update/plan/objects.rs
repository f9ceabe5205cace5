//! Plans the Kubernetes objects, through the API server's dry run.

use std::collections::{BTreeMap, BTreeSet};

use clm_core::difference;
use clm_core::inventory::{AddonStep, Fate};
use clm_core::manifest::{Deletion, Manifest};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Depth, ObjectPlan, PlanAction, PlanBuilder};
use crate::TaskError;
use crate::ports::{self, Difference, DryRun, Object};
use crate::update::{manifests, prune};

const READS_AT_ONCE: usize = 8;

fn entry(object: &Manifest, action: PlanAction) -> ObjectPlan {
    let kind = object.kind().to_owned();
    let namespace = object.namespace().map(str::to_owned);
    let name = object.name().to_owned();
    ObjectPlan { kind, namespace, name, action, fields: Vec::new() }
}

impl PlanBuilder<'_> {
    /// With those that the pools' backends apply.
    fn all_objects(&self) -> Vec<Manifest> {
        [&self.contents.objects[..], &self.pool_objects].concat()
    }

    fn content_of(&self, object: &Manifest) -> Vec<difference::Field> {
        match self.depth {
            Depth::Reading => Vec::new(),
            _ => difference::of_new(object, |text| self.update.task.mask(text)),
        }
    }

    pub fn objects_of_new_cluster(&mut self) {
        let objects = self.all_objects();
        let create =
            |object: &Manifest| ObjectPlan { fields: self.content_of(object), ..entry(object, PlanAction::Create) };
        self.plan.objects = manifests::in_order(self.update.task, &objects).into_iter().map(create).collect();
    }

    /// Adds the charts' missing namespaces, and takes out the Jobs that have had their turn. Notes the hooks that are due.
    async fn adjust_for_addons(&mut self, objects: &mut Vec<Manifest>) -> Result<(), TaskError> {
        let task = self.update.task;
        let api = self.update.api().await?.as_ref();
        for addon in &self.contents.addons {
            let name = addon.bundle.namespace.as_deref();
            let missing = manifests::missing_namespace(task, api, name, &Vec::from_iter(objects.iter())).await?;
            objects.extend(missing);
            let step = self.update.step_of(addon).await;
            if step == AddonStep::Done {
                objects.retain(|object| !object.deletes_itself() || !addon.objects.contains(object));
                continue;
            }
            let before = if step == AddonStep::Begun { addon.hooks("pre") } else { Vec::new() };
            let hooks = [before, addon.hooks("post")].concat();
            self.plan.objects.extend(hooks.into_iter().map(|hook| entry(hook, PlanAction::Run)));
        }
        Ok(())
    }

    pub async fn pruning(&mut self) -> Result<(), TaskError> {
        let departures = self.update.departures(self.contents).await?;
        for departure in departures.iter().filter(|departure| departure.fate == Fate::Delete) {
            let deletion = departure.live.iter().map(|live| entry(live, PlanAction::Delete));
            let unlisted: Vec<_> = deletion.filter(|it| !self.plan.objects.contains(it)).collect();
            self.plan.objects.extend(unlisted);
        }
        self.plan.notes.extend(prune::describe_kept(&departures));
        let kept = departures.iter().filter(|departure| matches!(departure.fate, Fate::Keep(_)));
        self.plan.left_behind = kept.map(|departure| departure.entry.key.to_string()).collect();
        Ok(())
    }

    async fn deletions(&mut self, deletions: &[Deletion]) -> Result<(), TaskError> {
        let task = self.update.task;
        let api = self.update.api().await?;
        for deletion in deletions {
            let found = task.read(format!("find what {} deletes", deletion.origin), || api.find(deletion)).await?;
            let plan = |Object { kind, namespace, name, .. }| ObjectPlan {
                kind,
                namespace,
                name,
                action: PlanAction::Delete,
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
        let task = self.update.task;
        let api = self.update.api().await?;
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
        let task = self.update.task;
        let api = self.update.api().await?.as_ref();
        let mut objects = self.all_objects();
        self.adjust_for_addons(&mut objects).await?;
        self.deletions(&self.rendering.deletions.pre_apply).await?;
        let all = manifests::in_order(task, &objects);
        let is_deleted = |object: &Manifest| {
            let is_there = |it: &ObjectPlan| {
                it.namespace.as_deref().is_none_or(|ours| ours == object.namespace().unwrap_or("default"))
            };
            let mut deleted = self.plan.objects.iter().filter(|it| it.action == PlanAction::Delete);
            deleted.any(|it| it.kind == object.kind() && it.name == object.name() && is_there(it))
        };
        let action = |compared: &manifests::Compared| match compared.difference() {
            _ if is_deleted(compared.object) => Some((PlanAction::Create, false)),
            Some(Difference::Terminating) => Some((PlanAction::Create, false)),
            Some(Difference::None) => None,
            Some(Difference::Absent) => Some((PlanAction::Create, true)),
            // Until its fields are ours, a dry run can fail for them.
            Some(Difference::Foreign) => Some((PlanAction::TakeOver, false)),
            Some(Difference::Obstructed) => Some((PlanAction::Update, false)),
            Some(Difference::Changed) | None => Some((PlanAction::Update, true)),
        };
        let actions: Vec<_> = manifests::compare(task, api, &all).await?.iter().map(action).collect();
        let changing: Vec<_> =
            all.iter().zip(actions).filter_map(|(object, action)| Some((*object, action?))).collect();
        let dry_runs: Vec<_> = changing.iter().map(|(object, _)| self.dry_run_apply(object)).collect();
        let dry_runs: Vec<_> = stream::iter(dry_runs).buffered(READS_AT_ONCE).try_collect().await?;
        let entries = self.update.inventory().await?.unwrap_or_default().entries.into_iter();
        let secretive: BTreeSet<_> = entries.filter(|entry| entry.has_held_secret).map(|entry| entry.key).collect();
        let mut unchecked = Vec::new();
        let mut contested = BTreeMap::<String, Vec<&Manifest>>::new();
        for ((object, (action, must_pass)), dry_run) in changing.into_iter().zip(dry_runs) {
            let mut plan = entry(object, action);
            match dry_run {
                Ok(Some(DryRun { before, after, rivals })) if action != PlanAction::Create => {
                    plan.fields = difference::between(&before, &after, |text| task.mask(text));
                    if secretive.contains(&object.key()) {
                        plan.fields.iter_mut().for_each(difference::Field::hide_earlier_value);
                    }
                    rivals.into_iter().for_each(|manager| contested.entry(manager).or_default().push(object));
                }
                Err(error) if must_pass && !self.is_premature(object, &all) => {
                    self.plan.refusals.push(task.mask(&format!("{}: {object}: {error}", object.origin)));
                }
                Err(_) => {
                    let definition = all.iter().find(|it| it.defines(object));
                    let is_new = |it: &Manifest| {
                        self.plan.objects.iter().any(|new| new.action == PlanAction::Create && new.name == it.name())
                    };
                    if definition.is_some_and(|it| is_new(it)) {
                        plan.action = PlanAction::Create;
                    }
                    if let Some(definition) = definition {
                        self.check_rights(object, definition.name()).await?;
                    }
                    unchecked.push(object);
                }
                _ => {}
            }
            if plan.action == PlanAction::Create {
                plan.fields = self.content_of(object);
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
