//! Finds and runs other people's programs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

/// Installs them if need be. One that cannot be had is an error, so no test is ever skipped.
pub fn path(name: &str) -> Result<PathBuf> {
    static FOLDER: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let install = || {
        let script = crate::checkout("scripts/lab-tools");
        let output = std::process::Command::new(script).output().map_err(|error| error.to_string())?;
        let printed = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(printed(&output.stdout).into()) } else { Err(printed(&output.stderr)) }
    };
    FOLDER
        .get_or_init(install)
        .clone()
        .map(|folder| folder.join(name))
        .map_err(|why| anyhow!("scripts/lab-tools failed: {why}"))
}

/// Below the range that the system hands out, so that nothing takes the port before the program binds it.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let is_free =
        |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok() && crate::lock(&GIVEN).insert(*port);
    std::iter::repeat_with(|| fastrand::u16(12_000..32_000)).find(is_free).unwrap_or_default()
}

/// It logs to `NAME.log` in the folder, and is killed when dropped: with open watches, SIGTERM takes a minute.
pub fn serve(name: &str, folder: &Path, arguments: &str) -> Result<Child> {
    serve_from(&path(name)?, folder, arguments)
}

pub fn serve_from(program: &Path, folder: &Path, arguments: &str) -> Result<Child> {
    let name = program.file_name().unwrap_or_default().display();
    let log = std::fs::File::options().append(true).create(true).open(folder.join(format!("{name}.log")))?;
    let mut command = Command::new(program);
    command
        .args(arguments.split_whitespace())
        .current_dir(folder)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .kill_on_drop(true);
    command.spawn().with_context(|| format!("cannot start {name}"))
}

/// It keeps its files in the folder, and knows no cluster unless it is given `--kubeconfig`. The word `CHART` stands
/// for the project's chart.
pub fn helm(folder: &Path, arguments: &str) -> Result<Command> {
    let mut command = Command::new(path("helm")?);
    command.current_dir(folder).env("KUBECONFIG", folder.join("none"));
    command.envs(["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"].map(|key| (key, folder.join("helm"))));
    let chart = crate::checkout("deploy/chart");
    command.args(arguments.split_whitespace().map(|word| if word == "CHART" { &chart } else { Path::new(word) }));
    Ok(command)
}

pub struct Outcome {
    pub succeeded: bool,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub async fn attempt(command: &mut Command, input: &str) -> Result<Outcome> {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    child.stdin.take().context("it has no input")?.write_all(input.as_bytes()).await?;
    let output = child.wait_with_output().await?;
    Ok(Outcome {
        succeeded: output.status.success(),
        code: output.status.code(),
        stdout: String::from_utf8(output.stdout)?,
        stderr: String::from_utf8(output.stderr)?,
    })
}

/// Gives what it printed.
pub async fn run(command: &mut Command, input: &str) -> Result<String> {
    let Outcome { succeeded, stdout, stderr, .. } = attempt(command, input).await?;
    ensure!(succeeded, "{:?} failed: {stderr}{stdout}", command.as_std().get_args().collect::<Vec<_>>());
    Ok(stdout)
}

/// Gives what it complained of.
pub async fn fail(command: &mut Command) -> Result<String> {
    let Outcome { succeeded, stdout, stderr, .. } = attempt(command, "").await?;
    ensure!(!succeeded, "{:?} was to fail: {stderr}{stdout}", command.as_std().get_args().collect::<Vec<_>>());
    Ok(stderr + &stdout)
}
