//! What `clm` keeps in a managed cluster: a controller's stamp as a ConfigMap, and other records as Secrets.

use std::io::Read;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::cluster::ClusterId;
use clm_core::state::Stamp;
use clm_core::version::digest;
use clm_engine::ports::{ClusterRecords, Error, Result};
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::core::Request;
use serde_json::{Value, json};

use crate::ownership::MANAGER;
use crate::session::{Session, labelled, within};

const NAMESPACE: &str = "kube-system";
/// On the first Secret of a record, it has the record's name.
const RECORD_LABEL: &str = "clm/record";
/// On that Secret, how many hold the record. The others have its name and their number.
const PARTS_ANNOTATION: &str = "clm/parts";
const KEY: &str = "json.gz";
/// A Secret holds 1 MiB.
const PART_BYTES: usize = 900_000;
const MOST_PARTS: usize = 64;
const MOST_UNPACKED: u64 = 256 << 20;

/// An id can have characters that a name cannot.
fn prefix(cluster: &ClusterId) -> String {
    format!("clm-{:.16}", digest(cluster.as_str()))
}

fn part_name(first: &str, number: usize) -> String {
    if number == 0 { first.to_owned() } else { format!("{first}-{number}") }
}

fn count_parts(first: &Value) -> usize {
    let count = first["metadata"]["annotations"][PARTS_ANNOTATION].as_str().and_then(|text| text.parse().ok());
    count.unwrap_or(1).min(MOST_PARTS)
}

fn content(part: &Value) -> Vec<u8> {
    part["data"][KEY].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok()).unwrap_or_default()
}

fn secrets() -> Request {
    within::<Secret>(NAMESPACE)
}

impl Session {
    async fn put(&self, collection: &Request, object: Value) -> Result<Value> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        self.send(collection.patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object))).await?.json()
    }

    /// Parts of two writes do not add up to gzip's checksum.
    async fn assemble(&self, first: &Value) -> Result<Option<Vec<u8>>> {
        let name = first["metadata"]["name"].as_str().unwrap_or_default();
        let mut packed = content(first);
        for number in 1..count_parts(first) {
            packed.extend(self.lookup(&secrets(), &part_name(name, number)).await?.iter().flat_map(content));
        }
        let mut bytes = Vec::new();
        Ok(GzDecoder::new(&packed[..]).take(MOST_UNPACKED).read_to_end(&mut bytes).ok().map(|_| bytes))
    }

    /// The parts from this number on, the last one first.
    async fn delete_parts(&self, first: &str, from: usize) -> Result<()> {
        let Some(secret) = self.lookup::<Value>(&secrets(), first).await? else { return Ok(()) };
        for number in (from..count_parts(&secret)).rev() {
            self.send(secrets().delete(&part_name(first, number), &DeleteParams::default())).await?.found::<Value>()?;
        }
        Ok(())
    }
}

#[async_trait]
impl ClusterRecords for Session {
    async fn read_stamp(&self, cluster: &ClusterId) -> Result<Option<Stamp>> {
        let name = prefix(cluster);
        let found = self.lookup::<Value>(&within::<ConfigMap>(NAMESPACE), &name).await?;
        let damaged = |error| Error::permanent(format!("ConfigMap {NAMESPACE}/{name} is damaged ({error}); delete it"));
        found.map(|mut map| serde_json::from_value(map["data"].take()).map_err(damaged)).transpose()
    }

    async fn write_stamp(&self, stamp: &Stamp) -> Result<()> {
        let metadata = json!({"name": prefix(&stamp.cluster), "labels": {"clm/stamp": "true"}});
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": stamp});
        self.put(&within::<ConfigMap>(NAMESPACE), map).await.map(drop)
    }

    async fn read_record(&self, cluster: &ClusterId, name: &str) -> Result<Option<Vec<u8>>> {
        match self.lookup(&secrets(), &format!("{}-{name}", prefix(cluster))).await? {
            Some(first) => self.assemble(&first).await,
            None => Ok(None),
        }
    }

    async fn read_neighbours_records(&self, cluster: &ClusterId, name: &str) -> Result<Vec<Vec<u8>>> {
        let own = format!("{}-{name}", prefix(cluster));
        let mut records = Vec::new();
        let all: Vec<Value> = self.pages(&secrets(), labelled(&format!("{RECORD_LABEL}={name}"))).await?;
        for first in all.iter().filter(|first| first["metadata"]["name"] != own) {
            records.extend(self.assemble(first).await?);
        }
        Ok(records)
    }

    async fn write_record(&self, cluster: &ClusterId, name: &str, bytes: &[u8]) -> Result<()> {
        let first = format!("{}-{name}", prefix(cluster));
        let mut packed = Vec::new();
        GzEncoder::new(bytes, Compression::default()).read_to_end(&mut packed).map_err(Error::permanent)?;
        let parts: Vec<&[u8]> = packed.chunks(PART_BYTES).collect();
        if parts.len() > MOST_PARTS {
            return Err(Error::permanent(format!("it comes to more than {} MB", MOST_PARTS * PART_BYTES / 1_000_000)));
        }
        self.delete_parts(&first, parts.len()).await?;
        for (number, part) in parts.iter().enumerate().rev() {
            let mut metadata = json!({"name": part_name(&first, number), "annotations": {"clm/cluster": cluster}});
            if number == 0 {
                metadata["labels"] = json!({RECORD_LABEL: name});
                metadata["annotations"][PARTS_ANNOTATION] = parts.len().to_string().into();
            }
            let data = json!({KEY: BASE64_STANDARD.encode(part)});
            let secret =
                json!({"apiVersion": "v1", "kind": "Secret", "type": "clm/record", "metadata": metadata, "data": data});
            self.put(&secrets(), secret).await?;
        }
        Ok(())
    }

    async fn delete_record(&self, cluster: &ClusterId, name: &str) -> Result<()> {
        self.delete_parts(&format!("{}-{name}", prefix(cluster)), 0).await
    }
}
