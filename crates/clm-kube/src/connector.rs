//! Finds the way into a cluster: a kubeconfig context, what the cloud has said, or the registry's address and a token.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::cluster::Cluster;
use clm_engine::ports::{Access, ClusterApi, Connector, Error, Result, Tokens};
use clm_engine::{Processes, TokenFile};
use kube::Config;
use serde_json::json;

use crate::config::{load, unusable};
use crate::exec::CredentialProgram;
use crate::session::{Credentials, Session};
use crate::{KubeconfigFile, kubeconfig};

pub struct KubeConnector {
    pub kubeconfig: Option<KubeconfigFile>,
    /// For a cluster's `api_server_url`.
    pub tokens: Arc<dyn Tokens>,
    pub processes: Processes,
}

/// The `kube` crate would send a token file's line break along. With `processes`, those run a credential program.
fn session(mut config: Config, processes: Option<&Processes>) -> Session {
    let user = &mut config.auth_info;
    let credentials: Option<Box<dyn Credentials>> = match processes {
        Some(processes) if let Some(config) = user.exec.take() => {
            Some(Box::new(CredentialProgram { config, processes: processes.clone(), last: Default::default() }))
        }
        _ => user.token_file.take().filter(|path| !path.is_empty() && user.token.is_none()).map(|path| {
            let file: Arc<dyn Tokens> = Arc::new(TokenFile(path.into()));
            Box::new(file) as _
        }),
    };
    Session::new(config, credentials)
}

impl Session {
    /// With the service account of the pod that this process runs in.
    pub fn in_cluster() -> Result<Self> {
        Config::incluster().map(|config| Self::new(config, None)).map_err(unusable)
    }

    /// The given file, else `KUBECONFIG` or the home directory's. Only where there is none of these is it the pod's
    /// service account, since that leads to another cluster than a broken file was meant to.
    pub fn for_user(path: Option<&Path>, context: Option<&str>) -> Result<Self> {
        match kubeconfig::read(path)? {
            Some(kubeconfig) => Ok(session(load(kubeconfig, context)?, None)),
            None => match Self::in_cluster() {
                Ok(session) if context.is_none() => Ok(session),
                _ => Err(kubeconfig::absent()),
            },
        }
    }
}

/// Through a kubeconfig of one context, so that proxy settings are read as for any other.
fn direct(server: &str, authority: Option<&[u8]>, tokens: Arc<dyn Tokens>) -> Result<Session> {
    let cluster =
        json!({"server": server, "certificate-authority-data": authority.map(|pem| BASE64_STANDARD.encode(pem))});
    let kubeconfig = json!({
        "clusters": [{"name": "it", "cluster": cluster}], "contexts": [{"name": "it", "context": {"cluster": "it"}}],
    });
    let config = load(serde_json::from_value(kubeconfig).map_err(unusable)?, Some("it"))?;
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    if config.cluster_url.scheme_str() != Some("https") && !is_loopback {
        return Err(Error::permanent(
            "api_server_url must start with https://, or the token would be sent in the clear",
        ));
    }
    Ok(Session::new(config, Some(Box::new(tokens))))
}

#[async_trait]
impl Connector for KubeConnector {
    async fn connect(&self, cluster: &Cluster, access: Option<Access>) -> Result<Arc<dyn ClusterApi>> {
        let named = cluster.item("kubeconfig_context").filter(|name| !name.is_empty());
        let session = match (&self.kubeconfig, access) {
            (Some(file), _) => {
                let context = named.unwrap_or(cluster.id.as_str());
                session(load(file.only(context)?, Some(context))?, Some(&self.processes))
            }
            _ if named.is_some() => {
                return Err(Error::permanent("the config item kubeconfig_context is set, and --kubeconfig is not"));
            }
            (None, Some(Access { server, authority, tokens })) => direct(&server, Some(&authority), tokens)?,
            (None, None) if cluster.api_host().is_empty() => {
                return Err(Error::permanent(
                    "there is no way in; give --kubeconfig, or an api_server_url that starts with https://",
                ));
            }
            (None, None) => direct(&cluster.api_server_url, None, self.tokens.clone())?,
        };
        Ok(Arc::new(session))
    }
}
