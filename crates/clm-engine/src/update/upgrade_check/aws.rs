//! Reads what only AWS can tell for the check.

use clm_core::Strings;
use clm_core::cluster::MANAGED;
use clm_core::eks::node_groups;
use clm_core::finding::{Check, Finding};
use clm_core::kube_version::KubeVersion;
use clm_core::node::Node;
use clm_core::upgrade_check::{PodSpec, aws};

use super::Checker;
use crate::TaskError;
use crate::update::eks::EksAccess;

const RIGHTS: &str = "give clm's role the policy for this provider from deploy/iam, and try again";

impl Checker<'_> {
    fn note(&mut self, check: Check, what: &str, found: Result<Vec<Finding>, TaskError>) -> Result<(), TaskError> {
        let found = self.seen_with(RIGHTS, &[check], what, found)?;
        self.findings.extend(found.into_iter().flatten());
        Ok(())
    }

    async fn addons(&self, eks: EksAccess<'_>, target: KubeVersion) -> Result<Vec<Finding>, TaskError> {
        // A stack names its add-ons' versions itself.
        let cluster = self.update.cluster();
        let items = if cluster.has_stacks() { Strings::new() } else { cluster.config_items.clone() };
        let choices = eks.choose_addons(&items, target).await?;
        Ok(choices.into_iter().filter_map(|(_, choice)| choice.err().map(|finding| *finding)).collect())
    }

    /// CloudFormation would move the control plane first, and then be unable to take it back.
    pub(super) async fn stack_addons(&mut self, versions: &Strings, target: KubeVersion) -> Result<(), TaskError> {
        let Some(eks) = self.update.eks() else { return Ok(()) };
        for (name, version) in versions {
            let offers = eks.addon_offers(name, target).await;
            let found = offers.map(|offers| Vec::from_iter(aws::unfit_addon(name, version, &offers, target)));
            self.note(Check::EKS_ADDON, "the versions of EKS add-ons", found)?;
        }
        Ok(())
    }

    async fn lagging_groups(&self, eks: EksAccess<'_>, server: KubeVersion) -> Result<Vec<Finding>, TaskError> {
        let cluster = self.update.cluster();
        let mut findings = Vec::new();
        for name in eks.node_group_names().await? {
            let mut pools = cluster.node_pools.iter().filter(|pool| cluster.backend_of(pool) == MANAGED);
            let is_pool = pools.any(|pool| node_groups::name_of(pool) == name);
            findings.extend(aws::lagging_node_group(&eks.node_group(&name).await?, server, is_pool));
        }
        Ok(findings)
    }

    pub async fn eks(&mut self, server: KubeVersion, target: KubeVersion) -> Result<(), TaskError> {
        let update = self.update;
        let Some(eks) = update.eks() else { return Ok(()) };
        if target.minor <= server.minor {
            return Ok(());
        }
        let found = self.addons(eks, target).await;
        self.note(Check::EKS_ADDON, "the versions of EKS add-ons", found)?;
        let found = self.lagging_groups(eks, server).await;
        self.note(Check::EKS_NODE_GROUP, "the managed node groups", found)?;
        let insights = update.task.read("list the insights", || eks.cloud.insights(eks.name)).await;
        self.note(Check::EKS_INSIGHT, "EKS's upgrade insights", insights.map(|it| aws::insights(&it, target)))
    }

    pub(super) async fn addresses(&mut self, nodes: &[Node], pods: &[PodSpec]) -> Result<(), TaskError> {
        let update = self.update;
        let Some(account) = update.account() else { return Ok(()) };
        let on_instances = nodes.iter().map(Node::machine_id).filter(|id| id.starts_with("i-"));
        let instances: Vec<String> = on_instances.map(str::to_owned).collect();
        let subnets = update.task.read("read the subnets", || account.cloud.subnets_of(&instances)).await;
        let surge = update.input.settings(None)?.roll.max_surge;
        let is_eks = update.cluster().is_on_eks();
        let judge = |subnet| aws::addresses(&subnet, nodes, pods, surge, is_eks);
        self.note(
            Check::ADDRESSES,
            "the subnets' free addresses",
            subnets.map(|all| all.into_iter().filter_map(judge).collect()),
        )
    }
}
