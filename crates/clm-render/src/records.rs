//! The registry's records as templates see them, under the Go CLM's names.

use std::sync::{Arc, OnceLock};

use clm_core::cluster::{AUTO_SCALING, BACKEND_ITEM, Cluster, Lifecycle, NodePool, Platform};
use clm_core::yaml;
use gotemplate::{Object, Value, exactly};
use serde::Deserialize;

use crate::facts::InstanceType;

/// What `.` is at the top of a template.
pub fn root(cluster: Value, values: Value, pool: Value) -> Value {
    GoStruct::value("Context", [("Cluster", cluster), ("Values", values), ("NodePool", pool)])
}

/// As Go's encoder writes it, which escapes what is special in HTML.
pub fn json_string(text: &str) -> String {
    let escape = |json: String, special: char| json.replace(special, &format!("\\u{:04x}", u32::from(special)));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(serde_json::Value::from(text).to_string(), escape)
}

/// A struct with nothing but fields.
#[derive(Debug)]
pub struct GoStruct {
    type_name: &'static str,
    fields: Vec<(&'static str, Value)>,
}

impl GoStruct {
    pub fn value<const N: usize>(type_name: &'static str, fields: [(&'static str, Value); N]) -> Value {
        Value::object(Self { type_name, fields: fields.into() })
    }
}

impl Object for GoStruct {
    fn type_name(&self) -> &'static str {
        self.type_name
    }

    fn field(&self, name: &str) -> Option<Value> {
        self.fields.iter().find(|(field, _)| *field == name).map(|(_, value)| value.clone())
    }

    fn printed_fields(&self) -> Vec<Value> {
        self.fields.iter().map(|(_, value)| value.clone()).collect()
    }
}

/// `account` has the listed clusters of the same account, in list order.
pub fn cluster_value(cluster: Arc<Cluster>, account: Arc<[Arc<Cluster>]>) -> Value {
    Value::object(ClusterRecord { cluster, account, items: OnceLock::new(), pools: OnceLock::new() })
}

struct ClusterRecord {
    cluster: Arc<Cluster>,
    account: Arc<[Arc<Cluster>]>,
    items: OnceLock<Value>,
    pools: OnceLock<Vec<Value>>,
}

impl std::fmt::Debug for ClusterRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.cluster.fmt(f)
    }
}

fn oidc_provider(cluster: &Cluster) -> String {
    match cluster.platform() {
        Some(Platform::Eks | Platform::ExistingEks) => {
            cluster.item("eks_oidc_issuer_url").unwrap_or_default().trim_start_matches("https://").to_owned()
        }
        _ => format!("{}.{}", cluster.local_id, cluster.hosted_zone().unwrap_or_default()),
    }
}

fn oidc_provider_arn(cluster: &Cluster) -> String {
    format!("arn:aws:iam::{}:oidc-provider/{}", cluster.account_id(), oidc_provider(cluster))
}

fn worker_role_arn(cluster: &Cluster) -> String {
    format!("arn:aws:iam::{}:role/{}-worker", cluster.account_id(), cluster.local_id)
}

impl ClusterRecord {
    /// The listed ones, with this cluster's own record as it is now.
    fn account(&self) -> impl Iterator<Item = &Arc<Cluster>> {
        self.account.iter().map(|listed| if listed.id == self.cluster.id { &self.cluster } else { listed })
    }

    fn ready(&self) -> impl Iterator<Item = &Arc<Cluster>> {
        self.account().filter(|other| other.lifecycle() == Some(Lifecycle::Ready))
    }

    fn ready_in_region(&self) -> impl Iterator<Item = &Arc<Cluster>> {
        self.ready().filter(|other| other.region == self.cluster.region)
    }

    fn relative(&self, other: &Arc<Cluster>) -> Value {
        cluster_value(other.clone(), self.account.clone())
    }

    fn pools(&self, test: impl Fn(&NodePool) -> bool) -> Value {
        let values = self.pools.get_or_init(|| self.cluster.node_pools.iter().map(pool_value).collect());
        Value::list(
            self.cluster.node_pools.iter().zip(values).filter(|(pool, _)| test(pool)).map(|(_, value)| value.clone()),
        )
    }

    fn status(&self) -> Value {
        let status = &self.cluster.status;
        let problems = status.problems.iter().map(|problem| {
            let status = i64::from(problem.status.unwrap_or_default()).into();
            let texts = [
                ("Type", &problem.kind),
                ("Title", &problem.title),
                ("Detail", &problem.detail),
                ("Instance", &problem.instance),
            ];
            let fields = texts.into_iter().map(|(name, text)| (name, text.into())).chain([("Status", status)]);
            Value::object(GoStruct { type_name: "Problem", fields: fields.collect() })
        });
        GoStruct::value(
            "ClusterStatus",
            [
                ("CurrentVersion", (&status.current_version).into()),
                ("LastVersion", (&status.last_version).into()),
                ("NextVersion", (&status.next_version).into()),
                ("Problems", Value::list(problems)),
            ],
        )
    }

    /// Written out, since the order of the keys is part of the result.
    fn trust_policy(&self) -> String {
        let allow = |principal: &str, who: &str, actions: &str, more: &str| {
            format!(
                r#"{{"Effect":"Allow","Principal":{{"{principal}":{}}},"Action":[{actions}]{more}}}"#,
                json_string(who)
            )
        };
        let mut statements = vec![
            allow("Service", "ec2.amazonaws.com", r#""sts:AssumeRole""#, r#","Sid":"CLMApplied""#),
            allow("Service", "pods.eks.amazonaws.com", r#""sts:AssumeRole","sts:TagSession""#, ""),
        ];
        for cluster in self.ready() {
            let subject = json_string(&format!("{}:sub", oidc_provider(cluster)));
            let condition =
                format!(r#","Condition":{{"StringLike":{{{subject}:"system:serviceaccount:${{SERVICE_ACCOUNT}}"}}}}"#);
            statements.push(allow("AWS", &worker_role_arn(cluster), r#""sts:AssumeRole""#, ""));
            statements.push(allow(
                "Federated",
                &oidc_provider_arn(cluster),
                r#""sts:AssumeRoleWithWebIdentity""#,
                &condition,
            ));
        }
        format!(r#"{{"Version":"2012-10-17","Statement":[{}]}}"#, statements.join(","))
    }
}

fn created(cluster: &Cluster) -> Option<jiff::Timestamp> {
    cluster.created_at.parse().ok()
}

impl Object for ClusterRecord {
    fn type_name(&self) -> &'static str {
        "Cluster"
    }

    fn field(&self, name: &str) -> Option<Value> {
        let cluster = &*self.cluster;
        Some(match name {
            "ConfigItems" => self.items.get_or_init(|| Value::string_map(&cluster.config_items)).clone(),
            "ID" => cluster.id.as_str().into(),
            "Alias" => (&cluster.alias).into(),
            "LocalID" => (&cluster.local_id).into(),
            "APIServerURL" => (&cluster.api_server_url).into(),
            "Channel" => (&cluster.channel).into(),
            "Environment" => (&cluster.environment).into(),
            "InfrastructureAccount" => (&cluster.infrastructure_account).into(),
            "InfrastructureAccountID" => cluster.account_id().into(),
            "LifecycleStatus" => (&cluster.lifecycle_status).into(),
            "Provider" => (&cluster.provider).into(),
            "Region" => (&cluster.region).into(),
            "Owner" => (&cluster.owner).into(),
            "AccountName" => (&cluster.account_name).into(),
            "CriticalityLevel" => i64::from(cluster.criticality_level).into(),
            "CreatedAt" => {
                let printed = created(cluster).map(|time| time.strftime("%Y-%m-%d %H:%M:%S%.f").to_string());
                format!("{} +0000 UTC", printed.as_deref().unwrap_or("0001-01-01 00:00:00")).into()
            }
            "Name" => cluster.name().into(),
            "Status" => self.status(),
            "NodePools" => self.pools(|_| true),
            "KarpenterPools" => self.pools(NodePool::is_karpenter),
            "ASGBackedPools" => self.pools(|pool| {
                // It goes by the item alone. Another list for the provider `external` would replace its nodes.
                let backend = pool.item(BACKEND_ITEM).or(cluster.item(BACKEND_ITEM)).unwrap_or_default().trim();
                !pool.is_karpenter() && ["", AUTO_SCALING].contains(&backend)
            }),
            "AccountClusters" => Value::list(self.account().map(|other| self.relative(other))),
            "SiblingCluster" => {
                let oldest =
                    self.ready_in_region().filter(|other| other.id != cluster.id).min_by_key(|other| created(other));
                oldest.map_or(Value::Nil, |other| self.relative(other))
            }
            "IsOldestReadyClusterInTheRegion" => {
                self.ready_in_region().next().is_none_or(|first| first.id == cluster.id).into()
            }
            "OIDCProvider" => oidc_provider(cluster).into(),
            "OIDCProviderARN" => oidc_provider_arn(cluster).into(),
            "OIDCSubjectKey" => format!("{}:sub", oidc_provider(cluster)).into(),
            "WorkerRoleARN" => worker_role_arn(cluster).into(),
            "IAMRoleTrustRelationshipTemplate" => self.trust_policy().into(),
            _ => return None,
        })
    }

    fn printed_fields(&self) -> Vec<Value> {
        vec![self.cluster.id.as_str().into()]
    }
}

fn taints(pool: &NodePool) -> Value {
    let entries = pool.item("taints").into_iter().flat_map(|taints| taints.split(','));
    Value::list(entries.filter_map(|entry| {
        let (key, value, effect) = match entry.split_once(':') {
            None if !entry.contains('=') => (entry, "", ""),
            Some((pair, effect @ ("NoSchedule" | "NoExecute" | "PreferNoSchedule"))) => {
                let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
                (!value.contains('=')).then_some((key, value, effect))?
            }
            _ => return None,
        };
        Some(GoStruct::value("Taint", [("Key", key.into()), ("Value", value.into()), ("Effect", effect.into())]))
    }))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

pub fn requirements(pool: &NodePool) -> Result<Vec<Requirement>, yaml::Error> {
    yaml::single(pool.item("requirements").unwrap_or_default())
}

pub fn pool_value(pool: &NodePool) -> Value {
    let requirements =
        requirements(pool).unwrap_or_default().into_iter().map(|Requirement { key, operator, values }| {
            GoStruct::value(
                "Requirement",
                [("Key", key.into()), ("Operator", operator.into()), ("Values", Value::list(values))],
            )
        });
    let strategy = match &pool.instance_types[..] {
        [only] if only == "not-specified" || only == "default-for-karpenter" => only,
        _ => "custom",
    };
    GoStruct::value(
        "NodePool",
        [
            ("Name", (&pool.name).into()),
            ("Profile", (&pool.profile).into()),
            ("DiscountStrategy", (&pool.discount_strategy).into()),
            ("InstanceTypes", Value::list(&pool.instance_types)),
            ("InstanceType", pool.instance_types.first().map_or("", String::as_str).into()),
            ("MinSize", pool.min_size.into()),
            ("MaxSize", pool.max_size.into()),
            ("ConfigItems", Value::string_map(&pool.config_items)),
            ("IsMaster", pool.is_master().into()),
            ("IsKarpenter", pool.is_karpenter().into()),
            ("IsSpot", pool.is_spot().into()),
            ("Taints", taints(pool)),
            ("KarpenterRequirements", Value::list(requirements)),
            ("KarpenterInstanceTypeStrategy", strategy.into()),
        ],
    )
}

#[derive(Debug)]
struct InstanceRecord {
    name: String,
    facts: InstanceType,
}

/// Of several types, the least of each number. `None` for no types.
pub fn instance_value(types: &[(&str, &InstanceType)]) -> Option<Value> {
    let (name, first) = types.first()?;
    let least =
        |number: fn(&InstanceType) -> i64| types.iter().map(|(_, facts)| number(facts)).min().unwrap_or_default();
    let merged = InstanceType {
        vcpu: least(|facts| facts.vcpu),
        memory: least(|facts| facts.memory),
        storage_devices: least(|facts| facts.storage_devices),
        storage_device_size: least(|facts| facts.storage_device_size),
        architecture: first.architecture.clone(),
        gpus: least(|facts| facts.gpus),
    };
    let name = if types.len() == 1 { name } else { "<multiple>" };
    Some(Value::object(InstanceRecord { name: name.to_string(), facts: merged }))
}

impl Object for InstanceRecord {
    fn type_name(&self) -> &'static str {
        "Instance"
    }

    fn field(&self, name: &str) -> Option<Value> {
        let names =
            ["InstanceType", "VCPU", "Memory", "InstanceStorageDevices", "InstanceStorageDeviceSize", "Architecture"];
        names
            .into_iter()
            .zip(self.printed_fields())
            .chain([("GPUs", self.facts.gpus.into())])
            .find(|(field, _)| *field == name)
            .map(|(_, value)| value)
    }

    fn method(&self, name: &str, args: &[Value]) -> Option<Result<Value, String>> {
        let facts = &self.facts;
        let memory_fraction = || Ok((exactly::<1>(args)?[0].as_int()?.wrapping_mul(facts.memory) / 100).into());
        let available_storage = || {
            let [instance_share, root_size, root_share] = exactly(args)?;
            let bytes = match facts.storage_devices {
                0 => root_size.as_float()? * root_share.as_float()?,
                devices => instance_share.as_float()? * devices as f64 * facts.storage_device_size as f64,
            };
            Ok((bytes as i64).into())
        };
        match name {
            "MemoryFraction" => Some(memory_fraction()),
            "AvailableStorage" => Some(available_storage()),
            _ => None,
        }
    }

    fn printed_fields(&self) -> Vec<Value> {
        let Self { name, facts } = self;
        let numbers = [facts.vcpu, facts.memory, facts.storage_devices, facts.storage_device_size].map(Value::from);
        [name.into()].into_iter().chain(numbers).chain([(&facts.architecture).into()]).collect()
    }
}
