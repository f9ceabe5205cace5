//! Who may read, give orders, and set off a poll. The secrets' files are read for each request, so that they can be
//! rotated. No cookie is ever set or believed, so another site's page cannot act for the operator.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use clm_engine::TokenFile;
use clm_engine::ports::Tokens;
use hmac::Mac;
use tokio::sync::Semaphore;

use crate::status::refuse;
use crate::tokens::{Holder, Role, is_same, signer};
use crate::{LARGEST_PUSH, ServingCertificate, TokenList, WEBHOOK, Web};

const LARGEST_ORDER: usize = 2 << 20;
/// GitHub gives up on a delivery after as long.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Turns to read a body whose signature cannot be checked before its end. A sender that shows a secret needs none, so
/// strangers cannot keep an order out.
static UNPROVEN_BODIES: Semaphore = Semaphore::const_new(4);

pub type Denial = (StatusCode, String);

/// Who may read without a token.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Readers {
    #[default]
    Nobody,
    /// The server listens on loopback alone.
    Local,
    Anybody,
}

#[derive(Clone, Default)]
pub struct Access {
    pub readers: Readers,
    pub token_file: Option<PathBuf>,
    pub webhook_secret_file: Option<PathBuf>,
    pub certificate: Option<Arc<ServingCertificate>>,
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Another site can point a name of its own at loopback, and a proxy can lead there from anywhere.
fn names_loopback(headers: &HeaderMap) -> bool {
    let Some(authority) = header(headers, "host").and_then(|host| host.parse::<Authority>().ok()) else { return false };
    let host = authority.host().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn lacks_flag(flag: &str) -> Denial {
    (StatusCode::FORBIDDEN, format!("the controller was started without {flag}, so it takes no such request"))
}

/// GitHub signs the body, and GitLab sends the secret.
pub enum WebhookProof {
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

impl WebhookProof {
    pub fn check(&self, body: &[u8]) -> Result<(), Denial> {
        let Self::Signature { secret, signature } = self else { return Ok(()) };
        signer(secret, body).and_then(|mac| mac.verify_slice(signature).ok()).ok_or_else(unproven)
    }
}

impl Access {
    fn holder(&self, headers: &HeaderMap) -> Result<Holder, Denial> {
        let path = self.token_file.as_ref().ok_or_else(|| lacks_flag("--api-token-file"))?;
        let tokens = TokenList::read(path).map_err(|fault| {
            // The caller may be anybody, so only the log names the file and the line.
            tracing::warn!("a request is refused, since the file of --api-token-file is unusable: {fault}");
            (
                StatusCode::FORBIDDEN,
                "the file of --api-token-file is unusable; the controller's log says why".to_owned(),
            )
        })?;
        let given = header(headers, "authorization").and_then(|value| value.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let holder = given.and_then(|(_, token)| tokens.holder_of(token.trim()));
        holder.ok_or((StatusCode::UNAUTHORIZED, "the bearer token is missing or wrong".to_owned()))
    }

    pub(crate) fn check_reading(&self, headers: &HeaderMap) -> Result<(), Denial> {
        match self.readers {
            Readers::Anybody => Ok(()),
            Readers::Local if names_loopback(headers) => Ok(()),
            _ if self.token_file.is_none() => {
                let advice = "start the controller with --api-token-file, or with --open-status";
                Err((StatusCode::UNAUTHORIZED, format!("beyond loopback, reading needs a token; {advice}")))
            }
            _ => self.holder(headers).map(drop),
        }
    }

    pub(crate) fn check_order(&self, headers: &HeaderMap) -> Result<Holder, Denial> {
        let holder = Some(self.holder(headers)?).filter(|holder| holder.role == Role::Order);
        holder.ok_or((StatusCode::FORBIDDEN, "this token has the role read, and cannot give orders".to_owned()))
    }

    pub(crate) async fn webhook_proof(&self, headers: &HeaderMap) -> Result<WebhookProof, Denial> {
        let path = self.webhook_secret_file.clone().ok_or_else(|| lacks_flag("--webhook-secret-file"))?;
        let secret = TokenFile(path).token(false).await.map_err(|_| {
            (StatusCode::FORBIDDEN, "the file of --webhook-secret-file is empty or cannot be read".to_owned())
        })?;
        if header(headers, "x-gitlab-token").is_some_and(|token| is_same(token, secret.expose())) {
            return Ok(WebhookProof::Token);
        }
        let signature = header(headers, "x-hub-signature-256").and_then(|value| value.strip_prefix("sha256="));
        match signature.and_then(|digits| hex::decode(digits).ok()) {
            Some(signature) if signature.len() == 32 => {
                Ok(WebhookProof::Signature { secret: secret.expose().to_owned(), signature })
            }
            _ => Err(unproven()),
        }
    }
}

/// Tells the page what its token is good for.
pub async fn holder(State(web): State<Web>, headers: HeaderMap) -> Response {
    web.access.holder(&headers).map_or_else(|(status, why)| refuse(status, why), |holder| Json(holder).into_response())
}

/// Reads a body only if its headers may be right, and only so much of it for so long. It comes before a standby
/// passes a request on, which reads the body too.
pub async fn admit(State(web): State<Web>, request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    let terms = if parts.uri.path() == WEBHOOK {
        web.access.webhook_proof(&parts.headers).await.map(|proof| (LARGEST_PUSH, matches!(proof, WebhookProof::Token)))
    } else if parts.uri.path().starts_with("/api/v1/orders/") || parts.method == Method::POST {
        web.access.check_order(&parts.headers).map(|_| (LARGEST_ORDER, true))
    } else if let Err(denial) = web.access.check_reading(&parts.headers) {
        Err(denial)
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
