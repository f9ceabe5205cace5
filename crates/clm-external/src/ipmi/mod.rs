//! The plugin for bare metal: it writes a machine's boot files, sets network boot, and cycles the power.

mod bmc;
mod rack;

use std::path::{Path, PathBuf};

use clm_core::roll::machines::{MachineList, PluginMachine, Replacement};
use futures::{StreamExt, stream};

use crate::protocol::{Answer, Command, PoolPart, Request, VERSION};
use bmc::Bmc;
use rack::Slot;

/// In a machine's folder: what it was last installed with.
const VERSION_FILE: &str = ".version";
/// Likewise, the UUID of the hardware that was installed.
const UUID_FILE: &str = ".uuid";
const ASKED_AT_ONCE: usize = 16;

/// They come from the environment, so that no registry record can name a file.
pub struct Folders {
    /// Holds each machine's password under its id, or else that of all under `default`.
    pub credentials: PathBuf,
    pub boot: PathBuf,
}

/// Each file is whole or as it was, since a machine may be fetching it.
fn write_files(folder: &Path, machine: &str, uuid: &str, pool: &PoolPart) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let known = std::fs::read_to_string(folder.join(UUID_FILE)).unwrap_or_default();
    let uuid = if uuid.is_empty() { &known } else { uuid };
    for (name, text) in pool
        .files
        .iter()
        .map(|(name, text)| (name.as_str(), text.as_str()))
        .chain([(UUID_FILE, uuid), (VERSION_FILE, &pool.version)])
    {
        let path = folder.join(Path::new(name).file_name().unwrap_or_default());
        let new = folder.join(".new");
        std::fs::write(&new, text.replace("@MACHINE@", machine).replace("@VERSION@", &pool.version))?;
        std::fs::rename(new, path)?;
    }
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let is_wanted = |name: &str| [VERSION_FILE, UUID_FILE].contains(&name) || pool.files.contains_key(name);
        if entry.file_type()?.is_file() && !entry.file_name().to_str().is_some_and(is_wanted) {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Whether it is on, and its UUID.
async fn inspect(bmc: &Bmc) -> Result<(bool, String), String> {
    Ok((bmc.is_on().await?, bmc.uuid().await))
}

/// `None` also if the id has come to lead to other hardware since.
fn installed_version(folder: &Path, uuid: &str) -> Option<String> {
    let installed = std::fs::read_to_string(folder.join(UUID_FILE)).unwrap_or_default();
    let is_same = installed.is_empty() || uuid.is_empty() || installed == uuid;
    if is_same { std::fs::read_to_string(folder.join(VERSION_FILE)).ok() } else { None }
}

impl Folders {
    async fn obey(&self, request: Request) -> Result<Option<MachineList>, String> {
        if request.protocol != VERSION {
            return Err(format!("the request is of protocol {}, and this plugin speaks {VERSION}", request.protocol));
        }
        let items = &request.cluster.config_items;
        let cluster = request.cluster.id.replace(['/', '\\'], "-");
        let slots = rack::read(items)?;
        let bmc = |slot| Bmc::new(slot, items, &self.credentials);
        let folder = |slot: &Slot| self.boot.join(cluster.trim_start_matches('.')).join(&slot.id);
        let named = || {
            slots
                .iter()
                .find(|slot| Some(&slot.id) == request.machine.as_ref())
                .ok_or("ipmi_machines has no such machine")
        };
        match (request.command, &request.pool) {
            (Command::List, _) => {
                let bmcs = slots.iter().map(bmc).collect::<Result<Vec<_>, _>>()?;
                let power: Vec<_> = stream::iter(&bmcs).map(inspect).buffered(ASKED_AT_ONCE).collect().await;
                // One dead controller must not stop the rack, and a wrong password must not wait for a drained node.
                if let Some(Err(why)) = power.first()
                    && power.iter().all(Result::is_err)
                {
                    return Err(format!("no machine's controller answers: {why}"));
                }
                let machine = |(slot, found): (&Slot, Result<(bool, String), String>)| {
                    let (running, uuid) = found.unwrap_or((true, String::new()));
                    let id = slot.id.clone();
                    let pool = slot.pool.clone();
                    let version = installed_version(&folder(slot), &uuid);
                    PluginMachine { id, pool, zone: String::new(), version, running, uuid: Some(uuid) }
                };
                Ok(Some(MachineList {
                    replacement: Replacement::InPlace,
                    machines: slots.iter().zip(power).map(machine).collect(),
                }))
            }
            (Command::Install, Some(pool)) => {
                let (slot, controller) = named().map_err(str::to_owned).and_then(|slot| Ok((slot, bmc(slot)?)))?;
                // Asked first, so that a controller which does not answer leaves the files as they were.
                let (is_on, uuid) = inspect(&controller).await?;
                write_files(&folder(slot), &slot.id, &uuid, pool)
                    .map_err(|error| format!("cannot write to {}: {error}", folder(slot).display()))?;
                controller.boot_from_network(is_on).await.map(|()| None)
            }
            (Command::Delete, _) => bmc(named()?)?.power_off().await.map(|()| None),
            _ => Err("this plugin lists, installs and deletes, and an installation needs a pool".to_owned()),
        }
    }
}

pub async fn answer(folders: Result<Folders, String>, request: &[u8]) -> Answer {
    let unread = |error: serde_json::Error| format!("the request cannot be read, at column {}", error.column());
    let result = async { folders?.obey(serde_json::from_slice(request).map_err(unread)?).await }.await;
    Answer { protocol: VERSION, error: result.clone().err(), inventory: result.ok().flatten() }
}
