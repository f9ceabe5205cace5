//! The routes that change something. Each needs a secret from a file, and is refused if there is none.

use std::path::PathBuf;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use clm_core::fleet::Command;
use clm_engine::controller::Refusal;
use hmac::{Hmac, Mac};
use sha2::Sha256;
use tokio::sync::Semaphore;

use crate::status::refuse;
use crate::{LARGEST_PUSH, WEBHOOK, Web};

const LARGEST_ORDER: usize = 2 << 20;
/// GitHub gives up on a delivery after as long.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Turns to read a body whose signature cannot be checked before its end. A sender that shows a secret needs none, so
/// strangers cannot keep an order out.
static UNPROVEN_BODIES: Semaphore = Semaphore::const_new(4);

type Denial = (StatusCode, String);

/// It is read for each request, so that it can be rotated.
fn secret(file: Option<&PathBuf>, flag: &str) -> Result<String, Denial> {
    let file = file.ok_or((
        StatusCode::FORBIDDEN,
        format!("the controller was started without {flag}, so it takes no such request"),
    ))?;
    let text = std::fs::read_to_string(file).map(|text| text.trim().to_owned());
    text.ok()
        .filter(|text| !text.is_empty())
        .ok_or((StatusCode::FORBIDDEN, format!("the file of {flag} is empty or cannot be read")))
}

fn signer(key: &str, message: &[u8]) -> Option<Hmac<Sha256>> {
    Hmac::new_from_slice(key.as_bytes()).ok().map(|mac: Hmac<Sha256>| mac.chain_update(message))
}

/// In a time that does not tell how much of it was right.
fn is_same(given: &str, secret: &str) -> bool {
    signer(secret, given.as_bytes())
        .zip(signer(secret, secret.as_bytes()))
        .is_some_and(|(given, right)| given.verify(&right.finalize().into_bytes()).is_ok())
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn check_bearer(web: &Web, headers: &HeaderMap) -> Result<(), Denial> {
    let secret = secret(web.token_file.as_ref(), "--api-token-file")?;
    match header(headers, "authorization").and_then(|value| value.strip_prefix("Bearer ")) {
        Some(token) if is_same(token, &secret) => Ok(()),
        _ => Err((StatusCode::UNAUTHORIZED, "the bearer token is missing or wrong".to_owned())),
    }
}

/// GitHub signs the body, and GitLab sends the secret.
enum Proof {
    Token,
    /// It is yet to be checked against the body.
    Signature {
        secret: String,
        signature: Vec<u8>,
    },
}

fn unproven() -> Denial {
    (StatusCode::UNAUTHORIZED, "the signature or the token is missing or wrong".to_owned())
}

fn proof(web: &Web, headers: &HeaderMap) -> Result<Proof, Denial> {
    let secret = secret(web.webhook_secret_file.as_ref(), "--webhook-secret-file")?;
    if header(headers, "x-gitlab-token").is_some_and(|token| is_same(token, &secret)) {
        return Ok(Proof::Token);
    }
    match header(headers, "x-hub-signature-256").and_then(|value| hex::decode(value.strip_prefix("sha256=")?).ok()) {
        Some(signature) if signature.len() == 32 => Ok(Proof::Signature { secret, signature }),
        _ => Err(unproven()),
    }
}

/// Reads a body only if its headers may be right, and only so much of it for so long. It comes before a standby
/// passes a request on, which reads the body too.
pub async fn admit(State(web): State<Web>, request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let terms = if parts.uri.path() == WEBHOOK {
        proof(&web, &parts.headers).map(|proof| (LARGEST_PUSH, matches!(proof, Proof::Token)))
    } else if parts.uri.path().starts_with("/api/v1/orders/") || parts.method == Method::POST {
        check_bearer(&web, &parts.headers).map(|()| (LARGEST_ORDER, true))
    } else {
        return next.run(Request::from_parts(parts, Body::empty())).await;
    };
    let (limit, is_proven) = match terms {
        Ok(terms) => terms,
        Err((status, why)) => return refuse(status, why),
    };
    let read = async move {
        let turn = if is_proven { None } else { UNPROVEN_BODIES.acquire().await.ok() };
        (turn, axum::body::to_bytes(body, limit).await)
    };
    // The turn lasts for as long as the body is held.
    let (_turn, bytes) = match tokio::time::timeout(BODY_TIMEOUT, read).await {
        Ok((turn, Ok(bytes))) => (turn, bytes),
        Ok(_) => {
            let why = format!("the body is larger than {} MiB, or broke off", limit >> 20);
            return refuse(StatusCode::PAYLOAD_TOO_LARGE, why);
        }
        Err(_) => {
            let why = format!("the body did not arrive within {} s", BODY_TIMEOUT.as_secs());
            return refuse(StatusCode::REQUEST_TIMEOUT, why);
        }
    };
    next.run(Request::from_parts(parts, Body::from(bytes))).await
}

fn denial(refusal: Refusal) -> Denial {
    match refusal {
        Refusal::Invalid(why) => (StatusCode::UNPROCESSABLE_ENTITY, why),
        Refusal::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
    }
}

pub async fn sync(State(web): State<Web>, Path(cluster): Path<String>, headers: HeaderMap, body: Bytes) -> Response {
    let work = async {
        check_bearer(&web, &headers)?;
        let options = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
            .map_err(|error| (StatusCode::BAD_REQUEST, format!("the body has no options for a sync: {error}")))?;
        web.controller.sync(cluster, options).await.map_err(denial)
    };
    let answer = |report| Json(serde_json::json!({"drift": report})).into_response();
    work.await.map_or_else(|(status, why)| refuse(status, why), answer)
}

pub async fn order(State(web): State<Web>, Path(command): Path<Command>, headers: HeaderMap, body: Bytes) -> Response {
    let obey = async {
        check_bearer(&web, &headers)?;
        let request = serde_json::from_slice(&body)
            .map_err(|error| (StatusCode::BAD_REQUEST, format!("the body is no order: {error}")))?;
        web.controller.order(command, request).await.map_err(denial)
    };
    obey.await.map_or_else(|(status, why)| refuse(status, why), |order| Json(order).into_response())
}

/// Nothing in the body is believed: it only sets off a poll.
pub async fn webhook(State(web): State<Web>, headers: HeaderMap, body: Bytes) -> Response {
    let checked = proof(&web, &headers).and_then(|proof| match proof {
        Proof::Token => Ok(()),
        Proof::Signature { secret, signature } => {
            signer(&secret, &body).and_then(|mac| mac.verify_slice(&signature).ok()).ok_or_else(unproven)
        }
    });
    if let Err((status, why)) = checked {
        return refuse(status, why);
    }
    if web.controller.status.borrow().standby {
        return refuse(StatusCode::SERVICE_UNAVAILABLE, "this replica is not the leader");
    }
    web.controller.trigger.pull();
    StatusCode::ACCEPTED.into_response()
}
