//! Versions, against what the Go CLM computes.

use clm_core::cluster::Cluster;
use clm_core::version::Version;

#[test]
fn every_vector_gives_the_go_clms_version() {
    let vectors: Vec<serde_json::Value> = serde_json::from_str(include_str!("data/version-vectors.json")).unwrap();
    assert_eq!(vectors.len(), 14);
    for vector in vectors {
        let file = serde_json::json!({"clusters": [vector["cluster"]]}).to_string();
        let cluster: Cluster =
            clm_core::registry::parse_file("vector", file.as_bytes()).unwrap().entries.remove(0).cluster;
        assert_eq!(
            Version::of(&cluster, vector["channel_version"].as_str().unwrap()).to_string(),
            vector["version"],
            "{}",
            vector["name"]
        );
    }
}
