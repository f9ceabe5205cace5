//! What a branch changes in a registry or a policy that lives in the channel's repository.

use std::collections::BTreeMap;

use anyhow::Result;
use clm_core::cluster::ClusterId;
use clm_core::edits::differences;
use clm_core::registry::Listing;
use clm_engine::ports::{Kind, PolicySource, Registry};
use clm_sources::{GitFile, GitRegistry};
use similar::TextDiff;

/// The registry's and the policy's own changes. What follows from them is in each cluster's plan.
#[derive(Default)]
pub struct Edits {
    /// The changed fields, without their values, which may be secret.
    pub fields: BTreeMap<ClusterId, Vec<String>>,
    pub added: Vec<ClusterId>,
    pub removed: Vec<ClusterId>,
    /// A unified diff.
    pub policy: String,
}

impl Edits {
    pub async fn compare_registry(&mut self, file: GitFile, on_branch: &Listing) -> Result<()> {
        let before = match GitRegistry::new(file).list().await {
            // The branch may be what adds or repairs the file.
            Err(error) if error.kind == Kind::Permanent => Listing::default(),
            listing => listing?,
        };
        let mut before: BTreeMap<_, _> =
            before.entries.iter().map(|entry| (&entry.cluster.id, &entry.cluster)).collect();
        for cluster in on_branch.entries.iter().map(|entry| &entry.cluster) {
            match before.remove(&cluster.id).map(|before| differences(before, cluster)) {
                None => self.added.push(cluster.id.clone()),
                Some(fields) if fields.is_empty() => {}
                Some(fields) => _ = self.fields.insert(cluster.id.clone(), fields),
            }
        }
        self.removed = before.into_keys().cloned().collect();
        Ok(())
    }

    /// Fails if the branch's policy is not valid.
    pub async fn compare_policy(&mut self, file: GitFile, branch: &str) -> Result<()> {
        let on_branch = GitFile { branch: branch.to_owned(), ..file.clone() };
        on_branch.policy().await?;
        let before = match file.read().await {
            Err(error) if error.kind == Kind::Permanent => Default::default(),
            bytes => bytes?,
        };
        let after = on_branch.read().await?;
        let [before, after] = [&before, &after].map(|bytes| clm_core::yaml::decode(bytes).unwrap_or_default());
        self.policy = TextDiff::from_lines(&*before, &*after).unified_diff().context_radius(2).to_string();
        Ok(())
    }

    /// For a cluster's plan.
    pub fn of(&self, id: &ClusterId) -> Vec<String> {
        match self.fields.get(id) {
            _ if self.added.contains(id) => vec!["the whole record".to_owned()],
            fields => fields.cloned().unwrap_or_default(),
        }
    }
}
