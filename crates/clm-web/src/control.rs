//! The routes that change something. Each needs a secret from a file, and is refused if there is none.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use clm_core::fleet::{Command, Request};
use clm_engine::controller::Refusal;

use crate::Web;
use crate::access::Denial;
use crate::status::refuse;

fn denial(refusal: Refusal) -> Denial {
    match refusal {
        Refusal::Invalid(why) => (StatusCode::UNPROCESSABLE_ENTITY, why),
        Refusal::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
    }
}

pub async fn sync(State(web): State<Web>, Path(cluster): Path<String>, headers: HeaderMap, body: Bytes) -> Response {
    let work = async {
        web.access.check_order(&headers)?;
        let options = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
            .map_err(|error| (StatusCode::BAD_REQUEST, format!("the body has no options for a sync: {error}")))?;
        web.controller.sync(cluster, options).await.map_err(denial)
    };
    let answer = |report| Json(serde_json::json!({"drift": report})).into_response();
    work.await.map_or_else(|(status, why)| refuse(status, why), answer)
}

pub async fn order(State(web): State<Web>, Path(command): Path<Command>, headers: HeaderMap, body: Bytes) -> Response {
    let obey = async {
        let holder = web.access.check_order(&headers)?;
        let request: Request = serde_json::from_slice(&body)
            .map_err(|error| (StatusCode::BAD_REQUEST, format!("the body is no order: {error}")))?;
        web.controller.order(command, Request { by: holder.author(&request.by), ..request }).await.map_err(denial)
    };
    obey.await.map_or_else(|(status, why)| refuse(status, why), |order| Json(order).into_response())
}

/// Nothing in the body is believed: it only sets off a poll.
pub async fn webhook(State(web): State<Web>, headers: HeaderMap, body: Bytes) -> Response {
    if let Err((status, why)) = web.access.webhook_proof(&headers).await.and_then(|proof| proof.check(&body)) {
        return refuse(status, why);
    }
    if web.controller.status.borrow().standby {
        return refuse(StatusCode::SERVICE_UNAVAILABLE, "this replica is not the leader");
    }
    web.controller.trigger.pull();
    StatusCode::ACCEPTED.into_response()
}
