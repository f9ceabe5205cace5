//! The REST registry's client, against the lab's stand-in.

use std::sync::Arc;

use clm_core::state::{Record, Transition};
use clm_core::status::Status;
use clm_engine::TokenFile;
use clm_engine::ports::{Registry, RegistryWriter};
use clm_lab::lock;
use clm_sources::RestRegistry;
use serde_json::json;

#[tokio::test]
async fn tokens_rotate_a_bad_record_stands_alone_and_a_decommission_request_survives() {
    let cluster =
        |id: &str| json!({"id": id, "provider": "kubernetes", "lifecycle_status": "requested", "config_items": null});
    let mut bad = cluster("bad");
    bad["config_items"] = json!({"password": 918273});
    let server = clm_lab::RestRegistry::start(vec![cluster("a:1"), bad, cluster("b")], "first").await.unwrap();
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "first\n").unwrap();
    let registry = RestRegistry::new(&server.url, Arc::new(TokenFile(token.path().to_owned())), false).unwrap();
    let faults: Vec<_> = registry.list().await.unwrap().entries.into_iter().map(|entry| entry.fault).collect();
    assert_eq!(faults, [None, Some("cluster bad: a value in config_items has the wrong type".to_owned()), None]);

    lock(&server.content).token = "second".into();
    assert!(registry.list().await.unwrap_err().message.contains("401"));
    std::fs::write(&token, "second").unwrap();
    lock(&server.content).clusters[2]["lifecycle_status"] = json!("decommission-requested");
    let status = Status { current_version: "x#y".into(), ..Status::default() };
    let record = Record { status, lifecycle: Some(Transition { from: "requested".into(), to: "ready".into() }) };
    for (at, id, lifecycle) in [(0, "a:1", "ready"), (2, "b", "decommission-requested")] {
        registry.write_status(&id.into(), &record).await.unwrap();
        let stored = lock(&server.content).clusters[at].clone();
        assert_eq!(
            (&stored["lifecycle_status"], &stored["status"]),
            (&json!(lifecycle), &json!({"current_version": "x#y", "problems": []}))
        );
    }
}
