//! Reads and writes the inventory in a cluster, and the copies of the objects that were applied there.

use clm_core::cluster::ClusterId;
use clm_core::inventory::{FORMAT, Inventory};
use clm_render::addons::digest;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ports::{ClusterApi, Code};
use crate::{Task, TaskError};

const INVENTORY: &str = "inventory";
pub const COMPONENTS: &str = "components";

/// The name of the record with an add-on's objects.
pub fn of_addon(name: &str) -> String {
    format!("addon-{:.16}", digest([name]))
}

/// The bytes of a record, and their digest.
pub struct Encoded {
    pub bytes: Vec<u8>,
    pub digest: String,
}

pub fn encode(content: &impl Serialize) -> Result<Encoded, String> {
    let bytes = serde_json::to_vec(content).map_err(|error| error.to_string())?;
    let digest = digest([&bytes]);
    Ok(Encoded { bytes, digest })
}

#[derive(Clone, Copy)]
pub struct InClusterRecords<'a> {
    pub task: &'a Task,
    pub api: &'a dyn ClusterApi,
    pub cluster: &'a ClusterId,
}

impl InClusterRecords<'_> {
    pub async fn read_inventory(&self) -> Result<Option<Inventory>, TaskError> {
        let read = || self.api.read_record(self.cluster, INVENTORY);
        let Some(bytes) = self.task.read("read the inventory", read).await? else { return Ok(None) };
        let format = serde_json::from_slice::<serde_json::Value>(&bytes).ok().and_then(|it| it["format"].as_u64());
        if let Some(format) = format.filter(|format| *format > FORMAT.into()) {
            return Err(format!("the cluster's inventory has format {format}; run a newer clm").into());
        }
        let damaged = |_| "the cluster's inventory is damaged; delete the Secret with the label clm/record=inventory";
        Ok(Some(serde_json::from_slice(&bytes).map_err(|error| damaged(error).to_owned())?))
    }

    /// Those of the other entries of the registry that share the API server, if the credentials may list them.
    pub async fn read_neighbours(&self) -> Result<Vec<Inventory>, TaskError> {
        let read = || self.api.read_neighbours_records(self.cluster, INVENTORY);
        match self.task.ask("read the other inventories", read).await? {
            Err(error) if error.code == Code::Forbidden => Ok(Vec::new()),
            found => Ok(found?.iter().filter_map(|bytes| serde_json::from_slice(bytes).ok()).collect()),
        }
    }

    pub async fn write_inventory(&self, inventory: &Inventory) -> Result<(), TaskError> {
        self.write(INVENTORY, &encode(&Inventory { format: FORMAT, ..inventory.clone() })?.bytes).await
    }

    /// `None` unless it is the one that the inventory names.
    pub async fn read_copy<T: DeserializeOwned>(&self, name: &str, expected: &str) -> Result<Option<T>, TaskError> {
        let found = self.read_bytes(name).await?;
        Ok(found.filter(|bytes| digest([bytes]) == expected).and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// `None` also if it is damaged.
    pub async fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, TaskError> {
        Ok(self.read_bytes(name).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    async fn read_bytes(&self, name: &str) -> Result<Option<Vec<u8>>, TaskError> {
        self.task.read(format!("read the record {name}"), || self.api.read_record(self.cluster, name)).await
    }

    pub async fn write(&self, name: &str, bytes: &[u8]) -> Result<(), TaskError> {
        self.task.write(format!("write the record {name}"), || self.api.write_record(self.cluster, name, bytes)).await
    }

    pub async fn delete(&self, name: &str) -> Result<(), TaskError> {
        self.task.write(format!("delete the record {name}"), || self.api.delete_record(self.cluster, name)).await
    }
}
