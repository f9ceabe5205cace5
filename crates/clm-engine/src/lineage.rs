//! Answers the fleet planner's questions about the history and the files of revisions.

use std::collections::{BTreeMap, BTreeSet};

use clm_core::edits::EditLog;
use clm_core::fleet::{Answers, Clearance, Kinship, Lineage, Orders, Question};
use clm_core::version::Revision;
use clm_render::{Channel, Tree, TreeEntry};

use crate::Sources;
use crate::ports::{ConfigSource, Kind, Result};

/// A file of one source that a halted release has changed.
struct ChangedFile {
    source: usize,
    path: String,
    before: Option<TreeEntry>,
    after: Option<TreeEntry>,
}

/// How often each line occurs. Manifests share many of theirs.
type Lines<'a> = BTreeMap<&'a [u8], usize>;

fn lines(entry: Option<&TreeEntry>) -> Lines<'_> {
    let mut counts = Lines::new();
    if let Some(TreeEntry::File(bytes)) = entry {
        for line in bytes.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty()) {
            *counts.entry(line).or_default() += 1;
        }
    }
    counts
}

impl ChangedFile {
    fn added_lines(&self) -> Lines<'_> {
        let before = lines(self.before.as_ref());
        let mut added = lines(self.after.as_ref());
        for (line, count) in &mut added {
            *count = count.saturating_sub(before.get(line).copied().unwrap_or_default());
        }
        added
    }
}

/// Where the halted change's own files are as they were before, whether the `later` changes have carried it into other
/// files. As for a rename in git, more than half of its lines must be there.
fn find_moved(halted: &[ChangedFile], later: &[ChangedFile]) -> Option<Kinship> {
    let is_other = |file: &&ChangedFile| halted.iter().all(|it| (it.source, &it.path) != (file.source, &file.path));
    let mut gained = Lines::new();
    for (line, count) in later.iter().filter(is_other).flat_map(ChangedFile::added_lines) {
        *gained.entry(line).or_default() += count;
    }
    let mut kinship = None;
    for added in halted.iter().map(ChangedFile::added_lines) {
        let total: usize = added.values().sum();
        let moved: usize = added.iter().map(|(line, count)| *count.min(gained.get(line).unwrap_or(&0))).sum();
        if moved == total && total > 0 {
            return Some(Kinship::Repeats);
        }
        if moved * 2 > total {
            kinship = Some(Kinship::Has);
        }
    }
    kinship
}

/// `None` if the source no longer has it.
async fn load(source: &dyn ConfigSource, revision: &str) -> Result<Option<std::sync::Arc<Tree>>> {
    match source.load(revision).await {
        Err(error) if error.kind == Kind::Permanent => Ok(None),
        result => result.map(Some),
    }
}

impl Sources {
    pub(crate) async fn descends_from(&self, revision: &str, ancestor: &str) -> Result<bool> {
        // It is from a time when there were other sources.
        let Ok(ancestors) = self.split(ancestor) else { return Ok(false) };
        for (((_, source), revision), ancestor) in self.named().iter().zip(self.split(revision)?).zip(ancestors) {
            if !source.descends_from(revision, ancestor).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Both have a revision of each source. It is empty if one of those is gone.
    async fn compare(&self, before: &[&str], after: &[&str]) -> Result<Vec<ChangedFile>> {
        let mut changed = Vec::new();
        for (at, (_, source)) in self.named().iter().enumerate().filter(|(at, _)| before[*at] != after[*at]) {
            let trees = (load(source.as_ref(), before[at]).await?, load(source.as_ref(), after[at]).await?);
            let (Some(before), Some(after)) = trees else { return Ok(Vec::new()) };
            let Tree(files_before) = before.as_ref();
            let Tree(files_after) = after.as_ref();
            for path in files_before.keys().chain(files_after.keys()).collect::<BTreeSet<_>>() {
                let before = files_before.get(path).cloned();
                let after = files_after.get(path).cloned();
                if before != after {
                    changed.push(ChangedFile { source: at, path: path.clone(), before, after });
                }
            }
        }
        Ok(changed)
    }

    /// What it changed since the last earlier release whose channel differs, or else since its parent.
    async fn change_of(&self, halted: &str, before: &[String]) -> Result<Vec<ChangedFile>> {
        let parts = self.split(halted)?;
        for release in before {
            let is_earlier = match self.descends_from(halted, release).await {
                Err(error) if error.kind == Kind::Permanent => false,
                result => result?,
            };
            let changed = if is_earlier { self.compare(&self.split(release)?, &parts).await? } else { continue };
            if !changed.is_empty() {
                return Ok(changed);
            }
        }
        // Of several sources, nothing tells which one the release has changed.
        let ([(_, source)], [id]) = (self.named(), &parts[..]) else { return Ok(Vec::new()) };
        match source.parent(id).await? {
            Some(parent) => self.compare(&[&parent], &parts).await,
            None => Ok(Vec::new()),
        }
    }

    async fn kinship(&self, halted: &str, before: &[String], revision: &str) -> Result<Kinship> {
        let Ok(halted_parts) = self.split(halted) else { return Ok(Kinship::Lacks) };
        let changed = self.change_of(halted, before).await?;
        let has = |is_so| if is_so { Kinship::Has } else { Kinship::Lacks };
        if changed.is_empty() {
            return Ok(if self.descends_from(revision, halted).await? { Kinship::Follows } else { Kinship::Lacks });
        }
        let Channel(trees) = self.load(revision).await?;
        let present = |file: &ChangedFile| {
            let (_, tree) = &trees[file.source];
            let Tree(files) = tree.as_ref();
            files.get(&file.path)
        };
        if changed.iter().all(|file| present(file) == file.before.as_ref()) {
            let later = self.compare(&halted_parts, &self.split(revision)?).await?;
            return Ok(match find_moved(&changed, &later) {
                // What came before it may have been moved the other way.
                Some(kinship) if self.descends_from(revision, halted).await? => kinship,
                Some(Kinship::Repeats) if !self.descends_from(halted, revision).await? => Kinship::Repeats,
                _ => Kinship::Reverts,
            });
        }
        if changed.iter().all(|file| present(file) == file.after.as_ref()) {
            return Ok(Kinship::Repeats);
        }
        // A cluster may follow another branch in a source that the release has left alone.
        let parts = self.split(revision)?;
        let mut descends = false;
        for at in changed.iter().map(|file| file.source).collect::<BTreeSet<_>>() {
            let (_, source) = &self.named()[at];
            descends |= source.descends_from(parts[at], halted_parts[at]).await?;
        }
        Ok(has(descends))
    }

    /// Goes on after a failure, and gives the first.
    pub async fn answer(&self, questions: BTreeSet<Question>, answers: &mut Answers) -> Result<()> {
        let mut result = Ok(());
        for question in questions {
            let answer = match &question {
                Question::History { ancestor, revision } => self
                    .descends_from(revision, ancestor)
                    .await
                    .map(|is_so| if is_so { Kinship::Has } else { Kinship::Lacks }),
                Question::Change { halted, before, revision } => self.kinship(halted, before, revision).await,
            };
            result = result.and(answer.map(|answer| _ = answers.insert(question, answer)));
        }
        result.map_err(|error| error.during("cannot tell which revisions have a halted change"))
    }

    /// Why a halt keeps a revision from a cluster, for a command that acts without the controller.
    pub async fn halt_of(
        &self,
        orders: &Orders,
        edit_logs: &[&EditLog],
        revision: &Revision,
        is_first_stage: bool,
    ) -> Result<Option<String>> {
        let mut answers = Answers::new();
        loop {
            let questions = {
                let lineage = Lineage::new(orders, &answers, edit_logs);
                match lineage.clearance_for(is_first_stage, revision) {
                    Clearance::Unknown => lineage.open_questions(),
                    known => return Ok(lineage.wait(known, revision, Some(revision)).map(|wait| wait.detail)),
                }
            };
            self.answer(questions, &mut answers).await?;
        }
    }
}
