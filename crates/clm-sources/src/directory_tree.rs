//! Reads a channel's files from a directory.

use std::io::Read;
use std::path::Path;

use clm_render::addons::{UsedPath, used_paths};
use clm_render::{MAX_FILE_BYTES, MAX_TREE_BYTES, Tree, TreeEntry};

/// Files and directories. Links to directories multiply them, however few there are on the disk.
const MOST_ENTRIES: usize = 20_000;
/// Each is checked against every directory above it, for a loop.
const MOST_LINKS: usize = 2_000;

#[derive(Default)]
struct Reader {
    tree: Tree,
    walked: usize,
    links: usize,
    bytes: u64,
}

/// Reads `cluster/`, and the paths that its add-ons use.
pub fn read_tree(root: &Path) -> std::io::Result<Tree> {
    let root = root.canonicalize()?;
    let mut reader = Reader::default();
    if !root.join("cluster").is_dir() {
        return Err(std::io::Error::other("it has no directory named cluster, so it is not a config channel"));
    }
    let mut done: Vec<UsedPath> = Vec::new();
    let mut ahead = vec![UsedPath::whole("cluster".to_owned())];
    while !ahead.is_empty() {
        for used in ahead {
            for path in matches(&root, &used).iter().filter(|path| done.iter().all(|it| !it.covers(path))) {
                reader.walk(&root, path)?;
            }
            done.push(used);
        }
        ahead = used_paths(&reader.tree).into_iter().filter(|used| !done.contains(used)).collect();
    }
    Ok(reader.tree)
}

/// The files and directories that it stands for.
fn matches(root: &Path, used: &UsedPath) -> Vec<String> {
    let path = root.join(&used.path);
    let directory = match path.parent() {
        Some(directory) if used.is_prefix => directory,
        _ if path.symlink_metadata().is_ok() => return vec![used.path.clone()],
        _ => return Vec::new(),
    };
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let paths = entries.filter_map(|entry| Some(entry.path().strip_prefix(root).ok()?.to_str()?.to_owned()));
    paths.filter(|path| used.covers(path)).collect()
}

impl Reader {
    /// Links are followed as long as they stay inside. A linked component directory is left out, as it is in git.
    fn walk(&mut self, root: &Path, start: &str) -> std::io::Result<()> {
        let mut walk = walkdir::WalkDir::new(root.join(start)).follow_links(true).into_iter();
        let is_in_git = |real: &Path| {
            real.strip_prefix(root).is_ok_and(|inner| inner.iter().any(|part| part.eq_ignore_ascii_case(".git")))
        };
        while let Some(found) = walk.next() {
            self.walked += 1;
            self.links += usize::from(found.as_ref().map_or(true, walkdir::DirEntry::path_is_symlink));
            if self.walked > MOST_ENTRIES || self.links > MOST_LINKS {
                let limits = format!("{MOST_ENTRIES} files and directories or {MOST_LINKS} links");
                return Err(std::io::Error::other(format!("it has more than {limits}, with links followed")));
            }
            let path = match &found {
                Ok(entry) => entry.path(),
                Err(error) => error.path().unwrap_or(root),
            };
            let name = path.strip_prefix(root).unwrap_or(path).to_string_lossy().into_owned();
            let entry = match (&found, path.canonicalize()) {
                (Err(_), _) if path.is_symlink() => {
                    TreeEntry::Refused("it is a symbolic link that leads nowhere".to_owned())
                }
                (Err(error), _) => return Err(std::io::Error::other(error.to_string())),
                (_, Err(error)) => return Err(error),
                (_, Ok(real)) if !real.starts_with(root) => {
                    TreeEntry::Refused("it leads outside the channel".to_owned())
                }
                // A checkout's configuration can hold the token that it was cloned with.
                (_, Ok(real)) if is_in_git(&real) => TreeEntry::Refused("it leads into git's own files".to_owned()),
                (Ok(entry), _) if entry.file_type().is_dir() => {
                    if entry.path_is_symlink() && path.parent() == Some(&root.join("cluster/manifests")) {
                        walk.skip_current_dir();
                    }
                    continue;
                }
                (Ok(entry), _) if entry.file_type().is_file() => read_file(path, &mut self.bytes)?,
                _ => TreeEntry::Refused("it is no regular file".to_owned()),
            };
            if found.is_ok_and(|entry| entry.file_type().is_dir()) {
                walk.skip_current_dir();
            }
            self.tree.0.insert(name, entry);
        }
        Ok(())
    }
}

fn read_file(path: &Path, total: &mut u64) -> std::io::Result<TreeEntry> {
    let mut bytes = Vec::new();
    let size = std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64;
    *total += size;
    match size {
        _ if *total > MAX_TREE_BYTES => {
            Err(std::io::Error::other(format!("it is larger than {} MiB", MAX_TREE_BYTES >> 20)))
        }
        ..=MAX_FILE_BYTES => Ok(TreeEntry::File(bytes.into())),
        _ => Ok(TreeEntry::too_large()),
    }
}
