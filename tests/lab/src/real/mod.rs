//! Real nodes: each has a kubelet, containerd and kube-proxy, and runs containers that serve requests.
//!
//! They exist only inside an enclosure, which `tests/lab/real/enclose` makes. It has a network with no route out.

mod nodes;
mod plugin;
pub mod services;
mod traffic;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

pub use nodes::{FAULTS, RealNodes};
pub use plugin::Plugin;
pub use traffic::{Tally, Traffic};

use crate::{checkout, lock, programs};

/// The enclosure's own address, at which nodes and pods reach the lab's servers.
pub const BRIDGE: &str = "10.200.0.1";

pub fn is_enclosed() -> bool {
    std::env::var_os("CLM_LAB_ENCLOSED").is_some()
}

/// The command that runs this very program again, in an enclosure.
pub fn enclosed_self() -> Result<Command> {
    // The enclosure has no route to a package registry, so the lab's programs are installed first.
    programs::path("")?;
    let mut command = Command::new(checkout("tests/lab/real/enclose"));
    command.arg(std::env::current_exe()?);
    Ok(command)
}

/// Starts this program afresh in an enclosure, unless it is in one.
pub fn enter_enclosure() -> Result<()> {
    use std::os::unix::process::CommandExt;
    if is_enclosed() {
        return Ok(());
    }
    Err(enclosed_self()?.args(std::env::args_os().skip(1)).exec()).context("cannot make an enclosure")
}

/// Runs the body of a test in an enclosure of its own. Tests take turns, since each keeps two cores busy.
pub fn test<Body: AsyncFnOnce() -> Result<()>>(body: Body) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    if is_enclosed() {
        return tokio::runtime::Runtime::new()?.block_on(body());
    }
    // The closure's type is named `crate::module::test::{{closure}}`.
    let path = std::any::type_name::<Body>().trim_end_matches("::{{closure}}");
    let (_, name) = path.split_once("::").context("the body is no closure of a test")?;
    let _turn = lock(&TURN);
    let output = enclosed_self()?.args(["--exact", name, "--include-ignored", "--nocapture"]).output()?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
    print!("{stderr}");
    Ok(())
}

/// A program of `scripts/node-tools`.
pub fn tool(name: &str) -> Result<PathBuf> {
    let folder = std::env::var_os("CLM_LAB_NODE_TOOLS").context("real nodes run only in an enclosure")?;
    Ok(Path::new(&folder).join(name))
}

/// Writes a container image. `tests/lab/real/image` lists the arguments.
pub async fn build_image(tar: &Path, tag: &str, arguments: &[&str]) -> Result<()> {
    let mut command = tokio::process::Command::new(checkout("tests/lab/real/image"));
    programs::run(command.arg(tar).arg(tag).args(arguments), "").await.map(drop)
}
