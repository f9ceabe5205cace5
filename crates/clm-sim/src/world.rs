//! One simulated cluster in its account, as time passes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use clm_core::eks::{NODE_GROUP_LABEL, NODE_GROUP_TAG};
use clm_engine::{Clock, lock};
use jiff::Timestamp;
use tokio::sync::{Notify, watch};

use crate::aws::{Account, Ended, Target};
use crate::hosts::HostPods;
use crate::metal::Metal;
use crate::{Chaos, Gamble, kube};

pub const SPOT: &str = "a Spot interruption";

#[derive(Debug, Default)]
pub struct State {
    pub aws: Account,
    pub kube: kube::Cluster,
    pub metal: Metal,
    pub hosts: HostPods,
    pub chaos: Chaos,
    /// Every change that was asked for, and when.
    pub changes: Vec<(Timestamp, String)>,
    /// Every instance that has ended, and when.
    pub ended: Vec<(Timestamp, Ended)>,
    pub violations: Vec<String>,
    pub gambles: Vec<Gamble>,
    pub(crate) booted: BTreeMap<crate::judge::Launch, crate::judge::Boots>,
    /// The most nodes that were cordoned at one time.
    pub most_cordoned: usize,
    pub most_instances: usize,
    /// The fewest control-plane nodes that served the API, since there was one.
    pub fewest_masters: Option<usize>,
    /// By the ids of their instances.
    pub(crate) cordoned_by_eks: Vec<String>,
    due: Option<Timestamp>,
}

/// A watch channel wakes its receivers in an order that it picks at random, and a seed could not be replayed.
#[derive(Default)]
struct Pulse {
    version: watch::Sender<()>,
    waiters: Notify,
}

impl Pulse {
    fn beat(&self) {
        self.version.send_replace(());
        self.waiters.notify_waiters();
    }

    async fn after(&self, seen: &mut watch::Receiver<()>) {
        let next = self.waiters.notified();
        if !seen.has_changed().unwrap_or_default() {
            next.await;
        }
        seen.mark_unchanged();
    }
}

#[derive(Clone)]
pub struct World {
    pub(crate) state: Arc<Mutex<State>>,
    changed: Arc<Pulse>,
    pub clock: Clock,
}

impl State {
    fn advance(&mut self, now: Timestamp) {
        let aws_due = self.aws.advance(now);
        for ended in std::mem::take(&mut self.aws.ended) {
            self.judge(&ended);
            self.kube.leave(&node_name(&ended.instance.id));
            self.ended.push((now, ended));
        }
        for (group, instance) in self.aws.instances().filter(|(_, instance)| instance.in_service && instance.joins) {
            if !self.kube.nodes.contains_key(&node_name(&instance.id)) {
                let launch = self.launch(group, &instance.template);
                self.booted.entry(launch).or_default().note(&instance.image);
                self.kube.boot_from(&node_name(&instance.id), &instance.image);
                let pool = ("pool".to_owned(), group.tags.get("NodePool").unwrap_or(&group.name).clone());
                let node_group = group.tags.get(NODE_GROUP_TAG).map(|name| (NODE_GROUP_LABEL.to_owned(), name.clone()));
                self.kube.join(
                    &node_name(&instance.id),
                    &format!("aws:///{}/{}", instance.zone, instance.id),
                    [pool].into_iter().chain(node_group).collect(),
                );
                // An image of EKS is named after its release.
                if let Some(release) = instance.image.strip_prefix("ami-1.") {
                    self.kube
                        .edit_node(&node_name(&instance.id), |node| node.kubelet_version = format!("v1.{release}"));
                }
            }
        }
        let mut alarm = clm_core::time::Alarm::at(now);
        self.advance_metal(&mut alarm);
        self.advance_hosts(&mut alarm);
        self.due = [aws_due, alarm.next, self.kube.advance(now)].into_iter().flatten().min();
        if self.drain_for_eks() {
            self.due = Some(now);
        }
        self.most_cordoned = self.most_cordoned.max(self.kube.nodes.values().filter(|node| node.unschedulable).count());
        self.most_instances = self.most_instances.max(self.aws.instances().count());
        let masters = self
            .aws
            .instances()
            .filter(|(group, instance)| group.name.contains("master") && instance.target == Target::Healthy)
            .count();
        self.fewest_masters =
            self.fewest_masters.or((masters > 0).then_some(masters)).map(|fewest| fewest.min(masters));
    }
}

pub fn node_name(instance: &str) -> String {
    instance.replace("i-", "node-")
}

impl World {
    /// Its time runs in a task of its own.
    pub fn new(clock: Clock, state: State) -> Self {
        let world = Self { state: Arc::new(Mutex::new(state)), changed: Arc::default(), clock };
        let state = Arc::downgrade(&world.state);
        let changed = world.changed.clone();
        let mut woken = world.subscribe();
        tokio::spawn(async move {
            while let Some(due) = state.upgrade().map(|state| lock(&state).due) {
                tokio::select! {
                    biased;
                    () = changed.after(&mut woken) => {}
                    () = clock.sleep_until(due) => {
                        state.upgrade().inspect(|state| lock(state).advance(clock.now()));
                        changed.beat();
                    }
                }
            }
        });
        world
    }

    pub fn look<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&lock(&self.state))
    }

    pub fn edit<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        state.advance(self.clock.now());
        let result = edit(&mut state);
        state.advance(self.clock.now());
        self.changed.beat();
        result
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.version.subscribe()
    }

    pub(crate) async fn changed(&self, seen: &mut watch::Receiver<()>) {
        self.changed.after(seen).await;
    }

    pub async fn until(&self, test: impl Fn(&State) -> bool) {
        let mut changes = self.subscribe();
        while !self.look(&test) {
            self.changed(&mut changes).await;
        }
    }
}
