//! Add-ons of plain files: their order and health, and what a rollback leaves.

use clm_core::fleet::Command;
use clm_core::waiting::Reason;
use clm_engine::status::Standing;
use clm_sim::sample::{self, Files};

use crate::support::{Rig, minutes, pass, pool};

/// `keys` are more lines of its file. The simulation lets an object with `unhealthy: true` never roll out.
fn add(files: &mut Files, name: &str, keys: &str, is_healthy: bool) {
    files.insert(format!("cluster/addons/{name}.yaml"), format!("files: {{path: vendor/{name}}}\n{keys}"));
    let object =
        format!("{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: {name}}}, unhealthy: {}}}", !is_healthy);
    files.insert(format!("vendor/{name}/all.yaml"), object);
}

fn add_object(files: &mut Files, kind: &str, name: &str) {
    let object = format!("{{apiVersion: v1, kind: {kind}, metadata: {{name: {name}}}}}");
    files.insert(format!("cluster/manifests/web/{name}.yaml"), object);
}

fn names(rig: &Rig) -> Vec<String> {
    let mut names: Vec<String> =
        rig.world.look(|state| state.kube.objects.keys().map(|(.., name)| name.clone()).collect());
    names.sort();
    names
}

#[tokio::test(start_paused = true)]
async fn an_unhealthy_addon_holds_back_only_those_after_it_and_fails_the_update_at_its_deadline() {
    let rig = Rig::workers(2, 2, &[]).await;
    rig.fleet.repository.commit("main", |files| {
        add(files, "base", "timeout: 3m", false);
        add(files, "app", "after: [base]", true);
        add(files, "other", "", true);
        add(files, "unawaited", "wait: false", false);
    });
    rig.until_waiting("test", Reason::Addon).await;
    let began = rig.now();
    let problem = rig.failure("test").await;
    assert_eq!(problem, "gave up after 3m: add-on base is not healthy: Deployment base has no available pods");
    assert!(clm_core::time::between(began, rig.now()) < minutes(4));
    assert_eq!(names(&rig), ["base", "other", "settings", "unawaited"]);

    rig.reach(&rig.fleet.repository.commit("main", |files| add(files, "base", "", true))).await;
    assert_eq!(names(&rig), ["app", "base", "other", "settings", "unawaited"]);
}

#[tokio::test(start_paused = true)]
async fn an_addon_can_go_before_the_nodes_with_those_that_it_comes_after() {
    let rig = Rig::workers(2, 2, &[]).await;
    let commit = rig.fleet.repository.commit("main", |files| {
        add(files, "network", "before_nodes: true\nafter: [definitions]", true);
        add(files, "definitions", "", true);
        add(files, "late", "", true);
        sample::set_default(files, "node_image", "ami-2");
    });
    rig.reach(&commit).await;
    let steps = ["apply Deployment definitions", "apply Deployment network", "evict", "apply Deployment late"];
    assert!(steps.map(|step| rig.times(step)[0]).is_sorted(), "{:?}", rig.world.look(|state| state.changes.clone()));
}

#[tokio::test(start_paused = true)]
async fn a_new_cluster_gets_its_nodes_while_its_addons_wait_for_them() {
    let rig = Rig::workers(1, 1, &[]).await;
    let commit = rig.fleet.repository.commit("main", |files| add(files, "network", "before_nodes: true", true));
    rig.reach(&commit).await;
    let mut cluster = sample::cluster("test-new", vec![pool("workers", 2, 2, &[])]);
    cluster.lifecycle_status = "requested".into();
    let world = rig.fleet.add(cluster);
    rig.reach(&commit).await;
    assert_eq!(world.look(|state| (state.kube.nodes.len(), state.kube.objects.len())), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_without_prune_deletes_what_the_undone_releases_added_and_nothing_else() {
    let rig = Rig::workers(1, 1, &[]).await;
    let commit = async |edit: &dyn Fn(&mut Files)| {
        let commit = rig.fleet.repository.commit("main", edit);
        rig.reach(&commit).await;
        pass(2).await;
        commit
    };
    commit(&|files| add_object(files, "ConfigMap", "earlier")).await;
    let good = commit(&|files| drop(files.remove("cluster/manifests/web/earlier.yaml"))).await;
    assert!(rig.view("test").to_string().contains("ConfigMap default/earlier has left the channel"));
    rig.world.edit(|state| {
        let theirs = serde_json::json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "theirs"}});
        state.kube.objects.insert(("ConfigMap".into(), String::new(), "theirs".into()), theirs);
    });
    commit(&|files| add_object(files, "ConfigMap", "dropped")).await;
    commit(&|files| {
        files.remove("cluster/manifests/web/dropped.yaml");
        add(files, "new", "", true);
        add_object(files, "NetworkPolicy", "deny-all");
        add_object(files, "PersistentVolumeClaim", "data");
        add_object(files, "ConfigMap", "theirs");
    })
    .await;

    let (stage, to) = (Some(rig.view("test").stage), Some(good.clone()));
    let request = clm_core::fleet::Request { stage, to, by: "ops".into(), reason: "why".into(), ..Default::default() };
    rig.daemon.handle.order(Command::Rollback, request).await.unwrap();
    rig.until(minutes(10), |rig| rig.revision("test") == good && rig.view("test").state != Standing::Updating).await;
    assert_eq!(names(&rig), ["data", "earlier", "settings", "theirs"]);
    assert!(rig.times("delete NetworkPolicy")[0] < rig.times("delete Deployment")[0]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_pruned_by_an_update_that_fails_or_renders_to_nothing() {
    let rig = Rig::workers(1, 1, &[]).await;
    let commit = |edit: &dyn Fn(&mut Files)| rig.fleet.repository.commit("main", edit);
    rig.reach(&commit(&|files| {
        files.insert("cluster/channel.yaml".into(), "prune: true".into());
        add(files, "old", "", true);
    }))
    .await;
    rig.reach(&commit(&|files| drop(files.insert("vendor/old/all.yaml".into(), "# nothing".into())))).await;
    assert_eq!(names(&rig), ["old", "settings"]);
    rig.reach(&commit(&|files| files.retain(|path, _| !path.contains("addons") && !path.contains("manifests")))).await;
    assert_eq!(names(&rig), ["old", "settings"]);
    commit(&|files| add(files, "new", "timeout: 1m", false));
    rig.failure("test").await;
    assert_eq!(names(&rig), ["new", "old", "settings"]);
    rig.reach(&commit(&|files| add(files, "new", "", true))).await;
    assert_eq!(names(&rig), ["new"]);
}
