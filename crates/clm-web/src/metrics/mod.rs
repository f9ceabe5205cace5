//! Prometheus metrics: what is counted as it happens, and the scrape.

mod gauges;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use clm_engine::status::{Ending, EvictionOutcome, MetricEvent, Observer, Phase, label};
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, TextEncoder,
};

use gauges::Gauges;

use crate::Web;

/// From a second to three days.
const BUCKETS: [f64; 12] = [1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 1800.0, 3600.0, 7200.0, 21_600.0, 86_400.0, 259_200.0];

pub struct Metrics {
    registry: Registry,
    updates: IntCounterVec,
    update_seconds: HistogramVec,
    phase_seconds: HistogramVec,
    phases: IntCounterVec,
    preemptions: IntCounter,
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
            phases: add(
                &registry,
                IntCounterVec::new(
                    Opts::new("clm_phases_total", "Phases of updates that have ended."),
                    &["phase", "outcome"],
                ),
            )?,
            preemptions: add(
                &registry,
                IntCounter::new("clm_preemptions_total", "Updates that gave way to a newer one."),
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
            metrics.update_seconds.with_label_values(&[label(ending)]);
            for phase in
                [Phase::Render, Phase::Stacks, Phase::ControlPlane, Phase::Workers, Phase::Manifests, Phase::Removal]
            {
                metrics.phases.with_label_values(&[label(phase), label(ending)]);
                metrics.phase_seconds.with_label_values(&[label(phase)]);
            }
        }
        for attempt in
            [EvictionOutcome::Accepted, EvictionOutcome::Gone, EvictionOutcome::Refused, EvictionOutcome::Failed]
        {
            metrics.evictions.with_label_values(&[label(attempt)]);
        }
        Ok(metrics)
    }

    pub fn with_build(self, version: &str, commit: &str) -> Result<Self> {
        let options = Opts::new("clm_build_info", "The build of clm that runs.");
        let options = options.const_label("version", version).const_label("commit", commit);
        add(&self.registry, IntGauge::with_opts(options))?.set(1);
        Ok(self)
    }
}

impl Observer for Metrics {
    fn note(&self, event: MetricEvent) {
        match event {
            MetricEvent::Update { ending, took } => {
                self.updates.with_label_values(&[label(ending)]).inc();
                self.preemptions.inc_by((ending == Ending::Preempted).into());
                self.update_seconds.with_label_values(&[label(ending)]).observe(took.as_secs_f64());
            }
            MetricEvent::Phase { phase, took } => {
                self.phase_seconds.with_label_values(&[label(phase)]).observe(took.as_secs_f64())
            }
            MetricEvent::Eviction(attempt) => self.evictions.with_label_values(&[label(attempt)]).inc(),
            MetricEvent::Evicted { took } => self.eviction_seconds.observe(took.as_secs_f64()),
            MetricEvent::Forced => self.forced.inc(),
            MetricEvent::Terminated => self.terminated.inc(),
        }
    }

    fn phase_ended(&self, phase: Phase, ending: Ending) {
        self.phases.with_label_values(&[label(phase), label(ending)]).inc();
    }
}

impl Web {
    /// What a scrape gives.
    pub fn exposition(&self) -> Result<String> {
        let snapshot = self.controller.status.borrow().clone();
        let gauges = Gauges { registry: Registry::new(), now: self.clock.now() };
        gauges.fleet(&snapshot)?;
        gauges.stages(&snapshot.stages)?;
        gauges.updates(&snapshot.clusters)?;
        gauges.drift(&snapshot.clusters)?;
        if let Some(processes) = &self.processes {
            gauges.single("clm_process_permits", "Child processes that may run at once.", processes.limit())?;
            gauges.single("clm_process_permits_in_use", "Child processes that are running.", processes.running())?;
        }
        TextEncoder::new().encode_to_string(&[self.metrics.registry.gather(), gauges.registry.gather()].concat())
    }
}

pub async fn scrape(State(web): State<Web>) -> Response {
    match web.exposition() {
        Ok(text) => ([("content-type", prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
