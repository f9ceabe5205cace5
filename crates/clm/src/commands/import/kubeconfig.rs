//! Registry entries for the contexts of a kubeconfig.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clm_core::environment;
use clm_core::yaml::suggestion;

use super::{Args, quoted};

fn entry(args: &Args, context: &str) -> String {
    let mut lines = vec![
        format!("  - id: {}", quoted(context)),
        "    provider: kubernetes".to_owned(),
        format!("    channel: {}", quoted(&args.channel)),
        format!("    environment: {}", environment::guess(context)),
        "    lifecycle_status: ready".to_owned(),
    ];
    if let Some(profile) = &args.profile {
        lines.push(format!("    node_pools:\n      - name: hosts\n        profile: {}", quoted(profile)));
        lines.push("        config_items: {node_selector: kubernetes.io/os=linux}".to_owned());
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
    let (mut by_server, mut entries) = (BTreeMap::new(), Vec::new());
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
