//! A registry or policy file that is caught half written.
#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::time::{Duration, SystemTime};

use clm_engine::ports::{PolicySource, Registry};
use clm_sources::{FileRegistry, WatchedPolicy};

/// With a time that does not give the writing away.
fn write(path: &Path, text: &str) {
    std::fs::write(path, text).unwrap();
    std::fs::File::options().write(true).open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

#[tokio::test]
async fn a_file_must_keep_its_ending() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let registry = FileRegistry::new(file.path().to_owned());
    for (text, may_be_cut) in [
        ("clusters:\n- id: a", Some(true)),
        ("clusters:\n- id: ab\n", Some(true)),
        ("clusters:\n- id: a", None),
        (r#"{"clusters": [{"id": "a"}]}"#, Some(false)),
        ("clusters:\n- id: a\n- id: b\n...\n# end\n", Some(false)),
        ("clusters:\n- id: a\n", None),
        ("clusters:\n- id: a\n...", Some(false)),
    ] {
        write(file.path(), text);
        let listed = registry.list().await;
        assert_eq!(listed.as_ref().ok().map(|listing| listing.may_be_cut), may_be_cut, "{text}");
        assert!(listed.err().is_none_or(|error| error.message.contains("may be cut off")), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_counts_once_two_readings_agree() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let registry = FileRegistry::new(file.path().to_owned());
    write(file.path(), "clusters: []\n");
    registry.list().await.unwrap();
    write(file.path(), "clusters:\n- id: a\n");
    let finish = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        write(file.path(), "clusters:\n- id: a\n- id: b\n");
    };
    let (listed, ()) = tokio::join!(registry.list(), finish);
    assert!(listed.unwrap_err().message.contains("is being written to"));
    assert_eq!(registry.list().await.unwrap().entries.len(), 2);
}

#[tokio::test]
async fn a_policy_that_is_cut_off_before_its_freezes_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let policy = WatchedPolicy::new(file.path().to_owned());
    let (stages, freezes) =
        ("stages: [{name: a, match: {}}]\n", "freezes: [{name: a, from: 2027-01-01, until: 2027-01-02}]\n");
    write(file.path(), &format!("{stages}{freezes}...\n"));
    assert_eq!(policy.policy().await.unwrap().freezes.len(), 1);
    write(file.path(), stages);
    assert!(policy.policy().await.unwrap_err().message.contains("may be cut off"));
    write(file.path(), &format!("{stages}...\n"));
    assert_eq!(policy.policy().await.unwrap().freezes.len(), 0);
}
