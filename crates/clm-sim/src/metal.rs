//! Machines that a plugin runs: in a rack, or in a cloud that is not AWS.

use std::collections::BTreeMap;

use async_trait::async_trait;
use clm_core::cluster::Cluster;
use clm_core::node::Readiness;
use clm_core::roll::machines::{MachineList, PluginCall, PluginMachine, Replacement, VERSION_LABEL};
use clm_core::time::{self, Alarm};
use clm_engine::ports::{Error, Plugin, Result};
use clm_render::BootSpec;
use jiff::Timestamp;

use crate::{State, World};

#[derive(Debug, Default)]
pub struct Metal {
    pub surges: bool,
    pub machines: BTreeMap<String, PluginMachine>,
    /// When each will be up. One whose boot files have the word `broken` never is.
    pub booting: BTreeMap<String, Timestamp>,
    /// The text of the boot files that each was last given.
    images: clm_core::Strings,
    /// The version that was last asked for in each pool.
    wanted: clm_core::Strings,
}

impl Metal {
    /// Puts in a machine that is off.
    pub fn mount(&mut self, id: &str, pool: &str) {
        self.machines.insert(
            id.to_owned(),
            PluginMachine { id: id.to_owned(), pool: pool.to_owned(), ..PluginMachine::default() },
        );
    }
}

impl State {
    pub(crate) fn advance_metal(&mut self, alarm: &mut Alarm) {
        for (id, _) in self.metal.booting.extract_if(.., |_, due| alarm.reached(*due)) {
            let PluginMachine { pool, version, .. } = self.metal.machines[&id].clone();
            let image = self.metal.images.get(&id).cloned().unwrap_or_default();
            self.booted.entry((pool.clone(), version.clone().unwrap_or_default())).or_default().note(&image);
            // What was scheduled on it while it was down starts only now.
            self.kube.pods.retain(|pod| pod.node != id);
            self.kube.boot_from(&id, &image);
            if !self.kube.nodes.contains_key(&id) {
                self.kube.join(&id, "", [("pool".to_owned(), pool)].into());
            }
            self.kube.edit_node(&id, |node| {
                node.readiness = Readiness::Ready;
                node.labels.extend(version.map(|version| (VERSION_LABEL.to_owned(), version)));
            });
        }
    }

    /// Its Node stays, and goes silent.
    fn cut_power(&mut self, id: &str) {
        let pool = self.metal.machines.get(id).map(|machine| machine.pool.clone()).unwrap_or_default();
        if self.judge_node(id, "the plugin")
            && let Some(configuration) = self.metal.wanted.get(&pool).cloned()
        {
            self.note_removal(id, (pool, configuration));
        }
        self.metal.booting.remove(id);
        self.kube.pods.retain(|pod| pod.node != id);
        self.kube.edit_node(id, |node| node.readiness = Readiness::Unreachable);
    }

    fn obey(&mut self, act: &PluginCall, boot: Option<&BootSpec>) -> Result<()> {
        let (id, boot) = match (act, boot, self.metal.surges) {
            (PluginCall::Delete(id), _, surges) => {
                self.cut_power(id);
                self.metal.machines.get_mut(id).into_iter().for_each(|machine| machine.running = false);
                self.metal.machines.retain(|_, machine| machine.running || !surges);
                return Ok(());
            }
            (PluginCall::Create(id), _, true) if self.metal.machines.contains_key(id) => return Ok(()),
            (PluginCall::Create(id), Some(boot), true) | (PluginCall::Install(id), Some(boot), false) => (id, boot),
            _ => return Err(Error::permanent(format!("it cannot do {act:?}"))),
        };
        self.metal.wanted.insert(boot.pool.name.clone(), boot.version());
        self.cut_power(id);
        let machine = PluginMachine {
            id: id.clone(),
            pool: boot.pool.name.clone(),
            zone: String::new(),
            version: Some(boot.version()),
            running: true,
            uuid: None,
        };
        self.metal.machines.insert(id.clone(), machine);
        self.metal.images.insert(id.clone(), boot.files.values().cloned().collect());
        if boot.files.values().all(|text| !text.contains("broken")) {
            self.metal.booting.insert(id.clone(), time::after(self.kube.now, self.aws.delays.boot));
        }
        Ok(())
    }
}

#[async_trait]
impl Plugin for World {
    async fn list(&self, _cluster: &Cluster) -> Result<MachineList> {
        self.read(|State { metal, .. }| {
            let replacement = if metal.surges { Replacement::Surge } else { Replacement::InPlace };
            Ok(MachineList { replacement, machines: metal.machines.values().cloned().collect() })
        })
        .await
    }

    async fn act(&self, _cluster: &Cluster, act: &PluginCall, boot: Option<&BootSpec>) -> Result<()> {
        self.write(format!("{act:?}"), |state| state.obey(act, boot)).await
    }
}
