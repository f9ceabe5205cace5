//! Finds the Auto Scaling groups that others have made for a cluster, and have handed to `clm` with a tag.

use std::collections::BTreeMap;

use clm_core::eks::{NODE_GROUP_TAG, POOL_TAG};
use clm_core::roll::groups::Group;

use super::Infrastructure;
use crate::TaskError;
use crate::ports::{self, Cloud};

/// The names of a cluster's groups by their pool, which is empty for those with no such tag. EKS's own are left out.
pub async fn self_managed_groups(cloud: &dyn Cloud, cluster: &str) -> ports::Result<BTreeMap<String, Vec<String>>> {
    let mut by_pool = BTreeMap::<String, Vec<String>>::new();
    for (name, tags) in cloud.groups_with_tag(&format!("kubernetes.io/cluster/{cluster}")).await? {
        if !tags.contains_key(NODE_GROUP_TAG) {
            by_pool.entry(tags.get(POOL_TAG).map_or("", |pool| pool.trim()).to_owned()).or_default().push(name);
        }
    }
    Ok(by_pool)
}

impl Infrastructure<'_> {
    /// Their names, by pool.
    pub async fn adopted_groups(&self) -> Result<BTreeMap<String, Vec<String>>, TaskError> {
        let list = || self_managed_groups(self.cloud, self.cluster().name());
        let mut groups = self.task.read("list the Auto Scaling groups", list).await?;
        groups.remove("");
        Ok(groups)
    }

    pub async fn read_groups(&self, names: &[String]) -> Result<Vec<Group>, TaskError> {
        self.task.read("read the Auto Scaling groups", || self.cloud.groups(names)).await
    }
}
