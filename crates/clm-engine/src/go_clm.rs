//! What serves only the fleets that come from Zalando's Go cluster-lifecycle-manager.

use clm_core::cluster::Cluster;
use clm_core::settings::Strategy;
use jiff::Timestamp;
use serde_json::{Value, json};

/// The Go CLM leaves the replacing of nodes to a controller inside the cluster.
pub fn default_strategy(cluster: &Cluster) -> Strategy {
    if cluster.provider.starts_with("zalando-") { Strategy::Clc } else { Strategy::Rolling }
}

/// Zalando's admission controller lets a namespace be deleted only after this patch.
pub fn consent_to_deletion(namespace: &str, now: Timestamp) -> Value {
    let today = now.strftime("%F").to_string();
    json!({"metadata": {"annotations": {"zalando.org/delete-date": today, "zalando.org/delete-namespace": namespace}}})
}
