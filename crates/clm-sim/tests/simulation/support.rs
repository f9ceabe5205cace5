//! A fleet with a running controller, and ways to wait for it.

use std::sync::Arc;
use std::time::Duration;

use clm_core::cluster::{Cluster, NodePool};
use clm_core::fleet::{Command, Order, Request};
use clm_core::version::Version;
use clm_core::waiting::Reason;
use clm_engine::Clock;
use clm_engine::controller::Config;
use clm_engine::controller::Refusal;
use clm_engine::status::{ClusterView, Standing};
use clm_engine::update::Options;
use clm_sim::kube::App;
use clm_sim::{Daemon, Fleet, State, World, sample};
use jiff::Timestamp;

pub const fn minutes(count: u64) -> Duration {
    Duration::from_secs(count * 60)
}

pub async fn pass(count: u64) {
    tokio::time::sleep(minutes(count)).await;
}

/// A Monday, at midnight.
pub fn clock() -> Clock {
    let filter = tracing_subscriber::EnvFilter::from_default_env();
    tracing_subscriber::fmt().with_env_filter(filter).without_time().with_test_writer().try_init().ok();
    Clock::starting_at("2027-03-01T00:00:00Z".parse().unwrap())
}

pub fn pool(name: &str, min: i64, max: i64, items: &[(&str, &str)]) -> NodePool {
    NodePool {
        config_items: items.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        ..sample::pool(name, min, max)
    }
}

pub struct Rig {
    pub fleet: Arc<Fleet>,
    pub daemon: Daemon,
    pub config: Config,
    pub options: Options,
    /// The first cluster's.
    pub world: World,
    pub first: String,
}

impl Rig {
    /// One cluster, named `test`.
    pub async fn one(pools: Vec<NodePool>) -> Self {
        Self::of(vec![sample::cluster("test", pools)], |_| {}).await
    }

    pub async fn workers(min: i64, max: i64, items: &[(&str, &str)]) -> Self {
        Self::one(vec![pool("workers", min, max, items)]).await
    }

    pub async fn fleet(names: &[&str], configure: impl FnOnce(&mut Config)) -> Self {
        Self::of(names.iter().map(|name| sample::cluster(name, vec![pool("workers", 2, 2, &[])])).collect(), configure)
            .await
    }

    /// The clusters are up to date, and each runs `web`, of which one pod may be down.
    pub async fn of(clusters: Vec<Cluster>, configure: impl FnOnce(&mut Config)) -> Self {
        Self::unborn(clusters, &[], configure).await.populated().await
    }

    /// The controller has just started, and has done nothing yet.
    pub async fn unborn(
        clusters: Vec<Cluster>,
        defaults: &[(&str, &str)],
        configure: impl FnOnce(&mut Config),
    ) -> Self {
        let fleet = Fleet::new(clock(), Default::default());
        let worlds: Vec<World> = clusters.into_iter().map(|cluster| fleet.add(cluster)).collect();
        let (first, mut config) =
            (fleet.repository.set(defaults), Config { interval: minutes(1), workers: 20, ..Config::default() });
        configure(&mut config);
        let daemon = fleet.start(config.clone(), Options::default(), Arc::new(())).await.unwrap();
        Self { fleet, daemon, config, options: Options::default(), world: worlds[0].clone(), first }
    }

    pub async fn populated(self) -> Self {
        self.reach(&self.first).await;
        pass(3).await;
        for world in self.fleet.worlds().values() {
            world.edit(|state| {
                state.kube.apps.insert("web".into(), App::new("web", "ReplicaSet", 2 * state.kube.nodes.len()));
                state.kube.apps.insert("agent".into(), App::new("agent", "DaemonSet", 0));
                state.kube.protect("web", 1);
                state.changes.clear();
            });
        }
        pass(1).await;
        self
    }

    /// Kills the controller, and starts another.
    pub async fn restart(&mut self) {
        self.daemon.kill().await;
        self.daemon = self.fleet.start(self.config.clone(), self.options.clone(), Arc::new(())).await.unwrap();
    }

    /// The next controller knows nothing of the fleet, and has been told that this is no loss.
    pub fn forget_versions(&mut self) {
        self.fleet.lose_state();
        self.config.init_state = true;
    }

    /// Starts afresh under a policy. What the clusters have counts as proved once its soaks are over.
    pub async fn adopt(&mut self, policy: &str) {
        *clm_engine::lock(&self.fleet.policy) = Some(policy.to_owned());
        self.restart().await;
        pass(1).await;
    }

    /// A commit that changes a manifest, and replaces no node.
    pub fn release(&self, name: &str) -> String {
        self.fleet.repository.set(&[("release", name)])
    }

    pub fn revision(&self, id: &str) -> String {
        Version::revision_of(&self.view(id).status.current_version).to_owned()
    }

    pub async fn order(&self, command: Command, revision: &str, stage: Option<&str>) -> Result<Order, Refusal> {
        let (revision, stage) = (Some(revision.to_owned()).filter(|it| !it.is_empty()), stage.map(str::to_owned));
        self.daemon
            .handle
            .order(
                command,
                Request { revision, stage, by: "ops".into(), reason: "a test".into(), ..Request::default() },
            )
            .await
    }

    pub async fn name_fix(&self, halted: &str, fix: &str) {
        let (revision, fixed_by) = (Some(halted.to_owned()), Some(fix.to_owned()));
        let request = Request { revision, fixed_by, by: "ops".into(), reason: "a test".into(), ..Request::default() };
        self.daemon.handle.order(Command::Resume, request).await.unwrap();
    }

    pub fn now(&self) -> Timestamp {
        self.fleet.clock.now()
    }

    pub fn world_of(&self, id: &str) -> World {
        self.fleet.worlds()[&id.into()].clone()
    }

    pub fn view(&self, id: &str) -> ClusterView {
        self.daemon.cluster(id).unwrap()
    }

    pub fn image(&self, image: &str) -> String {
        self.fleet.repository.set(&[("node_image", image)])
    }

    pub fn set_item(&self, id: &str, key: &str, value: &str) {
        self.fleet.edit(id, |cluster| cluster.config_items.extend([(key.to_owned(), value.to_owned())]));
    }

    #[track_caller]
    pub fn until(&self, limit: Duration, test: impl Fn(&Self) -> bool) -> impl Future<Output = ()> {
        let (caller, start) = (std::panic::Location::caller(), tokio::time::Instant::now());
        async move {
            while !test(self) {
                let shown = || {
                    self.daemon
                        .snapshot()
                        .clusters
                        .iter()
                        .map(|cluster| format!("{cluster} {:?}\n", cluster.status.problems))
                        .collect::<String>()
                };
                assert!(
                    start.elapsed() < limit,
                    "{caller} waited in vain:\n{}{:#?}",
                    shown(),
                    self.world.look(|state| state.aws.groups.clone())
                );
                tokio::time::sleep((start.elapsed() / 200).clamp(Duration::from_millis(500), minutes(1))).await;
            }
        }
    }

    #[track_caller]
    pub fn until_state(&self, test: impl Fn(&State) -> bool) -> impl Future<Output = ()> {
        self.until(minutes(240), move |rig| rig.world.look(&test))
    }

    #[track_caller]
    pub fn until_waiting(&self, id: &str, reason: Reason) -> impl Future<Output = ()> {
        self.until(minutes(240), move |rig| {
            rig.daemon.cluster(id).and_then(|cluster| cluster.wait()).is_some_and(|wait| wait.reason == reason)
        })
    }

    /// Also waits for a registry edit to be seen.
    #[track_caller]
    pub fn reach(&self, commit: &str) -> impl Future<Output = ()> {
        let seen = self.fleet.clock.after(self.config.interval + Duration::from_secs(1));
        self.until(minutes(600), move |rig| rig.now() > seen && rig.daemon.is_at(commit))
    }

    /// Waits for a failure and for the release of its marks, and gives the problem.
    pub async fn failure(&self, id: &str) -> String {
        self.until(minutes(600), |rig| rig.view(id).state == Standing::Failed && rig.view(id).update.is_none()).await;
        self.view(id).status.problems.last().unwrap().title.clone()
    }

    pub fn images(&self) -> Vec<String> {
        self.world.look(|state| state.aws.instances().map(|(_, instance)| instance.image.clone()).collect())
    }

    /// Minimum, desired capacity and maximum of each group.
    pub fn sizes(&self) -> Vec<(u32, u32, u32)> {
        self.world.look(|state| state.aws.groups.values().map(|group| (group.min, group.desired, group.max)).collect())
    }

    /// When each change that has these words was asked for.
    pub fn times(&self, words: &str) -> Vec<Timestamp> {
        self.world
            .look(|state| state.changes.iter().filter(|(_, what)| what.contains(words)).map(|(at, _)| *at).collect())
    }

    /// No promise is broken, and nothing is left behind.
    #[track_caller]
    pub fn assert_clean(&self) {
        for world in self.fleet.worlds().values() {
            let found = world.look(|it| [it.violations.clone(), it.kube.excesses.clone(), it.leftovers()].concat());
            assert_eq!(found, [""; 0]);
        }
    }

    /// Commits a new image, and checks that every node is replaced with the sizes ending as they began.
    pub async fn roll(&self, image: &str) {
        let (sizes, commit) = (self.sizes(), self.image(image));
        self.reach(&commit).await;
        assert_eq!(
            (self.images(), self.sizes()),
            (vec![image.to_owned(); sizes.iter().map(|size| size.1 as usize).sum()], sizes)
        );
        self.assert_clean();
    }
}

pub fn cordoned(state: &State) -> usize {
    state.kube.nodes.values().filter(|node| node.unschedulable).count()
}
