//! Checks that a cluster can be reached with the rights that an update needs. No call is tried twice.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::{Cluster, Lifecycle, Platform};
use clm_core::{list_briefly, time, yaml};
use clm_render::sops::{self, Encrypted};
use clm_render::{Channel, TreeEntry, addons};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::{Provisioner, UpdateRequest, self_managed_groups};
use crate::ports::{self, Access, Cloud, ClusterApi, Error};
use crate::{Clock, Task};

/// For one check.
pub const PATIENCE: Duration = Duration::from_secs(20);
const DRAIN_RIGHTS: [(&str, &str); 11] = [
    ("list", "nodes"),
    ("watch", "nodes"),
    ("patch", "nodes"),
    ("watch", "pods"),
    ("create", "pods/eviction"),
    ("watch", "poddisruptionbudgets.policy"),
    ("get", "deployments.apps"),
    ("get", "replicasets.apps"),
    ("get", "statefulsets.apps"),
    ("get", "persistentvolumes"),
    ("list", "volumeattachments.storage.k8s.io"),
];
const HOST_RIGHTS: [(&str, &str); 4] =
    [("create", "pods"), ("delete", "pods"), ("get", "pods/log"), ("get", "leases.coordination.k8s.io")];
/// What nearly every channel applies, and the inventory needs. A plan tries the channel's own objects.
const APPLY_RIGHTS: [(&str, &str); 4] =
    [("patch", "configmaps"), ("patch", "secrets"), ("patch", "deployments.apps"), ("create", "namespaces")];
const IAM_ADVICE: &str = "attach deploy/iam/cluster-account.json to the role that clm has in this account";
const EKS_ADVICE: &str =
    "the record's alias must be the EKS cluster's name; one that clm is to make must be `requested`";

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Diagnosis {
    pub subject: String,
    pub check: String,
    pub ok: bool,
    pub detail: String,
    /// What to do about it.
    pub advice: Option<String>,
}

pub struct Examination {
    pub subject: String,
    pub findings: Vec<Diagnosis>,
}

impl Examination {
    pub fn of(subject: impl ToString) -> Self {
        Self { subject: subject.to_string(), findings: Vec::new() }
    }

    pub fn note(&mut self, check: &str, outcome: Result<String, String>, advice: &str) {
        let subject = self.subject.clone();
        let check = check.to_owned();
        let ok = outcome.is_ok();
        let detail = outcome.unwrap_or_else(|fault| fault);
        let advice = (!ok).then(|| advice.to_owned());
        self.findings.push(Diagnosis { subject, check, ok, detail, advice });
    }

    /// The work gives what it found, and a few words on that.
    pub async fn check<T>(
        &mut self,
        check: &str,
        advice: &str,
        work: impl Future<Output = ports::Result<(T, String)>>,
    ) -> Option<T> {
        let late = |_| Error::transient(format!("there is no answer in {}", time::show(PATIENCE)));
        let result = tokio::time::timeout(PATIENCE, work).await.map_err(late).flatten();
        self.note(check, result.as_ref().map(|(_, words)| words.clone()).map_err(ToString::to_string), advice);
        result.ok().map(|(found, _)| found)
    }
}

async fn rights(api: &dyn ClusterApi, wanted: &[(&str, &str)]) -> ports::Result<((), String)> {
    let mut lacking = Vec::new();
    for (verb, resource) in wanted {
        if !api.allows(verb, resource).await? {
            lacking.push(format!("{verb} {resource}"));
        }
    }
    if lacking.is_empty() {
        Ok(((), "they are granted".to_owned()))
    } else {
        Err(Error::permanent(format!("it may not {}", list_briefly(lacking))))
    }
}

async fn eks_access(cloud: &dyn Cloud, cluster: &Cluster) -> ports::Result<(Option<Access>, String)> {
    let plane = cloud.control_plane(cluster.name()).await?;
    let access = plane.ok_or(Error::permanent(format!("there is no EKS cluster {}", cluster.name())))?.access;
    Ok((Some(access.clone()), access.server))
}

/// The programs that a channel may need for a cluster. They are told from the text, since nothing can be rendered
/// without them.
fn needed_programs(channel: &Channel, cluster: &Cluster) -> BTreeSet<&'static str> {
    let mut needed = BTreeSet::new();
    for (path, entry) in channel.0.iter().flat_map(|(_, tree)| &tree.0) {
        let TreeEntry::File(bytes) = entry else { continue };
        needed.extend(Encrypted::recognise(path, bytes).map(|_| ports::SOPS));
        if !path.starts_with(addons::DIRECTORY) {
            continue;
        }
        let text = yaml::decode(bytes).unwrap_or_default();
        for program in [ports::HELM, ports::KUSTOMIZE] {
            let has_key = |line: &str| line.contains(&format!("{program}:")) || line.contains(&format!("{program}\":"));
            if text.lines().any(|line| !line.starts_with('#') && has_key(line)) {
                needed.insert(program);
            }
        }
    }
    let has_items = cluster.config_items.values().any(|value| value.starts_with(sops::ITEM_PREFIX));
    if has_items {
        needed.insert(ports::SOPS);
    }
    needed
}

impl Provisioner {
    async fn examine_programs(&self, exam: &mut Examination, request: &UpdateRequest) {
        let channel = self.sources.load(&request.revision).await.unwrap_or_default();
        for program in needed_programs(&channel, &request.cluster) {
            let version = async { self.tools.version(program).await.map(|version| ((), version)) };
            exam.check(program, &format!("install {program}, or use clm's image, which has it"), version).await;
        }
    }

    /// Gives the way in that the cloud tells of, or `None` if there is no API server to try.
    async fn examine_account(&self, exam: &mut Examination, request: &UpdateRequest) -> Option<Option<Access>> {
        let cluster = &request.cluster;
        let open = async {
            Ok((self.provider.open(cluster).await?, format!("{} in {}", cluster.account_id(), cluster.region)))
        };
        let advice =
            "give the process AWS credentials, and with --assumed-role a role in this account that trusts them";
        let cloud = exam.check("AWS account", advice, open).await?;
        if !cluster.has_stacks() {
            let name = cluster.name();
            let access = exam.check("EKS", EKS_ADVICE, eks_access(cloud.as_ref(), cluster)).await?;
            let read = async {
                let (groups, addons, _) = tokio::try_join!(
                    cloud.node_group_names(name),
                    cloud.eks_addons(name),
                    self_managed_groups(cloud.as_ref(), name)
                )?;
                let found = format!("it has {} managed node groups and {} add-ons", groups.len(), addons.len());
                Ok(((), format!("{found}; the rights to update them are not tested")))
            };
            exam.check(
                "AWS rights",
                "attach deploy/iam/existing-eks.json to the role that clm has in this account",
                read,
            )
            .await;
            return Some(access);
        }
        let read = async {
            let (stack, _, _) = tokio::try_join!(
                cloud.stack(&cluster.local_id),
                cloud.groups(std::slice::from_ref(&cluster.local_id)),
                cloud.sick_zones()
            )?;
            let words = stack.as_ref().map_or("there is no cluster stack yet".to_owned(), |it| {
                format!("the cluster stack is in {}", it.status)
            });
            Ok((stack.is_some(), words))
        };
        let has_stack = exam.check("AWS rights", IAM_ADVICE, read).await?;
        if !has_stack && cluster.lifecycle() != Some(Lifecycle::Ready) {
            return None;
        }
        if cluster.platform() != Some(Platform::Eks) {
            return Some(None);
        }
        exam.check("EKS", EKS_ADVICE, eks_access(cloud.as_ref(), cluster)).await
    }

    async fn examine_plugin(&self, exam: &mut Examination, request: &UpdateRequest) {
        let list = async {
            let task = Task::new(Clock::System, CancellationToken::new(), Arc::new(()));
            let input = self.without_rendering(&task, request).await.map_err(Error::permanent)?.input;
            let name = input.cluster.item("plugin").ok_or(Error::permanent("the config item plugin is missing"))?;
            Ok((
                (),
                format!(
                    "{name} lists {} machines",
                    self.provider.plugin(name)?.list(&input.cluster).await?.machines.len()
                ),
            ))
        };
        exam.check("plugin", "see docs/plugins.md for its config items and its environment", list).await;
    }

    pub async fn examine(&self, request: &UpdateRequest, exam: &mut Examination) {
        let cluster = &request.cluster;
        self.examine_programs(exam, request).await;
        if cluster.needs_plugin() {
            self.examine_plugin(exam, request).await;
        }
        let Some(access) = (if cluster.is_on_aws() { self.examine_account(exam, request).await } else { Some(None) })
        else {
            return;
        };
        let connect = async {
            let api = self.connector.connect(cluster, access).await?;
            api.ping().await.map(|()| (api, "it is ready".to_owned()))
        };
        let advice =
            "check that it runs, and the way in: its context in --kubeconfig, or its api_server_url and --token";
        let Some(api) = exam.check("API server", advice, connect).await else { return };
        let drains = match cluster.platform() {
            Some(Platform::Kubernetes) if cluster.node_pools.is_empty() => Vec::new(),
            Some(Platform::Kubernetes) => [&DRAIN_RIGHTS[..], &HOST_RIGHTS].concat(),
            _ => DRAIN_RIGHTS.to_vec(),
        };
        let advice = "apply manifests/clm-rbac.yaml, and put clm's user in the group clm";
        exam.check("Kubernetes rights", advice, rights(api.as_ref(), &[&drains[..], &APPLY_RIGHTS].concat())).await;
    }
}
