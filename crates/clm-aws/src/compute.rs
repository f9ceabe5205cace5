//! Instances outside Auto Scaling, volumes and network interfaces.

use std::collections::BTreeMap;

use async_trait::async_trait;
use aws_sdk_ec2::types::{Filter, InstanceAttributeName, NetworkInterfaceStatus, Tag, VolumeState};
use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::Strings;
use clm_core::remnants::Tagged;
use clm_core::upgrade_check::aws::SubnetUse;
use clm_engine::ports::{Compute, Error, Loose, Machine, Result};

use crate::account::Account;
use crate::errors::{Fault, done_if};
use crate::launch::FILTER_VALUES;
use crate::text;

/// No filter at all would select everything, and so would a wildcard in a cluster's name.
fn by_tags(tags: &Strings) -> Result<Option<Vec<Filter>>> {
    if tags.is_empty()
        || tags.iter().any(|(key, value)| value.is_empty() || [key, value].iter().any(|text| text.contains(['*', '?'])))
    {
        return Err(Error::permanent("a tag to select by is empty, or has * or ?"));
    }
    Ok(Some(
        tags.iter().map(|(key, value)| Filter::builder().name(format!("tag:{key}")).values(value).build()).collect(),
    ))
}

const GONE: &[&str] = &["InvalidInstanceID.NotFound", "InvalidVolume.NotFound", "InvalidNetworkInterfaceID.NotFound"];

#[async_trait]
impl Compute for Account {
    async fn machines(&self, tags: &Strings) -> Result<Vec<Machine>> {
        let alive = Filter::builder()
            .name("instance-state-name")
            .set_values(Some(["pending", "running", "stopping", "stopped"].map(String::from).into()))
            .build();
        let pages = self
            .clients
            .ec2
            .describe_instances()
            .set_filters(by_tags(tags)?)
            .filters(alive)
            .into_paginator()
            .items()
            .send();
        let machine = |it: &aws_sdk_ec2::types::Instance| {
            Some(Machine {
                id: it.instance_id()?.to_owned(),
                zone: it.placement().and_then(|place| place.availability_zone()).unwrap_or_default().to_owned(),
                image: it.image_id().unwrap_or_default().to_owned(),
                launched: jiff::Timestamp::from_second(it.launch_time()?.secs()).ok()?,
                tags: it
                    .tags()
                    .iter()
                    .filter_map(|tag| Some((tag.key()?.to_owned(), tag.value().unwrap_or_default().to_owned())))
                    .collect(),
            })
        };
        Ok(pages
            .try_collect()
            .await
            .map_err(Fault::into_error)?
            .iter()
            .flat_map(|reservation| reservation.instances())
            .filter_map(machine)
            .collect())
    }

    async fn subnets_of(&self, instances: &[String]) -> Result<Vec<SubnetUse>> {
        let among =
            |name: &str, values: &[String]| Filter::builder().name(name).set_values(Some(values.to_vec())).build();
        let mut by_subnet = BTreeMap::<String, SubnetUse>::new();
        for chunk in instances.chunks(FILTER_VALUES) {
            let pages = self
                .clients
                .ec2
                .describe_instances()
                .filters(among("instance-id", chunk))
                .into_paginator()
                .items()
                .send();
            for instance in pages.try_collect().await.map_err(Fault::into_error)?.iter().flat_map(|it| it.instances()) {
                by_subnet.entry(text(instance.subnet_id())).or_default().instances.insert(text(instance.instance_id()));
            }
        }
        let ids = Vec::from_iter(by_subnet.keys().cloned());
        let mut found = Vec::new();
        for chunk in ids.chunks(FILTER_VALUES) {
            let pages =
                self.clients.ec2.describe_subnets().filters(among("subnet-id", chunk)).into_paginator().items().send();
            for subnet in pages.try_collect().await.map_err(Fault::into_error)? {
                let id = text(subnet.subnet_id());
                let free_addresses = subnet.available_ip_address_count().unwrap_or_default().unsigned_abs();
                found.extend(by_subnet.remove(&id).map(|used| SubnetUse { id, free_addresses, ..used }));
            }
        }
        Ok(found)
    }

    async fn user_data(&self, instance: &str) -> Result<Vec<u8>> {
        if let Some(known) = clm_engine::lock(&self.launches.user_data).get(instance) {
            return Ok(known.clone());
        }
        let found = self
            .clients
            .ec2
            .describe_instance_attribute()
            .instance_id(instance)
            .attribute(InstanceAttributeName::UserData)
            .send()
            .await;
        let encoded = found.map_err(Fault::into_error)?.user_data.and_then(|data| data.value).unwrap_or_default();
        let bytes = BASE64_STANDARD
            .decode(encoded)
            .map_err(|_| Error::transient(format!("the user data of {instance} is not in base64")))?;
        crate::launch::remember(&self.launches.user_data, [(instance.to_owned(), bytes.clone())]);
        Ok(bytes)
    }

    async fn terminate(&self, instance: &str) -> Result<()> {
        done_if(GONE, aws_sdk_ec2::Client::new(&self.writing).terminate_instances().instance_ids(instance).send().await)
    }

    async fn loose_things(&self, kind: Loose, tags: &Strings) -> Result<Vec<(Tagged, bool)>> {
        let tagged = |id, tags: Option<Vec<Tag>>| Tagged {
            id,
            tags: tags
                .into_iter()
                .flatten()
                .filter_map(|tag| Some((tag.key?, tag.value.unwrap_or_default())))
                .collect(),
        };
        Ok(match kind {
            Loose::Volume => {
                let all = self
                    .clients
                    .ec2
                    .describe_volumes()
                    .set_filters(by_tags(tags)?)
                    .into_paginator()
                    .items()
                    .send()
                    .try_collect()
                    .await
                    .map_err(Fault::into_error)?;
                let present = all
                    .into_iter()
                    .filter(|it| !matches!(it.state(), Some(VolumeState::Deleting | VolumeState::Deleted)));
                present
                    .filter_map(|it| Some((tagged(it.volume_id?, it.tags), it.state == Some(VolumeState::Available))))
                    .collect()
            }
            Loose::Interface => {
                let all = self
                    .clients
                    .ec2
                    .describe_network_interfaces()
                    .set_filters(by_tags(tags)?)
                    .into_paginator()
                    .items()
                    .send()
                    .try_collect()
                    .await
                    .map_err(Fault::into_error)?;
                all.into_iter()
                    .filter_map(|it| {
                        let is_free = it.status == Some(NetworkInterfaceStatus::Available);
                        Some((tagged(it.network_interface_id?, it.tag_set), is_free))
                    })
                    .collect()
            }
        })
    }

    async fn discard(&self, kind: Loose, id: &str) -> Result<()> {
        let client = aws_sdk_ec2::Client::new(&self.writing);
        match kind {
            Loose::Volume => done_if(GONE, client.delete_volume().volume_id(id).send().await),
            Loose::Interface => done_if(GONE, client.delete_network_interface().network_interface_id(id).send().await),
        }
    }
}
