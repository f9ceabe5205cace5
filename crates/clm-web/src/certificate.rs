//! The certificate that the server shows. Its files are read for each connection, so that it can be renewed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use clm_engine::lock;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::sign::SingleCertAndKey;

/// The bytes of the chain's file, and of the key's.
type Files = [Vec<u8>; 2];

pub struct ServingCertificate {
    paths: [PathBuf; 2],
    loaded: Mutex<Loaded>,
}

struct Loaded {
    files: Files,
    config: Arc<ServerConfig>,
    /// Each certificate that the files have held. Replicas get a renewed one at different times.
    known: BTreeSet<Vec<u8>>,
}

fn read([chain, key]: &[PathBuf; 2]) -> Result<Files, String> {
    let read = |path: &Path| std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()));
    Ok([read(chain)?, read(key)?])
}

/// Also gives the certificate itself.
fn load([chain, key]: &Files) -> Result<(Arc<ServerConfig>, Vec<u8>), String> {
    let identity = clm_tls::identity(chain, key)?;
    identity.keys_match().map_err(|error| format!("the key does not fit the certificate: {error}"))?;
    let leaf = identity.cert[0].to_vec();
    let builder = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
    let config = builder.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    Ok((Arc::new(config), leaf))
}

impl ServingCertificate {
    pub fn new(chain: PathBuf, key: PathBuf) -> Result<Self, String> {
        let paths = [chain, key];
        let files = read(&paths)?;
        let (config, leaf) = load(&files)?;
        Ok(Self { paths, loaded: Mutex::new(Loaded { files, config, known: [leaf].into() }) })
    }

    /// While the files are unusable, as between the writes of the two, the last good ones hold.
    pub(crate) fn config(&self) -> Arc<ServerConfig> {
        let mut loaded = lock(&self.loaded);
        if let Some(files) = read(&self.paths).ok().filter(|files| *files != loaded.files) {
            match load(&files) {
                Ok((config, leaf)) => {
                    loaded.config = config;
                    loaded.known.insert(leaf);
                }
                Err(fault) => tracing::warn!("the last good TLS certificate stays in use: {fault}"),
            }
            loaded.files = files;
        }
        loaded.config.clone()
    }

    pub(crate) fn has_held(&self, certificate: &[u8]) -> bool {
        self.config();
        lock(&self.loaded).known.contains(certificate)
    }
}
