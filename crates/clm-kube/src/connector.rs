//! Finds the way into a cluster: a kubeconfig context, what the cloud has said, or the registry's address and a token.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::cluster::Cluster;
use clm_core::yaml::suggestion;
use clm_engine::Processes;
use clm_engine::ports::{Access, ClusterApi, Connector, Error, Kind, Result, Tokens};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::json;

use crate::KubeconfigFile;
use crate::exec::Plugin;
use crate::session::{Credentials, Session};

pub struct KubeConnector {
    pub kubeconfig: Option<KubeconfigFile>,
    /// For a cluster's `api_server_url`.
    pub tokens: Arc<dyn Tokens>,
    pub processes: Processes,
}

/// Only the first line: a parser's complaint goes on to quote the file, which holds keys.
pub(crate) fn unusable(error: impl std::error::Error) -> Error {
    Error::permanent(Error::chain(Kind::Permanent, &error).message.lines().next().unwrap_or_default())
}

async fn load(kubeconfig: Kubeconfig, context: Option<&str>) -> Result<Config> {
    if let Some(name) = context.filter(|name| kubeconfig.contexts.iter().all(|context| context.name != *name)) {
        let hint = suggestion(name, kubeconfig.contexts.iter().map(|context| context.name.as_str()));
        return Err(Error::permanent(format!("the kubeconfig has no context {name:?}{hint}")));
    }
    let options = KubeConfigOptions { context: context.map(str::to_owned), ..KubeConfigOptions::default() };
    Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(unusable)
}

impl Session {
    /// With the service account of the pod that this process runs in.
    pub fn in_cluster() -> Result<Self> {
        Config::incluster().map(|config| Self::new(config, None)).map_err(unusable)
    }

    /// As kubectl would: the given file, else `KUBECONFIG` or the home directory's, else the pod's service account.
    pub async fn for_user(path: Option<&Path>, context: Option<&str>) -> Result<Self> {
        let config =
            match (path.map_or_else(Kubeconfig::read, Kubeconfig::read_from), path.is_some() || context.is_some()) {
                (Ok(kubeconfig), _) => load(kubeconfig, context).await?,
                (Err(error), true) => return Err(unusable(error)),
                (Err(error), false) => Config::incluster().map_err(|_| unusable(error))?,
            };
        Ok(Self::new(config, None))
    }
}

/// Through a kubeconfig of one context, so that proxy settings are read as for any other.
async fn direct(server: &str, authority: Option<&[u8]>, tokens: Arc<dyn Tokens>) -> Result<Session> {
    let cluster =
        json!({"server": server, "certificate-authority-data": authority.map(|pem| BASE64_STANDARD.encode(pem))});
    let kubeconfig = json!({
        "clusters": [{"name": "it", "cluster": cluster}], "contexts": [{"name": "it", "context": {"cluster": "it"}}],
    });
    let config = load(serde_json::from_value(kubeconfig).map_err(unusable)?, Some("it")).await?;
    Ok(Session::new(config, Some(Box::new(tokens))))
}

#[async_trait]
impl Connector for KubeConnector {
    async fn connect(&self, cluster: &Cluster, access: Option<Access>) -> Result<Arc<dyn ClusterApi>> {
        let named = cluster.item("kubeconfig_context").filter(|name| !name.is_empty());
        let session = match (&self.kubeconfig, access) {
            (Some(file), _) => {
                let context = named.unwrap_or(cluster.id.as_str());
                let mut config = load(file.only(context)?, Some(context)).await?;
                let plugin = |config| {
                    Box::new(Plugin { config, processes: self.processes.clone(), last: Default::default() })
                        as Box<dyn Credentials>
                };
                let credentials = config.auth_info.exec.take().map(plugin);
                Session::new(config, credentials)
            }
            _ if named.is_some() => {
                return Err(Error::permanent("the config item kubeconfig_context is set, and --kubeconfig is not"));
            }
            (None, Some(Access { server, authority, tokens })) => direct(&server, Some(&authority), tokens).await?,
            (None, None) if cluster.api_host().is_empty() => {
                return Err(Error::permanent(
                    "there is no way in; give --kubeconfig, or an api_server_url that starts with https://",
                ));
            }
            (None, None) => direct(&cluster.api_server_url, None, self.tokens.clone()).await?,
        };
        Ok(Arc::new(session))
    }
}
