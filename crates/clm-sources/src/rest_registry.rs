//! Zalando's cluster registry API.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::cluster::{Cluster, ClusterId};
use clm_core::registry::{Listing, MAX_CLUSTERS};
use clm_core::state::Record;
use clm_core::yaml::MAX_BYTES;
use clm_engine::ports::{Error, Kind, Registry, RegistryWriter, Result, Tokens};
use reqwest::{Method, Url};
use serde::Deserialize;
use serde::de::value::MapDeserializer;
use serde_json::value::RawValue;
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(60);
const CLUSTERS: &str = "kubernetes-clusters";
const ACCOUNTS: &str = "infrastructure-accounts";
const MOST_VALUES: usize = 4_000_000;
/// In one answer. An object takes some twenty times the memory of another value.
const MOST_OBJECTS: usize = 500_000;

pub struct RestRegistry {
    base: Url,
    tokens: Arc<dyn Tokens>,
    client: reqwest::Client,
    /// Log each request and its outcome. Bodies are left out, since they hold config items.
    log_requests: bool,
}

impl RestRegistry {
    pub fn new(url: &str, tokens: Arc<dyn Tokens>, log_requests: bool) -> Result<Self> {
        let base =
            Url::parse(url).map_err(|error| Error::permanent(format!("the registry's address is no URL: {error}")))?;
        let client = reqwest::Client::builder()
            .timeout(TIMEOUT)
            .build()
            .map_err(|error| Error::chain(Kind::Permanent, &error))?;
        Ok(Self { base, tokens, client, log_requests })
    }

    async fn call(&self, method: Method, path: &[&str], query: Option<&str>, body: Option<Value>) -> Result<Vec<u8>> {
        let mut url = self.base.clone();
        url.path_segments_mut()
            .map_err(|()| Error::permanent("the registry's address has no path"))?
            .pop_if_empty()
            .extend(path);
        url.set_query(query);
        let what = format!("{method} {}", url.path());
        let lost = |error| crate::http_failure(Kind::Unknown, error, TIMEOUT).during(&what);
        let request = self.client.request(method, url).bearer_auth(self.tokens.token(false).await?.expose());
        let mut response = body.iter().fold(request, |request, body| request.json(body)).send().await.map_err(lost)?;
        let status = response.status();
        if self.log_requests {
            tracing::info!("registry: {what}: {status}");
        }
        if !status.is_success() {
            // A token file may be between two rotations.
            let passes = status.is_server_error() || matches!(status.as_u16(), 401 | 408 | 409 | 429);
            return Err(Error::new(
                if passes { Kind::Transient } else { Kind::Permanent },
                format!("{what}: {status}"),
            ));
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(lost)? {
            bytes.extend(chunk);
            if bytes.len() > MAX_BYTES {
                return Err(Error::permanent(format!("{what}: the answer is larger than {} MiB", MAX_BYTES >> 20)));
            }
        }
        if has_too_many_values(&bytes) {
            let limits = format!("{MOST_VALUES} values or {MOST_OBJECTS} objects");
            return Err(Error::permanent(format!("{what}: the answer has more than {limits}")));
        }
        Ok(bytes)
    }
}

/// An answer without the list is not an empty one.
fn items<'a>(path: &str, answer: &'a [u8]) -> Result<Vec<&'a RawValue>> {
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(answer).unwrap_or_default();
    match fields.remove("items").and_then(|list| serde_json::from_str::<Vec<_>>(list.get()).ok()) {
        Some(items) if items.len() > MAX_CLUSTERS => {
            Err(Error::permanent(format!("GET /{path}: the answer has more than {MAX_CLUSTERS} records")))
        }
        Some(items) => Ok(items),
        None => Err(Error::transient(format!("GET /{path}: the answer has no list of items"))),
    }
}

/// A record that is not even this could be any cluster's, so the whole answer is of no use.
fn value(record: &RawValue) -> Result<Value> {
    let unreadable = |_| Error::transient("a record has half a character, or a number that is out of range");
    serde_json::from_str(record.get()).map_err(unreadable)
}

/// Counts before anything is built, by the mark that comes before each key and each value.
fn has_too_many_values(json: &[u8]) -> bool {
    let mut values = 0;
    let mut objects = 0;
    let mut is_quoted = false;
    let mut bytes = json.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => {
                bytes.next();
            }
            b'{' | b'[' | b',' | b':' if !is_quoted => {
                values += 1;
                objects += usize::from(byte == b'{');
            }
            _ => {}
        }
    }
    values > MOST_VALUES || objects > MOST_OBJECTS
}

/// A record that cannot be read keeps what places it in the fleet. The reason names the field and not its value.
fn read(record: &RawValue) -> Result<(Cluster, Option<String>)> {
    if let Ok(cluster) = serde_json::from_str(record.get()) {
        return Ok((cluster, None));
    }
    // Here, of a field that is given twice, the last counts.
    let Value::Object(mut fields) = value(record)? else {
        return Ok((Cluster::default(), Some("a record is no object".to_owned())));
    };
    let mut bad = Vec::new();
    fields.retain(|key, value| {
        let field = MapDeserializer::new([(key.as_str(), &*value)].into_iter());
        Cluster::deserialize(field).map_err(|_| bad.push(key.clone())).is_ok()
    });
    let fault = (!bad.is_empty()).then(|| format!("a value in {} has the wrong type", bad.join(" and in ")));
    Ok((serde_json::from_value(Value::Object(fields)).unwrap_or_default(), fault))
}

fn listing(records: &[u8], accounts: &[u8]) -> Result<Listing> {
    let accounts: Vec<Value> = items(ACCOUNTS, accounts)?.into_iter().map(value).collect::<Result<_>>()?;
    let accounts: BTreeMap<&str, &Value> =
        accounts.iter().filter_map(|account| Some((account["id"].as_str()?, account))).collect();
    let mut clusters = Vec::new();
    let mut faults = BTreeMap::new();
    for record in items(CLUSTERS, records)? {
        let (mut cluster, fault) = read(record)?;
        if let Some(account) = accounts.get(cluster.infrastructure_account.as_str()) {
            let text = |key: &str| account[key].as_str().unwrap_or_default().to_owned();
            cluster.owner = text("owner");
            cluster.account_name = text("name");
        }
        faults.extend(fault.map(|fault| (cluster.id.clone(), format!("cluster {}: {fault}", cluster.id))));
        clusters.push((format!("cluster {}", cluster.id), cluster));
    }
    clusters.sort_by_cached_key(|(_, cluster)| cluster.created_at.parse::<jiff::Timestamp>().ok());
    let mut listing = Listing::checked(clusters);
    for entry in &mut listing.entries {
        entry.fault = faults.remove(&entry.cluster.id).or(entry.fault.take());
    }
    Ok(listing)
}

#[async_trait]
impl Registry for RestRegistry {
    async fn list(&self) -> Result<Listing> {
        let (records, accounts) = tokio::try_join!(
            self.call(Method::GET, &[CLUSTERS], None, None),
            self.call(Method::GET, &[ACCOUNTS], Some("lifecycle_status=ready"), None)
        )?;
        crate::blocking(move || listing(&records, &accounts)).await
    }

    fn writer(&self) -> Option<&dyn RegistryWriter> {
        Some(self)
    }
}

#[async_trait]
impl RegistryWriter for RestRegistry {
    /// The API has no conditional write. So the lifecycle status is sent only to change it, and only if the answer to
    /// the write just before shows that nobody else has.
    async fn write_status(&self, id: &ClusterId, record: &Record) -> Result<()> {
        let path = [CLUSTERS, id.as_str()];
        let answer = self.call(Method::PATCH, &path, None, Some(json!({"status": record.status}))).await?;
        let cluster: Value = serde_json::from_slice(&answer).unwrap_or_default();
        if let Some(transition) =
            record.lifecycle.as_ref().filter(|transition| cluster["lifecycle_status"] == *transition.from)
        {
            self.call(
                Method::PATCH,
                &path,
                None,
                Some(json!({"lifecycle_status": transition.to, "status": record.status})),
            )
            .await?;
        }
        Ok(())
    }

    async fn write_item(&self, id: &ClusterId, key: &str, value: &str) -> Result<()> {
        self.call(Method::PUT, &[CLUSTERS, id.as_str(), "config-items", key], None, Some(json!({"value": value})))
            .await
            .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_cannot_be_placed_fails_the_whole_listing() {
        let none = br#"{"items": []}"#;
        let half = br#"{"items": [{"id": "a", "config_items": {"b": "\ud83d"}}]}"#;
        assert!(listing(half, none).is_err() && listing(none, half).is_err());
        let twice = listing(br#"{"items": [{"id": "a", "id": "b"}]}"#, none).unwrap();
        assert_eq!(twice.entries[0].cluster.id.as_str(), "b");
    }
}
