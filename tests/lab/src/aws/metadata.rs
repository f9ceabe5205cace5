//! A stand-in for the instance metadata service, on loopback.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::http::{HeaderMap, Method, StatusCode, Uri};

use crate::lock;

/// By their path below `meta-data/`.
pub type Facts = Arc<Mutex<BTreeMap<&'static str, String>>>;

/// Gives its URL. Like version 2 of the real one, it wants a token.
pub async fn serve(facts: Facts) -> Result<String> {
    let answer = async move |method: Method, uri: Uri, headers: HeaderMap| {
        let found = lock(&facts).get(uri.path().trim_start_matches("/latest/meta-data/")).cloned();
        let (status, body) = match found {
            _ if method == Method::PUT => (StatusCode::OK, "token".to_owned()),
            _ if !headers.contains_key("x-aws-ec2-metadata-token") => (StatusCode::UNAUTHORIZED, String::new()),
            Some(text) => (StatusCode::OK, text),
            None => (StatusCode::NOT_FOUND, String::new()),
        };
        (status, [("x-aws-ec2-metadata-token-ttl-seconds", "21600")], body)
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    Ok(url)
}
