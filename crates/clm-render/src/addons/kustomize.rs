//! Gathers an overlay with its bases, so that `kustomize` can build it from a copy that has nothing else.

use clm_core::yaml;

use super::existing;
use super::paths::normalise;
use crate::channel::{FileSet, Tree, join};

pub(super) const FILE_NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// The lists whose entries are paths, or whole documents.
const PATH_LISTS: [&str; 9] = [
    "bases",
    "components",
    "configurations",
    "crds",
    "generators",
    "patchesStrategicMerge",
    "resources",
    "transformers",
    "validators",
];

#[derive(Clone)]
pub struct Overlay {
    pub directory: String,
    /// By their paths from the top of the source.
    pub files: FileSet,
}

/// The paths that a kustomization names, as it writes them.
pub(super) fn references(tree: &Tree, file: &str) -> Result<Vec<String>, String> {
    let bytes = tree.read(file)?.unwrap_or_default();
    let documents = yaml::decode(bytes).and_then(|text| yaml::documents(&text));
    let documents = documents.map_err(|error| format!("{file}:{}: {}", error.line, error.message))?;
    let Some(root) = documents.first() else { return Ok(Vec::new()) };
    let items = |key: &str| root.get(key).map(yaml::Node::items).unwrap_or_default();
    let mut paths: Vec<&str> = PATH_LISTS.into_iter().flat_map(items).filter_map(|item| item.text()).collect();
    let with_path = ["patches", "patchesJson6902", "replacements"].into_iter().flat_map(items);
    paths.extend(with_path.filter_map(|item| item.get("path")?.text()));
    paths.extend(root.at(&["openapi", "path"]).and_then(yaml::Node::text));
    for generator in ["configMapGenerator", "secretGenerator"].into_iter().flat_map(items) {
        let lists = ["files", "envs"].into_iter().filter_map(|key| generator.get(key));
        let entries = lists.flat_map(yaml::Node::items).filter_map(|item| item.text());
        paths.extend(entries.map(|entry| entry.split_once('=').map_or(entry, |(_, path)| path)));
        paths.extend(generator.get("env").and_then(yaml::Node::text));
    }
    let is_document = |text: &&str| text.contains('\n') || text.starts_with('{');
    Ok(paths.into_iter().filter(|text| !is_document(text)).map(str::to_owned).collect())
}

impl Overlay {
    pub(super) fn gather(tree: &Tree, directory: String) -> Result<Self, String> {
        let mut files = FileSet::new();
        let mut ahead = vec![directory.clone()];
        let mut seen = Vec::new();
        while let Some(directory) = ahead.pop() {
            if seen.contains(&directory) {
                continue;
            }
            let own = tree.files_below(&directory)?;
            let name = FILE_NAMES.into_iter().find(|name| own.contains_key(*name));
            let file = join(&directory, name.ok_or(format!("{directory} has no kustomization.yaml"))?);
            files.extend(own.into_iter().map(|(name, bytes)| (join(&directory, &name), bytes)));
            for written in references(tree, &file)? {
                let is_remote = written.contains("://") || written.contains("?ref=") || written.starts_with("git@");
                let local = if is_remote { None } else { normalise(&directory, &written) };
                let Some(path) = local else {
                    return Err(format!("{file}: {written} is outside the source; copy it into the repository"));
                };
                let real = existing(tree, &path).map_err(|fault| format!("{file}: {fault}"))?;
                match tree.read(&real)? {
                    Some(bytes) => drop(files.insert(path, bytes.into())),
                    None => ahead.push(path),
                }
            }
            seen.push(directory);
        }
        Ok(Self { directory, files })
    }
}
