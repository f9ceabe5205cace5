//! Looks at each machine that ends. It knows nothing of how `clm` decides.

use clm_core::node::Readiness;
use clm_core::workload::PodPhase;

use crate::aws::{Ended, Group, Target};
use crate::kube::Defect;
use crate::{SPOT, State, node_name};

const LASTING_LABELS: [&str; 5] = [
    "pool",
    clm_core::eks::NODE_GROUP_LABEL,
    "node-role.kubernetes.io/control-plane",
    "clm/node-version",
    "clm/host-version",
];

/// A pool, and what it launches.
pub(crate) type Launch = (String, String);

/// The machines of one [`Launch`] that have joined.
#[derive(Debug, Default)]
pub(crate) struct Boots {
    count: usize,
    defect: Option<Defect>,
    /// With no pod to move, nothing can show some defects.
    has_seemed_to_work: bool,
}

impl Boots {
    pub fn note(&mut self, image: &str) {
        self.count += 1;
        self.defect = Defect::of(image);
    }
}

/// A working node was removed, although the configuration that was to replace it had never joined, or runs no pods.
#[derive(Debug, Clone, PartialEq)]
pub struct Gamble {
    pub pool: String,
    /// The pool's other nodes.
    pub left: usize,
    /// How many of the pool's machines had come up by then, all told.
    pub boots: usize,
    /// The new configuration had joined, so what it lacks is that it runs pods.
    pub has_joined: bool,
}

impl State {
    pub(crate) fn launch(&self, group: &Group, (template, version): &(String, usize)) -> Launch {
        (
            group.tags.get("NodePool").unwrap_or(&group.name).clone(),
            format!("{:?}", self.aws.launch_data(template, *version)),
        )
    }

    /// Just before the node goes.
    pub(crate) fn note_removal(&mut self, node: &str, wanted: Launch) {
        // Nothing is lost with a node that runs no pods.
        if self.kube.defects.contains_key(node) {
            return;
        }
        let of_pool = || self.kube.nodes.values().filter(|node| node.labels.get("pool") == Some(&wanted.0));
        let is_in_pool = |name: &String| of_pool().any(|node| node.name == *name && node.is_ready());
        let has_pods_to_move = {
            self.kube
                .pods
                .iter()
                .any(|pod| pod.is_serving() && !pod.stays() && pod.claims.is_empty() && is_in_pool(&pod.node))
        };
        let seems_to_work = |boots: &Boots| match boots.defect {
            None => true,
            Some(Defect::NoPods) => false,
            Some(Defect::NoApps | Defect::Tainted) => !has_pods_to_move,
        };
        let is_proved = self.booted.get(&wanted).is_some_and(seems_to_work);
        let left = of_pool().count().saturating_sub(1);
        let mut boots = 0;
        for (_, launch) in self.booted.iter_mut().filter(|((pool, _), _)| *pool == wanted.0) {
            launch.has_seemed_to_work |= seems_to_work(launch);
            boots += if launch.has_seemed_to_work { launch.count } else { 0 };
        }
        let has_joined = self.booted.contains_key(&wanted);
        let gamble = Gamble { pool: wanted.0.clone(), left, boots, has_joined };
        if !is_proved {
            tracing::info!("GAMBLE with {node}: {gamble:?}");
        }
        self.gambles.extend((!is_proved).then_some(gamble));
    }

    pub(crate) fn judge(&mut self, Ended { instance, cause }: &Ended) {
        let was_reachable = *cause != SPOT && self.judge_node(&node_name(&instance.id), cause);
        let group = self.aws.groups.values().find(|group| group.template.0 == instance.template.0);
        if let Some(group) = group.filter(|_| was_reachable && cause.starts_with("clm")) {
            self.note_removal(&node_name(&instance.id), self.launch(group, &group.template));
        }
        if was_reachable && matches!(instance.target, Target::Healthy | Target::Draining) {
            self.violations.push(format!("{cause} ended {} while it was in a load balancer", instance.id));
        }
    }

    /// Knows nothing of how `clm` decides: it looks only at what was on the machine when it ended. False if the node
    /// could not be reached.
    pub(crate) fn judge_node(&mut self, name: &str, cause: &str) -> bool {
        if self.kube.nodes.get(name).is_none_or(|node| node.readiness == Readiness::Unreachable) {
            return false;
        }
        let comes_back = |app: &str| {
            self.kube
                .apps
                .get(app)
                .is_some_and(|app| app.template.tolerates_cordon || app.template.is_owned_by("DaemonSet"))
        };
        let lost =
            self.kube.pods.iter().filter(|pod| pod.node == name && pod.phase != PodPhase::Finished && !pod.mirror);
        let lost = lost.filter(|pod| !pod.owner.as_ref().is_some_and(|owner| comes_back(&owner.uid)));
        self.violations.extend(lost.map(|pod| format!("{cause} ended {name} with pod {} on it", pod.name)));
        let volumes = self.kube.volumes.iter().filter(|((node, _), detaching)| node == name && detaching.is_some());
        self.violations
            .extend(volumes.map(|((_, claim), _)| format!("{cause} ended {name} with volume {claim} attached")));
        true
    }

    /// What a finished roll must not leave behind.
    pub fn leftovers(&self) -> Vec<String> {
        let marked = self.kube.nodes.values().filter(|node| {
            node.unschedulable
                || !node.taints.is_empty()
                || !node.annotations.is_empty()
                || node.labels.keys().any(|key| !LASTING_LABELS.contains(&key.as_str()))
        });
        let groups = self
            .aws
            .groups
            .values()
            .filter(|group| !group.suspended.is_empty() || group.tags.contains_key("clm/ledger"));
        marked
            .map(|node| format!("{node:?}"))
            .chain(
                groups.map(|group| format!("{} {:?} {:?}", group.name, group.suspended, group.tags.get("clm/ledger"))),
            )
            .chain(
                self.kube
                    .pods
                    .iter()
                    .filter(|pod| pod.detached_from.is_some() && pod.is_alive())
                    .map(|pod| format!("{pod:?}")),
            )
            .collect()
    }
}
