//! Reads why the API server has not taken an object.

use clm_core::list_briefly;
use clm_core::manifest::Manifest;
use clm_engine::ports::{Code, Error, Kind};

use crate::session::Reply;

/// These come with the status 500.
const MALFORMED: [&str; 4] =
    ["failed to create typed patch object", "failed to convert", "request is too large", "message larger than max"];
const RETIRED_VERSION: [&str; 2] = ["invalid group/version", "failed to prune fields"];
const DENIED: [&str; 2] = ["denied the request", "denied request"];
const IMMUTABLE: [&str; 6] = [
    "is immutable",
    "may not change once set",
    "may not be changed",
    "cannot change roleRef",
    "updates to statefulset spec for fields other than",
    "updates to parameters are forbidden",
];
/// A new namespace gets it a moment later.
const NO_DEFAULT_ACCOUNT: &str = r#"serviceaccount "default" not found"#;

fn mentions(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

/// The paths of the fields that the server objects to.
pub fn fields(reply: &Reply) -> Vec<String> {
    reply.status().details.into_iter().flat_map(|details| details.causes).map(|cause| cause.field).collect()
}

/// The live object has a manager from an API version that is gone.
pub fn is_about_retired_version(reply: &Reply) -> bool {
    reply.code() >= 300 && mentions(&reply.status().message, &RETIRED_VERSION)
}

fn immutable_fields(reply: &Reply) -> Vec<String> {
    let causes = reply.status().details.into_iter().flat_map(|details| details.causes);
    causes.filter(|cause| mentions(&cause.message, &IMMUTABLE)).map(|cause| cause.field).collect()
}

pub fn of(manifest: &Manifest, reply: &Reply) -> Option<Error> {
    let error = reply.ok().err()?;
    let is_denied = mentions(&error.message, &DENIED);
    let is_invalid = !is_denied && (matches!(reply.code(), 400 | 413 | 422) || mentions(&error.message, &MALFORMED));
    let immutable = immutable_fields(reply);
    let (kind, code) = if is_invalid {
        (Kind::Permanent, if immutable.is_empty() { Code::Invalid } else { Code::Immutable })
    } else if is_denied {
        (Kind::Permanent, Code::Unspecified)
    } else if error.message.contains("failed calling webhook") {
        (Kind::Transient, Code::WebhookDown)
    } else if error.message.contains(NO_DEFAULT_ACCOUNT) {
        (Kind::Transient, Code::Unspecified)
    } else {
        (error.kind, error.code)
    };
    // The server quotes the values that it rejects.
    let message = if is_invalid && !immutable.is_empty() {
        format!(
            "{} cannot be changed; to make the object anew, list it under pre_apply in deletions.yaml",
            list_briefly(immutable)
        )
    } else if manifest.is_secret() && (is_invalid || matches!(reply.code(), 400 | 422)) {
        let place = match fields(reply).join(", ") {
            fields if fields.is_empty() => "check that its values are strings, and in base64 under data".to_owned(),
            fields => format!("look at {fields}"),
        };
        format!("the API server rejects it, in words that may quote the secret; {place}")
    } else {
        error.message
    };
    Some(Error { kind, code, message })
}
