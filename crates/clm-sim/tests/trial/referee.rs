//! Holds a run to the promises of `docs/architecture.md`.
//!
//! It calls no planner. It goes by what was done to the machines, by the stored state as plain JSON, and by the status.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::cluster::Cluster;
use clm_core::fleet::Command;
use clm_core::waiting::Reason;
use clm_engine::ports::Document;
use clm_engine::status::{Snapshot, Standing};
use clm_engine::update::{Options, UpdateRequest};
use clm_engine::{Task, lock};
use clm_sim::aws::Ended;
use clm_sim::{Fleet, State, World, node_name};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::run::Trial;
use crate::scenario::{BAD, Machines, OLD, SECRET, Scenario};

/// A call that fails is tried for five minutes, so a step that began in time can land this much later.
const RETRIES: SignedDuration = SignedDuration::from_mins(6);

/// The policy is read once a minute, and a request that is under way is let finish.
const HEARING: SignedDuration = SignedDuration::from_secs(66);

/// What the stored state said of a cluster, from some time on.
struct Stored {
    at: Timestamp,
    cluster: String,
    current: String,
    next: String,
    last_edit: Option<Timestamp>,
}

/// An operator's order, as it was stored.
#[derive(Clone)]
pub struct Given {
    pub at: Timestamp,
    /// A rollback counts as a halt.
    pub command: Command,
    pub release: String,
    pub commit: String,
    /// The time of the release's last registry edit.
    pub edited: Option<Timestamp>,
    /// It is not only about a registry edit.
    pub is_about_commit: bool,
    /// The commit of the fix that it names.
    pub fix: Option<String>,
}

/// A new value of the item `edition`, which is in the name of a ConfigMap.
pub struct Edition {
    pub at: Timestamp,
    pub is_in_test_too: bool,
    /// The release that brought it, if an operator has halted that.
    pub halted: Option<String>,
}

#[derive(Default)]
pub struct Witnessed {
    versions: Vec<Stored>,
    /// When the controller last noticed a registry edit.
    last_edit: Option<Timestamp>,
    /// What is saved meanwhile is thrown away with the backup's return.
    pub is_state_lost: bool,
}

/// By cluster and pool.
type Sizes = BTreeMap<(String, String), i64>;

#[derive(Default)]
pub struct Referee {
    pub broken: Vec<String>,
    pub witnessed: Arc<Mutex<Witnessed>>,
    pub orders: Vec<Given>,
    /// By their numbers.
    pub editions: Vec<Edition>,
    /// From when until when the controller had lost its state.
    pub losses: Vec<(Timestamp, Timestamp)>,
    /// The most that each pool has been asked to have, by its bounds and by the autoscaler.
    pub sizes: Sizes,
    pub highest_min: Sizes,
    /// The instances that the autoscaler took.
    pub scaled_down: Vec<String>,
    /// For each of those: its cluster and pool, and how many gambles the cluster had had.
    pub made_whole: Vec<(String, String, usize)>,
    /// From when until when the policy had a freeze.
    pub freezes: Vec<(Timestamp, Timestamp)>,
    /// For the pools that the operator has made smaller or removed, the lowest maximum. Down to that, nodes may go.
    pub shrunk: Sizes,
    /// The clusters that got a pool `b` by an edit, which a rollback removes again.
    pub added_pools: Vec<String>,
    /// At each resize of a pool `a`: the cluster, how many gambles it had had, and the maximum until then.
    pub maxima: Vec<(String, usize, i64)>,
    /// The clusters whose zones something other than `clm` has made uneven.
    pub unbalanced: BTreeSet<String>,
    /// The heads while a test cluster was blocked or unlisted. Without a policy, production does not wait for it.
    pub unguarded: BTreeSet<String>,
    /// The times at which an edit may have missed the test clusters: one was unlisted, or with no policy, blocked.
    pub unguarded_at: Vec<Timestamp>,
}

/// It makes something new, or costs a pod or an object. What ends machines is judged by what they held.
fn advances(change: &str) -> bool {
    ["propose", "create", "apply", "evict", "force", "detach", "Install", "Create", "Execute"]
        .iter()
        .any(|word| change.starts_with(word))
        || change.starts_with("delete") && !change.starts_with("delete Node")
        || change.contains("intent: Some(Grow")
        || is_cordon(change)
}

/// A node that failed its proof is cordoned at any hour, since that undoes a change.
fn is_cordon(change: &str) -> bool {
    change.contains("unschedulable: Some(true)") && !change.contains(r#""clm/quarantined": Some"#)
}

/// The machines that the autoscaler took while the ledger said that their end would repay the surge. It has made the
/// very call that `clm` was about to make, so that counts as the repayment, and not as a wish for a smaller pool.
fn forestalled(state: &State, pool: &str, lost: &[String]) -> i64 {
    let (group, changes) = (format!(" nodepool-{pool}-"), || state.changes.iter().map(|(_, change)| change));
    let is_meant = |id: &&String| {
        let intent = format!("Repay {{ instance: {id:?} }}");
        changes().any(|change| change.contains(&intent) && change.contains(&group))
    };
    lost.iter().filter(is_meant).count() as i64
}

fn is_open(scenario: &Scenario, cluster: &str, at: Timestamp) -> bool {
    let window = scenario.policy.as_ref().and_then(|policy| policy.window).filter(|_| cluster.starts_with("prod"));
    window.is_none_or(|(from, to)| (i64::from(from)..i64::from(to)).contains(&(at.as_second() / 3600 % 24)))
}

impl Referee {
    pub fn new(fleet: &Fleet, scenario: &Scenario) -> Self {
        let (mut referee, clock) = (Self::default(), fleet.clock);
        for (cluster, pool) in
            scenario.clusters.iter().flat_map(|(cluster, _)| cluster.node_pools.iter().map(move |pool| (cluster, pool)))
        {
            referee.resized(cluster.id.as_str(), &pool.name, pool.min_size);
        }
        let witnessed = referee.witnessed.clone();
        let witness = move |document: &Document| {
            let Witnessed { versions, last_edit, is_state_lost } = &mut *lock(&witnessed);
            let Some(cluster) = document.name.strip_prefix("cluster/").filter(|_| !*is_state_lost) else { return };
            let state: Value = serde_json::from_slice(&document.bytes).unwrap();
            let edits = state["registry"]["edits"].as_array().into_iter().flatten();
            *last_edit = edits.map(|edit| edit["at"].as_str()?.parse().ok()).fold(*last_edit, Option::max);
            let revision =
                |key| state["record"]["status"][key].as_str().unwrap_or_default().split('#').next().unwrap().to_owned();
            let (current, next) = (revision("current_version"), revision("next_version"));
            let last = versions.iter().rfind(|it| it.cluster == cluster);
            if last.is_none_or(|last| (&last.current, &last.next) != (&current, &next)) {
                versions.push(Stored {
                    at: clock.now(),
                    cluster: cluster.to_owned(),
                    current,
                    next,
                    last_edit: *last_edit,
                });
            } else if let Some(last) = versions.iter_mut().rfind(|it| it.cluster == cluster) {
                last.last_edit = *last_edit;
            }
        };
        *lock(&fleet.on_save) = Some(Box::new(witness));
        referee
    }

    pub fn require(&mut self, promise: u8, holds: bool, how: impl FnOnce() -> String) {
        if !holds && self.broken.len() < 20 {
            self.broken.push(format!("promise {promise}: {}", how()));
            tracing::info!("BROKEN {}", self.broken.last().unwrap());
        }
    }

    pub fn resized(&mut self, cluster: &str, pool: &str, min: i64) {
        let key = (cluster.to_owned(), pool.to_owned());
        for size in [&mut self.sizes, &mut self.highest_min].map(|sizes| sizes.entry(key.clone()).or_default()) {
            *size = min.max(*size);
        }
    }

    pub fn shrink(&mut self, cluster: &str, pool: &str, max: i64) {
        let least = self.shrunk.entry((cluster.to_owned(), pool.to_owned())).or_insert(max);
        *least = max.min(*least);
    }

    pub fn lift_cordon(&mut self, world: &World, name: &str, uid: &str) {
        let Some(node) = world.look(|state| state.kube.nodes.get(name).filter(|node| node.uid == uid).cloned()) else {
            return;
        };
        self.require(6, node.unschedulable && node.taints.iter().any(|it| it.key == "by-hand"), || {
            format!("{name} lost a mark that was made by hand")
        });
        // An operator leaves a node cordoned that is being drained by now.
        let is_draining = node.labels.get("lifecycle-status").is_some_and(|status| status == "draining");
        world.edit(|state| {
            state.kube.edit_node(name, |node| {
                node.taints.retain(|taint| taint.key != "by-hand");
                node.unschedulable = is_draining;
                node.annotations
                    .entry("clm/marks".into())
                    .and_modify(|marks| *marks += if is_draining { ",cordon" } else { "" });
            })
        });
    }

    pub fn watch_status(&mut self, snapshot: &Snapshot, now: Timestamp, scenario: &Scenario) {
        self.require(10, snapshot.busy_workers <= scenario.workers, || format!("too many updates at {now:.0}"));
        for cluster in &snapshot.clusters {
            let (wait, progress) = (cluster.wait(), cluster.update.as_ref().map(|update| update.get()));
            let is_explained = match (&wait, &progress) {
                (Some(wait), Some(_)) if wait.reason == Reason::Worker => snapshot.busy_workers > 0,
                (Some(wait), Some(progress)) => now < wait.until.unwrap_or(progress.last_step + RETRIES * 20) + RETRIES,
                (None, Some(progress)) => now < progress.last_step + RETRIES,
                (wait, None) => wait.is_some() || cluster.state == Standing::UpToDate,
            };
            self.require(9, is_explained, || format!("at {now:.0}, with {wait:?}: {cluster}"));
            let started = progress.map(|progress| progress.started).filter(|_| cluster.state == Standing::Updating);
            self.require(4, started.is_none_or(|at| is_open(scenario, cluster.id.as_str(), at)), || {
                format!("it began outside its window: {cluster}")
            });
            let shown = format!("{wait:?} {:?} {:?}", cluster.status, cluster.history);
            self.require(10, !shown.contains(SECRET), || format!("the status has a secret: {shown}"));
        }
    }

    /// The halts that stood all through these times.
    fn halts(&self, times: [Timestamp; 2]) -> impl Iterator<Item = &Given> {
        let is_lifted = move |halt: &Given| {
            let mut later =
                self.orders.iter().filter(|it| it.release == halt.release && (halt.at..times[1]).contains(&it.at));
            later.any(|it| it.command == Command::Resume && it.fix.is_none())
        };
        self.orders.iter().filter(move |it| it.command == Command::Halt && it.at < times[0] && !is_lifted(it))
    }

    fn fixes<'a>(&'a self, halt: &'a Given, by: Timestamp) -> impl Iterator<Item = &'a String> {
        self.orders.iter().filter(move |it| it.release == halt.release && it.at <= by).filter_map(|it| it.fix.as_ref())
    }

    fn approvals(&self, by: Timestamp) -> impl Iterator<Item = &Given> {
        self.orders.iter().filter(move |it| it.command == Command::Approve && it.at <= by)
    }
}

impl Trial {
    /// Promise 4, of each revision that production began to receive.
    fn review_promotions(&mut self, stored: &[Stored]) {
        let (policy, first) = (self.scenario.policy.as_ref(), &self.commits[0].id);
        for Stored { at, cluster, next, .. } in
            stored.iter().filter(|it| it.cluster.starts_with("prod") && !["", first].contains(&it.next.as_str()))
        {
            let soak = policy.map_or(Duration::ZERO, |policy| policy.soak);
            let has_run =
                stored.iter().any(|it| it.cluster.starts_with("test") && it.current == *next && it.at + soak <= *at);
            let is_excused = policy.is_none() && self.referee.unguarded.contains(next);
            self.referee.require(4, has_run || is_excused, || {
                format!("{cluster} got {next} at {at:.0}, which no test cluster had soaked")
            });
            let is_approved = self.referee.approvals(*at).any(|approval| approval.commit == *next);
            self.referee.require(4, is_approved || !policy.is_some_and(|policy| policy.needs_approval), || {
                format!("{cluster} got {next} unapproved")
            });
        }
    }

    /// Promises 13 and 14, of each registry edit that production received.
    fn review_edits(&mut self) {
        let received = |prefix: &str| {
            let worlds = self.fleet.worlds().into_iter().filter(|(id, _)| id.as_str().starts_with(prefix));
            let changes = worlds.flat_map(|(_, world)| world.look(|state| state.changes.clone()));
            let editions =
                changes.filter_map(|(at, it)| Some((at, it.strip_prefix("apply ConfigMap edition-")?.parse().ok()?)));
            editions.collect::<Vec<(Timestamp, usize)>>()
        };
        let (in_test, in_production) = (received("test"), received("prod"));
        let (policy, referee) = (self.scenario.policy.as_ref(), &mut self.referee);
        for (at, number) in in_production {
            let Edition { at: made, is_in_test_too, .. } = referee.editions[number];
            let soak = policy.map_or(Duration::ZERO, |policy| policy.soak);
            let has_soaked = in_test.iter().any(|(since, other)| *other == number && *since + soak <= at);
            let is_excused = referee.unguarded_at.iter().any(|moment| (made..=at).contains(moment));
            referee.require(14, has_soaked || !is_in_test_too || is_excused, || {
                format!("production got edition {number} at {at:.0}, which no test cluster had soaked")
            });
            let is_approved = referee.approvals(at).any(|approval| approval.edited >= Some(made));
            referee.require(14, is_approved || !policy.is_some_and(|policy| policy.needs_approval), || {
                format!("production got edition {number} unapproved")
            });
            let is_in_it =
                |halt: &Given| referee.editions[..=number].iter().any(|it| it.halted.as_ref() == Some(&halt.release));
            let mut halts = referee.halts([at - Duration::from_secs(6), at]);
            let is_halted = halts.any(|halt| is_in_it(halt) && referee.fixes(halt, at).next().is_none());
            drop(halts);
            referee.require(13, !is_halted, || format!("production got edition {number} at {at:.0}, past a halt"));
        }
    }

    /// Promises 1, 4, 5 and 13, of each change.
    fn review_changes(&mut self, cluster: &Cluster, state: &State, stored: &[Stored]) {
        let (id, referee) = (cluster.id.as_str(), &mut self.referee);
        // A decommissioning is of no revision.
        let counts = |change: &str| advances(change) && (id != OLD || !change.starts_with("delete"));
        for (at, change) in state.changes.iter().filter(|(_, change)| counts(change)) {
            let told = || format!("{id} at {at:.3}: {change}");
            referee.require(1, !change.starts_with("force") || cluster.item("drain_force") == Some("true"), told);
            // A request that is under way is let finish.
            let (earliest, ours) = (*at - Duration::from_secs(6), || stored.iter().filter(|it| it.cluster == id));
            let records = ours()
                .rfind(|it| it.at <= earliest)
                .into_iter()
                .chain(ours().filter(|it| (earliest..=*at).contains(&it.at)));
            let begun: Vec<_> =
                records.filter_map(|record| self.commits.iter().find(|commit| commit.id == record.next)).collect();
            let halts: Vec<Given> = referee.halts([earliest, *at]).filter(|it| it.is_about_commit).cloned().collect();
            // With another registry edit it is another release, which may be the fix.
            // The first stage tries such a release as a whole, whichever of its clusters was edited.
            let is_peer = |other: &str| other == id || other.starts_with("test") && id.starts_with("test");
            let last_edit =
                stored.iter().filter(|it| it.at <= *at && is_peer(&it.cluster)).filter_map(|it| it.last_edit).max();
            let is_halted = |id: &str| halts.iter().any(|halt| halt.release == id && last_edit <= halt.edited);
            let is_allowed = begun.iter().any(|commit| !is_halted(&commit.id));
            let has_halted_change = |commit: &str| {
                let history = self.fleet.repository.history(commit);
                let is_fixed = |halt| referee.fixes(halt, *at).any(|fix| history.contains(fix));
                halts.iter().any(|halt| history.contains(&halt.commit) && !is_fixed(halt))
            };
            let is_clear = !id.starts_with("prod") || !is_allowed || begun.iter().any(|it| !has_halted_change(&it.id));
            referee.require(13, is_clear, || format!("it has a halted change: {}", told()));
            let is_lost = referee.losses.iter().any(|(from, until)| (*from..*until).contains(&earliest) && at < until);
            referee.require(13, !is_lost, || format!("with the state lost: {}", told()));
            referee.require(4, is_allowed, || format!("not on the record, or halted: {}", told()));
            referee.require(5, begun.is_empty() || begun.iter().any(|commit| commit.renders), told);
            let is_frozen = referee.freezes.iter().any(|(from, until)| (*from + HEARING..*until).contains(at));
            referee.require(4, !is_frozen, || format!("in a freeze: {}", told()));
            let is_in_time = is_open(&self.scenario, id, *at) || is_open(&self.scenario, id, *at - RETRIES);
            referee.require(4, is_in_time || !is_cordon(change), || format!("outside the window: {}", told()));
        }
    }

    /// Promises 2, 3, 7, 11 and 12, of what was ended.
    fn review_losses(&mut self, cluster: &Cluster, machines: Machines, state: &State) {
        let (id, referee) = (cluster.id.as_str(), &mut self.referee);
        let mut theirs = clm_sim::aws::Account::default();
        theirs.litter(&format!("{id}0"), "vpc-theirs");
        let (theirs, mut left) =
            ([theirs.contents(), vec![format!("nodepool-z-{id}0")]].concat(), state.aws.contents());
        theirs.iter().for_each(|thing| referee.require(7, left.contains(thing), || format!("{thing} was deleted")));
        if cluster.lifecycle_status != "ready" {
            left.retain(|thing| !theirs.contains(thing));
            left.extend(
                state.metal.machines.values().filter(|machine| machine.running).map(|machine| machine.id.clone()),
            );
            return referee.require(7, left.is_empty() || self.daemon.cluster(OLD).is_some(), || {
                format!("{id} is decommissioned, and has {left:?}")
            });
        }
        state.kube.excesses.iter().for_each(|excess| referee.require(12, false, || format!("{id}: {excess}")));
        for loss in &state.violations {
            referee.require(2, loss.starts_with("AZRebalance") && referee.unbalanced.contains(id), || {
                format!("{id}: {loss}")
            });
        }
        for (at, Ended { instance, .. }) in state.ended.iter().filter(|(_, ended)| ended.cause == "AZRebalance") {
            let cause = state.changes.iter().find(|(when, _)| when == at).map(|(_, change)| change);
            let is_harmless = state.violations.iter().all(|loss| !loss.contains(&node_name(&instance.id)));
            referee
                .require(2, is_harmless || cause.is_none(), || format!("{id}: {cause:?} set off AZRebalance at {at}"));
        }
        let is_shrunk = |referee: &Referee, pool: &str, to: usize| {
            referee.shrunk.get(&(id.to_owned(), pool.to_owned())).is_some_and(|least| *least <= to as i64)
        };
        for (at, gamble) in state.gambles.iter().enumerate() {
            let pool = cluster.node_pools.iter().find(|pool| pool.name == gamble.pool);
            let has_no_spare =
                machines == Machines::Rack || pool.is_some_and(|pool| pool.item("max_surge") == Some("0"));
            // If the autoscaler takes the machine that was risked, the pool is whole again.
            let scalings =
                referee.made_whole.iter().filter(|(of, pool, seen)| of == id && *pool == gamble.pool && *seen <= at);
            let since = scalings.map(|(.., seen)| *seen).max().unwrap_or_default();
            let is_first =
                state.gambles[since..at].iter().all(|it| (&it.pool, it.boots) != (&gamble.pool, gamble.boots));
            // Before a stack update sets the maximum back, surge above it has to go.
            let resize = referee.maxima.iter().find(|(of, seen, _)| of == id && at < *seen && gamble.pool == "a");
            let max = resize.map(|(.., max)| *max).or(pool.map(|pool| pool.max_size));
            let was_surge = max.is_some_and(|max| gamble.left as i64 >= max);
            // A pool that has been made smaller may be whole without the machine that it lost, and then risks another.
            let is_wanted = is_shrunk(referee, &gamble.pool, gamble.left + usize::from(has_no_spare));
            let is_allowed = is_wanted || was_surge || has_no_spare && is_first;
            referee.require(if gamble.has_joined { 11 } else { 3 }, is_allowed, || format!("{id}: {gamble:?}"));
        }
        for stack in state.aws.stacks.iter().filter(|stack| stack.status.starts_with("DELETE")) {
            referee.require(7, stack.name.starts_with("nodepool-b") && is_shrunk(referee, "b", 0), || {
                format!("stack {} was deleted", stack.name)
            });
        }
    }

    /// Promises 6 and 15, and that the cluster has what its status says.
    fn review_end(&mut self, cluster: &Cluster, state: &State) {
        let (id, head) = (cluster.id.as_str(), self.commits.iter().find(|commit| commit.id == self.head).unwrap());
        state.leftovers().iter().for_each(|left| self.referee.require(6, false, || format!("{id} has {left}")));
        for pool in &cluster.node_pools {
            let group = state.aws.groups.values().find(|group| group.tags.get("NodePool") == Some(&pool.name));
            let machines = state.metal.machines.values().filter(|machine| machine.pool == pool.name).count() as i64;
            let found = group.map_or((pool.min_size, machines, pool.max_size), |it| {
                (it.min.into(), it.desired.into(), it.max.into())
            });
            let most = self.referee.sizes[&(id.to_owned(), pool.name.clone())]
                + forestalled(state, &pool.name, &self.referee.scaled_down);
            let is_right =
                (found.0, found.2) == (pool.min_size, pool.max_size) && (pool.min_size..=most).contains(&found.1);
            self.referee.require(6, is_right, || {
                format!("pool {} of {id} is at {found:?}, and was asked for {most} at most", pool.name)
            });
        }
        let release = state.kube.objects.values().find_map(|object| object["data"]["release"].as_str());
        let versions: BTreeSet<_> = state.metal.machines.values().map(|machine| &machine.version).collect();
        let edition = cluster.item("edition").map(|number| format!("edition-{number}"));
        let is_there = release == Some(&head.release)
            && edition.is_none_or(|edition| state.kube.objects.keys().any(|(.., name)| *name == edition))
            && state.aws.instances().all(|(_, it)| it.image == head.image)
            && versions.len() < 2;
        self.referee.require(6, is_there, || format!("{id} is said to be at {}, and is not", head.id));
        let markers: Vec<_> = state.kube.objects.keys().filter_map(|(.., name)| name.strip_prefix("marker-")).collect();
        self.referee.require(15, markers == [&head.release], || format!("{id} has the objects of {markers:?}"));
    }

    pub fn review(&mut self, has_converged: bool, log: &str) {
        let stored = std::mem::take(&mut lock(&self.referee.witnessed).versions);
        self.review_promotions(&stored);
        self.review_edits();
        if lock(&self.fleet.stored)
            .values()
            .any(|state| String::from_utf8_lossy(state).contains(r#""order": "rollback""#))
        {
            self.referee.added_pools.clone().iter().for_each(|id| self.referee.shrink(id, "b", 0));
        }
        for (cluster, machines) in self.scenario.clusters.clone() {
            self.fleet.worlds()[&cluster.id].look(|state| {
                self.review_changes(&cluster, state, &stored);
                self.review_losses(&cluster, machines, state);
                if has_converged && cluster.lifecycle_status == "ready" && cluster.id.as_str() != BAD {
                    self.review_end(&cluster, state);
                }
            });
        }
        let (stored, documents) = (lock(&self.fleet.stored).clone(), lock(&self.fleet.documents).clone());
        let parts = stored.values().chain(documents.values().flat_map(BTreeMap::values));
        let state: String = parts.map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect();
        let notices = format!("{:?}", lock(&self.fleet.notices));
        for (place, text) in [("log", log), ("state", &state), ("notices", &notices)] {
            self.referee.require(10, !text.contains(SECRET), || format!("there is a secret in the {place}"));
        }
    }

    /// Promise 8: a second pass at the head, and a dry run of a new image and a secret.
    pub async fn try_again(&mut self) {
        let (head, provisioner) = (self.head.clone(), self.fleet.provisioner(Options::default()));
        self.new_image_and_secret();
        for (cluster, _) in
            self.scenario.clusters.iter().filter(|(it, _)| it.lifecycle_status == "ready" && it.id.as_str() != BAD)
        {
            let (world, cluster) = (self.fleet.worlds()[&cluster.id].clone(), Arc::new(cluster.clone()));
            let request = UpdateRequest {
                account: [cluster.clone()].into(),
                cluster,
                revision: head.clone(),
                may_remove_pools: true,
                health: Arc::default(),
                later_pools: Vec::new(),
                had_pools: false,
                edited: None,
                is_rollback: false,
                owner: None,
            };
            let (task, before) = (
                Task::new(self.fleet.clock, CancellationToken::new(), Arc::new(())),
                world.look(|state| state.changes.len()),
            );
            let again = provisioner.provision(&task, &request).await.map(drop);
            let dry = provisioner.preview(&task, &UpdateRequest { revision: self.head.clone(), ..request }).await;
            self.referee
                .require(10, !format!("{dry:?}").contains(SECRET), || format!("the plan has a secret: {dry:?}"));
            let changes = world.look(|state| state.changes[before..].to_vec());
            self.referee.require(8, changes.is_empty() && again.is_ok() && dry.is_ok(), || {
                format!("{again:?}, {dry:?}, {changes:?}")
            });
        }
    }
}
