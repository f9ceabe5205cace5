//! Where a controller meets the outside. It outlasts each term of leadership.

use std::sync::Arc;

use clm_core::drift::DriftReport;
use clm_core::fleet::{Command, Order, Request};
use tokio::sync::{Mutex, mpsc, oneshot, watch};

use super::{SyncOptions, Trigger};
use crate::status::{Snapshot, StatusWatch};

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    /// The same request may work later, or at another replica.
    #[error("{0}")]
    Unavailable(String),
}

/// A part, such as the registry, and what is wrong with it.
pub type Problem = (&'static str, String);

pub type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

pub enum Message {
    Order(Command, Request, Reply<Order>),
    /// With a cluster's id or alias.
    Sync(String, SyncOptions, Reply<DriftReport>),
}

#[derive(Clone)]
pub struct ControlChannel {
    pub(super) status: watch::Sender<Arc<Snapshot>>,
    pub(super) commands: Arc<Mutex<mpsc::Receiver<Message>>>,
    handle: Handle,
}

/// A controller, from outside.
#[derive(Clone)]
pub struct Handle {
    pub status: StatusWatch,
    pub trigger: Trigger,
    commands: mpsc::Sender<Message>,
}

impl Default for ControlChannel {
    fn default() -> Self {
        let status = watch::Sender::default();
        let (sender, receiver) = mpsc::channel(16);
        Self {
            handle: Handle { status: status.subscribe(), trigger: Trigger::default(), commands: sender },
            status,
            commands: Arc::new(Mutex::new(receiver)),
        }
    }
}

impl ControlChannel {
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Shows that this process has yet to reach the Lease, so that it cannot pass for one that could take over.
    pub fn await_lease(&self, problem: Option<String>) {
        let problems = problem.map(|problem| ("lease", problem)).into_iter().collect();
        self.status.send_replace(Arc::new(Snapshot { standby: true, problems, ..Snapshot::default() }));
    }

    /// Shows that this process does not act, and turns away what was still to be answered. With a source that it has
    /// never been able to read, it is not ready.
    pub async fn stand_by_for(&self, leader: Option<String>, problem: Option<String>, unread: Option<Problem>) {
        let ready = unread.is_none();
        let problems = problem.map(|problem| ("lease", problem)).into_iter().chain(unread).collect();
        self.status.send_replace(Arc::new(Snapshot { ready, standby: true, leader, problems, ..Snapshot::default() }));
        while self.commands.lock().await.try_recv().is_ok() {}
    }
}

impl Handle {
    /// It is stored before it is answered.
    pub async fn order(&self, command: Command, request: Request) -> Result<Order, Refusal> {
        self.ask(|reply| Message::Order(command, request, reply)).await
    }

    /// Checks a cluster for drift, and repairs that.
    pub async fn sync(&self, cluster: String, options: SyncOptions) -> Result<DriftReport, Refusal> {
        self.ask(|reply| Message::Sync(cluster, options, reply)).await
    }

    async fn ask<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T, Refusal> {
        let not_leader =
            || Refusal::Unavailable("this replica is not the leader; ask the one that holds the Lease".to_owned());
        if self.status.borrow().standby {
            return Err(not_leader());
        }
        let (reply, answer) = oneshot::channel();
        self.commands.send(message(reply)).await.map_err(|_| not_leader())?;
        answer.await.map_err(|_| not_leader())?
    }
}
