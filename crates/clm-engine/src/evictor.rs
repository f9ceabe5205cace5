//! Feeds the drain planner from watches, and sends the requests that it asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Poll;

use clm_core::drain::{
    Answer, Cause, DrainAction, DrainInput, DrainOrder, DrainPlanner, DrainReport, DrainScope, DrainStage, must_leave,
};
use clm_core::node::Node;
use clm_core::workload::{Budget, Pod, WorkloadName};
use clm_core::{marks, time};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::sync::watch;

use crate::ports::{self, ClusterApi, Code, Kind, Pods};
use crate::status::{EvictionOutcome, MetricEvent};
use crate::task::{FIRST_REMINDER, RAREST_REMINDER};
use crate::watch_cache::{self, WatchCache};
use crate::{Task, TaskError};

const FORCE_VALIDITY: std::time::Duration = std::time::Duration::from_secs(60);

struct Evictor<'a> {
    api: &'a Arc<dyn ClusterApi>,
    task: &'a Task,
    planner: DrainPlanner,
    pods: BTreeMap<String, WatchCache<Pod>>,
    budgets: BTreeMap<String, WatchCache<Budget>>,
    /// All the pods of the namespaces in which a workload is counted.
    namespaces: BTreeMap<String, WatchCache<Pod>>,
    reminders: BTreeMap<String, Timestamp>,
    /// Each with the pod that it is about, and whether it is on show.
    blocker_warnings: Vec<(String, String, bool)>,
    /// What waits for the update to have its place back, and since when.
    postponed: Vec<(DrainAction, Timestamp)>,
}

/// Drains the nodes that `orders` names at any moment. It ends, once its requests are answered, when the sender of
/// the orders is dropped or the task is cancelled. A receiver of `reports` is woken only for news that it can act on.
pub async fn run(
    api: &Arc<dyn ClusterApi>,
    task: &Task,
    mut orders: watch::Receiver<Vec<DrainOrder>>,
    reports: watch::Sender<Vec<DrainReport>>,
) {
    let mut evictor = Evictor {
        api,
        task,
        planner: DrainPlanner::default(),
        pods: BTreeMap::new(),
        budgets: BTreeMap::new(),
        namespaces: BTreeMap::new(),
        reminders: BTreeMap::new(),
        blocker_warnings: Vec::new(),
        postponed: Vec::new(),
    };
    let mut requests = FuturesUnordered::new();
    while task.check().is_ok() && orders.has_changed().is_ok() {
        let current = orders.borrow_and_update().clone();
        evictor.follow(&current);
        let input = DrainInput {
            orders: &current,
            pods: watch_cache::current(&evictor.pods),
            budgets: watch_cache::current(&evictor.budgets),
            namespaces: watch_cache::current(&evictor.namespaces),
            denial: denial(&evictor.pods).or(denial(&evictor.namespaces)),
        };
        let plan = evictor.planner.plan(&input, task.clock.now());
        for name in plan.namespaces {
            let api = api.clone();
            evictor
                .namespaces
                .entry(name.clone())
                .or_insert_with(|| WatchCache::new(move || api.watch_namespace(&name)));
        }
        plan.warnings.iter().for_each(|warning| task.warn(warning));
        evictor.warn_of_blockers(plan.blocker_warnings, &plan.reports);
        for action in evictor.due(plan.actions, &current) {
            let node = current
                .iter()
                .map(|order| &order.node)
                .find(|node| matches!(&action, DrainAction::Force { pod, .. } if pod.node == node.name));
            requests.push(perform(api.as_ref(), task, action, node.cloned()));
        }
        let reminder = evictor.remind(&plan.reports);
        publish(task, plan.reports, &reports);

        let watches = std::future::poll_fn(|context| {
            let changed = watch_cache::poll_all(&mut evictor.pods, context)
                | watch_cache::poll_all(&mut evictor.budgets, context)
                | watch_cache::poll_all(&mut evictor.namespaces, context);
            if changed { Poll::Ready(()) } else { Poll::Pending }
        });
        tokio::select! {
            biased;
            () = task.cancel.cancelled() => {}
            _ = orders.changed() => {}
            Some((action, answer)) = requests.next() => evictor.record(&action, answer),
            () = watches => {}
            () = task.place_is_held(), if !evictor.postponed.is_empty() => {}
            () = task.clock.sleep_until(plan.wake_at.into_iter().chain(reminder).min()) => {}
        }
        // One plan does for all the answers that have come.
        while let Some(Some((action, answer))) = requests.next().now_or_never() {
            evictor.record(&action, answer);
        }
    }
    while let Some((action, answer)) = requests.next().await {
        evictor.record(&action, answer);
    }
    task.progress.with(|progress| progress.drains.clear());
}

/// The API server's words, if it forbids one of these watches.
fn denial(watches: &BTreeMap<String, WatchCache<Pod>>) -> Option<&str> {
    let mut errors = watches.values().filter_map(|pods| pods.error.as_ref());
    errors.find(|error| error.code == Code::Forbidden).map(|error| error.message.as_str())
}

impl Evictor<'_> {
    /// Watches the pods of the ordered nodes, and the budgets of those pods' namespaces.
    fn follow(&mut self, orders: &[DrainOrder]) {
        self.pods.retain(|name, _| orders.iter().any(|order| order.node.name == *name));
        for DrainOrder { node, .. } in orders {
            let api = self.api.clone();
            let name = node.name.clone();
            self.pods.entry(name.clone()).or_insert_with(|| WatchCache::new(move || api.watch_pods(&name)));
        }
        let pods = self.pods.values().filter_map(WatchCache::items).flatten();
        let namespaces: BTreeSet<&String> = pods.filter(|pod| must_leave(pod)).map(|pod| &pod.namespace).collect();
        if self.pods.values().all(|pods| pods.items().is_some()) {
            self.budgets.retain(|namespace, _| namespaces.contains(namespace));
            self.namespaces.retain(|namespace, _| namespaces.contains(namespace));
        }
        for namespace in namespaces {
            let api = self.api.clone();
            let name = namespace.clone();
            self.budgets.entry(name.clone()).or_insert_with(|| WatchCache::new(move || api.watch_budgets(&name)));
        }
        let broken = self
            .pods
            .values()
            .chain(self.namespaces.values())
            .filter_map(|pods| pods.error.as_ref())
            .chain(self.budgets.values().filter_map(|b| b.error.as_ref()));
        broken.for_each(|error| self.task.warn(format_args!("a watch broke, and is started again: {error}")));
    }

    /// An update that has left its place takes no pod until it has that back.
    fn due(&mut self, mut actions: Vec<DrainAction>, orders: &[DrainOrder]) -> Vec<DrainAction> {
        let now = self.task.clock.now();
        self.postponed.extend(actions.extract_if(.., |action| action.victim().is_some()).map(|action| (action, now)));
        if self.postponed.is_empty() || !self.task.claim_place() {
            return actions;
        }
        for (action, since) in std::mem::take(&mut self.postponed) {
            let is_ordered =
                |pod: &Pod| orders.iter().any(|it| it.node.name == pod.node && it.scope != DrainScope::Nothing);
            // The API server judges an eviction when it arrives, but nothing judges a forced deletion again.
            let is_stale = matches!(action, DrainAction::Force { .. }) && time::between(since, now) > FORCE_VALIDITY;
            if since < now && (is_stale || !action.victim().is_some_and(is_ordered)) {
                self.planner.record(&action, Answer::Failed("it had to wait for a worker".to_owned()), now);
            } else {
                actions.push(action);
            }
        }
        actions
    }

    /// A warning goes once its pod is no longer held.
    fn warn_of_blockers(&mut self, new: Vec<(String, String)>, reports: &[DrainReport]) {
        self.blocker_warnings.extend(new.into_iter().map(|(pod, message)| (pod, message, false)));
        for (pod, message, is_shown) in &mut self.blocker_warnings {
            let mut blockers = reports.iter().flat_map(|report| &report.blockers);
            let blocks = blockers.any(|blocker| blocker.pod == *pod && blocker.cause.is_lasting());
            match (std::mem::replace(is_shown, blocks), blocks) {
                (false, true) => self.task.warn(message),
                (true, false) => self.task.withdraw_warning(message),
                _ => {}
            }
        }
    }

    fn record(&mut self, action: &DrainAction, answer: Answer) {
        let task = self.task;
        let now = self.task.clock.now();
        if let DrainAction::Evict(pod) = action {
            task.observer.note(MetricEvent::Eviction(match answer {
                Answer::Accepted => EvictionOutcome::Accepted,
                Answer::Gone => EvictionOutcome::Gone,
                Answer::Refused { .. } => EvictionOutcome::Refused,
                _ => EvictionOutcome::Failed,
            }));
            tracing::debug!(node = pod.node, "eviction of {}: {answer:?}", pod.path());
            let started = task.progress.with(|progress| {
                progress.drains.iter().find(|drain| drain.node == pod.node).map(|drain| drain.started)
            });
            if let Some(started) = started
                && answer == Answer::Accepted
            {
                task.observer.note(MetricEvent::Evicted { took: time::between(started, now) });
                task.progress.with(|progress| progress.last_step = now);
            }
        }
        self.planner.record(action, answer, now);
    }

    /// Logs the pods that have been blocked for long, and says when the next is due.
    fn remind(&mut self, reports: &[DrainReport]) -> Option<Timestamp> {
        let now = self.task.clock.now();
        let mut before = std::mem::take(&mut self.reminders);
        for (report, blocker) in
            reports.iter().flat_map(|report| report.blockers.iter().map(move |blocker| (report, blocker)))
        {
            let mut due = before.remove(&blocker.pod).unwrap_or(time::after(now, FIRST_REMINDER));
            if due <= now {
                let waited = time::between(blocker.since, now);
                tracing::info!(
                    node = report.node,
                    "pod {} has been tried for {}: {}",
                    blocker.pod,
                    time::show(waited),
                    blocker.explanation()
                );
                due = time::after(now, waited.clamp(FIRST_REMINDER, RAREST_REMINDER));
            }
            self.reminders.insert(blocker.pod.clone(), due);
        }
        self.reminders.values().min().copied()
    }
}

fn publish(task: &Task, new: Vec<DrainReport>, reports: &watch::Sender<Vec<DrainReport>>) {
    fn gist(report: &DrainReport) -> (&str, DrainStage, bool, bool) {
        (&report.node, report.stage, report.stalled_since.is_some(), report.is_stuck())
    }
    task.show_drains(&new);
    reports.send_if_modified(|old| {
        let is_news = !old.iter().map(gist).eq(new.iter().map(gist));
        *old = new;
        is_news
    });
}

async fn perform(api: &dyn ClusterApi, task: &Task, action: DrainAction, node: Option<Node>) -> (DrainAction, Answer) {
    let mut answer = send(api, task, &action, node.as_ref()).await;
    // An API server that is starting forbids everything, until it has read its roles.
    if answer.as_ref().is_err_and(|error| error.code == Code::Forbidden) {
        answer = match api.ping().await {
            Err(error) => Err(ports::Error::transient(error.message)),
            Ok(()) => send(api, task, &action, node.as_ref()).await,
        };
    }
    let answer = answer.unwrap_or_else(|error| match (error.code, error.kind, task.mask(&error.message)) {
        (Code::Forbidden, _, message) => Answer::Forbidden(message),
        (_, Kind::Permanent, message) => Answer::Impossible(message),
        (_, _, message) => Answer::Failed(message),
    });
    (action, answer)
}

async fn send(api: &dyn ClusterApi, task: &Task, action: &DrainAction, node: Option<&Node>) -> ports::Result<Answer> {
    match action {
        _ if task.check().is_err() => Err(ports::Error::transient("interrupted")),
        DrainAction::Evict(pod) => api.evict(pod).await,
        DrainAction::ReadWorkload(pod) => match pod.workload() {
            Some(name) => api.workload(name).await.map(|found| found.map_or(Answer::Gone, Answer::Workload)),
            None => Ok(Answer::Gone),
        },
        DrainAction::CheckSurge(pod) => {
            api.surge_obstacle(pod).await.map(|found| found.map_or(Answer::Accepted, Answer::Impossible))
        }
        DrainAction::Detach(pod) => api.detach(pod).await,
        DrainAction::Reattach(pod) => reattach(api, pod).await,
        DrainAction::ListLocalVolumes(pod) => {
            let found = api.local_volumes(pod).await.map(Answer::Volumes);
            found.map_err(|error| error.during("cannot tell whether its volumes are local"))
        }
        DrainAction::Discard(pod) => api.delete_pod(pod).await,
        DrainAction::ListVolumes { node, except } => api.volumes(node, except).await.map(Answer::Volumes),
        DrainAction::ListSiblings { pod, selectors } => {
            let lists =
                selectors.iter().map(|selector| api.pods(Pods::Selected { namespace: &pod.namespace, selector }));
            futures::future::try_join_all(lists).await.map(|lists| Answer::Siblings(lists.concat()))
        }
        DrainAction::Force { pod, cause } => force(api, task, pod, cause, node).await,
    }
}

/// Gives a detached pod back to its ReplicaSet. If that is gone, nothing else would ever end the pod, so it is evicted.
async fn reattach(api: &dyn ClusterApi, pod: &Pod) -> ports::Result<Answer> {
    if let Some(name) = &pod.detached_from
        && api.workload(WorkloadName { namespace: &pod.namespace, kind: "ReplicaSet", name }).await == Ok(None)
    {
        return api.evict(pod).await;
    }
    api.reattach(pod).await
}

/// Gives back the detached pods that no drain is seeing to, as after a crash.
pub async fn reattach_abandoned(api: &dyn ClusterApi, task: &Task, among: Pods<'_>) -> Result<(), TaskError> {
    let mut pods = task.read("list the detached pods", || api.pods(among)).await?;
    pods.retain(|pod| pod.detached_from.is_some() && pod.is_alive());
    if pods.is_empty() {
        return Ok(());
    }
    let nodes = task.read("list the nodes", || api.nodes("")).await?;
    pods.retain(|pod| !nodes.iter().any(|node| node.name == pod.node && marks::is_being_emptied(node)));
    for pod in &pods {
        let what = format!("give pod {} back to its ReplicaSet", pod.path());
        match task.write(&what, || reattach(api, pod)).await? {
            Answer::Refused { message, .. } => task.warn(format_args!("cannot {what}: {message}")),
            _ => task.did(format_args!("pod {} is no longer detached", pod.path())),
        }
    }
    Ok(())
}

/// The time goes on the node first, so that a crash cannot shorten the pause before the next forced pod.
async fn force(
    api: &dyn ClusterApi,
    task: &Task,
    pod: &Pod,
    cause: &Cause,
    node: Option<&Node>,
) -> ports::Result<Answer> {
    if let Some(mut patch) = node.and_then(|node| marks::note_forced(node, task.clock.now())) {
        patch.resource_version.clear();
        api.patch_node(&patch).await?;
    }
    let answer = api.delete_pod(pod).await?;
    if answer == Answer::Accepted {
        let message = format!("deleted by force to drain node {}, although {cause}", pod.node);
        tracing::warn!("pod {} was {message}", pod.path());
        task.observer.note(MetricEvent::Forced);
        if let Err(error) = api.announce(pod, "ForcedDeletion", &message).await {
            task.warn(format_args!("cannot make an Event for pod {}: {error}", pod.path()));
        }
    }
    Ok(answer)
}
