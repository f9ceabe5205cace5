//! The simulated cluster behind the engine's ports for nodes and pods.

use async_trait::async_trait;
use clm_core::drain::Answer;
use clm_core::node::{Node, NodePatch};
use clm_core::workload::{Budget, Pod, Workload, WorkloadName};
use clm_engine::ports::*;
use futures::StreamExt;

use crate::World;
use crate::kube::Cluster;
use crate::world::State;

const WATCH_LATENCY: std::time::Duration = std::time::Duration::from_millis(10);

const REQUEST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(40);

fn reachable(state: &State) -> Result<()> {
    if state.chaos.api_down { Err(Error::new(Kind::Unknown, "connection refused")) } else { Ok(()) }
}

impl World {
    pub(crate) async fn get<T>(&self, look: impl FnOnce(&Cluster) -> T) -> Result<T> {
        self.ask(|state| reachable(state).map(|()| look(&state.kube))).await
    }

    pub(crate) async fn put<T>(&self, what: String, edit: impl FnOnce(&mut Cluster) -> Result<T>) -> Result<T> {
        self.look(reachable)?;
        self.tell(what, |state| edit(&mut state.kube)).await
    }

    /// Gives the whole list, and then what changes in it.
    fn watch<T: Clone + PartialEq + Send + Sync + 'static>(
        &self,
        key: fn(&T) -> &String,
        select: impl Fn(&Cluster) -> Vec<T> + Send + Sync + 'static,
    ) -> Watch<T> {
        let start = (self.clone(), self.subscribe(), select, None::<(Vec<T>, u32)>);
        let batches = futures::stream::unfold(start, move |(world, mut changes, select, seen)| async move {
            let Some((before, epoch)) = seen else {
                let listed = world.get(&select).await;
                let epoch = world.chaos(|chaos| chaos.watch_epoch);
                let seen = listed.clone().ok().map(|items| (items, epoch));
                return Some((vec![listed.map(Event::Reset)], (world, changes, select, seen)));
            };
            let is_whole = |state: &State| reachable(state).is_ok() && state.chaos.watch_epoch == epoch;
            while world.look(|state| is_whole(state) && select(&state.kube) == before) {
                world.changed(&mut changes).await;
            }
            if !world.look(is_whole) {
                world.chaos(|chaos| chaos.strike("broken watch"));
                return Some((vec![Err(Error::transient("the watch was closed"))], (world, changes, select, None)));
            }
            let now = world.look(|state| select(&state.kube));
            tokio::time::sleep(world.chaos(|chaos| chaos.watch_lag).max(WATCH_LATENCY)).await;
            let gone =
                before.iter().filter(|old| now.iter().all(|new| key(new) != key(old))).cloned().map(Event::Remove);
            let events = gone
                .chain(now.iter().filter(|new| !before.contains(new)).cloned().map(Event::Upsert))
                .map(Ok)
                .collect();
            Some((events, (world, changes, select, Some((now, epoch)))))
        });
        batches.flat_map(futures::stream::iter).boxed()
    }
}

#[async_trait]
impl Nodes for World {
    async fn ping(&self) -> Result<()> {
        if self.look(|state| state.chaos.api_down && state.chaos.api_hangs) {
            tokio::time::sleep(REQUEST_TIMEOUT).await;
        }
        self.get(|_| ()).await
    }

    fn watch_nodes(&self, name: Option<&str>) -> Watch<Node> {
        let name = name.map(str::to_owned);
        self.watch(
            |node: &Node| &node.name,
            move |cluster| {
                cluster
                    .nodes
                    .values()
                    .filter(|node| name.as_ref().is_none_or(|name| node.name == *name))
                    .cloned()
                    .collect()
            },
        )
    }

    async fn nodes(&self, selector: &str) -> Result<Vec<Node>> {
        let matches = |node: &&Node| {
            selector.split_once('=').is_none_or(|(key, value)| node.labels.get(key).is_some_and(|found| found == value))
        };
        self.get(|cluster| cluster.nodes.values().filter(matches).cloned().collect()).await
    }

    async fn patch_node(&self, patch: &NodePatch) -> Result<Option<Node>> {
        self.put(format!("{patch:?}"), |cluster| cluster.patch_node(patch)).await
    }

    async fn volumes(&self, node: &str, except: &[(String, String)]) -> Result<Vec<String>> {
        let is_awaited =
            |(attached, claim): &&(String, String)| attached == node && except.iter().all(|(_, name)| name != claim);
        self.get(|cluster| cluster.volumes.keys().filter(is_awaited).map(|(_, claim)| claim.clone()).collect()).await
    }
}

#[async_trait]
impl Workloads for World {
    fn watch_pods(&self, node: &str) -> Watch<Pod> {
        let node = node.to_owned();
        self.watch(
            |pod: &Pod| &pod.uid,
            move |cluster| cluster.pods.iter().filter(|pod| pod.node == node).cloned().collect(),
        )
    }

    fn watch_namespace(&self, namespace: &str) -> Watch<Pod> {
        let namespace = namespace.to_owned();
        self.watch(
            |pod: &Pod| &pod.uid,
            move |cluster| cluster.pods.iter().filter(|pod| pod.namespace == namespace).cloned().collect(),
        )
    }

    fn watch_budgets(&self, namespace: &str) -> Watch<Budget> {
        let namespace = namespace.to_owned();
        self.watch(
            |budget: &Budget| &budget.name,
            move |cluster| cluster.budgets().into_iter().filter(|budget| budget.namespace == namespace).collect(),
        )
    }

    async fn pods(&self, which: Pods<'_>) -> Result<Vec<Pod>> {
        let is_wanted = |pod: &&Pod| match which {
            Pods::OnNode(node) => pod.node == node,
            Pods::Selected { namespace, selector } => pod.namespace == namespace && selector.matches(&pod.labels),
            Pods::Detached => pod.detached_from.is_some(),
        };
        self.get(|cluster| cluster.pods.iter().filter(is_wanted).cloned().collect()).await
    }

    async fn budgets(&self, namespace: Option<&str>) -> Result<Vec<Budget>> {
        self.get(|cluster| {
            cluster
                .budgets()
                .into_iter()
                .filter(|budget| namespace.is_none_or(|name| budget.namespace == name))
                .collect()
        })
        .await
    }

    async fn evict(&self, pod: &Pod) -> Result<Answer> {
        self.put(format!("evict {}", pod.name), |cluster| Ok(cluster.evict(pod))).await
    }

    async fn delete_pod(&self, pod: &Pod) -> Result<Answer> {
        // Deleting a pod that is not Ready takes nothing from its budget.
        let is_ready = self.look(|state| state.kube.pods.iter().any(|other| other.uid == pod.uid && other.ready));
        let is_quarantined =
            self.look(|state| state.kube.nodes.get(&pod.node).is_some_and(clm_core::marks::is_quarantined));
        let verb = if is_quarantined && !is_ready { "discard" } else { "force" };
        self.put(format!("{verb} {}", pod.name), |cluster| {
            Ok(if cluster.delete(&pod.uid) { Answer::Accepted } else { Answer::Gone })
        })
        .await
    }

    async fn workload(&self, name: WorkloadName<'_>) -> Result<Option<Workload>> {
        self.get(|cluster| cluster.workload(name)).await
    }

    async fn surge_obstacle(&self, pod: &Pod) -> Result<Option<String>> {
        self.get(|_| pod.claims.first().map(|claim| format!("its claim {claim} is for one node at a time"))).await
    }

    async fn local_volumes(&self, pod: &Pod) -> Result<Vec<String>> {
        let is_local = self.get(|cluster| cluster.app_of(pod).is_some_and(|app| app.has_local_volumes)).await?;
        Ok(if is_local { pod.claims.clone() } else { Vec::new() })
    }

    async fn detach(&self, pod: &Pod) -> Result<Answer> {
        self.put(format!("detach {}", pod.name), |cluster| Ok(cluster.set_detached(&pod.uid, true))).await
    }

    async fn reattach(&self, pod: &Pod) -> Result<Answer> {
        self.put(format!("reattach {}", pod.name), |cluster| Ok(cluster.set_detached(&pod.uid, false))).await
    }

    async fn announce(&self, pod: &Pod, reason: &str, message: &str) -> Result<()> {
        self.put(format!("event {}", pod.name), |cluster| {
            cluster.events.push(format!("{} {reason}: {message}", pod.name));
            Ok(())
        })
        .await
    }
}
