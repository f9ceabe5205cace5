//! Waits for objects to become healthy, or to be gone.

use std::time::Duration;

use clm_core::health::{Deadline, Lack};
use clm_core::list_briefly;
use clm_core::manifest::{Deletion, Manifest, Propagation};
use clm_core::waiting::Reason;
use clm_core::workload::{Requirement, Selector};
use futures::{StreamExt, TryStreamExt, stream};

use crate::ports::{ClusterApi, Object, Pods};
use crate::{Task, TaskError};

const READS_AT_ONCE: usize = 16;
/// Objects of these kinds are in order as soon as they exist.
const WITHOUT_STATUS: [&str; 10] = [
    "ClusterRole",
    "ClusterRoleBinding",
    "ConfigMap",
    "Namespace",
    "PodDisruptionBudget",
    "Role",
    "RoleBinding",
    "Secret",
    "Service",
    "ServiceAccount",
];

#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    pub task: &'a Task,
    pub api: &'a dyn ClusterApi,
    pub addon: &'a str,
    pub timeout: Duration,
}

impl Waiter<'_> {
    /// What is wrong with one of a workload's pods, if the credentials may see them.
    async fn pod_trouble(&self, workload: &Manifest) -> Option<String> {
        let labels = workload.object()["spec"]["selector"]["matchLabels"].as_object()?;
        let has_label = |(key, value): (&String, &serde_json::Value)| {
            Requirement::In(key.clone(), value.as_str().map(str::to_owned).into_iter().collect())
        };
        let selector = Selector(labels.iter().map(has_label).collect());
        let which = Pods::Selected { namespace: workload.namespace().unwrap_or("default"), selector: &selector };
        let pods = self.api.pods(which).await.ok()?;
        let pod = pods.iter().find(|pod| pod.failing && pod.deadline.is_none())?;
        Some(format!(": pod {} {}", pod.name, pod.trouble()))
    }

    async fn lack(&self, object: &Manifest) -> Result<Option<Lack>, TaskError> {
        let Some(lack) = self.task.read(format!("read {object}"), || self.api.lack(object)).await? else {
            return Ok(None);
        };
        let trouble = self.task.abortable(self.pod_trouble(object)).await?.unwrap_or_default();
        Ok(Some(Lack { detail: format!("{object} {}{trouble}", lack.detail), ..lack }))
    }

    /// It fails at once for an object that says that it has failed.
    pub async fn await_health(&self, objects: &[&Manifest]) -> Result<(), TaskError> {
        let has_status = |object: &&Manifest| object.is_custom() || !WITHOUT_STATUS.contains(&object.kind());
        let objects: Vec<&Manifest> = objects.iter().copied().filter(has_status).collect();
        let look = || async {
            let reads: Vec<_> = objects.iter().map(|object| self.lack(object)).collect();
            let lacks: Vec<Option<Lack>> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
            let lacks: Vec<Lack> = lacks.into_iter().flatten().collect();
            if let Some(failed) = lacks.iter().find(|lack| lack.deadline == Deadline::Passed) {
                return Err(format!("add-on {} has failed: {}", self.addon, failed.detail).into());
            }
            let details = list_briefly(lacks.iter().map(|lack| &lack.detail));
            Ok(if lacks.is_empty() { Ok(()) } else { Err(format!("add-on {} is not healthy: {details}", self.addon)) })
        };
        self.task.until(Reason::Addon, self.timeout, look).await
    }

    /// A Job's pods are gone before the Job is, so that a hook never runs twice at once.
    pub async fn delete_hook(&self, hook: &Manifest) -> Result<(), TaskError> {
        let key = hook.key();
        let task = self.task;
        let read = || task.read(format!("read {hook}"), || self.api.live_object(hook.api_version(), &key));
        let Some(live) = read().await? else { return Ok(()) };
        let is_running = hook.kind() == "Job" && live.manifest.object()["status"]["active"].as_u64() > Some(0);
        let propagation = if is_running { Propagation::Foreground } else { Propagation::Background };
        let how = Deletion { propagation_policy: Some(propagation), ..Deletion::default() };
        let object = Object::from(&live.manifest);
        task.write(format!("delete the hook {hook}"), || self.api.delete(&object, &how)).await?;
        let look = || async {
            let is_gone = read().await?.is_none();
            Ok(if is_gone {
                Ok(())
            } else {
                Err(format!("add-on {}: the hook {hook} is still being deleted", self.addon))
            })
        };
        task.until(Reason::Addon, self.timeout, look).await
    }
}
