//! A real etcd, kube-apiserver, controller-manager and scheduler.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::KubeConfigOptions;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::programs::{self, free_port, serve};

/// Each is its own token. The audit log has the requests of all but the first, which is the lab's own. `clm` has
/// the rights of `manifests/clm-rbac.yaml`, and no others.
const USERS: [&str; 3] = ["lab", "clm", "peer"];

/// The first address of the range for Services.
const API_SERVICE_ADDRESS: &str = "10.96.0.1";

pub struct ControlPlane {
    pub client: kube::Client,
    pub server: String,
    /// PEM.
    pub authority: String,
    /// It signs the certificates of clients.
    pub client_authority: rcgen::CertifiedIssuer<'static, rcgen::KeyPair>,
    /// With its flags.
    api_server: (Child, String),
    _programs: Vec<Child>,
    folder: TempDir,
}

fn kubeconfig(planes: &[(&str, &str, &str)], user: &str) -> Value {
    let cluster = |(name, server, authority): &(&str, &str, &str)| {
        json!({
            "name": name, "cluster": {"server": server, "certificate-authority-data": BASE64_STANDARD.encode(authority)},
        })
    };
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": planes.first().map(|plane| plane.0),
        "clusters": planes.iter().map(cluster).collect::<Vec<_>>(),
        "contexts": planes.iter().map(|(name, ..)| json!({
            "name": name, "context": {"cluster": name, "user": user},
        })).collect::<Vec<_>>(),
        "users": [{"name": user, "user": {"token": user}}],
    })
}

impl ControlPlane {
    pub async fn start() -> Result<Self> {
        Self::start_at("127.0.0.1").await
    }

    /// At any address but loopback, pods reach the API server too, through the Service `kubernetes`.
    pub async fn start_at(address: &str) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("clm-lab-").tempdir()?;
        let write = |name: &str, text: String| std::fs::write(folder.path().join(name), text);
        let (etcd, peer, port) =
            (format!("http://127.0.0.1:{}", free_port()), format!("http://127.0.0.1:{}", free_port()), free_port());
        let identity = rcgen::generate_simple_self_signed([address.to_owned(), API_SERVICE_ADDRESS.to_owned()])?;
        let (server, authority) = (format!("https://{address}:{port}"), identity.cert.pem());
        write("server.crt", authority.clone())?;
        let mut for_clients = rcgen::CertificateParams::default();
        for_clients.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let client_authority = rcgen::CertifiedIssuer::self_signed(for_clients, rcgen::KeyPair::generate()?)?;
        write("clients.crt", client_authority.pem())?;
        write("server.key", identity.signing_key.serialize_pem())?;
        write(
            "tokens.csv",
            USERS
                .map(|user| format!("{user},{user},{user},{}\n", if user == "clm" { "clm" } else { "system:masters" }))
                .concat(),
        )?;
        let rules = json!([{"level": "Metadata", "users": USERS[1..], "omitStages": ["RequestReceived"]}]);
        write("audit.json", json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}).to_string())?;
        for user in USERS {
            write(user, kubeconfig(&[("lab", &server, &authority)], user).to_string())?;
        }

        let store = format!(
            "--data-dir etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
        );
        let reconciler = if address == "127.0.0.1" { "none" } else { "lease" };
        // With aggregator routing it calls a webhook at its pods' addresses, which faked pods lack. It would otherwise
        // call the Service's, and so reach outside the lab.
        let api = format!(
            "--etcd-servers {etcd} --bind-address {address} --advertise-address {address} --secure-port {port}
             --endpoint-reconciler-type {reconciler} --kubelet-preferred-address-types InternalIP --enable-aggregator-routing
             --tls-cert-file server.crt --tls-private-key-file server.key --token-auth-file tokens.csv
             --client-ca-file clients.crt --authorization-mode RBAC
             --service-cluster-ip-range 10.96.0.0/16 --service-account-issuer {server} --service-account-key-file server.crt
             --service-account-signing-key-file server.key --allow-privileged --audit-policy-file audit.json --audit-log-path audit.log"
        );
        let mut programs = vec![serve("etcd", folder.path(), &store)?];
        let api_server = (serve("kube-apiserver", folder.path(), &api)?, api);
        let mut config = kube::Config::from_custom_kubeconfig(
            kube::config::Kubeconfig::read_from(folder.path().join("lab"))?,
            &KubeConfigOptions::default(),
        )
        .await?;
        config.proxy_url = None;
        let client = kube::Client::try_from(config)?;
        let answers = async |path: &str| {
            Ok(client.request_text(kube::core::Request::new(path).list(&Default::default())?).await.map(|_| true)?)
        };
        let log = || std::fs::read_to_string(folder.path().join("kube-apiserver.log")).unwrap_or_default();
        crate::eventually("the API server", async || answers("/readyz").await).await.with_context(log)?;

        // At their usual rate limits, these two would be what a benchmark measures.
        let shared = "--kubeconfig lab --leader-elect=false --secure-port 0 --kube-api-qps 500 --kube-api-burst 1000";
        programs.push(serve(
            "kube-controller-manager",
            folder.path(),
            &format!(
                "{shared} --controllers=*,-persistentvolume-attach-detach-controller 
                 --root-ca-file server.crt --service-account-private-key-file server.key"
            ),
        )?);
        programs.push(serve("kube-scheduler", folder.path(), shared)?);
        crate::eventually("the controllers", async || {
            answers("/api/v1/namespaces/default/serviceaccounts/default").await
        })
        .await?;
        let plane = Self { client, server, authority, client_authority, api_server, _programs: programs, folder };
        plane.apply_shipped("clm-rbac.yaml").await.map(|()| plane)
    }

    /// A file of `manifests/`.
    pub async fn apply_shipped(&self, name: &str) -> Result<()> {
        let text = std::fs::read_to_string(crate::checkout("manifests").join(name))?;
        programs::run(&mut self.kubectl_as("lab", "apply -f -")?, &text).await.map(drop)
    }

    /// Kills it, and returns once another is ready.
    pub async fn restart_api_server(&mut self) -> Result<()> {
        self.upgrade_api_server(&programs::path("kube-apiserver")?).await
    }

    /// The same, with another program.
    pub async fn upgrade_api_server(&mut self, program: &Path) -> Result<()> {
        self.api_server.0.kill().await?;
        self.api_server.0 = programs::serve_from(program, self.folder.path(), &self.api_server.1)?;
        crate::eventually("the API server", async || self.kubectl("get --raw /readyz").await.map(|_| true)).await
    }

    /// Writes one for a service account of `kube-system`. With a pod, the token is bound to that, as a pod's own is.
    pub async fn kubeconfig_of(&self, account: &str, pod: Option<&str>) -> Result<PathBuf> {
        let bound = pod.map(|pod| format!("--bound-object-kind Pod --bound-object-name {pod}")).unwrap_or_default();
        let token = self.kubectl(&format!("create token {account} --namespace kube-system {bound}")).await?;
        let (path, mut config) =
            (self.kubeconfig(pod.unwrap_or(account)), kubeconfig(&[("lab", &self.server, &self.authority)], account));
        config["users"][0]["user"]["token"] = json!(token.trim());
        Ok(std::fs::write(&path, config.to_string()).map(|()| path)?)
    }

    /// For `clm`, with a context of each name.
    pub fn joint_kubeconfig(planes: &[(&str, &Self)]) -> String {
        Self::joint_kubeconfig_of("clm", planes)
    }

    pub fn joint_kubeconfig_of(user: &str, planes: &[(&str, &Self)]) -> String {
        kubeconfig(
            &planes
                .iter()
                .map(|(name, plane)| (*name, plane.server.as_str(), plane.authority.as_str()))
                .collect::<Vec<_>>(),
            user,
        )
        .to_string()
    }

    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.folder.path().join(user)
    }

    pub fn kubectl_as(&self, user: &str, arguments: &str) -> Result<Command> {
        let mut command = Command::new(programs::path("kubectl")?);
        command
            .env("KUBECONFIG", self.kubeconfig(user))
            .env("KUBECACHEDIR", self.folder.path().join("cache"))
            .args(arguments.split_whitespace());
        Ok(command)
    }

    pub async fn kubectl(&self, arguments: &str) -> Result<String> {
        programs::run(&mut self.kubectl_as("lab", arguments)?, "").await
    }

    /// On the client's side, as the Go CLM does it.
    pub async fn apply(&self, objects: &[Value]) -> Result<()> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        programs::run(&mut self.kubectl_as("lab", "apply -f -")?, &list.to_string()).await.map(drop)
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        Ok(self.client.request(axum::http::Request::get(path).body(Vec::new())?).await?)
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(self.get(path).await?["items"].as_array().cloned().unwrap_or_default())
    }

    /// The verb, the path and the status of each of a user's requests so far.
    pub fn requests(&self, user: &str) -> Result<Vec<(String, String, u64)>> {
        let log = std::fs::read_to_string(self.folder.path().join("audit.log")).unwrap_or_default();
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let once = entries.filter(|entry| {
            entry["user"]["username"] == user && (entry["verb"] == "watch") == (entry["stage"] == "ResponseStarted")
        });
        once.map(|entry| {
            Some((
                entry["verb"].as_str()?.to_owned(),
                entry["requestURI"].as_str()?.to_owned(),
                entry["responseStatus"]["code"].as_u64()?,
            ))
        })
        .collect::<Option<_>>()
        .context("the audit log has changed its form")
    }
}
