//! The story that `clm demo` tells. It only commits and watches: all that happens in between is the engine's doing.

use std::sync::Arc;
use std::time::Duration;

use clm_core::drain::Cause;
use clm_engine::controller::Config;
use clm_engine::status::{ClusterView, Observer};
use clm_engine::update::Options;
use clm_engine::{Clock, lock};

use crate::kube::App;
use crate::{Daemon, Fleet, aws, kube, sample};

const CLUSTERS: [&str; 12] = [
    "test-eu",
    "test-us",
    "staging-eu",
    "staging-us",
    "prod-ads",
    "prod-billing",
    "prod-cart",
    "prod-data",
    "prod-edge",
    "prod-media",
    "prod-search",
    "prod-shop",
];
/// The cluster whose database has a budget that allows nothing.
const GUARDED: &str = "prod-billing";
const POLICY: &str = "stages:
  - {name: test, match: {id: test-*}, soak: 3s, gate_interval: 1s}
  - {name: staging, match: {id: staging-*}, soak: 3s, gate_interval: 1s}
  - {name: production, match: {environment: production}, gate_interval: 1s}";
const LONGEST_ACT: Duration = Duration::from_secs(180);

pub struct Demo {
    fleet: Arc<Fleet>,
    pub daemon: Daemon,
    first: String,
}

impl Demo {
    pub async fn start(clock: Clock, observer: Arc<dyn Observer>) -> Result<Self, String> {
        let millis = Duration::from_millis;
        let cloud = aws::Delays {
            stack: millis(500),
            boot: millis(1500),
            health_check: millis(200),
            deregistration: millis(300),
        };
        let fleet =
            Fleet::new(clock, (cloud, kube::Delays { start: millis(400), stop: millis(300), detach: millis(200) }));
        for name in CLUSTERS {
            let size = if name.starts_with("prod") { 6 } else { 3 };
            fleet.add(sample::cluster(name, vec![sample::pool("master", 1, 1), sample::pool("workers", size, size)]));
        }
        let first = fleet.repository.set(&[("max_surge", "50%")]);
        *lock(&fleet.policy) = Some(POLICY.to_owned());
        let config = Config { interval: millis(500), workers: CLUSTERS.len(), ..Config::default() };
        let daemon = fleet.start(config, Options::default(), observer).await.map_err(|error| error.message)?;
        Ok(Self { fleet, daemon, first })
    }

    async fn until(&self, what: &str, test: impl Fn(&Daemon) -> bool) -> Result<(), String> {
        let watch = async {
            while !test(&self.daemon) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::time::timeout(LONGEST_ACT, watch).await.map_err(|_| format!("the demo waited in vain for {what}"))
    }

    fn count(&self, test: impl Fn(&aws::Instance) -> bool) -> usize {
        self.fleet
            .worlds()
            .values()
            .map(|world| world.look(|state| state.aws.instances().filter(|(_, instance)| test(instance)).count()))
            .sum()
    }

    /// Fails if the engine does not do what the story says.
    pub async fn play(&self, say: impl Fn(String)) -> Result<(), String> {
        let worlds = self.fleet.worlds();
        let pause = || tokio::time::sleep(Duration::from_secs(3));
        say(format!(
            "This fleet is simulated, and the engine is the real one. First it creates {} clusters.",
            worlds.len()
        ));
        self.until("the clusters", |daemon| daemon.is_at(&self.first)).await?;
        for (id, world) in &worlds {
            world.edit(|state| {
                state.kube.apps.insert("web".to_owned(), App::new("web", "ReplicaSet", 8));
                state.kube.protect("web", 2);
                if id.as_str() == GUARDED {
                    state.kube.apps.insert("ledger".to_owned(), App::new("ledger", "StatefulSet", 1));
                    state.kube.protect("ledger", 0);
                }
            });
        }
        let nodes = self.count(|_| true);

        let bad = self.fleet.repository.set(&[("node_image", "ami-broken")]);
        say(format!(
            "Commit {bad} has a node image that never boots. Test clusters each try one node, and the other stages wait."
        ));
        self.until("the canaries", |_| self.count(|instance| !instance.joins && instance.in_service) == 2).await?;
        pause().await;

        let old = self.count(|instance| instance.image == "ami-v1");
        let good = self.fleet.repository.set(&[("node_image", "ami-v2"), ("release", "v2")]);
        say(format!(
            "{old} of {nodes} old nodes are still there. Commit {good} fixes the image, and preempts the updates in progress."
        ));
        let is_production = |cluster: &&ClusterView| cluster.environment == "production";
        self.until("production", |daemon| {
            daemon.snapshot().clusters.iter().filter(is_production).any(|cluster| cluster.update.is_some())
        })
        .await?;
        say("The test and staging clusters have run the commit through their soak, so production begins.".to_owned());

        let is_blocked = |daemon: &Daemon| {
            let drains = daemon
                .cluster(GUARDED)
                .and_then(|cluster| cluster.update)
                .map(|update| update.get().drains)
                .unwrap_or_default();
            drains
                .iter()
                .flat_map(|drain| &drain.blockers)
                .any(|blocker| matches!(blocker.cause, Cause::Budget { never_allows: true, .. }))
        };
        self.until("the budget", |daemon| is_blocked(daemon) && self.count(|instance| instance.image != "ami-v2") == 1)
            .await?;
        say(format!(
            "One old node is left. In {GUARDED}, the budget of pod ledger-0 allows no eviction, and clm does not force it."
        ));
        pause().await;
        pause().await;
        say("Its owners loosen the budget.".to_owned());
        worlds[&GUARDED.into()].edit(|state| state.kube.protect("ledger", 1));
        self.until("the end", |daemon| daemon.is_at(&good)).await?;

        let faults: Vec<String> = worlds
            .values()
            .flat_map(|world| world.look(|state| [state.violations.clone(), state.leftovers()].concat()))
            .collect();
        let evicted: usize = worlds
            .values()
            .map(|world| world.look(|state| state.kube.evictions.iter().filter(|(_, granted)| *granted).count()))
            .sum();
        if !faults.is_empty() {
            return Err(faults.join("; "));
        }
        let new = self.count(|instance| instance.image == "ami-v2");
        say(format!(
            "Done: {new} of {nodes} nodes replaced and {evicted} pods evicted. No machine ended undrained, and no mark is left."
        ));
        Ok(())
    }
}
