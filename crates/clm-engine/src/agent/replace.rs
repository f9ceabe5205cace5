//! Drains and terminates the nodes that the controller has granted, and no others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use clm_core::drain::request::{AgentReport, DrainRequest};
use clm_core::drain::{DrainOrder, DrainReport, DrainStage};
use clm_core::node::Node;
use tokio::sync::watch;

use crate::ports::{self, ClusterApi, Terminator};
use crate::roll::nodes;
use crate::watch_cache::WatchCache;
use crate::{Task, evictor};

/// How soon a drain's progress is written to its Node, if nothing else happens.
const REPORT_PAUSE: Duration = Duration::from_secs(2);

struct Agent<'a> {
    api: &'a dyn ClusterApi,
    terminator: &'a dyn Terminator,
    task: &'a Task,
    nodes: WatchCache<Node>,
    /// Why the last termination failed, by the Node's UID.
    refusals: BTreeMap<String, String>,
}

/// Runs until the task is cancelled. All that it must not lose is on the Nodes.
pub async fn replace(api: &Arc<dyn ClusterApi>, terminator: &dyn Terminator, task: &Task) {
    let (orders, ordered) = watch::channel(Vec::new());
    let (reporter, reports) = watch::channel(Vec::new());
    let nodes = nodes::watch_all(api);
    let agent = Agent { api: api.as_ref(), terminator, task, nodes, refusals: BTreeMap::new() };
    tokio::join!(agent.steer(orders, reports), evictor::run(api, task, ordered, reporter));
}

impl Agent<'_> {
    async fn steer(mut self, orders: watch::Sender<Vec<DrainOrder>>, mut reports: watch::Receiver<Vec<DrainReport>>) {
        while self.task.check().is_ok() {
            self.nodes.catch_up().await;
            if let Some(error) = &self.nodes.error {
                self.task.warn(format_args!("cannot watch the nodes, and so drains none: {error}"));
            }
            let requested =
                self.nodes.items().unwrap_or_default().iter().filter_map(|node| DrainRequest::on(node)?.order(node));
            let requested: Vec<DrainOrder> = requested.collect();
            self.refusals.retain(|uid, _| requested.iter().any(|order| order.node.uid == *uid));
            nodes::give(&orders, requested.clone());
            let known = reports.borrow_and_update().clone();
            for DrainOrder { node, .. } in &requested {
                if let Some(report) = known.iter().find(|report| report.node == node.name)
                    && let Err(error) = self.attend(node, report).await
                    && error.kind != ports::Kind::Conflict
                {
                    tracing::warn!(node = node.name, "cannot change the node: {error}");
                }
            }
            tokio::select! {
                biased;
                () = self.task.cancel.cancelled() => {}
                _ = reports.changed() => {}
                () = self.nodes.changed() => {}
                () = tokio::time::sleep(REPORT_PAUSE), if !requested.is_empty() => {}
            }
        }
    }

    async fn attend(&mut self, node: &Node, report: &DrainReport) -> ports::Result<()> {
        let (Some(request), now) = (DrainRequest::on(node), self.task.clock.now()) else { return Ok(()) };
        let leave = request.terminate.filter(|leave| now < leave.until && report.stage == DrainStage::Drained);
        let account = || AgentReport::new(report.clone(), self.refusals.get(&node.uid).cloned()).put_on(node);
        let Some(patch) = leave.map_or_else(account, |_| request.with(None).put_on(node)) else { return Ok(()) };
        // The patch names the Node's version, so of two agents only one gets the leave.
        let Some(patched) = self.api.patch_node(&patch).await? else { return Ok(()) };
        self.nodes.upsert(patched);
        let Some(leave) = leave.filter(|leave| self.task.clock.now() < leave.until) else { return Ok(()) };
        match self.terminator.terminate(node.machine_id(), leave.decrement).await {
            Ok(()) => self.task.did(format_args!("terminated instance {} of node {}", node.machine_id(), node.name)),
            Err(error) => {
                tracing::warn!(node = node.name, "cannot terminate instance {}: {error}", node.machine_id());
                self.refusals.insert(node.uid.clone(), error.message);
            }
        }
        Ok(())
    }
}
