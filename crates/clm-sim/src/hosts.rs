//! Hosts that run an upgrade's Pod. The words in its first container's `args` say what that does.
//!
//! | Word | The Pod |
//! |---|---|
//! | `fails`, `hangs` | Exits with 1, or never ends |
//! | `reboots` | Is cut short by a reboot the first time, and with `always` each time |
//! | `reboots-later` | Exits with 0, and the host reboots a moment later |
//! | `dies` | Takes the host down for good |
//! | `v1.35.0` | Installs that kubelet |
//! | The word of a [`Defect`](crate::kube::Defect) | Succeeds, and leaves the host with that |

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::node::Readiness;
use clm_core::roll::hosts::{PodState, RUN_ANNOTATION, UpgradePod};
use clm_core::time::{self, Alarm};
use clm_core::upgrade_check::PodSpec;
use clm_core::upgrade_check::restart::Admission;
use clm_core::upgrade_check::versions::DeprecatedCall;
use clm_core::upgrade_check::workloads::Volume;
use clm_core::workload::Pod;
use clm_engine::ports::{Error, Hosts, Inspection, Kind, Result};
use jiff::Timestamp;
use serde_json::Value;

use crate::{State, World};

const RUN_TIME: Duration = Duration::from_secs(60);
const SHUTDOWN_TIME: Duration = Duration::from_secs(5);
/// A Node stays Ready for this long after its host has gone down.
const GRACE: Duration = Duration::from_secs(45);
const BOOT_TIME: Duration = Duration::from_secs(90);
const HEARTBEAT_SECONDS: i64 = 10;

#[derive(Debug, Default)]
pub struct HostPods {
    /// By the host's name, with its `args` and when it ends.
    pods: BTreeMap<String, (UpgradePod, String, Option<Timestamp>)>,
    /// By the host's name, when it goes down and whether it comes back.
    outages: BTreeMap<String, (Timestamp, bool)>,
    /// Every run, as the host's name and the `args`.
    pub runs: Vec<(String, String)>,
}

impl HostPods {
    pub fn count(&self) -> usize {
        self.pods.len()
    }

    pub(crate) fn delete(&mut self, uid: &str) {
        self.pods.retain(|_, (pod, ..)| pod.uid != uid);
    }
}

impl State {
    pub fn add_host(&mut self, name: &str, labels: &[(&str, &str)]) {
        let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        self.kube.join(name, "", labels);
    }

    fn require_drained(&mut self, host: &str, when: &str) {
        let is_cordoned = self.kube.nodes.get(host).is_none_or(|node| node.unschedulable);
        if !is_cordoned || self.kube.pods.iter().any(|pod| pod.node == host && !pod.stays()) {
            self.violations.push(format!("host {host} is in service when {when}"));
        }
    }

    fn end_run(&mut self, host: &str, args: &str, now: Timestamp) -> PodState {
        let has = |word: &str| args.split(' ').any(|other| other == word);
        let is_first = self.hosts.runs.iter().filter(|run| run.0 == host && run.1 == args).count() == 1;
        if has("dies") || has("reboots") && (is_first || has("always")) {
            self.hosts.outages.insert(host.to_owned(), (now, !has("dies")));
            return PodState::Running;
        }
        if has("fails") {
            return PodState::Failed("has exited with 1".to_owned());
        }
        if has("reboots-later") {
            self.hosts.outages.insert(host.to_owned(), (time::after(now, SHUTDOWN_TIME), true));
        }
        if let Some(version) = args.split(' ').find(|word| word.starts_with("v1.")) {
            self.kube.edit_node(host, |node| version.clone_into(&mut node.kubelet_version));
        }
        self.kube.boot_from(host, args);
        self.kube.pods.retain(|pod| pod.node != host);
        PodState::Succeeded
    }

    pub(crate) fn advance_hosts(&mut self, alarm: &mut Alarm) {
        for (host, (mut pod, args, mut end)) in self.hosts.pods.clone() {
            if end.take_if(|end| alarm.reached(*end)).is_some() {
                self.require_drained(&host, "its Pod ends");
                pod.state = self.end_run(&host, &args, alarm.now);
                self.hosts.pods.insert(host, (pod, args, end));
            }
        }
        for (host, (since, returns)) in self.hosts.outages.clone() {
            if !alarm.reached(since) {
                continue;
            }
            self.require_drained(&host, "it is down");
            if returns && alarm.reached(time::after(since, BOOT_TIME)) {
                self.hosts.outages.remove(&host);
                self.kube
                    .edit_node(&host, |node| (node.readiness, node.boot_id) = (Readiness::Ready, since.to_string()));
                if let Some((pod, ..)) = self.hosts.pods.get_mut(&host).filter(|(pod, ..)| !pod.has_ended()) {
                    pod.state = PodState::Failed("has exited with 255".to_owned());
                }
            } else if alarm.reached(time::after(since, GRACE))
                && self.kube.nodes.get(&host).is_some_and(|it| it.is_ready())
            {
                self.kube.edit_node(&host, |node| node.readiness = Readiness::Unreachable);
            }
        }
    }

    fn start_run(&mut self, pod: &Value) -> Result<()> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let host = text(&pod["spec"]["nodeName"]);
        let args = text(&pod["spec"]["containers"][0]["args"][0]);
        if self.hosts.pods.contains_key(&host) {
            return Err(Error::new(Kind::Conflict, "the pod exists"));
        }
        self.require_drained(&host, "its Pod starts");
        self.hosts.runs.push((host.clone(), args.clone()));
        let started = UpgradePod {
            name: text(&pod["metadata"]["name"]),
            uid: format!("upgrade-{}", self.hosts.runs.len()),
            node: host.clone(),
            run_id: text(&pod["metadata"]["annotations"][RUN_ANNOTATION]),
            state: PodState::Running,
            is_terminating: false,
            container: String::new(),
        };
        let end = (!args.contains("hangs")).then(|| time::after(self.kube.now, RUN_TIME));
        self.hosts.pods.insert(host, (started, args, end));
        Ok(())
    }
}

#[async_trait]
impl Hosts for World {
    async fn upgrade_pods(&self) -> Result<Vec<UpgradePod>> {
        self.get(|_| ()).await?;
        Ok(self.look(|state| state.hosts.pods.values().map(|(pod, ..)| pod.clone()).collect()))
    }

    async fn create_pod(&self, pod: &Value) -> Result<()> {
        self.tell(format!("create pod {}", pod["metadata"]["name"]), |state| state.start_run(pod)).await
    }

    async fn try_pod(&self, pod: &Value) -> Result<()> {
        let is_rejected = self.get(|_| pod["spec"]["rejected"] == true).await?;
        if is_rejected { Err(Error::permanent("the pod is invalid")) } else { Ok(()) }
    }

    async fn end_of_log(&self, pod: &UpgradePod) -> Result<String> {
        self.get(|_| format!("the last words on {}\n", pod.node)).await
    }

    async fn heartbeat(&self, node: &str) -> Result<Option<Timestamp>> {
        self.get(|_| ()).await?;
        let outage = self.look(|state| state.hosts.outages.get(node).map(|(since, _)| *since));
        let last = self.clock.now().min(outage.unwrap_or(Timestamp::MAX)).as_second();
        Ok(Timestamp::from_second(last - last % HEARTBEAT_SECONDS).ok())
    }
}

/// The simulated pods ask for no resources, and nothing but their budgets stands in their way.
#[async_trait]
impl Inspection for World {
    async fn pod_specs(&self) -> Result<Vec<PodSpec>> {
        let spec = |pod: &Pod| PodSpec { pod: pod.clone(), ..PodSpec::default() };
        self.get(|cluster| cluster.pods.iter().map(spec).collect()).await
    }

    async fn volumes_of(&self, _pod: &Pod) -> Result<Vec<Volume>> {
        self.get(|_| Vec::new()).await
    }

    async fn admission(&self) -> Result<Admission> {
        self.get(|_| Admission::default()).await
    }

    async fn deprecated_calls(&self) -> Result<Vec<DeprecatedCall>> {
        self.get(|_| Vec::new()).await
    }
}
