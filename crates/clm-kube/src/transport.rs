//! The HTTP client for one API server. The `kube` crate's own has no way to give it the certificates that only
//! [`clm_tls`] accepts.

use std::sync::Arc;

use clm_engine::ports::{Error, Result};
use clm_tls::Verifier;
use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::{Client, Config};
use rustls::ClientConfig;
use rustls::sign::SingleCertAndKey;
use tower::{BoxError, Service, ServiceBuilder};
use tower_http::decompression::DecompressionLayer;

use crate::config::{data_or_file, unusable};

fn tls(config: &Config) -> Result<ClientConfig> {
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let mut rest = config.clone();
    let user = &mut rest.auth_info;
    let chain = user.client_certificate_data.take();
    let chain_file = user.client_certificate.take();
    let chain = data_or_file("client-certificate", chain.as_deref(), chain_file.as_deref())?;
    // Only serialising gives the key's text back.
    let key = serde_json::json!(&*user)["client-key-data"].take();
    let key = data_or_file("client-key", key.as_str(), user.client_key.take().as_deref())?;
    user.client_key_data = None;

    let mut tls = rest.rustls_client_config().map_err(unusable)?;
    match (chain, key) {
        (Some(chain), Some(key)) => {
            let identity = clm_tls::identity(&chain, &key).map_err(Error::permanent)?;
            tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        }
        (None, None) => {}
        _ => return Err(Error::permanent("a client certificate and its key are needed together")),
    }
    // A pod's own authority is in a file that is read again when it changes.
    let is_fixed = config.root_cert_file.is_none() && !config.accept_invalid_certs;
    if let Some(authorities) = config.root_cert.clone()
        && is_fixed
    {
        let verifier = Verifier::with_authorities(authorities.into_iter().map(Into::into).collect());
        tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    Ok(tls)
}

pub fn client(config: &Config) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    let tls = tls(config)?;
    tcp.enforce_http(false);
    let Some(url) = &config.proxy_url else { return over(tcp, tls, config) };
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    match proxy.as_ref().map(|proxy| (proxy, proxy.uri().scheme_str())) {
        Some((proxy, Some("socks5" | "socks5h"))) => {
            let socks = SocksV5::new(proxy.uri().clone(), tcp);
            match proxy.raw_auth() {
                Some((user, password)) => over(socks.with_auth(user.to_owned(), password.to_owned()), tls, config),
                None => over(socks, tls, config),
            }
        }
        Some((proxy, Some("http" | "https"))) => {
            let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http().enable_http1();
            let tunnel = Tunnel::new(proxy.uri().clone(), to_proxy.wrap_connector(tcp));
            match proxy.basic_auth() {
                Some(login) => over(tunnel.with_auth(login.clone()), tls, config),
                None => over(tunnel, tls, config),
            }
        }
        _ => Err(Error::permanent("the proxy's address must start with http://, https:// or socks5://")),
    }
}

fn over<C>(connector: C, tls: ClientConfig, config: &Config) -> Result<Client>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: std::error::Error + Send + Sync + 'static,
{
    let mut secure = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        secure = secure.with_server_name_resolver(FixedServerNameResolver::new(name.try_into().map_err(unusable)?));
    }
    let mut timed = TimeoutConnector::new(secure.enable_http1().wrap_connector(connector));
    timed.set_connect_timeout(config.connect_timeout);
    timed.set_read_timeout(config.read_timeout);
    timed.set_write_timeout(config.write_timeout);
    timed.set_reset_reader_on_write(config.reset_reader_on_write);
    let mut pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(!config.disable_compression))
        .option_layer(config.auth_layer().map_err(unusable)?)
        .layer(config.extra_headers_layer().map_err(unusable)?)
        .map_err(BoxError::from)
        .service(pool.pool_timer(TokioTimer::new()).build::<_, kube::client::Body>(timed));
    Ok(Client::new(service, config.default_namespace.clone()))
}
