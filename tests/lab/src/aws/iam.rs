//! Refuses any action that the policies in `deploy/iam` do not allow. Their resources and conditions are not read.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use axum::http::request::Parts;
use clm_sim::aws::Refusal;
use serde_json::Value;

use super::query::Query;

/// `clm-agent` has credentials of its own, which have this in their key.
pub const AGENT_KEY: &str = "dummy-agent";

fn allowed(files: &[&str]) -> BTreeSet<String> {
    let read = |file: &&str| {
        let text = std::fs::read(crate::checkout(&format!("deploy/iam/{file}.json"))).ok()?;
        serde_json::from_slice::<Value>(&text).ok()?["Statement"].as_array().cloned()
    };
    let statements = files.iter().filter_map(read).flatten().filter(|statement| statement["Effect"] == "Allow");
    let actions = statements
        .flat_map(|statement| statement["Action"].as_array().cloned().unwrap_or(vec![statement["Action"].clone()]));
    actions.filter_map(|action| action.as_str().map(str::to_owned)).collect()
}

static CONTROLLER: LazyLock<BTreeSet<String>> =
    LazyLock::new(|| allowed(&["controller", "cluster-account", "decommission"]));
static AGENT: LazyLock<BTreeSet<String>> = LazyLock::new(|| allowed(&["agent"]));

/// IAM's name for a request.
fn action<'a>(service: &str, request: &'a Parts, query: &'a Query) -> &'a str {
    let (path, target) = (request.uri.path().trim_matches('/'), request.headers.get("x-amz-target"));
    match (service, request.method.as_str(), path.contains('/')) {
        ("s3", "HEAD", false) => "ListBucket",
        ("s3", "HEAD", true) => "GetObject",
        ("s3", "PUT", false) => "CreateBucket",
        ("s3", "PUT", true) => "PutObject",
        ("eks", ..) => super::eks::route(request).0,
        ("route53", "GET", _) if path.ends_with("hostedzone") => "ListHostedZones",
        ("route53", "GET", _) => "ListResourceRecordSets",
        ("route53", "POST", _) => "ChangeResourceRecordSets",
        ("kms", ..) => target.and_then(|target| target.to_str().ok()?.rsplit('.').next()).unwrap_or_default(),
        _ => query.get("Action"),
    }
}

pub fn denial(service: &str, request: &Parts, query: &Query, policies: Option<&[&str]>) -> Option<Refusal> {
    let signature = request.headers.get("authorization").and_then(|value| value.to_str().ok()).unwrap_or_default();
    let chosen = policies.map(allowed);
    let policy = if signature.contains(AGENT_KEY) { &AGENT } else { chosen.as_ref().unwrap_or(&CONTROLLER) };
    let action = format!("{service}:{}", action(service, request, query));
    // No policy is needed for it, and none can deny it.
    let is_allowed = action == "sts:GetCallerIdentity" || policy.contains(&action);
    (!is_allowed).then(|| Refusal { code: "AccessDenied", message: format!("not authorized to perform {action}") })
}
