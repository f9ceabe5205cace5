//! SOPS, with age and with the lab's KMS.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_lab::programs::{self, fail, run};
use tokio::process::Command;

use super::{Case, map};
use crate::CLM;

/// Every secret of this case starts with it.
const MARK: &str = "hunter";

impl Case {
    /// `name` tells the format.
    async fn encrypt(&self, name: &str, flags: &str, plain: &str) -> Result<String> {
        let mut sops = Command::new(programs::path("sops")?);
        self.0.confine(
            sops.current_dir(&self.0.folder).args(["encrypt", "--filename-override", name]).args(flags.split(' ')),
        );
        run(&mut sops, plain).await
    }

    async fn write_encrypted(&mut self, path: &str, flags: &str, plain: &str) -> Result<()> {
        let encrypted = self.encrypt(path, flags, plain).await?;
        self.write(path, encrypted);
        Ok(())
    }

    pub async fn secrets_reach_the_cluster_and_nothing_else(&mut self) -> Result<()> {
        self.reset().await?;
        let keygen = || programs::path("age-keygen").map(Command::new);
        run(keygen()?.arg("-o").arg(self.0.path("age-key")), "").await?;
        let age = format!("--age {}", run(keygen()?.arg("-y").arg(self.0.path("age-key")), "").await?.trim());
        let only_data = format!("{age} --encrypted-regex ^(data|stringData)$");
        let secret = |name: &str, text: &str| {
            format!("apiVersion: v1\nkind: Secret\nmetadata:\n  name: {name}\nstringData:\n  key: {text}\n")
        };

        let templated = secret("'of-{{ .Cluster.ID }}'", "hunter-{{ not a template");
        self.write_encrypted("cluster/manifests/base/secret.yaml", &only_data, &templated).await?;
        self.write_encrypted(
            "cluster/config-secrets.yaml",
            "--kms arn:aws:kms:eu-central-1:111111111111:key/1",
            "a: hunter-\"kms\"",
        )
        .await?;
        let item = BASE64_STANDARD.encode(self.encrypt("item", &age, "hunter-item").await?);
        self.0.records[0]["config_items"] = serde_json::json!({"b": format!("sops:{item}")});
        self.0.save_registry()?;
        self.write(
            "cluster/manifests/base/items.yaml",
            map("items", "a: '{{ .Cluster.ConfigItems.a }}', b: '{{ .Cluster.ConfigItems.b }}'"),
        );
        self.write("cluster/addons/files.yaml", "files: {path: plain}");
        let crlf = self.encrypt("a.yaml", &age, &secret("whole", "hunter-whole")).await?.replace('\n', "\r\n");
        self.write("plain/whole.yaml", crlf);
        self.write("cluster/addons/overlay.yaml", "kustomize: {path: overlay}");
        let generator =
            "secretGenerator: [{name: env, envs: [a.env], files: [a.ini], options: {disableNameSuffixHash: true}}]";
        self.write("overlay/kustomization.yaml", format!("namePrefix: my-\nresources: [secret.yaml]\n{generator}"));
        self.write_encrypted("overlay/secret.yaml", &only_data, &secret("overlay", "hunter-overlay")).await?;
        self.write_encrypted("overlay/a.env", &age, "key=hunter-env\n").await?;
        self.write_encrypted("overlay/a.ini", &age, "[a]\nkey = hunter-ini\n").await?;
        let template = map("values", "a: '{{ .Values.db.password }}', b: '{{ .Values.db.user }}'")
            + "---\n"
            + &map("derived", "upper: '{{ upper .Values.db.password }}', pin: '{{ .Values.db.pin }}', plain: shown");
        self.chart(
            "valued",
            &[(
                "map.yaml",
                &format!("{{{{ if .Values.fail }}}}{{{{ fail (upper .Values.db.password) }}}}{{{{ end }}}}{template}"),
            )],
        );
        let addon = |more: &str| {
            format!(
                "helm: {{chart: charts/valued, values_files: [values/db.yaml], values: {{db: {{user: app}}, {more} }} }}"
            )
        };
        self.write("cluster/addons/valued.yaml", addon(""));
        self.write_encrypted("values/db.yaml", &age, "db: {password: hunter-values, pin: 73829164}").await?;

        let mut shown = self.plan().await? + &self.converge().await?;
        for (name, expected) in [
            ("of-test", "hunter-{{ not a template"),
            ("whole", "hunter-whole"),
            ("my-overlay", "hunter-overlay"),
            ("my-env", "hunter-env"),
        ] {
            assert_eq!(self.secret(name, "key").await?, expected);
        }
        assert_eq!(self.secret("my-env", "a.ini").await?.trim(), "[a]\nkey = hunter-ini");
        assert_eq!(self.field("configmap items", ".data.*").await?.replace("hunter-item", "").trim(), "hunter-\"kms\"");
        assert_eq!(self.field("configmap values", ".data").await?, r#"{"a":"hunter-values","b":"app"}"#);

        self.write_encrypted("values/db.yaml", &age, "db: {password: hunter-rotated}").await?;
        shown += &self.plan().await?;
        let no_key = |mut command: Command| {
            command.env("SOPS_AGE_KEY_FILE", "/dev/null");
            command
        };
        shown += &run(&mut no_key(self.0.clm(CLM, "validate")), "").await?;
        shown += &run(&mut no_key(self.0.clm(CLM, "render --cluster test --out work/out")), "").await?;
        let complaint = fail(&mut no_key(self.0.clm(CLM, "provision"))).await?;
        ensure!(complaint.contains("cannot decrypt cluster/manifests/base/secret.yaml"), "{complaint}");
        self.write("cluster/addons/valued.yaml", addon("fail: true"));
        shown += &self.refusal("provision").await?;
        self.write("cluster/addons/valued.yaml", "helm: {chart: charts/valued, values: {db: {password: open} } }");
        self.write("cluster/manifests/base/items.yaml", map("items", "a: open, b: open"));
        self.remove("cluster/config-secrets.yaml");
        shown += &self.plan().await?;
        self.0.records[0]["config_items"] = serde_json::json!({});
        self.0.save_registry()?;
        let leaks = shown.to_lowercase().contains(MARK) || shown.contains("3829164");
        ensure!(shown.contains("data.a: <secret>") && shown.contains("data.plain: shown") && !leaks, "{shown}");
        for file in
            walkdir::WalkDir::new(self.0.path("work")).into_iter().flatten().filter(|it| it.file_type().is_file())
        {
            ensure!(!String::from_utf8_lossy(&std::fs::read(file.path())?).contains(MARK), "{file:?}");
        }
        Ok(())
    }
}
