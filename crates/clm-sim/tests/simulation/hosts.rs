//! Hosts that are upgraded in place by a Pod.

use clm_core::cluster::{Cluster, NodePool};
use clm_core::fleet::Command;
use clm_core::node::Readiness;
use clm_core::waiting::Reason;
use clm_sim::sample;

use crate::faults::crash_everywhere;
use crate::support::{Rig, cordoned, minutes, pass, pool};

const CONTROL_PLANE: (&str, &str) = ("node-role.kubernetes.io/control-plane", "");
const POD: &str = "{apiVersion: v1, kind: Pod, spec: {containers: [{args: ['{{ .Cluster.ConfigItems.script }}'] }] } }";

fn hosts(name: &str, selector: &str, items: &[(&str, &str)]) -> NodePool {
    NodePool { profile: "patch".to_owned(), ..pool(name, 0, 0, &[items, &[("node_selector", selector)]].concat()) }
}

/// The hosts `h0` and up are in the pool, and at its version. The host `other` is in none.
async fn start(count: usize, items: &[(&str, &str)]) -> Rig {
    let cluster = Cluster { provider: "kubernetes".to_owned(), ..sample::cluster("test", Vec::new()) };
    let mut rig = Rig::unborn(vec![cluster], &[("script", "first")], |_| {}).await;
    rig.world.edit(|state| {
        (0..count).for_each(|number| state.add_host(&format!("h{number}"), &[("pool", "hosts")]));
        state.add_host("other", &[("pool", "master")]);
    });
    rig.first = rig.fleet.repository.commit("main", |files| {
        files.insert("cluster/node-pools/patch/upgrade.yaml".to_owned(), POD.to_owned());
    });
    rig.reach(&rig.first).await;
    rig.fleet.edit("test", |cluster| cluster.node_pools = vec![hosts("hosts", "pool=hosts", items)]);
    let rig = rig.populated().await;
    assert_eq!(runs(&rig).len(), count);
    rig.world.edit(|state| (state.hosts.runs, state.most_cordoned) = (Vec::new(), 0));
    rig
}

fn patch(rig: &Rig, script: &str) -> String {
    rig.fleet.repository.set(&[("script", script)])
}

/// The host of each run, in order.
fn runs(rig: &Rig) -> Vec<String> {
    rig.world.look(|state| state.hosts.runs.iter().map(|(host, _)| host.clone()).collect())
}

#[track_caller]
fn assert_done(rig: &Rig, hosts: &[&str], runs_each: usize) {
    let mut ran = runs(rig);
    ran.sort();
    assert_eq!(ran, Vec::from_iter(hosts.iter().flat_map(|host| vec![*host; runs_each])));
    rig.assert_clean();
    rig.world.look(|state| {
        let version = |host: &str| state.kube.nodes[host].labels.get("clm/host-version");
        assert!(hosts.iter().all(|host| version(host).is_some() && version(host) == version(hosts[0])));
        assert_eq!((version("other"), state.hosts.count()), (None, 0));
    });
}

#[tokio::test(start_paused = true)]
async fn one_host_goes_first_and_then_the_waves_widen_within_max_unavailable() {
    let rig = start(8, &[("max_unavailable", "3")]).await;
    let commit = patch(&rig, "second");
    rig.until_state(|state| state.hosts.runs.len() == 1).await;
    rig.until_state(|state| state.hosts.count() == 0).await;
    assert_eq!(rig.world.look(|state| state.most_cordoned), 1);
    rig.reach(&commit).await;
    assert_eq!(rig.world.look(|state| state.most_cordoned), 3);
    assert_done(&rig, &["h0", "h1", "h2", "h3", "h4", "h5", "h6", "h7"], 1);
    rig.reach(&rig.release("no host changes")).await;
    assert_eq!(runs(&rig).len(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_reboot_has_the_pod_run_again_only_if_it_has_cut_that_short() {
    for (script, runs_each) in [("reboots", 2), ("reboots-later", 1)] {
        let rig = start(2, &[]).await;
        rig.reach(&patch(&rig, script)).await;
        assert_done(&rig, &["h0", "h1"], runs_each);
        assert_eq!(rig.view("test").status.problems, []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_before_or_after_any_change_runs_no_pod_twice() {
    let check = |rig: &Rig| assert_done(rig, &["h0", "h1"], 2);
    crash_everywhere(async || start(2, &[]).await, |rig| patch(rig, "reboots"), check).await;
}

#[tokio::test(start_paused = true)]
async fn throttling_and_lost_replies_run_no_pod_twice() {
    for seed in 0..10 {
        let rig = start(3, &[("max_unavailable", "2")]).await;
        rig.world.edit(|state| {
            (state.chaos.random, state.chaos.failure_rate) = (Some(fastrand::Rng::with_seed(seed)), 0.15);
        });
        rig.reach(&patch(&rig, "second")).await;
        assert_done(&rig, &["h0", "h1", "h2"], 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_patch_stops_at_one_host_through_every_retry_and_its_fix_begins_there() {
    for (script, words) in [
        ("fails", "has exited with 1; the log of pod kube-system/clm-upgrade-h"),
        ("hangs", "is still running its Pod, after 1h"),
        ("reboots always", "has rebooted in each of 4 runs"),
        ("no-pods", "pod default/agent-h"),
        ("no-apps", "runs, and is not Ready"),
    ] {
        let rig = start(4, &[("max_unavailable", "3")]).await;
        patch(&rig, script);
        let problem = rig.failure("test").await;
        assert!(problem.contains(words), "{script}: {problem}");
        pass(180).await;
        let mut touched = runs(&rig);
        touched.dedup();
        assert_eq!(touched.len(), 1, "{script}: {touched:?}");
        assert!(rig.world.look(|state| !state.kube.nodes[&touched[0]].labels.contains_key("clm/host-version")));

        rig.reach(&patch(&rig, "fixed")).await;
        rig.world.edit(|state| state.hosts.runs.retain(|(_, script)| script == "fixed"));
        assert_eq!(runs(&rig)[0], touched[0], "{script}");
        assert_done(&rig, &["h0", "h1", "h2", "h3"], 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_never_returns_is_the_only_one_lost() {
    let rig = start(3, &[("max_unavailable", "3")]).await;
    patch(&rig, "dies");
    assert!(rig.failure("test").await.contains("has gone down in its upgrade, and is not back, after 15m"));
    patch(&rig, "fixed");
    pass(180).await;
    assert_eq!(
        rig.world.look(|state| (state.kube.nodes.values().filter(|it| it.is_ready()).count(), cordoned(state))),
        (3, 1)
    );
    assert!(runs(&rig).iter().all(|host| *host == runs(&rig)[0]));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_upgrades_only_the_host_that_the_bad_patch_has_touched() {
    let rig = start(3, &[]).await;
    let bad = patch(&rig, "fails");
    rig.failure("test").await;
    let touched = runs(&rig)[0].clone();
    rig.order(Command::Halt, &bad, None).await.unwrap();
    rig.reach(&patch(&rig, "first")).await;
    rig.world.edit(|state| state.hosts.runs.retain(|(_, script)| script == "first"));
    assert_done(&rig, &[&touched], 1);
}

#[tokio::test(start_paused = true)]
async fn control_plane_hosts_go_first_and_one_at_a_time_whichever_pool_has_them() {
    let rig = start(6, &[("max_unavailable", "100%")]).await;
    let label = |(key, value): (&str, &str)| [(key.to_owned(), value.to_owned())];
    for host in ["h3", "h4", "h5"] {
        rig.world.edit(|state| state.kube.edit_node(host, |node| node.labels.extend(label(CONTROL_PLANE))));
    }
    let commit = patch(&rig, "second");
    rig.until_state(|state| state.hosts.runs.len() == 4).await;
    assert!(runs(&rig)[..3].iter().all(|host| host.as_str() >= "h3"), "{:?}", runs(&rig));
    let starts = rig.times("create pod");
    assert!(starts.windows(2).all(|pair| pair[0].duration_until(pair[1]).as_secs() > 60));
    rig.reach(&commit).await;
    assert_done(&rig, &["h0", "h1", "h2", "h3", "h4", "h5"], 1);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_joins_later_is_upgraded_in_the_next_window() {
    let rig = start(2, &[]).await;
    rig.set_item("test", "maintenance_window", "cron(0 6 * * *) 1h");
    pass(5).await;
    rig.world.edit(|state| state.add_host("late", &[("pool", "hosts")]));
    rig.until_waiting("test", Reason::Window).await;
    assert!(runs(&rig).is_empty());
    rig.until(minutes(7 * 60), |rig| !runs(rig).is_empty()).await;
    rig.reach(&rig.first).await;
    assert_done(&rig, &["late"], 1);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_is_down_counts_as_unavailable_and_one_that_is_cordoned_goes_last_and_stays_so() {
    let rig = start(4, &[]).await;
    let set = |host: &str, readiness| rig.world.edit(|it| it.kube.edit_node(host, |node| node.readiness = readiness));
    rig.world.edit(|state| {
        state.kube.edit_node("h0", |node| node.unschedulable = true);
        state.kube.pods.retain(|pod| pod.node != "h0");
    });
    set("h1", Readiness::NotReady);
    let commit = patch(&rig, "second");
    assert!(rig.failure("test").await.contains("not Ready, and count towards max_unavailable: h1"));
    assert!(runs(&rig).is_empty());
    set("h1", Readiness::Ready);
    rig.reach(&commit).await;
    assert_eq!(runs(&rig)[3], "h0");
    rig.world.edit(|state| state.kube.edit_node("h0", |node| assert!(std::mem::take(&mut node.unschedulable))));
    assert_done(&rig, &["h0", "h1", "h2", "h3"], 1);
}

#[tokio::test(start_paused = true)]
async fn selectors_that_overlap_or_match_nothing_are_told_and_a_removed_pool_loses_no_host() {
    let rig = start(2, &[]).await;
    rig.fleet.edit("test", |cluster| cluster.node_pools.push(hosts("all", "pool", &[])));
    assert!(rig.failure("test").await.contains("node pools hosts, all overlap: each matches node h0"));
    rig.fleet.edit("test", |cluster| cluster.node_pools = vec![hosts("typo", "pool=hots", &[])]);
    pass(30).await;
    rig.reach(&rig.first).await;
    let warnings = rig.view("test").last_update.unwrap().get().warnings;
    assert_eq!(warnings, [r#"node pool typo: its selector "pool=hots" matches no node"#]);
    assert_eq!((runs(&rig).len(), rig.times("evict").len()), (0, 0));
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_change_of_version_is_checked_first_and_the_kubelets_must_then_have_it() {
    let rig = start(2, &[]).await;
    let refusal = async |version: &str, script: &str, words: &str| {
        rig.fleet.repository.set(&[("script", script), ("kubernetes_version", version)]);
        let has_failed = |rig: &Rig| rig.view("test").status.problems.last().is_some_and(|it| it.title.contains(words));
        rig.until(minutes(60), has_failed).await;
    };
    refusal("1.36.0", "v1.36.0", "would skip a minor version").await;
    refusal("1.33.0", "v1.33.0", "would be a downgrade").await;
    rig.world.edit(|state| state.kube.protect("web", 0));
    refusal("1.35.0", "v1.35.0", "check_waivers, as in budget:default/web").await;
    rig.set_item("test", "check_waivers", "budget:default/web");
    refusal("1.35.0", "v1.35.0", "upgrade the control plane first").await;
    assert_eq!((runs(&rig).len(), rig.times("evict").len()), (0, 0));

    rig.world.edit(|state| {
        state.kube.protect("web", 1);
        state.kube.version = Some("v1.35.0".to_owned());
    });
    refusal("1.35.0", "says-1.35.0", "has the kubelet v1.34.0, and not 1.35.0").await;
    rig.reach(&patch(&rig, "v1.35.0")).await;
    assert!(
        rig.world.look(|state| ["h0", "h1"].iter().all(|host| state.kube.nodes[*host].kubelet_version == "v1.35.0"))
    );
    rig.assert_clean();
}

#[tokio::test(start_paused = true)]
async fn a_stopped_update_is_cleaned_up_although_the_last_pool_has_left_the_registry() {
    let rig = start(2, &[]).await;
    rig.world.edit(|state| state.kube.protect("web", 0));
    patch(&rig, "second");
    rig.until_state(|state| cordoned(state) == 1).await;
    rig.fleet.edit("test", |cluster| {
        cluster.node_pools.clear();
        cluster.config_items.insert("cluster_update_block".to_owned(), "a test".to_owned());
    });
    pass(5).await;
    rig.assert_clean();
}
