//! Watches and patches a cluster's Nodes.

use std::sync::Arc;

use clm_core::drain::DrainOrder;
use clm_core::node::{Node, NodePatch};
use futures::StreamExt;
use tokio::sync::watch;

use crate::ports::{self, ClusterApi};
use crate::watch_cache::WatchCache;
use crate::{Task, TaskError};

const PATCHES_AT_ONCE: usize = 8;

pub fn watch_all(api: &Arc<dyn ClusterApi>) -> WatchCache<Node> {
    let api = api.clone();
    WatchCache::new(move || api.watch_nodes(None))
}

/// Succeeds once the cache is current.
pub async fn observe(task: &Task, nodes: &mut WatchCache<Node>) -> Result<(), TaskError> {
    nodes.catch_up().await;
    if nodes.items().is_none() {
        task.abortable(nodes.changed()).await?;
    }
    if nodes.items().is_none() {
        let error = nodes.error.clone().unwrap_or(ports::Error::transient("no list yet"));
        return Err(error.during("cannot watch the nodes").into());
    }
    Ok(())
}

pub async fn patch(
    task: &Task,
    api: &dyn ClusterApi,
    nodes: &mut WatchCache<Node>,
    patches: Vec<NodePatch>,
) -> ports::Result<()> {
    // Cordons go last, so that the pods they move already avoid the other old nodes.
    let (cordons, others): (Vec<_>, Vec<_>) = patches.into_iter().partition(|patch| patch.unschedulable == Some(true));
    for batch in [others, cordons] {
        let sent = futures::stream::iter(batch).take_while(|_| std::future::ready(task.check().is_ok()));
        let answers = sent.map(|patch| async move { (api.patch_node(&patch).await, patch) }).buffered(PATCHES_AT_ONCE);
        let mut result = Ok(());
        for (answer, patch) in answers.collect::<Vec<_>>().await {
            match answer {
                Ok(Some(node)) => {
                    if let Some(cordoned) = patch.unschedulable {
                        let state = if cordoned { "cordoned for its drain" } else { "back in service" };
                        task.did(format_args!("node {} is {state}", node.name));
                    }
                    nodes.upsert(node);
                }
                Ok(None) => nodes.remove(&patch.name),
                Err(error) => result = Err(error.during(format_args!("cannot change node {}", patch.name))),
            }
        }
        result?;
    }
    Ok(())
}

/// Nodes keep their place in the queue, so that the one that began first empties first.
pub fn give(sender: &watch::Sender<Vec<DrainOrder>>, mut orders: Vec<DrainOrder>) {
    sender.send_if_modified(|before| {
        orders
            .sort_by_key(|order| before.iter().position(|old| old.node.name == order.node.name).unwrap_or(usize::MAX));
        let is_news = *before != orders;
        *before = orders;
        is_news
    });
}
