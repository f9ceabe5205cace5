//! Renders the components: the directories of Kubernetes objects in `cluster/manifests/`.

use clm_core::manifest::Manifest;
use clm_core::{list_briefly, yaml};

use super::{Component, DELETIONS, Renderer};
use crate::files::{Output, SourcePath};
use crate::objects::expand;

const TOP_ENTRIES: [&str; 8] = [
    "addons",
    "cf-manifests",
    "channel.yaml",
    "cluster.yaml",
    "config-defaults.yaml",
    "config-secrets.yaml",
    "manifests",
    "node-pools",
];

impl Renderer<'_> {
    pub(super) fn objects(&self, output: &Output) -> Vec<Manifest> {
        let mut found = Vec::new();
        self.files.documents(output).iter().flatten().for_each(|document| expand(document, &mut found));
        let read = found.into_iter().filter_map(|(line, object)| {
            let line = output.source_line(line);
            Manifest::new(format!("{}:{line}", output.name), object)
                .map_or_else(|fault| self.files.fault(&output.name, Some(line), fault), Some)
        });
        read.collect()
    }

    /// Only the YAML files at the top of a component are applied. Others may have been read for their hash.
    fn warn_of_unused(&self, component: &SourcePath) {
        let mut unused = self.files.list_all(component, false);
        unused.retain(|place| !self.files.has_rendered(place));
        let directories = self.files.list_all(component, true).into_iter().map(|place| place.path + "/");
        let paths = unused.into_iter().map(|place| place.path).chain(directories);
        let mut names: Vec<String> = paths.map(|path| path[component.path.len() + 1..].to_owned()).collect();
        names.retain(|name| !name.starts_with('.') && !name.to_uppercase().starts_with("README"));
        if !names.is_empty() {
            self.files.warn(format!(
                "{}: only its .yaml and .yml files are applied, and not {}",
                self.files.name(component),
                list_briefly(names)
            ));
        }
    }

    /// A manifest that lies beside the components is never applied, and a `deletions.yml` deletes nothing.
    fn warn_of_strays(&self) {
        for top in self.files.everywhere("cluster") {
            for place in [true, false].into_iter().flat_map(|directories| self.files.list_all(&top, directories)) {
                let entry = place.path.rsplit('/').next().unwrap_or_default();
                if let Some(meant) = yaml::nearest(entry, TOP_ENTRIES, 2).filter(|meant| *meant != entry) {
                    self.files.warn(format!("{}: it is ignored; did you mean {meant:?}?", self.files.name(&place)));
                }
            }
        }
        for directory in self.files.everywhere("cluster/manifests") {
            for place in self.files.list_all(&directory, false) {
                let file = place.path.rsplit('/').next().unwrap_or_default();
                if place.path != DELETIONS && !file.starts_with('.') {
                    let name = self.files.name(&place);
                    let hint = yaml::suggestion(file, ["deletions.yaml"]);
                    self.files.warn(format!("{name}: it is ignored, since it is in no component's directory{hint}"));
                }
            }
        }
    }

    pub(super) fn components(&mut self) {
        self.warn_of_strays();
        let directories: Vec<SourcePath> = self
            .files
            .everywhere("cluster/manifests")
            .flat_map(|directory| self.files.list(&directory, true))
            .collect();
        let root = self.root();
        for directory in directories {
            let mut objects = Vec::new();
            for output in
                self.files.list(&directory, false).iter().filter_map(|place| self.files.manifest(place, &root))
            {
                objects.extend(self.objects(&output));
                self.result.outputs.push((output.name.clone(), output.bytes().to_vec()));
            }
            self.warn_of_unused(&directory);
            if !objects.is_empty() {
                self.result.components.push(Component {
                    name: directory.path.rsplit('/').next().unwrap_or_default().to_owned(),
                    objects,
                });
            }
        }
    }
}
