//! One seed's run: a fleet at rest, a storm, and a calm in which it has to converge.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clm_core::fleet::{Command, Request, Verb};
use clm_core::waiting::Reason;
use clm_engine::controller::Config;
use clm_engine::status::Standing;
use clm_engine::update::Options;
use clm_engine::{Clock, lock};
use clm_sim::{Daemon, Fleet};
use fastrand::Rng;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::faults::{End, LATEST_EFFECT};
use crate::referee::{Given, Referee};
use crate::scenario::{self, BAD, Machines, Scenario};

const INTERVAL: Duration = Duration::from_secs(60);
const LOOK: Duration = Duration::from_secs(20);
/// From the end of the last fault. With a window, an update may need several of them.
const DEADLINE: Duration = Duration::from_secs(12 * 3600);
/// After this long in the calm, owners see to the pods that `clm` may not move.
const OWNERS_PATIENCE: Duration = Duration::from_secs(3 * 3600);
const DEADLINE_WITH_WINDOWS: Duration = Duration::from_secs(4 * 24 * 3600);

pub struct Commit {
    pub id: String,
    pub image: String,
    pub release: String,
    pub renders: bool,
    pub works: bool,
}

pub struct Trial {
    pub random: Rng,
    pub scenario: Scenario,
    pub fleet: Arc<Fleet>,
    pub daemon: Daemon,
    pub referee: Referee,
    pub commits: Vec<Commit>,
    pub head: String,
    pub ends: Vec<(Instant, End)>,
    pub pool_hidden: Option<Instant>,
    pub struck: BTreeMap<&'static str, usize>,
    /// Leaders whose term is over, and processes whose last request has yet to land.
    ghosts: Vec<Daemon>,
    pub crashed: CancellationToken,
    pub faults: Vec<&'static str>,
    unguarded_until: Instant,
    /// Until then, a request of the process before may land.
    pub landing_ends: Instant,
}

pub struct Outcome {
    pub broken: Vec<String>,
    pub struck: BTreeMap<&'static str, usize>,
    /// Every change, with its time.
    pub trace: Vec<String>,
}

async fn start(fleet: &Arc<Fleet>, scenario: &Scenario) -> Daemon {
    let config = Config { interval: INTERVAL, workers: scenario.workers, ..Config::default() };
    fleet.start(config, Options { remove_volumes: true, ..Options::default() }, Arc::new(())).await.unwrap()
}

impl Trial {
    async fn at_rest(seed: u64, clock: Clock) -> Self {
        let mut random = Rng::with_seed(seed);
        let (scenario, fleet) = (Scenario::pick(&mut random), Fleet::new(clock, Default::default()));
        tracing::info!(
            "{:?}",
            (
                &scenario,
                scenario
                    .clusters
                    .iter()
                    .map(|(it, _)| (
                        &it.config_items,
                        it.node_pools.iter().map(|it| (it.min_size, it.max_size, &it.config_items)).collect::<Vec<_>>()
                    ))
                    .collect::<Vec<_>>()
            )
        );
        for (cluster, machines) in &scenario.clusters {
            fleet.add(cluster.clone()).edit(|state| {
                (state.metal.surges, state.chaos.random) = (*machines == Machines::OtherCloud, Some(random.fork()));
                for pool in cluster.node_pools.iter().filter(|_| *machines == Machines::Rack) {
                    (0..pool.min_size).for_each(|at| state.metal.mount(&format!("{}{at}", pool.name), &pool.name));
                }
            });
        }
        let (head, daemon) =
            (fleet.repository.commit("main", crate::faults::add_edition_manifest), start(&fleet, &scenario).await);
        for _ in (0..200).take_while(|_| !daemon.is_at(&head)) {
            sleep(LOOK).await;
        }
        sleep(LOOK * 6).await;
        fleet.worlds().iter().for_each(|(id, world)| world.edit(|state| scenario::populate(state, id.as_str())));
        *lock(&fleet.policy) = scenario.policy.as_ref().map(|policy| policy.text.clone());
        let commits =
            vec![Commit { id: head.clone(), image: "ami-v1".into(), release: "v1".into(), renders: true, works: true }];
        let (referee, (ends, pool_hidden, struck, ghosts, crashed)) =
            (Referee::new(&fleet, &scenario), Default::default());
        let mut trial = Self {
            random,
            scenario,
            fleet,
            daemon,
            referee,
            commits,
            head,
            ends,
            pool_hidden,
            struck,
            ghosts,
            crashed,
            faults: crate::faults::of_seed(seed),
            unguarded_until: Instant::now(),
            landing_ends: Instant::now(),
        };
        trial.replace_daemon(false, Duration::ZERO).await;
        sleep(LOOK * 3).await;
        trial.fleet.worlds().get(&BAD.into()).inspect(|world| world.edit(|state| state.chaos.api_down = true));
        trial
    }

    pub fn is_busy(&self, id: &str) -> bool {
        self.daemon.cluster(id).is_some_and(|cluster| cluster.update.is_some())
    }

    /// With `lingers`, the old one is not killed, and has to keep still by itself.
    pub async fn replace_daemon(&mut self, lingers: bool, pause: Duration) {
        tracing::info!("NEW PROCESS");
        self.daemon.depose();
        self.landing_ends = Instant::now() + Duration::from_millis(LATEST_EFFECT);
        if !lingers {
            self.daemon.kill().await;
        }
        self.crashed = CancellationToken::new();
        lock(&self.fleet.crash_at_save).iter_mut().for_each(|(_, crashed)| *crashed = self.crashed.clone());
        self.fleet.worlds().values().for_each(|world| world.edit(|state| state.chaos.crashed = self.crashed.clone()));
        sleep(pause).await;
        let next = start(&self.fleet, &self.scenario).await;
        self.ghosts.push(std::mem::replace(&mut self.daemon, next));
    }

    /// Its term ends, and for some minutes no other takes over, so that every change would be its own.
    pub async fn let_leader_linger(&mut self) {
        self.daemon.depose();
        sleep(Duration::from_millis(LATEST_EFFECT + 100)).await;
        let fleet = self.fleet.clone();
        let written = || {
            let changes: Vec<_> = fleet.worlds().values().map(|world| world.look(|it| it.changes.clone())).collect();
            (changes, lock(&fleet.stored).clone(), lock(&fleet.documents).clone())
        };
        let before = written();
        sleep(LOOK * self.random.u32(1..15)).await;
        self.referee.require(6, written() == before, || "a leader wrote after its term".to_owned());
        self.replace_daemon(true, Duration::ZERO).await;
    }

    /// For some minutes, a controller runs with none of the state, or without its main part. Then the backup returns.
    pub async fn lose_state(&mut self) {
        self.daemon.kill().await;
        let fleet = self.fleet.clone();
        let (backup, began) = ((lock(&fleet.stored).clone(), lock(&fleet.documents).clone()), fleet.clock.now());
        lock(&self.referee.witnessed).is_state_lost = true;
        if self.random.bool() {
            fleet.lose_state()
        } else {
            lock(&fleet.stored).clear()
        }
        self.replace_daemon(false, Duration::ZERO).await;
        sleep(LOOK * self.random.u32(1..15)).await;
        self.daemon.kill().await;
        (*lock(&fleet.stored), *lock(&fleet.documents)) = backup;
        lock(&self.referee.witnessed).is_state_lost = false;
        self.referee.losses.push((began, fleet.clock.now()));
        self.replace_daemon(false, Duration::ZERO).await;
    }

    pub async fn order(&mut self, command: Command, revision: &str, stage: Option<String>) -> Option<()> {
        self.send(command, revision, Request { stage, ..Request::default() }).await
    }

    async fn send(&mut self, command: Command, revision: &str, rest: Request) -> Option<()> {
        let request = Request { revision: Some(revision.to_owned()), by: "ops".into(), reason: "why".into(), ..rest };
        let lifts_nothing = command == Command::Resume && request.stage.is_some();
        let last_of_ours = |fleet: &Fleet| {
            let state: Value = serde_json::from_slice(lock(&fleet.stored).values().next()?).unwrap();
            state["orders"].as_array()?.iter().rfind(|order| order["by"] == "ops").cloned()
        };
        let before = last_of_ours(&self.fleet);
        // An order counts once it is stored, although the process may die before it answers.
        self.crashed.run_until_cancelled(self.daemon.handle.order(command, request)).await;
        let order = last_of_ours(&self.fleet).filter(|order| Some(order) != before.as_ref())?;
        let (text, revision) = (|value: &Value| value.as_str().map(str::to_owned), &order["revision"]);
        let commit = text(&revision["id"])?;
        let given = Given {
            at: self.fleet.clock.now(),
            command: if command == Command::Rollback { Command::Halt } else { command },
            release: text(&revision["name"]).unwrap_or(commit.clone()),
            edited: text(&revision["edited"]).map(|at| at.parse().unwrap()),
            is_about_commit: if command == Command::Rollback {
                !self.fleet.repository.history(order["to"]["id"].as_str()?).contains(&commit)
            } else {
                revision["name"].is_null()
            },
            fix: text(&order["fixed_by"]["id"]),
            commit,
        };
        self.referee.orders.extend((!lifts_nothing).then_some(given));
        Some(())
    }

    /// An operator who approves what is asked, and in the calm lifts what was halted without being bad.
    async fn attend(&mut self, is_calm: bool) {
        let snapshot = self.daemon.snapshot();
        for report in &snapshot.stages {
            if let Some(release) = &report.awaiting_approval {
                self.order(Command::Approve, release, Some(report.stage.clone())).await;
            }
        }
        let waits = snapshot.stages.iter().flat_map(|report| report.admitting.iter().chain(&report.proving));
        let held: String =
            waits.filter(|wait| is_calm && wait.reason == Reason::Halt).map(|wait| wait.detail.as_str()).collect();
        let halts = snapshot.orders.iter().filter(|order| matches!(order.verb, Verb::Halt | Verb::Rollback { .. }));
        let halted = halts
            .map(|order| &order.revision)
            .filter(|it| held.contains(&it.to_string()) || is_calm && it.id == self.head);
        let halted: BTreeMap<&str, _> = halted.map(|release| (release.release_id(), release)).collect();
        let head = snapshot.stages.iter().find_map(|report| snapshot.releases.get(report.head.as_ref()?));
        let fix = head.filter(|release| release.commit == self.head).map(|release| release.id.clone());
        for (id, release) in halted {
            let is_advised = |fix: &&String| held.contains(&format!("`clm resume {release} --fixed-by {fix:.12} "));
            // A good revision may have been halted by mistake, or for a reason that a later commit deals with.
            let works = self.commits.iter().any(|commit| commit.id == release.id && commit.works);
            if let Some(fix) =
                fix.as_ref().filter(is_advised).filter(|_| !works || self.commits.len().is_multiple_of(2))
            {
                self.send(Command::Resume, id, Request { fixed_by: Some(fix.clone()), ..Request::default() }).await;
            } else if works {
                self.order(Command::Resume, id, None).await;
            }
        }
    }

    /// A controller goes by what it last read, which is old while a source is down.
    pub fn note_unguarded(&mut self) {
        let (listed, now) = (lock(&self.fleet.clusters).clone(), Instant::now());
        let mut tests = self.scenario.clusters.iter().filter(|(it, _)| it.id.as_str().starts_with("test"));
        let is_left_out = tests.any(|(it, _)| it.is_blocked() || listed.iter().all(|other| other.id != it.id));
        let lingers = now < self.unguarded_until;
        if is_left_out || lingers && self.fleet.registry_down.load(Relaxed) {
            self.unguarded_until = now + INTERVAL * 2;
        }
        if is_left_out || lingers {
            let seen = self.daemon.snapshot();
            let commit = |id: &String| seen.releases.get(id).map_or(id.clone(), |release| release.commit.clone());
            let heads = seen.stages.iter().filter_map(|report| report.head.as_ref().map(commit));
            self.referee.unguarded.extend(heads.chain([self.head.clone()]));
            let is_unlisted = |(it, _): &(clm_core::cluster::Cluster, _)| listed.iter().all(|other| other.id != it.id);
            if self.scenario.policy.is_none() || self.scenario.clusters.iter().any(is_unlisted) {
                self.referee.unguarded_at.push(self.fleet.clock.now());
            }
        }
    }

    async fn pass(&mut self, duration: Duration) {
        self.note_unguarded();
        if self.crashed.clone().run_until_cancelled(sleep(duration)).await.is_none() {
            let lands = self.fleet.worlds().values().any(|world| world.look(|state| state.chaos.lands_after.is_some()));
            let pause = Duration::from_millis(self.random.u64(..2000));
            self.replace_daemon(lands, pause).await;
        }
        self.referee.watch_status(&self.daemon.snapshot(), self.fleet.clock.now(), &self.scenario);
    }

    fn end_faults(&mut self, by: Instant) {
        let due: Vec<_> = self.ends.extract_if(.., |(due, _)| *due <= by).collect();
        due.into_iter().for_each(|(_, end)| end(self));
    }

    async fn storm(&mut self) {
        let (end, rarity) = (Instant::now() + self.scenario.storm, self.random.u8(4..16));
        self.new_image();
        while Instant::now() < end {
            let look = LOOK.mul_f64(self.random.f64() * 2.0);
            self.pass(look).await;
            self.end_faults(Instant::now());
            if self.random.u8(..rarity) == 0 {
                self.next_fault().await;
            }
            if self.random.u8(..10) == 0 {
                self.attend(false).await;
            }
        }
        self.end_faults(end + DEADLINE);
        self.fleet.worlds().values().for_each(|world| world.edit(|state| state.chaos.crash_at = None));
        lock(&self.fleet.crash_at_save).take();
        if self.commits.iter().any(|commit| commit.id == self.head && !commit.works) {
            self.new_image();
        }
    }

    fn has_converged(&self) -> bool {
        let (snapshot, staying) =
            (self.daemon.snapshot(), self.scenario.clusters.iter().filter(|(it, _)| it.lifecycle_status == "ready"));
        let mut good = snapshot.clusters.iter().filter(|cluster| cluster.id.as_str() != BAD);
        snapshot.clusters.len() == staying.count()
            && good.all(|it| it.state == Standing::UpToDate && it.status.current_version.starts_with(&self.head))
    }

    async fn calm(&mut self) -> bool {
        let has_windows = self.scenario.policy.as_ref().is_some_and(|policy| policy.window.is_some());
        let help_at = Instant::now() + OWNERS_PATIENCE;
        let (deadline, mut streak) = (Instant::now() + if has_windows { DEADLINE_WITH_WINDOWS } else { DEADLINE }, 0);
        // Several looks, so that the last edits have been polled and the last machines have booted.
        while streak < 3 && Instant::now() < deadline {
            self.pass(LOOK * 6).await;
            self.attend(true).await;
            if Instant::now() > help_at {
                self.free_stranded_pods().await;
            }
            streak = if self.has_converged() { streak + 1 } else { 0 };
        }
        streak == 3
    }
}

struct Log(Arc<Mutex<Vec<u8>>>, Clock);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if std::env::var_os("RUST_LOG").is_some() {
            eprint!("{:.3} {}", self.1.now(), String::from_utf8_lossy(bytes));
        }
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

async fn play(seed: u64) -> Outcome {
    let (clock, log) = (Clock::starting_at("2027-03-01T00:00:00Z".parse().unwrap()), Arc::<Mutex<Vec<u8>>>::default());
    let (sink, filter) = (log.clone(), std::env::var("RUST_LOG").unwrap_or("info".to_owned()));
    let logger = tracing_subscriber::fmt().with_env_filter(filter).without_time().with_ansi(false).with_target(false);
    let _logging = tracing::subscriber::set_default(logger.with_writer(move || Log(sink.clone(), clock)).finish());
    let mut trial = Trial::at_rest(seed, clock).await;
    trial.storm().await;
    let has_converged = trial.calm().await;
    let shown = || trial.daemon.snapshot().clusters.iter().map(|cluster| format!("\n  {cluster}")).collect::<String>();
    trial.referee.require(10, has_converged, || format!("the fleet did not converge on {}:{}", trial.head, shown()));
    trial.daemon.kill().await;
    lock(&trial.fleet.stored).values().for_each(|state| tracing::debug!("STATE {}", String::from_utf8_lossy(state)));
    let logged = String::from_utf8_lossy(&lock(&log)).into_owned();
    trial.review(has_converged, &logged);
    if has_converged {
        trial.try_again().await;
    }
    let (mut trace, mut struck) = (Vec::new(), trial.struck);
    for (id, world) in trial.fleet.worlds() {
        world.look(|state| {
            trace.extend(state.changes.iter().map(|(at, what)| format!("{at:.3} {id} {what}")));
            state.chaos.struck.iter().for_each(|(fault, times)| *struck.entry(fault).or_default() += times);
        });
    }
    trace.iter().for_each(|change| tracing::debug!("CHANGE {change}"));
    Outcome { broken: trial.referee.broken, struck, trace }
}

pub fn seed(seed: u64) -> Outcome {
    // The engine's jitter and tokens come from the thread's generator.
    fastrand::seed(seed);
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(play(seed))
}
