//! Simulated clusters with a registry, a repository and a state store, and the real controller on top of them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use clm_core::cluster::{Cluster, ClusterId};
use clm_core::fleet::Notice;
use clm_core::policy::{GateCheck, Policy};
use clm_core::registry::Listing;
use clm_core::roll::machines::{MachineList, PluginCall};
use clm_engine::controller::{Config, ControlChannel, Controller, Handle, Parts};
use clm_engine::ports::*;
use clm_engine::status::{ClusterView, Observer, Snapshot, Standing, StatusWatch};
use clm_engine::update::{Options, Provisioner};
use clm_engine::{Clock, Fence, Records, Sources, StateCell, lock};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::{Repository, State, World, aws, kube};

pub type Witness = Box<dyn FnMut(&Document) + Send>;

pub struct Fleet {
    pub clock: Clock,
    pub repository: Arc<Repository>,
    pub clusters: Mutex<Vec<Cluster>>,
    pub registry_down: AtomicBool,
    /// Each controller's state, by its `--include`.
    pub stored: Mutex<BTreeMap<String, Vec<u8>>>,
    /// The documents beside each, by the same name and then their own.
    pub documents: Mutex<BTreeMap<String, BTreeMap<String, Vec<u8>>>>,
    /// The text of the policy file. It counts for controllers that start while there is one.
    pub policy: Mutex<Option<String>>,
    /// The gates other than a cluster's own health.
    pub gates_fail: AtomicBool,
    pub notices: Mutex<Vec<Notice>>,
    pub store_down: AtomicBool,
    /// It is shown each document that is saved.
    pub on_save: Mutex<Option<Witness>>,
    /// The process is to die just before its next save, or with `true` just after it, and cancels the token then.
    pub crash_at_save: Mutex<Option<(bool, CancellationToken)>>,
    worlds: Mutex<BTreeMap<ClusterId, World>>,
    delays: (aws::Delays, kube::Delays),
}

/// A running controller.
pub struct Daemon {
    pub handle: Handle,
    shutdown: CancellationToken,
    fence: Fence,
    running: Option<AbortOnDropHandle<()>>,
}

impl Fleet {
    pub fn new(clock: Clock, delays: (aws::Delays, kube::Delays)) -> Arc<Self> {
        let (repository, clusters, registry_down, stored, policy, gates_fail, notices, store_down, worlds) =
            Default::default();
        Arc::new(Self {
            clock,
            repository,
            clusters,
            registry_down,
            stored,
            policy,
            gates_fail,
            notices,
            store_down,
            documents: Mutex::default(),
            on_save: Mutex::default(),
            crash_at_save: Mutex::default(),
            worlds,
            delays,
        })
    }

    /// Lists a cluster, and gives it an empty account.
    pub fn add(&self, cluster: Cluster) -> World {
        let mut state = State::default();
        state.aws = aws::Account::new(cluster.account_id(), self.delays.0);
        state.kube.delays = self.delays.1;
        let world = World::new(self.clock, state);
        lock(&self.worlds).insert(cluster.id.clone(), world.clone());
        lock(&self.clusters).push(cluster);
        world
    }

    pub fn edit(&self, id: &str, edit: impl FnOnce(&mut Cluster)) {
        lock(&self.clusters).iter_mut().find(|cluster| cluster.id.as_str() == id).map(edit);
    }

    /// Deletes all that the controllers have stored.
    pub fn lose_state(&self) {
        lock(&self.stored).clear();
        lock(&self.documents).clear();
    }

    pub fn worlds(&self) -> BTreeMap<ClusterId, World> {
        lock(&self.worlds).clone()
    }

    fn world(&self, cluster: &Cluster) -> Result<Arc<World>> {
        lock(&self.worlds).get(&cluster.id).cloned().map(Arc::new).ok_or(Error::permanent("there is no such account"))
    }

    pub fn provisioner(self: &Arc<Self>, options: Options) -> Provisioner {
        let sources = Sources(vec![("main".to_owned(), self.repository.clone())]);
        Provisioner {
            sources,
            provider: self.clone(),
            connector: self.clone(),
            tools: Arc::new(crate::no_tools::NoTools),
            options,
        }
    }

    pub async fn start(
        self: &Arc<Self>,
        config: Config,
        options: Options,
        observer: Arc<dyn Observer>,
    ) -> Result<Daemon> {
        let store = Store { fleet: self.clone(), name: config.filter.scope().include.unwrap_or_default() };
        let records = Records::new(self.clone(), Arc::new(StateCell::open(Arc::new(store)).await?));
        let policy = lock(&self.policy).is_some().then(|| self.clone() as _);
        let provisioner = self.provisioner(options);
        let control = ControlChannel::default();
        let parts = Parts {
            config,
            clock: self.clock,
            records,
            provisioner,
            observer,
            policy,
            gates: self.clone(),
            notifier: Some(self.clone()),
            fence: Fence::default(),
        };
        let fence = parts.fence.clone();
        let handle = control.handle();
        let shutdown = CancellationToken::new();
        let controller = Controller::new(parts, control).await?;
        Ok(Daemon {
            handle,
            running: Some(AbortOnDropHandle::new(tokio::spawn(controller.run(shutdown.clone())))),
            shutdown,
            fence,
        })
    }
}

impl Daemon {
    pub fn status(&self) -> StatusWatch {
        self.handle.status.clone()
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.handle.status.borrow().clone()
    }

    pub fn cluster(&self, id: &str) -> Option<ClusterView> {
        self.snapshot().clusters.iter().find(|cluster| cluster.id.as_str() == id).cloned()
    }

    /// Every cluster is up to date, and at that commit.
    pub fn is_at(&self, commit: &str) -> bool {
        let is_there = |cluster: &ClusterView| {
            cluster.state == Standing::UpToDate && cluster.status.current_version.starts_with(commit)
        };
        self.snapshot().ready && self.snapshot().clusters.iter().all(is_there)
    }

    /// As on SIGTERM.
    pub async fn stop(&mut self) {
        self.shutdown.cancel();
        futures::future::join_all(self.running.take()).await;
    }

    /// Its term as the leader is over. It runs on, and must change nothing more.
    pub fn depose(&self) {
        self.fence.open_until(tokio::time::Instant::now());
    }

    /// As on SIGKILL.
    pub async fn kill(&mut self) {
        self.running.iter().for_each(AbortOnDropHandle::abort);
        futures::future::join_all(self.running.take()).await;
    }
}

#[async_trait]
impl Registry for Fleet {
    async fn list(&self) -> Result<Listing> {
        if self.registry_down.load(Ordering::Relaxed) {
            return Err(Error::transient("the registry is down"));
        }
        Ok(Listing::checked(lock(&self.clusters).iter().map(|cluster| (cluster.id.to_string(), cluster.clone()))))
    }
}

struct Store {
    fleet: Arc<Fleet>,
    name: String,
}

impl Store {
    async fn write(&self, save: impl FnOnce()) -> Result<()> {
        if self.fleet.store_down.load(Ordering::Relaxed) {
            return Err(Error::transient("no space left on device"));
        }
        let crash = lock(&self.fleet.crash_at_save).take();
        if crash.as_ref().is_none_or(|(after, _)| *after) {
            save();
        }
        if let Some((_, crashed)) = crash {
            crashed.cancel();
            std::future::pending::<()>().await;
        }
        Ok(())
    }
}

#[async_trait]
impl StateStore for Store {
    fn location(&self) -> String {
        "the simulated store".to_owned()
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        Ok(lock(&self.fleet.stored).get(&self.name).cloned())
    }

    async fn save(&self, bytes: &[u8]) -> Result<()> {
        self.write(|| _ = lock(&self.fleet.stored).insert(self.name.clone(), bytes.to_vec())).await
    }

    async fn load_documents(&self) -> Result<Vec<Document>> {
        let documents = lock(&self.fleet.documents).get(&self.name).cloned().unwrap_or_default();
        Ok(documents.into_iter().map(|(name, bytes)| Document { name, bytes }).collect())
    }

    /// One at a time, so that a crash can come between two.
    async fn save_documents(&self, documents: Vec<Document>) -> Result<()> {
        for document in documents {
            let save = || {
                lock(&self.fleet.on_save).iter_mut().for_each(|witness| witness(&document));
                lock(&self.fleet.documents).entry(self.name.clone()).or_default().insert(document.name, document.bytes);
            };
            self.write(save).await?;
        }
        Ok(())
    }

    async fn peers(&self) -> Result<Vec<PeerState>> {
        let peer = |(name, bytes): (&String, &Vec<u8>)| {
            (*name != self.name).then(|| PeerState {
                name: name.clone(),
                leads: *name < self.name,
                bytes: bytes.clone(),
            })
        };
        Ok(lock(&self.fleet.stored).iter().filter_map(peer).collect())
    }
}

#[async_trait]
impl PolicySource for Fleet {
    async fn policy(&self) -> Result<Policy> {
        Policy::parse("policy.yaml", lock(&self.policy).as_deref().unwrap_or_default().as_bytes())
            .map_err(Error::permanent)
    }
}

#[async_trait]
impl Gates for Fleet {
    async fn check(&self, _gate: &GateCheck, _clusters: &[Arc<Cluster>], _revision: &str) -> Result<()> {
        if self.gates_fail.load(Ordering::Relaxed) { Err(Error::transient("the gate says no")) } else { Ok(()) }
    }
}

#[async_trait]
impl Notifier for Fleet {
    async fn notify(&self, notice: &Notice) -> Result<()> {
        lock(&self.notices).push(notice.clone());
        Ok(())
    }
}

#[async_trait]
impl Provider for Fleet {
    async fn open(&self, cluster: &Cluster) -> Result<Arc<dyn Cloud>> {
        Ok(self.world(cluster)?)
    }

    fn plugin(&self, _name: &str) -> Result<Arc<dyn Plugin>> {
        Ok(Arc::new(Racks(self.worlds())))
    }
}

struct Racks(BTreeMap<ClusterId, World>);

#[async_trait]
impl Plugin for Racks {
    async fn list(&self, cluster: &Cluster) -> Result<MachineList> {
        Plugin::list(&self.0[&cluster.id], cluster).await
    }

    async fn act(&self, cluster: &Cluster, act: &PluginCall, boot: Option<&clm_render::BootSpec>) -> Result<()> {
        self.0[&cluster.id].act(cluster, act, boot).await
    }
}

#[async_trait]
impl Connector for Fleet {
    async fn connect(&self, cluster: &Cluster, _access: Option<Access>) -> Result<Arc<dyn ClusterApi>> {
        Ok(self.world(cluster)?)
    }
}
