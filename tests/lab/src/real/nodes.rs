//! Boots real nodes, and cuts their power.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use anyhow::{Context, Result};
use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::services::{BASE_IMAGE, WEB_IMAGE};
use super::{BRIDGE, build_image, tool};
use crate::{ControlPlane, Machine, NodeRunner, checkout, lock, nodes};

/// A machine image with one of these in its name gives a node that turns Ready, and is broken in that way.
/// `tests/lab/real/node` describes them.
pub const FAULTS: [&str; 4] = ["no-cni", "no-images", "firewall", "bad-runtime"];

pub struct RealNodes {
    client: kube::Client,
    kubeconfig: PathBuf,
    /// The container images that a node gets when it boots.
    images: Mutex<Vec<PathBuf>>,
    /// A machine keeps the number of its address when it is installed again.
    numbers: Mutex<BTreeMap<String, usize>>,
    running: Mutex<BTreeMap<String, Running>>,
    folder: TempDir,
}

struct Running {
    process: Child,
    /// It boots the machine again, from the same disk.
    command: Command,
    disk: PathBuf,
}

/// All the clusters of an enclosure share its network.
fn unused_number() -> usize {
    static LAST: Mutex<usize> = Mutex::new(1);
    let mut last = lock(&LAST);
    *last += 1;
    *last
}

impl RealNodes {
    /// Nodes that boot from now on have this container image too.
    pub fn add_image(&self, tar: PathBuf) {
        lock(&self.images).push(tar);
    }

    fn number(&self, name: &str) -> usize {
        *lock(&self.numbers).entry(name.to_owned()).or_insert_with(unused_number)
    }

    pub fn address(&self, name: &str) -> String {
        format!("10.200.0.{}", self.number(name))
    }

    /// Returns at once. The disk is empty at each boot.
    pub fn boot(&self, machine: &Machine, taints: &str) -> Result<()> {
        let disk = tempfile::Builder::new().prefix(machine.name).tempdir_in(&self.folder)?.keep();
        let images: Vec<String> = lock(&self.images).iter().map(|tar| tar.display().to_string()).collect();
        let fault = FAULTS.into_iter().find(|fault| machine.image.contains(fault));
        let mut command = Command::new(checkout("tests/lab/real/node"));
        command
            .env("NODE_NAME", machine.name)
            .env("NODE_NUMBER", self.number(machine.name).to_string())
            .env("NODE_FOLDER", &disk)
            .env("NODE_KUBECONFIG", &self.kubeconfig)
            .env("NODE_IMAGES", images.join(" "))
            .env("NODE_PROVIDER_ID", machine.provider_id)
            .env("NODE_LABELS", format!("pool={}", machine.pool))
            .env("NODE_TAINTS", taints)
            .env("NODE_FAULT", fault.unwrap_or_default())
            .stdin(Stdio::null())
            .kill_on_drop(true);
        lock(&self.running).insert(machine.name.to_owned(), Running { process: command.spawn()?, command, disk });
        Ok(())
    }

    /// Cuts its power, and boots it again with the disk that it has.
    pub async fn reboot(&self, name: &str) -> Result<()> {
        let mut machine = lock(&self.running).remove(name).context("there is no such machine")?;
        machine.process.kill().await?;
        machine.process = machine.command.spawn()?;
        lock(&self.running).insert(name.to_owned(), machine);
        Ok(())
    }

    /// Where a running machine has its `/var/lib`.
    pub fn var_lib(&self, name: &str) -> PathBuf {
        lock(&self.running).get(name).map(|machine| machine.disk.join("lib")).unwrap_or_default()
    }

    /// Its Node stays. Gives the pods that were on it.
    pub async fn power_off(&self, name: &str) -> Result<Vec<Pod>> {
        let pods = nodes::pods_on(&self.client, name).await?;
        let machine = lock(&self.running).remove(name);
        if let Some(mut machine) = machine {
            machine.process.kill().await?;
        }
        Ok(pods)
    }
}

#[async_trait]
impl NodeRunner for RealNodes {
    const API_ADDRESS: &str = BRIDGE;

    async fn start(plane: &ControlPlane) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("clm-lab-").tempdir()?;
        let busybox = format!("{}:/bin/busybox", tool("busybox")?.display());
        let mut images = Vec::new();
        for (number, tag) in [BASE_IMAGE, WEB_IMAGE].into_iter().enumerate() {
            let tar = folder.path().join(format!("image-{number}.tar"));
            build_image(&tar, tag, &["--entrypoint", r#"["busybox"]"#, "--cmd", r#"["sleep", "365d"]"#, &busybox])
                .await?;
            images.push(tar);
        }
        Ok(Self {
            client: plane.client.clone(),
            kubeconfig: plane.kubeconfig("lab"),
            images: Mutex::new(images),
            numbers: Mutex::default(),
            running: Mutex::default(),
            folder,
        })
    }

    async fn add(&self, machine: &Machine) -> Result<()> {
        self.boot(machine, "")
    }

    async fn remove(&self, name: &str) -> Result<Vec<Pod>> {
        let pods = self.power_off(name).await?;
        nodes::delete(&self.client, name, &pods).await?;
        Ok(pods)
    }
}
