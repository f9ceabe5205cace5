//! A channel and a cluster's record, with all that is known for rendering the one for the other. No I/O.

use std::sync::Arc;

use clm_core::Strings;
use clm_core::cluster::{Cluster, NodePool, Platform};
use clm_core::kube_version::KubeVersion;
use clm_core::settings::PoolSettings;
use clm_render::{Channel, Facts, Fault, Input, Rendering, Rules, defaults, render, share_with_pools};

use super::{Options, UpdateRequest};
use crate::go_clm;

/// Stand-ins, with which the channel of an EKS cluster that does not exist yet can be checked.
const UNKNOWN_CONTROL_PLANE: [(&str, &str); 4] = [
    ("eks_endpoint", "https://not-yet-known.invalid"),
    ("eks_certificate_authority_data", "bm90LXlldC1rbm93bg=="),
    ("eks_oidc_issuer_url", "https://not-yet-known.invalid/id/0"),
    ("service_cidr", "10.100.0.0/16"),
];

#[derive(Clone)]
pub struct RenderInput {
    pub channel: Channel,
    listed: Arc<Cluster>,
    /// With its defaults, once the items are settled. Its pools have only their own items.
    pub cluster: Cluster,
    account: Arc<[Arc<Cluster>]>,
    pub facts: Facts,
    /// What EKS says of the cluster. Only the cluster gets these, and not its pools.
    pub control_plane_items: Strings,
    pub bucket: String,
    options: Options,
}

impl RenderInput {
    pub fn new(channel: Channel, request: &UpdateRequest, options: &Options) -> Self {
        let listed = request.cluster.clone();
        let account = request.account.clone();
        let bucket = options.bucket.as_deref().unwrap_or("cluster-lifecycle-manager-{account}-{region}");
        let bucket = bucket.replace("{account}", listed.account_id()).replace("{region}", &listed.region);
        Self {
            channel,
            cluster: Cluster::clone(&listed),
            listed,
            account,
            facts: Default::default(),
            control_plane_items: Default::default(),
            bucket,
            options: options.clone(),
        }
    }

    /// Adds the channel's defaults to the cluster's items.
    pub fn settle_items(&mut self) -> Rendering {
        let (mut items, mut rendering) = defaults(&self.channel, &self.listed, &self.account, &self.facts);
        let findings = &mut rendering.findings;
        // The fleet is planned from the registry alone, before any channel is rendered.
        if items.get("maintenance_window").is_some_and(|window| !window.is_empty()) {
            let message = "maintenance_window has no effect as a default; set it in the registry, or windows in the rollout policy".to_owned();
            findings.faults.push(Fault::new("cluster/config-defaults.yaml", None, message));
        }
        if items.contains_key("cluster_update_block") {
            findings
                .warnings
                .push("cluster/config-defaults.yaml: cluster_update_block has no effect as a default".to_owned());
        }
        items.extend(self.listed.config_items.clone());
        self.cluster.config_items = items;
        for (_, tree) in &self.channel.0 {
            let fault = |line, message: String| Fault::new(Rules::PATH, line, message);
            match Rules::read(tree) {
                Ok(rules) => {
                    findings.warnings.extend(Rules::uses(&self.listed, &rules.deprecated_items, "deprecated"));
                    findings.faults.extend(
                        Rules::uses(&self.listed, &rules.removed_items, "removed")
                            .into_iter()
                            .map(|message| fault(None, message)),
                    );
                }
                Err(error) => findings.faults.push(fault(Some(error.line), error.message)),
            }
        }
        rendering
    }

    /// For when EKS cannot be asked: what the registry says of the control plane, or else stand-ins.
    pub fn assume_control_plane(&mut self) {
        if self.cluster.is_on_eks() {
            let item =
                |(key, stand_in): (&str, &str)| (key.to_owned(), self.cluster.item(key).unwrap_or(stand_in).to_owned());
            self.control_plane_items = UNKNOWN_CONTROL_PLANE.map(item).into();
        }
    }

    pub fn render(&self, provisional: bool) -> Rendering {
        let mut cluster = self.cluster.clone();
        share_with_pools(&mut cluster);
        cluster.config_items.extend(self.control_plane_items.clone());
        let mut facts = self.facts.clone();
        if let Some(endpoint) = self.control_plane_items.get("eks_endpoint") {
            let zone = cluster.hosted_zone().map(|zone| clm_render::Fact::Text(zone.to_owned()));
            facts.cluster.values.extend(zone.map(|zone| ("hosted_zone".to_owned(), zone)));
            cluster.api_server_url.clone_from(endpoint);
        }
        let Self { channel, account, bucket, .. } = self;
        let mut rendering = render(&Input {
            channel,
            cluster: &cluster,
            account,
            facts: &facts,
            bucket,
            manage_etcd: self.options.manage_etcd,
            provisional,
        });
        if self.cluster.platform() == Some(Platform::ExistingEks) {
            let fault = KubeVersion::wanted_by(&self.cluster.config_items).err();
            rendering.findings.faults.extend(fault.map(|message| Fault::new("the cluster", None, message)));
        }
        for pool in &self.cluster.node_pools {
            let fault = self.settings(Some(pool)).err();
            rendering
                .findings
                .faults
                .extend(fault.map(|message| Fault::new(&format!("node pool {}", pool.name), None, message)));
        }
        rendering
    }

    /// Flags, then the cluster's items, then the pool's. A pool that the registry no longer lists has none.
    pub fn settings(&self, pool: Option<&NodePool>) -> Result<PoolSettings, String> {
        let mut items = self.cluster.config_items.clone();
        items.extend(pool.iter().flat_map(|pool| pool.config_items.clone()));
        let mut roll = self.options.roll.with_items(&items)?;
        roll.strategy = roll.strategy.or(Some(go_clm::default_strategy(&self.cluster)));
        let roll = if pool.is_some_and(NodePool::is_master) { roll.for_control_plane() } else { roll };
        Ok(PoolSettings { roll, drain: self.options.drain.with_items(&items)? })
    }
}
