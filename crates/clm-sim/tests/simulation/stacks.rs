//! Stacks in all their states, and the changes that must not reach them.

use clm_core::stack::INLINE_LIMIT;
use clm_sim::sample::{self, SETTINGS, WORKER_STACK};

use crate::support::{Rig, pass, pool};

const POOL_STACK: &str = "nodepool-workers-test";

fn edit(rig: &Rig, path: &str, from: &str, to: &str) -> String {
    rig.fleet.repository.commit("main", |files| {
        assert!(files[path].contains(from));
        files.insert(path.to_owned(), files[path].replace(from, to));
    })
}

#[tokio::test(start_paused = true)]
async fn a_template_cannot_reset_the_size_of_a_group() {
    let rig = Rig::workers(2, 9, &[]).await;
    rig.world.edit(|state| state.aws.pool("workers").unwrap().desired = 7);
    let commit = edit(&rig, WORKER_STACK, "      MinSize:", "      DesiredCapacity: 2\n      MinSize:");
    rig.fleet.edit("test", |cluster| cluster.node_pools[0].max_size = 10);
    let warnings = |rig: &Rig| rig.view("test").update.map(|update| update.get().warnings.concat()).unwrap_or_default();
    rig.until(crate::support::minutes(9), |rig| warnings(rig).contains("fixes DesiredCapacity")).await;
    rig.reach(&commit).await;
    assert_eq!((rig.sizes(), rig.world.look(|state| state.ended.len())), (vec![(2, 7, 10)], 0));
}

#[tokio::test(start_paused = true)]
async fn a_failed_creation_names_its_first_resource_and_is_made_again() {
    let rig = Rig::workers(1, 1, &[]).await;
    rig.world.edit(|state| state.aws.faults.failing_resource = Some("LaunchTemplate".into()));
    rig.fleet.edit("test", |cluster| cluster.node_pools.push(pool("more", 1, 1, &[])));
    let problem = rig.failure("test").await;
    assert!(
        problem
            .ends_with("ROLLBACK_COMPLETE: LaunchTemplate (AWS::EC2::LaunchTemplate): The resource is set up to fail"),
        "{problem}"
    );
    rig.world.edit(|state| state.aws.faults.failing_resource = None);
    rig.reach(&rig.first).await;
    assert_eq!((rig.times("Delete").len(), rig.sizes().len()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_failed_update_is_rolled_back_and_the_stack_is_never_deleted() {
    let rig = Rig::workers(1, 1, &[]).await;
    rig.world.edit(|state| {
        (state.aws.faults.failing_resource, state.aws.faults.rollbacks_fail) = (Some("Group0".into()), true)
    });
    let commit = rig.image("ami-v2");
    assert!(rig.failure("test").await.contains("UPDATE_ROLLBACK_FAILED: Group0"));
    rig.world.edit(|state| state.aws.faults = Default::default());
    rig.reach(&commit).await;
    for (status, image) in [
        ("UPDATE_FAILED", "ami-v3"),
        ("UPDATE_ROLLBACK_COMPLETE", "ami-v4"),
        ("UPDATE_COMPLETE_CLEANUP_IN_PROGRESS", "ami-v5"),
    ] {
        rig.world.edit(|state| state.aws.force_status(POOL_STACK, status).unwrap());
        rig.roll(image).await;
    }
    rig.world.edit(|state| state.aws.force_status(POOL_STACK, "DELETE_FAILED").unwrap());
    rig.image("ami-v6");
    assert!(rig.failure("test").await.contains("repair it in CloudFormation"));
    assert_eq!(rig.times("Delete "), []);
}

#[tokio::test(start_paused = true)]
async fn a_template_goes_through_the_bucket_from_its_first_byte_over_the_limit() {
    let rig = Rig::workers(1, 1, &[]).await;
    for (size, stored) in [(INLINE_LIMIT, 0), (INLINE_LIMIT + 1, 1)] {
        let head = format!(
            "Metadata: {{StackName: big-{size}}}\nResources: {{Key: {{Type: AWS::KMS::Key}}}}\n# {}",
            "é".repeat(20_000)
        );
        let commit = rig.fleet.repository.commit("main", |files| {
            files.extend([("cluster/cf-manifests/big.yaml".into(), format!("{head}{}", "x".repeat(size - head.len())))])
        });
        rig.reach(&commit).await;
        assert_eq!(rig.times("put ").len(), stored);
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_that_would_end_machines_is_refused_unless_allowed_for_that_revision() {
    let rolling = "    UpdatePolicy: {AutoScalingRollingUpdate: {MaxBatchSize: 1}}\n    Properties:\n      MinSize";
    for (from, to, words) in [
        ("      MinSize", "      AutoScalingGroupName: named\n      MinSize", "would replace Group0"),
        ("  Group{{", "  Other{{", "would delete Group0"),
        ("    Properties:\n      MinSize", rolling, "the UpdatePolicy of Group0"),
    ] {
        let rig = Rig::workers(2, 2, &[]).await;
        rig.set_item("test", "allow_destructive_changes", &rig.first);
        edit(&rig, WORKER_STACK, from, to);
        let commit = rig.image("ami-v2");
        let problem = rig.failure("test").await;
        assert!(problem.contains(words) && problem.ends_with(&format!("{commit} {POOL_STACK}/Group0")), "{problem}");
        rig.set_item("test", "allow_destructive_changes", &format!("{commit} {POOL_STACK}/LaunchTemplate"));
        pass(45).await;
        assert!(rig.world.look(|state| state.ended.is_empty() && state.aws.change_sets.is_empty()));
        let named = if words.contains("delete") { String::new() } else { format!(", {POOL_STACK}/Group0") };
        rig.set_item("test", "allow_destructive_changes", &format!("{commit}{named}"));
        rig.reach(&commit).await;
        assert!(rig.world.look(|state| !state.violations.is_empty()), "the checker sees what the refusal prevents");
    }
}

#[tokio::test(start_paused = true)]
async fn a_channel_that_does_not_render_or_parse_changes_nothing_and_names_file_and_line() {
    for (from, to, place) in [
        ("release }}", "nothing }}", ":7"),
        ("  name: settings", "  name: [settings", ":"),
        ("kind: ConfigMap\n", "", ":1"),
    ] {
        let rig = Rig::workers(1, 1, &[]).await;
        edit(&rig, SETTINGS, from, to);
        rig.image("ami-v2");
        assert!(rig.failure("test").await.starts_with(&format!("{SETTINGS}{place}")));
        assert_eq!(rig.times(""), []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejected_object_fails_the_update_and_shows_no_secret() {
    let rig = Rig::workers(1, 1, &[]).await;
    rig.set_item("test", "release", "aws:kms:MnJldG51aA==");
    rig.reach(&rig.first).await;
    assert!(rig.world.look(|state| state.kube.objects.values().any(|object| object["data"]["release"] == "hunter2")));
    edit(&rig, SETTINGS, "\ndata:", "\nrejected: true\ndata:");
    let problem = rig.failure("test").await;
    assert!(
        problem.contains(&format!("ConfigMap default/settings from {SETTINGS}:1"))
            && problem.contains("<secret>")
            && !problem.contains("hunter2")
    );
}

#[tokio::test(start_paused = true)]
async fn a_stack_of_someone_else_is_neither_updated_nor_deleted() {
    let template = "Metadata: {StackName: shared}\nResources: {Key: {Type: AWS::KMS::Key}}";
    for (path, text) in [("extra.yaml", template), ("cf-deletions.yaml", "post_apply: [{stackName: shared}]")] {
        let rig = Rig::workers(1, 1, &[]).await;
        let tags = [("kubernetes.io/cluster/test-2".to_owned(), "owned".to_owned())].into();
        rig.world.edit(|state| state.aws.create_stack("shared", template, tags, false, "").unwrap());
        rig.fleet
            .repository
            .commit("main", |files| files.extend([(format!("cluster/cf-manifests/{path}"), text.to_owned())]));
        assert!(rig.failure("test").await.contains("without the tag kubernetes.io/cluster/test=owned"));
        assert_eq!(rig.times(""), []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_changes_nothing_and_a_dry_run_write_nothing() {
    let mut rig = Rig::one(vec![pool("master", 1, 1, &[]), pool("workers", 2, 4, &[])]).await;
    let commit = rig.fleet.repository.commit("main", |files| sample::set_default(files, "unused", "x"));
    rig.reach(&commit).await;
    rig.config.dry_run = true;
    rig.restart().await;
    rig.image("ami-v2");
    pass(60).await;
    assert_eq!((rig.times(""), rig.view("test").wait().unwrap().reason), (vec![], clm_core::waiting::Reason::DryRun));
}

#[tokio::test(start_paused = true)]
async fn the_etcd_stack_goes_first_keeps_its_bucket_and_listed_stacks_are_deleted() {
    let mut rig = Rig::workers(1, 1, &[]).await;
    let etcd = "Resources: {Backups: {Type: AWS::S3::Bucket, Properties: {BucketName: one}}}\nOutputs: {Files: {Value: '{{ .Values.S3GeneratedFilesPath }}'}}";
    let files = [
        ("cluster/etcd/stack.yaml", etcd),
        ("cluster/etcd/files.yaml", "files: [{path: /key, data: aGk=, permissions: 0400, encrypted: true}]"),
        ("cluster/cf-manifests/extra.yaml", "Metadata: {StackName: extra}\nResources: {Key: {Type: AWS::KMS::Key}}"),
    ];
    rig.options.manage_etcd = true;
    let commit = rig
        .fleet
        .repository
        .commit("main", |channel| channel.extend(files.map(|(path, text)| (path.into(), text.into()))));
    rig.restart().await;
    rig.reach(&commit).await;
    assert!(
        rig.times("put test/etcd/") < rig.times("create etcd-cluster-etcd")
            && rig.times("create etcd-cluster-etcd") < rig.times("create extra")
    );
    assert!(rig.world.look(|state| state.aws.outputs("etcd-cluster-etcd")["Files"].ends_with(".userdata")));

    let commit = rig.fleet.repository.commit("main", |channel| {
        channel.remove("cluster/cf-manifests/extra.yaml");
        channel.insert(
            "cluster/cf-manifests/cf-deletions.yaml".into(),
            "pre_apply: [{stackName: absent}]\npost_apply: [{stackName: extra}]".into(),
        );
    });
    rig.reach(&commit).await;
    assert!(rig.world.look(|state| state.aws.stack("extra").is_err()) && rig.times("put ").len() == 1);
    edit(&rig, "cluster/etcd/stack.yaml", "BucketName: one", "BucketName: two");
    assert!(rig.failure("test").await.contains("it would replace Backups"));
}

#[tokio::test(start_paused = true)]
async fn a_fact_that_is_missing_is_an_error_only_where_it_is_used() {
    let rig = Rig::workers(1, 1, &[]).await;
    rig.reach(&edit(
        &rig,
        SETTINGS,
        "\ndata:",
        "\n{{ if false }}{{ .Values.load_balancer_certificate }}{{ end }}\ndata:",
    ))
    .await;
    edit(&rig, SETTINGS, "if false", "if true");
    assert!(rig.failure("test").await.contains("no issued certificate"));
}
