//! Checks that a cluster can be reached with the rights that an update needs. No call is tried twice.

use std::time::Duration;

use clm_core::cluster::{Lifecycle, Platform};
use clm_core::{list_briefly, time};
use serde::Serialize;

use super::{Provisioner, RenderInput, Request};
use crate::ports::{self, Access, ClusterApi, Error};

const PATIENCE: Duration = Duration::from_secs(20);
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
/// What nearly every channel applies. A plan tries the channel's own objects.
const APPLY_RIGHTS: [(&str, &str); 3] =
    [("patch", "configmaps"), ("patch", "deployments.apps"), ("create", "namespaces")];
const IAM_ADVICE: &str = "attach deploy/iam/cluster-account.json to the role that clm has in this account";

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Finding {
    pub subject: String,
    pub check: String,
    pub ok: bool,
    pub detail: String,
    /// What to do about it.
    pub advice: Option<String>,
}

pub struct Examination {
    pub subject: String,
    pub findings: Vec<Finding>,
}

impl Examination {
    pub fn of(subject: impl ToString) -> Self {
        Self { subject: subject.to_string(), findings: Vec::new() }
    }

    pub fn note(&mut self, check: &str, outcome: Result<String, String>, advice: &str) {
        let (subject, check, ok) = (self.subject.clone(), check.to_owned(), outcome.is_ok());
        let (detail, advice) = (outcome.unwrap_or_else(|fault| fault), (!ok).then(|| advice.to_owned()));
        self.findings.push(Finding { subject, check, ok, detail, advice });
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
        lacking.extend((!api.allows(verb, resource).await?).then(|| format!("{verb} {resource}")));
    }
    match lacking.is_empty() {
        true => Ok(((), "they are granted".to_owned())),
        false => Err(Error::permanent(format!("it may not {}", list_briefly(lacking)))),
    }
}

impl Provisioner {
    /// Gives the way in that the cloud tells of, or `None` if there is no API server to try.
    async fn examine_account(&self, exam: &mut Examination, request: &Request) -> Option<Option<Access>> {
        let cluster = &request.cluster;
        let open = async {
            Ok((self.provider.open(cluster).await?, format!("{} in {}", cluster.account_id(), cluster.region)))
        };
        let advice =
            "give the process AWS credentials, and with --assumed-role a role in this account that trusts them";
        let cloud = exam.check("AWS account", advice, open).await?;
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
        let find = async {
            let plane = self.provider.open(cluster).await?.control_plane(cluster.name()).await?;
            let access = plane.ok_or(Error::permanent(format!("there is no EKS cluster {}", cluster.name())))?.access;
            Ok((Some(access.clone()), access.server))
        };
        exam.check("EKS", "the record's alias must be the EKS cluster's name; a new cluster must be `requested`", find)
            .await
    }

    async fn examine_plugin(&self, exam: &mut Examination, request: &Request) {
        let list = async {
            let mut input = RenderInput::new(self.sources.load(&request.revision).await?, request, &self.options);
            input.settle_items();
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

    pub async fn examine(&self, request: &Request, exam: &mut Examination) {
        let cluster = &request.cluster;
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
        let drains = if cluster.platform() == Some(Platform::Kubernetes) { &[][..] } else { &DRAIN_RIGHTS };
        let advice = "apply manifests/clm-rbac.yaml, and put clm's user in the group clm";
        exam.check("Kubernetes rights", advice, rights(api.as_ref(), &[drains, &APPLY_RIGHTS].concat())).await;
    }
}
