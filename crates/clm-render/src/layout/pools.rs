//! Renders the files of a node pool's profile.

use clm_core::cluster::NodePool;
use clm_core::{Strings, yaml};
use gotemplate::Value;

use super::{MachineSpec, PoolSpec, Renderer, Values, pool_stack_name, tags};
use crate::boot::BootSpec;
use crate::facts::Fact;
use crate::files::{Fault, FaultCode, Output, SourcePath};
use crate::host_upgrade::HostUpgrade;
use crate::network::{comma_separated, subnet_map};
use crate::objects::expand;
use crate::records::root;
use crate::records::{pool_value, requirements};
use crate::user_data::UserData;

impl Renderer<'_> {
    fn pool_values(&self, pool: &NodePool, directory: &str) -> Option<Values> {
        let mut values = self.values.clone();
        if pool.is_karpenter() {
            if let Err(error) = requirements(pool) {
                self.files.warn(format!("node pool {}: the config item requirements is ignored: {error}", pool.name));
            }
            return Some(values);
        }
        values.insert(
            "supports_t2_unlimited".into(),
            pool.instance_types.iter().all(|name| name.starts_with("t2.")).into(),
        );
        if self.input.channel.mentions(&["InstanceInfo"]) {
            values.insert("InstanceInfo".into(), self.instance_info(directory, &pool.instance_types)?);
        }
        let zones = comma_separated(&pool.config_items, "availability_zones");
        if let (Some(zones), Some(Fact::Map(subnets))) = (zones, self.input.facts.cluster.values.get("subnets")) {
            let narrowed: Strings = subnets.clone().into_iter().filter(|(zone, _)| zones.contains(zone)).collect();
            values.insert("availability_zones".into(), Value::list(narrowed.keys()));
            values.insert("subnets".into(), Value::string_map(subnet_map(narrowed)));
        }
        Some(values)
    }

    fn pool_file(&mut self, pool: &NodePool, place: &SourcePath, values: &Values) -> Option<Output> {
        let output =
            self.files.render(place, &root(self.cluster.clone(), Value::map(values.clone()), pool_value(pool)))?;
        let file = place.path.splitn(4, '/').last().unwrap_or_default();
        self.result.outputs.push((format!("pools/{}/{file}", pool.name), output.bytes().to_vec()));
        Some(output)
    }

    fn lacks_profile<T>(&self, pool: &NodePool, main: &SourcePath) -> Option<T> {
        let profiles = self.files.list(&SourcePath::first("cluster/node-pools"), true);
        let names: Vec<&str> = profiles.iter().filter_map(|profile| profile.path.rsplit('/').next()).collect();
        let lack = if names.contains(&pool.profile.as_str()) {
            format!("which lacks this, although the backend {} needs it", self.input.cluster.backend_of(pool))
        } else {
            format!("which the channel lacks{}", yaml::suggestion(&pool.profile, names))
        };
        let message = format!("node pool {} has the profile {:?}, {lack}", pool.name, pool.profile);
        self.files.report(Fault {
            code: FaultCode::MissingProfile(pool.name.clone()),
            ..Fault::new(&main.path, None, message)
        })
    }

    pub(super) fn boot(&mut self, pool: &NodePool) -> Option<BootSpec> {
        let directory = SourcePath::first(format!("cluster/node-pools/{}/boot", pool.profile));
        let places = if pool.profile.contains('/') { Vec::new() } else { self.files.list_all(&directory, false) };
        if places.is_empty() {
            return self.lacks_profile(pool, &directory);
        }
        let values = self.values.clone();
        let render = |place: &SourcePath| {
            let output = self.pool_file(pool, place, &values)?;
            let text = self.files.parse(&output, |text| Ok(text.to_owned()))?;
            Some((place.path.rsplit('/').next()?.to_owned(), text))
        };
        let files: Vec<_> = places.iter().map(render).collect();
        Some(BootSpec { pool: pool.clone(), files: files.into_iter().collect::<Option<_>>()? })
    }

    pub(super) fn hosts(&mut self, pool: &NodePool) -> Option<PoolSpec> {
        let place = SourcePath::first(format!("cluster/node-pools/{}/upgrade.yaml", pool.profile));
        if pool.profile.contains('/') || !self.files.exists(&place) {
            return self.lacks_profile(pool, &place);
        }
        let output = self.pool_file(pool, &place, &self.values.clone())?;
        let mut found = Vec::new();
        self.files.documents(&output)?.iter().for_each(|document| expand(document, &mut found));
        match HostUpgrade::new(&Vec::from_iter(found.into_iter().map(|(_, object)| object))) {
            Ok(upgrade) => Some(PoolSpec { pool: pool.clone(), files: None, machines: MachineSpec::Hosts(upgrade) }),
            Err(fault) => self.files.fault(&output.name, None, fault),
        }
    }

    pub(super) fn pool(&mut self, pool: &NodePool) -> Option<PoolSpec> {
        let directory = format!("cluster/node-pools/{}", pool.profile);
        let place = |file: &str| SourcePath::first(format!("{directory}/{file}"));
        let main = place(if pool.is_karpenter() { "provisioners.yaml" } else { "stack.yaml" });
        if pool.profile.contains('/') || !self.files.exists(&main) {
            return self.lacks_profile(pool, &main);
        }
        let mut values = self.pool_values(pool, &directory)?;

        let mut files = None;
        if self.files.exists(&place("files.yaml")) {
            let (kind, key) = if pool.is_master() {
                ("master", "MasterFilesEncryptionKey")
            } else {
                ("worker", "WorkerFilesEncryptionKey")
            };
            let key = self.stack_outputs.get(key).cloned().ok_or(format!("the cluster stack has no output {key}"));
            let output = self.pool_file(pool, &place("files.yaml"), &values)?;
            files = self.node_files(&output, kind, key, &mut values);
        }
        let mut user_data = None;
        if self.files.exists(&place("userdata.yaml")) {
            let output = self.pool_file(pool, &place("userdata.yaml"), &values)?;
            if !pool.is_karpenter() {
                user_data = Some(
                    UserData::new(output.bytes())
                        .map_or_else(|fault| self.files.fault(&output.name, None, fault), Some)?,
                );
            }
            values.insert(
                "UserData".into(),
                user_data.as_ref().map_or(Value::bytes(output.bytes()), |data| (&data.encoded).into()),
            );
        }
        let output = self.pool_file(pool, &main, &values)?;
        if pool.is_karpenter() {
            return Some(PoolSpec {
                pool: pool.clone(),
                files,
                machines: MachineSpec::Karpenter(self.objects(&output)),
            });
        }
        let own_tags = tags([
            (&self.owned_tag(), "owned"),
            ("kubernetes.io/role/node-pool", "true"),
            ("kubernetes.io/node-pool", &pool.name),
            ("kubernetes.io/node-pool/profile", &pool.profile),
            ("NodePool", &pool.name),
        ]);
        let stack = self.stack(&output, Some(pool_stack_name(self.input.cluster, &pool.name)), own_tags)?;
        Some(PoolSpec { pool: pool.clone(), files, machines: MachineSpec::Stack { stack: Box::new(stack), user_data } })
    }
}
