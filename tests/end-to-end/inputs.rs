//! Registry, policy and channel files as people save them, and as they get them wrong.

use std::os::unix::fs::symlink;

use anyhow::Result;
use clm_lab::Controller;
use clm_lab::programs::{attempt, fail, run};
use clm_sim::sample;
use serde_json::Value;
use tempfile::TempDir;

use crate::offline::{clm, folder};

pub const REGISTRY: &str = "clusters.yaml";
pub const POLICY: &str = "policy.yaml";
pub const DEFAULTS: &str = "channel/cluster/config-defaults.yaml";
pub const RULES: &str = "channel/cluster/channel.yaml";
pub const MANIFEST: &str = "channel/cluster/manifests/a/a.yaml";
pub const DELETIONS: &str = "channel/cluster/manifests/deletions.yaml";
pub const STACK: &str = "channel/cluster/cf-manifests/a.yaml";
const STACK_DELETIONS: &str = "channel/cluster/cf-manifests/cf-deletions.yaml";

pub const VALIDATE: &str = "validate --directory channel --rollout-policy policy.yaml";
pub const VALIDATE_GIT: &str = "validate --config-source main:git:channel";
const SCHEDULE: &str = "schedule --directory channel --rollout-policy policy.yaml --output json";

pub const CONFIG_MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";
const STAGES: &str = "stages:\n  - name: all\n    match: {}\n";
pub const CLUSTERS: &str = "clusters:
  - id: one
    local_id: one
    provider: aws
    region: eu-central-1
    channel: main
    infrastructure_account: aws:012345678901
    lifecycle_status: ready
    config_items: {release: 1.10, office: Zürich}
    node_pools:
      - name: workers
        profile: worker
        instance_types: [m7i.large]
        min_size: 1
        max_size: 10
";

pub fn write(folder: &TempDir, path: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
    let path = folder.path().join(path);
    path.parent().map(std::fs::create_dir_all).transpose()?;
    Ok(std::fs::write(path, bytes)?)
}

/// A registry, a policy and a channel that are in order, but for one file.
pub async fn with_file(path: &str, bytes: impl AsRef<[u8]>) -> Result<TempDir> {
    let (folder, _) = folder(CLUSTERS).await?;
    write(&folder, POLICY, STAGES)?;
    write(&folder, path, bytes).map(|()| folder)
}

/// Each row has a file, its text, and words that `clm validate` must say of it.
async fn assert_reports(succeeds: bool, rows: &[(&str, String, &str)]) -> Result<()> {
    let mut misses = Vec::new();
    for (path, text, words) in rows {
        let outcome = attempt(&mut clm(&with_file(path, text).await?, VALIDATE), "").await?;
        let report = outcome.stdout + &outcome.stderr;
        if outcome.succeeded != succeeds || !report.contains(words) {
            misses.push(format!("{path}: wanted {words:?} in: {report}"));
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
    Ok(())
}

/// One file of each kind, with values that YAML would take for numbers and switches.
fn every_kind() -> Vec<(&'static str, String)> {
    let defaults = &sample::channel()[sample::DEFAULTS];
    let items = "# {{ range $key, $value := .Cluster.ConfigItems }}{{ $key }}={{ printf \"%q\" $value }} {{ end }}\n";
    let hash = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: b}\ndata: {a: '{{ manifestHash \"a.yaml\" }}'}\n";
    vec![
        (REGISTRY, CLUSTERS.to_owned()),
        (POLICY, "stages:\n  - name: no\n    match: {config_items: {release: 1.10, office: Zürich}}\n".to_owned()),
        (DEFAULTS, format!("{defaults}account: 012345678901\ncountry: no\nlines: |\n  x\n  y\nversion: 1.10\n")),
        (RULES, "milestone: 1.10\ndeprecated_items:\n  release: no\n".to_owned()),
        (MANIFEST, format!("{CONFIG_MAP}{items}")),
        ("channel/cluster/manifests/a/b.yaml", hash.to_owned()),
        (DELETIONS, "pre_apply:\n  - {kind: Pod, name: 012345678901, namespace: no}\n".to_owned()),
        (STACK, "Metadata:\n  StackName: no\n  Tags: {version: 1.10}\nResources: {A: {Type: b}}\n".to_owned()),
        (STACK_DELETIONS, "post_apply:\n  - stackName: off\n".to_owned()),
        ("channel/cluster/node-pools/worker/userdata.yaml", "#!/bin/sh\necho Zürich\n".to_owned()),
    ]
}

type Form = fn(&str) -> Vec<u8>;

#[derive(Debug, PartialEq)]
struct Reading {
    report: String,
    /// The hash of the cluster's record.
    hash: String,
    rendered: Vec<(String, String)>,
}

async fn read_as(form: Form) -> Result<Reading> {
    let (folder, _) = folder("").await?;
    every_kind().iter().try_for_each(|(path, text)| write(&folder, path, form(text)))?;
    let report = run(&mut clm(&folder, VALIDATE), "").await?;
    let schedule: Value = serde_json::from_str(&run(&mut clm(&folder, SCHEDULE), "").await?)?;
    let hash = schedule[0]["desired_version"].as_str().unwrap().split_once('#').unwrap().1.to_owned();
    let listing =
        run(&mut clm(&folder, "render --directory channel --cluster one --out out --output json"), "").await?;
    let names: Vec<String> = serde_json::from_value(serde_json::from_str::<Value>(&listing)?["files"].take())?;
    let out = folder.path().join("out");
    let rendered = names.iter().map(|name| (name.clone(), std::fs::read_to_string(out.join(name)).unwrap())).collect();
    Ok(Reading { report, hash, rendered })
}

fn plain(text: &str) -> Vec<u8> {
    text.as_bytes().to_vec()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

#[tokio::test]
async fn unquoted_values_keep_their_spelling_in_every_encoding() -> Result<()> {
    let expected = read_as(plain).await?;
    assert!(expected.report.contains("release, which is deprecated: no"), "{}", expected.report);
    let (_, items) = expected.rendered.iter().find(|(name, _)| MANIFEST.ends_with(name.as_str())).unwrap();
    for item in [r#"account="012345678901""#, r#"country="no""#, r#"release="1.10""#, r#"version="1.10""#] {
        assert!(items.contains(item), "{item} in {items}");
    }
    let forms: [(&str, Form); 5] = [
        ("UTF-8 with a BOM", |text| format!("\u{feff}{text}").into_bytes()),
        ("UTF-16LE", |text| utf16(text, u16::to_le_bytes)),
        ("UTF-16BE", |text| utf16(text, u16::to_be_bytes)),
        ("UTF-16LE without a BOM", |text| utf16(text, u16::to_le_bytes).split_off(2)),
        ("UTF-16BE without a BOM", |text| utf16(text, u16::to_be_bytes).split_off(2)),
    ];
    for (name, form) in forms {
        assert_eq!(read_as(form).await?, expected, "{name}");
    }
    Ok(())
}

/// Other bytes in user data would replace every node, and another `manifestHash` would restart pods.
#[tokio::test]
async fn windows_line_ends_render_to_the_same_bytes() -> Result<()> {
    let expected = read_as(plain).await?;
    assert_eq!(read_as(|text| text.replace('\n', "\r\n").into_bytes()).await?, expected);
    assert_eq!(read_as(|text| utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes)).await?, expected);
    Ok(())
}

#[tokio::test]
async fn document_markers_change_no_meaning() -> Result<()> {
    let expected = read_as(plain).await?;
    let forms: [Form; 3] = [
        |text| format!("---\n{text}...\n").into_bytes(),
        |text| format!("%YAML 1.1\n---\n{text}").into_bytes(),
        |text| format!("# head\n---\n---\n{text}---\n# foot\n").into_bytes(),
    ];
    for form in forms {
        let Reading { report, hash, .. } = read_as(form).await?;
        assert_eq!((&report, &hash), (&expected.report, &expected.hash));
    }
    Ok(())
}

#[tokio::test]
async fn anchors_and_merge_keys_mean_what_they_stand_for() -> Result<()> {
    let merged = "usual: &usual {provider: aws, region: eu-west-1, channel: main, lifecycle_status: ready}
small: &small {profile: worker, instance_types: [m7i.large], min_size: 1, max_size: 2}
items: &items {release: 1.10, office: Zürich}
clusters:
  - id: &id one
    local_id: *id
    region: eu-central-1
    <<: *usual
    infrastructure_account: aws:012345678901
    config_items: *items
    node_pools: [{<<: [{max_size: 10}, *small], name: workers}]
";
    let expected = run(&mut clm(&with_file(REGISTRY, CLUSTERS).await?, SCHEDULE), "").await?;
    let folder = with_file(REGISTRY, merged).await?;
    write(&folder, POLICY, "stages:\n  - &a {name: all, match: {}}\n  - {<<: *a, name: rest}\n")?;
    assert_eq!(run(&mut clm(&folder, SCHEDULE), "").await?, expected);
    let rows = [
        (POLICY, "x-a: &a {name: all}\n.b: &b {match: {}}\nstages: [{<<: [*a, *b]}]".to_owned(), "checked 1"),
        (RULES, "removed_items: &a {x: y}\ndeprecated_items: {<<: *a, release: old}".to_owned(), "deprecated: old"),
        (DELETIONS, "pre_apply: [&a {kind: Pod, name: a}]\npost_apply: [{<<: *a, name: b}]".to_owned(), "checked 1"),
        (MANIFEST, "<<: {apiVersion: v1, kind: &a Secret}\nmetadata: {name: *a}".to_owned(), "checked 1"),
    ];
    assert_reports(true, &rows).await
}

#[tokio::test]
async fn a_key_that_overrides_a_merged_one_is_not_given_twice() -> Result<()> {
    let folder = with_file(REGISTRY, CLUSTERS.replace("{release:", "{<<: {release: 1.9}, release:")).await?;
    assert_eq!(run(&mut clm(&folder, VALIDATE), "").await?, "checked 1 cluster\n");
    Ok(())
}

#[tokio::test]
async fn any_number_of_lines_can_be_commented_out() -> Result<()> {
    let after = |text: &str, key: &str| text.replacen(key, &format!("{key}{}", "#  - old\n".repeat(500)), 1);
    let rows = [
        (REGISTRY, after(CLUSTERS, "clusters:\n")),
        (REGISTRY, after(CLUSTERS, "node_pools:\n")),
        (POLICY, after(STAGES, "stages:\n")),
        (MANIFEST, after(&format!("{CONFIG_MAP}data:\n  a: b\n"), "data:\n")),
        (DELETIONS, after("pre_apply:\npost_apply:\n", "pre_apply:\n")),
    ];
    assert_reports(true, &rows.map(|(path, text)| (path, text, "checked 1 cluster"))).await
}

#[tokio::test]
async fn a_fault_names_its_place() -> Result<()> {
    let edit = |from: &str, to: &str| CLUSTERS.replace(from, to);
    let rows = [
        (
            REGISTRY,
            CLUSTERS.to_owned() + &edit("clusters:\n", ""),
            ":16: the id \"one\" is also used at clusters.yaml:2",
        ),
        (REGISTRY, edit("min_size: 1", "min_size: 11"), ":11: node pool \"workers\": min_size 11 is not between"),
        (REGISTRY, edit("profile: worker", "profile: wroker"), "which the channel lacks; did you mean \"worker\"?"),
        (REGISTRY, edit("profile: worker", "profile: none"), "at clusters.yaml:12, node pool workers has the profile"),
        (REGISTRY, edit("max_size: 10", "max_size: ten"), "clusters.yaml:15: max_size: a whole number is needed"),
        (REGISTRY, edit("1.10", "[1.10]"), "clusters.yaml:9: release: a single value is needed"),
        (REGISTRY, format!("{CLUSTERS}---\n{CLUSTERS}"), "clusters.yaml:17: a second document"),
        (REGISTRY, edit("    node_pools", "\0\0\0    node_pools"), "clusters.yaml:10: "),
        (
            POLICY,
            format!("{STAGES}    saok: 1h\n"),
            "policy.yaml:4: a stage has no key \"saok\"; did you mean \"soak\"",
        ),
        (STACK, "Resources:\n  A: &a {Type: b}\n  B: *a".to_owned(), "a.yaml:3: CloudFormation takes no aliases"),
        (STACK, "Resources:\n  A: {<<: {Type: b}}".to_owned(), "a.yaml:2: CloudFormation takes no aliases"),
        (DEFAULTS, "a: b\nc: [d]\n".to_owned(), "config-defaults.yaml:2: "),
        (RULES, "\nmilestne: a\n".to_owned(), "channel.yaml:2: "),
        (DELETIONS, "pre_apply:\n  - {kind: Pod, name: a, namspace: b}\n".to_owned(), "deletions.yaml:2: "),
        (MANIFEST, CONFIG_MAP.replace("apiVersion", "apiversion"), "a/a.yaml:1: the object has no apiVersion"),
        (
            STACK,
            "Metadata: {Stackname: a}\nResources: {A: {Type: b}}".to_owned(),
            "a.yaml: it needs Metadata.StackName",
        ),
    ];
    assert_reports(false, &rows).await?;
    let unknown = with_file(REGISTRY, edit("channel: main", "channel: mian")).await?;
    let report = fail(&mut clm(&unknown, VALIDATE_GIT)).await?;
    assert!(report.contains("cluster one: clusters.yaml:6: ") && report.contains("mian"), "{report}");
    let latin = with_file(REGISTRY, b"clusters:\n  - id: Z\xfcrich\n").await?;
    assert!(fail(&mut clm(&latin, VALIDATE)).await?.contains("clusters.yaml:2: this is not UTF-8"));
    Ok(())
}

#[tokio::test]
async fn a_misspelt_key_comes_with_the_nearest_right_one() -> Result<()> {
    let rows = [
        (REGISTRY, CLUSTERS.replace("clusters:", "cluster:"), "did you mean \"clusters\""),
        (RULES, "milestne: a".to_owned(), "did you mean \"milestone\""),
        (DELETIONS, "pre_aply: []".to_owned(), "did you mean \"pre_apply\""),
        (DELETIONS, "pre_apply: [{kind: Pod, name: a, namspace: b}]".to_owned(), "did you mean \"namespace\""),
        (STACK_DELETIONS, "pre_apply: [{stackname: a}]".to_owned(), "did you mean \"stackName\""),
        ("channel/cluster/node-pools/worker/files.yaml", "Files: []".to_owned(), "did you mean \"files\""),
    ];
    assert_reports(false, &rows).await?;
    let defaults = format!("{}drain_timeot: 1h\n", sample::channel()[sample::DEFAULTS]);
    let warnings = [
        (DEFAULTS, defaults, "config-defaults.yaml: the config item \"drain_timeot\" means nothing to clm"),
        (REGISTRY, CLUSTERS.replace("office", "drain_forse"), "did you mean \"drain_force\""),
        (REGISTRY, format!("{CLUSTERS}        discount_strategy: Spot\n"), "did you mean \"spot\""),
        (REGISTRY, format!("{CLUSTERS}Clusters: [{{id: two}}]\n"), "did you mean \"clusters\""),
        (REGISTRY, format!("{CLUSTERS}        config_items: {{cluster_update_block: x}}\n"), "does nothing in a pool"),
        ("channel/cluster/manifest/a/a.yaml", CONFIG_MAP.to_owned(), "cluster/manifest: it is ignored; did you mean"),
        ("channel/cluster/config-default.yaml", String::new(), "did you mean \"config-defaults.yaml\""),
        ("channel/cluster/manifests/deletions.yml", String::new(), "did you mean \"deletions.yaml\""),
        ("channel/cluster/manifests/map.yaml", CONFIG_MAP.to_owned(), "manifests/map.yaml: it is ignored"),
    ];
    assert_reports(true, &warnings).await
}

#[tokio::test]
async fn a_slip_that_would_lose_clusters_pools_or_a_guard_is_an_error() -> Result<()> {
    let freeze = "freezes: [{name: a, from: 2027-01-01, until: 2027-01-02}]\n";
    let rows = [
        (REGISTRY, CLUSTERS.to_owned() + &CLUSTERS.replace("one", "two"), "\"clusters\" is given twice"),
        (REGISTRY, CLUSTERS.replace("node_pools", "node_pool"), "did you mean \"node_pools\""),
        (REGISTRY, CLUSTERS.replace("config_items", "config_item"), "did you mean \"config_items\""),
        (POLICY, format!("{STAGES}    approval: manual\n    approval: auto\n"), "\"approval\" is given twice"),
        (POLICY, format!("{STAGES}{freeze}freezes: []\n"), "\"freezes\" is given twice"),
        (REGISTRY, format!("{CLUSTERS}    node_pools: []\n"), "\"node_pools\" is given twice"),
        (REGISTRY, CLUSTERS.replace("    node_pools", "node_pools"), ":10: the key \"node_pools\" is outside any"),
        (REGISTRY, CLUSTERS.replace("node_pools", "pools"), "did you mean \"node_pools\""),
        (REGISTRY, format!("{CLUSTERS}        name: other\n"), ":16: the key \"name\" is given twice; is a dash"),
        (REGISTRY, format!("{CLUSTERS}    id: two\n"), ":16: the key \"id\" is given twice; is a dash"),
        (REGISTRY, format!("{CLUSTERS}cluster_update_block: x\n"), "is outside any cluster"),
        (REGISTRY, format!("{CLUSTERS}    cluster_update_block: x\n"), "belongs in the cluster's config_items"),
        (REGISTRY, format!("{CLUSTERS}    cluster_update_blok: x\n"), "\"cluster_update_block\" belongs in"),
        (
            REGISTRY,
            CLUSTERS.replace("config_items: {", "config_items:\n    a: {"),
            ":10: config_items is empty; indent",
        ),
        (REGISTRY, CLUSTERS.replace("config_items: {", "settings: {cluster_update_block: x, "), "\"config_items\"?"),
        (DELETIONS, "pre_apply: []\npre_apply: []".to_owned(), "\"pre_apply\" is given twice"),
        (STACK_DELETIONS, "post_apply: []\npost_apply: []".to_owned(), "\"post_apply\" is given twice"),
    ];
    assert_reports(false, &rows).await
}

#[tokio::test]
async fn a_registry_that_is_cut_off_within_a_size_starts_no_update() -> Result<()> {
    let whole = format!("{}    config_items: {{cluster_update_block: x}}\n", CLUSTERS.replace("config_items", "#"));
    let folder = with_file(REGISTRY, &whole).await?;
    let controller = Controller::start(&mut clm(&folder, "controller --directory channel --interval 1s")).await?;
    controller.until("one", |cluster| cluster["waiting"]["reason"] == "blocked").await?;
    write(&folder, REGISTRY, &whole[..whole.find("max_size: 10").unwrap() + "max_size: 1".len()])?;
    clm_lab::eventually("the controller to refuse the file", async || {
        let status = controller.json("/api/v1/status").await?;
        Ok(status["problems"]["registry"].as_str().is_some_and(|problem| problem.contains("may be cut off")))
    })
    .await?;
    let cluster = controller.cluster("one").await?;
    assert!(["blocked", "registry"].iter().any(|reason| cluster["waiting"]["reason"] == *reason), "{cluster}");
    Ok(())
}

#[tokio::test]
async fn no_link_or_path_leads_out_of_the_channel() -> Result<()> {
    let links = [
        (MANIFEST, "../../../../outside/a.yaml"),
        (DEFAULTS, "../../outside/a.yaml"),
        (RULES, "../../outside/a.yaml"),
        ("channel/cluster/cf-manifests", "../../outside"),
    ];
    for (path, relative) in links {
        for is_absolute in [false, true] {
            let (folder, repository) = folder(CLUSTERS).await?;
            write(&folder, "outside/a.yaml", CONFIG_MAP)?;
            let link = folder.path().join(path);
            std::fs::create_dir_all(link.parent().unwrap())?;
            std::fs::remove_file(&link).ok();
            let absolute = folder.path().join(relative.trim_start_matches("../"));
            symlink(if is_absolute { absolute } else { relative.into() }, &link)?;
            repository.git("add --all").await?;
            repository.git("commit --message link").await?;
            for arguments in ["validate --directory channel", VALIDATE_GIT] {
                let report = fail(&mut clm(&folder, arguments)).await?;
                assert!(report.contains("it leads outside the channel"), "{path}, {arguments}: {report}");
            }
        }
    }
    let rows = [
        (REGISTRY, CLUSTERS.replace("profile: worker", "profile: ../node-pools/worker"), "which the channel lacks"),
        (REGISTRY, CLUSTERS.replace("name: workers", "name: ../../a"), "only letters, digits and hyphens"),
        (MANIFEST, "{{ manifestHash \"../web/settings.yaml\" }}".to_owned(), "this component has no file"),
    ];
    assert_reports(false, &rows).await
}

/// A checkout's git configuration can hold the token that it was cloned with.
#[tokio::test]
async fn a_link_cannot_read_the_git_directory_of_a_checkout() -> Result<()> {
    let (folder, _) = folder(CLUSTERS).await?;
    symlink("../../../.git/config", folder.path().join("channel/cluster/manifests/web/git.yaml"))?;
    let report = fail(&mut clm(&folder, "render --directory channel --cluster one --out out")).await?;
    assert!(!folder.path().join("out/cluster/manifests/web/git.yaml").exists(), "{report}");
    Ok(())
}

/// The cluster with that channel waits, and the one beside it goes on.
async fn assert_unknown_channels(names: &[&str]) -> Result<()> {
    let (folder, _) = folder("").await?;
    let ran = folder.path().join("ran");
    for name in names {
        let channel = format!("channel: '{}'", name.replace("FILE", ran.to_str().unwrap()));
        let other = CLUSTERS.replace("clusters:\n", "").replace("one", "two");
        write(&folder, REGISTRY, CLUSTERS.replace("channel: main", &channel) + &other)?;
        let report = run(&mut clm(&folder, "schedule --config-source main:git:channel"), "").await?;
        let says = |id: &str, words: &str| report.lines().any(|line| line.starts_with(id) && line.contains(words));
        assert!(says("one", "has no branch, tag or commit") && says("two", "goes now"), "{name}: {report}");
        assert!(!ran.exists(), "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn a_channel_is_never_an_option_or_a_shell_word() -> Result<()> {
    assert_unknown_channels(&["mian", "--upload-pack=touch FILE", "--output=FILE", "$(>FILE)", "`>FILE`", "main>FILE"])
        .await
}

#[tokio::test]
async fn a_channel_is_a_name_and_no_expression_of_git() -> Result<()> {
    assert_unknown_channels(&["main@{upstream}", "main^@", "main^{/change}", "FETCH_HEAD"]).await
}

#[tokio::test]
async fn a_stored_state_of_format_1_opens_and_a_newer_one_is_refused() -> Result<()> {
    let stored = include_str!("../../crates/clm-core/tests/data/state-format-1.json");
    let folder = with_file("state/state.json", stored).await?;
    let command = || clm(&folder, "schedule --directory channel --state-dir state");
    run(&mut command(), "").await?;
    write(&folder, "state/state.json", r#"{"format": 1000, "lanes": "of another shape"}"#)?;
    assert!(fail(&mut command()).await?.contains("it has format 1000"));
    Ok(())
}
