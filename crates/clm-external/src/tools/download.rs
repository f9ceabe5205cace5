//! Fetches charts. Each version is fetched once and kept, so that every stage gets the same one.

use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use clm_engine::ports::{self, Error, Result};
use clm_render::addons::{Download, digest};
use serde::Deserialize;

use super::{Programs, command, scratch};

#[derive(Deserialize)]
struct KnownRepository {
    name: String,
    url: String,
}

/// As for a container runtime, a registry on this machine speaks plain HTTP.
fn is_loopback(registry: &str) -> bool {
    let address = registry.trim_start_matches("oci://").split('/').next().unwrap_or_default();
    ["localhost", "127.0.0.1", "[::1]"]
        .iter()
        .any(|host| address.strip_prefix(host).is_some_and(|rest| rest.is_empty() || rest.starts_with(':')))
}

fn keep(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

impl Programs {
    /// Its name in Helm's own configuration, which may have a login or an authority for it.
    async fn known_name(&self, address: &str) -> Result<Option<String>> {
        // Helm fails if it knows no repository.
        let listed = self.run(command(ports::HELM)?.args(["repo", "list", "--output=json"]), b"").await;
        let known: Vec<KnownRepository> =
            listed.ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
        Ok(known.into_iter().find(|known| known.url.trim_end_matches('/') == address).map(|known| known.name))
    }

    async fn pull(&self, Download { repository, name, version }: &Download, folder: &Path) -> Result<Vec<u8>> {
        let helm = || {
            let mut helm = command(ports::HELM)?;
            helm.env("HELM_CACHE_HOME", folder.join("cache")).env_remove("HELM_REPOSITORY_CACHE");
            Ok::<_, Error>(helm)
        };
        let mut pull = helm()?;
        pull.arg("pull").arg("--destination").arg(folder).args(version.as_ref().map(|it| format!("--version={it}")));
        if repository.starts_with("oci://") {
            if is_loopback(repository) {
                pull.arg("--plain-http");
            }
            pull.arg(format!("{repository}/{name}"));
        } else if let Some(known) = self.known_name(repository).await? {
            self.run(helm()?.args(["repo", "update", "--", &known]), b"").await?;
            pull.args(["--", &format!("{known}/{name}")]);
        } else {
            pull.args([&format!("--repo={repository}"), name]);
        }
        self.run(&mut pull, b"").await?;
        let mut entries = folder.read_dir().map_err(Error::permanent)?.flatten().map(|entry| entry.path());
        let archive = entries.find(|path| path.is_file()).ok_or(Error::permanent("helm has saved no archive"))?;
        std::fs::read(archive).map_err(Error::permanent)
    }

    pub(super) async fn archive(&self, download: &Download) -> Result<Arc<[u8]>> {
        let key = digest([download.to_string()]);
        let path = self.charts.join(format!("{key:.32}.tgz"));
        let work = async {
            let folder = scratch(false)?;
            // The work directory may be in the temporary one, where another user could have put a chart.
            let owner = |path: &Path| path.symlink_metadata().map(|it| it.uid()).ok();
            let bytes = match std::fs::read(&path) {
                Ok(bytes) if owner(&path) == owner(folder.path()) => bytes,
                _ => {
                    let bytes = self.pull(download, folder.path()).await?;
                    let unwritable = |error| Error::permanent(format!("cannot write {}: {error}", path.display()));
                    keep(&path, &bytes).map_err(unwritable).map(|()| bytes)?
                }
            };
            Ok((bytes.as_slice().into(), bytes.len()))
        };
        self.archives.get(key, work).await.map_err(|error| error.during(format_args!("cannot fetch {download}")))
    }
}
