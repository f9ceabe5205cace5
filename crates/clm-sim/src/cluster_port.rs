//! The simulated cluster behind the engine's Kubernetes ports.

use async_trait::async_trait;
use clm_core::cluster::ClusterId;
use clm_core::drain::Answer;
use clm_core::manifest::{Deletion, Manifest};
use clm_core::node::{Node, NodePatch};
use clm_core::state::Stamp;
use clm_core::workload::{Budget, Pod, Workload, WorkloadName};
use clm_engine::ports::*;
use futures::StreamExt;
use serde_json::Value;

use crate::World;
use crate::kube::Cluster;
use crate::world::State;

const WATCH_LATENCY: std::time::Duration = std::time::Duration::from_millis(10);

const REQUEST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(40);

fn reachable(state: &State) -> Result<()> {
    if state.chaos.api_down { Err(Error::new(Kind::Unknown, "connection refused")) } else { Ok(()) }
}

fn key(manifest: &Manifest) -> (String, String, String) {
    (manifest.kind().to_owned(), manifest.namespace().unwrap_or_default().to_owned(), manifest.name().to_owned())
}

impl World {
    async fn get<T>(&self, look: impl FnOnce(&Cluster) -> T) -> Result<T> {
        self.ask(|state| reachable(state).map(|()| look(&state.kube))).await
    }

    async fn put<T>(&self, what: String, edit: impl FnOnce(&mut Cluster) -> Result<T>) -> Result<T> {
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
                let (listed, epoch) = (world.get(&select).await, world.chaos(|chaos| chaos.watch_epoch));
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

/// An object with `rejected: true` is refused, and one with `unhealthy: true` never rolls out. With `overdue: true`
/// too, it is past its progress deadline.
#[async_trait]
impl Objects for World {
    async fn serves(&self, _api_version: &str, _kind: &str) -> Result<Served> {
        self.get(|_| Served::Yes { deprecation: None }).await
    }

    async fn compare(&self, manifest: &Manifest) -> Result<Comparison> {
        let differs =
            |live: &serde_json::Value| if live == manifest.object() { Difference::None } else { Difference::Changed };
        self.get(|cluster| cluster.objects.get(&key(manifest)).map_or(Difference::Absent, differs).into()).await
    }

    async fn dry_run_apply(&self, manifest: &Manifest) -> Result<DryRun> {
        let live = self.get(|cluster| cluster.objects.get(&key(manifest)).cloned().unwrap_or_default()).await?;
        Ok(DryRun { before: live, after: manifest.object().clone(), rivals: Default::default() })
    }

    async fn is_namespace_terminating(&self, _name: &str) -> Result<bool> {
        Ok(false)
    }

    async fn allows(&self, _verb: &str, _resource: &str) -> Result<bool> {
        Ok(true)
    }

    async fn prepare(&self, _manifest: &Manifest) -> Result<()> {
        self.ping().await
    }

    async fn apply(&self, manifest: &Manifest) -> Result<Vec<String>> {
        self.put(format!("apply {manifest}"), |cluster| {
            if manifest.object()["rejected"] == true {
                return Err(Error::permanent(format!("{} is invalid", manifest.object())));
            }
            cluster.objects.insert(key(manifest), manifest.object().clone());
            Ok(Vec::new())
        })
        .await
    }

    async fn lack(&self, manifest: &Manifest) -> Result<Option<Lack>> {
        let live = self.get(|cluster| cluster.objects.get(&key(manifest)).cloned().unwrap_or_default()).await?;
        let deadline = match manifest.kind() {
            _ if live["overdue"] == true => Deadline::Passed,
            "Deployment" => Deadline::Ahead,
            _ => Deadline::None,
        };
        Ok((live.is_null() || live["unhealthy"] == true)
            .then(|| Lack { detail: "has no available pods".to_owned(), deadline }))
    }

    async fn read_stamp(&self, _cluster: &ClusterId) -> Result<Option<Stamp>> {
        self.get(|cluster| cluster.stamp.clone()).await
    }

    async fn write_stamp(&self, stamp: &Stamp) -> Result<()> {
        self.put(format!("stamp {}", stamp.version), |cluster| {
            cluster.stamp = Some(stamp.clone());
            Ok(())
        })
        .await
    }

    async fn find(&self, deletion: &Deletion) -> Result<Option<Vec<Object>>> {
        let all = Objects::list(self, &deletion.kind, &deletion.label_selector()).await?.unwrap_or_default();
        let object = |live: &Value| {
            let text = |pointer| live.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
            Object {
                api_version: text("/apiVersion"),
                kind: text("/kind"),
                namespace: Some(text("/metadata/namespace")),
                name: text("/metadata/name"),
                uid: String::new(),
            }
        };
        let is_meant = |it: &Object| {
            (deletion.name.is_empty() || it.name == deletion.name)
                && (deletion.namespace.is_empty() || it.namespace.as_ref() == Some(&deletion.namespace))
        };
        Ok(Some(all.iter().map(object).filter(is_meant).collect()))
    }

    async fn list(&self, kind: &str, selector: &str) -> Result<Option<Vec<Value>>> {
        let word = kind.split('.').next().unwrap_or_default().to_lowercase();
        let is_selected = |live: &Value| {
            selector.split(',').all(|term| match term.split_once('=') {
                Some((key, value)) => live["metadata"]["labels"][key] == value,
                None => term.is_empty() || live["metadata"]["labels"][term].is_string(),
            })
        };
        let is_kind = |kind: &str| [kind.to_lowercase(), kind.to_lowercase() + "s"].contains(&word);
        self.get(|cluster| {
            Some(
                cluster
                    .objects
                    .iter()
                    .filter(|((kind, ..), live)| is_kind(kind) && is_selected(live))
                    .map(|(_, live)| live.clone())
                    .collect(),
            )
        })
        .await
    }

    /// It replaces whole fields at the top.
    async fn patch(&self, object: &Object, patch: &Value) -> Result<()> {
        let Object { kind, namespace, name, .. } = object.clone();
        self.put(format!("patch {kind} {name}"), |cluster| {
            let live =
                cluster.objects.get_mut(&(kind, namespace.unwrap_or_default(), name)).and_then(Value::as_object_mut);
            live.into_iter().for_each(|live| live.extend(patch.as_object().cloned().unwrap_or_default()));
            Ok(())
        })
        .await
    }

    async fn delete(&self, object: &Object, _how: &Deletion) -> Result<()> {
        let Object { kind, namespace, name, .. } = object.clone();
        self.put(format!("delete {kind} {name}"), |cluster| {
            if kind == "Node" {
                cluster.leave(&name);
            }
            cluster.objects.remove(&(kind, namespace.unwrap_or_default(), name));
            Ok(())
        })
        .await
    }
}
