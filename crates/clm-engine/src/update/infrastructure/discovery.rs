//! Learns from the cloud account what templates can use, and how to reach a managed control plane.

use clm_core::cluster::Platform;
use clm_render::{Fact, Facts, Network, best_certificate};

use super::Infrastructure;
use crate::TaskError;
use crate::ports::ManagedControlPlane;
use crate::update::eks::absent_cluster;

impl Infrastructure<'_> {
    /// What cannot be found is an error only for a template that uses it.
    pub async fn discover(&self) -> Result<Facts, TaskError> {
        let Self { update, task, cloud } = *self;
        let cluster = update.cluster();
        let channel = &update.input.channel;
        let mut facts = update.input.facts.clone();
        if channel.mentions(&Network::KEYS) {
            let network = task.ask("discover the network", || cloud.network(&cluster.config_items)).await?;
            if let Err(reason) = network
                .map_err(|error| error.message)
                .and_then(|network| network.add_to(&mut facts.cluster, &cluster.config_items))
            {
                facts.missing.extend(Network::KEYS.map(|key| (key.to_owned(), reason.clone())));
            }
        }
        let key = "load_balancer_certificate";
        if channel.mentions(&[key]) {
            let all = task.ask("list the certificates", || cloud.certificates()).await?.map_err(|error| error.message);
            let best =
                |all: Vec<_>| best_certificate(&all, cluster.api_host(), task.clock.now()).map(|best| best.arn.clone());
            match all
                .and_then(|all| best(all).ok_or(format!("no issued certificate in ACM fits {}", cluster.api_host())))
            {
                Ok(arn) => drop(facts.cluster.values.insert(key.to_owned(), Fact::Text(arn))),
                Err(reason) => drop(facts.missing.insert(key.to_owned(), reason)),
            }
        }
        if update.options.manage_etcd && cluster.platform() == Some(Platform::Aws) {
            match task.ask("look up the etcd key", || cloud.key_arn("alias/etcd-cluster")).await? {
                Ok(arn) => facts.cluster.etcd_kms_key_arn = Some(arn),
                Err(error) => drop(facts.missing.insert("etcd_kms_key_arn".to_owned(), error.message)),
            }
        }
        if cluster.has_stacks() {
            let stack = self.find_stack(&cluster.local_id).await?;
            facts.cluster.cluster_stack_outputs = stack.map(|stack| stack.outputs).unwrap_or_default();
        }
        Ok(facts)
    }

    pub async fn find_control_plane(&self) -> Result<Option<ManagedControlPlane>, TaskError> {
        let name = self.cluster().name();
        self.task.read(format!("read the EKS cluster {name}"), || self.cloud.control_plane(name)).await
    }

    /// `None` for a cluster that is not on EKS.
    pub async fn control_plane(&self) -> Result<Option<ManagedControlPlane>, TaskError> {
        if !self.cluster().is_on_eks() {
            return Ok(None);
        }
        let absent = || absent_cluster(self.cluster());
        Ok(Some(self.find_control_plane().await?.ok_or_else(absent)?))
    }
}
