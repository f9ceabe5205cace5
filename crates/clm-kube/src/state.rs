//! The controller's state in ConfigMaps beside its Lease: one for the fleet, and one for each document.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use clm_core::version::digest;
use clm_engine::lock;
use clm_engine::ports::{Document, Error, Kind, PeerState, Result, StateStore};
use flate2::Compression;
use futures::future::join_all;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::Request;
use serde_json::json;

use crate::session::{Session, labelled, within};

/// Controllers whose states have the same value here are of one fleet.
const FLEET_LABEL: &str = "clm/fleet";
/// On a document, it has the name of the state that the document belongs to.
const STATE_LABEL: &str = "clm/state";
/// The key with a document's name.
const NAME_KEY: &str = "name";
const WRITES_AT_ONCE: usize = 16;
/// A ConfigMap holds 1 MiB, and a state shrinks to about a tenth.
const KEY: &str = "state.json.gz";
const MOST_PACKED: usize = 1_000_000;
const MOST_UNPACKED: u64 = 256 << 20;

pub struct ConfigMapStore {
    session: Session,
    namespace: String,
    name: String,
    fleet: String,
    /// By the ConfigMap's name.
    known: Mutex<BTreeMap<String, Known>>,
    has_met_deletion: AtomicBool,
}

#[derive(Default)]
struct Known {
    version: Option<String>,
    /// The content at that version, and the writes since whose answer was lost.
    written: Vec<Vec<u8>>,
}

impl Known {
    fn of(map: &ConfigMap) -> Self {
        Self {
            version: map.metadata.resource_version.clone(),
            written: packed(map).map(<[u8]>::to_vec).into_iter().collect(),
        }
    }
}

fn packed(map: &ConfigMap) -> Option<&[u8]> {
    Some(&map.binary_data.as_ref()?.get(KEY)?.0)
}

/// It refuses what [`unpack`] would, so that no state is stored that could not be read again.
fn pack(bytes: &[u8]) -> Result<Vec<u8>> {
    let outgrown = |limit: String| Error::permanent(format!("it has outgrown {limit}"));
    if bytes.len() as u64 > MOST_UNPACKED {
        return Err(outgrown(format!("{} MiB", MOST_UNPACKED >> 20)));
    }
    let encoder = flate2::bufread::GzEncoder::new(bytes, Compression::default());
    let mut packed = Vec::new();
    match encoder.take(MOST_PACKED as u64 + 1).read_to_end(&mut packed).map_err(Error::permanent)? {
        ..=MOST_PACKED => Ok(packed),
        _ => Err(outgrown(format!("a ConfigMap's {MOST_PACKED} bytes"))),
    }
}

fn unpack(map: &ConfigMap) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let name = map.metadata.name.as_deref().unwrap_or_default();
    let input = packed(map).unwrap_or_default();
    match flate2::read::GzDecoder::new(input).take(MOST_UNPACKED + 1).read_to_end(&mut bytes) {
        Ok(size) if size as u64 > MOST_UNPACKED => {
            Err(Error::permanent(format!("ConfigMap {name} unpacks to more than {} MiB", MOST_UNPACKED >> 20)))
        }
        Ok(_) => Ok(bytes),
        Err(_) => Err(Error::permanent(format!("ConfigMap {name} has no readable {KEY}"))),
    }
}

impl ConfigMapStore {
    pub fn new(session: Session, namespace: &str, name: &str, fleet: &str) -> Self {
        Self {
            session,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            fleet: fleet.to_owned(),
            known: Mutex::default(),
            has_met_deletion: AtomicBool::new(false),
        }
    }

    fn collection(&self) -> Request {
        within::<ConfigMap>(&self.namespace)
    }

    async fn read(&self, name: &str) -> Result<Option<ConfigMap>> {
        self.session.lookup(&self.collection(), name).await
    }

    /// `document` is `None` for the state itself.
    async fn write(&self, name: &str, document: Option<&str>, packed: &[u8]) -> Result<()> {
        let version = lock(&self.known).get(name).and_then(|known| known.version.clone());
        let labels =
            if document.is_some() { json!({STATE_LABEL: self.name}) } else { json!({FLEET_LABEL: self.fleet}) };
        let body = json!({
            "metadata": {"name": name, "resourceVersion": version, "labels": labels},
            "data": document.map(|document| json!({NAME_KEY: document})),
            "binaryData": {KEY: ByteString(packed.to_vec())},
        });
        let reply = self.session.store(&self.collection(), name, &body).await;
        let saved = reply.and_then(|reply| {
            reply.found::<ConfigMap>()?.ok_or(Error::new(Kind::Conflict, "it is gone, or its namespace is"))
        });
        let mut known = lock(&self.known);
        let known = known.entry(name.to_owned()).or_default();
        match &saved {
            Ok(map) => *known = Known::of(map),
            Err(error) if error.kind == Kind::Unknown && known.written.iter().all(|other| other != packed) => {
                known.written.push(packed.to_vec())
            }
            Err(_) => {}
        }
        saved.map(drop)
    }

    /// A conflict with what we wrote ourselves, or with a label that someone added, is none. Nor is a deletion.
    async fn put(&self, name: &str, document: Option<&str>, bytes: &[u8]) -> Result<()> {
        let ours = pack(bytes)?;
        match self.write(name, document, &ours).await {
            Err(conflict) if conflict.kind == Kind::Conflict => {}
            result => return result,
        }
        let found = self.read(name).await?;
        {
            let mut known = lock(&self.known);
            let known = known.entry(name.to_owned()).or_default();
            if found.as_ref().is_some_and(|map| known.written.iter().all(|ours| Some(&ours[..]) != packed(map))) {
                let advice = "someone else has changed it; restart the controller to go on from their version";
                return Err(Error::new(Kind::Conflict, advice));
            }
            self.has_met_deletion.fetch_or(found.is_none(), Ordering::Relaxed);
            known.version = found.and_then(|map| map.metadata.resource_version);
        }
        self.write(name, document, &ours).await
    }
}

#[async_trait]
impl StateStore for ConfigMapStore {
    fn location(&self) -> String {
        format!("ConfigMap {}/{}", self.namespace, self.name)
    }

    async fn load(&self) -> Result<Option<Vec<u8>>> {
        let map = self.read(&self.name).await?;
        lock(&self.known).insert(self.name.clone(), map.as_ref().map(Known::of).unwrap_or_default());
        map.as_ref().map(unpack).transpose()
    }

    async fn save(&self, bytes: &[u8]) -> Result<()> {
        self.put(&self.name, None, bytes).await
    }

    async fn load_documents(&self) -> Result<Vec<Document>> {
        let maps: Vec<ConfigMap> =
            self.session.pages(&self.collection(), labelled(&format!("{STATE_LABEL}={}", self.name))).await?;
        let document = |map: &ConfigMap| {
            lock(&self.known).insert(map.metadata.name.clone().unwrap_or_default(), Known::of(map));
            let name = map.data.as_ref().and_then(|data| data.get(NAME_KEY)).cloned().unwrap_or_default();
            Ok(Document { name, bytes: unpack(map)? })
        };
        maps.iter().map(document).collect()
    }

    async fn save_documents(&self, documents: Vec<Document>) -> Result<()> {
        let save = async |Document { name, bytes }| {
            let map = format!("{}-{:.16}", self.name, digest(&name));
            self.put(&map, Some(&name), &bytes).await.map_err(|error| error.during(format_args!("its part {name}")))
        };
        for batch in documents.chunks(WRITES_AT_ONCE) {
            // None is dropped halfway, since it could then land without being known as ours.
            join_all(batch.iter().cloned().map(&save)).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    fn has_met_deletion(&self) -> bool {
        self.has_met_deletion.swap(false, Ordering::Relaxed)
    }

    async fn peers(&self) -> Result<Vec<PeerState>> {
        let maps: Vec<ConfigMap> =
            self.session.pages(&self.collection(), labelled(&format!("{FLEET_LABEL}={}", self.fleet))).await?;
        let others =
            maps.iter().filter_map(|map| Some((map.metadata.name.clone().filter(|name| *name != self.name)?, map)));
        others.map(|(name, map)| Ok(PeerState { leads: name < self.name, bytes: unpack(map)?, name })).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    use super::*;

    #[test]
    fn only_what_can_be_read_again_is_packed() {
        let data = [(KEY.to_owned(), ByteString(pack(b"{}").unwrap()))];
        assert_eq!(unpack(&ConfigMap { binary_data: Some(data.into()), ..ConfigMap::default() }).unwrap(), b"{}");
        // It would shrink to a quarter of what a ConfigMap holds.
        assert!(pack(&vec![0; MOST_UNPACKED as usize + 1]).unwrap_err().message.contains("outgrown 256 MiB"));
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let noise: Vec<u8> = (0..MOST_PACKED).map(|n| hasher.hash_one(n) as u8).collect();
        assert!(pack(&noise).unwrap_err().message.contains("outgrown a ConfigMap's 1000000 bytes"));
    }
}
