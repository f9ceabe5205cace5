//! `clm init`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use include_dir::{Dir, include_dir};

use crate::output;

static CHANNELS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../config-channels");

#[derive(clap::Args)]
pub struct Args {
    /// eks makes clusters on AWS, and bare-metal runs machines over IPMI. For clusters that exist, existing-eks
    /// upgrades them through EKS, hosts upgrades their machines in place, and addons-only touches no machine
    #[arg(value_parser = PossibleValuesParser::new(CHANNELS.dirs().filter_map(|channel| channel.path().to_str())))]
    channel: String,
    /// It must be new or empty [default: the channel's name]
    folder: Option<PathBuf>,
}

fn copy(from: &Dir, top: &Path, to: &Path) -> Result<()> {
    std::fs::create_dir_all(to.join(from.path().strip_prefix(top)?))?;
    for file in from.files() {
        std::fs::write(to.join(file.path().strip_prefix(top)?), file.contents())?;
    }
    from.dirs().try_for_each(|below| copy(below, top, to))
}

pub fn run(Args { channel, folder }: Args) -> Result<()> {
    let files = CHANNELS.get_dir(&channel).context("there is no such channel")?;
    let folder = folder.unwrap_or(PathBuf::from(&channel));
    // A repository that has just been made has only its .git.
    let is_empty =
        |mut entries: std::fs::ReadDir| entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == ".git"));
    ensure!(
        folder.symlink_metadata().is_err() || folder.read_dir().is_ok_and(is_empty),
        "{} exists and is no empty folder, so nothing was written; name a new one",
        folder.display()
    );
    copy(files, files.path(), &folder).with_context(|| format!("cannot write to {}", folder.display()))?;
    let facts = if files.contains(files.path().join("facts.json")) { " --facts facts.json" } else { "" };
    // EKS tells the way into its clusters.
    let access = if channel.ends_with("eks") { "" } else { " --kubeconfig ~/.kube/config" };
    output::print(format_args!(
        "{} has the channel {channel}. There, read README.md, edit clusters.yaml, and run:\n\n  \
         clm validate --directory .{facts}\n  clm doctor --directory .{access}\n  clm plan --directory .{access}",
        folder.display()
    ));
    Ok(())
}
