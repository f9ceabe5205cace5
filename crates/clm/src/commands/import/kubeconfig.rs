//! Registry entries for the contexts of a kubeconfig.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clm_core::environment;
use clm_core::yaml::suggestion;

use super::{Args, quoted};

/// In `user@cluster`, the user's name can only make it production.
fn environment_of(context: &str) -> &'static str {
    let cluster = if environment::is_production(context) { None } else { context.rsplit('@').next() };
    environment::guess(cluster.unwrap_or(context))
}

fn entry(args: &Args, context: &str) -> String {
    let mut lines = vec![
        format!("  - id: {}", quoted(context)),
        "    provider: kubernetes".to_owned(),
        format!("    channel: {}", quoted(&args.channel)),
        format!("    environment: {}", environment_of(context)),
        "    lifecycle_status: ready".to_owned(),
    ];
    if let Some(profile) = &args.profile {
        lines.push(format!("    node_pools:\n      - name: hosts\n        profile: {}", quoted(profile)));
        lines.push("        config_items:\n          node_selector: kubernetes.io/os=linux".to_owned());
        if ["kubeadm", "k3s"].contains(&profile.as_str()) {
            lines.push(
                "          # This profile needs the item kubernetes_version, here or in the channel's defaults."
                    .to_owned(),
            );
        }
    }
    lines.join("\n")
}

pub fn entries(args: &Args) -> Result<Vec<String>> {
    let mut contexts = clm_kube::contexts(args.kubeconfig.as_deref())?;
    for name in &args.context {
        let hint = suggestion(name, contexts.iter().map(|context| context.name.as_str()));
        ensure!(contexts.iter().any(|it| it.name == *name), "the kubeconfig has no context {name:?}{hint}");
    }
    contexts.retain(|context| args.context.is_empty() || args.context.contains(&context.name));
    let mut by_server = BTreeMap::new();
    let mut entries = Vec::new();
    for context in &contexts {
        let name = &context.name;
        let Some(server) = &context.server else {
            tracing::warn!("the context {name:?} is left out, since it has no cluster with a server");
            continue;
        };
        // Two records would upgrade the same hosts at once.
        match by_server.get(server.trim_end_matches('/')) {
            Some(first) => tracing::warn!("the context {name:?} is left out, since {first:?} has the same server"),
            None => {
                by_server.insert(server.trim_end_matches('/'), name);
                entries.push(entry(args, name));
            }
        }
    }
    ensure!(!entries.is_empty(), "the kubeconfig has no context to import");
    Ok(entries)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_users_name_does_not_make_a_cluster_a_test() {
        let found = ["dev-admin@shop", "prod-admin@shop-dev", "admin@shop-dev"].map(super::environment_of);
        assert_eq!(found, ["production", "production", "test"]);
    }
}
