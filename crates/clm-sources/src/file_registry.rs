//! A registry in a file, which is only ever read.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::cluster::ClusterId;
use clm_core::registry::{Ending, Listing, Places, parse_file};
use clm_core::yaml::{self, MAX_BYTES};
use clm_engine::lock;
use clm_engine::ports::{Error, Registry, Result};

/// A file that was written this recently may be half written.
const QUIET: Duration = Duration::from_millis(100);
const MOST_READS: usize = 20;
/// A change is believed once two readings this far apart agree. A file's time can be set, or come from another clock.
const SETTLING: Duration = Duration::from_millis(300);

pub struct FileRegistry {
    path: PathBuf,
    last: Mutex<Option<Accepted>>,
}

struct Accepted {
    bytes: Vec<u8>,
    ending: Ending,
    listing: Listing,
    /// Read only when a fault needs it.
    places: Option<Places>,
}

/// YAML that is cut off is often still YAML, with fewer pools or a smaller size. So a file must keep its ending.
fn accept(name: &str, bytes: Vec<u8>, before: Option<Ending>) -> Result<Accepted> {
    let listing = parse_file(name, &bytes).map_err(Error::permanent)?;
    let ending = yaml::decode(&bytes).map_or(Ending::MidLine, |text| Ending::of(&text));
    let lost = match before {
        Some(Ending::Marker) if ending != Ending::Marker => "a line of `...`",
        Some(Ending::LineBreak) if listing.may_be_cut && ending == Ending::MidLine => "a line break",
        _ => return Ok(Accepted { bytes, ending, listing, places: None }),
    };
    let advice = format!("if it is whole, end it in {lost} again");
    Err(Error::permanent(format!("{name} may be cut off: it no longer ends in {lost}; {advice}")))
}

impl FileRegistry {
    pub fn new(path: PathBuf) -> Self {
        Self { path, last: Mutex::default() }
    }
}

/// The content of a file that is not being written.
pub async fn read_stable(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let (file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
        if (&file).take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
            return Err(std::io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
        }
        let metadata = file.metadata()?;
        Ok((bytes, metadata.is_file() && metadata.modified()?.elapsed().is_ok_and(|age| age < QUIET)))
    };
    for _ in 0..MOST_READS {
        match read().map_err(|error| Error::permanent(format!("{}: {error}", path.display())))? {
            (bytes, false) => return Ok(bytes),
            _ => tokio::time::sleep(QUIET).await,
        }
    }
    Err(Error::transient(format!("{} keeps changing", path.display())))
}

#[async_trait]
impl Registry for FileRegistry {
    async fn list(&self) -> Result<Listing> {
        let bytes = read_stable(&self.path).await?;
        let before = match lock(&self.last).as_ref() {
            Some(last) if last.bytes == bytes => return Ok(last.listing.clone()),
            last => last.map(|last| last.ending),
        };
        let name = self.path.display().to_string();
        if before.is_some() {
            tokio::time::sleep(SETTLING).await;
            if read_stable(&self.path).await? != bytes {
                return Err(Error::transient(format!("{name} is being written to")));
            }
        }
        let accepted = crate::blocking(move || accept(&name, bytes, before)).await?;
        Ok(lock(&self.last).insert(accepted).listing.clone())
    }

    fn place(&self, cluster: &ClusterId, pool: Option<&str>) -> Option<String> {
        let mut last = lock(&self.last);
        let Accepted { bytes, places, .. } = last.as_mut()?;
        let places = places.get_or_insert_with(|| Places::read(bytes).unwrap_or_default());
        Some(format!("{}:{}", self.path.display(), places.line(cluster.as_str(), pool)?))
    }
}
