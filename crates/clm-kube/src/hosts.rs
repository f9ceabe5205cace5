//! The Pods that upgrade hosts, and the kubelets' heartbeats.

use async_trait::async_trait;
use clm_core::roll::hosts::{PodState, RUN_ANNOTATION, UpgradePod};
use clm_core::workload::{UPGRADE_LABEL, UPGRADE_NAMESPACE};
use clm_engine::ports::{Code, Error, Hosts, Kind, Result};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::api::{LogParams, PostParams};
use kube::core::Request;
use serde_json::Value;

use crate::convert;
use crate::session::{Session, labelled, within};

const LOG_LINES: i64 = 20;
const LOG_BYTES: i64 = 1 << 20;

fn exit_code(container: &ContainerStatus) -> Option<i32> {
    Some(container.state.as_ref()?.terminated.as_ref()?.exit_code)
}

fn upgrade_pod(whole: Pod) -> UpgradePod {
    let status = whole.status.clone().unwrap_or_default();
    let run_id = whole.metadata.annotations.as_ref().and_then(|all| all.get(RUN_ANNOTATION)).cloned();
    let pod = convert::pod(whole);
    let containers = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let failed = containers().find(|container| exit_code(container).is_some_and(|code| code != 0));
    let state = match (status.phase.as_deref(), &status.message, failed.and_then(exit_code)) {
        // A script that is told to end may exit with 0, although it has not done its work.
        (Some("Succeeded"), ..) if pod.deadline.is_some() => PodState::Failed("has been deleted".to_owned()),
        (Some("Succeeded"), ..) => PodState::Succeeded,
        (Some("Failed"), Some(message), _) => PodState::Failed(format!("has failed: {message}")),
        (Some("Failed"), None, Some(code)) => PodState::Failed(format!("has exited with {code}")),
        (Some("Failed"), ..) => PodState::Failed("has failed".to_owned()),
        _ if containers().any(|it| it.state.as_ref().is_some_and(|state| state.running.is_some())) => PodState::Running,
        _ => PodState::Pending(pod.reason.unwrap_or("its kubelet has not taken it up".to_owned())),
    };
    let container = failed.or(containers().find(|container| exit_code(container).is_none()));
    UpgradePod {
        name: pod.name,
        uid: pod.uid,
        node: pod.node,
        run_id: run_id.unwrap_or_default(),
        state,
        is_terminating: pod.deadline.is_some(),
        container: container.map(|container| container.name.clone()).unwrap_or_default(),
    }
}

fn upgrade_pods() -> Request {
    within::<Pod>(UPGRADE_NAMESPACE)
}

impl Session {
    async fn post_pod(&self, pod: &Value, dry_run: bool) -> Result<()> {
        let home = within::<Pod>(pod["metadata"]["namespace"].as_str().unwrap_or("default"));
        let mut request = home.create(&PostParams { dry_run, field_manager: None }, pod.to_string().into_bytes());
        // A misspelt field of a Pod that runs as root on a host must not be dropped in silence.
        if let Ok(request) = &mut request {
            *request.uri_mut() =
                format!("{}&fieldValidation=Strict", request.uri()).parse().map_err(Error::permanent)?;
        }
        self.send(request).await?.ok().map_err(|error| match &error.message {
            message if message.contains("exceeded quota") => Error { code: Code::OverQuota, ..error },
            message if dry_run && message.contains("failed calling webhook") => {
                Error { kind: Kind::Permanent, code: Code::WebhookDown, ..error }
            }
            _ => error,
        })
    }
}

#[async_trait]
impl Hosts for Session {
    async fn upgrade_pods(&self) -> Result<Vec<UpgradePod>> {
        Ok(self.pages(&upgrade_pods(), labelled(UPGRADE_LABEL)).await?.into_iter().map(upgrade_pod).collect())
    }

    async fn create_pod(&self, pod: &Value) -> Result<()> {
        self.post_pod(pod, false).await
    }

    async fn try_pod(&self, pod: &Value) -> Result<()> {
        self.post_pod(pod, true).await
    }

    async fn end_of_log(&self, pod: &UpgradePod) -> Result<String> {
        let which = LogParams {
            container: Some(pod.container.clone()).filter(|name| !name.is_empty()),
            tail_lines: Some(LOG_LINES),
            limit_bytes: Some(LOG_BYTES),
            ..LogParams::default()
        };
        self.send(upgrade_pods().logs(&pod.name, &which)).await?.text()
    }

    async fn heartbeat(&self, node: &str) -> Result<Option<Timestamp>> {
        let lease: Option<Lease> = self.lookup(&within::<Lease>("kube-node-lease"), node).await?;
        Ok(lease.and_then(|lease| lease.spec?.renew_time).map(|time| time.0))
    }
}
