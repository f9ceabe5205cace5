//! Reads Helm's own record of a release.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use clm_engine::ports::{Error, Result};
use k8s_openapi::api::core::v1::Secret;

use crate::session::{Session, labelled, within};

const MOST_UNPACKED: u64 = 64 << 20;

fn manifest(record: &Secret) -> Option<String> {
    let packed = BASE64_STANDARD.decode(&record.data.as_ref()?.get("release")?.0).ok()?;
    let mut json = Vec::new();
    flate2::read::GzDecoder::new(&packed[..]).take(MOST_UNPACKED).read_to_end(&mut json).ok()?;
    Some(serde_json::from_slice::<serde_json::Value>(&json).ok()?["manifest"].as_str().unwrap_or_default().to_owned())
}

impl Session {
    pub(crate) async fn read_helm_release(&self, namespace: &str, name: &str) -> Result<Option<String>> {
        let which = labelled(&format!("owner=helm,name={name},status=deployed"));
        let records: Vec<Secret> = self.pages(&within::<Secret>(namespace), which).await?;
        let damaged = || Error::permanent(format!("Helm's record of the release {name} is damaged"));
        records.last().map(|record| manifest(record).ok_or_else(damaged)).transpose()
    }
}
