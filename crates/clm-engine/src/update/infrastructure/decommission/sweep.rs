//! Finds and deletes what a cluster owns outside its stacks.

use std::fmt;
use std::time::Duration;

use clm_core::cluster::Platform;
use clm_core::marks::KARPENTER_LABEL;
use clm_core::remnants::{Claim, NAME_TAGS, OwnerNames, Remnant, RemnantKind};
use clm_core::waiting::Reason;
use clm_core::{Strings, list_briefly};

use crate::TaskError;
use crate::ports::{self, Loose};
use crate::update::infrastructure::Infrastructure;

/// For one category. A load balancer's network interfaces take minutes to go after it.
const PATIENCE: Duration = Duration::from_secs(15 * 60);

/// Things that are listed and deleted together.
#[derive(Clone, Copy)]
pub enum Category {
    Instances,
    Balancers,
    TargetGroups,
    Records,
    Rules,
    Interfaces,
    SecurityGroups,
    Volumes,
}

pub enum Leftover {
    Instance(String),
    Loose { kind: Loose, id: String, is_free: bool },
    Remnant(Remnant),
}

impl fmt::Display for Leftover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Instance(id) => write!(f, "instance {id}"),
            Self::Loose { id, .. } => f.write_str(id),
            Self::Remnant(remnant) => remnant.fmt(f),
        }
    }
}

impl Infrastructure<'_> {
    pub async fn owner(&self) -> Result<OwnerNames, TaskError> {
        let mut owner = OwnerNames::of(self.cluster());
        owner.has_control_plane =
            self.cluster().platform() != Some(Platform::Eks) || self.find_control_plane().await?.is_some();
        Ok(owner)
    }

    async fn resources(&self, kinds: &[RemnantKind]) -> Result<Vec<Remnant>, TaskError> {
        let owner = self.owner().await?;
        let mut found = Vec::new();
        for &kind in kinds {
            let all = self.task.read("list what the cluster has made", || self.cloud.tagged(kind)).await?;
            let ours = all.into_iter().filter(|it| owner.claim(&it.tags) == Claim::Loose);
            found.extend(ours.map(|it| Remnant::Resource(kind, it.id)));
        }
        Ok(found)
    }

    async fn loose(&self, kind: Loose, selections: &[Strings]) -> Result<Vec<Leftover>, TaskError> {
        let owner = OwnerNames::of(self.cluster());
        let mut found = std::collections::BTreeMap::new();
        for tags in selections {
            let all = self.task.read("list volumes and network interfaces", || self.cloud.loose_things(kind, tags));
            let ours = all.await?.into_iter().filter(|(it, _)| owner.claim(&it.tags) != Claim::Foreign);
            found.extend(ours.map(|(it, is_free)| (it.id, is_free)));
        }
        Ok(found.into_iter().map(|(id, is_free)| Leftover::Loose { kind, id, is_free }).collect())
    }

    pub async fn find(&self, category: Category) -> Result<Vec<Leftover>, TaskError> {
        let task = self.task;
        let found = match category {
            Category::Instances => {
                let owner = OwnerNames::of(self.cluster());
                let machines = self
                    .own_machines()
                    .await?
                    .into_iter()
                    .filter(|it| it.tags.contains_key(KARPENTER_LABEL) && owner.claim(&it.tags) == Claim::Loose);
                return Ok(machines.map(|machine| Leftover::Instance(machine.id)).collect());
            }
            Category::Interfaces => {
                let of_cni = [(NAME_TAGS[1].to_owned(), self.cluster().name().to_owned())].into();
                return self.loose(Loose::Interface, &[of_cni, self.owner_tag()]).await;
            }
            Category::Volumes if self.update.options.remove_volumes => {
                return self.loose(Loose::Volume, &[self.owner_tag()]).await;
            }
            Category::Volumes => Vec::new(),
            Category::Balancers => self.resources(&[RemnantKind::ClassicBalancer, RemnantKind::Balancer]).await?,
            Category::TargetGroups => self.resources(&[RemnantKind::TargetGroup]).await?,
            Category::SecurityGroups => self.resources(&[RemnantKind::SecurityGroup]).await?,
            Category::Rules => {
                let rules = task.read("list the security groups' rules", || self.cloud.rules()).await?;
                // After the rules, so that the group of each is known.
                let groups =
                    task.read("list the security groups", || self.cloud.tagged(RemnantKind::SecurityGroup)).await?;
                self.owner().await?.rules(&groups, rules).into_iter().map(Remnant::Rule).collect()
            }
            Category::Records => match OwnerNames::of(self.cluster())
                .records(&task.read("list the DNS records", || self.cloud.records()).await?)
            {
                (claimed, errors) if errors.is_empty() => claimed.into_iter().map(Remnant::Records).collect(),
                (_, errors) => return Err(list_briefly(errors).into()),
            },
        };
        Ok(found.into_iter().map(Leftover::Remnant).collect())
    }

    /// Tries each once. Gives how many went, and why each of the others stays.
    pub async fn delete_some(&self, to_remove: &[Leftover]) -> Result<(usize, Vec<String>), TaskError> {
        let mut staying = Vec::new();
        for thing in to_remove {
            let attempt = || async {
                let result = match thing {
                    Leftover::Instance(id) => self.cloud.terminate(id).await,
                    Leftover::Loose { is_free: false, .. } => {
                        Err(ports::Error::new(ports::Kind::Conflict, "it is attached"))
                    }
                    Leftover::Loose { kind, id, .. } => self.cloud.discard(*kind, id).await,
                    Leftover::Remnant(remnant) => self.cloud.remove(remnant).await,
                };
                match result {
                    Err(error) if error.kind == ports::Kind::Conflict => Ok(Some(error.message)),
                    result => result.map(|()| None),
                }
            };
            match self.task.write(format!("delete {thing}"), attempt).await? {
                Some(why) => staying.push(format!("{thing} stays: {why}")),
                None => self.task.did(format_args!("deleted {thing}")),
            }
        }
        Ok((to_remove.len() - staying.len(), staying))
    }

    /// Until a listing shows none of them.
    pub async fn clear(&self, category: Category) -> Result<(), TaskError> {
        let look = || async {
            let found = self.find(category).await?;
            let (_, staying) = self.delete_some(&found).await?;
            Ok(if found.is_empty() {
                Ok(())
            } else if staying.is_empty() {
                Err(format!("these are being deleted: {}", list_briefly(&found)))
            } else {
                Err(list_briefly(staying))
            })
        };
        self.task.until(Reason::Deletion, PATIENCE, look).await
    }
}
