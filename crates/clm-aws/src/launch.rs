//! Whether a group would launch an instance today the way that it once did.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use aws_sdk_autoscaling::types::{AutoScalingGroup, Instance, LaunchTemplateSpecification};
use aws_sdk_ec2::types::{Filter, InstanceLifecycleType, MarketType, ResponseLaunchTemplateData};
use clm_core::roll::groups::Market;
use clm_engine::lock;
use clm_engine::ports::{Error, Result};
use jiff::Timestamp;

use crate::account::Account;
use crate::errors::Fault;

pub const FILTER_VALUES: usize = 200;
/// A cache that has grown past this is emptied, since it would otherwise keep every instance there has ever been.
const MOST_REMEMBERED: usize = 5000;

/// Facts that never change: a numbered template version, and how an instance began.
#[derive(Default)]
pub struct Launches {
    versions: Mutex<BTreeMap<String, Option<Arc<ResponseLaunchTemplateData>>>>,
    births: Mutex<BTreeMap<String, Birth>>,
    pub user_data: Mutex<BTreeMap<String, Vec<u8>>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Birth {
    pub at: Timestamp,
    pub spot: bool,
}

pub fn configuration(instance: &Instance) -> String {
    instance.launch_template().map(key).or(instance.launch_configuration_name().map(str::to_owned)).unwrap_or_default()
}

pub fn market(group: &AutoScalingGroup) -> Option<Market> {
    let distribution = group.mixed_instances_policy()?.instances_distribution()?;
    Some(Market {
        on_demand_base: distribution.on_demand_base_capacity().unwrap_or(0).unsigned_abs(),
        on_demand_percent: distribution.on_demand_percentage_above_base_capacity().unwrap_or(100).unsigned_abs(),
    })
}

fn key(template: &LaunchTemplateSpecification) -> String {
    format!(
        "{}:{}",
        template.launch_template_id().or(template.launch_template_name()).unwrap_or_default(),
        template.version().unwrap_or("$Default")
    )
}

pub fn remember<T>(cache: &Mutex<BTreeMap<String, T>>, entries: impl IntoIterator<Item = (String, T)>) {
    let mut cache = lock(cache);
    if cache.len() > MOST_REMEMBERED {
        cache.clear();
    }
    cache.extend(entries);
}

/// What `$Latest` and `$Default` stand for, for the length of one reading.
pub type Resolved = BTreeMap<String, Option<Arc<ResponseLaunchTemplateData>>>;

impl Account {
    /// An instance that is very new may be missing.
    pub async fn births(&self, ids: &[&str]) -> Result<BTreeMap<String, Birth>> {
        let known = |id: &&str| Some(((*id).to_owned(), *lock(&self.launches.births).get(*id)?));
        let mut births: BTreeMap<String, Birth> = ids.iter().filter_map(known).collect();
        let unknown: Vec<String> =
            ids.iter().filter(|id| !births.contains_key(**id)).map(|id| (*id).to_owned()).collect();
        for chunk in unknown.chunks(FILTER_VALUES) {
            let filter = Filter::builder().name("instance-id").set_values(Some(chunk.to_vec())).build();
            let pages = self.clients.ec2.describe_instances().filters(filter).into_paginator().items().send();
            for instance in pages
                .try_collect()
                .await
                .map_err(Fault::into_error)?
                .iter()
                .flat_map(|reservation| reservation.instances())
            {
                let at =
                    instance.launch_time().and_then(|time| Timestamp::from_millisecond(time.to_millis().ok()?).ok());
                let birth = at
                    .map(|at| Birth { at, spot: instance.instance_lifecycle() == Some(&InstanceLifecycleType::Spot) });
                births.extend(instance.instance_id().map(str::to_owned).zip(birth));
            }
        }
        remember(&self.launches.births, births.clone());
        Ok(births)
    }

    /// `None` if that version has been deleted.
    async fn version(
        &self,
        template: &LaunchTemplateSpecification,
        resolved: &mut Resolved,
    ) -> Result<Option<Arc<ResponseLaunchTemplateData>>> {
        let key = key(template);
        let version = template.version().unwrap_or("$Default");
        if let Some(known) = resolved.get(&key).cloned().or_else(|| lock(&self.launches.versions).get(&key).cloned()) {
            return Ok(known);
        }
        let request = self.clients.ec2.describe_launch_template_versions().versions(version);
        let request = match template.launch_template_id() {
            Some(id) => request.launch_template_id(id),
            None => request.set_launch_template_name(template.launch_template_name.clone()),
        };
        let gone = [
            "InvalidLaunchTemplateId.VersionNotFound",
            "InvalidLaunchTemplateId.NotFound",
            "InvalidLaunchTemplateName.NotFoundException",
        ];
        let data = match request.send().await {
            Ok(found) => Some(
                found
                    .launch_template_versions
                    .into_iter()
                    .flatten()
                    .find_map(|version| version.launch_template_data)
                    .ok_or(Error::transient(format!("the answer lacks launch template {key}")))?,
            ),
            Err(error) if gone.iter().any(|code| error.is(code)) => None,
            Err(error) => return Err(error.into_error()),
        };
        let data = data.map(Arc::new);
        if data.is_some() && !version.starts_with('$') {
            remember(&self.launches.versions, [(key.clone(), data.clone())]);
        }
        resolved.insert(key, data.clone());
        Ok(data)
    }

    /// Versions are compared by content, so that a revert does not replace the nodes that never changed.
    pub async fn is_current(
        &self,
        group: &AutoScalingGroup,
        instance: &Instance,
        birth: Option<&Birth>,
        resolved: &mut Resolved,
    ) -> Result<bool> {
        if !group.availability_zones().iter().any(|zone| Some(zone.as_str()) == instance.availability_zone()) {
            return Ok(false);
        }
        let mixed = group.mixed_instances_policy().and_then(|policy| policy.launch_template());
        let overrides = mixed.map_or(&[][..], |mixed| mixed.overrides());
        let Some(usual) = mixed.and_then(|mixed| mixed.launch_template_specification()).or(group.launch_template())
        else {
            return Ok(instance.launch_configuration_name().is_some()
                && instance.launch_configuration_name() == group.launch_configuration_name());
        };
        let Some(used) = instance.launch_template() else { return Ok(false) };
        let fitting = overrides
            .iter()
            .filter(|entry| entry.instance_type().is_none_or(|kind| Some(kind) == instance.instance_type()));
        let wanted = fitting
            .map(|entry| entry.launch_template_specification().unwrap_or(usual))
            .chain(overrides.is_empty().then_some(usual));
        let data = self.version(used, resolved).await?;
        let mut is_wanted = false;
        for template in wanted.collect::<Vec<_>>() {
            let missing = || Error::transient(format!("the group's launch template {} is not found", key(template)));
            is_wanted |= data == Some(self.version(template, resolved).await?.ok_or_else(missing)?);
        }
        if !is_wanted {
            return Ok(false);
        }
        let Some(data) = data else { return Ok(false) };
        let spot = match market(group).map(|it| (it.on_demand_base, it.on_demand_percent)) {
            Some((0, 0)) => Some(true),
            Some((_, 100)) => Some(false),
            Some(_) => None,
            None => Some(
                data.instance_market_options().and_then(|options| options.market_type()) == Some(&MarketType::Spot),
            ),
        };
        Ok(spot.zip(birth).is_none_or(|(spot, birth)| spot == birth.spot))
    }
}
