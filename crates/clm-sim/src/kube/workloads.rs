//! The controllers that make pods, the scheduler, and the kubelets that start them.

use clm_core::drain::Answer;
use clm_core::node::Node;
use clm_core::time::{self, Alarm};
use clm_core::workload::{DETACHED_LABEL, HASH_LABEL, Pod, PodPhase, Workload, WorkloadName};

use super::{App, Cluster, Defect};

impl Cluster {
    pub fn app_of(&self, pod: &Pod) -> Option<&App> {
        self.apps.get(pod.labels.get("app")?)
    }

    pub fn workload(&self, name: WorkloadName) -> Option<Workload> {
        let app = self.apps.get(name.name.trim_end_matches("-h"))?;
        let replicas = app.replicas as u32;
        Some(Workload {
            replicas,
            max_unavailable: app.max_unavailable,
            max_surge: replicas.div_ceil(4),
            ..Workload::default()
        })
    }

    /// Its ReplicaSet lets it go, or takes it back.
    pub fn set_detached(&mut self, uid: &str, is_detached: bool) -> Answer {
        let Some(at) = self.pods.iter().position(|pod| pod.uid == uid) else { return Answer::Gone };
        let owner = self.app_of(&self.pods[at]).and_then(|app| app.template.owner.clone());
        let pod = &mut self.pods[at];
        pod.labels.retain(|key, _| key != HASH_LABEL && key != DETACHED_LABEL);
        pod.labels.insert(if is_detached { DETACHED_LABEL } else { HASH_LABEL }.to_owned(), "h".to_owned());
        (pod.owner, pod.detached_from) = if is_detached { (None, owner.map(|it| it.name)) } else { (owner, None) };
        Answer::Accepted
    }

    pub(super) fn reconcile(&mut self, name: &str, app: &App) {
        let wanted: Vec<(String, String)> = if app.template.is_owned_by("DaemonSet") {
            self.nodes.keys().map(|node| (format!("{name}-{node}"), node.clone())).collect()
        } else if app.template.is_owned_by("StatefulSet") {
            (0..app.replicas).map(|number| (format!("{name}-{number}"), String::new())).collect()
        } else {
            let mut alive: Vec<&Pod> = self.of(name).filter(|pod| pod.deadline.is_none()).collect();
            alive.sort_by_key(|pod| (!pod.ready, pod.node.is_empty(), pod.created));
            let have = alive.len();
            for uid in alive.iter().skip(app.replicas).map(|pod| pod.uid.clone()).collect::<Vec<_>>() {
                self.delete(&uid);
            }
            (have..app.replicas).map(|_| (format!("{name}-x{}", self.next()), String::new())).collect()
        };
        for (name, node) in wanted {
            if self.pods.iter().all(|other| other.name != name) {
                let claims = app.template.claims.iter().map(|claim| format!("{claim}-{name}")).collect();
                let made = Pod {
                    created: self.now,
                    ready_changed: self.now,
                    phase: PodPhase::Pending,
                    ..app.template.clone()
                };
                let uid = self.next();
                self.pods.push(Pod { name, node, uid, claims, ..made });
            }
        }
    }

    fn best_node(&self, pod: &Pod) -> Option<String> {
        let spreads = self.app_of(pod).is_some_and(|app| app.spreads);
        let fits = |node: &&Node| {
            let is_open = !node.unschedulable
                && node.taints.iter().all(|taint| taint.effect != "NoSchedule")
                && self.defects.get(&node.name) != Some(&Defect::Tainted);
            let has_sibling =
                || self.pods.iter().any(|it| it.node == node.name && it.labels.get("app") == pod.labels.get("app"));
            node.is_ready()
                && node.labels.get("pool").is_none_or(|pool| pool != "master")
                && (pod.tolerates_cordon || is_open)
                && self.app_of(pod).and_then(|app| app.zone.as_ref()).is_none_or(|zone| node.provider_id.contains(zone))
                && !(spreads && has_sibling())
        };
        let load = |node: &Node| self.pods.iter().filter(|pod| pod.node == node.name).count();
        let rank = |node: &&Node| (!(pod.tolerates_cordon && node.unschedulable), !node.taints.is_empty(), load(node));
        self.nodes.values().filter(fits).min_by_key(rank).map(|node| node.name.clone())
    }

    pub(super) fn schedule(&mut self) {
        for at in 0..self.pods.len() {
            let pod = &self.pods[at];
            if pod.phase != PodPhase::Pending || self.starting.contains_key(&pod.uid) || pod.deadline.is_some() {
                continue;
            }
            let node = if pod.node.is_empty() { self.best_node(pod) } else { Some(pod.node.clone()) };
            let pod = &mut self.pods[at];
            pod.failing = node.is_none();
            pod.reason = node.is_none().then(|| "no node is available".to_owned());
            if let Some(node) = node {
                self.volumes.extend(pod.claims.iter().map(|claim| ((node.clone(), claim.clone()), None)));
                self.starting.insert(pod.uid.clone(), time::after(self.now, self.delays.start));
                // Its kubelet gives it the condition Ready, as false.
                pod.node = node;
                pod.ready_changed = self.now;
            }
        }
    }

    pub(super) fn start_pods(&mut self, alarm: &mut Alarm) {
        for pod in self.pods.iter_mut().filter(|pod| pod.phase == PodPhase::Pending && pod.deadline.is_none()) {
            if !self.starting.get(&pod.uid).is_some_and(|due| alarm.reached(*due)) {
                continue;
            }
            let defect = self.defects.get(&pod.node).copied();
            if defect == Some(Defect::NoPods) {
                pod.reason = Some("ContainerCreating".to_owned());
                continue;
            }
            let app = pod.labels.get("app").cloned().unwrap_or_default();
            pod.phase = PodPhase::Running;
            pod.failing = self.apps.get(&app).is_some_and(|app| app.crashes);
            pod.reason = pod.failing.then(|| "CrashLoopBackOff".to_owned());
            pod.ready = !pod.failing && (defect != Some(Defect::NoApps) || pod.stays());
            if pod.ready {
                pod.ready_changed = alarm.now;
                self.outstanding.get_mut(&app).map(Vec::pop);
            }
            self.starting.remove(&pod.uid);
        }
    }
}
