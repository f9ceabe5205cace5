//! Finds a plugin, runs it, and believes no more of its answer than it must.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use clm_core::cluster::Cluster;
use clm_core::roll::machines::{MachineList, PluginCall};
use clm_engine::Processes;
use clm_engine::ports::{Cloud, Error, Kind, Plugin, Provider, Result};
use clm_render::BootSpec;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::protocol::{Command, Request, VERSION};

const MOST_OUTPUT: u64 = 16 << 20;
const LONGEST_COMPLAINT: usize = 500;

/// Adds the plugins to a cloud's provider.
pub struct Plugins {
    pub cloud: Arc<dyn Provider>,
    /// By name. Any other is `clm-plugin-NAME`, beside this program or on the PATH.
    pub programs: BTreeMap<String, PathBuf>,
    pub processes: Processes,
}

struct Program {
    name: String,
    path: PathBuf,
    processes: Processes,
}

#[async_trait]
impl Provider for Plugins {
    async fn open(&self, cluster: &Cluster) -> Result<Arc<dyn Cloud>> {
        self.cloud.open(cluster).await
    }

    /// The name comes from the registry, and so can never be a path.
    fn plugin(&self, name: &str) -> Result<Arc<dyn Plugin>> {
        if !name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-') {
            return Err(Error::permanent(format!(
                "the config item plugin is {name:?}, and may have only small letters, digits and hyphens"
            )));
        }
        let file = format!("clm-plugin-{name}");
        let path = self.programs.get(name).cloned().or_else(|| crate::find_program(&file));
        let path = path.ok_or_else(|| {
            Error::permanent(format!(
                "there is no plugin {name}; put {file} on the PATH, or give --plugin {name}=PROGRAM"
            ))
        })?;
        Ok(Arc::new(Program { name: name.to_owned(), path, processes: self.processes.with_most_output(MOST_OUTPUT) }))
    }
}

fn tail(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(LONGEST_COMPLAINT))..]
}

#[derive(Deserialize)]
struct Header {
    protocol: u32,
    error: Option<String>,
    #[serde(default)]
    retry: bool,
}

/// Only the place of a fault is told. What was printed may be the request, with its secrets.
fn parse<T: DeserializeOwned>(stdout: &[u8]) -> std::result::Result<T, String> {
    serde_json::from_slice(stdout).map_err(|error| match error.to_string() {
        text if text.starts_with("missing field") => format!("its answer lacks something: {text}"),
        _ if stdout.trim_ascii().is_empty() => "it printed no answer".to_owned(),
        _ => format!(
            "what it printed is no answer of protocol {VERSION}, at line {} column {}",
            error.line(),
            error.column()
        ),
    })
}

impl Program {
    async fn call(&self, request: &Request) -> Result<Vec<u8>> {
        let input = serde_json::to_vec(request).map_err(Error::permanent)?;
        let run = self.processes.run(&mut tokio::process::Command::new(&self.path), &input).await;
        // One that hangs would hold a permit through every retry.
        let finished = run.map_err(|error| Error::permanent(error.message))?;
        match parse::<Header>(&finished.stdout) {
            Ok(Header { protocol, .. }) if protocol != VERSION => {
                Err(Error::permanent(format!("it speaks protocol {protocol}, and this clm speaks {VERSION}")))
            }
            Ok(Header { error: Some(why), retry, .. }) => {
                Err(Error::new(if retry { Kind::Transient } else { Kind::Permanent }, tail(&why)))
            }
            _ if !finished.status.success() => {
                Err(Error::permanent(format!("it ended with {}: {}", finished.status, tail(&finished.stderr))))
            }
            header => header.map(|_| finished.stdout).map_err(Error::permanent),
        }
    }

    fn blame(&self, error: Error) -> Error {
        error.during(format_args!("plugin {}", self.name))
    }
}

#[async_trait]
impl Plugin for Program {
    async fn list(&self, cluster: &Cluster) -> Result<MachineList> {
        let read = |stdout: Vec<u8>| {
            parse(&stdout).and_then(|it: MachineList| it.check().map(|()| it)).map_err(Error::permanent)
        };
        self.call(&Request::new(Command::List, cluster, None, None))
            .await
            .and_then(read)
            .map_err(|error| self.blame(error))
    }

    async fn act(&self, cluster: &Cluster, act: &PluginCall, boot: Option<&BootSpec>) -> Result<()> {
        let request = match act {
            PluginCall::Install(id) => Request::new(Command::Install, cluster, Some(id), boot),
            PluginCall::Create(id) => Request::new(Command::Create, cluster, Some(id), boot),
            PluginCall::Delete(id) => Request::new(Command::Delete, cluster, Some(id), None),
        };
        self.call(&request).await.map(drop).map_err(|error| self.blame(error))
    }
}
