//! Policies, orders and webhooks, through the command line and HTTP.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use clm_lab::programs::{fail, run};
use clm_lab::{Controller, Lab, eventually, lock};
use serde_json::{Value, json};

use crate::CLM;
use crate::offline::{clm, folder};

#[tokio::test]
async fn schedule_lists_what_goes_and_what_waits() -> Result<()> {
    let record = |id: &str, rest: &str| {
        format!(
            "- {{id: {id}, provider: kubernetes, channel: main, lifecycle_status: ready, environment: test, {rest}}}\n"
        )
    };
    let records = [
        record("p", "environment: production"),
        record("b", "config_items: {maintenance_window: 'Sun 02:30-04:00 Europe/Berlin'}"),
        record("a", "lifecycle_status: requested"),
        record("gone", "lifecycle_status: decommissioned"),
        record("stray", "environment: other"),
    ];
    let (folder, repository) = folder(&format!("clusters:\n{}", records.concat())).await?;
    let stages =
        "stages:\n- {name: test, match: {environment: test}}\n- {name: production, match: {environment: production}}\n";
    std::fs::write(folder.path().join("policy.yaml"), stages)?;
    let flags = "--config-source main:git:channel --rollout-policy policy.yaml";
    let list: Vec<Value> = serde_json::from_str(
        &run(&mut clm(&folder, &format!("schedule {flags} --at 2027-03-27T12:00:00Z --output json")), "").await?,
    )?;
    let rows: Vec<Value> =
        list.iter().map(|it| json!([it["id"], it["action"], it["waiting_for"], it["not_before"]])).collect();
    let expected = json!([
        ["a", "create", null, null],
        ["b", "update", "window", "2027-03-28T01:00:00Z"],
        ["p", "update", "stage", null],
        ["stray", "update", "unmatched", null]
    ]);
    assert_eq!(json!(rows), expected);
    assert!(
        list[0]["desired_version"].as_str().unwrap().starts_with(&repository.git("rev-parse HEAD").await?)
            && !folder.path().join("work/state").exists()
    );

    assert!(fail(&mut clm(&folder, &format!("validate {flags}"))).await?.contains("cluster stray: no stage"));
    std::fs::write(folder.path().join("policy.yaml"), format!("{stages}freeze: []"))?;
    for command in ["schedule", "validate", "controller --listen 127.0.0.1:0"] {
        assert!(
            fail(&mut clm(&folder, &format!("{command} {flags}")))
                .await?
                .contains("policy.yaml:4: a policy has no key \"freeze\"")
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_push_is_gated_announced_approved_and_rolled_back() -> Result<()> {
    let mut lab = Lab::start(&["test"], &[]).await?;
    let record = |id: &str| {
        json!({
            "id": id, "environment": id, "provider": "kubernetes", "channel": "main", "lifecycle_status": "ready",
            "config_items": {"kubeconfig_context": "test"},
        })
    };
    lab.records = vec![record("test"), record("production")];
    lab.save_registry()?;
    lab.repository.write(
        clm_sim::sample::SETTINGS,
        lab.repository.files[clm_sim::sample::SETTINGS].replace("name: settings", "name: {{ .Cluster.ID }}"),
    );
    let first = lab.repository.commit(&[]).await?;

    let (notices, listener) =
        (Arc::<Mutex<Vec<Value>>>::default(), tokio::net::TcpListener::bind("127.0.0.1:0").await?);
    let (heard, url) = (notices.clone(), format!("http://{}/", listener.local_addr()?));
    let hook = axum::Router::new()
        .fallback(move |axum::Json(notice): axum::Json<Value>| async move { lock(&heard).push(notice) });
    tokio::spawn(axum::serve(listener, hook).into_future());
    let policy = "stages:\n- {name: test, match: {environment: test}, soak: 1s, gate_interval: 300ms, gates: [{command: [test, -e, passed]}]}\n- {name: production, match: {}, approval: manual}";
    for (name, text) in [
        ("policy.yaml", policy),
        ("token", "open\n"),
        ("wrong", "shut"),
        ("secret", "It's a Secret to Everybody"),
        ("hook", &url),
    ] {
        std::fs::write(lab.path(name), text)?;
    }
    let flags = "controller --interval 1h --rollout-policy policy.yaml --api-token-file token --webhook-secret-file secret --notify-url-file hook";
    let controller = Controller::start(&mut lab.clm(CLM, flags)).await?;
    let (folder, server) = (lab.path(""), controller.url.clone());
    let remote = |arguments: &str| {
        let mut command = tokio::process::Command::new(CLM);
        command
            .current_dir(&folder)
            .env("CLM_SERVER", &server)
            .env("CLM_API_TOKEN_FILE", "token")
            .env("USER", "ops")
            .args(arguments.split(' '));
        command
    };
    let approve = async |commit: &str| {
        eventually("the notice", async || {
            Ok(lock(&notices)
                .iter()
                .any(|it| it["event"] == "approval" && it["revision"] == commit && it["text"].is_string()))
        })
        .await?;
        run(&mut remote(&format!("approve {} --reason ok", &commit[..7])), "").await?;
        eventually("the end", async || {
            Ok(lock(&notices).iter().any(|it| it["event"] == "finished" && it["revision"] == commit))
        })
        .await
    };
    controller
        .until("production", |cluster| {
            cluster["waiting"]["detail"].as_str().is_some_and(|detail| detail.contains("the command"))
        })
        .await?;
    std::fs::write(lab.path("passed"), "")?;
    approve(&first).await?;

    // The signature is the example in GitHub's documentation.
    let second = lab.repository.commit(&[("release", "v2")]).await?;
    let post = async |header: &str, value: &str| {
        reqwest::Client::new()
            .post(format!("{server}/api/v1/webhook"))
            .header(header, value)
            .body("Hello, World!")
            .send()
            .await
            .map(|it| it.status().as_u16())
    };
    assert_eq!((post("x-hub-signature-256", "sha256=00").await?, post("x-gitlab-token", "guess").await?), (401, 401));
    assert_eq!(
        post("x-hub-signature-256", "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17").await?,
        202
    );
    assert_eq!(post("x-gitlab-token", "It's a Secret to Everybody").await?, 202);
    approve(&second).await?;

    assert!(
        fail(&mut remote("rollback --stage production --reason errors --api-token-file wrong"))
            .await?
            .contains("token is missing or wrong")
    );
    run(&mut remote("rollback --stage production --reason errors"), "").await?;
    controller
        .until("production", |cluster| {
            cluster["status"]["current_version"].as_str().is_some_and(|version| version.starts_with(&first))
        })
        .await?;
    assert_eq!(
        lab.sites[0]
            .cluster
            .plane
            .kubectl("get configmaps test production -o jsonpath={.items[*].data.release}")
            .await?,
        "v2 v1"
    );
    assert!(run(&mut remote("status"), "").await?.contains(&format!("ops rolled back {}", &second[..12])));

    let tokenless = Controller::start(&mut lab.clm(CLM, "controller --state-dir other --include none")).await?;
    assert!(
        fail(&mut remote(&format!("halt {second} --reason x --server {}", tokenless.url)))
            .await?
            .contains("without --api-token-file")
    );
    Ok(())
}
