//! Puts the parts together: clusters whose nodes follow their account's instances, a registry, and a channel in git.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::eks::{NODE_GROUP_LABEL, NODE_GROUP_TAG};
use clm_sim::aws::{Account, Delays, Target};
use clm_sim::node_name;
use futures::future::{join_all, try_join_all};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use crate::aws::Endpoint;
use crate::{ControlPlane, Kubelets, Machine, NodeRunner, Repository, Watchdog, eks_drains, lock, nodes};

/// A control plane with faked or real nodes, and no cloud.
pub struct Cluster<Nodes = Kubelets> {
    pub plane: ControlPlane,
    pub kubelets: Arc<Nodes>,
    pub watchdog: Watchdog,
}

impl Cluster {
    /// With faked nodes of these names.
    pub async fn start(nodes: &[&str]) -> Result<Self> {
        let cluster = Self::empty().await?;
        for name in nodes {
            cluster.kubelets.join(name, "", "default").await?;
        }
        Ok(cluster)
    }
}

impl<Nodes: NodeRunner> Cluster<Nodes> {
    pub async fn empty() -> Result<Self> {
        let plane = ControlPlane::start_at(Nodes::API_ADDRESS).await?;
        let kubelets = Arc::new(Nodes::start(&plane).await?);
        let watchdog = Watchdog::start(plane.client.clone());
        Ok(Self { plane, kubelets, watchdog })
    }

    /// What `clm` has left on the Nodes.
    pub async fn marks(&self) -> Result<Vec<String>> {
        let nodes = self.plane.list("/api/v1/nodes").await?;
        let keys = |map: &Value| map.as_object().into_iter().flat_map(|map| map.keys().cloned()).collect::<Vec<_>>();
        let of = |node: &Value| {
            let taints = node["spec"]["taints"].as_array().into_iter().flatten();
            let taints: Vec<String> = taints.filter_map(|taint| taint["key"].as_str().map(str::to_owned)).collect();
            [keys(&node["spec"]), keys(&node["metadata"]["labels"]), keys(&node["metadata"]["annotations"]), taints]
                .concat()
        };
        // The node controller sets and lifts the last of these in its own time, after the cordon.
        let others = [
            "providerID",
            "taints",
            "pool",
            "kubernetes.io/hostname",
            "kubernetes.io/os",
            NODE_GROUP_LABEL,
            "kubernetes.io/arch",
            "beta.kubernetes.io/os",
            "beta.kubernetes.io/arch",
            "volumes.kubernetes.io/controller-managed-attach-detach",
            "alpha.kubernetes.io/provided-node-ip",
            crate::real::services::INGRESS,
            "node.alpha.kubernetes.io/ttl",
            "node.kubernetes.io/unschedulable",
        ];
        Ok(nodes.iter().flat_map(of).filter(|key| !others.contains(&key.as_str())).collect())
    }
}

/// A cluster with an account of its own.
pub struct Site<Nodes = Kubelets> {
    pub name: String,
    pub cluster: Cluster<Nodes>,
    pub account: Arc<Mutex<Account>>,
    /// Instances that ended with pods on them, or in a load balancer.
    pub violations: Arc<Mutex<Vec<String>>>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

pub struct Lab<Nodes = Kubelets> {
    pub sites: Vec<Site<Nodes>>,
    pub aws: Endpoint,
    pub repository: Repository,
    /// The registry's records. [`Lab::save_registry`] writes them out.
    pub records: Vec<Value>,
    pub folder: TempDir,
}

async fn run_machines(
    account: Arc<Mutex<Account>>,
    client: kube::Client,
    kubelets: Arc<impl NodeRunner>,
    violations: Arc<Mutex<Vec<String>>>,
) {
    let mut joined = BTreeSet::new();
    loop {
        tokio::time::sleep(Duration::from_millis(20)).await;
        let (new, mut ended): (Vec<_>, _) = {
            let mut account = lock(&account);
            account.advance(jiff::Timestamp::now());
            let up = account
                .instances()
                .filter(|(_, instance)| instance.in_service && instance.joins && joined.insert(instance.id.clone()));
            (
                up.map(|(group, instance)| (instance.clone(), group.tags.clone())).collect(),
                std::mem::take(&mut account.ended),
            )
        };
        ended.retain(|ended| joined.remove(&ended.instance.id));
        let joins = new.iter().map(async |(it, tags)| {
            let pool = tags.get("NodePool").map_or("", String::as_str);
            let provider_id = format!("aws:///{}/{}", it.zone, it.id);
            let machine = Machine { name: &node_name(&it.id), provider_id: &provider_id, pool, image: &it.image };
            kubelets.add(&machine).await?;
            if let Some(node_group) = tags.get(NODE_GROUP_TAG) {
                nodes::label(&client, machine.name, NODE_GROUP_LABEL, node_group).await?;
            }
            Ok(Vec::new())
        });
        let leaves = ended.iter().map(async |ended| {
            let lost = nodes::workload_pods(kubelets.remove(&node_name(&ended.instance.id)).await?);
            let in_balancer = matches!(ended.instance.target, Target::Healthy | Target::Draining)
                .then(|| "open connections".to_owned());
            let losses = lost.into_iter().chain(in_balancer);
            anyhow::Ok(losses.map(|loss| format!("{} ended {} with {loss}", ended.cause, ended.instance.id)).collect())
        });
        let (joins, leaves) = tokio::join!(join_all(joins), join_all(leaves));
        lock(&violations).extend(
            joins
                .into_iter()
                .chain(leaves)
                .flat_map(|result| result.unwrap_or_else(|error| vec![format!("the lab failed: {error}")])),
        );
    }
}

impl Lab {
    pub const DELAYS: Delays = Delays {
        stack: Duration::from_millis(300),
        boot: Duration::from_secs(1),
        health_check: Duration::from_millis(300),
        deregistration: Duration::from_millis(500),
    };

    /// For a command that runs in the lab's folder.
    pub const FLAGS: &str = "--registry clusters.yaml --config-source main:git:channel --kubeconfig kubeconfig --workdir work --assumed-role clm";

    /// With faked nodes.
    pub async fn start(names: &[&str], pools: &[(&str, u32, u32)]) -> Result<Self> {
        Self::with_pools(names, pools).await
    }
}

impl<Nodes: NodeRunner> Lab<Nodes> {
    /// A cluster whose name starts with `prod` is in production. Each has the same pools: name, minimum and maximum.
    pub async fn with_pools(names: &[&str], pools: &[(&str, u32, u32)]) -> Result<Self> {
        let (folder, mut sites, mut records) =
            (tempfile::Builder::new().prefix("clm-lab-").tempdir()?, Vec::new(), Vec::new());
        for (number, (name, cluster)) in
            names.iter().zip(try_join_all(names.iter().map(|_| Cluster::<Nodes>::empty())).await?).enumerate()
        {
            let id = (number + 1).to_string().repeat(12);
            let (account, violations) =
                (Arc::new(Mutex::new(Account::new(&id, Lab::DELAYS))), Arc::<Mutex<Vec<String>>>::default());
            let client = &cluster.plane.client;
            let tasks = [
                tokio::spawn(run_machines(
                    account.clone(),
                    client.clone(),
                    cluster.kubelets.clone(),
                    violations.clone(),
                )),
                tokio::spawn(eks_drains::run(account.clone(), client.clone())),
            ];
            let pool = |(name, min, max): &(&str, u32, u32)| {
                json!({
                    "name": name, "profile": if *name == "master" { "master" } else { "worker" },
                    "instance_types": ["m7i.large"], "min_size": min, "max_size": max,
                })
            };
            records.push(json!({
                "id": name, "alias": name, "local_id": name, "provider": "aws", "channel": "main",
                "lifecycle_status": "requested",
                "environment": if name.starts_with("prod") { "production" } else { "test" },
                "infrastructure_account": format!("aws:{id}"),
                "region": "eu-central-1", "config_items": {}, "node_pools": pools.iter().map(pool).collect::<Vec<_>>(),
            }));
            sites.push(Site {
                name: (*name).to_owned(),
                cluster,
                account,
                violations,
                _tasks: tasks.map(AbortOnDropHandle::new),
            });
        }
        let planes: Vec<_> = sites.iter().map(|site| (site.name.as_str(), &site.cluster.plane)).collect();
        std::fs::write(folder.path().join("kubeconfig"), ControlPlane::joint_kubeconfig(&planes))?;
        let aws = Endpoint::start(sites.iter().map(|site| site.account.clone()).collect()).await?;
        let lab =
            Self { repository: Repository::new(&folder.path().join("channel")).await?, sites, aws, records, folder };
        lab.save_registry().map(|()| lab)
    }

    /// Has EKS tell of a site's control plane, once the account has an EKS cluster of the site's name.
    pub fn offer_eks(&self, site: usize) {
        let Site { name, cluster: Cluster { plane, .. }, .. } = &self.sites[site];
        let described = json!({
            "endpoint": plane.server, "certificateAuthority": {"data": BASE64_STANDARD.encode(&plane.authority)},
            "identity": {"oidc": {"issuer": "https://issuer.example.org"}},
            "kubernetesNetworkConfig": {"serviceIpv4Cidr": "10.96.0.0/16"},
        });
        lock(&self.aws.control).eks_access.insert(name.clone(), described);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn save_registry(&self) -> Result<()> {
        std::fs::write(self.path("clusters.new"), serde_json::to_string_pretty(&json!({"clusters": self.records}))?)?;
        Ok(std::fs::rename(self.path("clusters.new"), self.path("clusters.yaml"))?)
    }

    /// `arguments` come after the lab's flags, and so override them.
    pub fn clm(&self, binary: impl AsRef<Path>, arguments: &str) -> Command {
        let mut command = Command::new(binary.as_ref());
        command.current_dir(&self.folder).args(Lab::FLAGS.split(' ')).args(arguments.split_whitespace());
        self.confine(&mut command);
        command
    }

    /// Gives a program the lab's AWS and its `helm`, `kustomize` and `sops`, with no settings or keys of the user's.
    pub fn confine(&self, command: &mut Command) {
        crate::aws::confine(command, &self.aws.url);
        let path = std::env::var_os("PATH").unwrap_or_default();
        let folders = crate::programs::path("").into_iter().chain(std::env::split_paths(&path));
        command.env("PATH", std::env::join_paths(folders).unwrap_or_default());
        command.envs(["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"].map(|key| (key, self.path("helm"))));
        command.env("SOPS_AGE_KEY_FILE", self.path("age-key")).env_remove("SOPS_AGE_KEY");
    }
}
