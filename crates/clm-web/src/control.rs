//! The routes that change something. Each needs a secret from a file, and is refused if there is none.

use std::path::PathBuf;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use clm_core::fleet::Command;
use clm_engine::controller::Refusal;
use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::Web;
use crate::status::refuse;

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

pub async fn order(State(web): State<Web>, Path(command): Path<Command>, headers: HeaderMap, body: Bytes) -> Response {
    let obey = async {
        let secret = secret(web.token_file.as_ref(), "--api-token-file")?;
        if !header(&headers, "authorization")
            .and_then(|value| value.strip_prefix("Bearer "))
            .is_some_and(|token| is_same(token, &secret))
        {
            return Err((StatusCode::UNAUTHORIZED, "the bearer token is missing or wrong".to_owned()));
        }
        let request = serde_json::from_slice(&body)
            .map_err(|error| (StatusCode::BAD_REQUEST, format!("the body is no order: {error}")))?;
        web.controller.order(command, request).await.map_err(|refusal| match refusal {
            Refusal::Invalid(why) => (StatusCode::UNPROCESSABLE_ENTITY, why),
            Refusal::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
        })
    };
    obey.await.map_or_else(|(status, why)| refuse(status, why), |order| Json(order).into_response())
}

/// GitHub signs the body, and GitLab sends the secret. Nothing in the body is believed: it only sets off a poll.
pub async fn webhook(State(web): State<Web>, headers: HeaderMap, body: Bytes) -> Response {
    let secret = match secret(web.webhook_secret_file.as_ref(), "--webhook-secret-file") {
        Ok(secret) => secret,
        Err((status, why)) => return refuse(status, why),
    };
    let signature =
        header(&headers, "x-hub-signature-256").and_then(|value| hex::decode(value.strip_prefix("sha256=")?).ok());
    let is_signed =
        signature.zip(signer(&secret, &body)).is_some_and(|(signature, mac)| mac.verify_slice(&signature).is_ok());
    if !is_signed && !header(&headers, "x-gitlab-token").is_some_and(|token| is_same(token, &secret)) {
        return refuse(StatusCode::UNAUTHORIZED, "the signature or the token is missing or wrong");
    }
    if web.controller.board.borrow().standby {
        return refuse(StatusCode::SERVICE_UNAVAILABLE, "this replica is not the leader");
    }
    web.controller.trigger.pull();
    StatusCode::ACCEPTED.into_response()
}
