//! Prometheus metrics. Gauges are made anew from the snapshot at each scrape, so no series outlives what it describes.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use clm_core::time;
use clm_engine::board::{Attempt, ClusterView, Ending, Happening, Observer, Snapshot, Standing, label};
use jiff::Timestamp;
use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, Result, TextEncoder,
};

use crate::Web;

/// From a second to three days.
const BUCKETS: [f64; 12] = [1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 1800.0, 3600.0, 7200.0, 21_600.0, 86_400.0, 259_200.0];
/// Of each cluster, only the pods that have been blocked for longest get a series.
const BLOCKED_PODS: usize = 10;

pub struct Metrics {
    registry: Registry,
    updates: IntCounterVec,
    update_seconds: HistogramVec,
    phase_seconds: HistogramVec,
    evictions: IntCounterVec,
    eviction_seconds: Histogram,
    forced: IntCounter,
    terminated: IntCounter,
}

fn add<C: Collector + Clone + 'static>(registry: &Registry, collector: Result<C>) -> Result<C> {
    let collector = collector?;
    registry.register(Box::new(collector.clone())).map(|()| collector)
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        let timed = |name, help| HistogramOpts::new(name, help).buckets(BUCKETS.to_vec());
        let metrics = Self {
            updates: add(
                &registry,
                IntCounterVec::new(Opts::new("clm_updates_total", "Updates that have ended."), &["outcome"]),
            )?,
            update_seconds: add(
                &registry,
                HistogramVec::new(timed("clm_update_duration_seconds", "How long updates took."), &["outcome"]),
            )?,
            phase_seconds: add(
                &registry,
                HistogramVec::new(
                    timed("clm_phase_duration_seconds", "How long the phases of updates took."),
                    &["phase"],
                ),
            )?,
            evictions: add(
                &registry,
                IntCounterVec::new(Opts::new("clm_evictions_total", "Eviction requests."), &["result"]),
            )?,
            eviction_seconds: add(
                &registry,
                Histogram::with_opts(timed(
                    "clm_eviction_duration_seconds",
                    "From the start of a drain until a pod's eviction was granted.",
                )),
            )?,
            forced: add(
                &registry,
                IntCounter::new("clm_forced_deletions_total", "Pods deleted in spite of what blocked them."),
            )?,
            terminated: add(&registry, IntCounter::new("clm_instances_terminated_total", "Instances terminated."))?,
            registry,
        };
        // A counter that first appears at 1 shows no increase.
        for ending in
            [Ending::Succeeded, Ending::Failed, Ending::Preempted, Ending::Stopped, Ending::Paused, Ending::Deferred]
        {
            metrics.updates.with_label_values(&[label(ending)]);
        }
        for attempt in [Attempt::Accepted, Attempt::Gone, Attempt::Refused, Attempt::Failed] {
            metrics.evictions.with_label_values(&[label(attempt)]);
        }
        Ok(metrics)
    }
}

impl Observer for Metrics {
    fn note(&self, happening: Happening) {
        match happening {
            Happening::Update { ending, took } => {
                self.updates.with_label_values(&[label(ending)]).inc();
                self.update_seconds.with_label_values(&[label(ending)]).observe(took.as_secs_f64());
            }
            Happening::Phase { phase, took } => {
                self.phase_seconds.with_label_values(&[label(phase)]).observe(took.as_secs_f64())
            }
            Happening::Eviction(attempt) => self.evictions.with_label_values(&[label(attempt)]).inc(),
            Happening::Evicted { took } => self.eviction_seconds.observe(took.as_secs_f64()),
            Happening::Forced => self.forced.inc(),
            Happening::Terminated => self.terminated.inc(),
        }
    }
}

struct Gauges {
    registry: Registry,
    now: Timestamp,
}

impl Gauges {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        add(&self.registry, GaugeVec::new(Opts::new(name, help), labels))
    }

    fn single(&self, name: &str, help: &str, value: usize) -> Result<()> {
        self.gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value as f64))
    }

    fn age(&self, since: Timestamp) -> f64 {
        time::between(since, self.now).as_secs_f64()
    }

    fn fleet(&self, snapshot: &Snapshot) -> Result<()> {
        let clusters = self.gauge("clm_clusters", "Clusters, by stage and state.", &["stage", "state"])?;
        let outdated =
            self.gauge("clm_cluster_outdated_seconds", "How long a cluster has been outdated.", &["cluster"])?;
        let waiting = self.gauge("clm_cluster_waiting", "What a cluster waits for.", &["cluster", "reason"])?;
        let mut queued = 0;
        for cluster in &snapshot.clusters {
            for state in [Standing::UpToDate, Standing::Updating, Standing::Waiting, Standing::Failed] {
                clusters.with_label_values(&[&cluster.stage, &label(state)]).add(f64::from(state == cluster.state));
            }
            if let Some(since) = cluster.outdated_since {
                outdated.with_label_values(&[cluster.id.as_str()]).set(self.age(since));
            }
            if let Some(wait) = cluster.wait() {
                waiting.with_label_values(&[cluster.id.as_str(), &label(wait.reason)]).set(1.0);
                queued += usize::from(wait.reason == clm_core::waiting::Reason::Worker);
            }
        }
        let polls = self.gauge("clm_last_poll_age_seconds", "The time since the last good poll.", &["source"])?;
        snapshot.last_polls.iter().for_each(|(source, at)| polls.with_label_values(&[source]).set(self.age(*at)));
        self.single("clm_leader", "Whether this process is the one that acts.", usize::from(!snapshot.standby))?;
        self.single("clm_problems", "Parts of the controller that do not work.", snapshot.problems.len())?;
        self.single("clm_queue_depth", "Clusters that wait only for a worker.", queued)?;
        self.single("clm_workers", "Updates that may run at once.", snapshot.workers)?;
        self.single(
            "clm_workers_busy",
            "Updates that are running.",
            snapshot.clusters.iter().filter(|cluster| cluster.state == Standing::Updating).count(),
        )
    }

    fn updates(&self, clusters: &[ClusterView]) -> Result<()> {
        let nodes = self.gauge("clm_pool_nodes", "A rolling pool's nodes.", &["cluster", "pool", "state"])?;
        let left = self.gauge(
            "clm_drain_pods_left",
            "The pods that a draining node still has to lose.",
            &["cluster", "node"],
        )?;
        let blocked = self.gauge(
            "clm_pod_blocked_seconds",
            "How long a pod's eviction has been blocked.",
            &["cluster", "pod", "budget"],
        )?;
        for (id, progress) in
            clusters.iter().filter_map(|cluster| Some((cluster.id.as_str(), cluster.update.as_ref()?.get())))
        {
            for (pool, counts) in &progress.pools {
                for (state, count) in [
                    ("old", counts.old),
                    ("draining", counts.draining),
                    ("booting", counts.booting),
                    ("new", counts.new),
                ] {
                    nodes.with_label_values(&[id, pool, state]).set(count.into());
                }
            }
            progress
                .drains
                .iter()
                .for_each(|drain| left.with_label_values(&[id, &drain.node]).set(drain.pods_left as f64));
            let mut blockers: Vec<_> = progress.drains.iter().flat_map(|drain| &drain.blockers).collect();
            blockers.sort_by_key(|blocker| blocker.since);
            for blocker in blockers.into_iter().take(BLOCKED_PODS) {
                blocked
                    .with_label_values(&[id, &blocker.pod, blocker.cause.budget().unwrap_or_default()])
                    .set(self.age(blocker.since));
            }
        }
        Ok(())
    }
}

fn encode(web: &Web) -> Result<String> {
    let (snapshot, gauges) =
        (web.controller.board.borrow().clone(), Gauges { registry: Registry::new(), now: web.clock.now() });
    gauges.fleet(&snapshot)?;
    gauges.updates(&snapshot.clusters)?;
    if let Some(processes) = &web.processes {
        gauges.single("clm_process_permits", "Child processes that may run at once.", processes.limit())?;
        gauges.single("clm_process_permits_in_use", "Child processes that are running.", processes.running())?;
    }
    TextEncoder::new().encode_to_string(&[web.metrics.registry.gather(), gauges.registry.gather()].concat())
}

pub async fn scrape(State(web): State<Web>) -> Response {
    match encode(&web) {
        Ok(text) => ([("content-type", prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
