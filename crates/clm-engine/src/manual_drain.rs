//! `clm drain`: the evictor alone, on nodes that a person names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;

use clm_core::drain::{DrainOrder, DrainReport, DrainStage, Forecast, Protections, forecast, losses};
use clm_core::marks::{self, Manual};
use clm_core::node::Node;
use clm_core::settings::DrainSettings;
use clm_core::{list_briefly, time};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::ports::{ClusterApi, Pods};
use crate::task::{PATIENCE, Retry};
use crate::watch_cache::{self, WatchCache};
use crate::{Task, TaskError, evictor};

type Caches = BTreeMap<String, WatchCache<Node>>;

#[derive(Debug, Clone, Default)]
pub struct ManualDrain {
    pub settings: DrainSettings,
    pub protections: Protections,
    /// From then on no workload is waited for.
    pub hurry_at: Option<Timestamp>,
}

/// Cordons the nodes and drains them. One that is drained stays cordoned, and any other is put back as it was.
/// The reports are the last ones, also after a cancellation.
pub async fn drain(
    api: &Arc<dyn ClusterApi>,
    task: &Task,
    names: &[String],
    how: &ManualDrain,
) -> Result<Vec<DrainReport>, TaskError> {
    let mut nodes = look_up(api, task, names).await?;
    refuse_losses(api.as_ref(), task, names, how.protections).await?;
    let start = task.clock.now();
    let (order, orders) = watch::channel(Vec::new());
    let (report, mut reports) = watch::channel(Vec::<DrainReport>::new());
    let steer = async {
        let order = order;
        let all = names.iter().map(|name| (name, Manual::Begin)).collect();
        mark(api.as_ref(), task, &mut nodes, all).await?;
        let mut known: Vec<Node> = Vec::new();
        loop {
            let now = |name: &String| match nodes[name].items() {
                Some(found) => found.first().cloned(),
                None => known.iter().find(|node| node.name == *name).cloned(),
            };
            known = names.iter().filter_map(now).collect();
            if let Some(node) = known.iter().find(|node| !node.unschedulable) {
                return Err(format!("someone uncordoned node {}, so the drain has stopped", node.name).into());
            }
            order.send_replace(known.iter().map(|node| order_for(node, how, start)).collect());
            if known
                .iter()
                .all(|node| reports.borrow().iter().any(|report| report.node == node.name && report.stage.is_over()))
            {
                return Ok(());
            }
            task.abortable(async {
                tokio::select! { biased; _ = reports.changed() => {} () = changed(&mut nodes) => {} }
            })
            .await?;
        }
    };
    let (result, ()) = tokio::join!(steer, evictor::run(api, task, orders, report));

    let mut reports = reports.borrow().clone();
    // A Node that was deleted has nothing left to drain.
    for name in names.iter().filter(|name| nodes[*name].items().is_some_and(<[Node]>::is_empty)) {
        task.warn(format_args!("node {name} was deleted, and counts as drained"));
        reports.retain(|report| report.node != *name);
        reports.push(DrainReport { stage: DrainStage::Drained, ..DrainReport::new(name, start, task.clock.now()) });
    }
    let is_drained =
        |name: &String| reports.iter().any(|report| report.node == *name && report.stage == DrainStage::Drained);
    let steps =
        names.iter().map(|name| (name, if is_drained(name) { Manual::Finish } else { Manual::Abandon })).collect();
    let tidying = Task::new(task.clock, CancellationToken::new(), task.observer.clone());
    mark(api.as_ref(), &tidying, &mut nodes, steps).await?;
    let is_left = |name: &&String| {
        !reports.iter().any(|it| it.node == **name && matches!(it.stage, DrainStage::Drained | DrainStage::Forbidden))
    };
    for name in names.iter().filter(is_left) {
        evictor::reattach_abandoned(api.as_ref(), &tidying, Pods::OnNode(name)).await?;
    }
    match result {
        Err(TaskError::Failed(message)) => Err(TaskError::Failed(message)),
        _ => Ok(reports),
    }
}

/// The timeout counts from this command, and not from an earlier drain whose start is still on the node.
fn order_for(node: &Node, how: &ManualDrain, start: Timestamp) -> DrainOrder {
    let earlier = marks::time(node, marks::DRAIN_START).map(|began| time::between(began, start)).unwrap_or_default();
    let settings = DrainSettings { timeout: how.settings.timeout + earlier, ..how.settings.clone() };
    DrainOrder { protections: how.protections, hurry_at: how.hurry_at, ..DrainOrder::new(node.clone(), settings) }
}

/// Comes before the cordon, so that a drain which is refused has changed nothing.
async fn refuse_losses(
    api: &dyn ClusterApi,
    task: &Task,
    names: &[String],
    protections: Protections,
) -> Result<(), TaskError> {
    if protections == Protections::default() {
        return Ok(());
    }
    let mut lines = String::new();
    for name in names {
        for pod in task.read("list pods", || api.pods(Pods::OnNode(name))).await? {
            if let Some(flags) = protections.missing_flags(&pod) {
                lines += &format!("\n  {} needs {flags}: {}", pod.path(), losses(&pod).join(", and "));
            }
        }
    }
    if lines.is_empty() {
        Ok(())
    } else {
        Err(format!("nothing was drained, since these pods would be lost:{lines}").into())
    }
}

/// What a drain would do with each pod, by node.
pub async fn preview(
    api: &Arc<dyn ClusterApi>,
    task: &Task,
    names: &[String],
    how: &ManualDrain,
) -> Result<Vec<(String, Vec<Forecast>)>, TaskError> {
    look_up(api, task, names).await?;
    let mut budgets = BTreeMap::new();
    let mut nodes = Vec::new();
    for name in names {
        let mut forecasts = Vec::new();
        for pod in task.read("list pods", || api.pods(Pods::OnNode(name))).await? {
            if !budgets.contains_key(&pod.namespace) {
                budgets.insert(
                    pod.namespace.clone(),
                    task.read("list budgets", || api.budgets(Some(&pod.namespace))).await?,
                );
            }
            forecasts.push(forecast(&pod, &budgets[&pod.namespace], &how.settings, how.protections, task.clock.now()));
        }
        nodes.push((name.clone(), forecasts));
    }
    Ok(nodes)
}

async fn changed(nodes: &mut Caches) {
    std::future::poll_fn(|context| if watch_cache::poll_all(nodes, context) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

/// A person is waiting, so a cluster that cannot be reached at the start is an error at once.
async fn look_up(api: &Arc<dyn ClusterApi>, task: &Task, names: &[String]) -> Result<Caches, TaskError> {
    let cache = |name: &String| {
        let api = api.clone();
        let name = name.clone();
        (name.clone(), WatchCache::new(move || api.watch_nodes(Some(&name))))
    };
    let mut nodes: Caches = names.iter().map(cache).collect();
    while nodes.values().any(|node| node.items().is_none()) {
        task.abortable(changed(&mut nodes)).await?;
        if let Some(error) = nodes.values().find_map(|node| node.error.clone()) {
            return Err(error.during("cannot read the nodes").into());
        }
    }
    match list_briefly(names.iter().filter(|name| nodes[*name].get(name).is_none())) {
        absent if absent.is_empty() => Ok(nodes),
        absent => Err(format!("the cluster has no node named {absent}").into()),
    }
}

async fn mark(
    api: &dyn ClusterApi,
    task: &Task,
    nodes: &mut Caches,
    steps: Vec<(&String, Manual)>,
) -> Result<(), TaskError> {
    for (name, step) in steps {
        let (Some(cache), mut retry, deadline) = (nodes.get_mut(name), Retry::default(), task.clock.after(PATIENCE))
        else {
            continue;
        };
        loop {
            cache.catch_up().await;
            while cache.items().is_none() {
                let wait = tokio::time::timeout(time::between(task.clock.now(), deadline), cache.changed());
                task.abortable(wait)
                    .await?
                    .map_err(|_| format!("cannot read node {name}, which may still be cordoned"))?;
            }
            let Some(patch) = cache.get(name).and_then(|node| marks::assign_by_hand(node, step, task.clock.now()))
            else {
                break;
            };
            match api.patch_node(&patch).await {
                Ok(Some(node)) => cache.upsert(node),
                Ok(None) => cache.remove(name),
                Err(error) => retry.pause_after(task, error.during(format_args!("cannot change node {name}"))).await?,
            }
        }
    }
    Ok(())
}
