//! Drift, under a running controller.

use anyhow::{Result, ensure};
use clm_lab::{Controller, eventually, workloads};
use serde_json::{Value, json};

use super::{Case, map};
use crate::CLM;
use crate::halts::paste;

/// Each object that the status names, with its state. What earlier cases have left behind is not among them.
fn drift(cluster: &Value) -> Vec<String> {
    let objects =
        cluster["drift"]["objects"].as_array().into_iter().flatten().filter(|it| it["state"] != "left_behind");
    objects.map(|it| format!("{} {}", it["object"], it["state"]).replace('"', "")).collect()
}

impl Case {
    pub async fn drift_is_reported_and_repaired_around_other_managers(&mut self) -> Result<()> {
        self.reset().await?;
        let web = workloads::app("Deployment", "web", 1, 0.1);
        let objects =
            [format!("{web}\n"), map("edited", "a: '1', b: '1'"), map("taken", "a: '1'"), map("free", "a: '1'")];
        self.write("cluster/addons/web.yaml", "files: {path: web.yaml}");
        self.write("web.yaml", objects.join("---\n"));
        let commit = self.0.repository.commit(&[]).await?;
        std::fs::write(self.0.path("token"), "open")?;
        let flags = "controller --interval 200ms --drift-interval 300ms --api-token-file token";
        let controller = Controller::start(&mut self.0.clm(CLM, flags)).await?;
        controller.until_at("test", &commit).await?;

        let patch = |name: &str, manager: &str, data: Value| {
            format!("patch configmap {name} --field-manager {manager} --patch {}", json!({"data": data}))
        };
        self.kubectl("annotate configmap free clm/drift=ignore").await?;
        self.kubectl(&patch("free", "kubectl-edit", json!({"a": "2"}))).await?;
        self.kubectl(&patch("taken", "operator", json!({"a": "2"}))).await?;
        self.kubectl(&patch("edited", "operator", json!({"b": "2", "c": "2"}))).await?;
        self.kubectl(&patch("edited", "kubectl-edit", json!({"a": "2"}))).await?;
        self.kubectl("delete deployment web").await?;
        let expected = [
            "Deployment default/web missing",
            "ConfigMap default/edited changed",
            "ConfigMap default/taken managed_elsewhere",
        ];
        controller.until("test", |cluster| drift(cluster) == expected).await?;
        let (status, metrics) = (paste(&self.0, &controller, "clm status").await?, controller.text("/metrics").await?);
        ensure!(status.contains("drifted") && status.contains("Deployment default/web is missing"), "{status}");
        ensure!(metrics.contains(r#"clm_drift_objects{cluster="test",state="missing"} 1"#), "{metrics}");

        let versions = async || self.field("configmaps,secrets --all-namespaces", "..metadata.resourceVersion").await;
        let before = versions().await?;
        ensure!(paste(&self.0, &controller, "clm sync test --dry-run").await.is_err());
        assert_eq!(versions().await?, before);
        let answer = paste(&self.0, &controller, "clm sync test").await?;
        ensure!(answer.contains("repaired Deployment default/web") && answer.ends_with("has no drift\n"), "{answer}");
        assert_eq!(self.field("configmap edited", ".data").await?, r#"{"a":"1","b":"2","c":"2"}"#);
        assert_eq!(self.field("configmaps taken free", ".items[*].data.a").await?, "2 2");

        self.write("cluster/channel.yaml", "drift: repair");
        controller.until_at("test", &self.0.repository.commit(&[]).await?).await?;
        self.kubectl("scale deployment web --replicas 3").await?;
        eventually("the repair", async || Ok(self.field("deployment web", ".spec.replicas").await? == "1")).await
    }
}
