//! `clm check` for one cluster.

use clm_core::finding::{Check, Finding};
use clm_core::kube_version::KubeVersion;
use clm_render::Rendering;
use serde::Serialize;

use crate::pools::{BackendPools, backend_faults};
use crate::ports::Code;
use crate::update::upgrade_check::Checker;
use crate::update::{Provisioner, UpdateContext, UpdateRequest};
use crate::{Task, TaskError};

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    /// Both are empty if the API server cannot be asked.
    pub from: String,
    pub to: String,
    pub findings: Vec<Finding>,
}

/// What an update refuses outright.
fn refused(check: Check, why: String) -> Finding {
    let finding = check.finds("", "the record", format!("cannot work: {why}"), "correct the registry or the channel");
    Finding { can_be_waived: false, ..finding }
}

async fn pool_findings(update: &UpdateContext<'_>, rendering: &Rendering) -> Result<Vec<Finding>, TaskError> {
    let mut findings = Vec::new();
    for pools in BackendPools::all(update) {
        let error = match pools.backend.check(&pools.specs(&rendering.pools)).await {
            Ok(_) => continue,
            Err(TaskError::Cancelled) => return Err(TaskError::Cancelled),
            Err(TaskError::Failed(error)) => error,
        };
        let why = update.task.mask(&error.message);
        findings.push(match error.code {
            Code::Forbidden | Code::NoAnswer | Code::WebhookDown => {
                Check::POOL.could_not_look("the node pools", why, "run `clm doctor`")
            }
            _ => refused(Check::POOL, why),
        });
    }
    Ok(findings)
}

impl Provisioner {
    /// Without `target`, it checks for the item `kubernetes_version` if that is another minor version than the
    /// server's, and else for the next one. A channel that does not render leaves the other checks as they are.
    pub async fn check(
        &self,
        task: &Task,
        request: &UpdateRequest,
        target: Option<KubeVersion>,
    ) -> Result<CheckReport, TaskError> {
        let work = async {
            let update = self.without_rendering(task, request).await?;
            let api = update.api().await?.as_ref();
            task.abortable(api.ping()).await?.map_err(|error| error.during("cannot reach the API server"))?;
            let server = update.server_version().await?;
            let mut checker = Checker::new(&update, api);
            let wanted = match KubeVersion::wanted_by(&update.cluster().config_items) {
                Ok(wanted) => wanted.filter(|wanted| wanted.minor != server.minor),
                Err(why) => {
                    checker.findings.push(refused(Check::VERSION, why));
                    None
                }
            };
            let target = target.or(wanted).unwrap_or(KubeVersion::of_minor(server.minor + 1));

            let faults = backend_faults(update.cluster());
            checker.findings.extend(faults.iter().map(|fault| refused(Check::POOL, fault.to_string())));
            let nodes = checker.seen(&[Check::KUBELET_SKEW, Check::RESTART], "the nodes", update.nodes().await)?;
            checker.versions(server, target, nodes.as_deref().unwrap_or_default()).await?;
            let contents = async {
                let (rendered, rendering) = self.prepare_with_pools(task, request).await?;
                let contents = rendered.contents(&rendering, Some(api)).await?;
                checker.findings.extend(pool_findings(&rendered, &rendering).await?);
                Ok(contents)
            };
            let contents = contents.await;
            checker.channel(contents.as_ref().map_err(TaskError::clone), target).await?;
            if let Some(nodes) = &nodes {
                checker.workloads(nodes).await?;
            }
            checker.eks(server, target).await?;
            Ok(CheckReport { from: server.to_string(), to: target.to_string(), findings: checker.finish() })
        };
        work.await.map_err(|error| task.masked(error))
    }
}
