//! Tells a YAML file that is whole from one that is being written, as far as that can be told.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use clm_core::registry::FileEnding;
use clm_core::yaml::{self, MAX_BYTES};
use clm_engine::ports::{Error, Result};

/// A file that was written this recently may be half written.
const QUIET: Duration = Duration::from_millis(100);
const MOST_READS: usize = 20;
/// A change is believed once two readings this far apart agree. A file's time can be set, or come from another clock.
const SETTLING: Duration = Duration::from_millis(300);

/// The content of a file that is not being written.
pub async fn read_stable(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let file = std::fs::File::open(path)?;
        let mut bytes = Vec::new();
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

/// For content that differs from the last.
pub async fn confirm(path: &Path, bytes: &[u8]) -> Result<()> {
    tokio::time::sleep(SETTLING).await;
    if read_stable(path).await? == bytes {
        Ok(())
    } else {
        Err(Error::transient(format!("{} is being written to", path.display())))
    }
}

/// YAML that is cut off is often still YAML, with less in it. So a file must keep the ending that it had `before`.
pub fn check_ending(name: &str, bytes: &[u8], before: Option<FileEnding>, may_be_cut: bool) -> Result<FileEnding> {
    let ending = yaml::decode(bytes).map_or(FileEnding::MidLine, |text| FileEnding::of(&text));
    let lost = match before {
        Some(FileEnding::Marker) if ending != FileEnding::Marker => "a line of `...`",
        Some(FileEnding::LineBreak) if may_be_cut && ending == FileEnding::MidLine => "a line break",
        _ => return Ok(ending),
    };
    let advice = format!("if it is whole, end it in {lost} again");
    Err(Error::permanent(format!("{name} may be cut off: it no longer ends in {lost}; {advice}")))
}
