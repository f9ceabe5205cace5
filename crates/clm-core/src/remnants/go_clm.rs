//! How the clusters that the Go CLM made mark their DNS records.

use crate::cluster::Cluster;

/// The owner id and the prefix of external-dns's TXT records. `None` for any other cluster.
pub fn dns_ownership(cluster: &Cluster) -> Option<(String, &'static str)> {
    let owner = format!("{}:{}", cluster.region, cluster.local_id);
    cluster.provider.starts_with("zalando-").then_some((owner, "_external-dns."))
}
