//! A cluster with no controller, whose nodes are drained as `clm drain` does it.

use std::sync::Arc;

use clm_core::drain::{DrainReport, Protections};
use clm_core::settings::DrainSettings;
use clm_core::time::between;
use clm_core::workload::Pod;
use clm_engine::manual_drain::{self, ManualDrain};
use clm_engine::ports::ClusterApi;
use clm_engine::{Task, TaskError};
use clm_sim::kube::{App, Cluster};
use clm_sim::{State, World};
use tokio_util::sync::CancellationToken;

use crate::support::{clock, minutes, pass};

pub struct Scene {
    pub world: World,
    pub task: Task,
    pub settings: DrainSettings,
    pub protections: Protections,
}

impl Scene {
    /// What `fill` adds starts on the given nodes. The node `spare` joins afterwards.
    pub async fn new(nodes: &[&str], fill: impl FnOnce(&mut Cluster)) -> Self {
        let world = World::new(clock(), State::default());
        world.edit(|state| {
            nodes.iter().for_each(|node| state.kube.join(node, "", Default::default()));
            fill(&mut state.kube);
        });
        pass(1).await;
        world.edit(|state| state.kube.join("spare", "", Default::default()));
        let task = Task::new(world.clock, CancellationToken::new(), Arc::new(()));
        Self {
            world,
            task,
            protections: Protections::default(),
            settings: DrainSettings { timeout: minutes(60), ..DrainSettings::default() },
        }
    }

    pub async fn try_drain(&self, nodes: &[&str]) -> Result<Vec<DrainReport>, TaskError> {
        let api: Arc<dyn ClusterApi> = Arc::new(self.world.clone());
        let names: Vec<String> = nodes.iter().map(|name| name.to_string()).collect();
        let request = ManualDrain { settings: self.settings.clone(), protections: self.protections, hurry_at: None };
        manual_drain::drain(&api, &self.task, &names, &request).await
    }

    /// Also gives the seconds that it took.
    pub async fn drain(&self, nodes: &[&str]) -> (Vec<DrainReport>, u64) {
        let start = self.world.clock.now();
        (self.try_drain(nodes).await.unwrap(), between(start, self.world.clock.now()).as_secs())
    }

    pub async fn drain_while(&self, meanwhile: impl Future<Output = ()>) -> (DrainReport, u64) {
        let ((mut reports, seconds), ()) = tokio::join!(self.drain(&["a"]), meanwhile);
        (reports.remove(0), seconds)
    }

    pub fn evicted(&self) -> Vec<String> {
        self.world.look(|state| {
            state.kube.evictions.iter().filter(|(_, granted)| *granted).map(|(pod, _)| pod.clone()).collect()
        })
    }

    pub fn warnings(&self) -> String {
        self.task.progress.get().warnings.join("\n")
    }
}

pub fn add<'a>(
    cluster: &'a mut Cluster,
    name: &str,
    kind: &str,
    replicas: usize,
    max_unavailable: Option<i32>,
) -> &'a mut App {
    max_unavailable.into_iter().for_each(|count| cluster.protect(name, count));
    cluster.apps.entry(name.to_owned()).or_insert(App::new(name, kind, replicas))
}

pub fn bare(name: &str) -> Pod {
    Pod { name: name.into(), namespace: "default".into(), node: "a".into(), ready: true, ..Pod::default() }
}
