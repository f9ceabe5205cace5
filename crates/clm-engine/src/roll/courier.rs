//! Has `clm-agent` do a roll's evictions and terminations. The roll decides all else, as it does without one.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::drain::{Blocker, Cause, Order, Report, Stage};
use clm_core::grant::{Account, Grant, Termination};
use clm_core::marks;
use clm_core::node::Node;
use clm_core::pool::{Group, GroupChange};
use clm_core::time::{self, Alarm};
use jiff::Timestamp;
use tokio::sync::watch;

use super::{Scene, nodes};
use crate::mirror::Mirror;
use crate::ports::{Error, Groups, Kind, Result};
use crate::task::pauses;
use crate::{evictor, lock};

/// An agent whose own node has just been drained has to be scheduled and started first.
const SILENCE: Duration = Duration::from_secs(10 * 60);
/// The planner takes a termination that has not shown in 20 seconds not to have happened.
const LEAVE: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(1);

pub struct Courier<'a> {
    scene: Scene<'a>,
    /// The Nodes that are being drained, by machine id.
    granted: Mutex<BTreeMap<String, Node>>,
}

/// The agent's report, or one in its place while it gives none in time.
fn report(Order { node, settings }: &Order, asked: Timestamp, alarm: &mut Alarm) -> Report {
    let started = marks::time(node, marks::DRAIN_START).unwrap_or(asked);
    let silence = || Report {
        node: node.name.clone(),
        stage: Stage::Starting,
        started,
        deadline: time::after(asked, SILENCE).min(time::after(started, settings.timeout)),
        pods_left: 0,
        pods_gone: 0,
        blockers: Vec::new(),
        stalled_since: None,
        disturbed: Default::default(),
    };
    let mut report = Account::on(node).map_or_else(silence, Account::report);
    // An agent that lives says so itself at the deadline.
    let end = if report.stage == Stage::Starting { report.deadline } else { time::after(report.deadline, SILENCE) };
    if !matches!(report.stage, Stage::Drained | Stage::TimedOut) && alarm.reached(end) {
        let cause = Cause::Refused { message: "clm-agent does not report on the node; look at its log".to_owned() };
        (report.stage, report.blockers) =
            (Stage::TimedOut, vec![Blocker { pod: "any pod".to_owned(), cause, since: asked }]);
    }
    report
}

impl<'a> Courier<'a> {
    pub fn new(scene: Scene<'a>) -> Self {
        Self { scene, granted: Mutex::default() }
    }

    /// Stands in for the evictor. A grant is taken back with the cordon.
    pub async fn relay(&self, mut orders: watch::Receiver<Vec<Order>>, reports: watch::Sender<Vec<Report>>) {
        let (Scene { task, api, .. }, mut asked) = (self.scene, BTreeMap::new());
        let watched = api.clone();
        let mut mirror = Mirror::new(move || watched.watch_nodes(None));
        while task.check().is_ok() && orders.has_changed().is_ok() {
            let (mut current, mut alarm) = (orders.borrow_and_update().clone(), Alarm::at(task.clock.now()));
            mirror.catch_up().await;
            current.retain_mut(|order| {
                let latest =
                    mirror.get(&order.node.name).filter(|it| it.uid == order.node.uid && marks::is_draining(it));
                latest.map(|node| order.node = node.clone()).is_some()
            });
            asked.retain(|uid, _| current.iter().any(|order| order.node.uid == *uid));
            *lock(&self.granted) =
                current.iter().map(|it| (it.node.machine_id().to_owned(), it.node.clone())).collect();
            let of =
                |order: &Order| report(order, *asked.entry(order.node.uid.clone()).or_insert(alarm.now), &mut alarm);
            let new: Vec<Report> = current.iter().map(of).collect();
            if new.iter().map(|it| it.pods_gone).sum::<usize>() > reports.borrow().iter().map(|it| it.pods_gone).sum() {
                task.progress.with(|progress| progress.last_step = alarm.now);
            }
            evictor::publish(task, new, &reports);
            let grant = |order: &Order| {
                Grant::new(order).with(Grant::on(&order.node).and_then(|it| it.terminate)).put_on(&order.node)
            };
            let patches: Vec<_> = current.iter().filter_map(grant).collect();
            if !patches.is_empty() {
                match nodes::patch(task, api.as_ref(), &mut mirror, patches).await {
                    Ok(()) => continue,
                    Err(_) => _ = alarm.reached(task.clock.after(RETRY)),
                }
            }
            tokio::select! {
                biased;
                () = task.cancel.cancelled() => {}
                _ = orders.changed() => {}
                () = mirror.changed() => {}
                () = task.clock.sleep_until(alarm.next) => {}
            }
        }
        task.progress.with(|progress| progress.drains.clear());
    }

    /// Returns once the group no longer lists the instance, or the agent may no longer end it.
    async fn terminate(&self, group: &str, node: &Node, decrement: bool) -> Result<()> {
        let (Scene { task, cloud, api, .. }, id) = (self.scene, node.machine_id());
        let (leave, mut pauses) = (Termination { decrement, until: task.clock.after(LEAVE) }, pauses(RETRY * 2));
        let patch = Grant::on(node).and_then(|grant| grant.with(Some(leave)).put_on(node));
        api.patch_node(&patch.ok_or(Error::new(Kind::Conflict, "the node has no grant yet"))?).await?;
        let unknown = |error| Error { kind: Kind::Unknown, ..error };
        while task.clock.now() < leave.until && task.sleep(pauses.next().unwrap_or(RETRY)).await.is_ok() {
            let found = cloud.groups(&[group.to_owned()]).await.unwrap_or_default();
            if found.first().is_some_and(|group| group.instances.iter().all(|instance| instance.id != id)) {
                return match decrement && cloud.was_lost(group, id).await.map_err(unknown)? {
                    true => Err(Error::new(Kind::Conflict, format!("instance {id} has ended in another way"))),
                    false => Ok(()),
                };
            }
        }
        let refusal = lock(&self.granted).get(id).and_then(Account::on).and_then(|account| account.refusal);
        let why = refusal.unwrap_or("it does not run, or its clock is ahead".to_owned());
        task.warn(format_args!("clm-agent has not terminated an instance of group {group}: {why}"));
        Err(Error::new(Kind::Unknown, format!("clm-agent has not terminated instance {id}: {why}")))
    }
}

#[async_trait]
impl Groups for Courier<'_> {
    async fn groups(&self, names: &[String]) -> Result<Vec<Group>> {
        self.scene.cloud.groups(names).await
    }

    /// An instance that never joined has no Node to carry a grant.
    async fn change(&self, group: &str, change: &GroupChange) -> Result<()> {
        if let GroupChange::Terminate { instance, decrement } = change
            && let Some(node) = { lock(&self.granted).get(instance).cloned() }
        {
            return self.terminate(group, &node, *decrement).await;
        }
        self.scene.cloud.change(group, change).await
    }

    async fn sick_zones(&self) -> Result<BTreeMap<String, String>> {
        self.scene.cloud.sick_zones().await
    }

    async fn was_lost(&self, group: &str, instance: &str) -> Result<bool> {
        self.scene.cloud.was_lost(group, instance).await
    }
}
