//! What every kind of roll does with a cluster's Nodes.

use clm_core::drain::{Order, Report};
use clm_core::node::{Node, NodePatch};
use clm_core::waiting::{Reason, Wait};
use futures::StreamExt;
use jiff::Timestamp;
use tokio::sync::watch;

use crate::mirror::Mirror;
use crate::ports::{self, ClusterApi};
use crate::{Halt, Task};

const PATCHES_AT_ONCE: usize = 8;

/// Succeeds once the mirror is current.
pub async fn observe(task: &Task, nodes: &mut Mirror<Node>) -> Result<ports::Result<()>, Halt> {
    nodes.catch_up().await;
    if nodes.items().is_none() {
        task.abortable(nodes.changed()).await?;
    }
    Ok(match nodes.items() {
        Some(_) => Ok(()),
        None => {
            Err(nodes.error.clone().unwrap_or(ports::Error::transient("no list yet")).during("cannot watch the nodes"))
        }
    })
}

pub async fn patch(
    task: &Task,
    api: &dyn ClusterApi,
    nodes: &mut Mirror<Node>,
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
                        task.did(format_args!(
                            "node {} is {}",
                            node.name,
                            if cordoned { "cordoned for its drain" } else { "back in service" }
                        ));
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
pub fn give(sender: &watch::Sender<Vec<Order>>, mut orders: Vec<Order>) {
    sender.send_if_modified(|before| {
        orders
            .sort_by_key(|order| before.iter().position(|old| old.node.name == order.node.name).unwrap_or(usize::MAX));
        *before != orders && {
            *before = orders;
            true
        }
    });
}

/// Until there is something new to plan with.
pub async fn rest(
    task: &Task,
    nodes: &mut Mirror<Node>,
    reports: &mut watch::Receiver<Vec<Report>>,
    wake_at: Option<Timestamp>,
) {
    let winding_down = task.wind_down.is_cancelled();
    tokio::select! {
        biased;
        () = task.cancel.cancelled() => {}
        () = task.wind_down.cancelled(), if !winding_down => {}
        _ = reports.changed() => {}
        () = nodes.changed() => {}
        () = task.clock.sleep_until(wake_at) => {}
    }
}

/// Why no further drain may begin, once the window has closed.
pub fn closing(task: &Task) -> Option<Wait> {
    task.wind_down.is_cancelled().then(|| Wait::new(Reason::Window, "the window has closed, and drains are finishing"))
}
