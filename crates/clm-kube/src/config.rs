//! A kubeconfig's context, as the settings of a client. The `kube` crate's own reading fails on values of `NO_PROXY`
//! that kubectl accepts.

use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::yaml::suggestion;
use clm_engine::ports::{Error, Kind, Result};
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use kube::Config;
use kube::config::{Cluster, Kubeconfig};

/// A field that a kubeconfig has in base64, or else in a file.
pub fn data_or_file(what: &str, data: Option<&str>, file: Option<&str>) -> Result<Option<Vec<u8>>> {
    let bytes = match (data.filter(|it| !it.is_empty()), file.filter(|it| !it.is_empty())) {
        (Some(data), _) => BASE64_STANDARD
            .decode(data.split_whitespace().collect::<String>())
            .map_err(|_| format!("the kubeconfig's {what}-data is not base64")),
        (None, Some(path)) => std::fs::read(path).map_err(|error| format!("cannot read the {what} {path}: {error}")),
        (None, None) => return Ok(None),
    };
    bytes.map(Some).map_err(Error::permanent)
}

/// Only the first line: a parser's complaint goes on to quote the file, which holds keys.
pub(crate) fn unusable(error: impl std::error::Error) -> Error {
    Error::permanent(Error::chain(Kind::Permanent, &error).message.lines().next().unwrap_or_default())
}

fn variable(name: &str) -> Option<String> {
    [name.to_owned(), name.to_lowercase()].iter().find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()))
}

/// The entries of `NO_PROXY` that can apply to this port, as the matcher wants them.
fn exceptions(no_proxy: &str, port: u16) -> String {
    let entries = no_proxy.split(',').map(str::trim).filter(|it| !it.is_empty());
    let suffix = format!(":{port}");
    let hosts = entries.map(|entry| entry.strip_suffix(&suffix).unwrap_or(entry).trim_matches(['[', ']']));
    hosts.map(|host| host.strip_prefix("*.").unwrap_or(host)).collect::<Vec<_>>().join(",")
}

/// The kubeconfig's own holds whatever `NO_PROXY` says.
fn proxy(cluster: &Cluster, server: &Uri) -> Result<Option<Uri>> {
    let from_environment = || {
        let proxy = variable("HTTPS_PROXY")?;
        let exceptions = exceptions(&variable("NO_PROXY").unwrap_or_default(), server.port_u16().unwrap_or(443));
        // Only the exceptions are asked about. A proxy that cannot be used must be an error, and not be passed by.
        Matcher::builder().https("http://proxy.invalid").no(exceptions).build().intercept(server).map(|_| proxy)
    };
    let Some(proxy) = cluster.proxy_url.clone().filter(|it| !it.is_empty()).or_else(from_environment) else {
        return Ok(None);
    };
    let url = if proxy.contains("://") { proxy } else { format!("http://{proxy}") };
    url.parse().map(Some).map_err(|_| Error::permanent("the proxy's address is no URL"))
}

/// Without `context`, the current one.
pub fn load(kubeconfig: Kubeconfig, context: Option<&str>) -> Result<Config> {
    let lacks = |what: String| Error::permanent(format!("the kubeconfig has no {what}"));
    let name = context.or(kubeconfig.current_context.as_deref()).filter(|name| !name.is_empty());
    let name = name.ok_or_else(|| lacks("current context".to_owned()))?;
    let Some(context) = kubeconfig.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.as_ref()) else {
        let hint = suggestion(name, kubeconfig.contexts.iter().map(|context| context.name.as_str()));
        return Err(lacks(format!("context {name:?}{hint}")));
    };
    let cluster = kubeconfig.clusters.iter().find(|it| it.name == context.cluster).and_then(|it| it.cluster.as_ref());
    let cluster = cluster.ok_or_else(|| lacks(format!("cluster {:?}", context.cluster)))?;
    let server = cluster.server.as_deref().and_then(|server| server.parse::<Uri>().ok());
    let server = server.filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    let server =
        server.ok_or_else(|| Error::permanent("the API server's address is no URL that starts with https://"))?;

    let mut config = Config::new(server);
    config.proxy_url = proxy(cluster, &config.cluster_url)?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.disable_compression = cluster.disable_compression.unwrap_or_default();
    config.tls_server_name = cluster.tls_server_name.clone().filter(|name| !name.is_empty());
    let data = cluster.certificate_authority_data.as_deref();
    let file = cluster.certificate_authority.as_deref();
    if let Some(pem) = data_or_file("certificate-authority", data, file)? {
        let found = clm_tls::certificates(&pem).map_err(|fault| Error::permanent(fault).during("the authority"))?;
        config.root_cert = Some(found.iter().map(|certificate| certificate.to_vec()).collect());
    }
    if let Some(namespace) = context.namespace.clone().filter(|name| !name.is_empty()) {
        config.default_namespace = namespace;
    }
    let user = kubeconfig.auth_infos.iter().find(|it| Some(&it.name) == context.user.as_ref());
    config.auth_info = user.and_then(|it| it.auth_info.clone()).unwrap_or_default();
    if let Some(exec) = config.auth_info.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(cluster.try_into().map_err(unusable)?);
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_people_write_it() {
        let is_direct = |no_proxy: &str, server: &str| {
            let matcher = Matcher::builder().https("http://proxy.invalid").no(exceptions(no_proxy, 6443)).build();
            matcher.intercept(&server.parse().unwrap()).is_none()
        };
        for no_proxy in [",example.org", "example.org,", "a,, .example.org ", "*.example.org", "example.org:6443", "*"]
        {
            assert!(is_direct(no_proxy, "https://api.example.org:6443"), "{no_proxy}");
        }
        for no_proxy in ["", ",", "example.org:443", "ample.org"] {
            assert!(!is_direct(no_proxy, "https://api.example.org:6443"), "{no_proxy}");
        }
        assert!(is_direct("192.0.2.0/24,", "https://192.0.2.1:6443"));
    }
}
