//! What happens to a fleet during the storm. A fault that lasts comes with its end.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clm_core::fleet::Command;
use clm_core::node::{Node, Readiness, Taint};
use clm_core::roll::groups::Process;
use clm_core::workload::Pod;
use clm_engine::lock;
use clm_sim::aws::ZONES;
use clm_sim::kube::{App, Defect};
use clm_sim::{SPOT, State, World, node_name, sample};
use jiff::Timestamp;

use crate::referee::Edition;
use crate::run::{Commit, Trial};
use crate::scenario::{self, BAD, Machines, OLD, pick};

pub const NAMES: [&str; 27] = [
    "new image",
    "new manifest",
    "image that never boots",
    "channel that does not render",
    "rejected secret",
    "forced push",
    "Spot loss",
    "zone outage",
    "scale up",
    "scale down",
    "API outage",
    "tight budget",
    "cordon by hand",
    "suspension by hand",
    "resize",
    "pool added or removed",
    "block",
    "halt",
    "decommissioning",
    "partial registry",
    "source outage",
    "full disk",
    "change of leader",
    "arm a crash",
    "flaky calls",
    "expiry",
    "closed watches",
];
/// A seed of `EARLY_SEEDS` does not draw these, so that it replays as it failed.
pub const LATER: [&str; 4] = ["crash at a save", "lingering leader", "freeze", "rollback"];
/// No seed of `EARLY_SEEDS` or `MIDDLE_SEEDS` draws these.
pub const LATEST: [&str; 3] = ["image that runs no pods", "workloads with no budget", "surge turned on or off"];
/// No seed of `ONCE_FAILED` draws these either.
pub const NEWEST: [&str; 3] = ["item edit", "halt of an edit", "lost state"];
/// These again, so that there is work for the others to disturb.
const COMMON: [&str; 9] = [
    "new image",
    "new image",
    "arm a crash",
    "arm a crash",
    "arm a crash",
    "arm a crash",
    "flaky calls",
    "scale up",
    "scale down",
];
const SECRET_DATA: &str = r#"data: {key: "{{ index .Cluster.ConfigItems "password" }}"}"#;
/// How long a request may still take to land after its sender has died.
pub const LATEST_EFFECT: u64 = 5000;

pub type End = Box<dyn FnOnce(&mut Trial)>;

fn lasting(world: &World, begin: impl FnOnce(&mut State), end: impl FnOnce(&mut State) + 'static) -> Option<End> {
    let world = world.clone();
    world.edit(begin);
    Some(Box::new(move |_| world.edit(end)))
}

fn set_zone(state: &mut State, zone: &str, is_down: bool) {
    for zones in [&mut state.aws.faults.impaired_zones, &mut state.aws.faults.zones_without_capacity] {
        zones.retain(|other| other != zone);
        zones.extend(is_down.then(|| zone.to_owned()));
    }
    let there: Vec<_> =
        state.aws.instances().filter(|(_, it)| it.zone == zone).map(|(_, it)| node_name(&it.id)).collect();
    for name in there {
        state
            .kube
            .edit_node(&name, |node| node.readiness = if is_down { Readiness::Unreachable } else { Readiness::Ready });
    }
}

/// As the cluster autoscaler does: an empty node that does not forbid it, by name and with a decrement.
fn scale_down(state: &mut State) -> Option<(String, String)> {
    let is_idle = |name: String| {
        let is_free = state
            .kube
            .nodes
            .get(&name)
            .is_some_and(|node| !node.annotations.keys().any(|key| key.ends_with("/scale-down-disabled")));
        is_free && state.kube.pods.iter().all(|pod| pod.node != name || pod.stays())
    };
    let (group, instance) = state.aws.instances().find(|(group, it)| {
        !group.name.contains("master") && group.desired > group.min && is_idle(node_name(&it.id))
    })?;
    let (pool, id) = (group.tags["NodePool"].clone(), instance.id.clone());
    state.aws.terminate(&id, true, SPOT).ok().map(|()| (pool, id))
}

/// The faults that a seed draws from.
pub fn of_seed(seed: u64) -> Vec<&'static str> {
    let mut faults = [&NAMES[..], &COMMON].concat();
    if !crate::EARLY_SEEDS.contains(&seed) {
        faults.extend(LATER);
        if !crate::MIDDLE_SEEDS.contains(&seed) {
            faults.extend([LATEST, LATEST].concat());
            faults.extend(NEWEST.iter().chain(&NEWEST).filter(|_| !crate::ONCE_FAILED.contains(&seed)));
        }
    }
    faults
}

pub fn add_edition_manifest(files: &mut sample::Files) {
    let manifest = r#"{{ with index .Cluster.ConfigItems "edition" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: edition-{{ . }}
{{ end }}"#;
    files.insert("cluster/manifests/web/edition.yaml".to_owned(), manifest.to_owned());
    // Each release brings an object, and has the one before it pruned.
    let marker = "{apiVersion: v1, kind: ConfigMap, metadata: {name: marker-{{ .Cluster.ConfigItems.release }} }}";
    files.insert("cluster/manifests/web/marker.yaml".to_owned(), marker.to_owned());
    files.insert("cluster/channel.yaml".to_owned(), "prune: true".to_owned());
}

fn cordon_by_hand(node: &mut Node) {
    node.unschedulable = true;
    node.taints.push(Taint { key: "by-hand".into(), effect: "NoSchedule".into(), ..Taint::default() });
}

impl Trial {
    fn commit(&mut self, image: Option<String>, extra: Option<&str>) {
        let (number, is_bad) = (self.commits.len(), extra.is_some());
        let parent = self.commits.iter().find(|commit| commit.id == self.head).unwrap();
        let image = image.unwrap_or(parent.image.clone());
        let id = self.fleet.repository.commit("main", |files| {
            sample::set_default(files, "node_image", &image);
            sample::set_default(files, "release", &format!("r{number}"));
            files.insert("cluster/manifests/web/extra.yaml".to_owned(), extra.unwrap_or_default().to_owned());
        });
        let (renders, works) = (extra != Some("{{ if }}"), !is_bad && !image.contains("broken"));
        let works = works && Defect::of(&image).is_none();
        self.commits.push(Commit { id: id.clone(), image, release: format!("r{number}"), renders, works });
        self.head = id;
    }

    pub fn new_image(&mut self) {
        self.commit(Some(format!("ami-{}", self.commits.len())), None);
    }

    pub fn new_image_and_secret(&mut self) {
        let manifest = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: x}}\n{SECRET_DATA}");
        self.commit(Some(format!("ami-{}", self.commits.len())), Some(&manifest));
    }

    /// Of the record that the registry should give.
    fn edit(&mut self, id: &str, edit: impl Fn(&mut clm_core::cluster::Cluster)) {
        self.scenario
            .clusters
            .iter_mut()
            .filter(|(cluster, _)| cluster.id.as_str() == id)
            .for_each(|(cluster, _)| edit(cluster));
        self.list_all();
    }

    /// For production, and in most cases for the test clusters too.
    fn new_edition(&mut self) {
        let (number, is_in_test_too) = (self.referee.editions.len(), self.random.u8(..3) > 0);
        for (cluster, _) in &mut self.scenario.clusters {
            if is_in_test_too || cluster.is_production() {
                cluster.config_items.insert("edition".into(), number.to_string());
            }
        }
        self.list_all();
        self.referee.editions.push(Edition { at: self.fleet.clock.now(), is_in_test_too, halted: None });
    }

    async fn halt_new_edition(&mut self) -> Option<()> {
        let began = self.fleet.clock.now();
        self.new_edition();
        self.note_unguarded();
        self.daemon.handle.trigger.pull();
        tokio::time::sleep(Duration::from_secs(1)).await;
        let release =
            self.daemon.snapshot().releases.0.last().filter(|it| it.is_edit() && it.edited >= Some(began))?.id.clone();
        self.order(Command::Halt, &release, None).await?;
        self.referee.editions.last_mut()?.halted = Some(release);
        Some(())
    }

    pub fn list_all(&mut self) {
        *lock(&self.fleet.clusters) = self.scenario.clusters.iter().map(|(cluster, _)| cluster.clone()).collect();
    }

    /// `None` if it does not apply to this fleet now.
    async fn strike(&mut self, fault: &'static str) -> Option<Option<End>> {
        // Most faults go where there is work.
        let busy: Vec<usize> = (0..self.scenario.clusters.len())
            .filter(|at| self.is_busy(self.scenario.clusters[*at].0.id.as_str()))
            .collect();
        let at = self
            .random
            .choice(busy)
            .filter(|_| self.random.u8(..4) > 0)
            .unwrap_or(self.random.usize(..self.scenario.clusters.len()));
        let (cluster, machines) = self.scenario.clusters[at].clone();
        let (id, world, number) =
            (cluster.id.to_string(), self.fleet.worlds()[&cluster.id].clone(), self.commits.len());
        let on_aws = (machines == Machines::Groups && id != OLD).then_some(());
        tracing::info!("FAULT {fault}, at {id}");
        let flag = |pick: fn(&Trial) -> &std::sync::atomic::AtomicBool| {
            pick(self).store(true, Relaxed);
            Some(Some(Box::new(move |trial: &mut Trial| pick(trial).store(false, Relaxed)) as End))
        };
        match fault {
            "source outage" if number % 3 == 0 => return flag(|trial| &trial.fleet.registry_down),
            "source outage" => return flag(|trial| &trial.fleet.repository.down),
            "full disk" => return flag(|trial| &trial.fleet.store_down),
            "new image" => self.new_image(),
            "new manifest" => self.commit(None, None),
            "image that never boots" => self.commit(Some(format!("ami-broken-{number}")), None),
            "image that runs no pods" => {
                let defect = pick(&mut self.random, &["no-pods", "no-apps", "tainted"]);
                self.commit(Some(format!("ami-{defect}-{number}")), None);
            }
            "workloads with no budget" => world.edit(|state| {
                for (name, kind, replicas) in [("pair", "Deployment", 2), ("queue", "StatefulSet", 3)] {
                    state.kube.apps.entry(name.to_owned()).or_insert(App::new(name, kind, replicas));
                }
            }),
            "surge turned on or off" => {
                let is_on = cluster.item("drain_surge") != Some("true");
                self.edit(&id, |cluster| drop(cluster.config_items.insert("drain_surge".into(), is_on.to_string())));
            }
            "channel that does not render" => self.commit(Some(format!("ami-{number}")), Some("{{ if }}")),
            "rejected secret" => {
                self.commit(
                    None,
                    Some(&format!(
                        "apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: x}}\nrejected: true\n{SECRET_DATA}"
                    )),
                );
            }
            "forced push" => {
                self.head = self.commits[self.random.usize(..number)].id.clone();
                self.fleet.repository.reset("main", &self.head);
            }
            "Spot loss" => {
                let victim = on_aws.and(self.random.choice(
                    world.look(|state| state.aws.instances().map(|(_, it)| it.id.clone()).collect::<Vec<_>>()),
                ))?;
                world.edit(|state| state.aws.terminate(&victim, false, SPOT)).unwrap();
            }
            "zone outage" => {
                let zone = on_aws.map(|()| pick(&mut self.random, &ZONES[..2]))?;
                self.referee.unbalanced.insert(id);
                return Some(lasting(
                    &world,
                    |state| set_zone(state, zone, true),
                    move |state| set_zone(state, zone, false),
                ));
            }
            "scale up" => {
                let pool = &self.random.choice(&cluster.node_pools)?.name;
                world.edit(|state| state.aws.pool(pool).and_then(|group| group.set_desired(group.desired + 1).ok()))?;
                *self.referee.sizes.entry((id, pool.clone())).or_default() += 1;
            }
            "scale down" => {
                let (pool, victim) = world.edit(scale_down)?;
                self.referee.scaled_down.push(victim);
                self.referee.made_whole.push((id.clone(), pool.clone(), world.look(|state| state.gambles.len())));
                self.referee.unbalanced.insert(id.clone());
                let min = self.referee.highest_min[&(id.clone(), pool.clone())];
                self.referee.sizes.entry((id, pool)).and_modify(|size| *size = min.max(*size - 1));
            }
            "API outage" if id != BAD => {
                return Some(lasting(
                    &world,
                    |state| state.chaos.api_down = true,
                    |state| state.chaos.api_down = false,
                ));
            }
            "tight budget" => {
                return Some(lasting(&world, |state| state.kube.protect("db", 0), |state| state.kube.protect("db", 1)));
            }
            "cordon by hand" => {
                let free = world.look(|state| {
                    state
                        .kube
                        .nodes
                        .values()
                        .filter(|it| !it.unschedulable)
                        .map(|it| it.name.clone())
                        .collect::<Vec<_>>()
                });
                let name = self.random.choice(free)?;
                let uid = world.edit(|state| state.kube.edit_node(&name, cordon_by_hand))?.uid;
                return Some(Some(Box::new(move |trial| trial.referee.lift_cordon(&world, &name, &uid))));
            }
            // Nothing tells whose a suspension is, if `clm` has already sent its own.
            "suspension by hand" if !self.is_busy(&id) && self.landing_ends <= tokio::time::Instant::now() => {
                let process = Process::Rebalance.as_str();
                let is_free = |group: &&mut clm_sim::aws::Group| !group.tags.contains_key("clm/ledger");
                world.edit(|state| {
                    state
                        .aws
                        .pool("a")
                        .filter(is_free)
                        .filter(|_| id != OLD)?
                        .suspended
                        .insert(process.to_owned())
                        .then_some(())
                })?;
                self.referee.unbalanced.insert(id.clone());
                return Some(Some(Box::new(move |trial| {
                    let was_kept =
                        world.edit(|state| state.aws.pool("a").is_some_and(|group| group.suspended.remove(process)));
                    trial.referee.require(6, was_kept, || format!("{id}: a suspension by hand was lifted"));
                })));
            }
            "resize" if machines != Machines::Rack => {
                let (min, extra) =
                    (self.random.i64(2..=4), self.random.i64(0..=1) * i64::from(machines == Machines::Groups));
                self.edit(&id, |cluster| {
                    (cluster.node_pools[0].min_size, cluster.node_pools[0].max_size) = (min, min + extra)
                });
                self.referee.resized(&id, "a", min);
                let gambles = world.look(|state| state.gambles.len());
                self.referee.maxima.push((id.clone(), gambles, cluster.node_pools[0].max_size));
                let is_smaller = min < cluster.node_pools[0].min_size || min + extra < cluster.node_pools[0].max_size;
                if is_smaller {
                    self.referee.shrink(&id, "a", min + extra);
                }
            }
            "pool added or removed" if machines != Machines::Rack => {
                let (new, had) = (
                    scenario::pool(&mut self.random, "b", machines),
                    cluster.node_pools.iter().any(|pool| pool.name == "b"),
                );
                self.referee.resized(&id, "b", new.min_size);
                if had {
                    self.referee.shrink(&id, "b", 0);
                } else {
                    self.referee.added_pools.push(id.clone());
                }
                self.edit(&id, |cluster| {
                    if had {
                        cluster.node_pools.retain(|pool| pool.name != "b")
                    } else {
                        cluster.node_pools.push(new.clone())
                    }
                });
            }
            "block" => {
                self.edit(&id, |cluster| {
                    drop(cluster.config_items.insert("cluster_update_block".into(), String::new()))
                });
                return Some(Some(Box::new(move |trial| {
                    trial.edit(&id, |cluster| drop(cluster.config_items.remove("cluster_update_block")))
                })));
            }
            "halt" => self.order(Command::Halt, &self.head.clone(), None).await?,
            "item edit" => self.new_edition(),
            "halt of an edit" => self.halt_new_edition().await?,
            "lost state" => self.lose_state().await,
            "decommissioning" => {
                self.fleet.worlds().get(&OLD.into())?;
                self.edit(OLD, |cluster| cluster.lifecycle_status = "decommission-requested".into());
            }
            "partial registry" => {
                let mut listed = lock(&self.fleet.clusters);
                // A pool that is missing for more than three polls counts as removed.
                if self.random.bool() && self.pool_hidden.is_none_or(|at| at.elapsed() > Duration::from_secs(600)) {
                    listed.iter_mut().for_each(|cluster| cluster.node_pools.truncate(self.random.usize(..2)));
                    self.pool_hidden = Some(tokio::time::Instant::now());
                    self.ends.push((tokio::time::Instant::now() + Duration::from_secs(100), Box::new(Trial::list_all)));
                    return Some(None);
                }
                let is_empty = self.random.bool();
                listed.retain(|_| !is_empty && self.random.bool());
                return Some(Some(Box::new(Trial::list_all)));
            }
            "change of leader" => self.replace_daemon(true, Duration::from_millis(LATEST_EFFECT)).await,
            "arm a crash" => {
                let (ahead, after) = (self.random.usize(..12), self.random.bool());
                let lands_after =
                    (!after && self.random.bool()).then(|| Duration::from_millis(self.random.u64(..LATEST_EFFECT)));
                world.edit(|state| {
                    (state.chaos.crash_at, state.chaos.lands_after) =
                        (Some((state.changes.len() + ahead, after)), lands_after)
                });
            }
            "flaky calls" => {
                let (rate, [staleness, lag]) =
                    (self.random.f64() * 0.3, [5000, 3000].map(|most| Duration::from_millis(self.random.u64(..most))));
                let set = |state: &mut State, faults| {
                    (state.chaos.failure_rate, state.chaos.staleness, state.chaos.watch_lag) = faults
                };
                return Some(lasting(
                    &world,
                    |state| set(state, (rate, staleness, lag)),
                    move |state| set(state, Default::default()),
                ));
            }
            "expiry" => {
                return Some(lasting(
                    &world,
                    |state| state.chaos.credentials_expired = true,
                    |state| state.chaos.credentials_expired = false,
                ));
            }
            "closed watches" => world.edit(|state| state.chaos.watch_epoch += 1),
            "crash at a save" => *lock(&self.fleet.crash_at_save) = Some((self.random.bool(), self.crashed.clone())),
            "lingering leader" => self.let_leader_linger().await,
            "freeze" if self.referee.freezes.last().is_none_or(|(_, until)| *until < Timestamp::MAX) => {
                let policy = self.scenario.policy.as_ref()?.text.clone();
                *lock(&self.fleet.policy) =
                    Some(format!("{policy}\nfreezes: [{{name: cold, from: 2027-03-01, until: 2027-03-31}}]"));
                self.referee.freezes.push((self.fleet.clock.now(), Timestamp::MAX));
                return Some(Some(Box::new(move |trial| {
                    *lock(&trial.fleet.policy) = Some(policy);
                    trial.referee.freezes.last_mut().unwrap().1 = trial.fleet.clock.now();
                })));
            }
            "rollback" => {
                let stage = self.random.choice(&self.daemon.snapshot().stages)?.clone();
                self.order(Command::Rollback, &stage.target?, Some(stage.stage)).await?
            }
            _ => return None,
        }
        Some(None)
    }

    /// Lost machines and an autoscaler can put pods on nodes of a bad image. `clm` must not evict such a pod from under
    /// a budget that is not met, and must not cordon a node outside the pools that it rolls. So their owners move them.
    pub async fn free_stranded_pods(&mut self) {
        for (cluster, machines) in self.scenario.clusters.clone() {
            let world = self.fleet.worlds()[&cluster.id].clone();
            let is_unlisted =
                |node: &Node| cluster.node_pools.iter().all(|it| Some(&it.name) != node.labels.get("pool"));
            let problem = self.daemon.cluster(cluster.id.as_str()).and_then(|it| it.status.problems.last().cloned());
            let is_in_other_pool = |node: &Node| {
                let failed_pool =
                    problem.as_ref().and_then(|it| it.title.strip_prefix("node pool ")?.split(':').next());
                failed_pool.is_some_and(|name| node.labels.get("pool").is_some_and(|pool| pool != name))
            };
            let stranded = world.edit(|state| {
                let is_stranded = |pod: &&Pod| {
                    let is_outside =
                        state.kube.nodes.get(&pod.node).is_some_and(|it| is_unlisted(it) || is_in_other_pool(it));
                    let is_held = state.kube.budgets().iter().any(|budget| budget.covers(pod) && !budget.is_met());
                    pod.is_alive()
                        && !pod.stays()
                        && !pod.ready
                        && state.kube.defects.contains_key(&pod.node)
                        && (is_held || is_outside)
                };
                let pod = state.kube.pods.iter().find(is_stranded)?.clone();
                state.kube.pods.retain(|other| other.uid != pod.uid);
                let node = state.kube.nodes.get(&pod.node).filter(|node| !node.unschedulable)?.name.clone();
                state.kube.edit_node(&node, cordon_by_hand)
            });
            if let Some(node) = stranded {
                *self.struck.entry("help of an owner").or_default() += 1;
                // Any other machine is replaced, and its cordon goes with it.
                if machines == Machines::Rack {
                    tokio::time::sleep(Duration::from_secs(30)).await;
                    self.referee.lift_cordon(&world, &node.name, &node.uid);
                }
            }
        }
    }

    pub async fn next_fault(&mut self) {
        let fault = pick(&mut self.random, &self.faults);
        let Some(end) = self.strike(fault).await else { return };
        *self.struck.entry(fault).or_default() += 1;
        let due = tokio::time::Instant::now() + Duration::from_secs(self.random.u64(10..25 * 60));
        self.ends.extend(end.map(|end| (due, end)));
    }
}
