//! Runs `helm`, `kustomize` and `sops`. Values and ciphertext go in on stdin, and files as a private copy.

mod cache;
mod download;
mod helm;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use clm_core::secret::Secret;
use clm_engine::Processes;
use clm_engine::ports::{self, ChartInput, ChartOutput, Error, Result, Tools};
use clm_engine::status::label;
use clm_render::FileSet;
use clm_render::addons::{Overlay, digest, digest_of_files};
use clm_render::sops::Encrypted;
use tempfile::TempDir;
use tokio::process::Command;

use cache::Cache;

/// A file system in memory.
const MEMORY: &str = "/dev/shm";
const MOST_OUTPUT: u64 = 64 << 20;
const LONGEST_COMPLAINT: usize = 1000;
/// Nothing can listen on port 0.
const DEAD_PROXY: &str = "http://127.0.0.1:0";

pub struct Programs {
    processes: Processes,
    /// Holds the charts that have been fetched.
    charts: PathBuf,
    decrypted: Cache<Secret>,
    overlays: Cache<Arc<str>>,
    archives: Cache<Arc<[u8]>>,
    chart_uses: Cache<helm::ChartUses>,
    /// `None` for a chart that gives something else each time.
    renderings: Cache<Option<Arc<str>>>,
}

/// A folder that only this user can enter. It is deleted when it is dropped.
fn scratch(has_secrets: bool) -> Result<TempDir> {
    let parent = if has_secrets { PathBuf::from(MEMORY) } else { std::env::temp_dir() };
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let made = tempfile::Builder::new().prefix("clm-").permissions(private).tempdir_in(&parent);
    made.map_err(|error| Error::permanent(format!("cannot make a folder in {}: {error}", parent.display())))
}

fn write_files(folder: &Path, files: &FileSet) -> Result<()> {
    for (name, bytes) in files {
        if Path::new(name).components().any(|part| !matches!(part, std::path::Component::Normal(_))) {
            return Err(Error::permanent(format!("{name} leads outside the source")));
        }
        let path = folder.join(name);
        let written = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&path, bytes));
        written.map_err(|error| Error::permanent(format!("cannot copy {name} to {}: {error}", folder.display())))?;
    }
    Ok(())
}

fn command(program: &str) -> Result<Command> {
    let missing = || Error::permanent(format!("the program {program} is needed, and is not on the PATH"));
    crate::find_program(program).map(Command::new).ok_or_else(missing)
}

impl Programs {
    pub fn new(processes: &Processes, workdir: &Path) -> Self {
        Self {
            processes: processes.with_most_output(MOST_OUTPUT),
            charts: workdir.join("charts"),
            decrypted: Cache::default(),
            overlays: Cache::default(),
            archives: Cache::default(),
            chart_uses: Cache::default(),
            renderings: Cache::default(),
        }
    }

    /// Gives what it printed. In a complaint, the copy's paths are those of the source.
    async fn run(&self, command: &mut Command, input: &[u8]) -> Result<String> {
        let finished = self.processes.run(command, input).await?;
        let program = Path::new(command.as_std().get_program()).file_name().unwrap_or_default().to_string_lossy();
        if finished.status.success() {
            return String::from_utf8(finished.stdout)
                .map_err(|_| Error::permanent(format!("{program} printed no UTF-8")));
        }
        let copy = command.as_std().get_current_dir().map(|folder| format!("{}/", folder.display()));
        let complaint = copy.map_or(finished.stderr.clone(), |copy| finished.stderr.replace(&copy, ""));
        // A line that is cut could show the start of a secret, which masking would not know.
        let mut said = String::new();
        let mut lines = complaint.lines().map(|line| line.trim_start_matches([' ', '|', '-']));
        while let Some(line) = lines.next()
            && said.len() < LONGEST_COMPLAINT
        {
            if !line.is_empty() && !line.starts_with("Use --debug") {
                said.push(' ');
                said.push_str(line);
            }
        }
        Err(Error::permanent(format!("{program} failed:{said}")))
    }
}

#[async_trait]
impl Tools for Programs {
    async fn version(&self, program: &str) -> Result<String> {
        let arguments: &[&str] = match program {
            ports::HELM => &["version", "--short"],
            ports::SOPS => &["--version", "--disable-version-check"],
            _ => &["version"],
        };
        Ok(self.run(command(program)?.args(arguments), b"").await?.lines().next().unwrap_or_default().to_owned())
    }

    async fn decrypt(&self, file: &Encrypted) -> Result<Secret> {
        let format = label(file.format);
        let work = async {
            let mut sops = command(ports::SOPS)?;
            sops.args(["--config", "/dev/null", "--decrypt", "--input-type", &format, "--output-type", &format]);
            let plain = self.run(sops.arg("/dev/stdin"), file.text.as_bytes()).await?;
            Ok((plain.into(), file.text.len()))
        };
        self.decrypted.get(digest([&format, &file.text]), work).await
    }

    async fn render_chart(&self, input: &ChartInput<'_>) -> Result<ChartOutput> {
        self.render_or_share(input).await
    }

    /// With no PATH it cannot run git, and with a dead proxy it can fetch nothing.
    async fn build_overlay(&self, overlay: &Overlay, has_secrets: bool) -> Result<Arc<str>> {
        let work = async {
            let mut kustomize = command(ports::KUSTOMIZE)?;
            let copy = scratch(has_secrets)?;
            write_files(copy.path(), &overlay.files)?;
            kustomize
                .env_clear()
                .env("PATH", "/dev/null")
                .envs([("HTTP_PROXY", DEAD_PROXY), ("HTTPS_PROXY", DEAD_PROXY)]);
            kustomize.current_dir(&copy).arg("build").arg(copy.path().join(&overlay.directory));
            let text = self.run(&mut kustomize, b"").await?;
            Ok((text.as_str().into(), text.len()))
        };
        self.overlays.get(digest([&overlay.directory, &digest_of_files(&overlay.files)]), work).await
    }
}
