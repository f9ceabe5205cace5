//! Overlays and plain files, their health, and pruning.

use anyhow::{Result, ensure};
use clm_lab::programs::{attempt, fail, run};
use clm_lab::{Lab, eventually};

use super::charts::definition;
use super::{Case, map};
use crate::CLM;

impl Case {
    /// Of the repository's working tree, as a directory source.
    async fn directory_revision(&self) -> Result<String> {
        let flags = Lab::FLAGS.replace("main:git:", "main:dir:");
        let mut clm = tokio::process::Command::new(CLM);
        self.0.confine(clm.current_dir(&self.0.folder).args(["plan", "--output=json"]).args(flags.split(' ')));
        let plans: serde_json::Value = serde_json::from_str(&attempt(&mut clm, "").await?.stdout)?;
        ensure!(plans[0]["outcome"] != "error", "{plans}");
        Ok(plans[0]["revision"].to_string())
    }

    pub async fn overlays_and_files_are_taken_as_they_are(&mut self) -> Result<()> {
        self.reset().await?;
        self.write("cluster/addons/app.yaml", "kustomize: {path: 'overlays/{{ .Cluster.ID }}'}\r\n");
        self.write("overlays/test/kustomization.yaml", "resources: [../../common/base]\nnamePrefix: test-");
        self.write("common/base/kustomization.yaml", "resources: [app.yaml]");
        self.write("common/base/app.yaml", map("app", "text: '{{ kept }}'"));
        self.write("cluster/addons/vendor.yaml", "\u{feff}files: {path: vendor}");
        self.write("vendor/a/b/rules.yml", map("rules", "rule: '{{ $labels.instance }}'"));
        self.write(
            "vendor/json.json",
            "{\n\t\"apiVersion\": \"v1\", \"kind\": \"ConfigMap\", \"metadata\": {\"name\": \"json\"}\n}",
        );
        self.write("vendor/script.sh", "");
        self.write("cluster/addons/elsewhere.yaml", "{{ if eq .Cluster.ID \"prod\" }}files: {path: absent}{{ end }}");
        let log = self.converge().await?;
        ensure!(log.contains("and not vendor/script.sh"), "{log}");
        assert_eq!(self.field("configmap test-app", ".data.text").await?, "{{ kept }}");
        assert_eq!(self.field("configmap rules", ".data.rule").await?, "{{ $labels.instance }}");
        ensure!(self.has("configmap json").await?);
        run(&mut self.0.clm(CLM, "render --cluster test --out out"), "").await?;
        ensure!(std::fs::read_to_string(self.0.path("out/addons/app.yaml"))?.contains("name: test-app"));

        let before = self.directory_revision().await?;
        std::fs::write(self.0.path("channel/common/notes.txt"), "unused")?;
        assert_eq!(self.directory_revision().await?, before);
        std::fs::write(self.0.path("channel/common/base/app.yaml"), map("app", ""))?;
        assert_ne!(self.directory_revision().await?, before);

        let mut doctor = self.0.clm(CLM, "doctor");
        let git = run(tokio::process::Command::new("sh").args(["-c", "command -v git"]), "").await?;
        std::fs::create_dir(self.0.path("only-git"))?;
        std::os::unix::fs::symlink(git.trim(), self.0.path("only-git/git"))?;
        let report = fail(doctor.env("PATH", self.0.path("only-git"))).await?;
        ensure!(report.contains("FAIL kustomize") && !report.contains("helm"), "{report}");
        Ok(())
    }

    pub async fn nothing_outside_the_source_is_read(&mut self) -> Result<()> {
        self.reset().await?;
        std::fs::write(self.0.path("outside.yaml"), map("outside", ""))?;
        let absolute = self.0.path("outside.yaml").display().to_string();
        for path in ["../outside.yaml", &absolute] {
            self.write("cluster/addons/a.yaml", format!("files: {{path: {path}}}"));
            ensure!(self.refusal("validate").await?.contains("is no path inside the source"));
        }
        self.write("cluster/addons/a.yaml", "kustomize: {path: overlay}");
        for resource in ["../../outside.yaml", &absolute, "http://127.0.0.1:1/a.yaml", "example.invalid/a/b?ref=v1"] {
            self.write("overlay/kustomization.yaml", format!("resources: ['{resource}']"));
            ensure!(self.refusal("validate").await?.contains("is outside the source"), "{resource}");
        }
        self.write("cluster/addons/a.yaml", "files: {path: overlay}\nafter: [b]");
        self.write("cluster/addons/b.yaml", "files: {path: overlay}\nafter: [a, bse]");
        let complaint = self.refusal("validate").await?;
        ensure!(complaint.contains("in a cycle: a, b") && complaint.contains("did you mean \"base\""), "{complaint}");
        Ok(())
    }

    pub async fn a_custom_resource_has_to_become_healthy(&mut self) -> Result<()> {
        self.reset().await?;
        self.write("cluster/addons/kinds.yaml", "files: {path: kinds.yaml}");
        self.write("kinds.yaml", definition("stores", "Store", "size"));
        let store = |name: &str| format!("{{apiVersion: example.org/v1, kind: Store, metadata: {{name: {name}}}}}");
        self.write("cluster/addons/a-store.yaml", "files: {path: store.yaml}\ntimeout: 1s");
        self.write("store.yaml", store("first"));
        self.write("cluster/manifests/base/store.yaml", store("of-a-component"));
        self.converge().await?;
        for (condition, expected) in [
            (
                r#""type":"Ready","status":"False","reason":"NoDisk""#,
                "is not healthy: Store first has Ready=False: NoDisk",
            ),
            (r#""type":"Stalled","status":"True""#, "has failed: Store first has Stalled=True"),
            (r#""type":"Ready","status":"True","observedGeneration":0"#, "has not been seen by its controller"),
        ] {
            let status = format!(r#"{{"status":{{"conditions":[{{{condition}}}]}}}}"#);
            self.kubectl(&format!("patch store first --subresource status --type merge --patch {status}")).await?;
            let complaint = self.refusal("provision").await?;
            ensure!(complaint.contains(expected), "{complaint}");
        }
        Ok(())
    }

    pub async fn only_what_may_go_is_pruned(&mut self) -> Result<()> {
        self.reset().await?;
        self.converge().await?;
        let with = |name: &str, annotation: &str| map(&format!("{name}, annotations: {{{annotation}}}"), "");
        let namespace = |name: &str, word: &str| {
            format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}, annotations: {{{word}}}}}}}\n")
        };
        let scaler = |version: &str| {
            let spec = "{scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: x}, maxReplicas: 2}";
            format!(
                "{{apiVersion: autoscaling/{version}, kind: HorizontalPodAutoscaler, metadata: {{name: moved}}, spec: {spec}}}\n"
            )
        };
        let objects = [
            map("plain", ""),
            map("remade", "a: b"),
            "{apiVersion: v1, kind: ServiceAccount, metadata: {name: bare} }\n".to_owned(),
            with("marked", "clm/prune: 'false'"),
            with("helms", "helm.sh/resource-policy: keep"),
            namespace("stays", ""),
            namespace("goes", "clm/prune: 'true'"),
            namespace("holds", "clm/prune: 'true'"),
            with("inside, namespace: holds", "clm/prune: 'false'"),
            scaler("v1"),
        ];
        self.write("cluster/addons/old.yaml", "files: {path: old}");
        self.write("old/all.yaml", objects.join("---\n"));
        self.converge().await?;
        let uid = self.field("horizontalpodautoscaler moved", ".metadata.uid").await?;
        self.kubectl("delete configmap remade").await?;
        self.kubectl("create configmap remade").await?;

        self.remove("cluster/addons/old.yaml");
        self.write("cluster/manifests/base/scaler.yaml", scaler("v2"));
        self.write("cluster/channel.yaml", "");
        ensure!(self.plan().await?.contains("does not have prune: true: "));
        self.converge().await?;
        ensure!(self.has("configmap plain").await?);

        self.write("cluster/channel.yaml", "prune: true");
        let plan = self.plan().await?;
        let deleted: Vec<&str> = plan.lines().filter_map(|line| line.trim().strip_prefix("- delete ")).collect();
        assert_eq!(deleted, ["ConfigMap default/plain", "ServiceAccount default/bare", "Namespace goes"], "{plan}");
        self.converge().await?;
        eventually("the namespace to go", async || Ok(!self.has("namespace goes").await?)).await?;
        self.kubectl("get configmap/remade configmap/marked configmap/helms namespace/stays").await?;
        self.kubectl("get --namespace holds configmap/inside").await?;
        ensure!(!self.has("configmap plain").await? && self.has("crd stores.example.org").await?);
        assert_eq!(self.field("horizontalpodautoscaler moved", ".metadata.uid").await?, uid);
        Ok(())
    }
}
