//! Serves the model of AWS in the services' own wire protocols. It refuses what it does not model.

mod auto_scaling;
mod cloud_formation;
mod compute;
mod dns;
mod eks;
mod iam;
pub mod metadata;
mod others;
mod query;
mod remnants;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::request::Parts;
use axum::response::Response;
use clm_sim::aws::{Account, Refusal};
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use crate::lock;
pub use iam::AGENT_KEY;
use query::Query;

#[derive(Default)]
pub struct Control {
    /// Every so many requests, one is throttled.
    pub throttle_every: Option<usize>,
    /// The account and the action of each request that was not throttled.
    pub calls: Vec<(String, String)>,
    pub throttled: usize,
    /// The actions of those that `clm-agent` sent.
    pub agent_calls: Vec<String>,
    /// The names of the files in `deploy/iam` that `clm` has, if not those for making and deleting clusters.
    pub policies: Option<Vec<&'static str>>,
    /// The requests that the shipped IAM policies do not allow.
    pub denied: Vec<String>,
    /// What DescribeCluster says of the way into each cluster, by name.
    pub eks_access: BTreeMap<String, Value>,
}

impl Control {
    /// The calls that may have changed something.
    pub fn changes(&self) -> Vec<&(String, String)> {
        let reads = ["Describe", "Get", "List", "AssumeRole", "HEAD", "GET", "TrentService"];
        self.calls.iter().filter(|(_, action)| !reads.iter().any(|read| action.starts_with(read))).collect()
    }
}

#[derive(Clone)]
struct Server {
    accounts: Vec<Arc<Mutex<Account>>>,
    control: Arc<Mutex<Control>>,
}

pub struct Endpoint {
    pub url: String,
    pub control: Arc<Mutex<Control>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

/// What keeps the SDK on loopback: an endpoint, a region, dummy credentials, and no other place to look.
pub fn environment(url: &str) -> [(&str, &str); 9] {
    [
        ("AWS_ENDPOINT_URL", url),
        ("AWS_REGION", "eu-central-1"),
        ("AWS_ACCESS_KEY_ID", "dummy"),
        ("AWS_SECRET_ACCESS_KEY", "dummy"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ("NO_PROXY", "127.0.0.1,localhost"),
        ("no_proxy", "127.0.0.1,localhost"),
    ]
}

pub fn confine(command: &mut tokio::process::Command, url: &str) {
    for (key, _) in std::env::vars_os().filter(|(key, _)| key.to_string_lossy().starts_with("AWS_")) {
        command.env_remove(key);
    }
    command.envs(environment(url));
}

fn not_modelled<T>(what: &str) -> Result<T, Refusal> {
    Err(Refusal { code: "NotModelled", message: format!("the lab does not model {what}") })
}

impl Endpoint {
    /// The dummy credentials lead to the first account, and an assumed role to its own.
    pub async fn start(accounts: Vec<Arc<Mutex<Account>>>) -> anyhow::Result<Self> {
        let (listener, control) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await?, Arc::<Mutex<Control>>::default());
        let routes = axum::Router::new()
            .fallback(answer)
            .layer(DefaultBodyLimit::disable())
            .with_state(Server { accounts, control: control.clone() });
        Ok(Self {
            url: format!("http://{}", listener.local_addr()?),
            control,
            _server: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())),
        })
    }
}

async fn answer(State(server): State<Server>, request: Parts, body: Bytes) -> Response {
    let header = |name: &str| request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let scope: Vec<&str> =
        header("authorization").split("Credential=").last().unwrap_or_default().split(['/', ',']).collect();
    let (key, service, query) = (scope[0], scope.get(3).copied().unwrap_or_default(), Query::read(&body));
    let assumed = server.accounts.iter().find(|account| key.ends_with(&lock(account).id));
    let Some(account) = assumed.or(server.accounts.first()) else {
        return query.refuse(service, &Refusal { code: "InvalidClientTokenId", message: String::new() });
    };
    let (mut account, mut control) = (lock(account), lock(&server.control));
    account.advance(jiff::Timestamp::now());
    let is_query = !["s3", "kms", "eks", "route53"].contains(&service);
    if is_query
        && control.throttle_every.is_some_and(|every| (control.calls.len() + control.throttled + 1) % every == 0)
    {
        control.throttled += 1;
        return query.refuse(
            service,
            &Refusal {
                code: if service == "ec2" { "RequestLimitExceeded" } else { "Throttling" },
                message: "Rate exceeded".to_owned(),
            },
        );
    }
    let named = match service {
        "eks" => eks::route(&request).0,
        _ if is_query => query.get("Action"),
        _ => header("x-amz-target"),
    };
    let action = [named, request.method.as_str()].into_iter().find(|name| !name.is_empty());
    control.calls.push((account.id.clone(), action.unwrap_or_default().to_owned()));
    if key.contains(AGENT_KEY) {
        control.agent_calls.push(query.get("Action").to_owned());
    }
    if let Some(denial) = iam::denial(service, &request, &query, control.policies.as_deref()) {
        control.denied.push(denial.message.clone());
        return if service == "eks" { eks::refuse(&denial) } else { query.refuse(service, &denial) };
    }
    let result = match service {
        "route53" => {
            return dns::answer(&mut account, &request, &body)
                .unwrap_or_else(|refusal| query.refuse(service, &refusal));
        }
        "s3" => return others::s3(&mut account, &request, &body),
        "kms" => return others::kms(header("x-amz-target"), &body),
        "eks" => return eks::answer(&mut account, &control, &request, &body),
        "sts" => others::sts(&account, &query),
        "cloudformation" => cloud_formation::answer(&mut account, &query),
        "autoscaling" => auto_scaling::answer(&mut account, &query),
        "elasticloadbalancing" => compute::balancing(&mut account, &query),
        "ec2" => compute::ec2(&mut account, &query),
        _ => not_modelled(service),
    };
    account.advance(jiff::Timestamp::now());
    result.map_or_else(|refusal| query.refuse(service, &refusal), |result| query.reply(service, &result))
}
