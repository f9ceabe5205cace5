//! A standby passes requests on to the leader, so that one Service can stand in front of all the replicas.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use clm_engine::status::StatusWatch;
use clm_tls::Verifier;

use crate::connections::IDLE_TIMEOUT;
use crate::status::refuse;
use crate::{LARGEST_PUSH, ServingCertificate};

/// Marks a request that has been passed on. Two replicas that each take the other for the leader would never end.
const FORWARDED: &str = "x-clm-forwarded";
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Forwarder {
    status: StatusWatch,
    client: reqwest::Client,
    scheme: &'static str,
}

impl Forwarder {
    /// No certificate has a pod's address, so with TLS the leader is known by having the same one as this replica.
    pub fn new(status: StatusWatch, certificate: Option<Arc<ServingCertificate>>) -> std::io::Result<Self> {
        let scheme = if certificate.is_some() { "https" } else { "http" };
        let verifier = Verifier::pinned(move |shown| certificate.as_ref().is_some_and(|own| own.has_held(shown)));
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_backend_preconfigured(verifier.into_client_config().map_err(std::io::Error::other)?)
            .redirect(reqwest::redirect::Policy::none())
            .pool_idle_timeout(IDLE_TIMEOUT / 2)
            .connect_timeout(Duration::from_secs(3))
            .timeout(TIMEOUT);
        Ok(Self { status, client: client.build().map_err(std::io::Error::other)?, scheme })
    }
}

pub async fn to_leader(
    State(Forwarder { status, client, scheme }): State<Forwarder>,
    request: Request,
    next: Next,
) -> Response {
    if request.headers().contains_key(FORWARDED) {
        return next.run(request).await;
    }
    let leader = status.borrow().leader.clone();
    let Some(leader) = leader else { return next.run(request).await };
    let (mut parts, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, LARGEST_PUSH).await else {
        return refuse(StatusCode::PAYLOAD_TOO_LARGE, "the body is too large, or broke off");
    };
    for name in ["connection", "transfer-encoding", "content-length", "expect"] {
        parts.headers.remove(name);
    }
    parts.headers.insert(FORWARDED, HeaderValue::from_static("true"));
    let ask = async {
        let url = format!("{scheme}://{leader}{}", parts.uri.path_and_query().map_or("", |path| path.as_str()));
        let answer = client.request(parts.method, url).headers(parts.headers).body(body).send().await?;
        let kind = answer.headers().get(CONTENT_TYPE).map(|kind| [(CONTENT_TYPE, kind.clone())]);
        reqwest::Result::Ok((answer.status(), kind, answer.bytes().await?).into_response())
    };
    ask.await
        .unwrap_or_else(|_| refuse(StatusCode::SERVICE_UNAVAILABLE, format!("the leader at {leader} does not answer")))
}
