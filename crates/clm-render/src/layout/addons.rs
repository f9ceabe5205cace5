//! Renders the files of `cluster/addons/`, each of which describes one add-on.

use std::collections::BTreeSet;

use clm_core::{list_briefly, yaml};

use super::Renderer;
use crate::addons::{AddonSpec, DIRECTORY};
use crate::files::SourcePath;

fn last_part(place: &SourcePath) -> &str {
    place.path.rsplit('/').next().unwrap_or_default()
}

impl Renderer<'_> {
    pub(super) fn addons(&mut self) {
        let root = self.root();
        let mut specs = Vec::<AddonSpec>::new();
        // Those that are not for this cluster are known too, so that `after` can name them.
        let mut known = BTreeSet::new();
        for directory in self.files.everywhere(DIRECTORY).collect::<Vec<_>>() {
            for place in self.files.list_all(&directory, false) {
                let file = last_part(&place);
                let Some(name) = file.strip_suffix(".yaml").or(file.strip_suffix(".yml")) else {
                    if !file.starts_with('.') && !file.to_uppercase().starts_with("README") {
                        self.files
                            .warn(format!("{}: it is ignored, since it is no .yaml file", self.files.name(&place)));
                    }
                    continue;
                };
                if name.starts_with('.') {
                    continue;
                }
                if !known.insert(name.to_owned()) {
                    self.files.fault::<()>(
                        &self.files.name(&place),
                        None,
                        format!("another add-on is named {name} too"),
                    );
                    continue;
                }
                let Some(output) = self.render(&place, &root) else { continue };
                let (_, tree) = &self.input.channel.0[place.source];
                let read = |text: &str| AddonSpec::read(name, &output.name, text, tree, &place.path);
                specs.extend(self.files.parse_yaml(&output, read).flatten());
            }
            self.warn_of_misplaced(&directory, &specs);
        }
        let components = self.files.everywhere("cluster/manifests").flat_map(|it| self.files.list_all(&it, true));
        known.extend(components.map(|place| last_part(&place).to_owned()));
        for spec in &specs {
            for name in spec.after.iter().filter(|name| !known.contains(*name)) {
                let hint = yaml::suggestion(name, known.iter().map(String::as_str));
                self.files.fault::<()>(&spec.file, None, format!("after: there is no add-on {name:?}{hint}"));
            }
        }
        self.result.addons = self.in_order(specs);
    }

    /// A directory there is no add-on, although one may use it.
    fn warn_of_misplaced(&self, directory: &SourcePath, specs: &[AddonSpec]) {
        // Listing also reports a directory that cannot be read.
        let places = self.files.list_all(directory, true);
        if !specs.is_empty() {
            return;
        }
        for place in places {
            self.files.warn(format!("{}: it is ignored, since an add-on is a file NAME.yaml", self.files.name(&place)));
        }
    }

    fn in_order(&self, mut waiting: Vec<AddonSpec>) -> Vec<AddonSpec> {
        let mut ordered = Vec::new();
        let is_free = |spec: &AddonSpec, all: &[AddonSpec]| all.iter().all(|other| !spec.after.contains(&other.name));
        while let Some(at) = waiting.iter().position(|spec| is_free(spec, &waiting)) {
            ordered.push(waiting.remove(at));
        }
        if let Some(first) = waiting.first() {
            let names = list_briefly(waiting.iter().map(|spec| &spec.name));
            self.files.fault::<()>(&first.file, None, format!("after: these wait for each other in a cycle: {names}"));
        }
        ordered
    }
}
