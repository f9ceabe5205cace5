//! Stops what runs in a cluster and would make again what is being deleted.

use std::time::Duration;

use clm_core::manifest::Deletion;
use clm_core::waiting::{Reason, Wait};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::TaskError;
use crate::ports::{ClusterApi, Object};
use crate::task::gather;
use crate::update::infrastructure::Infrastructure;

const API_PATIENCE: Duration = Duration::from_secs(2 * 60);
const CHANGES_AT_ONCE: usize = 16;

enum Step {
    Delete,
    Stop,
}

type IsMeant = fn(&Value) -> bool;

/// In this order. No StatefulSet is scaled down, since that can delete its volumes.
const STEPS: [(Step, &str, &str, IsMeant); 4] = [
    (Step::Stop, "deployments.apps", "", |deployment| deployment["spec"]["replicas"] != 0),
    // It would hold each termination up with a drain that has nowhere to go.
    (Step::Delete, "daemonsets.apps", "application=clm-agent", |_| true),
    (Step::Delete, "services", "", |service| service["spec"]["type"] == "LoadBalancer"),
    (Step::Delete, "ingresses.networking.k8s.io", "", |_| true),
];

impl Infrastructure<'_> {
    async fn take_steps(&self, api: &dyn ClusterApi) -> Result<(), TaskError> {
        let task = self.task;
        let stopped = &json!({"spec": {"replicas": 0}});
        let mut results = Vec::new();
        for (step, kind, selector, is_meant) in &STEPS {
            let how = &Deletion { kind: (*kind).to_owned(), selector: (*selector).to_owned(), ..Deletion::default() };
            let live = task.read(format!("list the {kind}"), || api.list(kind, selector)).await?.unwrap_or_default();
            let is_among = |object: &Object| {
                let mut meant = live.iter().filter(|it| is_meant(it)).map(|it| &it["metadata"]);
                meant.any(|it| it["name"] == *object.name && it["namespace"].as_str() == object.namespace.as_deref())
            };
            let mut found = task.read(format!("list the {kind}"), || api.find(how)).await?.unwrap_or_default();
            found.retain(is_among);
            found.sort_by_key(|object| object.namespace.as_deref() != Some("kube-system"));
            let each = found.iter().map(|it| async move {
                match step {
                    Step::Stop => task.write(format!("scale down {}", it.name), || api.patch(it, stopped)).await,
                    Step::Delete => task.write(format!("delete {} {}", it.kind, it.name), || api.delete(it, how)).await,
                }
            });
            results.extend(stream::iter(each.collect::<Vec<_>>()).buffered(CHANGES_AT_ONCE).collect::<Vec<_>>().await);
        }
        gather(results).map(drop)
    }

    async fn stop_controllers(&self) -> Result<(), TaskError> {
        if !self.owner().await?.has_control_plane {
            return Ok(());
        }
        let api = self.update.api().await?.as_ref();
        let machines = self.own_machines().await?;
        let nodes = self.task.abortable(api.nodes("")).await??;
        // A kubeconfig context or an address may have come to lead to another cluster.
        if nodes.iter().any(|node| machines.iter().any(|machine| machine.id == node.machine_id())) {
            self.take_steps(api).await
        } else if machines.is_empty() {
            Ok(())
        } else {
            Err("none of its instances is a node of the API server that answers, so that is left alone"
                .to_owned()
                .into())
        }
    }

    /// All else can be done without it.
    pub async fn quiesce(&self) -> Result<(), TaskError> {
        let wait = Wait::new(Reason::ApiServer, "the cluster's controllers are being stopped");
        self.task.waiting(wait.until(self.task.clock.after(API_PATIENCE)));
        match tokio::time::timeout(API_PATIENCE, self.stop_controllers()).await {
            Ok(Err(TaskError::Failed(why))) => {
                self.task.warn(format_args!("the cluster's controllers could not all be stopped: {why}"))
            }
            Err(_) => self.task.warn("the cluster's controllers could not all be stopped in time"),
            Ok(result) => result?,
        }
        Ok(())
    }
}
