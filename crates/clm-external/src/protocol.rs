//! One JSON request on a plugin's stdin, and one JSON answer on its stdout.

use clm_core::Strings;
use clm_core::cluster::Cluster;
use clm_core::roll::machines::MachineList;
use clm_render::BootSpec;
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    List,
    Install,
    Create,
    Delete,
}

/// Config items can hold secrets, so none of these has `Debug`.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub protocol: u32,
    pub command: Command,
    pub cluster: ClusterPart,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolPart>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterPart {
    pub id: String,
    pub alias: String,
    pub environment: String,
    pub infrastructure_account: String,
    pub region: String,
    pub config_items: Strings,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolPart {
    pub name: String,
    pub profile: String,
    pub instance_types: Vec<String>,
    pub discount_strategy: String,
    pub config_items: Strings,
    pub version: String,
    pub files: Strings,
}

#[derive(Debug, Default, Serialize)]
pub struct Answer {
    pub protocol: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(flatten)]
    pub inventory: Option<MachineList>,
}

impl Request {
    pub fn new(command: Command, cluster: &Cluster, machine: Option<&str>, boot: Option<&BootSpec>) -> Self {
        let Cluster { id, alias, environment, infrastructure_account, region, config_items, .. } = cluster.clone();
        let cluster =
            ClusterPart { id: id.to_string(), alias, environment, infrastructure_account, region, config_items };
        let pool = boot.map(|boot| {
            let clm_core::cluster::NodePool { name, profile, instance_types, discount_strategy, config_items, .. } =
                boot.pool.clone();
            PoolPart {
                name,
                profile,
                instance_types,
                discount_strategy,
                config_items,
                version: boot.version(),
                files: boot.files.clone(),
            }
        });
        Self { protocol: VERSION, command, cluster, machine: machine.map(str::to_owned), pool }
    }
}
