//! Turns each add-on's files into objects.

use std::collections::BTreeMap;

use clm_core::cluster::Cluster;
use clm_core::inventory::Inventory;
use clm_core::manifest::Manifest;
use clm_core::{list_briefly, yaml};
use clm_render::addons::{AddonSpec, Overlay, Source, digest, digest_of_files};
use clm_render::{Fault, FileSet, Rendering, read_objects};
use futures::future::{join_all, try_join_all};

use super::{Addon, Bundle};
use crate::TaskError;
use crate::ports::ClusterApi;
use crate::task::gather;
use crate::update::records::{self, InClusterRecords};
use crate::update::secrets::Secrets;

pub struct AddonRenderer<'a> {
    pub secrets: Secrets<'a>,
    pub cluster: &'a Cluster,
    /// `None` offline.
    pub api: Option<&'a dyn ClusterApi>,
    pub inventory: &'a Inventory,
}

/// An add-on with its files decrypted.
pub(super) struct Opened {
    pub spec: AddonSpec,
    pub has_secrets: bool,
    /// The cluster's copy of what it last rendered to, with that copy's digest.
    pub stored: Option<(Bundle, String)>,
}

impl Opened {
    /// With the cluster's copy, if that is of this input. Otherwise its bundle has no objects yet.
    pub fn addon(&self, source: String, capabilities: String) -> Addon {
        let AddonSpec { name, waits, timeout, after, before_nodes, .. } = self.spec.clone();
        let current = self.stored.clone().filter(|(it, _)| it.source == source && it.capabilities == capabilities);
        let (bundle, stored_digest) = current.unzip();
        Addon {
            name,
            bundle: bundle.unwrap_or(Bundle { source, capabilities, ..Bundle::default() }),
            stored_digest,
            objects: Vec::new(),
            is_upgrade: false,
            is_installed_by_helm: false,
            waits,
            timeout,
            after,
            before_nodes,
        }
    }
}

impl AddonRenderer<'_> {
    /// Also for an add-on that has not changed, since a plan or an error could show its secrets.
    async fn open(&self, spec: &AddonSpec) -> Result<Opened, TaskError> {
        let mut spec = spec.clone();
        let mut has_secrets = false;
        let file_sets: Vec<&mut FileSet> = match &mut spec.source {
            Source::Helm(release) => release.values_files.iter_mut().chain([&mut release.chart.files]).collect(),
            Source::Kustomize(Overlay { files, .. }) | Source::Files(files) => vec![files],
        };
        for files in file_sets {
            has_secrets |= self.secrets.decrypt_files(files).await?;
        }
        let stored = match self.api.zip(self.inventory.addon(&spec.name)) {
            Some((api, record)) => {
                let records = InClusterRecords { task: self.secrets.task, api, cluster: &self.cluster.id };
                let bundle = records.read_copy(&records::of_addon(&spec.name), &record.digest).await?;
                bundle.map(|bundle| (bundle, record.digest.clone()))
            }
            None => None,
        };
        let secret_lines = stored.iter().flat_map(|(bundle, _): &(Bundle, _)| &bundle.secret_lines);
        secret_lines.for_each(|line| self.secrets.task.keep_secret(line));
        Ok(Opened { spec, has_secrets, stored })
    }

    fn read_files(&self, spec: &AddonSpec, files: &FileSet) -> Result<Vec<Manifest>, Fault> {
        let mut reader = yaml::Reader::default();
        let mut objects = Vec::new();
        let mut unused = Vec::new();
        for (path, bytes) in files {
            let name = path.rsplit('/').next().unwrap_or_default().to_lowercase();
            if name.starts_with('.') || name.starts_with("readme") || name.starts_with("license") {
                continue;
            }
            if name.starts_with("kustomization.") {
                return Err(Fault::new(path, None, format!("it is for Kustomize; use kustomize in {}", spec.file)));
            }
            if ![".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)) {
                unused.push(path);
                continue;
            }
            let text = yaml::decode(bytes).map_err(|error| Fault::new(path, Some(error.line), error.message))?;
            objects.extend(read_objects(&mut reader, &text, |line| (path.clone(), Some(line)))?);
        }
        if !unused.is_empty() {
            let names = list_briefly(unused);
            self.secrets.task.warn(format_args!("{}: only YAML and JSON are applied, and not {names}", spec.file));
        }
        Ok(objects)
    }

    async fn render_overlay(&self, opened: &Opened, overlay: &Overlay) -> Result<Addon, TaskError> {
        let Secrets { task, tools, .. } = self.secrets;
        let source = digest([overlay.directory.clone(), digest_of_files(&overlay.files)]);
        let mut addon = opened.addon(source, String::new());
        if addon.stored_digest.is_none() {
            let file = &opened.spec.file;
            let text = task.run(file, tools.build_overlay(overlay, opened.has_secrets)).await?;
            let objects = read_objects(&mut yaml::Reader::default(), &text, |_| (file.clone(), None));
            addon.bundle.objects = objects.map_err(|fault| fault.to_string())?;
        }
        Ok(addon)
    }

    /// `definitions` are those that will be in the cluster by the add-on's turn.
    async fn render(&self, opened: &Opened, version: &str, definitions: Vec<Manifest>) -> Result<Addon, TaskError> {
        let rendered = match &opened.spec.source {
            Source::Helm(release) => self.render_chart(opened, release, version, definitions).await,
            Source::Kustomize(overlay) => self.render_overlay(opened, overlay).await,
            Source::Files(files) => {
                self.read_files(&opened.spec, files).map_err(|it| it.to_string().into()).map(|objects| {
                    let mut addon = opened.addon(digest_of_files(files), String::new());
                    addon.bundle.objects = objects;
                    addon
                })
            }
        };
        match rendered {
            Err(TaskError::Failed(error)) if self.secrets.is_masked && opened.has_secrets => {
                self.secrets.task.warn(format_args!("with stand-ins for its secrets, an add-on is left out: {error}"));
                Ok(opened.addon(String::new(), String::new()))
            }
            rendered => rendered,
        }
    }

    /// In the order of the rendering's add-ons. A chart may ask which kinds there are, so it is rendered once the
    /// add-ons of other kinds are, and the charts that it comes after.
    pub async fn render_all(&self, rendering: &Rendering) -> Result<Vec<Addon>, TaskError> {
        let opened = try_join_all(Vec::from_iter(rendering.addons.iter().map(|spec| self.open(spec)))).await?;
        let is_chart = |it: &Opened| matches!(it.spec.source, Source::Helm(_));
        let version = if opened.iter().any(is_chart) { self.kubernetes_version().await? } else { String::new() };
        let mut done = BTreeMap::<String, Addon>::new();
        // For each chart, the definitions of those that it comes after.
        let mut inherited = BTreeMap::<&str, Vec<Manifest>>::new();
        while done.len() < opened.len() {
            let mut renderings = Vec::new();
            for one in opened.iter().filter(|it| !done.contains_key(&it.spec.name)) {
                let earlier: Vec<&str> = if is_chart(one) {
                    let earlier = opened.iter().filter(|it| !is_chart(it) || one.spec.after.contains(&it.spec.name));
                    earlier.map(|it| it.spec.name.as_str()).collect()
                } else {
                    Vec::new()
                };
                if earlier.iter().any(|name| !done.contains_key(*name)) {
                    continue;
                }
                let objects = rendering.components.iter().flat_map(|component| &component.objects);
                let objects = objects.chain(earlier.iter().flat_map(|name| &done[*name].bundle.objects));
                let objects = objects.chain(earlier.iter().filter_map(|name| inherited.get(name)).flatten());
                let by_name = objects.filter(|object| object.is_definition()).map(|it| (it.name(), it.clone()));
                let definitions: Vec<Manifest> = BTreeMap::from_iter(by_name).into_values().collect();
                inherited.insert(&one.spec.name, definitions.clone());
                renderings.push(self.render(one, &version, definitions));
            }
            done.extend(gather(join_all(renderings).await)?.into_iter().map(|addon| (addon.name.clone(), addon)));
        }
        Ok(opened.iter().filter_map(|it| done.remove(&it.spec.name)).collect())
    }
}
