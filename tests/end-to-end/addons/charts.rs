//! Helm charts.

use anyhow::{Result, ensure};
use clm_lab::programs::{self, run};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio_util::task::AbortOnDropHandle;

use super::{Case, map};
use crate::CLM;

const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Its pod finishes by itself.
fn job(name: &str, annotations: &str) -> String {
    format!(
        "apiVersion: batch/v1
kind: Job
metadata: {{name: {name}, annotations: {{ {annotations} }} }}
spec:
  template:
    metadata: {{annotations: {{lab/fate: finish}} }}
    spec: {{restartPolicy: Never, containers: [{{name: main, image: none}}]}}
"
    )
}

pub fn definition(plural: &str, kind: &str, field: &str) -> String {
    format!(
        "apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {{name: {plural}.example.org}}
spec:
  group: example.org
  scope: Namespaced
  names: {{plural: {plural}, kind: {kind}}}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {{status: {{}} }}
    schema:
      openAPIV3Schema:
        type: object
        properties:
          {field}: {{type: string}}
          status: {{type: object, x-kubernetes-preserve-unknown-fields: true}}
"
    )
}

impl Case {
    pub fn chart(&mut self, name: &str, templates: &[(&str, &str)]) {
        self.write(&format!("charts/{name}/Chart.yaml"), format!("apiVersion: v2\nname: {name}\nversion: 1.0.0\n"));
        templates.iter().for_each(|(file, text)| self.write(&format!("charts/{name}/templates/{file}"), text));
    }

    fn install(&mut self, name: &str, keys: &str) {
        let file = format!("helm: {{chart: charts/{name}, namespace: {name}, {keys} }}");
        self.write(&format!("cluster/addons/{name}.yaml"), file);
    }

    async fn helm(&self, arguments: &str) -> Result<String> {
        let mut helm = programs::helm(self.0.folder.path(), arguments)?;
        run(helm.env("KUBECONFIG", self.plane().kubeconfig("lab")), "").await
    }

    pub async fn hooks_run_in_order_and_only_for_a_change(&mut self) -> Result<()> {
        self.reset().await?;
        let hooks = [
            job("second", "helm.sh/hook: 'pre-install,pre-upgrade', helm.sh/hook-weight: '10'"),
            job(
                "zero",
                "helm.sh/hook: pre-install, helm.sh/hook-weight: '9', helm.sh/hook-delete-policy: hook-succeeded",
            ),
            job("after", "helm.sh/hook: post-upgrade"),
            job("check", "helm.sh/hook: test"),
            job("farewell", "helm.sh/hook: pre-delete"),
        ];
        let settings =
            map("settings", "owner: '{{ .Values.owner }}', version: '{{ .Capabilities.KubeVersion.Minor }}'");
        self.chart("hooked", &[("hooks.yaml", &hooks.join("---\n")), ("settings.yaml", &settings)]);
        self.install("hooked", "");
        let complaint = self.refusal("provision").await?;
        ensure!(complaint.contains("Job hooked/farewell is a pre-delete hook"), "{complaint}");

        let applied = |log: String| {
            Vec::from_iter(
                log.lines().filter_map(|it| Some(it.split_once("applied ")?.1.split(' ').nth(1)?.to_owned())),
            )
        };
        self.install("hooked", "skip_hooks: [pre-delete], values: {owner: '{{ .Cluster.ID }}'}");
        let plan = self.plan().await?;
        ensure!(plan.contains("run Job hooked/zero") && plan.contains("data.owner: test"), "{plan}");
        assert_eq!(
            applied(self.converge().await?),
            ["base", "hooked", "hooked/zero", "hooked/second", "hooked/settings"]
        );
        assert_eq!(self.field("-n hooked configmap settings", ".data.version").await?, "34");
        assert_eq!(self.field("-n hooked jobs", ".items[*].metadata.name").await?, "second");

        self.write("cluster/manifests/base/base.yaml", map("base", "a: b"));
        self.write("charts/hooked/README.md", "It changes no object.");
        self.chart("hooked", &[("settings.yaml", &settings.replace('\n', "\r\n"))]);
        assert_eq!(applied(self.converge().await?), ["base"]);
        self.write("cluster/addons/hooked.yml", "files: {path: cluster/manifests/base}");
        ensure!(self.refusal("validate").await?.contains("another add-on is named hooked too"));
        self.remove("cluster/addons/hooked.yml");
        self.install("hooked", "skip_hooks: [pre-delete], values: {owner: another}");
        assert_eq!(applied(self.converge().await?), ["hooked/second", "hooked/settings", "hooked/after"]);

        self.remove("cluster/addons/hooked.yaml");
        self.converge().await?;
        ensure!(!self.has("-n hooked jobs").await? && !self.has("-n hooked configmap settings").await?);
        Ok(())
    }

    pub async fn generated_passwords_stay(&mut self) -> Result<()> {
        self.reset().await?;
        let random = "{{ $password := randAlphaNum 20 }}apiVersion: v1\nkind: Secret\nmetadata: {name: login}\n\
            stringData: {password: '{{ $password }}', url: 'db://{{ $password }}@{{ .Values.host }}'}";
        let looked_up = "{{ $old := lookup \"v1\" \"Secret\" .Release.Namespace \"login\" }}\
            apiVersion: v1\nkind: Secret\nmetadata: {name: login}\n\
            data: {password: '{{ $old | dig \"data\" \"password\" (randAlphaNum 20 | b64enc) }}', seen: '{{ empty $old | not | toString | b64enc }}'}";
        self.chart("random", &[("secret.yaml", random)]);
        self.chart("lookup", &[("secret.yaml", looked_up)]);
        let mut seen = Vec::new();
        for host in ["one", "one", "two"] {
            ["random", "lookup"].iter().for_each(|name| self.install(name, &format!("values: {{host: {host}}}")));
            self.converge().await?;
            seen.push([
                self.secret("-n random login", "password").await?,
                self.secret("-n lookup login", "password").await?,
            ]);
        }
        ensure!(seen.iter().all(|passwords| *passwords == seen[0]), "{seen:?}");
        assert_eq!(self.secret("-n random login", "url").await?, format!("db://{}@two", seen[0][0]));
        assert_eq!(self.secret("-n lookup login", "seen").await?, "true");

        // Two entries of the registry are rendered in one process.
        let second = json!({"id": "other", "provider": "kubernetes", "channel": "main", "lifecycle_status": "ready",
            "config_items": {"kubeconfig_context": "test"}});
        self.0.records.push(second);
        self.0.save_registry()?;
        self.reset().await?;
        let copy = "{apiVersion: v1, kind: Secret, metadata: {name: 'x{{ randAlpha 9 | lower }}'}}";
        self.chart("shared", &[("secret.yaml", copy)]);
        self.install("shared", "");
        self.0.repository.commit(&[]).await?;
        let provisioned = run(&mut self.0.clm(CLM, "provision"), "").await;
        self.0.records.pop();
        self.0.save_registry()?;
        provisioned?;
        assert_eq!(self.kubectl("get -n shared secrets -o name").await?.lines().count(), 2);
        self.kubectl("delete -n kube-system secrets --selector clm/record").await.map(drop)
    }

    /// Serves the lab's folder `site` as a chart repository and an OCI registry, and gives its address.
    async fn serve_charts(&self) -> Result<(String, AbortOnDropHandle<std::io::Result<()>>)> {
        let (listener, folder) = (tokio::net::TcpListener::bind("127.0.0.1:0").await?, self.0.path("site"));
        let address = format!("http://{}", listener.local_addr()?);
        let file = async move |uri: axum::http::Uri| {
            let kind = if uri.path().contains("/manifests/") { OCI_MANIFEST } else { "application/octet-stream" };
            let content = std::fs::read(folder.join(&uri.path()[1..]));
            content.map(|bytes| ([("content-type", kind)], bytes)).map_err(|_| axum::http::StatusCode::NOT_FOUND)
        };
        let server = axum::serve(listener, axum::Router::new().fallback(file)).into_future();
        Ok((address, AbortOnDropHandle::new(tokio::spawn(server))))
    }

    /// Stores a part of the chart `remote` in the registry's `folder`, and describes it.
    fn store(&self, folder: &str, kind: &str, bytes: &[u8]) -> Result<Value> {
        let (folder, digest) =
            (self.0.path("site/v2/remote").join(folder), format!("sha256:{}", hex::encode(Sha256::digest(bytes))));
        std::fs::create_dir_all(&folder)?;
        std::fs::write(folder.join(&digest), bytes)?;
        Ok(json!({"mediaType": kind, "digest": digest, "size": bytes.len()}))
    }

    /// Puts a packaged version of that chart in the registry, and gives its digest.
    fn push_chart(&self, version: &str) -> Result<String> {
        let metadata = json!({"apiVersion": "v2", "name": "remote", "version": version}).to_string();
        let archive = std::fs::read(self.0.path(&format!("site/remote-{version}.tgz")))?;
        let manifest = json!({
            "schemaVersion": 2,
            "config": self.store("blobs", "application/vnd.cncf.helm.config.v1+json", metadata.as_bytes())?,
            "layers": [self.store("blobs", "application/vnd.cncf.helm.chart.content.v1.tar+gzip", &archive)?],
        });
        let stored = self.store("manifests", OCI_MANIFEST, manifest.to_string().as_bytes())?;
        std::fs::write(self.0.path(&format!("site/v2/remote/manifests/{version}")), manifest.to_string())?;
        Ok(stored["digest"].as_str().unwrap_or_default().to_owned())
    }

    pub async fn dependencies_and_definitions_come_from_anywhere(&mut self) -> Result<()> {
        self.reset().await?;
        let (address, server) = self.serve_charts().await?;
        self.chart("remote", &[("map.yaml", &map("'{{ .Release.Name }}-remote'", "version: '{{ .Chart.Version }}'"))]);
        for (version, field) in [("1.0.0", "size"), ("1.1.0", "colour")] {
            self.write("charts/remote/crds/gadgets.yaml", definition("gadgets", "Gadget", field));
            self.0.repository.commit(&[]).await?;
            self.helm(&format!("package channel/charts/remote --version {version} --destination site")).await?;
        }
        self.helm("repo index site").await?;

        let remote = |version: &str| format!("helm: {{repo: '{address}', chart: remote, version: '{version}'}}");
        self.write("cluster/addons/operator.yaml", remote("1.x"));
        ensure!(self.refusal("validate").await?.contains("needs a pinned version"));
        self.write("cluster/addons/operator.yaml", remote("1.0.0"));
        self.converge().await?;

        let gadget = "{{ if .Capabilities.APIVersions.Has \"example.org/v1/Gadget\" }}\
            {apiVersion: example.org/v1, kind: Gadget, metadata: {name: g}, colour: red}{{ end }}";
        self.chart("near", &[("map.yaml", &map("near", ""))]);
        self.chart("parent", &[("gadget.yaml", gadget)]);
        let dependencies = |version: &str| {
            let near = "{name: near, version: 1.0.0, repository: 'file://../near'}";
            format!("dependencies: [{near}, {{name: remote, version: '{version}', repository: '{address}'}}]\n")
        };
        self.write(
            "charts/parent/Chart.yaml",
            format!("apiVersion: v2\nname: parent\nversion: 1.0.0\n{}", dependencies("^1")),
        );
        self.write("charts/parent/Chart.lock", dependencies("1.1.0"));
        self.write("cluster/addons/parent.yaml", "helm: {chart: charts/parent}\nafter: [operator]");
        self.write("cluster/addons/operator.yaml", remote("1.1.0"));
        self.converge().await?;
        assert_eq!(self.field("gadget g", ".colour").await?, "red");
        assert_eq!(self.field("configmap parent-remote", ".data.version").await?, "1.1.0");
        ensure!(self.has("configmap near").await?);

        let (registry, digest) = (address.replace("http", "oci"), self.push_chart("1.1.0")?);
        self.write("cluster/addons/tagged.yaml", format!("helm: {{chart: '{registry}/remote', version: 1.1.0}}"));
        self.write("cluster/addons/hashed.yaml", format!("helm: {{chart: '{registry}/remote@{digest}'}}"));
        self.converge().await?;
        self.kubectl("get configmaps tagged-remote hashed-remote").await?;

        drop(server);
        self.write("cluster/addons/again.yaml", remote("1.1.0"));
        self.converge().await.map(drop)
    }

    pub async fn a_release_of_helm_is_taken_over_with_nothing_recreated(&mut self) -> Result<()> {
        self.reset().await?;
        let web =
            clm_lab::workloads::app("Deployment", "web", 1, 0.1).to_string().replace("}}", "} }").replace("}}", "} }");
        let secret =
            "{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {password: '{{ randAlphaNum 16 }}'} }";
        let settings = map("settings", "{{ if not .Values.less }}extra: x,{{ end }} a: b");
        let hook = job("migrate", "helm.sh/hook: 'pre-install,pre-upgrade'");
        self.chart(
            "moved",
            &[("web.yaml", &web), ("secret.yaml", secret), ("map.yaml", &settings), ("hook.yaml", &hook)],
        );
        self.chart("moved", &[("extra.yaml", &format!("{{{{ if .Values.extra }}}}{}{{{{ end }}}}", map("extra", "")))]);
        self.0.repository.commit(&[]).await?;
        self.helm("install moved channel/charts/moved --set extra=true --namespace moved --create-namespace --wait")
            .await?;
        let everything = "-n moved deployments,replicasets,pods,jobs,configmaps";
        let before =
            (self.field(everything, "..metadata.uid").await?, self.secret("-n moved login", "password").await?);

        self.install("moved", "");
        let log = self.converge().await?;
        ensure!(
            log.contains("`helm uninstall` would still delete") && log.contains("or delete: ConfigMap moved/extra"),
            "{log}"
        );
        assert_eq!(
            (self.field(everything, "..metadata.uid").await?, self.secret("-n moved login", "password").await?),
            before
        );
        self.install("moved", "values: {less: true}");
        self.converge().await?;
        assert_eq!(self.field("-n moved configmap settings", ".data").await?, r#"{"a":"b"}"#);
        Ok(())
    }
}
