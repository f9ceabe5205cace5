//! Worker pools, grouped by what they are dedicated to.

use std::collections::BTreeMap;

use clm_core::cluster::NodePool;
use gotemplate::{Value, exactly};

use super::{Function, Outcome};

/// A pool has hundreds of items, and these functions read only a few.
const ITEMS: [&str; 3] = ["labels", "taints", "availability_zones"];

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "zoneDistributedNodePoolGroups" => zone_distributed,
        "nodeLifeCycleProviderPerNodePoolGroup" => providers,
        _ => return None,
    })
}

fn pool(value: &Value) -> Result<NodePool, String> {
    let field = |name| {
        if let Value::Object(object) = value { object.field(name) } else { None }.ok_or("expected a list of node pools")
    };
    let items = field("ConfigItems")?;
    let items = items.as_map()?;
    let items = ITEMS.iter().filter_map(|key| items.get_key_value(*key));
    let items = items.map(|(key, value)| Ok((key.clone(), value.as_str()?.to_owned())));
    Ok(NodePool {
        profile: field("Profile")?.as_str()?.to_owned(),
        config_items: items.collect::<Result<_, String>>()?,
        ..NodePool::default()
    })
}

fn groups(args: &[Value]) -> Result<BTreeMap<String, Vec<NodePool>>, String> {
    let mut groups: BTreeMap<String, Vec<NodePool>> = BTreeMap::new();
    for value in exactly::<1>(args)?[0].as_list()? {
        let pool = pool(value)?;
        let labels = pool.item("labels").unwrap_or_default().rsplit(',');
        let dedicated = labels.filter_map(|label| label.strip_prefix("dedicated=")).find(|group| !group.is_empty());
        let group = dedicated.or(pool.item("taints").is_none().then_some(""));
        if let Some(group) = group
            && !pool.profile.starts_with("master")
        {
            groups.entry(group.to_owned()).or_default().push(pool);
        }
    }
    Ok(groups)
}

fn zone_distributed(args: &[Value]) -> Outcome {
    let spreads = |group: &str, pool: &NodePool| {
        matches!(pool.profile.as_str(), "worker-splitaz" | "worker-karpenter")
            && pool.item("availability_zones").is_none()
            && (group.is_empty() || pool.item("taints") == Some(&format!("dedicated={group}:NoSchedule")))
    };
    let spread = groups(args)?.into_iter().filter(|(group, pools)| pools.iter().all(|pool| spreads(group, pool)));
    Ok(Value::typed_map(false.into(), spread.map(|(group, _)| (group, true.into()))))
}

fn providers(args: &[Value]) -> Outcome {
    Ok(Value::string_map(groups(args)?.into_iter().map(|(group, pools)| {
        let known = [("worker-karpenter", "karpenter"), ("worker-splitaz", "zalando"), ("worker-combined", "zalando")];
        let provider = known.into_iter().find(|(profile, _)| pools.iter().all(|pool| pool.profile == *profile));
        (if group.is_empty() { "default".to_owned() } else { group }, provider.map_or("", |(_, provider)| provider))
    })))
}
