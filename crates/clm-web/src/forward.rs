//! A standby passes requests on to the leader, so that one Service can stand in front of all the replicas.

use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use clm_engine::status::StatusWatch;

use crate::LARGEST_PUSH;
use crate::status::refuse;

/// Marks a request that has been passed on. Two replicas that each take the other for the leader would never end.
const FORWARDED: &str = "x-clm-forwarded";
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Forwarder {
    status: StatusWatch,
    client: reqwest::Client,
}

impl Forwarder {
    /// It speaks plain HTTP, and so needs no certificates to be installed.
    pub fn new(status: StatusWatch) -> reqwest::Result<Self> {
        let client =
            reqwest::Client::builder().no_proxy().tls_certs_only([]).redirect(reqwest::redirect::Policy::none());
        Ok(Self { status, client: client.connect_timeout(Duration::from_secs(3)).timeout(TIMEOUT).build()? })
    }
}

pub async fn to_leader(
    State(Forwarder { status, client }): State<Forwarder>,
    request: Request,
    next: Next,
) -> Response {
    let leader = status.borrow().leader.clone().filter(|_| !request.headers().contains_key(FORWARDED));
    let Some(leader) = leader else { return next.run(request).await };
    let (mut parts, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, LARGEST_PUSH).await else {
        return refuse(StatusCode::PAYLOAD_TOO_LARGE, "the body is too large, or broke off");
    };
    for name in ["host", "connection", "transfer-encoding", "content-length", "expect"] {
        parts.headers.remove(name);
    }
    parts.headers.insert(FORWARDED, HeaderValue::from_static("true"));
    let ask = async {
        let url = format!("http://{leader}{}", parts.uri.path_and_query().map_or("", |path| path.as_str()));
        let answer = client.request(parts.method, url).headers(parts.headers).body(body).send().await?;
        let kind = answer.headers().get(CONTENT_TYPE).map(|kind| [(CONTENT_TYPE, kind.clone())]);
        reqwest::Result::Ok((answer.status(), kind, answer.bytes().await?).into_response())
    };
    ask.await
        .unwrap_or_else(|_| refuse(StatusCode::SERVICE_UNAVAILABLE, format!("the leader at {leader} does not answer")))
}
