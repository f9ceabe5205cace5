//! Simulated clusters with a registry, a repository and a state store, and the real controller on top of them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use clm_core::cluster::{Cluster, ClusterId};
use clm_core::registry::Listing;
use clm_engine::board::{Board, ClusterView, Observer, Snapshot, Standing};
use clm_engine::controller::{Config, Controller, Handle, Parts};
use clm_engine::ports::*;
use clm_engine::provision::{Options, Provisioner};
use clm_engine::{Clock, Journal, Records, Sources, lock};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::{Repository, State, World, aws, kube};

pub struct Fleet {
    pub clock: Clock,
    pub repository: Arc<Repository>,
    pub clusters: Mutex<Vec<Cluster>>,
    pub registry_down: AtomicBool,
    pub stored: Mutex<Option<Vec<u8>>>,
    pub store_down: AtomicBool,
    worlds: Mutex<BTreeMap<ClusterId, World>>,
    delays: (aws::Delays, kube::Delays),
}

/// A running controller.
pub struct Daemon {
    pub handle: Handle,
    shutdown: CancellationToken,
    running: Option<AbortOnDropHandle<()>>,
}

impl Fleet {
    pub fn new(clock: Clock, delays: (aws::Delays, kube::Delays)) -> Arc<Self> {
        let (repository, clusters, registry_down, stored, store_down, worlds) = Default::default();
        Arc::new(Self { clock, repository, clusters, registry_down, stored, store_down, worlds, delays })
    }

    /// Lists a cluster, and gives it an empty account.
    pub fn add(&self, cluster: Cluster) -> World {
        let mut state = State::default();
        (state.aws, state.kube.delays) = (aws::Account::new(cluster.account_id(), self.delays.0), self.delays.1);
        let world = World::new(self.clock, state);
        lock(&self.worlds).insert(cluster.id.clone(), world.clone());
        lock(&self.clusters).push(cluster);
        world
    }

    pub fn edit(&self, id: &str, edit: impl FnOnce(&mut Cluster)) {
        lock(&self.clusters).iter_mut().find(|cluster| cluster.id.as_str() == id).map(edit);
    }

    pub fn worlds(&self) -> BTreeMap<ClusterId, World> {
        lock(&self.worlds).clone()
    }

    fn world(&self, cluster: &Cluster) -> Result<Arc<World>> {
        lock(&self.worlds).get(&cluster.id).cloned().map(Arc::new).ok_or(Error::permanent("there is no such account"))
    }

    pub fn provisioner(self: &Arc<Self>, options: Options) -> Provisioner {
        let sources = Sources(vec![("main".to_owned(), self.repository.clone())]);
        Provisioner { sources, provider: self.clone(), connector: self.clone(), options }
    }

    pub async fn start(
        self: &Arc<Self>,
        config: Config,
        options: Options,
        observer: Arc<dyn Observer>,
    ) -> Result<Daemon> {
        let records = Records::new(self.clone(), Arc::new(Journal::open(self.clone()).await?));
        let controller = Controller::new(Parts {
            config,
            clock: self.clock,
            records,
            provisioner: self.provisioner(options),
            observer,
        });
        let (handle, shutdown) = (controller.handle(), CancellationToken::new());
        Ok(Daemon {
            handle,
            running: Some(AbortOnDropHandle::new(tokio::spawn(controller.run(shutdown.clone())))),
            shutdown,
        })
    }
}

impl Daemon {
    pub fn board(&self) -> Board {
        self.handle.board.clone()
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.handle.board.borrow().clone()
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

#[async_trait]
impl StateStore for Fleet {
    fn place(&self) -> String {
        "the simulated store".to_owned()
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        Ok(lock(&self.stored).clone())
    }

    async fn save(&self, bytes: &[u8]) -> Result<()> {
        if self.store_down.load(Ordering::Relaxed) {
            return Err(Error::transient("no space left on device"));
        }
        *lock(&self.stored) = Some(bytes.to_vec());
        Ok(())
    }
}

#[async_trait]
impl Provider for Fleet {
    async fn open(&self, cluster: &Cluster) -> Result<Arc<dyn Cloud>> {
        Ok(self.world(cluster)?)
    }
}

#[async_trait]
impl Connector for Fleet {
    async fn connect(&self, cluster: &Cluster, _access: Option<Access>) -> Result<Arc<dyn ClusterApi>> {
        Ok(self.world(cluster)?)
    }
}
