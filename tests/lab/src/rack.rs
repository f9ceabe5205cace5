//! Bare-metal machines: each has OpenIPMI's simulator as its BMC, and boots from the files that the plugin wrote.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use tokio::process::{Child, Command};
use tokio_util::task::AbortOnDropHandle;

use crate::programs::{self, free_port, serve};
use crate::{Kubelets, lock, nodes};

/// The simulator calls it to read and to set the power and the boot device.
const HOOK: &str = r#"#!/bin/sh
cd "$(dirname "$0")"
case "$1" in
  get) echo "$2:$(cat "$2")" ;;
  set) echo "$3" >"$2.new" && mv "$2.new" "$2" && echo "$2 $3" >>calls ;;
esac
"#;
const BMC: &str = "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02\nmc_enable 0x20\n";

pub struct Rack {
    /// The name and the address of each machine.
    pub machines: Vec<(String, String)>,
    /// Such as `node-1 off`, in order. A broken promise is among them, and begins with `!`.
    pub events: Arc<Mutex<Vec<String>>>,
    folder: PathBuf,
    _running: Vec<(Child, AbortOnDropHandle<()>)>,
}

struct Machine {
    name: String,
    uuid: String,
    folder: PathBuf,
    boot_files: PathBuf,
    kubelets: Arc<Kubelets>,
    events: Arc<Mutex<Vec<String>>>,
}

fn write_script(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text)?;
    Ok(std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755))?)
}

impl Machine {
    /// It takes the label's value from its boot files, and does not come up if they have the word `broken`.
    async fn obey(&self, call: &str) -> Result<()> {
        let name = &self.name;
        if call == "power 0" {
            let lost = nodes::workload_pods(self.kubelets.pods(name).await?);
            let lost = lost.iter().map(|pod| format!("! {name} lost power with pod {pod}"));
            lock(&self.events).extend(lost.chain([format!("{name} off")]));
            self.kubelets.set_ready(name, false).await?;
        } else if call == "power 1" {
            anyhow::ensure!(
                std::fs::read_to_string(self.folder.join("boot"))?.trim() == "pxe",
                "it booted from its disk"
            );
            std::fs::write(self.folder.join("boot"), "default")?;
            let files = std::fs::read_dir(&self.boot_files)?.map(|entry| std::fs::read_to_string(entry?.path()));
            let text = files.collect::<Result<String, _>>()?;
            let version = text.split_once("clm/node-version=").and_then(|(_, rest)| rest.get(..12));
            let Some(version) = version.filter(|_| !text.contains("broken")) else { return Ok(()) };
            lock(&self.events).push(format!("{name} on"));
            if !self.kubelets.set_ready(name, true).await? {
                self.kubelets.join(name, "", "default").await?;
            }
            self.kubelets.set_system_uuid(name, &self.uuid).await?;
            self.kubelets.label(name, "clm/node-version", version).await?;
        }
        Ok(())
    }

    async fn run(self) {
        let mut seen = 0;
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            for call in std::fs::read_to_string(self.folder.join("calls")).unwrap_or_default().lines().skip(seen) {
                seen += 1;
                if let Err(error) = self.obey(call).await {
                    lock(&self.events).push(format!("! {}: {error}", self.name));
                }
            }
        }
    }
}

impl Rack {
    pub const PASSWORD: &str = "hunter2-bmc";

    /// They are all off.
    pub fn start(folder: &Path, cluster: &str, names: &[&str], kubelets: &Arc<Kubelets>) -> Result<Self> {
        let (events, mut machines, mut running) = (Arc::<Mutex<Vec<String>>>::default(), Vec::new(), Vec::new());
        std::fs::create_dir_all(folder.join("credentials"))?;
        std::fs::write(folder.join("credentials/default"), format!("{}\n", Self::PASSWORD))?;
        let real = programs::path("ipmitool")?;
        let log = format!("{{ echo \"$@\"; env; }} >>'{}'", folder.join("ipmitool.log").display());
        write_script(&folder.join("ipmitool"), &format!("#!/bin/sh\n{log}\nexec '{}' \"$@\"\n", real.display()))?;
        for name in names {
            let (own, port) = (folder.join(name), free_port());
            std::fs::create_dir_all(own.join("state"))?;
            write_script(&own.join("hook"), HOOK)?;
            let lan = format!("addr 127.0.0.1 {port}\npriv_limit admin\nallowed_auths_admin md5\nguid {port:032}");
            let user = format!("user 2 true \"admin\" \"{}\" admin 10 md5", Self::PASSWORD);
            let hook = own.join("hook").display().to_string();
            let config = format!(
                "name \"bmc\"\nset_working_mc 0x20\nstartlan 1\n{lan}\nendlan\nchassis_control \"{hook}\"\n{user}\n"
            );
            for (file, text) in [("lan.conf", config.as_str()), ("bmc.emu", BMC), ("power", "0"), ("boot", "default")] {
                std::fs::write(own.join(file), text)?;
            }
            let simulator = serve("ipmi_sim", &own, "-c lan.conf -f bmc.emu -s state -n")?;
            let boot_files = folder.join("boot").join(cluster).join(name);
            let machine = Machine {
                name: (*name).to_owned(),
                uuid: format!("{port:032}"),
                folder: own,
                boot_files,
                kubelets: kubelets.clone(),
                events: events.clone(),
            };
            running.push((simulator, AbortOnDropHandle::new(tokio::spawn(machine.run()))));
            machines.push(((*name).to_owned(), format!("127.0.0.1:{port}")));
        }
        Ok(Self { machines, events, folder: folder.to_owned(), _running: running })
    }

    /// Gives a command of `clm` the plugin's environment.
    pub fn equip(&self, command: &mut Command) {
        let path = format!("{}:{}", self.folder.display(), std::env::var("PATH").unwrap_or_default());
        command.env("PATH", path).env("CLM_IPMI_BOOT_DIR", self.folder.join("boot"));
        command.env("CLM_IPMI_CREDENTIALS", self.folder.join("credentials"));
    }

    /// The arguments and the environment of every run of ipmitool.
    pub fn command_lines(&self) -> String {
        std::fs::read_to_string(self.folder.join("ipmitool.log")).unwrap_or_default()
    }
}
