//! All the Kubernetes objects that a channel has for one cluster: those of its components, and of its add-ons.

use std::collections::{BTreeMap, BTreeSet};

use clm_core::manifest::{Around, Deletion, Manifest, ObjectKey};
use clm_render::{DriftPolicy, Rendering, Rules, StackDeletion};

use super::UpdateContext;
use super::addons::{Addon, AddonRenderer, with_predecessors};
use super::manifests::in_order;
use crate::ports::ClusterApi;
use crate::{Task, TaskError};

#[derive(Default)]
pub struct Contents {
    /// In the order in which they are applied.
    pub components: Vec<Manifest>,
    pub addons: Vec<Addon>,
    /// Each object of those once, and in that order. Hooks are not among them.
    pub objects: Vec<Manifest>,
    pub definitions: Vec<Manifest>,
    /// Those that a pool's backend applies.
    pub pool_objects: Vec<ObjectKey>,
    pub deletions: Around<Deletion>,
    pub stack_deletions: Around<StackDeletion>,
    pub prunes: bool,
    pub repairs_drift: bool,
}

impl Contents {
    pub fn new<'a>(task: &Task, components: impl Iterator<Item = &'a Manifest>, mut addons: Vec<Addon>) -> Self {
        let components: Vec<Manifest> = components.cloned().collect();
        let all = components.iter().chain(addons.iter().flat_map(|addon| &addon.bundle.objects));
        let objects: Vec<Manifest> = in_order(task, all).into_iter().cloned().collect();
        let positions: BTreeMap<ObjectKey, usize> = objects.iter().map(Manifest::key).zip(0..).collect();
        let settle = |own: &[Manifest]| -> Vec<Manifest> {
            let own: BTreeSet<usize> = own.iter().map(|object| positions[&object.key()]).collect();
            own.into_iter().map(|at| objects[at].clone()).collect()
        };
        addons.iter_mut().for_each(|addon| addon.objects = settle(&addon.bundle.objects));
        order_by_definitions(&mut addons);
        let definitions = objects.iter().filter(|object| object.is_definition()).cloned().collect();
        Self { components: settle(&components), addons, definitions, objects, ..Self::default() }
    }

    /// With the hooks, which stay until they next run.
    pub fn keys(&self) -> BTreeSet<ObjectKey> {
        let hooks = self.addons.iter().flat_map(|addon| &addon.bundle.hooks);
        self.objects.iter().chain(hooks).map(Manifest::key).collect()
    }

    /// With those that they come after.
    pub fn addons_before_nodes(&self) -> Vec<&Addon> {
        let marked = self.addons.iter().filter(|addon| addon.before_nodes);
        let names: Vec<&str> = marked.flat_map(|addon| with_predecessors(&self.addons, &addon.name)).collect();
        self.addons.iter().filter(|addon| names.contains(&addon.name.as_str())).collect()
    }

    /// Whether an object of a component is of a kind that only an add-on defines.
    pub fn needs_addon(&self, object: &Manifest) -> bool {
        object.is_custom()
            && self.definitions.iter().any(|definition| definition.defines(object))
            && !self.components.iter().any(|other| other.is_definition() && other.defines(object))
    }
}

/// Has an add-on come after those that define its kinds, unless they come after it.
fn order_by_definitions(addons: &mut [Addon]) {
    let definitions = |addon: &Addon| Vec::from_iter(addon.objects.iter().filter(|it| it.is_definition()).cloned());
    let defined: Vec<Vec<Manifest>> = addons.iter().map(definitions).collect();
    for (user, definer) in (0..addons.len()).flat_map(|user| (0..defined.len()).map(move |other| (user, other))) {
        let defines = |at: usize, object: &Manifest| defined[at].iter().any(|definition| definition.defines(object));
        let is_needed = addons[user].objects.iter().any(|object| defines(definer, object) && !defines(user, object));
        if is_needed && !with_predecessors(addons, &addons[definer].name).contains(&addons[user].name.as_str()) {
            let name = addons[definer].name.clone();
            addons[user].after.push(name);
        }
    }
}

impl UpdateContext<'_> {
    /// Without `api`, charts are rendered for a cluster that is only assumed, and the result must not be applied.
    pub(crate) async fn contents(
        &self,
        rendering: &Rendering,
        api: Option<&dyn ClusterApi>,
    ) -> Result<Contents, TaskError> {
        let inventory = if api.is_some() && !rendering.addons.is_empty() {
            self.inventory_for_addons().await?
        } else {
            Default::default()
        };
        let renderer = AddonRenderer { secrets: self.secrets(), cluster: self.cluster(), api, inventory: &inventory };
        Ok(self.contents_with(rendering, renderer.render_all(rendering).await?))
    }

    pub(crate) fn contents_with(&self, rendering: &Rendering, addons: Vec<Addon>) -> Contents {
        let channel = &self.input.channel;
        Contents {
            pool_objects: rendering.pools.iter().flat_map(|spec| spec.objects()).map(Manifest::key).collect(),
            deletions: rendering.deletions.clone(),
            stack_deletions: rendering.stack_deletions.clone(),
            prunes: Rules::setting(channel, |rules| rules.prune) == Some(true),
            repairs_drift: Rules::setting(channel, |rules| rules.drift) == Some(DriftPolicy::Repair),
            ..Contents::new(self.task, rendering.components.iter().flat_map(|component| &component.objects), addons)
        }
    }
}
