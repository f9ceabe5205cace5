//! Runs a kubeconfig's credential program under the process limit, which the client library would not.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_engine::Processes;
use clm_engine::ports::{Error, Result};
use jiff::{SignedDuration, Timestamp};
use kube::config::ExecConfig;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::session::{Credential, Credentials};

const MARGIN: SignedDuration = SignedDuration::from_secs(60);

pub struct CredentialProgram {
    pub config: ExecConfig,
    pub processes: Processes,
    pub last: Mutex<Option<(Credential, Option<Timestamp>)>>,
}

#[async_trait]
impl Credentials for CredentialProgram {
    async fn current(&self, refused: bool) -> Result<Credential> {
        let mut last = self.last.lock().await;
        let is_good = |expiry: &Option<Timestamp>| {
            !refused && expiry.is_none_or(|expiry| Timestamp::now().duration_until(expiry) > MARGIN)
        };
        if let Some((credential, _)) = last.as_ref().filter(|(_, expiry)| is_good(expiry)) {
            return Ok(credential.clone());
        }
        let ExecConfig { api_version, args, env, cluster, .. } = &self.config;
        let program = self.config.command.as_deref().unwrap_or_default();
        let request = json!({
            "apiVersion": api_version, "kind": "ExecCredential", "spec": {"interactive": false, "cluster": cluster},
        });
        let mut command = tokio::process::Command::new(program);
        command.args(args.iter().flatten()).env("KUBERNETES_EXEC_INFO", request.to_string());
        command.envs(env.iter().flatten().filter_map(|entry| entry.get("name").zip(entry.get("value"))));
        let finished = self.processes.run(&mut command, b"").await?;
        if !finished.status.success() {
            return Err(Error::transient(format!(
                "the kubeconfig's program {program} failed ({}): {:.500}",
                finished.status, finished.stderr
            )));
        }
        let answer: Value = serde_json::from_slice(&finished.stdout).unwrap_or_default();
        let field = |name: &str| answer["status"][name].as_str();
        let credential = match (field("token"), field("clientCertificateData").zip(field("clientKeyData"))) {
            (Some(token), _) => Credential::Token(token.to_owned().into()),
            (_, Some((chain, key))) => Credential::Certificate {
                chain: BASE64_STANDARD.encode(chain),
                key: BASE64_STANDARD.encode(key).into(),
            },
            _ => return Err(Error::permanent(format!("the kubeconfig's program {program} printed no credential"))),
        };
        *last = Some((credential.clone(), field("expirationTimestamp").and_then(|text| text.parse().ok())));
        Ok(credential)
    }
}
