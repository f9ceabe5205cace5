//! Renders a chart, and makes of Helm's output what Helm itself would install.

use std::collections::BTreeSet;

use clm_core::manifest::{HELM_RELEASE, Manifest};
use clm_core::{list_briefly, yaml};
use clm_render::addons::{HelmRelease, digest, generated, hooks, merge_values};
use clm_render::read_objects;
use serde_json::{Value, json};

use super::render::{AddonRenderer, Opened};
use super::{Addon, taint};
use crate::TaskError;
use crate::ports::{ChartInput, ChartOutput, ClusterApi};

/// What a chart is told offline, unless the cluster has the item `kubernetes_version`.
const ASSUMED_VERSION: &str = "v1.34.0";

fn values_of(release: &HelmRelease) -> Result<Value, String> {
    let mut values = json!({});
    for (path, bytes) in release.values_files.iter().flatten() {
        let documents = yaml::decode(bytes).and_then(|text| yaml::documents(&text));
        for document in documents.map_err(|error| format!("{path}:{}: {}", error.line, error.message))? {
            match document.to_json() {
                map @ Value::Object(_) => merge_values(&mut values, map),
                _ => return Err(format!("{path}:{}: values must be a map", document.line)),
            }
        }
    }
    if release.values.is_object() {
        merge_values(&mut values, release.values.clone());
    }
    Ok(values)
}

fn api_versions(definitions: &[Manifest]) -> BTreeSet<String> {
    let mut served = BTreeSet::new();
    for spec in definitions.iter().map(|definition| &definition.object()["spec"]) {
        for version in spec["versions"].as_array().into_iter().flatten().filter(|version| version["served"] == true) {
            let [group, version, kind] =
                [&spec["group"], &version["name"], &spec["names"]["kind"]].map(|it| it.as_str().unwrap_or_default());
            served.extend([format!("{group}/{version}"), format!("{group}/{version}/{kind}")]);
        }
    }
    served
}

/// With the release's namespace for those that name none. Helm says in a comment which template each comes from.
fn read_output(text: &str, file: &str, namespace: &str, definitions: &[Manifest]) -> Result<Vec<Manifest>, String> {
    let templates: Vec<_> =
        (1..).zip(text.lines()).filter_map(|(at, it)| Some((at, it.strip_prefix("# Source: ")?))).collect();
    let place = |line: usize| match templates.iter().rfind(|(at, _)| *at <= line) {
        Some((_, template)) => (format!("{file}, {template}"), None),
        None => (file.to_owned(), None),
    };
    let mut objects = read_objects(&mut yaml::Reader::default(), text, place).map_err(|fault| fault.to_string())?;
    let definitions: Vec<_> = objects.iter().filter(|it| it.is_definition()).chain(definitions).cloned().collect();
    for object in objects.iter_mut().filter(|it| it.namespace().is_none() && !it.is_cluster_scoped(&definitions)) {
        object.object_mut()["metadata"]["namespace"] = namespace.into();
    }
    Ok(objects)
}

/// With Helm's own marks, the objects of a release are the same whichever of the two has installed them.
fn mark(object: Manifest, release: &str, namespace: &str) -> Manifest {
    if object.is_definition() {
        return object;
    }
    object
        .with_label("app.kubernetes.io/managed-by", "Helm")
        .with_annotation(HELM_RELEASE, release)
        .with_annotation("meta.helm.sh/release-namespace", namespace)
}

impl AddonRenderer<'_> {
    pub(super) async fn kubernetes_version(&self) -> Result<String, TaskError> {
        match self.api {
            Some(api) => self.secrets.task.read("ask for the version of Kubernetes", || api.kubernetes_version()).await,
            None => Ok(self.cluster.item("kubernetes_version").unwrap_or(ASSUMED_VERSION).to_owned()),
        }
    }

    /// The manifest of the release, if Helm has installed it.
    async fn helms_release(&self, name: &str, namespace: &str) -> Result<Option<String>, TaskError> {
        let Some(api) = self.api else { return Ok(None) };
        self.secrets.task.read("look for Helm's release", || api.helm_release(namespace, name)).await
    }

    /// Also gives the lines that it has made from secret values, which the task masks from then on.
    async fn run_helm(
        &self,
        file: &str,
        input: &ChartInput<'_>,
        definitions: &[Manifest],
    ) -> Result<(ChartOutput, Vec<Manifest>, Vec<String>), TaskError> {
        let task = self.secrets.task;
        let render = async |input: &ChartInput<'_>| {
            let output = task.run(file, self.secrets.tools.render_chart(input)).await?;
            let objects = read_output(&output.first, file, input.namespace, definitions)?;
            Ok::<_, TaskError>((output, objects))
        };
        let real = render(input).await;
        let values = taint::with_stand_ins(task, input.values);
        if values == *input.values {
            return real.map(|(output, objects)| (output, objects, Vec::new()));
        }
        match (real, render(&ChartInput { values: &values, ..*input }).await) {
            (Err(TaskError::Cancelled), _) | (_, Err(TaskError::Cancelled)) => Err(TaskError::Cancelled),
            (Err(error), harmless) => {
                let harmless = harmless.err().map(|error| error.to_string());
                let words = taint::harmless_words(&error.to_string(), harmless.as_deref());
                Err(if words.starts_with(file) { words } else { format!("{file}: {words}") }.into())
            }
            (Ok((output, objects)), harmless) => {
                let lines = taint::secret_lines(&objects, harmless.ok().map(|(_, objects)| objects).as_deref());
                lines.iter().for_each(|line| task.keep_secret(line));
                Ok((output, objects, lines))
            }
        }
    }

    async fn is_all_there(&self, api: &dyn ClusterApi, objects: &[Manifest]) -> Result<bool, TaskError> {
        for object in objects.iter().filter(|object| !object.deletes_itself()) {
            let dry_run = self.secrets.task.ask(format!("try {object} out"), || api.dry_run_apply(object)).await?;
            if !dry_run.is_ok_and(|it| it.before == it.after) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `first` and `second` are two renderings of the same input.
    async fn keep_generated(
        &self,
        opened: &Opened,
        source: &str,
        first: Vec<Manifest>,
        second: &[Manifest],
    ) -> Result<Vec<Manifest>, TaskError> {
        if let Some((before, _)) = opened.stored.as_ref().filter(|(before, _)| before.source == source) {
            return Ok(generated::keep_objects(&first, second, &[&before.objects[..], &before.hooks].concat()));
        }
        let (task, Some(api)) = (self.secrets.task, self.api) else { return Ok(first) };
        let mut live = Vec::new();
        for secret in generated::secrets(&first, second) {
            let key = secret.key();
            live.extend(
                task.read(format!("read {secret}"), || api.live_object("v1", &key)).await?.map(|it| it.manifest),
            );
        }
        Ok(generated::keep_passwords(&first, second, &live).unwrap_or_else(|entry| {
            let file = &opened.spec.file;
            task.warn(format_args!(
                "{file}: the chart makes new passwords, as with `helm upgrade`, since {entry} may be computed from them; \
                 to keep them, give them as values"
            ));
            first
        }))
    }

    pub(super) async fn render_chart(
        &self,
        opened: &Opened,
        release: &HelmRelease,
        kubernetes_version: &str,
        definitions: Vec<Manifest>,
    ) -> Result<Addon, TaskError> {
        let task = self.secrets.task;
        let name = opened.spec.name.as_str();
        let file = &opened.spec.file;
        let HelmRelease { chart, namespace, skip_hooks, .. } = release;
        let values = values_of(release)?;
        let api_versions = api_versions(&definitions);
        let source = digest([chart.digest(), values.to_string(), namespace.clone(), skip_hooks.join(",")]);
        let minor_version = kubernetes_version.split('.').take(2);
        let mut addon =
            opened.addon(source.clone(), digest(minor_version.chain(api_versions.iter().map(String::as_str))));
        let record = self.inventory.addon(name);
        let helms = if record.is_none() { self.helms_release(name, namespace).await? } else { None };
        addon.is_upgrade = match record.filter(|record| record.source == source) {
            Some(record) => record.is_upgrade,
            None => helms.is_some() || self.inventory.has_installed(name),
        };
        if addon.stored_digest.is_some() {
            return Ok(addon);
        }

        let input = ChartInput {
            release: name,
            namespace,
            chart,
            values: &values,
            is_upgrade: addon.is_upgrade,
            kubernetes_version,
            api_versions: &api_versions,
            cluster: self.api,
            has_secrets: opened.has_secrets,
        };
        let (output, mut objects, secret_lines) = Box::pin(self.run_helm(file, &input, &definitions)).await?;
        addon.bundle.secret_lines = secret_lines;
        if let Some(second) = &output.second {
            let second = read_output(second, file, namespace, &definitions)?;
            objects = self.keep_generated(opened, &source, objects, &second).await?;
        }
        let sorted = hooks::sort_out(objects, skip_hooks)?;
        addon.bundle.namespace = Some(namespace.clone());
        addon.bundle.objects = sorted.objects.into_iter().map(|object| mark(object, name, namespace)).collect();
        addon.bundle.hooks = sorted.hooks;
        if let Some((api, helms)) = self.api.zip(helms) {
            let own: BTreeSet<_> = addon.bundle.objects.iter().map(Manifest::key).collect();
            let mut orphans = read_output(&helms, file, namespace, &definitions)?;
            orphans.retain(|object| !own.contains(&object.key()));
            if !orphans.is_empty() {
                let names = list_briefly(orphans);
                task.warn(format_args!(
                    "{file}: Helm's release has objects that the add-on lacks, and that nothing will manage or delete: \
                     {names}"
                ));
            }
            addon.is_installed_by_helm = self.is_all_there(api, &addon.bundle.objects).await?;
            task.warn(format_args!(
                "{file}: clm takes over Helm's release {name}. `helm uninstall` would still delete its objects; afterwards, \
                 run `kubectl delete secrets --namespace {namespace} --selector owner=helm,name={name}`"
            ));
        }
        Ok(addon)
    }
}
