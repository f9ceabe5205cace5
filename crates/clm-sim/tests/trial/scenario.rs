//! The fleet and the policy that a seed picks.

use std::time::Duration;

use clm_core::cluster::{Cluster, NodePool};
use clm_sim::kube::App;
use clm_sim::{State, sample};
use fastrand::Rng;

pub const SECRET: &str = "hunter2";
/// Its API server goes away for good.
pub const BAD: &str = "prod-bad";
/// It may be decommissioned.
pub const OLD: &str = "test-old";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Machines {
    Groups,
    Rack,
    OtherCloud,
}

#[derive(Debug)]
pub struct Policy {
    pub soak: Duration,
    pub needs_approval: bool,
    /// The hours of the day, in UTC, between which production may be updated.
    pub window: Option<(i8, i8)>,
    pub text: String,
}

#[derive(Debug)]
pub struct Scenario {
    pub clusters: Vec<(Cluster, Machines)>,
    pub policy: Option<Policy>,
    pub workers: usize,
    pub storm: Duration,
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

pub fn pool(random: &mut Rng, name: &str, machines: Machines) -> NodePool {
    let min = random.i64(2..=3);
    let (surge, unavailable) = pick(random, &[("1", "0"), ("1", "0"), ("100%", "0"), ("2", "1"), ("0", "1")]);
    let items = [
        ("max_surge", surge),
        ("max_unavailable", unavailable),
        ("zones", pick(random, &["eu-central-1a", "eu-central-1a,eu-central-1b"])),
        ("load_balanced", pick(random, &["false", "false", "true"])),
    ];
    let config_items = items.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    NodePool {
        config_items,
        ..sample::pool(name, min, min + random.i64(0..=2) * i64::from(machines == Machines::Groups))
    }
}

fn cluster(random: &mut Rng, name: &str) -> (Cluster, Machines) {
    use Machines::*;
    let machines = if name == BAD { Groups } else { pick(random, &[Groups, Groups, Groups, Groups, Rack, OtherCloud]) };
    let mut pools = vec![pool(random, "a", machines)];
    pools.extend((random.u8(..4) == 0).then(|| pool(random, "b", machines)));
    pools.extend((machines == Groups && random.u8(..4) == 0).then(|| sample::pool("master", 1, 1)));
    let mut cluster = sample::cluster(name, pools);
    // Forcing would come soon, if it were on.
    let minimums =
        ["grace_period", "min_pod_lifetime", "min_healthy_sibling_lifetime", "min_unhealthy_sibling_lifetime"];
    cluster.config_items.extend(minimums.map(|name| (format!("drain_{name}"), "2m".to_owned())));
    let items = [
        ("drain_force", pick(random, &["", "", "", "true"])),
        ("drain_timeout", pick(random, &["", "30m"])),
        if machines == Groups { ("password", "aws:kms:MnJldG51aA==") } else { ("plugin", "any") },
    ];
    cluster.config_items.extend(items.map(|(key, value)| (key.to_owned(), value.to_owned())));
    if machines == Machines::Rack {
        // The cluster is not `requested`, so its first installation needs consent.
        let ids = cluster.node_pools.iter().flat_map(|pool| (0..pool.min_size).map(|at| format!("{}{at}", pool.name)));
        cluster.config_items.insert("allow_wipe".to_owned(), Vec::from_iter(ids).join(" "));
    }
    cluster.provider = if machines == Groups { "aws" } else { "external" }.to_owned();
    (cluster, machines)
}

fn policy(random: &mut Rng, has_bad_cluster: bool) -> Policy {
    let (soak, needs_approval, opens) = (pick(random, &[0, 10, 30]), random.u8(..4) == 0, random.i8(0..4));
    let window = (random.u8(..3) == 0).then(|| (opens, opens + random.i8(2..8)));
    let windows = window.map(|(from, to)| format!("windows: ['Mon-Sun {from:02}:00-{to:02}:00'],")).unwrap_or_default();
    let (budget, approval) =
        (if has_bad_cluster { "100%" } else { "0" }, if needs_approval { "manual" } else { "automatic" });
    let text = format!(
        "stages:
          - {{name: test, match: {{environment: test}}, soak: {soak}m, gate_interval: 5m, auto_rollback: {}}}
          - {{name: production, match: {{}}, approval: {approval}, {windows} failure_budget: {budget}, max_concurrent: {}}}",
        random.bool(),
        random.u8(1..=2),
    );
    Policy { soak: Duration::from_secs(soak * 60), needs_approval, window, text }
}

impl Scenario {
    pub fn pick(random: &mut Rng) -> Self {
        let extra = pick(random, &[None, None, Some("test-2"), Some("prod-2"), Some(BAD), Some(OLD)]);
        let clusters = ["test-1", "prod-1"].into_iter().chain(extra).map(|name| cluster(random, name)).collect();
        let policy = (random.u8(..3) > 0).then(|| policy(random, extra == Some(BAD)));
        Self { clusters, policy, workers: random.usize(1..=3), storm: Duration::from_secs(random.u64(60..180) * 60) }
    }
}

/// What runs in a cluster, and what a cluster of a similar name has in the same account.
pub fn populate(state: &mut State, name: &str) {
    let mut database = App::new("db", "StatefulSet", 2);
    database.template.claims = vec!["data".to_owned()];
    let apps =
        [("web", App::new("web", "ReplicaSet", 3)), ("db", database), ("agent", App::new("agent", "DaemonSet", 0))];
    state.kube.apps.extend(apps.map(|(name, app)| (name.to_owned(), app)));
    state.kube.protect("web", 1);
    state.kube.protect("db", 1);
    let tags = [
        (format!("kubernetes.io/cluster/{name}0"), "owned"),
        ("kubernetes.io/role/node-pool".to_owned(), "true"),
        ("kubernetes.io/node-pool".to_owned(), "z"),
    ];
    let tags = tags.map(|(key, value)| (key, value.to_owned())).into();
    state
        .aws
        .create_stack(&format!("nodepool-z-{name}0"), "Resources: {Key: {Type: AWS::KMS::Key}}", tags, false, "")
        .unwrap();
    state.aws.litter(&format!("{name}0"), "vpc-theirs");
    state.changes.clear();
    state.gambles.clear();
}
