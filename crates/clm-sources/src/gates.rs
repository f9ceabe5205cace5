//! The gates that ask something outside the cluster: Prometheus, an HTTP address, or a command.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::cluster::Cluster;
use clm_core::policy::{GateCheck, Login};
use clm_engine::ports::{Error, Gates, Kind, Result, Tokens};
use clm_engine::{Processes, TokenFile};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;

const TIMEOUT: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 8;
const MOST_BYTES: usize = 16 << 20;

pub struct Checker {
    processes: Processes,
    /// One fewer than the process limit, so that a long test suite cannot keep git from fetching.
    turns: Semaphore,
}

fn variables<'a>(cluster: &'a Cluster, revision: &'a str) -> [(&'static str, &'a str); 6] {
    let Cluster { id, alias, local_id, region, api_server_url, .. } = cluster;
    [
        ("cluster", id.as_str()),
        ("alias", alias),
        ("local_id", local_id),
        ("region", region),
        ("api_server_url", api_server_url),
        ("revision", revision),
    ]
}

/// Replaces each `${name}`, in one pass.
fn fill(text: &str, variables: &[(&str, &str)], quote: fn(&str) -> String) -> Result<String> {
    let mut pieces = text.split("${");
    let head = pieces.next().unwrap_or_default().to_owned();
    pieces.try_fold(head, |filled, piece| {
        let (name, rest) = piece.split_once('}').unwrap_or((piece, ""));
        let (_, value) = variables
            .iter()
            .find(|(known, _)| *known == name)
            .ok_or_else(|| Error::permanent(format!("there is no variable ${{{name}}}")))?;
        let is_base = filled.is_empty() && name == "api_server_url";
        Ok(format!("{filled}{}{rest}", if is_base { (*value).to_owned() } else { quote(value) }))
    })
}

fn in_url(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}

fn in_query(value: &str) -> String {
    value.escape_default().to_string()
}

/// An address can hold a password, so errors leave it out. A redirect could lead to a login page that answers 200.
async fn get(url: &str, query: &[(&str, &str)], login: Option<&Login>) -> Result<(reqwest::StatusCode, Vec<u8>)> {
    let login = match login {
        None => None,
        Some(Login::Bearer { token_file }) => Some((None, TokenFile(token_file.into()).token(false).await?)),
        Some(Login::Basic { username, password_file }) => {
            Some((Some(username), TokenFile(password_file.into()).token(false).await?))
        }
    };
    let exchange = async {
        let client = reqwest::Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none()).build()?;
        let request = client.get(url).query(query);
        let request = match &login {
            None => request,
            Some((None, token)) => request.bearer_auth(token.expose()),
            Some((Some(username), password)) => request.basic_auth(username, Some(password.expose())),
        };
        let mut response = request.send().await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await?
            && body.len() <= MOST_BYTES
        {
            body.extend(chunk);
        }
        Ok((response.status(), body))
    };
    exchange.await.map_err(|error| crate::http_failure(Kind::Transient, error, TIMEOUT))
}

/// What is read of Prometheus's answer. As a tree, the whole would take a hundred times the memory of its text.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer<'a> {
    #[serde(borrow)]
    data: Data<'a>,
    error: String,
    /// A store that could not reach all its data says so here, and answers from the rest.
    #[serde(borrow)]
    warnings: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
struct Data<'a> {
    #[serde(rename = "resultType")]
    kind: Option<String>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Series {
    value: Option<Sample>,
}

/// A time, and a number as text.
type Sample = (IgnoredAny, Box<str>);

/// Every sample must be within the bounds. Without bounds, it must not be 0, so that both `a < b` and `a < bool b` work.
async fn prometheus(url: &str, query: &str, min: Option<f64>, max: Option<f64>, login: Option<&Login>) -> Result<()> {
    let url = format!("{}/api/v1/query", url.trim_end_matches('/'));
    let (status, body) = get(&url, &[("query", query)], login).await?;
    if body.len() > MOST_BYTES {
        return Err(Error::permanent(format!("the answer is larger than {} MiB", MOST_BYTES >> 20)));
    }
    let Answer { data: Data { kind, result }, error, warnings } = serde_json::from_slice(&body).unwrap_or_default();
    if let Some(warnings) = warnings.map(RawValue::get).filter(|text| text.contains('"')) {
        return Err(Error::transient(format!("Prometheus warns: {warnings:.200}")));
    }
    let result = result.map_or("", RawValue::get);
    let kind = if status.is_success() { kind.as_deref() } else { None };
    let samples: Vec<Option<Sample>> = match kind {
        Some("scalar") => vec![serde_json::from_str(result).ok()],
        Some("vector") => {
            let all: Vec<Series> = serde_json::from_str(result).unwrap_or_default();
            all.into_iter().map(|series| series.value).collect()
        }
        Some(kind) => {
            return Err(Error::permanent(format!("it gives a {kind:.20}, and must give a vector or a scalar")));
        }
        None => return Err(Error::transient(format!("Prometheus answers {status} {error:.200}"))),
    };
    let passes = |value: f64| {
        !value.is_nan()
            && (min.or(max).is_some() || value != 0.0)
            && min.is_none_or(|min| value >= min)
            && max.is_none_or(|max| value <= max)
    };
    let mut texts = samples.iter().map(|sample| sample.as_ref().map_or("no number", |(_, text)| text));
    match texts.find(|text| !text.parse().is_ok_and(passes)) {
        _ if samples.is_empty() => Err(Error::transient("it gives no data")),
        Some(text) => Err(Error::transient(format!("it gives {text:.200}"))),
        None => Ok(()),
    }
}

impl Checker {
    pub fn new(processes: Processes) -> Self {
        Self { turns: Semaphore::new(processes.limit().saturating_sub(1).max(1)), processes }
    }

    async fn command(&self, words: &[String], timeout: Duration, variables: &[(&str, &str)]) -> Result<()> {
        let (program, arguments) = words.split_first().ok_or(Error::permanent("it is empty"))?;
        let mut command = tokio::process::Command::new(program);
        // Registry text reaches it only through the environment, where no shell takes it for a word.
        command
            .args(arguments)
            .envs(variables.iter().map(|(name, value)| (format!("CLM_{}", name.to_uppercase()), value)));
        let _turn = self.turns.acquire().await;
        let finished = self.processes.with_timeout(timeout).run(&mut command, b"").await?;
        let last_words = finished.stderr.lines().last().map(|line| format!(": {line:.200}")).unwrap_or_default();
        if finished.status.success() {
            Ok(())
        } else {
            Err(Error::transient(format!("it ended with {}{last_words}", finished.status)))
        }
    }

    async fn ask(&self, gate: &GateCheck, cluster: &Cluster, revision: &str) -> Result<()> {
        let result = match gate {
            GateCheck::Prometheus { url, query, min, max, login } => prometheus(url, query, *min, *max, login.as_ref())
                .await
                .map_err(|error| error.during(format_args!("the query {query}"))),
            GateCheck::Http { url, login } => {
                let status = get(url, &[], login.as_ref()).await.map(|(status, _)| status);
                status
                    .and_then(|status| {
                        if status.is_success() { Ok(()) } else { Err(Error::transient(format!("it answers {status}"))) }
                    })
                    .map_err(|error| error.during("the HTTP check"))
            }
            GateCheck::Command { words, timeout } => self
                .command(words, *timeout, &variables(cluster, revision))
                .await
                .map_err(|error| error.during("the command")),
        };
        result.map_err(|error| error.during(format_args!("cluster {}", cluster.id)))
    }
}

#[async_trait]
impl Gates for Checker {
    /// A request that comes out the same for several clusters is made once. A command runs for each.
    async fn check(&self, gate: &GateCheck, clusters: &[Arc<Cluster>], revision: &str) -> Result<()> {
        let mut distinct = BTreeMap::new();
        for cluster in clusters {
            let variables = variables(cluster, revision);
            let (key, filled) = match gate {
                GateCheck::Prometheus { url, query, min, max, login } => {
                    let url = fill(url, &variables, in_url)?;
                    let query = fill(query, &variables, in_query)?;
                    (
                        format!("{url} {query}"),
                        GateCheck::Prometheus { url, query, min: *min, max: *max, login: login.clone() },
                    )
                }
                GateCheck::Http { url, login } => {
                    let url = fill(url, &variables, in_url)?;
                    (url.clone(), GateCheck::Http { url, login: login.clone() })
                }
                GateCheck::Command { .. } => (cluster.id.to_string(), gate.clone()),
            };
            distinct.entry(key).or_insert((filled, cluster));
        }
        let asks: Vec<_> = distinct.values().map(|(gate, cluster)| self.ask(gate, cluster, revision)).collect();
        stream::iter(asks).buffered(AT_ONCE).try_collect().await
    }
}
