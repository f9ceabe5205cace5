//! The little that is needed of STS, S3 and KMS.

use axum::Json;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_sim::aws::{Account, Refusal};
use serde_json::{Value, json};

use super::query::Query;

pub fn sts(account: &Account, query: &Query) -> Result<Value, Refusal> {
    match (query.get("Action"), query.get("RoleArn").split(':').collect::<Vec<_>>().as_slice()) {
        ("GetCallerIdentity", _) => Ok(json!({"Account": account.id})),
        ("AssumeRole", ["arn", "aws", "iam", "", id, "role/clm"]) => {
            let end = format!("{:.0}", account.now + jiff::SignedDuration::from_hours(1));
            Ok(json!({
                "Credentials": {"AccessKeyId": format!("dummy{id}"), "SecretAccessKey": "dummy", "SessionToken": "dummy", "Expiration": end},
            }))
        }
        ("AssumeRole", _) => Err(Refusal {
            code: "AccessDenied",
            message: format!("not authorized to perform sts:AssumeRole on {}", query.get("RoleArn")),
        }),
        (action, _) => super::not_modelled(action),
    }
}

pub fn s3(account: &mut Account, request: &Parts, body: &[u8]) -> Response {
    let path = request.uri.path().trim_start_matches('/');
    let (name, key) = path.split_once('/').unwrap_or((path, ""));
    let status = match (request.method.as_str(), account.buckets.get_mut(name)) {
        ("PUT", None) if key.is_empty() => {
            account.buckets.insert(name.to_owned(), Default::default()).map_or(StatusCode::OK, |_| StatusCode::CONFLICT)
        }
        ("PUT", Some(_)) if key.is_empty() => {
            return (StatusCode::CONFLICT, "<Error><Code>BucketAlreadyOwnedByYou</Code></Error>").into_response();
        }
        ("PUT", Some(objects)) => {
            objects.insert(key.to_owned(), body.to_vec());
            StatusCode::OK
        }
        ("HEAD", Some(objects)) if key.is_empty() || objects.contains_key(key) => StatusCode::OK,
        ("HEAD" | "PUT", _) => StatusCode::NOT_FOUND,
        _ => StatusCode::METHOD_NOT_ALLOWED,
    };
    status.into_response()
}

fn json_error(status: StatusCode, code: &'static str) -> Response {
    (status, [("x-amzn-errortype", code)], Json(json!({"__type": code, "message": code}))).into_response()
}

/// A ciphertext is its plaintext backwards.
pub fn kms(target: &str, body: &[u8]) -> Response {
    let request: Value = serde_json::from_slice(body).unwrap_or_default();
    let reversed = |key: &str| {
        BASE64_STANDARD.encode(
            BASE64_STANDARD
                .decode(request[key].as_str().unwrap_or_default())
                .into_iter()
                .flatten()
                .rev()
                .collect::<Vec<_>>(),
        )
    };
    match target {
        "TrentService.Encrypt" => Json(json!({"CiphertextBlob": reversed("Plaintext")})).into_response(),
        "TrentService.Decrypt" => Json(json!({"Plaintext": reversed("CiphertextBlob")})).into_response(),
        "TrentService.DescribeKey" => {
            Json(json!({"KeyMetadata": {"KeyId": "1", "Arn": "arn:aws:kms:eu-central-1:0:key/1"}})).into_response()
        }
        _ => json_error(StatusCode::BAD_REQUEST, "NotModelled"),
    }
}
