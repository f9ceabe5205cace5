//! A plugin whose machines are real nodes. Its program only passes each request on to the lab.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use axum::Json;
use axum::extract::State;
use clm_core::roll::machines::{MachineList, PluginMachine as Listed, Replacement, VERSION_LABEL};
use clm_external::protocol::{Answer, Command, PoolPart, Request, VERSION};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use tokio_util::task::AbortOnDropHandle;

use super::RealNodes;
use crate::{Cluster, Machine, lock, nodes};

pub struct Plugin {
    replacement: Replacement,
    client: kube::Client,
    nodes: Arc<RealNodes>,
    machines: Mutex<BTreeMap<String, Listed>>,
    /// Such as `node-1 off`, in order. A broken promise is among them, and begins with `!`.
    pub events: Mutex<Vec<String>>,
    server: Mutex<Option<AbortOnDropHandle<std::io::Result<()>>>>,
}

impl Plugin {
    /// Writes the plugin's program to `program`. It takes a machine's image from the boot file `image`.
    pub async fn start(program: &Path, replacement: Replacement, cluster: &Cluster<RealNodes>) -> Result<Arc<Self>> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let script = format!(
            "#!/bin/sh\nexec curl --silent --header content-type:application/json --data-binary @- http://{}/\n",
            listener.local_addr()?
        );
        std::fs::write(program, script)?;
        std::fs::set_permissions(program, std::fs::Permissions::from_mode(0o755))?;
        let plugin = Arc::new(Self {
            replacement,
            client: cluster.plane.client.clone(),
            nodes: cluster.kubelets.clone(),
            machines: Mutex::default(),
            events: Mutex::default(),
            server: Mutex::default(),
        });
        let routes = axum::Router::new().fallback(answer).with_state(plugin.clone());
        let server = tokio::spawn(axum::serve(listener, routes).into_future());
        *lock(&plugin.server) = Some(AbortOnDropHandle::new(server));
        Ok(plugin)
    }

    /// Puts in a machine that is off, for replacement in place.
    pub fn mount(&self, id: &str, pool: &str) {
        let machine = Listed { id: id.to_owned(), pool: pool.to_owned(), ..Listed::default() };
        lock(&self.machines).insert(id.to_owned(), machine);
    }

    pub fn machines(&self) -> Vec<Listed> {
        lock(&self.machines).values().cloned().collect()
    }

    async fn power_off(&self, id: &str) -> Result<()> {
        let was_running = lock(&self.machines).get_mut(id).is_some_and(|machine| std::mem::take(&mut machine.running));
        if was_running {
            let lost = nodes::workload_pods(self.nodes.power_off(id).await?);
            let mut events = lock(&self.events);
            events.extend(lost.iter().map(|pod| format!("! {id} lost power with pod {pod}")));
            events.push(format!("{id} off"));
        }
        Ok(())
    }

    fn boot(&self, id: String, pool: PoolPart) -> Result<()> {
        let image = pool.files.get("image").context("there is no boot file named image")?;
        self.nodes.boot(&Machine { name: &id, provider_id: "", pool: &pool.name, image }, "")?;
        lock(&self.events).push(format!("{id} on"));
        if self.replacement == Replacement::InPlace {
            tokio::spawn(label_once_ready(self.client.clone(), id.clone(), pool.version.clone()));
        }
        let machine =
            Listed { id, pool: pool.name, zone: String::new(), version: Some(pool.version), running: true, uuid: None };
        lock(&self.machines).insert(machine.id.clone(), machine);
        Ok(())
    }

    async fn obey(&self, request: Request) -> Result<Option<MachineList>> {
        let id = request.machine.unwrap_or_default();
        match request.command {
            Command::List => return Ok(Some(MachineList { replacement: self.replacement, machines: self.machines() })),
            Command::Create if lock(&self.machines).contains_key(&id) => {}
            Command::Create | Command::Install => {
                self.power_off(&id).await?;
                self.boot(id, request.pool.context("the request has no pool")?)?;
            }
            Command::Delete => {
                self.power_off(&id).await?;
                if self.replacement == Replacement::Surge {
                    lock(&self.machines).remove(&id);
                }
            }
        }
        Ok(None)
    }
}

async fn answer(State(plugin): State<Arc<Plugin>>, Json(request): Json<Request>) -> Json<Answer> {
    Json(match plugin.obey(request).await {
        Ok(inventory) => Answer { protocol: VERSION, error: None, inventory },
        Err(error) => Answer { protocol: VERSION, error: Some(format!("{error:#}")), inventory: None },
    })
}

/// The last step of a boot in place. The Node is still there from before, so only a later heartbeat counts.
async fn label_once_ready(client: kube::Client, name: String, version: String) -> Result<()> {
    let booted = Timestamp::now();
    let is_ready = |node: Node| {
        let mut conditions = node.status.into_iter().flat_map(|status| status.conditions.into_iter().flatten());
        conditions.any(|condition| {
            let is_fresh = condition.last_heartbeat_time.is_some_and(|at| at.0 > booted);
            condition.type_ == "Ready" && condition.status == "True" && is_fresh
        })
    };
    while !Api::<Node>::all(client.clone()).get(&name).await.is_ok_and(is_ready) {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    nodes::label(&client, &name, VERSION_LABEL, &version).await
}
