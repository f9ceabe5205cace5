//! Watches and reads what the monitor asks to see of a cluster's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Poll;

use clm_core::roll::{Observation, Scale, Wanted};
use clm_core::time::Alarm;
use clm_core::workload::{Budget, Pod, WorkloadName};
use jiff::Timestamp;

use crate::ports::{ClusterApi, Watch};
use crate::watch_cache::{self, WatchCache};
use crate::{Task, TaskError};

type Caches = BTreeMap<String, WatchCache<Pod>>;

#[derive(Default)]
pub struct PodWatches {
    by_node: Caches,
    by_namespace: Caches,
    scales: BTreeMap<String, Scale>,
    /// When the monitor wants to look again.
    pub wake_at: Option<Timestamp>,
}

fn start(
    caches: &mut Caches,
    names: &BTreeSet<String>,
    api: &Arc<dyn ClusterApi>,
    watch: fn(&dyn ClusterApi, &str) -> Watch<Pod>,
) {
    for name in names {
        let api = api.clone();
        let key = name.clone();
        caches.entry(name.clone()).or_insert_with(|| WatchCache::new(move || watch(api.as_ref(), &key)));
    }
}

impl PodWatches {
    fn poll(&mut self, context: &mut std::task::Context) -> bool {
        watch_cache::poll_all(&mut self.by_node, context) | watch_cache::poll_all(&mut self.by_namespace, context)
    }

    pub async fn changed(&mut self) {
        std::future::poll_fn(|context| if self.poll(context) { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// Calls `assess` until it has had all that it asks for.
    pub async fn show<T>(
        &mut self,
        task: &Task,
        api: &Arc<dyn ClusterApi>,
        mut assess: impl FnMut(&mut Observation) -> T,
    ) -> Result<T, TaskError> {
        let mut budgets: Option<Vec<Budget>> = None;
        loop {
            std::future::poll_fn(|context| Poll::Ready(self.poll(context))).await;
            let mut seen = Observation {
                alarm: Alarm::at(task.clock.now()),
                by_node: watch_cache::current(&self.by_node),
                by_namespace: watch_cache::current(&self.by_namespace),
                scales: &self.scales,
                budgets: budgets.as_deref(),
                wanted: Wanted::default(),
            };
            let result = assess(&mut seen);
            let Observation { wanted, alarm, .. } = seen;
            if !wanted.is_lacking {
                self.by_node.retain(|name, _| wanted.nodes.contains(name));
                self.by_namespace.retain(|name, _| wanted.namespaces.contains(name));
                self.wake_at = alarm.next;
                return Ok(result);
            }
            start(&mut self.by_node, &wanted.nodes, api, |api, node| api.watch_pods(node));
            start(&mut self.by_namespace, &wanted.namespaces, api, |api, namespace| api.watch_namespace(namespace));
            self.await_lists(task).await?;
            if wanted.budgets {
                budgets = Some(task.read("list the disruption budgets", || api.budgets(None)).await?);
            }
            let mut read = Vec::new();
            for (uid, (namespace, owner)) in wanted.scales {
                let name = WorkloadName::of(&namespace, &owner);
                let found = task.ask(format!("read {name}"), || api.workload(name)).await?;
                read.push((uid, found.ok().map(|found| found.map_or(0, |workload| workload.replicas))));
            }
            let read_at = task.clock.now();
            self.scales.extend(read.into_iter().map(|(uid, replicas)| (uid, Scale { replicas, read_at })));
        }
    }

    async fn await_lists(&mut self, task: &Task) -> Result<(), TaskError> {
        while self.by_node.values().chain(self.by_namespace.values()).any(|cache| cache.items().is_none()) {
            task.abortable(self.changed()).await?;
            if let Some(error) = self.by_node.values().chain(self.by_namespace.values()).find_map(|it| it.error.clone())
            {
                return Err(error.during("cannot watch pods").into());
            }
        }
        Ok(())
    }
}
