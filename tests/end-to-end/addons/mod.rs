//! Add-ons, with the real `helm`, `kustomize` and `sops`, on a real API server.
//!
//! The cases of a test share one control plane. Each has a channel of its own, and ends with an empty plan.

mod charts;
mod drift;
mod secrets;
mod sources;

use anyhow::{Context, Result, ensure};
use clm_lab::programs::{attempt, fail, run};
use clm_lab::{ControlPlane, Lab};
use serde_json::Value;

use crate::CLM;

struct Case(Lab);

/// A ConfigMap, as one line of YAML.
fn map(name: &str, data: &str) -> String {
    format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name} }}, data: {{ {data} }} }}\n")
}

impl Case {
    async fn start() -> Result<Self> {
        let case = Self(crate::manifests::lab().await?);
        case.kubectl("create clusterrolebinding everything --clusterrole cluster-admin --group clm").await?;
        case.0.sites[0].cluster.kubelets.join("node", "", "default").await?;
        Ok(case)
    }

    fn plane(&self) -> &ControlPlane {
        &self.0.sites[0].cluster.plane
    }

    async fn kubectl(&self, arguments: &str) -> Result<String> {
        self.plane().kubectl(arguments).await
    }

    /// A field of an object, by its JSON path.
    async fn field(&self, object: &str, path: &str) -> Result<String> {
        self.kubectl(&format!("get {object} -o jsonpath={{{path}}}")).await
    }

    async fn has(&self, object: &str) -> Result<bool> {
        Ok(!self.kubectl(&format!("get {object} --ignore-not-found -o name")).await?.is_empty())
    }

    /// Starts over with a channel that prunes, and has one component.
    async fn reset(&mut self) -> Result<()> {
        self.0.repository.files.clear();
        self.0.repository.git("rm -r --force --quiet --ignore-unmatch .").await?;
        self.write("cluster/channel.yaml", "prune: true");
        self.write("cluster/manifests/base/base.yaml", map("base", ""));
        Ok(())
    }

    fn write(&mut self, path: &str, text: impl ToString) {
        self.0.repository.write(path, text);
    }

    fn remove(&mut self, path: &str) {
        self.0.repository.files.remove(path);
    }

    /// Gives the log.
    async fn converge(&mut self) -> Result<String> {
        self.0.repository.commit(&[]).await?;
        let first = attempt(&mut self.0.clm(CLM, "provision"), "").await?;
        ensure!(first.succeeded, "{}", first.stderr);
        let rest = run(&mut self.0.clm(CLM, "provision --dry-run"), "").await?;
        ensure!(rest == "test: would change nothing\n", "{rest}");
        Ok(first.stderr)
    }

    async fn refusal(&mut self, command: &str) -> Result<String> {
        self.0.repository.commit(&[]).await?;
        fail(&mut self.0.clm(CLM, command)).await
    }

    async fn plan(&mut self) -> Result<String> {
        self.0.repository.commit(&[]).await?;
        let outcome = attempt(&mut self.0.clm(CLM, "plan"), "").await?;
        Ok(outcome.stdout + &outcome.stderr)
    }

    async fn secret(&self, object: &str, key: &str) -> Result<String> {
        use base64::prelude::{BASE64_STANDARD, Engine};
        let secret: Value = serde_json::from_str(&self.kubectl(&format!("get secret {object} -o json")).await?)?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str().context("no such key")?)?)?)
    }
}

fn all_of(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let failures: Vec<String> = results.into_iter().filter_map(|result| Some(format!("{:#}", result.err()?))).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

#[tokio::test]
async fn charts_install_upgrade_and_leave_as_they_are_published() -> Result<()> {
    let mut case = Case::start().await?;
    all_of([
        case.hooks_run_in_order_and_only_for_a_change().await.context("hooks"),
        case.generated_passwords_stay().await.context("passwords"),
        case.dependencies_and_definitions_come_from_anywhere().await.context("dependencies"),
        case.a_release_of_helm_is_taken_over_with_nothing_recreated().await.context("takeover"),
    ])
}

#[tokio::test]
async fn overlays_files_and_secrets_are_applied_pruned_and_watched() -> Result<()> {
    let mut case = Case::start().await?;
    all_of([
        case.overlays_and_files_are_taken_as_they_are().await.context("as they are"),
        case.nothing_outside_the_source_is_read().await.context("outside"),
        case.a_custom_resource_has_to_become_healthy().await.context("health"),
        case.only_what_may_go_is_pruned().await.context("pruning"),
        case.secrets_reach_the_cluster_and_nothing_else().await.context("secrets"),
        case.drift_is_reported_and_repaired_around_other_managers().await.context("drift"),
    ])
}
