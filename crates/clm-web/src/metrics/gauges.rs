//! The gauges. They are made anew from the snapshot at each scrape, so no series outlives what it describes.

use clm_core::fleet::{GateState, StageReport};
use clm_core::time;
use clm_core::waiting::{Reason, Wait};
use clm_engine::status::{ClusterView, Snapshot, Standing, label};
use jiff::Timestamp;
use prometheus::{GaugeVec, Opts, Registry, Result};

use super::add;

/// Of each cluster, only the pods that have been blocked for longest get a series.
const BLOCKED_PODS: usize = 10;

pub struct Gauges {
    pub registry: Registry,
    pub now: Timestamp,
}

impl Gauges {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        add(&self.registry, GaugeVec::new(Opts::new(name, help), labels))
    }

    pub fn single(&self, name: &str, help: &str, value: usize) -> Result<()> {
        self.gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value as f64))
    }

    fn age(&self, since: Timestamp) -> f64 {
        time::between(since, self.now).as_secs_f64()
    }

    pub fn fleet(&self, snapshot: &Snapshot) -> Result<()> {
        let clusters = self.gauge("clm_clusters", "Clusters, by stage and state.", &["stage", "state"])?;
        let outdated =
            self.gauge("clm_cluster_outdated_seconds", "How long a cluster has been outdated.", &["cluster"])?;
        let waiting = self.gauge("clm_cluster_waiting", "What a cluster waits for.", &["cluster", "reason"])?;
        let reasons = self.gauge("clm_clusters_waiting", "Clusters that wait, by reason.", &["reason"])?;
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
                reasons.with_label_values(&[label(wait.reason)]).inc();
                queued += usize::from(wait.reason == Reason::Worker);
            }
        }
        let polls = self.gauge("clm_last_poll_age_seconds", "The time since the last good poll.", &["source"])?;
        snapshot.last_polls.iter().for_each(|(source, at)| polls.with_label_values(&[source]).set(self.age(*at)));
        let planning = self.gauge("clm_plan_duration_seconds", "How long the last plan for the fleet took.", &[])?;
        planning.with_label_values::<&str>(&[]).set(snapshot.planning.as_secs_f64());
        self.single("clm_leader", "Whether this process is the one that acts.", usize::from(!snapshot.standby))?;
        self.single("clm_problems", "Parts of the controller that do not work.", snapshot.problems.len())?;
        self.single("clm_queue_depth", "Clusters that wait only for a worker.", queued)?;
        self.single("clm_workers", "Updates that may run at once.", snapshot.workers)?;
        self.single("clm_workers_busy", "Updates that take up a worker.", snapshot.busy_workers)
    }

    pub fn stages(&self, reports: &[StageReport]) -> Result<()> {
        let gauge = |name, help| self.gauge(name, help, &["stage", "track"]);
        let halted = gauge("clm_stage_halted", "Whether a halt or a rollback holds a stage.")?;
        let soak = gauge("clm_stage_soak_remaining_seconds", "How much of a running soak is left.")?;
        let failing = gauge("clm_stage_gates_failing", "Whether a check of the stage's target fails.")?;
        for report in reports {
            let labels = [&report.stage, &report.track];
            let waits_for = |reason| report.proving.as_ref().filter(|wait| wait.reason == reason);
            let soak_end = waits_for(Reason::Soak).and_then(|wait: &Wait| wait.until).unwrap_or(self.now);
            let is_halted = report.proving.iter().chain(&report.admitting).any(|wait| wait.reason == Reason::Halt);
            halted.with_label_values(&labels).set(is_halted.into());
            soak.with_label_values(&labels).set(time::between(self.now, soak_end).as_secs_f64());
            failing.with_label_values(&labels).set((report.gates.state == GateState::Failing).into());
        }
        Ok(())
    }

    pub fn drift(&self, clusters: &[ClusterView]) -> Result<()> {
        let help = "Objects that differ from the release that their cluster has, by how.";
        let objects = self.gauge("clm_drift_objects", help, &["cluster", "state"])?;
        let failing =
            self.gauge("clm_drift_check_failing", "Whether the last check for drift has failed.", &["cluster"])?;
        for cluster in clusters {
            cluster.drift.with(|report| {
                for (state, count) in &report.counts {
                    objects.with_label_values(&[cluster.id.as_str(), &label(state)]).set(*count as f64);
                }
                if report.error.is_some() || report.checked_at.is_some() {
                    failing.with_label_values(&[cluster.id.as_str()]).set(f64::from(report.error.is_some()));
                }
            });
        }
        Ok(())
    }

    pub fn updates(&self, clusters: &[ClusterView]) -> Result<()> {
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
