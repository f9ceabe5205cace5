//! An EKS cluster that others have made.

use clm_sim::aws::Account;
use clm_sim::aws::eks::Addon;

pub const ROLE: &str = "arn:aws:iam::111111111111:role/cni";

/// It is named `shop-dev`, and is at 1.33. Its add-on `old-agent` has no version for 1.34.
pub fn build_as_terraform_would(account: &mut Account) {
    account.addon_versions = vec![
        ("coredns", "v1.11.4-eksbuild.2", 32..=33),
        ("coredns", "v1.12.1-eksbuild.2", 33..=34),
        ("kube-proxy", "v1.33.0-eksbuild.2", 33..=35),
        ("kube-proxy", "v1.34.0-eksbuild.2", 34..=35),
        ("vpc-cni", "v1.19.5-eksbuild.1", 32..=35),
        ("vpc-cni", "v1.20.1-eksbuild.1", 32..=35),
        ("old-agent", "v1.0.0-eksbuild.1", 32..=33),
    ];
    account.add_node_group("shop-dev", "main_2026", 33, 2, None);
    account.add_group("shop-dev", "theirs", ("clm/pool", "own"), "ami-first", 1);
    account.add_group("shop-dev", "untagged", ("team", "x"), "ami-first", 0);
    let cluster = account.eks_clusters.entry("shop-dev".to_owned()).or_default();
    cluster.minor = 33;
    for (name, version, _) in account.addon_versions.iter().rev() {
        let (role, configuration) = (Some(ROLE.to_owned()), Some("{}".to_owned()));
        let addon = Addon { version: (*version).to_owned(), role, configuration, has_failed_update: false };
        cluster.addons.insert((*name).to_owned(), addon);
    }
}
