//! `clm import`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clm_core::environment;
use clm_core::yaml::suggestion;
use serde_json::Value;

use crate::output;

const HEADER: &str =
    "# Check each environment: test goes first. A cluster whose name does not say that it is for tests is production.";

#[derive(clap::Args)]
pub struct Args {
    /// The kubeconfig to read [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Import only this context; repeatable [default: all]
    #[arg(long, value_name = "NAME")]
    context: Vec<String>,
    /// Give each cluster one pool of all its Linux hosts, with this profile
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The branch that the clusters follow
    #[arg(long, value_name = "BRANCH", default_value = "main")]
    channel: String,
}

/// A JSON string is one in YAML too, whatever its text.
fn quoted(text: &str) -> Value {
    text.into()
}

impl Args {
    fn entry(&self, context: &str) -> String {
        let mut lines = vec![
            format!("  - id: {}", quoted(context)),
            "    provider: kubernetes".to_owned(),
            format!("    channel: {}", quoted(&self.channel)),
            format!("    environment: {}", environment::guess(context)),
            "    lifecycle_status: ready".to_owned(),
        ];
        if let Some(profile) = &self.profile {
            lines.push(format!("    node_pools:\n      - name: hosts\n        profile: {}", quoted(profile)));
            lines.push("        config_items: {node_selector: kubernetes.io/os=linux}".to_owned());
        }
        lines.join("\n")
    }
}

pub fn run(args: Args) -> Result<()> {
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
                entries.push(args.entry(name));
            }
        }
    }
    ensure!(!entries.is_empty(), "the kubeconfig has no context to import");
    let end = "# Keep this line last. It shows that the file is whole.\n...";
    output::print(format_args!("{HEADER}\nclusters:\n{}\n{end}", entries.join("\n")));
    Ok(())
}
