//! Renders a whole channel for one cluster. `docs/channels.md` describes the layout.

mod addons;
mod components;
mod pools;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use clm_core::cluster::{AUTO_SCALING, Cluster, HOSTS, KARPENTER, MANAGED, NodePool, Platform, SELF_MANAGED};
use clm_core::manifest::{Around, Deletion, Manifest};
use clm_core::stack::{MAIN_STACK_TAG, Outline, StackSpec};
use clm_core::{Strings, yaml};
use gotemplate::Value;
use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::addons::AddonSpec;
use crate::boot::BootSpec;
use crate::channel::Channel;
use crate::facts::{Fact, Facts};
use crate::files::{Files, Findings, Output, SourcePath};
use crate::host_upgrade::HostUpgrade;
use crate::node_files::NodeFiles;
use crate::records::root;
use crate::records::{cluster_value, instance_value};
use crate::user_data::UserData;

const DELETIONS: &str = "cluster/manifests/deletions.yaml";

pub struct Input<'a> {
    pub channel: &'a Channel,
    /// With defaults merged and secrets decrypted.
    pub cluster: &'a Cluster,
    pub account: &'a Arc<[Arc<Cluster>]>,
    pub facts: &'a Facts,
    pub bucket: &'a str,
    pub manage_etcd: bool,
    /// The cluster stack is yet to be applied, so outputs that it declares and does not have get placeholders.
    pub provisional: bool,
}

#[derive(Default)]
pub struct Rendering {
    pub deletions: Around<Deletion>,
    pub stack_deletions: Around<StackDeletion>,
    pub etcd: Option<EtcdSpec>,
    pub cluster_stack: Option<StackSpec>,
    pub extra_stacks: Vec<StackSpec>,
    pub components: Vec<Component>,
    /// Each stands behind those that it comes after.
    pub addons: Vec<AddonSpec>,
    pub pools: Vec<PoolSpec>,
    /// Each template's output as it is, by the path that `clm render` writes it to.
    pub outputs: Vec<(String, Vec<u8>)>,
    /// Something holds a placeholder, so this must not be applied beyond the cluster stack.
    pub has_placeholders: bool,
    pub findings: Findings,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct StackDeletion {
    pub stack_name: String,
}

pub struct EtcdSpec {
    pub files: Option<NodeFiles>,
    pub stack: StackSpec,
}

#[derive(Debug, Clone)]
pub struct Component {
    pub name: String,
    pub objects: Vec<Manifest>,
}

pub struct PoolSpec {
    pub pool: NodePool,
    pub files: Option<NodeFiles>,
    pub machines: MachineSpec,
}

impl PoolSpec {
    /// The Kubernetes objects that describe the pool, if any do.
    pub fn objects(&self) -> &[Manifest] {
        match &self.machines {
            MachineSpec::Karpenter(objects) => objects,
            _ => &[],
        }
    }
}

pub enum MachineSpec {
    Stack {
        stack: Box<StackSpec>,
        user_data: Option<UserData>,
    },
    Karpenter(Vec<Manifest>),
    Hosts(HostUpgrade),
    /// A group of an existing EKS cluster. The channel has no file for it.
    Existing,
    /// For any other backend, such as a plugin.
    Boot(BootSpec),
}

pub fn pool_stack_name(cluster: &Cluster, pool: &str) -> String {
    format!("nodepool-{pool}-{}", cluster.id.as_str().replace(':', "-"))
}

type Values = BTreeMap<String, Value>;

struct Renderer<'a> {
    input: &'a Input<'a>,
    files: Files<'a>,
    cluster: Value,
    values: Values,
    stack_outputs: Strings,
    result: Rendering,
}

/// Goes on after a fault, so that all of them are found at once.
pub fn render(input: &Input) -> Rendering {
    let Input { cluster, facts, .. } = input;
    let mut discovered = Cluster { config_items: facts.cluster.discovered_config_items.clone(), ..(*cluster).clone() };
    discovered.config_items.extend(cluster.config_items.clone());
    let values = facts.cluster.values.iter().map(|(key, fact)| match fact {
        Fact::Text(text) => (key.clone(), text.into()),
        Fact::List(list) => (key.clone(), Value::list(list)),
        Fact::Map(map) => (key.clone(), Value::string_map(map)),
    });
    let zone = cluster.hosted_zone().map(|zone| ("hosted_zone".to_owned(), zone.into()));
    let mut renderer = Renderer {
        input,
        files: Files::new(input.channel, facts),
        cluster: cluster_value(Arc::new(discovered), input.account.clone()),
        values: zone.into_iter().chain(values).collect(),
        stack_outputs: facts.cluster.cluster_stack_outputs.clone(),
        result: Rendering::default(),
    };
    renderer.everything();
    Rendering { findings: renderer.files.finish(), ..renderer.result }
}

fn tags<const N: usize>(pairs: [(&str, &str); N]) -> Strings {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

impl Renderer<'_> {
    fn everything(&mut self) {
        let cluster = self.input.cluster;
        if !self
            .input
            .channel
            .0
            .iter()
            .any(|(_, tree)| tree.0.keys().any(|path| path == "cluster" || path.starts_with("cluster/")))
        {
            self.files.fault::<()>("cluster/", None, "the channel has no such directory");
            return;
        }
        self.deletions();
        if cluster.has_stacks() {
            if self.input.manage_etcd && cluster.platform() == Some(Platform::Aws) {
                self.result.etcd = self.etcd();
            }
            self.cluster_stack();
            self.extra_stacks();
        }
        self.components();
        self.addons();
        for pool in
            cluster.node_pools.iter().filter(|pool| !pool.is_master() || cluster.platform() != Some(Platform::Eks))
        {
            let spec = match cluster.backend_of(pool) {
                AUTO_SCALING | KARPENTER => self.pool(pool),
                HOSTS => self.hosts(pool),
                MANAGED | SELF_MANAGED => {
                    Some(PoolSpec { pool: pool.clone(), files: None, machines: MachineSpec::Existing })
                }
                _ => self.boot(pool).map(|boot| PoolSpec {
                    pool: pool.clone(),
                    files: None,
                    machines: MachineSpec::Boot(boot),
                }),
            };
            self.result.pools.extend(spec);
        }
    }

    fn root(&self) -> Value {
        root(self.cluster.clone(), Value::map(self.values.clone()), Value::Nil)
    }

    fn render(&mut self, place: &SourcePath, root: &Value) -> Option<Output> {
        let output = self.files.render(place, root)?;
        self.result.outputs.push((output.name.clone(), output.bytes().to_vec()));
        Some(output)
    }

    fn lists<T: for<'de> Deserialize<'de>>(&mut self, path: &str) -> Vec<(Output, Around<Spanned<T>>)> {
        let places: Vec<SourcePath> = self.files.everywhere(path).filter(|place| self.files.exists(place)).collect();
        let root = self.root();
        let read = |place| {
            self.render(place, &root)
                .and_then(|output| self.files.parse_yaml(&output, yaml::single).map(|lists| (output, lists)))
        };
        places.iter().filter_map(read).collect()
    }

    fn deletions(&mut self) {
        for (output, lists) in self.lists::<Deletion>(DELETIONS) {
            let check = |entry: Spanned<Deletion>| {
                let line = output.source_line(entry.referenced.line() as usize);
                match entry.value.check() {
                    Ok(()) => Some(Deletion { origin: format!("{}:{line}", output.name), ..entry.value }),
                    Err(fault) => self.files.fault(&output.name, Some(line), fault),
                }
            };
            self.result.deletions.pre_apply.extend(lists.pre_apply.into_iter().filter_map(check));
            self.result.deletions.post_apply.extend(lists.post_apply.into_iter().filter_map(check));
        }
        for (_, lists) in self.lists::<StackDeletion>("cluster/cf-manifests/cf-deletions.yaml") {
            self.result.stack_deletions.pre_apply.extend(lists.pre_apply.into_iter().map(|entry| entry.value));
            self.result.stack_deletions.post_apply.extend(lists.post_apply.into_iter().map(|entry| entry.value));
        }
    }

    /// Without a name, the template has to give one, and may be empty.
    fn stack(&self, output: &Output, name: Option<String>, own_tags: Strings) -> Option<StackSpec> {
        if output.bytes().len() > 1_000_000 {
            let fault = format!("it renders to {} bytes, and CloudFormation takes 1 MB", output.bytes().len());
            return self.files.fault(&output.name, None, fault);
        }
        let (body, outline) = self.files.parse_yaml(output, |text| Ok((text.to_owned(), Outline::read(text)?)))?;
        let Some(outline) = outline else {
            return name.and_then(|_| self.files.fault(&output.name, None, "it renders to nothing"));
        };
        let Some(name) = name.or(outline.name.clone()) else {
            return self.files.fault(&output.name, None, "it needs Metadata.StackName");
        };
        let valid = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if !valid || name.len() > 128 {
            let fault = format!(
                "the stack would be named {name:?}, but a name has up to 128 letters, digits and hyphens, and starts with a letter"
            );
            return self.files.fault(&output.name, None, fault);
        }
        for (id, _) in outline.groups.iter().filter(|(_, group)| group.fixes_capacity) {
            let warning =
                "fixes DesiredCapacity although its size can vary; it counts at creation, and updates leave it out";
            self.files.warn(format!("{}: {id} {warning}", output.name));
        }
        let tags = outline.tags.clone().into_iter().chain(own_tags).collect();
        Some(StackSpec { name, origin: output.name.clone(), body, tags, outline })
    }

    /// Also sets `S3GeneratedFilesPath`.
    fn node_files(
        &self,
        output: &Output,
        kind: &str,
        kms_key: Result<String, String>,
        values: &mut Values,
    ) -> Option<NodeFiles> {
        let key = NodeFiles::key(&self.input.cluster.local_id, kind, output.bytes());
        values.insert("S3GeneratedFilesPath".into(), format!("s3://{}/{key}", self.input.bucket).into());
        let files = self.files.parse_yaml(output, |text| NodeFiles::parse(text, output.provisional))?;
        match kms_key {
            Err(lack) if files.iter().any(|file| file.encrypted) => {
                self.files.fault(&output.name, None, format!("it has encrypted files, but {lack}"))
            }
            kms_key => Some(NodeFiles { key, files, kms_key: kms_key.ok() }),
        }
    }

    fn instance_info(&self, file: &str, types: &[String]) -> Option<Value> {
        let found: Vec<_> = types
            .iter()
            .map(|name| self.files.library.instance_type(name).map(|facts| (name.as_str(), facts)))
            .collect();
        match found.into_iter().collect::<Result<Vec<_>, _>>() {
            Ok(types) => instance_value(&types),
            Err(fault) => self.files.fault(file, None, fault),
        }
    }

    fn etcd(&mut self) -> Option<EtcdSpec> {
        let Input { cluster, facts, .. } = self.input;
        let listed = SourcePath::first("cluster/etcd/files.yaml");
        let template = SourcePath::first("cluster/etcd/stack.yaml");
        let key = facts.cluster.etcd_kms_key_arn.clone();
        self.values.extend(key.as_ref().map(|key| ("etcd_kms_key_arn".to_owned(), key.into())));
        let info =
            cluster.item("etcd_instance_type").and_then(|name| self.instance_info(&template.path, &[name.to_owned()]));
        self.values.extend(info.map(|info| ("etcd_instance_type_info".to_owned(), info)));

        let mut files = None;
        if self.files.exists(&listed) {
            let output = self.render(&listed, &self.root())?;
            let mut values = std::mem::take(&mut self.values);
            files = self.node_files(
                &output,
                "etcd",
                key.ok_or("there is no KMS key alias/etcd-cluster".to_owned()),
                &mut values,
            );
            self.values = values;
        }
        let output = self.render(&template, &self.root())?;
        let name = cluster.item("etcd_stack_name").filter(|name| !name.is_empty()).unwrap_or("etcd-cluster-etcd");
        let stack = self.stack(
            &output,
            Some(name.to_owned()),
            tags([("application", "kubernetes"), ("component", "etcd-cluster")]),
        )?;
        Some(EtcdSpec { files, stack })
    }

    fn cluster_stack(&mut self) {
        let cluster = self.input.cluster;
        let owned = format!("kubernetes.io/cluster/{}", cluster.id);
        let own_tags = tags([(&owned, "owned"), (MAIN_STACK_TAG, "true")]);
        let output = self.render(&SourcePath::first("cluster/cluster.yaml"), &self.root());
        self.result.cluster_stack =
            output.and_then(|output| self.stack(&output, Some(cluster.local_id.clone()), own_tags));

        if let Some(stack) = self.result.cluster_stack.as_ref()
            && self.input.provisional
        {
            self.stack_outputs.retain(|name, _| stack.outline.outputs.contains(name));
            for name in stack
                .outline
                .outputs
                .iter()
                .filter(|name| !self.input.facts.cluster.cluster_stack_outputs.contains_key(*name))
            {
                self.stack_outputs.insert(name.clone(), format!("not-yet-known-{name}"));
                self.result.has_placeholders = true;
            }
        }
        if self.result.has_placeholders {
            self.files.unknowns = vec!["ClusterStackOutputs"];
        }
        self.values.insert("ClusterStackOutputs".into(), Value::string_map(&self.stack_outputs));
    }

    fn owned_tag(&self) -> String {
        format!("kubernetes.io/cluster/{}", self.input.cluster.name())
    }

    fn extra_stacks(&mut self) {
        let places: Vec<SourcePath> = self
            .files
            .everywhere("cluster/cf-manifests")
            .flat_map(|directory| self.files.list(&directory, false))
            .collect();
        let root = self.root();
        let mut names = BTreeSet::from([self.input.cluster.local_id.clone()]);
        for place in places.iter().filter(|place| !place.path.ends_with("/cf-deletions.yaml")) {
            let Some(stack) = self
                .render(place, &root)
                .and_then(|output| self.stack(&output, None, tags([(&self.owned_tag(), "owned")])))
            else {
                continue;
            };
            if !names.insert(stack.name.clone()) {
                self.files.fault::<()>(
                    &stack.origin,
                    None,
                    format!("another template also names its stack {}", stack.name),
                );
            }
            self.result.extra_stacks.push(stack);
        }
    }
}
