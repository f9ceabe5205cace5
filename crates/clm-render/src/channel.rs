//! A channel's files, held in memory. Symbolic links are followed here, so that none can lead out of the tree.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub const MAX_FILE_BYTES: u64 = 16 << 20;
pub const MAX_TREE_BYTES: u64 = 256 << 20;
const MOST_LINKS: usize = 40;
/// Files and directories below one directory. Links can multiply them.
const MOST_BELOW: usize = 20_000;

/// Files by their paths, with no links among them.
pub type FileSet = BTreeMap<String, Arc<[u8]>>;

#[derive(Clone, PartialEq)]
pub enum TreeEntry {
    File(Arc<[u8]>),
    Link(String),
    /// It is there, and using it is an error for this reason.
    Refused(String),
}

impl TreeEntry {
    pub fn too_large() -> Self {
        Self::Refused(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20))
    }
}

/// One source at one revision. Paths start at the top of the repository.
#[derive(Clone, Default, PartialEq)]
pub struct Tree(pub BTreeMap<String, TreeEntry>);

impl Tree {
    pub fn of<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self(files.into_iter().map(|(path, text)| (path.to_owned(), TreeEntry::File(text.as_bytes().into()))).collect())
    }

    /// The path with every link in it followed.
    pub fn resolve(&self, path: &str) -> Result<String, String> {
        let mut ahead: Vec<&str> = path.rsplit('/').collect();
        let mut behind = Vec::new();
        let mut links = 0;
        let outside = || "it leads outside the channel".to_owned();
        while let Some(part) = ahead.pop() {
            match part {
                "" | "." => continue,
                ".." => drop(behind.pop().ok_or_else(outside)?),
                name => behind.push(name),
            }
            match self.0.get(&behind.join("/")) {
                Some(TreeEntry::Link(target)) if target.starts_with('/') => return Err(outside()),
                Some(TreeEntry::Link(_)) if links == MOST_LINKS => {
                    return Err("its symbolic links form a loop".to_owned());
                }
                Some(TreeEntry::Link(target)) => {
                    behind.pop();
                    ahead.extend(target.rsplit('/'));
                    links += 1;
                }
                Some(TreeEntry::Refused(reason)) => return Err(reason.clone()),
                _ => {}
            }
        }
        Ok(behind.join("/"))
    }

    /// `None` if there is no such file.
    pub fn read(&self, path: &str) -> Result<Option<&[u8]>, String> {
        match (self.0.get(&self.resolve(path)?), self.0.get(path)) {
            (Some(TreeEntry::File(bytes)), _) => Ok(Some(bytes)),
            (_, Some(TreeEntry::Link(target))) => Err(format!("it is a symbolic link to {target}, which is no file")),
            _ => Ok(None),
        }
    }

    /// The names in a directory, in byte order: with `directories` its real directories, else all the rest.
    pub fn list(&self, directory: &str, directories: bool) -> Result<BTreeSet<&str>, String> {
        let prefix = join(&self.resolve(directory)?, "");
        let below = self.0.range(prefix.clone()..).map_while(|(path, _)| path.strip_prefix(&prefix));
        let names = below.filter_map(|rest| match rest.split_once('/') {
            Some((name, _)) => directories.then_some(name),
            None => (!directories).then_some(rest),
        });
        Ok(names.collect())
    }

    /// The files at any depth of a directory, by their paths from there. Git's own are left out.
    pub fn files_below(&self, directory: &str) -> Result<FileSet, String> {
        let mut files = FileSet::new();
        let mut ahead = vec![String::new()];
        let mut count = 0;
        let mut bytes = 0;
        while let Some(inner) = ahead.pop() {
            let path = join(directory, &inner);
            let blame = |fault: String| format!("{}: {fault}", path.trim_end_matches('/'));
            let real = self.resolve(&path).map_err(blame)?;
            if let Some(TreeEntry::File(content)) = self.0.get(&real)
                && !inner.is_empty()
            {
                bytes += content.len() as u64;
                files.insert(inner, content.clone());
                continue;
            }
            let mut names = self.list(&real, true).map_err(blame)?;
            names.extend(self.list(&real, false).map_err(blame)?);
            if names.is_empty() && !inner.is_empty() {
                return Err(blame("it is a symbolic link that leads nowhere".to_owned()));
            }
            count += names.len();
            if count > MOST_BELOW || bytes > MAX_TREE_BYTES {
                let limits = format!("{MOST_BELOW} files or {} MiB", MAX_TREE_BYTES >> 20);
                return Err(format!("{directory}: it has more than {limits}, with links followed"));
            }
            ahead.extend(names.into_iter().filter(|name| *name != ".git").map(|name| join(&inner, name)));
        }
        Ok(files)
    }
}

/// The top of a source is the empty path.
pub(crate) fn join(directory: &str, name: &str) -> String {
    if directory.is_empty() { name.to_owned() } else { format!("{directory}/{name}") }
}

/// The config sources in flag order, each with its name.
#[derive(Clone, Default)]
pub struct Channel(pub Vec<(String, Arc<Tree>)>);

impl Channel {
    /// Whether any file has one of the words. A fact that none mentions is not looked up.
    pub fn mentions(&self, words: &[&str]) -> bool {
        self.0.iter().flat_map(|(_, tree)| tree.0.values()).any(|entry| match entry {
            TreeEntry::File(bytes) => {
                clm_core::yaml::decode(bytes).is_ok_and(|text| words.iter().any(|word| text.contains(word)))
            }
            _ => false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_followed_inside_the_tree_only() {
        let mut tree = Tree::of([("a/real/f", "text")]);
        for (path, target) in
            [("a/dir", "real"), ("a/f", "dir/f"), ("a/up", "../../x"), ("a/abs", "/x"), ("a/o", "o"), ("a/no", "gone")]
        {
            tree.0.insert(path.into(), TreeEntry::Link(target.into()));
        }
        assert_eq!(tree.read("a/f"), Ok(Some(&b"text"[..])));
        assert_eq!(tree.read("a/dir/g"), Ok(None));
        for (path, fault) in
            [("a/up", "outside"), ("a/abs", "outside"), ("a/../../x", "outside"), ("a/o", "loop"), ("a/no", "no file")]
        {
            assert!(tree.read(path).unwrap_err().contains(fault), "{path}");
        }
        assert_eq!(tree.list("a", true), Ok(BTreeSet::from(["real"])));
    }
}
